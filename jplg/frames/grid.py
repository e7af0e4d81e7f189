"""The regular grid on which a table's times lie: numbers, durations, periods or calendar dates."""

import datetime
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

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
    spacings = np.diff(_numbers(times))[follows]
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


def anchor_rows(times: Any, firsts: Int[np.ndarray, " K"], step: Any) -> Int[np.ndarray, " K"]:
    """For each series of sorted times, a row from which the others can be counted, and the next ones too.

    On a calendar it shows the series' own day and hour, which a short month or a clock change may hide.
    """
    lengths = np.diff(firsts, append=len(times))
    if not is_calendar(step):
        return firsts + lengths - 1
    local = times.tz_localize(None)
    score = np.where(local.is_month_end, local.day, 32) if _months(step) else np.zeros(len(times), int)
    score = score - 32 * (_wall_clock(times) != local)
    best = np.flatnonzero(score == np.maximum.reduceat(score, firsts).repeat(lengths))
    return best[np.searchsorted(best, firsts)]


def steps_after(anchors: Any, times: Any, step: Any) -> tuple[Int[np.ndarray, " k"], Bool[np.ndarray, " k"]]:
    """How many steps each time lies after its anchor, and whether it is on that grid."""
    pd = require("pandas", "frames")
    if not is_calendar(step):
        size = step / pd.Timedelta(1, times.unit) if isinstance(step, pd.Timedelta) else step
        distance = _numbers(times) - _numbers(anchors)
        counts = np.rint(np.clip(distance / size, -(2**60), 2**60))
        return counts.astype(np.int64), np.abs(distance - counts * size) <= _tolerance(times, size)
    start, end = anchors.tz_localize(None), times.tz_localize(None)
    if months := _months(step):
        counts = (end.values.astype("M8[M]") - start.values.astype("M8[M]")).astype(np.int64) // months
    elif length := fixed_length(step):
        counts = np.rint(np.asarray((end - start) / length)).astype(np.int64)
    else:
        places = _calendar(start.append(end), step, 0)[1]
        counts = (places[len(start) :] - places[: len(start)]) // step.n
    return counts, shifted(anchors, counts, step).tz_localize(None) == end


def shifted(anchors: Any, counts: Int[np.ndarray, " k"], step: Any) -> Any:
    """Each anchor, so many steps later. A time that a clock change skips moves to the first that exists."""
    pd = require("pandas", "frames")
    if isinstance(anchors, pd.PeriodIndex):  # Adding to a period of "6h" would count in sixes.
        return pd.PeriodIndex.from_ordinals(anchors.asi8 + counts * int(step), freq=anchors.freq)
    if isinstance(step, pd.Timedelta):
        return anchors + np.rint(counts * (step / pd.Timedelta(1, anchors.unit))).astype(
            f"m8[{anchors.unit}]"
        )
    if not is_calendar(step):
        return anchors + counts * step
    local = anchors.tz_localize(None)
    if months := _months(step):
        month = local.values.astype("M8[M]") + counts * np.timedelta64(months, "M")
        last = (month + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
        day = np.minimum(month + np.asarray(local.day - 1).astype("m8[D]"), last)
        moved = local + (day - local.values.astype("M8[D]"))
    elif length := fixed_length(step):
        moved = shifted(local, counts, length)
    else:
        calendar, places, hours = _calendar(local, step, int(np.abs(counts).max(initial=0)))
        moved = (calendar[places + counts * step.n] + hours).as_unit(local.unit)
    return moved.tz_localize(anchors.tz, ambiguous=np.ones(len(moved), bool), nonexistent="shift_forward")


def is_calendar(step: Any) -> bool:
    """Whether a step follows the wall clock, and so varies in length."""
    return isinstance(step, require("pandas", "frames").offsets.BaseOffset)


def _months(step: Any) -> int:
    """A step of whole months returns to the series' own day, the 30th say, after a shorter month."""
    whole = type(step).__name__ == "DateOffset" and set(step.kwds) <= {"months", "years"}
    return whole and step.n * (step.kwds.get("months", 0) + 12 * step.kwds.get("years", 0))


def fixed_length(step: Any) -> Any:
    """The duration on the wall clock of a step that has one, or None."""
    pd = require("pandas", "frames")
    if isinstance(step, pd.offsets.Tick | pd.offsets.Day):
        return pd.Timedelta(step.nanos)
    if type(step) is pd.DateOffset and set(step.kwds) <= {"weeks", "days", "hours", "minutes", "seconds"}:
        return step.n * pd.Timedelta(**step.kwds or {"days": 1})
    return pd.Timedelta(step.n * 7, "D") if type(step) is pd.offsets.Week and step.weekday is None else None


def _calendar(local: Any, step: Any, margin: int) -> tuple[Any, Int[np.ndarray, " k"], Any]:
    """The dates of a frequency such as business days; the places of these times there; and their hours."""
    pd = require("pandas", "frames")
    dates = local if isinstance(step, pd.offsets.BusinessHour) else local.normalize()
    calendar = pd.date_range(
        dates.min() - (margin + 1) * step, dates.max() + (margin + 1) * step, freq=step.base
    )
    return calendar, calendar.searchsorted(dates), local - dates


def _wall_clock(times: Any) -> Any:
    """Local times. One that `shifted` would move forward, since the clocks skip it, is put back."""
    pd = require("pandas", "frames")
    local = times.tz_localize(None)
    if times.tz is None:
        return local
    dates = local.normalize()
    usual = dates + pd.Series(local - dates).mode()[0]
    moved = usual.tz_localize(times.tz, ambiguous=np.ones(len(usual), bool), nonexistent="shift_forward")
    return local.where(moved != times, usual)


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


def _numbers(times: Any) -> np.ndarray:
    """As plain numbers: dates and durations in their own unit, periods in that of their frequency."""
    return np.asarray(times) if times.dtype.kind in "if" else times.asi8


def last_digit(values: Float[np.ndarray, " k"]) -> float:
    """The last decimal place to which these were written, or 0 if they are whole or were not rounded."""
    digit = next((10.0**-k for k in range(10) if np.array_equal(values, values.round(k))), 0)
    return digit if digit < 1 else 0


def _tolerance(times: Any, step: Any) -> Any:
    """How far rounding may have moved a spacing. Integers, periods and whole seconds are taken as exact."""
    if times.dtype.kind == "f":
        digit, least = last_digit(np.asarray(times)), DECIMAL_TOLERANCE * step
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
