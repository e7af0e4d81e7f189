"""Distributions of a reading given its signal.

The log densities are written in Loader's saddle-point form, in which no large terms cancel. The textbook form
is out by whole nats in float32 for counts near a million.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jplg._jax.programs import refusing_derivative
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import ArrayInput, first_index, readable
from jplg.core.precision import as_parameter, public
from jplg.core.random import drawn_dtype, normal
from jplg.models.markers import huge_variance

Values = Float[AnyArray, "..."]
Moments = tuple[Float[Array, " m"], Float[Array, "m m"]]

_LOG_TWO_PI = math.log(2 * math.pi)
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_LARGE_RATE = 1e4  # Above it JAX's Poisson sampler loses digits, and a skewed normal is as good as exact.
_DISCRETE = "A drawn count has no derivative. Differentiate the states, or the expected readings."


class Density(eqx.Module):
    """The base of the ready-made densities. Each channel's reading depends on its own signal alone."""

    positive_fields: ClassVar[tuple[str, ...]] = ()
    largest: ClassVar[float | None] = math.inf
    """The largest reading if they are whole numbers, and otherwise None."""

    @public
    def __call__(self, y: ArrayInput, signal: ArrayInput) -> Values:
        """The log density of each reading. It is NaN for a reading that is out of range."""
        dtype = jnp.result_type(*(a for a in (y, signal) if eqx.is_inexact_array(a)), float)
        y, signal = jnp.broadcast_arrays(jnp.asarray(y, dtype), jnp.asarray(signal, dtype))
        found = self._log_density(y, signal)
        return found if self.largest is None else jnp.where((y >= 0) & (y <= self.largest), found, np.nan)

    @abc.abstractmethod
    def _log_density(self, y: Values, signal: Values) -> Values: ...

    @abc.abstractmethod
    def mean(self, signal: Values) -> Values:
        """The expected reading."""

    @abc.abstractmethod
    def variance(self, signal: Values) -> Values:
        """Its variance."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, signal: Values) -> Values:
        """A reading for each signal."""

    @abc.abstractmethod
    def _link(self, y: AnyArray, pad: float = 0.5) -> AnyArray:
        """A finite signal that suits a reading, or a mean. A count is moved by `pad` off its limits."""

    @abc.abstractmethod
    def _moments(self, mean: Float[Array, " m"], cov: Float[Array, "m m"]) -> Moments:
        """Those of the readings, for a Gaussian signal."""

    def check_readings(self, y: AnyArray) -> None:
        if self.largest is None or not readable(y):
            return
        y = np.asarray(y)
        if (wrong := (y < 0) | (y > self.largest) | (np.abs(y - np.round(y)) > 0)).any():
            allowed = "0 or 1" if self.largest == 1 else "whole numbers from 0"
            raise ValueError(
                f"{type(self).__name__} readings must be {allowed}, or NaN where one is missing; got "
                f"{y[first_index(wrong)]:g} at index {first_index(wrong)}."
            )

    def _value(self, name: str, like: Values) -> Values:
        return jnp.broadcast_to(getattr(self, name), like.shape).astype(like.dtype)


class LogConcave(Density):
    """A density whose logarithm's second derivative by the signal is negative, and no less than its third."""

    @abc.abstractmethod
    def _slopes(self, y: Values, signal: Values) -> tuple[Values, Values]:
        """The log density's first derivative, and minus its second."""


class Poisson(LogConcave):
    """Counts whose mean is `exp(signal)`.

    Example:
        >>> print(f"{jplg.Poisson()(3, jnp.log(2.0)):.4f}")
        -1.7123
    """

    def _log_density(self, y: Values, signal: Values) -> Values:
        count = jnp.where(y > 0, y, 1)
        logarithm = jnp.log(count)
        peak = -(_LOG_TWO_PI + logarithm) / 2 - _stirling_error(count)
        return jnp.where(y > 0, peak - _deviance(count, signal - logarithm), -jnp.exp(signal))

    def _slopes(self, y: Values, signal: Values) -> tuple[Values, Values]:
        return y - (rate := jnp.exp(signal)), rate

    def mean(self, signal: Values) -> Values:
        return jnp.exp(signal)

    def variance(self, signal: Values) -> Values:
        return jnp.exp(signal)

    def draw(self, key: PRNGKeyArray, signal: Values) -> Values:
        return _counts(key, jnp.exp(signal))

    def _link(self, y: AnyArray, pad: float = 0.5) -> AnyArray:
        return namespace(y).log(y + pad)

    def _moments(self, mean: Float[Array, " m"], cov: Float[Array, "m m"]) -> Moments:
        rate = jnp.exp(mean + jnp.diag(cov) / 2)
        return rate, jnp.outer(rate, rate) * jnp.expm1(cov) + jnp.diag(rate)


class NegativeBinomial(Poisson):
    """Counts whose mean is `exp(signal)` and whose variance is `mean + dispersion * mean**2`.

    Args:
        dispersion: A positive number, or `(m,)`. Near zero the counts are Poisson. Leave it out for `fit` to
            estimate it.

    Example:
        >>> print(f"{jplg.NegativeBinomial(0.5).variance(jnp.log(10.0)):.0f}")
        60
    """

    dispersion: Any

    positive_fields: ClassVar[tuple[str, ...]] = ("dispersion",)

    def __init__(self, dispersion: ArrayInput | None = None) -> None:
        self.dispersion = _read_positive("dispersion", dispersion)

    def _log_density(self, y: Values, signal: Values) -> Values:
        alpha, count = self._value("dispersion", y), jnp.where(y > 0, y, 1)
        size, odds, spread = 1 / alpha, signal + jnp.log(alpha), jnp.log1p(alpha * count)
        peak = _stirling_error(count + size) - _stirling_error(count) - _stirling_error(size)
        peak -= (_LOG_TWO_PI + jnp.log(count) + spread) / 2
        misfit = _deviance(count, jnp.log1p(size / count) - jax.nn.softplus(-odds))
        misfit += _deviance(size, spread - jax.nn.softplus(odds))
        return jnp.where(y > 0, peak - misfit, -size * jax.nn.softplus(odds))

    def _slopes(self, y: Values, signal: Values) -> tuple[Values, Values]:
        alpha = self._value("dispersion", y)
        p, q = (jax.nn.sigmoid(sign * (signal + jnp.log(alpha))) for sign in (1, -1))
        return y * q - p / alpha, (y + 1 / alpha) * p * q

    def variance(self, signal: Values) -> Values:
        return jnp.exp(signal) + self._value("dispersion", signal) * jnp.exp(2 * signal)

    def draw(self, key: PRNGKeyArray, signal: Values) -> Values:
        alpha, keys = self._value("dispersion", signal), jax.random.split(key)
        gamma = jax.random.gamma(keys[1], 1 / alpha, dtype=drawn_dtype(alpha.dtype)).astype(alpha.dtype)
        return _counts(keys[0], jnp.exp(signal) * alpha * gamma)

    def _moments(self, mean: Float[Array, " m"], cov: Float[Array, "m m"]) -> Moments:
        rate, spread = super()._moments(mean, cov)
        return rate, spread + jnp.diag(self._value("dispersion", mean) * rate**2 * jnp.exp(jnp.diag(cov)))


class Bernoulli(LogConcave):
    """Readings of 0 or 1, whose log odds are the signal.

    Example:
        >>> print(f"{jnp.exp(jplg.Bernoulli()(1, 0.0)):.2f}")
        0.50
    """

    largest: ClassVar[float | None] = 1

    def _log_density(self, y: Values, signal: Values) -> Values:
        return -y * jax.nn.softplus(-signal) - (1 - y) * jax.nn.softplus(signal)

    def _slopes(self, y: Values, signal: Values) -> tuple[Values, Values]:
        return y * jax.nn.sigmoid(-signal) - (1 - y) * jax.nn.sigmoid(signal), self.variance(signal)

    def mean(self, signal: Values) -> Values:
        return jax.nn.sigmoid(signal)

    def variance(self, signal: Values) -> Values:
        return jax.nn.sigmoid(signal) * jax.nn.sigmoid(-signal)

    def draw(self, key: PRNGKeyArray, signal: Values) -> Values:
        noise = jax.random.logistic(key, signal.shape, drawn_dtype(signal.dtype)).astype(signal.dtype)
        return _discrete((signal + noise > 0).astype(signal.dtype), signal)

    def _link(self, y: AnyArray, pad: float = 0.5) -> AnyArray:
        return namespace(y).log((y + pad) / (1 + pad - y))

    def _moments(self, mean: Float[Array, " m"], cov: Float[Array, "m m"]) -> Moments:
        """The chances are by quadrature, and the covariances between channels are those of a regression."""
        nodes = np.linspace(-6, 6, 241)
        weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
        nodes, weights = (a.astype(mean.dtype) for a in (nodes, weights))
        points = mean[:, None] + jnp.outer(
            jnp.sqrt(jnp.diag(cov) + np.finfo(cov.dtype).tiny), jnp.asarray(nodes)
        )
        chance, slope = self.mean(points) @ weights, self.variance(points) @ weights
        own = chance * (self.mean(-points) @ weights)
        return chance, jnp.where(np.eye(len(mean), dtype=bool), jnp.diag(own), jnp.outer(slope, slope) * cov)


class StudentT(Density):
    """The signal plus noise with heavy tails, so that an outlier hardly moves the states.

    Args:
        df: The degrees of freedom: a positive number, or `(m,)`. Up to 2 the noise has infinite variance.
        scale: Its scale, likewise. Leave either out for `fit` to estimate it.

    Example:
        >>> print(f"{jplg.StudentT(4, 2.0).variance(jnp.zeros(())):.0f}")
        8
    """

    df: Any
    scale: Any

    positive_fields: ClassVar[tuple[str, ...]] = ("df", "scale")
    largest: ClassVar[float | None] = None

    def __init__(self, df: ArrayInput | None = None, scale: ArrayInput | None = None) -> None:
        self.df, self.scale = _read_positive("df", df), _read_positive("scale", scale)

    def _log_density(self, y: Values, signal: Values) -> Values:
        df, scale = self._value("df", y), self._value("scale", y)
        peak = (df * jnp.log1p(1 / df) - 1 - _LOG_TWO_PI) / 2 - jnp.log(scale)
        peak += _stirling_error((df + 1) / 2) - _stirling_error(df / 2)
        return peak - (df + 1) / 2 * jnp.log1p(((y - signal) / scale) ** 2 / df)

    def mean(self, signal: Values) -> Values:
        return signal

    def variance(self, signal: Values) -> Values:
        df, scale = self._value("df", signal), self._value("scale", signal)
        return jnp.where(df > 2, scale**2 * df / jnp.where(df > 2, df - 2, 1), np.inf)

    def draw(self, key: PRNGKeyArray, signal: Values) -> Values:
        df, scale = self._value("df", signal), self._value("scale", signal)
        dtype = drawn_dtype(df.dtype)
        return signal + scale * jax.random.t(key, df.astype(dtype), signal.shape, dtype).astype(df.dtype)

    def _link(self, y: AnyArray, pad: float = 0.5) -> AnyArray:
        return y

    def _moments(self, mean: Float[Array, " m"], cov: Float[Array, "m m"]) -> Moments:
        return mean, cov + jnp.diag(jnp.minimum(self.variance(mean), huge_variance(mean.dtype)))


class OwnDensity(eqx.Module):
    """The user's functions in the place of a ready-made density."""

    log_density: Callable[..., ArrayInput]
    expected: Callable[..., ArrayInput] | None
    spread: Callable[..., ArrayInput] | None

    def __call__(self, y: Values, signal: Values) -> Any:
        return self.log_density(y, signal)

    def mean(self, signal: Values) -> Values:
        return signal if self.expected is None else jnp.broadcast_to(self.expected(signal), signal.shape)

    def variance(self, signal: Values) -> Values:
        return jnp.broadcast_to(0 * signal if self.spread is None else self.spread(signal), signal.shape)


READY_MADE = {kind.__name__: kind for kind in (Poisson, NegativeBinomial, Bernoulli, StudentT)}


def _read_positive(name: str, value: ArrayInput | None) -> Any:
    if value is None:
        return None
    array = as_parameter(name, value)
    if array.ndim > 1 or (readable(array) and not (np.isfinite(array) & (np.asarray(array) > 0)).all()):
        raise ValueError(f"{name} must be a finite number above zero, or one for each channel; got {value}.")
    return array


def _deviance(count: Values, log_ratio: Values) -> Values:
    """`count log(count / mean) + mean - count`, from the logarithm of `mean / count`."""
    return count * (jnp.expm1(log_ratio) - log_ratio)


def _stirling_error(x: Values) -> Values:
    """`log x!` less Stirling's formula, for any x above zero. The series is summed at x + 8."""
    shifted = x + 8
    series = sum(term * shifted ** (2 * k - 13) for k, term in enumerate(_STIRLING))
    return (
        series + (x + 0.5) * jnp.log1p(8 / x) - 8 - jnp.log(math.prod(1 - k / shifted for k in range(1, 8)))
    )


def _counts(key: PRNGKeyArray, rate: Values) -> Values:
    keys, fixed = jax.random.split(key), lax.stop_gradient(rate)
    z = normal(keys[0], rate.shape, rate.dtype)
    large = jnp.round(fixed + jnp.sqrt(fixed) * z + (z**2 - 1) / 6)
    small = jax.random.poisson(keys[1], jnp.where(fixed < _LARGE_RATE, fixed, 0)).astype(rate.dtype)
    return _discrete(jnp.where(fixed < _LARGE_RATE, small, large), rate)


def _discrete(drawn: Values, source: Values) -> Values:
    return drawn + 0 * refusing_derivative(source, _DISCRETE)
