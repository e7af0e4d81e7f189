"""Quaternions for the inertial benchmarks, scalar first."""

import jax.numpy as jnp


def quaternion(v):
    """Of a rotation vector, by a series that suits the small turn of one step."""
    square = (v * v).sum(keepdims=True) / 4
    return jnp.concatenate([1 - square / 2 + square**2 / 24, v / 2 * (1 - square / 6 + square**2 / 120)])


def product(p, q):
    scalar = p[:1] * q[:1] - (p[1:] * q[1:]).sum()
    return jnp.concatenate([scalar, p[0] * q[1:] + q[0] * p[1:] + jnp.cross(p[1:], q[1:])])


def in_body(q, v):
    twice = 2 * jnp.cross(v, q[1:])
    return v + q[0] * twice + jnp.cross(twice, q[1:])
