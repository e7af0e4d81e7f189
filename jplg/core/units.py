"""Rough sizes for the states of a linear system, which let tolerances be stated free of units."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def inherit(size: Float[Array, " n"], A: Float[Array, "n n"]) -> Float[Array, " n"]:
    """Raise each `size[j]` to the largest `size[i] * |A[i, j]|`, along chains of any length.

    Growth around loops is divided out first, so that an unstable A does not inflate the sizes.
    """
    A = jnp.abs(A) / jnp.maximum(growth_rate(jnp.abs(A)), 1)
    return lax.fori_loop(0, len(A), lambda _, size: jnp.maximum(size, (size[:, None] * A).max(0)), size)


def growth_rate(A: Float[Array, "n n"]) -> Float[Array, ""]:
    """The spectral radius of a non-negative matrix, roughly: the 1024th root of the size of that power."""

    def square(power: Array, weight: Array) -> tuple[Array, Array]:
        norm = power.max()
        power = power / jnp.where(norm > 0, norm, 1)
        return power @ power, weight * jnp.log(norm)

    return jnp.exp(lax.scan(square, A, 0.5 ** jnp.arange(11, dtype=A.dtype))[1].sum())
