"""Small general linear systems, by Gaussian elimination.

LAPACK is avoided because independent batched calls to it in one compiled function can deadlock.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.tracing import varying_alike
from jplg.core.backend import (
    AnyArray,
    namespace,
)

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
    n, scale = len(A), abs(A).max(axis=1, keepdims=True)
    if namespace(A, B) is np:
        try:
            return np.linalg.solve(A / scale, B / scale)
        except np.linalg.LinAlgError:
            return np.full_like(B, np.nan)
    index = jnp.arange(n)

    def clear_below(rows: Array, j: Array) -> tuple[Array, None]:
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(rows[:, j]), -1))
        pivot = rows[best][None] / rows[best, j]
        rows = jnp.where((index == best)[:, None], rows[j][None], rows)
        cleared = rows - jnp.where(index > j, rows[:, j], 0)[:, None] * pivot
        return jnp.where((index == j)[:, None], pivot, cleared), None

    def clear_above(X: Array, j: Array) -> tuple[Array, None]:
        return X - jnp.where(index < j, upper[:, j], 0)[:, None] * X[j][None], None

    rows = jnp.hstack([A, B]) / scale
    upper, X = jnp.split(lax.scan(clear_below, rows, index)[0], [n], axis=1)
    return lax.scan(clear_above, X, index, reverse=True)[0]
