"""How points are added, subtracted and averaged. Some coordinates may be angles."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

Points = Float[Array, "..."]
"""Coordinates along the first axis, and anything after it."""

_TURN = 2 * math.pi


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A space whose coordinates are real, except for `angles`, in radians."""

    angles: tuple[int, ...] = ()

    def minus(self, a: Points, b: Points) -> Points:
        """The shortest step from `b` to `a`."""
        return self.wrap(a - b)

    def wrap(self, a: Points) -> Points:
        """The same point, with its angles between -π and π."""
        return self.nearest(a, jnp.zeros((), a.dtype))

    def nearest(self, a: Points, reference: Points) -> Points:
        """The same point, with its angles within half a turn of the reference's, where that is not NaN."""
        if not self.angles:
            return a
        turns = jnp.round(lax.stop_gradient(a - reference) / _TURN)
        return a - jnp.where(self.is_angle(turns) & jnp.isfinite(turns), _TURN * turns, 0)

    def average(self, points: Points, weights: Points) -> Points:
        """The weighted mean over the second axis, taken about the circular mean."""
        if self.angles:
            sine, cosine = ((trig(lax.stop_gradient(points)) * weights).sum(1) for trig in (jnp.sin, jnp.cos))
            points = self.nearest(points, jnp.arctan2(*lax.stop_gradient((sine, cosine)))[:, None])
        return self.wrap((points * weights).sum(1))

    def moments(self, points: Points, weights: Points) -> tuple[Points, Points]:
        """The weighted mean and covariance over the second axis."""
        mean = self.average(points, weights)
        steps = self.minus(points, mean[:, None])
        return mean, (steps[:, None] * steps * weights).sum(2)

    def is_angle(self, like: Points) -> np.ndarray:
        """A mask that broadcasts against points."""
        return np.isin(np.arange(len(like)), self.angles).reshape(-1, *[1] * (like.ndim - 1))
