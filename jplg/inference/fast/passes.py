"""The passes over time on an accelerator: likelihood, gradient, filter and smoother."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jplg.core import rounding
from jplg.core.status import Status, first, flag
from jplg.inference.fast.layouts import Earlier, Layout, in_lanes, lanes_of
from jplg.inference.fast.step import (
    Image,
    Matrix,
    Rotated,
    Spread,
    condition,
    derivative,
    diagonal,
    padded,
    standard_riders,
    symmetric,
    tril,
)
from jplg.inference.schemes.base import RESOLUTION


class Given(NamedTuple):
    """The model and the data. Outside a step, each array has lanes and time before its own axes.

    Attributes:
        law: The model's arrays, for the plan's `stages`.
        y: The readings, a column for each trajectory in the lane.
        seen: Which there are, unless that is to be read from `y`.
        end: For each column, the last step that counts.
        readout: A PLG's matrix, offset and covariance, if the filter is to report its predictive state.
    """

    law: PyTree
    y: Array
    u: Array | None
    seen: Array | None
    t: Array
    end: Array
    readout: tuple[Array, Array, Array] | None = None

    def readings(self, count: int | None = None) -> tuple[Array, Array]:
        """The first `count` readings, and which of them there are."""
        return self.y[:count], (~jnp.isnan(self.y[:, 0]) if self.seen is None else self.seen)[:count]


class Stage(NamedTuple):
    """Part of a step. Its image has rows for the readings, if it gives them, and then for the new state."""

    image: Callable[[Matrix, Spread], Image]
    noise: Spread


class Plan(NamedTuple):
    """What is static: the layout, and how a step's arrays make its stages."""

    layout: Layout
    stages: Callable[[Given], list[Stage]]
    nonlinear: bool = False


class State(NamedTuple):
    """What a filter carries. `scale` is the largest deviation that each channel's innovation has had."""

    mean: Array
    root: Array
    scale: Array
    status: Array


class Link(NamedTuple):
    """One stage as it was run."""

    mean: Matrix
    root: Matrix
    joint: Image
    noise: Spread
    found: Rotated


def advance(plan: Plan, state: State, now: Given, riders: Any = None) -> tuple[State, list[Link]]:
    """One step. `riders(stages, mean, root, joint, noise)` gives the riders of each stage."""
    mean, root, scale, status = state._replace(root=tril(state.root))
    n, stages, links = len(mean), plan.stages(now), []
    certain = swamped = jnp.array(False)
    for image, noise in stages:
        joint = image(mean, Spread(root))
        y, seen = now.readings(len(joint.root) - n)
        found = condition(
            plan.layout, n, joint, noise, y, seen, riders and riders(len(stages), mean, root, joint, noise)
        )
        links.append(Link(mean, root, joint, noise, found))
        mean, root = found.mean[:n], found.root[:n, :n]
        if m := len(y):
            whole, deviation = jnp.where(seen, jnp.abs(found.lower).sum(1), 0), diagonal(found.lower)
            scale = jnp.maximum(scale, whole - jnp.abs(noise.root[:m, :m]).sum(1))
            # The rounding of a nonlinear sensor is that of its own value.
            whole = jnp.maximum(whole, jnp.abs(joint.mean[:m, 0])) if plan.nonlinear else whole
            tiny = deviation <= RESOLUTION * jnp.finfo(root.dtype).eps * jnp.maximum(scale, whole)
            certain = (seen & tiny & (diagonal(noise.root)[:m] == 0)).any()
        if rounding.is_checked(root):
            swamped |= _swamped(links[-1], seen, scale, plan.nonlinear, stores=riders is not None)
    finite = jnp.isfinite(links[0].found.log_likelihood + mean.sum(0) + root.sum())
    failure = first(
        flag(certain, Status.SINGULAR), flag(~finite, Status.NOT_FINITE), flag(swamped, Status.ROUNDING)
    )
    return State(mean, root, scale, first(status, jnp.where(now.t <= now.end, failure, 0))), links


def _swamped(link: Link, seen: Array, scale: Array, nonlinear: bool, stores: bool) -> Array:
    """For each column, whether rounding swamps a stage's noise or its move.

    A step that `stores` a series takes several kernels. If this test read the old state in one, while another
    overwrote it, each entry would take a copy. So what it needs of the old state is worked out first.
    """
    (mean, root, joint, noise, found), m, n = link, len(seen), len(link.mean)
    swamped = jnp.array(False)
    if m:
        size = jnp.maximum(jnp.abs(joint.mean[:m]), scale[:, None])
        if joint.size is not None:
            size = jnp.maximum(size, joint.size[:m])
        swamped = (seen[:, None] & rounding.swamps_noise(size, diagonal(found.lower)[:, None])).any(0)
    if len(noise.root) == m:
        return swamped
    after = found.mean[:n]
    drifts = after != mean if nonlinear else joint.mean[m:] != mean
    needed = jnp.abs(mean), after - mean, drifts, _variances(root), swamped, found.root[:n, :n]
    size, move, drifts, variance, swamped, root = lax.optimization_barrier(needed) if stores else needed
    lost = rounding.swamps_move(size, move, variance, _variances(root), _variances(noise.root[m:]), drifts)
    return swamped | lost.any(0)


def _variances(root: Matrix) -> Matrix:
    return (root * root).sum(1, keepdims=True)


def forward(
    plan: Plan, given: Given, start: State, riders: Any = None, record: Any = None, ragged: bool = False
) -> tuple[State, Float[Array, "lanes columns"], PyTree]:
    """The last state, the log-likelihood, and what `record(state, links, now)` keeps of each step.

    If `ragged`, the last state is the one after each trajectory's own end.
    """

    def step(carry: tuple[State, State | None, Array, Array], now: Given) -> tuple[PyTree, PyTree]:
        state, last, total, lost = carry
        (after, links), live = advance(plan, state, now, riders), now.t <= now.end
        last = last and jax.tree.map(functools.partial(jnp.where, live.all()), after, last)
        # Kahan's summation: a plain total in float32 is thousands of nats out after a million steps.
        term = jnp.where(live, links[0].found.log_likelihood, 0) - lost
        larger = total + term
        return (after, last, larger, (larger - total) - term), record and record(after, links, now)

    zero = jnp.zeros(start.status.shape, start.mean.dtype)
    (state, last, total, _), records = plan.layout.scan(
        step, (start, start if ragged else None, zero, zero), given
    )
    return last or state, total, records


def recorded(plan: Plan, given: Given, start: State) -> tuple[State, Array, PyTree]:
    """The forward pass of a gradient.

    The rotations are kept, and not found again: at a singular covariance, rounding decides them.
    """

    def record(after: State, links: list[Link], now: Given) -> PyTree:
        n = len(after.mean)
        kept = [(f.mean[:n], f.root[:, :n], f.gain, f.whitener, f.residual) for *_, f in links]
        return _finished([[part if part.size else None for part in parts] for parts in kept])

    def riders(stages: int, mean: Matrix, root: Matrix, joint: Image, noise: Spread) -> Any:
        return standard_riders(joint, joint.root.shape[1])

    return forward(plan, given, start, riders, record)


def _earlier(start: State, records: PyTree) -> PyTree:
    """What `_before` needs. A step records its new state, since recording the old one takes copies."""
    return (start.mean[:, None], start.root[:, None]), Earlier(records, jnp.ones((1, 1), bool))


def _before(start: tuple[Matrix, Matrix], earlier: Earlier) -> tuple[Matrix, Matrix]:
    """The mean and root that a step began with. A record's last stage begins with those that it made."""
    (mean, root, *_), n, is_first = earlier.arrays[-1], len(start[0]), earlier.is_first
    return jnp.where(is_first, start[0], mean[:n]), jnp.where(is_first, tril(start[1]), root[:n, :n])


def backward(
    plan: Plan,
    given: Given,
    start: State,
    records: PyTree,
    weight: Array,
    later: tuple[Array, Spread],
    moving: list[int],
) -> tuple[dict[int, Array], tuple[Array, Spread]]:
    """Each lane's gradient of `weight` times the log-likelihood.

    Args:
        later: The derivatives by the last mean and spread, the slack's by its lower triangle.
        moving: The places among the leaves of `given` of the arrays to differentiate by.

    Returns:
        The derivatives by those arrays, and by the first mean and spread.
    """
    leaves, structure = jax.tree.flatten(given)
    constant = [i for i in moving if leaves[i].shape[1] == 1]

    def step(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        ((by_mean, by_spread), sums), (now, links, earlier, weight) = carry, row
        by_spread = by_spread._replace(slack=tril(by_spread.slack))
        # A trajectory that has ended or failed adds nothing, even where its numbers are NaN.
        live, arrays = now.t <= now.end, jax.tree.leaves(now)
        counted = functools.partial(jnp.where, live[None])
        # The step's kernels all read this and one overwrites it, which would take a copy of each entry.
        by_mean = lax.optimization_barrier(counted(by_mean, 0))
        found = {i: jnp.zeros_like(arrays[i]) for i in moving}
        for stage, (_, rotated, gain, whitener, residual) in reversed(list(enumerate(links))):
            mean, root = links[stage - 1][:2] if stage else _before(*earlier)
            root = root[: len(mean)]
            if stage:
                gain, whitener, residual = rotated[:, :0], rotated[:0, :0], mean[:0]
            held = Rotated(mean, rotated, gain, whitener, whitener, counted(residual, 0), weight)

            def moved(
                own: dict[int, Array], mean: Matrix, spread: Spread, i: int = stage, held: Rotated = held
            ) -> Any:
                at = structure.unflatten([own.get(place, leaf) for place, leaf in enumerate(arrays)])  # type: ignore[attr-defined]
                image, noise = plan.stages(at._replace(u=None if at.u is None else counted(at.u, 0)))[i]
                return derivative(
                    held,
                    image(mean, Spread(spread.root, symmetric(spread.slack))),
                    noise,
                    *at.readings(len(held.residual)),
                )

            own = {i: arrays[i] for i in moving}
            _, pull = jax.vjp(moved, own, counted(mean, 0), Spread(root, np.zeros(root.shape, root.dtype)))
            more, by_mean, by_spread = pull((by_mean, by_spread, jnp.where(live, weight, 0)))
            found = jax.tree.map(jnp.add, found, more)
        found, by_state = jax.tree.map(lambda a: jnp.where(live.any(), a, 0), (found, (by_mean, by_spread)))
        return (by_state, {i: sums[i] + found.pop(i) for i in constant}), found

    lanes = lanes_of(given, weight, later)
    sums = {i: jnp.zeros_like(leaves[i][:, 0]) for i in constant}
    carry, row = (
        in_lanes((later, sums), lanes),
        (given, records, _earlier(start, records), weight[:, None]),
    )
    (by_start, sums), series = plan.layout.scan(step, carry, row, reverse=True)
    return plan.layout.arrays(series, given.t.shape[1]) | {i: a[:, None] for i, a in sums.items()}, by_start


def likelihood(plan: Plan, given: Given, start: State) -> tuple[Array, Array]:
    """The log-likelihood and the status."""
    last, total, _ = forward(plan, given, start)
    return total, last.status


def gradient(plan: Plan, given: Given, start: State, weight: Array, moving: list[int]) -> PyTree:
    """Both passes. They do not look for failure: `given.end` must be -1 for a trajectory that fails."""
    last, _, records = recorded(plan, given, start)
    unread = jnp.zeros_like(last.mean), Spread(*[jnp.zeros_like(last.root)] * 2)
    return backward(plan, given, start, records, weight, unread, moving)


def _square(root: Matrix) -> Matrix:
    return root @ root.T


def _finished(series: PyTree) -> PyTree:
    """Otherwise the kernel that stores a series works it out again, from copies of the old state."""
    return jax.tree.map(lax.optimization_barrier, series)


def filter_pass(
    plan: Plan, given: Given, start: State, covariances: bool, ragged: bool
) -> tuple[State, Array, dict[str, Array]]:
    """The state after each trajectory's end, the log-likelihood, and the series of `Filtered` by name."""

    def riders(stages: int, mean: Matrix, root: Matrix, joint: Image, noise: Spread) -> Any:
        """Where one rotation also advances, the present state rides along and comes out filtered."""
        return (mean, root, root[:, :0]) if stages == 1 and given.readout is None else None

    def record(after: State, links: list[Link], now: Given) -> dict[str, Array]:
        (mean, root, joint, noise, found), (y, seen) = links[0], now.readings()
        n, m = len(mean), len(y)
        if now.readout is None:
            filtered = links[1][:2] if len(links) > 1 else (found.mean[n:], found.root[n:])
            moments = [(x, _square(spread)) for x, spread in ((mean, root), filtered)]
        else:
            matrix, offset, cov = now.readout
            pairs = ((mean, root), after[:2])
            moments = [(matrix @ x + offset[:, None], _square(matrix @ spread) + cov) for x, spread in pairs]
        score = jnp.where(after.status == 0, found.log_likelihood, -jnp.inf)
        series = {
            "predicted_mean": moments[0][0],
            "mean": moments[1][0],
            "observation_mean": joint.mean[:m],
            "standardized_residual": jnp.where(seen[:, None], found.residual, jnp.nan),
            "step_log_likelihood": jnp.where(now.t <= now.end, score, 0),
        }
        reading_cov = _square(joint.root[:m]) + _square(noise.root[:m])
        covs = {"_predicted_cov": moments[0][1], "_cov": moments[1][1], "_observation_cov": reading_cov}
        return _finished(series | covs if covariances else series)

    last, total, records = forward(plan, given, start, riders, record, ragged)
    return last, total, plan.layout.arrays(records, given.t.shape[1])


def smoother_pass(
    plan: Plan, given: Given, start: State, covariances: bool, beyond: Any = None
) -> tuple[State, Array, dict[str, Array]]:
    """As `filter_pass`, for `Smoothed`.

    Write the state as `mean + root @ z`. The rotations express z and the readings by the next z and by noise
    that no later reading sees, so the backward pass needs only the smoothed distribution of z.
    If there are readings after these, `beyond(root)` gives the mean and root of the last z.
    """
    n, m = start.root.shape[-1], given.y.shape[2]

    def riders(stages: int, mean: Matrix, root: Matrix, joint: Image, noise: Spread) -> Any:
        rows = len(joint.root) - n
        pairs = zip(standard_riders(joint, n), (joint.mean, joint.root, noise.root), strict=True)
        return [jnp.vstack([padded(z, n, y.shape[1]), y[:rows]]) for z, y in pairs]

    def record(after: State, links: list[Link], now: Given) -> PyTree:
        return [link.found[:2] for link in links]

    def step(later: tuple[Matrix, Matrix], row: PyTree) -> tuple[PyTree, PyTree]:
        (stages, earlier), (z_mean, z_root) = row, later
        (mean, root), z_root = _before(*earlier), tril(z_root)
        following = stages[-1][1][:n, :n] @ z_root
        for means, roots in reversed(stages):
            z_mean = means[n:] + roots[n:, :n] @ z_mean[:n]
            z_root = jnp.hstack([roots[n:, :n] @ z_root[:n], roots[n:, n:]])
        series = {"mean": mean + root @ z_mean[:n], "observation_mean": z_mean[n:]}
        if not covariances:
            return (z_mean[:n], later[1]), _finished(series)
        spread, lower = root @ z_root[:n], plan.layout.rotate(np.zeros((n, n), root.dtype), z_root[:n])
        covs = {"_cov": _square(spread), "_observation_cov": _square(z_root[n : n + m])}
        lag = {"_lag_one_cov": following @ spread[:, :n].T}
        return (z_mean[:n], lower[:, :n]), _finished(series | covs | lag)

    last, total, records = forward(plan, given, start, riders, record)
    unread = jnp.zeros_like(last.mean), jnp.broadcast_to(np.eye(n, dtype=total.dtype), last.root.shape)
    later = unread if beyond is None else beyond(last.root)
    _, series = plan.layout.scan(step, later, (records, _earlier(start, records)), reverse=True)
    return last, total, plan.layout.arrays(series, given.t.shape[1])
