"""The optimum as a differentiable function of the problem.

Derivatives come from the optimality conditions, not from the iterations. Limits that bind go on binding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from jplg._jax.deferred import in_blocks
from jplg._jax.tracing import varying_alike
from jplg.control.ddp import riccati
from jplg.control.ddp.horizon import by_doubling
from jplg.control.ddp.problem import ControlProblem, Law, Solution, excesses, expand, step_costs
from jplg.core.checks import full_precision

_MOST_REFINEMENTS = 30

_CACHED = 2**17
"""How many entries the Hessians of a block of problems may have."""


def optimise(
    problem: ControlProblem, guess: Law, warm: Bool[Array, ""], max_steps: int, tolerance: float
) -> Solution:
    """The optimum near a guess. Its states and inputs are differentiable by all the problem's arrays."""
    found = _optimum(problem, lax.stop_gradient(guess), warm, max_steps, tolerance)
    return found._replace(law=found.law._replace(inputs=_held(problem, found.law.inputs, found.side)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _optimum(
    problem: ControlProblem, guess: Law, warm: Bool[Array, ""], max_steps: int, tolerance: float
) -> Solution:
    """A block of problems stays in cache, and waits only for the slowest of its own."""
    steps, l, n = guess.gain.shape
    search = functools.partial(by_doubling, max_steps=max_steps, tolerance=tolerance)
    return in_blocks(max(32, _CACHED // (steps * (n + l) ** 2)), search, problem, guess, warm)


def _held(problem: ControlProblem, inputs: Array, side: Array) -> Array:
    return jnp.where(side == 0, inputs, jnp.where(side < 0, problem.lower, problem.upper))


def _lagrangian(point: tuple[Array, ...], problem: ControlProblem, found: Solution) -> Array:
    """Stationary at the optimum. A square for each fixed unknown keeps the system regular."""
    (states, inputs, costates, multipliers), binds = point, found.stiffness > 0
    held = _held(problem, inputs, found.side)
    reached = jnp.vstack([problem.start, jax.vmap(problem.move)(states[:-1], held, problem.rows)])
    excess = jnp.where(found.multipliers > 0, excesses(problem, states, held), 0)
    fixed = jnp.where(found.side == 0, 0, inputs), jnp.where(binds, 0, multipliers)
    return (
        step_costs(problem, states, held).sum()
        + (costates * (reached - states)).sum()
        + (jnp.where(binds, multipliers, found.multipliers) * excess).sum()
        + sum(((a - lax.stop_gradient(a)) ** 2).sum() / 2 for a in fixed)
    )


@_optimum.defjvp
@full_precision
def _optimum_jvp(max_steps: int, tolerance: float, primals: tuple, tangents: tuple) -> tuple[Solution, Any]:
    """The optimality conditions keep holding, and their linearisation is one more quadratic problem."""
    problem, found = primals[0], _optimum(*primals, max_steps, tolerance)
    point, fixed = (*found.law[:2], found.costates, found.multipliers), lax.stop_gradient(found)
    flat, unravel = ravel_pytree(point)
    conditions = jax.grad(lambda flat, problem: _lagrangian(unravel(flat), problem, fixed))
    drift = jax.jvp(lambda problem: conditions(flat, problem), (problem,), tangents[:1])[1]
    local, bend = expand(*lax.stop_gradient((problem, *point)))
    local, stiffness = local._replace(hessian=local.hessian + bend), fixed.stiffness
    factors = riccati.factorise(local, stiffness, fixed.side == 0)

    def hessian_times(direction: Array) -> Array:
        return jax.jvp(lambda flat: conditions(flat, problem), (flat,), (direction,))[1]

    def with_stiff_limits(right: Array) -> Array:
        by_state, by_input, defects, excess = unravel(-right)
        gradient = jnp.hstack([by_state[:-1], by_input]) + (
            local.normals * (stiffness * excess)[..., None]
        ).sum(1)
        dx, du, costates = riccati.minimise(factors, local.jacobian, gradient, by_state[-1], defects)
        left = excess + (local.normals * jnp.hstack([dx[:-1], du])[:, None]).sum(-1)
        multipliers = jnp.where(stiffness > 0, stiffness * left, -excess)
        return ravel_pytree((dx, jnp.where(factors.free, du, -by_input), costates, multipliers))[0]

    def solve(times: Any, right: Array) -> Array:
        """A stiff spring stands for each limit that binds, and refinement takes out its stretch."""
        if problem.excess is None:
            return with_stiff_limits(right)

        def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            x = carry[0] + (change := with_stiff_limits(right - times(carry[0])))
            moved, inputs = (abs(unravel(a)[1]).max() for a in (change, x))
            return x, moved > jnp.finfo(x.dtype).eps ** 0.6 * inputs, carry[2] + 1

        start = varying_alike((jnp.zeros_like(right), jnp.array(True), jnp.int32(0)), right, factors)
        return lax.while_loop(lambda carry: carry[1] & (carry[2] < _MOST_REFINEMENTS), refine, start)[0]

    dx, du, *duals = unravel(-lax.custom_linear_solve(hessian_times, drift, solve, symmetric=True))
    none = jax.jvp(lambda _: fixed, (flat,), (flat,))[1]
    return found, Solution(Law(dx, du, none.law.gain), *duals, *none[3:])
