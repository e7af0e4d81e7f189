"""Telling XLA to store an array, where it would compute it again inside each consumer."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Values = Float[Array, "..."]

_stored = Primitive("stored")


def stored(x: Values) -> Values:
    """`x`, computed once."""
    return _stored.bind(x, backward=False)


def stored_cotangent(x: Values) -> Values:
    """`x`, whose cotangent is computed once."""
    return _stored.bind(x, backward=True)


def _on_cpu(x: Values, *, backward: bool) -> Values:
    # XLA drops an optimization_barrier before it fuses, but never repeats a reduction. This one multiplies
    # by one, which LLVM folds away.
    first = lax.broadcasted_iota(np.int32, (2, *x.shape), 0) == 0
    return x if backward else jnp.where(first, x, 1).prod(0)


_stored.def_impl(lambda x, *, backward: x)
_stored.def_abstract_eval(lambda x, *, backward: x)
mlir.register_lowering(_stored, lambda context, x, *, backward: [x])
mlir.register_lowering(_stored, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.deflinear2(_stored, lambda x, _, *, backward: [_stored.bind(x, backward=not backward)])
batching.defvectorized(_stored)
