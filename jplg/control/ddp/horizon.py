"""Reaching the horizon by doubling a short one.

Far ahead, the path of a first guess says nothing of the optimum's: a pendulum would settle for a plan with
many turns in it, an unstable plant would overflow, and a car would stay on its way through an obstacle. A
short plan, carried on by its feedback, is a better guess.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jplg._jax import loops
from jplg.control.ddp.problem import ControlProblem, Law, Solution, excesses, roll, step_costs
from jplg.control.ddp.search import search
from jplg.inference.batch import choose

LONG = 64
"""A search with no guess starts at half this horizon, if the plan's is longer."""

_SHORTEST = 4
"""A search that has ended beyond the limits starts again at this one."""

_HELD_FROM = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
"""A plan's last steps take no care of what follows. So its law at one of these shares of it goes on."""


class _Progress(NamedTuple):
    """The last solution and its horizon; the next horizon; and after a restart, the first solution."""

    last: Solution
    reached: Int[Array, ""]
    reach: Int[Array, ""]
    earlier: Solution


def by_doubling(
    problem: ControlProblem, guess: Law, warm: Bool[Array, ""], max_steps: int, tolerance: float
) -> Solution:
    """`search`, through shorter horizons where that helps. A `warm` guess is an earlier optimum."""
    horizon, restarts = len(guess.inputs), problem.excess is not None and not problem.quadratic
    if horizon <= LONG and not restarts:
        return search(problem, guess, max_steps, tolerance)
    reach = jnp.int32(horizon)
    if horizon > LONG:
        sizes, informed = abs(roll(problem, guess)[0]), warm | guess.inputs.any() | problem.quadratic
        reach = jnp.where(informed & (sizes.max() <= 1e3 * sizes[: LONG // 2].max()), reach, LONG // 2)

    def longer(now: _Progress) -> _Progress:
        part, final = dataclasses.replace(problem, reach=now.reach), now.reach == horizon
        left, loose = max_steps - now.last.steps, jnp.asarray(max(tolerance, 1e-4), problem.start.dtype)
        law = _extended(part, now.last.law, now.reached, guess)
        found = search(part, law, jnp.where(final, left, left // 4), jnp.where(final, tolerance, loose))
        found = found._replace(steps=now.last.steps + found.steps)
        again = restarts & final & ~warm & (found.breach > 0) & (now.earlier.steps == 0)
        doubled = _Progress(found, now.reach, jnp.minimum(2 * now.reach, horizon), now.earlier)
        return choose(
            again, _Progress(found, jnp.int32(0), jnp.int32(min(_SHORTEST, horizon)), found), doubled
        )

    blank = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(functools.partial(search, max_steps=1, tolerance=0), problem, guess)
    )
    start = _Progress(blank, jnp.int32(0), reach, blank)
    last, _, _, earlier = loops.while_loop(lambda now: now.reached < horizon, longer, start)
    better = last.converged & (last.breach < 0.999 * earlier.breach)
    return choose((earlier.steps == 0) | better, last, earlier._replace(steps=last.steps))


def _extended(problem: ControlProblem, short: Law, reached: Int[Array, ""], guess: Law) -> Law:
    """The best way to go on from a law of so many steps: least beyond the limits, and then cheapest."""

    def attempt(share: Array) -> tuple[Law, Array, Array]:
        held = (share * reached.astype(share.dtype)).astype(jnp.int32)

        def joined(ours: Array, guessed: Array) -> Array:
            steps = jnp.arange(len(ours), dtype=jnp.int32)
            own = jnp.expand_dims((steps < reached) | (held < reached), range(1, ours.ndim))
            return jnp.where(own, ours[jnp.minimum(steps, held)], guessed)

        path = roll(problem, law := jax.tree.map(joined, short, guess))
        total = step_costs(problem, *path).sum() + 0 * path[0].sum()
        beyond = jnp.maximum(excesses(problem, *path), 0).sum() + 0 * total
        return law, jnp.nan_to_num(beyond, nan=jnp.inf), jnp.nan_to_num(total, nan=jnp.inf)

    laws, beyond, totals = jax.vmap(attempt)(jnp.array(_HELD_FROM, problem.start.dtype))
    best = jnp.where(beyond <= 1.5 * beyond.min(), totals, jnp.inf).argmin()
    return jax.tree.map(lambda a: a[best], laws)
