"""Small general linear systems, by Gaussian elimination.

On a CPU with few cores, JAX 0.10 can deadlock on independent batched calls to LAPACK in one compiled
function. So only single matrices, and forms for an accelerator, go to the library.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jplg._jax import loops
from jplg._jax.tracing import varying_alike
from jplg.core.backend import AnyArray, namespace

_SIGNATURE = "(n,n),(n,k)->(n,k)"


def solve(A: Float[AnyArray, "... n n"], B: Float[AnyArray, "... n k"]) -> Float[AnyArray, "... n k"]:
    """The X with `A @ X = B`. Batch axes broadcast. A singular A gives entries that are not finite."""
    if namespace(A, B) is np:
        return np.vectorize(eliminate, signature=_SIGNATURE)(A, B)
    return _solve_batch(A, B)


@jax.jit
def _solve_batch(A: Float[Array, "... n n"], B: Float[Array, "... n k"]) -> Float[Array, "... n k"]:
    A, B = (a[(None,) * (max(A.ndim, B.ndim) - a.ndim)] for a in (A, B))
    return jnp.vectorize(_solve, signature=_SIGNATURE)(*varying_alike((A, B)))


def _solve(A: Float[Array, "n n"], B: Float[Array, "n k"]) -> Float[Array, "n k"]:
    return lax.custom_linear_solve(
        lambda X: jnp.matmul(A, X, precision="highest"),
        B,
        solve=lambda _, B: eliminate(A, B),
        transpose_solve=lambda _, B: eliminate(A.T, B),
    )


def eliminate(A: Float[AnyArray, "n n"], B: Float[AnyArray, "n k"]) -> Float[AnyArray, "n k"]:
    """`solve` for one system and without its derivative rule, with scaled partial pivoting."""
    scale = abs(A).max(axis=1, keepdims=True)
    if namespace(A, B) is jnp:
        return with_pivots(A / scale, B / scale)[0]
    try:
        return np.linalg.solve(A / scale, B / scale)
    except np.linalg.LinAlgError:
        return np.full_like(B, np.nan)


def with_pivots(
    A: Float[Array, "n n"], B: Float[Array, "n k"]
) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
    """The solution, with partial pivoting; and the signed pivots, whose product is the determinant."""
    n, index = len(A), jnp.arange(len(A))

    def clear_below(rows: Array, j: Array) -> tuple[Array, Array]:
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(rows[:, j]), -1))
        pivot, row = rows[best, j], rows[best][None] / rows[best, j]
        rows = jnp.where((index == best)[:, None], rows[j][None], rows)
        cleared = rows - jnp.where(index > j, rows[:, j], 0)[:, None] * row
        return jnp.where((index == j)[:, None], row, cleared), jnp.where(best == j, pivot, -pivot)

    def clear_above(X: Array, j: Array) -> tuple[Array, None]:
        return X - jnp.where(index < j, upper[:, j], 0)[:, None] * X[j][None], None

    rows, pivots = lax.scan(clear_below, jnp.hstack([A, B]), index)
    upper, X = jnp.split(rows, [n], axis=1)
    return lax.scan(clear_above, X, index, reverse=True)[0], pivots


def without_pivots(
    A: Float[Array, "n n"], B: Float[Array, "n k"], shift: int = 0, unroll: bool = False
) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
    """The X with `(shift I + A) X = B` for a definite matrix; and the pivots less `shift`.

    With the identity kept apart, those are accurate however small A is.
    """
    n, index = len(A), jnp.arange(len(A))

    def clear(rows: Array, j: Array) -> tuple[Array, Array]:
        row = rows[j] / (shift + rows[j, j])
        return jnp.where((index == j)[:, None], row[None], rows - jnp.outer(rows[:, j], row)), rows[j, j]

    rows, pivots = loops.scan(clear, jnp.hstack([A, B]), index, unroll=unroll)
    return rows[:, n:], pivots
