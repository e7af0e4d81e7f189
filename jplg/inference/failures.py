"""Derivatives of a batch in which a failed trajectory adds zero and disturbs no other.

Masking the outputs alone would leave 0 × NaN in the gradient of any array that the batch shares. Each
function here has its own way to keep the NaN out, for its own kind of output.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, PyTree

from jplg.inference.blocks import Blocks, Outcome, Rows, Run, in_lanes, is_float, map_blocks

Moving = dict[int, Array]
"""Tangents, by the position of their array among the leaves."""


def by_substitution(run: Run, blocks: Blocks, rows: Rows) -> Outcome:
    """For any outputs, in lanes. Derivatives are found with a sound trajectory in each failure's place."""
    evaluate = functools.partial(map_blocks, in_lanes(run), blocks)

    def rule(again: Callable[[], Outcome], rows: Rows, moving: Moving) -> tuple[Outcome, Any]:
        outputs, status = again()
        sound = jnp.broadcast_to(status == 0, (rows.size,))
        order = jnp.where(sound, jnp.arange(rows.size), jnp.argmax(sound)) if rows.size > 1 else None

        def substituted(moved: Moving) -> Outcome:
            held = {i: _mask(sound, leaf, lax.stop_gradient(leaf)) for i, leaf in moved.items()}
            results = evaluate(rows._replace(leaves=_with(rows.leaves, held), order=order))
            return jax.tree.map(lambda a: _mask(sound, a, 0) if is_float(a) else a, results)

        return (outputs, status), jax.jvp(substituted, ({i: rows.leaves[i] for i in moving},), (moving,))[1]

    return _with_rule(evaluate, rule, rows)


def by_scores(run: Run, gradient: Run | None, blocks: Blocks, rows: Rows) -> Outcome:
    """For one number a trajectory, in lanes, where `gradient` gives it along with each lane's gradient.

    This saves the second forward pass that `by_substitution` needs. Higher derivatives are those of `run`,
    and so is the first if there is no `gradient`.
    """

    def rule(_: Any, rows: Rows, moving: Moving) -> tuple[Outcome, Any]:
        def sound(value: Array, scores: Any, status: Array) -> Outcome:
            return (value, {i: jnp.where(status == 0, scores[i], 0) for i in moving}), status

        def by_autodiff(inputs: PyTree) -> Outcome:
            leaves = jax.tree.leaves(inputs)
            width = max(leaf.shape[-1] for leaf in leaves)

            def total(own: Moving) -> tuple[Array, Outcome]:
                value, status = run(rows.structure.unflatten(_with(leaves, own)))
                return value.sum(), (value, status)

            own = {i: jnp.broadcast_to(leaves[i], (*leaves[i].shape[:-1], width)) for i in moving}
            scores, (value, status) = jax.grad(total, has_aux=True)(own)
            return sound(value, scores, status)

        def by_hand(inputs: PyTree) -> Outcome:
            assert gradient is not None
            (value, scores), status = gradient(inputs)
            return sound(value, jax.tree.leaves(scores), status)

        slow, fast = (functools.partial(map_blocks, in_lanes(f), blocks) for f in (by_autodiff, by_hand))
        (value, scores), status = slow(rows) if gradient is None else with_derivatives_of(slow, fast, rows)
        tangents = rows._replace(leaves=[moving.get(i) for i in range(len(rows.leaves))])
        moved = tangents.complete(tangents.take())
        slope = sum((score * moved[i]).sum(tuple(range(1, score.ndim))) for i, score in scores.items())
        return (value, status), (slope, _no_tangent(status))

    return _with_rule(functools.partial(map_blocks, in_lanes(run), blocks), rule, rows)


def by_masking(evaluate: Callable[[Rows], Outcome], rows: Rows, every: bool) -> Outcome:
    """For a route on which a NaN can come only from what all trajectories share, or else voids them all.

    Args:
        evaluate: The function.
        rows: Its inputs.
        every: Whether one failure, in any lane of an outer `vmap` too, leaves all without derivatives.
    """

    def rule(_: Any, rows: Rows, moving: Moving) -> tuple[Outcome, Any]:
        value, linear, status = jax.linearize(
            lambda moved: evaluate(rows._replace(leaves=_with(rows.leaves, moved))),
            {i: rows.leaves[i] for i in moving},
            has_aux=True,
        )
        usable = ~in_any_lane((status != 0).any()) if every else (status == 0).any()
        slope = linear({i: jnp.where(usable, tangent, 0) for i, tangent in moving.items()})
        sound = jnp.broadcast_to(usable & (status == 0), (rows.size,))
        slope = jax.tree.map(lambda a: _mask(sound, a, 0) if is_float(a) else a, slope)
        return (value, status), (slope, _no_tangent(status))

    return _with_rule(evaluate, rule, rows)


def with_derivatives_of(
    source: Callable[[Rows], Outcome], evaluate: Callable[[Rows], Outcome], rows: Rows
) -> Outcome:
    """The values of `evaluate`, which `source` replaces under differentiation."""

    def rule(_: Any, rows: Rows, moving: Moving) -> tuple[Outcome, Any]:
        def moved(leaves: Moving) -> Outcome:
            return source(rows._replace(leaves=_with(rows.leaves, leaves)))

        return jax.jvp(moved, ({i: rows.leaves[i] for i in moving},), (moving,))

    return _with_rule(evaluate, rule, rows)


@custom_vmap
def in_any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag, but one answer for all under `vmap`, where `cond` would otherwise run both branches."""
    return flag


@in_any_lane.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_lane(flags.any()), False


def _with_rule(
    evaluate: Callable[[Rows], Outcome], rule: Callable[..., tuple[Outcome, Any]], rows: Rows
) -> Outcome:
    structure, size = rows.structure, rows.size

    @jax.custom_jvp
    def guarded(leaves: list[Array], sources: list[Array | None]) -> Outcome:
        return evaluate(Rows(structure, leaves, sources, size))

    def jvp(primals: Any, tangents: Any) -> tuple[Outcome, Any]:
        moving = {
            i: tangent for i, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)
        }
        return rule(lambda: guarded(*primals), Rows(structure, primals[0], primals[1], size), moving)

    guarded.defjvp(jvp, symbolic_zeros=True)
    return guarded(rows.leaves, rows.sources)


def _with(leaves: list[Array], replacements: Moving) -> list[Array]:
    return [replacements.get(i, leaf) for i, leaf in enumerate(leaves)]


def _mask(sound: Bool[Array, " K"], array: Array, other: Any) -> Array:
    keep = sound if len(array) == len(sound) else sound.any(keepdims=True)
    return jnp.where(keep.reshape(-1, *[1] * (array.ndim - 1)), array, other)


def _no_tangent(status: Array) -> Any:
    return jax.custom_derivatives.zero_from_primal(status, symbolic_zeros=True)
