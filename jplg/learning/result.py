"""The result of a maximum-likelihood fit."""

import enum
import functools
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import concrete
from jplg.core.optimize import to_host
from jplg.core.precision import public, public_builder
from jplg.core.pytrees import replaced
from jplg.learning.driver import Maxima, Stop
from jplg.learning.entries import Entries, lines
from jplg.learning.masks import Layout, Mask
from jplg.learning.problems import Problems
from jplg.models import Model
from jplg.models.plg import PLG

_MOST_ROWS = 20  # Of estimates in a summary.


class FitStatus(enum.IntEnum):
    """How the fit of one series ended. From `CONSTANT` on it has no estimate, and a log-likelihood of `-inf`.

    Example:
        >>> jplg.FitStatus(3).name
        'TOO_SHORT'
    """

    OK = 0
    NOT_CONVERGED = 1
    CONSTANT = 2  # Or free of noise in some other way.
    TOO_SHORT = 3
    FAILED = 4  # Its data are invalid, or the filter fails from the start.


_REASONS = {
    Stop.CONVERGED: "converged",
    Stop.OUT_OF_STEPS: "out of steps: start another fit from this one",
    Stop.STALLED: "stalled at a kink or a jump of the likelihood, or beside models that fail",
    Stop.UNBOUNDED: "no maximum: a noise shrank to the rounding of the readings",
    Stop.NOT_STARTED: "not fitted",
}


class Refined(eqx.Module):
    """A fitted model, from `refine`, `maximize_likelihood` or `em`.

    With `pooled=False` every array has the batch axes of the data, and with `groups` an axis for those. A
    history then repeats its last value.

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
        status: For a batch of fits or a structure, the code of `FitStatus` for each; otherwise None.
        groups: The sorted labels, if there are any.

    Example:
        >>> river = jplg.LDS(A=1, H=1, Q=1469, R=15099, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> result = jplg.refine(river, jplg.datasets.nile().y, trainable=("Q", "R"))
        >>> print(f"{result.log_likelihood:.1f} {result.converged}")
        -632.5 True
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
    _point: Array | None = eqx.field(default=None, kw_only=True)
    _stop: Array | None = eqx.field(default=None, kw_only=True)
    groups: tuple[Hashable, ...] | None = eqx.field(static=True, default=None, kw_only=True)
    _limits: tuple[tuple[float, ...], ...] = eqx.field(static=True, default=(), kw_only=True)
    _cov: Array | None = eqx.field(default=None, kw_only=True)
    status: Array | None = eqx.field(default=None, kw_only=True)

    @property
    def reason(self) -> Any:
        """Why the search stopped, in words. For a batch, an array of them."""
        stop = np.logical_not(self.converged) if self._stop is None else self._stop
        found = np.array(list(_REASONS.values()))[np.asarray(stop, int)]
        return found if found.ndim else str(found)

    @property
    @public
    def aic(self) -> Array:
        """Akaike's criterion, `2 k - 2 log_likelihood`. Lower is better."""
        return to_jax(2 * self.parameter_count - 2 * to_host(self.log_likelihood))

    @property
    @public
    def bic(self) -> Array:
        """Schwarz's criterion, `k log(scored_readings) - 2 log_likelihood`. Lower is better."""
        count = self.readings if self.scored_readings is None else self.scored_readings
        count, value = to_host((count, self.log_likelihood))
        logarithm = namespace(count, value).log(count.astype(value.dtype).clip(1))
        return to_jax(self.parameter_count * logarithm - 2 * value)

    @public_builder
    def series(self, index: int | slice | tuple[int, ...]) -> "Refined":
        """The result for one series of a fit with `pooled=False`, or for the group in this place."""
        batch = np.shape(self.steps)
        if not batch:
            raise ValueError("This result holds one model. Fit with pooled=False for a model of each series.")

        def pick(leaf: Any) -> Any:
            own = eqx.is_array(leaf) and leaf.shape[: len(batch)] == batch
            return to_jax(np.asarray(leaf)[index]) if own else leaf

        found = jax.tree.map(pick, replaced(self, model=None))
        labels = self.groups and tuple(self.groups[k] for k in np.ravel(np.arange(batch[0])[index]))
        model = self.model[index] if self.model.core_axes else jax.tree.map(pick, self.model)
        return replaced(found, model=model, groups=labels if np.ndim(found.steps) else None)

    def estimates(self) -> dict[str, np.ndarray]:
        """Each estimated number by name, with the batch axes. A PLG's are not identified, so it has none."""
        if self.params is not None:
            return Entries(self.params, np.ndim(self.steps)).by_name(self.params)
        if isinstance(self.model, PLG):
            return {}
        covariances = Layout(self.model).covariances()
        return Entries(self.model, np.ndim(self.steps), self._free, covariances).by_name(self.model)

    def table(self) -> dict[str, np.ndarray]:
        """Columns with an entry for each series: its status, scores and estimates, NaN if it has none."""
        status = self._status()
        scores = ("converged", "steps", "readings", "log_likelihood", "aic", "bic")
        columns = {} if self.groups is None else {"group": np.array(self.groups)}
        columns |= {"status": np.array([code.name for code in FitStatus])[status]}
        columns |= {name: np.asarray(getattr(self, name)) for name in scores}
        fitted = status < FitStatus.CONSTANT
        return columns | {name: np.where(fitted, value, np.nan) for name, value in self.estimates().items()}

    def _status(self) -> np.ndarray:
        return np.asarray(np.logical_not(self.converged) if self.status is None else self.status, int)

    def _summary(self) -> str:
        status = self._status()
        counts = ", ".join(
            f"{count} {FitStatus(code).name.lower().replace('ok', 'converged').replace('_', ' ')}"
            for code, count in zip(*np.unique(status, return_counts=True), strict=True)
        )
        title = f"{status.size} {type(self.model).__name__} models of dimension {self.model.dim}: {counts}"
        if not (fitted := status < FitStatus.CONSTANT).any():
            return title
        rows: dict[str, Any] = {"log-likelihood": self.log_likelihood, "AIC": self.aic, "BIC": self.bic}
        for name, values in [*rows.items(), *list(self.estimates().items())[:_MOST_ROWS]]:
            rows[name] = np.quantile(np.asarray(values)[fitted], [0.1, 0.5, 0.9], method="nearest")
        return "\n".join([title, *lines({"": ("10%", "median", "90%"), **rows})])

    def __repr__(self) -> str:
        if not (eqx.is_array(self.steps) and concrete(self.log_likelihood)):
            return eqx.tree_pformat(self)
        if np.ndim(self.steps):
            return self._summary()
        state = "converged" if self.converged else "not converged"
        scores = (
            f"{type(self.model).__name__} of dimension {self.model.dim}, {state} after {self.steps} steps\n"
            f"log-likelihood {self.log_likelihood:.2f} on {self.readings:.0f} readings, "
            f"{self.parameter_count} parameters, AIC {self.aic:.2f}, BIC {self.bic:.2f}"
        )
        why = [] if self.converged else [self.reason]
        return "\n".join([scores, *why, *self._estimate_lines()])

    def _estimate_lines(self) -> list[str]:
        shown = self.params is not None and self.parameter_count <= _MOST_ROWS
        return lines({name: [value] for name, value in self.estimates().items()}) if shown else []


def fields_of(problems: Problems, maxima: Maxima, scored: AnyArray, status: AnyArray) -> dict[str, Any]:
    """Those that every result has, but for the model. `status` is that before the search."""
    xp = namespace(maxima, status)
    ended = xp.where(maxima.stop == Stop.NOT_STARTED, int(FitStatus.FAILED), maxima.stop.clip(max=1))
    numbers = {"log_likelihood": maxima.log_likelihood, "history": maxima.history}
    numbers |= {"readings": problems.readings, "scored_readings": scored}
    arrays = {name: array.astype(problems.dtype) for name, array in numbers.items()}
    arrays["status"] = xp.where(status > 0, status, ended).astype(np.int32)
    arrays |= {"converged": arrays["status"] == 0, "steps": maxima.steps, "_stop": maxima.stop}
    return shaped(problems, arrays) | {"groups": problems.labels}


def shaped(problems: Problems, rows: PyTree) -> PyTree:
    """With the batch axes of the results in place of a row for each problem."""
    return to_jax(jax.tree.map(lambda array: array.reshape(problems.shape + array.shape[1:]), rows))


def check_earlier(earlier: Refined, shape: tuple[int, ...], labels: Any) -> None:
    """Refuse a start that is neither one fit nor one for each of these."""
    if (batch := np.shape(earlier.steps)) and (batch, earlier.groups) != (shape, labels):
        raise ValueError(
            f"The earlier fit holds a model for each of {earlier.groups or batch}, but this fit is of "
            f"{labels or shape or 'all the data together'}. Start from one model, or from one for each."
        )


def earlier_rows(earlier: Refined, tree: PyTree, problems: Problems) -> PyTree:
    """Some arrays of an earlier fit, with a row for each problem of a new one."""
    check_earlier(earlier, problems.shape, problems.labels)
    count, batch = np.size(earlier.steps), np.ndim(earlier.steps)
    rows = np.arange(len(problems)) % count
    return jax.tree.map(lambda array: array.reshape(count, *array.shape[batch:])[rows], to_host(tree))
