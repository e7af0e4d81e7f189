"""Reading a column of times, and finding it when the caller names none."""

import datetime
import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from jplg.extras import require
from jplg.frames.columns import get_column

_QUARTER = r"\d{4}[- ]?[Qq][1-4]"
_UTC_OFFSET = r"(?<=:\d\d)(?:\.\d+)? ?(Z|[+-]\d\d(?::?\d\d)?)$"
_DATE_TEXT = r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}|\d{4}-\d\d$|(\d\d?[- ])?[A-Z][a-z]{2}[- ]\d{2,4}|" + _QUARTER
_CLOCK_NAMES = ("time", "timestamp", "date", "year", "t", "step")

# Dates written as one integer: the range of each field after a four-digit year, and the pandas format.
_MONTH, _DAY, _HOUR, _SIXTY = (100, 1, 12), (100, 1, 31), (100, 0, 23), (100, 0, 59)
_DATE_CODES = {
    "%Y%m": (_MONTH,),
    "%Y%m%d": (_MONTH, _DAY),
    "%Y%m%d%H": (_MONTH, _DAY, _HOUR),
    "%Y%m%d%H%M": (_MONTH, _DAY, _HOUR, _SIXTY),
    "%Y%m%d%H%M%S": (_MONTH, _DAY, _HOUR, _SIXTY, _SIXTY),
    "%Y%j": ((1000, 1, 366),),
    "year and quarter": ((10, 1, 4),),
    "year and week": ((100, 1, 53),),
}


def read_times(column: Any) -> Any:
    """A pandas index of numbers, dates, durations or periods. ISO dates and quarters may come as text."""
    pd = require("pandas", "frames")
    if column.isna().any():
        raise ValueError(
            f"Column {column.name!r} has no time in row {column.index[column.isna()][0]}. "
            "Fill it in, or drop the row if it is a total or a note."
        )
    boxed = column.dtype.kind == "O" or isinstance(column.dtype, pd.ArrowDtype)
    times = pd.Index(column.to_numpy(object) if boxed else column).infer_objects()
    if not (times.dtype.kind in "iufmM" or isinstance(times, pd.PeriodIndex)):
        times = _parse(times.astype(str).str.strip(), column.name)
    if times.dtype.kind in "iuf":
        times = times.astype(float if times.dtype.kind == "f" else np.int64)
    unread = ~np.isfinite(times.to_numpy()) if times.dtype.kind == "f" else times.isna()
    if unread.any():
        row = unread.argmax()
        value, cure = column.iloc[row], "Convert it with pandas.to_datetime or pandas.to_numeric."
        if re.match(_DATE_TEXT, str(value)):
            cure = _format_advice(column)
        elif re.fullmatch(r"-?\d+,\d+", str(value)):
            cure = "Read the file with pandas.read_csv(..., decimal=',')."
        elif unread.sum() < len(unread) / 2:
            cure = "Correct it, or drop the row if it is a total, a note or a line of units."
        raise ValueError(
            f"Column {column.name!r} must hold finite numbers or ISO dates, but row {column.index[row]} has "
            f"{value!r}. {cure}"
        )
    return times


def _format_advice(column: Any) -> str:
    """How to read dates that are not ISO. Only a number above 12 shows whether the day comes first."""
    fields = column.astype(str).str.strip().str.extract(r"^(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)").dropna()
    if fields.empty:
        return "Say how it is written, with pandas.to_datetime(column, format=...)."
    mark, year = fields[1].iloc[0], "%Y" if len(fields[3].iloc[0]) == 4 else "%y"
    day_first, month_first = (repr(mark.join([*order, year])) for order in (("%d", "%m"), ("%m", "%d")))
    for place, pattern in ((0, day_first), (2, month_first)):
        if fields[place].astype(int).max() > 12:
            return f"Say how it is written, as in pandas.to_datetime(column, format={pattern})."
    return (
        f"Say how it is written: pandas.to_datetime(column, format={day_first}) if the day comes first, or "
        f"format={month_first} if the month does."
    )


def _parse(text: Any, name: Hashable) -> Any:
    """Text as numbers, quarters, durations or dates, with a missing value for whatever does not fit."""
    pd = require("pandas", "frames")
    numbers = pd.to_numeric(text.to_numpy(object), errors="coerce")
    if np.isnan(numbers).mean() < 0.5:
        return pd.Index(numbers)
    if (quarters := text.str.fullmatch(_QUARTER)).any():
        return pd.PeriodIndex(text.str.replace(" ", "").where(quarters), freq="Q")
    if text.str.fullmatch(r"-?\d+ days?|(-?\d+ days? \+?)?\d+:\d\d:\d\d(\.\d+)?").any():
        return pd.to_timedelta(text, errors="coerce")
    offsets = text.str.extract(_UTC_OFFSET, expand=False)
    if offsets.nunique() and (bare := offsets.isna() & text.str.match(r"\d{4}")).any():
        raise ValueError(
            f"Column {name!r} mixes times with and without a time zone, such as {text[offsets.notna()][0]!r} "
            f"and {text[bare][0]!r}. Write all of them in one way."
        )
    # The offset changes with the clocks. Rows at one time of day follow the wall clock, and others UTC.
    changing = offsets.nunique() > 1
    if changing:
        local = pd.to_datetime(
            text.str.replace(_UTC_OFFSET, "", regex=True), format="ISO8601", errors="coerce"
        )
        if (dates := _daily(local)) is not None:
            return dates
    return pd.to_datetime(text, format="ISO8601", errors="coerce", utc=changing)


def _daily(local: Any) -> Any:
    """Wall-clock times at one time of day, or None. Where the clocks skip that, it is an hour later."""
    pd = require("pandas", "frames")
    time_of_day = local - local.normalize()
    late, usual = time_of_day - time_of_day.min(), time_of_day == time_of_day.min()
    skipped = (late == pd.Timedelta(hours=1)) & ~local.normalize().isin(local.normalize()[usual])
    return local - late if (usual | skipped).all() and usual.sum() > skipped.sum() else None


def check_not_date_codes(times: Any, follows: np.ndarray, name: Hashable) -> None:
    """Refuse to count through numbers such as 202012, 202101, or those whose forecasts would come to that."""
    if times.dtype.kind not in "if":
        return
    for pattern, fields in _DATE_CODES.items():
        size = np.prod([base for base, _, _ in fields])
        # 2020.12 and 2020.4 are written too.
        codes = np.asarray(times, float) * (size if times.dtype.kind == "f" and times[0] < 10**4 else 1)
        year, valid = np.rint(codes), np.abs(codes - np.rint(codes)) < 1e-6
        carries = np.diff(year // fields[-1][0])[follows].any()
        for base, least, most in reversed(fields):
            year, field = np.divmod(year, base)
            valid &= (least <= field) & (field <= most)
        if not (valid & (year >= 1800) & (year < 2200)).all():
            continue
        standard = pattern.startswith("%Y%m") and times[0] >= 10**4
        cure = f"pandas.to_datetime(column, format={pattern!r})" if standard else "pandas.to_datetime"
        message = (
            f"Column {name!r} looks like dates written as numbers ({pattern}), from {times[0]} to "
            f"{times[-1]}. Convert it with {cure}. If these are plain numbers, give their spacing as step=."
        )
        if carries or standard:
            raise ValueError(message)
        return


def find_clocks(table: Any, unused: list[Hashable], series: np.ndarray) -> list[Any]:
    """The index levels and unused columns that could be the times. Dates come before well-named numbers."""
    pd = require("pandas", "frames")
    levels = [table.index.get_level_values(k) for k in range(table.index.nlevels)]
    columns = [level.to_series(index=table.index, name=level.name or "time") for level in levels]
    named = [level.name for level in levels] + unused
    columns += [get_column(table, name) for name in unused]
    dates: list[Any] = []
    numbers = []
    for name, column in zip(named, columns, strict=True):
        if column.dtype.kind in "iuf":
            if _counts_time(name, column, series):
                numbers.append(column)
            continue
        first = next(iter(column.dropna()), None)
        dated = isinstance(first, datetime.date | datetime.timedelta | pd.Period)
        dated = dated or (isinstance(first, str) and bool(re.match(_DATE_TEXT, first.strip())))
        # A date that each series keeps throughout, such as a birthday, describes the series.
        if dated and _distinct(column, series) > series.max() + 1 and not any(map(column.equals, dates)):
            dates.append(column)
    return dates or numbers


def refuse_clock_among(table: Any, channels: tuple[Hashable, ...], series: np.ndarray) -> None:
    """A column that is named like a clock and runs like one may be the times, or a reading."""
    for name in channels if len(channels) > 1 else ():
        column = get_column(table, name)
        if column.dtype.kind in "iuf" and _counts_time(name, column, series):
            runs = column.groupby(series)
            if (runs.is_monotonic_increasing | runs.is_monotonic_decreasing).all():
                raise ValueError(
                    f"Column {name!r} could be the times or a channel. If it holds the times, pass "
                    f"time={name!r}; if not, time=False."
                )


def _counts_time(name: Hashable, column: Any, series: np.ndarray) -> bool:
    return str(name).strip().lower() in _CLOCK_NAMES and _distinct(column, series) == len(column)


def own_frequency(index: Any, name: Hashable) -> Any:
    """The frequency that an index of dates, or its level of this name, declares; or None."""
    pd = require("pandas", "frames")
    if isinstance(index, pd.MultiIndex):
        # A level keeps its frequency when rows are dropped, so trust only one that the dates cannot show.
        level = index.levels[index.names.index(name)] if name in index.names else None
        business = isinstance(level, pd.DatetimeIndex) and (level.freqstr or "").startswith(("B", "C"))
        return level.freq if business else None  # type: ignore[union-attr]
    if not isinstance(index, pd.DatetimeIndex) or index.freq is None or name != (index.name or "time"):
        return None
    return index.freq if index.freq.n > 0 else -index.freq


def _distinct(column: Any, series: np.ndarray) -> int:
    pd = require("pandas", "frames")
    return len(np.unique(series * (len(column) + 1) + pd.factorize(column)[0]))
