"""Small general linear systems, by Gaussian elimination.

LAPACK is avoided because independent batched calls to it in one compiled function can deadlock.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


@jax.jit
def solve(A: Float[Array, "... n n"], B: Float[Array, "... n k"]) -> Float[Array, "... n k"]:
    """The X with `A @ X = B`. Batch axes broadcast. A singular A gives entries that are not finite."""
    return jnp.vectorize(_solve, signature="(n,n),(n,k)->(n,k)")(A, B)


def _solve(A: Float[Array, "n n"], B: Float[Array, "n k"]) -> Float[Array, "n k"]:
    return lax.custom_linear_solve(
        lambda X: jnp.matmul(A, X, precision="highest"),
        B,
        solve=lambda _, B: eliminate(A, B),
        transpose_solve=lambda _, B: eliminate(A.T, B),
    )


def eliminate(A: Float[Array, "n n"], B: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`solve` for one system and without its derivative rule, with scaled partial pivoting."""
    n = len(A)
    index = jnp.arange(n)

    def clear_below(rows: Array, j: Array) -> tuple[Array, None]:
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(rows[:, j]), -1))
        pivot = rows[best] / rows[best, j]
        rows = jnp.where((index == best)[:, None], rows[j], rows)
        cleared = rows - jnp.where(index > j, rows[:, j], 0)[:, None] * pivot
        return jnp.where((index == j)[:, None], pivot, cleared), None

    def clear_above(X: Array, j: Array) -> tuple[Array, None]:
        return X - jnp.where(index < j, upper[:, j], 0)[:, None] * X[j], None

    rows = jnp.hstack([A, B]) / jnp.abs(A).max(axis=1, keepdims=True)
    upper, X = jnp.split(lax.scan(clear_below, rows, index)[0], [n], axis=1)
    return lax.scan(clear_above, X, index, reverse=True)[0]
