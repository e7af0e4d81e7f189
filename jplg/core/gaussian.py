"""The one idea: push a Gaussian through an affine map, add noise, and condition on part of the result.

Every filter, smoother and forecast in jplg is `transform` followed by `condition`. Arrays are in lanes.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jplg._jax.fusion import stored_cotangent
from jplg._jax.vanishing import change, first_order, first_order_vector, quadratic, second_order
from jplg.core import lanes
from jplg.core.factored import ORDER
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec, outer, plus_transpose, transpose
from jplg.core.triangular import Triangle, invert_lower, triangularize


class Gaussian(NamedTuple):
    """N(mean, root rootᵀ + slack). The slack is zero in value: see `jplg._jax.vanishing`."""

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


Source = tuple[Matrix, Matrix]


class Conditioned(NamedTuple):
    """What `condition` finds. Unseen readings have zero rows and columns throughout.

    Attributes:
        posterior: The variables after the readings, given those seen. The root is lower triangular in value.
        leftover: Further constant columns of the root, for the variables beyond its triangle.
        residual: The innovation, whitened.
        log_scale: The log density of the readings at zero innovation.
        whitener: The inverse of the innovation covariance's Cholesky factor.
        gain: The covariance of the variables with the residual.
        innovation_root: The value of the innovation covariance's Cholesky factor.
    """

    posterior: Gaussian
    leftover: Matrix
    residual: Vector
    log_scale: Scalar
    whitener: Matrix
    gain: Matrix
    innovation_root: Matrix

    @property
    def log_likelihood(self) -> Scalar:
        return self.log_scale - (self.residual**2).sum(0) / 2


def transform(matrix: Matrix, x: Gaussian) -> Gaussian:
    """The distribution of `matrix @ x`."""
    return Gaussian(matvec(matrix, x.mean), matmul(matrix, x.root), _mapped(matrix, x.slack))


def _mapped(matrix: Matrix, slack: Matrix) -> Matrix:
    return first_order(transpose(first_order(slack, transpose(matrix))), transpose(matrix))


def add_noise(x: Gaussian, noise: Noise) -> Gaussian:
    """The distribution of `x + noise`, with a square triangular root."""
    triangle = triangularize(noise.root, x.root, tracked=x.root.shape[1])
    moved, slack = _turn(change(x.root), x.slack + noise.slack, triangle)
    return Gaussian(x.mean, triangle.lower + moved, slack)


def condition(
    joint: Gaussian, noise: Noise, innovation: Vector, seen: Mask, coupled: int, source: Source | None = None
) -> Conditioned:
    """Condition `joint + noise` on readings of its first rows.

    One rotation of the columns gives every value:

        [noise.root, joint.root]  ->  [[innovation_root, 0   ],
                                       [gain,            root]]

    Args:
        joint: The readings, then the other variables.
        noise: Noise on all of them. Its root may have fewer columns than rows: the posterior's root then
            has as many fewer, and the variables beyond its triangle keep a `leftover`. If it has columns for
            the readings only, the root is left wide and not triangular, which saves the most time.
        innovation: The readings less their means.
        seen: Which readings there are.
        coupled: How many of the first readings have noise that may be correlated with a later row's.
        source: The matrix and the slack from which `transform` made the joint's slack. Whitening the matrix
            first keeps derivatives accurate for nearly collinear sensors.
    """
    m = len(innovation)
    triangle = rotate(joint.root, noise.root, seen, coupled)
    if noise.root.shape[1] == m:
        triangle = _untriangular(triangle, m)
    innovation_root = jnp.where(seen[:, None], triangle.lower[:m, :m], 0)
    gain, root = triangle.lower[m:, :m], triangle.lower[m:, m:]
    whitener = invert_lower(innovation_root, seen)
    residual = matvec(whitener, jnp.where(seen, innovation, 0))
    deviations = jnp.where(seen, math.sqrt(2 * math.pi) * lanes.diagonal(innovation_root), 1)
    leftover = lanes.pad(triangle.leftover, rows=(len(root) - len(triangle.leftover), 0))

    # All that follows vanishes in value. Holding the rotation and the gain fixed, change coordinates to the
    # residual and to the error of the other variables. These are independent, until the arguments move.
    def decouple(rows: Matrix) -> Matrix:
        whitened = stored_cotangent(matmul(whitener, rows[:m]))
        return stored_cotangent(lanes.join([whitened, rows[m:] - matmul(gain, whitened)], 0))

    slack = change(decouple(transpose(decouple(noise.slack if source else joint.slack + noise.slack))))
    if source:
        slack = slack + _mapped(decouple(source[0]), source[1])
    moved, slack = _turn(change(decouple(joint.root)), slack, triangle)
    root = root + moved[m:, m:]
    slack = slack + second_order(moved[:, :m], moved[:, :m])
    excess = plus_transpose(moved[:m, :m]) + second_order(moved[:m, m:], moved[:m, m:]) + slack[:m, :m]
    cross = moved[m:, :m] + transpose(first_order(moved[:m, m:], transpose(root))) + slack[m:, :m]
    # Condition again, in covariance form, on the residual whose covariance is now I + excess.
    correction = _whitening_correction(excess)
    extra_gain = cross + second_order(cross, correction)
    mean = joint.mean[m:] + matvec(gain, residual)
    residual = residual + first_order_vector(correction, residual)
    stretch = lanes.diagonal(correction)
    return Conditioned(
        Gaussian(
            mean + first_order_vector(extra_gain, residual),
            root,
            slack[m:, m:] - second_order(extra_gain, extra_gain),
        ),
        leftover,
        residual,
        (change(jnp.log1p(stretch)) - jnp.log(deviations)).sum(0),
        whitener + first_order(correction, whitener),
        _regain(gain, excess, correction) + extra_gain,
        innovation_root,
    )


def rotate(root: Matrix, noise_root: Matrix, seen: Mask, coupled: int, rare: bool = False) -> Triangle:
    """The rotation of `condition`."""
    # An unseen reading is no pivot, so the noise that it shares with later rows joins the body.
    shared = jnp.where(seen[None, :coupled], 0, noise_root[:, :coupled])
    return triangularize(noise_root, lanes.join([root, shared], 1), seen, root.shape[1], rare)


def _untriangular(triangle: Triangle, m: int) -> Triangle:
    """Count the leftover columns as part of the root, so that they carry derivatives."""
    lower = lanes.join([triangle.lower, lanes.pad(triangle.leftover, rows=(m, 0))], 1)
    rotation = lanes.join([triangle.rotation, triangle.rotation_leftover], 1)
    return Triangle(lower, triangle.leftover[:0, :0], rotation, triangle.rotation_leftover[:, :0])


def _turn(moved: Matrix, slack: Matrix, triangle: Triangle) -> tuple[Matrix, Matrix]:
    """Apply the fixed rotation to a change of the body. What falls outside the triangle joins the slack."""
    slack = slack + quadratic(moved, triangle.rotation_leftover)
    if riders := len(triangle.leftover):
        cross = first_order(moved, outer(triangle.rotation_leftover, triangle.leftover))
        slack = slack + plus_transpose(lanes.pad(cross, columns=(len(slack) - riders, 0)))
    return stored_cotangent(first_order(moved, triangle.rotation)), slack


def _whitening_correction(excess: Matrix) -> Matrix:
    """The lower-triangular Y for which (I + Y)(I + excess)(I + Y)ᵀ = I. Each pass gains an order."""
    correction = -lanes.lower_half(excess)
    for _ in range(ORDER - 1):
        product = second_order(correction, excess)
        rest = product + second_order(excess + correction + product, correction)
        correction = -lanes.lower_half(excess + rest)
    return correction


def _regain(gain: Matrix, excess: Matrix, correction: Matrix) -> Matrix:
    """gain (I + Y)⁻¹, which is gain (I + excess)(I + Y)ᵀ: the gain for the corrected residual."""
    inverse = excess + transpose(correction) + second_order(excess, correction)
    return lax.stop_gradient(gain) + transpose(first_order(transpose(inverse), transpose(gain)))
