"""Triangular factors by Householder reflections. These kernels give values only, never derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, UInt32

from jplg._jax.compiling import stored
from jplg._jax.deferred import by_path
from jplg._jax.tracing import varying_alike
from jplg._native.lanes import operate
from jplg.core.lanes import (
    Mask,
    Matrix,
    Scalar,
    Vector,
    diagonal,
    eye,
    from_lanes,
    join,
    matmul,
    matvec,
    pad,
    pattern,
    spread,
    to_lanes,
)

_UNROLLED = 12
"""Up to this many reflections are written out, each on fewer rows than the last. More run in loops."""

_SMALL = 512
"""XLA loops cheaply over arrays of up to this many bytes, so writing those out would only slow compiling."""

_FEW_ROWS = 4
"""The inverse of a triangle with up to this many is written out."""

_STAGE = 12
"""Reflections in one loop, after which the finished rows are dropped."""


class Triangle(NamedTuple):
    """The result of rotating the columns of `[head, body]` until `body` is zero in the pivot rows.

    Attributes:
        lower: What `head` became: lower triangular in the pivot rows, with a non-negative diagonal.
        leftover: What `body` became in the rows below the pivots.
        rotation: What the rows of `[0, I]` became: the columns that go with `lower`...
        rotation_leftover: ...and those that go with `leftover`.
    """

    lower: Matrix
    leftover: Matrix
    rotation: Matrix
    rotation_leftover: Matrix


def triangularize(head: Matrix, body: Matrix, active: Mask | None = None, tracked: int = 0) -> Triangle:
    """Rotate `body` into the triangle `head`, one row at a time.

    Since `head` is triangular already, each reflection mixes one of its columns with those of `body`.

    Args:
        head: Lower triangular with a non-negative diagonal. It has a column for each pivot row.
        body: As many rows as `head`.
        active: Which of the first rows are pivots. The others are passed over.
        tracked: For how many columns of `body` the rotation is wanted.
    """
    (rows, pivots), width, depth = head.shape[:2], body.shape[1], body.ndim - 2
    active = jnp.zeros((0,) + (1,) * depth, bool) if active is None else active
    cores = [(rows, pivots), (rows - pivots, width), (tracked, pivots), (tracked, width)]
    lanes = jnp.broadcast_shapes(head.shape[2:], body.shape[2:], active.shape[1:])
    forms: Any = {
        "scan": _kernel(tracked),
        "entries": functools.partial(_triangularize, tracked=tracked, written_out=True),
        "accelerator": functools.partial(_by_library, tracked=tracked),
        "native": lambda *given: Triangle(
            *operate("triangle", given, [(a, body.dtype) for a in cores], depth)
        ),
    }
    shapes = Triangle._make(jax.ShapeDtypeStruct(core + lanes, body.dtype) for core in cores)
    return by_path(forms, shapes, *lax.stop_gradient((head, body)), active)


def _by_library(head: Matrix, body: Matrix, active: Mask, tracked: int) -> Triangle:
    """One batched QR. A row that is passed over becomes unit noise of its own."""
    (rows, pivots), width = head.shape[:2], body.shape[1]
    used = jnp.concatenate([active, jnp.ones((rows - len(active), *active.shape[1:]), bool)])
    own = pattern(np.eye(rows, pivots), head)
    top = join(
        [jnp.where(used[:, None] & used[None, :pivots], head, own), jnp.where(used[:, None], body, 0)], 1
    )
    whole = join([top, pattern(np.eye(tracked, pivots + width, pivots), head)], 0)
    lower = to_lanes(jnp.linalg.qr(from_lanes(whole, 2).mT, mode="r").mT, 2)
    lower = jnp.where(diagonal(lower[: lower.shape[1]])[None] < 0, -lower, lower)
    lower = pad(lower, columns=(0, pivots + width - lower.shape[1]))
    first, rest = jnp.where(used[None, :pivots], lower[:, :pivots], 0), lower[:, pivots:]
    return Triangle(first[:rows], rest[pivots:rows], first[rows:], rest[rows:])


@functools.cache
def _kernel(tracked: int) -> Callable[..., Triangle]:
    """Under `vmap` it gains a lane, and so keeps its layout and can choose to unroll."""
    kernel = custom_vmap(functools.partial(_triangularize, tracked=tracked))

    @kernel.def_vmap
    def _(size: int, batched: list[bool], *arguments: Array) -> tuple[Triangle, Triangle]:
        widened = jax.tree.map(
            lambda a, b: jnp.moveaxis(a, 0, -1) if b else a[..., None], list(arguments), batched
        )
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), kernel(*widened)), Triangle(*[True] * 4)  # type: ignore[arg-type]

    return jax.jit(kernel)


def _triangularize(
    head: Matrix, body: Matrix, active: Mask, tracked: int, written_out: bool = False
) -> Triangle:
    pivots = head.shape[1]
    lanes = jnp.broadcast_shapes(head.shape[2:], body.shape[2:], active.shape[1:])
    body = spread(body, 2, lanes)
    rotation = spread(pattern(np.eye(tracked, body.shape[1]), body), 2, lanes)
    known = len(active)
    columns, rotated = [], []
    small = isinstance(body.size, int) and body.size * body.dtype.itemsize <= _SMALL
    if written_out or (pivots <= _UNROLLED and not small):
        # The reflections so far are I - turns vectors. Few programs read that product, and the rest drop it.
        turns, vectors = rotation[:, :0], body[:0]
        for j in range(pivots):
            column, body, by = _reflect(head[j:, j], body, 0, active[j] if j < known else np.True_)
            turned = stored(
                by.row[:tracked] - matvec(turns, matvec(vectors, by.row)) if j else by.row[:tracked]
            )
            turns, vectors = join([turns, turned[:, None]], 1), join([vectors, (by.weight * by.row)[None]], 0)
            columns.append(pad(column[:, None], rows=(j, 0)))
            rotated.append((turned * by.inverse)[:, None])
        rotation = rotation - matmul(turns, vectors)
    else:
        flags = jnp.ones((pivots - known, *lanes), bool)
        flags = jnp.concatenate([spread(active, 1, lanes), flags])
        for start in range(0, pivots, _STAGE):
            stage = slice(start, start + _STAGE)
            block, turned, body, rotation = _reflect_many(head[start:, stage], body, rotation, flags[stage])
            columns.append(pad(block, rows=(start, 0)))
            rotated.append(turned)
    return Triangle(join(columns, 1), body, join(rotated, 1), rotation)


class _Reflection(NamedTuple):
    """A row r with an empty head loses `weight (r · row) row`, and its head becomes `inverse (r · row)`."""

    row: Vector
    weight: Scalar
    inverse: Scalar


def _reflect(
    head: Vector, body: Matrix, j: int | Array, use: Bool[Array, "..."] | np.bool_
) -> tuple[Vector, Matrix, _Reflection]:
    """One reflection, which moves row `j` of `body` into the column `head`."""
    # XLA would recompute the updated matrix in each later reflection, unless told to store it. A loop
    # stores it anyway, and can overwrite it in place once the pivot row has been copied out.
    looping = not isinstance(j, int)
    row = stored(body[j]) if looping else body[j]
    products = matvec(body, row) + head * head[j]
    variance = products[j]
    # Below this bound some squares have underflowed, and the reflection would not be orthogonal.
    precision = jnp.finfo(body.dtype)
    live = use & ~(variance < precision.tiny / precision.eps)
    deviation = jnp.sqrt(variance)
    weight = 1 / jnp.where(live, variance + deviation * head[j], jnp.inf)
    inverse = weight * (deviation + head[j])
    column = products * inverse
    if use is np.True_ or looping:
        column = jnp.where(use & ~live, head, column)
    rest = slice(None) if looping else slice(1, None)
    body = body[rest] - ((products + deviation * head) * weight)[rest, None] * row
    return column, body if looping else stored(body), _Reflection(row, weight, inverse)


def _reflect_many(head: Matrix, body: Matrix, rotation: Matrix, use: Mask) -> tuple[Matrix, ...]:
    count = head.shape[1]

    def step(
        carry: tuple[Matrix, Matrix], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Matrix, Matrix], tuple[Vector, Vector]]:
        (body, rotation), (j, column, flag) = carry, inputs
        column, body, by = _reflect(column, body, j, flag)
        turned = matvec(rotation, by.row)
        return (body, rotation - (turned * by.weight)[:, None] * by.row), (column, turned * by.inverse)

    inputs: tuple[Array, ...] = (_positions(count), jnp.swapaxes(head, 0, 1), use)
    (body, rotation), stacked = lax.scan(step, varying_alike((body, rotation), inputs), inputs)
    columns, turned = stacked
    columns = jnp.where(pattern(np.tri(len(head), count), head) > 0, jnp.swapaxes(columns, 0, 1), 0)
    return columns, jnp.swapaxes(turned, 0, 1), body[count:], rotation


def _positions(count: int) -> UInt32[Array, " count"]:
    """Indexing by a signed number would cost a loop one more kernel at each turn, to wrap negative ones."""
    return jnp.arange(count, dtype=jnp.uint32)


@jax.jit
def lower_root(root: Matrix) -> Matrix:
    """The square lower-triangular matrix with the same `root rootᵀ`."""
    size = len(root)
    lower = triangularize(0 * eye(size, root), root).lower
    # A row that depends on earlier ones gets a pivot of exactly zero, which marks a noiseless sensor.
    rounding = 4 * size * jnp.finfo(root.dtype).eps * jnp.abs(lower).max(1, keepdims=True)
    return jnp.where((eye(size, root) > 0) & (lower <= rounding), 0, lower)


def invert_lower(lower: Matrix, active: Mask) -> Matrix:
    """The inverse of the active rows and columns of a lower-triangular matrix, and zero elsewhere."""
    shape = jax.ShapeDtypeStruct(jnp.broadcast_shapes(lower.shape, active[None].shape), lower.dtype)
    return by_path({"scan": _eliminated, "accelerator": _solved}, shape, lax.stop_gradient(lower), active)


def _solved(lower: Matrix, active: Mask) -> Matrix:
    if len(lower) <= _FEW_ROWS:  # The barrier keeps XLA from transposing each column by a kernel of its own.
        return _eliminated(*lax.optimization_barrier((lower, active)))
    both, identity = active[:, None] & active[None], eye(len(lower), lower)
    whole = from_lanes(jnp.where(both, lower, identity), 2)
    inverse = solve_triangular(whole, jnp.broadcast_to(from_lanes(identity, 2), whole.shape), lower=True)
    return jnp.where(both, to_lanes(inverse, 2), 0)


def _eliminated(lower: Matrix, active: Mask) -> Matrix:
    size = len(lower)
    reciprocal = jnp.where(active, 1 / diagonal(lower), 0)

    def eliminate(rest: Matrix, inputs: tuple[int | Array, Vector, Scalar]) -> tuple[Matrix, Vector]:
        j, column, scale = inputs
        row = rest[j] * scale
        return rest - column[:, None] * row, row

    rest = spread(eye(size, lower), 2, reciprocal.shape[1:])
    if size > _FEW_ROWS:
        return lax.scan(
            eliminate,
            varying_alike(rest, reciprocal),
            (_positions(size), jnp.swapaxes(lower, 0, 1), reciprocal),
        )[1]
    rows = []
    for j in range(size):
        rest, row = eliminate(rest, (j, lower[:, j], reciprocal[j]))
        rows.append(row)
    return jnp.stack(rows)
