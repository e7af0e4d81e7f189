"""The structures that a fleet combines, with the seasons that its calendar suggests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jplg.extras import require
from jplg.frames.grid import fixed_length, is_calendar
from jplg.frames.times import SERIALS
from jplg.models.structural.arima import ARIMA
from jplg.models.structural.regression import Regression
from jplg.models.structural.structure import Noise, Structure
from jplg.models.structural.unobserved import Level, Season, Trend

FEW = 8  # Fewer readings show no trend, and fewer that are not zero show no season.
_YEAR = 365.25
_MANY_STATES = 12  # Seasons with more are slow to fit, so they get only two trends.


class Candidate(NamedTuple):
    structure: Structure
    logarithms: bool = False  # Whether it reads those, in a series that is positive throughout.
    readings: int = 1  # The fewest to which it is fitted.
    serves: str = "all"  # Or the series that are "sparse", being short or often zero; or the "dense" others.
    nonzero: int = 0  # The fewest readings, other than zero, to which it is fitted.


def candidates(periods: Sequence[float], inputs: int) -> list[Candidate]:
    """A few trends: alone, with the first season, and so on. docs/forecasting.md has the recipe."""
    drift, fading, found = Trend(slope_variance=0), Trend(slope_variance=0, damping=0.95), []
    seasons = [Season(period, _harmonics(period)) for period in periods]
    for count in range(len(seasons) + 1):
        others = [*seasons[:count], *[Regression()] * bool(inputs)]
        states = sum(2 * (season.harmonics or 0) for season in seasons[:count])
        readings = max([states + inputs + 6, *(int(1.9 * period) for period in periods[:count])])
        trends = [
            (drift, False),
            (fading, True),
            (Trend(), False),
            (drift, True) if count else (drift + Noise(0), False),
        ]
        if states > _MANY_STATES:
            # What the harmonics miss must fade: in the level, it would widen the intervals without end.
            fading_error = ARIMA((1, 0, 0), ar=[0.8]) + Noise()
            trends = [(trend + fading_error, logarithms) for trend, logarithms in trends[:2]]
        found += [
            Candidate(sum(others, trend), logarithms, readings, "dense") for trend, logarithms in trends
        ]
        found.append(Candidate(sum(others, Level()), False, readings, "sparse", FEW if count else 2))
        if not count:
            found.append(Candidate(sum(others, Level(0)), False, readings, "sparse"))
    return found


def _harmonics(period: float) -> int:
    """A short season gets every one. A year has been seen few times, and a week of hours has a weekend."""
    return min(int(period // 2), 5 if period % 1 else 12)


def calendar_periods(times: Any, step: Any) -> tuple[float, ...]:
    """The two shortest of a day, a week and a year that span two steps or more, in steps."""
    days = _days(times, step)
    periods = [round(cycle / days, 3) for cycle in (1, 7, _YEAR)] if days else []
    periods = [
        round(period) if abs(period - round(period)) < 0.003 * min(period, 30) else period
        for period in periods
    ]
    return tuple(own for place, own in enumerate(periods) if own >= 2 and (place == 2 or own % 1 == 0))[:2]


def _days(times: Any, step: Any) -> float | None:
    """The mean length of a step. Numbers are days among a spreadsheet's dates, and years such as 1990.25."""
    pd = require("pandas", "frames")
    if times.dtype.kind in "if":
        if SERIALS[0] <= times.min() <= times.max() < SERIALS[1]:
            return step
        return _YEAR * step if 1800 <= times.min() <= times.max() < 2200 and 1 / 53 < step < 1 else None
    count, step = (step, times.freq.base) if isinstance(times, pd.PeriodIndex) else (1, step)
    if length := fixed_length(step) if is_calendar(step) else step:
        return count * length / pd.Timedelta(days=1)
    steps = len(pd.date_range("2001", "2028-12-31", freq=step))  # The calendar repeats after 28 years.
    return count * 28 * _YEAR / max(steps, 1)
