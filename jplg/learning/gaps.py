"""Filling gaps, so that regressions on long windows can start. No model is ever scored on filled data."""

import numpy as np

from jplg.learning.autoregression import Autoregression, autoregression, choose_lags, realise
from jplg.learning.episodes import Episodes
from jplg.learning.system import smooth_readings

_MOST_STATES = 24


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
        lags = min(choose_lags(filled, feedthrough)[1], max(1, _MOST_STATES // episodes.channels))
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
