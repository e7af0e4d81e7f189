"""Methods that wrap another: iteration, and the rejection of outliers."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jplg.core.checks import check_count
from jplg.methods.base import Method, Rule
from jplg.methods.sigma import Unscented, read_number


class Iterated(Method):
    """Linearise again about the posterior, which is narrower than the prior and nearer the truth.

    Around `Extended()` this gives the iterated extended filter and smoother, which are Gauss-Newton steps to
    the mode. Around sigma points it is posterior linearisation. The steps are not damped.

    Args:
        method: A Gaussian method. By default, `Unscented()`.
        updates: How many times each update linearises `h`.
        passes: How many times `smooth` linearises the whole trajectory, the filter's pass included.
    """

    method: Method
    updates: int = eqx.field(static=True)
    passes: int = eqx.field(static=True)

    def __init__(self, method: Any = None, *, updates: Any = 5, passes: Any = 5) -> None:
        self.method = _read_inner(method, Iterated)
        self.updates, self.passes = check_count("updates", updates), check_count("passes", passes)


class Gated(Method):
    """Treat as missing each reading whose innovation is too large, by the chi-squared test.

    The result's `rejected` says which. They add nothing to the log-likelihood, so do not fit a model through
    a gate: find the outliers first, and mark them NaN.

    Args:
        method: A Gaussian method. By default, `Unscented()`.
        probability: The chance that a reading passes, if the model is right.
        sizes: How many consecutive channels are judged together: one number, such as 2 for sightings of
            range and bearing, or a number for each sensor. By default, the whole row.
    """

    method: Method
    probability: float = eqx.field(static=True)
    sizes: int | tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, method: Any = None, *, probability: Any = 0.9999, sizes: Any = None) -> None:
        self.method, self.probability = _read_inner(method, Gated), read_number("probability", probability)
        if not 0 < self.probability < 1:
            raise ValueError(f"probability must be between 0 and 1, got {probability}.")
        if np.ndim(sizes):
            self.sizes = tuple(check_count("Each of sizes", size) for size in sizes)
        else:
            self.sizes = None if sizes is None else check_count("sizes", sizes)

    def groups(self, channels: int) -> np.ndarray:
        """The group of each channel."""
        sizes = channels if self.sizes is None else self.sizes
        counts = [sizes] * (channels // sizes) if isinstance(sizes, int) else sizes
        if sum(counts) != channels:
            raise ValueError(f"Gated's sizes must divide up the {channels} channels, got {self.sizes}.")
        return np.repeat(np.arange(len(counts)), counts)

    def limit(self, freedom: int) -> float:
        """The largest squared Mahalanobis distance that passes: a quantile of chi-squared, by bisection."""
        low, high = 0.0, 100.0 + 4 * freedom
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if _tail(freedom, middle) > 1 - self.probability else (low, middle)
        return high


class Plan(NamedTuple):
    """A Gaussian method with its wrappers taken off."""

    rule: Rule
    updates: int = 1
    passes: int = 1
    gate: Gated | None = None


def plan_of(method: Any) -> Plan:
    if isinstance(method, Iterated):
        return plan_of(method.method)._replace(updates=method.updates, passes=method.passes)
    if isinstance(method, Gated):
        return plan_of(method.method)._replace(gate=method)
    return Plan(method)


def _read_inner(method: Any, wrapper: type) -> Method:
    inner = method = Unscented() if method is None else method
    while isinstance(inner, Iterated | Gated) and not isinstance(inner, wrapper):
        inner = inner.method
    if not isinstance(inner, Rule):
        raise TypeError(
            f"{wrapper.__name__}'s method must be a Gaussian method, such as Extended(); got {inner!r}."
        )
    return method


def _tail(freedom: int, x: float) -> float:
    """The chance that a chi-squared variable exceeds `x`."""
    powers = np.arange(freedom % 2 / 2, freedom / 2)
    series = sum(math.exp(a * math.log(x / 2) - x / 2 - math.lgamma(a + 1)) for a in powers)
    return float(series + freedom % 2 * math.erfc(math.sqrt(x / 2)))
