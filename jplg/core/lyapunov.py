"""The discrete Lyapunov equation, by doubling. It takes only products, so units cannot matter.

Squaring a matrix with clustered eigenvalues loses many digits, so the powers are held to twice the precision.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg._jax.tracing import varying_alike
from jplg.core.backend import AnyArray
from jplg.core.checks import ArrayInput, full_precision
from jplg.core.lanes import from_lanes, to_lanes
from jplg.core.matrices import read_arrays, require
from jplg.core.precise import Pair, precise_product
from jplg.core.precision import public
from jplg.core.status import nan_where, plus_nan
from jplg.core.triangular import lower_root


@public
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
    X, stable = lyapunov(**(arrays := read_arrays(A=(A, "nn"), Q=(Q, "nn"))))
    require(stable, "A has an eigenvalue on or outside the unit circle; all must be inside it.")
    return plus_nan(X, nan_where(jnp.broadcast_to(~stable, X.shape[:-2]), ((a, 2) for a in arrays.values())))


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
    return _doubled(lax.stop_gradient(A), lambda *_: None, None)[1]


def stationary_root(
    A: Float[Array, "*batch n n"], root: Float[Array, "*batch n n"]
) -> tuple[Float[Array, "*batch n n"], Bool[Array, "*batch"]]:
    """A factor of the solution for `Q = root rootᵀ`, without derivatives, and whether A is stable.

    A slow autoregression's covariance is too ill-conditioned to be factored after it has been rounded.
    """

    def widened(power: Pair, root: Array) -> Array:
        wide = jnp.concatenate([root, precise_product(power, (root, 0 * root))[0]], -1)
        return from_lanes(lower_root(to_lanes(wide, 2)), 2)

    found, stable = _doubled(A, widened, root)
    return jnp.where(stable[..., None, None], found, root), stable


def _doubled(A: Array, extend: Any, total: Any) -> tuple[Any, Bool[Array, "..."]]:
    """Apply `extend(power, total)` for the powers A, A², A⁴..., and say whether they died out.

    It stops when they underflow or overflow, which needs no tolerance.
    """

    def unfinished(state: tuple[Any, Pair, Any]) -> Array:
        count, (power, _), _ = state
        size = abs(power).max((-2, -1))
        return (count < doublings(A)) & ((size > 0) & jnp.isfinite(power).all((-2, -1))).any()

    def double(state: tuple[Any, Pair, Any]) -> tuple[Any, Pair, Any]:
        count, power, total = state
        return count + 1, precise_product(power, power), extend(power, total)

    _, (power, _), total = lax.while_loop(unfinished, double, (np.int32(0), (A, 0 * A), total))
    return total, (power == 0).all((-2, -1))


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

    return jnp.vectorize(solve, signature="(n,n),(n,n)->(n,n)")(*varying_alike((A, Q)))


def _refined_sum(A: Float[Array, "n n"], Q: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The terms cancel when A is far from normal; a second pass, on the residual, wins digits back."""
    return lax.fori_loop(0, 2, lambda _, X: X + sum_of_powers(A, A @ X @ A.T - X + Q), jnp.zeros_like(Q))


def sum_of_powers(A: Float[Array, "... n n"], Q: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """The sum of `A^k Q A^k.T` over all k."""
    return _doubled(A, lambda power, X: X + power[0] @ X @ power[0].mT, Q)[0]
