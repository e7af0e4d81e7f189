"""The product of matrices in lanes, as one JAX primitive.

Being a primitive does three things that a composition of `jax.numpy` cannot. Its transpose is the same
product, so gradients keep the fast layout. `vmap` adds a lane instead of a leading axis. And it can know that
an operand is zero in value, through any number of derivatives: see `jplg._jax.vanishing`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jplg._jax.tracing import varying_alike

Matrix = Float[Array, "_rows _columns *_lanes"]
Zeros = tuple[bool, bool]

_LIBRARY_PRODUCT = 512
"""Multiplications from which a product with a shared operand goes to the matrix library."""

_LIBRARY_SUM = 4096
"""Terms from which XLA hands a sum to a library."""

_LONGEST_SUM = 32
"""XLA splits a longer sum in two passes, and stores all its terms in between."""

_product = Primitive("lane_product")


def product(a: Any, b: Any, zeros: Zeros = (False, False)) -> Matrix:
    """`a @ b` in each lane. `zeros` says which operands are known to be zero in value."""
    if a.dtype != b.dtype:
        a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))
    return _product.bind(*varying_alike((a, b)), zeros=zeros)


def _lanes(a: Any, b: Any) -> tuple[Any, ...]:
    if a.ndim != b.ndim or a.shape[1] != b.shape[0]:
        raise TypeError(f"Matrices in lanes of shapes {a.shape} and {b.shape} cannot be multiplied.")
    return jnp.broadcast_shapes(a.shape[2:], b.shape[2:])


def abstract_product(a: Any, b: Any, columns: int) -> Any:
    wide = a if a.shape[2:] == _lanes(a, b) else b
    spec = (None, None, *wide.sharding.spec[2:])
    shape = (a.shape[0], columns, *_lanes(a, b))
    return wide.update(shape=shape, weak_type=False, sharding=wide.sharding.update(spec=spec))


def _evaluate(a: Matrix, b: Matrix, *, zeros: Zeros) -> Matrix:
    shape = (a.shape[0], b.shape[1], *_lanes(a, b))
    if any(zeros) or not len(b):
        return jnp.zeros(shape, a.dtype)
    if is_for_library(a, b):
        return jnp.tensordot(a.reshape(a.shape[:2]), b, 1, precision="highest")
    return written_out(a, b)


def _on_accelerator(a: Matrix, b: Matrix, *, zeros: Zeros) -> Matrix:
    """A reduction would be a kernel of its own, where a few terms fuse with their neighbours."""
    return _evaluate(a, b, zeros=zeros) if any(zeros) or not 0 < len(b) <= 4 else term_by_term(a, b)


def term_by_term(a: Matrix, b: Matrix) -> Matrix:
    return functools.reduce(jnp.add, (a[:, j, None] * b[None, j] for j in range(len(b))))


def is_for_library(a: Any, b: Any) -> bool:
    return math.prod(a.shape[:2]) * b.shape[1] >= _LIBRARY_PRODUCT and math.prod(a.shape[2:]) == 1


def written_out(a: Matrix, b: Matrix) -> Matrix:
    """The product as a sum of terms, which XLA makes a loop of."""
    if _LONGEST_SUM < len(b) <= 4 * _LONGEST_SUM:
        half = len(b) // 2
        return written_out(a[:, :half], b[:half]) + written_out(a[:, half:], b[half:])
    left = lax.expand_dims(lax.transpose(a, (1, 0, *range(2, a.ndim))), (2,))
    return looped_sum(lax.mul(left, lax.expand_dims(b, (1,))), (0,))


def is_short_sum(terms: Any, axes: Sequence[int | np.integer]) -> bool:
    """Whether it adds a few terms in each of so many lanes that XLA would call its library."""
    sized = isinstance(terms.size, int) and terms.size >= _LIBRARY_SUM and terms.dtype.kind == "f"
    return sized and terms.ndim - 1 not in axes and math.prod(terms.shape[k] for k in axes) <= _LONGEST_SUM


def looped_sum(terms: Float[Array, "..."], axes: Sequence[int | np.integer]) -> Float[Array, "..."]:
    # XLA's CPU back end hands a plain sum of this size to a threaded library, which is several times slower
    # than its own loop. Rounding to the precision that the terms already have keeps it from doing so.
    precision = jnp.finfo(terms.dtype)
    return lax.reduce(
        terms,
        np.zeros((), terms.dtype),
        lambda x, y: lax.reduce_precision(x, precision.nexp, precision.nmant) + y,
        tuple(map(int, axes)),
    )


def _transpose(cotangent: Any, a: Any, b: Any, *, zeros: Zeros) -> list[Matrix | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(a):
        return [_summed(cotangent, jnp.swapaxes(b, 0, 1), (False, zeros[1]), a.aval.shape), None]
    return [None, _summed(jnp.swapaxes(a, 0, 1), cotangent, (zeros[0], False), b.aval.shape)]


def _summed(a: Matrix, b: Matrix, zeros: Zeros, shape: tuple[Any, ...]) -> Matrix:
    """The product, summed over the lanes that `shape` shares."""
    result = product(a, b, zeros)
    shared = tuple(axis for axis, size in enumerate(shape) if size != result.shape[axis])
    return result.sum(shared, keepdims=True) if shared else result


def batch_in_lanes(primitive: Primitive) -> Callable[..., tuple[Matrix, int | None]]:
    """The `vmap` rule that makes the mapped axis one more lane."""

    def rule(_: Any, operands: Any, axes: Any, **parameters: Any) -> tuple[Matrix, int | None]:
        if all(axis is None for axis in axes):
            return primitive.bind(*operands, **parameters), None
        pairs = zip(operands, axes, strict=True)
        widened = [x[..., None] if axis is None else jnp.moveaxis(x, axis, -1) for x, axis in pairs]
        return primitive.bind(*widened, **parameters), widened[0].ndim - 1

    return rule


_product.def_impl(_evaluate)
_product.def_abstract_eval(lambda a, b, *, zeros: abstract_product(a, b, b.shape[1]))
mlir.register_lowering(_product, mlir.lower_fun(_on_accelerator, multiple_results=False))
mlir.register_lowering(_product, mlir.lower_fun(_evaluate, multiple_results=False), platform="cpu")
ad.defjvp(
    _product,
    lambda tangent, a, b, *, zeros: product(tangent, b, (False, zeros[1])),
    lambda tangent, a, b, *, zeros: product(a, tangent, (zeros[0], False)),
)
ad.primitive_transposes[_product] = _transpose
batching.fancy_primitive_batchers[_product] = batch_in_lanes(_product)
