"""Drawing trajectories, on arguments that have been read and checked."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jplg.core import lanes, random, rounding
from jplg.core.checks import broadcast_batches, full_precision
from jplg.core.factored import ORDER
from jplg.core.gaussian import Noise
from jplg.core.status import Status, first, flag, plus_nan
from jplg.inference import engine, window
from jplg.inference.batch.failures import nan_for
from jplg.inference.batch.layout import Batched, batch_of, batched, widen
from jplg.inference.batch.running import Cost, Outcome, run
from jplg.inference.data import Data
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.results import Trajectory
from jplg.inference.scan import scan
from jplg.inference.schemes.base import not_finite
from jplg.inference.schemes.conditional import draw
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.laws import coloured, geometry_of, laws_of
from jplg.inference.schemes.system import System
from jplg.models.markers import with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel, StateSpace

_MORE_DRAWS = "For several draws of each, give shape an axis for them first, as in shape=(draws, 1)."


class _Point(NamedTuple):
    x: Any
    status: Any


@functools.partial(jax.jit, static_argnames=("steps", "shape"))
@full_precision
def sample(
    model: Any, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    """Draw trajectories. `inputs.y` is ignored, and diffuse states start at their mean."""
    u, lengths = (None, None) if inputs is None else (inputs.u, inputs.lengths)
    if isinstance(model, Nonlinear):
        batch = batch_of_draws(model, steps, inputs, None, True, shape=Batched(jnp.zeros(shape), 0))
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        states, readings, status = draw_paths(
            model, jax.random.split(key, batch), steps, inputs, batch, None, True
        )
        return Trajectory(states[..., :-1, :], readings, status, lengths)
    space = model.state_space()
    if space.readout is None:
        return Trajectory(*_draw_linear(space, key, steps, inputs, shape), lengths)
    (wide, places), delay = window.windowed(space), window.delay(space.readout.skyline)
    inputs = None if inputs is None else dataclasses.replace(inputs, u=window.extend(u, delay, 0))
    states, readings, status = _draw_linear(wide, key, steps + delay, inputs, shape)
    states = states[..., delay:, places] - window.later_actions(space, u)
    return Trajectory(states, readings[..., :steps, :], status, lengths)


@functools.partial(jax.jit, static_argnames="shape")
@full_precision
def sample_posterior(model: LinearModel, key: PRNGKeyArray, data: Data, shape: tuple[int, ...]) -> Trajectory:
    """Durbin and Koopman's simulation smoother: the smoother's error has the same law for any readings."""
    posterior = engine.smooth(model, data, covariances=False)
    batch = broadcast_batches(
        {"shape": shape, "the model with the data": posterior.status.shape}, _MORE_DRAWS
    )
    drawn = sample(model, key, data.y.shape[-2], data, batch)
    imitation = dataclasses.replace(data, y=jnp.where(jnp.isnan(data.y), jnp.nan, drawn.observations))
    estimate = engine.smooth(model, imitation, covariances=False)
    return Trajectory(
        posterior.mean + (drawn.states - estimate.mean),
        posterior.observation_mean + (drawn.observations - estimate.observation_mean),
        first(posterior.status, drawn.status, estimate.status),
        data.lengths,
    )


def _draw_linear(
    space: StateSpace, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> tuple[Array, Array, Int[Array, "..."]]:
    scheme, dtype = Kalman(space), space.initial_mean.dtype
    m, blank = scheme.m, jnp.zeros((steps, scheme.m), dtype)
    problem, batch, cost = scheme.pose(
        space, Data(blank) if inputs is None else dataclasses.replace(inputs, y=blank), None
    )
    batch = broadcast_batches({"shape": shape, "the model with u": batch}, _MORE_DRAWS)
    # A draw is differentiated through the roots, so they take all the derivatives.
    noise, initial = space.noise.cholesky().root, space.initial.cholesky().root
    parts: Any = (Batched(noise if space.noise_varies else with_time(noise, 2), 3), None)
    first_key, later_key = jax.random.split(key)
    x = space.initial_mean + (initial * random.normal(first_key, (*batch, 1, initial.shape[-1]), dtype)).sum(
        -1
    )
    normal = Batched(random.normal(later_key, (*batch, steps, noise.shape[-1]), dtype), 2)

    def step(point: _Point, now: Series) -> tuple[Any, ...]:
        system = now.laws
        joint = system.shift(lanes.matvec(system.matrix, point.x)) + lanes.matvec(system.noise.root, now.y)
        status = first(point.status, not_finite(point.x, joint[:m]), _lost_noise(system, point.x, m))
        return _Point(joint[m:], status), None, (point.x, joint[:m])

    series = Series(problem.series.laws.system._replace(noise=Noise(*parts)), normal)
    problem = Problem(series, _Point(Batched(x, 1), problem.start.status))
    (_, (states, readings)), status = run(functools.partial(_walk, step), problem, batch, cost)
    nan = nan_for(status, problem, ORDER)
    return plus_nan(states, nan), plus_nan(readings, nan), status


def _lost_noise(system: System, x: Array, m: int) -> Int[Array, "..."]:
    """A failure where rounding swamps all the noise that one step gives a reading."""
    if not rounding.is_checked(x):
        return jnp.int32(Status.OK)
    H, root = system.matrix[:m], system.noise.root
    deviation = jnp.sqrt((root[:m] ** 2).sum(1) + (lanes.matmul(H, root[m:]) ** 2).sum(1))
    lost = rounding.swamps_noise(system.size(x, m), deviation) & (deviation > 0)
    return flag(lost.any(0), Status.ROUNDING)


def _walk(step: Any, problem: Problem) -> Outcome:
    found = scan(step, widen(problem.start, problem), problem.series, problem.lengths)
    return (found.state.x, found.outputs), found.state.status


def _window(model: Any, steps: int, inputs: Data | None, start: Any, senses: bool) -> Window:
    u, channels = None if inputs is None else inputs.u, model.channels if senses else None
    return Window(steps, batched(u, 2), None if start is None else start.step, channels, senses)


def _first_moments(model: Any, start: Any) -> tuple[Array, Array]:
    return (model.initial_mean, model.initial_cov) if start is None else (start.mean, start.cov)


def batch_of_draws(
    model: Any, steps: int, inputs: Data | None, start: Any, senses: bool, **more: Batched
) -> tuple[int, ...]:
    """The batch shape of the model, its inputs, its start and whatever else is named."""
    span, (mean, cov) = _window(model, steps, inputs, start, senses), _first_moments(model, start)
    laws = [leaf for leaf in jax.tree.leaves(laws_of(model, span, diagonal=True)[0]) if leaf is not span.u]
    return batch_of({"the model": laws, "its start": (Batched(mean, 1), Batched(cov, 2)), "u": span.u} | more)


def draw_paths(
    model: Any, keys: Array, steps: int, inputs: Data | None, batch: tuple[int, ...], start: Any, senses: bool
) -> tuple[Array, Any, Int[Array, "..."]]:
    """The first state and `steps` more, the readings at all but the last, and the status.

    Each trajectory's randomness, and any uncertain function that it draws, comes from its own key.
    """
    laws, failure = laws_of(model, _window(model, steps, inputs, start, senses), keys=keys, diagonal=True)
    mean, cov = _first_moments(model, start)

    def normal(stream: int, *shape: int) -> Array:
        def one(key: Array) -> Array:
            return random.normal(jax.random.fold_in(key, stream), shape, mean.dtype)

        return jax.vmap(one)(keys.ravel()).reshape(keys.shape + shape)

    def one(law: Any, x: Array, normal: Any) -> tuple[Any, Array]:
        if law is None:
            return None, jnp.int32(Status.OK)
        value, status = draw(law, x[:, None], normal[:, None])
        return value[:, 0], status

    def step(point: _Point, now: Series) -> tuple[Any, ...]:
        (after, moving), (y, sensing) = (
            one(law, point.x, e) for law, e in zip(now.laws[:2], now.y, strict=True)
        )
        return _Point(after, first(point.status, sensing, moving)), None, (point.x, y)

    offset, valid = coloured(cov, normal(0, cov.shape[-1])[..., None])
    x = geometry_of(model).plus_last(mean, offset[..., 0])
    x = lanes.from_lanes(geometry_of(model).wrap(lanes.to_lanes(x, 1)), 1)
    status = first(flag(~(valid & jnp.isfinite(mean).all(-1)), Status.INVALID_MODEL), failure)
    status = status if inputs is None or inputs.status is None else first(status, inputs.status)
    normals = [
        None if law is None else Batched(normal(stream, steps, law.noise.root.array.shape[-1]), 2)
        for stream, law in enumerate(laws[:2], 1)
    ]
    lengths = None if inputs is None or not senses else batched(inputs.lengths, 0)
    problem = Problem(Series(laws, normals), _Point(Batched(x, 1), Batched(status, 0)), lengths)
    (last, (states, readings)), status = run(
        functools.partial(_walk, step), problem, batch, Cost(steps, model.dim)
    )
    states, nan = jnp.concatenate([states, last[..., None, :]], -2), nan_for(status, problem, 2)
    return plus_nan(states, nan), plus_nan(readings, nan), status
