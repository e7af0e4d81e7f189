"""Keeping failed trajectories out of the derivatives of the others.

Masking a failed trajectory's outputs is not enough: 0 × NaN would still reach the gradient of any array that
the batch shares. So each step is differentiated with a healthy trajectory in the place of each failed one.
Afterwards `nan_for` gives the failed ones their NaN, in value and in derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int, PyTree

from jplg.core.checks import full_precision
from jplg.core.status import nan_where

Step = Callable[[Any, Any], tuple[Any, ...]]
"""From a state and a step's inputs, in lanes, to a tuple that begins with the next state and its `status`."""


def differentiable_where(keep: Bool[Array, " lanes"], tree: PyTree) -> PyTree:
    """The same values, constant outside some lanes. An array that the lanes share is so if none is kept."""

    def mask(a: Array) -> Array:
        return jnp.where(keep.any() if a.shape[-1] == 1 else keep, a, lax.stop_gradient(a))

    return jax.tree.map(lambda a: mask(a) if eqx.is_inexact_array(a) else a, tree)


def guarded(step: Step, state: PyTree, now: PyTree, wanted: Bool[Array, " _lanes"] | None = None) -> Any:
    """`step(state, now)`, without derivatives in the lanes that fail or are not `wanted`.

    A gradient stores only the step's arguments, and works the rest out again while it is in cache. `step`
    must not close over traced values.
    """
    leaves, structure = jax.tree.flatten((state, now))
    plain = jax.jit(lambda leaves: step(*jax.tree.unflatten(structure, leaves)))

    @jax.custom_jvp
    def call(leaves: list[Array], wanted: Array | None) -> Any:
        return plain(leaves)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def substituted(moving: dict[int, Array], leaves: list[Array], healthy: Array) -> Any:
        donor = jnp.argmax(healthy).astype(jnp.uint32)

        def substitute(i: int, a: Array) -> Array:
            if a.shape[-1] == 1:
                return differentiable_where(healthy, moving[i]) if i in moving else a
            return jnp.where(healthy, moving.get(i, a), lax.dynamic_index_in_dim(a, donor, a.ndim - 1))

        return differentiable_where(healthy, plain([substitute(i, a) for i, a in enumerate(leaves)]))

    @full_precision
    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (leaves, wanted), outputs = primals, call(*primals)
        healthy = (outputs[0].status == 0) & (True if wanted is None else wanted)
        changes = {i: a for i, a in enumerate(tangents[0]) if not isinstance(a, SymbolicZero)}
        moved = functools.partial(substituted, leaves=lax.stop_gradient(leaves), healthy=healthy)
        return outputs, jax.jvp(moved, ({i: leaves[i] for i in changes},), (changes,))[1]

    call.defjvp(rule, symbolic_zeros=True)
    return call(leaves, wanted)


def nan_for(status: Int[Array, "..."], inputs: PyTree, order: int | None = None) -> Float[Array, "..."]:
    """`nan_where` for a tree of `Batched` inputs."""
    return nan_where(status != 0, ((leaf.array, leaf.core) for leaf in jax.tree.leaves(inputs)), order)
