"""A GP's mean function: holding it in a pytree, and adding it to the moments of the kernel part."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.factored import factor
from jplg.gp.expectations import KernelMoments

_MOST_POINTS = 256
_HIGHEST_ORDER = 32


class PriorMean(eqx.Module):
    """Any callable as a pytree: the arrays inside it are leaves and the rest is static."""

    arrays: Any
    rest: tuple = eqx.field(static=True)

    def __init__(self, function: Callable):
        if not callable(function):
            raise TypeError(f"mean is a {type(function).__name__}; wanted a function of one input, or None.")
        self.arrays, rest = eqx.partition(function, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        self.rest = (structure, tuple(leaves))

    @property
    def function(self) -> Callable:
        return eqx.combine(self.arrays, jax.tree.unflatten(*self.rest))

    def __call__(self, x: Float[Array, " d"]) -> Array:
        return jnp.atleast_1d(jnp.asarray(self.function(x), x.dtype))


def add_prior_mean(
    prior: PriorMean, mean: Array, cov: Array, weights: Array, part: KernelMoments
) -> tuple[Array, Array, Array]:
    """The mean, covariance and slope of prior(x) + g(x), for x ~ N(mean, cov) and g the kernel part.

    The prior mean is split into a linear term, which is exact, and a remainder, which is integrated
    numerically. An affine function has no remainder.
    """
    if _is_affine(prior, mean):
        value, slope, remainder_cov = prior(mean), jax.jacfwd(prior)(mean), jnp.zeros_like(part.cov)
    else:
        value, slope, remainder_cov = _integrate(prior, mean, cov, weights, part)
    cross = slope @ cov @ part.slope.T
    total_cov = part.cov + slope @ cov @ slope.T + cross + cross.T + remainder_cov
    return part.mean + value, total_cov, part.slope + slope


def _is_affine(function: PriorMean, x: Array) -> bool:
    """Whether the Jacobian is computed without using the point, which `vmap` can tell while tracing."""
    try:
        jax.eval_shape(jax.vmap(jax.jacfwd(function), out_axes=None), x[None])
    except ValueError:
        return False
    return True


def _integrate(
    prior: PriorMean, mean: Array, cov: Array, weights: Array, part: KernelMoments
) -> tuple[Array, Array, Array]:
    """The prior mean's expected value and Jacobian, and what its remainder adds to the covariance."""
    nodes, masses = (jnp.asarray(a, mean.dtype) for a in _rule(len(mean)))
    points = mean + nodes @ factor(cov)[0].root.T
    value = masses @ jax.vmap(prior)(points)
    slope = jnp.tensordot(masses, jax.vmap(jax.jacfwd(prior))(points), axes=1)

    def remainder(points: Array) -> Array:
        return jax.vmap(prior)(points) - value - (points - mean) @ slope.T

    def cov_with_output(terms: Array, centres: Array, tilted_cov: Array) -> Array:
        # E[k(x, c) r(x)] is E[k(x, c)] times the mean of r under the Gaussian tilted by that kernel.
        spread = nodes @ factor((tilted_cov + tilted_cov.T) / 2)[0].root.T
        return terms @ jax.vmap(lambda centre: masses @ remainder(centre + spread))(centres)

    cross = jax.vmap(cov_with_output)(weights * part.kernel_mean, part.tilted_mean, part.tilted_cov)
    left = remainder(points)
    return value, slope, left.T * masses @ left + cross + cross.T


def _rule(d: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for N(0, I): the finest Gauss-Hermite grid that is affordable, else cubature."""
    order = min(int(_MOST_POINTS ** (1 / d)), _HIGHEST_ORDER)
    if order < 3:
        return np.sqrt(d) * np.r_[np.eye(d), -np.eye(d)], np.full(2 * d, 1 / (2 * d))
    nodes, masses = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(itertools.product(range(order), repeat=d)))
    return nodes[grid], (masses / masses.sum())[grid].prod(axis=1)
