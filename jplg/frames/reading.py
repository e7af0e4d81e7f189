"""From a long table, one row per series and time, to the arrays that the verbs take."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jplg.extras import require
from jplg.frames.times import grid, infer_step, positions, read_step, read_times

Columns = Hashable | Sequence[Hashable]
MAX_EMPTY_STEPS = 10_000_000  # A longer hole in one series is a mistyped time, and would exhaust memory.


@dataclass(frozen=True, repr=False)
class Batch:
    """A table's readings and inputs, with the labels that `to_frame` puts back on results.

    Attributes:
        y: A list with one `(T, m)` array for each id, or a single array if the table has no id.
        u: The inputs in the same form, or None.
        ids: The ids, sorted, as a pandas index; None if the table has none.
        times: For each series, a pandas index of its times, skipped ones included.
        step: The time between rows.
        channels: The names of the columns of `y`.
        inputs: The names of the columns of `u`.
    """

    y: Any
    u: Any
    ids: Any
    times: list[Any]
    step: Any
    channels: tuple[Hashable, ...]
    inputs: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return (
            f"Batch({len(self.times)} series, {sum(map(len, self.times))} steps of {self.step}, "
            f"channels={self.channels}, inputs={self.inputs})"
        )


def from_frame(
    table: Any,
    *,
    y: Columns | None = None,
    u: Columns | None = None,
    id: Columns | None = None,
    time: Hashable | None = None,
    step: Any = None,
    fill_inputs: str | None = None,
) -> Batch:
    """Turn a long pandas table into a batch. Rows may come in any order, and a skipped time is a gap.

    Args:
        table: A DataFrame, or a Series. Named levels of its index count as columns.
        y: The column or columns of readings. By default, all that have no other role.
        u: The column or columns of inputs.
        id: The column or columns that tell series apart. Without it the table is one series.
        time: The column of times: numbers, dates, durations or periods. By default the index if it holds
            dates, durations or periods, and otherwise the order of the rows.
        step: The time between rows, such as `0.1`, `"6h"` or `"B"`. By default the commonest spacing.
        fill_inputs: What an input is where the table lacks it: `"hold"` for its last value, or `"zero"`.
            By default that is an error, unless it comes after the last reading.

    Example:
        >>> import pandas as pd
        >>> from jplg.frames import from_frame
        >>> table = pd.DataFrame({"year": [2003, 2000, 2001], "flow": [9, 7, 8]})
        >>> from_frame(table, time="year").y[:, 0].tolist()
        [7.0, 8.0, nan, 9.0]
    """
    pd = require("pandas", "frames")
    table = table.to_frame() if isinstance(table, pd.Series) else table
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must be a pandas DataFrame or Series; got {type(table).__name__}.")
    if fill_inputs not in (None, "hold", "zero"):
        raise ValueError(f"fill_inputs must be None, 'hold' or 'zero'; got {fill_inputs!r}.")
    keys, inputs = _names(id, table), _names(u, table)
    others = (*keys, *inputs, time)
    channels = tuple(name for name in table.columns if name not in others) if y is None else _names(y, table)
    if len(table) == 0 or not channels:
        raise ValueError(f"table must have rows, and a column of readings; got shape {table.shape}.")

    values = np.column_stack([_numbers(_column(table, name)) for name in channels + inputs])
    series, ids = _series(table, keys)
    clock = _clock(table, time, series)
    times = read_times(clock)
    order = np.lexsort((pd.factorize(times, sort=True)[0], series))
    times, values, rows = times[order], values[order], table.index[order]
    follows = np.diff(series[order]) == 0
    _refuse_duplicates(times, follows, rows, clock.name)
    step = infer_step(times, follows) if step is None else read_step(step, times)

    records, grids = [], []
    edges = [0, *(np.flatnonzero(~follows) + 1), len(table)]
    for index, part in enumerate(map(slice, edges[:-1], edges[1:])):
        places = _places(times[part], step, rows[part], clock.name)
        record = np.full((places[-1] + 1, values.shape[1]), np.nan)
        record[places] = values[part]
        labels = grid(times[part.start], step, len(record))
        if times.dtype.kind == "f":  # Keep the table's own decimals, so that results merge with it.
            labels = pd.Index(np.interp(np.arange(len(record)), places, times[part]))
        _fill_inputs(record, inputs, fill_inputs, labels, "" if ids is None else f" of {ids[index]}")
        records.append(record)
        grids.append(labels.rename(clock.name))

    def gather(columns: slice) -> Any:
        return records[0][:, columns] if ids is None else [record[:, columns] for record in records]

    controls = gather(slice(len(channels), None)) if inputs else None
    return Batch(gather(slice(len(channels))), controls, ids, grids, step, channels, inputs)


def _names(columns: Any, table: Any) -> tuple[Hashable, ...]:
    if columns is None:
        return ()
    single = np.ndim(columns) == 0 or (isinstance(columns, tuple) and columns in list(table.columns))
    return (columns,) if single else tuple(columns)


def _column(table: Any, name: Hashable) -> Any:
    matches = list(table.columns).count(name)
    if matches > 1:
        raise ValueError(f"table has {matches} columns named {name!r}; it must have one.")
    if matches:
        return table[name]
    if name in table.index.names:
        return table.index.get_level_values(name).to_series(index=table.index)
    raise ValueError(f"table has no column {name!r}; its columns are {list(table.columns)}.")


def _numbers(column: Any) -> np.ndarray:
    """A column as floats, with NaN for every kind of missing value."""
    pd = require("pandas", "frames")
    if column.dtype.kind in "mMc":
        raise ValueError(f"Column {column.name!r} must hold real numbers, but its type is {column.dtype}.")
    numeric = column if column.dtype.kind in "biuf" else pd.to_numeric(column.astype(object), errors="coerce")
    values = numeric.to_numpy(float, na_value=np.nan)
    wrong = np.isinf(values) | (numeric.isna() & column.notna()).to_numpy()
    if wrong.any():
        row = wrong.argmax()
        raise ValueError(
            f"Column {column.name!r} must hold finite numbers, but row {column.index[row]} has "
            f"{column.to_numpy(object)[row]!r}. Leave a missing reading empty, or choose the columns with y=."
        )
    return values


def _series(table: Any, keys: tuple[Hashable, ...]) -> tuple[np.ndarray, Any]:
    """Each row's place among the sorted ids, and those ids."""
    pd = require("pandas", "frames")
    if not keys:
        return np.zeros(len(table), int), None
    columns = [_column(table, key) for key in keys]
    for column in columns:
        if column.isna().any():
            raise ValueError(f"Column {column.name!r} has no id in row {column.index[column.isna()][0]}.")
    labels = pd.MultiIndex.from_arrays(columns) if len(keys) > 1 else pd.Index(columns[0])
    series, ids = labels.factorize(sort=True)
    return series, ids.set_names(list(keys))


def _clock(table: Any, time: Hashable | None, series: np.ndarray) -> Any:
    pd = require("pandas", "frames")
    if time is not None:
        return _column(table, time)
    if isinstance(table.index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex):
        return table.index.to_series(name=table.index.name or "time")
    return pd.Series(series, table.index).groupby(series).cumcount().rename("step")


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
        raise ValueError(
            f"Column {name!r} is unevenly spaced: row {rows[at]} has {times[at]}{after}, and the step is "
            f"{step}. Round or resample the times, or give the right step as step=."
        )
    if places[-1] - len(places) > MAX_EMPTY_STEPS:
        at = np.diff(places).argmax() + 1
        raise ValueError(
            f"Column {name!r} jumps by {places[at] - places[at - 1]} steps to {times[at]} in row {rows[at]}. "
            "Correct the time, or split the series with id=."
        )
    return places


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
