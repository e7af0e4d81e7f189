"""Rough sizes for the states of a linear system, which let tolerances be stated free of units."""

import numpy as np
from jaxtyping import Float

from jplg.core.backend import AnyArray, namespace, scan


def inherit(size: Float[AnyArray, " n"], A: Float[AnyArray, "n n"]) -> Float[AnyArray, " n"]:
    """Raise each `size[j]` to the largest `size[i] * |A[i, j]|`, along chains of any length.

    Growth around loops is divided out first, so that an unstable A does not inflate the sizes.
    """
    xp = namespace(A)
    A = xp.abs(A) / xp.maximum(growth_rate(xp.abs(A)), 1)
    return scan(lambda size, _: (xp.maximum(size, (size[:, None] * A).max(0)), None), size, len(A))[0]


def growth_rate(A: Float[AnyArray, "n n"]) -> Float[AnyArray, ""]:
    """The spectral radius of a non-negative matrix, roughly: the 1024th root of the size of that power."""
    xp = namespace(A)

    def square(power: AnyArray, _: AnyArray | int) -> tuple[AnyArray, AnyArray]:
        norm = power.max()
        power = power / xp.where(norm > 0, norm, 1)
        return power @ power, xp.log(norm)

    return xp.exp((scan(square, A, 11)[1] * 0.5 ** np.arange(11, dtype=A.dtype)).sum())
