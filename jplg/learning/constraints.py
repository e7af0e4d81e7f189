"""Parameters that must stay positive, within bounds, or a covariance.

Each is a smooth function of a free number that *reaches* its limits, as a square reaches zero. A logarithm
or a logit flattens the likelihood near a limit, and an optimiser that strays there seems to have converged.
"""

import abc
from typing import ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import ArrayInput, concrete
from jplg.core.optimize import to_host
from jplg.core.precision import as_parameter
from jplg.learning.scaling import whiten


class Constraint(eqx.Module):
    """A starting `value`, and a map from unconstrained numbers to the values allowed."""

    value: AnyArray

    limits: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @abc.abstractmethod
    def unconstrain(self) -> AnyArray:
        """The free numbers that give `value`."""

    @abc.abstractmethod
    def constrain(self, free: AnyArray) -> AnyArray:
        """The value of any free numbers."""


class Positive(Constraint):
    """A parameter of `maximize_likelihood` whose entries stay positive: a variance, a rate, a mass.

    Args:
        value: The start, of any shape.

    Example:
        >>> print(jplg.Positive([1.0, 2.0]).value)
        [1. 2.]
    """

    limits: ClassVar[tuple[float, float]] = (0.0, np.inf)

    def __init__(self, value: ArrayInput):
        self.value = as_parameter("value", value)
        if concrete(self.value) and not np.all(np.isfinite(self.value) & (np.asarray(self.value) > 0)):
            raise ValueError(f"Positive needs a start that is finite and above zero; got {self.value}.")

    def unconstrain(self) -> AnyArray:
        return namespace(self).sqrt(self.value)

    def constrain(self, free: AnyArray) -> AnyArray:
        return free**2


class Bounded(Constraint):
    """A parameter of `maximize_likelihood` whose entries stay between two limits.

    Args:
        value: The start, of any shape, strictly between the limits.
        lower: The lower limit, which broadcasts to `value`. It may be `-inf`.
        upper: The upper limit, likewise. It may be `inf`.

    Example:
        >>> print(jplg.Bounded([0.5, 0.0], -1, 1).upper)
        [1. 1.]
    """

    lower: AnyArray
    upper: AnyArray

    def __init__(self, value: ArrayInput, lower: ArrayInput = -np.inf, upper: ArrayInput = np.inf):
        self.value = as_parameter("value", value)
        start, *limits = to_host((self.value, as_parameter("lower", lower), as_parameter("upper", upper)))
        try:
            least, most = (namespace(limits).broadcast_to(a.astype(start.dtype), start.shape) for a in limits)
        except ValueError:
            shapes = f"{np.shape(lower)} and {np.shape(upper)}"
            raise ValueError(f"lower and upper have shapes {shapes}; value has {self.value.shape}.") from None
        self.lower, self.upper = to_jax((least, most))
        inside = (least < start) & (start < most)
        if concrete(inside) and not inside.all():
            raise ValueError(f"Bounded needs lower < value < upper; got {lower}, {value}, {upper}.")

    def unconstrain(self) -> AnyArray:
        xp, (below, above, lower, upper) = namespace(self), self._limits()
        share = (self.value - lower) / xp.where(below & above, upper - lower, 1)
        between = xp.arcsin(xp.sqrt(xp.clip(share, 0, 1)))
        beside = xp.sqrt(xp.abs(self.value - xp.where(below, lower, upper)))
        return xp.select([below & above, below | above], [between, beside], self.value)

    def constrain(self, free: AnyArray) -> AnyArray:
        xp, (below, above, lower, upper) = namespace(self, free), self._limits()
        between = xp.clip(lower + (upper - lower) * xp.sin(free) ** 2, self.lower, self.upper)
        return xp.select([below & above, below, above], [between, lower + free**2, upper - free**2], free)

    def _limits(self) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
        """Which limits are finite, and the limits with stand-ins that keep gradients finite."""
        xp = namespace(self)
        below, above = xp.isfinite(self.lower), xp.isfinite(self.upper)
        return below, above, xp.where(below, self.lower, 0), xp.where(above, self.upper, 0)


class PositiveDefinite(Constraint):
    """A parameter of `maximize_likelihood` that stays a covariance matrix.

    Args:
        value: The start, `(n, n)`, symmetric and of full rank.

    Example:
        >>> jplg.PositiveDefinite([[2.0, 1.0], [1.0, 2.0]]).value.shape
        (2, 2)
    """

    def __init__(self, value: ArrayInput):
        self.value = as_parameter("value", value)
        if self.value.ndim != 2 or self.value.shape[0] != self.value.shape[1]:
            raise ValueError(f"PositiveDefinite needs a square matrix; got shape {self.value.shape}.")
        if concrete(self.value):
            start = np.asarray(self.value)
            if not (np.allclose(start, start.T, rtol=1e-5, atol=0) and _has_cholesky_factor(start)):
                raise ValueError(f"PositiveDefinite needs a symmetric positive-definite start; got {value}.")

    def unconstrain(self) -> Float[AnyArray, " entries"]:
        return whiten(self.value)[0][np.tril_indices(len(self.value))]

    def constrain(self, free: AnyArray) -> Float[AnyArray, "n n"]:
        places = np.zeros(self.value.shape, int)
        places[np.tril_indices(len(places))] = np.arange(len(free))
        root = namespace(free).tril(free[places])
        return root @ root.T


class Stochastic(Constraint):
    """A parameter of `maximize_likelihood` whose rows stay probabilities, such as a transition matrix.

    Args:
        value: The start, `(..., k)`, each row of which sums to one. An entry that starts at zero stays there.

    Example:
        >>> jplg.Stochastic([[0.9, 0.1], [0.2, 0.8]]).value.shape
        (2, 2)
    """

    _free: tuple[int, ...] = eqx.field(static=True)

    limits: ClassVar[tuple[float, float]] = (0.0, 1.0)

    def __init__(self, value: ArrayInput):
        self.value = as_parameter("value", value)
        if not self.value.ndim:
            raise ValueError(f"Stochastic needs a vector or a matrix; got {value}.")
        allowed = np.ones(self.value.shape, bool)
        if concrete(self.value):
            start = np.asarray(self.value)
            if not ((start >= 0).all() and np.allclose(start.sum(-1), 1, rtol=0, atol=1e-5)):
                raise ValueError(f"Stochastic needs rows of probabilities that sum to 1; got {value}.")
            allowed = start > 0
        # The last entry allowed in each row takes whatever the others leave.
        later = np.cumsum(allowed[..., ::-1], -1)[..., ::-1] > 1
        self._free = tuple(np.flatnonzero(allowed & later).tolist())

    def unconstrain(self) -> AnyArray:
        xp, places = namespace(self), np.array(self._free, int)
        after = xp.cumsum(self.value[..., ::-1], -1)[..., ::-1] - self.value
        return xp.arctan2(xp.sqrt(self.value), xp.sqrt(abs(after))).ravel()[places]

    def constrain(self, free: AnyArray) -> AnyArray:
        """Each entry takes a share, the squared sine of its free number, of what the earlier ones left."""
        xp, places = namespace(self, free), np.full(self.value.size, len(free))
        places[list(self._free)] = np.arange(len(free))
        places = places.reshape(self.value.shape)
        shares = xp.concatenate([xp.sin(free) ** 2, xp.ones(1, free.dtype)])[places]
        shares = xp.where((places < len(free)) | (self.value > 0), shares, 0)
        left = xp.cumprod(1 - shares, -1)[..., :-1]
        return shares * xp.concatenate([xp.ones_like(shares[..., :1]), left], -1)


def _has_cholesky_factor(matrix: np.ndarray) -> bool:
    try:
        return bool(np.isfinite(np.linalg.cholesky(matrix)).all())
    except np.linalg.LinAlgError:
        return False
