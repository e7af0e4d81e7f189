"""Trajectory optimisation with bounded inputs, by differential dynamic programming.

An iteration expands the costs and dynamics about the current path, solves that quadratic problem backwards
in time, and rolls the new feedback law forwards. The bounds enter the backward pass, as in Tassa, Mansard
and Todorov (2014). One number, the damping, sets the quadratic model: at 0 it is exact, which is Newton's
method; at 1 it is convex and ignores the curvature of the dynamics, which is iLQR; above 1 it also shortens
the step. Derivatives come from the optimality conditions, not from the iterations.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from jplg._jax.tracing import Traced, varying_alike
from jplg.core.checks import full_precision
from jplg.core.elimination import without_pivots
from jplg.core.geometry import Geometry
from jplg.core.matrices import symmetrize

_STEP_SIZES = (1.0, 0.5, 0.25, 0.1, 0.03, 0.005)
_LEAST_DAMPING, _MOST_DAMPING = 0.02, 1e8


class ControlProblem(eqx.Module):
    """Minimise the sum of `cost(x, u, row)` and `final_cost(x, last_row)`, along `move(x, u, row)`."""

    move: Traced
    cost: Traced
    final_cost: Traced
    rows: PyTree
    last_row: PyTree
    start: Float[Array, " n"]
    lower: Float[Array, "T l"]
    upper: Float[Array, "T l"]
    bounded: bool = eqx.field(static=True)
    geometry: Geometry = eqx.field(static=True)

    def minus(self, x: Array, other: Array) -> Array:
        """The step from one state to another, with angles going the short way round."""
        return self.geometry.nearest(x, other) - other


class Law(NamedTuple):
    """u = inputs[t] - gain[t] (x - states[t])."""

    states: Float[Array, "T+1 n"]
    inputs: Float[Array, "T l"]
    gain: Float[Array, "T l n"]


class Solution(NamedTuple):
    """A local optimum. `costates` are the slopes of the remaining cost, and `side` is -1 or 1 at a bound."""

    law: Law
    costates: Float[Array, "T+1 n"]
    side: Int[Array, "T l"]
    converged: Bool[Array, ""]
    finite: Bool[Array, ""]
    steps: Int[Array, ""]


class _Expansion(NamedTuple):
    """Derivatives by z = (x, u) at each step, and by the last state."""

    jacobian: Float[Array, "T n z"]
    gradient: Float[Array, "T z"]
    hessian: Float[Array, "T z z"]
    last_gradient: Float[Array, " n"]
    last_hessian: Float[Array, "n n"]


class _Pass(NamedTuple):
    """A backward pass: du = change - gain dx, and the remaining cost has the slope `slope + curvature dx`."""

    change: Array
    gain: Array
    slope: Array
    curvature: Array
    stiffness: Array  # the size of each input's second derivative
    decrease: Array  # of the cost, as the expansion predicts it
    convex: Array


def step_costs(problem: ControlProblem, states: Array, inputs: Array) -> Float[Array, " rows"]:
    """The cost of each step, and then the final cost."""
    running = jax.vmap(problem.cost)(states[:-1], inputs, problem.rows)
    return jnp.append(running, problem.final_cost(states[-1], problem.last_row))


def optimise(problem: ControlProblem, guess: Law, max_steps: int, tolerance: float) -> Solution:
    """The optimum near a guess. Its states and inputs are differentiable by all the problem's arrays."""
    found = _optimum(problem, lax.stop_gradient(guess), max_steps, tolerance)
    return found._replace(law=found.law._replace(inputs=_held(problem, found.law.inputs, found.side)))


def _roll(problem: ControlProblem, law: Law) -> tuple[Array, Array]:
    def step(x: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
        nominal, u, gain, lower, upper, row = now
        u = jnp.clip(u - (gain * problem.minus(x, nominal)).sum(-1), lower, upper)
        after = problem.move(x, u, row)
        return after, (after, u)

    series = (law.states[:-1], law.inputs, law.gain, problem.lower, problem.upper, problem.rows)
    states, inputs = lax.scan(step, varying_alike(problem.start, problem, law), series)[1]
    return jnp.vstack([problem.start, states]), inputs


def _expand(
    problem: ControlProblem, states: Array, inputs: Array, costates: Array
) -> tuple[_Expansion, Array]:
    """The expansion with the Hessians of the costs, and what the curvature of the dynamics adds to those."""
    n = states.shape[-1]

    def at(z: Array, costate: Array, row: PyTree) -> tuple[Array, ...]:
        def cost(z: Array) -> Array:
            return problem.cost(z[:n], z[n:], row)

        def weighted_move(z: Array) -> tuple[Array, Array]:
            after = problem.move(z[:n], z[n:], row)
            return (costate * after).sum(), after

        bend, jacobian = jax.jacfwd(jax.grad(weighted_move, has_aux=True))(z)
        return jacobian, *jax.jacfwd(jax.value_and_grad(cost))(z), bend

    last = jax.value_and_grad(lambda x: problem.final_cost(x, problem.last_row))
    *running, bend = jax.vmap(at)(jnp.hstack([states[:-1], inputs]), costates[1:], problem.rows)
    return _Expansion(*running, *jax.jacfwd(last)(states[-1])), bend


def _convex(hessian: Float[Array, "z z"]) -> Float[Array, "z z"]:
    """The matrix if it is positive semidefinite, and otherwise with a diagonal that dominates each row."""
    diagonal = jnp.diag(hessian)
    scale = jnp.sqrt(jnp.where(diagonal == 0, 1, abs(diagonal)))
    unit, identity = hessian / scale / scale[:, None], jnp.eye(len(scale), dtype=scale.dtype)
    margin = jnp.finfo(scale.dtype).eps ** 0.5
    semidefinite = _solve_free(unit + margin * identity, unit[:, :0], jnp.ones(len(scale), bool))[1]
    needed = (abs(unit) * (1 - identity)).sum(-1) * scale**2
    return hessian + identity * jnp.where(semidefinite, 0, jnp.maximum(needed - diagonal, 0))


def _times(a: Array, b: Array) -> Array:
    """A matrix product. Small ones are written out, so that they fuse with their neighbours."""
    return (a[:, :, None] * b).sum(1) if a.size * b.shape[1] <= 1024 else a @ b


def _solve_free(matrix: Array, right: Array, free: Array) -> tuple[Array, Array]:
    """Solve in the free rows and columns, with zero elsewhere. Also says whether those are definite."""
    l = len(matrix)
    matrix = jnp.where(free[:, None] & free, matrix, jnp.eye(l, dtype=matrix.dtype))
    solution, pivots = without_pivots(matrix, jnp.where(free[:, None], right, 0), unroll=l <= 3)
    return solution, (pivots > 0).all()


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
        way, convex = _solve_free(hessian, -pull(point)[1][:, None], free)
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


def _backward(
    local: _Expansion,
    room: tuple[Array, Array] | None,
    trust: Array,
    damping: Any,
    defects: Array | None = None,
) -> _Pass:
    """Solve the quadratic problem. Inputs move within their `room`, or without one where `trust` is not 0."""
    n, eps = len(local.last_gradient), jnp.finfo(local.gradient.dtype).eps

    def step(value: tuple[Array, Array], now: tuple) -> tuple[tuple[Array, Array], _Pass]:
        (slope, curvature), (jacobian, gradient, hessian, room, trust, defect) = value, now
        slope = slope if defect is None else slope + (curvature * defect).sum(-1)
        gradient = gradient + (jacobian * slope[:, None]).sum(0)
        effect = jnp.abs(jacobian[:, n:])
        stiffness = jnp.abs(jnp.diag(hessian)[n:]) + (effect * _times(jnp.abs(curvature), effect)).sum(0)
        stiffness = jnp.where(stiffness > 0, stiffness, jnp.where(gradient[n:] != 0, abs(gradient[n:]), 1))
        hessian = hessian + _times(jacobian.T, _times(curvature, jacobian))
        # Damping at the level of rounding makes room for inputs that cost nothing and do nothing.
        damped = hessian[n:, n:] + jnp.diag((damping + 8 * eps) * stiffness)
        change, free, safe = (
            (None, trust > 0, True) if room is None else box_minimum(damped, gradient[n:], *room)
        )
        solved, convex = _solve_free(damped, jnp.column_stack([hessian[n:, :n], -gradient[n:]]), free)
        gain, change = trust[:, None] * solved[:, :n], solved[:, n] if change is None else change
        follow = jnp.vstack([jnp.eye(n, dtype=gain.dtype), -gain])
        bend = (hessian[:, n:] * change).sum(-1)
        slope = (follow * (gradient + bend)[:, None]).sum(0)
        curvature = symmetrize(_times(follow.T, _times(hessian, follow)))
        decrease = -(change * (gradient + bend / 2)[n:]).sum()
        return (slope, curvature), _Pass(change, gain, slope, curvature, stiffness, decrease, convex & safe)

    last = varying_alike((local.last_gradient, local.last_hessian), local, room, defects)
    found = lax.scan(step, last, (*local[:3], room, trust, defects), reverse=True)[1]
    return found._replace(
        slope=jnp.vstack([found.slope, last[0]]),
        curvature=jnp.concatenate([found.curvature, last[1][None]]),
        decrease=found.decrease.sum(),
        convex=found.convex.all() & jnp.isfinite(found.decrease.sum()),
    )


class _Search(NamedTuple):
    law: Law
    costates: Array
    costs: Array
    damping: Array
    trust: Array  # the share of its feedback that each input gets
    maximum: Array  # the cost at the last stationary point that was not strictly convex
    converged: Array
    finite: Array
    steps: Array


def _rounding(local: _Expansion, law: Law, costs: Array) -> Float[Array, ""]:
    """How far rounding the costs, the states and the inputs may move the total."""
    eps, z = jnp.finfo(costs.dtype).eps, jnp.hstack([law.states[:-1], law.inputs])
    parts = (local.gradient, local.hessian, z), (local.last_gradient, local.last_hessian, law.states[-1])
    moved = sum((abs(g * z) + eps * abs(jnp.diagonal(h, 0, -2, -1)) * z**2).sum() for g, h, z in parts)
    return 4 * eps * (abs(costs).sum() + moved)


def _more(damping: Array) -> Array:
    return jnp.where(damping < 1, jnp.clip(2 * damping, _LEAST_DAMPING, 1), 8 * damping - 7 + 0.01)


def _less(damping: Array) -> Array:
    return jnp.where(damping > 1.01, (damping + 3) / 4, jnp.where(damping > _LEAST_DAMPING, damping / 2, 0))


def _least_damped(
    problem: ControlProblem, local: _Expansion, bend: Array, now: _Search
) -> tuple[_Pass, Array]:
    """A backward pass, with the damping raised until the quadratic problem has a minimum."""
    inputs = now.law.inputs
    room = (problem.lower - inputs, problem.upper - inputs) if problem.bounded else None
    exact = local.hessian + bend, local.last_hessian
    safe = jax.vmap(_convex)(local.hessian), _convex(local.last_hessian)

    def attempt(carry: tuple) -> tuple[_Pass, Array, Array]:
        damping = carry[2]
        share = jnp.minimum(damping, 1)
        running, last = (
            jnp.where(share < 1, a + share * (b - a), b) for a, b in zip(exact, safe, strict=True)
        )
        blended = local._replace(hessian=running, last_hessian=last)
        return (
            _backward(blended, room, now.trust, damping - share),
            damping,
            _more(damping),
        )

    start: tuple = (None, now.damping, now.damping)
    start = (jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, start)[0]), *start[1:])
    going = lambda carry: ~carry[0].convex & (carry[1] < _MOST_DAMPING)  # noqa: E731
    return lax.while_loop(going, attempt, varying_alike(start, local, now))[:2]


def _iterate(problem: ControlProblem, tolerance: float, now: _Search) -> _Search:
    (states, inputs, gain), total, size = now.law, now.costs.sum(), abs(now.costs).sum()
    local, bend = _expand(problem, states, inputs, now.costates)
    found, damping = _least_damped(problem, local, bend, now)
    rounding = _rounding(local, now.law, now.costs)
    negligible = rounding + tolerance * size
    flat = found.convex & (found.decrease <= negligible)
    # A flat point that needs damping may be a maximum, as a hanging pendulum is. If stepping off it leads
    # nowhere lower, it was the floor of a valley.
    stationary = flat & (now.damping == 0) & (now.trust == 1).all() & (now.steps > 0)
    converged = stationary & ((damping == 0) | (total >= now.maximum - 2 * negligible))
    maximum = stationary & ~converged
    chirp = np.cos(np.arange(inputs.size) ** 2 / inputs.size).reshape(inputs.shape).astype(inputs.dtype)
    change = jnp.where(maximum, 0.1 * chirp * jnp.sqrt(size / inputs.size / found.stiffness), found.change)

    def attempt(share: Array) -> tuple[Array, Array, Array]:
        # An input that goes all the way to its bound lands on it exactly, since clipping takes the excess.
        share = share * (1 + 4 * jnp.finfo(share.dtype).eps)
        path = _roll(problem, Law(states, inputs + share * change, found.gain))
        return *path, step_costs(problem, *path)

    trials = jax.vmap(attempt)(jnp.array(_STEP_SIZES, inputs.dtype))
    totals = trials[2].sum(-1)
    totals = jnp.where(jnp.isfinite(totals) & jnp.isfinite(trials[0]).all((1, 2)), totals, jnp.inf)
    # Rounding hides the gain of the last step, which still doubles the correct digits of the inputs.
    leap = (flat & (totals[0] <= total + rounding)) | (maximum & (totals[0] < jnp.inf))
    best = jnp.where(leap, 0, totals.argmin())
    better = leap | (found.convex & (totals[best] < total))
    new_states, new_inputs, costs = _choose(better, [a[best] for a in trials], [states, inputs, now.costs])
    moved = jax.vmap(problem.minus)(new_states, states)
    costates = found.slope + (found.curvature * moved[:, None]).sum(-1)
    costates, gain = _choose(found.convex, (costates, found.gain), (now.costates, gain))

    damping = jnp.where(
        better & (best <= 1), _less(damping), jnp.where(better & (best <= 2), damping, _more(damping))
    )
    # Feedback through an input that saturates is a false promise, which would keep the steps short.
    refused = trials[1][jnp.maximum(best - 1, 0)]
    saturated = ((refused <= problem.lower) | (refused >= problem.upper)) & (found.gain != 0).any(-1)
    trust = jnp.where(saturated & (best > 0), now.trust / 4, jnp.minimum(1.5 * now.trust + 0.01, 1))
    finite = jnp.isfinite(local.gradient.sum() + local.jacobian.sum() + local.last_gradient.sum())
    return _Search(
        Law(new_states, new_inputs, gain),
        costates,
        costs,
        jnp.where(flat, 0, damping),
        jnp.where(flat, 1, trust),
        jnp.where(maximum, total, now.maximum),
        converged,
        finite,
        now.steps + 1,
    )


def _choose(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _optimum(problem: ControlProblem, guess: Law, max_steps: int, tolerance: float) -> Solution:
    states, inputs = _roll(problem, guess)
    costs, no = step_costs(problem, states, inputs), jnp.array(False)
    finite = jnp.isfinite(costs.sum()) & jnp.isfinite(states).all()
    zero = jnp.zeros((), costs.dtype)
    start = _Search(
        Law(states, inputs, guess.gain),
        0 * states,
        costs,
        zero,
        1 + 0 * inputs,
        zero + jnp.inf,
        no,
        finite,
        jnp.int32(0),
    )

    def going(now: _Search) -> Array:
        return ~now.converged & now.finite & (now.steps < max_steps) & (now.damping < _MOST_DAMPING)

    end = lax.while_loop(going, functools.partial(_iterate, problem, tolerance), varying_alike(start, start))
    side = (end.law.inputs >= problem.upper).astype(jnp.int32)
    side = jnp.where(end.law.inputs <= problem.lower, -1, side)
    return Solution(end.law, end.costates, side, end.converged, end.finite, end.steps)


def _held(problem: ControlProblem, inputs: Array, side: Array) -> Array:
    return jnp.where(side == 0, inputs, jnp.where(side < 0, problem.lower, problem.upper))


def _lagrangian(point: tuple[Array, Array, Array], problem: ControlProblem, side: Array) -> Array:
    """Stationary at the optimum. Inputs at a bound are replaced by it; a square keeps the system regular."""
    states, inputs, costates = point
    held = _held(problem, inputs, side)
    reached = jnp.vstack([problem.start, jax.vmap(problem.move)(states[:-1], held, problem.rows)])
    idle = jnp.where(side == 0, 0, inputs - lax.stop_gradient(inputs))
    return (
        step_costs(problem, states, held).sum() + (costates * (reached - states)).sum() + (idle**2).sum() / 2
    )


@_optimum.defjvp
@full_precision
def _optimum_jvp(max_steps: int, tolerance: float, primals: tuple, tangents: tuple) -> tuple[Solution, Any]:
    """The optimality conditions keep holding, and their linearisation is one more quadratic problem."""
    problem, found = primals[0], _optimum(*primals, max_steps, tolerance)
    point, side, n = (*found.law[:2], found.costates), found.side, len(problem.start)
    flat, unravel = ravel_pytree(point)
    conditions = jax.grad(lambda flat, problem: _lagrangian(unravel(flat), problem, side))
    drift = jax.jvp(lambda problem: conditions(flat, problem), (problem,), tangents[:1])[1]
    local, bend = _expand(*lax.stop_gradient((problem, *point)))
    local = local._replace(hessian=local.hessian + bend)

    def solve(_: Any, right: Array) -> Array:
        by_state, by_input, defects = unravel(-right)
        linear = local._replace(gradient=jnp.hstack([by_state[:-1], by_input]), last_gradient=by_state[-1])
        back = _backward(linear, None, (side == 0).astype(by_input.dtype), 0, defects[1:])

        def step(dx: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
            jacobian, change, gain, defect = now
            du = change - gain @ dx
            dx = jacobian[:, :n] @ dx + jacobian[:, n:] @ du + defect
            return dx, (dx, du)

        first = varying_alike(defects[0], back)
        dx, du = lax.scan(step, first, (local.jacobian, back.change, back.gain, defects[1:]))[1]
        dx = jnp.vstack([first, dx])
        du = jnp.where(side == 0, du, -by_input)
        return ravel_pytree((dx, du, back.slope + jnp.matvec(back.curvature, dx)))[0]

    def hessian_times(direction: Array) -> Array:
        return jax.jvp(lambda flat: conditions(flat, problem), (flat,), (direction,))[1]

    dx, du, dcostates = unravel(-lax.custom_linear_solve(hessian_times, drift, solve, symmetric=True))
    none = jax.jvp(lambda _: found[2:], (flat,), (flat,))[1]
    return found, Solution(Law(dx, du, jnp.zeros_like(found.law.gain)), dcostates, *none)
