"""The passes over time as scans, for any scheme. They define what every back end must give.

A pass gives arrays by the names of the result's fields, with their batch axes first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jplg._jax.vanishing import change, with_derivatives
from jplg.core.backend import namespace
from jplg.core.status import Status, nan_where, or_worst, plus_nan
from jplg.inference.batch import Cost, Outcome, align, nan_for, run
from jplg.inference.data import Data
from jplg.inference.posing import Arrays
from jplg.inference.problem import Problem, Series
from jplg.inference.scan import once
from jplg.inference.schemes import attitudes
from jplg.inference.schemes.base import Halves, Scheme, total_of


def run_pass(
    verb: str, scheme: Scheme, posed: tuple[Problem, tuple[Any, ...], Cost], ahead: int = 0
) -> tuple[Arrays, Float[Array, "..."]]:
    """What a verb finds; and NaN for each trajectory that failed, which `with_nan` puts in.

    For a forecast, the problem ends with `ahead` rows that have no readings.
    """
    problem, batch, cost = posed
    found, status = run(functools.partial(_PASSES[verb], scheme), problem, batch, cost)
    found["status"] = status = status if verb == "update" else blame_data(status, problem.series.y.array)
    if verb == "forecast":
        names = ("observation_mean", "observation_cov", "probability")
        found |= {name: _last_rows(found[name], problem, batch, ahead) for name in names if name in found}
    if "state" in found:
        found["state"] = found["state"]._replace(status=status)
    return found, nan_for(status, problem, scheme.exact_order)


def _likelihood(scheme: Scheme, problem: Problem) -> Outcome:
    """An unstable model must not fail by overflowing after the last reading."""
    seen = problem.series.seen.any(1)
    ends = jnp.where(seen, jnp.arange(1, seen.shape[0] + 1, dtype=jnp.int32)[:, None], 0).max(0)
    ends = ends if problem.lengths is None else jnp.minimum(ends, problem.lengths)
    total, status = scheme.likelihood(problem._replace(lengths=ends))
    return {"log_likelihood": total}, status


def _filter(scheme: Scheme, problem: Problem) -> Outcome:
    start, found = problem.start, scheme.scan(scheme.step, problem)
    (before, after, reading), read = found.outputs, problem.series.seen.any(1)
    scores, report = found.scores, reading.report
    if getattr(start, "information", None) is not None:
        scores = with_derivatives(scores, reading.log_likelihood)
    arrays = {
        "mean": after[0],
        "cov": after[1],
        "predicted_mean": before[0],
        "predicted_cov": before[1],
        "observation_mean": reading.mean,
        "observation_cov": reading.cov,
        "innovation": reading.innovation,
        "standardized_residual": reading.residual,
        "log_likelihood": total_of(start, found),
        "step_log_likelihood": scores,
        "state": found.state,
    } | report.given()
    if report.last_move is not None:
        arrays["last_move"] = jnp.where(read, report.last_move, 0).max(0)
    if report.collapsed is not None:
        arrays["collapsed"] = (report.collapsed & read).any(0)
    return arrays, found.state.status


def _smooth(scheme: Scheme, problem: Problem) -> Outcome:
    problem = _anchored_throughout(scheme, problem)
    (posterior, total, report, paths), status = scheme.smooth(problem)
    missing = ~problem.series.seen if report.rejected is None else ~problem.series.seen | report.rejected
    unread = missing[:, :, None] & (posterior.observation_cov.shape[2] == 1 or missing[:, None])
    arrays = posterior._asdict() | report.given()
    arrays |= {
        "observation_mean": jnp.where(missing, posterior.observation_mean, problem.series.y),
        "observation_cov": jnp.where(unread, posterior.observation_cov, 0),
        "lag_one_cov": posterior.lag_one_cov[:-1],
        "log_likelihood": total,
    }
    if attitudes.reads_rotations((series := problem.series).laws):
        arrays["observation_mean"] = jax.vmap(attitudes.space_of(series).plus)(
            attitudes.anchors_of(series), arrays["observation_mean"]
        )
    return arrays if paths is None else arrays | {"paths": jnp.moveaxis(paths, -2, 0)}, status


def _anchored_throughout(scheme: Scheme, problem: Problem) -> Problem:
    """With each missing reading of a quaternion anchored at the filter's prediction of it."""
    if not attitudes.reads_rotations((series := problem.series).laws):
        return problem
    predicted = jax.lax.stop_gradient(scheme.scan(scheme.step, problem).outputs[2].mean)
    anchors = jax.vmap(functools.partial(attitudes.filled, attitudes.space_of(series)))(
        series.y, attitudes.anchors_of(series), predicted
    )
    return problem._replace(series=attitudes.with_anchors(series, anchors))


def _read(scheme: Halves, problem: Problem) -> Outcome:
    now = jax.tree.map(lambda a: a[0], problem.series)
    state, reading = once(scheme.read, scheme.first(problem), now)
    return {"observation_mean": reading.mean[None], "observation_cov": reading.cov[None]}, state.status


def _update(scheme: Halves, problem: Problem) -> Outcome:
    def half(state: Any, now: Series) -> tuple[Any, ...]:
        state, reading = scheme.online_update(state, now)
        # Within the step, this test adds no operation of its own to the program.
        state = state._replace(status=blame_data(state.status, now.y.T[:, None]))
        return state, (reading.log_likelihood, reading.report)

    state, (total, report) = once(half, scheme.first(problem), jax.tree.map(lambda a: a[0], problem.series))
    return {"state": state, "log_likelihood": total, "report": report}, state.status


def _predict(scheme: Halves, problem: Problem) -> Outcome:
    laws = jax.tree.map(lambda a: a[0], problem.series.laws)
    state, _ = once(lambda state, laws: (scheme.predict(state, laws), None), scheme.first(problem), laws)
    return {"state": state}, state.status


def _linearised(scheme: Any, problem: Problem) -> Outcome:
    series = (problem := _anchored_throughout(scheme, problem)).series
    (found, (arrays, shift), anchors), status = scheme.linearised(problem)
    read = attitudes.anchors_of(series) if attitudes.reads_rotations(series.laws) else None
    return {"linear": arrays, "shift": shift, "anchors": (anchors, read)} | found.report.given(), status


_PASSES: dict[str, Callable[..., Outcome]] = {
    "linearise": _linearised,
    "log_likelihood": _likelihood,
    "filter": _filter,
    "forecast": _filter,
    "smooth": _smooth,
    "read": _read,
    "update": _update,
    "predict": _predict,
}


def _last_rows(series: Array, problem: Problem, batch: tuple[Any, ...], count: int) -> Array:
    """Each trajectory's own."""
    time = len(batch)
    if problem.lengths is None:
        return jax.lax.slice_in_dim(series, series.shape[time] - count, None, axis=time)
    rows = align(problem.lengths.array[..., None] - np.arange(count, 0, -1, dtype=np.int32), 1, batch)
    return jnp.take_along_axis(
        series, rows.reshape(rows.shape + (1,) * (series.ndim - rows.ndim)), time, "clip"
    )


def progress(verb: str, data: Data, start: Any) -> tuple[Any, Any]:
    """After a verb, how many steps a belief has taken, and whether it has had a reading since the last."""
    step = 0 if start is None else start.step
    if verb == "update":
        earlier = getattr(start, "_observed", None)
        return step, earlier is not None and earlier | ~namespace(data.y).isnan(data.y).all((-2, -1))
    if verb == "filter":
        return step + (data.y.shape[-2] if data.lengths is None else data.lengths), False
    return step + (verb == "predict"), False


def determined(forecast: Arrays) -> Arrays:
    """A forecast of infinite variance fails."""
    mean, status, xp = forecast["observation_mean"], forecast["status"], namespace(forecast)
    failed = (status == 0) & xp.isinf(forecast["observation_cov"]).any((-3, -2, -1))
    nan = np.where(failed, np.nan, 0).astype(mean.dtype) if xp is np else nan_where(failed, [(mean, 2)])
    spoilt = {name: plus_nan(array, nan) for name, array in forecast.items() if name != "log_likelihood"}
    return spoilt | {"status": xp.where(failed, np.int32(Status.UNRESOLVED), status)}


def with_nan(found: Arrays, nan: Float[Array, "..."]) -> Arrays:
    """The arrays, with the estimates of the trajectories that failed made NaN.

    Of a belief only the first array changes, which is its mean or its points, so that a new mean can mend it.
    """

    def spoilt(name: str, field: Any) -> Any:
        if name == "log_likelihood":
            return or_worst(field, nan, -np.inf)
        if name == "step_log_likelihood":
            return field + change(nan)[..., None]
        if name == "belief":
            (mean, *rest), structure = jax.tree.flatten(field)
            return jax.tree.unflatten(structure, [plus_nan(mean, nan), *rest])
        return field if name.startswith("final") and name != "final_mean" else plus_nan(field, nan)

    return {name: spoilt(name, field) for name, field in found.items()}


def blame_data(status: Int[Array, "..."], y: Float[Array, "... T m"]) -> Int[Array, "..."]:
    """An infinite reading shows first as an overflow."""
    return jnp.where(jnp.isinf(y).any((-2, -1)), jnp.int32(Status.INVALID_DATA), status)
