"""Running a function across a batch: broadcasting its inputs, and sharing it among devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped

from jplg.inference.blocks import Blocks, Outcome, Rows, Run
from jplg.inference.failures import by_substitution


def align(array: Shaped[Array, "..."], core: int, batch: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Give an array with `core` axes of its own as many leading axes as the batch has."""
    return array.reshape((1,) * (len(batch) + core - array.ndim) + array.shape)


def run_batch(run: Run, inputs: PyTree, batch: tuple[int, ...], blocks: Blocks) -> Outcome:
    """Apply `run`, whose arrays have one trailing lane axis, to arrays with aligned leading batch axes.

    An input shared by the batch reaches `run` with one lane, and an output with one lane comes back with
    batch axes of length one. A trajectory whose status is set has no derivatives, and does not disturb
    those of the others.
    """
    return run_rows(functools.partial(by_substitution, run, blocks), inputs, batch)


def run_rows(run: Callable[[Rows], Outcome], inputs: PyTree, batch: tuple[int, ...]) -> Outcome:
    """As `run_batch`, for a function of `Rows` whose outputs have one leading axis."""
    leaves, structure = jax.tree.flatten(inputs)
    shapes = [leaf.shape[: len(batch)] for leaf in leaves]
    rows = Rows(
        structure,
        [
            leaf.reshape(math.prod(shape), *leaf.shape[len(batch) :])
            for leaf, shape in zip(leaves, shapes, strict=True)
        ],
        [_source(shape, batch) for shape in shapes],
        math.prod(batch),
    )
    meshes = [mesh for leaf in leaves if (mesh := jax.typeof(leaf).sharding.mesh).size > 1]
    if meshes and not meshes[0].manual_axes and rows.size > 1:
        outputs, status = _on_each_device(run, rows, meshes[0])
    else:
        outputs, status = run(rows)

    def unflatten(leaf: Array) -> Array:
        return leaf.reshape((batch if len(leaf) == rows.size else (1,) * len(batch)) + leaf.shape[1:])

    return jax.tree.map(unflatten, outputs), jnp.broadcast_to(unflatten(status), batch)


def _source(shape: tuple[int, ...], batch: tuple[int, ...]) -> Array | None:
    """For an array broadcast along only some batch axes, the row of it that each trajectory uses."""
    size = math.prod(shape)
    if size in (1, math.prod(batch)):
        return None
    return jnp.broadcast_to(jnp.arange(size).reshape(shape), batch).ravel()


def _on_each_device(run: Callable[[Rows], Outcome], rows: Rows, mesh: Any) -> Outcome:
    """Give each device an equal share of the trajectories, so that sharded data stay where they are."""
    share = -(-rows.size // mesh.size)
    split, whole = jax.P(mesh.axis_names), jax.P()

    def local(leaves: list[Array], sources: list[Array | None]) -> Outcome:
        outputs = run(Rows(rows.structure, leaves, sources, share))
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (share, *a.shape[1:])), outputs)

    specs = [split if len(leaf) == rows.size else whole for leaf in rows.leaves]
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs, split), out_specs=split, check_vma=False)

    def extend(array: Array, spec: Any) -> Array:
        if spec == split and (extra := share * mesh.size - rows.size):
            # An array that does not divide evenly is not sharded along this axis, so nothing moves here.
            array = jnp.concatenate([array, jnp.repeat(array[-1:], extra, 0)])
        return jax.reshard(array, jax.NamedSharding(mesh, spec)) if mesh.explicit_axes else array

    sources = [None if source is None else extend(source, split) for source in rows.sources]
    return jax.tree.map(lambda a: a[: rows.size], mapped(list(map(extend, rows.leaves, specs)), sources))
