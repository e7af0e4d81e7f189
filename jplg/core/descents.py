"""Many small minimisations at once. Each stops on its own, and from then on costs nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jplg.core import lbfgs
from jplg.core.lbfgs import Descent, Limits, Point


class Minima(NamedTuple):
    """For each problem, the best point. A `history` repeats its last value after `steps`."""

    position: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    converged: np.ndarray
    steps: np.ndarray
    history: np.ndarray


def descend_each(
    evaluate: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    positions: np.ndarray,
    limits: Limits,
    watch: Callable[[np.ndarray, Descent], Any] | None = None,
    proposer: tuple[Callable[[np.ndarray, Point, Any], Any], Any] | None = None,
) -> Minima:
    """Run L-BFGS from each row of `positions`.

    Args:
        evaluate: From the indices of some problems and their positions to their values and gradients.
        positions: `(K, P)` starts.
        limits: When to stop. `steps` and `tolerance` may have an entry for each problem.
        watch: Sees the indices and the states of the running problems after each evaluation, and may return
            a mask of those to abandon.
        proposer: Another optimiser, which is told the indices too, and its first memories.
    """
    count, size = positions.shape
    memory = lbfgs.no_pairs(positions, min(lbfgs.MEMORY, 2 * size + 4)) if proposer is None else proposer[1]
    state, active = lbfgs.begin(positions, int(np.max(limits.steps)), memory), np.arange(count)
    found = Minima(*map(np.copy, (*state.best, state.converged, state.steps, state.history)))
    while len(active):
        own = Limits._make(np.asarray(limit)[active] if np.ndim(limit) else limit for limit in limits)
        propose = None if proposer is None else lambda *args: proposer[0](active, *args)  # noqa: B023
        with np.errstate(all="ignore"):  # A failed trial shows as NaN, which the steps test for.
            position = lbfgs.trial(state)
            state = lbfgs.advance(state, Point(position, *evaluate(active, position)), own, propose)
            abandoned = None if watch is None else watch(active, state)
        done = state.done if abandoned is None else state.done | abandoned
        if done.any():
            for whole, part in zip(
                found, (*state.best, state.converged, state.steps, state.history), strict=True
            ):
                whole[active[done]] = part[done]
            active, state = active[~done], jax.tree.map(lambda array: array[~done], state)  # noqa: B023
    return found
