"""Whole functions drawn from a GP: random Fourier features for the prior, Matheron's rule for the data."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jplg.core import random
from jplg.core.checks import ArrayInput, full_precision
from jplg.core.precision import public
from jplg.gp.inputs import join
from jplg.gp.kernel import FREEDOM, kernel_sum
from jplg.gp.prior_mean import PriorMean
from jplg.gp.regression import Conditioned


class Waves(eqx.Module):
    """A sum of cosines for each output: a draw from the prior. Angles are in turns."""

    frequencies: Float[Array, "e F d"]
    phases: Float[Array, "e F"]
    amplitudes: Float[Array, "e F"]

    def angles(self, x: Float[Array, " d"]) -> Float[Array, "e F"]:
        return sum((self.frequencies[..., i] * x[i] for i in range(len(x))), self.phases)

    @public
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " e"]:
        return (_cos_turns(self.angles(x)) * self.amplitudes).sum(axis=-1)


class Draw(eqx.Module):
    """One function from a GP's posterior, called as `draw(x)` or `draw(x, u)` on any number of points."""

    prior: Waves
    centres: Float[Array, "M d"]
    precision: Float[Array, "e d"]
    weights: Float[Array, "e M"]
    prior_mean: PriorMean | None
    kernel: str = eqx.field(static=True)

    @public
    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e"]:
        return self._values(join(x, u, self.centres.shape[-1]))

    @jax.jit
    @full_precision
    def _values(self, points: Array) -> Array:
        return jnp.vectorize(self._at, signature="(d)->(e)")(points)

    def _at(self, x: Array) -> Array:
        value = _wave_sum(x - self.centres[0], self.prior)
        value += kernel_sum(x, self.centres, self.precision, self.weights, kernel=self.kernel)
        return value if self.prior_mean is None else value + self.prior_mean(x)


def draw_waves(
    frequency_key: PRNGKeyArray, key: PRNGKeyArray, precision: Array, scale: Array, features: int, kernel: str
) -> Waves:
    """A function whose mean and covariance, over both keys, are exactly those of the prior."""
    (e, d), dtype = precision.shape, precision.dtype
    direction_key, phase_key = jax.random.split(frequency_key)
    # Amid dense data the posterior's variance comes from frequencies that the kernel's spectrum rarely
    # gives. So every other frequency is drawn twice as wide, and importance weights restore the spectrum.
    width = 1 + jnp.arange(features) % 2
    standard = random.normal(direction_key, (e, features, d), dtype) * width[:, None]
    wide_share = features // 2 / features
    log_ratio = 3 / 8 * (standard**2).sum(axis=-1) - d * math.log(2)
    importance = 1 / (1 - wide_share + wide_share * jnp.exp(jnp.minimum(log_ratio, 50)))
    size = scale[:, None] * jnp.sqrt(2 * importance / features)
    if (freedom := FREEDOM[kernel]) is not None:
        mixing = random.normal(jax.random.fold_in(frequency_key, 2), (e, features, freedom), dtype)
        standard = standard / jnp.sqrt((mixing**2).mean(axis=-1, keepdims=True))
    return Waves(
        frequencies=standard * jnp.sqrt(precision)[:, None] / (2 * math.pi),
        phases=random.uniform(phase_key, (e, features), dtype),
        amplitudes=size * random.normal(key, (e, features), dtype),
    )


def correct(key: PRNGKeyArray, prior: Waves, centres: Array, scale: Array, fit: Conditioned) -> Array:
    """What Matheron's rule adds to the posterior mean's weights, given a draw from the prior."""
    noise_key, value_key = jax.random.split(key)
    basis = _cos_turns(jax.vmap(prior.angles, out_axes=1)(centres - centres[0]))
    values = jnp.einsum("emf,ef->em", basis, prior.amplitudes)
    # Without the noise of the readings the draws would be too sure of themselves amid the data.
    noise = random.normal(noise_key, values.shape, values.dtype)
    values += (scale * jnp.sqrt(fit.noise))[:, None] * noise
    residual = -jnp.einsum("eij,ej->ei", fit.whitener, values)
    if fit.spread is not None:
        unknown = scale[:, None] * random.normal(value_key, values.shape, values.dtype)
        residual += jnp.einsum("eij,ej->ei", fit.spread, unknown)
    return jnp.einsum("eij,ei->ej", fit.whitener, residual)


@eqx.filter_custom_jvp
def _wave_sum(x: Array, waves: Waves) -> Array:
    return waves(x)


@_wave_sum.def_jvp
@full_precision
def _wave_sum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # As for `kernel_sum`: keep the small Jacobian for the backward pass, not every wave.
    x, waves = primals
    if jax.tree.leaves(tangents[1]):
        return eqx.filter_jvp(lambda x, waves: waves(x), primals, tangents)
    rates = 2 * math.pi * _cos_turns(waves.angles(x) + 0.25) * waves.amplitudes
    jacobian = jnp.einsum("ef,efd->ed", rates, waves.frequencies)
    return waves(x), (jacobian * tangents[0]).sum(axis=-1)


def _cos_turns(turns: Array) -> Array:
    """cos(2π turns) to rounding, as a polynomial: it vectorises on a CPU, where `jnp.cos` does not."""
    angle = 2 * math.pi * (0.25 - jnp.abs(turns - jnp.round(turns)))  # within ±π/2, and its sine is wanted
    terms = 11 if turns.dtype == jnp.float64 else 6
    square, series = angle**2, jnp.zeros_like(angle)
    for k in reversed(range(terms)):
        series = series * square + (-1) ** k / math.factorial(2 * k + 1)
    return angle * series
