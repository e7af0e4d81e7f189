"""The likelihood of many trajectories that share a model and a pattern of gaps.

Covariances do not depend on the readings, so they run once. What is left is linear in the data, and several
steps of it fold into one matrix, which the matrix library applies to the whole batch.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jplg._jax.vanishing import change, first_order
from jplg.core.gaussian import Gaussian
from jplg.core.status import Status, first, flag
from jplg.inference.blocks import Blocks, Outcome, Rows, map_blocks
from jplg.inference.linear.forward import Moment, advance, final_status, scan_time
from jplg.inference.linear.system import Problem
from jplg.inference.step import State


class _Gains(NamedTuple):
    """At each step, residual = whitener @ innovation and next mean = predicted mean + gain @ residual."""

    whitener: Float[Array, "T m m"]
    gain: Float[Array, "T n m"]
    log_scale: Float[Array, " T"]
    innovation_root: Float[Array, "T m m"]


def folded_likelihood(rows: Rows, coupled: int) -> Outcome:
    """The log-likelihoods. Without `seen`, the data are taken to be complete, and a gap is a failure."""
    problem: Problem = rows.inputs
    (steps, m), n = problem.y.shape[1:], problem.start.x.mean.shape[1]
    gains, status = _covariance_pass(problem, coupled)
    fold = _fold_length(steps, m + (0 if problem.u is None else problem.u.shape[2]), n)
    # Large blocks, because the library shares only a large product among the cores.
    size = max(1024, 2**23 // problem.y[0].size)
    own = rows.select(lambda p: (p.start.x.mean, p.y, p.u, p.seen, p.lengths), _fold(problem, gains, fold))
    squares, _ = map_blocks(functools.partial(_sum_of_squares, fold=fold), Blocks(size, 16 * size), own)
    each: Problem = rows.structure.unflatten(rows.complete(rows.take()))
    log_scale = jnp.pad(gains.log_scale.cumsum(), (1, 0))[steps if each.lengths is None else each.lengths]
    total = log_scale - squares / 2
    return total, first(each.start.status, status, flag(~jnp.isfinite(total), Status.NOT_FINITE))


def _covariance_pass(problem: Problem, coupled: int) -> tuple[_Gains, Int[Array, "..."]]:
    blank = jnp.zeros_like(problem.y, shape=(1, *problem.y.shape[1:]))
    x = problem.start.x
    start = problem.start._replace(
        x=x._replace(mean=jnp.zeros_like(x.root[..., 0])), status=jnp.zeros(1, jnp.int32)
    )
    seen = jnp.ones_like(blank, bool) if problem.seen is None else problem.seen
    alone = Problem(problem.system._replace(drive=None, offset=None), start, blank, None, seen, None)
    alone = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), alone)

    def step(state: State, now: Moment) -> tuple[State, _Gains]:
        after, result, _ = advance(state, now, coupled)
        after = after._replace(x=Gaussian(state.x.mean, *after.x[1:]))
        return after, _Gains(
            *(a[..., 0] for a in (result.whitener, result.gain, result.log_scale, result.innovation_root))
        )

    state, gains = scan_time(step, alone.start, alone)
    return gains, final_status(state, gains.log_scale.sum())


def _fold_length(steps: int, width: int, n: int) -> int:
    """Folds cost least with data about twice as wide as the state. A divisor of T needs no copy."""
    best = max(1, round(max(2 * n, 16) / width))
    near = [fold for fold in range(best // 2 + 1, 2 * best) if steps % fold == 0]
    return min(near, key=lambda fold: abs(fold - best), default=min(best, steps))


def _fold(problem: Problem, gains: _Gains, fold: int) -> Float[Array, "folds inputs outputs"]:
    """For each fold, the map from (x, its y, its u, 1) to (next x, its residuals), for row vectors."""
    matrix, drive, offset, _ = jax.tree.map(lambda a: a[0], problem.system)
    (steps, n, m), l = gains.gain.shape, 0 if problem.u is None else problem.u.shape[2]
    folds, size = -(-steps // fold), n + fold * (m + l) + (offset is not None)
    basis = jnp.eye(size, dtype=matrix.dtype)

    def by_fold(array: Array | None) -> Any:
        """(T, ...) to (fold, folds, ...). The steps that pad the last fold are zero, and so give zeros."""
        if array is None:
            return None
        array = jnp.broadcast_to(array, (steps, *array.shape[1:]))
        array = jnp.pad(array, [(0, folds * fold - steps)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(folds, fold, *array.shape[1:]).swapaxes(0, 1)

    def step(x: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        matrix, drive, offset, whitener, gain, root, y, u = inputs
        joint = matrix @ x
        joint = joint if drive is None or not l else joint + drive @ u
        joint = joint if offset is None else joint + offset[..., None] * basis[-1]
        residual = whitener @ (root @ y - joint[:, :m])
        return joint[:, m:] + gain @ residual, residual

    y, u = (
        basis[n:][: fold * m].reshape(fold, m, size),
        basis[n + fold * m :][: fold * l].reshape(fold, l, size),
    )
    inputs = (*map(by_fold, (matrix, drive, offset, gains.whitener, gains.gain, gains.innovation_root)), y, u)
    x, residuals = lax.scan(step, jnp.broadcast_to(basis[:n], (folds, n, size)), inputs)
    matrices = jnp.concatenate([x, residuals.swapaxes(0, 1).reshape(folds, fold * m, size)], 1).mT
    # The responses above are to whitened readings. Those to raw readings, of nearly collinear sensors, would
    # be huge and cancel at each step, which squares the condition number.
    by_state, by_reading, by_input = jnp.split(matrices, [n, n + fold * m], 1)
    whiteners = lax.stop_gradient(by_fold(gains.whitener)).swapaxes(0, 1)
    by_reading = (whiteners.mT @ by_reading.reshape(folds, fold, m, -1)).reshape(by_reading.shape)
    return jnp.concatenate([by_state, by_reading, by_input], 1)


def _sum_of_squares(inputs: Any, fold: int) -> Outcome:
    (mean, y, u, seen, lengths), (matrices,) = inputs
    (steps, m), n, folds = y.shape[1:], mean.shape[1], len(matrices)
    count = max(len(a) for a in (mean, y, u, lengths) if a is not None)
    if seen is not None:
        y = jnp.where(seen, y, 0)
    if lengths is not None:
        y = jnp.where(jnp.arange(steps)[:, None] < lengths[:, None, None], y, 0)

    def by_fold(series: Array) -> Array:
        series = jnp.pad(series, [(0, 0), (0, folds * fold - steps), (0, 0)])
        return jnp.broadcast_to(
            series.reshape(len(series), folds, -1), (count, folds, fold * series.shape[2])
        )

    data = [by_fold(series) for series in (y, u) if series is not None]
    ones = jnp.ones((count, matrices.shape[1] - n - sum(a.shape[2] for a in data)), y.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: tuple[Array, Array], inputs: tuple[Any, ...]) -> tuple[tuple[Array, Array], None]:
        (x, squares), (i, matrix, changes) = carry, inputs
        parts = [
            x,
            *(lax.dynamic_index_in_dim(a, i, 1, keepdims=False) for a in lax.stop_gradient(data)),
            ones,
        ]
        joined = lax.stop_gradient(jnp.concatenate(parts, 1))
        # Derivatives go part by part, so that a gradient by the model does not also compute that by the data.
        moved = [change(x), *changes]

        def apply(columns: Array) -> Array:
            blocks = jnp.split(columns, np.cumsum([a.shape[1] for a in moved]))
            return sum(map(first_order, moved, blocks), joined @ columns)

        residuals = apply(matrix[:, n:])
        if lengths is not None:
            residuals = jnp.where(i * fold + jnp.arange(fold * m) // m < lengths[:, None], residuals, 0)
        return (apply(matrix[:, :n]), squares + (residuals**2).sum(1)), None

    start = (jnp.broadcast_to(mean, (count, n)), jnp.zeros(count, y.dtype))
    (_, squares), _ = lax.scan(
        step, start, (jnp.arange(folds), matrices, [change(a.swapaxes(0, 1)) for a in data])
    )
    return squares, jnp.zeros(1, jnp.int32)
