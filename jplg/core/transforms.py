"""The Kalman update of an ensemble, by the symmetric square root. Members are columns."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.vanishing import change, second_order


def analyse(
    spread: Float[Array, "n N"], sensed: Float[Array, "m N"], innovation: Float[Array, " m"]
) -> tuple[Float[Array, " n"], Float[Array, "n N"], Float[Array, ""]]:
    """Condition on readings with unit noise. It works among members or readings, whichever are fewer.

    Args:
        spread: A root of the states' covariance...
        sensed: ...and what its columns do to the readings.
        innovation: The readings less their mean.

    Returns:
        The change of the mean, the new root, and the log density without its constant.
    """
    few = len(sensed) < sensed.shape[1]
    axes, values, moved = _square_root(sensed @ sensed.T if few else sensed.T @ sensed)
    inverse = _inverse(values, moved)
    if few:
        turned = axes.T @ sensed
        weights = innovation @ axes @ inverse @ inverse @ turned
        after = spread - spread @ turned.T @ inverse @ _inverse(values + 1, moved) @ turned
    else:
        weights = axes @ (innovation @ sensed @ axes @ inverse @ inverse)
        after = spread @ (axes @ inverse @ axes.T)
    relative = moved / values
    log_det = jnp.log(values).sum() + jnp.trace(relative) - (relative * relative.T).sum() / 2
    misfit = ((innovation - sensed @ weights) ** 2).sum() + weights @ weights
    return spread @ weights, after, -misfit / 2 - log_det


def _square_root(gram: Float[Array, "k k"]) -> tuple[Array, Array, Array]:
    """√(I + gram) as `axes @ (diag(values) + moved) @ axes.T`, with a zero `moved` that has two derivatives.

    Eigenvectors have no derivatives where eigenvalues repeat, as they do here, so they are held constant.
    """
    squares, axes = jnp.linalg.eigh(lax.stop_gradient(gram))
    values = jnp.sqrt(1 + jnp.maximum(squares, 0))
    sums = values[:, None] + values
    linear = change(axes.T @ gram @ axes) / sums
    return axes, values, linear - second_order(linear, linear) / sums


def _inverse(values: Array, moved: Array) -> Array:
    """Of `diag(values) + moved`."""
    scaled = moved / values[:, None]
    return (jnp.eye(len(values), dtype=values.dtype) - scaled + second_order(scaled, scaled.T)) / values
