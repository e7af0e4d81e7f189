"""Conditioning one output of a GP on its data, exactly or through inducing points.

Everything here is in units of the signal's standard deviation, so `noise` is the ratio of the two variances.
A NaN target is missing: its row drops out and the shapes stay.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from jplg.core.checks import full_precision
from jplg.gp.kernel import gram


class Conditioned(NamedTuple):
    """A posterior, through noisy values v = f(centres) + ε that summarise the data.

    With k = k(centres, x) and z = whitener @ k, the mean at x is weights @ k and the variance is
    1 - z @ explained @ z. For an exact GP the values are the data, and `explained` is the identity.
    """

    weights: Array  # (M,)
    whitener: Array  # (M, M), the inverse Cholesky factor of Cov[v]
    noise: Array  # (), Var[ε]
    explained: Array | None  # (M, M), I - spread @ spread.T
    spread: Array | None  # (M, M), a root of the posterior covariance of whitener @ v
    log_evidence: Array  # ()


def condition(
    x: Float[Array, "N d"],
    y: Float[Array, " N"],
    precision: Float[Array, " d"],
    noise: Float[Array, ""],
    inducing: Float[Array, "M d"] | None,
    kernel: str,
) -> Conditioned:
    """The posterior of one output."""
    seen = ~jnp.isnan(y)
    y = jnp.where(seen, y, 0)
    if inducing is None:
        return _exact(gram(x, x, precision, kernel), y, seen, noise)
    own, cross = (gram(inducing, points, precision, kernel) for points in (inducing, x))
    return _sparse(own, cross, y, seen, noise)


def noise_floor(count: int, dtype: jnp.dtype) -> float:
    """The least noise, relative to the signal, that lets the kernel of any `count` points be factored."""
    return max(count * float(jnp.finfo(dtype).eps), float(jnp.finfo("float64").eps) ** 0.5)


def _exact(prior: Float[Array, "N N"], y: Array, seen: Array, noise: Array) -> Conditioned:
    cov = jnp.where(seen[:, None] & seen, prior, 0) + jnp.diag(jnp.where(seen, noise, 1))
    root = jnp.linalg.cholesky(cov)
    whitener = solve_triangular(root, jnp.diag(seen.astype(root.dtype)), lower=True)
    log_evidence = -(_misfit(cov, y) + seen.sum(dtype=y.dtype) * jnp.log(2 * jnp.pi)) / 2
    return Conditioned(cho_solve((root, True), y), whitener, noise, None, None, log_evidence)


@jax.custom_jvp
def _misfit(cov: Array, y: Array) -> Array:
    """y' inv(cov) y + log det cov."""
    root = jnp.linalg.cholesky(cov)
    return (solve_triangular(root, y, lower=True) ** 2).sum() + 2 * jnp.log(jnp.diag(root)).sum()


@_misfit.defjvp
@full_precision
def _misfit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # One inverse is several times cheaper than differentiating the factorisation.
    (cov, y), (d_cov, d_y) = primals, tangents
    root = jnp.linalg.cholesky(cov)
    whitener = solve_triangular(root, jnp.eye(len(y), dtype=y.dtype), lower=True)
    weights = cho_solve((root, True), y)
    slope = whitener.T @ whitener - jnp.outer(weights, weights)
    return _misfit(cov, y), (slope * d_cov).sum() + 2 * weights @ d_y


def _sparse(
    own: Float[Array, "M M"], cross: Float[Array, "M N"], y: Array, seen: Array, noise: Array
) -> Conditioned:
    """The variational posterior and bound of Titsias (2009).

    The inducing values are noisy readings of f, with the least noise that the precision allows. That is a
    valid variational family: the model is unchanged, the bound holds, and the points may coincide.
    """
    identity = jnp.eye(len(own), dtype=y.dtype)
    blur = jnp.asarray(noise_floor(len(own), y.dtype), y.dtype)
    root = jnp.linalg.cholesky(own + blur * identity)
    whitener = solve_triangular(root, identity, lower=True)
    features = whitener @ jnp.where(seen, cross, 0)
    information = features @ features.T / noise
    inner = jnp.linalg.cholesky(identity + information)
    spread = solve_triangular(inner, identity, lower=True).T
    whitened_mean = cho_solve((inner, True), features @ y / noise)
    count = seen.sum(dtype=y.dtype)
    misfit = ((y - whitened_mean @ features) ** 2).sum() / noise + whitened_mean @ whitened_mean
    log_det = count * jnp.log(2 * jnp.pi * noise) + 2 * jnp.log(jnp.diag(inner)).sum()
    unexplained = count / noise - jnp.trace(information)
    explained = cho_solve((inner, True), information)
    bound = -(misfit + log_det + unexplained) / 2
    return Conditioned(whitened_mean @ whitener, whitener, blur, explained, spread, bound)
