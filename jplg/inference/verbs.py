"""The public verbs.

In each, `y` is `(..., T, m)` with NaN for a missing reading, `(T,)` for one channel, or a list of `(T_i, m)`
arrays; `u` is alike. Leading axes of the data and of the model's arrays are batch axes, and broadcast.
"""

import math
import warnings
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jplg._jax.deferred import path_on
from jplg._jax.placing import default_platform
from jplg._jax.tracing import eager
from jplg.core.backend import AnyArray, to_jax
from jplg.core.checks import ArrayInput, check_count, check_room, common_dtype, readable
from jplg.core.precision import public, public_verb
from jplg.inference import counts, engine, sampling
from jplg.inference.arguments import (
    approximation,
    check_key,
    check_model,
    in_precision,
    outline,
    prepare,
    read_shape,
)
from jplg.inference.data import Data, read_inputs
from jplg.inference.missing import (
    may_lack_variances,
    missing_inputs,
    variances_as_gaps,
    with_infinite_variances,
    without_unknown,
)
from jplg.inference.ragged import in_groups
from jplg.inference.results import Filtered, Forecast, Smoothed, Trajectory
from jplg.inference.weighted_beliefs import AnyBelief
from jplg.methods.base import Method, Rule
from jplg.methods.options import Gated, Iterated, plan_of
from jplg.methods.particles import Particles
from jplg.models import Model
from jplg.models.densities import StudentT
from jplg.models.nonlinear import Nonlinear
from jplg.models.regression import given_inputs
from jplg.models.switching import Switching
from jplg.models.with_density import ready_made


def _run(verb: str, model: Any, data: Data, start: Any, method: Any, option: Any = None) -> Any:
    if lacks_variances := may_lack_variances(model):
        model, data = variances_as_gaps(model, data, start, option if verb == "forecast" else 0)
    if verb == "log_likelihood" and is_self_checking(method) and eager():
        result = engine.run("filter", model, data, start, method, False, pads=True)
        warn_if_doubtful(method, result)
        return result.log_likelihood
    result = engine.run(verb, model, data, start, method, option, pads=True)
    if method is not None:
        warn_if_doubtful(method, result)
    return (
        with_infinite_variances(result)
        if lacks_variances or isinstance(ready_made(model), StudentT)
        else result
    )


@public_verb
def log_likelihood(
    model: Model,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    start: AnyBelief | None = None,
) -> Float[AnyArray, "..."]:
    """The log density of each trajectory's readings, or `-inf` where the filter failed.

    Args:
        model: An `LDS`, a `PLG` or a `Nonlinear`.
        y: Readings: `(..., T, m)`, `(T,)` for one channel, or a list of `(T_i, m)`. NaN is a missing reading.
        u: Inputs, in the same form. `u[t]` feeds through to `y[t]` and drives `x[t + 1]`.
        method: How to approximate. By default exact for linear models, and `Unscented()` for others.
        start: A belief about the first step, in place of the model's initial one.

    Returns:
        A number for each trajectory, with the batch axes of the model and the data.

    Example:
        >>> noise = jplg.LDS(A=0, H=0, Q=0, R=1, initial_mean=0, initial_cov=0)
        >>> print(f"{jplg.log_likelihood(noise, [0.0, None, 0.0]):.4f}")
        -1.8379
    """
    method = approximation(model, method)

    def run(model: Any, y: ArrayInput, u: ArrayInput | None) -> AnyArray:
        return _run("log_likelihood", *prepare(model, y, u, start, 0, method, on_host=True), method)

    return in_groups(run, model, y, u, start, method)


@public_verb
def filter(
    model: Model,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    start: AnyBelief | None = None,
    covariances: bool = True,
) -> Filtered:
    """Estimate the state at each step from the readings up to that step.

    Args:
        model: An `LDS`, a `PLG`, a `Nonlinear` or a `Switching`.
        y: Readings: `(..., T, m)`, `(T,)` for one channel, or a list of `(T_i, m)`. NaN is a missing reading.
        u: Inputs, in the same form.
        method: How to approximate. By default exact for linear models, and `Unscented()` for others.
        start: A belief about the first step. To process a stream in pieces, pass the last result's `belief`.
        covariances: Whether to keep the covariances. Means alone take less memory.

    Returns:
        A `Filtered`: the states `(..., T, n)` with their covariances, the innovations and the likelihood.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.filter(level, [2.0, None]).mean[1, 0]:.2f}")
        1.00
    """
    method = approximation(model, method)
    result = _run("filter", *prepare(model, y, u, start, 0, method, on_host=True), method, covariances)
    fields = {"mean": "estimate", "predicted_mean": "state", "observation_mean": "reading"}
    return without_unknown(result, model, missing_inputs(u), **fields)


@public_verb
def smooth(
    model: Model,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    start: AnyBelief | None = None,
    covariances: bool = True,
) -> Smoothed:
    """Estimate the state at each step, and the missing readings, from all the readings.

    Args:
        model: An `LDS`, a `PLG` or a `Nonlinear`.
        y: Readings: `(..., T, m)`, `(T,)` for one channel, or a list of `(T_i, m)`. NaN is a missing reading.
        u: Inputs, in the same form.
        method: How to approximate. By default exact for linear models, and `Unscented()` for others.
        start: A belief about the first step, such as the `belief` of a filter on the rows before.
        covariances: Whether to keep the covariances. Means alone take less memory.

    Returns:
        The states `(..., T, n)`, with their covariances, and the readings with their gaps filled.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.smooth(level, [1.0, 2.0]).mean[0, 0]:.2f}")
        1.00
    """
    method = approximation(model, method)
    result = _run("smooth", *prepare(model, y, u, start, 0, method, on_host=True), method, covariances)
    return without_unknown(result, model, missing_inputs(u), mean="estimate", observation_mean="reading")


@public_verb
def forecast(
    model: Model,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    steps: int,
    method: Method | None = None,
    start: AnyBelief | None = None,
) -> Forecast:
    """Predict the `steps` observations after the last row of `y`, or after each ragged item's own end.

    Args:
        model: An `LDS`, a `PLG`, a `Nonlinear` or a `Switching`.
        y: Readings: `(..., T, m)`, `(T,)` for one channel, or a list of `(T_i, m)`. NaN is a missing reading.
        u: Inputs, in the same form. They cover `T + steps` rows, as do any `PerStep` arrays.
        steps: How many rows to predict.
        method: How to approximate. By default exact for linear models, and `Unscented()` for others.
        start: A belief about the first step, in place of the model's initial one.

    Returns:
        A `Forecast`, with the mean `(..., steps, m)` and the covariance of the coming readings.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.forecast(level, [2.0], steps=2).variance[1, 0]:.2f}")
        3.50
    """
    steps, method = check_count("steps", steps), approximation(model, method)

    def run(model: Any, y: ArrayInput, u: ArrayInput | None) -> Forecast:
        model, data, belief = prepare(model, y, u, start, steps, method, on_host=True)
        check_room("steps", steps * math.prod(data.y.shape[:-2]) * (data.y.shape[-1] + 2) ** 2)
        return _run("forecast", model, data, belief, method, steps)

    return in_groups(run, model, y, u, start, method)


@public
def sample(
    model: Model,
    key: ArrayInput,
    steps: int,
    u: ArrayInput | None = None,
    *,
    shape: int | tuple[int, ...] = (),
) -> Trajectory:
    """Draw trajectories, independently for each batch element.

    Args:
        model: An `LDS`, a `PLG` or a `Nonlinear`.
        key: A random key.
        steps: The number of steps.
        u: Inputs, `(..., steps, l)`.
        shape: The batch shape. It broadcasts with the batch axes of the model and of `u`.

    Returns:
        A `Trajectory`, with states `(..., steps, n)` and observations `(..., steps, m)`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> jplg.sample(level, jax.random.key(0), 2, shape=5).observations.shape
        (5, 2, 1)
    """
    sizes, steps = check_model(model), check_count("steps", steps)
    check_key(key)
    inputs = read_inputs(u, steps, sizes, model)
    model = given_inputs(model, inputs and inputs.u)
    if not isinstance(model, Nonlinear | Switching) and outline(model).diffuse is not None:
        raise ValueError("A Diffuse() start cannot be sampled. Give the model a finite initial_cov.")
    model = in_precision(model, common_dtype(*jax.tree.leaves((model, inputs))))
    check_room("steps and shape", steps * math.prod(read_shape(shape)) * (model.dim + 8))
    draw = sampling.sample_regimes if isinstance(model, Switching) else sampling.sample
    return draw(model, key, steps, inputs, read_shape(shape))


@public
def sample_posterior(
    model: Model,
    key: ArrayInput,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    shape: int | tuple[int, ...] = (),
) -> Trajectory:
    """Draw whole state paths given the readings, with the missing readings filled in.

    For a `Nonlinear` model the draws are from the Gaussian whose marginals `smooth` gives.

    Args:
        model: An `LDS`, a `PLG` or a `Nonlinear`.
        key: A random key.
        y: Readings: `(..., T, m)`, `(T,)` for one channel, or a list of `(T_i, m)`. NaN is a missing reading.
        u: Inputs, in the same form.
        method: A Gaussian method. By default exact for linear models, and `Unscented()` for others.
        shape: The batch shape. It broadcasts with the batch axes of the model and the data.

    Returns:
        A `Trajectory`, with states `(..., T, n)`, observations `(..., T, m)` and each path's `log_density`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> jplg.sample_posterior(level, jax.random.key(0), [2.0, None], shape=5).states.shape
        (5, 2, 1)
    """
    if isinstance(model, Switching):
        raise TypeError("model must not be a Switching. Use smooth for its posterior moments.")
    method = approximation(model, method)
    if not (engine.scheme_type(model, method).draws or counts.serves(model, method)):
        raise TypeError(
            f"method must be a Gaussian one, got {type(method).__name__}. "
            "For particles, use smooth(..., method=Particles(count, key)).paths."
        )
    check_key(key)
    plain, data, _ = prepare(model, y, u, method=method)
    if may_lack_variances(plain):
        plain, data = variances_as_gaps(plain, data, None)
    result = sampling.sample_posterior(plain, key, to_jax(data), method, read_shape(shape))
    return without_unknown(result, model, missing_inputs(u), states="estimate", observations="reading")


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
        "native" for the forms written for a CPU, "accelerator" for those written for a GPU or TPU, or "scan".

    Example:
        >>> with jplg.using("scan"):
        ...     jplg.which_path()
        'scan'
    """
    if model is not None or y is not None:
        prepare(model, y, u, method=(method := approximation(model, method)))
    return path_on(default_platform()) if isinstance(plan_of(method).rule, Rule | None) else "scan"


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
