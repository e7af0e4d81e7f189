"""The Riccati recursion, which minimises an expansion in time linear in the horizon."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg._jax.tracing import varying_alike
from jplg.control.ddp.problem import Expansion
from jplg.core.elimination import without_pivots
from jplg.core.matrices import symmetrize


class Factors(NamedTuple):
    """The part of the solution that depends on no gradient.

    Attributes:
        by_inputs: The remaining cost's second derivative by the inputs...
        curvature: ...and by the state.
    """

    gain: Float[Array, "T l n"]
    by_inputs: Float[Array, "T l l"]
    free: Bool[Array, "T l"]
    curvature: Float[Array, "T+1 n n"]
    convex: Bool[Array, ""]


def times(a: Array, b: Array) -> Array:
    """A matrix product. Small ones are written out, so that they fuse with their neighbours."""
    return (a[:, :, None] * b).sum(1) if a.size * b.shape[1] <= 1024 else a @ b


def solve_free(matrix: Array, right: Array, free: Array) -> tuple[Array, Array]:
    """Solve in the free rows and columns, with zero elsewhere. Also says whether those are definite."""
    l = len(matrix)
    matrix = jnp.where(free[:, None] & free, matrix, jnp.eye(l, dtype=matrix.dtype))
    solution, pivots = without_pivots(matrix, jnp.where(free[:, None], right, 0), unroll=l <= 3)
    return solution, (pivots > 0).all()


def factorise(local: Expansion, stiffness: Float[Array, "T p"], free: Bool[Array, "T l"]) -> Factors:
    """With the square of each normal, times its stiffness, added to the Hessian."""
    n, eps = len(local.last_gradient), jnp.finfo(local.gradient.dtype).eps

    def step(curvature: Array, now: tuple) -> tuple[Array, tuple]:
        jacobian, hessian, normals, stiffness, free = now
        hessian = hessian + times(jacobian.T, times(curvature, jacobian))
        whole = hessian[n:] + times(normals[:, n:].T * stiffness, normals)
        # Damping at the level of rounding makes room for inputs that cost nothing and do nothing.
        own = abs(jnp.diag(whole[:, n:]))
        damped = whole[:, n:] + jnp.diag(jnp.where(own > 0, 8 * eps * own, 1))
        gain, convex = solve_free(damped, whole[:, :n], free)
        # The stiff terms stay apart until the feedback has cancelled most of them.
        follow = jnp.vstack([jnp.eye(n, dtype=gain.dtype), -gain])
        left = times(normals, follow)
        curvature = symmetrize(times(follow.T, times(hessian, follow)) + times(left.T * stiffness, left))
        return curvature, (gain, damped, curvature, convex)

    last = varying_alike(local.last_hessian, local, stiffness, free)
    series = local.jacobian, local.hessian, local.normals, stiffness, free
    gain, by_inputs, curvature, convex = lax.scan(step, last, series, reverse=True)[1]
    return Factors(gain, by_inputs, free, jnp.concatenate([curvature, last[None]]), convex.all())


def minimise(
    factors: Factors, jacobian: Array, gradient: Array, last_gradient: Array, defects: Array
) -> tuple[Float[Array, "rows n"], Float[Array, "T l"], Float[Array, "rows n"]]:
    """The states, inputs and costates at the minimum. `defects` are added to the states."""
    n = len(last_gradient)

    def back(slope: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
        jacobian, gradient, shift, gain, by_inputs, free = now
        gradient = gradient + (jacobian * (slope + shift)[:, None]).sum(0)
        slope = gradient[:n] - (gain * gradient[n:, None]).sum(0)
        return slope, (slope, -solve_free(by_inputs, gradient[n:, None], free)[0][:, 0])

    def forth(dx: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
        jacobian, change, gain, defect = now
        du = change - (gain * dx).sum(-1)
        dx = (jacobian * jnp.concatenate([dx, du])).sum(-1) + defect
        return dx, (dx, du)

    last, first = varying_alike((last_gradient, defects[0]), factors, gradient, defects)
    shifts = (factors.curvature * defects[:, None]).sum(-1)[1:]
    slopes, change = lax.scan(back, last, (jacobian, gradient, shifts, *factors[:3]), reverse=True)[1]
    dx, du = lax.scan(forth, first, (jacobian, change, factors.gain, defects[1:]))[1]
    dx = jnp.vstack([first, dx])
    return dx, du, jnp.vstack([slopes, last]) + (factors.curvature * dx[:, None]).sum(-1)
