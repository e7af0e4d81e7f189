"""An iteration of sequential quadratic programming, for a problem with more limits than its inputs' own.

A limit may be exceeded at a price for each unit. The price is raised until the limits hold, or until they
are broken no less for it. Those of the inputs' moves cost far more, and those of the inputs far more again.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jplg.control.ddp import interior
from jplg.control.ddp.box import Pass
from jplg.control.ddp.problem import ControlProblem, Expansion, Law

_RAISE, _PRIORITY = 100, 1e4


class Duals(NamedTuple):
    """What the last quadratic problem found of the limits.

    Attributes:
        multipliers, stiffness: As in `Solution`.
        prices: The most that each multiplier may be.
        curvature: That of `penalty`.
        decrease: What that problem promised; infinite if the prices are new.
        breach: The sum of the amounts by which it exceeded limits.
    """

    multipliers: Float[Array, "T p"]
    stiffness: Float[Array, "T p"]
    prices: Float[Array, " p"]
    curvature: Float[Array, " p"]
    decrease: Float[Array, ""]
    breach: Float[Array, ""]

    def penalty(self, excess: Float[Array, "T p"]) -> Float[Array, ""]:
        """What the augmented Lagrangian adds to the cost. A line search compares their sums."""
        least, most = -self.multipliers / self.curvature, (self.prices - self.multipliers) / self.curvature
        within = jnp.clip(excess, least, most)
        beyond = self.prices * jnp.maximum(excess - most, 0)
        return (within * (self.multipliers + self.curvature * within / 2) + beyond).sum()

    def repriced(self, where: Bool[Array, ""]) -> "Duals":
        prices = jnp.where(where, _RAISE * self.prices, self.prices)
        return self._replace(prices=prices, decrease=jnp.where(where, jnp.inf, self.decrease))

    def was_repriced_in_vain(self, after: "Duals") -> Bool[Array, ""]:
        falls = after.breach < (1 - jnp.finfo(self.breach.dtype).eps ** 0.5) * self.breach
        return (self.decrease == jnp.inf) & (self.breach > 0) & ~falls


def no_duals(excess: Float[Array, "T p"]) -> Duals:
    none, zero = jnp.zeros_like(excess), jnp.zeros((), excess.dtype)
    return Duals(none, none, none[0], none[0], zero + jnp.inf, zero)


def backward(
    problem: ControlProblem, local: Expansion, law: Law, costs: Array, duals: Duals, damping: Float[Array, ""]
) -> tuple[Pass, Duals]:
    """The step to the minimum of an expansion within its limits."""
    (steps, n, _), eps, absent = local.jacobian.shape, jnp.finfo(costs.dtype).eps, local.excess == -jnp.inf
    size, input_scale, scale = _scales(problem, local, law, costs)
    kinds = np.repeat([2, 1, 0], [*problem.counts, len(scale) - sum(problem.counts)])
    soft = jnp.where((kinds == 0) & ~absent.all(0), scale, jnp.inf).min()
    units = jnp.where((kinds == 0) & (soft < jnp.inf), soft, scale)
    priority = (_PRIORITY**kinds).astype(costs.dtype)
    prices = jnp.where(
        duals.prices > 0, duals.prices, (1e3 if problem.quadratic else 10) * size / units * priority
    )
    price = (prices * scale / priority).min()

    by_inputs = size / steps / input_scale**2
    local = local._replace(
        hessian=local.hessian + jnp.diag(jnp.pad(damping * by_inputs, (n, 0)))[None],
        excess=jnp.where(absent, -scale / eps**2, local.excess),
    )
    # Near the optimum the last multipliers are nearly right, and the search starts near the boundary.
    nearness = jnp.clip(duals.decrease / size, eps**0.5, 1)
    centre, room = nearness * price / 10, jnp.sqrt(nearness) * scale
    multiplier = duals.multipliers + centre / (jnp.maximum(-local.excess, 0) + room)
    least = centre / (jnp.maximum(local.excess, 0) + room)
    multiplier, margin = jnp.minimum(multiplier, prices - least), jnp.maximum(prices - multiplier, least)
    start = interior.Interior(centre / multiplier, centre / margin, multiplier, margin)
    resolution = eps**0.75 * scale
    found = interior.minimum(local, start, resolution, min(eps / 8, 1e-11) * size)

    dz = jnp.hstack([found.states[:-1], found.inputs])
    pulls = found.multiplier * scale * scale > found.slack * size / steps
    multipliers = jnp.where(pulls, found.multiplier, 0)
    breached = multipliers > 0.999 * prices
    reached = local.excess + (local.normals * dz[:, None]).sum(-1)
    typical = jnp.where(breached, 0, multipliers) + size / steps / scale
    duals = duals._replace(
        multipliers=multipliers,
        stiffness=jnp.where(pulls & ~breached, typical / (resolution), 0),
        prices=prices,
        curvature=10 * typical.max(0) / scale,
        breach=jnp.where(breached, jnp.maximum(reached, 0) * prices / prices.min(), 0).sum(),
    )
    bent = (local.hessian * dz[:, None] * dz[..., None]).sum()
    bent += found.states[-1] @ local.last_hessian @ found.states[-1]
    decrease = abs(bent) / 2 + duals.penalty(local.excess) - (multipliers * local.excess).sum()
    change = found.inputs + (found.gain * found.states[:-1, None]).sum(-1)
    solved = found.error <= eps**0.5 * (size + abs(multipliers * local.excess).sum())
    flat, stiffness = jnp.zeros((steps + 1, n, n), dz.dtype), jnp.broadcast_to(by_inputs, change.shape)
    return (
        Pass(change, found.gain, found.costates, flat, stiffness, decrease, solved & jnp.isfinite(decrease)),
        duals._replace(decrease=decrease),
    )


def _scales(problem: ControlProblem, local: Expansion, law: Law, costs: Array) -> tuple[Array, Array, Array]:
    """Typical sizes of the cost, of each input and of each entry of the excess. None of them is zero."""
    n, width = law.states.shape[-1], (problem.upper - problem.lower).max(0)
    curvature, guess = abs(jnp.diagonal(local.hessian, 0, 1, 2)[:, n:]).max(0), abs(law.inputs).mean(0) + 1
    small = jnp.minimum(width, guess)
    size, effort = abs(costs).sum(), ((abs(local.gradient[:, n:]).max(0) + curvature * small) * small).sum()
    size = jnp.where(size > jnp.finfo(size.dtype).eps * effort, size, jnp.where(effort > 0, effort, 1))
    inputs = jnp.minimum(width, jnp.sqrt(size / curvature))
    inputs = jnp.where((inputs > 0) & (inputs < jnp.inf), inputs, guess)
    states = abs(law.states).mean(0) + (abs(local.jacobian[..., n:]).mean(0) * inputs).sum(-1)
    terms = (abs(local.normals).mean(0) * jnp.concatenate([states / 100, inputs / 3])).sum(-1)
    present = local.excess > -jnp.inf
    excess = (
        jnp.where(present, abs(local.excess), 0).sum(0) / jnp.maximum(present.sum(0, costs.dtype), 1) + terms
    )
    return size, inputs, jnp.where(excess > 0, excess, 1)
