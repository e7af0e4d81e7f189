"""The public online steps, for control loops and streams."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg._jax.tracing import concrete
from jplg.core.backend import AnyArray, to_jax
from jplg.core.checks import ArrayInput, cast, check_count, check_covariance, check_room, common_dtype
from jplg.core.factored import factor_frozen
from jplg.core.matrices import check_shapes, read_array, read_arrays
from jplg.core.precision import public, public_verb
from jplg.core.pytrees import replaced
from jplg.core.status import first
from jplg.inference import engine, lagged
from jplg.inference.arguments import (
    approximation,
    check_belief,
    check_model,
    check_step,
    in_precision,
    read_row,
    step_precision,
    takes_input,
)
from jplg.inference.belief import read_age, select_beliefs
from jplg.inference.data import Data, check_presence
from jplg.inference.innovations import Innovation, compared
from jplg.inference.missing import may_lack_variances, variances_as_gaps
from jplg.inference.schemes.laws import sensor_geometry_of
from jplg.inference.weighted_beliefs import AnyBelief
from jplg.methods.base import Method
from jplg.models import Model
from jplg.models.lds import LDS, is_plain
from jplg.models.markers import Diagonal, with_finite_variances, with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.regression import given_row
from jplg.models.state_space import Prefactored
from jplg.models.switching import regimes_of, with_regimes
from jplg.models.with_density import ready_made


@public
def initial_belief(
    model: Model,
    mean: ArrayInput | None = None,
    cov: ArrayInput | None = None,
    lag: int = 0,
    *,
    method: Method | None = None,
) -> AnyBelief:
    """The belief about the state at the first observation, before it is read.

    Args:
        model: An `LDS`, a `PLG`, a `Nonlinear` or a `Switching`.
        mean: `(..., n)`, in place of the model's. For a PLG it is the predictive state.
        cov: `(..., n, n)`, likewise.
        lag: How many earlier steps to remember, for late readings and for `belief.past`.
        method: The method that the later steps will use.

    Returns:
        A `Belief`; or a `ParticleBelief`, an `EnsembleBelief` or a `SwitchingBelief`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.initial_belief(level, mean=20.0, cov=0.5).mean[0]:.1f}")
        20.0
    """
    model = given_row(model, None)
    channels = check_model(model).channels or 1
    method, lag = approximation(model, method), check_count("lag", lag, 0)
    if lag and not engine.scheme_type(model, method).lags:
        raise ValueError(
            "lag is not offered with Switching, Ensemble or Laplace. "
            "Keep the readings, and filter or smooth them with start= an earlier belief."
        )
    check_room("lag", lag * (2 * model.dim + channels) ** 2)
    given = {name: a for name, a in {"initial_mean": mean, "initial_cov": cov}.items() if a is not None}
    dtype = common_dtype(*jax.tree.leaves(model), *(getattr(a, "variances", a) for a in given.values()))
    if given and isinstance(model, LDS | Nonlinear):
        sizes = {"n": model.dim, "d": getattr(model, "freedom", model.dim)}
        variances = {"cov": cov} if isinstance(cov, Diagonal) else {}
        arrays = read_arrays(sizes, mean=(mean, "n"), cov=(None if variances else cov, "dd")) | variances
        model, given = replaced(model, **{f"initial_{name}": a for name, a in arrays.items()}), {}
        check_model(model)
    belief = engine.initial_belief(in_precision(model, dtype), method)
    belief = belief.replace(mean=mean, cov=cov) if given else belief
    return lagged.remembering(belief, lag, channels) if lag else belief


@public_verb
def update(
    model: Model,
    belief: AnyBelief,
    y_t: ArrayInput,
    u_t: ArrayInput | None = None,
    R: ArrayInput | None = None,
    age: ArrayInput = 0,
    on_failure: str = "status",
    *,
    method: Method | None = None,
    report: bool = False,
) -> tuple[AnyBelief, Float[AnyArray, "..."]] | tuple[AnyBelief, Float[AnyArray, "..."], Innovation]:
    """Condition a belief on one step's readings.

    A second update for one step is another reading, with noise of its own; only the first shares noise with
    the process.

    Args:
        model: An `LDS`, a `PLG`, a `Nonlinear` or a `Switching`. Each sensor may have a model of its own.
        belief: From `initial_belief`, `predict`, `update` or `filter`.
        y_t: `(..., m)`, with NaN for a missing reading.
        u_t: `(..., l)`, the input at the readings' step. It is needed only with feed-through, so a
            controller can choose it afterwards.
        R: `(..., m, m)`, the covariance of these readings' noise, in place of the model's.
        age: How many steps ago the readings were taken: at most the belief's `lag`. It may be traced.
        on_failure: With "status", a bad sample fails the belief. With "skip" the belief comes back as it was,
            and only the log density of `-inf` reports the sample.
        method: How to approximate. By default exact for linear models, and `Unscented()` for others.
        report: Whether to return what `innovation` gives too.

    Returns:
        The belief, and the log density `(...,)` of the readings given all that came before. With `report`,
        their `Innovation` too.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> belief, _ = jplg.update(level, jplg.initial_belief(level), 4.0, R=3)
        >>> print(f"{belief.mean[0]:.1f}")
        1.0
    """
    step = _read_step(model, belief, y_t, u_t, R, age, _is_strict(on_failure), method)
    if belief.lag:
        after, score = lagged.update(
            step.model, step.belief, *to_jax((step.y, step.u)), step.age, step.method
        )
    else:
        after, score = engine.online("update", step.model, step.belief, step.y, step.u, step.method)
    after = after if on_failure == "status" else _unless_failed(after, step.before)
    return (after, score, _innovation(step)) if report else (after, score)


@public
def innovation(
    model: Model,
    belief: AnyBelief,
    y_t: ArrayInput,
    u_t: ArrayInput | None = None,
    R: ArrayInput | None = None,
    age: ArrayInput = 0,
    *,
    method: Method | None = None,
) -> Innovation:
    """Compare readings with a belief's prediction of them, without using them.

    Batch axes broadcast, and each belief is predicted once. So with `tracks[:, None]` for the belief, it
    scores every detection against every track.

    Args:
        model: As for `update`.
        belief: The belief before these readings.
        y_t: `(..., m)`, with NaN for a missing reading.
        u_t: `(..., l)`, if the readings depend on it.
        R: `(..., m, m)`, in place of the model's.
        age: How many steps ago the readings were taken.
        method: How to approximate.

    Returns:
        An `Innovation`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=3)
        >>> tracks = jplg.initial_belief(level, mean=[[0], [10]])
        >>> print(jplg.innovation(level, tracks[:, None], [[2.0], [12.0]]).nis.round(3))
        [[ 1. 36.]
         [16.  1.]]
    """
    return _innovation(_read_step(model, belief, y_t, u_t, R, age, True, method))


class _Step(NamedTuple):
    """The arguments of an update. `belief` is `before`, with any failure that they have shown."""

    model: Any
    before: Any
    belief: Any
    y: AnyArray
    u: AnyArray | None
    age: Array | None
    method: Any


def _read_step(
    model: Any, belief: Any, y_t: Any, u_t: Any, R: Any, age: Any, strict: bool, method: Any
) -> _Step:
    model = given_row(model, u_t)
    sizes, method = check_model(model), approximation(model, method)
    if u_t is not None or takes_input(model, "feeds_through"):
        check_presence(u_t, sizes.inputs)
    check_belief("belief", belief, model, method)
    if R is not None:
        model = with_regimes(
            model, (_with_noise(a, R, belief, sizes.channels, strict) for a in regimes_of(model))
        )
        sizes = sizes._replace(channels=model.channels) if isinstance(model, Nonlinear) else sizes
    model, before, u, dtype = _prepare(model, method, belief, u_t, sizes.inputs, y_t, strict)
    y, belief = cast(read_row("y_t", y_t, sizes.channels, True, strict), dtype), before
    if strict and (density := ready_made(model)):
        density.check_readings(y)
    if may_lack_variances(model if R is None else regimes_of(model)[0]) or not concrete(R):
        model, y, belief = _variances_as_gaps(model, y, belief, strict)
    if isinstance(age, int) and age == 0:
        return _Step(model, before, belief, y, u, None, method)
    age, status = read_age(age, belief, strict=strict)
    return _Step(
        model, before, dataclasses.replace(belief.broadcast(status.shape), status=status), y, u, age, method
    )


def _innovation(step: _Step) -> Innovation:
    belief = step.belief
    if belief.lag and step.age is not None:
        if getattr(belief, "_observed", None) is not None:
            raise ValueError(
                "With correlated noises, as a PLG has, a late reading has no innovation to report."
            )
        belief = belief.past(step.age)
    unread = np.full(step.y.shape[-1], np.nan, step.y.dtype)
    moments = engine.online("read", step.model, belief, unread, step.u, step.method)
    return compared(*to_jax((step.y, *moments)), sensor_geometry_of(step.model))


def _is_strict(on_failure: str) -> bool:
    if on_failure not in ("status", "skip"):
        raise ValueError(f'on_failure must be "status" or "skip", got {on_failure!r}.')
    return on_failure == "status"


@public_verb
def predict(
    model: Model,
    belief: AnyBelief,
    u_t: ArrayInput | None = None,
    *,
    dt: ArrayInput | None = None,
    on_failure: str = "status",
    method: Method | None = None,
) -> AnyBelief:
    """Advance a belief by one step.

    Args:
        model: An `LDS`, a `PLG`, a `Nonlinear` or a `Switching`.
        belief: From `initial_belief`, `update`, `predict` or `filter`.
        u_t: `(..., l)`, the input during the step.
        dt: `(...,)`, the step's length, for a model from `discretize(f=...)`. It may be traced.
        on_failure: With "status", a bad input fails the belief. With "skip" the belief comes back as it was,
            and only its `step`, which has not advanced, reports the input.
        method: How to approximate. By default exact for linear models, and `Unscented()` for others.

    Returns:
        The belief about the next step, before its readings.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.predict(level, jplg.initial_belief(level)).cov[0, 0]:.1f}")
        2.0
    """
    faulty: Any
    strict, faulty = _is_strict(on_failure), False
    if dt is not None:
        if any(getattr(regime, "dt", None) is None for regime in regimes_of(model)):
            raise TypeError(
                "dt needs a model from discretize(f=...). For a linear drift, pass discretize(dt, A=...) as "
                "this step's model; dt may be traced there."
            )
        dt = read_array("dt", dt, 0, common_dtype(dt, *jax.tree.leaves(model)))
        if not strict:  # A model with such a step would be refused.
            faulty = ~((dt >= 0) & (dt < np.inf))
            dt = jnp.where(faulty, 0, dt)
        model = with_regimes(model, (replaced(regime, dt=dt) for regime in regimes_of(model)))
    model = given_row(model, None)
    sizes, method = check_model(model), approximation(model, method)
    if u_t is not None or takes_input(model, "drives"):
        check_presence(u_t, sizes.inputs)
    check_belief("belief", belief, model, method)
    model, belief, u, dtype = _prepare(model, method, belief, u_t, sizes.inputs, strict=strict)
    unread = np.full(sizes.channels or 1, np.nan, dtype)
    if belief.lag:
        after = lagged.predict(model, belief, *to_jax((unread, u)), method)
    else:
        after = engine.online("predict", model, belief, unread, u, method)
    return after if strict else _unless_failed(after, belief, faulty)


def _prefactored(model: Any, method: Method | None, lag: int) -> Any:
    """With its known noises factored now, and not at each call of a compiled step."""
    if isinstance(model, Nonlinear):
        known = {name: a for name in "QR" if eqx.is_array(a := getattr(model, name)) and concrete(a)}
        return replaced(model, _factors={name: factor_frozen(with_time(a, 2)) for name, a in known.items()})
    if (is_plain(model) and not lag) or not engine.is_linear(model, method) or not concrete(model):
        return model
    space = model.state_space()
    return Prefactored(dataclasses.replace(space, initial=space.initial.frozen(), noise=space.noise.frozen()))


def _prepare(
    model: Any, method: Any, belief: Any, u_t: Any, inputs: int | None, y_t: Any = None, strict: bool = True
) -> tuple[Any, ...]:
    check_step(belief, model)
    dtype = step_precision(model, belief, y_t, u_t)
    u = None if u_t is None else cast(read_row("u_t", u_t, inputs, False, strict), dtype)
    model = in_precision(model, dtype)
    if not concrete(belief):
        with jax.ensure_compile_time_eval():
            model = _prefactored(model, method, belief.lag)
    return model, in_precision(belief, dtype), u, dtype


def _with_noise(model: Any, R: ArrayInput, belief: Any, channels: int | None, strict: bool) -> Any:
    if not isinstance(model, LDS | Nonlinear):
        raise TypeError(
            f"R needs an LDS or a Nonlinear: a {type(model).__name__} has no R of its own to replace."
        )
    if belief.lag and getattr(model, "cross_cov", None) is not None:
        raise ValueError("With both cross_cov and a lag, give the model a PerStep R in place of R here.")
    if not isinstance(R, Diagonal):
        R = read_array("R", R, 2, common_dtype(R, *jax.tree.leaves(model)))
    rows = {} if channels is None else {"m": channels - len(sensor_geometry_of(model).rotations)}
    check_shapes({"R": "mm"}, {"R": R.shape}, rows)
    if strict and not isinstance(R, Diagonal):
        check_covariance("R", with_finite_variances(R))
    return replaced(model, R=R)


def _variances_as_gaps(model: Any, y: Any, belief: Any, strict: bool) -> tuple[Any, Any, Any]:
    """The regimes have one R, and so the same gaps."""
    found = [variances_as_gaps(a, Data(y[..., None, :]), belief, strict=strict) for a in regimes_of(model)]
    model, data = with_regimes(model, (regime for regime, _ in found)), found[0][1]
    if data.status is not None:
        belief = belief.broadcast(data.status.shape)
        belief = dataclasses.replace(belief, status=first(belief.status, data.status))
    return model, data.y[..., 0, :], belief


@jax.jit
def _unless_failed(after: Any, before: Any, faulty: Any = False) -> Any:
    """The earlier belief may lack the counts that a method reports."""
    reports = {"rejected": jnp.zeros_like, "converged": jnp.ones_like}
    blanks = {
        name: jax.tree.map(like, getattr(after, name))
        for name, like in reports.items()
        if hasattr(after, name)
    }
    return select_beliefs(
        (after.status == 0) & ~jnp.asarray(faulty),
        after,
        replaced(before.broadcast(after.status.shape), **blanks),
    )
