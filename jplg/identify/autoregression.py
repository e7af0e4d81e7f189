"""Autoregressions with inputs. Each is a PLG with C = 0, and stays consistent under feedback."""

import itertools
from typing import NamedTuple

import numpy as np

from jplg.identify.episodes import Episodes, Windows, compress, covariance, flatten, least_squares
from jplg.identify.kalman_numpy import System, smooth_readings

_MOST_STATES = 64


class Autoregression(NamedTuple):
    """`y[t] = sum over j of past[:, j] @ (y, u)[t - 1 - j] + D u[t] + intercept + noise`.

    `parameters` is the effective number of coefficients, which shrinkage makes less than their count.
    """

    past: np.ndarray
    D: np.ndarray
    intercept: np.ndarray
    noise_cov: np.ndarray
    parameters: float

    @property
    def lags(self) -> int:
        return self.past.shape[1]


def history(windows: Windows) -> np.ndarray:
    """`(N, width, m + l)`: readings beside inputs, the latest step first."""
    return np.concatenate([windows.y, windows.u], axis=-1)[:, ::-1]


def most_lags(episodes: Episodes) -> int:
    """The longest past that keeps a third of the steps usable, with three of them for each coefficient."""
    lengths = episodes.running.sum(axis=1)
    width = episodes.channels + episodes.inputs
    lags = np.arange(1, _MOST_STATES // episodes.channels + 1)
    usable = np.maximum(lengths[:, None] - lags, 0).sum(axis=0)
    return max(1, int(((usable >= 3 * (lags + 1) * width) & (3 * usable >= lengths.sum())).sum()))


def _triangle(windows: Windows, feedthrough: bool) -> tuple[np.ndarray, np.ndarray]:
    """The QR triangle and the means of the columns (current input, past steps, current reading)."""
    current = windows.u[:, -1] if feedthrough else windows.u[:, -1, :0]
    table = np.hstack([current, flatten(history(windows)[:, 1:]), windows.y[:, -1]])
    mean = table.mean(axis=0)
    return compress(table - mean), mean


def choose_lags(episodes: Episodes, feedthrough: bool) -> tuple[int, int]:
    """The lags that BIC and AIC prefer. One triangle holds the residuals of all the nested regressions."""
    m, l, most = episodes.channels, episodes.inputs, most_lags(episodes)
    windows = episodes.windows(most + 1)
    triangle, _ = _triangle(windows, feedthrough)
    count, sizes = len(windows.y), l * feedthrough + (m + l) * np.arange(1, most + 1)
    misfit = count * np.array([_log_det_of_square(triangle[size:, -m:]) for size in sizes])
    # Hurvich and Tsai's correction: plain AIC runs to the longest past when data are few.
    corrected = 2 * count / np.maximum(count - sizes - m - 2, 1)
    bic, aic = (1 + int(np.argmin(misfit + price * m * sizes)) for price in (np.log(count), corrected))
    return bic, max(bic, aic)


def unexplained(episodes: Episodes, lags: int, feedthrough: bool) -> np.ndarray:
    """The standard deviation of each channel given the past and the channels before it."""
    windows = episodes.windows(lags + 1)
    triangle, _ = _triangle(windows, feedthrough)
    return np.abs(np.diag(triangle))[-episodes.channels :] / len(windows.y) ** 0.5


def _log_det_of_square(table: np.ndarray) -> float:
    return float(np.linalg.slogdet(table.T @ table)[1])


def autoregression(episodes: Episodes, lags: int, feedthrough: bool) -> Autoregression:
    """Fits by ridge regression, under the prior with the greatest marginal likelihood.

    The priors tried centre on white noise or a random walk, and let distant steps matter less. Each
    principal axis of the noise gets its own, since the difference between two sensors that almost agree
    must be fitted far more closely than either. With ample data the result is least squares.
    """
    m, l = episodes.channels, episodes.inputs
    windows = episodes.windows(lags + 1)
    triangle, mean = _triangle(windows, feedthrough)
    regressors, targets, count = triangle[:, :-m], triangle[:, -m:], len(windows.y)
    current = l * feedthrough
    errors = targets - regressors @ least_squares(regressors, targets).T
    axes, noise = np.linalg.svd(errors)[2], np.linalg.norm(errors, axis=0) / count**0.5
    walk = axes @ np.eye(m, regressors.shape[1], k=current)
    fits = []
    for decay, reach in itertools.product((0, 1, 2), (0.3, 3, 30) if l else (1,)):
        by_lag = np.outer(np.arange(1.0, lags + 1) ** -decay, np.r_[1 / noise, np.full(l, reach)])
        spread = np.r_[np.full(current, reach), by_lag.ravel()]
        fits += _ridge(regressors, targets @ axes.T, count, spread, centres=(0 * walk, walk))
    evidence, rows, freedom = (np.array(part) for part in zip(*fits, strict=True))
    best = evidence.argmax(axis=0), np.arange(m)
    coefficients = axes.T @ rows[best]
    residuals = (targets - regressors @ coefficients.T) @ axes.T / np.sqrt(count - freedom[best] - 1) @ axes
    return Autoregression(
        past=coefficients[:, current:].reshape(m, lags, m + l),
        D=coefficients[:, :l] if feedthrough else np.zeros((m, l)),
        intercept=mean[-m:] - coefficients @ mean[:-m],
        noise_cov=residuals.T @ residuals,
        parameters=freedom[best].sum() + m,
    )


def _ridge(
    regressors: np.ndarray,
    targets: np.ndarray,
    count: int,
    spread: np.ndarray,
    centres: tuple[np.ndarray, ...],
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each centre: every target's log evidence, coefficients and degrees of freedom, at its best."""
    left, values, right = np.linalg.svd(regressors * spread, full_matrices=False)
    strengths = np.logspace(-12, 8, 41)[:, None]
    signal = strengths * values**2
    fits = []
    for centre in centres:
        surprise = targets - regressors @ centre.T
        along = left.T @ surprise
        misfit = ((surprise - left @ along) ** 2).sum(axis=0) + 1 / (1 + signal) @ along**2
        evidence = -(np.log1p(signal).sum(axis=1, keepdims=True) + (count - 1) * np.log(misfit)) / 2
        best = evidence.argmax(axis=0)
        step = strengths[best] * values / (1 + signal[best])
        fits.append((evidence.max(axis=0), centre + (along.T * step) @ right * spread, step @ values))
    return fits


def realise(model: Autoregression, episodes: Episodes) -> System:
    """The same model in observer form, started from the pooled moments of its state.

    The state is the next `lags` readings, each less its regression on those before it. The readings
    themselves would do too, but an unstable plant's grow so fast that float32 could not hold the model.
    """
    (m, l), lags = model.D.shape, model.lags
    n, past = m * lags, model.past.swapaxes(0, 1)
    windows = episodes.windows(lags)
    steps, states = history(windows)[:, ::-1], windows.y - windows.u @ model.D.T
    for lag in range(1, lags):
        states[:, lag:] -= steps[:, :-lag] @ past[lag - 1].T
    states, past = flatten(states), past.reshape(n, m + l)
    A, Q = np.eye(n, k=m), np.zeros((n, n))
    A[:, :m], Q[-m:, -m:] = past[:, :m], model.noise_cov
    return System(
        A=A,
        B=past[:, m:] + past[:, :m] @ model.D,
        H=np.eye(m, n),
        D=model.D,
        Q=Q,
        R=np.zeros((m, m)),
        cross_cov=np.zeros((n, m)),
        state_offset=np.r_[np.zeros(n - m), model.intercept],
        observation_offset=np.zeros(m),
        initial_mean=states.mean(axis=0),
        initial_cov=covariance(states, states),
    )


# Filling gaps, so that regressions on long windows can start. No model is ever scored on filled data.

_MOST_FILLING_STATES = 24


def fill_gaps(episodes: Episodes, feedthrough: bool) -> Episodes:
    """Stochastic EM on standardised data: fits an autoregression, draws the gaps from it, and repeats.

    Expected values in place of draws would make the series look smoother than it is. The seed is fixed.
    """
    gaps = episodes.gaps
    if not gaps.any():
        return episodes
    random, filled = np.random.default_rng(0), _interpolate(episodes, gaps)
    # EM forgets the interpolation at a rate set by the share that is missing.
    missing = gaps.sum(axis=(0, 1)).max() / episodes.running.sum()
    for _ in range(2 + round(12 * missing)):
        lags = min(choose_lags(filled, feedthrough)[1], max(1, _MOST_FILLING_STATES // episodes.channels))
        drawn = _draw(autoregression(filled, lags, feedthrough), episodes, filled, random)
        filled = episodes._replace(y=np.where(gaps, drawn, episodes.y))
    return filled


def _interpolate(episodes: Episodes, gaps: np.ndarray) -> Episodes:
    """Straight lines, with a little noise so that a long gap does not look perfectly predictable."""
    y, time = episodes.y.copy(), np.arange(episodes.y.shape[1])
    for episode, channel in zip(*np.nonzero(gaps.any(axis=1)), strict=True):
        series, holes = y[episode, :, channel], gaps[episode, :, channel]
        seen = np.isfinite(series)
        series[holes] = np.interp(time[holes], time[seen], series[seen]) if seen.any() else 0.0
    return episodes._replace(y=y + 1e-3 * gaps * np.random.default_rng(1).standard_normal(y.shape))


def _draw(
    model: Autoregression, episodes: Episodes, filled: Episodes, random: np.random.Generator
) -> np.ndarray:
    """A draw given the readings: the smoother's mean, after drawn process noise is fed in as an input."""
    system, m = realise(model, filled), episodes.channels
    noise = np.vstack([np.zeros((system.dim - m, m)), np.linalg.cholesky(model.noise_cov)])
    system = system._replace(B=np.hstack([system.B, noise]), D=np.pad(system.D, [(0, 0), (0, m)]))
    u = np.concatenate([episodes.u, random.standard_normal(episodes.y.shape)], axis=-1)
    return smooth_readings(system, Episodes(episodes.y, u))
