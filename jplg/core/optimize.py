"""A minimiser that can be traced, keeps its best point and backs away from points where the objective fails.

Compiling a filter's gradient takes longer than most fits, so the line search is not a loop of its own:
one loop evaluates one trial point a turn, and holds the only copy of the objective.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree
from tqdm import tqdm

from jplg._jax.compiling import quick_jit
from jplg.core.checks import concrete

MEMORY = 40  # Curvature pairs cost little beside a pass over the data.
WINDOW = 10  # Convergence is judged over this many steps.
MAX_TRIALS = 24  # Trial points along one direction.
DECREASE, CURVATURE = 1e-4, 0.9  # The Wolfe constants.
STEPS_PER_UPDATE = 10  # Steps between returns to Python, which draws the bar and hears interrupts.


class Minimum(eqx.Module):
    """What `minimize` found.

    Attributes:
        params: The best point, with the structure of the start.
        value: The objective there; `inf` if it failed at the start.
        converged: Whether the objective stopped falling at a stationary point.
        steps: The number of steps taken.
        history: The objective at the start and after each step. When traced it has
            `max_steps + 1` entries, of which those after `steps` repeat the last.
    """

    params: PyTree
    value: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    history: Float[Array, "*batch entries"]


class Limits(NamedTuple):
    """When to stop. Changing these compiles nothing."""

    steps: Any
    tolerance: Any
    magnitude: Any  # The size of the objective's terms, which sets its rounding error where they cancel.


class _Point(NamedTuple):
    position: Array
    value: Array
    gradient: Array


class _Line(NamedTuple):
    """The next trial is `length` along `direction`. An acceptable length lies between `short` and `long`."""

    direction: Array
    length: Array
    short: Array
    long: Array
    trials: Array


class _State(NamedTuple):
    current: _Point
    best: _Point
    line: _Line
    memory: Any
    history: Array
    steps: Array  # -1 until the start has been evaluated.
    restarted: Array  # The memory has been cleared since the last step.
    converged: Array
    done: Array


def minimize(
    objective: Callable[..., Any],
    params: PyTree,
    *args: Any,
    optimizer: Any = None,
    max_steps: int = 1000,
    tolerance: float = 1e-7,
    progress: bool = True,
    label: str = "minimize",
) -> Minimum:
    """Minimise `objective(params, *args)`, under `jit` and `vmap` too.

    A point where the value or the gradient is not finite is rejected, and a shorter step is tried.

    Args:
        objective: A scalar function. It compiles once for given shapes, provided that the same function
            object comes again and that the data arrive through `args`.
        params: The start, a pytree. Its floating-point arrays move and its other leaves stay.
        *args: Further arguments of `objective`, any pytrees.
        optimizer: An optax optimiser. The default is optax's L-BFGS direction with a Wolfe line search.
        max_steps: The most steps to take.
        tolerance: Stop when ten steps change the objective by less than this, or than its rounding error.
        progress: Whether a run of more than a few seconds shows a bar. A traced run never does.
        label: The bar's caption.
    """
    check_options(optimizer, max_steps, tolerance)
    with progress_bar(max_steps, label, progress) as bar:
        limits = Limits(np.int32(max_steps), np.float32(tolerance), np.float32(0))
        found = descend(objective, params, args, optimizer, int(max_steps), limits, bar)
    return eqx.tree_at(lambda found: found.history, found, trimmed(found.history, found.steps))


def descend(
    objective: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...],
    optimizer: optax.GradientTransformation | None,
    capacity: int,
    limits: Limits,
    bar: tqdm,
) -> Minimum:
    """`minimize` with limits that may be traced, and so a history of fixed `capacity`."""
    moving, fixed = eqx.partition(params, eqx.is_inexact_array)
    if not any(leaf.size for leaf in jax.tree.leaves(moving)):
        raise ValueError("There is nothing to optimise: the parameters hold no floating-point array.")
    state = _start(moving, optimizer, capacity)

    def advance(state: _State, until: int) -> _State:
        return _advance(objective, moving, fixed, args, optimizer, state, np.int32(until), limits)

    steps = 0
    while concrete(state, objective, args, limits) and not state.done:
        bar.update(max(int(state.steps), 0) - steps)
        steps = max(int(state.steps), 0)
        state = advance(state, steps + STEPS_PER_UPDATE)
    if not (concrete(state.done) and state.done):
        state = advance(state, capacity + 1)
    best = eqx.combine(_unravel(moving, state.best.position), fixed)
    return Minimum(best, state.best.value, state.converged, state.steps, state.history)


def iterate(step: Callable[[Any], Any], state: Any) -> Any:
    """Repeat until `state.done`: in Python, which can draw a bar and be interrupted, unless traced."""
    while concrete(state) and not state.done:
        state = step(state)
    return state if concrete(state) else jax.lax.while_loop(lambda state: ~state.done, step, state)


def progress_bar(total: int, label: str, shown: bool) -> tqdm:
    """A bar that appears only once a run has lasted a few seconds."""
    return tqdm(total=total, desc=label, disable=not shown, delay=5, leave=False)


def trimmed(history: Array, steps: Array) -> Array:
    """A history without its padding, if the number of steps is known."""
    return jax.device_put(np.asarray(history)[: int(steps) + 1]) if concrete(history, steps) else history


def check_options(optimizer: Any, max_steps: Any, tolerance: Any) -> None:
    """Refuse settings that no run could use."""
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(1e-2); got {optimizer!r}.")
    if not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ValueError(f"max_steps must be an integer, zero or more; got {max_steps!r}.")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative; got {tolerance!r}.")


@quick_jit
def _unravel(like: PyTree, position: Array) -> PyTree:
    return ravel_pytree(like)[1](position)


@quick_jit
def _start(moving: PyTree, optimizer: optax.GradientTransformation | None, capacity: int) -> _State:
    position, unravel = ravel_pytree(moving)
    point = _Point(position, jnp.full((), jnp.inf, position.dtype), jnp.zeros_like(position))
    memory = _lbfgs().init(position) if optimizer is None else optimizer.init(unravel(position))
    history = jnp.full(capacity + 1, jnp.inf, position.dtype)
    no = jnp.zeros((), bool)
    return _State(point, point, _new_line(point.gradient), memory, history, jnp.int32(-1), no, no, no)


@functools.partial(quick_jit, repeated=True)
def _advance(
    objective: Callable[..., Any],
    moving: PyTree,
    fixed: PyTree,
    args: tuple[Any, ...],
    optimizer: optax.GradientTransformation | None,
    state: _State,
    until: Any,
    limits: Limits,
) -> _State:
    """Take turns until the run is done or has made `until` steps."""
    unravel = ravel_pytree(moving)[1]

    def value_of(tree: PyTree, **extra: Any) -> Array:
        return jnp.asarray(objective(eqx.combine(tree, fixed), *args, **extra), state.history.dtype)

    def propose(point: _Point, memory: Any) -> tuple[Array, Any]:
        if optimizer is None:
            ascent, memory = _lbfgs().update(point.gradient, memory, point.position)
            return -ascent, memory
        gradient = unravel(point.gradient)
        updates, memory = optax.with_extra_args_support(optimizer).update(
            gradient, memory, unravel(point.position), value=point.value, grad=gradient, value_fn=value_of
        )
        return ravel_pytree(updates)[0].astype(point.position.dtype), memory

    def turn(state: _State) -> _State:
        position = state.current.position + state.line.length * state.line.direction
        value, gradient = jax.value_and_grad(lambda flat: value_of(unravel(flat)))(position)
        return _judge(state, _Point(position, value, gradient), propose, optimizer is None, limits)

    return jax.lax.while_loop(lambda state: ~state.done & (state.steps < until), turn, state)


def _judge(state: _State, trial: _Point, propose: Callable, searching: bool, limits: Limits) -> _State:
    """Step to the trial point, or choose another along the line, or give the line up."""
    first = state.steps < 0
    sound = jnp.isfinite(trial.value) & jnp.isfinite(trial.gradient).all()
    if searching:
        acceptable, line = _search(state.current, state.line, trial, sound, _rounding(state.current, limits))
    else:
        acceptable = sound
        line = state.line._replace(length=state.line.length / 2, trials=state.line.trials + 1)
    accepted = jnp.where(first, sound, acceptable)
    lost = ~accepted & (first | (line.trials >= MAX_TRIALS))
    state = select(accepted, _record(state, trial, limits), state._replace(steps=jnp.maximum(state.steps, 0)))

    memory = select(lost, _lbfgs().init(trial.position), state.memory) if searching else state.memory
    direction, memory = propose(state.current, memory)
    line, memory = select(accepted | lost, (_new_line(direction), memory), (line, state.memory))

    # A stall is convergence only if the gradient agrees; otherwise it is a wall, or a tiny learning rate.
    tolerance = jnp.maximum(limits.tolerance, _rounding(state.current, limits))
    gradient = state.current.gradient
    promised = jnp.abs(jnp.sum(gradient * (direction if searching else gradient)))
    earlier = state.history[jnp.maximum(state.steps - jnp.arange(WINDOW + 1), 0)]
    stalled = accepted & (state.steps >= WINDOW) & (jnp.ptp(earlier) <= tolerance)
    stuck = lost & (first | state.restarted | (not searching))
    exact = accepted & (promised <= jnp.finfo(promised.dtype).eps * tolerance)
    converged = (stalled | stuck | exact) & (promised <= 100 * tolerance) & jnp.isfinite(state.current.value)
    done = converged | stuck | (state.steps >= limits.steps)
    restarted = lost | (state.restarted & ~accepted)
    return state._replace(line=line, memory=memory, restarted=restarted, converged=converged, done=done)


def _search(start: _Point, line: _Line, trial: _Point, sound: Array, rounding: Array) -> tuple[Array, _Line]:
    """Whether the trial meets the weak Wolfe conditions, and the next one to make if not."""
    slope, new_slope = jnp.sum(start.gradient * line.direction), jnp.sum(trial.gradient * line.direction)
    rise = trial.value - start.value
    # Where values differ only by rounding, as they soon do in float32, slopes still tell (Hager and Zhang).
    level = (rise <= rounding) & (new_slope <= -0.8 * slope)
    lower = sound & (slope < 0) & ((rise <= DECREASE * line.length * slope) | level)
    acceptable = lower & ((new_slope >= CURVATURE * slope) | (line.trials >= MAX_TRIALS // 2))

    short, long = jnp.where(lower, line.length, line.short), jnp.where(lower, line.long, line.length)
    parabola = -slope * line.length / (2 * (rise - slope * line.length))
    shrink = jnp.where(jnp.isfinite(parabola), jnp.clip(parabola, 0.1, 0.5), 0.1)
    length = jnp.where(jnp.isinf(long), 4 * short, jnp.where(short > 0, (short + long) / 2, shrink * long))
    return acceptable, _Line(line.direction, length, short, long, line.trials + 1)


def _record(state: _State, point: _Point, limits: Limits) -> _State:
    steps = state.steps + 1
    history = jnp.where(jnp.arange(state.history.size) >= steps, point.value, state.history)
    # Of points that tie within rounding the later is nearer the minimum; none may be worse than the start.
    better = point.value <= jnp.minimum(history.min() + _rounding(point, limits), history[0])
    return state._replace(current=point, best=select(better, point, state.best), history=history, steps=steps)


def _new_line(direction: Array) -> _Line:
    one = jnp.ones((), direction.dtype)
    return _Line(direction, one, 0 * one, jnp.inf * one, jnp.int32(0))


def _lbfgs() -> optax.GradientTransformation:
    return optax.scale_by_lbfgs(MEMORY)


def _rounding(point: _Point, limits: Limits) -> Array:
    return 4 * jnp.finfo(point.value.dtype).eps * jnp.maximum(jnp.abs(point.value), limits.magnitude)


def select(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
