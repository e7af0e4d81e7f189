"""Calling the kernel's small operations, on arrays whose batch axes come last."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from jplg._native.library import LANES_TARGET

OPERATIONS = (
    "factor",
    "triangle",
    "step",
    "step adjoint",
    "cholesky adjoint",
    "regression",
    "join",
    "replay",
    "interior point",
)
SLOPE, CONDITIONS, TRIANGULAR = 1, 2, 4

Result = tuple[tuple[int, ...], Any]
"""The shape of one lane of a result, and its type."""


def operate(
    operation: str, arguments: Sequence[Any], results: Sequence[Result], depth: int = 1, options: int = 0
) -> list[Array]:
    """Run an operation of native/operations.cc. It has no derivatives.

    Args:
        operation: One of `OPERATIONS`.
        arguments: Their last `depth` axes are lanes, which broadcast.
        results: What it gives.
        depth: The number of lane axes.
        options: A sum of those that native/call.h explains.
    """

    @custom_vmap
    def call(*arguments: Array) -> list[Array]:
        lanes = np.broadcast_shapes(*(a.shape[a.ndim - depth :] for a in arguments))

        def merged(array: Array) -> Array:
            core = array.shape[: array.ndim - depth]
            if math.prod(array.shape[len(core) :]) == 1:
                return array.reshape(*core, 1)
            return jnp.broadcast_to(array, core + lanes).reshape(*core, math.prod(lanes))

        shapes = [jax.ShapeDtypeStruct((*core, math.prod(lanes)), dtype) for core, dtype in results]
        found = jax.ffi.ffi_call(LANES_TARGET, shapes)(
            *map(merged, arguments),
            operation=np.int32(OPERATIONS.index(operation)),
            options=np.int32(options),
        )
        return [a.reshape(a.shape[:-1] + lanes) for a in found]

    @call.def_vmap
    def _(size: int, batched: list[bool], *arguments: Array) -> tuple[list[Array], list[bool]]:
        wider = [
            jnp.moveaxis(a, 0, -1) if b else a[..., None] for a, b in zip(arguments, batched, strict=True)
        ]
        found = operate(operation, wider, results, depth + 1, options)
        return [jnp.moveaxis(a, -1, 0) for a in found], [True] * len(found)

    return call(*arguments)


def operate_on_batch(
    operation: str, matrices: Sequence[Array], results: Sequence[tuple[int, ...]]
) -> list[Array]:
    """`operate`, for matrices of one type whose batch axes come first."""
    in_lanes = [jnp.moveaxis(a[None], (-2, -1), (0, 1)) for a in matrices]
    found = operate(
        operation, in_lanes, [(shape, matrices[0].dtype) for shape in results], matrices[0].ndim - 1
    )
    return [jnp.moveaxis(a, (0, 1), (-2, -1))[0] for a in found]
