"""Predictor-based subspace identification: a long autoregression, compressed to a few states.

The states are the combinations of the past that best predict the future. Future inputs never enter a
regression, so the estimate is consistent under feedback.
"""

from collections.abc import Callable

import numpy as np

from jplg.identify.autoregression import Autoregression, history
from jplg.identify.episodes import Episodes, compress, covariance, flatten, least_squares
from jplg.identify.kalman_numpy import System


def compressor(long: Autoregression, episodes: Episodes, feedthrough: bool) -> Callable[[int], System]:
    """Gives a function from a dimension, at most `m * long.lags`, to an estimate of that dimension."""
    windows = episodes.windows(long.lags + 1)
    steps = history(windows)
    before, after = flatten(steps[:, 1:]), flatten(steps[:, :-1])
    centre = before.mean(axis=0)
    directions = _predictive_directions(long, before - centre)
    states, next_states = (before - centre) @ directions, (after - centre) @ directions
    y, u = windows.y[:, -1], windows.u[:, -1]
    return lambda dim: _regress(states[:, :dim], next_states[:, :dim], y, u, feedthrough)


def _predictive_directions(long: Autoregression, past: np.ndarray) -> np.ndarray:
    """Columns that turn the past into uncorrelated states of unit variance, the most useful first."""
    whitened = np.linalg.solve(np.linalg.cholesky(long.noise_cov), flatten(long.past))
    width = long.past.shape[-1]
    # Block i is what today's past adds to the one-step prediction made i steps from now.
    reach = np.vstack([np.pad(whitened[:, i * width :], [(0, 0), (0, i * width)]) for i in range(long.lags)])
    left, values, _ = np.linalg.svd(reach @ compress(past).T, full_matrices=False)
    useful = values > 1e-12 * values[0]
    return reach.T @ left[:, useful] / values[useful] * len(past) ** 0.5


def _regress(
    states: np.ndarray, next_states: np.ndarray, y: np.ndarray, u: np.ndarray, feedthrough: bool
) -> System:
    (count, n), m, l = states.shape, y.shape[1], u.shape[1]
    known = np.hstack([states, np.ones((count, 1)), u])
    shown = known if feedthrough else known[:, : n + 1]
    observe = least_squares(shown, y)
    innovations = y - shown @ observe.T
    H, R = observe[:, :n], covariance(innovations, innovations)
    # With fewer states than channels, a PLG learns only from the part of an innovation that H explains.
    heard = np.eye(m) if n >= m else np.linalg.solve(R, H).T
    advance = least_squares(np.hstack([known, innovations @ heard.T]), next_states)
    noise = next_states - known @ advance[:, : n + 1 + l].T
    return System(
        A=advance[:, :n],
        B=advance[:, n + 1 : n + 1 + l],
        H=H,
        D=observe[:, n + 1 :] if feedthrough else np.zeros((m, l)),
        Q=covariance(noise, noise),
        R=R,
        cross_cov=advance[:, n + 1 + l :] @ heard @ R,
        state_offset=advance[:, n],
        observation_offset=observe[:, n],
        initial_mean=np.zeros(n),
        initial_cov=np.eye(n),
    )
