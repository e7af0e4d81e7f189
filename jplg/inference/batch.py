"""Running a function across a batch: a share on each device, and there a block of trajectories at a time.

Outside a scan batch axes come first and broadcast. Inside they are one last axis, the lanes. A trajectory
that fails has no derivatives on the way, and NaN in the end.
"""

import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jplg._jax.deferred import deferred
from jplg._jax.tracing import in_shard_map, plain_types
from jplg._jax.vanishing import change
from jplg.core.backend import ACCELERATOR_MEMORY, AnyArray
from jplg.core.checks import broadcast_batches
from jplg.core.status import nan_where


@dataclasses.dataclass(eq=False)
class Batched:
    """An array whose last `core` axes are its own, and the others batch axes. It is a leaf of a pytree."""

    array: Any
    core: int

    @property
    def batch(self) -> tuple[Any, ...]:
        return self.array.shape[: self.array.ndim - self.core]

    def broadcast(self, batch: tuple[Any, ...]) -> Shaped[Array, "..."]:
        return jnp.broadcast_to(self.array, batch + self.array.shape[len(self.batch) :])


def batched(array: Any, core: int) -> Any:
    return None if array is None else Batched(array, core)


def shared(tree: PyTree) -> PyTree:
    """Arrays that are the same for the whole batch and at every step."""
    return jax.tree.map(lambda a: Batched(a[None], a.ndim + 1), tree)


def batch_of(named: dict[str, PyTree]) -> tuple[Any, ...]:
    """The batch shape of some trees of `Batched` arrays. The names are for the error if there is none."""
    shapes = {name: [leaf.batch for leaf in jax.tree.leaves(tree)] for name, tree in named.items()}
    return broadcast_batches({name: jnp.broadcast_shapes((), *found) for name, found in shapes.items()})


def align(array: Shaped[Array, "..."], core: int, batch: tuple[Any, ...]) -> Shaped[Array, "..."]:
    """Give an array with `core` axes of its own as many leading axes as the batch has."""
    return array.reshape((1,) * (len(batch) + core - array.ndim) + array.shape)


def widen(tree: PyTree, like: PyTree) -> PyTree:
    """Give arrays as many lanes as any in `like` has."""
    lanes = jnp.broadcast_shapes(*(leaf.shape[-1:] for leaf in jax.tree.leaves(like)))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, a.shape[:-1] + lanes), tree)


def choose(where: Bool[Array, "..."], new: PyTree, old: PyTree) -> PyTree:
    """The new arrays in some lanes, and the old in the others."""
    return jax.tree.map(lambda a, b: jnp.where(where, a, b), new, old)


def differentiable_where(keep: Bool[Array, " lanes"], tree: PyTree) -> PyTree:
    """The same values, constant outside some lanes. An array that the lanes share is so if none is kept."""
    anywhere = keep.any()

    def mask(a: Array) -> Array:
        # Not `jnp.where`, which is a jitted function and takes five times as long to differentiate.
        kept = jnp.broadcast_to(anywhere if a.shape[-1] == 1 else keep, a.shape)
        return lax.select(kept, a, lax.stop_gradient(a))

    return jax.tree.map(lambda a: mask(a) if eqx.is_inexact_array(a) else a, tree)


def nan_for(status: Int[Array, "..."], inputs: PyTree, order: int | None = None) -> Float[Array, "..."]:
    """`nan_where` for a tree of `Batched` inputs."""
    return nan_where(status != 0, ((leaf.array, leaf.core) for leaf in jax.tree.leaves(inputs)), order)


Outcome = tuple[PyTree, Int[Array, "..."]]
"""Outputs, and the status of each trajectory."""

gradient_memory = contextvars.ContextVar("gradient_memory", default=2**25)
"""How many numbers a loop may store for its gradient. A larger loop stores a few, and recomputes the rest."""


class Cost(NamedTuple):
    """The size of one trajectory: its steps, the rows of a step's matrices, and the points evaluated."""

    steps: Any
    rows: int
    points: int = 1

    @property
    def known_steps(self) -> int:
        return self.steps if isinstance(self.steps, int) else 1000  # It is symbolic under `jax.export`.

    def cpu_block(self, size: int) -> int:
        """How many of a batch's trajectories stay in cache."""
        # The points of a small state stay in cache beside it.
        crowding = max(1 if self.points <= self.rows or self.rows <= 8 else 2, self.points // (4 * self.rows))
        block = max(2, (128 if self.rows <= 24 else 64) // crowding)
        # A loop over two blocks only adds to compiling, unless they are small enough to run as one kernel.
        return 2 * block if 5 < self.rows <= 8 and size <= 2 * block else block

    @property
    def accelerator_block(self) -> int:
        """How many fit in memory, with a step's temporaries and a gradient's checkpoints."""
        return max(2, ACCELERATOR_MEMORY // (self.state * (32 + 2 * math.isqrt(self.known_steps))))

    @property
    def state(self) -> int:
        return self.rows * max(self.rows, self.points)


def run(function: Callable[[Any], Outcome], inputs: PyTree, batch: tuple[Any, ...], cost: Cost) -> Outcome:
    """Apply a function of arrays in lanes to `Batched` arrays, and give outputs whose batch axes come first.

    An input that the batch shares reaches `function` with one lane, and an output with one lane comes back
    with batch axes of length one. A trajectory whose status is set has no derivatives.
    """
    structure = jax.tree.structure(inputs)

    def in_lanes(arrays: list[Array]) -> Outcome:
        outputs, status = function(jax.tree.unflatten(structure, [jnp.moveaxis(a, 0, -1) for a in arrays]))
        outcome = differentiable_where(status == 0, outputs), status
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), outcome)

    outputs, status = _flattened(functools.partial(_on_one_device, in_lanes, cost), inputs, batch)
    return outputs, jnp.broadcast_to(status, batch)


def on_each_device(
    function: Callable[[int, PyTree], PyTree], inputs: PyTree, batch: tuple[Any, ...]
) -> PyTree:
    """Apply `function(size, arrays)` to each device's share of `Batched` arrays, with one batch axis."""

    def local(size: int, arrays: list[Array], sources: list[Any]) -> PyTree:
        rows = [_rows(a, source, None) for a, source in zip(arrays, sources, strict=True)]
        return function(size, jax.tree.unflatten(jax.tree.structure(inputs), rows))

    return _flattened(local, inputs, batch)


def mesh_of(arrays: PyTree) -> Any:
    """The mesh of several devices on which the arrays lie, unless they are inside `shard_map` already."""
    meshes = (mesh for array in jax.tree.leaves(arrays) if (mesh := jax.typeof(array).sharding.mesh).size > 1)
    return None if in_shard_map() else next(meshes, None)


def _flattened(local: Callable[..., PyTree], inputs: PyTree, batch: tuple[Any, ...]) -> PyTree:
    """Apply `local(size, arrays, sources)` on each device, with the batch as one axis."""
    leaves, size = jax.tree.leaves(inputs), math.prod(batch)
    arrays = [a.array.reshape(math.prod(a.batch), *a.array.shape[len(a.batch) :]) for a in leaves]
    sources = [_source(leaf, batch) for leaf in leaves]
    if in_shard_map():
        # A deferred function sees plain arrays, so no loop or model need say what varies across devices.
        whole = jax.jit(functools.partial(local, size))
        shapes = jax.eval_shape(whole, *plain_types((arrays, sources)))
        outputs = deferred(lambda _, *given: whole(*given), shapes, arrays, sources)
    elif (mesh := mesh_of(arrays)) is not None and size != 1:
        outputs = _on_each_device(local, size, arrays, sources, mesh)
    else:
        outputs = local(size, arrays, sources)
    return jax.tree.map(
        lambda a: a.reshape((batch if a.shape[0] == size else (1,) * len(batch)) + a.shape[1:]), outputs
    )


def _source(leaf: Batched, batch: tuple[Any, ...]) -> Array | None:
    """For an array broadcast along only some batch axes, the row of it that each trajectory uses."""
    if (size := math.prod(leaf.batch)) in (1, math.prod(batch)):
        return None
    return jnp.broadcast_to(align(jnp.arange(size).reshape(leaf.batch), 0, batch), batch).ravel()


def _on_one_device(function: Any, cost: Cost, size: Any, arrays: list[Array], sources: list[Any]) -> Outcome:
    def in_blocks(largest: int) -> Outcome:
        if not isinstance(size, int) or size <= largest:
            return function([_rows(a, source, None) for a, source in zip(arrays, sources, strict=True)])
        # Running a block again while it is in cache is quicker than fetching its record from fresh memory.
        recompute = size * cost.known_steps * cost.state > gradient_memory.get() // 16
        return _in_blocks(function, size, largest, recompute, arrays, sources)

    if not isinstance(size, int) or size <= min(cost.cpu_block(size), cost.accelerator_block):
        return in_blocks(size)

    def on_accelerator() -> Outcome:
        gradient_memory.set(ACCELERATOR_MEMORY // 2)
        return in_blocks(cost.accelerator_block)

    return lax.platform_dependent(
        cpu=lambda: in_blocks(cost.cpu_block(size)),
        default=lambda: contextvars.copy_context().run(on_accelerator),
    )


def _rows(array: AnyArray, source: Array | None, trajectories: Array | None) -> Any:
    """The rows for some trajectories, or for all."""
    index = trajectories if source is None else source if trajectories is None else source[trajectories]
    return array if index is None or array.shape[0] == 1 else jnp.take(array, index, 0, mode="clip")


def _in_blocks(
    function: Any, size: int, largest: int, recompute: bool, arrays: list[Array], sources: list[Any]
) -> Outcome:
    count = -(-size // largest)
    width = min(largest, -(-size // (16 * count)) * 16)
    blocks = jnp.minimum(jnp.arange(count * width), size - 1).reshape(count, width)
    pairs = list(zip(arrays, sources, strict=True))

    # Each block gathers its own values, so the data are never copied whole. The gradient of that gather
    # would write an array the size of the data for every block. So derivatives come in by blocks that are cut
    # outside the loop, whose value is not used and is never computed.
    def block(arguments: tuple[Array, list[Array | None]]) -> Outcome:
        index, moved = arguments
        return function(
            [
                _rows(a, source, index)
                if b is None
                else _rows(lax.stop_gradient(a), source, index) + change(b)
                for (a, source), b in zip(pairs, moved, strict=True)
            ]
        )

    def merge(array: Array) -> Array:
        return array[0] if array.shape[1] == 1 else array.reshape(blocks.size, *array.shape[2:])[:size]

    def split(array: Array, source: Array | None) -> Array:
        if source is not None:
            return _rows(array, source, blocks)
        room = [(0, blocks.size - size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, room).reshape(*blocks.shape, *array.shape[1:])

    moved = [split(a, source) if eqx.is_inexact_array(a) and len(a) > 1 else None for a, source in pairs]
    body = jax.checkpoint(block, prevent_cse=False) if recompute else block
    return jax.tree.map(merge, lax.map(body, (blocks, moved)))


def _on_each_device(function: Any, size: int, arrays: list[Array], sources: list[Any], mesh: Any) -> Outcome:
    """Give each device an equal share of the trajectories, so that sharded data stay where they are."""
    share = -(-size // mesh.size)
    split, whole = jax.P(mesh.axis_names), jax.P()

    def local(arrays: list[Array], sources: list[Array | None]) -> Outcome:
        outputs = function(share, arrays, sources)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (share, *a.shape[1:])), outputs)

    specs = [split if len(array) == size else whole for array in arrays]
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs, split), out_specs=split, check_vma=False)

    def extend(array: Array, spec: Any) -> Array:
        if spec == split and (extra := share * mesh.size - size):
            # An array that does not divide evenly is not sharded along this axis, so nothing moves here.
            array = jnp.concatenate([array, jnp.repeat(array[-1:], extra, 0)])
        return jax.reshard(array, jax.NamedSharding(mesh, spec)) if mesh.explicit_axes else array

    sources = [None if source is None else extend(source, split) for source in sources]
    outputs = mapped(list(map(extend, arrays, specs)), sources)
    if mesh.explicit_axes and size % mesh.size:
        outputs = jax.reshard(outputs, jax.NamedSharding(mesh, whole))
    return jax.tree.map(lambda a: a[:size], outputs)
