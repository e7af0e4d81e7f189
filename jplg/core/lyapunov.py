"""The discrete Lyapunov equation, by doubling. It takes only products, so units cannot matter."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg.core.backend import (
    AnyArray,
)
from jplg.core.checks import ArrayInput, full_precision
from jplg.core.matrices import read_arrays, require


@full_precision
def solve_lyapunov(A: ArrayInput, Q: ArrayInput) -> Float[Array, "... n n"]:
    """Solve `X = A @ X @ A.T + Q`: the stationary covariance of `x[t+1] = A x[t] + w[t]` with Cov w = Q.

    It works under `jit` and `vmap`, and has derivatives of every order in both modes.

    Args:
        A: `(..., n, n)`, with every eigenvalue inside the unit circle.
        Q: `(..., n, n)`. Batch axes broadcast.

    Returns:
        X. If the arguments are traced, an unstable A gives NaN for that element of the batch.

    Raises:
        ValueError: If A is concrete and not stable.

    Example:
        >>> import jplg
        >>> float(jplg.solve_lyapunov(0.5, 3.0)[0, 0])
        4.0
    """
    X, stable = lyapunov(**read_arrays(A=(A, "nn"), Q=(Q, "nn")))
    require(stable, "A has an eigenvalue on or outside the unit circle; all must be inside it.")
    return jnp.where(stable[..., None, None], X, jnp.nan)


@jax.jit
@full_precision
def lyapunov(
    A: Float[Array, "... n n"], Q: Float[Array, "... n n"]
) -> tuple[Float[Array, "... n n"], Bool[Array, "..."]]:
    """The solution, and whether A is stable. Where it is not, the solution is Q and ignores A."""
    stable = is_stable(A)
    A = jnp.where(stable[..., None, None], A, 0)
    return solve_stable(A, Q), stable


def is_stable(A: Float[Array, "*batch n n"]) -> Bool[Array, "*batch"]:
    """Whether the powers of A die out. Eigenvalues within rounding of the unit circle count as on it."""
    power = lax.fori_loop(0, doublings(A), lambda _, power: power @ power, lax.stop_gradient(A))
    return jnp.all(power == 0, axis=(-2, -1))


def doublings(A: Float[AnyArray, "..."]) -> int:
    """How often a horizon can be doubled before the rounding of A decides what happens over it."""
    return jnp.finfo(A.dtype).nmant + 4


def solve_stable(A: Float[Array, "... n n"], Q: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """The solution for an A that is known to be stable, with implicit derivatives."""

    def solve(A: Array, Q: Array) -> Array:
        return lax.custom_linear_solve(
            lambda X: X - A @ X @ A.T,
            Q,
            solve=lambda _, Q: _refined_sum(A, Q),
            transpose_solve=lambda _, Q: _refined_sum(A.T, Q),
        )

    return jnp.vectorize(solve, signature="(n,n),(n,n)->(n,n)")(A, Q)


def _refined_sum(A: Float[Array, "n n"], Q: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Squaring loses digits when A is far from normal; a second pass, on the residual, wins them back."""
    return lax.fori_loop(0, 2, lambda _, X: X + _sum(A, A @ X @ A.T - X + Q), jnp.zeros_like(Q))


def _sum(A: Float[Array, "n n"], Q: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The sum of `A^k Q A^k.T` over all k. It stops when the power underflows, which needs no tolerance."""

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        count, power, _ = state
        return (count < doublings(A)) & jnp.any(power != 0)

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, power, X = state
        return count + 1, power @ power, X + power @ X @ power.T

    return lax.while_loop(unfinished, double, (jnp.int32(0), A, Q))[2]
