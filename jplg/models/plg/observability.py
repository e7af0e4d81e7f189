"""Which coming observations determine the state of a linear model.

The rows H A^k are nearly parallel on a slow system, so their rank cannot be read off. Both routines here
orthogonalise each row before they multiply it by A again, as Arnoldi's method does, which keeps the span.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jplg.core.backend import (
    AnyArray,
    namespace,
    numpy_or_jit,
    scan,
    stop_gradient,
)
from jplg.core.units import inherit
from jplg.models.plg import skyline as sky
from jplg.models.plg.realisation import Dense
from jplg.models.plg.skyline import Skyline


def units(space: Dense) -> tuple[Float[AnyArray, "... n"], Float[AnyArray, "... m"]]:
    """How strongly each state shows in the readings (0 if never), and the size of each channel's noise."""
    xp = namespace(space)

    def one(A: AnyArray, H: AnyArray, noise: AnyArray, initial: AnyArray) -> tuple[AnyArray, AnyArray]:
        sensor, process = xp.split(noise, [len(H)])
        size = sensor + xp.abs(H) @ inherit(process, A.T)
        size = xp.where(size > 0, size, xp.abs(H) @ inherit(initial, A.T))
        size = xp.where(size > 0, size, 1)
        return inherit((xp.abs(H) / size[:, None]).max(axis=0), A), size

    space = stop_gradient(space)
    noise, initial = (xp.linalg.norm(root, axis=-1) for root in (space.noise_root, space.initial_root))
    return xp.vectorize(one, signature="(n,n),(m,n),(k),(n)->(n),(m)")(space.A, space.H, noise, initial)


def rescale(
    A: Float[AnyArray, "... n n"], H: Float[AnyArray, "... m n"], weight: Float[AnyArray, "... n"]
) -> tuple[Float[AnyArray, "... n n"], Float[AnyArray, "... m n"]]:
    """A and H for the state `weight * x`."""
    divisor = namespace(weight).where(weight > 0, weight, 1)[..., None, :]
    return weight[..., None] * A / divisor, H / divisor


def choose_skyline(space: Dense) -> Skyline:
    """Go lead by lead, keeping the observations that add rank, the most informative first. It needs values.

    A batch gets one skyline, in which an observation is as good as it is for the worst of the models.
    """
    with jax.ensure_compile_time_eval():
        A, H = _without_units(space)
    tolerance = np.finfo(A.dtype).eps ** (2 / 3)
    (m, n), heights = H.shape[-2:], np.zeros(H.shape[-2], int)
    dynamics, rows = (np.asarray(x, np.float64).reshape(-1, *x.shape[-2:]) for x in (A, H))
    basis, live = np.zeros((len(rows), 0, n)), np.ones(m, bool)
    floor = tolerance * np.linalg.norm(rows, axis=-1)
    while live.any():
        rows = _reject(rows, basis)
        remainder, candidates, live = rows, live, np.zeros(m, bool)
        while basis.shape[1] < n:
            length = np.linalg.norm(remainder, axis=-1)
            candidates = candidates & ~live & (length > floor).all(axis=0)
            if not candidates.any():
                break
            best = np.argmax(np.where(candidates, length.min(axis=0), -1))
            basis = np.concatenate([basis, remainder[:, [best]] / length[:, [best], None]], axis=1)
            remainder, live[best] = _reject(remainder, basis), True
        heights += live
        rows = rows / np.abs(rows[:, live]).max(initial=0) if live.any() else rows  # against underflow
        floor = tolerance * np.linalg.norm(rows, axis=-1) * np.abs(dynamics).max(axis=(1, 2))[:, None]
        rows = rows @ dynamics
    return sky.from_heights(heights)


@numpy_or_jit
def _without_units(space: Dense) -> tuple[Float[AnyArray, "... n n"], Float[AnyArray, "... m n"]]:
    weight, size = units(space)
    return rescale(space.A, space.H / size[..., None], weight)


def _reject(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    for _ in range(2):  # The second pass removes what rounding left of the first.
        rows = rows - rows @ basis.mT @ basis
    return rows


def skyline_basis(
    A: Float[AnyArray, "... n n"], H: Float[AnyArray, "... m n"], skyline: Skyline
) -> tuple[Float[AnyArray, "... r n"], Float[AnyArray, "... r"]]:
    """Orthonormal rows that span what the skyline sees, and the share of each that earlier ones lacked."""
    return namespace(A).vectorize(lambda A, H: _arnoldi(A, H, skyline), signature="(n,n),(m,n)->(r,n),(r)")(
        A, H
    )


def _arnoldi(
    A: Float[AnyArray, "n n"], H: Float[AnyArray, "m n"], skyline: Skyline
) -> tuple[AnyArray, AnyArray]:
    # With the stacks aligned at their tops, A takes every earlier row into the span of the skyline.
    xp, heights = namespace(A), np.bincount(sky.channels_of(skyline))
    order = np.array(sorted(skyline, key=lambda pair: (pair[0] - heights[pair[1]], pair[1])))

    def extend(state: tuple[AnyArray, AnyArray], index: Any) -> tuple[tuple[AnyArray, AnyArray], AnyArray]:
        (basis, latest), (lead, channel) = state, xp.asarray(order)[index]
        row = xp.where(lead == 1, H[channel], latest[channel] @ A)
        size = xp.where(lead == 1, xp.abs(row).max(), xp.abs(A).max())
        row, length = _new_direction(row, basis)
        return (_with_row(basis, index, row), _with_row(latest, channel, row)), length / xp.where(
            size > 0, size, 1
        )

    (basis, _), shares = scan(
        extend, (xp.zeros((len(skyline), len(A)), A.dtype), xp.zeros_like(H)), len(skyline)
    )
    return basis, shares


def orthonormalise(rows: Float[AnyArray, "k n"], floor: Float[AnyArray, " k"]) -> Float[AnyArray, "k n"]:
    """Gram-Schmidt. A row that adds no more than its floor becomes zero."""
    xp = namespace(rows)

    def extend(basis: AnyArray, index: Any) -> tuple[AnyArray, None]:
        row, length = _new_direction(rows[index], basis)
        return _with_row(basis, index, xp.where(length > floor[index], row, 0)), None

    return scan(extend, xp.zeros_like(rows), len(rows))[0]


def _new_direction(row: Float[AnyArray, " n"], basis: Float[AnyArray, "k n"]) -> tuple[AnyArray, AnyArray]:
    for _ in range(2):
        row = row - basis @ row @ basis
    xp, nonzero = namespace(row), row @ row > 0
    length = xp.sqrt(xp.where(nonzero, row @ row, 1))
    return row / length, xp.where(nonzero, length, 0)


def _with_row(
    matrix: Float[AnyArray, "k n"], index: Any, row: Float[AnyArray, " n"]
) -> Float[AnyArray, "k n"]:
    return namespace(matrix).where(np.arange(len(matrix))[:, None] == index, row, matrix)
