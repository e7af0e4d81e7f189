"""Noiseless readings of what a nonlinear filter knows already, such as a constraint applied at each step.

Their deviation is rounding, and conditioning on it would spoil the covariance. A filter notices by each
channel's `scale`. Here a pass finds its first scale, as a linear model's does from |H| |root|.
"""

import jax.numpy as jnp
from jax import lax

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.backend import unless_idle
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Vector
from jplg.inference.batch import widen
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import RESOLUTION, State
from jplg.inference.schemes.conditional import Conditional
from jplg.methods.traced import rough_jacobian


def with_scale(geometry: Geometry, state: State, sensor: Conditional | None) -> State:
    """The state, with the terms of each noiseless reading as its scale."""
    if sensor is None or (noiseless := _channels(sensor)) is None:
        return state
    anchor, x = charts.split(geometry, state.x)
    largest = jnp.maximum(state.largest, lax.stop_gradient(jnp.abs(x.root).max(1)))

    def terms(sensor: Conditional, mean: Vector, largest: Vector, noiseless: Mask, scale: Vector) -> Vector:
        slope = rough_jacobian(sensor.function.call, mean, sensor.inputs)
        found = lanes.matvec(jnp.abs(slope), jnp.abs(mean) + largest)
        return jnp.where(noiseless, jnp.maximum(found, scale), scale)

    scale = widen(state.scale, (state, sensor))
    given = lax.stop_gradient((charts.anchored(sensor, anchor), x.mean, largest, noiseless, scale))
    scale = unless_idle(noiseless.any(), terms, lambda *given: given[-1], *given)
    return state._replace(scale=scale, largest=largest)


def with_exact_states(before: State, after: State, sensor: Conditional) -> State:
    """The state after an update, with no deviation where it was read exactly. An edit could magnify that."""
    if (noiseless := _channels(sensor)) is None:
        return after
    root = after.x.root
    old, new = (jnp.abs(state.x.root).max(1) for state in (before, after))
    known = noiseless.any(0) & (new <= RESOLUTION * jnp.finfo(root.dtype).eps * old)
    return after._replace(x=after.x._replace(root=jnp.where(known[:, None], change(root), root)))


def _channels(sensor: Conditional) -> Mask | None:
    """Which are noiseless, unless that depends on the state."""
    return None if sensor.varying or not sensor.additive else lanes.diagonal(sensor.noise.root) == 0
