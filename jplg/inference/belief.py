"""What a filter knows between steps."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jplg.core.checks import full_precision
from jplg.core.factored import Factored
from jplg.core.geometry import Geometry
from jplg.core.lanes import from_lanes, to_lanes
from jplg.core.printing import Printable, describe, describe_status, holds_arrays
from jplg.models.state_space import Readout


class Belief(eqx.Module):
    """A Gaussian belief about the state. Its pytree structure never changes, so it can be a `scan` carry.

    Attributes:
        step: How many times it has been advanced, which is the row of `PerStep` arrays that applies.
        status: The first failure, as a code of `Status`.
        rejected: Under a `Gated` method, how many readings this step's last update rejected.
        converged: Under `Iterated`, whether this step's last update came within the tolerance.
    """

    # The state, followed by the process noise if readings tell of that too.
    _mean: Float[Array, "*batch k"]
    _spread: Factored
    # Columns that span the directions of infinite variance.
    _diffuse: Float[Array, "*batch n q"] | None
    # The largest deviation that each channel's innovation has had, beside which a later one may be rounding.
    _scale: Float[Array, "*batch m"]
    # Whether a reading has come since the last advance.
    _observed: Bool[Array, "*batch"]
    step: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    _readout: Readout | None
    _dim: int = eqx.field(static=True)
    rejected: Int[Array, "*batch"] | None = None
    converged: Bool[Array, "*batch"] | None = None

    @property
    def state(self) -> Float[Array, "*batch n"]:
        """The mean of the state that the model runs on: `mean`, except for a PLG."""
        return self._mean[..., : self._dim]

    @property
    def process_noise(self) -> Float[Array, "*batch n"]:
        """The expected process noise given this step's readings. Zero unless the noises are correlated."""
        noise = self._mean[..., self._dim :]
        return noise if noise.shape[-1] else jnp.zeros_like(self._mean)

    @property
    @full_precision
    def mean(self) -> Float[Array, "*batch z"]:
        """The mean of the state, or of a PLG's predictive state."""
        return self.state if self._readout is None else self._readout.mean_of(self.state)

    @property
    @full_precision
    def cov(self) -> Float[Array, "*batch d d"]:
        """The covariance that goes with `mean`. Infinite for diffuse states not yet determined."""
        n, slack = self._dim, self._spread.slack
        spread = Factored(self._spread.root[..., :n, :], None if slack is None else slack[..., :n, :n])
        cov = spread.cov if self._readout is None else self._readout.cov_of(spread)
        return cov if self._diffuse is None else with_infinite(cov, self._diffuse @ self._diffuse.mT)

    def __repr__(self) -> str:
        mean = describe(self.mean if holds_arrays(self) else self._mean)
        return f"Belief(mean={mean}, step={describe(self.step)}, status={describe_status(self.status)})"


class ParticleBelief(Printable):
    """A belief held as weighted particles. Its pytree structure never changes either.

    Attributes:
        particles: One state to a row.
        log_weights: The logarithms of weights that sum to one.
        step: How many times it has been advanced.
        status: The first failure, as a code of `Status`.
    """

    particles: Float[Array, "*batch N n"]
    log_weights: Float[Array, "*batch N"]
    step: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    _geometry: Geometry = eqx.field(static=True)

    @property
    def mean(self) -> Float[Array, "*batch n"]:
        """The weighted mean."""
        return from_lanes(self._moments()[0], 1)

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        """The weighted covariance."""
        return from_lanes(self._moments()[1], 2)

    @full_precision
    def _moments(self) -> tuple[Array, Array]:
        weights = jax.nn.softmax(self.log_weights, -1)
        return self._geometry.moments(to_lanes(self.particles.mT, 2), to_lanes(weights, 1))


def with_infinite(cov: Float[Array, "..."], diffuse_cov: Float[Array, "..."]) -> Any:
    """The limit of `cov + k * diffuse_cov` for large k."""
    return jnp.where(diffuse_cov == 0, cov, jnp.copysign(jnp.inf, diffuse_cov).astype(cov.dtype))
