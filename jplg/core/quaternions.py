"""Unit quaternions, scalar first, and rotation vectors. Coordinates lie along the first axis.

Near the identity each function uses its Taylor series, whose derivatives exist there.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

Quaternion = Float[Array, "4 ..."]
Rotation = Float[Array, "3 ..."]

_SERIES = 1e-2
"""The squared angle below which five terms of each series are exact to rounding."""


def unit(q: Quaternion) -> Quaternion:
    return q * lax.rsqrt((q * q).sum(0))


def multiply(p: Quaternion, q: Quaternion) -> Quaternion:
    """The Hamilton product."""
    scalar = p[:1] * q[:1] - (p[1:] * q[1:]).sum(0, keepdims=True)
    return jnp.concatenate([scalar, p[:1] * q[1:] + q[:1] * p[1:] + _cross(p[1:], q[1:])])


def exp(v: Rotation) -> Quaternion:
    """The rotation about `v` by its length."""
    square, near, angle = _angle(v / 2)
    cosine = jnp.where(near, _series(square, 0), jnp.cos(angle))
    return jnp.concatenate([cosine, v / 2 * jnp.where(near, _series(square, 1), jnp.sin(angle) / angle)])


def between(q: Quaternion, origin: Quaternion) -> Rotation:
    """The shortest `v` for which `q` and `origin ⊗ exp(v)` are one rotation. Their lengths do not matter."""
    turn = multiply(jnp.concatenate([origin[:1], -origin[1:]]), q)
    turn = jnp.where(turn[:1] < 0, -turn, turn)
    square = (turn[1:] ** 2).sum(0, keepdims=True)
    near = square < _SERIES / 16 * turn[:1] ** 2
    sine, cosine = jnp.sqrt(jnp.where(near, 1, square)), jnp.where(near, turn[:1], 1)
    t = square / cosine**2
    series = (1 - t * (1 / 3 - t * (1 / 5 - t * (1 / 7 - t / 9)))) / cosine
    return 2 * turn[1:] * jnp.where(near, series, jnp.arctan2(sine, turn[:1]) / sine)


def transport(v: Rotation, change: Rotation) -> Rotation:
    """The `w` for which `exp(v + change) = exp(v) ⊗ exp(w)` to first order: the right Jacobian's product."""
    square, near, angle = _angle(v)
    first = jnp.where(near, _series(square, 2), 2 * (jnp.sin(angle / 2) / angle) ** 2)
    second = jnp.where(near, _series(square, 3), (angle - jnp.sin(angle)) / angle**3)
    across = _cross(v, change)
    return change - first * across + second * _cross(v, across)


def transport_back(v: Rotation, w: Rotation) -> Rotation:
    """Undo `transport`."""
    square, near, angle = _angle(v)
    series = 1 / 12 + square * (1 / 720 + square * (1 / 30240 + square / 1209600))
    across = _cross(v, w)
    return (
        w
        + across / 2
        + jnp.where(near, series, (1 - angle / 2 / jnp.tan(angle / 2)) / angle**2) * _cross(v, across)
    )


def axes(q: Float[Array, "4"]) -> Float[Array, "4 3"]:
    """The columns q ⊗ i, q ⊗ j and q ⊗ k: twice the derivatives of `q ⊗ exp(v)` at v = 0."""
    places, signs = (
        [[1, 2, 3], [0, 3, 2], [3, 0, 1], [2, 1, 0]],
        [[-1, -1, -1], [1, -1, 1], [1, 1, -1], [-1, 1, 1]],
    )
    return (np.eye(4)[places] * np.array(signs)[..., None]).astype(q.dtype) @ q


def average(q: Quaternion, weights: Float[Array, "..."]) -> Quaternion:
    """The weighted mean over the second axis, from which the steps to the others average to about zero."""
    scatter = (q[:, None] * q * weights).sum(2)
    # Its leading eigenvector does not depend on the quaternions' signs. Powers of it tend to that.
    for _ in range(4):
        scatter = (scatter[:, :, None] * scatter).sum(1)
        scatter = scatter / jnp.trace(scatter)
    largest = jnp.argmax(jnp.stack([scatter[k, k] for k in range(4)]), 0)
    centre = unit(jnp.take_along_axis(scatter, largest[None, None], 0)[0])
    centre = jnp.where(((q * weights).sum(1) * centre).sum(0) < 0, -centre, centre)
    return multiply(centre, exp((between(q, centre[:, None]) * weights).sum(1)))


def _cross(a: Rotation, b: Rotation) -> Rotation:
    return jnp.stack([a[j] * b[k] - a[k] * b[j] for j, k in ((1, 2), (2, 0), (0, 1))])


def _angle(v: Rotation) -> tuple[Array, Array, Array]:
    """The squared length, whether a series serves, and the length where it does not."""
    square = (v * v).sum(0, keepdims=True)
    near = square < _SERIES
    return square, near, jnp.sqrt(jnp.where(near, 1, square))


def _series(square: Array, offset: int) -> Array:
    """The sum of (-square)ᵏ / (2k + offset)!."""
    total = jnp.zeros_like(square)
    for k in reversed(range(5)):
        total = 1 / math.factorial(2 * k + offset) - square * total
    return total
