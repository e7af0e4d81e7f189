"""The forward pass in lanes, the same for Gaussian beliefs and for particles."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jplg.core.lanes import Scalar
from jplg.core.status import first
from jplg.inference.blocks import Blocks
from jplg.inference.data import Data
from jplg.inference.nonlinear import problem as posing
from jplg.inference.nonlinear.gaussian import GaussianFilter
from jplg.inference.nonlinear.particles import ParticleFilter
from jplg.inference.nonlinear.problem import Window
from jplg.inference.nonlinear.running import Batched, batch_of, batched, choose, in_every_lane, scan_time
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles

Scheme = Any
"""A `GaussianFilter` or a `ParticleFilter`: the same methods, each on its own kind of state."""


class Series(NamedTuple):
    """All that has a time axis: the two conditionals, the readings, and any random keys."""

    transition: Any
    sensor: Any
    y: Any
    keys: Any


class Problem(NamedTuple):
    """All that a verb scans. `lengths` counts the rows that are the trajectory's own, if not all."""

    series: Series
    start: Any
    lengths: Any = None


def scheme_of(method: Any) -> Scheme:
    return ParticleFilter(method) if isinstance(method, Particles) else GaussianFilter(plan_of(method))


def pose(
    model: Any, data: Data, start: Any, scheme: Scheme, *, advances: bool = True, senses: bool = True
) -> tuple[Problem, tuple[int, ...], Blocks]:
    """The problem in `Batched` arrays, its batch shape, and how much of the batch to run at once."""
    steps, channels = data.y.shape[-2:]
    first_step = None if start is None else start.step
    rule = scheme.plan.rule if isinstance(scheme, GaussianFilter) else None
    window = Window(steps, data.u, first_step, rule)
    none = (None, jnp.int32(0))
    transition, moving = posing.transition(model, window) if advances else none
    sensor, sensing = posing.sensor(model, window, channels, density=rule is None) if senses else none
    state = scheme.start(model, start, channels)
    series = Series(transition, sensor, Batched(data.y, 2), scheme.keys(first_step, steps))
    laws = posing.without_inputs(transition, sensor)
    named = {"the model": laws, "y": series.y, "u": batched(data.u, 2), "the key": series.keys}
    batch = batch_of({"the model's start" if start is None else "the belief": state} | named)
    status = first(state.status.array, moving, sensing, jnp.int32(0) if data.status is None else data.status)
    problem = Problem(series, state._replace(status=Batched(status, 0)), batched(data.lengths, 0))
    return problem, batch, blocks_for(steps, model.dim + channels, scheme.width(model.dim))


def blocks_for(steps: int, rows: int, points: int) -> Blocks:
    """Fewer trajectories run together when each evaluates many points."""
    crowding = max(1 if points <= rows else 2, points // (4 * rows))
    return Blocks(*(max(2, size // crowding) for size in Blocks.sized(steps, rows)))


def widened(problem: Problem) -> Any:
    """The first state, in every lane."""
    return in_every_lane(problem.start, problem)


def likelihood_pass(scheme: Scheme, problem: Problem) -> tuple[Scalar, Int[Array, "..."]]:
    """The log-likelihood, storing nothing for each step."""
    series, start = problem.series, widened(problem)
    times = jnp.arange(len(series.y))[:, None]
    end = jnp.where((~jnp.isnan(series.y)).any(1), times, 0).max(0)

    # After the last reading its step is repeated, so that padding cannot overflow or leave f's domain.
    def held(array: Array) -> Array:
        if len(array) == 1:
            return array
        index = jnp.minimum(times, end).reshape(len(array), *[1] * (array.ndim - 2), -1)
        return jnp.take_along_axis(array, index, 0, mode="clip")

    def step(carry: Any, t: Array, now: Series) -> tuple[Any, None]:
        state, total = carry
        updated, reading = scheme.update(state, now.sensor, now.y)
        after = scheme.predict(updated, now.transition, now.keys)
        status = jnp.where(t <= end, after.status, state.status)
        total = total + jnp.where(t <= end, reading.log_likelihood, 0)
        return (choose(t < end, after, state)._replace(status=status), total), None

    f, h = (dataclasses.replace(law, inputs=jax.tree.map(held, law.inputs)) for law in series[:2])
    carry = (start, jnp.zeros(start.status.shape, series.y.dtype))
    (state, total), _ = scan_time(step, carry, series._replace(transition=f, sensor=h), len(times))
    return total, state.status


def filter_pass(scheme: Scheme, problem: Problem) -> tuple[Any, Int[Array, "..."]]:
    """Each step's moments before and after its readings, the readings' own, and the state after the last."""

    def step(carry: Any, t: Array, now: Series) -> tuple[Any, Any]:
        state, last = carry
        geometry = now.transition.function.domain
        updated, reading = scheme.update(state, now.sensor, now.y)
        after = scheme.predict(updated, now.transition, now.keys)
        score = jnp.where(after.status == 0, reading.log_likelihood, -jnp.inf)
        if problem.lengths is not None:
            last, score = choose(t < problem.lengths, (after, score), (last, 0))
        reading = reading._replace(log_likelihood=score, affine=None)
        return (after, last), (scheme.moments(state, geometry), scheme.moments(updated, geometry), reading)

    start = widened(problem)
    carry = (start, None if problem.lengths is None else start)
    (state, last), steps = scan_time(step, carry, problem.series, len(problem.series.y))
    state = state if last is None else last
    return (*steps, state), state.status
