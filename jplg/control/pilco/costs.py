"""Costs whose mean and variance under a Gaussian state are known exactly."""

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, check_covariance, full_precision
from jplg.core.matrices import read_unbatched
from jplg.core.moments import Moments
from jplg.gp.expectations import exp_times_expm1
from jplg.gp.inputs import join, join_gaussian, state_moments


class _Distance(eqx.Module):
    """A function of the weighted squared distance to a target."""

    target: Float[Array, " d"]
    weight: Float[Array, "d d"]

    def __init__(self, target: ArrayInput, weight: ArrayInput):
        self.target = read_unbatched("target", target, "d")
        self.weight = read_unbatched("weight", weight, "dd", d=len(self.target))
        check_covariance("weight", self.weight)

    @property
    def _symmetric_weight(self) -> Array:
        return (self.weight + self.weight.T) / 2

    @full_precision
    def _squared_distance(self, x: ArrayInput, u: ArrayInput | None) -> Array:
        error = join(x, u, len(self.target)) - self.target
        return (error @ self.weight * error).sum(axis=-1)


class QuadraticCost(_Distance):
    """The cost `(x - target) @ weight @ (x - target)`.

    Args:
        target: `(d,)`.
        weight: `(d, d)`, positive semidefinite.

    Example:
        >>> print(jplg.control.QuadraticCost([1], [[2]])([3]))
        8.0
    """

    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch"]:
        return self._squared_distance(x, u)

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The exact moments for x ~ N(mean, cov), as those of a function with one output."""
        mean, cov, n = join_gaussian(mean, cov, u, len(self.target))
        weighted = self._symmetric_weight @ cov
        slope = 2 * self._symmetric_weight @ (mean - self.target)
        variance = 2 * (weighted * weighted.T).sum() + slope @ cov @ slope
        return state_moments(
            (self(mean) + jnp.trace(weighted))[None], variance[None, None], slope[None], cov, n
        )


class SaturatingCost(_Distance):
    """The cost `1 - exp(-(x - target) @ weight @ (x - target) / 2)`, which is at most 1.

    Far from the target it favours uncertain states, and so explores; near the target it favours certain ones.

    Args:
        target: `(d,)`.
        weight: `(d, d)`, positive semidefinite: the inverse square of the width, which may be singular.

    Example:
        >>> print(jplg.control.SaturatingCost([1], [[2]])([30]))
        1.0
    """

    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch"]:
        return -jnp.expm1(-self._squared_distance(x, u) / 2)

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The exact moments for x ~ N(mean, cov), as those of a function with one output."""
        mean, cov, n = join_gaussian(mean, cov, u, len(self.target))
        error = mean - self.target
        # E[(1 - cost) ** k] for k = 1 and 2, in one factorisation call.
        weights = jnp.stack([self._symmetric_weight, 2 * self._symmetric_weight])
        lu, pivots = lu_factor(jnp.eye(len(mean), dtype=mean.dtype) + weights @ cov)
        pulls = lu_solve((lu, pivots), (weights @ error)[..., None])[..., 0]
        log_det = jnp.log(jnp.abs(jnp.diagonal(lu, axis1=1, axis2=2))).sum(axis=1)
        first, second = -(log_det + pulls @ error) / 2
        variance = jnp.maximum(exp_times_expm1(2 * first, second - 2 * first), 0)
        slope = jnp.exp(first) * pulls[:1]
        return state_moments(-jnp.expm1(first)[None], variance[None, None], slope, cov, n)
