"""Readings of quaternions, posed as ordinary readings.

A reading is `y = h(x) ⊗ exp(v)`. So the rotation vector from y to h(x), plus v, is zero, whatever y's sign.
The sensor gives that vector, with y among its inputs as the anchor, and a scheme reads zero. The anchor of a
missing quaternion matters only to the prediction of it, and is the sensor's value at the mean state.
"""

import dataclasses

import jax.numpy as jnp

from jplg.core.geometry import Geometry
from jplg.core.lanes import Vector
from jplg.inference.problem import Series


def reads_rotations(laws: object) -> bool:
    return getattr(getattr(laws, "sensor", None), "unanchored", None) is not None


def space_of(now: Series) -> Geometry:
    """That of the readings as users give them."""
    return now.laws.sensor.unanchored.range


def anchors_of(now: Series) -> Vector:
    return now.laws.sensor.inputs[-1]


def with_anchors(now: Series, anchors: Vector) -> Series:
    sensor = now.laws.sensor
    sensor = dataclasses.replace(sensor, inputs=(*sensor.inputs[:-1], anchors))
    return now._replace(laws=now.laws._replace(sensor=sensor))


def filled(space: Geometry, y: Vector, anchors: Vector, predicted: Vector) -> Vector:
    """A step's anchors, with that of each missing quaternion at its prediction."""
    return jnp.where(jnp.isnan(y)[space.rows_of_entries(len(anchors))], space.split(predicted)[0], anchors)
