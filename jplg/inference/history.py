"""What a Gaussian belief remembers of earlier steps: each state's distribution given the next one.

Readings of the present change none of those, so they cost nothing here. An advance adds one. Following them
back gives an earlier state, as the Rauch-Tung-Striebel smoother does. A late reading conditions each in turn,
and becomes a reading of the next state, until it is one of the present.

Each state is measured as the step from an anchor, which was its prediction. Where process and sensor noise
are correlated, it is followed by the noise of its step's first reading. The functions work in lanes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jplg._jax import loops
from jplg._jax.vanishing import change
from jplg.core import diffuse, lanes
from jplg.core.backend import unless_idle
from jplg.core.gaussian import Gaussian, Noise, add_noise, transform, triangularized, with_noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.core.regression import regressed, spent
from jplg.inference.batch import Batched, choose, widen


class Link(NamedTuple):
    """A state is `map @ (next state, 1)`, plus noise of this root and slack, plus any diffuse directions."""

    map: Float[Array, "..."]
    root: Float[Array, "..."]
    slack: Float[Array, "..."]
    directions: Float[Array, "..."] | None


class History(NamedTuple):
    """The anchors of the present and earlier steps, their links, and which had a reading. Newest first."""

    anchors: Float[Array, "..."]
    links: Link
    observed: Bool[Array, "..."]

    def batched(self) -> Any:
        """With its batch axes first, as `Batched` arrays."""
        return jax.tree.map(lambda a: Batched(a, a.ndim + 1 - self.observed.ndim), self)


class Estimate(NamedTuple):
    """A Gaussian, and the columns that span its directions of infinite variance."""

    x: Gaussian
    directions: Matrix | None


class Late(NamedTuple):
    """Readings, as the fact that `map @ (state, 1) + noise` is zero in the rows that are `seen`."""

    map: Matrix
    noise: Noise
    seen: Mask


def from_anchor(geometry: Geometry, anchor: Vector, state: Estimate) -> Estimate:
    """A belief about a point, as one about the step to it."""
    x, step = state.x, geometry.minus(state.x.mean, anchor)
    if geometry.rotations:
        x = transform(geometry.turn(step, inverse=True), x._replace(mean=step))
    return state._replace(x=x._replace(mean=step))


def at_anchor(geometry: Geometry, anchor: Vector, step: Gaussian) -> Gaussian:
    """Undo `from_anchor`."""
    x = transform(geometry.turn(step.mean), step) if geometry.rotations else step
    return triangularized(x)._replace(mean=geometry.plus(anchor, step.mean))


def anchor_at(history: History, age: Int[Array, "..."]) -> Vector:
    places = jnp.arange(len(history.anchors), dtype=jnp.int32)[:, None, None]
    return jnp.where(places == age[None, None], history.anchors, 0).sum(0)


def link(pair: Estimate, size: int) -> Link:
    """From the joint distribution of the next state's error, which has `size` rows, and of this state."""
    (mean, root, _), rows = pair.x, len(pair.x.root)
    rest = lanes.join([lanes.pad(-lanes.eye(size, root), (0, rows - size)), mean[:, None]], 1)
    return _conditioned(pair, rest, jnp.ones((size, 1), bool))[1]


def earlier(links: Link, present: Estimate, age: Int[Array, "..."]) -> Estimate:
    """The step from its anchor of the state `age` steps ago."""
    rows, size = links.map.shape[1], len(present.x.root)

    def back(later: Estimate, link: Link) -> tuple[Estimate, Link]:
        gain, x = link.map[:, :size], later.x.rows(slice(size))
        x = add_noise(transform(gain, x), Noise(link.root, link.slack))
        x = x._replace(mean=x.mean + link.map[:, size])
        if later.directions is None or link.directions is None:
            return Estimate(x, None), link
        carried, own = lax.stop_gradient((diffuse.carry(gain, later.directions[:size]), link.directions))
        return Estimate(
            x, unless_idle(jnp.any(own), diffuse.union, lambda a, _: a, *widen((carried, own), later))
        ), link

    room, (mean, root, slack), directions = (0, rows - size), triangularized(present.x), present.directions
    x = Gaussian(
        lanes.pad(mean[:, None], room)[:, 0], lanes.pad(root, room, room), lanes.pad(slack, room, room)
    )
    return _within(
        age, back, Estimate(x, None if directions is None else lanes.pad(directions, room)), links
    )[0]


def to_present(links: Link, late: Late, age: Int[Array, "..."]) -> tuple[Late, Link]:
    """Readings of the state `age` steps ago as readings of the present, and the links given them."""
    rows, size = links.map.shape[1], links.map.shape[2] - 1

    def onward(late: Late, link: Link) -> tuple[Late, Link]:
        both = lanes.join([late.map[:, :rows], lanes.eye(rows, link.root)], 0)
        x = with_noise(transform(both, Gaussian(link.map[:, size], link.root, link.slack)), late.noise)
        product = lanes.matmul if link.directions is None else diffuse.carry
        rest = product(both, link.map) + lanes.pad(late.map[:, rows:], (0, rows), (size, 0))
        directions = None if link.directions is None else diffuse.carry(both, link.directions)
        (slope, noise, seen), link = _conditioned(Estimate(x, directions), rest, late.seen)
        slope = lanes.join([lanes.pad(slope[:, :size], columns=(0, rows - size)), slope[:, size:]], 1)
        return Late(slope, noise, seen), link

    return _within(age, onward, late, links, reverse=True)


def _conditioned(joint: Estimate, rest: Matrix, known: Mask) -> tuple[Late, Link]:
    """Variables are their errors plus `rest @ (next state, 1)`, and some of the first are zero.

    Gives what that says of the next state, and the link of the other variables.
    """
    x, directions, m = joint.x._replace(mean=jnp.zeros_like(joint.x.mean)), joint.directions, len(known)
    if directions is not None:
        x, directions, known, rest = spent(x, directions, known, rest)
    after, left = regressed(x, known, rest)
    return (
        Late(rest[:m], _as_noise(x.rows(slice(m))), known),
        Link(
            after[m:], *_as_noise(left.rows(slice(m, None))), None if directions is None else directions[m:]
        ),
    )


def _as_noise(x: Gaussian) -> Noise:
    return Noise(triangularized(lax.stop_gradient(x)).root, change(x.cov))


def _within(
    age: Array, step: Callable, carry: PyTree, links: Link, reverse: bool = False
) -> tuple[Any, Link]:
    """Scan the links that are newer than `age`."""

    def some(carry: PyTree, row: tuple[Link, Array]) -> tuple[PyTree, Link]:
        given, active = (carry, row[0]), row[1] < age
        return lax.cond(active.any(), lambda: choose(active, step(*given), given), lambda: given)

    carry, links = widen((carry, links), (carry, links, age))
    return loops.scan(some, carry, (links, jnp.arange(len(links.map), dtype=jnp.int32)), reverse=reverse)


def moved(geometry: Geometry, history: History, before: Estimate, mean: Vector, new: Noise | None) -> History:
    """For a present with a new mean, or covariance too. Earlier states keep their correlations with it."""
    first, size = jax.tree.map(lambda a: a[0], history.links), len(before.x.root)
    step = geometry.minus(before.x.mean, history.anchors[0])
    gain = first.map[:, :size]
    centre = lanes.matvec(gain, step) + first.map[:, size]
    gain = lanes.matmul(gain, geometry.turn(step, inverse=True)) if geometry.rotations else gain
    if new is None:
        first = first._replace(map=lanes.join([gain, centre[:, None]], 1))
    else:
        x, rows = transform(gain, before.x._replace(mean=step)), len(gain)
        root = lanes.join([lanes.pad(new.root, columns=(0, rows)), lanes.join([x.root, first.root], 1)], 0)
        slack = lanes.pad(new.slack, (0, rows), (0, rows)) + lanes.pad(
            x.slack + first.slack, (size, 0), (size, 0)
        )
        pair = Gaussian(lanes.pad(centre[:, None], (size, 0))[:, 0], root, slack)
        directions = first.directions
        if before.directions is not None:
            directions = diffuse.union(*widen((diffuse.carry(gain, before.directions), directions), history))
        first = link(Estimate(pair, None), size)._replace(directions=directions)
    history = widen(history, (history, mean, first))
    links = jax.tree.map(lambda a, b: a.at[0].set(b), history.links, first)
    return History(history.anchors.at[0].set(mean), links, history.observed)
