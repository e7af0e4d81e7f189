"""L-BFGS with a Wolfe line search, as a state machine: ask for a point with `trial`, report it to `advance`.

The objective stays outside, so a traced loop holds one copy of it, and a loop in NumPy compiles nothing
else. Leading axes of the state are independent problems, each at its own stage of its own line search.
A small problem keeps the whole inverse Hessian, which takes fewer operations than the pairs behind it.
native/lbfgs.h repeats `advance`, and must change with it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jplg._jax.deferred import path_on
from jplg._native import library
from jplg.core.backend import AnyArray, namespace

MEMORY = 40  # Curvature pairs cost little beside a pass over the data.
MOST_DENSE = 24  # The largest problem that keeps a matrix.
WINDOW = 10  # Convergence is judged over this many steps.
MAX_TRIALS = 24  # Trial points along one direction.
DECREASE, CURVATURE = 1e-4, 0.9  # The Wolfe constants.


class Limits(NamedTuple):
    """When to stop. Changing these compiles nothing."""

    steps: Any
    tolerance: Any
    magnitude: Any  # The size of the objective's terms, which sets its rounding error where they cancel.
    window: int = WINDOW
    trials: float = np.inf  # The most evaluations that a step may take on average. A kink needs many.
    dense: bool = True  # Whether a small problem keeps a matrix. Pairs adapt faster to a changing curvature.


class Point(NamedTuple):
    position: AnyArray
    value: AnyArray
    gradient: AnyArray


class _Line(NamedTuple):
    """The next trial is `length` along `direction`. An acceptable length lies between `short` and `long`."""

    direction: AnyArray
    length: AnyArray
    short: AnyArray
    long: AnyArray
    trials: AnyArray


class _Pairs(NamedTuple):
    """Recent changes in position and in gradient, the newest first. Unused rows have no weight."""

    moves: AnyArray
    changes: AnyArray
    weights: AnyArray  # 1 / (move · change)


class Descent(NamedTuple):
    current: Point
    best: Point
    line: _Line
    memory: Any
    recent: AnyArray  # The values after the last few steps, the newest first.
    ceiling: AnyArray  # The value at the start.
    steps: AnyArray  # -1 until the start has been evaluated.
    evaluations: AnyArray
    restarted: AnyArray  # The memory has been cleared since the last step.
    converged: AnyArray
    done: AnyArray


Proposer = Callable[[Point, Any], tuple[AnyArray, Any]]
"""Another optimiser: from a point and its memory to a step and the new memory."""


def begin(position: AnyArray, memory: Any = None, dense: bool = True) -> Descent:
    """The state before any evaluation. `memory` is a proposer's."""
    xp, (*batch, size), dtype = namespace(position), position.shape, position.dtype
    point = Point(position, xp.full(batch, np.inf, dtype), xp.zeros_like(position))
    if memory is None:
        rows = xp.zeros((*batch, size if (dense := dense and size <= MOST_DENSE) else MEMORY, size), dtype)
        memory = rows if dense else _Pairs(rows, rows, rows[..., 0])
    recent, zero = xp.full((*batch, WINDOW + 1), np.inf, dtype), xp.zeros(batch, np.int32)
    line, no = _new_line(point.gradient), zero > 0
    return Descent(point, point, line, memory, recent, point.value, zero - 1, zero, no, no, no)


def trial(state: Descent) -> AnyArray:
    """The position to evaluate next."""
    return state.current.position + state.line.length[..., None] * state.line.direction


def advance(state: Descent, tried: Point, limits: Limits, propose: Proposer | None = None) -> Descent:
    """Step to the trial point, or choose another along the line, or give the line up.

    With `propose` there is no line search: a step is only halved until the objective is finite.
    """
    xp, first, previous = namespace(tried.value), state.steps < 0, state.current
    finite = xp.isfinite(tried.value) & xp.isfinite(tried.gradient).all(-1)
    if propose is None:
        acceptable, line = _search(previous, state.line, tried, finite, _rounding(previous, limits))
    else:
        acceptable = finite
        line = state.line._replace(length=state.line.length / 2, trials=state.line.trials + 1)
    accepted = xp.where(first, finite, acceptable)
    lost = ~accepted & (first | (line.trials >= MAX_TRIALS))
    state = _record(state, tried, accepted, limits)

    gradient = state.current.gradient
    if propose is not None:
        direction, memory = propose(state.current, state.memory)
        memory = select(accepted, memory, state.memory)
    else:
        learn = _learn_pair if isinstance(state.memory, _Pairs) else _learn_matrix
        move, change = state.current.position - previous.position, gradient - previous.gradient
        memory, direction = learn(state.memory, move, change, gradient, forget=lost | first)
    line = select(accepted | lost, _new_line(direction), line)

    # A stall is convergence only if the gradient agrees; otherwise it is a wall, or a tiny learning rate.
    tolerance = xp.maximum(limits.tolerance, _rounding(state.current, limits))
    promised = xp.abs(_dot(gradient, direction if propose is None else gradient))
    stalled = accepted & (xp.ptp(state.recent[..., : limits.window + 1], -1) <= tolerance)
    stuck = lost & (first | state.restarted | (propose is not None))
    exact = accepted & (promised <= np.finfo(promised.dtype).eps * tolerance)
    converged = (stalled | stuck | exact) & (promised <= 100 * tolerance) & xp.isfinite(state.current.value)
    # A diverging optimiser may come to rest on a plateau above the best point.
    converged &= state.current.value <= state.best.value + 100 * tolerance
    laboured = state.evaluations.astype(np.float32) > limits.trials * (state.steps.astype(np.float32) + 20)
    done = converged | stuck | laboured | (state.steps >= limits.steps)
    restarted = lost | (state.restarted & ~accepted)
    return state._replace(line=line, memory=memory, restarted=restarted, converged=converged, done=done)


def stepper(state: Descent, limits: Limits, propose: Proposer | None) -> Callable[[Point], Descent]:
    """A function that advances a batch of known problems by each trial point in turn.

    The kernel takes NumPy's float32 and float64. It writes each state over the one before.
    """
    start = state.current.position
    suits = type(start) is np.ndarray and start.dtype.char in "fd" and start.size and propose is None

    def by_definition(tried: Point) -> Descent:
        nonlocal state
        state = advance(state, tried, limits, propose)
        return state

    if not suits or path_on("cpu") != "native":
        return by_definition
    state, latest = jax.tree.map(np.ndarray.copy, (state, state.current))
    table = np.empty((len(start), 5))  # Each problem's limits.
    table[:, 0], table[:, 1], table[:, 2], table[:, 3], table[:, 4] = limits[:5]
    pairs = MEMORY * isinstance(state.memory, _Pairs)
    memory = state.memory if pairs else [state.memory] * 3  # The kernel reads only the first.
    arrays = *state.current, *state.best, *state.line, *memory, *state[4:], *latest, table
    run = library.bind_lbfgs(arrays, pairs, WINDOW + 1)

    def on_kernel(tried: Point) -> Descent:
        latest.position[...], latest.value[...], latest.gradient[...] = tried
        run()
        return state

    return on_kernel


def select(condition: Any, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`where` for pytrees. The condition's axes are the leading axes of every leaf."""
    if not isinstance(condition, jax.Array) and (count := np.count_nonzero(condition)) in (0, condition.size):
        return chosen if count else otherwise
    xp = namespace(condition, chosen, otherwise)

    def pick(a: Any, b: Any) -> Any:
        return xp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    return jax.tree.map(pick, chosen, otherwise)


def _search(
    start: Point, line: _Line, tried: Point, finite: AnyArray, rounding: AnyArray
) -> tuple[AnyArray, _Line]:
    """Whether the trial meets the weak Wolfe conditions, and the next one to make if not."""
    xp = namespace(tried.value)
    slope, new_slope = _dot(start.gradient, line.direction), _dot(tried.gradient, line.direction)
    rise = tried.value - start.value
    # Where values differ only by rounding, as they soon do in float32, slopes still tell (Hager and Zhang).
    level = (rise <= rounding) & (new_slope <= -0.8 * slope)
    lower = finite & (slope < 0) & ((rise <= DECREASE * line.length * slope) | level)
    acceptable = lower & ((new_slope >= CURVATURE * slope) | (line.trials >= MAX_TRIALS // 2))

    short, long = xp.where(lower, line.length, line.short), xp.where(lower, line.long, line.length)
    parabola = -slope * line.length / (2 * (rise - slope * line.length))
    shrink = xp.where(xp.isfinite(parabola), xp.minimum(xp.maximum(parabola, 0.1), 0.5), 0.1)
    length = xp.where(xp.isinf(long), 4 * short, xp.where(short > 0, (short + long) / 2, shrink * long))
    return acceptable, _Line(line.direction, length, short, long, line.trials + 1)


def _record(state: Descent, point: Point, accepted: AnyArray, limits: Limits) -> Descent:
    xp = namespace(point.value)
    ceiling = xp.where(state.steps < 0, point.value, state.ceiling)
    # Of points that tie within rounding the later is nearer the minimum; none may be worse than the start.
    better = accepted & (point.value <= xp.minimum(state.best.value + _rounding(point, limits), ceiling))
    recent = xp.concatenate([point.value[..., None], state.recent[..., :-1]], -1)
    return state._replace(
        current=select(accepted, point, state.current),
        best=select(better, point, state.best),
        recent=xp.where(accepted[..., None], recent, state.recent),
        ceiling=ceiling,
        steps=xp.maximum(state.steps + accepted.astype(np.int32), 0),
        evaluations=state.evaluations + 1,
    )


def _learn_matrix(
    inverse: AnyArray, move: AnyArray, change: AnyArray, gradient: AnyArray, forget: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """The BFGS update, unless the curvature is not positive; and the next direction. Zero is no knowledge."""
    xp, product = namespace(move), _dot(move, change)
    known = (inverse[..., 0, 0] > 0)[..., None, None]
    start = xp.where(known, inverse, np.eye(move.shape[-1], dtype=move.dtype)[(None,) * product.ndim])
    image = _dot(start, change[..., None, :])
    # BFGS is slow to lengthen steps that are too short, so the whole matrix is then scaled up.
    ratio = (product / _dot(change, image))[..., None, None]
    scale, unit = xp.where(known, xp.maximum(ratio, 1), ratio), (move / product[..., None])[..., None]
    half = unit * ((1 + scale / ratio) / 2 * move[..., None, :] - scale * image[..., None, :])
    updated = scale * start + half + half.mT
    usable = (product > 0) & xp.isfinite(updated.sum((-2, -1)))
    inverse = xp.where(forget[..., None, None], 0, xp.where(usable[..., None, None], updated, inverse))
    scaled = xp.where(
        inverse[..., :1, 0] > 0, _dot(inverse, gradient[..., None, :]), _steepest(gradient) * gradient
    )
    return inverse, -scaled


def _learn_pair(
    pairs: _Pairs, move: AnyArray, change: AnyArray, gradient: AnyArray, forget: AnyArray
) -> tuple[_Pairs, AnyArray]:
    """Likewise, with the latest pair added to the others."""
    xp, weight = namespace(move), 1 / _dot(move, change)
    longer = _Pairs(
        xp.concatenate([move[..., None, :], pairs.moves[..., :-1, :]], -2),
        xp.concatenate([change[..., None, :], pairs.changes[..., :-1, :]], -2),
        xp.concatenate([weight[..., None], pairs.weights[..., :-1]], -1),
    )
    pairs = select(xp.isfinite(weight) & (weight > 0), longer, pairs)
    pairs = pairs._replace(weights=xp.where(forget[..., None], 0, pairs.weights))
    return pairs, _direction(pairs, gradient)


def _steepest(gradient: AnyArray) -> AnyArray:
    """The factor that makes a step of steepest descent at most one unit long."""
    xp = namespace(gradient)
    return 1 / xp.maximum(xp.sqrt(_dot(gradient, gradient)), 1)[..., None]


def _direction(pairs: _Pairs, gradient: AnyArray) -> AnyArray:
    """Nocedal's two-loop recursion."""
    xp = namespace(pairs, gradient)
    count = MEMORY if xp is not np else int(np.count_nonzero(pairs.weights, axis=-1).max())
    rows = (
        xp.moveaxis(pairs.moves, -2, 0),
        xp.moveaxis(pairs.changes, -2, 0),
        xp.moveaxis(pairs.weights, -1, 0),
    )
    moves, changes, weights = (part[:count] for part in rows)

    def peel(vector: Any, row: Any) -> Any:
        move, change, weight = row
        share = weight * _dot(move, vector)
        return vector - share[..., None] * change, share

    def restore(vector: Any, row: Any) -> Any:
        move, change, weight, share = row
        return vector + (share - weight * _dot(change, vector))[..., None] * move, None

    newest, weight = pairs.changes[..., 0, :], pairs.weights[..., :1]
    scale = xp.where(weight > 0, 1 / (weight * _dot(newest, newest)[..., None]), _steepest(gradient))
    if xp is not np:
        vector, shares = jax.lax.scan(peel, gradient, (moves, changes, weights))
        return -jax.lax.scan(restore, scale * vector, (moves, changes, weights, shares), reverse=True)[0]
    vector, peeled = gradient, []
    for row in zip(moves, changes, weights, strict=True):
        vector, share = peel(vector, row)
        peeled.append((*row, share))
    vector = scale * vector
    for kept in reversed(peeled):
        vector, _ = restore(vector, kept)
    return -vector


def _new_line(direction: AnyArray) -> _Line:
    xp, batch = namespace(direction), direction.shape[:-1]
    one = xp.ones(batch, direction.dtype)
    return _Line(direction, one, 0 * one, np.inf * one, xp.zeros(batch, np.int32))


def _rounding(point: Point, limits: Limits) -> AnyArray:
    xp = namespace(point.value)
    return 4 * np.finfo(point.value.dtype).eps * xp.maximum(xp.abs(point.value), limits.magnitude)


def _dot(left: Any, right: Any) -> Any:
    return (left * right).sum(-1)
