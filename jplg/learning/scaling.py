"""How far each part of a linear model can move before the likelihood notices, from one pass of the filter.

A change in the observation equation is felt against the innovations' covariance S. A change in the state
equation is felt through every later innovation, so against the inverse of the filter's observability
Gramian. Both are in proportion to the regressors. These are the blocks of the Fisher information.

Nothing here alters a model: the ridges below only shape the optimiser's steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jplg.learning.pooling import Pool

DOUBLINGS = 6  # The Gramian looks 2**6 steps ahead.


class Sensitivity(NamedTuple):
    """Roots of the covariances of unit steps, and the moments of the regressors (x, u)."""

    reading: Array  # (m, m)
    state: Array  # (n, n)
    start: Array  # (n, n)
    gain: Array  # (n, m)
    mean: Array  # (n + l,)
    cov: Array  # (n + l, n + l)


def sensitivity(A: Array, H: Array, noise: Array, initial: Array, filtered: Any, pool: Pool) -> Sensitivity:
    """From typical values of A, H and the covariances of (v, w) and x[0], and the filter's result."""
    m, n = H.shape
    seen = ~jnp.isnan(pool.y)
    rows, settled = row_weights(pool, n)
    predicted = average(filtered.predicted_cov, settled, 2)

    # Only sums and broadcasts cross the batch, since those work however the data are sharded.
    regressors = filtered.mean
    if pool.u is not None:
        regressors = _padded(regressors, 0, pool.u.shape[-1]) + _padded(pool.u, n, 0)
    mean = average(regressors, rows, 1)
    centred = regressors - mean
    cov = average(centred[..., None] * centred[..., None, :], rows, 2)
    cov = cov.at[:n, :n].add(predicted)

    expected = H @ predicted @ H.T + noise[:m, :m]
    root, inverse = whiten(expected)
    gain = (A @ predicted @ H.T + noise[m:, :m]) @ inverse.T @ inverse
    # A poor model's innovations are larger or smaller than it expects; the data know better.
    actual = average(filtered.innovation**2, settled[..., None] * seen, 0, keep=1)
    ratio = jnp.sqrt(jnp.where(actual > 0, actual / jnp.sum(root**2, 1), 1))

    extent = cov[:n, :n] + jnp.outer(mean[:n], mean[:n])
    state = _state_step(A - gain @ H, inverse / ratio @ H, extent)
    episode_length = jnp.sum(rows) / jnp.sum(rows.max(-1))
    start = jnp.sqrt(episode_length) * whiten(initial + state @ state.T)[0]
    return Sensitivity(ratio[:, None] * root, state, start, gain, mean, cov)


def row_weights(pool: Pool, dim: int) -> tuple[Array, Array]:
    """Weights for the rows that have a reading, and for those of them where the start is forgotten."""
    read = ~jnp.isnan(pool.y).all(-1)
    count = jnp.cumsum(read, -1)
    rows = read * pool.weights[..., None]
    return rows, rows * (count > jnp.minimum(dim, count.max() // 2))


def average(values: Array, weights: Array, core: int, keep: int = 0) -> Array:
    """The weighted mean of the finite values, over all but the last `core + keep` axes."""
    weights = jnp.where(jnp.isfinite(values), weights.reshape(weights.shape + (1,) * core), 0)
    axes = tuple(range(weights.ndim - core - keep))
    total = weights.sum(axes)
    return jnp.sum(jnp.where(weights > 0, weights * values, 0), axes) / jnp.where(total > 0, total, 1)


@jax.jit
def whiten(cov: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """A lower root of `cov`, widened if that is nearly singular, and its inverse. Avoids LAPACK."""
    n, index = len(cov), jnp.arange(len(cov))
    scale = jnp.sqrt(jnp.where(jnp.diag(cov) > 0, jnp.diag(cov), 1))
    least = ridge(cov.dtype)

    def eliminate(j: Array, rows: Array) -> Array:
        pivot = rows[j] / jnp.sqrt(jnp.maximum(rows[j, j], least))
        rows = rows - jnp.where(index > j, pivot[:n], 0)[:, None] * pivot
        return rows.at[j].set(pivot.at[j].max(jnp.sqrt(least)))

    identity = jnp.eye(n, dtype=cov.dtype)
    rows = jnp.hstack([cov / scale / scale[:, None] + least * identity, identity])
    rows = jax.lax.fori_loop(0, n, eliminate, rows)
    return scale[:, None] * jnp.triu(rows[:, :n]).T, rows[:, n:] / scale


def ridge(dtype: Any) -> float:
    """The share of a variance below which a direction is taken to be rounding error."""
    return max(100 * float(jnp.finfo(dtype).eps), 1e-10)


def _padded(vectors: Array, before: int, after: int) -> Array:
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(before, after)])


def _state_step(closed_loop: Array, whitened_H: Array, extent: Array) -> Array:
    """A root of the inverse Gramian, cut down to the state's own extent where that is hardly observed."""
    root, inverse = whiten(extent)
    output = whitened_H @ root

    def double(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        gramian, power = carry
        longer = gramian + power.T @ gramian @ power
        # A filter with the average gain may be unstable; its first steps still tell the scale.
        bounded = jnp.sum(power**2) < 1e6
        return jnp.where(bounded, longer, gramian), jnp.where(bounded, power @ power, power)

    gramian = jax.lax.fori_loop(0, DOUBLINGS, double, (output.T @ output, inverse @ closed_loop @ root))[0]
    return root @ whiten(gramian + jnp.eye(len(root), dtype=root.dtype))[1].T
