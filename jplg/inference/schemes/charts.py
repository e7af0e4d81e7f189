"""Gaussian beliefs about rotations.

A belief's mean is a point, and its covariance is that of the step from there. A method sees only steps from
fixed anchors, and so needs to know nothing of rotations. Without rotations, nothing here changes anything.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jplg._jax.tracing import Traced, trace
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, transform, triangularized
from jplg.core.geometry import Geometry
from jplg.core.lanes import Matrix, Vector
from jplg.inference.schemes.base import Posterior
from jplg.inference.schemes.conditional import Conditional
from jplg.methods.extended import Extended


class AtAnchors(Extended):
    """`Extended`, for a filter that linearises only at its anchors. Steps then count only to first order."""


def charted(
    function: Traced, geometry: Geometry, dim: int, x: Any, inputs: PyTree, moves: bool, rule: Any = None
) -> tuple[Traced, Any, PyTree]:
    """A function of a point, and of any noise after it, as a function of the step from an anchor.

    Its inputs become `(inputs, anchors)`. If it `moves` the state, it gives the step from a second anchor.
    Also gives the shapes of its argument and inputs.
    """
    size = dim - len(geometry.rotations)

    def call(step: Any, given: Any) -> Any:
        inputs, anchors = given
        if isinstance(rule, AtAnchors):
            value = function(jnp.concatenate([geometry.near(anchors[0], step[:size]), step[size:]]), inputs)
            return geometry.from_near(value, anchors[1]) if moves else value
        value = function(jnp.concatenate([geometry.plus(anchors[0], step[:size]), step[size:]]), inputs)
        return _unwrapped(geometry, geometry.minus(value, anchors[1]), step) if moves else value

    step, anchor = (jax.ShapeDtypeStruct((n,), x.dtype) for n in (x.shape[0] - dim + size, dim))
    inputs = (inputs, (anchor, anchor))
    return trace("a function", call, step, inputs), step, inputs


def _unwrapped(geometry: Geometry, after: Any, before: Any) -> Any:
    """Give back to each rotation vector the whole turns that it had before the dynamics.

    An unknown heading puts points over half a turn away. Wrapped, they would make it seem well known.
    """
    for start in (at - k for k, at in enumerate(geometry.rotations)):
        new, old = after[start : start + 3], before[start : start + 3]
        new_angle, old_angle = (jnp.sqrt(jnp.maximum((a * a).sum(), 1e-12)) for a in (new, old))
        axis = jnp.where(new_angle > 1e-3, new / new_angle, old / old_angle)
        angle, wanted = (axis * new).sum(), jnp.where((axis * old).sum() < 0, -old_angle, old_angle)
        turns = 2 * math.pi * jnp.round((wanted - angle) / (2 * math.pi))
        # Dynamics that shrink or reset a rotation have no such turns.
        follows = (old_angle > 2) & (jnp.abs(angle + turns - wanted) < 1)
        new = new + jnp.where(follows, turns, 0) * axis
        after = jnp.concatenate([after[:start], new, after[start + 3 :]])
    return after


def split(geometry: Geometry, x: Gaussian) -> tuple[Any, Gaussian]:
    """The anchor of a belief, and the Gaussian of the step from there."""
    if not geometry.rotations:
        return None, x
    anchor, step = geometry.split(x.mean)
    return anchor, x._replace(mean=step)


def join(geometry: Geometry, anchor: Any, step: Gaussian) -> tuple[Gaussian, Matrix | None]:
    """Undo `split`. Also gives the matrix that turned the covariance into the new mean's frame."""
    if anchor is None:
        return step, None
    turn = geometry.turn(step.mean)
    return transform(turn, step)._replace(mean=geometry.plus(anchor, step.mean)), turn


def at_anchor(geometry: Geometry, anchor: Vector, step: Gaussian) -> Gaussian:
    """The belief about a point, from that about the whole step to it from an anchor."""
    x = transform(geometry.turn(step.mean), step) if geometry.rotations else step
    return triangularized(x)._replace(mean=geometry.wrap(geometry.plus(anchor, step.mean)))


def anchored(law: Conditional, anchor: Any, target: Any = None) -> Conditional:
    """The law of a step from `anchor`. A transition gives the step from `target`."""
    if anchor is None:
        return law
    return dataclasses.replace(law, inputs=(law.inputs, (anchor, anchor if target is None else target)))


def destination(geometry: Geometry, transition: Conditional, anchor: Any, step: Vector) -> Any:
    """The anchor of the point that the transition leads to, without noise."""
    if anchor is None:
        return None
    moved = transition.unanchored_at(geometry.merge(anchor, step))
    return geometry.split(geometry.same_sign(moved, anchor))[0]


def join_posterior(geometry: Geometry, anchors: Any, posterior: Posterior) -> Posterior:
    """`join` for every step of a smoothed trajectory."""
    if anchors is None:
        return posterior
    turns = jax.vmap(geometry.turn)(posterior.mean)
    following = jax.vmap(lanes.matmul)(jnp.roll(turns, -1, 0), posterior.lag_one_cov)
    return posterior._replace(
        mean=jax.vmap(geometry.plus)(anchors, posterior.mean),
        cov=jax.vmap(lanes.sandwich)(turns, posterior.cov),
        lag_one_cov=jax.vmap(lanes.outer)(following, turns),
    )
