"""The two ways in which an accelerator holds a batch of matrices.

A step is written for one trajectory. A layout runs it for the batch, and supplies the two factorisations
that it needs. Outside a layout every array has its lanes first: one for each trajectory, or one for all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from jplg._jax.entrywise import entrywise, join, split
from jplg.core.backend import AnyArray

Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


def lanes_of(*trees: PyTree) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(trees))


def in_lanes(tree: PyTree, lanes: int) -> PyTree:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (lanes, *a.shape[1:])), tree)


class Earlier(NamedTuple):
    """Marks arrays of which each step of a scan gets the row before its own, and the first step any row.

    Attributes:
        is_first: One true entry, which becomes false after the first step.
    """

    arrays: PyTree
    is_first: Array


def _scan(step: Step, carry: PyTree, given: PyTree, reverse: bool) -> tuple[PyTree, PyTree]:
    """`lax.scan`, in which an array with a single row serves every step."""

    def rows(t: Array, tree: PyTree) -> PyTree:
        def row(a: Any) -> PyTree:
            if isinstance(a, Earlier):
                return Earlier(rows(jnp.maximum(t, 1) - 1, a.arrays), jnp.full(a.is_first.shape[1:], t == 0))
            return a[0] if len(a) == 1 else lax.dynamic_index_in_dim(a, t, keepdims=False)

        return jax.tree.map(row, tree, is_leaf=lambda a: isinstance(a, Earlier))

    times = jnp.arange(max(map(len, jax.tree.leaves(given))), dtype=jnp.uint32)
    return lax.scan(lambda carry, t: step(carry, rows(t, given)), carry, times, reverse=reverse)


class Matrices:
    """Whole matrices, for the library's batched products and factorisations."""

    @staticmethod
    def scan(step: Step, carry: PyTree, given: PyTree, reverse: bool = False) -> tuple[PyTree, PyTree]:
        """Scan over arrays of shape (lanes, steps, ...), either of which may be one."""
        lanes = lanes_of(carry, given)
        axes = jax.tree.map(lambda a: 0 if len(a) > 1 else None, given)
        given = jax.tree.map(lambda a: a if len(a) > 1 else a[0], given)
        return jax.vmap(functools.partial(_scan, step, reverse=reverse), (0, axes))(
            in_lanes(carry, lanes), given
        )

    @staticmethod
    def arrays(outputs: PyTree, steps: int) -> PyTree:
        """A scan's outputs as ordinary arrays. Another scan can take them as they come."""
        return outputs

    @staticmethod
    def rotate(head: Float[AnyArray, "r p"], body: Float[Array, "r k"]) -> Float[Array, "r _"]:
        """Rotate the columns of [head, body] until `body` is zero in the first p rows.

        `head` is lower triangular with a non-negative diagonal, and stays so.
        """
        lower = jnp.linalg.qr(jnp.hstack([head, body]).T, mode="r").T
        return jnp.where(jnp.diagonal(lower)[None] < 0, -lower, lower)

    @staticmethod
    def invert(lower: Float[Array, "m m"]) -> Float[Array, "m m"]:
        return solve_triangular(lower, np.eye(len(lower), dtype=lower.dtype), lower=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Packed:
    """A step's outputs in few arrays, since storing each array is a kernel. Known entries take no room.

    Attributes:
        tables: For each type and number of lanes, the distinct entries.
        unpack: Makes the outputs again, from the rows of the tables.
    """

    tables: list[Array]
    unpack: Callable[[list[np.ndarray]], PyTree] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(outputs: PyTree) -> "_Packed":
        groups: dict[Any, dict[int, Array]] = {}
        for entry in _flattened(outputs):
            if not isinstance(entry, np.generic):
                groups.setdefault((entry.dtype, entry.shape), {})[id(entry)] = entry

        def unpack(rows: list[np.ndarray]) -> PyTree:
            found = dict(zip(itertools.chain(*groups.values()), _flattened(rows), strict=True))
            return _shaped([found.get(id(entry), entry) for entry in _flattened(outputs)], outputs)

        return _Packed([join(np.fromiter(group.values(), object)) for group in groups.values()], unpack)


def _flattened(tree: PyTree) -> list[Any]:
    return [entry for leaf in jax.tree.leaves(tree) for entry in leaf.flat]


def _shaped(entries: list[Any], like: PyTree) -> PyTree:
    rest = iter(entries)
    return jax.tree.map(lambda a: np.fromiter(rest, object, a.size).reshape(a.shape), like)


def _entries(tree: PyTree) -> PyTree:
    """Split arrays whose lanes come last."""

    def each(leaf: Any) -> PyTree:
        return leaf.unpack(list(map(split, leaf.tables))) if isinstance(leaf, _Packed) else split(leaf)

    return jax.tree.map(each, tree, is_leaf=lambda leaf: isinstance(leaf, _Packed))


def _moved(tree: PyTree, source: int, destination: int) -> PyTree:
    return jax.tree.map(lambda a: jnp.moveaxis(a, source, destination), tree)


def _laid_out(array: Array) -> Array:
    """With its lanes last, in memory too. XLA might keep a model's own order, and slice it at every step."""
    moved = jnp.moveaxis(array, 0, -1)
    fixed = len(moved) == 1 and len(array) > 1
    return lax.optimization_barrier(moved.ravel()).reshape(moved.shape) if fixed else moved


class Entries:
    """An array for each entry. A step is then a kernel or two, but its code grows as the cube of the size."""

    @staticmethod
    def scan(step: Step, carry: PyTree, given: PyTree, reverse: bool = False) -> tuple[PyTree, PyTree]:
        """As for `Matrices`. Whatever depends only on shared arrays is computed once."""
        start = _entries(_moved(carry, 0, -1))

        def body(flat: list[Array], now: PyTree) -> tuple[list[Array], PyTree]:
            after, outputs = entrywise(step, _shaped(flat, start), _entries(now))
            pairs = zip(_flattened(after), flat, strict=True)
            # Named series are stored apart, so that the compiler can drop those that nobody reads.
            named = isinstance(outputs, dict)
            packed = {name: _Packed.of(a) for name, a in outputs.items()} if named else _Packed.of(outputs)
            return [jnp.broadcast_to(new, old.shape) for new, old in pairs], packed

        flat, outputs = _scan(body, _flattened(start), jax.tree.map(_laid_out, given), reverse)
        return _moved((jax.tree.map(join, _shaped(flat, start)), outputs), -1, 0)

    @staticmethod
    def arrays(outputs: PyTree, steps: int) -> PyTree:
        tables = _moved(outputs, 0, -1)
        whole = jax.vmap(lambda row: jax.tree.map(join, _entries(row)), axis_size=steps)
        return _moved(whole(tables), -1, 0)

    @staticmethod
    def rotate(head: Float[AnyArray, "r p"], body: Float[Array, "r k"]) -> Float[Array, "r _"]:
        """As for `Matrices`, by Householder reflections that each mix one column of `head` with `body`."""
        precision, columns = jnp.finfo(body.dtype), []
        for j in range(head.shape[1]):
            column = head[j:, j]
            products = body @ body[0] + column * column[0]
            # Below this bound some squares have underflowed, and the reflection would not be orthogonal.
            idle, norm = products[0] < precision.tiny / precision.eps, jnp.sqrt(products[0])
            weight = jnp.where(idle, 0, 1 / (products[0] + norm * column[0]))
            columns.append(jnp.pad(jnp.where(idle, column, products * (weight * (norm + column[0]))), (j, 0)))
            body = body[1:] - jnp.outer((products + norm * column)[1:] * weight, body[0])
        return jnp.hstack([jnp.stack(columns, 1), jnp.pad(body, ((len(columns), 0), (0, 0)))])

    @staticmethod
    def invert(lower: Float[Array, "m m"]) -> Float[Array, "m m"]:
        rest, rows = np.eye(len(lower), dtype=lower.dtype), []
        for j in range(len(lower)):
            rows.append(rest[j] * (1 / lower[j, j]))
            rest = rest - jnp.outer(lower[:, j], rows[j])
        return jnp.stack(rows)


Layout = type[Matrices] | type[Entries]
