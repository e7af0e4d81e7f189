"""From a long table, one row per series and time, to the arrays that the verbs take."""

import functools
import itertools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jplg.core.checks import check_count
from jplg.extras import require
from jplg.frames.columns import (
    MISREAD,
    Faults,
    check_split,
    default_channels,
    get_column,
    read_ids,
    read_names,
    read_numbers,
)
from jplg.frames.grid import anchor_rows, in_unit_of, infer_step, is_calendar, read_step, shifted, steps_after
from jplg.frames.times import NUMBERS, find_clocks, own_frequency, read_times, refuse_clock_among

if TYPE_CHECKING:
    import polars as pl
    from pandas import DataFrame, Index, Series

    Table: TypeAlias = DataFrame | Series | pl.DataFrame
else:  # Both are optional, and slow to import.
    Table = Index = object

Columns = Hashable | Sequence[Hashable]
MAX_EMPTY_STEPS = 10_000_000  # In all the series together. More would exhaust memory.


class Layout(NamedTuple):
    """How a table was written, so that later ones are read alike and results come back alike."""

    keys: tuple[Hashable, ...]
    time: Hashable
    channels: tuple[Hashable, ...]
    inputs: tuple[Hashable, ...]
    step: Any
    notation: str | None  # Of the times. None if they are the order of the rows.
    library: str = "pandas"
    whole_days: bool = False  # Whether the times had polars' type of dates.

    def returned(self, table: Any) -> Any:
        """A pandas table in the user's library."""
        if self.library == "pandas":
            return table
        polars = require("polars", "frames")
        periods = {name: str for name, dtype in table.dtypes.items() if dtype.name.startswith("period")}
        dates = [name for name in (self.time, "cutoff") if self.whole_days and name in table]
        return polars.from_pandas(table.astype(periods)).cast(dict.fromkeys(dates, polars.Date))


class Rows(NamedTuple):
    """A table's rows, sorted by series and then by time. Places count steps from each series' anchor."""

    layout: Layout
    ids: Any
    anchors: Any
    series: Int[np.ndarray, " rows"]
    places: Int[np.ndarray, " rows"]
    times: Any
    values: Float[np.ndarray, "rows columns"]  # The channels, and then the inputs.

    @property
    def ends(self) -> tuple[Int[np.ndarray, " K"], Int[np.ndarray, " K"]]:
        """Each series' first place, and its last."""
        firsts = np.flatnonzero(np.diff(self.series, prepend=-1))
        return self.places[firsts], self.places[np.append(firsts[1:], 0) - 1]


@dataclass(frozen=True, repr=False)
class Batch:
    """A table's readings and inputs, with the labels that `to_frame` puts back on results.

    Attributes:
        y: A list with one `(T, m)` array for each id, or a single array if the table has no id.
        u: The inputs in the same form, or None.
        ids: The ids, sorted, as a pandas index; None if the table has none.
        step: The time between rows: a number, a `Timedelta` or a calendar offset.
        channels: The names of the columns of `y`.
        inputs: The names of the columns of `u`.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"site": ["b", "a", "a"], "flow": [9, 7, 8]})
        >>> batch = jplg.frames.from_frame(table, id="site")
        >>> list(batch.ids), [len(y) for y in batch.y]
        (['a', 'b'], [2, 1])
    """

    y: np.ndarray | list[np.ndarray]
    u: np.ndarray | list[np.ndarray] | None
    ids: Index | None
    step: object
    channels: tuple[Hashable, ...]
    inputs: tuple[Hashable, ...]
    _rows: Rows
    _times: Index  # Those of all the series, one after another.
    _lengths: Int[np.ndarray, " K"]

    @functools.cached_property
    def times(self) -> list[Index]:
        """For each series, an index of its times, skipped ones included. The plots take the list as it is."""
        return _split(self._times, self._lengths)

    def __repr__(self) -> str:
        return (
            f"Batch({len(self._lengths)} series, {len(self._times)} steps of {self.step}, "
            f"channels={self.channels}, inputs={self.inputs})"
        )


def from_frame(
    table: Table,
    *,
    y: Columns | None = None,
    u: Columns | None = None,
    id: Columns | None = None,
    time: Hashable | Literal[False] | None = None,
    step: object = None,
    fill_inputs: str | None = None,
    max_gap: int | None = None,
) -> Batch:
    """Turn a long table into a batch. Rows may come in any order, and a skipped time is a gap.

    Args:
        table: A DataFrame or a Series, of pandas or polars. Named levels of its index count as columns.
        y: The column or columns of readings. By default, all that have no other role.
        u: The column or columns of inputs.
        id: The column or columns that tell series apart. Without it the table is one series.
        time: The column of times: numbers, dates, durations or periods. By default the table's dates, in
            the index or in a column; without any, or with `False`, the order of the rows.
        step: The time between rows, such as `0.1`, `"6h"` or `"B"`. By default the index's own `freq`, or
            else the commonest spacing.
        fill_inputs: What an input is where the table lacks it: `"hold"` for its last value, or `"zero"`.
            By default that is an error, unless it comes after the last reading.
        max_gap: The most steps that may be skipped at once. By default a gap that dwarfs the rest of its
            series is taken for a mistyped time.

    Returns:
        A `Batch`, whose `y` and `u` go to the verbs.

    Raises:
        ValueError: If the table is ambiguous or was misread. The message names the column, the row and
            the cure.

    Example:
        >>> import pandas as pd
        >>> from jplg.frames import from_frame
        >>> table = pd.DataFrame({"year": [2003, 2000, 2001], "flow": [9, 7, 8]})
        >>> from_frame(table, time="year").y[:, 0].tolist()
        [7.0, 8.0, nan, 9.0]
    """
    if fill_inputs not in (None, "hold", "zero"):
        raise ValueError(f"fill_inputs must be None, 'hold' or 'zero'; got {fill_inputs!r}.")
    rows = read_rows(table, y, u, id, time, step, max_gap)
    layout, (first, last) = rows.layout, rows.ends
    lengths, m = last - first + 1, len(layout.channels)
    starts = np.cumsum(lengths) - lengths
    values, times = rows.values, rows.times
    if lengths.sum() > len(times):
        own = rows.places + (starts - first)[rows.series]
        values, times = np.full((lengths.sum(), values.shape[1]), np.nan), _completed(rows, own)
        values[own] = rows.values
    if layout.inputs and len(missing := _fill_inputs(values[:, :m], values[:, m:], starts, fill_inputs)):
        at, column = missing[0]
        owner = "" if rows.ids is None else f" of {rows.ids[np.searchsorted(starts, at, 'right') - 1]}"
        raise ValueError(
            f"Input column {layout.inputs[column]!r} has no value at time {times[at]}{owner}. Readings may "
            "be missing but inputs may not: supply it, or pass fill_inputs='hold' or 'zero'."
        )

    def gather(columns: np.ndarray) -> Any:
        return columns if rows.ids is None else _split(columns, lengths)

    readings, inputs = gather(values[:, :m]), gather(values[:, m:]) if layout.inputs else None
    times = times.rename(layout.time)
    return Batch(
        readings, inputs, rows.ids, layout.step, layout.channels, layout.inputs, rows, times, lengths
    )


def as_pandas(table: Table) -> Any:
    pd = require("pandas", "frames")
    frame = table.to_pandas() if hasattr(type(table), "to_pandas") else table
    frame = frame.to_frame() if isinstance(frame, pd.Series) else frame
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"table must be a DataFrame or Series of pandas or polars; got {type(table).__name__}."
        )
    return frame


def library_of(table: Table, time: Hashable) -> dict[str, Any]:
    """The fields of a `Layout` that say how results come back."""
    polars = type(table).__module__.startswith("polars")
    whole_days = polars and str(getattr(table, "schema", {}).get(time)) == "Date"
    return {"library": "polars" if polars else "pandas", "whole_days": whole_days}


def read_rows(table: Table, y: Any, u: Any, id: Any, time: Any, step: Any, max_gap: int | None) -> Rows:
    """The arguments are those of `from_frame`."""
    pd, frame = require("pandas", "frames"), as_pandas(table)
    max_gap = None if max_gap is None else check_count("max_gap", max_gap, minimum=0)
    if frame.empty:
        raise ValueError(f"table must have rows, and a column of readings; got shape {frame.shape}.")
    check_split(frame)
    keys, inputs, channels = read_names(id, frame), read_names(u, frame), read_names(y, frame)
    named = () if time is None or time is False else (time,)
    frame = without_blank_rows(frame, keys + named)
    series, ids = read_ids(frame, keys, faults := Faults(len(frame), strict=True))

    spare = [name for name in frame.columns if name not in keys + inputs + channels + named]
    clocks = [get_column(frame, name) for name in named]
    given = bool(named) or isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex)
    if time is None and given:
        clocks = [frame.index.to_series(name=frame.index.name or "time")]
    elif time is None:
        # Without y=, a column of numbers is a channel whatever its name.
        unique = [name for name in spare if list(frame.columns).count(name) == 1]
        unused = [name for name in unique if y is not None or frame[name].dtype.kind not in "iuf"]
        clocks = find_clocks(frame, unused, series)
    if y is None:
        channels = default_channels(frame, [name for name in spare if name not in [c.name for c in clocks]])
    if not channels:
        raise ValueError(f"table must have a column of readings; it has {list(frame.columns)}. {MISREAD}")
    values = np.column_stack([read_numbers(frame, name, faults) for name in channels + inputs])
    if y is None and time is None and not clocks:
        refuse_clock_among(frame, channels, series)
    clock = clocks[0] if clocks else pd.Series(series).groupby(series).cumcount().rename("step")
    try:
        if len(clocks) > 1:
            raise ValueError(f"The columns {[clock.name for clock in clocks]} could each be the time.")
        plain = isinstance(step, int | float | np.number) or not clocks
        times, notation = read_times(clock, faults, NUMBERS if plain else None)
        order = by_series_and_time(series, times)
        series, times, labels = series[order], times[order], clock.index[order]
        times, step, anchors, places = _on_grid(times, series, step, clock, labels)
        _check_gaps(places, series, times, labels, clock.name, max_gap)
    except ValueError as error:
        if given or not clocks:
            raise
        advice = "Name the column of times with time=, or pass time=False for the order of the rows."
        raise ValueError(f"{error} {advice}") from None
    library = library_of(table, clock.name)
    layout = Layout(keys, clock.name, channels, inputs, step, notation if clocks else None, **library)
    return Rows(layout, ids, anchors, series, places, times, values[order])


def without_blank_rows(table: Any, labels: tuple[Hashable, ...]) -> Any:
    """Spreadsheets save empty rows. One is a gap only if nothing says that it lacks a time or an id."""
    blank = table.iloc[:, -1].isna().to_numpy()
    blank = table.isna().all(axis=1).to_numpy() if blank.any() else blank
    if not blank.any() or blank.all():
        return table
    marks = [get_column(table, name) for name in labels]
    marks = marks or find_clocks(table, list(table.columns.drop_duplicates(keep=False)), 0 * blank)
    unmarked = np.any([mark.isna().to_numpy() for mark in marks], axis=0)
    return table[~(blank & unmarked)]


def by_series_and_time(series: Int[np.ndarray, " rows"], times: Any) -> Int[np.ndarray, " rows"]:
    rank, distinct = times.factorize(sort=True)
    return np.argsort(series * len(distinct) + rank, kind="stable")


def _on_grid(times: Any, series: np.ndarray, step: Any, clock: Any, labels: Any) -> tuple[Any, ...]:
    """Sorted times in a unit that suits the step; the step; each series' anchor; and each row's place."""
    follows = np.diff(series) == 0
    if (repeated := follows & np.asarray(times[1:] == times[:-1])).any():
        at = repeated.argmax()
        raise ValueError(
            f"Column {clock.name!r} has the duplicate time {times[at]} in rows {labels[at]} and "
            f"{labels[at + 1]}. Drop or average one of them, or name with id= the column that tells series "
            "apart."
        )
    if step is None and times.dtype.kind == "M":
        step = own_frequency(clock.index, clock.name)
    step = infer_step(times, follows) if step is None else read_step(step, times)
    times, follows = in_unit_of(step, times), np.append(False, follows)
    anchors = anchor_rows(times, np.flatnonzero(~follows), step)
    if is_calendar(step):
        places, even = steps_after(times[anchors[series]], times, step)
    else:  # Each is counted from the one before, since a step that was rounded would drift.
        counts, even = steps_after(times[np.arange(len(times)) - follows], times, step)
        places = (total := np.cumsum(counts)) - total[anchors][series]
    if (wrong := ~even | (follows & (np.diff(places, prepend=0) <= 0))).any():
        at = wrong.argmax()
        after = f", after {times[at - 1]}" if follows[at] else ""
        raise ValueError(
            f"Column {clock.name!r} is unevenly spaced: row {labels[at]} has {times[at]}{after}, and the "
            f"step is {step}. Round or resample the times, or give the right step as step=."
            + " If the clocks changed, use their local times, or UTC throughout."
            * (times.dtype.kind == "M")
        )
    return times, step, times[anchors], places


def _check_gaps(
    places: np.ndarray, series: np.ndarray, times: Any, labels: Any, name: Hashable, max_gap: int | None
) -> None:
    """A mistyped year leaves one row far from the rest. Two distant runs of rows may well be real."""
    gaps = np.where(np.diff(series) == 0, np.diff(places) - 1, 0)
    before = np.flatnonzero(gaps)
    gaps, own = gaps[before], series[before]
    first, last = np.searchsorted(series, own), np.searchsorted(series, own, "right") - 1
    rest, lone = places[last] - places[first] - gaps, (before == first) | (before + 1 == last)

    def describe(among: np.ndarray) -> str:
        at, gap = before[k := np.argmax(gaps * among)], gaps[k]
        return (
            f"Column {name!r} jumps by {gap + 1} steps, from {times[at]} in row {labels[at]} to "
            f"{times[at + 1]} in row {labels[at + 1]}. Correct the time, or split the series with id="
        ) + (
            f": the table skips more than {MAX_EMPTY_STEPS:,} steps in all."
            if too_empty
            else f". If the gap is real, pass max_gap={gap}."
        )

    too_empty = gaps.sum(dtype=float) > MAX_EMPTY_STEPS
    refused = too_empty | (lone & (gaps > np.maximum(100, 10 * rest))) if max_gap is None else gaps > max_gap
    if refused.any():
        raise ValueError(describe(refused))
    if max_gap is None and (large := gaps > np.maximum(30, np.where(lone, rest, 10 * rest))).any():
        warnings.warn(describe(large), stacklevel=4)


def _completed(rows: Rows, own: Int[np.ndarray, " rows"]) -> Any:
    """The times with the skipped ones put in. The table's own stay exact, so that results merge with it."""
    every, step = np.arange(own[-1] + 1), rows.layout.step
    if rows.times.dtype.kind == "f":
        return require("pandas", "frames").Index(np.interp(every, own, rows.times))
    before = np.repeat(np.arange(len(own)), np.diff(own, append=len(every)))
    times, ahead = rows.times[before], every - own[before]
    if not is_calendar(step):
        return shifted(times, ahead, step)
    return times.where(
        ahead == 0, shifted(rows.anchors[rows.series[before]], rows.places[before] + ahead, step)
    )


def _split(rows: Any, lengths: Int[np.ndarray, " K"]) -> list[Any]:
    return [rows[start:end] for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]


def _fill_inputs(
    y: np.ndarray, u: np.ndarray, starts: np.ndarray, fill: str | None
) -> Int[np.ndarray, "k 2"]:
    """Fill in `u`, in place. Returns the entries that are still missing, up to each series' last reading."""
    rows, lengths = np.arange(len(y)), np.diff(starts, append=len(y))
    if fill == "zero":
        u[np.isnan(u)] = 0
    elif fill == "hold":
        latest = np.maximum.accumulate(np.where(np.isnan(u), starts.repeat(lengths)[:, None], rows[:, None]))
        u[:] = np.take_along_axis(u, latest, 0)
    last = np.maximum.reduceat(np.where(np.isnan(y).all(1), -1, rows), starts)
    return np.argwhere(np.isnan(u) & (rows <= last.repeat(lengths))[:, None])
