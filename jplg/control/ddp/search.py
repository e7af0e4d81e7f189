"""The search for a local optimum.

An iteration expands the costs and dynamics about the current path, solves that quadratic problem, and rolls
the new feedback law forwards. One number, the damping, sets the quadratic model: at 0 it is exact, which is
Newton's method; at 1 it is convex and ignores the curvature of the dynamics, which is iLQR; above 1 it also
shortens the step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jplg._jax import loops
from jplg.control.ddp import box, constrained
from jplg.control.ddp.box import Pass
from jplg.control.ddp.constrained import Duals
from jplg.control.ddp.problem import (
    ControlProblem,
    Expansion,
    Law,
    Solution,
    excesses,
    expand,
    roll,
    step_costs,
)
from jplg.control.ddp.riccati import solve_free
from jplg.inference.batch import choose

_STEP_SIZES = (1.0, 0.5, 0.25, 0.1, 0.03, 0.005)
_LEAST_DAMPING, _MOST_DAMPING = 0.02, 1e8


class _Search(NamedTuple):
    law: Law
    costates: Array
    duals: Duals
    costs: Array
    damping: Array
    trust: Array  # the share of its feedback that each input gets
    maximum: Array  # the cost at the last stationary point that was not strictly convex
    converged: Array
    finite: Array
    steps: Array


def search(
    problem: ControlProblem, guess: Law, max_steps: int | Int[Array, ""], tolerance: float | Float[Array, ""]
) -> Solution:
    """The optimum near a guess, without derivatives."""
    states, inputs = roll(problem, guess)
    costs, no = step_costs(problem, states, inputs), jnp.array(False)
    finite = jnp.isfinite(costs.sum()) & jnp.isfinite(states).all()
    zero, duals = jnp.zeros((), costs.dtype), constrained.no_duals(excesses(problem, states, inputs))
    law, trust = Law(states, inputs, guess.gain), 1 + 0 * inputs
    start = _Search(law, 0 * states, duals, costs, zero, trust, zero + jnp.inf, no, finite, jnp.int32(0))

    def going(now: _Search) -> Array:
        return ~now.converged & now.finite & (now.steps < max_steps) & (now.damping < _MOST_DAMPING)

    end = loops.while_loop(going, functools.partial(_iterate, problem, tolerance), start)
    side = (end.law.inputs >= problem.upper).astype(jnp.int32)
    side = jnp.where(end.law.inputs <= problem.lower, -1, side) * (problem.excess is None)
    return Solution(
        end.law,
        end.costates,
        end.duals.multipliers,
        end.duals.stiffness,
        end.duals.breach,
        side,
        end.converged,
        end.finite,
        end.steps,
    )


def _iterate(problem: ControlProblem, tolerance: float | Array, now: _Search) -> _Search:
    (states, inputs, gain), size = now.law, abs(now.costs).sum()
    local, bend = expand(problem, states, inputs, now.costates, now.duals.multipliers)
    (found, duals), damping = _least_damped(problem, local, bend, now)
    total = now.costs.sum() + duals.penalty(local.excess)
    rounding = _rounding(local, now.law, now.costs, duals.multipliers)
    negligible = rounding + tolerance * size
    flat = found.convex & (found.decrease <= negligible)
    # A flat point that needs damping may be a maximum, as a hanging pendulum is. If stepping off it leads
    # nowhere lower, it was the floor of a valley.
    stationary = flat & (now.damping == 0) & (now.trust == 1).all() & (now.steps > 0)
    whole = problem.quadratic and problem.excess is not None  # Then a step goes all the way.
    converged = stationary & ((damping == 0) | (total >= now.maximum - 2 * negligible))
    maximum = stationary & ~converged
    chirp = np.cos(np.arange(inputs.size) ** 2 / inputs.size).reshape(inputs.shape).astype(inputs.dtype)
    change = jnp.where(maximum, 0.1 * chirp * jnp.sqrt(size / inputs.size / found.stiffness), found.change)

    def attempt(share: Array) -> tuple[Array, ...]:
        # An input that goes all the way to its bound lands on it exactly, since clipping takes the excess.
        share = share * (1 + 4 * jnp.finfo(share.dtype).eps)
        path = roll(problem, Law(states, inputs + share * change, found.gain))
        return *path, step_costs(problem, *path), duals.penalty(excesses(problem, *path))

    *trials, penalties = jax.vmap(attempt)(jnp.array(_STEP_SIZES[: 1 if whole else None], inputs.dtype))
    totals = trials[2].sum(-1) + penalties
    totals = jnp.where(jnp.isfinite(totals) & jnp.isfinite(trials[0]).all((1, 2)), totals, jnp.inf)
    # Rounding hides the gain of the last step, which still doubles the correct digits of the inputs.
    exact = whole & found.convex & (damping == 0)
    leap = ((flat & (totals[0] <= total + rounding)) | maximum | exact) & (totals[0] < jnp.inf)
    best = jnp.where(leap, 0, totals.argmin())
    better = leap | (found.convex & (totals[best] < total))
    new_states, new_inputs, costs = choose(better, [a[best] for a in trials], [states, inputs, now.costs])
    moved = jax.vmap(problem.minus)(new_states, states)
    costates = found.slope + (found.curvature * moved[:, None]).sum(-1)
    costates, gain, duals = choose(
        found.convex, (costates, found.gain, duals), (now.costates, gain, now.duals)
    )
    if whole:
        # A step from a far worse guess has that guess's rounding, and its prices are far too high.
        far = abs(costs).sum() < size / 1000
        kept = abs(total - totals[0] - found.decrease) <= negligible + 1e-3 * (size + found.decrease)
        converged = ~far & (converged | (exact & kept))
        duals = choose(far, constrained.no_duals(local.excess), duals)
    raised = converged & (duals.breach > 0)

    damping = jnp.where(
        better & (best <= 1), _less(damping), jnp.where(better & (best <= 2), damping, _more(damping))
    )
    trust = now.trust
    if problem.excess is None:
        # Feedback through an input that saturates is a false promise, which would keep the steps short.
        refused = trials[1][jnp.maximum(best - 1, 0)]
        saturated = ((refused <= problem.lower) | (refused >= problem.upper)) & (found.gain != 0).any(-1)
        trust = jnp.where(saturated & (best > 0), trust / 4, jnp.minimum(1.5 * trust + 0.01, 1))
    slopes = local.gradient, local.jacobian, local.normals, local.last_gradient, jnp.maximum(local.excess, 0)
    after = _Search(
        Law(new_states, new_inputs, gain),
        costates,
        duals.repriced(raised),
        costs,
        jnp.where(flat, 0, damping),
        jnp.where(flat, 1, trust),
        jnp.where(maximum, total, jnp.where(raised, jnp.inf, now.maximum)),
        converged & ~raised,
        jnp.isfinite(sum(a.sum() for a in slopes)),
        now.steps + 1,
    )
    if problem.excess is None:
        return after
    # The lower price leaves the cost more digits.
    settled = now._replace(converged=jnp.array(True), steps=after.steps)
    return choose(found.convex & now.duals.was_repriced_in_vain(duals), settled, after)


def _least_damped(
    problem: ControlProblem, local: Expansion, bend: Array, now: _Search
) -> tuple[tuple[Pass, Duals], Array]:
    """A backward pass, with the damping raised until the quadratic problem has a minimum."""
    inputs = now.law.inputs
    room = (problem.lower - inputs, problem.upper - inputs) if problem.counts[0] else None
    exact = local.hessian + bend, local.last_hessian
    kept = local.hessian
    if problem.excess is not None and not problem.quadratic:
        # Beside the multipliers of limits that cannot be met, the cost's own curvature is nothing.
        kept = jnp.where(now.duals.breach > 0, exact[0], kept)
    safe = jax.vmap(_convex)(kept), _convex(local.last_hessian)

    def attempt(carry: tuple) -> tuple[tuple[Pass, Duals], Array, Array]:
        damping = carry[2]
        share = jnp.minimum(damping, 1)
        running, last = (
            jnp.where(share < 1, a + share * (b - a), b) for a, b in zip(exact, safe, strict=True)
        )
        blended = local._replace(hessian=running, last_hessian=last)
        if problem.excess is None:
            found = box.backward(blended, room, now.trust, damping - share), now.duals
        else:
            found = constrained.backward(problem, blended, now.law, now.costs, now.duals, damping - share)
        return found, damping, _more(damping)

    start: tuple = (None, now.damping, now.damping)
    start = (jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, start)[0]), *start[1:])
    going = lambda carry: ~carry[0][0].convex & (carry[1] < _MOST_DAMPING)  # noqa: E731
    return loops.while_loop(going, attempt, start)[:2]


def _convex(hessian: Float[Array, "z z"]) -> Float[Array, "z z"]:
    """The matrix if it is positive semidefinite, and otherwise with a diagonal that dominates each row."""
    diagonal = jnp.diag(hessian)
    scale = jnp.sqrt(jnp.where(diagonal == 0, 1, abs(diagonal)))
    unit, identity = hessian / scale / scale[:, None], jnp.eye(len(scale), dtype=scale.dtype)
    margin = jnp.finfo(scale.dtype).eps ** 0.5
    semidefinite = solve_free(unit + margin * identity, unit[:, :0], jnp.ones(len(scale), bool))[1]
    needed = (abs(unit) * (1 - identity)).sum(-1) * scale**2
    return hessian + identity * jnp.where(semidefinite, 0, jnp.maximum(needed - diagonal, 0))


def _rounding(local: Expansion, law: Law, costs: Array, multipliers: Array) -> Float[Array, ""]:
    """How far rounding the costs, the states and the inputs may move the total."""
    eps, z = jnp.finfo(costs.dtype).eps, jnp.hstack([law.states[:-1], law.inputs])
    gradient = abs(local.gradient) + (multipliers[..., None] * abs(local.normals)).sum(1)
    parts = (gradient, local.hessian, z), (local.last_gradient, local.last_hessian, law.states[-1])
    moved = sum((abs(g * z) + eps * abs(jnp.diagonal(h, 0, -2, -1)) * z**2).sum() for g, h, z in parts)
    breaches = multipliers * jnp.maximum(local.excess, 0)
    return 4 * eps * (abs(costs).sum() + breaches.sum() + moved)


def _more(damping: Array) -> Array:
    return jnp.where(damping < 1, jnp.clip(2 * damping, _LEAST_DAMPING, 1), 8 * damping - 7 + 0.01)


def _less(damping: Array) -> Array:
    return jnp.where(damping > 1.01, (damping + 3) / 4, jnp.where(damping > _LEAST_DAMPING, damping / 2, 0))
