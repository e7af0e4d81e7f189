"""Running a function written for lanes across a batch: in blocks, on every device, sparing failures."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int, PyTree, Shaped

from jplg.core.vanishing import change

Run = Callable[[PyTree], tuple[PyTree, Int[Array, "..."]]]
"""Maps inputs to outputs and a status. It must not close over traced values."""


class Blocks(NamedTuple):
    """How many trajectories run together: on a CPU what stays in cache, elsewhere what fits in memory."""

    cpu: int
    accelerator: int

    @staticmethod
    def sized(steps: int, rows: int) -> "Blocks":
        """For trajectories of `steps` steps, each of which works on matrices of `rows` rows."""
        return Blocks(32 if rows <= 12 else 16, max(256, 2**27 // (steps * rows**2)))


def align(array: Shaped[Array, "..."], core: int, batch: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Give an array with `core` axes of its own as many leading axes as the batch has."""
    return array.reshape((1,) * (len(batch) + core - array.ndim) + array.shape)


def run_batch(run: Run, inputs: PyTree, batch: tuple[int, ...], blocks: Blocks) -> tuple[PyTree, Array]:
    """Apply `run`, whose arrays have one trailing lane axis, to arrays with aligned leading batch axes.

    An input shared by the batch reaches `run` with one lane, and an output with one lane comes back with
    batch axes of length one. A trajectory whose status is set has no derivatives, and does not disturb
    those of the others.
    """
    return run_rows(functools.partial(in_blocks, run, blocks), inputs, batch)


def run_rows(
    run: Callable[..., tuple[PyTree, Array]], inputs: PyTree, batch: tuple[int, ...]
) -> tuple[PyTree, Array]:
    """As `run_batch`, for a function of `Rows` whose outputs have one leading axis."""
    leaves, structure = jax.tree.flatten(inputs)
    count = math.prod(batch)
    flat = [leaf.reshape(math.prod(leaf.shape[: len(batch)]), *leaf.shape[len(batch) :]) for leaf in leaves]
    sources = [_source(leaf.shape[: len(batch)], batch) for leaf in leaves]

    def guarded(leaves: list[Array], sources: list[Array | None], count: int) -> tuple[PyTree, Array]:
        return _sparing_failures(lambda *args: run(Rows(structure, *args)), count)(leaves, sources)

    meshes = [mesh for leaf in leaves if (mesh := jax.typeof(leaf).sharding.mesh).size > 1]
    if meshes and not meshes[0].manual_axes and count > 1:
        outputs, status = _on_each_device(guarded, flat, sources, count, meshes[0])
    else:
        outputs, status = guarded(flat, sources, count)

    def unflatten(leaf: Array) -> Array:
        return leaf.reshape((batch if len(leaf) == count else (1,) * len(batch)) + leaf.shape[1:])

    return jax.tree.map(unflatten, outputs), jnp.broadcast_to(unflatten(status), batch)


def _source(shape: tuple[int, ...], batch: tuple[int, ...]) -> Array | None:
    """For an array broadcast along only some batch axes, the row of it that each trajectory uses."""
    size = math.prod(shape)
    if size in (1, math.prod(batch)):
        return None
    return jnp.broadcast_to(jnp.arange(size).reshape(shape), batch).ravel()


class Rows(NamedTuple):
    """A batch of inputs, not yet broadcast or copied.

    Attributes:
        structure: The pytree of the inputs.
        leaves: Their arrays, each with one leading axis.
        sources: For each array, its row for each trajectory, unless that is the trajectory's own number.
        order: The trajectories to run, unless that is each in turn.
        count: How many there are.
    """

    structure: Any
    leaves: list[Array]
    sources: list[Array | None]
    order: Int[Array, " K"] | None
    count: int  # type: ignore[assignment]

    def take(self, positions: Int[Array, "..."] | None) -> list[Array | None]:
        """Rows of the arrays that are not shared: those at `positions`, or all."""
        if self.order is not None:
            positions = self.order if positions is None else self.order[positions]
        taken: list[Array | None] = []
        for leaf, source in zip(self.leaves, self.sources, strict=True):
            index = positions if source is None else source if positions is None else source[positions]
            taken.append(
                None if len(leaf) == 1 else leaf if index is None else jnp.take(leaf, index, 0, mode="clip")
            )
        return taken

    def inputs(self, taken: list[Array | None]) -> PyTree:
        """The inputs, from rows taken and the arrays that are shared."""
        pairs = zip(taken, self.leaves, strict=True)
        return self.structure.unflatten([leaf if rows is None else rows for rows, leaf in pairs])


def in_blocks(run: Run, blocks: Blocks, rows: Rows) -> tuple[PyTree, Array]:
    """Run on a block of trajectories at a time, in lanes."""

    def in_lanes(inputs: PyTree) -> tuple[PyTree, Array]:
        outputs = run(jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), inputs))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), outputs)

    # One trace serves both platforms wherever their blocks agree.
    return map_blocks(jax.jit(in_lanes), blocks, rows)


def map_blocks(run: Run, blocks: Blocks, rows: Rows) -> tuple[PyTree, Array]:
    """Run on a block of trajectories at a time, batch axis first."""
    if rows.count <= 2 * min(blocks):
        return run(rows.inputs(rows.take(None)))
    cpu, accelerator = (functools.partial(_map_blocks, run, size, rows) for size in blocks)
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def _map_blocks(run: Run, size: int, rows: Rows) -> tuple[PyTree, Array]:
    size = min(size, rows.count)
    positions = jnp.minimum(jnp.arange(-(-rows.count // size) * size), rows.count - 1).reshape(-1, size)
    constant = rows._replace(leaves=lax.stop_gradient(rows.leaves))

    # Values are gathered block by block, so the data are never copied whole. Derivatives come by a whole
    # copy, which vanishes: gathering them in the loop would touch every row at each block, in reverse mode.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(arguments: tuple[Array, list[Array | None]]) -> tuple[PyTree, Array]:
        index, changes = arguments
        pairs = zip(constant.take(index), changes, strict=True)
        return run(rows.inputs([value if moved is None else value + change(moved) for value, moved in pairs]))

    changes = [a if a is not None and _is_float(a) else None for a in rows.take(positions)]
    outputs = lax.map(block, (positions, changes))
    return jax.tree.map(
        lambda a: a[0] if a.shape[1] == 1 else a.reshape(positions.size, *a.shape[2:])[: rows.count], outputs
    )


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _sparing_failures(
    run: Callable[..., tuple[PyTree, Array]], count: int
) -> Callable[..., tuple[PyTree, Array]]:
    """Differentiate a batch in which a sound trajectory stands in for each one that failed.

    Masking the outputs alone would leave 0 × NaN in the gradient of any array that the batch shares.
    """

    @jax.custom_jvp
    def guarded(leaves: list[Array], sources: list[Array | None]) -> tuple[PyTree, Array]:
        return run(leaves, sources, None, count)

    @functools.partial(guarded.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
        leaves, sources = primals
        outputs, status = guarded(leaves, sources)
        sound = jnp.broadcast_to(status == 0, (count,))
        order = jnp.where(sound, jnp.arange(count), jnp.argmax(sound)) if count > 1 else None
        moving = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}

        def mask(array: Array, other: Any) -> Array:
            keep = sound if len(array) == count else sound.any(keepdims=True)
            return jnp.where(keep.reshape(-1, *[1] * (array.ndim - 1)), array, other)

        def substituted(moved: dict[int, Array]) -> tuple[PyTree, Array]:
            held = {i: mask(leaf, lax.stop_gradient(leaf)) for i, leaf in moved.items()}
            results = run([held.get(i, leaf) for i, leaf in enumerate(leaves)], sources, order, count)
            return jax.tree.map(lambda a: mask(a, 0) if _is_float(a) else a, results)

        _, derivatives = jax.jvp(substituted, ({i: leaves[i] for i in moving},), (moving,))
        return (outputs, status), derivatives

    return guarded


def _on_each_device(
    run: Callable[..., tuple[PyTree, Array]],
    leaves: list[Array],
    sources: list[Array | None],
    count: int,
    mesh: Any,
) -> tuple[PyTree, Array]:
    """Give each device an equal share of the trajectories, so that sharded data stay where they are."""
    share = -(-count // mesh.size)
    split, whole = jax.P(mesh.axis_names), jax.P()

    def extend(array: Array) -> Array:
        return jnp.pad(array, [(0, share * mesh.size - count)] + [(0, 0)] * (array.ndim - 1), mode="edge")

    def local(leaves: list[Array], sources: list[Array | None]) -> tuple[PyTree, Array]:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (share, *a.shape[1:])), run(leaves, sources, share))

    def everywhere(leaves: list[Array], sources: list[Array | None]) -> tuple[PyTree, Array]:
        specs = [split if len(leaf) == count else whole for leaf in leaves]
        leaves = [extend(leaf) if len(leaf) == count else leaf for leaf in leaves]
        here = jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh
        mapped = jax.shard_map(local, mesh=here, in_specs=(specs, split), out_specs=split, check_vma=False)
        return jax.tree.map(lambda a: a[:count], mapped(leaves, jax.tree.map(extend, sources)))

    return everywhere(leaves, sources)
