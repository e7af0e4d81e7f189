"""Seasonal ARIMA."""

import functools
import itertools
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from jplg._jax.placing import frozen
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import ArrayInput, check_count, concrete
from jplg.models.structural.blocks import Block, added, placed, scaled
from jplg.models.structural.parameters import Domain, Parameter, Polynomial, Start, Variance, variance_start
from jplg.models.structural.structure import (
    Part,
    Setting,
    check_states,
    harmonics_of,
    read_value,
    read_variance,
)
from jplg.models.structural.summary import Summary

_FREQUENCIES = 26
_RADII = [(0.85, 0.98), (0.97, 0.88)]  # Of the AR and the MA roots, for a notch and for a peak.


def _read_orders(orders: ArrayInput) -> Any:
    if orders is not None and not np.iterable(orders):
        raise TypeError(f"order must be (p, d, q), and seasonal (P, D, Q, period); got {orders!r}.")
    return None if orders is None else tuple(check_count("An order", order, minimum=0) for order in orders)


def _read_drift(value: ArrayInput | None) -> Any:
    return read_value("drift", np.nan if value is True else None if value is False else value)


def _read_coefficients(value: ArrayInput) -> Any:
    return read_value("ARIMA's coefficients", value)


class ARIMA(Part):
    """`φ(L) Φ(Lˢ) ((1 - L)ᵈ (1 - Lˢ)ᴰ y - drift) = θ(L) Θ(Lˢ) noise`, with the exact likelihood.

    The signs are those of R and statsmodels: `φ(L) = 1 - ar[0] L - ...` and `θ(L) = 1 + ma[0] L + ...`.
    Estimates are stationary and invertible, except that a moving average given in part may not be invertible.

    Args:
        order: `(p, d, q)`.
        seasonal: `(P, D, Q, s)`.
        drift: The mean of the differenced series, or True to estimate it.
        ar: `(p,)` coefficients, or `(m, p)`. So `[nan, 0, nan]` leaves out the second lag.
        ma: `(q,)`, likewise.
        seasonal_ar: `(P,)`, likewise.
        seasonal_ma: `(Q,)`, likewise.
        variance: That of the noise.
        name: The part's name, in place of `"arima"`.

    Example:
        >>> from jplg.structural import ARIMA
        >>> walk = ARIMA((1, 1, 0), ar=0.5, variance=1.0).model()
        >>> print(f"{jplg.forecast(walk, [0.0, 4.0], steps=2).mean[1, 0]:.2f}")
        7.00
    """

    wants_noise: ClassVar[bool] = False

    order: tuple[int, int, int] = eqx.field(static=True, converter=_read_orders)
    seasonal: tuple[int, int, int, int] | None = eqx.field(static=True, default=None, converter=_read_orders)
    drift: ArrayInput = eqx.field(
        default=None,
        converter=_read_drift,
        kw_only=True,
    )
    ar: ArrayInput = eqx.field(default=None, converter=_read_coefficients, kw_only=True)
    ma: ArrayInput = eqx.field(default=None, converter=_read_coefficients, kw_only=True)
    seasonal_ar: ArrayInput = eqx.field(default=None, converter=_read_coefficients, kw_only=True)
    seasonal_ma: ArrayInput = eqx.field(default=None, converter=_read_coefficients, kw_only=True)
    variance: ArrayInput = eqx.field(default=None, converter=read_variance, kw_only=True)

    def __check_init__(self) -> None:
        if self.order is None or len(self.order) != 3:
            raise ValueError(f"order must be (p, d, q); got {self.order}.")
        if self.seasonal is not None and (
            len(self.seasonal) != 4 or (any(self.seasonal) and self.seasonal[3] < 2)
        ):
            raise ValueError(
                f"seasonal must be (P, D, Q, period), with a period of 2 or more; got {self.seasonal}."
            )
        (p, d, q), (P, D, Q, s) = self.order, self._seasonal()
        check_states(d + D * s + max(p + P * s, q + Q * s + 1))
        if self.drift is not None and not d + D:
            raise ValueError("drift needs differencing. Without that, the mean is a Constant().")
        for name, count in self._counts().items():
            given = getattr(self, name)
            if given is not None and (given.shape[-1:] or (1,)) != (count,):
                raise ValueError(f"{name} must have shape ({count},) for these orders; got {given.shape}.")

    def parameters(self, setting: Setting) -> dict[str, Parameter]:
        m, parameters = setting.channels, {}
        for name, count in self._counts().items():
            given = getattr(self, name)
            whole = given is None or (concrete(given) and np.isnan(given).all())
            if count:
                parameters[name] = Parameter(
                    Polynomial("ma" in name) if whole else Domain(), (m, count), given
                )
        if self.drift is not None:
            parameters["drift"] = Parameter(Domain(), (m,), self.drift)
        return parameters | {"variance": Parameter(Variance(), (m,), self.variance)}

    def block(self, values: dict[str, AnyArray], setting: Setting) -> Block:
        """The states are the last few values of the series, and then an ARMA in Harvey's form."""
        s, m, k = self._seasonal()[3], setting.channels, len(self._differences()) - 1
        ar, ma = (_product(values, name, sign, s) for name, sign in (("ar", -1), ("ma", 1)))
        H, A = _shifts(self.order[1], self._seasonal()[1], s, n := k + max(ar.shape[-1] - 1, ma.shape[-1]))
        A = added(A, placed(-ar[..., 1:, None], (n, n), k, k)) if ar.shape[-1] > 1 else A
        variance, shock = values["variance"][..., None, None], ma.astype(values["variance"].dtype)
        shock = shock.reshape((1,) * (variance.ndim - 1 - shock.ndim) + shock.shape)
        variance = variance.reshape((1,) * (shock.ndim + 1 - variance.ndim) + variance.shape)
        Q = placed(variance * shock[..., :, None] * shock[..., None, :], (n, n), k, k)
        offsets = {}
        if "drift" in values:
            push = scaled(values["drift"], np.eye(n)[0])
            offsets = {
                "observation_offset": values["drift"],
                "state_offset": push.reshape(*push.shape[:-2], -1),
            }
        return Block.channelwise(m, A, H, Q, np.arange(n) < k, **offsets)

    def starts(self, summary: Summary, setting: Setting) -> dict[str, Start]:
        deviation, starts = summary.deviation, {}
        for name, count in self._counts().items():
            firsts = (-0.3, 0.6, -0.9) if "ma" in name else (0.2, 0.9, -0.6)
            starts[name] = Start([first * np.eye(1, count)[0] for first in firsts])
        (p, _, q), whole = self.order, self.ar is None or bool(np.isnan(self.ar).all())
        if not setting.unobserved:
            nested = summary.autoregressions(self._differences(), p)
            if not whole:
                nested[..., -1, 1:] = -summary.subset_autoregression(self._differences(), self.ar)
            starts["ar"] = Start([-nested[..., -1, 1:]])
            if q > (p == 0) or not whole:
                matrices, ma = _scattered(p, q)
                starts["ar"] = starts["ar"]._replace(
                    scattered=-np.einsum("kmol,solp->skmp", nested, matrices[..., 1:])
                )
                starts["ma"] = Start(starts["ma"].values[:1], scattered=list(ma))
        variance = Start([deviation**2], 0.1 * deviation)
        if setting.unobserved:
            variance = variance_start(deviation, 0.5, 0.1, (0.5, 0, 1))
        return starts | {"drift": Start([0.0], deviation), "variance": variance}

    def frequencies(self, taken: frozenset[float]) -> frozenset[float]:
        _, D, _, s = self._seasonal()
        return frozenset([0.0] * (self.order[1] + D) + (harmonics_of(s, s // 2) if D else []))

    def _differences(self) -> np.ndarray:
        return _differences(self.order[1], *self._seasonal()[1::2])

    def _seasonal(self) -> tuple[int, int, int, int]:
        return self.seasonal or (0, 0, 0, 0)

    def _counts(self) -> dict[str, int]:
        (p, _, q), (P, _, Q, _) = self.order, self._seasonal()
        return {"ar": p, "ma": q, "seasonal_ar": P, "seasonal_ma": Q}


@functools.cache
def _scattered(p: int, q: int) -> tuple[np.ndarray, np.ndarray]:
    """Many ARMAs: matrices that make their AR polynomials from fitted ones of each order; and their MAs.

    The highest maximum is often a smaller model times a pair of AR and MA roots that nearly cancel, and so
    make one narrow peak or notch in the spectrum. There is a start for each frequency. Others are random.
    """
    rng, factors = np.random.default_rng(0), []

    def drawn(count: int, reach: float) -> np.ndarray:
        return np.r_[1, Polynomial(True).value(rng.uniform(-reach, reach, count), np.ones(count))]

    for angle in np.linspace(0, np.pi, _FREQUENCIES):
        degree = 1 if angle in (0, np.pi) else 2
        for radii in _RADII * (3 - degree) if min(p, q) >= degree else ():
            ar, ma = (np.poly(r * np.exp([1j * angle, -1j * angle])[:degree]).real for r in radii)
            factors.append((ar, np.convolve(ma, drawn(q - degree, 0.6))))
    for _, degree in itertools.product(range(2 * (p + q)), (0, max(p - 1, 0), p)):
        factors.append((drawn(degree, 1.4), drawn(q, 1.4)))
    matrices = np.zeros((len(factors), p + 1, p + 1, p + 1))
    for matrix, (ar, _) in zip(matrices, factors, strict=True):
        for lag in range((order := p + 1 - len(ar)) + 1):
            matrix[order, lag, lag : lag + len(ar)] = ar
    return matrices, np.array([ma[1:] for _, ma in factors])


@functools.cache
def _differences(d: int, D: int, period: int) -> np.ndarray:
    """The coefficients of `(1 - L)ᵈ (1 - Lˢ)ᴰ`, from lag 0."""
    factors = (np.r_[1, np.zeros(lag - 1), -1] for lag in [1] * d + [period] * D)
    return frozen(functools.reduce(np.convolve, factors, np.ones(1)))


@functools.lru_cache(maxsize=8)
def _shifts(d: int, D: int, period: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """H, and A without the autoregression."""
    k = len(differences := _differences(d, D, period)) - 1
    H, A = np.r_[-differences[1:], 1, np.zeros(n - k - 1)], np.zeros((n, n))
    A[:k, :k], A[k:, k:] = np.eye(k, k=-1), np.eye(n - k, k=1)
    A[: min(k, 1)] = H
    return frozen(H), frozen(A)


def _product(values: dict[str, AnyArray], name: str, sign: int, period: int) -> AnyArray:
    """The coefficients of the plain polynomial times the seasonal one, from lag 0."""
    plain: AnyArray = np.ones(1)
    if name in values:
        xp, own = namespace(values[name]), sign * values[name]
        plain = xp.concatenate([xp.ones_like(own[..., :1]), own], -1)
    if (seasonal := values.get(f"seasonal_{name}")) is None:
        return plain
    size, terms = plain.shape[-1] + period * seasonal.shape[-1], []
    for lag in range(seasonal.shape[-1]):
        left, right = namespace(plain, seasonal).broadcast_arrays(sign * seasonal[..., lag : lag + 1], plain)
        terms.append(placed(left * right.astype(left.dtype), (size,), (lag + 1) * period))
    return added(placed(plain, (size,), 0), *terms)
