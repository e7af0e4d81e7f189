"""A few long series, in depth logarithmic in their length.

Time is cut into chunks, which run side by side from guesses of the beliefs at their starts. How a chunk's end
moves with its start is known exactly, so a prefix scan over the chunks corrects all the guesses at once. The
answer stands only if every chunk ends where the next began; otherwise the steps run in sequence.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jplg.core.factored import factor_frozen
from jplg.inference.fast import passes
from jplg.inference.fast.layouts import in_lanes
from jplg.inference.fast.passes import Given, Plan, State
from jplg.inference.fast.step import Spread, tril

LENGTH = 32
"""The steps in a chunk."""

_ROUNDS = 4
"""Runs of the chunks: one to leave the prior behind, two to correct, and one to check."""


class _Chunk(NamedTuple):
    """What a chunk does with x, the offset from its guessed start.

    It tilts the likelihood by exp(score x - x information x / 2). The offset at its end is
    `transition @ x + shift`, with `excess` added to its covariance.
    """

    transition: Array
    score: Array
    information: Array
    shift: Array
    excess: Array


def _then(a: _Chunk, b: _Chunk) -> _Chunk:
    """Two chunks as one. The excess may be negative, so it has no root."""
    n = a.shift.shape[-2]
    tilt = jnp.eye(n, dtype=a.shift.dtype)[None, None] + a.excess @ b.information
    solved = jnp.linalg.solve(
        tilt, jnp.concatenate([a.transition, a.excess, a.shift + a.excess @ b.score], -1)
    )
    transition, excess, shift = jnp.split(solved, [n, 2 * n], -1)
    return _Chunk(
        b.transition @ transition,
        a.score + transition.mT @ (b.score - b.information @ a.shift),
        a.information + transition.mT @ b.information @ a.transition,
        b.transition @ shift + b.shift,
        b.transition @ excess @ b.transition.mT + b.excess,
    )


def _accumulated(combine: Callable[..., Any], items: PyTree) -> PyTree:
    """The prefix scan along the second axis, as a loop, which is compiled once for all its levels."""
    count = jax.tree.leaves(items)[0].shape[1]
    places = jnp.arange(count)

    def level(items: PyTree, reach: Array) -> tuple[PyTree, None]:
        joined = combine(jax.tree.map(lambda a: a[:, jnp.maximum(places - reach, 0)], items), items)
        return jax.tree.map(
            functools.partial(jnp.where, (places >= reach)[None, :, None, None]), joined, items
        ), None

    return lax.scan(level, items, 2 ** jnp.arange((count - 1).bit_length()))[0]


class _Cut(NamedTuple):
    series: int
    chunks: int

    def apart(self, tree: PyTree) -> PyTree:
        """From a lane for each chunk, to an axis for the series and one for the chunks."""
        return jax.tree.map(
            lambda a: in_lanes(a, self.series * self.chunks).reshape(*self, *a.shape[1:]), tree
        )

    def lanes(self, tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda a: jnp.broadcast_to(a, (*self, *a.shape[2:])).reshape(-1, *a.shape[2:]), tree
        )

    def split(self, a: Array, mode: str = "edge") -> Array:
        if a.shape[1] == 1:
            return a if len(a) == 1 else self.lanes(a[:, None])
        a = jnp.pad(a, [(0, 0), (0, self.chunks * LENGTH - a.shape[1])] + [(0, 0)] * (a.ndim - 2), mode)
        return self.lanes(a.reshape(len(a), self.chunks, LENGTH, *a.shape[2:]))

    def join(self, a: Array, steps: int) -> Array:
        return self.apart(a).reshape(self.series, -1, *a.shape[2:])[:, :steps]


def _after(first: PyTree, rest: PyTree) -> PyTree:
    """Give each chunk what belongs to the one before."""
    return jax.tree.map(lambda a, b: jnp.concatenate([a[:, None], b[:, :-1]], 1), first, rest)


def _tolerance(array: Array) -> float:
    """What rounding may do in the steps of one chunk."""
    return 16 * LENGTH * float(jnp.finfo(array.dtype).eps)


def _solved(
    plan: Plan, given: Given, start: State
) -> tuple[_Cut, Given, State, _Chunk, Array, Bool[Array, ""]]:
    """The chunks, their starts, their summaries and log-likelihoods, and whether the starts are right."""
    cut, n = _Cut(len(start.mean), -(-given.t.shape[1] // LENGTH)), start.root.shape[-1]
    times = jnp.arange(cut.chunks * LENGTH, dtype=jnp.int32)[None]
    chunks = jax.tree.map(cut.split, given._replace(t=times))
    start = in_lanes(start, cut.series)

    def step(carry: PyTree, now: Given) -> tuple[PyTree, None]:
        state, total, (transition, score, information) = carry
        after, [link] = passes.advance(plan, state, now)
        moved, m = link.joint.slope @ transition, len(now.y)  # type: ignore[operator]
        design = link.found.whitener @ moved[:m]
        transition = moved[m:] - link.found.gain @ design
        found = transition, score + design.T @ link.found.residual, information + design.T @ design
        more = after, total + link.found.log_likelihood, found
        return jax.tree.map(functools.partial(jnp.where, (now.t <= now.end)[0]), more, carry), None

    def improve(carry: PyTree, turn: Array) -> tuple[PyTree, None]:
        guess = carry[0]
        mean, root = cut.lanes(guess[:2])
        identity = jnp.broadcast_to(np.eye(n, dtype=root.dtype), root.shape)
        nothing = jnp.zeros_like(mean[:, 0]), (identity, jnp.zeros_like(mean), jnp.zeros_like(root))
        end, total, found = cut.apart(plan.layout.scan(step, (cut.lanes(guess), *nothing), chunks)[0])
        # Each chunk's misfit at its own start. The first has none.
        arrived, cov = _after(start, end), guess.root @ guess.root.mT
        shift, excess = arrived.mean - guess.mean, arrived.root @ arrived.root.mT - cov
        summary = _Chunk(*found, *(jnp.roll(a, -1, 1) for a in (shift, excess)))
        whole = _accumulated(_then, summary)
        more_mean, more_cov = _after((shift[:, 0], excess[:, 0]), whole[3:])
        # Where a state decays without noise, a correction cancels its guess. The next, from zero, does not.
        tolerance, corrected = _tolerance(cov), cov + (more_cov + more_cov.mT) / 2
        new, old = (jnp.diagonal(a, 0, -2, -1)[..., None] for a in (corrected, cov))
        kept, mean = jnp.abs(new) > tolerance * old, guess.mean + more_mean
        mean = jnp.where(kept | (jnp.abs(mean) > tolerance * jnp.abs(guess.mean)), mean, 0)
        spread, valid = factor_frozen(jnp.where(kept & kept.mT, corrected, 0))
        trusted = ((turn > 0) & valid & (times[:, : cut.chunks] > 0))[..., None, None]
        better = arrived._replace(
            mean=jnp.where(trusted, mean, arrived.mean),
            root=jnp.where(trusted, spread.root, arrived.root),
            scale=lax.cummax(arrived.scale, 1),
            status=guess.status,
        )
        # A misfit must be small beside the deviations, and also as the next readings would feel it.
        underflow = float(jnp.finfo(cov.dtype).tiny) / tolerance
        deviation = jnp.sqrt((arrived.root**2).sum(-1, keepdims=True) + underflow / tolerance)
        rounding = tolerance / LENGTH * jnp.abs(arrived.mean)
        felt, beyond = (
            summary.information @ excess,
            jnp.sign(shift) * jnp.maximum(jnp.abs(shift) - rounding, 0),
        )
        fits = [
            jnp.abs(beyond) <= tolerance * deviation,
            jnp.abs(excess) <= tolerance * deviation * deviation.mT,
            beyond.mT @ summary.information @ beyond <= tolerance**2,
            jnp.abs((felt * felt.mT).sum((-2, -1))) <= tolerance**2,
            end.status == 0,
        ]
        return (better, guess, summary, total.sum(1), jnp.stack([fit.all() for fit in fits]).all()), None

    guess = jax.tree.map(lambda a: jnp.broadcast_to(a[:, None], (*cut, *a.shape[1:])), start)
    square, column = jnp.zeros_like(guess.root), jnp.zeros_like(guess.mean)
    blank = (guess, guess, _Chunk(square, column, square, column, square), column[:, 0, 0], jnp.array(False))
    _, guess, summary, total, sound = lax.scan(improve, blank, jnp.arange(_ROUNDS))[0]
    return cut, chunks, cut.lanes(guess), summary, total, sound


def likelihood(plan: Plan, given: Given, start: State) -> tuple[Array, Array]:
    *_, total, sound = _solved(plan, given, start)
    return lax.cond(sound, lambda: (total, start.status), lambda: passes.likelihood(plan, given, start))


def filter_pass(plan: Plan, given: Given, start: State, covariances: bool, ragged: bool) -> PyTree:
    cut, chunks, starts, _, total, sound = _solved(plan, given, start)

    def side_by_side() -> PyTree:
        ends, _, series = passes.filter_pass(plan, chunks, starts, covariances, True)
        place = (jnp.arange(cut.series), in_lanes(given.end, cut.series)[:, 0, 0] // LENGTH)
        series = jax.tree.map(lambda a: cut.join(a, given.t.shape[1]), series)
        return jax.tree.map(lambda a: a[place], cut.apart(ends)), total, series

    def in_sequence() -> PyTree:
        return in_lanes(passes.filter_pass(plan, given, start, covariances, ragged), cut.series)

    # Chunks stop at a trajectory's end, and so cannot give the rows after it.
    return lax.cond(sound & (given.end == given.t.shape[1] - 1).all(), side_by_side, in_sequence)


def _hindsight(cut: _Cut, starts: State, summary: _Chunk) -> tuple[Array, Array, Bool[Array, ""]]:
    """The score and information that the later chunks give each chunk's end, and whether they can be used."""

    def before(later: PyTree, own: PyTree) -> PyTree:
        transition, score, information = own
        return (
            later[0] @ transition,
            score + transition.mT @ later[1],
            information + transition.mT @ later[2] @ transition,
        )

    backwards = _accumulated(before, jax.tree.map(lambda a: a[:, ::-1], summary[:3]))[1:]
    later = _after(jax.tree.map(lambda a: jnp.zeros_like(a[:, 0]), backwards), backwards)
    score, information = cut.lanes(jax.tree.map(lambda a: a[:, ::-1], later))
    # Under a prior that is still vague, information times covariance would be all rounding.
    variance = (cut.lanes(jnp.roll(cut.apart(starts.root), -1, 1)) ** 2).sum(-1)
    felt = jnp.diagonal(information, 0, -2, -1) * variance
    return score, information, (felt <= jnp.finfo(variance.dtype).eps ** -0.25).all()


def smoother_pass(plan: Plan, given: Given, start: State, covariances: bool) -> PyTree:
    cut, chunks, starts, summary, total, sound = _solved(plan, given, start)
    (score, information, usable), steps = _hindsight(cut, starts, summary), given.t.shape[1]

    def beyond(root: Array) -> tuple[Array, Array]:
        """If hindsight leaves so little variance that the difference is mostly rounding, the root is NaN."""
        identity = jnp.eye(root.shape[-1], dtype=root.dtype)[None]
        cov = identity - root.mT @ information @ root
        margin = jnp.linalg.cholesky(cov - float(jnp.finfo(root.dtype).eps) ** 0.5 * identity)
        return root.mT @ score, jnp.where(jnp.isfinite(margin), jnp.linalg.cholesky(cov), jnp.nan)

    chunks = chunks._replace(y=jnp.where((chunks.t < steps)[..., None, None], chunks.y, jnp.nan))
    series = passes.smoother_pass(plan, chunks, starts, covariances, beyond)[2]
    series = jax.tree.map(lambda a: cut.join(a, steps), series)
    finite = jnp.stack([jnp.isfinite(a).all() for a in series.values()]).all()
    return lax.cond(
        sound & usable & finite,
        lambda: (in_lanes(start, cut.series), total, series),
        lambda: in_lanes(passes.smoother_pass(plan, given, start, covariances), cut.series),
    )


def gradient(plan: Plan, given: Given, start: State, weight: Array, moving: list[int]) -> PyTree:
    """As `passes.gradient`."""
    cut, chunks, starts, summary, _, sound = _solved(plan, given, start)
    score, information, usable = _hindsight(cut, starts, summary)
    leaves = jax.tree.leaves(given)

    def side_by_side() -> PyTree:
        ends, _, records = passes.recorded(plan, chunks, starts)
        weights = cut.lanes(weight[:, None])
        by_cov = (score @ score.mT - information) * weights[..., None]
        lower = jax.vmap(lambda a: (tril(a) + tril(a, -1)) / 2)(by_cov)
        by_end = score * weights[..., None], Spread(by_cov @ ends.root, lower)
        found, by_start = passes.backward(plan, chunks, starts, records, weights, by_end, moving)
        found = {
            i: cut.join(a, given.t.shape[1]) if leaves[i].shape[1] > 1 else cut.apart(a).sum(1)
            for i, a in found.items()
        }
        return found, jax.tree.map(lambda a: a[:, 0], cut.apart(by_start))

    return lax.cond(
        sound & usable,
        side_by_side,
        lambda: in_lanes(passes.gradient(plan, given, start, weight, moving), cut.series),
    )
