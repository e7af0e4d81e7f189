"""Warnings about an approximate result whose values are known. Under a trace, its own fields must tell."""

import warnings
from typing import Any

import numpy as np

from jplg.core.checks import readable
from jplg.methods.options import Gated, Iterated, plan_of
from jplg.methods.particles import Particles


def is_self_checking(method: Any) -> bool:
    """Whether a filter's result says if the method did its work: particles, and iterated updates."""
    return isinstance(method, Particles) or (
        isinstance(method, Iterated | Gated) and plan_of(method).updates > 1
    )


def warn_if_doubtful(method: Any, result: Any) -> None:
    """Name what may have spoilt a verb's result, and the way out."""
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
    warnings.warn(message, UserWarning, stacklevel=8)
