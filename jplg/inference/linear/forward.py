"""The forward pass of the Kalman filter, in lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jplg._jax.fusion import stored
from jplg.core import lanes
from jplg.core.gaussian import Conditioned, Gaussian, Noise
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, first, flag
from jplg.inference.belief import with_infinite
from jplg.inference.linear.system import Problem, System
from jplg.inference.series import scan_series
from jplg.inference.step import State, finite, keep, observe


class Moment(NamedTuple):
    """The model and the data at step `t`."""

    t: Int[Array, ""]
    system: System
    y: Vector
    u: Vector | None
    seen: Mask


def scan_time(
    step: Callable[[Any, Moment], tuple[Any, PyTree]], carry: Any, problem: Problem
) -> tuple[Any, PyTree]:
    """Scan over a problem's steps. What the lanes share stays shared for as long as it can."""

    def body(carry: Any, t: Array, now: Any) -> tuple[Any, PyTree]:
        system, y, u, seen = now
        return step(carry, Moment(t, system, y, u, ~jnp.isnan(y) if seen is None else seen))

    return scan_series(body, carry, (problem.system, problem.y, problem.u, problem.seen), len(problem.y))


def widened(problem: Problem) -> tuple[State, tuple[int, ...]]:
    """The first state with the lanes that it will come to have, and the lanes of its mean."""
    system, start = problem.system, problem.start

    def lanes_of(*trees: Any) -> tuple[int, ...]:
        return (max(leaf.shape[-1] for leaf in jax.tree.leaves(trees)),)

    gaps = problem.y if problem.seen is None else problem.seen
    narrow = lanes_of(system.matrix, system.noise, start.x[1:], start.directions, start.scale, gaps)
    wide = lanes_of(problem)
    state = jax.tree.map(
        lambda a: jnp.broadcast_to(a, a.shape[:-1] + narrow) if a.shape[-1] == 1 else a, start
    )
    status = jnp.broadcast_to(start.status, wide)
    return state._replace(x=state.x._replace(mean=lanes.spread(start.x.mean, 1, wide)), status=status), wide


def advance(state: State, now: Moment, coupled: int) -> tuple[State, Conditioned, Mask]:
    """Observe and advance in one rotation."""
    joint = now.system.apply(state, now.u)
    innovation, source = now.y - joint.x.mean[: len(now.y)], (now.system.matrix, state.x.slack)
    return observe(joint, now.system.noise, innovation, now.seen, coupled, source)


def final_status(state: State, log_likelihood: Scalar) -> Int[Array, "..."]:
    return first(state.status, flag(~(finite(state.x) & jnp.isfinite(log_likelihood)), Status.NOT_FINITE))


class Record(NamedTuple):
    """What the gradient needs of a step: its predicted state, and next mean = ... + gain @ innovation."""

    mean: Vector
    root: Matrix
    whitener: Matrix
    gain: Matrix
    residual: Vector


def likelihood_pass(problem: Problem, coupled: int) -> tuple[Scalar, Int[Array, "..."]]:
    """The log-likelihood. Nothing is stored for each step, since the compiler drops the unused records."""
    return recorded_pass(problem, coupled)[:2]


def until_last_reading(problem: Problem) -> tuple[Problem, Int[Array, "..."]]:
    """The problem with nothing seen beyond `lengths`, and the row of each lane's last reading."""
    seen = ~jnp.isnan(problem.y) if problem.seen is None else problem.seen
    rows = jnp.arange(len(seen))[:, None]
    if problem.lengths is not None and problem.seen is not None:
        seen = seen & (rows < problem.lengths)[:, None]
        problem = problem._replace(seen=seen)
    return problem, jnp.where(seen.any(1), rows, -1).max(0)


def recorded_pass(problem: Problem, coupled: int) -> tuple[Scalar, Int[Array, "..."], Record]:
    problem, end = until_last_reading(problem)
    start, shape = widened(problem)

    def step(carry: tuple[State, Scalar], now: Moment) -> tuple[tuple[State, Scalar], Record]:
        state, total = carry
        # An unstable model must not overflow in the padding after the last reading.
        mean, root = (stored(jnp.where(now.t <= end, part, 0)) for part in state.x[:2])
        x = Gaussian(mean, root, state.x.slack)
        after, result, _ = advance(state._replace(x=x), now, coupled)
        record = Record(
            x.mean, x.root, result.whitener, lanes.matmul(result.gain, result.whitener), result.residual
        )
        return (after, total + result.log_likelihood), record

    (state, total), records = scan_time(step, (start, jnp.zeros(shape, problem.y.dtype)), problem)
    return total, final_status(state, total), records


class Steps(NamedTuple):
    """What the filter reports at each step. A covariance is infinite in the diffuse directions."""

    before: Gaussian
    after: Gaussian
    predicted_cov: Array
    filtered_mean: Array
    filtered_cov: Array
    observation_mean: Array
    observation_cov: Array
    residual: Array
    scored: Array
    log_likelihood: Array


class Updated(NamedTuple):
    """What one step of a filter finds."""

    after: State
    filtered_mean: Vector
    filtered_cov: Matrix
    residual: Vector
    scored: Mask
    log_likelihood: Scalar


def filter_pass(problem: Problem, coupled: int) -> tuple[tuple[Steps, State], Int[Array, "..."]]:
    """Every step's estimates, and the state after the trajectory's own last row."""

    def update(state: State, now: Moment) -> Updated:
        # The present state rides along under the next one, and comes out filtered.
        n = len(state.x.mean)
        seen, result, scored = advance(state, now._replace(system=with_copy(now.system, n)), coupled)
        after, filtered = rows_of(seen, slice(n)), rows_of(seen, slice(n, None))
        cov = covariance(filtered) + lanes.outer(result.leftover[n:], result.leftover[n:])
        return Updated(after, filtered.x.mean, cov, result.residual, scored, result.log_likelihood)

    return filter_by(update, problem)


def filter_by(
    update: Callable[[State, Moment], Updated], problem: Problem
) -> tuple[tuple[Steps, State], Int[Array, "..."]]:
    start, shape = widened(problem)
    m = problem.y.shape[1]

    def step(carry: tuple[State, State], now: Moment) -> tuple[tuple[State, State], Steps]:
        state, last = carry
        after, filtered_mean, filtered_cov, residual, scored, log_likelihood = update(state, now)
        readings, noise = rows_of(now.system.apply(state, now.u), slice(m)), now.system.noise
        after = after._replace(status=final_status(after, log_likelihood))
        outputs = Steps(
            state.x,
            after.x,
            covariance(state),
            filtered_mean,
            filtered_cov,
            readings.x.mean,
            covariance(readings) + lanes.outer(noise.root[:m, :m], noise.root[:m, :m]) + noise.slack[:m, :m],
            residual,
            scored,
            jnp.where(after.status == 0, log_likelihood, -jnp.inf),
        )
        if problem.lengths is not None:
            last = keep(now.t < problem.lengths, after, last)
            outputs = outputs._replace(
                log_likelihood=jnp.where(now.t < problem.lengths, outputs.log_likelihood, 0)
            )
        return (after, last), outputs

    wide = jax.tree.map(lambda a: jnp.broadcast_to(a, a.shape[:-1] + shape), start)
    (state, last), steps = scan_time(step, (start, wide), problem)
    state = state if problem.lengths is None else last
    return (steps, state), state.status


def with_copy(system: System, n: int) -> System:
    """Append the present state, unchanged, to what a step gives."""
    matrix, drive, offset, noise = system
    return System(
        lanes.join([matrix, lanes.eye(n, matrix)], 0),
        None if drive is None else lanes.pad(drive, rows=(0, n)),
        None if offset is None else lanes.pad(offset[:, None], rows=(0, n))[:, 0],
        Noise(lanes.pad(noise.root, rows=(0, n)), lanes.pad(noise.slack, (0, n), (0, n))),
    )


def rows_of(state: State, which: slice) -> State:
    directions = None if state.directions is None else state.directions[which]
    return state._replace(x=state.x.rows(which), directions=directions)


def covariance(state: State) -> Array:
    if state.directions is None:
        return state.x.cov
    return with_infinite(state.x.cov, lanes.outer(state.directions, state.directions))
