"""Matching the rows of a later table to a fleet's ids and times."""

import datetime
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jplg.extras import require
from jplg.frames.columns import Faults, get_column, read_ids, read_numbers, visible
from jplg.frames.grid import anchor_rows, is_calendar, shifted, steps_after
from jplg.frames.history import History, Indices, keys_of
from jplg.frames.reading import MAX_EMPTY_STEPS, Layout, by_series_and_time
from jplg.frames.times import NUMBERS, read_times


class Labels(NamedTuple):
    """Each series' id, and the time of one place on its grid. Series are numbered as they arrived."""

    layout: Layout
    ids: Any  # None if the table had none.
    anchors: Any
    places: Int[np.ndarray, " K"]

    def times(self, series: Indices, places: Indices) -> Any:
        times = shifted(self.anchors[series], places - self.places[series], self.layout.step)
        return times.rename(self.layout.time)

    def locate(self, series: Indices, times: Any) -> tuple[Indices, np.ndarray]:
        """The place of each time on its series' grid, and whether it lies on it."""
        counts, even = steps_after(self.anchors[series], times, self.layout.step)
        return self.places[series] + counts, even

    def anchored(self, series: Indices, places: Indices, times: Any) -> "Labels":
        """With these anchors. Series beyond the last are new."""
        choice = np.arange(max(len(self.places), series.max(initial=0) + 1))
        choice[series] = len(self.places) + np.arange(len(series))
        return self._replace(
            anchors=self.anchors.append(times)[choice], places=np.append(self.places, places)[choice]
        )

    def take(self, which: Indices) -> "Labels":
        return Labels(
            self.layout,
            None if self.ids is None else self.ids[which],
            self.anchors[which],
            self.places[which],
        )

    def order(self) -> Indices:
        """The series in the order of their ids."""
        if self.ids is None or self.ids.is_monotonic_increasing:
            return np.arange(len(self.places))
        return np.argsort(self.ids.factorize(sort=True)[0])


class Joined(NamedTuple):
    """The usable rows of a table, sorted by series and time, and the labels with its new series."""

    labels: Labels
    rows: Indices
    series: Indices
    places: Indices
    values: Float[np.ndarray, "k columns"]


def plain(ids: Any) -> Any:
    """Ids whose type admits new ones: no categories."""
    pd = require("pandas", "frames")
    if isinstance(ids, pd.MultiIndex):
        return ids.set_levels([plain(level) for level in ids.levels])
    return ids.astype(ids.categories.dtype) if isinstance(ids, pd.CategoricalIndex) else ids


def check_inputs(
    values: np.ndarray, names: tuple[Hashable, ...], faults: Faults, row: Callable[[int], str]
) -> None:
    """An input matters only where there is a reading."""
    lacking = np.isnan(values[:, 1:]) & ~np.isnan(values[:, :1])
    faults.where(
        lacking.any(1),
        "no input",
        lambda at: (
            f"Input column {names[lacking[at].argmax()]!r} has no value {row(at)}, which has a reading."
        ),
    )


def join(labels: Labels, history: History, frame: Any, faults: Faults, max_gap: int | None) -> Joined:
    """Rows that cannot be used go to `faults`. Of several at one time, the first with a reading is kept."""
    layout, known = labels.layout, len(labels.places)
    series, ids = _series(labels, frame, faults)
    values = np.column_stack([read_numbers(frame, name, faults) for name in layout.channels + layout.inputs])
    check_inputs(values, layout.inputs, faults, lambda row: f"in row {frame.index[row]}")
    every_time = _times(labels, history, frame, series, faults)
    if not len(rows := np.flatnonzero(faults.usable)):
        return Joined(labels, rows, rows, rows, values[rows])
    rows = rows[np.argsort(np.isnan(values[rows, 0]), kind="stable")]
    rows = rows[by_series_and_time(series[rows], every_time[rows])]
    (present, series), times = _renumbered(series[rows], known), every_time[rows]
    extended = labels._replace(ids=ids if ids is None else ids[present])
    if len(new := np.arange(known, len(present))):
        anchors = anchor_rows(times, np.searchsorted(series, new), layout.step)
        extended = extended.anchored(new, 0 * new, times[anchors])
    places, even = extended.locate(series, times)

    def fault(wrong: np.ndarray, reason: str, text: str) -> None:
        faults.add(rows[wrong], reason, lambda row: f"Row {frame.index[row]}, at {every_time[row]}, {text}.")

    fault(~even, "off the grid", f"does not fit its series' step, which is {layout.step}")
    far = _far(extended, history, series, places, max_gap)
    fault(far, "far from the rest", "is far from the rest of its series. If that is right, pass max_gap=")
    read, kept = ~np.isnan(values[rows, 0]), np.flatnonzero(faults.usable[rows])
    repeated = np.zeros(len(rows), bool)
    repeated[kept[1:]] = np.diff(keys_of(series, places)[kept]) == 0
    fault(read & repeated, "duplicate", "is a duplicate; the first reading stands")
    kept = np.flatnonzero(faults.usable[rows] & ~repeated)
    (present, series), places = _renumbered(series[kept], known), places[kept]
    extended = extended.take(present)
    if not is_calendar(layout.step):  # Counting from the latest time keeps a rounded step from drifting.
        latest = np.flatnonzero((np.diff(series, append=-1) != 0) & (places > extended.places[series]))
        extended = extended.anchored(series[latest], places[latest], times[kept[latest]])
    return Joined(extended, rows[kept], series, places, values[rows[kept]])


def _renumbered(series: Indices, known: int) -> tuple[Indices, Indices]:
    """The series that are known or have a row, and each row's place among them."""
    present = np.append(np.arange(known), np.unique(series[series >= known]))
    return present, np.searchsorted(present, series)


def _far(
    labels: Labels, history: History, series: Indices, places: Indices, max_gap: int | None
) -> np.ndarray:
    """Whether each time is so far from its series that it must be mistyped. A new one has its middle row."""
    known, counts = len(history.last), np.bincount(series, minlength=len(labels.places))
    middle = places[(np.cumsum(counts) - 1 - counts // 2)[known:]]
    first, last = np.append(history.first, middle)[series], np.append(history.last, middle)[series]
    limit = (
        np.maximum(100, last - first) + 10 * counts[series] if max_gap is None else max_gap + counts[series]
    )
    if (places > last + limit).any():  # A silent series may come back at the time of the others.
        latest = labels.times(np.arange(known), history.last).sort_values()[np.full(len(series), -1)]
        last = np.maximum(last, labels.locate(series, latest)[0])
    return (np.maximum(first - places, places - last) > limit) | (
        places - first > len(places) + 10 * MAX_EMPTY_STEPS
    )


def future_inputs(labels: Labels, history: History, frame: Any, series: Indices, times: Any) -> np.ndarray:
    """The inputs of these series at these times, or NaN. A table without ids serves every series."""
    pd, layout, faults = require("pandas", "frames"), labels.layout, Faults(len(frame), strict=True)
    shared = layout.notation and not {*frame.columns, *frame.index.names} & {*layout.keys}
    own, series = (
        (np.zeros(len(frame), int), 0 * series) if shared else (_series(labels, frame, faults)[0], series)
    )
    values = np.column_stack([read_numbers(frame, name, faults) for name in layout.inputs])
    codes, distinct = _times(labels, history, frame, own, faults).factorize(sort=True)
    rounded = times.dtype.kind == "f" or isinstance(layout.step, pd.Timedelta)
    wanted = distinct.get_indexer(
        times, **{"method": "nearest", "tolerance": layout.step / 10} if rounded else {}
    )
    keys = pd.Index(keys_of(own, codes))
    faults.where(
        keys.duplicated(), "", lambda row: f"future has a duplicate id and time in row {frame.index[row]}."
    )
    return np.vstack([values, np.full(len(layout.inputs), np.nan)])[keys.get_indexer(keys_of(series, wanted))]


def _series(labels: Labels, frame: Any, faults: Faults) -> tuple[Indices, Any]:
    """Each row's series, and the fleet's ids followed by those that are new."""
    codes, found = read_ids(frame, labels.layout.keys, faults)
    if found is None or not len(found):
        return 0 * codes, labels.ids
    places = labels.ids.get_indexer(found := plain(found))
    if not (new := places < 0).any():
        return places[codes], labels.ids
    for key in labels.layout.keys:
        _check_new_ids(key, labels.ids.unique(key), found.get_level_values(key), codes, faults)
    places[new] = len(labels.ids) + np.arange(new.sum())
    fresh = found[new]
    if labels.ids.dtype.kind in "iu" and fresh.dtype.kind == "f" and not (fresh % 1).any():
        fresh = fresh.astype(np.int64)  # A missing id makes floats of a column of integers.
    return places[codes], labels.ids.append(fresh)


def _check_new_ids(key: Hashable, own: Any, given: Any, codes: Indices, faults: Faults) -> None:
    """An id must not become a new series merely by its type, or by stray spaces."""
    if (own.dtype.kind in "OU") != (given.dtype.kind in "OU") and own.inferred_type != "mixed-integer":
        raise ValueError(
            f"Column {key!r} has ids such as {given.tolist()[0]!r}, but the fleet's are such as "
            f"{own[:1].tolist()[0]!r}. Give it the type {own.dtype}, as with read_csv(..., dtype=)."
        )
    if own.dtype.kind in "OU":
        spellings = own.append(given.dropna().unique()).unique()
        looks = require("pandas", "frames").Index(visible(spellings.tolist()))
        faults.where(
            given.isin(spellings[looks.duplicated()])[codes],
            "misspelt id",
            lambda row: (
                f"The id {given[codes[row]]!r} in column {key!r} differs from another only in spaces."
            ),
        )


def _times(labels: Labels, history: History, frame: Any, series: Indices, faults: Faults) -> Any:
    """Each row's time, of the same type as the fleet's."""
    pd, layout, own = require("pandas", "frames"), labels.layout, labels.anchors
    if layout.notation is None:  # Rows follow on in their order.
        ends = np.append(labels.times(np.arange(len(own)), history.last) + 1, 0)
        return pd.Index(ends[np.minimum(series, len(own))] + pd.Series(series).groupby(series).cumcount())
    if layout.time == "time" and "time" not in frame and frame.index.dtype.kind != "i":
        frame = frame.rename_axis("time") if frame.index.nlevels == 1 else frame  # An index without a name.
    times, notation = read_times(get_column(frame, layout.time), faults, layout.notation)
    if not faults.usable.any():
        return times
    if layout.notation == notation == NUMBERS:
        whole = own.dtype.kind == "i" and not (times[faults.usable] % 1).any()
        return times.fillna(0).astype(np.int64) if whole else times
    times = _in_zone_of(own, times, layout, notation)
    zoned = [getattr(index, "tz", None) is not None for index in (own, times)]
    if own.dtype.kind not in "mM" and times.dtype == own.dtype:
        return times
    if own.dtype.kind not in "mM" or times.dtype.kind != own.dtype.kind or zoned[0] != zoned[1]:
        raise ValueError(
            f"Column {layout.time!r} has times of type {times.dtype}; the fleet's are {own.dtype}."
        )
    return times.as_unit(own.unit)


def _in_zone_of(own: Any, times: Any, layout: Layout, notation: str) -> Any:
    """Dates as periods, or in the time zone, if the fleet's are. Daily text follows the wall clock."""
    pd, zone = require("pandas", "frames"), getattr(own, "tz", None)
    if isinstance(own, pd.PeriodIndex):
        return times.tz_localize(None).to_period(own.freq) if times.dtype.kind == "M" else times
    if getattr(times, "tz", None) is None:
        return times
    fixed = notation == "ISO" and is_calendar(layout.step) and isinstance(zone, datetime.timezone)
    if fixed or layout.notation == "local":
        return times.tz_localize(None).tz_localize(zone)
    return times if zone is None else times.tz_convert(zone)
