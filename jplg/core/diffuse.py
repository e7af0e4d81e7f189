"""Readings of variables that have infinite variance in some directions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jplg._jax.tracing import varying_alike
from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Noise, transform
from jplg.core.lanes import Mask, Matrix, Vector, matmul, matvec


class Resolved(NamedTuple):
    """An ordinary conditioning problem, and the directions that are still diffuse."""

    joint: Gaussian
    noise: Noise
    innovation: Vector
    seen: Mask
    directions: Matrix


def carry(matrix: Matrix, directions: Matrix) -> Matrix:
    """The diffuse directions of `matrix @ x`."""
    return _without_rounding(matmul(matrix, directions), matmul(jnp.abs(matrix), jnp.abs(directions)))


def resolve(joint: Gaussian, noise: Noise, innovation: Vector, seen: Mask, directions: Matrix) -> Resolved:
    """Spend each reading that sees a diffuse direction on fixing that direction.

    Such a reading tells nothing of the finite noise. It is solved for one diffuse coordinate, which is
    then substituted in the other rows: Gaussian elimination, so the rank falls by exactly one.
    """
    m, rows = len(innovation), len(joint.mean)
    shape = jnp.broadcast_shapes(directions.shape[2:], seen.shape[1:])
    columns = jnp.arange(directions.shape[1]).reshape(-1, *[1] * len(shape))

    def eliminate(
        state: tuple[Matrix, Matrix], inputs: tuple[Array, Array]
    ) -> tuple[tuple[Matrix, Matrix], Array]:
        (directions, mixing), (j, present) = state, inputs
        row = directions[j]
        chosen = (columns == jnp.argmax(jnp.abs(row), 0)).astype(row.dtype)
        pivot = (row * chosen).sum(0)
        spent = present & (pivot != 0)
        gain = jnp.where(spent, matvec(directions, chosen) / jnp.where(spent, pivot, 1), 0)
        explained = gain[:, None] * row
        directions = _without_rounding(directions - explained, jnp.abs(directions) + jnp.abs(explained))
        return (directions, mixing - gain[:, None] * mixing[j]), spent

    identity = lanes.eye(rows, directions)
    start = (lanes.spread(directions, 2, shape), lanes.spread(identity, 2, shape))
    (directions, mixing), spent = lax.scan(eliminate, varying_alike(start, seen), (jnp.arange(m), seen))
    shift = matvec((identity - mixing)[:, :m], jnp.where(seen, innovation, 0))
    # After the substitution the noise's root is no longer triangular, so it is counted with the state's.
    mixed = transform(
        mixing, Gaussian(joint.mean, lanes.join([joint.root, noise.root], 1), joint.slack + noise.slack)
    )
    nothing = Noise(jnp.zeros_like(noise.root), jnp.zeros_like(noise.slack))
    return Resolved(
        mixed._replace(mean=joint.mean + shift), nothing, innovation - shift[:m], seen & ~spent, directions
    )


def _without_rounding(result: Matrix, terms: Matrix) -> Matrix:
    """Make exactly zero the sums that cancelled to within rounding of the size of their terms."""
    cancelled = jnp.abs(result) <= jnp.finfo(result.dtype).eps ** (2 / 3) * terms
    return jnp.where(cancelled, change(result), result)
