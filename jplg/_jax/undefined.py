"""Derivatives that do not exist: those of what has failed, and those above the order that is exact."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Values = Float[Array, "..."]


def not_a_number(x: Values) -> Values:
    """NaN, and so is its derivative. Going backwards, though, a cotangent of exactly zero stays zero.

    A loss that leaves this value out has that cotangent. Multiplying it by NaN would spoil its gradient too.
    """
    return _undefined.bind(x, backwards=False)


def _undefined_value(x: Values, *, backwards: bool) -> Values:
    return jnp.where(x == 0, x, jnp.nan) if backwards else jnp.full_like(x, jnp.nan)


_undefined = Primitive("undefined")
_undefined.def_impl(_undefined_value)
_undefined.def_abstract_eval(lambda x, backwards: x)
mlir.register_lowering(_undefined, mlir.lower_fun(_undefined_value, multiple_results=False))
ad.deflinear2(_undefined, lambda by, _, backwards: [_undefined.bind(by, backwards=not backwards)])
batching.defvectorized(_undefined)


def limit_order(x: Values, order: int, message: str) -> Values:
    """The same array. Differentiating it more than `order` times raises the message."""
    return _limited.bind(x, order=order, message=message)


def _limited_jvp(primals: Any, tangents: Any, *, order: int, message: str) -> tuple[Values, Values]:
    if not order:
        raise NotImplementedError(message)
    return limit_order(primals[0], order - 1, message), tangents[0]


_limited = Primitive("limit_order")
_limited.def_impl(lambda x, **_: x)
_limited.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_limited, lambda context, x, **_: [x])
ad.primitive_jvps[_limited] = _limited_jvp
batching.defvectorized(_limited)
