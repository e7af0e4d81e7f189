"""A GP with its factorisation done: what is left to compute at each point or time step."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jplg.core.checks import ArrayInput, check_count, full_precision
from jplg.core.matrices import symmetrize
from jplg.core.moments import Moments
from jplg.core.precision import public, public_builder
from jplg.gp.expectations import kernel_moments
from jplg.gp.inputs import join, join_gaussian, state_moments
from jplg.gp.kernel import correlation, gram, kernel_sum
from jplg.gp.pathwise import Draw, correct, draw_waves
from jplg.gp.prior_mean import PriorMean, add_prior_mean
from jplg.gp.regression import Conditioned

_MOST_JOINT_POINTS = 20_000  # Their covariance takes 1.6 GB an output, in float32.


class Posterior(eqx.Module):
    """What `GP.prepare` returns. Its methods are those of the `GP`, without the cubic cost."""

    centres: Float[Array, "M d"]
    precision: Float[Array, "e d"]
    scale: Float[Array, " e"]
    fit: Conditioned
    prior_mean: PriorMean | None
    kernel: str = eqx.field(static=True)

    @property
    def weights(self) -> Float[Array, "e M"]:
        return self.scale[:, None] * self.fit.weights

    @public
    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e"]:
        return self._mean(join(x, u, self.centres.shape[-1]))

    @public
    def variance(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e"]:
        return self._pointwise_variance(join(x, u, self.centres.shape[-1]))

    @public
    def noise_cov(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e e"]:
        variance = self.variance(x, u)
        return variance[..., None] * jnp.eye(len(self.scale), dtype=variance.dtype)

    @public
    def covariance(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e P P"]:
        points = jnp.atleast_2d(join(x, u, self.centres.shape[-1]))
        if points.shape[-2] > _MOST_JOINT_POINTS:
            raise ValueError(
                f"x has {points.shape[-2]:,} points; covariance takes at most {_MOST_JOINT_POINTS:,}. "
                "For more, use variance or draw."
            )
        return self._covariance(points)

    @public_builder
    def draw(
        self, key: PRNGKeyArray, *, features: int = 512, frequency_key: PRNGKeyArray | None = None
    ) -> Draw:
        return self._draw(key, frequency_key, check_count("features", features))

    @jax.jit
    @full_precision
    def _mean(self, points: Array) -> Array:
        def at(x: Array) -> Array:
            value = kernel_sum(x, self.centres, self.precision, self.weights, kernel=self.kernel)
            return value if self.prior_mean is None else value + self.prior_mean(x)

        return jnp.vectorize(at, signature="(d)->(e)")(points)

    @jax.jit
    @full_precision
    def _pointwise_variance(self, points: Array) -> Array:
        def at(x: Array) -> Array:
            return self._variance(
                self._unexplained(correlation(x, self.centres, self.precision, self.kernel))
            )

        return jnp.vectorize(at, signature="(d)->(e)")(points)

    @jax.jit
    @full_precision
    def _covariance(self, points: Array) -> Array:
        def among(x: Array) -> Array:
            z = self.fit.whitener @ gram(self.centres, x, self.precision, self.kernel)
            kept = z if self.fit.explained is None else self.fit.explained @ z
            cov = symmetrize(gram(x, x, self.precision, self.kernel) - z.mT @ kept)
            return self.scale[:, None, None] ** 2 * jnp.where(
                jnp.eye(len(x), dtype=bool), jnp.maximum(cov, 0), cov
            )

        return jnp.vectorize(among, signature="(p,d)->(e,p,p)")(points)

    @partial(jax.jit, static_argnums=3)
    @full_precision
    def _draw(self, key: PRNGKeyArray, frequency_key: PRNGKeyArray | None, features: int) -> Draw:
        own_key, amplitude_key, noise_key = jax.random.split(key, 3)
        frequency_key = own_key if frequency_key is None else frequency_key
        prior = draw_waves(frequency_key, amplitude_key, self.precision, self.scale, features, self.kernel)
        weights = self.weights + correct(noise_key, prior, self.centres, self.scale, self.fit)
        return Draw(prior, self.centres, self.precision, weights, self.prior_mean, self.kernel)

    def _unexplained(self, kernel: Float[Array, "e M"]) -> Float[Array, " e"]:
        # Through the factor: with `reduction` the rounding error would grow with the condition number.
        z = jnp.einsum("eij,ej->ei", self.fit.whitener, kernel)
        kept = z if self.fit.explained is None else jnp.einsum("eij,ej->ei", self.fit.explained, z)
        return 1 - (z * kept).sum(axis=-1)

    def _variance(self, unexplained: Array) -> Array:
        return self.scale**2 * jnp.maximum(unexplained, 0)


class SmoothPosterior(Posterior):
    """That of the squared-exponential kernel, whose moments under a Gaussian input are known."""

    reduction: Float[Array, "e M M"]  # the data lower the variance by k' reduction k

    @public
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        return self._moments(*join_gaussian(mean, cov, u, self.centres.shape[-1]))

    @partial(jax.jit, static_argnums=3)
    @full_precision
    def _moments(self, mean: Array, cov: Array, n: int) -> Moments:
        dtype = jnp.result_type(mean, cov, self.centres)
        mean, cov = mean.astype(dtype), cov.astype(dtype)
        part = kernel_moments(mean, cov, self.centres, self.precision, self.weights)
        value, spread, slope = part.mean, part.cov, part.slope
        if self.prior_mean is not None:
            value, spread, slope = add_prior_mean(self.prior_mean, mean, cov, self.weights, part)
        unexplained = self._unexplained(part.kernel_mean) - (self.reduction * part.kernel_cov).sum(
            axis=(1, 2)
        )
        return state_moments(value, spread + jnp.diag(self._variance(unexplained)), slope, cov, n)
