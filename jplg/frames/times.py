"""Reading a column of times, and finding it when the caller names none."""

import datetime
import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from jplg.extras import require
from jplg.frames.columns import MISREAD, Faults, get_column
from jplg.frames.grid import last_digit

NUMBERS = "numbers"  # The notation of times that are not dates, however they look.
SERIALS = 25569, 60000  # A spreadsheet's day numbers, from 1970 to 2064.

_QUARTER = r"\d{4}[- ]?[Qq][1-4]"
_UTC_OFFSET = r"(?<=:\d\d)(?:\.\d+)? ?(Z|[+-]\d\d(?::?\d\d)?)$"
_CLOCK_NAMES = ("time", "timestamp", "date", "year", "t", "step")
_CODES = {
    6: "%Y%m",
    7: "%Y%j",
    8: "%Y%m%d",
    10: "%Y%m%d%H",
    12: "%Y%m%d%H%M",
    14: "%Y%m%d%H%M%S",
}  # By digits.


def read_times(column: Any, faults: Faults, notation: str | None = None) -> tuple[Any, str]:
    """A pandas index of numbers, dates, durations or periods, and the notation in which they were written.

    An earlier table's `notation` settles what this one leaves open, such as whether the day comes first.
    """
    pd = require("pandas", "frames")
    codes, distinct = column.factorize()
    boxed = distinct.dtype.kind == "O" or isinstance(distinct.dtype, pd.ArrowDtype)
    times = (pd.Index(distinct.to_numpy(object)) if boxed else distinct).infer_objects()
    if not (times.dtype.kind in "iufmM" or isinstance(times, pd.PeriodIndex)):
        times = times.astype(str).str.strip()
        numbers = pd.to_numeric(times.to_numpy(object), errors="coerce")
        times = pd.Index(numbers) if 2 * np.isnan(numbers).sum() <= len(numbers) else times
    if times.dtype.kind in "iuf":
        times = times.astype(float if times.dtype.kind == "f" else np.int64)
        times = times.where(np.isfinite(times))
        readings = ({} if notation == NUMBERS else _coded(times, column.name, notation)) or {NUMBERS: times}
    elif times.dtype.kind in "mM" or isinstance(times, pd.PeriodIndex):
        readings = {"dates": times}
    else:
        readings = _written(times, column.name, notation)
    notation = notation if notation in readings else _likeliest(readings, times, column.name)
    faults.where(
        codes < 0,
        "no time",
        lambda row: (
            f"Column {column.name!r} has no time in row {column.index[row]}. "
            "Fill it in, or drop the row if it is a total or a note."
        ),
    )
    faults.where(
        np.append(readings[notation].isna(), False)[codes],
        "unreadable time",
        lambda row: (
            f"Column {column.name!r} must hold finite numbers or dates, all written in one way, but row "
            f"{column.index[row]} has {column.iloc[row]!r}. Correct it, drop it if it is a total or a note, "
            f"or use pandas.to_datetime(column, format=...). {MISREAD}"
        ),
    )
    return (readings[notation][codes] if len(times) else pd.Index(codes)), notation


def _dates(text: Any, format: str, **options: bool) -> Any:
    return require("pandas", "frames").to_datetime(text, format=format, errors="coerce", **options)


def _weeks(text: Any) -> Any:
    """The Mondays of ISO weeks."""
    return _dates(text.str.replace(r"(?i)^(\d{4})\W*W?(\d\d?)$", r"\1-W\2-1", regex=True), "%G-W%V-%u")


def _coded(numbers: Any, name: Hashable, notation: str | None) -> dict[str, Any]:
    """The ways to read numbers as dates: 45352 from a spreadsheet, or 202405. None for plain numbers."""
    pd, values = require("pandas", "frames"), np.sort(numbers.dropna())
    if not len(values):
        return {}
    middle, whole, gaps = values[len(values) // 2], not (values % 1).any(), np.diff(values)
    if SERIALS[0] <= middle < SERIALS[1]:
        months = whole and len(gaps) and 28 <= gaps.min() > np.gcd.reduce(gaps.astype(int))
        if not (notation or months or re.search("date|day|week|month|^ds$", str(name).lower())):
            return {}
        seconds, digit = (
            numbers.to_numpy() * 86400,
            86400 * min(last_digit(values.astype(float)) or 1e-9, 1e-3),
        )
        # Decimals of a day miss the hour or the minute by their last digit.
        rounded = (np.round(seconds / unit) * unit for unit in (3600, 60, 1))
        seconds = next((own for own in rounded if not (np.abs(own - seconds) > digit).any()), seconds)
        ticks = np.where(
            (numbers > 0) & (numbers < 2 * SERIALS[1]), 1e3 * (seconds - 86400 * SERIALS[0]), np.nan
        )
        return {"serial": pd.DatetimeIndex(ticks.round().astype("M8[ms]"))}
    digits = len(str(int(middle)))
    years, rest = np.divmod(values, 10.0 ** (digits - 4))
    if not 1900 <= middle / 10.0 ** (digits - 4) < 2100:
        return {}
    if whole and digits in _CODES:
        text = numbers.astype("Int64").astype(str)
        text = text.where(text.str.len() == digits, "")
        readings = {_CODES[digits]: _dates(text, _CODES[digits])} | (
            {"weeks": _weeks(text)} if digits == 6 else {}
        )
        # Of plain counts, many fall between the dates.
        readings = {key: own for key, own in readings.items() if key == notation or own.notna().mean() > 0.95}
        return readings
    rest = (rest * 100 if digits == 4 else rest).round(6)
    if np.ptp(years) and np.ptp(rest) and np.isin(rest, range(1, 54 if digits == 4 else 5)).all():
        raise ValueError(
            f"Column {name!r} looks like dates written as numbers, from {values[0]} to {values[-1]}. Convert "
            "it with pandas.to_datetime. If these are plain numbers, give their spacing as step=."
        )
    return {}


def _written(text: Any, name: Hashable, notation: str | None = None) -> dict[str, Any]:
    """The ways to read text, each with a missing value for whatever does not fit."""
    pd = require("pandas", "frames")
    text = text.str.replace(r"^([Qq]\d)\W*(\d{4})$", r"\2\1", regex=True)
    if (quarters := text.str.fullmatch(_QUARTER)).any():
        return {"quarters": pd.PeriodIndex(text.str.replace(" ", "").where(quarters), freq="Q")}
    if text.str.fullmatch(r"-?\d+ days?|(-?\d+ days? \+?)?\d+:\d\d:\d\d(\.\d+)?").any():
        return {"durations": pd.to_timedelta(text, errors="coerce")}
    offsets, iso = text.str.extract(_UTC_OFFSET, expand=False), text.str.match(r"\d{4}\W*[\dWw]")
    if offsets.nunique() and (bare := offsets.isna() & text.str.match(r"\d")).any():
        raise ValueError(
            f"Column {name!r} mixes times with and without a time zone, such as {text[offsets.notna()][0]!r} "
            f"and {text[bare][0]!r}. Write all of them in one way."
        )
    # The offset changes with the clocks. Rows at one time of day follow the wall clock, and others UTC.
    if (utc := offsets.nunique() > 1) or notation == "local":
        local = _dates(text.str.replace(_UTC_OFFSET, "", regex=True).where(iso), "ISO8601")
        if (dates := _daily(local)) is not None:
            return {"local": dates}
    readings = {"ISO": _dates(text.where(iso), "ISO8601", utc=utc)}
    if readings["ISO"].notna().all() and notation != "weeks":
        return readings
    readings |= {"weeks": _weeks(text), "month and year": _dates(text, "%b-%y")}
    if readings["ISO"].notna().mean() < 0.5:
        readings |= _in_each_order(text, utc)
    if not text.str.contains(r"\d{4}").any():  # A year of two digits is not far in the future.
        limit, century = datetime.date.today().year + 10, pd.DateOffset(years=100)
        readings = {key: own.where(own.year <= limit, own - century) for key, own in readings.items()}
    return {key: own for key, own in readings.items() if key == "ISO" or own.notna().any()}


def _in_each_order(text: Any, utc: bool) -> dict[str, Any]:
    """pandas would swap a day and a month that do not fit, and supply a missing year. Neither counts here."""
    first, readings = text.str.extract(r"^\D*?(\d\d?)[-/. ]\d\d?[-/. ]\d", expand=False).astype(float), {}
    short = first.notna().any() and not text.str.contains(r"\d{4}").any()
    for field in ("day", "month", "year")[: 2 + short]:
        dates = _dates(text, "mixed", dayfirst=field == "day", yearfirst=field == "year", utc=utc)
        dated = [
            year > 1000 and f"{year % 100:02.0f}" in own for year, own in zip(dates.year, text, strict=True)
        ]
        readings[f"{field} first"] = dates.where(
            (first.isna() | (getattr(dates, field) % 100 == first)) & dated
        )
    # Days that are read as years spread over decades.
    if short and not readings["year first"].year.nunique() < readings["day first"].year.nunique():
        del readings["year first"]
    return readings


def _likeliest(readings: dict[str, Any], written: Any, name: Hashable) -> str:
    """The way that reads the most times, unless another reads nearly as many and far more evenly spaced."""
    if len(readings) == 1:
        return next(iter(readings))
    counts = {key: own.notna().sum() for key, own in readings.items()}
    gaps = {key: np.diff(np.unique(own.dropna().asi8)) for key, own in readings.items()}
    near = [key for key in readings if counts[key] >= 0.9 * max(counts.values())]
    uneven = {key: gaps[key].max() / gaps[key].min() if len(gaps[key]) else 1 for key in near}
    even = [key for key in near if uneven[key] < 10 * min(uneven.values())]
    best = max(even, key=lambda key: counts[key])
    for other in even:
        differ = readings[other].notna() & (readings[other] != readings[best])
        if counts[other] == counts[best] and differ.any():
            at = differ.argmax()
            raise ValueError(
                f"Column {name!r} is ambiguous: {written[at]} may be {readings[best][at]:%d %B %Y} ({best}) "
                f"or {readings[other][at]:%d %B %Y} ({other}). Say which with pandas.to_datetime(column, "
                "format=...)."
                + " If these are plain numbers, give their spacing as step=."
                * (written.dtype.kind in "if")
            )
    return best


def _daily(local: Any) -> Any:
    """Wall-clock times at one time of day, or None. Where the clocks skip that, it is an hour later."""
    pd = require("pandas", "frames")
    time_of_day = local - local.normalize()
    late, usual = time_of_day - time_of_day.min(), time_of_day == time_of_day.min()
    skipped = (late == pd.Timedelta(hours=1)) & ~local.normalize().isin(local.normalize()[usual])
    return local - late if (usual | skipped).all() and usual.sum() > skipped.sum() else None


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
        if isinstance(first, str) and re.search(r"\d\D+\d|[a-z]\W\d\d", first):
            dated = any(own.notna().all() for own in _written(pd.Index([first.strip()]), name).values())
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
