"""Triangular factors by Householder reflections. These kernels give values only, never derivatives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, UInt32

from jplg._jax.fusion import stored
from jplg._jax.tracing import varying_alike
from jplg._native.lanes import operate
from jplg.core import native
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, diagonal, eye, join, matvec, pad, pattern, spread

_UNROLLED = 12
"""Up to this many reflections are written out, each on fewer rows than the last. More run in loops."""

_SMALL = 512
"""XLA loops cheaply over arrays of up to this many bytes, so writing those out would only slow compiling."""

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
    return _either(*lax.stop_gradient((head, body)), active, tracked)


@functools.partial(jax.jit, static_argnums=3)
def _either(head: Matrix, body: Matrix, active: Mask | None, tracked: int) -> Triangle:
    def natively(head: Matrix, body: Matrix, active: Mask | None) -> Triangle:
        (rows, pivots), width, depth = head.shape[:2], body.shape[1], body.ndim - 2
        active = jnp.zeros((0,) + (1,) * depth, bool) if active is None else active
        shapes = [(rows, pivots), (rows - pivots, width), (tracked, pivots), (tracked, width)]
        return Triangle(*operate("triangle", [head, body, active], [(s, body.dtype) for s in shapes], depth))

    return native.either(natively, _kernel(tracked), head, body, active)


@functools.cache
def _kernel(tracked: int) -> Callable[..., Triangle]:
    """Under `vmap` it gains a lane, and so keeps its layout and can choose to unroll."""
    kernel = custom_vmap(functools.partial(_triangularize, tracked=tracked))

    @kernel.def_vmap
    def _(size: int, batched: list[bool | None], *arguments: Array | None) -> tuple[Triangle, Triangle]:
        widened = jax.tree.map(
            lambda a, b: jnp.moveaxis(a, 0, -1) if b else a[..., None], list(arguments), batched
        )
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), kernel(*widened)), Triangle(*[True] * 4)  # type: ignore[arg-type]

    return jax.jit(kernel)


def _triangularize(head: Matrix, body: Matrix, active: Mask | None, tracked: int) -> Triangle:
    pivots = head.shape[1]
    lanes = jnp.broadcast_shapes(head.shape[2:], body.shape[2:], () if active is None else active.shape[1:])
    body = spread(body, 2, lanes)
    rotation = spread(pattern(np.eye(tracked, body.shape[1]), body), 2, lanes)
    known = 0 if active is None else len(active)
    columns, rotated = [], []
    if pivots <= _UNROLLED and not (isinstance(body.size, int) and body.size * body.dtype.itemsize <= _SMALL):
        for j in range(pivots):
            use = active[j] if active is not None and j < known else np.True_
            column, turned, body, rotation = _reflect(head[j:, j], body, rotation, 0, use)
            columns.append(pad(column[:, None], rows=(j, 0)))
            rotated.append(turned[:, None])
    else:
        flags = jnp.ones((pivots - known, *lanes), bool)
        flags = flags if active is None else jnp.concatenate([spread(active, 1, lanes), flags])
        for start in range(0, pivots, _STAGE):
            stage = slice(start, start + _STAGE)
            block, turned, body, rotation = _reflect_many(head[start:, stage], body, rotation, flags[stage])
            columns.append(pad(block, rows=(start, 0)))
            rotated.append(turned)
    return Triangle(join(columns, 1), body, join(rotated, 1), rotation)


def _reflect(
    head: Vector, body: Matrix, rotation: Matrix, j: int | Array, use: Bool[Array, "..."] | np.bool_
) -> tuple[Vector, Vector, Matrix, Matrix]:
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
    turned = matvec(rotation, row)
    rest = slice(None) if looping else slice(1, None)
    body = body[rest] - ((products + deviation * head) * weight)[rest, None] * row
    rotation = rotation - (turned * weight)[:, None] * row
    return column, turned * inverse, *((body, rotation) if looping else (stored(body), stored(rotation)))


def _reflect_many(head: Matrix, body: Matrix, rotation: Matrix, use: Mask) -> tuple[Matrix, ...]:
    count = head.shape[1]

    def step(
        carry: tuple[Matrix, Matrix], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Matrix, Matrix], tuple[Vector, Vector]]:
        j, column, flag = inputs
        column, turned, body, rotation = _reflect(column, *carry, j, flag)
        return (body, rotation), (column, turned)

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


@jax.jit
def invert_lower(lower: Matrix, active: Mask) -> Matrix:
    """The inverse of the active rows and columns of a lower-triangular matrix, and zero elsewhere."""
    lower = lax.stop_gradient(lower)
    size = len(lower)
    reciprocal = jnp.where(active, 1 / diagonal(lower), 0)

    def eliminate(rest: Matrix, inputs: tuple[int | Array, Vector, Scalar]) -> tuple[Matrix, Vector]:
        j, column, scale = inputs
        row = rest[j] * scale
        return rest - column[:, None] * row, row

    rest = spread(eye(size, lower), 2, reciprocal.shape[1:])
    if size > 4:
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
