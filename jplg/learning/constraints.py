"""Parameters that must stay positive, within bounds, or a covariance.

Each is a smooth function of a free number that *reaches* its limits, as a square reaches zero. A logarithm
or a logit flattens the likelihood near a limit, and an optimiser that strays there seems to have converged.
"""

import abc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, as_float, concrete
from jplg.learning.scaling import whiten


class Constraint(eqx.Module):
    """A starting `value`, and a map from unconstrained numbers to the values allowed."""

    value: Array

    @abc.abstractmethod
    def unconstrain(self) -> Array:
        """The free numbers that give `value`."""

    @abc.abstractmethod
    def constrain(self, free: Array) -> Array:
        """The value of any free numbers."""


class Positive(Constraint):
    """A parameter of `maximize_likelihood` whose entries stay positive: a variance, a rate, a mass.

    Args:
        value: The start, of any shape.
    """

    def __init__(self, value: ArrayInput):
        self.value = as_float("value", value)
        if concrete(self.value) and not np.all(np.isfinite(self.value) & (self.value > 0)):
            raise ValueError(f"Positive needs a start that is finite and above zero; got {self.value}.")

    def unconstrain(self) -> Array:
        return jnp.sqrt(self.value)

    def constrain(self, free: Array) -> Array:
        return free**2


class Bounded(Constraint):
    """A parameter of `maximize_likelihood` whose entries stay between two limits.

    Args:
        value: The start, of any shape, strictly between the limits.
        lower: The lower limit, which broadcasts to `value`. It may be `-inf`.
        upper: The upper limit, likewise. It may be `inf`.
    """

    lower: Array
    upper: Array

    def __init__(self, value: ArrayInput, lower: ArrayInput = -np.inf, upper: ArrayInput = np.inf):
        self.value = as_float("value", value)
        try:
            self.lower, self.upper = (
                jnp.broadcast_to(jnp.asarray(limit, self.value.dtype), self.value.shape)
                for limit in (lower, upper)
            )
        except ValueError:
            shapes = f"{np.shape(lower)} and {np.shape(upper)}"
            raise ValueError(f"lower and upper have shapes {shapes}; value has {self.value.shape}.") from None
        inside = (self.lower < self.value) & (self.value < self.upper)
        if concrete(inside) and not inside.all():
            raise ValueError(f"Bounded needs lower < value < upper; got {lower}, {value}, {upper}.")

    def unconstrain(self) -> Array:
        below, above, lower, upper = self._limits()
        between = jnp.arcsin(jnp.sqrt((self.value - lower) / (upper - lower)))
        beside = jnp.sqrt(jnp.abs(self.value - jnp.where(below, lower, upper)))
        return jnp.select([below & above, below | above], [between, beside], self.value)

    def constrain(self, free: Array) -> Array:
        below, above, lower, upper = self._limits()
        between = jnp.clip(lower + (upper - lower) * jnp.sin(free) ** 2, self.lower, self.upper)
        return jnp.select([below & above, below, above], [between, lower + free**2, upper - free**2], free)

    def _limits(self) -> tuple[Array, Array, Array, Array]:
        """Which limits are finite, and the limits with stand-ins that keep gradients finite."""
        below, above = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        return below, above, jnp.where(below, self.lower, 0), jnp.where(above, self.upper, 0)


class PositiveDefinite(Constraint):
    """A parameter of `maximize_likelihood` that stays a covariance matrix.

    Args:
        value: The start, `(n, n)`, symmetric and of full rank.
    """

    def __init__(self, value: ArrayInput):
        self.value = as_float("value", value)
        if self.value.ndim != 2 or self.value.shape[0] != self.value.shape[1]:
            raise ValueError(f"PositiveDefinite needs a square matrix; got shape {self.value.shape}.")
        if concrete(self.value):
            symmetric = np.allclose(self.value, self.value.T, rtol=1e-5, atol=0)
            if not (symmetric and np.isfinite(jnp.linalg.cholesky(self.value)).all()):
                raise ValueError(f"PositiveDefinite needs a symmetric positive-definite start; got {value}.")

    def unconstrain(self) -> Float[Array, " entries"]:
        return whiten(self.value)[0][np.tril_indices(len(self.value))]

    def constrain(self, free: Array) -> Float[Array, "n n"]:
        root = jnp.zeros_like(self.value).at[np.tril_indices(len(self.value))].set(free)
        return root @ root.T
