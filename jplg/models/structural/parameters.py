"""The parameters of a part: their shapes, the values that they may take, and where a search starts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import AnyArray, namespace

_INSIDE = 1 - 1e-6  # Keeps the roots of a polynomial off the unit circle, whatever the rounding.


@dataclasses.dataclass(frozen=True)
class Domain:
    """Any real number. A domain maps free numbers to its values, so that a search cannot leave it."""

    def value(self, free: AnyArray, unit: AnyArray) -> AnyArray:
        return unit * free

    def free(self, value: np.ndarray, unit: np.ndarray) -> np.ndarray:
        return value / unit

    @property
    def limits(self) -> tuple[float, float]:
        return -math.inf, math.inf


@dataclasses.dataclass(frozen=True)
class Variance(Domain):
    """Above the deviation `unit`, steps are relative. Below it they are absolute, and so can reach zero."""

    def value(self, free: AnyArray, unit: AnyArray) -> AnyArray:
        return (unit * namespace(free).sinh(free)) ** 2

    def free(self, value: np.ndarray, unit: np.ndarray) -> np.ndarray:
        return np.arcsinh(np.sqrt(value) / unit)

    @property
    def limits(self) -> tuple[float, float]:
        return 0, math.inf


@dataclasses.dataclass(frozen=True)
class Interval(Domain):
    lower: float
    upper: float

    def value(self, free: AnyArray, unit: AnyArray) -> AnyArray:
        return self.lower + (self.upper - self.lower) * namespace(free).sin(unit * free) ** 2

    def free(self, value: np.ndarray, unit: np.ndarray) -> np.ndarray:
        # The limits themselves are stationary points, from which no search would move.
        share = np.clip((value - self.lower) / (self.upper - self.lower), 1e-4, 1 - 1e-4)
        return np.arcsin(np.sqrt(share)) / unit

    @property
    def limits(self) -> tuple[float, float]:
        return self.lower, self.upper


@dataclasses.dataclass(frozen=True)
class Period(Interval):
    """A period, searched by its frequency."""

    def value(self, free: AnyArray, unit: AnyArray) -> AnyArray:
        return 1 / Interval(1 / self.upper, 1 / self.lower).value(free, unit)

    def free(self, value: np.ndarray, unit: np.ndarray) -> np.ndarray:
        return Interval(1 / self.upper, 1 / self.lower).free(1 / value, unit)


@dataclasses.dataclass(frozen=True)
class Polynomial(Domain):
    """Stationary AR or invertible MA coefficients along the last axis, by their partial autocorrelations."""

    moving_average: bool

    def value(self, free: AnyArray, unit: AnyArray) -> AnyArray:
        xp = namespace(free)
        # A moving average's best root often lies on the unit circle, which a sine reaches.
        partial = _INSIDE * (xp.sin(free) if self.moving_average else xp.tanh(free))
        coefficients = partial[..., :1]
        for lag in range(1, free.shape[-1]):
            last = partial[..., lag : lag + 1]
            coefficients = xp.concatenate([coefficients - last * coefficients[..., ::-1], last], -1)
        return -coefficients if self.moving_average else coefficients

    def free(self, value: np.ndarray, unit: np.ndarray) -> np.ndarray:
        coefficients, partial = -value if self.moving_average else value, []
        while coefficients.shape[-1]:
            last, rest = coefficients[..., -1:], coefficients[..., :-1]
            coefficients = (rest + last * rest[..., ::-1]) / (1 - last**2)
            partial.append(last)
        inside = np.clip(np.concatenate(partial[::-1], -1) / _INSIDE, -_INSIDE, _INSIDE)
        return (np.arcsin if self.moving_average else np.arctanh)(inside)


class Parameter(NamedTuple):
    """`shape` begins with the channels if the parameter is `channelwise`. NaN in `given` is a free entry."""

    domain: Domain
    shape: tuple[int, ...]
    given: Any
    channelwise: bool = True

    @property
    def public_shape(self) -> tuple[int, ...]:
        """A single channel has no axis."""
        return self.shape[1:] if self.channelwise and self.shape[0] == 1 else self.shape

    def from_public(self, value: AnyArray, name: str) -> AnyArray:
        """A value as users give it, repeated to the full shape. Leading axes are batch axes."""
        xp, public = namespace(value), self.public_shape
        try:
            value = xp.broadcast_to(value, np.broadcast_shapes(value.shape, public))
            return value.reshape(value.shape[: value.ndim - len(public)] + self.shape)
        except (TypeError, ValueError):
            raise ValueError(f"{name} must have shape {public}; got {value.shape}.") from None

    def to_public(self, value: AnyArray) -> AnyArray:
        return value.reshape(value.shape[: value.ndim - len(self.shape)] + self.public_shape)


class Start(NamedTuple):
    """Starting values, the usual one first, and the size of a step. Each broadcasts to `(K, *shape)`.

    The likelihood of several variances often has a maximum for each way of sharing out the noise. A variance
    has a value for each of three `corners`, from which searches approach those maxima from different sides.
    An ARMA has many more, and its polynomials have a value for each of the `scattered` starts.
    """

    values: Sequence[Any]
    unit: Any = 1.0
    corners: Sequence[Any] = ()
    scattered: Sequence[Any] = ()


def variance_start(deviation: np.ndarray, usual: Any, least: Any, corners: Sequence[Any] = ()) -> Start:
    """For a noise whose deviation is usually this share of the innovations', and is just felt at `least`.

    `corners` are shares too, of which zero stands for one that is hardly felt.
    """
    shares = [np.maximum(share, least / 2) for share in corners or (usual, np.sqrt(usual), 0)]
    return Start(
        [(deviation * usual) ** 2], deviation * least, [(deviation * share) ** 2 for share in shares]
    )
