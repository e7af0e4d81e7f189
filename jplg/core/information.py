"""What readings say of the diffuse coordinates d, once one of them has been weak: de Jong's augmented filter.

The filter runs as if d were zero. For another d its whitened residuals would be less by `design @ d`, so d is
the solution of a least-squares problem, whose rows plane rotations add to one triangular factor. The
log-likelihood is then that under the flat prior, with every reading counted.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jplg._jax.fusion import stored
from jplg._jax.vanishing import change, first_order
from jplg.core import lanes
from jplg.core.backend import unless_idle
from jplg.core.diffuse import without_rounding
from jplg.core.factored import ORDER
from jplg.core.gaussian import Gaussian
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec, outer, sandwich, transpose
from jplg.core.triangular import invert_lower


class Information(NamedTuple):
    """The normal equations `(root rootᵀ + slack) d = root sums + sums_slack`. Zero until a reading is weak.

    Attributes:
        root: Lower triangular and constant, as `sums` is. The slacks have their derivatives.
        volume: The logarithm of the pivots of the eliminations so far.
    """

    root: Any
    slack: Any
    sums: Any
    sums_slack: Any
    volume: Any

    @property
    def is_weak(self) -> Bool[Array, "..."]:
        return self.opened.any(0)

    @property
    def opened(self) -> Mask:
        """The coordinates that some reading has seen."""
        return lanes.diagonal(self.root) != 0


CORES = Information(2, 2, 1, 1, 0)
"""How many axes of its own each array has."""


def blank(count: int, dtype: Any) -> Information:
    return Information._make(jnp.zeros((count,) * core, dtype) for core in CORES)


def inform(
    known: Information, design: Matrix, residual: Vector, zero: Matrix
) -> tuple[Information, Vector, Mask, Scalar]:
    """Add a step's readings. The entries of `design` have rounding errors up to `zero`.

    Returns:
        The information; the part of the residuals that the estimate of d does not explain; which readings are
        the first to see some direction, and so have no residual; and what the uncertainty of d adds to the
        log density at zero residual. Of these only the information has derivatives: see `log_evidence`.
    """

    def unchanged(root: Matrix, sums: Vector, design: Matrix, residual: Vector, _: Matrix) -> tuple[Any, ...]:
        return (root, sums), (residual, jnp.zeros_like(design[:, 0], bool), jnp.zeros_like(design[:, 0]))

    def rotated(
        root: Matrix, sums: Vector, design: Matrix, residual: Vector, zero: Matrix
    ) -> tuple[Any, ...]:
        return lax.scan(_with_row, (root, sums), (design, residual, zero))

    design, zero = (lanes.spread(a, 2, known.root.shape[2:]) for a in (design, zero))
    residual = lanes.spread(residual, 1, known.sums.shape[1:])
    given = lax.stop_gradient((known.root, known.sums, design, residual, zero))
    (root, sums), (left, opens, widening) = unless_idle((given[2] != 0).any(), rotated, unchanged, *given)
    slack = known.slack + change(outer(transpose(design), transpose(design)))
    sums_slack = known.sums_slack + change(matvec(transpose(design), residual))
    return Information(root, slack, sums, sums_slack, known.volume), left, opens, -widening.sum(0)


def _with_row(known: tuple[Matrix, Vector], given: tuple[Vector, Scalar, Vector]) -> tuple[Any, Any]:
    (root, sums), (row, residual, zero) = known, given
    sizes = jnp.abs(root).max(1)  # Rotations mix the entries of a row, and so their rounding.

    def rotate(rest: tuple[Vector, Vector, Scalar], inputs: tuple[Array, Vector, Scalar]) -> tuple[Any, Any]:
        (row, terms, residual), (k, column, total) = rest, inputs
        pivot, empty = column[k], column[k] == 0
        is_rounding = (without_rounding(row[k], terms[k]) == 0) | (jnp.abs(row[k]) <= zero[k])
        entry = jnp.where(empty & is_rounding, 0, row[k])
        turns, length = entry != 0, jnp.hypot(pivot, entry)
        cosine, sine = jnp.where(turns, pivot / length, 1), jnp.where(turns, entry / length, 0)
        # Integrating over a direction that is new takes the place of one reading's density.
        widening = jnp.log(jnp.where(turns, length / jnp.where(empty, math.sqrt(2 * math.pi), pivot), 1))
        after = (cosine * row - sine * column).at[k].set(0), terms + jnp.abs(sine) * sizes
        found = cosine * column + sine * row, cosine * total + sine * residual, turns & empty, widening
        return (*after, cosine * residual - sine * total), found

    inputs = (jnp.arange(len(row)), transpose(root), sums)
    (*_, left), (columns, sums, opens, widening) = lax.scan(rotate, (row, jnp.abs(row), residual), inputs)
    return (transpose(columns), sums), (left, opens.any(0), widening.sum(0))


class _Whitened(NamedTuple):
    """In the coordinates `rootᵀ d`, the normal matrix is the identity plus `excess`, which vanishes."""

    whitener: Matrix
    excess: Matrix
    sums: Vector

    def series(self, coefficients: list[float]) -> Matrix:
        """The sum of `coefficients[k] excess^(k + 1)`."""
        total, identity = jnp.zeros_like(self.excess), lanes.eye(len(self.excess), self.excess)
        for coefficient in reversed(coefficients):
            total = first_order(self.excess, coefficient * identity + total)
        return total

    @property
    def cov_slack(self) -> Matrix:
        """The inverse of the normal matrix, less the identity."""
        return self.series([(-1) ** (k + 1) for k in range(ORDER)])


def _whitened(known: Information, active: Mask) -> _Whitened:
    whitener = invert_lower(known.root, active)
    # The sums of a trajectory that has failed must not reach the derivatives of what the batch shares.
    sums = jnp.where(active & jnp.isfinite(known.sums), known.sums, 0)
    return _Whitened(
        whitener, change(sandwich(whitener, known.slack)), sums + matvec(whitener, known.sums_slack)
    )


def log_evidence(known: Information, smallest_pivot: float = 0.0) -> Scalar:
    """Zero, with the derivatives that integrating over d adds to those of the log-likelihood at d = 0.

    Pivots under `smallest_pivot` of their row's norm are left out.
    """
    found = _whitened(known, lanes.diagonal(known.root) ** 2 > smallest_pivot**2 * (known.root**2).sum(1))
    log_determinant = lanes.diagonal(found.series([(-1) ** k / (k + 1) for k in range(ORDER)])).sum(0)
    squares = (found.sums * (found.sums + matvec(found.cov_slack, found.sums))).sum(0)
    return change(squares - log_determinant) / 2


def step_evidence(before: Information, after: Information) -> Scalar:
    """One step's share of that, without what is still so ill-determined that the shares would cancel."""
    smallest_pivot = float(jnp.finfo(after.root.dtype).eps) ** (1 / 3)
    return log_evidence(after, smallest_pivot) - log_evidence(before, smallest_pivot)


def estimate(known: Information) -> Gaussian:
    """The distribution of d, with zeros for the coordinates that no reading has seen."""
    found = _whitened(known, known.opened)
    root = transpose(found.whitener)
    mean = matvec(root, found.sums + matvec(found.cov_slack, found.sums))
    return Gaussian(mean, root, change(sandwich(root, found.cov_slack)))


def with_estimate(x: Gaussian, directions: Matrix, known: Information) -> tuple[Gaussian, Matrix]:
    """`x + directions d`, and the directions that no reading has seen."""
    d = estimate(known)
    added = stored(matmul(directions, d.root))
    terms = jnp.abs(directions) + jnp.abs(added).sum(1)[:, None] * jnp.abs(known.root).max(1)[None]
    rest = jnp.where(known.opened[None], 0, without_rounding(directions - outer(added, known.root), terms))
    slack = x.slack + change(sandwich(directions, d.slack))
    return Gaussian(x.mean + matvec(directions, d.mean), lanes.join([x.root, added], 1), slack), stored(rest)
