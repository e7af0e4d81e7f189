"""Warnings about an approximate result whose values are known. Under a trace, its own fields must tell."""

import warnings
from typing import Any

import equinox as eqx
import numpy as np

from jplg.core.checks import readable
from jplg.inference.belief import Belief, ParticleBelief
from jplg.inference.results import Filtered, Smoothed
from jplg.methods.options import plan_of
from jplg.models.functions import NonAdditive
from jplg.models.markers import Diagonal, values
from jplg.models.nonlinear import Nonlinear


def warn_if_doubtful(model: Any, start: Any, method: Any, result: Any, dtype: Any) -> None:
    """Name what may have spoilt a verb's result, and the way out."""
    if isinstance(model, Nonlinear) and dtype == np.float32:
        _warn_if_state_is_coarse(model, start, result)
    collapsed, move = (getattr(result, name, None) for name in ("collapsed", "last_move"))
    if collapsed is not None and readable(collapsed) and np.any(found := _unfailed(collapsed, result)):
        _warn(
            f"The particles collapsed{_how_often(found)}: some state was left with only a few distinct "
            "values, so the estimates may be far off and their variances too small. Use more particles, give "
            "constant states a little noise, or use Laplace() or a Gaussian method."
        )
    if move is not None and readable(move):
        # With no tolerance a fixed number of iterations was asked for, so only a large last move is news.
        limit = 1 if (tolerance := plan_of(method).tolerance) is None else tolerance
        if np.any(found := _unfailed(~(np.asarray(move) <= limit), result)):
            _warn(
                f"Iterated did not converge{_how_often(found)}: its last step moved the estimate by "
                f"{np.max(np.asarray(move)[found]):.2g} standard deviations. Allow more updates or passes, "
                "keep damped=True, or start from a better trajectory."
            )


def _unfailed(flags: Any, result: Any) -> np.ndarray:
    return np.asarray(np.asarray(flags) & (np.asarray(result.status) == 0))


def _how_often(flags: np.ndarray) -> str:
    return f" in {flags.sum()} of {flags.size} trajectories" if flags.size > 1 else ""


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=6)


def _warn_if_state_is_coarse(model: Nonlinear, start: Any, result: Any) -> None:
    """Warn if rounding a state is more than a tenth of its deviation, at the start or in the estimates.

    Where there are no estimates, ten times the deviation of one step's noise stands in for theirs.
    """
    pairs: list[tuple[Any, Any]] = (
        [(model.initial_mean, _variances(model.initial_cov))] if start is None else []
    )
    if isinstance(start, Belief | ParticleBelief) and readable(start.status) and not np.any(start.status):
        pairs.append((start.mean, _variances(start.cov)))
    if isinstance(result, Filtered | Smoothed) and result._cov is not None and readable(result.status):
        pairs.append((np.asarray(result.mean)[..., -1, :], np.asarray(result.variance)[..., -1, :]))
    elif model.dt is None and not isinstance(model.f, NonAdditive) and (Q := _variances(model.Q)) is not None:
        pairs += [(mean, 100 * Q) for mean, _ in pairs]
    starts = np.array(model.state_rotations, int)
    for mean, variances in (pair for pair in pairs if pair[1] is not None and readable(pair[0])):
        size = np.fmax.reduce(np.abs(np.asarray(mean)).reshape(-1, model.dim))
        variance = np.fmax.reduce(variances.reshape(-1, model.freedom))
        variance = np.insert(variance, starts - np.arange(len(starts)), 0)
        spacing = np.spacing(np.where(np.isfinite(size), size, 0).astype(np.float32))
        if (coarse := (variance > 0) & (100 * spacing.astype(float) ** 2 > variance)).any():
            k = int(np.argmax(coarse))
            _warn(
                f"float32 cannot hold state {k}: near {size[k]:.3g} its numbers are {spacing[k]:.2g} apart, "
                f"beside a deviation of {variance[k] ** 0.5:.2g}. Move the origin near the states, or use "
                'float64: jax.config.update("jax_enable_x64", True).'
            )
            return


def _variances(cov: Any) -> np.ndarray | None:
    """The diagonal of a covariance whose values are known."""
    array = values(cov.variances if isinstance(cov, Diagonal) else cov)
    if not (eqx.is_array(array) and readable(array)):
        return None
    return np.asarray(array) if isinstance(cov, Diagonal) else np.diagonal(np.asarray(array), 0, -2, -1)
