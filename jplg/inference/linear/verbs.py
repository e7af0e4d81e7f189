"""The verbs for linear models, on data that have been read and checked."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jplg.core import lanes
from jplg.core.checks import broadcast_batches
from jplg.core.factored import Factored
from jplg.core.gaussian import Gaussian, Noise
from jplg.core.status import Status, first, flag
from jplg.inference.batching import run_batch, run_rows
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.linear import routes, window
from jplg.inference.linear.forward import Moment, scan_time, widened
from jplg.inference.linear.system import (
    PROBLEM_AXES,
    Problem,
    aligned,
    belief_of,
    blocks_for,
    channels,
    coupled,
    pose,
)
from jplg.inference.reporting import blame_data, forecast_from, keeping, score, steps_after
from jplg.inference.results import Filtered, Forecast, Smoothed, Trajectory
from jplg.models.markers import with_time
from jplg.models.state_space import LinearModel, Readout, StateSpace


@jax.jit
def log_likelihood(model: LinearModel, data: Data, start: Belief | None) -> Float[Array, "..."]:
    space = model.state_space()
    problem, batch = pose(
        space, data if data.ends is None else dataclasses.replace(data, lengths=data.ends), start
    )
    route = functools.partial(routes.likelihood, data=data, coupled=coupled(space), mapped=False)
    return score(*run_rows(route, problem, batch))


@functools.partial(jax.jit, static_argnames="covariances")
def filter(model: LinearModel, data: Data, start: Belief | None, covariances: bool = True) -> Filtered:
    space = model.state_space()
    problem, batch = pose(space, data, start)
    (steps, last), status = run_rows(functools.partial(routes.filter, coupled=coupled(space)), problem, batch)
    status = blame_data(status, data.y)
    filtered, predicted = (steps.filtered_mean, steps.filtered_cov), (steps.before.mean, steps.predicted_cov)
    if space.readout is not None:
        filtered, predicted = (_read_out(space.readout, x) for x in (steps.after, steps.before))
    result = Filtered(
        mean=filtered[0],
        _cov=filtered[1],
        status=status,
        lengths=data.lengths,
        log_likelihood=score(steps.log_likelihood.sum(-1), status),
        observation_mean=steps.observation_mean,
        _observation_cov=steps.observation_cov,
        step_log_likelihood=steps.log_likelihood,
        predicted_mean=predicted[0],
        _predicted_cov=predicted[1],
        innovation=data.y - steps.observation_mean,
        standardized_residual=jnp.where(steps.scored, steps.residual, jnp.nan),
        belief=belief_of(last._replace(status=status), space, steps_after(data, start), False, batch),
    )
    return keeping(result, covariances)


def _read_out(readout: Readout, x: Gaussian) -> tuple[Array, Array]:
    arrays = (with_time(readout.matrix, 2), with_time(readout.offset, 1), with_time(readout.cov, 2))
    readout = Readout(*arrays, readout.skyline)
    return readout.mean_of(x.mean), readout.cov_of(Factored(x.root, x.slack))


@functools.partial(jax.jit, static_argnames="covariances")
def smooth(model: LinearModel, data: Data, covariances: bool = True) -> Smoothed:
    space = model.state_space()
    result = smooth_space(space, data) if space.readout is None else _smooth_skyline(space, data)
    return keeping(result, covariances)


def smooth_space(space: StateSpace, data: Data) -> Smoothed:
    problem, batch = pose(space, data, None)
    (posterior, total), status = run_rows(
        functools.partial(routes.smoother, coupled=coupled(space)), problem, batch
    )
    status = blame_data(status, data.y)
    missing = jnp.isnan(data.y) if data.seen is None else ~data.seen
    return Smoothed(
        mean=posterior.mean,
        _cov=posterior.cov,
        status=status,
        lengths=data.lengths,
        log_likelihood=score(total, status),
        observation_mean=jnp.where(missing, posterior.observation_mean, data.y),
        _observation_cov=jnp.where(missing[..., None] & missing[..., None, :], posterior.observation_cov, 0),
        _lag_one_cov=posterior.lag_one_cov[..., :-1, :, :],
    )


def _smooth_skyline(space: Any, data: Data) -> Smoothed:
    wide, places = window.windowed(space)
    delay, steps = window.horizon(space.readout.skyline), data.y.shape[-2]
    result = smooth_space(wide, _with_gap(data, delay, window.extend(data.u, delay, 0)))
    block = (..., slice(delay, None), places[:, None], places)
    assert result._cov is not None and result._lag_one_cov is not None and result._observation_cov is not None
    return dataclasses.replace(
        result,
        mean=result.mean[..., delay:, places] - window.later_actions(space, data.u),
        _cov=result._cov[block],
        _lag_one_cov=result._lag_one_cov[block],
        observation_mean=result.observation_mean[..., :steps, :],
        _observation_cov=result._observation_cov[..., :steps, :, :],
    )


def _with_gap(data: Data, rows: int, u: Array | None) -> Data:
    """The data followed by rows with no readings."""
    return dataclasses.replace(
        data, y=window.extend(data.y, rows, jnp.nan), u=u, seen=window.extend(data.seen, rows, False)
    )


@functools.partial(jax.jit, static_argnames="steps")
def forecast(model: LinearModel, data: Data, start: Belief | None, steps: int) -> Forecast:
    longer = _with_gap(data, steps, data.u)
    longer = (
        longer if data.lengths is None else eqx.tree_at(lambda d: d.lengths, longer, data.lengths + steps)
    )
    return forecast_from(filter(model, longer, start), data, steps)


@functools.partial(jax.jit, static_argnames=("steps", "shape"))
def sample(
    model: LinearModel, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    """Draw trajectories. `inputs.y` is ignored, and diffuse states start at their mean."""
    space = model.state_space()
    u = None if inputs is None else inputs.u
    if space.readout is None:
        return _sample(space, key, steps, inputs, shape)
    wide, places = window.windowed(space)
    delay = window.horizon(space.readout.skyline)
    drawn = _sample(
        wide,
        key,
        steps + delay,
        None if inputs is None else dataclasses.replace(inputs, u=window.extend(u, delay, 0)),
        shape,
    )
    states = drawn.states[..., delay:, places] - window.later_actions(space, u)
    return dataclasses.replace(drawn, states=states, observations=drawn.observations[..., :steps, :])


def _sample(
    space: StateSpace, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    m, dtype = channels(space), space.initial_mean.dtype
    blank = jnp.zeros((steps, m), dtype)
    problem, batch = pose(
        space, Data(blank) if inputs is None else dataclasses.replace(inputs, y=blank), None
    )
    batch = broadcast_batches({"shape": shape, "the model with u": batch})
    # A draw is differentiated through the roots, so they take all the derivatives.
    noise, initial = space.noise.cholesky().root, space.initial.cholesky().root
    noise = noise if space.noise_varies else with_time(noise, 2)
    first_key, later_key = jax.random.split(key)
    x = space.initial_mean + (
        initial * jax.random.normal(first_key, (*batch, 1, initial.shape[-1]), dtype)
    ).sum(-1)
    problem = problem._replace(
        system=problem.system._replace(noise=Noise(noise, None)),  # type: ignore[arg-type]
        start=problem.start._replace(x=problem.start.x._replace(mean=x)),
        y=jax.random.normal(later_key, (*batch, steps, noise.shape[-1]), dtype),
    )
    problem = aligned(PROBLEM_AXES, problem, batch)
    (states, observations), status = run_batch(
        functools.partial(_simulate, m=m), problem, batch, blocks_for(problem)
    )
    return Trajectory(states, observations, status, None if inputs is None else inputs.lengths)


def _simulate(problem: Problem, m: int) -> tuple[tuple[Array, Array], Int[Array, "..."]]:
    """Run the system on the standard normal draws in `problem.y`."""

    def step(x: Array, now: Moment) -> tuple[Array, tuple[Array, Array]]:
        system = now.system
        joint = system.shift(lanes.matvec(system.matrix, x), now.u) + lanes.matvec(system.noise.root, now.y)
        return joint[m:], (x, joint[:m])

    start, _ = widened(problem)
    _, (states, observations) = scan_time(step, start.x.mean, problem)
    sound = jnp.isfinite(states).all((0, 1)) & jnp.isfinite(observations).all((0, 1))
    return (states, observations), first(start.status, flag(~sound, Status.NOT_FINITE))


@functools.partial(jax.jit, static_argnames="shape")
def sample_posterior(model: LinearModel, key: PRNGKeyArray, data: Data, shape: tuple[int, ...]) -> Trajectory:
    """Durbin and Koopman's simulation smoother: the smoother's error has the same law for any readings."""
    posterior = smooth(model, data, covariances=False)
    batch = broadcast_batches({"shape": shape, "the model with the data": posterior.status.shape})
    drawn = sample(model, key, data.y.shape[-2], data, batch)
    imitation = dataclasses.replace(data, y=jnp.where(jnp.isnan(data.y), jnp.nan, drawn.observations))
    estimate = smooth(model, imitation, covariances=False)
    return Trajectory(
        posterior.mean + (drawn.states - estimate.mean),
        posterior.observation_mean + (drawn.observations - estimate.observation_mean),
        first(posterior.status, drawn.status, estimate.status),
        data.lengths,
    )


@jax.jit
def noise_deviation(model: LinearModel) -> Float[Array, "... m"]:
    """The deviation that one step's noise gives each reading."""
    space = model.state_space()
    m, root = channels(space), space.noise.root if space.noise_varies else with_time(space.noise.root, 2)
    process = with_time(space.H, 2) @ root[..., m:, :]
    return jnp.sqrt((root[..., :m, :] ** 2).sum(-1) + (process**2).sum(-1))
