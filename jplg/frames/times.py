"""Find the regular grid on which a table's times lie: numbers, durations, periods or calendar dates."""

import datetime
from typing import Any

import numpy as np

from jplg.extras import require

# A time written as a decimal may miss its place by this share of a step: 0.333, 0.667, 1.0 is a grid.
DECIMAL_SLACK = 0.01


def read_times(column: Any) -> Any:
    """A pandas index of numbers, dates, durations or periods. ISO dates may come as text."""
    pd = require("pandas", "frames")
    if column.isna().any():
        raise ValueError(f"Column {column.name!r} has no time in row {column.index[column.isna()][0]}.")
    times = pd.Index(column.to_numpy(object) if column.dtype.kind == "O" else column).infer_objects()
    if times.dtype.kind in "iuf":
        times = times.astype(float if times.dtype.kind == "f" else np.int64)
        unread = ~np.isfinite(times)
    elif times.dtype.kind in "mM" or isinstance(times, pd.PeriodIndex):
        return times
    else:
        readings = (
            pd.to_numeric(times, errors="coerce"),
            pd.to_datetime(times.astype(str), format="ISO8601", errors="coerce"),
        )
        times = min(readings, key=lambda reading: reading.isna().sum())
        unread = times.isna()
    if unread.any():
        row = unread.argmax()
        raise ValueError(
            f"Column {column.name!r} must hold finite numbers or dates, but row {column.index[row]} has "
            f"{column.iloc[row]!r}. Convert it with pandas.to_datetime or pandas.to_numeric."
        )
    return times


def infer_step(times: Any, follows: np.ndarray) -> Any:
    """The commonest spacing of sorted times. `follows[i]` says that time i + 1 is in the series of time i."""
    pd = require("pandas", "frames")
    if isinstance(times, pd.PeriodIndex):
        return _commonest(np.diff(times.asi8)[follows])
    if times.dtype.kind in "if":
        return _commonest(np.diff(times)[follows])
    if not follows.any():
        raise ValueError("No series has two rows, so the time step is unknown. Give it as step=.")
    if times.dtype.kind == "M":
        # Months differ in length, and so do days where the clocks change.
        local = times.tz_localize(None)
        if _unchanging(local - local.normalize(), follows):
            months = np.diff(12 * local.year + local.month)[follows]
            if local.is_month_end.all():
                return pd.offsets.MonthEnd(_commonest(months))
            if _unchanging(local.day, follows):
                return pd.DateOffset(months=_commonest(months))
            days = _commonest(np.asarray((local[1:] - local[:-1]).days)[follows])
            return pd.Timedelta(days=days) if times.tz is None else pd.DateOffset(days=days)
    return pd.Series((times[1:] - times[:-1])[follows]).mode().iloc[0]


def read_step(step: Any, times: Any) -> Any:
    """Check the user's step against the kind of time."""
    pd = require("pandas", "frames")
    if times.dtype.kind not in "mM":
        if not isinstance(step, int | float | np.number) or not 0 < step < np.inf:
            raise ValueError(f"step must be a positive number, like the times; got {step!r}.")
        return step
    if not isinstance(step, str | datetime.timedelta | np.timedelta64 | pd.offsets.BaseOffset):
        raise ValueError(f"step must be a duration or a frequency such as '6h' or 'B'; got {step!r}.")
    calendar = times.dtype.kind == "M" and isinstance(step, str | pd.offsets.BaseOffset)
    step = pd.tseries.frequencies.to_offset(step) if calendar else pd.Timedelta(step)
    if not times[0] + step > times[0]:
        raise ValueError(f"step must be positive; got {step!r}.")
    return pd.Timedelta(step) if isinstance(step, pd.offsets.Tick) else step


def positions(times: Any, step: Any) -> np.ndarray:
    """How many steps each of one series' sorted times lies after the first; -1 if it is off the grid."""
    pd = require("pandas", "frames")
    if isinstance(step, pd.offsets.BaseOffset):
        return pd.date_range(times[0], times[-1], freq=step).get_indexer(times)
    if isinstance(times, pd.PeriodIndex):
        times = pd.Index(times.asi8)
    strides = np.asarray((times[1:] - times[:-1]) / step, float)
    whole = np.rint(strides)
    even = (np.abs(strides - whole) <= (DECIMAL_SLACK if times.dtype.kind == "f" else 0)) & (whole > 0)
    return np.append(0, np.where(even, np.cumsum(whole), -1)).astype(np.int64)


def grid(first: Any, step: Any, count: int) -> Any:
    """`count` times from `first` on."""
    pd = require("pandas", "frames")
    if isinstance(first, pd.Timestamp):
        unit = {} if isinstance(step, pd.Timedelta) else {"unit": first.unit}
        return pd.date_range(first, periods=count, freq=step, **unit)
    if isinstance(first, pd.Period):
        return pd.period_range(first, periods=count * step)[::step]
    return first + pd.Index(np.arange(count)) * step


def _commonest(spacings: np.ndarray) -> int | float:
    """The smallest spacing would turn one stray time into a finer grid, silently. A count is an exception."""
    if spacings.size == 0 or (spacings.dtype.kind == "i" and spacings.min() == 1):
        return 1
    ordered = np.sort(spacings)
    slack = 2 * DECIMAL_SLACK if ordered.dtype.kind == "f" else 0
    ends = np.searchsorted(ordered, ordered * (1 + slack), side="right")
    start = np.argmax(ends - np.arange(ordered.size))
    return float(ordered[start : ends[start]].mean()) if slack else int(ordered[start])


def _unchanging(values: Any, follows: np.ndarray) -> bool:
    return bool(np.asarray(values[1:] == values[:-1])[follows].all())
