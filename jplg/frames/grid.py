"""The regular grid on which a table's times lie: numbers, durations, periods or calendar dates."""

import datetime
from typing import Any

import numpy as np

from jplg.extras import require

# A time written as a decimal may miss its place by this share of a step: 0.333, 0.667, 1.0 is a grid.
DECIMAL_TOLERANCE = 0.01
# It may also miss by its last digit, as at 30 Hz in milliseconds, if that is at most this share of a step.
COARSEST_DIGIT = 0.1


def infer_step(times: Any, follows: np.ndarray) -> Any:
    """The commonest spacing of sorted times. `follows[i]` says that time i + 1 is in the series of time i."""
    pd = require("pandas", "frames")
    if times.dtype.kind in "mM" and not follows.any():
        raise ValueError("No series has two rows, so the time step is unknown. Give it as step=.")
    if times.dtype.kind == "M" and (step := _calendar_step(times, follows)) is not None:
        return step
    spacings = _spacings(times)[follows]
    if times.dtype.kind not in "fmM":
        return _commonest_count(spacings, times.freq.n if isinstance(times, pd.PeriodIndex) else 1)
    if spacings.size == 0:
        return 1
    ordered = np.sort(spacings)
    ends = np.searchsorted(ordered, ordered + 2 * _tolerance(times, ordered), side="right")
    start = np.argmax(ends - np.arange(ordered.size))
    typical = ordered[start : ends[start]]
    if times.dtype.kind == "f":
        return float(typical.mean())
    exact = typical[0] == typical[-1]
    return (
        pd.Timedelta(typical[0], times.unit)
        if exact
        else pd.Timedelta(1, times.unit).as_unit("ns") * typical.mean()
    )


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
    first = times[0].tz_localize(None) if calendar else times[0]
    if not first + step > first:
        raise ValueError(f"step must be positive; got {step!r}.")
    if isinstance(step, pd.offsets.Day):  # Before pandas 3 it is 24 hours, even where the clocks change.
        return pd.Timedelta(days=step.n) if times.tz is None else pd.DateOffset(days=step.n)
    return pd.Timedelta(step) if isinstance(step, pd.offsets.Tick) else step


def in_unit_of(step: Any, times: Any) -> Any:
    """Dates or durations in a unit fine enough for a step, such as 500 ms among whole seconds."""
    pd = require("pandas", "frames")
    if not isinstance(step, pd.Timedelta) or not step % pd.Timedelta(1, times.unit):
        return times
    units = [unit for unit in ("s", "ms", "us", "ns") if not step % pd.Timedelta(1, unit)]
    return times.as_unit(units[0])


def positions(times: Any, step: Any) -> np.ndarray:
    """How many steps each of one series' sorted times lies after the first; -1 if it is off the grid."""
    pd = require("pandas", "frames")
    if isinstance(step, pd.offsets.BaseOffset):
        local = _wall_clock(times)
        places = pd.date_range(local[0], local[-1], freq=_anchored(step, local)).get_indexer(local)
        return np.where(np.diff(places, prepend=-1) == 0, -1, places)  # An hour that the clocks repeat.
    size = step / pd.Timedelta(1, times.unit) if isinstance(step, pd.Timedelta) else step
    spacings = _spacings(times)
    whole = np.rint(spacings / size)
    even = (np.abs(spacings - whole * size) <= _tolerance(times, size)) & (whole > 0)
    return np.append(0, np.where(even, np.cumsum(whole), -1)).astype(np.int64)


def completed(times: Any, places: np.ndarray, step: Any) -> Any:
    """One series' times with the skipped ones put in. Its own stay exact, so results merge with the table."""
    pd = require("pandas", "frames")
    every = np.arange(places[-1] + 1)
    if isinstance(step, pd.offsets.BaseOffset):
        return _calendar(times, step, len(every)).delete(places).append(times).sort_values()
    if times.dtype.kind == "f":
        return pd.Index(np.interp(every, places, times))
    before = np.searchsorted(places, every, side="right") - 1
    return _shifted(times[before], every - places[before], step)


def following(times: Any, step: Any, count: int) -> Any:
    """The `count` times after a series' completed times."""
    pd = require("pandas", "frames")
    if isinstance(step, pd.offsets.BaseOffset):
        return _calendar(times, step, len(times) + count)[len(times) :]
    return _shifted(times[[-1] * count], np.arange(1, count + 1), step)


def _shifted(times: Any, counts: np.ndarray, step: Any) -> Any:
    pd = require("pandas", "frames")
    if isinstance(times, pd.PeriodIndex):  # Adding to a period of "6h" would count in sixes.
        return pd.PeriodIndex.from_ordinals(times.asi8 + counts * int(step), freq=times.freq)
    if isinstance(step, pd.Timedelta):
        ticks = np.rint(counts * (step / pd.Timedelta(1, times.unit)))
        return times + ticks.astype(f"m8[{times.unit}]")
    return times + counts * step


def _calendar(times: Any, step: Any, count: int) -> Any:
    """Steps on the wall clock. A time that a clock change skips moves forward to the first that exists."""
    pd = require("pandas", "frames")
    local = _wall_clock(times)
    grid = pd.date_range(local[0], periods=count, freq=_anchored(step, local), unit=times.unit)
    return grid.tz_localize(times.tz, ambiguous=np.ones(count, bool), nonexistent="shift_forward")


def _wall_clock(times: Any) -> Any:
    """Local times. One that `_calendar` would move forward, since the clocks skip it, is put back."""
    pd = require("pandas", "frames")
    local = times.tz_localize(None)
    if times.tz is None:
        return local
    dates = local.normalize()
    usual = dates + pd.Series(local - dates).mode()[0]
    moved = usual.tz_localize(times.tz, ambiguous=np.ones(len(usual), bool), nonexistent="shift_forward")
    return local.where(moved != times, usual)


def _anchored(step: Any, local: Any) -> Any:
    """A step of whole months returns to the series' own day, the 30th say, after a shorter month."""
    pd = require("pandas", "frames")
    if type(step) is pd.DateOffset and step.kwds and set(step.kwds) <= {"months", "years"}:
        return pd.DateOffset(step.n, day=int(local.day.max()), **step.kwds)
    return step


def _calendar_step(times: Any, follows: np.ndarray) -> Any:
    """Months differ in length, and so do days where the clocks change. None if the times of day vary."""
    pd = require("pandas", "frames")
    local = _wall_clock(times)
    dates = local.normalize()
    time_of_day, months = local - dates, np.diff(12 * local.year + local.month)[follows]
    days = np.asarray((dates[1:] - dates[:-1]).days)[follows]
    if not np.asarray(time_of_day[1:] == time_of_day[:-1])[follows].all() or days.min() == 0:
        return None
    if months.min() > 0:
        if local.is_month_end.all():
            return pd.offsets.MonthEnd(_commonest_count(months))
        own_day = pd.Series(local.day).groupby(np.append(0, np.cumsum(~follows))).transform("max")
        if (local.day == np.minimum(own_day.to_numpy(), local.days_in_month)).all():
            return pd.DateOffset(months=_commonest_count(months))
        for offset in (pd.offsets.BMonthEnd, pd.offsets.BMonthBegin):
            if np.ptp(days) and (dates + offset(0) == dates).all():
                return offset(_commonest_count(months))
    count = _commonest_count(days)
    return pd.Timedelta(days=count) if times.tz is None else pd.DateOffset(days=count)


def _spacings(times: Any) -> np.ndarray:
    """As plain numbers: dates and durations in their own unit, periods in that of their frequency."""
    return np.diff(times if times.dtype.kind in "if" else times.asi8)


def _tolerance(times: Any, step: Any) -> Any:
    """How far rounding may have moved a spacing. Integers, periods and whole seconds are taken as exact."""
    if times.dtype.kind == "f":
        values = np.asarray(times)
        digits = [10.0**-k for k in range(10) if np.array_equal(values, values.round(k))]
        digit, least = (digits[0] if digits and digits[0] < 1 else 0), DECIMAL_TOLERANCE * step
    elif times.dtype.kind in "mM":
        second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[times.unit]
        digit = np.gcd.reduce(times.asi8, initial=second)
        # Times that passed through floating point are off by up to a microsecond.
        digit, least = (max(digit, second // 10**6) if digit < second else 0), 0
    else:
        return 0
    return np.maximum(least, np.where(digit <= COARSEST_DIGIT * step, digit, 0))


def _commonest_count(spacings: np.ndarray, unit: int = 1) -> int:
    """The smallest spacing would turn one stray time into a finer grid, so it counts only if it is `unit`."""
    if spacings.size == 0 or spacings.min() == unit:
        return unit
    values, counts = np.unique(spacings, return_counts=True)
    return int(values[counts.argmax()])
