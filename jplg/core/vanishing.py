"""Quantities that are zero in value and exist only to be differentiated.

A factorisation has no derivative at a singular covariance, but the covariance itself has. So jplg computes
values from constant factors, and adds terms such as `cov - stop_gradient(cov)` that vanish, yet make the
expression exact in a neighbourhood. Ordinary autodiff then gives right derivatives of any order.

Computing those zeros would waste most of the time. The primitive here is a product that is known to vanish: it
compiles to a constant, so XLA deletes whatever only fed it. A value pays for no such term, and a gradient
for no term of second order. It is a primitive, not a `custom_jvp`, because it must stay itself when
transposed: the transposed zero is what a Hessian differentiates.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jplg.core.lanes import Matrix, Vector, transpose

Values = Float[Array, "..."]

_product = Primitive("vanishing_product")


def times(zero: Values, other: Values, *, both: bool = False) -> Values:
    """`zero * other`, where the value of `zero`, or of both, is known to be zero."""
    return _product.bind(*jnp.broadcast_arrays(zero, other), both=both)


def change(x: Values) -> Values:
    """`x - stop_gradient(x)`: zero, with the derivatives of `x`."""
    return times(x, jnp.ones_like(x))


def with_derivatives(value: Values, source: Values) -> Values:
    """The value of one expression with the derivatives of another, which equals it up to rounding."""
    return lax.stop_gradient(value) + change(source)


def first_order(zero: Matrix, other: Matrix) -> Matrix:
    """The matrix product of a vanishing matrix and any other."""
    return times(zero[:, :, None], other[None]).sum(1)


def first_order_vector(zero: Matrix, other: Vector) -> Vector:
    return times(zero, other[None]).sum(1)


def second_order(a: Matrix, b: Matrix) -> Matrix:
    """a bᵀ for two vanishing matrices."""
    return times(a[:, :, None], transpose(b)[None], both=True).sum(1)


def _zeros(zero: Values, other: Values, *, both: bool) -> Values:
    return jnp.zeros_like(other)


def _along_zero(tangent: Values, zero: Values, other: Values, *, both: bool) -> Values:
    return times(other, tangent) if both else tangent * other


def _along_other(tangent: Values, zero: Values, other: Values, *, both: bool) -> Values:
    return times(zero, tangent)


def _transpose(cotangent: Any, zero: Values, other: Any, *, both: bool) -> list[Values | None]:
    return [None, None if isinstance(cotangent, ad.Zero) else times(zero, cotangent)]


def _batch(operands: Any, axes: Any, *, both: bool) -> tuple[Values, int]:
    pairs = zip(operands, axes, strict=True)
    return times(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs), both=both), 0


_product.def_impl(_zeros)
_product.def_abstract_eval(lambda zero, other, *, both: other)
mlir.register_lowering(_product, mlir.lower_fun(_zeros, multiple_results=False))
ad.defjvp(_product, _along_zero, _along_other)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
