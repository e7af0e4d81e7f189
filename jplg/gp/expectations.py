"""Expectations of the squared-exponential kernel under a Gaussian input, in the units of `kernel.py`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.elimination import without_pivots


class Tilt(NamedTuple):
    """What multiplying N(m, Σ) by a kernel of precision P does to it, with R = I + Σ P."""

    shrink: Array  # inv(R)
    cov: Array  # inv(R) Σ, the covariance of the product
    log_det: Array  # log det R


def tilt(cov: Float[Array, "d d"], precision: Float[Array, " d"]) -> Tilt:
    """It never factors Σ, which may be singular. R is a diagonal scaling of a definite matrix."""
    both = jnp.hstack([jnp.eye(len(cov), dtype=cov.dtype), cov])
    solved, excess = without_pivots(cov * precision, both, shift=1)
    return Tilt(solved[:, : len(cov)], solved[:, len(cov) :], jnp.log1p(excess).sum())


class KernelMoments(NamedTuple):
    """Moments of the kernel vectors k_a(x, centres) of each output a, and of their weighted sums."""

    mean: Array  # (e,)
    cov: Array  # (e, e)
    slope: Array  # (e, d), the expected Jacobian
    kernel_mean: Array  # (e, N)
    kernel_cov: Array  # (e, N, N), of each output with itself
    tilted_mean: Array  # (e, N, d), the mean of x weighted by one kernel
    tilted_cov: Array  # (e, d, d)


def kernel_moments(
    mean: Float[Array, " d"],
    cov: Float[Array, "d d"],
    centres: Float[Array, "N d"],
    precision: Float[Array, "e d"],
    weights: Float[Array, "e N"],
) -> KernelMoments:
    """The exact moments of `kernel_sum(x, ...)` for x ~ N(mean, cov).

    Covariances are built from Cov[k_ai, k_bj] = E[k_ai] E[k_bj] expm1(δ), not as E[k k] - E[k] E[k]: with the
    large weights of a well-fitted GP that difference has no correct digits in float32.
    """
    e = len(weights)
    offsets = centres - mean
    own = jax.vmap(tilt, (None, 0))(cov, precision)
    pulls = offsets @ jnp.swapaxes(own.shrink, 1, 2) * precision[:, None]  # inv(Σ + inv(P)) (centre - mean)
    log_mean = -(own.log_det[:, None] + (offsets * pulls).sum(axis=-1)) / 2
    scaled = offsets * precision[:, None]

    def pair_cov(a: Array, b: Array) -> Array:
        both = tilt(cov, precision[a] + precision[b])

        def margin(this: Array, other: Array) -> Array:
            form = (both.cov * precision[other]) @ own.cov[this]
            return (scaled[this] @ form * scaled[this]).sum(axis=-1)

        constant = own.log_det[a] + own.log_det[b] - both.log_det
        delta = scaled[a] @ both.cov @ scaled[b].T + (constant - margin(a, b)[:, None] - margin(b, a)) / 2
        return exp_times_expm1(log_mean[a][:, None] + log_mean[b], delta)

    rows, columns = np.triu_indices(e, 1)
    rows, columns = np.r_[:e, rows], np.r_[:e, columns]
    pairs = jax.vmap(pair_cov)(rows, columns)
    entries = jnp.einsum("pi,pij,pj->p", weights[rows], pairs, weights[columns])
    kernel_mean = jnp.exp(log_mean)
    return KernelMoments(
        mean=(weights * kernel_mean).sum(axis=-1),
        cov=jnp.zeros((e, e), entries.dtype).at[rows, columns].set(entries).at[columns, rows].set(entries),
        slope=jnp.einsum("ei,eid->ed", weights * kernel_mean, pulls),
        kernel_mean=kernel_mean,
        kernel_cov=pairs[:e],
        tilted_mean=mean + pulls @ cov,
        tilted_cov=own.cov,
    )


def exp_times_expm1(log_scale: Array, delta: Array) -> Array:
    """exp(log_scale) * expm1(delta), also where the first underflows and the second overflows."""
    positive = delta > 0
    sign = jnp.where(positive, -1, 1)
    return sign * jnp.exp(log_scale + jnp.where(positive, delta, 0)) * jnp.expm1(sign * delta)
