"""Compiling quickly, for programs that a user waits longer to compile than to run."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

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
