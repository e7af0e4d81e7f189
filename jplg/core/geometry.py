"""How points are added, subtracted and averaged. Some coordinates may be angles or unit quaternions.

A step between points has one entry for each real coordinate or angle, and three for each quaternion: a
rotation vector in the body's frame, so that `q` plus a step `v` is `q ⊗ exp(v)`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jplg.core import lanes, quaternions

Points = Float[Array, "..."]
"""Coordinates along the first axis, and anything after it."""

_TURN = 2 * math.pi


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A space whose coordinates are real, except for `angles` and for the quaternions at `rotations`."""

    angles: tuple[int, ...] = ()
    rotations: tuple[int, ...] = ()

    @property
    def local(self) -> "Geometry":
        """The geometry of steps."""
        return Geometry(tuple(i - sum(start < i for start in self.rotations) for i in self.angles))

    def plus(self, a: Points, step: Points) -> Points:
        """The point that a step leads to. Angles are not wrapped."""
        return self._by_parts(
            jnp.add,
            lambda q, v: quaternions.multiply(quaternions.unit(q), quaternions.exp(v)),
            (a, 4),
            (step, 3),
        )

    def plus_last(self, a: Points, step: Points) -> Points:
        """`plus`, with the coordinates on the last axis."""
        rank = max(a.ndim, step.ndim)
        a, step = (jnp.moveaxis(jnp.expand_dims(x, range(rank - x.ndim)), -1, 0) for x in (a, step))
        return jnp.moveaxis(self.plus(a, step), 0, -1)

    def minus(self, a: Points, b: Points) -> Points:
        """The shortest step from `b` to `a`."""
        return self.local.wrap(self._by_parts(jnp.subtract, quaternions.between, (a, 4), (b, 4)))

    def wrap(self, a: Points) -> Points:
        """The same point, with its angles between -π and π and its quaternions of unit length."""
        return self._by_parts(lambda x: x, quaternions.unit, (self.nearest(a, jnp.zeros((), a.dtype)), 4))

    def nearest(self, a: Points, reference: Points) -> Points:
        """The same point, with its angles within half a turn of the reference's, where that is not NaN."""
        if not self.angles:
            return a
        turns = jnp.round(lax.stop_gradient(a - reference) / _TURN)
        return a - jnp.where(self.is_angle(turns) & jnp.isfinite(turns), _TURN * turns, 0)

    def split(self, a: Points) -> tuple[Points, Points]:
        """A point as an anchor, which holds its rotations alone, and the step from there."""
        return (
            self._by_parts(jnp.zeros_like, quaternions.unit, (a, 4)),
            self._by_parts(lambda x: x, lambda q: jnp.zeros_like(q[1:]), (a, 4)),
        )

    def as_steps(self, y: Points) -> tuple[Points, Points]:
        """`split` for readings. A quaternion with a NaN has a step of NaN, and an invalid one of infinity."""

        def sound(q: Points) -> Array:
            return jnp.isfinite(q).all(0) & (q != 0).any(0)

        def step(q: Points) -> Points:
            missing = jnp.isnan(q).any(0) & ~jnp.isinf(q).any(0)
            return jnp.zeros_like(q[1:]) + jnp.where(sound(q), 0, jnp.where(missing, jnp.nan, jnp.inf))[None]

        identity = np.eye(4, dtype=y.dtype)[0].reshape(4, *[1] * (y.ndim - 1))
        anchors = self._by_parts(
            jnp.zeros_like, lambda q: quaternions.unit(jnp.where(sound(q)[None], q, identity)), (y, 4)
        )
        return anchors, self._by_parts(lambda x: x, step, (y, 4))

    def rows_of_entries(self, size: int) -> np.ndarray:
        """For each entry of a point, a row of the step that moves it."""
        entries = np.arange(size)
        return entries - (entries[:, None] > np.array(self.rotations, int)).sum(1)

    def merge(self, anchor: Points, step: Points) -> Points:
        """Undo `split`, for a step that turns nothing."""
        return self._by_parts(lambda _, x: x, lambda q, _: q, (anchor, 4), (step, 3))

    def near(self, anchor: Points, step: Points) -> Points:
        """`plus` for one anchor, to first order in the step's rotations."""
        return self._by_parts(
            lambda _, x: x, lambda q, v: q + quaternions.axes(q) @ (v / 2), (anchor, 4), (step, 3)
        )

    def from_near(self, a: Points, anchor: Points) -> Points:
        """`minus` for one anchor, to first order likewise."""
        step = self._by_parts(
            lambda x, _: x, lambda p, q: p @ quaternions.axes(q) * (2 / (p @ q)), (a, 4), (anchor, 4)
        )
        return self.local.wrap(step)

    def same_sign(self, a: Points, reference: Points) -> Points:
        """The same point, with each quaternion on the side of the reference's."""
        return self._by_parts(
            lambda x, _: x, lambda p, q: jnp.where((p * q).sum(0) < 0, -p, p), (a, 4), (reference, 4)
        )

    def turn(self, step: Points, inverse: bool = False) -> Points:
        """The matrix that takes a small change of a step to the step from the point that it leads to."""
        transport = quaternions.transport_back if inverse else quaternions.transport
        return self._by_parts(
            lambda _, x: x, transport, (step[:, None], 3), (lanes.eye(len(step), step[:, None]), 3)
        )

    def average(self, points: Points, weights: Points) -> Points:
        """The weighted mean over the second axis, taken about the circular mean."""
        fixed, masses = lax.stop_gradient((points, weights))
        if self.angles:
            sine, cosine = ((trig(fixed) * masses).sum(1) for trig in (jnp.sin, jnp.cos))
            points = self.nearest(points, jnp.arctan2(sine, cosine)[:, None])
        return self.wrap(
            self._by_parts(
                lambda x: (x * weights).sum(1), lambda q: quaternions.average(q, weights), (points, 4)
            )
        )

    def centred(self, points: Points) -> tuple[Points, Points]:
        """The mean of a sample along the second axis, and a root of its covariance."""
        count = points.shape[1]
        mean = self.average(points, jnp.full((count,) + (1,) * (points.ndim - 2), 1 / count, points.dtype))
        return mean, self.minus(points, mean[:, None]) / math.sqrt(count - 1)

    def moments(self, points: Points, weights: Points) -> tuple[Points, Points]:
        """The weighted mean and covariance over the second axis."""
        mean = self.average(points, weights)
        steps = self.minus(points, mean[:, None])
        return mean, (steps[:, None] * steps * weights).sum(2)

    def is_angle(self, like: Points) -> np.ndarray:
        """A mask that broadcasts against points."""
        return np.isin(np.arange(len(like)), self.angles).reshape(-1, *[1] * (like.ndim - 1))

    def _by_parts(
        self, real: Callable[..., Points], rotation: Callable[..., Points], *arrays: tuple[Points, int]
    ) -> Points:
        """Apply one function to each run of real coordinates, and another to each rotation.

        Each array comes with the number of rows that a rotation takes in it.
        """
        if not self.rotations:
            return real(*(array for array, _ in arrays))

        def parts(array: Points, rows: int) -> list[Points]:
            starts = [start - k * (4 - rows) for k, start in enumerate(self.rotations)]
            edges = [0, *(edge for start in starts for edge in (start, start + rows)), len(array)]
            return [array[low:high] for low, high in itertools.pairwise(edges)]

        pieces = enumerate(zip(*(parts(*pair) for pair in arrays), strict=True))
        results = [(rotation if k % 2 else real)(*piece) for k, piece in pieces if len(piece[0])]
        rest = jnp.broadcast_shapes(*(result.shape[1:] for result in results))
        return jnp.concatenate([jnp.broadcast_to(result, (len(result), *rest)) for result in results])
