"""Forecasts from a rolling origin, scored against what came next."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jplg.core.backend import matvec, to_jax
from jplg.core.checks import ArrayInput, check_count, concrete
from jplg.core.precision import Result, public, survives_rounding
from jplg.core.printing import holds_arrays
from jplg.inference.arguments import prepare
from jplg.inference.verbs import filter
from jplg.learning.uncertainty import normal_quantile
from jplg.methods.base import Method
from jplg.models import Model
from jplg.models.lds import LDS
from jplg.models.markers import with_time
from jplg.models.plg import PLG


class Backtest(Result):
    """Forecasts from several origins, and their scores for each series and channel.

    A score leaves out missing readings, and forecasts that a diffuse start leaves undetermined. It is NaN if
    that leaves nothing, or if the filter failed.

    Attributes:
        mase: `(..., m)`: the mean absolute error over that of the naive forecast before each origin.
        smape: `(..., m)`: the mean of `200 |y - mean| / (|y| + |mean|)`, in per cent.
        coverage: `(..., m)`: the share of the readings that fell in their interval.
        mase_by_step: `(..., steps, m)`: `mase` at each distance from the origin.
        origins: `(..., origins)`: the row of each forecast's first step. It saw the rows before.
        mean: `(..., origins, steps, m)`: the forecasts.
        cov: `(..., origins, steps, m, m)`: their covariances.
        actual: `(..., origins, steps, m)`: the readings that they forecast.
        status: Each series' status.
    """

    mase: Float[Array, "*batch m"]
    smape: Float[Array, "*batch m"]
    coverage: Float[Array, "*batch m"]
    mase_by_step: Float[Array, "*batch steps m"]
    origins: Int[Array, "*batch origins"]
    mean: Float[Array, "*batch origins steps m"]
    cov: Float[Array, "*batch origins steps m m"]
    actual: Float[Array, "*batch origins steps m"]
    status: Int[Array, "*batch"]

    @property
    def _survives_rounding(self) -> bool:
        return survives_rounding(self.mean, self.cov)

    def __repr__(self) -> str:
        if not (holds_arrays(self) and concrete(self)):
            return super().__repr__()
        *batch, origins, steps, channels = self.mean.shape
        scores = np.reshape([self.mase, self.smape, self.coverage], (3, -1, channels))
        lines = [f"Backtest of {math.prod(batch)} series, {steps} steps from {origins} origins"]
        with np.errstate(all="ignore"):
            for k, (mase, smape, coverage) in enumerate(_mean(scores, 1).T):
                lines.append(f"channel {k}: MASE {mase:.3f}, sMAPE {smape:.2f}%, coverage {coverage:.1%}")
        return "\n".join(lines)


@public
def backtest(
    model: Model,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    steps: int = 1,
    origins: int | Sequence[int] = 1,
    spacing: int = 1,
    period: int = 1,
    level: float = 0.95,
    method: Method | None = None,
) -> Backtest:
    """Forecast from each of several origins, with only the readings before it, and score the forecasts.

    The model is not fitted again, so for honest scores fit it to the rows before the first origin.

    Args:
        model: An `LDS`, a `PLG` or a `Nonlinear`, or a batch of them.
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, likewise. A forecast knows those of the steps ahead.
        steps: How far ahead to forecast.
        origins: How many, of which the last forecasts each series' last `steps` rows; or the rows themselves.
        spacing: The steps between origins.
        period: The lag of the naive forecast that scales MASE: 12 for a monthly season.
        level: The probability of the intervals whose coverage is counted.
        method: How to filter a nonlinear model.

    Returns:
        A `Backtest`. `jplg.frames.to_frame` makes a table of its forecasts.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1469, R=15099, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.backtest(level, jplg.datasets.nile().y, steps=2, origins=20).mase[0]:.2f}")
        0.78
    """
    steps, spacing, period = map(check_count, ("steps", "spacing", "period"), (steps, spacing, period))
    width = normal_quantile(level)
    if not concrete(model, y, u):
        raise TypeError("backtest cannot be traced. Under jit, vmap or grad, use jplg.predict_ahead.")
    if getattr(model, "observation_rotations", ()):
        raise ValueError("backtest scores each channel alone, and so no quaternion. Use check_residuals.")
    model = model.to_lds() if isinstance(model, PLG) else model
    filtered, (plain, data, _) = filter(model, y, u, method=method), prepare(model, y, u, method=method)
    batch, status = filtered.status.shape, np.asarray(filtered.status)
    y, u = jax.tree.map(lambda array: np.broadcast_to(array, batch + array.shape[-2:]), (data.y, data.u))
    lengths = np.broadcast_to(y.shape[-2] if data.lengths is None else data.lengths, batch)
    starts = _read_origins(origins, lengths, steps, spacing)
    rows = starts[..., None] + np.arange(steps)

    state, state_cov = (
        _at(filtered.predicted_mean, starts, 1),
        _at(filtered._predicted_cov, starts, 2, len(batch)),
    )
    if isinstance(plain, LDS) and np.isfinite(state_cov[status == 0]).all():
        with np.errstate(all="ignore"):
            mean, cov = _propagate(plain, state, state_cov, u, rows)
    else:
        mean, cov = _forecast_each(model, y, u, rows, method)

    actual, deviation = _at(y, rows, 1), np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
    known = ~np.isnan(actual) & np.isfinite(deviation) & (status == 0)[..., None, None, None]
    with np.errstate(all="ignore"):
        error = np.where(known, np.abs(actual - mean), np.nan)
        scaled = error / _naive_error(y, starts, period)[..., None, :]
        relative = np.where(error == 0, 0, 200 * error / (np.abs(actual) + np.abs(mean)))
        covered = np.where(known, error <= width * deviation, np.nan)
        scores = [*(_mean(each, (-3, -2)) for each in (scaled, relative, covered)), _mean(scaled, -3)]
    floats = [array.astype(y.dtype) for array in (*scores, mean, cov, actual)]
    return Backtest(*to_jax((*floats[:4], starts.astype(np.int32), *floats[4:], status)))


def _read_origins(origins: Any, lengths: np.ndarray, steps: int, spacing: int) -> np.ndarray:
    if np.ndim(origins):
        rows = np.array([check_count("Each origin", row) for row in np.asarray(origins).tolist()], int)
        if not len(rows) or rows.max() + steps > lengths.min():
            raise ValueError(
                f"origins must be rows from 1 to {lengths.min() - steps}, which leave {steps} steps to score."
            )
        return np.broadcast_to(rows, lengths.shape + rows.shape)
    needed = steps + spacing * (check_count("origins", origins) - 1) + 1
    if needed > lengths.min():
        raise ValueError(
            f"{origins} origins, {spacing} apart and {steps} steps ahead, need {needed} rows; the shortest "
            f"series has {lengths.min()}."
        )
    return lengths[..., None] - steps - spacing * np.arange(origins)[::-1]


def _at(array: Any, rows: np.ndarray, core: int, batch_axes: int | None = None) -> np.ndarray:
    """Each series' own rows of an array whose time axis comes before `core` axes. One row serves for all."""
    array = np.asarray(array)
    batch = rows.shape[: array.ndim - core - 1 if batch_axes is None else batch_axes]
    array = np.broadcast_to(array, batch + array.shape[-core - 1 :])
    indices: Any = np.indices(batch, sparse=True)
    series = (index.reshape(index.shape + (1,) * (rows.ndim - len(batch))) for index in indices)
    return array[(*series, np.minimum(rows, array.shape[-core - 1] - 1))]


def _propagate(
    lds: LDS, mean: np.ndarray, cov: np.ndarray, u: Any, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From the predicted state at each origin, so that one run of the filter serves them all."""
    lds, means, covs = jax.tree.map(np.asarray, lds), [], []
    for row in np.moveaxis(rows, -1, 0):

        def now(array: Any, core: int = 2, row: np.ndarray = row) -> np.ndarray:
            return _at(with_time(array, core), row, core, row.ndim - 1)

        def mapped(state: np.ndarray, matrix: Any, drive: Any, offset: Any) -> np.ndarray:
            pushed = 0 if drive is None else matvec(now(drive), _at(u, row, 1))  # noqa: B023
            return matvec(matrix, state) + pushed + (0 if offset is None else now(offset, 1))

        A, H = now(lds.A), now(lds.H)
        means.append(mapped(mean, H, lds.D, lds.observation_offset))
        covs.append(H @ cov @ H.mT + now(lds.R))
        mean, cov = mapped(mean, A, lds.B, lds.state_offset), A @ cov @ A.mT + now(lds.Q)
    return np.stack(means, -2), np.stack(covs, -3)


def _forecast_each(
    model: Model, y: np.ndarray, u: Any, rows: np.ndarray, method: Any
) -> tuple[np.ndarray, np.ndarray]:
    """A run of the filter for each origin, with the later readings hidden. They all have one shape."""
    means, covs = [], []
    for own in np.moveaxis(rows, -2, 0):
        hidden = np.where((np.arange(y.shape[-2]) < own[..., :1])[..., None], y, np.nan)
        filtered = filter(model, hidden, u, method=method)
        means.append(_at(filtered.observation_mean, own, 1))
        covs.append(_at(filtered._observation_cov, own, 2, own.ndim - 1))
    return np.stack(means, -3), np.stack(covs, -4)


def _naive_error(y: np.ndarray, starts: np.ndarray, period: int) -> np.ndarray:
    """`(..., origins, m)`: the mean absolute change over `period` steps, before each origin."""
    change = np.full(y.shape, np.nan)
    change[..., period:, :] = np.abs(y[..., period:, :] - y[..., :-period, :])
    total, count = (_at(np.cumsum(a, -2), starts - 1, 1) for a in (np.nan_to_num(change), ~np.isnan(change)))
    return np.where(total > 0, total / count, math.nan)


def _mean(values: np.ndarray, axis: Any) -> np.ndarray:
    return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)
