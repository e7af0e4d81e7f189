"""A backward pass with the inputs' limits inside it, as in Tassa, Mansard and Todorov (2014)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.tracing import varying_alike
from jplg.control.ddp.problem import Expansion
from jplg.control.ddp.riccati import solve_free, times
from jplg.core.matrices import symmetrize


class Pass(NamedTuple):
    """A backward pass: du = change - gain dx, and the remaining cost has the slope `slope + curvature dx`."""

    change: Array
    gain: Array
    slope: Array
    curvature: Array
    stiffness: Array  # the size of each input's second derivative
    decrease: Array  # of the cost, as the expansion predicts it
    convex: Array


def box_minimum(hessian: Array, gradient: Array, lower: Array, upper: Array) -> tuple[Array, ...]:
    """A quadratic's minimum in a box that holds zero, which entries are free, and whether it was convex.

    An active-set method: go towards the minimum over the free entries, fix the first to meet a bound, and
    at that minimum release the entry that pulls hardest away from its bound.
    """

    def pull(point: Array) -> tuple[Array, Array]:
        slope = gradient + (hessian * point).sum(-1)
        blocked = ((point <= lower) & (slope > 0)) | ((point >= upper) & (slope < 0)) | (lower == upper)
        return jnp.where(blocked, -1, jnp.abs(slope)), slope

    def improve(carry: tuple) -> tuple:
        point, free, _, _, count = carry
        way, convex = solve_free(hessian, -pull(point)[1][:, None], free)
        way = way[:, 0]
        bound = jnp.where(way > 0, upper, lower)
        room = jnp.where(way != 0, (bound - point) / jnp.where(way != 0, way, 1), jnp.inf)
        met = room <= jnp.minimum(room.min(), 1)
        point = jnp.where(met, bound, point + jnp.minimum(room.min(), 1) * way)
        pulls = jnp.where(free, -1, pull(point)[0])
        released = ~met.any() & (pulls > 0) & (jnp.arange(len(point)) == pulls.argmax())
        return point, (free & ~met) | released, convex, convex & (met | released).any(), count + 1

    zero, yes = jnp.zeros_like(gradient), jnp.array(True)
    start = varying_alike((zero, pull(zero)[0] >= 0, yes, yes, jnp.int32(0)), hessian, lower, upper)
    if len(zero) == 1:
        return improve(start)[:3]
    return lax.while_loop(lambda carry: carry[3] & (carry[4] < 10 * len(zero)), improve, start)[:3]


def backward(
    local: Expansion, room: tuple[Array, Array] | None, trust: Float[Array, "T l"], damping: Float[Array, ""]
) -> Pass:
    """Solve the quadratic problem. Inputs move within their `room`, and get a share `trust` of their gain."""
    n, eps = len(local.last_gradient), jnp.finfo(local.gradient.dtype).eps

    def step(value: tuple[Array, Array], now: tuple) -> tuple[tuple[Array, Array], Pass]:
        (slope, curvature), (jacobian, gradient, hessian, room, trust) = value, now
        gradient = gradient + (jacobian * slope[:, None]).sum(0)
        effect = jnp.abs(jacobian[:, n:])
        stiffness = jnp.abs(jnp.diag(hessian)[n:]) + (effect * times(jnp.abs(curvature), effect)).sum(0)
        stiffness = jnp.where(stiffness > 0, stiffness, jnp.where(gradient[n:] != 0, abs(gradient[n:]), 1))
        hessian = hessian + times(jacobian.T, times(curvature, jacobian))
        # Damping at the level of rounding makes room for inputs that cost nothing and do nothing.
        damped = hessian[n:, n:] + jnp.diag((damping + 8 * eps) * stiffness)
        change, free, safe = (
            (None, trust > 0, True) if room is None else box_minimum(damped, gradient[n:], *room)
        )
        solved, convex = solve_free(damped, jnp.column_stack([hessian[n:, :n], -gradient[n:]]), free)
        gain, change = trust[:, None] * solved[:, :n], solved[:, n] if change is None else change
        follow = jnp.vstack([jnp.eye(n, dtype=gain.dtype), -gain])
        bend = (hessian[:, n:] * change).sum(-1)
        slope = (follow * (gradient + bend)[:, None]).sum(0)
        curvature = symmetrize(times(follow.T, times(hessian, follow)))
        decrease = -(change * (gradient + bend / 2)[n:]).sum()
        return (slope, curvature), Pass(change, gain, slope, curvature, stiffness, decrease, convex & safe)

    last = varying_alike((local.last_gradient, local.last_hessian), local, room)
    found = lax.scan(step, last, (*local[:3], room, trust), reverse=True)[1]
    return found._replace(
        slope=jnp.vstack([found.slope, last[0]]),
        curvature=jnp.concatenate([found.curvature, last[1][None]]),
        decrease=found.decrease.sum(),
        convex=found.convex.all() & jnp.isfinite(found.decrease.sum()),
    )
