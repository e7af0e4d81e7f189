"""The square-root Kalman step: map a Gaussian, add noise, and condition on readings.

Every Gaussian filter and smoother in `jplg.inference` is made of these three functions. A covariance is held
as a factor, its root, and arrays are in lanes (`jplg.core.lanes`). Whatever comes from `tangents` is zero in
value and only makes the derivatives right, so skip it on a first reading.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jplg.core import lanes, tangents
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec, outer
from jplg.core.triangular import Triangle, invert_lower, triangularize


class Gaussian(NamedTuple):
    """N(mean, root rootᵀ + slack). The slack is zero in value, and carries derivatives that a root cannot."""

    mean: Vector
    root: Matrix
    slack: Matrix

    @property
    def cov(self) -> Matrix:
        return outer(self.root, self.root) + self.slack

    def rows(self, which: slice) -> "Gaussian":
        """The marginal of some of the variables."""
        return Gaussian(self.mean[which], self.root[which], self.slack[which, which])


class Noise(NamedTuple):
    """Zero-mean noise whose root is constant and lower triangular. The slack has all its derivatives."""

    root: Matrix
    slack: Matrix

    @property
    def cov(self) -> Matrix:
        return outer(self.root, self.root) + self.slack


class Conditioned(NamedTuple):
    """What `condition` finds. Missing readings have zero rows and columns throughout.

    Attributes:
        posterior: The other variables, given the readings. The root is lower triangular in value.
        leftover: More columns of that root, for variables whose noise had no column: see `condition`.
        residual: The innovation, whitened.
        log_scale: The log density of the readings at zero innovation.
        whitener: The inverse of `innovation_root`.
        gain: The covariance of the variables with the residual. The Kalman gain is `gain @ whitener`.
        innovation_root: The Cholesky factor of the innovation's covariance, in value only.
        diffuse: Under a diffuse start, what a smoother needs besides.
    """

    posterior: Gaussian
    leftover: Matrix
    residual: Vector
    log_scale: Scalar
    whitener: Matrix
    gain: Matrix
    innovation_root: Matrix
    diffuse: Any = None

    @property
    def log_likelihood(self) -> Scalar:
        return self.log_scale - matvec(self.residual[None], self.residual)[0] / 2


def transform(matrix: Matrix, x: Gaussian) -> Gaussian:
    """The distribution of `matrix @ x`."""
    return Gaussian(matvec(matrix, x.mean), matmul(matrix, x.root), tangents.of_transform(matrix, x.slack))


def add_noise(x: Gaussian, noise: Noise) -> Gaussian:
    """The distribution of `x + noise`. A rotation turns `[noise.root, x.root]` into `[root, 0]`."""
    triangle = triangularize(noise.root, x.root, tracked=x.root.shape[1])
    moved, slack = tangents.of_rotation(x.root, x.slack + noise.slack, triangle)
    return Gaussian(x.mean, triangle.lower + moved, slack)


def condition(
    joint: Gaussian,
    noise: Noise,
    innovation: Vector,
    seen: Mask,
    coupled: int,
    source: tangents.Source | None = None,
) -> Conditioned:
    """The measurement update: condition `joint + noise` on readings of its first m rows.

    One rotation of the columns gives all that is needed:

        [noise.root, joint.root]  ->  [[innovation_root, 0   ],
                                       [gain,            root]]

    Args:
        joint: The m readings, then the other variables.
        noise: Noise on all the rows. Each of its columns costs one reflection and triangularises one row, so
            leave out the last columns for variables that need no triangular root. With m columns the whole
            root stays as wide as it came; with more, the extra columns come back as `leftover`.
        innovation: The readings less their means.
        seen: Which readings there are.
        coupled: How many of the first readings have noise that may be correlated with a later row's.
        source: If `joint` is `transform(matrix, x)`, the pair `(matrix, x.slack)`.
    """
    m = len(innovation)
    triangle = _rotate(joint.root, noise.root, seen, coupled)
    innovation_root = jnp.where(seen[:, None], triangle.lower[:m, :m], 0)
    gain, root = triangle.lower[m:, :m], triangle.lower[m:, m:]
    whitener = invert_lower(innovation_root, seen)
    residual = matvec(whitener, jnp.where(seen, innovation, 0))
    mean = joint.mean[m:] + matvec(gain, residual)
    log_scale = -jnp.log(jnp.where(seen, math.sqrt(2 * math.pi) * lanes.diagonal(innovation_root), 1)).sum(0)

    slack = noise.slack if source else joint.slack + noise.slack
    zero = tangents.of_update(joint.root, slack, source, triangle, whitener, residual)
    return Conditioned(
        posterior=Gaussian(mean + zero.mean, root + zero.root, zero.slack),
        leftover=lanes.pad(triangle.leftover, rows=(len(root) - len(triangle.leftover), 0)),
        residual=residual + zero.residual,
        log_scale=log_scale + zero.log_scale,
        whitener=whitener + zero.whitener,
        gain=gain + zero.gain,
        innovation_root=innovation_root,
    )


def _rotate(root: Matrix, noise_root: Matrix, seen: Mask, coupled: int) -> Triangle:
    m = len(seen)
    # A missing reading is skipped. Its column of noise may still drive later rows, so it is kept for them.
    skipped = jnp.where(seen[None, :coupled], 0, noise_root[:, :coupled])
    triangle = triangularize(noise_root, lanes.join([root, skipped], 1), seen, root.shape[1])
    if noise_root.shape[1] > m:
        return triangle
    # Only the readings were triangularised, and the remaining columns are the posterior's root.
    lower = lanes.join([triangle.lower, lanes.pad(triangle.leftover, rows=(m, 0))], 1)
    rotation = lanes.join([triangle.rotation, triangle.rotation_leftover], 1)
    return Triangle(lower, triangle.leftover[:0, :0], rotation, triangle.rotation_leftover[:, :0])
