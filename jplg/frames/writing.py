"""From results back to long tables, labelled with the ids, times and names of a `Batch`."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jplg.diagnostics.backtest import Backtest
from jplg.diagnostics.predictions import Prediction
from jplg.diagnostics.residuals import Residuals
from jplg.extras import require
from jplg.frames.grid import shifted
from jplg.frames.reading import Batch, Table
from jplg.identify.structural.components import Component
from jplg.inference.results import Forecast
from jplg.learning.result import Refined


def to_frame(
    result: object,
    batch: Batch | None = None,
    *,
    observations: bool = False,
    names: Sequence[Hashable] | None = None,
) -> Table:
    """A result as a long table: a row for each id and time, and for each quantity its mean and `_std`.

    Args:
        result: What `filter`, `smooth`, `forecast`, `predict_ahead`, `simulate` or `check_residuals` gave for
            `batch.y`; or an array with a value or a vector for each step; or one with a value for each
            series, which becomes a Series. A forecast's times follow each series' end. Also the parts from
            `components`; a `backtest`, with a row for each origin and step; or a fit, with one for each id.
        batch: From `from_frame`. Only a fit can do without.
        observations: For `filter` and `smooth`, tabulate the channels in place of the states: the one-step
            predictions, or the estimates that fill the gaps.
        names: Names for the quantities. By default the channels' own, or `state_0`, `state_1` and so on.

    Returns:
        A DataFrame with the id and time columns first, or a Series indexed by id. If the batch came from
        polars, a polars DataFrame.

    Example:
        >>> import pandas as pd
        >>> from jplg.frames import from_frame, to_frame
        >>> batch = from_frame(pd.DataFrame({"year": [2000, 2001], "flow": [7, 8]}), time="year")
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=7, initial_cov=1)
        >>> to_frame(jplg.forecast(level, batch.y, steps=2), batch)["year"].tolist()
        [2002, 2003]
    """
    pd = require("pandas", "frames")
    if isinstance(result, Refined) and batch is None:
        return _fit_table(pd, result, None)
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must come from jplg.frames.from_frame; got {type(batch).__name__}.")
    table, layout = _table(pd, result, batch, observations, names), batch._rows.layout
    if isinstance(table, pd.Series) and layout.library != "pandas":
        table = table.rename("value").reset_index(drop=batch.ids is None).pipe(pd.DataFrame)
    return layout.returned(table)


def labelled(ids: Any, series: Int[np.ndarray, " rows"], times: Any, columns: Any) -> Any:
    """The id and the time of each row, if there are any, and then its other columns."""
    pd = require("pandas", "frames")
    labels = [] if ids is None else [ids[series].to_frame(index=False)]
    labels += [] if times is None else [times.to_frame(index=False)]
    return pd.concat([*labels, pd.DataFrame(columns)], axis=1)


def _table(
    pd: Any, result: object, batch: Batch, observations: bool, names: Sequence[Hashable] | None
) -> Any:
    if isinstance(result, Refined):
        return _fit_table(pd, result, batch)
    if isinstance(result, Backtest):
        return _backtest_table(pd, result, batch)
    if isinstance(result, dict) and result and all(isinstance(part, Component) for part in result.values()):
        return _parts_table(pd, result, batch)
    mean, cov, default = _contents(result, batch, observations)
    series = () if batch.ids is None else (len(batch.ids),)
    if mean.shape == series:
        return pd.Series(np.atleast_1d(mean), batch.ids)

    future, longest = isinstance(result, Forecast), int(batch._lengths.max())
    mean = mean[..., None] if mean.shape == (*series, longest) else mean
    if mean.shape[:-2] != series or mean.ndim < 2 or not (future or mean.shape[-2] == longest):
        raise ValueError(f"result has shape {mean.shape}, but this batch gives {(*series, longest)} rows.")
    names = list(names if names is not None else default or (f"value_{i}" for i in range(mean.shape[-1])))
    if len(names) != mean.shape[-1]:
        raise ValueError(f"names must hold {mean.shape[-1]} names; got {len(names)}.")

    rows, times = batch._rows, batch._times
    lengths = np.full_like(batch._lengths, mean.shape[-2]) if future else batch._lengths
    owners = np.arange(len(lengths)).repeat(lengths)
    if future:
        places = (rows.ends[1][:, None] + np.arange(1, mean.shape[-2] + 1)).ravel()
        times = shifted(rows.anchors[owners], places, batch.step).rename(times.name)
    kept = (np.arange(mean.shape[-2]) < lengths[:, None]).reshape(mean.shape[:-1])
    table = pd.DataFrame(mean[kept], columns=names)
    if cov is not None:
        deviation = np.sqrt(np.diagonal(np.asarray(cov), axis1=-2, axis2=-1))[kept]
        table = pd.concat([table, pd.DataFrame(deviation, columns=[f"{name}_std" for name in names])], axis=1)
    return labelled(batch.ids, owners, times, table)


def _fit_table(pd: Any, result: Refined, batch: Batch | None) -> Table:
    table = pd.DataFrame({name: np.ravel(column) for name, column in result.table().items()})
    if batch is None or batch.ids is None or not np.ndim(result.steps):
        return table
    if len(table) != len(batch.ids):
        raise ValueError(f"result has {len(table)} series, but this batch has {len(batch.ids)}.")
    return pd.concat([batch.ids.to_frame(index=False), table], axis=1)


def _parts_table(pd: Any, parts: dict[str, Component], batch: Batch) -> Table:
    tables: list[Table] = []
    for name, part in parts.items():
        names = [f"{name}_{channel}" for channel in batch.channels] if len(batch.channels) > 1 else [name]
        table = _table(pd, part, batch, False, names)
        tables.append(table.iloc[:, -2 * len(names) :] if tables else table)
    return pd.concat(tables, axis=1)


def _backtest_table(pd: Any, result: Backtest, batch: Batch) -> Table:
    """`cutoff` is the last time that a forecast saw."""
    origins, (steps, channels) = np.asarray(result.origins), result.mean.shape[-2:]
    if origins.shape[:-1] != (() if batch.ids is None else (len(batch.ids),)):
        raise ValueError(
            f"result has batch axes {origins.shape[:-1]}, but this batch has {len(batch._lengths)} series."
        )
    rows = ((np.cumsum(batch._lengths) - batch._lengths)[:, None] + origins).repeat(steps)
    ahead, owners = (
        np.resize(np.arange(steps), len(rows)),
        np.arange(len(rows)) // (origins.shape[-1] * steps),
    )
    columns = {"cutoff": batch._times[rows - 1], "ahead": ahead + 1}
    labels = [labelled(batch.ids, owners, batch._times[rows + ahead], columns)]
    deviation = np.sqrt(np.diagonal(np.asarray(result.cov), axis1=-2, axis2=-1))
    for suffix, values in (("", result.mean), ("_std", deviation), ("_actual", result.actual)):
        names = [f"{channel}{suffix}" for channel in batch.channels]
        labels.append(pd.DataFrame(np.asarray(values).reshape(-1, channels), columns=names))
    return pd.concat(labels, axis=1)


def _contents(result: Any, batch: Batch, observations: bool) -> tuple[np.ndarray, Any, Sequence[Hashable]]:
    """The means, the covariances if any, and the default names."""
    if isinstance(result, Residuals):
        return np.asarray(result.values), None, batch.channels
    if isinstance(result, Forecast | Prediction | Component):
        return np.asarray(result.mean), result.cov, batch.channels
    if not hasattr(result, "status"):
        values = np.asarray(result)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"result must be the result of a verb, or an array; got {type(result).__name__}.")
        return values, None, batch.channels if observations else ()
    if observations:
        return np.asarray(result.observation_mean), result.observation_cov, batch.channels
    return np.asarray(result.mean), result.cov, [f"state_{i}" for i in range(result.mean.shape[-1])]
