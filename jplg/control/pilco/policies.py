"""State-feedback policies whose moments under a Gaussian state are known exactly."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, concrete, full_precision
from jplg.core.matrices import read_unbatched
from jplg.core.moments import Moments
from jplg.gp.expectations import kernel_moments
from jplg.gp.inputs import join, join_gaussian, state_moments
from jplg.gp.kernel import correlation


class LinearPolicy(eqx.Module):
    """The affine map `weights @ x + bias`.

    Args:
        weights: `(l, d)`, for `l` inputs to the plant and `d` features of its state.
        bias: `(l,)`. Zero if left out, and trained all the same.

    Example:
        >>> print(jplg.control.LinearPolicy([[2, 1]], [3])([1, -1]))
        [4.]
    """

    weights: Float[Array, "l d"]
    bias: Float[Array, " l"]

    def __init__(self, weights: ArrayInput, bias: ArrayInput | None = None):
        self.weights = read_unbatched("weights", weights, "ld")
        bias = jnp.zeros_like(self.weights[:, 0]) if bias is None else bias
        self.bias = read_unbatched("bias", bias, "l", l=len(self.weights))

    @full_precision
    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch l"]:
        return join(x, u, self.weights.shape[1]) @ self.weights.T + self.bias

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The exact moments for x ~ N(mean, cov)."""
        mean, cov, n = join_gaussian(mean, cov, u, self.weights.shape[1])
        return state_moments(self(mean), self.weights @ cov @ self.weights.T, self.weights, cov, n)


class RBFPolicy(eqx.Module):
    """A weighted sum of the bumps `exp(-sum(((x - centres[i]) / lengthscales) ** 2) / 2)`.

    Args:
        centres: `(k, d)`.
        weights: `(l, k)`, for `l` inputs to the plant.
        lengthscales: `(d,)`, shared by all the bumps.

    Example:
        >>> print(jplg.control.RBFPolicy(centres=[[0.0]], weights=[[2.0]], lengthscales=[1.0])([0.0]))
        [2.]
    """

    centres: Float[Array, "k d"]
    weights: Float[Array, "l k"]
    lengthscales: Float[Array, " d"]

    def __init__(self, centres: ArrayInput, weights: ArrayInput, lengthscales: ArrayInput):
        self.centres = read_unbatched("centres", centres, "kd")
        self.weights = read_unbatched("weights", weights, "lk", k=len(self.centres))
        self.lengthscales = read_unbatched("lengthscales", lengthscales, "d", d=self.centres.shape[1])
        if concrete(self.lengthscales) and not np.asarray(self.lengthscales).all():
            raise ValueError(f"lengthscales is {self.lengthscales}; wanted no zeros.")

    @full_precision
    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch l"]:
        def at(x: Array) -> Array:
            return self.weights @ correlation(x, self.centres, self.lengthscales**-2)

        return jnp.vectorize(at, signature="(d)->(l)")(join(x, u, self.centres.shape[1]))

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The exact moments for x ~ N(mean, cov)."""
        mean, cov, n = join_gaussian(mean, cov, u, self.centres.shape[1])
        precision = jnp.tile(self.lengthscales**-2, (len(self.weights), 1))
        part = kernel_moments(mean, cov, self.centres, precision, self.weights)
        return state_moments(part.mean, part.cov, part.slope, cov, n)


class ScaledNetwork(eqx.Module):
    """An RBF network plus a linear term, on `(x - origin) / scale`: the heart of the default policy.

    Its trainable leaves have no units, so one learning rate suits any plant. The bumps shape large motions,
    and the linear term spares them from having to imitate a regulator.
    """

    origin: Float[Array, " d"]
    scale: Float[Array, " d"]
    centres: Float[Array, "k d"]
    weights: Float[Array, "l k"]
    log_lengthscales: Float[Array, " d"]
    gain: Float[Array, "l d"]

    @full_precision
    def __call__(self, x: ArrayInput) -> Float[Array, "*batch l"]:
        bumps, line = self._parts()
        return bumps(x) + line(x)

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: None = None) -> Moments:
        bumps, line = (part.moments(mean, cov) for part in self._parts())
        assert bumps.slope is not None and line.slope is not None
        cross = line.slope @ bumps.cross_cov
        spread = bumps.cov + line.cov + cross + cross.T
        return Moments(
            bumps.mean + line.mean, spread, bumps.cross_cov + line.cross_cov, bumps.slope + line.slope
        )

    def _parts(self) -> tuple[RBFPolicy, LinearPolicy]:
        origin, scale = jax.lax.stop_gradient((self.origin, self.scale))
        bumps = RBFPolicy(origin + scale * self.centres, self.weights, scale * jnp.exp(self.log_lengthscales))
        return bumps, LinearPolicy(self.gain / scale, -(self.gain * origin / scale).sum(axis=1))
