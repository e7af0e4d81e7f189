"""Advice to XLA's CPU compiler: to be quick about a program, or to store an array."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jplg._jax.placing import default_platform
from jplg._jax.tracing import concrete, eager


def quick_jit(function: Callable[..., Any], *, repeated: bool = False) -> Callable[..., Any]:
    """`eqx.filter_jit`, up to twice as quick to compile on a CPU when it is called outside any trace.

    Args:
        function: The function.
        repeated: Whether it runs so often that it is worth optimising in full.
    """
    plain = eqx.filter_jit(function)

    @functools.cache
    def quick() -> Callable[..., Any]:
        # Level 0 would halve the compilation again, but its loops run many times slower.
        options = _older_emitters() | ({} if repeated else {"xla_backend_optimization_level": 1})
        return eqx.filter_jit(function, compiler_options=options)  # type: ignore[call-overload]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost `jit` may have options.
        if default_platform() != "cpu" or not (eager() and concrete(args, kwargs)):
            return plain(*args, **kwargs)
        return quick()(*args, **kwargs)

    return call


@functools.cache
def _older_emitters() -> dict[str, Any]:
    """They compile faster, but later versions of XLA refuse the option."""
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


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
    if backward:
        return x
    first = lax.eq(lax.broadcasted_iota(np.int32, (2, *x.shape), 0), np.int32(0))
    return lax.reduce_prod(lax.select(first, lax.broadcast(x, (2,)), lax.full(first.shape, 1, x.dtype)), (0,))


_stored.def_impl(lambda x, *, backward: x)
_stored.def_abstract_eval(lambda x, *, backward: x)
mlir.register_lowering(_stored, lambda context, x, *, backward: [x])
mlir.register_lowering(_stored, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.deflinear2(_stored, lambda x, _, *, backward: [_stored.bind(x, backward=not backward)])
batching.defvectorized(_stored)
