"""How far each part of a linear model can move before the likelihood notices, from one pass of the filter.

A change in the observation equation is felt against the innovations' covariance S. A change in the state
equation is felt through every later innovation, so against the inverse of the filter's observability
Gramian. Both are in proportion to the regressors. These are the blocks of the Fisher information.

Nothing here alters a model: the ridges below only shape the optimiser's steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jplg.core.backend import AnyArray, namespace, outer, scan
from jplg.core.factored import factor_frozen
from jplg.inference.results import Filtered
from jplg.learning.pooling import Block

DOUBLINGS = 6  # The Gramian looks 2**6 steps ahead.


class Run(NamedTuple):
    """The data and what a filter made of them. Covariances lack the batch axes that share them."""

    y: AnyArray
    u: AnyArray | None
    weights: AnyArray
    mean: AnyArray
    cov: AnyArray
    predicted_cov: AnyArray
    innovation: AnyArray

    @classmethod
    def of(cls, block: Block, filtered: Filtered) -> "Run":
        found: Any = filtered.mean, filtered._cov, filtered._predicted_cov, filtered.innovation
        return cls(block.data.y, block.data.u, block.weights, *found)


class Sensitivity(NamedTuple):
    """Roots of the covariances of unit steps, and the moments of the regressors (x, u)."""

    reading: AnyArray  # (m, m)
    state: AnyArray  # (n, n)
    start: AnyArray  # (n, n)
    gain: AnyArray  # (n, m)
    mean: AnyArray  # (n + l,)
    cov: AnyArray  # (n + l, n + l)


def sensitivity(A: AnyArray, H: AnyArray, noise: AnyArray, run: Run) -> Sensitivity:
    """From typical values of A, H and the covariance of (v, w), and a run of the filter."""
    xp, (m, n) = namespace(run), H.shape
    rows, settled = row_weights(run, n)
    predicted = average(run.predicted_cov, settled, 2)

    # Only sums and broadcasts cross the batch, since those work however the data are sharded.
    regressors = run.mean
    if run.u is not None:
        regressors = _padded(regressors, 0, run.u.shape[-1]) + _padded(run.u, n, 0)
    mean = average(regressors, rows, 1)
    cov = _mean_square(regressors - mean, rows) + xp.pad(predicted, (0, len(mean) - n))

    expected = H @ predicted @ H.T + noise[:m, :m]
    root, inverse = whiten(expected)
    gain = (A @ predicted @ H.T + noise[m:, :m]) @ inverse.T @ inverse
    # A poor model's innovations are larger or smaller than it expects; the data know better.
    actual = average(run.innovation**2, settled[..., None] * ~xp.isnan(run.y), 0, keep=1)
    ratio = xp.sqrt(xp.where(actual > 0, actual / (root**2).sum(1), 1))

    extent = cov[:n, :n] + outer(mean[:n], mean[:n])
    state = _state_step(A - gain @ H, inverse / ratio @ H, extent)
    initial = average(run.predicted_cov[..., 0, :, :], rows.max(-1), 2)
    start = xp.sqrt(episode_length(rows)) * whiten(initial + state @ state.T)[0]
    return Sensitivity(ratio[:, None] * root, state, start, gain, mean, cov)


def row_weights(run: Run, dim: int) -> tuple[AnyArray, AnyArray]:
    """Weights for the rows that have a reading, and for those of them where the start is forgotten."""
    xp = namespace(run)
    read = ~xp.isnan(run.y).all(-1)
    count = xp.cumsum(read, -1)
    rows = read * run.weights[..., None]
    return rows, rows * (count > xp.minimum(dim, count.max() // 2))


def episode_length(rows: AnyArray) -> AnyArray:
    return rows.sum() / rows.max(-1).sum()


def average(values: AnyArray, weights: AnyArray, core: int, keep: int = 0) -> AnyArray:
    """The weighted mean of the finite values, over all but the last `core + keep` axes."""
    xp, weights = namespace(values, weights), weights.reshape(weights.shape + (1,) * core)
    # Adding up the weights of what a batch shares spares repeating it.
    shape = (1,) * (weights.ndim - values.ndim) + values.shape[-weights.ndim :]
    weights = weights.sum(tuple(axis for axis in range(weights.ndim) if shape[axis] == 1), keepdims=True)
    weights = xp.where(xp.isfinite(values), weights, 0)
    axes = tuple(range(weights.ndim - core - keep))
    total = weights.sum(axes)
    return xp.where(weights > 0, weights * values, 0).sum(axes) / xp.where(total > 0, total, 1)


def whiten(cov: Float[AnyArray, "n n"]) -> tuple[Float[AnyArray, "n n"], Float[AnyArray, "n n"]]:
    """A lower root of `cov`, widened if that is nearly singular, and its inverse."""
    if namespace(cov) is not np:
        return _whiten_traced(cov)
    correlation, scale = _correlation(cov)
    root = _lower_root(correlation + ridge(cov.dtype) * np.eye(len(cov)), floor=ridge(cov.dtype))
    return (scale[:, None] * root).astype(cov.dtype), (np.linalg.inv(root) / scale).astype(cov.dtype)


def exact_root(cov: Float[AnyArray, "*batch n n"]) -> Float[AnyArray, "*batch n n"]:
    """A lower root of a covariance that may be singular."""
    if namespace(cov) is not np:
        return factor_frozen(cov)[0].root
    variance = np.maximum(np.diagonal(cov, axis1=-2, axis2=-1), 0)
    return (np.sqrt(variance)[..., None] * _lower_root(_correlation(cov)[0], floor=0)).astype(cov.dtype)


def ridge(dtype: Any) -> float:
    """The share of a variance below which a direction is taken to be rounding error."""
    return max(100 * float(jnp.finfo(dtype).eps), 1e-10)


def _correlation(cov: Any) -> tuple[np.ndarray, np.ndarray]:
    """In float64. What overflowed counts as zero, since the model's likelihood will fail anyway."""
    cov = np.where(np.isfinite(cov), cov, 0).astype(float)
    variance = np.diagonal(cov, axis1=-2, axis2=-1)
    scale = np.sqrt(np.where(variance > 0, variance, 1))
    return cov / outer(scale, scale), scale


def _lower_root(correlation: np.ndarray, floor: float) -> np.ndarray:
    try:
        return np.linalg.cholesky(correlation)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(correlation)
        root: Any = np.linalg.qr(np.sqrt(np.maximum(values, floor))[..., None] * vectors.mT, mode="r")
        return root.mT * np.where(np.diagonal(root, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]


@jax.jit
def _whiten_traced(cov: Any) -> tuple[Any, Any]:
    """Elimination beside an identity gives the inverse too, and floors each pivot, which LAPACK cannot."""
    n, index = len(cov), jnp.arange(len(cov))
    scale = jnp.sqrt(jnp.where(jnp.diag(cov) > 0, jnp.diag(cov), 1))
    least = ridge(cov.dtype)

    def eliminate(j: Any, rows: Any) -> Any:
        pivot = rows[j] / jnp.sqrt(jnp.maximum(rows[j, j], least))
        rows = rows - jnp.where(index > j, pivot[:n], 0)[:, None] * pivot
        return rows.at[j].set(pivot.at[j].max(jnp.sqrt(least)))

    identity = jnp.eye(n, dtype=cov.dtype)
    rows = jnp.hstack([cov / scale / scale[:, None] + least * identity, identity])
    rows = jax.lax.fori_loop(0, n, eliminate, rows)
    return scale[:, None] * jnp.triu(rows[:, :n]).T, rows[:, n:] / scale


def _padded(vectors: AnyArray, before: int, after: int) -> AnyArray:
    return namespace(vectors).pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(before, after)])


def _mean_square(vectors: AnyArray, weights: AnyArray) -> AnyArray:
    if namespace(vectors) is not np:
        return average(outer(vectors, vectors), weights, 2)
    # NumPy would store every outer product.
    weights = np.where(np.isfinite(vectors).all(-1), weights, 0)[..., None]
    table = np.where(weights > 0, np.sqrt(weights) * vectors, 0).reshape(-1, vectors.shape[-1])
    return table.T @ table / weights.sum()


def _state_step(closed_loop: AnyArray, whitened_H: AnyArray, extent: AnyArray) -> AnyArray:
    """A root of the inverse Gramian, cut down to the state's own extent where that is hardly observed."""
    xp, (root, inverse) = namespace(extent), whiten(extent)
    output = whitened_H @ root

    def double(carry: Any, _: Any) -> tuple[Any, None]:
        gramian, power = carry
        longer = gramian + power.T @ gramian @ power
        # A filter with the average gain may be unstable; its first steps still tell the scale.
        bounded = (power**2).sum() < 1e6
        return (xp.where(bounded, longer, gramian), xp.where(bounded, power @ power, power)), None

    (gramian, _), _ = scan(double, (output.T @ output, inverse @ closed_loop @ root), DOUBLINGS)
    return root @ whiten(gramian + xp.eye(len(root), dtype=root.dtype))[1].T
