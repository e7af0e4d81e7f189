"""Data as the eager estimators hold it: NumPy float64, one batch axis, cut into windows of time."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Windows(NamedTuple):
    """Runs of steps: `y` is `(N, width, m)`, `u` is `(N, width, l)`, and `time` is where each begins."""

    y: np.ndarray
    u: np.ndarray
    episode: np.ndarray
    time: np.ndarray


class Episodes(NamedTuple):
    """`y` is `(K, T, m)` with NaN for what is missing, and `u` is `(K, T, l)`, where l may be zero."""

    y: np.ndarray
    u: np.ndarray

    @property
    def channels(self) -> int:
        return self.y.shape[-1]

    @property
    def inputs(self) -> int:
        return self.u.shape[-1]

    @property
    def readings(self) -> int:
        return int(np.isfinite(self.y).sum())

    @property
    def running(self) -> np.ndarray:
        """`(K, T)`: true up to each episode's last reading."""
        seen = np.isfinite(self.y).any(axis=-1)
        return np.logical_or.accumulate(seen[:, ::-1], axis=1)[:, ::-1]

    @property
    def gaps(self) -> np.ndarray:
        """`(K, T, m)`: true for a missing reading that is not padding."""
        return np.isnan(self.y) & self.running[..., None]

    def head(self, steps: int) -> "Episodes":
        return Episodes(self.y[:, :steps], self.u[:, :steps])

    def trimmed(self) -> "Episodes":
        """Without the episodes that hold no reading, or the padding that all share."""
        running = self.running
        kept = running.any(axis=1)
        return Episodes(self.y[kept], self.u[kept]).head(int(running.any(axis=0).sum()))

    def sample(self, steps: int, longest: int) -> "Episodes":
        """About `steps` steps at most, spread evenly over the data, with long records cut into pieces."""
        count, length = self.y.shape[:2]
        pieces = -(-length // longest)
        padding = [(0, 0), (0, -length % pieces), (0, 0)]
        y, u = np.pad(self.y, padding, constant_values=np.nan), np.pad(self.u, padding)
        shape = count * pieces, y.shape[1] // pieces
        cut = Episodes(y.reshape(*shape, self.channels), u.reshape(*shape, self.inputs)).trimmed()
        wanted = -(-len(cut.y) * steps // cut.running.sum())
        kept = np.linspace(0, len(cut.y) - 1, min(wanted, len(cut.y))).round().astype(int)
        return Episodes(cut.y[kept], cut.u[kept]).trimmed()

    def window_starts(self, width: int) -> tuple[np.ndarray, ...]:
        """The episode and the time of every run of `width` steps with nothing missing."""
        if width > self.y.shape[1]:
            return np.zeros(0, int), np.zeros(0, int)
        complete = np.isfinite(self.y).all(axis=-1)
        return np.nonzero(sliding_window_view(complete, width, axis=1).all(axis=-1))

    def windows(self, width: int) -> Windows:
        episode, time = self.window_starts(width)
        index = episode[:, None], time[:, None] + np.arange(width)
        return Windows(self.y[index], self.u[index], episode, time)


def flatten(array: np.ndarray) -> np.ndarray:
    """One row for each item of the first axis. Unlike `reshape(N, -1)` it accepts an empty array."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def covariance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sample covariance between the columns of two tables."""
    return (left - left.mean(axis=0)).T @ (right - right.mean(axis=0)) / len(left)


def compress(table: np.ndarray) -> np.ndarray:
    """The triangle of a QR factorisation: a short table with the same products of columns."""
    return np.asarray(np.linalg.qr(table, mode="r"))


def least_squares(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Coefficients, one row for each target. Scaling the columns keeps the rank decision free of units."""
    norms = np.linalg.norm(regressors, axis=0)
    norms = np.where(norms > 0, norms, 1.0)
    return np.linalg.lstsq(regressors / norms, targets, rcond=1e-12)[0].T / norms
