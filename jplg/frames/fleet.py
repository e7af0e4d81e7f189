"""From a table of many series to tables of forecasts, from one day to the next."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jplg.core.backend import host_float64
from jplg.core.checks import check_count
from jplg.extras import require
from jplg.frames.alarms import surprises
from jplg.frames.columns import Faults, check_split
from jplg.frames.ensemble import BANDS, Ensemble
from jplg.frames.history import History, Indices
from jplg.frames.joining import Joined, Labels, check_inputs, future_inputs, join, plain
from jplg.frames.reading import Columns, Index, Table, as_pandas, library_of, read_rows, without_blank_rows
from jplg.frames.recipe import Candidate, calendar_periods, candidates
from jplg.frames.scores import Scores, backtest
from jplg.frames.writing import labelled
from jplg.learning.result import FitStatus
from jplg.models.structural.structure import Assembly, Setting, Structure
from jplg.plot import Axes, titled_forecast

_RESERVED = (*BANDS, "status", "actual", "expected", "z", "flag", "cutoff", "ahead")
_STATUSES = (*(status.name for status in FitStatus), "MISSING_INPUTS")
_MOST_FORECASTS = 10**8


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    with host_float64(), np.errstate(all="ignore"):
        yield


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fleet:
    """Many series, each with its id, dates, readings, models and beliefs. `jplg.frames.fit` makes one.

    It never changes: `update` and `refit` return another. `jplg.save` writes it.

    Attributes:
        seasons: The periods, in steps, of the seasons that it considers.
        skipped: After `update`, the rows that it did not use, with a column `reason`. Otherwise None.

    Example:
        >>> import pandas as pd
        >>> fleet = jplg.frames.fit(pd.DataFrame({"year": range(2001, 2011), "sold": range(10)}), time="year")
        >>> fleet.update(pd.DataFrame({"year": [2011], "sold": [10]})).forecast(1)["mean"].round(2).tolist()
        [11.0]
    """

    _labels: Labels
    _history: History
    _ensemble: Ensemble
    seasons: tuple[float, ...]
    skipped: Table | None = None

    @property
    def ids(self) -> Index | None:
        """The ids, sorted, as a pandas index; None if the table had none."""
        return self._labels.take(self._labels.order()).ids

    def __len__(self) -> int:
        return len(self._history.last)

    def __repr__(self) -> str:
        layout, counts = self._labels.layout, np.bincount(self._ensemble.status)
        statuses = ", ".join(
            f"{count:,} {name}" for name, count in zip(_STATUSES, counts, strict=False) if count
        )
        latest = self._labels.times(np.arange(len(self)), self._history.last).max()
        what = f"{len(self):,} series of {layout.channels[0]!r} up to {latest}"
        return f"Fleet of {what}, seasons {self.seasons}: {statuses}"

    def forecast(self, steps: int, future: Table | None = None) -> Table:
        """The steps after each series' last row.

        Args:
            steps: How many.
            future: If the fleet has inputs, a table of them by time and id. Without ids it serves all.

        Returns:
            A table of id, time, `mean`, `lower_80`, `upper_80`, `lower_95`, `upper_95` and `status`.

        Warns:
            UserWarning: If `future` lacks some inputs. Those rows are NaN, with the status `MISSING_INPUTS`.
        """
        return self._labels.layout.returned(self._forecast(self._labels.order(), steps, future))

    def update(self, new_rows: Table, *, max_gap: int | None = None) -> "Fleet":
        """The fleet after more rows, which are joined on id and time. The parameters stay as they are.

        A new id is fitted, a series without rows waits, and a late row takes its place in the past.

        Args:
            new_rows: A table with the fleet's columns.
            max_gap: How many steps a time may lie from the rest of its series before it is taken as mistyped.

        Returns:
            The new fleet.

        Warns:
            UserWarning: If rows have been seen before, or are faulty. They are listed in `skipped`.
        """
        frame, faults, (labels, rows, series, places, values) = self._join(new_rows, max_gap)
        seen, text = self._history.has(series, places), "was already seen; the earlier reading stands"
        again = rows[seen & ~np.isnan(values[:, 0])]
        faults.add(again, "already seen", lambda row: f"Row {frame.index[row]} {text}.")
        skipped = frame[~faults.usable].assign(reason=faults.reasons[~faults.usable].astype(str))
        _warn_of(faults, "They are in the result's skipped.")
        with _computing():
            added = self._ensemble.updated(self._history, series[~seen], places[~seen], values[~seen])
        return Fleet(labels, *added, self.seasons, self._like(new_rows).returned(skipped))

    def refit(self, *, progress: bool = True) -> "Fleet":
        """The fleet with parameters and weights from all its readings, searched from the last fit."""
        with _computing():
            data = self._history.between(np.arange(len(self)))
            ensemble = Ensemble.fitted(self._ensemble.candidates, data, self._ensemble, progress)
        return Fleet(self._labels, self._history, ensemble, self.seasons)

    def anomalies(self, new_rows: Table, *, threshold: float = 4.0, max_gap: int | None = None) -> Table:
        """Compare each reading with what the earlier ones led the fleet to expect. The fleet does not change.

        A flagged reading is left out of the later expectations, so one spike is one alarm.

        Args:
            new_rows: A table with the fleet's columns. Rows that it has seen are judged in the same way.
            threshold: The size of `z` beyond which a reading is flagged.
            max_gap: As for `update`.

        Returns:
            A table of id, time, `actual`, `expected`, `z` and `flag`. A new id has NaN and False.
        """
        if not threshold > 0:
            raise ValueError(
                f"threshold must be a positive number of standard deviations; got {threshold!r}."
            )
        _, faults, (labels, rows, series, places, values) = self._join(new_rows, max_gap)
        _warn_of(faults, "They are left out.")
        (expected, z), known = np.full((2, len(rows)), np.nan), series < len(self)
        if known.any():
            after = self._history.added(series[known], places[known], values[known])
            with _computing():
                found = surprises(
                    self._ensemble, self._history, after, series[known], places[known], threshold
                )
            expected[known], z[known] = found
        columns = {"actual": values[:, 0], "expected": expected, "z": z, "flag": np.abs(z) > threshold}
        table = labelled(labels.ids, series, labels.times(series, places), columns)
        return self._like(new_rows).returned(table.iloc[np.argsort(rows)].reset_index(drop=True))

    def backtest(self, steps: int, origins: int = 4, *, spacing: int = 1, progress: bool = True) -> Scores:
        """Fit afresh to the rows before the first origin, and then forecast from each in turn.

        Args:
            steps: How far ahead to forecast.
            origins: How many. The last forecasts each series' last `steps` rows.
            spacing: The steps between origins.
            progress: Whether a long fit shows a bar.

        Returns:
            `Scores`, which print.
        """
        steps, origins, spacing = map(check_count, ("steps", "origins", "spacing"), (steps, origins, spacing))
        candidates, period = self._ensemble.candidates, round(min(self.seasons, default=1))
        with _computing():
            return backtest(
                self._labels, self._history, candidates, period, steps, origins, spacing, progress
            )

    def plot(
        self,
        id: Hashable = None,
        steps: int = 8,
        future: Table | None = None,
        *,
        held_out: Table | None = None,
        recent: int | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw one series: its recent readings, and its forecast with the 80% and 95% bands.

        Args:
            id: Which series. A fleet of one needs none.
            steps: How far to forecast.
            future: As for `forecast`.
            held_out: A table of later readings, to draw over the forecast. It serves as `future` too.
            recent: How many steps of the past to show. By default four times the forecast's, and at least 40.
            ax: The axes to draw on.

        Returns:
            The axes.
        """
        labels, layout = self._labels, self._labels.layout
        alone = labels.ids is None or (id is None and len(self) == 1)
        which = np.zeros(1, int) if alone else labels.ids.get_indexer([id])
        if which[0] < 0:
            raise ValueError(
                f"id must be one of the fleet's, such as {labels.ids[:1].tolist()[0]!r}; got {id!r}."
            )
        table = self._forecast(which, steps, held_out if future is None and layout.inputs else future)
        y = self._history.between(which).values[:, 0]
        later = np.full(0 if held_out is None else steps, np.nan)
        if held_out is not None:
            joined = self._join(held_out, None)[2]
            ahead = joined.places - self._history.last[which] - 1
            own = (joined.series == which) & (ahead >= 0) & (ahead < steps)
            later[ahead[own]] = joined.values[own, 0]
        places = self._history.first[which] + np.arange(len(y) + steps)
        times, (mean, *limits) = labels.times(which.repeat(len(places)), places), table[[*BANDS]].to_numpy().T
        bands = {0.8: limits[:2], 0.95: limits[2:]}
        title = ", ".join(f"{key} {table[key].iloc[0]}" for key in layout.keys)
        return titled_forecast(title, layout.channels[0], ax, times, y, mean, bands, later, recent)

    def _forecast(self, which: Indices, steps: int, future: Table | None) -> Any:
        labels, inputs = self._labels, self._labels.layout.inputs
        if (steps := check_count("steps", steps)) * len(which) > _MOST_FORECASTS:
            raise ValueError(
                f"{steps:,} steps of {len(which):,} series are over the limit of {_MOST_FORECASTS:,} rows."
            )
        if (future is None) == bool(inputs):
            raise ValueError(
                f"The fleet has the inputs {list(inputs)}, so pass a table of them as future=."
                if inputs
                else "future was given, but the fleet has no inputs. Fit it with u=."
            )
        series = which.repeat(steps)
        times = labels.times(series, (self._history.last[which, None] + 1 + np.arange(steps)).ravel())
        u = np.zeros((len(series), 0))
        if inputs:
            u = future_inputs(labels, self._history, self._frame(future), series, times)
        if (lacking := np.isnan(u).any(1)).any():
            at = lacking.argmax()
            owner = "" if labels.ids is None else f" for {labels.ids[series[at]]}"
            message = (
                f"future lacks inputs for {lacking.sum():,} of {len(u):,} forecasts, such as "
                f"{inputs[np.isnan(u[at]).argmax()]!r} at {times[at]}{owner}. Forecasts follow each series' "
                "last row, whether or not that has a reading."
            )
            if lacking.all():
                raise ValueError(message)
            warnings.warn(message, stacklevel=3)
        with _computing():
            bands = self._ensemble.take(which).bands(np.nan_to_num(u).reshape(len(which), steps, -1))
        bands = bands.reshape(len(BANDS), -1)
        status = self._ensemble.status[series]
        status[~np.isfinite(bands).all(0) & (status != FitStatus.TOO_SHORT)] = FitStatus.FAILED
        status[lacking], bands[:, lacking] = _STATUSES.index("MISSING_INPUTS"), np.nan
        names = require("pandas", "frames").Index(_STATUSES)[status]
        return labelled(labels.ids, series, times, dict(zip(BANDS, bands, strict=True)) | {"status": names})

    def _frame(self, table: Table) -> Any:
        frame, layout = as_pandas(table), self._labels.layout
        if frame.empty:
            return frame.reindex(columns=[*layout.keys, layout.time, *layout.channels, *layout.inputs])
        check_split(frame)
        marks = [name for name in (*layout.keys, layout.time) if name in frame]
        return without_blank_rows(frame, tuple(marks))

    def _join(self, table: Table, max_gap: int | None) -> tuple[Any, Faults, Joined]:
        frame = self._frame(table)
        faults, max_gap = Faults(len(frame), strict=False), max_gap and check_count("max_gap", max_gap)
        joined = join(self._labels, self._history, frame, faults, max_gap)
        if len(frame) and not faults.usable.any():
            raise ValueError(" ".join(faults.messages))
        return frame, faults, joined

    def _like(self, table: Table) -> Any:
        layout = self._labels.layout
        return layout._replace(**library_of(table, layout.time))


def _warn_of(faults: Faults, outcome: str) -> None:
    if faults.messages:
        count = f"{(~faults.usable).sum():,} of {len(faults.usable):,} rows were skipped."
        warnings.warn(" ".join([count, outcome, *faults.messages]), stacklevel=3)


def fit(
    table: Table,
    *,
    id: Columns | None = None,
    time: Hashable | Literal[False] | None = None,
    y: Hashable | None = None,
    u: Columns | None = None,
    structure: Structure | None = None,
    seasons: float | Sequence[float] | None = None,
    step: object = None,
    max_gap: int | None = None,
    start: Fleet | None = None,
    progress: bool = True,
) -> Fleet:
    """Fit each series of a long table, for forecasts that are tables too.

    Args:
        table: A DataFrame of pandas or polars, read as by `from_frame`.
        id: The column or columns that tell series apart. Without it the table is one series.
        time: The column of times. By default the table's dates.
        y: The column of readings. By default the one that has no other role.
        u: The column or columns of regressors.
        structure: The model of every series. By default several are combined, some on logarithms.
        seasons: Periods in steps, such as `12` or `(24, 168)`; `()` for none. By default the calendar's.
        step: The time between rows, as for `from_frame`.
        max_gap: The most steps that may be skipped at once, as for `from_frame`.
        start: An earlier fleet of the same kind. Each id that it has is searched from its estimates.
        progress: Whether a search that lasts more than a few seconds shows a bar.

    Returns:
        A `Fleet`.

    Raises:
        ValueError: If the table is faulty or ambiguous. The message names the column, the row and the cure.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"shop": "north", "day": pd.date_range("2024-05-01", periods=9), "sold": 3})
        >>> jplg.frames.fit(table, id="shop").forecast(1).iloc[0, [2, 7]].tolist()
        [np.float64(3.0), 'CONSTANT']
    """
    rows = read_rows(table, y, u, id, time, step, max_gap)
    layout, ids = rows.layout, rows.ids if rows.ids is None else plain(rows.ids)
    if len(layout.channels) > 1:
        raise ValueError(
            f"y must name one column of readings, of {list(layout.channels)}; or melt them into one."
        )
    if len(set(names := [*layout.keys, layout.time, *layout.channels, *layout.inputs])) < len(names):
        raise ValueError(f"id, time, y and u must name different columns; got {names}.")
    if taken := [name for name in (*layout.keys, layout.time) if name in _RESERVED]:
        raise ValueError(f"The results have a column {taken[0]!r} of their own, so rename that of the table.")

    def describe(row: int) -> str:
        return f"at time {rows.times[row]}" + ("" if ids is None else f" of {ids[rows.series[row]]}")

    check_inputs(rows.values, layout.inputs, Faults(len(rows.values), strict=True), describe)
    if seasons is None:
        seasons = calendar_periods(rows.anchors, layout.step)
    periods = tuple(sorted(set(np.ravel(np.array(seasons, object)).tolist())))
    if structure is None:
        chosen = candidates(periods, len(layout.inputs))
    else:
        chosen = [Candidate(Assembly(structure, Setting(1, len(layout.inputs))).structure)]
    labels = Labels(layout, ids, rows.anchors, np.zeros(len(rows.anchors), np.int64))
    history = History().added(rows.series, rows.places, rows.values)
    with _computing():
        data = history.between(np.arange(len(rows.anchors)))
        ensemble = Ensemble.fitted(chosen, data, _earlier(start, ids, chosen), progress)
    return Fleet(labels, history, ensemble, periods)


def _earlier(start: Fleet | None, ids: Any, chosen: list[Candidate]) -> Ensemble | None:
    """The estimates of an earlier fleet, with a row for each of these ids. NaN where it lacks one."""
    if start is None:
        return None
    if (
        not isinstance(start, Fleet)
        or repr(start._ensemble.candidates) != repr(chosen)
        or (ids is None) != (start.ids is None)
    ):
        raise ValueError("start must be a fleet with the same structure or seasons, inputs and id columns.")
    which = np.zeros(1, int) if ids is None else start._labels.ids.get_indexer(ids)
    earlier = start._ensemble.take(which)
    for array in (array for member in earlier.members for array in member.params.values()):
        array[which < 0] = np.nan
    return earlier
