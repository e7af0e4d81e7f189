"""Which coming observations determine the state of a linear model.

The rows H A^k are nearly parallel on a slow system, so their rank cannot be read off. Both routines here
orthogonalise each row before they multiply it by A again, as Arnoldi's method does, which keeps the span.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.compiling import quick_jit
from jplg.core.checks import full_precision
from jplg.core.matrices import diagonal
from jplg.core.units import inherit
from jplg.models.plg import skyline as sky
from jplg.models.plg.realisation import ConstantSpace
from jplg.models.plg.skyline import Skyline
from jplg.models.state_space import LinearModel


@quick_jit
@full_precision
def units(space: ConstantSpace) -> tuple[Float[Array, "... n"], Float[Array, "... m"]]:
    """How strongly each state shows in the readings (0 if never), and the size of each channel's noise."""

    def one(A: Array, H: Array, noise: Array, initial: Array) -> tuple[Array, Array]:
        sensor, process = jnp.split(noise, [len(H)])
        size = sensor + jnp.abs(H) @ inherit(process, A.T)
        size = jnp.where(size > 0, size, jnp.abs(H) @ inherit(initial, A.T))
        size = jnp.where(size > 0, size, 1)
        return inherit((jnp.abs(H) / size[:, None]).max(axis=0), A), size

    space = lax.stop_gradient(space)
    noise, initial = (jnp.sqrt(diagonal(part.cov)) for part in (space.noise, space.initial))
    return jnp.vectorize(one, signature="(n,n),(m,n),(k),(n)->(n),(m)")(space.A, space.H, noise, initial)


def rescale(
    A: Float[Array, "... n n"], H: Float[Array, "... m n"], weight: Float[Array, "... n"]
) -> tuple[Float[Array, "... n n"], Float[Array, "... m n"]]:
    """A and H for the state `weight * x`."""
    divisor = jnp.where(weight > 0, weight, 1)[..., None, :]
    return weight[..., None] * A / divisor, H / divisor


def choose_skyline(model: LinearModel) -> Skyline:
    """Go lead by lead, keeping the observations that add rank, the most informative first. It needs values.

    A batch gets one skyline, in which an observation is as good as it is for the worst of the models.
    """
    with jax.ensure_compile_time_eval():
        A, H = _without_units(model)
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


@quick_jit
@full_precision
def _without_units(model: LinearModel) -> tuple[Float[Array, "... n n"], Float[Array, "... m n"]]:
    space: ConstantSpace = model.state_space()
    weight, size = units(space)
    return rescale(space.A, space.H / size[..., None], weight)


def _reject(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    for _ in range(2):  # The second pass removes what rounding left of the first.
        rows = rows - rows @ basis.mT @ basis
    return rows


def skyline_basis(
    A: Float[Array, "... n n"], H: Float[Array, "... m n"], skyline: Skyline
) -> tuple[Float[Array, "... r n"], Float[Array, "... r"]]:
    """Orthonormal rows that span what the skyline sees, and the share of each that earlier ones lacked."""
    return jnp.vectorize(lambda A, H: _arnoldi(A, H, skyline), signature="(n,n),(m,n)->(r,n),(r)")(A, H)


def _arnoldi(A: Float[Array, "n n"], H: Float[Array, "m n"], skyline: Skyline) -> tuple[Array, Array]:
    # With the stacks aligned at their tops, A takes every earlier row into the span of the skyline.
    heights = np.bincount(sky.channels_of(skyline))
    order = np.array(sorted(skyline, key=lambda pair: (pair[0] - heights[pair[1]], pair[1])))

    def extend(state: tuple[Array, Array], step: Any) -> tuple[tuple[Array, Array], Array]:
        (basis, latest), (index, lead, channel) = state, step
        row = jnp.where(lead == 1, H[channel], latest[channel] @ A)
        size = jnp.where(lead == 1, jnp.abs(row).max(), jnp.abs(A).max())
        row, length = _new_direction(row, basis)
        return (basis.at[index].set(row), latest.at[channel].set(row)), length / jnp.where(size > 0, size, 1)

    start = (jnp.zeros((len(skyline), len(A)), A.dtype), jnp.zeros_like(H))
    (basis, _), shares = lax.scan(extend, start, (np.arange(len(skyline)), *order.T))
    return basis, shares


def orthonormalise(rows: Float[Array, "k n"], floor: Float[Array, " k"]) -> Float[Array, "k n"]:
    """Gram-Schmidt. A row that adds no more than its floor becomes zero."""

    def extend(basis: Array, index: Array) -> tuple[Array, None]:
        row, length = _new_direction(rows[index], basis)
        return basis.at[index].set(jnp.where(length > floor[index], row, 0)), None

    return lax.scan(extend, jnp.zeros_like(rows), jnp.arange(len(rows)))[0]


def _new_direction(row: Float[Array, " n"], basis: Float[Array, "k n"]) -> tuple[Array, Array]:
    for _ in range(2):
        row = row - basis @ row @ basis
    nonzero = row @ row > 0
    length = jnp.sqrt(jnp.where(nonzero, row @ row, 1))
    return row / length, jnp.where(nonzero, length, 0)
