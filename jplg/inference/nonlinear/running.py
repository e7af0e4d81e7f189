"""Running a scan in lanes, over trees of arrays that each know their own batch axes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jplg._jax.lanewise import _is_plain
from jplg.core.checks import broadcast_batches
from jplg.inference.batching import align, run_batch, run_rows
from jplg.inference.blocks import Blocks
from jplg.inference.failures import by_scores
from jplg.inference.series import scan_series
from jplg.methods.traced import Traced

_SMALL_MODEL = 2048
"""Up to this many numbers, a gradient for each lane costs less than the forward pass that it saves."""


@dataclasses.dataclass
class Batched:
    """An array whose last `core` axes are its own, and the others batch axes. It is a leaf of a pytree."""

    array: Any
    core: int

    @property
    def batch(self) -> tuple[int, ...]:
        return self.array.shape[: self.array.ndim - self.core]


def batched(array: Any, core: int) -> Batched | None:
    return None if array is None else Batched(array, core)


def shared(tree: PyTree) -> PyTree:
    """Arrays that are the same for the whole batch and at every step."""
    return jax.tree.map(lambda a: Batched(a[None], a.ndim + 1), tree)


def batch_of(named: dict[str, PyTree]) -> tuple[int, ...]:
    shapes = {name: [leaf.batch for leaf in jax.tree.leaves(tree)] for name, tree in named.items()}
    return broadcast_batches({name: np.broadcast_shapes(*found) for name, found in shapes.items()})


def run(
    function: Callable[..., Any], inputs: PyTree, batch: tuple[int, ...], blocks: Blocks
) -> tuple[Any, Array]:
    """`run_batch` on a tree of `Batched` arrays. The outputs have the whole batch's axes."""
    inputs = jax.tree.map(lambda leaf: align(leaf.array, leaf.core, batch), inputs)
    outputs, status = run_batch(function, inputs, batch, blocks)
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]), outputs), status


def run_for_totals(
    function: Callable[..., Any], inputs: PyTree, batch: tuple[int, ...], blocks: Blocks
) -> tuple[Array, Array]:
    """As `run`, for one number a trajectory. If the batch shares little, each lane takes its own gradient."""
    common = sum(leaf.array.size for leaf in jax.tree.leaves(inputs) if not leaf.batch)
    parts = jax.tree.leaves(inputs, is_leaf=lambda node: isinstance(node, Traced))
    # That gradient is taken in reverse mode, which cannot pass through a while loop.
    loops = not all(_is_plain(part.jaxpr) for part in parts if isinstance(part, Traced))
    if loops or common > _SMALL_MODEL or math.prod(batch) == 1:
        return run(function, inputs, batch, blocks)

    inputs = jax.tree.map(lambda leaf: align(leaf.array, leaf.core, batch), inputs)
    return run_rows(functools.partial(by_scores, function, None, blocks), inputs, batch)


def in_every_lane(tree: PyTree, like: PyTree) -> PyTree:
    """Give arrays as many lanes as any in `like` has."""
    count = max(leaf.shape[-1] for leaf in jax.tree.leaves(like))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], count)), tree)


scan_time = functools.partial(scan_series, recompute=True)
"""Approximate steps have many intermediate arrays, which cost more to store than to work out again."""


def choose(where: Array, new: PyTree, old: PyTree) -> PyTree:
    """The new arrays in some lanes, and the old in the others."""
    return jax.tree.map(lambda a, b: jnp.where(where, a, b), new, old)
