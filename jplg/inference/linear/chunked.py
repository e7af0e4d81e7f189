"""Long series, in parallel over time: chunks of time run as lanes, and a short filter joins them.

Given the state x at its start, a chunk is summed up by the state at its end, N(Φ x + b, Q), and by its
whitened innovations, which are linear in x and reduce to n readings z = Z x + N(0, I). Those are the two
conditionals of one step of a coarser linear model. Filtering that model gives the likelihood and the belief
at the start of each chunk, from which all chunks can be filtered or smoothed at once.

Everything here fails, and gives way to the sequential pass, if a reading is certain given the chunk's start
or a chunk's readings leave some state unseen.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Noise, condition, transform
from jplg.core.lanes import Matrix, Scalar, Vector, matmul, matvec, transpose
from jplg.core.status import Status, first, flag
from jplg.inference.linear import backward, forward
from jplg.inference.linear.forward import Moment, Steps, advance, scan_time, widened
from jplg.inference.linear.system import Problem, System
from jplg.inference.step import State


class _Summary(NamedTuple):
    """Each chunk as a function of the state at its start."""

    transition: Matrix
    end: Gaussian
    design: Matrix
    readings: Vector
    log_likelihood: Scalar  # the part that does not depend on that state
    status: Int[Array, "..."]


class _Cut(NamedTuple):
    """How `steps` steps of `series` series become `chunks` chunks of each, in lanes ordered by chunk."""

    steps: int
    series: int
    chunks: int

    @staticmethod
    def of(problem: Problem) -> "_Cut":
        """Lanes enough to vectorise, and a short coarse model. A divisor of T needs no padding."""
        steps, series = len(problem.y), max(leaf.shape[-1] for leaf in jax.tree.leaves(problem))
        best = max(2, math.isqrt(steps // series) // 2)
        divisors = [count for count in range(best // 2 + 1, 3 * best // 2) if steps % count == 0]
        return _Cut(steps, series, min(divisors, key=lambda count: abs(count - best), default=best))

    @property
    def length(self) -> int:
        return -(-self.steps // self.chunks)

    def split(self, array: Any, padding: Any = None) -> Any:
        """(T, ..., series) to (length, ..., lanes). An array with one row is constant in time."""
        if array is None or len(array) == 1:
            return None if array is None else self.repeat(array)
        widths = [(0, self.chunks * self.length - self.steps)] + [(0, 0)] * (array.ndim - 1)
        array = (
            jnp.pad(array, widths, "edge")
            if padding is None
            else jnp.pad(array, widths, constant_values=padding)
        )
        chunks = array.reshape(self.chunks, self.length, *array.shape[1:])
        return self.as_lanes(chunks)

    def repeat(self, array: Array) -> Array:
        return array if array.shape[-1] == 1 else jnp.tile(array, self.chunks)

    def as_lanes(self, array: Array) -> Array:
        """(chunks, ..., series) to (..., lanes)."""
        array = jnp.moveaxis(jnp.broadcast_to(array, (*array.shape[:-1], self.series)), 0, -2)
        return array.reshape(*array.shape[:-2], self.chunks * self.series)

    def as_steps(self, array: Array) -> Array:
        """(..., lanes) to (chunks, ..., series)."""
        array = jnp.broadcast_to(array, (*array.shape[:-1], self.chunks * self.series))
        return jnp.moveaxis(array.reshape(*array.shape[:-1], self.chunks, self.series), -2, 0)

    def join(self, array: Array) -> Array:
        """(length, ..., lanes) to (T, ..., series)."""
        chunks = self.as_steps(array)
        return chunks.reshape(self.chunks * self.length, *chunks.shape[2:])[: self.steps]


def likelihood_pass(problem: Problem, coupled: int) -> tuple[Scalar, Int[Array, "..."]]:
    _, _, summary, coarse = _reduce(problem, coupled)
    total, status = forward.likelihood_pass(coarse, coupled=0)
    return total + summary.log_likelihood.sum(0), first(status, summary.status.max(0))


def filter_pass(problem: Problem, coupled: int) -> tuple[tuple[Steps, State], Int[Array, "..."]]:
    cut, chunks, summary, coarse = _reduce(problem, coupled)
    chunks, status = _started(cut, chunks, coarse)
    own = jnp.full(cut.series, cut.steps) if problem.lengths is None else problem.lengths
    lengths = cut.as_lanes(own - cut.length * jnp.arange(cut.chunks)[:, None])
    (steps, ends), statuses = forward.filter_pass(chunks._replace(lengths=lengths), coupled)
    last = jax.tree.map(lambda a: cut.as_steps(a)[(own - 1) // cut.length, ..., jnp.arange(cut.series)], ends)
    status = first(status, summary.status.max(0), cut.as_steps(statuses).max(0))
    return (jax.tree.map(cut.join, steps), jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), last)), status


def smoother_pass(
    problem: Problem, coupled: int
) -> tuple[tuple[backward.Posterior, Scalar], Int[Array, "..."]]:
    cut, chunks, summary, coarse = _reduce(problem, coupled)
    chunks, status = _started(cut, chunks, coarse)
    design, readings, sound = jax.tree.map(cut.as_lanes, _later_readings(summary))
    n, seen = len(design), jnp.ones((len(design), 1), bool)
    root = lanes.pad(lanes.eye(n, design), (0, n), (0, n))
    system = System(lanes.join([design, lanes.eye(n, design)], 0), None, None, Noise(root, 0 * root))
    posterior, _, totals, statuses = backward.proper_pass(
        chunks, Moment(jnp.array(0), system, readings, None, seen)
    )
    statuses = cut.as_steps(first(statuses, flag(~sound, Status.SINGULAR)))
    status = first(status, summary.status.max(0), statuses.max(0))
    return (jax.tree.map(cut.join, posterior), cut.as_steps(totals).sum(0)), status


def _reduce(problem: Problem, coupled: int) -> tuple[_Cut, Problem, _Summary, Problem]:
    """The chunks in lanes, their summaries along a leading axis, and the coarse model."""
    cut = _Cut.of(problem)
    x = problem.start.x
    known = Gaussian(*(jnp.zeros_like(part[..., :1]) for part in x))
    start = State(known, None, cut.repeat(problem.start.scale), jnp.zeros(1, jnp.int32))
    y = problem.y if problem.seen is None else jnp.where(problem.seen, problem.y, jnp.nan)
    if problem.lengths is not None:
        y = jnp.where(jnp.arange(cut.steps)[:, None, None] < problem.lengths, y, jnp.nan)
    chunks = Problem(
        jax.tree.map(cut.split, problem.system),
        start,
        cut.split(y, jnp.nan),
        cut.split(problem.u, 0),
        None,
        None,
    )

    def summarise(seen: Array | None) -> _Summary:
        return jax.tree.map(cut.as_steps, _summarise(chunks._replace(seen=seen), coupled))

    if cut.steps % cut.chunks:
        summary = summarise(None)
    else:
        # Chunks without gaps all have the same covariances.
        complete = jnp.ones((*chunks.y.shape[:2], 1), bool)
        summary = lax.cond(jnp.isnan(y).any(), lambda: summarise(None), lambda: summarise(complete))
    return (
        cut,
        chunks,
        summary,
        Problem(
            jax.vmap(_coarse_step)(summary),
            problem.start._replace(scale=jnp.zeros_like(x.mean)),
            summary.readings,
            None,
            jnp.ones((cut.chunks, len(x.mean), 1), bool),
            None,
        ),
    )


def _summarise(chunks: Problem, coupled: int) -> _Summary:
    start, _ = widened(chunks)
    m, n = chunks.y.shape[1], len(start.x.mean)

    def step(carry: tuple[State, Matrix], now: Moment) -> tuple[tuple[State, Matrix], tuple[Array, ...]]:
        state, transition = carry
        after, result, _ = advance(state, now, coupled)
        joint = matmul(now.system.matrix, transition)
        design = matmul(result.whitener, joint[:m])
        return (after, joint[m:] - matmul(result.gain, design)), (design, result.residual, result.log_scale)

    identity = jnp.zeros_like(start.x.root) + lanes.eye(n, start.x.root)
    (end, transition), (design, residual, log_scale) = scan_time(step, (start, identity), chunks)
    design, readings, rest, sound = _compress(
        design.reshape(-1, *design.shape[2:]), residual.reshape(-1, residual.shape[-1])
    )
    # The coarse model will count 2π for each of its n readings.
    log_likelihood = log_scale.sum(0) - rest / 2 + n * math.log(2 * math.pi) / 2
    status = first(forward.final_status(end, log_likelihood), flag(~sound, Status.SINGULAR))
    return _Summary(transition, end.x, design, readings, log_likelihood, status)


def _compress(design: Matrix, readings: Vector) -> tuple[Matrix, Vector, Scalar, Bool[Array, "..."]]:
    """Reduce many unit-noise readings of n states to n, by Gram-Schmidt.

    Returns:
        The new design and readings, the sum of squares that is left over, and whether the design was of
        full rank or zero. Only then are the derivatives complete.
    """
    columns = transpose(design)
    smallest = jnp.finfo(design.dtype).eps ** (2 / 3) * (columns**2).sum(1)

    def project(carry: tuple[Matrix, Vector], j: Array) -> tuple[tuple[Matrix, Vector], tuple[Array, ...]]:
        columns, readings = carry
        square = matvec(columns[j][None], columns[j])[0]
        clear = square > smallest[j]
        unit = columns[j] * jnp.where(clear, lax.rsqrt(jnp.where(clear, square, 1)), 0)
        row, reading = matvec(columns, unit), matvec(readings[None], unit)[0]
        return (columns - row[:, None] * unit, readings - reading * unit), (row, reading, clear)

    (_, rest), (design, readings, clear) = lax.scan(project, (columns, readings), jnp.arange(len(columns)))
    return design, readings, matvec(rest[None], rest)[0], clear.all(0) | (smallest == 0).all(0)


def _coarse_step(summary: _Summary) -> System:
    n, end = len(summary.transition), summary.end
    root = lanes.pad(lanes.eye(n, end.root), (0, n), (0, n)) + lanes.pad(
        lax.stop_gradient(end.root), (n, 0), (n, 0)
    )
    noise = Noise(root, lanes.pad(change(end.cov), (n, 0), (n, 0)))
    offset = jnp.concatenate([jnp.zeros_like(end.mean), end.mean])
    return System(lanes.join([summary.design, summary.transition], 0), None, offset, noise)


def _started(cut: _Cut, chunks: Problem, coarse: Problem) -> tuple[Problem, Int[Array, "..."]]:
    """The chunks, each from the belief that the earlier ones leave."""
    (steps, _), status = forward.filter_pass(coarse, coupled=0)
    return chunks._replace(start=chunks.start._replace(x=jax.tree.map(cut.as_lanes, steps.before))), status


def _later_readings(summary: _Summary) -> tuple[Array, ...]:
    """For each chunk, all later chunks as n unit-noise readings of the state at its end."""

    def step(
        later: tuple[Matrix, Vector], chunk: _Summary
    ) -> tuple[tuple[Matrix, Vector], tuple[Array, ...]]:
        design, readings = later
        predicted, identity = transform(design, chunk.end), lanes.eye(len(design), design)
        result = condition(
            predicted,
            Noise(identity, 0 * identity),
            readings - predicted.mean,
            jnp.ones((len(design), 1), bool),
            0,
        )
        rows = lanes.join([chunk.design, matmul(result.whitener, matmul(design, chunk.transition))], 0)
        design_before, readings_before, _, sound = _compress(
            rows, jnp.concatenate([chunk.readings, result.residual])
        )
        return (design_before, readings_before), (design, readings, sound)

    nothing = (jnp.zeros_like(summary.design[0]), jnp.zeros_like(summary.readings[0]))
    return lax.scan(step, nothing, summary, reverse=True)[1]
