"""Stationary kernels, with unit signal variance and the lengthscales as `precision = lengthscales ** -2`."""

import functools
import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jplg.core.checks import full_precision

SMOOTH = "squared_exponential"
Kernel = Literal["squared_exponential", "matern12", "matern32", "matern52"]

# Twice the smoothness ν. A Matérn kernel's spectrum is a Student t with so many degrees of freedom.
FREEDOM = {SMOOTH: None, "matern12": 1, "matern32": 3, "matern52": 5}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _profile(kernel: str, square: Array) -> Array:
    """The kernel as a function of the squared distance, in lengthscales."""
    if (freedom := FREEDOM[kernel]) is None:
        return jnp.exp(-square / 2)
    r = math.sqrt(freedom) * _distance(square)
    return (1 if freedom == 1 else 1 + r if freedom == 3 else 1 + r + r**2 / 3) * jnp.exp(-r)


def _profile_slope(kernel: str, square: Array) -> Array:
    """Written out, since the chain rule through the square root fails where a point meets a centre."""
    if (freedom := FREEDOM[kernel]) is None:
        return -_profile(kernel, square) / 2
    r = math.sqrt(freedom) * _distance(square)
    if freedom == 1:  # A cusp, whose two slopes average to zero.
        return jnp.where(r > 0, -jnp.exp(-r) / (2 * jnp.where(r > 0, r, 1)), 0)
    return -(3 / 2 if freedom == 3 else 5 / 6 * (1 + r)) * jnp.exp(-r)


_profile.defjvp(lambda kernel, x, dx: (_profile(kernel, x[0]), _profile_slope(kernel, x[0]) * dx[0]))


def _distance(square: Array) -> Array:
    # The cap keeps a polynomial's overflow from meeting an exponential's zero.
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, jnp.minimum(square, 1e8))))


@full_precision
def _squares(x: Array, centres: Array, precision: Array) -> Array:
    # Differences first: expanding the square would cancel for points far from the origin.
    return precision @ (x[:, None] - centres.T) ** 2


def correlation(
    x: Float[Array, " d"],
    centres: Float[Array, "N d"],
    precision: Float[Array, "*outputs d"],
    kernel: str = SMOOTH,
) -> Float[Array, "*outputs N"]:
    """The kernel between one point and every centre."""
    return _profile(kernel, _squares(x, centres, precision))


def gram(
    left: Float[Array, "M d"], right: Float[Array, "N d"], precision: Float[Array, "*outputs d"], kernel: str
) -> Float[Array, "*outputs M N"]:
    """The kernel between two sets of points."""
    return jax.vmap(lambda x: correlation(x, right, precision, kernel), out_axes=-2)(left)


def _kernel_sum(x: Array, centres: Array, precision: Array, weights: Array, kernel: str) -> Array:
    return (correlation(x, centres, precision, kernel) * weights).sum(axis=-1)


@eqx.filter_custom_jvp
def kernel_sum(
    x: Float[Array, " d"],
    centres: Float[Array, "N d"],
    precision: Float[Array, "e d"],
    weights: Float[Array, "e N"],
    *,
    kernel: str,
) -> Float[Array, " e"]:
    """The weighted sum of each output's kernel over the centres."""
    return _kernel_sum(x, centres, precision, weights, kernel)


@kernel_sum.def_jvp
@full_precision
def _kernel_sum_jvp(primals: tuple, tangents: tuple, *, kernel: str) -> tuple[Array, Array]:
    # A rollout is differentiated by its states alone. Forming the small Jacobian on the way forward
    # spares the backward pass from storing and revisiting every centre.
    x, centres, precision, weights = primals
    if any(tangent is not None for tangent in tangents[1:]) or kernel == "matern12":
        return eqx.filter_jvp(functools.partial(_kernel_sum, kernel=kernel), primals, tangents)
    origin = jax.lax.stop_gradient(centres[0])
    terms = -2 * _profile_slope(kernel, _squares(x, centres, precision)) * weights
    sums = terms @ jnp.pad(centres - origin, ((0, 0), (0, 1)), constant_values=1)
    jacobian = precision * (sums[:, :-1] - sums[:, -1:] * (x - origin))
    value = sums[:, -1] if kernel == SMOOTH else _kernel_sum(x, centres, precision, weights, kernel)
    return value, (jacobian * tangents[0]).sum(axis=-1)
