"""Algebra on the curvature of one log density, which may be singular or indefinite."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.tracing import varying_alike
from jplg.core.checks import full_precision

Square = Float[Array, "n n"]


def inverse_and_log_det(cov: Square, information: Square) -> tuple[Square, Float[Array, ""]]:
    """Of `I + cov @ information`. The logarithm is NaN if the determinant is negative."""
    # Pivots are chosen by size, so they are chosen in units of the deviations.
    deviation = jnp.sqrt(lax.stop_gradient(jnp.diagonal(cov)))
    other = lax.rsqrt(jnp.abs(lax.stop_gradient(jnp.diagonal(information))))
    units = jnp.where(deviation > 0, deviation, jnp.where(jnp.isfinite(other), other, 1))
    ratios = units[:, None] / units
    inverse, log_det = _inverted(jnp.eye(len(cov), dtype=cov.dtype) + cov @ information / ratios)
    return inverse * ratios, log_det


@jax.custom_jvp
def _inverted(matrix: Square) -> tuple[Square, Float[Array, ""]]:
    """Gauss-Jordan elimination with partial pivoting."""
    n = len(matrix)
    index = jnp.arange(n)

    def clear(rows: Array, j: Array) -> tuple[Array, Array]:
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(rows[:, j]), -1))
        pivot = rows[best, j]
        row = rows[best] / pivot
        rows = jnp.where((index == best)[:, None], rows[j], rows)
        return jnp.where((index == j)[:, None], row, rows - rows[:, j, None] * row), jnp.where(
            best == j, pivot, -pivot
        )

    rows, pivots = lax.scan(clear, jnp.hstack([matrix, jnp.eye(n, dtype=matrix.dtype)]), index)
    return rows[:, n:], jnp.log(jnp.abs(pivots)).sum() + jnp.log(jnp.sign(pivots).prod())


@_inverted.defjvp
@full_precision
def _inverted_jvp(
    primals: tuple[Square], tangents: tuple[Square]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    inverse, log_det = _inverted(*primals)
    return (inverse, log_det), (-inverse @ tangents[0] @ inverse, (inverse.T * tangents[0]).sum())


def absolute(curvature: Square) -> Square:
    """A positive semidefinite matrix of the same size: the pivoted LDLᵀ factors, with |D| for D."""
    size = jnp.sqrt(jnp.abs(jnp.diagonal(curvature)))
    scale = jnp.where(size > 0, 1 / size, 0)
    rounding = 16 * len(curvature) * jnp.finfo(curvature.dtype).eps

    def eliminate(rest: Square, _: None) -> tuple[Square, Array]:
        j = jnp.argmax(jnp.abs(jnp.diagonal(rest)))
        column = jnp.where(jnp.abs(rest[j, j]) > rounding, rest[j] * lax.rsqrt(jnp.abs(rest[j, j])), 0)
        return rest - jnp.sign(rest[j, j]) * jnp.outer(column, column), column

    columns = lax.scan(eliminate, curvature * scale * scale[:, None], length=len(curvature))[1] * size
    return columns.T @ columns


def flat_directions(
    directions: Float[Array, "n q"], information: Square
) -> tuple[Square, Float[Array, ""], Float[Array, ""], Float[Array, "n q"]]:
    """What some information makes of a prior that is flat along some directions.

    Returns:
        The covariance along the directions that it determines, the log determinant of the information along
        them, their number, and the directions that stay flat, with zeros in place of the others.
    """
    rounding = 16 * len(directions) * jnp.finfo(directions.dtype).eps

    def resolve(rest: Array, j: Array) -> tuple[Array, tuple[Array, Array, Array, Array]]:
        column = rest[:, j]
        felt = column @ information @ rest
        known = jnp.abs(felt[j]) > rounding * (jnp.abs(column) @ jnp.abs(information) @ jnp.abs(column))
        pivot = jnp.where(known, felt[j], 1)
        weighted = jnp.where(known, column / pivot, 0)
        taken = jnp.outer(weighted, felt)
        rest = jnp.where(jnp.abs(rest - taken) < rounding * jnp.abs(taken), 0, rest - taken)
        return rest, (column, weighted, pivot, known)

    start = varying_alike(directions, information)
    rest, (columns, weighted, pivots, known) = lax.scan(resolve, start, jnp.arange(directions.shape[1]))  # type: ignore[arg-type, var-annotated]
    return columns.T @ weighted, jnp.log(pivots).sum(), known.sum(dtype=pivots.dtype), rest
