"""Checks on the matrix arguments of the equation solvers and of the controllers."""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jplg.core.backend import (
    AnyArray,
)
from jplg.core.checks import (
    ArrayInput,
    as_float,
    broadcast_batches,
    cast,
    check_finite,
    common_dtype,
    first_index,
    readable,
)


def read_arrays(
    sizes: dict[str, int] | None = None, **arguments: tuple[ArrayInput | None, str]
) -> dict[str, Float[Array, "..."]]:
    """Read named arrays into one precision, and check that they are finite and that their shapes agree.

    Args:
        sizes: The lengths of axes that are already known, by letter.
        **arguments: For each name, the value and a letter for each of its core axes, as in `B=(B, "nl")`.
            A scalar stands for an array whose core axes have length 1. Values that are None are left out.
    """
    sizes, arrays = dict(sizes or {}), {}
    batches: dict[str, tuple[int, ...]] = {}
    for name, (value, axes) in arguments.items():
        if value is None:
            continue
        array = as_float(name, value)
        check_finite(name, array)
        given = array.shape
        with jax.ensure_compile_time_eval():
            array = array.reshape((1,) * len(axes)) if array.ndim == 0 else array
        wanted = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
        core = array.shape[-len(axes) :]
        if len(core) < len(axes) or any(
            size == 0 or sizes.setdefault(axis, size) != size for axis, size in zip(axes, core, strict=True)
        ):
            raise ValueError(f"{name} has shape {given}; it must have shape (..., {wanted}).")
        arrays[name], batches[name] = array, array.shape[: -len(axes)]
    broadcast_batches(batches)
    dtype = common_dtype(*(value for value, _ in arguments.values()))
    return {name: cast(array, dtype) for name, array in arrays.items()}


def symmetrize(matrix: Float[AnyArray, "*batch n n"]) -> Float[AnyArray, "*batch n n"]:
    """The symmetric part."""
    return (matrix + matrix.mT) / 2


def diagonal(matrix: Float[AnyArray, "*batch n n"]) -> Float[AnyArray, "*batch n"]:
    """The diagonal of each matrix."""
    return matrix.diagonal(axis1=-2, axis2=-1)


def require_symmetric(name: str, matrix: Float[Array, "... n n"]) -> None:
    """Refuse a concrete matrix whose asymmetry is more than rounding, in the units of its own entries."""
    if not readable(matrix):
        return
    value = np.asarray(matrix)
    scale = np.sqrt(np.abs(np.diagonal(value, axis1=-2, axis2=-1)))
    size = np.abs(value) + scale[..., :, None] * scale[..., None, :]
    gap = np.abs(value - value.mT)
    if (gap > np.sqrt(np.finfo(value.dtype).eps) * size).any():
        raise ValueError(
            f"{name} must be symmetric, but differs from its transpose by up to {gap.max():.3g}."
        )


def require(holds: Bool[AnyArray, "..."], message: str, error: type[ValueError] = ValueError) -> None:
    """Raise unless a concrete condition holds throughout a batch, and say where it first fails."""
    if readable(holds) and not np.asarray(holds).all():
        first = first_index(np.asarray(np.logical_not(holds)))
        raise error(message + (f" (At batch index {first}.)" if first else ""))
