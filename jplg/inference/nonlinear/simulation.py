"""Drawing trajectories."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jplg.core.factored import factor
from jplg.core.status import Status, first, flag
from jplg.inference.data import Data
from jplg.inference.nonlinear import problem as posing
from jplg.inference.nonlinear.conditional import draw
from jplg.inference.nonlinear.forward import blocks_for
from jplg.inference.nonlinear.problem import Window
from jplg.inference.nonlinear.running import Batched, batch_of, batched, choose, in_every_lane, run, scan_time


def batch_of_draws(
    model: Any, steps: int, inputs: Data | None, start: Any, senses: bool, **more: Batched
) -> tuple[int, ...]:
    """The batch shape of the model, its inputs, its start and whatever else is named."""
    u = None if inputs is None else inputs.u
    window = Window(steps, u, None if start is None else start.step)
    sensor = posing.sensor(model, window, model.channels)[0] if senses else None
    laws = posing.without_inputs(posing.transition(model, window)[0], sensor)
    mean, cov = _first_moments(model, start)
    return batch_of(
        {"the model": laws, "its start": (Batched(mean, 1), Batched(cov, 2)), "u": batched(u, 2)} | more
    )


def _first_moments(model: Any, start: Any) -> tuple[Array, Array]:
    return (model.initial_mean, model.initial_cov) if start is None else (start.mean, start.cov)


def _first_draws(mean: Array, cov: Array, normal: Array) -> tuple[Array, Int[Array, "..."]]:
    """Draws from a Gaussian whose batch axes come first."""
    spread, valid = factor(cov)
    status = flag(~(valid & jnp.isfinite(mean).all(-1)), Status.INVALID_MODEL)
    return mean + (spread.root * normal[..., None, :]).sum(-1), status


def simulate(
    model: Any, keys: Array, steps: int, inputs: Data | None, batch: tuple[int, ...], start: Any, senses: bool
) -> tuple[Array, Array | None, Int[Array, "..."]]:
    """The first state and `steps` more, the readings at all but the last, and the status.

    Each trajectory's randomness, and any uncertain function that it draws, comes from its own key.
    """
    u, lengths, failure = (None, None, None) if inputs is None else (inputs.u, inputs.lengths, inputs.status)
    window = Window(steps, u, None if start is None else start.step, keys=keys)
    transition, moving = posing.transition(model, window)
    sensor, sensing = posing.sensor(model, window, model.channels) if senses else (None, jnp.int32(0))

    def normal(stream: int, *shape: int) -> Array:
        def one(key: Array) -> Array:
            return jax.random.normal(jax.random.fold_in(key, stream), shape, model.initial_mean.dtype)

        return jax.vmap(one)(keys.ravel()).reshape(keys.shape + shape)

    x, status = _first_draws(*_first_moments(model, start), normal(0, model.dim))
    status = first(status, moving, sensing, jnp.int32(0) if failure is None else failure)
    series = [
        None if law is None else (law, Batched(normal(stream, steps, law.noise.root.array.shape[-1]), 2))
        for stream, law in enumerate((transition, sensor), 1)
    ]
    problem = (series, Batched(x, 1), Batched(status, 0), batched(lengths, 0))
    blocks = blocks_for(steps, model.dim, 1)
    (states, readings), status = run(functools.partial(_simulate, steps), problem, batch, blocks)
    return states, readings, status


def _simulate(steps: int, problem: Any) -> tuple[tuple[Array, Array | None], Int[Array, "..."]]:
    series, x, status, lengths = problem
    x, status = in_every_lane((series[0][0].function.range.wrap(x), status), problem)

    def one(half: Any, x: Array) -> tuple[Any, Array]:
        if half is None:
            return None, jnp.int32(Status.OK)
        value, status = draw(half[0], x[:, None], half[1][:, None])
        return value[:, 0], status

    def step(carry: Any, t: Array, now: Any) -> tuple[Any, Any]:
        x, status = carry
        (after, moving), (y, sensing) = one(now[0], x), one(now[1], x)
        failure = first(status, sensing, moving)
        return (after, failure if lengths is None else choose(t < lengths, failure, status)), (x, y)

    (last, status), (states, readings) = scan_time(step, (x, status), series, steps)
    return (jnp.concatenate([states, last[None]]), readings), status
