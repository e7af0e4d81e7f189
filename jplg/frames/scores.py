"""The scores of a fleet's forecasts from a rolling origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jplg.extras import require
from jplg.frames.ensemble import BANDS, Ensemble
from jplg.frames.history import History, Indices, Ragged
from jplg.frames.joining import Labels
from jplg.frames.reading import Table
from jplg.frames.recipe import Candidate
from jplg.frames.writing import labelled


@dataclass(frozen=True, repr=False)
class Scores:
    """The result of `Fleet.backtest`. It prints the means over the series.

    Attributes:
        mase: The mean absolute error, over that of the seasonal naive forecast before each origin.
        smape: The mean of `200 |actual - mean| / (|actual| + |mean|)`, in per cent.
        coverage_80: The share of the readings that fell in their 80% interval.
        coverage_95: Likewise.
        by_id: A table of those four for each id. They are NaN for a series that is too short.
        forecasts: A table of every forecast, with its `cutoff`, steps `ahead` and `actual` reading.

    Example:
        >>> import pandas as pd
        >>> nile = pd.DataFrame({"flow": jplg.datasets.nile().y[:, 0]})
        >>> round(jplg.frames.fit(nile).backtest(2, origins=20).mase, 2)  # Better than no change.
        0.79
    """

    mase: float
    smape: float
    coverage_80: float
    coverage_95: float
    by_id: Table
    forecasts: Table

    def __repr__(self) -> str:
        return (
            f"{len(self.forecasts):,} forecasts of {len(self.by_id):,} series: MASE {self.mase:.3f}, sMAPE "
            f"{self.smape:.2f}%; the 80% intervals cover {self.coverage_80:.1%}, "
            f"and the 95% {self.coverage_95:.1%}"
        )


def backtest(
    labels: Labels,
    history: History,
    candidates: Sequence[Candidate],
    period: int,
    steps: int,
    origins: int,
    spacing: int,
    progress: bool,
) -> Scores:
    order, needed = labels.order(), steps + spacing * (origins - 1)
    if not len(which := order[(history.last - history.first)[order] >= needed]):
        what = f"{origins} origins, {spacing} apart and {steps} steps ahead"
        raise ValueError(f"{what}, need a series of over {needed} rows.")
    data = history.between(which)
    counts = data.lengths[:, None] - needed + spacing * np.arange(origins)  # The rows before each origin.
    ahead = data.values[(data.starts[:, None] + counts)[..., None] + np.arange(steps)]
    bands = dict(
        zip(BANDS, _forecasts(candidates, data, counts, spacing, ahead[..., 1:], progress), strict=True)
    )
    naive = np.stack([_naive_error(data, own, period) for own in counts.T], 1)
    scores = _scores(ahead[..., 0], bands, naive[..., None])

    series, cutoffs = which.repeat(origins * steps), (history.first[which, None] + counts - 1).repeat(steps)
    leads = np.resize(1 + np.arange(steps), len(series))
    columns = {"cutoff": labels.times(series, cutoffs), "ahead": leads, "actual": ahead[..., 0].ravel()}
    columns |= {name: own.ravel() for name, own in bands.items()}
    table = labelled(labels.ids, series, labels.times(series, cutoffs + leads), columns)
    by_id = require("pandas", "frames").DataFrame(scores, which).reindex(order).reset_index(drop=True)
    tables = map(labels.layout.returned, (labelled(labels.ids, order, None, by_id), table))
    return Scores(*(float(_mean(own)) for own in scores.values()), *tables)  # type: ignore[call-arg]


def _forecasts(
    candidates: Sequence[Candidate],
    data: Ragged,
    counts: np.ndarray,
    spacing: int,
    u: np.ndarray,
    progress: bool,
) -> Float[np.ndarray, "5 K origins steps"]:
    """A fit to the rows before the first origin, and an update before each of the others."""
    series = (every := np.arange(len(counts))).repeat(data.lengths)
    places = np.arange(len(series)) - data.starts[series]
    origin = ((places - counts[series, 0]) // spacing + 1).clip(0)  # The first that sees each row.
    rows = [
        (series[origin == k], places[origin == k], data.values[origin == k]) for k in range(counts.shape[1])
    ]
    history = History().added(*rows[0])
    ensemble = Ensemble.fitted(candidates, history.between(every), None, progress)
    found = [ensemble.bands(u[:, 0])]
    for k in range(1, len(rows)):
        history, ensemble = ensemble.updated(history, *rows[k])
        found.append(ensemble.bands(u[:, k]))
    return np.stack(found, 2)


def _naive_error(data: Ragged, counts: Indices, period: int) -> np.ndarray:
    """The mean absolute change over a period in each series' first rows; over a step if those are too few."""
    y, row = data.values[:, 0], np.arange(len(data.values)) - data.starts.repeat(data.lengths)
    lag = np.where(counts > period, period, 1).repeat(data.lengths)
    change = np.abs(y - y[(np.arange(len(y)) - lag).clip(0)])
    known = (row >= lag) & (row < counts.repeat(data.lengths)) & ~np.isnan(change)
    total = data.each(np.add, np.where(known, change, 0))
    return np.where(total > 0, total / data.each(np.add, 1 * known), np.nan)


def _scores(actual: np.ndarray, bands: dict[str, np.ndarray], naive: np.ndarray) -> dict[str, np.ndarray]:
    """Each series' scores, from arrays of shape `(K, origins, steps)`."""
    error = np.abs(actual - bands["mean"])
    scores = {
        "mase": error / naive,
        "smape": np.where(error == 0, 0, 200 * error / (np.abs(actual) + np.abs(bands["mean"]))),
    }
    for level in (80, 95):
        inside = (bands[f"lower_{level}"] <= actual) & (actual <= bands[f"upper_{level}"])
        scores[f"coverage_{level}"] = np.where(np.isnan(error), np.nan, inside)
    return {name: _mean(own, (1, 2)) for name, own in scores.items()}


def _mean(values: np.ndarray, axis: tuple[int, ...] | None = None) -> Any:
    return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)
