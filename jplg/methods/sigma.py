"""Sigma points: rules that evaluate the function at points placed by the Cholesky factor."""

import math
import numbers
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from jplg._jax.compiling import stored
from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.checks import ArrayInput, as_numpy, check_count, concrete
from jplg.core.cholesky import as_cholesky
from jplg.core.gaussian import Gaussian
from jplg.core.lanes import Matrix, Vector
from jplg.core.matrices import check_shapes
from jplg.core.triangular import lower_root
from jplg.methods.base import Image, Rule
from jplg.methods.traced import Function, at_points, rough_jacobian
from jplg.methods.unresolved import curved, with_unresolved

_LARGEST_GRID = 1_000_000


class Unscented(Rule):
    """The unscented transform, on 2n + 1 points at ±α√(n + κ) deviations.

    The default is (1, 0, max(3 - n, 0)). It has no negative weight and is safe in float32; from three
    dimensions on, it is `Cubature`. With negative weights the answer is the textbook's, unless that has an
    indefinite covariance, which sets the status.

    Args:
        alpha: Scales the spread of the points.
        beta: Adds to the centre's weight in the covariance.
        kappa: Adds to the dimension in the spread.

    Example:
        >>> print(f"{jplg.moments(jnp.square, 1.0, 0.5, method=jplg.Unscented()).cov[0, 0]:.2f}")
        2.50
    """

    alpha: float = eqx.field(static=True)
    beta: float = eqx.field(static=True)
    kappa: float | None = eqx.field(static=True)

    def __init__(self, alpha: float = 1.0, beta: float = 0.0, kappa: float | None = None) -> None:
        self.alpha, self.beta = read_number("alpha", alpha), read_number("beta", beta)
        self.kappa = None if kappa is None else read_number("kappa", kappa)
        if self.alpha <= 0:
            raise ValueError(f"alpha must be positive, got {alpha}.")

    def points(self, dim: int) -> int:
        if self.kappa is not None and dim + self.kappa <= 0:
            raise ValueError(f"kappa must be above {-dim} for {dim} dimension(s), got {self.kappa}.")
        return 2 * dim + 1

    def spacing(self, dim: int) -> tuple[float, float]:
        """The points' squared distance from the mean, in variances, and β - α²."""
        kappa = max(3 - dim, 0) if self.kappa is None else self.kappa
        return self.alpha**2 * (dim + kappa), self.beta - self.alpha**2

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        return _pairs_image(self, function, x, inputs, jointly)


class Cubature(Rule):
    """The spherical-radial rule, on 2n points at ±√n deviations. Its means are exact for cubics.

    Example:
        >>> print(f"{jplg.moments(jnp.square, 1.0, 0.5, method=jplg.Cubature()).mean[0]:.2f}")
        1.50
    """

    def points(self, dim: int) -> int:
        return 2 * dim

    def spacing(self, dim: int) -> tuple[float, float]:
        """As for `Unscented`."""
        return float(dim), -1.0

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        return _pairs_image(self, function, x, inputs, jointly)


class GaussHermite(Rule):
    """Gauss-Hermite quadrature on a grid of `order` ** n points, at most a million.

    Its means are exact for polynomials of degree 2 `order` - 1. Prefer it in few dimensions, where it can be
    as accurate as you like.

    Args:
        order: The number of points along each axis.

    Example:
        >>> print(f"{jplg.moments(jnp.square, 1.0, 0.5, method=jplg.GaussHermite(3)).cov[0, 0]:.2f}")
        2.50
    """

    order: int = eqx.field(static=True)

    def __init__(self, order: int = 3) -> None:
        self.order = check_count("order", order, 2)
        if self.order > 300:
            raise ValueError(f"order must be at most 300, beyond which the weights underflow; got {order}.")

    def points(self, dim: int) -> int:
        if self.order**dim > _LARGEST_GRID:
            raise ValueError(
                f"GaussHermite({self.order}) in {dim} dimensions needs a grid of {self.order}**{dim} points, "
                f"and the limit is {_LARGEST_GRID:,}. Lower the order, or use Cubature() or Unscented()."
            )
        return self.order**dim

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        nodes, masses = np.polynomial.hermite_e.hermegauss(self.order)
        index = np.indices((self.order,) * len(x.mean)).reshape(len(x.mean), -1)
        weights = (masses / masses.sum())[index].prod(0)
        return _points_image(function, x, inputs, jointly, nodes[index], weights, weights)


class SigmaPoints(Rule):
    """Sigma points of your own, for a standard normal. The Cholesky factor carries them to each belief.

    Args:
        points: `(k, n)`, one to a row. Weighted, they must have mean zero and the identity as covariance.
        weights: `(k,)`, which sum to one. They may be negative.
        cov_weights: `(k,)`, the weights in covariances, if those differ.

    Example:
        >>> pair = jplg.SigmaPoints([[-1.0], [1.0]], [0.5, 0.5])
        >>> print(f"{jplg.moments(lambda x: x**2, 1.0, 0.5, method=pair).mean[0]:.2f}")
        1.50
    """

    nodes: tuple[tuple[float, ...], ...] = eqx.field(static=True)
    weights: tuple[float, ...] = eqx.field(static=True)
    cov_weights: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self, points: ArrayInput, weights: ArrayInput, cov_weights: ArrayInput | None = None
    ) -> None:
        if not concrete(points, weights, cov_weights):
            raise TypeError("points and weights must be known (static under jit); build them with NumPy.")
        given = {
            "points": points,
            "weights": weights,
            "cov_weights": weights if cov_weights is None else cov_weights,
        }
        arrays = {name: as_numpy(name, value) for name, value in given.items()}
        axes = {"points": "kn", "weights": "k", "cov_weights": "k"}
        check_shapes(axes, {name: array.shape for name, array in arrays.items()}, batched=False)
        nodes, masses, cov_masses = (array.astype(float) for array in arrays.values())
        for wanted, error in (
            ("weights must sum to one", masses.sum() - 1),
            ("points must have a weighted mean of zero", masses @ nodes),
            (
                "points must have the identity as covariance",
                nodes.T * cov_masses @ nodes - np.eye(nodes.shape[1]),
            ),
        ):
            if not np.abs(error).max() <= 1e-6 * np.abs(masses).sum():
                raise ValueError(f"{wanted}, but that is off by {np.abs(error).max():.3g}.")
        self.nodes = tuple(map(tuple, nodes.tolist()))
        self.weights, self.cov_weights = tuple(masses.tolist()), tuple(cov_masses.tolist())

    def points(self, dim: int) -> int:
        if dim != len(self.nodes[0]):
            raise ValueError(
                f"These SigmaPoints have {len(self.nodes[0])} dimension(s), but the function takes {dim}: "
                "the rows of the state's covariance, and any NonAdditive noise."
            )
        return len(self.nodes)

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        nodes, weights, cov_weights = map(np.array, (self.nodes, self.weights, self.cov_weights))
        return _points_image(function, x, inputs, jointly, nodes.T, weights, cov_weights)


def read_number(name: str, value: Any) -> float:
    """A setting that decides what is compiled."""
    if not concrete(value) or not (isinstance(value, numbers.Real) or np.shape(value) == ()):
        raise TypeError(f"{name} must be one number (static under jit), got {value!r}.")
    if np.asarray(value).dtype.kind not in "iuf" or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return float(value)


def resolved(mean: Vector, lower: Matrix) -> lanes.Mask:
    """The columns of a triangular root along which points differ from the mean by more than rounding."""
    eps, pivots = jnp.finfo(lower.dtype).eps, lanes.diagonal(lower)
    underflow = jnp.finfo(lower.dtype).tiny / eps**2
    return (pivots**2 > eps * (lower**2).sum(1) + underflow) & (pivots > 64 * eps * jnp.abs(mean))


def with_cholesky(x: Gaussian, curved: PyTree = None) -> tuple[Gaussian, Vector, Matrix]:
    """Give the root the Cholesky factor's derivatives, along the columns that points can resolve.

    The mean and the root come a second time, for placing the points and nothing else.
    """
    root = stored(x.root)
    found = as_cholesky(x.mean, root, x.slack, resolved(x.mean, root), 2, curved)
    return Gaussian(found["mean"], found["root"], found["slack"]), found["origin"], found["axes"]


def _points_image(
    function: Function, x: Gaussian, inputs: PyTree, jointly: bool, nodes: np.ndarray, *weights: np.ndarray
) -> Image:
    """The image by any points, one to a column, with their weights in means and in covariances."""
    # A first point at the centre has no weight: values are taken relative to its value.
    masses, cov_masses = (np.pad(a, (1, 0))[None] for a in weights)
    (x, origin, axes), grid = with_cholesky(x), lanes.pattern(np.pad(nodes, [(0, 0), (1, 0)]), x.root)
    centre, changes = _changes(function, origin, lanes.matmul(axes, grid), inputs)
    shift = (changes * lanes.pattern(masses, x.root)).sum(1)
    along = lanes.outer(changes - shift[:, None], grid * lanes.pattern(cov_masses, x.root))
    rest = (changes - shift[:, None] - lanes.matmul(along, grid)) * lanes.pattern(
        np.abs(cov_masses) ** 0.5, x.root
    )
    deficit = None
    if (negative := cov_masses[0] < 0).any():
        rest, deficit = rest[:, ~negative], rest[:, negative]
    root = lanes.join([along, lower_root(rest)], 1)
    image = with_unresolved(function.call, x, inputs, jointly, centre + shift, root)
    return image._replace(deficit=deficit, noise_slack=change(lanes.outer(rest, rest)))


def _pairs_image(rule: Any, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
    reach, excess = rule.spacing(len(x.mean))
    x, origin, axes = with_cholesky(
        x, Partial(curved, function.call, x.mean, math.sqrt(reach) * x.root, inputs)
    )
    mean, root, deficit = _paired(rule, function, origin, axes, inputs)
    return with_unresolved(function.call, x, inputs, jointly, mean, root, excess)._replace(deficit=deficit)


def _paired(
    rule: Any, function: Function, mean: Vector, root: Matrix, inputs: PyTree
) -> tuple[Vector, Matrix, Matrix | None]:
    """The mean, root and any deficit that pairs of points give, at ±√reach along each column of a root.

    A pair's difference is the part that is linear in x. Let the columns of D be the pairs' midpoints less
    the centre's value. The rest of the covariance is D (I + excess 1 1ᵀ / reach) Dᵀ / reach, which has a root
    of n columns unless it is indefinite: a negative weight alone is no obstacle.
    """
    n = len(mean)
    reach, excess = rule.spacing(n)
    if (rounding := jnp.finfo(mean.dtype).eps * n / reach) > 1e-4:
        raise ValueError(
            f"alpha={getattr(rule, 'alpha', 1)} puts the points too close for {mean.dtype}: rounding would "
            f"move the mean by {rounding:.0e} of its size. Use Unscented(), or float64."
        )
    scale, stretch = math.sqrt(reach), 1 + excess * n / reach
    offsets = scale * jnp.concatenate([root, -root], 1)
    if reach == n and stretch == 0 and not function.range.angles:
        centre, changes = 0.0, at_points(function.call, mean[:, None] + offsets, inputs)
    else:
        centre, changes = _changes(function, mean, lanes.pad(offsets, columns=(1, 0)), inputs)
    plus, minus = jnp.split(changes[:, -2 * n :], 2, 1)
    middle = (plus + minus) / 2
    average = middle[:, 0] + _row_means(middle - middle[:, :1])
    rest = middle + (math.sqrt(max(stretch, 0)) - 1) * average[:, None]
    deficit = average[:, None] * math.sqrt(-stretch * n / reach) if stretch < 0 else None
    return centre + average * (n / reach), lanes.join([(plus - minus) / 2, rest], 1) / scale, deficit


def _row_means(a: Matrix) -> Vector:
    return lanes.matmul(a, lanes.pattern(np.full((a.shape[1], 1), 1 / a.shape[1]), a))[:, 0]


def _changes(function: Function, mean: Vector, offsets: Matrix, inputs: PyTree) -> tuple[Any, Matrix]:
    """The value at the mean, and its change at each offset, of which the first is zero."""
    values = at_points(function.call, mean[:, None] + offsets, inputs)
    expected = values[:, :1]
    if function.domain.angles and function.range.angles:
        # An uncertain heading puts points over half a turn away, and the angles that follow it go as far.
        slope = rough_jacobian(function.call, mean, inputs)
        turning = function.range.is_angle(slope) & function.domain.is_angle(mean)[None]
        expected = expected + lanes.matmul(jnp.where(turning, jnp.round(slope), 0), offsets)
    return values[:, 0], function.range.nearest(values, expected) - values[:, :1]
