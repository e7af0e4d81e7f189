"""From a long table, one row per series and time, to the arrays that the verbs take."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jplg.core.checks import check_count
from jplg.extras import require
from jplg.frames.columns import (
    check_split,
    default_channels,
    get_column,
    misread,
    read_ids,
    read_names,
    read_numbers,
)
from jplg.frames.grid import completed, in_unit_of, infer_step, positions, read_step
from jplg.frames.times import (
    check_not_date_codes,
    find_clocks,
    own_frequency,
    read_times,
    refuse_clock_among,
)

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series
else:  # pandas is optional, and slow to import.
    DataFrame = Index = Series = object

Columns = Hashable | Sequence[Hashable]
MAX_EMPTY_STEPS = 10_000_000  # In all the series together. More would exhaust memory.


@dataclass(frozen=True, repr=False)
class Batch:
    """A table's readings and inputs, with the labels that `to_frame` puts back on results.

    Attributes:
        y: A list with one `(T, m)` array for each id, or a single array if the table has no id.
        u: The inputs in the same form, or None.
        ids: The ids, sorted, as a pandas index; None if the table has none.
        times: For each series, a pandas index of its times, skipped ones included. It is a list even
            without an id, and the plots take it as it is.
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
    times: list[Index]
    step: object
    channels: tuple[Hashable, ...]
    inputs: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return (
            f"Batch({len(self.times)} series, {sum(map(len, self.times))} steps of {self.step}, "
            f"channels={self.channels}, inputs={self.inputs})"
        )


class _Timeline(NamedTuple):
    """For each series: its rows of the table in order of time, their places on its grid, and that grid."""

    rows: list[np.ndarray]
    places: list[np.ndarray]
    times: list[Any]
    step: Any


def from_frame(
    table: DataFrame | Series,
    *,
    y: Columns | None = None,
    u: Columns | None = None,
    id: Columns | None = None,
    time: Hashable | Literal[False] | None = None,
    step: object = None,
    fill_inputs: str | None = None,
    max_gap: int | None = None,
) -> Batch:
    """Turn a long pandas table into a batch. Rows may come in any order, and a skipped time is a gap.

    Args:
        table: A DataFrame, or a Series. Named levels of its index count as columns.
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
    pd = require("pandas", "frames")
    frame: Any = table.to_frame() if isinstance(table, pd.Series) else table
    if not isinstance(frame, pd.DataFrame):
        kind = type(table)
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
        cure = " Convert it with its to_pandas()." * hasattr(table, "to_pandas")
        raise TypeError(f"table must be a pandas DataFrame or Series; got {name}.{cure}")
    if fill_inputs not in (None, "hold", "zero"):
        raise ValueError(f"fill_inputs must be None, 'hold' or 'zero'; got {fill_inputs!r}.")
    max_gap = None if max_gap is None else check_count("max_gap", max_gap, minimum=0)
    if frame.empty:
        raise ValueError(f"table must have rows, and a column of readings; got shape {frame.shape}.")
    check_split(frame)
    keys, inputs, channels = read_names(id, frame), read_names(u, frame), read_names(y, frame)
    named = () if time is None or time is False else (time,)
    frame = _without_blank_rows(frame, keys + named)
    series, ids = read_ids(frame, keys)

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
        cure = misread(frame) or ""
        raise ValueError(
            f"table must have a column of readings; its columns are {list(frame.columns)}.{cure}"
        )
    values = np.column_stack([read_numbers(frame, name) for name in channels + inputs])
    if y is None and time is None and not clocks:
        refuse_clock_among(frame, channels, series)
    if given and clocks:
        timeline = _timeline(clocks[0], series, step, max_gap)
    else:
        timeline = _presumed_timeline(clocks, series, step, max_gap)

    records = []
    for index, (rows, places, times) in enumerate(zip(*timeline[:3], strict=True)):
        record = np.full((len(times), values.shape[1]), np.nan)
        record[places] = values[rows]
        _fill_inputs(record, inputs, fill_inputs, times, "" if ids is None else f" of {ids[index]}")
        records.append(record)

    def gather(columns: slice) -> Any:
        return records[0][:, columns] if ids is None else [record[:, columns] for record in records]

    controls = gather(slice(len(channels), None)) if inputs else None
    return Batch(gather(slice(len(channels))), controls, ids, timeline.times, timeline.step, channels, inputs)


def _without_blank_rows(table: Any, labels: tuple[Hashable, ...]) -> Any:
    """Spreadsheets save empty rows. One is a gap only if nothing says that it lacks a time or an id."""
    blank = table.isna().all(axis=1).to_numpy()
    if not blank.any() or blank.all():
        return table
    marks = [get_column(table, name) for name in labels]
    marks = marks or find_clocks(table, list(table.columns.drop_duplicates(keep=False)), 0 * blank)
    unmarked = np.any([mark.isna().to_numpy() for mark in marks], axis=0)
    return table[~(blank & unmarked)]


def _presumed_timeline(clocks: list[Any], series: np.ndarray, step: Any, max_gap: int | None) -> _Timeline:
    """By the times that were found, or by rows if there are none."""
    pd = require("pandas", "frames")
    try:
        if len(clocks) > 1:
            raise ValueError(f"The columns {[clock.name for clock in clocks]} could each be the time.")
        if clocks:
            return _timeline(clocks[0], series, step, max_gap)
    except ValueError as error:
        advice = "Name the column of times with time=, or pass time=False for the order of the rows."
        raise ValueError(f"{error} {advice}") from None
    return _timeline(pd.Series(series).groupby(series).cumcount().rename("step"), series, step, max_gap)


def _timeline(clock: Any, series: np.ndarray, step: Any, max_gap: int | None) -> _Timeline:
    pd = require("pandas", "frames")
    times = read_times(clock)
    order = np.lexsort((pd.factorize(times, sort=True)[0], series))
    times, labels = times[order], clock.index[order]
    follows = np.diff(series[order]) == 0
    _refuse_duplicates(times, follows, labels, clock.name)
    if not isinstance(step, int | float | np.number):
        check_not_date_codes(times, follows, clock.name)
    if step is None and times.dtype.kind == "M":
        step = own_frequency(clock.index, clock.name)
    step = infer_step(times, follows) if step is None else read_step(step, times)
    times = in_unit_of(step, times)

    edges = [0, *(np.flatnonzero(~follows) + 1), len(times)]
    timeline, empty = _Timeline([], [], [], step), 0
    for part in map(slice, edges[:-1], edges[1:]):
        places = _places(times[part], step, labels[part], clock.name)
        empty += int(places[-1]) + 1 - len(places)
        _check_gap(places, times[part], labels[part], clock.name, max_gap, empty > MAX_EMPTY_STEPS)
        timeline.rows.append(order[part])
        timeline.places.append(places)
        timeline.times.append(completed(times[part], places, step).rename(clock.name))
    return timeline


def _refuse_duplicates(times: Any, follows: np.ndarray, rows: Any, name: Hashable) -> None:
    repeated = follows & np.asarray(times[1:] == times[:-1])
    if repeated.any():
        at = repeated.argmax()
        raise ValueError(
            f"Column {name!r} has the duplicate time {times[at]} in rows {rows[at]} and {rows[at + 1]}. "
            "Drop or average one of them, or name with id= the column that tells series apart."
        )


def _places(times: Any, step: Any, rows: Any, name: Hashable) -> np.ndarray:
    places = positions(times, step)
    if (places < 0).any():
        at = (places < 0).argmax()
        after = f", after {times[at - 1]}" if at else ""
        clocks = " If the clocks changed, use their local times, or UTC throughout." * (
            times.dtype.kind == "M"
        )
        raise ValueError(
            f"Column {name!r} is unevenly spaced: row {rows[at]} has {times[at]}{after}, and the step is "
            f"{step}. Round or resample the times, or give the right step as step=.{clocks}"
        )
    return places


def _check_gap(
    places: np.ndarray, times: Any, rows: Any, name: Hashable, max_gap: int | None, too_empty: bool
) -> None:
    """A mistyped year leaves one row far from the rest. Two distant runs of rows may well be real."""
    if places[-1] < len(places):
        return
    at = np.diff(places).argmax() + 1
    gap = places[at] - places[at - 1] - 1
    rest, lone = places[-1] - gap, at in (1, len(places) - 1)
    message = (
        f"Column {name!r} jumps by {gap + 1} steps, from {times[at - 1]} in row {rows[at - 1]} to "
        f"{times[at]} in row {rows[at]}. Correct the time, or split the series with id="
    )
    if too_empty and (max_gap is None or gap > max_gap):
        raise ValueError(f"{message}: the table skips more than {MAX_EMPTY_STEPS:,} steps in all.")
    message += f". If the gap is real, pass max_gap={gap}."
    if (lone and gap > max(100, 10 * rest)) if max_gap is None else gap > max_gap:
        raise ValueError(message)
    if max_gap is None and gap > max(30, rest if lone else 10 * rest):
        warnings.warn(message, stacklevel=4)


def _fill_inputs(
    record: np.ndarray, inputs: tuple[Hashable, ...], fill: str | None, times: Any, owner: str
) -> None:
    """Fill in the last columns of `record`, in place, and refuse what is still missing and matters."""
    if not inputs:
        return
    readings, controls = record[:, : -len(inputs)], record[:, -len(inputs) :]
    if fill == "zero":
        controls[np.isnan(controls)] = 0
    elif fill == "hold":
        latest = np.maximum.accumulate(np.where(np.isnan(controls), 0, np.arange(len(record))[:, None]))
        controls[:] = np.take_along_axis(controls, latest, 0)
    end = np.flatnonzero(~np.isnan(readings).all(1)).max(initial=-1) + 1
    missing = np.argwhere(np.isnan(controls[:end]))
    if missing.size:
        at, column = missing[0]
        raise ValueError(
            f"Input column {inputs[column]!r} has no value at time {times[at]}{owner}. Readings may be "
            "missing but inputs may not: supply it, or pass fill_inputs='hold' or 'zero'."
        )
