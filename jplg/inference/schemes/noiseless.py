"""Noiseless readings that a belief may have had already, such as a constraint applied at each step.

Their deviation is then rounding, and conditioning on it would spoil the covariance. A whole record notices by
each channel's `scale`. A nonlinear model's belief has none, since it may pass between models.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.backend import unless_idle
from jplg.core.geometry import Geometry
from jplg.core.lanes import Vector
from jplg.inference.batch import widen
from jplg.inference.problem import Series
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import RESOLUTION, State
from jplg.inference.schemes.conditional import Conditional
from jplg.methods.traced import rough_jacobian


def with_scale(update: Callable[[State, Series], Any], geometry: Geometry, state: State, now: Series) -> Any:
    """`update(state, now)`, which gives a state first, with such a reading's terms as its scale."""
    if now.laws.sensor.varying or not now.laws.sensor.additive:
        return update(state, now)
    anchor, x = charts.split(geometry, state.x)
    sensor, sizes = charts.anchored(now.laws.sensor, anchor), jnp.abs(x.root).max(1)
    noiseless = lanes.diagonal(sensor.noise.root) == 0

    def terms(sensor: Conditional, mean: Vector, sizes: Vector, scale: Vector) -> Vector:
        slope = rough_jacobian(sensor.function.call, mean, sensor.inputs)
        found = lanes.matvec(jnp.abs(slope), jnp.abs(mean) + sizes)
        return jnp.where(lanes.diagonal(sensor.noise.root) == 0, found, scale)

    given = lax.stop_gradient((sensor, x.mean, sizes, widen(state.scale, (state, now))))
    scale = unless_idle(noiseless.any(), terms, lambda *given: given[-1], *given)
    after, *others = update(state._replace(scale=scale), now)
    # A state that was read by itself has no other terms, so its rounding must not stay.
    root = after.x.root
    known = noiseless.any(0) & (jnp.abs(root).max(1) <= RESOLUTION * jnp.finfo(root.dtype).eps * sizes)
    return after._replace(x=after.x._replace(root=jnp.where(known[:, None], change(root), root))), *others
