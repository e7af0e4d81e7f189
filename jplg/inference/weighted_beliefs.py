"""Beliefs that are weighted sums: of particles, of ensemble members, or of a Gaussian for each regime."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jplg.core.backend import AnyArray
from jplg.core.checks import (
    ArrayInput,
    cast,
    full_precision,
)
from jplg.core.elimination import solve
from jplg.core.factored import SMALLEST_PIVOT, Factored, factor, factor_frozen
from jplg.core.geometry import Geometry
from jplg.core.lanes import from_lanes, to_lanes
from jplg.core.matrices import read_arrays, require
from jplg.core.precision import public, public_builder, rounded_mean
from jplg.core.printing import Printable
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag, nan_like
from jplg.inference.belief import (
    Belief,
    before_first,
    pack,
    read_age,
    select_beliefs,
    shrinkage,
    unless_failed,
)
from jplg.inference.tracks import Batchable
from jplg.models.switching import are_distributions, logarithm


class ParticleBelief(Printable, Batchable):
    """A belief held as weighted particles. Its pytree structure never changes either.

    Attributes:
        particles: One state to a row.
        log_weights: The logarithms of weights that sum to one.
        step: How many times it has been advanced.
        status: The first failure, as a code of `Status`.
    """

    _points: ClassVar[str] = "particles"

    particles: Float[Array, "*batch N n"]
    log_weights: Float[Array, "*batch N"]
    step: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    _geometry: Geometry = eqx.field(static=True)
    # The states that each particle had at earlier steps, newest first.
    _earlier: Float[Array, "*batch lag N n"] | None = None

    @property
    def lag(self) -> int:
        """How many earlier steps it remembers."""
        return 0 if self._earlier is None else self._earlier.shape[-3]

    @property
    def mean(self) -> Float[AnyArray, "*batch n"]:
        """The weighted mean."""
        return rounded_mean(_mean_of(self), lambda: self.cov.diagonal(0, -2, -1))

    @property
    @public
    def cov(self) -> Float[Array, "*batch d d"]:
        """The weighted covariance."""
        return from_lanes(self._moments()[1], 2)

    @public_builder
    def replace(self, *, mean: ArrayInput | None = None, cov: ArrayInput | None = None) -> "ParticleBelief":
        """The particles, shifted to a mean `(..., n)` and stretched to a covariance `(..., n, n)`.

        That cannot mend particles that have failed or collapsed: draw new ones with `initial_belief`.
        """
        belief, mean, cov = self._read(mean, cov, self.mean, self.cov.shape[-1])
        particles, failure = _moved(self._geometry, belief.particles, belief, mean, cov)
        return dataclasses.replace(belief, particles=particles, status=first(belief.status, failure))

    @public_builder
    def past(self, age: ArrayInput) -> "ParticleBelief":
        """The belief about the state `age` steps ago, as for `Belief.past`."""
        age, status = read_age(age, self, first_step=False)
        belief = self.broadcast(age.shape)
        age = jnp.where(before_first(age, belief.step), belief.step, age)
        paths = belief.particles[..., None, :, :]
        paths = paths if belief._earlier is None else jnp.concatenate([paths, belief._earlier], -3)
        particles = jnp.take_along_axis(paths, age[..., None, None, None], -3, mode="clip")[..., 0, :, :]
        particles = unless_failed(particles, status)
        return ParticleBelief(particles, belief.log_weights, belief.step - age, status, self._geometry)

    def remembering(self, lag: int) -> "ParticleBelief":
        """The same belief, which from now on remembers `lag` earlier steps."""
        earlier = jnp.repeat(self.particles[..., None, :, :], lag, -3)
        return dataclasses.replace(self, _earlier=earlier if lag else None)

    @full_precision
    def _moments(self) -> tuple[Array, Array]:
        weights = jax.nn.softmax(self.log_weights, -1)
        return self._geometry.moments(to_lanes(self.particles.mT, 2), to_lanes(weights, 1))


class SwitchingBelief(Printable, Batchable):
    """A Gaussian belief for each regime of a `Switching` model. `mean` and `cov` are those of the mixture.

    Attributes:
        step: How many times it has been advanced.
        status: The first failure, as a code of `Status`.
        rejected: Under a `Gated` method, how many readings this step's last update rejected.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> either = jplg.Switching([level, level], transition=[[0.9, 0.1], [0.1, 0.9]])
        >>> print(f"{jplg.initial_belief(either).probability[0]:.1f}")
        0.5
    """

    _points: ClassVar[str] = "regime means"

    # Each regime's mean, root and slack.
    _regimes: tuple[Float[Array, "*batch k n"], Float[Array, "*batch k n n"], Float[Array, "*batch k n n"]]
    _largest: Float[Array, "*batch k n"]
    _log_probability: Float[Array, "*batch k"]
    step: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    _geometry: Geometry = eqx.field(static=True)
    rejected: Int[Array, "*batch"] | None = None

    @property
    @public
    def probability(self) -> Float[Array, "*batch k"]:
        """The probability of each regime."""
        return nan_like(jax.nn.softmax(self._log_probability, -1), self.status, self._regimes[0])

    @property
    @public_builder
    def regimes(self) -> Belief:
        """The belief given each regime. The regimes are its last batch axis."""
        (means, root, slack), batch = self._regimes, self._log_probability.shape
        step, status = (jnp.broadcast_to(a[..., None], batch) for a in (self.step, self.status))
        packed, layout = pack({"root": root, "slack": slack, "largest": self._largest}, batch)
        return Belief(means, packed, step, status, layout, means.shape[-1], _geometry=self._geometry)

    @property
    def mean(self) -> Float[AnyArray, "*batch n"]:
        """The mean of the state."""
        return rounded_mean(_mean_of(self), lambda: self.cov.diagonal(0, -2, -1))

    @property
    @public
    def cov(self) -> Float[Array, "*batch n n"]:
        """The covariance of the state, which includes the spread between the regimes."""
        within = (self.probability[..., None, None] * Factored(*self._regimes[1:]).cov).sum(-3)
        return from_lanes(self._moments()[1], 2) + within

    @public_builder
    def replace(
        self,
        *,
        mean: ArrayInput | None = None,
        cov: ArrayInput | None = None,
        probability: ArrayInput | None = None,
        regimes: Belief | None = None,
    ) -> "SwitchingBelief":
        """The belief with one mean `(..., n)` or covariance `(..., n, n)` for all regimes, or with other
        probabilities `(..., k)` of the regimes, or with `regimes` that have been edited. A new mean clears a
        failure, if all the rest is finite.

        In a batch, a track that is given its own mean and covariance keeps those of each of its regimes.
        """
        if regimes is not None:
            if not isinstance(regimes, Belief) or regimes._mean.shape != self._regimes[0].shape:
                raise ValueError(
                    f"regimes must be like belief.regimes, with means of shape {self._regimes[0].shape}."
                )
            own = regimes._mean, regimes._arrays["root"], regimes._arrays["slack"]
            edited = replaced(
                self,
                _regimes=tuple(jnp.asarray(a, self._regimes[0].dtype) for a in own),
                _largest=jnp.asarray(regimes._arrays.get("largest", self._largest), self._largest.dtype),
                status=regimes.status.max(-1),
            )
            return edited.replace(mean=mean, cov=cov, probability=probability)
        belief, mean, cov = self._read(mean, cov, self.mean, self._regimes[1].shape[-1])
        (means, roots, slacks), logs, valid = belief._regimes, belief._log_probability, jnp.array(True)
        if mean is not None:
            moved = jnp.broadcast_to(mean[..., None, :], means.shape)
            means = select_beliefs(_is_same(mean, belief.mean, 1), means, moved)
        if cov is not None:
            spread, valid = factor_frozen(cov)
            parts = jax.tree.leaves(spread.cholesky(SMALLEST_PIVOT, order=1))
            given_parts = tuple(jnp.broadcast_to(a[..., None, :, :], roots.shape) for a in parts)
            same = _is_same(cov, belief.cov, 2) & (means == belief._regimes[0]).all((-2, -1))
            roots, slacks = select_beliefs(same, (roots, slacks), given_parts)
        if probability is not None:
            given = read_arrays({"k": logs.shape[-1]}, probability=(probability, "k"))["probability"]
            require(are_distributions(given), "probability must be probabilities that sum to 1.")
            logs, valid = logarithm(cast(given, logs.dtype)), valid & are_distributions(given)
            logs = jnp.broadcast_to(logs, belief._log_probability.shape)
        finite = jnp.isfinite(means.sum((-2, -1)) + roots.sum((-3, -2, -1)) + jax.nn.logsumexp(logs, -1))
        status = flag(~(valid & finite), Status.INVALID_MODEL)
        status = jnp.where((status == 0) & (mean is not None), status, first(belief.status, status))
        largest = belief._largest * shrinkage(belief._regimes[1], roots)
        largest = select_beliefs(belief.status == 0, largest, jnp.zeros_like(largest))
        return SwitchingBelief(
            (means, roots, slacks), largest, logs, belief.step, status, self._geometry, belief.rejected
        )

    @full_precision
    def _moments(self) -> tuple[Array, Array]:
        return self._geometry.moments(to_lanes(self._regimes[0].mT, 2), to_lanes(self.probability, 1))


class EnsembleBelief(Printable, Batchable):
    """A belief held as the equally weighted members of an `Ensemble`.

    Attributes:
        members: One state to a row.
        step: How many times it has been advanced.
        status: The first failure, as a code of `Status`.
    """

    _points: ClassVar[str] = "members"

    members: Float[Array, "*batch N n"]
    step: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    _geometry: Geometry = eqx.field(static=True)

    @property
    def mean(self) -> Float[AnyArray, "*batch n"]:
        """The members' mean."""
        return rounded_mean(_mean_of(self), lambda: self.variance)

    @property
    @public
    def variance(self) -> Float[Array, "*batch d"]:
        """The variance of each state."""
        return from_lanes((self._centred()[1] ** 2).sum(1), 1)

    @property
    @public
    def cov(self) -> Float[Array, "*batch d d"]:
        """The members' covariance."""
        return Factored(from_lanes(self._centred()[1], 2)).cov

    @public_builder
    def replace(self, *, mean: ArrayInput | None = None, cov: ArrayInput | None = None) -> "EnsembleBelief":
        """The members, shifted to a mean `(..., n)` and stretched to a covariance `(..., n, n)`.

        Stretching needs more members than states. With fewer, draw new ones with `initial_belief`.
        """
        (count, n), geometry = self.members.shape[-2:], self._geometry
        if cov is not None and count <= n:
            raise ValueError(f"{count} members cannot span {n} states. Use initial_belief(model, mean, cov).")
        belief, mean, cov = self._read(mean, cov, self.mean, n - len(geometry.rotations))
        members, failure = _moved(geometry, belief.members, belief, mean, cov)
        return dataclasses.replace(belief, members=members, status=first(belief.status, failure))

    @full_precision
    def _centred(self) -> tuple[Array, Array]:
        return self._geometry.centred(to_lanes(self.members.mT, 2))


AnyBelief = Belief | ParticleBelief | EnsembleBelief | SwitchingBelief


@public_builder
def _mean_of(belief: ParticleBelief | EnsembleBelief | SwitchingBelief) -> Array:
    return from_lanes((belief._centred() if isinstance(belief, EnsembleBelief) else belief._moments())[0], 1)


def _moved(geometry: Geometry, points: Array, belief: Any, mean: Any, cov: Any) -> tuple[Array, Array]:
    """A belief's points, one to a row, with new moments; and any failure."""
    steps = from_lanes(geometry.minus(to_lanes(points, 1), to_lanes(belief.mean[..., None, :], 1)), 1)
    if cov is not None:
        (new, valid), old = factor(cov), factor(belief.cov)[0].root
        steps = jnp.where(valid[..., None, None], new.root @ solve(old, steps.mT), jnp.nan).mT
    points = geometry.plus_last((belief.mean if mean is None else mean)[..., None, :], steps)
    return points, flag(~jnp.isfinite(points).all((-2, -1)), Status.INVALID_MODEL)


def _is_same(new: Array, old: Array, core: int) -> Array:
    """To within float32's rounding, through which the user's copy may have passed."""
    return jnp.isclose(new, old, rtol=1e-6, atol=0).all(tuple(range(-core, 0)))
