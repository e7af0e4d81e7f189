"""The rows that a fleet has seen. Adding some takes a time that does not grow with the rest."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Indices = Int[np.ndarray, "_"]
_MOST_STEPS = 2**19  # In one run of the filter, which keeps a state for each.


class Ragged(NamedTuple):
    """Several series one after another, with a row for each step: the reading, and then the inputs."""

    values: Float[np.ndarray, "rows columns"]
    lengths: Int[np.ndarray, " K"]

    @property
    def starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    def rows(self, which: Indices) -> Indices:
        return runs(self.starts[which], self.lengths[which])

    def take(self, which: Indices) -> "Ragged":
        return Ragged(self.values[self.rows(which)], self.lengths[which])

    def each(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """The reduction, for each series, of a value for each row."""
        return function.reduceat(values, self.starts)

    def moments(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each series' mean and variance of a value for each row, which may be NaN."""
        count = self.each(np.add, 1 * ~np.isnan(values))
        mean = self.each(np.add, np.nan_to_num(values)) / count
        squares = self.each(np.add, np.nan_to_num(values - mean.repeat(self.lengths)) ** 2)
        return mean, squares / (count - 1).clip(1)

    def batch(self, values: np.ndarray) -> Any:
        """An array with these rows, as the verbs take it."""
        if not np.ptp(self.lengths):
            return values.reshape(len(self.lengths), self.lengths[0], -1)
        return [values[a:b] for a, b in itertools.pairwise([*self.starts.tolist(), len(values)])]


def runs(starts: Indices, lengths: Indices) -> Indices:
    """The whole numbers from each start, so many of each."""
    return np.arange(lengths.sum()) + (starts - np.cumsum(lengths) + lengths).repeat(lengths)


def of_like_length(lengths: Indices, most: int = _MOST_STEPS) -> Iterator[Indices]:
    """Groups of series that need little padding, and have about `most` steps at the most."""
    sizes = np.log2(lengths).astype(int) // 2
    for size in np.unique(sizes):
        group = np.flatnonzero(sizes == size)
        yield from np.array_split(group, min(1 + len(group) * lengths[group].max() // most, len(group)))


def keys_of(series: Indices, places: Indices) -> Indices:
    return (series.astype(np.int64) << 32) + places


class History(NamedTuple):
    """Rows with a reading, in chunks that are sorted by `keys_of` their series and their place on its grid.

    Each chunk is over twice as long as the next, so there are few, and a row is seldom copied.
    """

    first: Int[np.ndarray, " K"] = np.zeros(0, np.int64)  # The place of the first reading.
    last: Int[np.ndarray, " K"] = np.zeros(0, np.int64)  # Rows without a reading count too.
    chunks: tuple[tuple[Indices, np.ndarray], ...] = ()

    def added(self, series: Indices, places: Indices, values: np.ndarray) -> "History":
        """With more rows, which are sorted. Series are numbered on from those that it has."""
        more = series.max(initial=len(self.last) - 1) + 1 - len(self.last)
        first = np.append(self.first, np.full(more, 2**31))
        last = np.append(self.last, np.full(more, -(2**31)))
        read = ~np.isnan(values[:, 0])
        np.minimum.at(first, series[read], places[read])
        np.maximum.at(last, series, places)
        chunks = [*self.chunks, (keys_of(series, places)[read], values[read])]
        while len(chunks) > 1 and len(chunks[-2][0]) <= 2 * len(chunks[-1][0]):
            chunks[-2:] = [merged(*chunks[-2:])]
        return History(np.minimum(first, last), last, tuple(chunks))

    def has(self, series: Indices, places: Indices) -> Bool[np.ndarray, " k"]:
        wanted = keys_of(series, places)
        counts = [
            np.searchsorted(keys, wanted + 1) - np.searchsorted(keys, wanted) for keys, _ in self.chunks
        ]
        return np.sum(counts, 0) > 0

    def between(self, which: Indices, start: Indices | None = None, stop: Indices | None = None) -> Ragged:
        """Every step of these series from `start` to before `stop`. Inputs are held through gaps."""
        start = self.first[which] if start is None else start
        lengths = (self.last[which] + 1 if stop is None else stop) - start
        found = Ragged(np.full((lengths.sum(), self.chunks[0][1].shape[1]), np.nan), lengths)
        lowest = keys_of(which, start)
        for keys, values in self.chunks:
            counts = np.searchsorted(keys, lowest + lengths) - (begin := np.searchsorted(keys, lowest))
            rows = runs(begin, counts)
            found.values[keys[rows] + (found.starts - lowest).repeat(counts)] = values[rows]
        if found.values.shape[1] > 1:
            rows = np.where(
                np.isnan(found.values[:, 0]), found.starts.repeat(lengths), np.arange(lengths.sum())
            )
            found.values[:, 1:] = np.nan_to_num(found.values[np.maximum.accumulate(rows), 1:])
        return found


def merged(*chunks: tuple[Indices, np.ndarray]) -> tuple[Indices, np.ndarray]:
    keys, values = map(np.concatenate, zip(*chunks, strict=True))
    order = np.argsort(keys, kind="stable")
    return keys[order], values[order]
