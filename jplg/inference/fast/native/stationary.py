"""A stationary start from the kernel, so that no doubling loop is compiled."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jplg._native.library import call
from jplg.core.backend import AnyArray

Square = Float[AnyArray, "*batch n n"]


def stationary_root(A: Square, Q: Square) -> tuple[Square, Int[AnyArray, "*batch"]]:
    """A lower-triangular root of the solution of X = A X Aᵀ + Q, and a status. It has no derivatives."""
    return _solved("final_root", A, Q)


def solve(A: Square, Q: Square) -> Square:
    """That solution, for any Q. Where A is not stable it is Q."""
    return _solved("cov", A, Q)[0]


def stationary_change(A: Square, Q: Square) -> Square:
    """A matrix with the first derivatives of the solution."""
    fixed = lax.stop_gradient(A)
    root, status = stationary_root(fixed, lax.stop_gradient(Q))
    moved = jnp.where(status[..., None, None] == 0, A, 0) @ root
    found = lax.custom_linear_solve(
        lambda X: X - fixed @ X @ fixed.mT,
        moved @ moved.mT + Q,
        solve=lambda _, Q: solve(fixed, Q),
        transpose_solve=lambda _, Q: solve(fixed.mT, Q),
    )
    return (found + found.mT) / 2


def _solved(name: str, A: Square, Q: Square) -> tuple[Square, Int[AnyArray, "*batch"]]:
    batch, n = A.shape[:-2], A.shape[-1]
    A, Q = (a[..., None, :, :] for a in (A, Q if isinstance(A, np.ndarray) else jnp.asarray(Q)))
    found = call("stationary", {"A": A, "Q": Q}, {name: (*batch, 1, n, n), "status": (*batch, 1, 1, 1)})
    return found[name].reshape(*batch, n, n), found["status"].reshape(batch)
