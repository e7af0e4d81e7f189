"""Reading matrix arguments, and checking that their shapes agree."""

from collections.abc import Collection, Mapping

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jplg.core.backend import AnyArray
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

Axes = Mapping[str, str]
"""For each named array, a letter for each of its core axes. Axes with the same letter have the same size."""

_MEANING = {"n": "states", "m": "channels", "l": "inputs"}


def check_shapes(
    axes: Axes,
    shapes: Mapping[str, tuple[int, ...]],
    sizes: Mapping[str, int] | None = None,
    *,
    per_step: Collection[str] = (),
    batched: bool = True,
) -> tuple[int, ...]:
    """Check that the shapes of named arrays agree, and return their batch shape.

    Args:
        axes: The core axes of each array.
        shapes: Its shape. The first array that has an axis sets the size of that axis.
        sizes: The sizes that are known beforehand, by letter.
        per_step: The names of the arrays that have a time axis before their core axes.
        batched: Whether the arrays may have batch axes before those.
    """
    sizes, batches, steps = dict(sizes or {}), {}, {}
    reasons: dict[str, str] = {}
    for name, shape in shapes.items():
        letters, time, known = axes[name], int(name in per_step), dict(sizes)
        lead = len(shape) - len(letters) - time
        core = list(zip(letters, shape[lead + time :], strict=False))
        if lead < 0 or (lead and not batched) or any(k < 1 or sizes.setdefault(a, k) != k for a, k in core):
            wanted = ["..."] * batched + ["T"] * time + [str(known.get(a, a)) for a in letters]
            because = " and ".join(reasons[a] for a in dict.fromkeys(letters) if a in reasons)
            raise ValueError(
                f"{name} must have shape ({', '.join(wanted)}{',' * (len(wanted) == 1)})"
                f"{f' ({because})' if because else ''}, got {shape}."
                + " A 1-D array is never a matrix."
                * (len(shape) == 1 and len(letters) == 2)
            )
        for a, size in core:
            if a not in known:
                reasons[a] = f"{name} has {size} {_MEANING[a]}" if a in _MEANING else f"{name} is {shape}"
        batches[name] = shape[:lead]
        if time:
            steps[name] = shape[lead]
    if len(set(steps.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in steps.items())
        raise ValueError(f"PerStep arrays must have the same number of steps, but {found}.")
    return broadcast_batches(batches)


def read_array(
    name: str, value: ArrayInput, core: int, dtype: np.dtype, time: int = 0
) -> Float[Array, "..."]:
    """An array in this precision. A scalar, or one at each step, stands for `core` axes of length one."""
    array = cast(as_float(name, value), dtype)
    if array.ndim != time:
        return array
    with jax.ensure_compile_time_eval():
        return array.reshape(array.shape + (1,) * core)


def read_arrays(
    sizes: Mapping[str, int] | None = None, **arguments: tuple[ArrayInput | None, str]
) -> dict[str, Float[Array, "..."]]:
    """Read named arrays into one precision, and check that they are finite and that their shapes agree.

    Args:
        sizes: The sizes that are known beforehand, by letter.
        **arguments: For each name, the value and its core axes, as in `B=(B, "nl")`. None is left out.
    """
    given = {name: value for name, (value, _) in arguments.items() if value is not None}
    axes, dtype = {name: arguments[name][1] for name in given}, common_dtype(*given.values())
    arrays = {name: read_array(name, value, len(axes[name]), dtype) for name, value in given.items()}
    for name, array in arrays.items():
        check_finite(name, array)
    check_shapes(axes, {name: array.shape for name, array in arrays.items()}, sizes)
    return arrays


def read_unbatched(name: str, value: ArrayInput, axes: str, **sizes: int) -> Float[Array, "..."]:
    """One finite array with these axes and no others."""
    array = read_array(name, value, len(axes), common_dtype(value))
    check_finite(name, array)
    check_shapes({name: axes}, {name: array.shape}, sizes, batched=False)
    return array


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
