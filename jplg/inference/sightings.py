"""Laying out readings of which a step may have any number."""

import numpy as np
from jaxtyping import Float

from jplg.core.checks import ArrayInput, as_numpy, check_count


def by_step(
    step: ArrayInput, rows: ArrayInput, steps: int, *, fill: ArrayInput = np.nan
) -> Float[np.ndarray, "T width"]:
    """Put the rows that share a step side by side, as that step's readings or inputs.

    Args:
        step: The step of each row, in any order. Rows of one step keep their order.
        rows: `(N, k)`, or `(N,)`.
        steps: The number of steps.
        fill: What an empty slot holds: a scalar, or one row. Readings need NaN. Inputs need a value at which
            `h` is defined, such as a real landmark's position.

    Returns:
        `(steps, S * k)`, where S is the most rows that any step has.

    Example:
        >>> jplg.by_step([2, 0, 2], [5.0, 6.0, 7.0], steps=3).tolist()
        [[6.0, nan], [nan, nan], [5.0, 7.0]]
    """
    steps = check_count("steps", steps)
    step, rows, fill = as_numpy("step", step), as_numpy("rows", rows), as_numpy("fill", fill)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or step.shape != rows.shape[:1]:
        raise ValueError(
            f"step and rows must have shapes (N,) and (N, k), got {step.shape} and {rows.shape}."
        )
    if fill.shape not in ((), rows.shape[1:]):
        raise ValueError(f"fill must be a scalar or have shape {rows.shape[1:]}, got {fill.shape}.")
    if (wrong := ~np.isin(step, np.arange(steps))).any():
        raise ValueError(f"step must hold whole numbers from 0 to {steps - 1}, got {step[wrong][0]}.")
    order = np.argsort(step, kind="stable")
    index = step[order].astype(int)
    slot = np.arange(len(index)) - np.searchsorted(index, index)
    table = np.full((steps, slot.max(initial=0) + 1, rows.shape[1]), fill, rows.dtype)
    table[index, slot] = rows[order]
    return table.reshape(steps, -1)
