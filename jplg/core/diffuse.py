"""Readings of variables that have infinite variance in some directions.

A state is `mean + root z + directions d`, where z is standard normal and d has a flat prior. A reading that
sees d is solved for one coordinate of it, and is not scored. That is ill-conditioned if the reading sees d
only weakly, as the first readings of slow cycles do. So from the first weak reading on, d stays in the state,
and `jplg.core.information` gathers what the readings say of it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jplg._jax.tracing import varying_alike
from jplg._jax.vanishing import change, with_derivatives
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Noise, transform
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec

_FRESH = 4
"""How many roundings of its terms a sum may keep and still be zero, if they have gathered no error."""

WEAK = 1e-3
"""A reading that sees a direction by less than this share of its terms sees it weakly."""


class Eliminated(NamedTuple):
    """An ordinary conditioning problem, and what elimination did to pose it.

    Attributes:
        seen: The readings that were not spent.
        directions: Those that are left, for every row.
        mixing: The multiples of each reading that every row now holds.
        volume: The logarithm of the pivots.
    """

    joint: Gaussian
    noise: Noise
    innovation: Vector
    seen: Mask
    directions: Matrix
    mixing: Matrix
    volume: Scalar


def carry(matrix: Matrix, directions: Matrix) -> Matrix:
    """The diffuse directions of `matrix @ x`."""
    return without_rounding(matmul(matrix, directions), matmul(jnp.abs(matrix), jnp.abs(directions)))


def load(H: Matrix, directions: Matrix, persists: Mask) -> tuple[Matrix, Matrix]:
    """The diffuse directions of the readings `H @ x`, and the sizes of their terms.

    The direction of a state that `persists`, as a level or a coefficient does, gathers no rounding. So a
    small change in a regressor is real, however large its offset.
    """
    loadings, sizes = matmul(H, directions), lax.stop_gradient(jnp.abs(directions))
    roundings = jnp.where(persists, _FRESH, _gathered(H)).astype(H.dtype)[:, None]
    bound = jnp.finfo(H.dtype).eps * matmul(jnp.abs(H), roundings * sizes)
    terms = lax.stop_gradient(matmul(jnp.abs(H), sizes))
    return jnp.where(jnp.abs(loadings) <= bound, change(loadings), loadings), terms


def any_is_weak(loadings: Matrix, terms: Matrix, seen: Mask) -> Bool[Array, "..."]:
    """Whether eliminating a step's readings in turn would meet a weak one."""

    def step(
        state: tuple[Matrix, Matrix], inputs: tuple[Array, Array]
    ) -> tuple[tuple[Matrix, Matrix], Array]:
        (rest, terms), (j, present) = state, inputs
        after, gain, pivot, chosen = _substituted(rest, j, present)
        weak = (pivot != 0) & (jnp.abs(pivot) < WEAK * (terms[j] * chosen).sum(0))
        return (after, terms + jnp.abs(gain)[:, None] * terms[j]), weak

    shape = jnp.broadcast_shapes(loadings.shape[2:], seen.shape[1:])
    start = tuple(lanes.spread(a, 2, shape) for a in lax.stop_gradient((loadings, terms)))
    return lax.scan(step, varying_alike(start, seen), (jnp.arange(len(seen)), seen))[1].any(0)  # type: ignore[arg-type]


def eliminate(
    joint: Gaussian,
    noise: Noise,
    innovation: Vector,
    seen: Mask,
    directions: Matrix,
    where: Bool[Array, "..."],
) -> Eliminated:
    """In some lanes, spend each reading that sees a diffuse direction on fixing that direction.

    Such a reading tells nothing of the finite noise. It is solved for one diffuse coordinate, which is
    then substituted in the other rows: Gaussian elimination, so the rank falls by exactly one.
    """
    m, rows = len(innovation), len(joint.mean)

    def step(
        state: tuple[Matrix, Matrix], inputs: tuple[Array, Array]
    ) -> tuple[tuple[Matrix, Matrix], Array]:
        (directions, mixing), (j, present) = state, inputs
        directions, gain, pivot, _ = _substituted(directions, j, present)
        return (directions, mixing - gain[:, None] * mixing[j]), pivot

    identity, shape = lanes.eye(rows, directions), jnp.broadcast_shapes(directions.shape[2:], seen.shape[1:])
    start = varying_alike((lanes.spread(directions, 2, shape), lanes.spread(identity, 2, shape)), seen)
    (directions, mixing), pivots = lax.scan(step, start, (jnp.arange(m), seen & where))
    shift = matvec((identity - mixing)[:, :m], jnp.where(seen, innovation, 0))
    # After the substitution the noise's root is no longer triangular, so it is counted with the state's.
    mixed = transform(
        mixing, Gaussian(joint.mean, lanes.join([joint.root, noise.root], 1), joint.slack + noise.slack)
    )
    return Eliminated(
        mixed._replace(mean=joint.mean + shift),
        Noise(jnp.zeros_like(noise.root), jnp.zeros_like(noise.slack)),
        innovation - shift[:m],
        seen & (pivots == 0),
        directions,
        mixing[:, :m],
        jnp.log(jnp.where(pivots == 0, 1, jnp.abs(pivots))).sum(0),
    )


def _substituted(directions: Matrix, j: Array, present: Array) -> tuple[Matrix, Vector, Scalar, Vector]:
    """The directions once row j is solved for; each row's multiple of it; the pivot, or 0; and its column."""
    row = directions[j]
    chosen = _largest(row)
    pivot = jnp.where(present, (row * chosen).sum(0), 0)
    gain = jnp.where(pivot != 0, matvec(directions, chosen) / jnp.where(pivot != 0, pivot, 1), 0)
    return less(directions, gain[:, None] * row), gain, pivot, chosen


def rebase(
    directions: Matrix, root: Matrix, states: slice, where: Bool[Array, "..."]
) -> tuple[Matrix, Matrix, Scalar]:
    """In some lanes, put the directions in echelon form in the rows `states`, and take them out of the root.

    The distribution stays the same. Without this, the directions would grow alike through a run of gaps,
    and the finite variance along them would swamp the first readings. The last result is the logarithm of
    the pivots.
    """
    (rows, count), shape = directions.shape[:2], jnp.broadcast_shapes(directions.shape[2:], where.shape)
    eligible = jnp.zeros(rows, root.dtype).at[states].set(1).reshape(rows, *[1] * len(shape))

    def step(both: Matrix, k: Array) -> tuple[Matrix, tuple[Vector, Scalar]]:
        column, own = both[:, k], (jnp.arange(count) == k).reshape(count, *[1] * len(shape))
        chosen = _largest(column[:rows] * eligible) * eligible
        row = (both[:rows] * chosen[:, None]).sum(0)
        active = where & (row[k] != 0)
        pivot = jnp.where(active, row[k], 1)
        others = less(both, (column / pivot)[:, None] * jnp.where(active, row, 0))
        return jnp.where(own, (column / pivot)[:, None], others), (jnp.where(active, chosen, 0), pivot)

    def reduced(both: Matrix) -> tuple[Matrix, tuple[Matrix, Vector]]:
        return lax.scan(step, both, jnp.arange(count))

    def unchanged(both: Matrix) -> tuple[Matrix, tuple[Matrix, Vector]]:
        return both, (jnp.zeros_like(lanes.transpose(both[:rows])), jnp.ones_like(both[0]))

    # The rows of the identity record the change of basis, which the derivatives hold constant.
    both = lanes.spread(lanes.join([lax.stop_gradient(directions), lanes.eye(count, root)], 0), 2, shape)
    needed = (where & (directions[states] != 0).any((0, 1))).any()
    both, (selection, pivots) = lax.cond(needed, reduced, unchanged, both)
    directions = with_derivatives(both[:rows], matmul(directions, both[rows:]))
    return directions, root - matmul(directions, matmul(selection, root)), jnp.log(jnp.abs(pivots)).sum(0)


def _largest(vector: Vector) -> Vector:
    """One at the entry of largest size, and zero elsewhere."""
    places = jnp.arange(len(vector)).reshape(-1, *[1] * (vector.ndim - 1))
    return (places == jnp.argmax(jnp.abs(vector), 0)).astype(vector.dtype)


def less(directions: Matrix, explained: Matrix) -> Matrix:
    return without_rounding(directions - explained, jnp.abs(directions) + jnp.abs(explained))


def without_rounding(result: Array, terms: Array) -> Array:
    """Make exactly zero the sums that cancelled to within rounding of the size of their terms."""
    cancelled = jnp.abs(result) <= _gathered(result) * jnp.finfo(result.dtype).eps * terms
    return jnp.where(cancelled, change(result), result)


def _gathered(like: Array) -> int:
    """As `_FRESH`, for terms that have been through many steps."""
    return 8192 if like.dtype == jnp.float64 else 128
