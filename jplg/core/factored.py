"""Covariances held as factors, with derivatives that hold where the covariance is singular."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg._jax.deferred import by_path
from jplg._jax.vanishing import change
from jplg._native.lanes import operate
from jplg.core import lanes
from jplg.core.checks import covariance_tolerance
from jplg.core.cholesky import absorb
from jplg.core.lanes import (
    Matrix,
    Vector,
    diagonal,
    from_lanes,
    to_lanes,
    transpose,
)
from jplg.core.pytrees import quick_pytree
from jplg.core.triangular import lower_root

ORDER = 4
"""The order up to which derivatives of a Cholesky factor or of its inverse are exact."""

SMALLEST_PIVOT = 0.03
"""The first state's root takes the derivatives along pivots above this fraction of their row. Under a vague
prior the slack would lose them to rounding; along a small pivot the root would."""

_LARGE = 64


@quick_pytree("lower")
@dataclasses.dataclass(frozen=True, eq=False)
class Factored:
    """The covariance `root @ root.T + slack`, with batch axes first.

    Attributes:
        root: A factor of the covariance, `(..., n, k)`.
        slack: `(..., n, n)` and zero in value, or None. It carries the derivatives that `root` does not,
            which at a singular covariance no factor can.
        lower: Whether the value of `root` is square and lower triangular, with a non-negative diagonal.
    """

    root: Any
    slack: Any = None
    lower: bool = False

    @property
    def cov(self) -> Float[Array, "*batch n n"]:
        product = jnp.matmul(self.root, self.root.mT, precision="highest")
        return product if self.slack is None else product + change(jnp.asarray(self.slack))

    def frozen(self) -> "Factored":
        """The same covariance with a constant triangular root, and every derivative in the slack."""
        root = self.root if self.lower else from_lanes(lower_root(to_lanes(self.root, 2)), 2)
        # A NaN root must fail by its status alone, and not also poison the gradient of a batch.
        finite = Factored(jnp.where(jnp.isfinite(self.root), self.root, 0), self.slack)
        return Factored(lax.stop_gradient(root), change(finite.cov), lower=True)

    def cholesky(self, smallest_pivot: float | None = None, order: int = ORDER) -> "Factored":
        """The same covariance with the Cholesky factor as its root, derivatives included: see `absorb`."""
        frozen = self.frozen()
        assert frozen.slack is not None
        root, slack = jnp.broadcast_arrays(frozen.root, frozen.slack)
        root, slack = absorb(to_lanes(root, 2), to_lanes(slack, 2), smallest_pivot, order)
        return Factored(from_lanes(root, 2), from_lanes(slack, 2), lower=True)


@jax.jit
def factor(cov: Float[Array, "*batch n n"]) -> tuple[Factored, Bool[Array, "*batch"]]:
    """Factor a covariance, and say whether it was symmetric positive semidefinite.

    The root is the lower Cholesky factor, and has that factor's derivatives wherever they exist.
    """
    frozen, valid = factor_frozen(cov)
    return frozen.cholesky(), valid


@jax.jit
def factor_frozen(cov: Float[Array, "*batch n n"]) -> tuple[Factored, Bool[Array, "*batch"]]:
    """As `factor`, with a constant root."""
    root, valid = (_large_root if cov.shape[-1] > _LARGE else semidefinite_root)(to_lanes(cov, 2))
    return Factored(from_lanes(root, 2), change((cov + cov.mT) / 2), lower=True), valid


def semidefinite_root(cov: Matrix) -> tuple[Matrix, Bool[Array, "..."]]:
    """A constant lower-triangular factor, and whether it reproduces the matrix.

    This is Cholesky with pivoting on the correlation matrix, so that units do not matter.
    """
    shapes = cov, jax.ShapeDtypeStruct(cov.shape[2:], bool)
    fused = functools.partial(_pivoted_root, unroll=len(cov) <= 8)
    forms: Any = {"scan": _pivoted_root, "native": _native_root, "accelerator": fused}
    return by_path(forms, shapes, lax.stop_gradient(cov))


def _native_root(cov: Matrix) -> tuple[Matrix, Bool[Array, "..."]]:
    root, valid = operate("factor", [cov], [(cov.shape[:2], cov.dtype), ((), bool)], cov.ndim - 2)
    return root, valid


def _pivoted_root(cov: Matrix, unroll: bool = False) -> tuple[Matrix, Bool[Array, "..."]]:
    size = len(cov)
    scale = jnp.sqrt(jnp.maximum(diagonal(cov), 0))
    inverse = jnp.where(scale > 0, 1 / scale, 0)
    correlation = cov * inverse[:, None] * inverse[None]
    rounding = size * jnp.finfo(cov.dtype).eps
    rows = jnp.arange(size).reshape(size, *[1] * (cov.ndim - 2))

    def eliminate(rest: Matrix, _: None) -> tuple[Matrix, Vector]:
        remaining = jnp.maximum(diagonal(rest), 0)
        largest = remaining.max(0)
        chosen = rows == jnp.where(remaining == largest, rows, size).min(0)
        column = jnp.where(largest > rounding, lanes.matvec(rest, chosen.astype(cov.dtype)), 0)
        # An entry beyond its row's remaining deviation is rounding noise divided by a small pivot.
        bound = jnp.sqrt(remaining + rounding)
        column = jnp.clip(column * lax.rsqrt(jnp.maximum(largest, rounding)), -bound, bound)
        return rest - column[:, None] * column[None], column

    rest, columns = lax.scan(eliminate, correlation, length=size, unroll=unroll)
    # The rows of zero variance dropped out of `correlation`; they must be zero throughout.
    valid = ((jnp.abs(rest) <= covariance_tolerance(cov.dtype)) & ~_stray(cov, scale)).all((0, 1))
    return jnp.where(valid, lower_root(transpose(columns)) * scale[:, None], 0), valid


def _large_root(cov: Matrix) -> tuple[Matrix, Bool[Array, "..."]]:
    """Avoid the cubic cost when all but the last rows are diagonal, as with many independent sensors."""
    cov = lax.stop_gradient(cov)
    split = len(cov) - _LARGE // 2
    variance = diagonal(cov)[:split]
    corner = lanes.pad(lanes.eye(split, cov), (0, len(cov) - split), (0, len(cov) - split))
    outside = lanes.pad(jnp.ones_like(cov[split:, split:]), (split, 0), (split, 0)) + corner == 0

    def mostly_diagonal() -> tuple[Matrix, Bool[Array, "..."]]:
        root, valid = semidefinite_root(cov[split:, split:])
        root = lanes.pad(root, (split, 0), (split, 0)) + corner * jnp.sqrt(jnp.abs(diagonal(cov)))
        return root, valid & ((variance >= 0) & jnp.isfinite(variance)).all(0)

    return lax.cond((outside & (cov != 0)).any(), lambda: semidefinite_root(cov), mostly_diagonal)


def _stray(cov: Matrix, scale: Vector) -> Bool[Array, "..."]:
    return (cov != 0) & ((scale[:, None] == 0) | (scale[None] == 0))
