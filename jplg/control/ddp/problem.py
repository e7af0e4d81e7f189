"""An optimal control problem: its paths, their costs and limits, and its expansion about a path."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jplg._jax.tracing import Traced, varying_alike
from jplg.core.geometry import Geometry


def dot(a: Array, b: Array) -> Array:
    """Along the last axes. A short sum is written out, since XLA's own reduction is slow on a batch."""
    terms = a * b
    return (
        functools.reduce(lax.add, jnp.unstack(terms, axis=-1)) if 0 < terms.shape[-1] <= 8 else terms.sum(-1)
    )


class ControlProblem(eqx.Module):
    """Minimise the sum of `cost(x, u, row)` and `final_cost(x, last_row)`, along `move(x, u, row)`.

    Attributes:
        lower, upper: The limits of the inputs.
        rates: Those of their moves. The state then ends with the previous input.
        excess: `excess(x, u, row)` must not be positive. It holds the limits of the inputs, then those of
            their moves, and then the others. It is -inf where there is no limit, and None if
            only the inputs have any.
        counts: How many of its entries are of the first kind, and of the second.
        reach: If only the first steps count, how many. The state then stays where they leave it.
        quadratic: Whether the costs are quadratic, and the dynamics and the excess affine.
    """

    move: Traced
    cost: Traced
    final_cost: Traced
    excess: Traced | None
    rows: PyTree
    last_row: PyTree
    start: Float[Array, " n"]
    lower: Float[Array, "T l"]
    upper: Float[Array, "T l"]
    rates: tuple[Float[Array, "T l"], Float[Array, "T l"]] | None
    counts: tuple[int, int] = eqx.field(static=True)
    geometry: Geometry = eqx.field(static=True)
    quadratic: bool = eqx.field(static=True, default=False)
    reach: Int[Array, ""] | None = None

    def minus(self, x: Array, other: Array) -> Array:
        """The step from one state to another, with angles going the short way round."""
        return self.geometry.nearest(x, other) - other

    def counted(self, series: Array, otherwise: float = 0) -> Array:
        """A series with `otherwise` beyond the reach. A row after the last step goes with that step."""
        if self.reach is None:
            return series
        steps = jnp.minimum(jnp.arange(len(series), dtype=jnp.int32), len(self.lower) - 1)
        return jnp.where(jnp.expand_dims(steps < self.reach, range(1, series.ndim)), series, otherwise)


class Law(NamedTuple):
    """u = inputs[t] - gain[t] (x - states[t])."""

    states: Float[Array, "T+1 n"]
    inputs: Float[Array, "T l"]
    gain: Float[Array, "T l n"]


class Solution(NamedTuple):
    """A local optimum.

    Attributes:
        costates: The slopes of the remaining cost.
        multipliers: Those of the cost by each entry of the excess.
        stiffness: For an entry that binds, a curvature beside which the cost's is negligible; otherwise 0.
        breach: The sum of the entries that cannot be brought to 0.
        side: With no excess, -1 or 1 for an input at its limit.
    """

    law: Law
    costates: Float[Array, "T+1 n"]
    multipliers: Float[Array, "T p"]
    stiffness: Float[Array, "T p"]
    breach: Float[Array, ""]
    side: Int[Array, "T l"]
    converged: Bool[Array, ""]
    finite: Bool[Array, ""]
    steps: Int[Array, ""]


class Expansion(NamedTuple):
    """Derivatives by z = (x, u) at each step, and by the last state; and the excess with its `normals`."""

    jacobian: Float[Array, "T n z"]
    gradient: Float[Array, "T z"]
    hessian: Float[Array, "T z z"]
    normals: Float[Array, "T p z"]
    excess: Float[Array, "T p"]
    last_gradient: Float[Array, " n"]
    last_hessian: Float[Array, "n n"]

    def bend(self, dx: Float[Array, "rows n"], du: Float[Array, "T l"]) -> Float[Array, ""]:
        """The second derivative of the cost along a change of the path."""
        dz = jnp.hstack([dx[:-1], du])
        return (self.hessian * dz[:, None] * dz[..., None]).sum() + dx[-1] @ self.last_hessian @ dx[-1]


def step_costs(problem: ControlProblem, states: Array, inputs: Array) -> Float[Array, " rows"]:
    """The cost of each step, and then the final cost."""
    running = jax.vmap(problem.cost)(states[:-1], inputs, problem.rows)
    return problem.counted(jnp.append(running, problem.final_cost(states[-1], problem.last_row)))


def excesses(problem: ControlProblem, states: Array, inputs: Array) -> Float[Array, "T p"]:
    if problem.excess is None:
        return inputs[:, :0]
    return problem.counted(jax.vmap(problem.excess)(states[:-1], inputs, problem.rows), -jnp.inf)


def admissible(u: Array, previous: Array, lower: Array, upper: Array, rates: tuple | None) -> Array:
    """The nearest input within its limits, and within those of its move as far as the two agree."""
    return jnp.clip(
        u if rates is None else jnp.clip(u, previous + rates[0], previous + rates[1]), lower, upper
    )


def roll(problem: ControlProblem, law: Law) -> tuple[Array, Array]:
    """The states and inputs under a law."""

    def step(x: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
        nominal, u, gain, limits, row, counts = now
        u = admissible(u - dot(gain, problem.minus(x, nominal)), x[-len(u) :], *limits)
        after = problem.move(x, u, row)
        after = after if counts is None else jnp.where(counts, after, x)
        return after, (after, u)

    counts = None if problem.reach is None else jnp.arange(len(law.inputs), dtype=jnp.int32) < problem.reach
    series = (law.states[:-1], *law[1:], (problem.lower, problem.upper, problem.rates), problem.rows, counts)
    states, inputs = lax.scan(step, varying_alike(problem.start, problem, law), series)[1]
    return jnp.vstack([problem.start, states]), inputs


def expand(
    problem: ControlProblem, states: Array, inputs: Array, costates: Array, multipliers: Array
) -> tuple[Expansion, Float[Array, "T z z"]]:
    """The expansion with the Hessians of the costs, and what the dynamics and the excess add to those."""
    n = states.shape[-1]

    def at(z: Array, weights: Array, row: PyTree) -> tuple[Array, ...]:
        def cost(z: Array) -> Array:
            return problem.cost(z[:n], z[n:], row)

        def both(z: Array) -> Array:
            parts = (problem.move, problem.excess)
            return jnp.concatenate([part(z[:n], z[n:], row) for part in parts if part is not None])

        def weighted(z: Array) -> tuple[Array, Array]:
            return (weights * (values := both(z))).sum(), values

        bend, slopes = jax.jacfwd(jax.grad(weighted, has_aux=True))(z)
        return slopes[:n], *jax.jacfwd(jax.value_and_grad(cost))(z), slopes[n:], bend

    last = jax.value_and_grad(lambda x: problem.final_cost(x, problem.last_row))
    points, weights = jnp.hstack([states[:-1], inputs]), jnp.hstack([costates[1:], multipliers])
    *running, bend = map(problem.counted, jax.vmap(at)(points, weights, problem.rows))
    ends = problem.reach is None or problem.reach >= len(inputs)
    final = [jnp.where(ends, a, 0) for a in jax.jacfwd(last)(states[-1])]
    return Expansion._make([*running, excesses(problem, states, inputs), *final]), bend
