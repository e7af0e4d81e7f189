"""The verbs, on arguments that have been read and checked. Every result is built here, from named arrays.

A `method` of None is the Kalman filter. An online step's data have one row.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jplg.core.backend import to_jax
from jplg.core.checks import broadcast_batches, full_precision
from jplg.core.pytrees import assembled
from jplg.inference import counts, linear, passes, posing, window
from jplg.inference.backends.choose import is_direct
from jplg.inference.batch import Batched, batch_of, nan_for
from jplg.inference.buckets import padded, padding, without_padding
from jplg.inference.data import Data
from jplg.inference.posing import Arrays
from jplg.inference.problem import Window
from jplg.inference.results import Filtered, Forecast, Smoothed
from jplg.inference.schemes.base import Report, Scheme
from jplg.inference.schemes.ensemble import EnsembleFilter
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.laplace import LaplaceFilter
from jplg.inference.schemes.laws import geometry_of
from jplg.inference.schemes.particles import ParticleFilter
from jplg.inference.schemes.switching import SwitchingFilter
from jplg.methods.ensemble import Ensemble
from jplg.methods.laplace import Laplace
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.models.batches import batch_shape, has_batched_functions, with_batch
from jplg.models.markers import values
from jplg.models.state_space import LinearModel, StateSpace
from jplg.models.switching import Switching

_RESULTS: dict[str, Any] = {"filter": Filtered, "smooth": Smoothed, "forecast": Forecast}
_BATCH_CORES = {"y": 2, "u": 2, "lengths": 0, "status": 0, "ends": 0}


def run(
    verb: str, model: Any, data: Data, start: Any, method: Any, option: Any = None, pads: bool = False
) -> Any:
    """What a public verb returns.

    Args:
        option: For `filter` and `smooth`, whether to keep the covariances. For `forecast`, its steps.
        pads: Whether the data may be padded to a standard length, so that fewer programs are compiled.
    """
    if method is None and is_direct(model, data, start):
        operands = posing.of_known_model(model)
        if verb != "smooth" or not operands.readout:
            lengths = None if data.lengths is None else to_jax(data.lengths)
            data, start = jax.tree.map(np.asarray, (data, start))
            return _result(verb, linear.run(verb, operands, data, start, option, None), lengths, None)
    extra = padding(verb, model, data, method) if pads else 0
    return without_padding(
        _compiled(verb, model, to_jax(padded(data, extra)), start, method, option), data, extra
    )


@functools.partial(jax.jit, static_argnums=(0, 5))
@full_precision
def _compiled(verb: str, model: Any, data: Data, start: Any, method: Any, option: Any) -> Any:
    if has_batched_functions(model):
        found = _for_each_model(verb, model, data, start, method, option)
    elif not is_linear(model, method):
        found = _approximately(verb, model, data, start, method, option)
    elif (operands := posing.of_model(model)).readout and verb == "smooth":
        found = linear.smooth_skyline(model.state_space(), data, start, option, plan_of(method).gate)
    else:
        found = linear.run(verb, operands, data, start, option, plan_of(method).gate)
    return _result(verb, found, data.lengths, method)


def scheme_type(model: Any, method: Any) -> Any:
    """The class of the scheme that runs a method on a model, which says what they support together."""
    if isinstance(model, Switching):
        return SwitchingFilter
    if isinstance(method, Particles | Ensemble):
        return ParticleFilter if isinstance(method, Particles) else EnsembleFilter
    if isinstance(model, LinearModel | StateSpace):
        return Kalman
    return LaplaceFilter if isinstance(method, Laplace) else GaussianFilter


def is_linear(model: Any, method: Any) -> bool:
    """Whether the Kalman filter runs, with a gate or without."""
    return scheme_type(model, method) is Kalman


def scheme_of(model: Any, method: Any, smooths: bool = False) -> tuple[Scheme, Any]:
    """That scheme, and the model in the form that it reads."""
    kind, plan = scheme_type(model, method), plan_of(method)
    if kind is Kalman:
        space = model if isinstance(model, StateSpace) else model.state_space()
        return Kalman(space.channels, values(space.H).shape[-1], space.correlated, plan.gate), space
    if kind is SwitchingFilter:
        return kind(GaussianFilter(plan, model.geometry), model), model
    model = model.to_lds() if isinstance(model, LinearModel) else model
    return kind(
        plan._replace(smooths=smooths) if kind is GaussianFilter else method, geometry_of(model)
    ), model


def _approximately(verb: str, model: Any, data: Data, start: Any, method: Any, option: Any) -> Arrays:
    """As `linear.run`, by the scan of any other scheme."""
    if verb in ("log_likelihood", "smooth") and start is None and counts.serves(model, method):
        return counts.run(verb, model, data, method, option)
    scheme: Any
    scheme, model = scheme_of(model, method, smooths=verb == "smooth")
    ahead = option if verb == "forecast" else 0
    if verb == "initial_belief":
        laws, state, _ = scheme.prepare(
            model, Window(1, None, jnp.int32(0), senses=False, advances=False), None
        )
        whole = jax.tree.map(lambda leaf: leaf.broadcast(batch_of({"the model": (laws, state)})), state)
        found, nan = {"state": whole}, nan_for(whole.status, state)
    else:
        rows = window.with_gap(data, ahead, data.u) if ahead else data
        problem, batch, cost = scheme.pose(
            model, rows, start, senses=verb != "predict", advances=verb not in ("read", "update")
        )
        if verb == "log_likelihood" and data.ends is not None:
            problem = problem._replace(lengths=Batched(data.ends, 0))
        found, nan = passes.run_pass(verb, scheme, (problem, batch, cost), ahead)
    if (state := found.pop("state", None)) is not None:
        found["belief"] = belief_of(
            scheme, model, state, *passes.progress(verb, data, start), found.pop("report", None)
        )
    found = passes.with_nan({name: a for name, a in found.items() if option or not name.endswith("cov")}, nan)
    return passes.determined(posing.without(found, "belief")) if ahead else found


def _for_each_model(verb: str, model: Any, data: Data, start: Any, method: Any, option: Any) -> Arrays:
    """A scheme traces one function for its whole batch, so a batch of functions goes through `vmap`."""
    own = {name: a for name in _BATCH_CORES if (a := getattr(data, name)) is not None}
    shapes = {name: a.shape[: a.ndim - _BATCH_CORES[name]] for name, a in own.items()}
    shapes |= {"the model": batch_shape(model), "start": () if start is None else start.status.shape}
    batch = broadcast_batches(shapes)

    def one(model: Any, own: Arrays, start: Any) -> Arrays:
        return _approximately(verb, model, dataclasses.replace(data, **own), start, method, option)

    own = {name: jnp.broadcast_to(a, batch + a.shape[len(shapes[name]) :]) for name, a in own.items()}
    mapped = functools.reduce(lambda function, _: jax.vmap(function), batch, one)
    return mapped(with_batch(model, batch), own, None if start is None else start.broadcast(batch))


def belief_of(
    scheme: Scheme, model: Any, state: Any, step: Any, observed: Any, report: Report | None = None
) -> Any:
    step, observed = (
        Batched(a, 0).broadcast(state.status.shape) for a in (jnp.int32(step), jnp.asarray(observed))
    )
    return scheme.belief(model, state, step, observed, report or Report())


def _result(verb: str, found: Arrays, lengths: Any, method: Any) -> Any:
    if verb == "update":
        return found["belief"], found["log_likelihood"]
    if verb == "read":
        return found["observation_mean"][..., 0, :], found["observation_cov"][..., 0, :, :]
    if verb not in _RESULTS:
        return found["log_likelihood" if verb == "log_likelihood" else "belief"]
    if verb == "forecast":
        found = found | {"mean": found["observation_mean"], "cov": found["observation_cov"]}
    if "last_move" in found:
        found = found | {"converged": plan_of(method).settled(found["last_move"]) & (found["status"] == 0)}
    kind = _RESULTS[verb]
    return assembled(kind, **{field: found.get(name) for field, name in _fields(kind)} | {"lengths": lengths})


@functools.cache
def _fields(kind: Any) -> list[tuple[str, str]]:
    """Each field of a result, with the name of its array. The fields for covariances are private."""
    return [(field.name, field.name.lstrip("_")) for field in dataclasses.fields(kind)]


def initial_belief(model: Any, method: Any = None) -> Any:
    return run("initial_belief", model, Data(np.empty((0, 0), np.float32)), None, method)


def online(verb: str, model: Any, belief: Any, y: Any, u: Any, method: Any = None) -> Any:
    """An "update" on one step's readings; or, if all are NaN, a "predict" or a "read" of their moments."""
    data = Data(y[..., None, :], None if u is None else u[..., None, :])
    return run(verb, model, data, belief, method, verb == "read" or None)
