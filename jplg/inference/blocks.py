"""Running a batch a block of trajectories at a time, without copying it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jplg._jax.vanishing import change

Outcome = tuple[PyTree, Int[Array, "..."]]
"""Outputs, and the status of each trajectory."""

Run = Callable[[PyTree], Outcome]
"""A function of the inputs of some trajectories. It must not close over traced values."""


class Blocks(NamedTuple):
    """How many trajectories run together: on a CPU what stays in cache, elsewhere what fits in memory."""

    cpu: int
    accelerator: int

    @staticmethod
    def sized(steps: int, rows: int) -> "Blocks":
        """For trajectories of `steps` steps, each of which works on matrices of `rows` rows."""
        # Sixteen lanes or fewer run far slower on a CPU, so only a gradient's memory may force so few.
        in_cache, in_memory = 128 if rows <= 8 else 64 if rows <= 24 else 32, 2**28 // (steps * rows**2)
        return Blocks(min(in_cache, max(8, in_memory)), max(256, in_memory))


class Rows(NamedTuple):
    """A batch of inputs, not yet broadcast or copied.

    Attributes:
        structure: The pytree of the inputs.
        leaves: Their arrays, each with one leading axis, of length one if the batch shares it.
        sources: For each array, its row for each trajectory, unless that is the trajectory's own number.
        size: The number of trajectories.
        order: Which trajectory to run in each place, unless it is each in turn.
    """

    structure: Any
    leaves: list[Any]
    sources: list[Array | None]
    size: int
    order: Int[Array, " K"] | None = None

    @property
    def inputs(self) -> PyTree:
        """The arrays as they stand, in their pytree."""
        return self.structure.unflatten(self.leaves)

    def select(self, pick: Callable[[PyTree], PyTree], shared: Array) -> "Rows":
        """Rows whose inputs are a pair: a part of these, and one more array that the batch shares."""
        places, structure = jax.tree.flatten((pick(self.structure.unflatten(range(len(self.leaves)))), -1))
        leaves, sources = [*self.leaves, shared[None]], [*self.sources, None]
        return Rows(
            structure, [leaves[i] for i in places], [sources[i] for i in places], self.size, self.order
        )

    def take(self, places: Int[Array, "..."] | None = None) -> list[Any]:
        """Rows of the arrays that are not shared: those for some places, or for all."""
        if self.order is not None:
            places = self.order if places is None else self.order[places]

        def rows(leaf: Array, source: Array | None) -> Array:
            index = places if source is None else source if places is None else source[places]
            return leaf if index is None else jnp.take(leaf, index, 0, mode="clip")

        pairs = zip(self.leaves, self.sources, strict=True)
        return [None if leaf is None or len(leaf) == 1 else rows(leaf, source) for leaf, source in pairs]

    def complete(self, taken: list[Array | None]) -> list[Any]:
        """The rows taken, with the shared arrays among them."""
        return [leaf if rows is None else rows for rows, leaf in zip(taken, self.leaves, strict=True)]


def in_lanes(run: Run) -> Run:
    """Adapt a function whose arrays have the batch last to arrays that have it first."""

    def batch_first(inputs: PyTree) -> Outcome:
        outputs = run(jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), inputs))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), outputs)

    return batch_first


def map_blocks(run: Run, blocks: Blocks, rows: Rows) -> Outcome:
    """Apply a function of batch-first arrays, in blocks whose size suits the platform."""
    if rows.size <= min(blocks):
        return _map_blocks(run, rows.size, rows)
    cpu, accelerator = (functools.partial(_map_blocks, run, size, rows) for size in blocks)
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def _map_blocks(run: Run, largest: int, rows: Rows) -> Outcome:
    if rows.size <= largest:
        return run(rows.structure.unflatten(rows.complete(rows.take())))
    count = -(-rows.size // largest)
    size = -(-rows.size // (8 * count)) * 8
    places = jnp.minimum(jnp.arange(count * size), rows.size - 1).reshape(count, size)
    constant = rows._replace(leaves=lax.stop_gradient(rows.leaves))

    # Values are gathered block by block, so the data are never copied whole. Derivatives come by a whole
    # copy, which vanishes: gathering them in the loop would touch every row at each block, in reverse mode.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(arguments: tuple[Array, list[Array | None]]) -> Outcome:
        index, changes = arguments
        pairs = zip(constant.take(index), changes, strict=True)
        taken = [value if moved is None else value + change(moved) for value, moved in pairs]
        return run(rows.structure.unflatten(rows.complete(taken)))

    def merge(array: Array) -> Array:
        return array[0] if array.shape[1] == 1 else array.reshape(places.size, *array.shape[2:])[: rows.size]

    changes = [a if a is not None and is_float(a) else None for a in rows.take(places)]
    return jax.tree.map(merge, lax.map(block, (places, changes)))


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
