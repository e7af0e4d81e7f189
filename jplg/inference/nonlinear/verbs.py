"""The verbs and online steps for approximate methods, on data that have been read and checked."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jplg.inference.data import Data
from jplg.inference.nonlinear import backward_sampling, smoother
from jplg.inference.nonlinear.forward import Problem, filter_pass, likelihood_pass, pose, scheme_of, widened
from jplg.inference.nonlinear.gaussian import GaussianFilter
from jplg.inference.nonlinear.running import Batched, batch_of, run, run_for_totals
from jplg.inference.nonlinear.simulation import batch_of_draws, simulate
from jplg.inference.reporting import blame_data, forecast_from, keeping, score, steps_after
from jplg.inference.results import Filtered, Forecast, Smoothed, Trajectory


@jax.jit
def log_likelihood(model: Any, data: Data, start: Any, method: Any) -> Float[Array, "..."]:
    scheme = scheme_of(method)
    problem, batch, blocks = pose(model, data, start, scheme)
    return score(
        *run_for_totals(
            functools.partial(likelihood_pass, scheme), problem._replace(lengths=None), batch, blocks
        )
    )


@functools.partial(jax.jit, static_argnames="covariances")
def filter(model: Any, data: Data, start: Any, method: Any, covariances: bool = True) -> Filtered:
    scheme = scheme_of(method)
    (before, after, reading, last), status = run(
        functools.partial(filter_pass, scheme), *pose(model, data, start, scheme)
    )
    status = blame_data(status, data.y)
    result = Filtered(
        mean=after[0],
        _cov=after[1],
        status=status,
        lengths=data.lengths,
        log_likelihood=score(reading.log_likelihood.sum(-1), status),
        observation_mean=reading.mean,
        _observation_cov=reading.cov,
        step_log_likelihood=reading.log_likelihood,
        predicted_mean=before[0],
        _predicted_cov=before[1],
        innovation=reading.innovation,
        standardized_residual=reading.residual,
        belief=_belief(scheme, model, last._replace(status=status), steps_after(data, start), False),
        rejected=reading.rejected,
        effective_size=reading.effective_size,
    )
    return keeping(result, covariances)


@functools.partial(jax.jit, static_argnames="covariances")
def smooth(model: Any, data: Data, method: Any, covariances: bool = True) -> Smoothed:
    scheme = scheme_of(method)
    if isinstance(scheme, GaussianFilter):
        result = smoother.smooth(model, data, scheme)
    else:
        result = backward_sampling.smooth(model, data, scheme)
    return keeping(result, covariances)


@functools.partial(jax.jit, static_argnames="steps")
def forecast(model: Any, data: Data, start: Any, method: Any, steps: int) -> Forecast:
    y = jnp.pad(data.y, [(0, 0)] * (data.y.ndim - 2) + [(0, steps), (0, 0)], constant_values=jnp.nan)
    longer = Data(y, data.u, None if data.lengths is None else data.lengths + steps, None, data.status)
    return forecast_from(filter(model, longer, start, method), data, steps)


@functools.partial(jax.jit, static_argnames=("steps", "shape"))
def sample(
    model: Any, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    batch = batch_of_draws(model, steps, inputs, None, True, shape=Batched(jnp.zeros(shape), 0))
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    states, readings, status = simulate(model, jax.random.split(key, batch), steps, inputs, batch, None, True)
    assert readings is not None
    return Trajectory(states[..., :-1, :], readings, status, None if inputs is None else inputs.lengths)


@jax.jit
def initial_belief(model: Any, method: Any) -> Any:
    scheme = scheme_of(method)
    state = scheme.start(model, None, 1)
    noises = [
        Batched(getattr(a, "array", a), 2 + hasattr(a, "array")) for a in (model.Q, model.R) if _is_array(a)
    ]
    batch = batch_of({"the model": (state, noises)})
    state = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf.array, batch + leaf.array.shape[len(leaf.batch) :]), state
    )
    return _belief(scheme, model, state, 0, False)


def _is_array(noise: Any) -> bool:
    return noise is not None and not callable(noise)


@jax.jit
def update(
    model: Any, belief: Any, y: Array, u: Array | None, method: Any
) -> tuple[Any, Float[Array, "..."]]:
    scheme = scheme_of(method)

    def half(problem: Problem) -> tuple[Any, Array]:
        now = jax.tree.map(lambda a: a[0], problem.series)
        state, reading = scheme.update(widened(problem), now.sensor, now.y)
        return (
            scheme.tidy(state, now.sensor.function.domain),
            reading.log_likelihood,
            reading.rejected,
        ), state.status

    posed = pose(model, _one_step(y, u), belief, scheme, advances=False)
    (state, log_likelihood, rejected), status = run(half, *posed)
    state = state._replace(status=blame_data(status, y[..., None, :]))
    return _belief(scheme, model, state, belief.step, True, rejected), score(log_likelihood, state.status)


@jax.jit
def predict(model: Any, belief: Any, u: Array | None, method: Any) -> Any:
    scheme = scheme_of(method)

    def half(problem: Problem) -> tuple[Any, Array]:
        now = jax.tree.map(lambda a: a[0], problem.series)
        state = scheme.predict(widened(problem), now.transition, now.keys)
        return state, state.status

    blank = jnp.zeros(1, model.initial_mean.dtype)
    state, _ = run(half, *pose(model, _one_step(blank, u), belief, scheme, senses=False))
    return _belief(scheme, model, state, belief.step + 1, False)


def _one_step(y: Array, u: Array | None) -> Data:
    return Data(y[..., None, :], None if u is None else u[..., None, :])


def _belief(scheme: Any, model: Any, state: Any, step: Any, observed: bool, rejected: Any = None) -> Any:
    batch = state.status.shape
    return scheme.belief(
        model, state, jnp.broadcast_to(jnp.int32(step), batch), jnp.full(batch, observed), rejected
    )
