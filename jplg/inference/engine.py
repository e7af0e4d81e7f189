"""The verbs as scans, on arguments that have been read and checked. They define what fast paths must give.

In each, a `method` of None is the Kalman filter. A `path` may put quicker steps in place of the scheme's.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jplg._jax.vanishing import change, with_derivatives
from jplg.core.checks import concrete, full_precision
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag, nan_where, or_worst, plus_nan
from jplg.inference import window
from jplg.inference.batch.failures import guarded, nan_for
from jplg.inference.batch.layout import Batched, batch_of, batched
from jplg.inference.batch.running import Outcome, run
from jplg.inference.belief import AnyBelief
from jplg.inference.data import Data
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.results import Filtered, Forecast, Smoothed
from jplg.inference.scan import scan
from jplg.inference.schemes.base import Report, Scheme, total_of
from jplg.inference.schemes.ensemble import EnsembleFilter
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.laplace import LaplaceFilter
from jplg.inference.schemes.laws import geometry_of
from jplg.inference.schemes.particles import ParticleFilter
from jplg.inference.schemes.switching import SwitchingFilter
from jplg.methods.ensemble import Ensemble
from jplg.methods.laplace import Laplace
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.models.state_space import LinearModel, StateSpace
from jplg.models.switching import Switching

Result = TypeVar("Result", Filtered, Smoothed)

Path = Callable[[str, Callable[[Any, Problem], Outcome], Any, Problem], Outcome]


def plainly(verb: str, function: Callable[[Any, Problem], Outcome], scheme: Any, problem: Problem) -> Outcome:
    return function(scheme, problem)


def scheme_of(model: Any, method: Any, smooths: bool = False) -> tuple[Scheme, Any]:
    """The scheme that runs a method, and the model in the form that it reads."""
    if method is None:
        space = model if isinstance(model, StateSpace) else model.state_space()
        return Kalman(space), space
    model = model.to_lds() if isinstance(model, LinearModel) else model
    if isinstance(method, Particles):
        return ParticleFilter(method, geometry_of(model)), model
    if isinstance(method, Ensemble):
        return EnsembleFilter(method, geometry_of(model)), model
    if isinstance(method, Laplace):
        return LaplaceFilter(method, geometry_of(model)), model
    if isinstance(model, Switching):
        return SwitchingFilter(GaussianFilter(plan_of(method), model.geometry), model), model
    return GaussianFilter(plan_of(method)._replace(smooths=smooths), geometry_of(model)), model


@functools.partial(jax.jit, static_argnames="path")
@full_precision
def log_likelihood(
    model: Any, data: Data, start: Any, method: Any = None, path: Path = plainly
) -> Float[Array, "..."]:
    scheme, model = scheme_of(model, method)
    if data.irregular is False and data.seen is None and method is None:
        # The only gaps are padding, which is not scored. So the batch can share its covariances.
        data = dataclasses.replace(data, seen=jnp.ones(data.y.shape[-2:], bool))
    problem, batch, cost = scheme.pose(model, data, start)

    def total(scheme: Scheme, problem: Problem) -> Outcome:
        seen = problem.series.seen.any(1)
        ends = jnp.where(seen, jnp.arange(1, seen.shape[0] + 1, dtype=jnp.int32)[:, None], 0).max(0)
        ends = ends if problem.lengths is None else jnp.minimum(ends, problem.lengths)
        return scheme.likelihood(problem._replace(lengths=ends))

    lengths = batched(data.lengths if data.ends is None else data.ends, 0)
    function = functools.partial(path, "log_likelihood", total, scheme)
    found, status = run(function, problem._replace(lengths=lengths), batch, cost)
    return score(found, nan_for(status, problem, scheme.exact_order))


@functools.partial(jax.jit, static_argnames=("covariances", "path"))
@full_precision
def filter(
    model: Any, data: Data, start: Any, covariances: bool = True, method: Any = None, path: Path = plainly
) -> Filtered:
    scheme, model = scheme_of(model, method)

    def steps(scheme: Scheme, problem: Problem) -> Outcome:
        start = scheme.first(problem)
        found = scan(scheme.step, start, problem.series, problem.lengths)
        if getattr(start, "information", None) is not None:
            scores = with_derivatives(found.scores, found.outputs[2].log_likelihood)
            found = found._replace(log_likelihood=total_of(start, found), scores=scores)
        return found, found.state.status

    problem, batch, cost = scheme.pose(model, data, start)
    found, status = run(functools.partial(path, "filter", steps, scheme), problem, batch, cost)
    (before, after, reading), status = found.outputs, blame_data(status, data.y)
    report, read = reading.report, ~jnp.isnan(data.y).all(-1)
    move = None if report.last_move is None else jnp.where(read, report.last_move, 0).max(-1)
    result = Filtered(
        mean=after[0],
        _cov=after[1],
        status=status,
        lengths=data.lengths,
        log_likelihood=found.log_likelihood,
        observation_mean=reading.mean,
        _observation_cov=reading.cov,
        step_log_likelihood=found.scores,
        predicted_mean=before[0],
        _predicted_cov=before[1],
        innovation=reading.innovation,
        standardized_residual=reading.residual,
        belief=belief_of(scheme, model, found.state._replace(status=status), steps_after(data, start), False),
        rejected=report.rejected,
        effective_size=report.effective_size,
        collapsed=None if report.collapsed is None else (report.collapsed & read).any(-1),
        converged=None if move is None else plan_of(method).settled(move) & (status == 0),
        last_move=move,
        probability=report.probability,
    )
    return with_nan(keeping(result, covariances), nan_for(status, problem, scheme.exact_order))


@functools.partial(jax.jit, static_argnames="covariances")
@full_precision
def smooth(
    model: Any, data: Data, covariances: bool = True, method: Any = None, start: Any = None
) -> Smoothed:
    scheme, model = scheme_of(model, method, smooths=True)
    if method is None and model.readout is not None:
        return keeping(window.smooth_skyline(smooth, _resumed(model, start), data), covariances)
    problem, batch, cost = scheme.pose(model, data, start)
    (posterior, total, report, paths), status = run(scheme.smooth, problem, batch, cost)
    status = blame_data(status, data.y)
    missing = jnp.isnan(data.y) if data.seen is None else ~data.seen
    missing = missing if report.rejected is None else missing | report.rejected
    move, column = report.last_move, posterior.observation_cov.shape[-1] == 1
    unread = missing[..., None] if column else missing[..., None] & missing[..., None, :]
    result = Smoothed(
        mean=posterior.mean,
        _cov=posterior.cov,
        status=status,
        lengths=data.lengths,
        log_likelihood=total,
        observation_mean=jnp.where(missing, posterior.observation_mean, data.y),
        _observation_cov=jnp.where(unread, posterior.observation_cov, 0),
        _lag_one_cov=posterior.lag_one_cov[..., :-1, :, :],
        rejected=report.rejected,
        paths=None if paths is None else jnp.moveaxis(paths, -1, -3),
        collapsed=report.collapsed,
        converged=None if move is None else plan_of(method).settled(move) & (status == 0),
        last_move=move,
        probability=report.probability,
    )
    return with_nan(keeping(result, covariances), nan_for(status, problem, scheme.exact_order))


def _resumed(space: Any, start: Any) -> Any:
    """The model with a belief as its start."""
    if start is not None:
        n, status = start.state.shape[-1], first(start.status, flag(start._observed, Status.INVALID_DATA))
        spread = jax.tree.map(lambda a: a[..., :n, :n], start._spread)
        status = status if space.status is None else first(space.status, status)
        space = dataclasses.replace(space, initial_mean=start.state, initial=spread, status=status)
    return space


@functools.partial(jax.jit, static_argnames=("steps", "path"))
@full_precision
def forecast(
    model: Any, data: Data, start: Any, steps: int, method: Any = None, path: Path = plainly
) -> Forecast:
    return forecast_from(
        filter(model, window.with_gap(data, steps, data.u), start, True, method, path), data, steps
    )


@jax.jit
@full_precision
def initial_belief(model: Any, method: Any = None) -> Any:
    scheme, model = scheme_of(model, method)
    laws, state, _ = scheme.prepare(model, Window(1, None, jnp.int32(0), senses=False, advances=False), None)
    batch = batch_of({"the model": (laws, state)})
    belief = belief_of(scheme, model, jax.tree.map(lambda leaf: leaf.broadcast(batch), state), 0, False)
    return with_nan(belief, nan_for(belief.status, state))


def update(
    model: Any, belief: Any, y: Array, u: Array | None, method: Any = None, path: Path = plainly
) -> tuple[Any, Float[Array, "..."]]:
    return _update(_factored(model) if method is None else model, belief, y, u, method, path)


@functools.partial(jax.jit, static_argnames="path")
@full_precision
def _update(
    model: Any, belief: Any, y: Array, u: Array | None, method: Any, path: Path
) -> tuple[Any, Float[Array, "..."]]:
    scheme, model = scheme_of(model, method)

    def half(scheme: Scheme, state: Any, now: Series) -> tuple[Any, ...]:
        state, reading = scheme.online_update(state, now)
        return state, reading.log_likelihood, reading.report

    (state, log_likelihood, report), nan = _once(path, half, scheme, model, belief, y, u, advances=False)
    earlier, read = getattr(belief, "_observed", None), ~jnp.isnan(y).all(-1)
    observed = read if earlier is None else earlier | read
    return with_nan(belief_of(scheme, model, state, belief.step, observed, report), nan), score(
        log_likelihood, nan
    )


def predict(model: Any, belief: Any, u: Array | None, method: Any = None, path: Path = plainly) -> Any:
    return _predict(_factored(model) if method is None else model, belief, u, method, path)


@functools.partial(jax.jit, static_argnames="path")
@full_precision
def _predict(model: Any, belief: Any, u: Array | None, method: Any, path: Path) -> Any:
    scheme, model = scheme_of(model, method)

    def half(scheme: Scheme, state: Any, now: Series) -> tuple[Any, ...]:
        return (scheme.predict(state, now.laws),)

    unread = jnp.zeros(1, belief.mean.dtype)
    (state,), nan = _once(path, half, scheme, model, belief, unread, u, senses=False)
    return with_nan(belief_of(scheme, model, state, belief.step + 1, False), nan)


def _once(
    path: Path, half: Any, scheme: Scheme, model: Any, belief: Any, y: Array, u: Any, **halves: bool
) -> tuple[Any, Float[Array, "..."]]:
    """What half a step gives, beginning with the state; and NaN where it failed."""

    def one_row(scheme: Scheme, problem: Problem) -> Outcome:
        now = jax.tree.map(lambda a: a[0], problem.series)
        outputs = guarded(functools.partial(half, scheme), scheme.first(problem), now)
        return outputs, outputs[0].status

    data = Data(y[..., None, :], None if u is None else u[..., None, :])
    problem, batch, cost = scheme.pose(model, data, belief, **halves)
    (state, *others), status = run(functools.partial(path, "online", one_row, scheme), problem, batch, cost)
    status = blame_data(status, data.y)
    return (state._replace(status=status), *others), nan_for(status, problem, scheme.exact_order)


def _factored(model: Any) -> StateSpace:
    """A known model is factored while tracing, and not at each call of a compiled control step."""
    with jax.ensure_compile_time_eval() if concrete(model) else contextlib.nullcontext():
        return _factor(model)


@jax.jit
@full_precision
def _factor(model: Any) -> StateSpace:
    space = scheme_of(model, None)[1]
    return dataclasses.replace(space, noise=space.noise.frozen())


def belief_of(
    scheme: Scheme, model: Any, state: Any, step: Any, observed: Any, report: Report | None = None
) -> Any:
    step, observed = (
        Batched(a, 0).broadcast(state.status.shape) for a in (jnp.int32(step), jnp.asarray(observed))
    )
    return scheme.belief(model, state, step, observed, report or Report())


def score(total: Float[Array, "..."], nan: Float[Array, "..."]) -> Float[Array, "..."]:
    return or_worst(total, nan, -np.inf)


def with_nan(result: Any, nan: Float[Array, "..."]) -> Any:
    """A result or a belief, with the estimates of the trajectories that failed made NaN."""
    if isinstance(result, AnyBelief):
        # Its first array is its mean or its points. The rest stay, so that a new mean can mend it.
        (mean, *rest), structure = jax.tree.flatten(result)
        return jax.tree.unflatten(structure, [plus_nan(mean, nan), *rest])
    fields = {name: plus_nan(field, nan) for name, field in vars(result).items()}
    if "log_likelihood" in fields:
        fields["log_likelihood"] = score(result.log_likelihood, nan)
    if "belief" in fields:
        fields["belief"] = with_nan(result.belief, nan)
        fields["step_log_likelihood"] = result.step_log_likelihood + change(nan)[..., None]
    return replaced(result, **fields)


def nan_of(
    model: Any, data: Data, start: Any, method: Any, failed: Bool[Array, "..."]
) -> Float[Array, "..."]:
    """`nan_where` for a problem that another path has run."""
    scheme, model = scheme_of(model, method)
    return nan_for(failed.astype(jnp.int32), scheme.pose(model, data, start)[0])


def blame_data(status: Int[Array, "..."], y: Float[Array, "... T m"]) -> Int[Array, "..."]:
    """An infinite reading shows first as an overflow."""
    return jnp.where(jnp.isinf(y).any((-2, -1)), jnp.int32(Status.INVALID_DATA), status)


def steps_after(data: Data, start: Any) -> Any:
    """How many steps a filter has taken when it reaches the end of the data."""
    return (data.y.shape[-2] if data.lengths is None else data.lengths) + (0 if start is None else start.step)


def keeping(result: Result, covariances: bool) -> Result:
    """The result, without its covariances unless they are wanted. The compiler then skips them."""
    dropped = {field.name: None for field in dataclasses.fields(result) if field.name.endswith("_cov")}
    return result if covariances else dataclasses.replace(result, **dropped)  # type: ignore[arg-type]


def forecast_from(result: Filtered, data: Data, steps: int) -> Forecast:
    """Pick the forecast from a filter's predictions for `steps` rows beyond the data."""
    assert isinstance(result._observation_cov, jax.Array)
    if data.lengths is None or not data.lengths.ndim:
        end = result.mean.shape[-2] - steps if data.lengths is None else data.lengths
        rows: Any = (end + np.arange(steps, dtype=np.int32),)
        mean, cov = result.observation_mean[..., *rows, :], result._observation_cov[..., *rows, :, :]
    else:
        rows = (
            np.arange(len(data.lengths))[:, None],
            data.lengths[:, None] + np.arange(steps, dtype=np.int32),
        )
        cov = jnp.broadcast_to(
            result._observation_cov, result.status.shape + result._observation_cov.shape[-3:]
        )
        mean, cov = result.observation_mean[..., *rows, :], cov[..., *rows, :, :]
    status = first(result.status, flag(jnp.isinf(cov).any((-3, -2, -1)), Status.UNRESOLVED))
    probability = None if result.probability is None else result.probability[..., *rows, :]
    unresolved = nan_where(status != result.status, [(mean, 2)])
    return with_nan(Forecast(mean, cov, status, data.lengths, probability, result.collapsed), unresolved)
