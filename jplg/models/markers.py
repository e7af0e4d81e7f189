"""Markers that say how a model's array is to be read."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jplg._jax.placing import frozen
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import ArrayInput, check_count, readable
from jplg.core.precision import as_parameter


class PerStep(eqx.Module):
    """Marks a model's array as varying in time.

    The array is `(..., T, *core)`, with `T + steps` rows for a forecast. `A[t]` and `Q[t]` lead from step
    `t` to `t + 1`; `H[t]` and `R[t]` give `y[t]`. A 1-D array is a scalar at each step.

    Args:
        array: The values, with the time axis just before those of one step.

    Example:
        >>> tiring = jplg.LDS(A=1, H=1, Q=0, R=jplg.PerStep([1, 1e9]), initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.filter(tiring, [2.0, 50.0]).mean[1, 0]:.2f}")
        1.00
    """

    array: Float[AnyArray, "..."]

    def __init__(self, array: ArrayInput) -> None:
        if isinstance(array, Diagonal):
            raise TypeError("PerStep cannot hold a Diagonal. Write Diagonal(PerStep(variances)).")
        self.array = as_parameter("PerStep's array", array)


class Diagonal(eqx.Module):
    """A covariance given by its variances. `Ensemble`, `sample` and the CPU kernel form no matrix.

    Args:
        variances: `(..., n)`, or for `Q` and `R` a `PerStep` of `(..., T, n)`.

    Example:
        >>> jplg.Diagonal([1.0, 4.0]).shape
        (2, 2)
    """

    variances: Float[AnyArray, "..."] | PerStep

    def __init__(self, variances: ArrayInput) -> None:
        self.variances = variances if isinstance(variances, PerStep) else as_parameter("variances", variances)
        if np.ndim(values(self.variances)) < 1 + isinstance(variances, PerStep):
            shape = np.shape(values(self.variances))
            raise ValueError(f"variances must have an entry for each variable, got shape {shape}.")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the matrices."""
        shape = values(self.variances).shape
        return (*shape, shape[-1])

    @property
    def ndim(self) -> int:
        """That of the matrices."""
        return len(self.shape)


class Stationary(eqx.Module):
    """An `initial_cov` that is the stationary covariance, the solution of P = A P Aᵀ + Q.

    The initial mean stays as given. If A or Q is `PerStep`, its first step is used.

    Example:
        >>> ar = jplg.LDS(A=0.5, H=1, Q=3, R=1, initial_mean=0, initial_cov=jplg.Stationary())
        >>> print(f"{jplg.filter(ar, [0.0]).predicted_cov[0, 0, 0]:.1f}")
        4.0
    """


class Diffuse(eqx.Module):
    """An `initial_cov` that is exactly infinite, for states about which nothing is known.

    The first readings that determine those states are conditioned on and not scored. So with one diffuse
    level the log-likelihood is log p(y[1:] | y[0]), whatever the units of the state.

    Args:
        states: The indices of the diffuse states. By default, all.
        rest: The covariance of the other states, in their order, or `Stationary()`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.filter(level, [1000.0]).mean[0, 0]:.1f}")
        1000.0
    """

    states: tuple[int, ...] | None = eqx.field(static=True)
    rest: Float[AnyArray, "..."] | Stationary | None

    def __init__(
        self, states: Sequence[int] | ArrayInput | None = None, rest: ArrayInput | None = None
    ) -> None:
        indices = None if states is None else [check_count("Each of Diffuse's states", i, 0) for i in states]
        if indices is not None and (not indices or len(set(indices)) < len(indices)):
            raise ValueError(f"Diffuse's states must be one or more distinct indices, got {indices}.")
        self.states = None if indices is None else tuple(sorted(indices))
        self.rest = (
            rest if rest is None or isinstance(rest, Stationary) else as_parameter("Diffuse's rest", rest)
        )

    def split(self, dim: int) -> tuple[list[int], list[int]]:
        """The indices of the diffuse states, and of the rest."""
        diffuse = list(range(dim) if self.states is None else self.states)
        return diffuse, [i for i in range(dim) if i not in diffuse]


def dense(field: Any) -> Any:
    """A `Diagonal` as a matrix, or a `PerStep` of them. Anything else stays as it is."""
    if not isinstance(field, Diagonal):
        return field
    return jax.tree.map(_diagonal_matrices, field.variances)


def _diagonal_matrices(variances: Any) -> Any:
    xp = namespace(variances)
    return frozen(xp.where(np.eye(variances.shape[-1], dtype=bool), variances[..., None], 0))


def values(array: Any) -> Any:
    """The array itself, marked or not."""
    array = dense(array)
    return array.array if isinstance(array, PerStep) else array


def with_time(array: Any, core: int) -> Any:
    """The array with a time axis before its `core` axes, of length one if it does not vary."""
    array = dense(array)
    if isinstance(array, PerStep):
        return array.array
    return array.reshape(*array.shape[: array.ndim - core], 1, *array.shape[array.ndim - core :])


def own_variances(cov: Any) -> Float[AnyArray, "... T m"]:
    """The diagonal of a covariance, with a time axis."""
    return with_time(cov.variances, 1) if isinstance(cov, Diagonal) else with_time(cov, 2).diagonal(0, -2, -1)


def huge_variance(dtype: Any) -> float:
    """It stands in for an infinite one, on a reading that is skipped."""
    return float(np.finfo(dtype).max) / 1e4


def with_finite_variances(R: Any) -> Any:
    """The sensors' covariance, with a huge number for each variance that is infinite or NaN."""

    def finite(array: Any) -> Any:
        array = np.asarray(array) if readable(array) else array
        xp, huge = namespace(array), huge_variance(array.dtype)
        if isinstance(R, Diagonal):
            return xp.where(array < np.inf, array, huge)
        own, absent = np.eye(array.shape[-1], dtype=array.dtype), ~(array.diagonal(0, -2, -1) < np.inf)
        return xp.where(absent[..., None] | absent[..., None, :], huge * own, array)

    return jax.tree.map(finite, R)


def as_checked(R: Any) -> Any:
    """What the checks should see of R: a variance may be infinite, and one for a single step may be NaN."""
    if not all(readable(a) for a in jax.tree.leaves(R)) or np.isfinite(jax.tree.leaves(R)[0]).all():
        return R
    varies = isinstance(R.variances if isinstance(R, Diagonal) else R, PerStep)
    return with_finite_variances(R) if varies or not np.isnan(own_variances(R)).any() else R
