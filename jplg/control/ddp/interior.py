"""The minimum of an expansion within its limits, by Mehrotra's interior-point method.

Each limit may be exceeded at a price, so there always is a solution. With z = (x, u), an entry of the excess
has a `slack` and a `breach`, and `excess + normal z + slack - breach = 0`. The slack's multiplier and the
breach's, its `margin`, add up to the price. An iteration is one Riccati recursion and two solves.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.deferred import by_path
from jplg._native import lanes
from jplg.control.ddp import riccati
from jplg.control.ddp.problem import Expansion

_MOST_STEPS = 80


class Interior(NamedTuple):
    """Positive numbers for each entry of the excess."""

    slack: Float[Array, "T p"]
    breach: Float[Array, "T p"]
    multiplier: Float[Array, "T p"]
    margin: Float[Array, "T p"]

    @property
    def gap(self) -> Float[Array, ""]:
        return (self.slack * self.multiplier + self.breach * self.margin).sum()


class Minimum(NamedTuple):
    """`error` is how far its cost may be from the least, and NaN if the expansion is not convex."""

    states: Float[Array, "rows n"]
    inputs: Float[Array, "T l"]
    costates: Float[Array, "rows n"]
    gain: Float[Array, "T l n"]
    slack: Float[Array, "T p"]
    multiplier: Float[Array, "T p"]
    error: Float[Array, ""]


def minimum(
    local: Expansion, start: Interior, resolution: Float[Array, " p"], goal: Float[Array, ""]
) -> Minimum:
    """Search until the error is under `goal`.

    No slack counts as less than `resolution`, which bounds the condition of the Riccati recursion.
    """
    forms: Any = {"scan": _by_scans, "native": _natively}
    return by_path(forms, jax.eval_shape(_blank, local), local, start, resolution, goal)


def _blank(local: Expansion) -> Minimum:
    (steps, n, size), zeros = local.jacobian.shape, functools.partial(jnp.zeros, dtype=local.excess.dtype)
    states, inputs, limits = zeros((steps + 1, n)), zeros((steps, size - n)), zeros(local.excess.shape)
    return Minimum(states, inputs, states, zeros((*inputs.shape, n)), limits, limits, zeros(()))


def _natively(local: Expansion, start: Interior, resolution: Array, goal: Array) -> Minimum:
    series = local.jacobian, local.hessian, local.normals, local.gradient, local.excess
    others = (
        local.last_gradient[None],
        local.last_hessian[None],
        jnp.hstack(start),
        resolution[None],
        goal[None],
    )
    arguments = [a.reshape(len(a), -1, 1) for a in (*series, *others)]
    shapes = jax.eval_shape(_blank, local)
    results = [((*a.shape[:1], math.prod(a.shape[1:])), a.dtype) for a in shapes]
    found = lanes.operate("interior point", arguments, results)
    return Minimum._make(a.reshape(like.shape) for a, like in zip(found, shapes, strict=True))


def _by_scans(local: Expansion, start: Interior, resolution: Array, goal: Array) -> Minimum:
    blank = _blank(local)

    def moved(dx: Array, du: Array) -> Array:
        return (local.normals * jnp.hstack([dx[:-1], du])[:, None]).sum(-1)

    def iterate(carry: tuple[Minimum, Interior, Array, Array]) -> tuple:
        found, now, residual, count = carry
        stiffness = 1 / ((now.slack + resolution) / now.multiplier + now.breach / now.margin)
        factors = riccati.factorise(local, stiffness, jnp.ones(found.inputs.shape, bool))
        z = jnp.hstack([found.states[:-1], found.inputs])
        gradient = local.gradient + (local.hessian * z[:, None]).sum(-1)
        last = local.last_gradient + (local.last_hessian * found.states[-1]).sum(-1)

        def direction(below: Array, above: Array) -> tuple[tuple[Array, ...], Interior, Array]:
            """Newton's step to these values of slack × multiplier and breach × margin; and its longest."""
            below, above = below / now.multiplier - now.slack, above / now.margin - now.breach
            pull = stiffness * (residual + below - above)
            forces = (local.normals * (now.multiplier + pull)[..., None]).sum(1)
            path = riccati.minimise(factors, local.jacobian, gradient + forces, last, blank.states)
            more = pull + stiffness * moved(*path[:2])
            way = Interior(
                below - now.slack / now.multiplier * more, above + now.breach / now.margin * more, more, -more
            )
            return path, way, jnp.stack([(-d / a).max() for d, a in zip(way, now, strict=True)]).max()

        def along(way: Interior, share: Array) -> Interior:
            return jax.tree.map(lambda a, d: a + share * d, now, way)

        _, way, closing = direction(0 * residual, 0 * residual)
        reach = 1 / jnp.maximum(closing, 1)
        left = jnp.minimum(along(way, reach).gap / now.gap, 1)
        centre = jnp.maximum(left**3 * now.gap, goal / 16) / (2 * residual.size)
        (dx, du, costates), way, closing = direction(
            centre - reach * way.slack * way.multiplier, centre - reach * way.breach * way.margin
        )
        most = 1 - jnp.clip(left, 1e-4, 0.01)
        share = most / jnp.maximum(closing, most)
        after = along(way, share)
        residual = (1 - share) * residual + share * resolution * way.multiplier / now.multiplier
        # What is left of the residual is the resolution times each multiplier's last relative change.
        unmet = jnp.maximum((after.multiplier * (abs(residual) - resolution / 20)).sum(), 0)
        error = jnp.where(
            factors.convex, after.gap + unmet + (1 - share) ** 2 * abs(local.bend(dx, du)), jnp.nan
        )
        path = found.states + share * dx, found.inputs + share * du, costates, factors.gain
        return Minimum(*path, after.slack, after.multiplier, error), after, residual, count + 1

    first = (
        blank._replace(error=goal + jnp.inf),
        start,
        local.excess + start.slack - start.breach,
        jnp.int32(0),
    )
    return lax.while_loop(lambda carry: (carry[0].error > goal) & (carry[3] < _MOST_STEPS), iterate, first)[0]
