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
from jplg.control.ddp.problem import ControlProblem, Expansion, Law, dot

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


class _Scales(NamedTuple):
    """Typical sizes, none of them zero: of the whole cost, of each input, and of each entry of the excess."""

    cost: Float[Array, ""]
    inputs: Float[Array, " l"]
    excess: Float[Array, " p"]


def backward(
    problem: ControlProblem, local: Expansion, law: Law, costs: Array, duals: Duals, damping: Float[Array, ""]
) -> tuple[Pass, Duals]:
    """The step to the minimum of an expansion within its limits."""
    (steps, n, _), eps = local.jacobian.shape, jnp.finfo(costs.dtype).eps
    size, input_scale, scale = scales = _scales(problem, local, law, costs)
    priority = _PRIORITY ** np.repeat([2, 1, 0], [*problem.counts, len(scale) - sum(problem.counts)])
    priority = priority.astype(costs.dtype)
    prices = jnp.where(duals.prices > 0, duals.prices, _first_prices(problem, scales, priority))
    by_inputs, resolution = size / steps / input_scale**2, eps**0.75 * scale
    local = local._replace(
        hessian=local.hessian + jnp.diag(jnp.pad(damping * by_inputs, (n, 0)))[None],
        excess=jnp.maximum(local.excess, -scale / eps),
    )
    start = _start(local.excess, duals._replace(prices=prices), scales, (prices * scale / priority).min())
    found = interior.minimum(local, start, resolution, min(eps / 8, 1e-11) * size)

    dz = jnp.hstack([found.states[:-1], found.inputs])
    pulls = found.multiplier * scale * scale > found.slack * size / steps
    multipliers = jnp.where(pulls, found.multiplier, 0)
    breached, reached = multipliers > 0.999 * prices, local.excess + dot(local.normals, dz[:, None])
    typical = jnp.where(breached, 0, multipliers) + size / steps / scale
    duals = duals._replace(
        multipliers=multipliers,
        stiffness=jnp.where(pulls & ~breached, typical / resolution, 0),
        prices=prices,
        curvature=10 * typical.max(0) / scale,
        breach=jnp.where(breached, jnp.maximum(reached, 0) * prices / prices.min(), 0).sum(),
    )
    decrease = abs(local.bend(found.states, found.inputs)) / 2
    decrease += duals.penalty(local.excess) - (multipliers * local.excess).sum()
    solved = jnp.isfinite(decrease) & (
        found.error <= eps**0.5 * (size + abs(multipliers * local.excess).sum())
    )
    change = found.inputs + dot(found.gain, found.states[:-1, None])
    flat, stiffness = jnp.zeros((steps + 1, n, n), dz.dtype), jnp.broadcast_to(by_inputs, change.shape)
    return Pass(change, found.gain, found.costates, flat, stiffness, decrease, solved), duals._replace(
        decrease=decrease
    )


def _first_prices(problem: ControlProblem, scales: _Scales, priority: np.ndarray) -> Float[Array, " p"]:
    """The limits of lowest priority have one price, so that the sum of their breaches is what is made least.

    A nonlinear problem starts low, or its first steps would go wherever the linearised limits hold.
    """
    units = jnp.where(priority == 1, jnp.where(priority == 1, scales.excess, jnp.inf).min(), scales.excess)
    return (1e3 if problem.quadratic else 10) * scales.cost / units * priority


def _start(excess: Float[Array, "T p"], duals: Duals, scales: _Scales, price: Array) -> interior.Interior:
    """Far enough inside for a multiplier to reach its price; or, near the optimum, close to the last ones."""
    nearness = jnp.clip(duals.decrease / scales.cost, jnp.finfo(excess.dtype).eps ** 0.5, 1)
    centre, room = nearness * price / 10, jnp.sqrt(nearness) * scales.excess
    below, above = (centre / (jnp.maximum(a, 0) + room) for a in (-excess, excess))
    multiplier = jnp.minimum(duals.multipliers + below, duals.prices - above)
    margin = jnp.maximum(duals.prices - duals.multipliers - below, above)
    return interior.Interior(centre / multiplier, centre / margin, multiplier, margin)


def _scales(problem: ControlProblem, local: Expansion, law: Law, costs: Array) -> _Scales:
    n, width = law.states.shape[-1], (problem.upper - problem.lower).max(0)
    curvature, guess = abs(jnp.diagonal(local.hessian, 0, 1, 2)[:, n:]).max(0), abs(law.inputs).mean(0) + 1
    # A guess may cost nothing, as no effort does. Then what a small input would cost stands in.
    small = jnp.minimum(width, guess)
    size, effort = abs(costs).sum(), ((abs(local.gradient[:, n:]).max(0) + curvature * small) * small).sum()
    size = jnp.where(size > jnp.finfo(size.dtype).eps * effort, size, jnp.where(effort > 0, effort, 1))
    inputs = jnp.minimum(width, jnp.sqrt(size / curvature))
    inputs = jnp.where((inputs > 0) & (inputs < jnp.inf), inputs, guess)
    states = abs(law.states).mean(0) + (abs(local.jacobian[..., n:]).mean(0) * inputs).sum(-1)
    terms = (abs(local.normals).mean(0) * jnp.concatenate([states / 100, inputs / 3])).sum(-1)
    # A limit that is infinite at some steps, or as good as that, says nothing of the scale.
    terms = jnp.where(terms > 0, terms, 1)
    return _Scales(size, inputs, terms + abs(jnp.maximum(local.excess, -100 * terms)).mean(0))
