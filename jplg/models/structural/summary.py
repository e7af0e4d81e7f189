"""Rough statistics of each series, from which the parts take their starting values."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np


class Summary:
    """Statistics of K records, each `(T, m)` with NaN for gaps. Every array has K first.

    Attributes:
        length: `(K, 1)`: the steps from the first reading to the last.
        mean: `(K, m)`: the mean of each channel.
        deviation: `(K, m)`: that of a one-step prediction's error. A fit improves it once it has a model.
    """

    def __init__(self, y: Sequence[np.ndarray], u: Sequence[np.ndarray] | None):
        self.y, self.u = y, u
        self.length = np.array([[max(len(record), 2)] for record in y], float)
        columns = [[column[~np.isnan(column)] for column in record.T] for record in y]
        self.mean = np.array([[column.sum() / max(len(column), 1) for column in one] for one in columns])
        self.deviation = np.array([[_size(np.diff(column)) for column in one] for one in columns])

    @functools.cached_property
    def variance(self) -> np.ndarray:
        """`(K, m)`: that of each channel, or 1 if it is constant."""
        centred = (record - mean for record, mean in zip(self.y, self.mean, strict=True))
        return np.array([[_size(column[~np.isnan(column)]) ** 2 for column in one.T] for one in centred])

    @functools.cached_property
    def regression(self) -> np.ndarray:
        """`(K, m, l)`: least squares between changes, which trends do not mislead."""
        assert self.u is not None
        shape = (len(self.y), self.y[0].shape[1], self.u[0].shape[1])
        coefficients = np.zeros(shape)
        for k, channel in np.ndindex(shape[:2]):
            seen = ~np.isnan(self.y[k][:, channel])
            changes = np.diff(self.u[k][seen], axis=0)
            sizes = np.array([_size(column) for column in changes.T])
            solution = np.linalg.lstsq(changes / sizes, np.diff(self.y[k][seen, channel]))[0]
            coefficients[k, channel] = solution / sizes
        return coefficients

    @functools.cached_property
    def intercept(self) -> np.ndarray:
        """`(K, m)`: the mean of what the regression leaves."""
        if self.u is None:
            return self.mean
        inputs = np.array([record.mean(0) for record in self.u])
        return self.mean - (self.regression @ inputs[..., None])[..., 0]

    def autoregressions(self, differences: np.ndarray, count: int) -> np.ndarray:
        """`(K, m, order, lag)`: Burg's stationary polynomials, of each order from 0 to `count`."""
        found = np.zeros((*self.mean.shape, count + 1, count + 1))
        found[..., 0] = 1
        for index in np.ndindex(self.mean.shape) if count else ():
            forward = backward = self._differenced(index[0], index[1], differences)
            for order, (lower, higher) in enumerate(itertools.pairwise(found[index]), 1):
                forward, backward = forward[1:], backward[:-1]
                size = np.nansum(forward**2 + backward**2)
                last = np.clip(2 * np.nansum(forward * backward) / size, -0.9999, 0.9999) if size > 0 else 0
                forward, backward = forward - last * backward, backward - last * forward
                higher[: order + 1] = lower[: order + 1] - last * lower[order::-1]
        return found

    def subset_autoregression(self, differences: np.ndarray, given: np.ndarray) -> np.ndarray:
        """`(K, m, p)`: least squares for the coefficients that are NaN, with the roots then moved inside."""
        found = np.array(
            np.broadcast_to(given, (*self.mean.shape, count := np.atleast_1d(given).shape[-1])), float
        )
        for index in np.ndindex(self.mean.shape):
            column = np.pad(self._differenced(index[0], index[1], differences), count, constant_values=np.nan)
            own = found[index]
            free = np.isnan(found[index])
            rows = np.lib.stride_tricks.sliding_window_view(column, count + 1)
            rows = np.vstack([rows, rows[:, ::-1]])
            rows, own[free] = rows[~np.isnan(rows).any(1)], 0
            own[free] = np.linalg.lstsq(rows[:, 1:][:, free], rows[:, 0] - rows[:, 1:] @ own)[0]
            radius = np.abs(np.roots(np.r_[1, -own])).max(initial=0)
            own[free] /= max(radius / 0.999, 1) ** (np.flatnonzero(free) + 1)
        return found

    def _differenced(self, k: int, channel: int, differences: np.ndarray) -> np.ndarray:
        """What the regression and the differencing leave."""
        column = self.y[k][:, channel] - self.intercept[k, channel]
        if self.u is not None:
            column = column - self.u[k] @ self.regression[k, channel]
        return np.convolve(column, differences, "valid")

    def periods(self, count: int, shortest: float, longest: float) -> np.ndarray:
        """`(count, K, m)`: where the periodograms of the readings and of their changes peak, by turns."""
        found = np.full((count, *self.mean.shape), np.sqrt(shortest * min(longest, 50 * shortest)))
        for k, channel in np.ndindex(self.mean.shape):
            column = self.y[k][:, channel]
            time = np.flatnonzero(~np.isnan(column))
            if len(time) < 4:
                continue
            residual = np.zeros(len(column))
            residual[time] = column[time] - np.polyval(np.polyfit(time, column[time], 1), time)
            frequency = np.fft.rfftfreq(4 * len(column))
            size = np.abs(np.fft.rfft(residual, 4 * len(column)))
            allowed = (frequency > 1 / min(longest, len(column))) & (frequency < 1 / shortest)
            for turn in range(count):
                if allowed.any():
                    weighted = size * (np.sin(np.pi * frequency) if turn % 2 else 1)
                    peak = frequency[np.where(allowed, weighted, -1).argmax()]
                    found[turn, k, channel] = 1 / peak
                    allowed &= np.abs(frequency - peak) > max(1 / len(column), peak / 5)
        return found

    def factors(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Principal components as AR(1) factors with unit shocks.

        Returns lower-triangular loadings `(K, m, count)`, the factors' persistence `(K,)`, and the deviation
        of what they leave in each channel `(K, m)`.
        """
        found = []
        for record, mean in zip(self.y, self.mean, strict=True):
            seen = ~np.isnan(record)
            centred = np.where(seen, record - mean, 0)
            spread = np.array([_size(column[mask]) for column, mask in zip(centred.T, seen.T, strict=True)])
            table = np.pad(centred / spread, [(0, max(count + 1 - len(record), 0)), (0, 0)])
            scores = np.linalg.svd(table, full_matrices=False)[0][:, :count] * len(table) ** 0.5
            loadings = table.T @ scores / np.maximum(seen.sum(0), 1)[:, None]
            persistence = np.clip((scores[1:] * scores[:-1]).mean(), -0.9, 0.95)
            rest = np.sqrt(np.clip(1 - (loadings**2).sum(1), 0.1, 1))
            loadings = np.transpose(np.linalg.qr(loadings.T, mode="r")) * np.sqrt(1 - persistence**2)
            loadings *= np.where(np.diag(loadings) < 0, -1, 1)
            found.append((spread[:, None] * loadings, persistence, spread * rest))
        loadings, persistence, rest = map(np.array, zip(*found, strict=True))
        return loadings, persistence, rest


def _size(values: np.ndarray) -> float:
    """The root mean square, or 1 if that is zero."""
    return float(np.sqrt(values @ values / max(len(values), 1))) or 1.0
