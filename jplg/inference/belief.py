"""What a Gaussian filter knows between steps."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jplg._jax.vanishing import change
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import (
    ArrayInput,
    cheap_to_read,
    concrete,
    covariance_tolerance,
    full_precision,
)
from jplg.core.diffuse import Information, with_estimate
from jplg.core.elimination import solve
from jplg.core.factored import SMALLEST_PIVOT, Factored, factor_frozen
from jplg.core.gaussian import Gaussian
from jplg.core.geometry import Geometry
from jplg.core.lanes import from_lanes, to_lanes
from jplg.core.matrices import require
from jplg.core.precision import public, public_builder, rounded_mean
from jplg.core.printing import describe, describe_status, holds_arrays
from jplg.core.pytrees import quick_pytree
from jplg.core.status import Status, first, flag, nan_like, nan_where, plus_nan
from jplg.inference.tracks import Batchable
from jplg.models.state_space import Readout

INFORMATION = {"information": 2, "information_slack": 2, "sums": 1, "sums_slack": 1, "volume": 0}
"""What weak readings have said of the diffuse directions. The mean and the root leave that out."""

READOUT = {"readout_matrix": 2, "readout_offset": 1, "readout_cov": 2}
"""A PLG's map to its predictive state."""

SCALES = {"scale": 1, "largest": 1}
"""The largest deviations so far, beside which a later one may be rounding. A linear model's belief has one
for each channel. A nonlinear model's has one for each state, since it may meet models with other sensors.
"""

PARTS = {"root": 2, "slack": 2} | SCALES | {"directions": 2, "observed": 0} | INFORMATION | READOUT
"""The arrays of a `Belief` besides its mean, with how many axes each has after the batch's.

The root is lower triangular. The columns of `directions` span those of infinite variance. With correlated
noises, `observed` is one if a reading has come since the last advance.
"""


_FLAT = Geometry()


class Layout(NamedTuple):
    """Which arrays are packed, and their shapes after the batch's axes."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    def rows(self, name: str) -> int:
        return self.shapes[self.names.index(name)][0] if name in self.names else 0


def pack(arrays: dict[str, Any], batch: tuple[Any, ...]) -> tuple[Float[AnyArray, "*batch size"], Layout]:
    """Those of `PARTS` that are among the arrays, end to end."""
    given = {name: a for name in PARTS if (a := arrays.get(name)) is not None}
    xp, shapes = namespace(given), {name: a.shape[a.ndim - PARTS[name] :] for name, a in given.items()}
    whole = (
        a if a.shape == batch + shapes[name] else xp.broadcast_to(a, batch + shapes[name])
        for name, a in given.items()
    )
    rows = [a.reshape(*batch, math.prod(shape)) for a, shape in zip(whole, shapes.values(), strict=True)]
    return xp.concatenate(rows, -1), Layout(tuple(shapes), tuple(shapes.values()))


class Memory(abc.ABC):
    """What a belief remembers of earlier steps. `jplg.inference.history` has it, since it runs a filter."""

    @property
    @abc.abstractmethod
    def lag(self) -> int:
        """How many earlier steps."""

    @abc.abstractmethod
    def past(self, belief: "Belief", age: Int[Array, "..."], status: Int[Array, "..."]) -> "Belief":
        """`Belief.past`, for a belief that has the batch axes of `age`."""

    @abc.abstractmethod
    def edited(self, belief: "Belief", mean: Array, spread: Factored | None) -> tuple["Memory", Array]:
        """For a new mean, or covariance too, and any failure. Earlier states keep their correlations."""

    @abc.abstractmethod
    def restarted(self, belief: "Belief") -> "Memory":
        """For another belief, which has no past."""


@quick_pytree("_layout", "_dim", "_geometry")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Belief(Batchable):
    """A Gaussian belief about the state. Its pytree structure never changes, so it can be a `scan` carry.

    Attributes:
        step: How many times it has been advanced, which is the row of `PerStep` arrays that applies.
        status: The first failure, as a code of `Status`.
        rejected: Under a `Gated` method, how many readings this step's last update rejected.
        converged: Under `Iterated`, whether this step's last update came within the tolerance.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> belief, _ = jplg.update(level, jplg.initial_belief(level), [2.0])
        >>> print(f"{belief.mean[0]:.1f} {belief.cov[0, 0]:.1f}")
        1.0 0.5
    """

    # The state, followed by the process noise if readings tell of that too.
    _mean: Float[Array, "*batch k"]
    # The `_arrays` end to end, since each array costs a compiled step a microsecond or more.
    _packed: Float[Array, "*batch size"]
    step: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    _layout: Layout
    _dim: int
    rejected: Int[Array, "*batch"] | None = None
    converged: Bool[Array, "*batch"] | None = None
    _history: Memory | None = None
    _geometry: Geometry = _FLAT

    @property
    def _arrays(self) -> dict[str, Any]:
        """Those of `PARTS` that it has."""
        whole = np.asarray(self._packed) if cheap_to_read(self._packed) else self._packed
        found, start = {}, 0
        for name, shape in zip(*self._layout, strict=True):
            found[name] = whole[..., start : (start := start + math.prod(shape))].reshape(
                whole.shape[:-1] + shape
            )
        return found

    @property
    def _observed(self) -> Any:
        return self._arrays["observed"] != 0 if "observed" in self._layout.names else None

    def _with(self, **arrays: Any) -> "Belief":
        """With other `_arrays`. None takes one away."""
        packed, layout = pack(self._arrays | arrays, self.status.shape)
        return dataclasses.replace(self, _packed=packed, _layout=layout)

    @property
    def lag(self) -> int:
        """How many earlier steps it remembers."""
        return 0 if self._history is None else self._history.lag

    @property
    def state(self) -> Float[AnyArray, "*batch n"]:
        """The mean of the state that the model runs on: `mean`, except for a PLG."""
        mean = self._whole()._mean
        return mean if mean.shape[-1] == self._dim else mean[..., : self._dim]

    @property
    def process_noise(self) -> Float[AnyArray, "*batch n"]:
        """The expected process noise given this step's readings. Zero unless the noises are correlated."""
        noise = self._whole()._mean[..., self._dim :]
        return noise if noise.shape[-1] else namespace(noise).zeros_like(self._mean)

    @property
    def mean(self) -> Float[AnyArray, "*batch z"]:
        """The mean of the state, or of a PLG's predictive state."""
        if "readout_matrix" in self._layout.names:
            mean = full_precision(_read_out if isinstance(self._mean, np.ndarray) else _compiled_read_out)(
                self
            )
            return rounded_mean(mean, lambda: self.cov.diagonal(0, -2, -1))
        return rounded_mean(
            self.state, lambda: (self._whole()._arrays["root"][..., : self._dim, :] ** 2).sum(-1)
        )

    @property
    @public
    def cov(self) -> Float[Array, "*batch d d"]:
        """The covariance that goes with `mean`. Infinite for diffuse states not yet determined."""
        n, arrays = self._dim, self._whole()._arrays
        slack = arrays["slack"]  # It only carries derivatives.
        spread = Factored(arrays["root"][..., :n, :], None if concrete(slack) else slack[..., :n, :n])
        cov = spread.cov if (readout := self._readout) is None else readout.cov_of(spread)
        if (directions := arrays.get("directions")) is not None:
            cov = with_infinite(cov, directions[..., :n, :] @ directions[..., :n, :].mT)
        return nan_like(cov, self.status, self._mean)

    @public_builder
    def replace(self, *, mean: ArrayInput | None = None, cov: ArrayInput | None = None) -> "Belief":
        """The belief with another mean `(..., n)`, covariance `(..., n, n)`, or both.

        A new mean clears a failure, if the covariance is finite or is given too. Earlier states keep their
        means, their covariances and their correlations with this one, unless the belief had failed. A
        direction whose variance was negligible, beside the others' or its new one, keeps no correlation.

        Example:
            >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
            >>> belief = jplg.initial_belief(level)
            >>> print(f"{belief.replace(cov=4 * belief.cov).cov[0, 0]:.1f}")
            4.0
        """
        belief, mean, cov = self._read(mean, cov, self.mean, self._rows)
        edited, valid = _edited(belief, mean, cov)
        if cov is not None and self._readout is not None:
            require(
                valid | ~jnp.isfinite(belief.state if mean is None else mean).all(-1),
                "cov must be at least the PLG's own part of it, which no state can remove.",
            )
        return edited

    @public_builder
    def past(self, age: ArrayInput) -> "Belief":
        """The belief about the state `age` steps ago, given all readings so far: fixed-lag smoothing.

        `age` is at most `lag`, and may be traced. Before the first step, the first step's belief stands in.
        """
        age, status = read_age(age, self, first_step=False)
        belief = self.broadcast(age.shape)
        if belief._history is None:
            return dataclasses.replace(belief, _mean=unless_failed(belief._mean, status), status=status)
        return belief._history.past(belief, age, status)

    def _whole(self) -> "Belief":
        """The belief with what is known of the diffuse directions in its mean and its root."""
        if "information" not in self._layout.names:
            return self
        known = self._arrays["information"]
        return self if isinstance(known, np.ndarray) and not known.any() else _folded(self)

    @property
    def _readout(self) -> Readout | None:
        arrays = self._arrays
        return Readout(*(arrays[name] for name in READOUT)) if "readout_matrix" in arrays else None

    @property
    def _rows(self) -> int:
        """The size of the state's covariance."""
        return min(self._dim, self._layout.rows("root"))

    def _about(self, state: Array, spread: Factored) -> "Belief":
        """A belief of this structure about another state, which has had no reading and has no history."""
        room = self._mean.shape[-1] - self._dim
        arrays = {"root": _padded(spread.root, 2, room), "slack": _padded(spread.slack, 2, room)}
        arrays |= {} if self._observed is None else {"observed": jnp.zeros((), state.dtype)}
        return dataclasses.replace(self._with(**arrays), _mean=_padded(state, 1, room), _history=None)

    def __repr__(self) -> str:
        mean = describe(self.mean if holds_arrays(self) else self._mean)
        return f"Belief(mean={mean}, step={describe(self.step)}, status={describe_status(self.status)})"


@public_builder
@jax.jit
def _folded(belief: Belief) -> Belief:
    own = {name: to_lanes(a, PARTS[name]) for name, a in belief._arrays.items()}
    x = Gaussian(to_lanes(belief._mean, 1), own["root"], own["slack"])
    x, directions = with_estimate(x, own["directions"], Information._make(map(own.get, INFORMATION)))
    mean, root, slack, directions = map(from_lanes, (*x, directions), (1, 2, 2, 2))
    belief = belief._with(root=root, slack=slack, directions=directions, **dict.fromkeys(INFORMATION))
    return dataclasses.replace(belief, _mean=mean)


def _read_out(belief: Belief) -> Float[AnyArray, "*batch z"]:
    readout: Any = belief._readout
    return readout.mean_of(belief.state)


_compiled_read_out = jax.jit(_read_out)


def read_age(
    age: ArrayInput, belief: Any, first_step: bool = True, strict: bool = True
) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
    """How many steps ago something was, and the belief's status with a failure if it does not reach so far.

    Args:
        age: Whole numbers.
        belief: The belief.
        first_step: Whether a time before the first step is a failure too.
        strict: Whether to raise, where the values are known.
    """
    with jax.ensure_compile_time_eval():
        age = jnp.asarray(age)
        if not jnp.issubdtype(age.dtype, jnp.integer):
            raise TypeError(f"age must be a whole number of steps, got {age.dtype}.")
        held = (age >= 0) & (age <= belief.lag)
    if strict:
        require(
            held, f"age must be from 0 to the belief's lag, {belief.lag}. Give initial_belief a larger lag."
        )
    if first_step:
        held &= ~before_first(age, belief.step)
        if strict:
            require(held, "age reaches back before the belief's first step.")
    return jnp.where(held, age, 0).astype(jnp.int32), first(belief.status, flag(~held, Status.INVALID_DATA))


@jax.jit
@full_precision
def _edited(belief: Belief, mean: Array | None, cov: Array | None) -> tuple[Belief, Bool[Array, "..."]]:
    """`Belief.replace`, and whether the covariance was one."""
    n, d, readout = belief._dim, belief._rows, belief._readout
    state = belief.state if mean is None else mean
    if mean is not None and readout is not None:
        state = solve(readout.matrix, (mean - readout.offset)[..., None])[..., 0]
    arrays, valid = belief._arrays, jnp.ones(belief.status.shape, bool)
    own = Factored(arrays["root"], arrays["slack"], lower=True)
    spread = jax.tree.map(lambda a: a[..., :d, :d], own)
    if cov is not None:
        spread, valid = factor_frozen(cov) if readout is None else _before_readout(readout, cov)
        spread = spread.cholesky(SMALLEST_PIVOT, order=1)

    past, lost = None, jnp.int32(Status.OK)
    if belief._history is not None:
        past, lost = belief._history.edited(belief, state, None if cov is None else spread)

    def known(directions: Any) -> Any:
        return directions if directions is None or cov is None else directions.at[..., :n, :].set(0)

    def spliced(whole: Factored) -> Factored:
        """The first columns of a triangular root are correlations with the state, whatever its covariance."""
        if cov is None or whole.root.shape[-2] == d:
            return whole if cov is None else spread
        root, slack = jax.tree.leaves(whole.cholesky())
        slack = slack.at[..., :d, :].set(0).at[..., :d].set(0).at[..., :d, :d].set(spread.slack)
        return Factored(root.at[..., :d, :d].set(spread.root), slack, whole.lower)

    scales = {name: arrays[name] for name in SCALES if name in arrays}
    if cov is not None:
        scales = {name: a * shrinkage(own.root[..., :d, :], spread.root) for name, a in scales.items()}
    belief = belief._with(directions=known(arrays.get("directions")), **scales)
    if information := {name: arrays[name] for name in INFORMATION if name in arrays}:
        belief = belief._with(
            **select_beliefs(belief.status == 0, information, jax.tree.map(jnp.zeros_like, information))
        )
        # The stored mean leaves out the estimate of the diffuse directions.
        state = state - dataclasses.replace(belief, _mean=jnp.zeros_like(belief._mean)).state
    fresh = belief._about(state, spread)._with(**jax.tree.map(jnp.zeros_like, scales))
    fresh = dataclasses.replace(fresh, _history=past and past.restarted(fresh))
    own = spliced(own)
    kept = belief._with(root=own.root, slack=own.slack)
    kept = dataclasses.replace(kept, _mean=belief._mean.at[..., :n].set(state), _history=past)
    usable = valid & jnp.isfinite(state).all(-1) & jnp.isfinite(spread.root).all((-2, -1))
    status = flag(~usable, Status.INVALID_MODEL)
    status = jnp.where(usable & (mean is not None), status, first(belief.status, status))
    status = first(status, jnp.where(belief.status == 0, lost, 0))
    found = select_beliefs(belief.status == 0, kept, fresh)
    return dataclasses.replace(found, _mean=unless_failed(found._mean, status), status=status), valid


def shrinkage(old: Array, new: Array) -> Float[Array, "... 1"]:
    """What an edit leaves of the `SCALES`, since a new covariance may keep the old one's rounding."""
    old, new = (jnp.abs(lax.stop_gradient(root)).sum(-1) for root in (old, new))
    return jnp.where(new < old, new / old, 1).min(-1, keepdims=True)


def _before_readout(readout: Readout, cov: Array) -> tuple[Factored, Bool[Array, "..."]]:
    """The covariance of a PLG's realisation. It is a difference, which rounding may leave indefinite."""
    scale = jnp.sqrt(lax.stop_gradient(jnp.diagonal(cov, 0, -2, -1)))[..., None]
    scale, inverse = (
        jnp.where(scale > 0, scale, 1),
        solve(readout.matrix, jnp.eye(cov.shape[-1], dtype=cov.dtype)),
    )
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(cov - readout.cov) / (scale * scale.mT))
    root = lax.stop_gradient(inverse) @ (scale * vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :])
    slack = change(inverse @ (cov - readout.cov) @ inverse.mT)
    return Factored(root, slack), values.min(-1) >= -covariance_tolerance(cov.dtype)


def select_beliefs(where: Bool[Array, "..."], chosen: Any, other: Any) -> Any:
    """One belief for some elements of a batch, and another for the rest."""
    return jax.tree.map(
        lambda a, b: jnp.where(where.reshape(where.shape + (1,) * (a.ndim - where.ndim)), a, b), chosen, other
    )


def unless_failed(mean: Array, status: Array) -> Array:
    return plus_nan(mean, nan_where(status != 0, [(mean, mean.ndim - status.ndim)]))


def before_first(age: Array, step: Array) -> Array:
    """Whether an age reaches back before step 0. A count that has wrapped round to below zero is large."""
    return (age > step) & (step >= 0)


def _padded(array: Array, core: int, room: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - core) + [(0, room)] * core)


def with_infinite(cov: Float[Array, "..."], diffuse_cov: Float[AnyArray, "..."]) -> Any:
    """The limit of `cov + k * diffuse_cov` for large k."""
    return jnp.where(diffuse_cov == 0, cov, jnp.copysign(jnp.inf, diffuse_cov).astype(cov.dtype))
