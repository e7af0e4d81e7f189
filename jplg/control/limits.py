"""The limits of a plan: reading them, and measuring by how much a step exceeds them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.checks import as_float, concrete


class Range(eqx.Module):
    """Limits on a vector at each step.

    Attributes:
        lower, upper: They broadcast to `(horizon, size)`, and may be infinite.
        finite: For each of the two, which columns may have a finite entry.
    """

    lower: Float[Array, "..."]
    upper: Float[Array, "..."]
    finite: tuple[tuple[bool, ...], ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The length of the vector, or 1 if any would do."""
        return max(map(len, self.finite))

    def at_each_step(self, horizon: int, size: int) -> "Range":
        lower, upper = (jnp.broadcast_to(limit, (horizon, size)) for limit in (self.lower, self.upper))
        return Range(lower, upper, tuple(a * (size // len(a)) for a in self.finite))

    def excess(self, value: Float[Array, " size"]) -> Float[Array, " p"]:
        """For one step, how far a value is beyond each limit that may be finite."""
        return jnp.concatenate([self.lower - value, value - self.upper])[np.flatnonzero(sum(self.finite, ()))]

    @property
    def count(self) -> int:
        """The length of `excess`."""
        return sum(map(sum, self.finite))


class Limits(eqx.Module):
    """All that a plan must keep to."""

    inputs: Range
    rates: Range
    states: Range
    constraints: Callable | None

    @property
    def beyond_inputs(self) -> bool:
        return bool(self.rates.count or self.states.count or self.constraints is not None)


def read_range(name: str, limits: Any, horizon: int, size: int | None) -> Range:
    """From None, from one number c for ±c, or from a pair `(lower, upper)`."""
    if limits is None:
        limits = None, None
    elif not isinstance(limits, tuple | list):
        limits = as_float(name, limits)
        with jax.ensure_compile_time_eval():
            limits = (-limits, limits) if limits.ndim == 0 else tuple(limits)
    if len(limits) != 2:
        raise ValueError(f"{name} must be one number or the pair (lower, upper); got {len(limits)} items.")
    ends = zip(limits, (-np.inf, np.inf), strict=True)
    lower, upper = (as_float(name, far if limit is None else limit) for limit, far in ends)
    size = size or max((*lower.shape[-1:], *upper.shape[-1:], 1))
    if any(limit.shape not in ((), (1,), (size,), (horizon, 1), (horizon, size)) for limit in (lower, upper)):
        raise ValueError(
            f"Each of {name} must be a number, or have shape ({size},) or ({horizon}, {size}); "
            f"got {lower.shape} and {upper.shape}."
        )
    if concrete(lower, upper):
        low, high = np.asarray(lower), np.asarray(upper)
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(f"{name} must have lower <= upper and no NaN; got {low} and {high}.")
    finite = (~np.isinf(np.asarray(a)) if concrete(a) else np.ones(a.shape, bool) for a in (lower, upper))
    return Range(lower, upper, tuple(tuple(np.ravel(np.atleast_2d(a).any(0)).tolist()) for a in finite))
