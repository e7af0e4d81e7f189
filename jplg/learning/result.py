"""The result of a maximum-likelihood fit."""

import functools

import equinox as eqx
import numpy as np
from jaxtyping import Array, PyTree

from jplg.core.backend import namespace, to_jax
from jplg.core.checks import concrete
from jplg.core.optimize import to_host
from jplg.learning.trainable import Mask
from jplg.models import Model


class Refined(eqx.Module):
    """A fitted model, from `refine`, `maximize_likelihood` or `em`.

    Attributes:
        model: The best model found, of the kind that was given.
        log_likelihood: Its log-likelihood, summed over the data, without any penalty.
        converged: Whether the likelihood stopped rising at a stationary point. False if it fell.
        steps: The number of steps taken.
        history: The best log-likelihood, less any penalty, at the start and after each step. When traced
            it has `max_steps + 1` entries, of which those after `steps` repeat the last.
        readings: The number of scalars observed.
        parameter_count: The number of free parameters, less those that a change of basis makes redundant.
        params: From `maximize_likelihood`, the fitted parameters as plain arrays; otherwise None.
        scored_readings: The readings in the likelihood: all but those that a `Diffuse()` start conditions on.
    """

    model: Model
    log_likelihood: Array
    converged: Array
    steps: Array
    history: Array
    readings: Array
    parameter_count: int = eqx.field(static=True)
    params: PyTree = None
    scored_readings: Array | None = None
    # What `standard_errors` needs to vary the parameters again.
    _free: tuple[Mask, ...] = eqx.field(static=True, default=())
    _build: functools.partial | None = eqx.field(static=True, default=None)
    _constraints: PyTree = None

    @property
    def aic(self) -> Array:
        """Akaike's criterion, `2 k - 2 log_likelihood`. Lower is better."""
        return to_jax(2 * self.parameter_count - 2 * to_host(self.log_likelihood))

    @property
    def bic(self) -> Array:
        """Schwarz's criterion, `k log(scored_readings) - 2 log_likelihood`. Lower is better."""
        count = self.readings if self.scored_readings is None else self.scored_readings
        count, value = to_host((count, self.log_likelihood))
        return to_jax(
            self.parameter_count * namespace(count, value).log(count.astype(value.dtype)) - 2 * value
        )

    def __repr__(self) -> str:
        if not (eqx.is_array(self.steps) and concrete(self.log_likelihood) and np.ndim(self.steps) == 0):
            return eqx.tree_pformat(self)
        state = "converged" if self.converged else "not converged"
        return (
            f"{type(self.model).__name__} of dimension {self.model.dim}, {state} after {self.steps} steps\n"
            f"log-likelihood {self.log_likelihood:.2f} on {self.readings:.0f} readings, "
            f"{self.parameter_count} parameters, AIC {self.aic:.2f}, BIC {self.bic:.2f}"
        )
