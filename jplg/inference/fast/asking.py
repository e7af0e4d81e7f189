"""Asking which path runs."""

from jplg._jax.placing import default_platform
from jplg.core.checks import ArrayInput
from jplg.core.precision import public
from jplg.inference.arguments import approximation, prepare
from jplg.inference.fast import select
from jplg.methods.base import Method
from jplg.models import Model
from jplg.models.lds import LDS


@public
def which_path(
    model: Model | None = None,
    y: ArrayInput | None = None,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
) -> str:
    """Say what runs `log_likelihood` here. With no arguments, ask about an ordinary linear model.

    Args:
        model: A model.
        y: Its readings, `(..., T, m)`.
        u: Its inputs, `(..., T, l)`.
        method: How it is approximated.

    Returns:
        "native" for the CPU kernel, "accelerator" for the forms written for a GPU or TPU, or "scan".

    Example:
        >>> with jplg.using("scan"):
        ...     jplg.which_path()
        'scan'
    """
    if model is None and y is None:
        model, y = LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1), [0.0]
    method = approximation(model, method)
    path = select.pick("log_likelihood", *prepare(model, y, u), method, default_platform())
    return {"native": "native", "native steps": "native", "scan": "scan"}.get(path, "accelerator")
