"""Matrix products to nearly twice the working precision, which need no wider type and so suit any device."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

Pair = tuple[Float[Array, "..."], Float[Array, "..."]]
"""A matrix, and what rounding took from it."""


def precise_product(left: Pair, right: Pair) -> Pair:
    """Each factor is cut into slices with so few digits that their leading products are exact."""
    digits = (jnp.finfo(left[0].dtype).nmant - math.ceil(math.log2(left[0].shape[-1]))) // 2
    (a1, a2, a3), (b1, b2, b3) = _slices(left, digits, -1), _slices(right, digits, -2)
    high, low = _sum(a1 @ b1, a1 @ b2 + a2 @ b1)
    return _sum(high, low + (a1 @ b3 + a2 @ (b2 + b3) + a3 @ right[0]))


def _slices(pair: Pair, digits: int, axis: int) -> tuple[Array, Array, Array]:
    rest, low = pair
    # Rows so small that their slices would underflow stay whole in the last one.
    exponent = jnp.maximum(
        jnp.frexp(abs(rest).max(axis, keepdims=True))[1], jnp.finfo(rest.dtype).minexp // 2
    )
    unit, slices = jnp.ldexp(jnp.ones((), rest.dtype), exponent), []
    for _ in range(2):
        unit = unit * 2.0**-digits
        slices.append(jnp.round(rest / unit) * unit)
        rest = rest - slices[-1]
    return slices[0], slices[1], rest + low


def _sum(a: Array, b: Array) -> Pair:
    """Knuth's sum with its exact rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)
