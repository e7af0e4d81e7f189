"""The square-root Kalman step: map a Gaussian, add noise, and condition on readings.

Every Gaussian filter and smoother in `jplg.inference` is made of these three functions. A covariance is held
as a factor, its root, and arrays are in lanes (`jplg.core.lanes`). `jplg.core.step` does their arithmetic.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jplg.core import lanes
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec, outer
from jplg.core.step import of_transform, step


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


class Source(NamedTuple):
    """Says that a Gaussian is `matrix @ x`, then x itself if `jointly`, so that a step can do the products.

    Unless it is `exact`, that holds only for the slack.
    """

    matrix: Matrix
    x: Gaussian
    jointly: bool = False
    exact: bool = True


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
    return Gaussian(matvec(matrix, x.mean), matmul(matrix, x.root), of_transform(matrix, x.slack))


def with_noise(x: Gaussian, noise: Noise) -> Gaussian:
    """With noise on its first rows, as more columns of its root."""
    room = (0, len(x.root) - len(noise.root))
    return Gaussian(
        x.mean,
        lanes.join([x.root, lanes.pad(noise.root, room)], 1),
        x.slack + lanes.pad(noise.slack, room, room),
    )


def add_noise(x: Gaussian, noise: Noise, source: Source | None = None) -> Gaussian:
    """The distribution of `x + noise`. A rotation turns `[noise.root, x.root]` into `[root, 0]`."""
    found = step(_arguments(x, noise, source))
    return Gaussian(x.mean, found["root"], found["slack"])


def triangularized(x: Gaussian) -> Gaussian:
    """The same distribution, with a square lower-triangular root."""
    zero = jnp.zeros((len(x.root),) * 2 + (1,) * (x.root.ndim - 2), x.root.dtype)
    return add_noise(x, Noise(zero, zero))


def condition(
    joint: Gaussian,
    noise: Noise,
    innovation: Vector,
    seen: Mask,
    coupled: int,
    source: Source | None = None,
    triangular: bool = False,
) -> Conditioned:
    """The measurement update: condition `joint + noise` on readings of its first m rows.

    One rotation of the columns gives all that is needed:

        [noise.root, joint.root]  ->  [[innovation_root, 0   ],
                                       [gain,            root]]

    Args:
        joint: The m readings, then the other variables.
        noise: Noise on the readings alone, or on all the rows. Each of its columns costs one reflection and
            triangularises one row, so leave out the last columns for variables that need no triangular root.
            With m columns the root stays about as wide as it came; with more, the rest comes back as
            `leftover`.
        innovation: The readings less their means.
        seen: Which readings there are.
        coupled: How many of the first readings have noise that may be correlated with a later row's.
        source: How `joint` was made, if that is known.
        triangular: With noise on the readings alone, whether to make the root triangular all the same.
    """
    readings = {"mean": joint.mean[len(seen) :], "innovation": innovation, "seen": seen}
    found = step(
        _arguments(joint, noise, source) | readings, coupled, bool(source and source.jointly), triangular
    )
    posterior, leftover = Gaussian(*(found.pop(name) for name in Gaussian._fields)), found.pop("leftover")
    return Conditioned(posterior, lanes.pad(leftover, rows=(len(posterior.root) - len(leftover), 0)), **found)


def _arguments(x: Gaussian, noise: Noise, source: Source | None) -> dict[str, Matrix]:
    given = {"noise_root": noise.root, "noise_slack": noise.slack}
    if source is None:
        return given | {"root": x.root, "slack": x.slack}
    given |= {"matrix": source.matrix, "slack": source.x.slack}
    return given | ({"source_root": source.x.root} if source.exact else {"root": x.root})
