"""The two ways into the kernel: at once on known arrays, and from a compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jplg._jax.deferred import Target, deferred
from jplg._jax.tracing import is_known
from jplg._native import library
from jplg.core.backend import once_per_model
from jplg.core.checks import readable
from jplg.core.native import usable
from jplg.inference import window
from jplg.inference.fast.native import gradient, online, operands, verbs
from jplg.models.lds import is_plain
from jplg.models.state_space import LinearModel

_VERBS: dict[str, Callable[..., Any]] = {
    "log_likelihood": verbs.log_likelihood,
    "filter": verbs.filter,
    "smooth": verbs.smooth,
    "forecast": verbs.forecast,
    "initial_belief": online.initial_belief,
    "update": online.update,
    "predict": online.predict,
}


def serves(verb: str, model: Any, start: Any, method: Any, leaves: list[Any]) -> bool:
    """Whether the problem is a Kalman filter's, on arrays of known sizes that lie on one device."""
    if method is not None or not isinstance(model, LinearModel) or (start is not None and start.lag):
        return False
    if verb == "smooth" and start is not None and (start._diffuse is not None or not is_plain(model)):
        return False
    return all(map(_is_whole, leaves)) and library.load() is not None


def _is_whole(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return True
    if is_known(array):
        return readable(array)
    kind = jax.typeof(array)
    mesh = kind.sharding.mesh
    spread = mesh.explicit_axes or (mesh.size > 1 and not mesh.manual_axes)
    return not spread and all(isinstance(size, int) for size in kind.shape)


def directly(verb: str, model: Any, data: Any, start: Any, *options: Any) -> PyTree:
    """No program is compiled, so the first call and a new length cost no more than any other."""
    if verb == "smooth" and _known(model).readout is not None:
        return _smooth_skyline(model, data, *options)
    return _VERBS[verb](np, _known(model), *jax.tree.map(np.asarray, (data, start)), *options)


@once_per_model
def _known(model: Any) -> operands.Operands:
    if is_plain(model):
        found = operands.of_model(jax.tree.map(np.asarray, model))
    else:
        found = operands.of_space(jax.tree.map(np.asarray, model.state_space()))
    laws, start, readout = found[:3]
    if "R" in laws and laws["R"].shape[-1] > verbs.FEW_SENSORS:
        variances = np.diagonal(laws["R"], axis1=-2, axis2=-1)[..., None]
        if np.count_nonzero(variances) == np.count_nonzero(laws["R"]):
            laws = {name: array for name, array in laws.items() if name != "R"} | {
                "R_variances": variances.copy()
            }
    return operands.Operands(laws, start, readout, found.correlated, found.steps)


def traced(verb: str, options: tuple[Any, ...], model: Any, data: Any, start: Any) -> PyTree:
    """The verb as a foreign call, which has no derivatives."""
    found = operands.of_model(model)
    if verb == "smooth" and found.readout is not None:
        return _smooth_skyline(model, data, *options)
    return _VERBS[verb](jnp, found, data, start, *options)


@functools.partial(jax.jit, static_argnums=2)
def _smooth_skyline(model: Any, data: Any, covariances: bool) -> PyTree:
    def smooth(space: Any, data: Any) -> PyTree:
        return verbs.smooth(jnp, operands.of_space(space), data, None, covariances)

    return window.smooth_skyline(smooth, model.state_space(), data)


def deferring(
    verb: str,
    options: tuple[Any, ...],
    problem: tuple[Any, ...],
    shapes: PyTree,
    otherwise: Callable[..., Any],
) -> PyTree:
    """The verb under a trace.

    Args:
        verb: Its name.
        options: Its last arguments.
        problem: The model, the data and the belief to start from.
        shapes: Its result's.
        otherwise: `otherwise(target, *problem)` gives the result where the kernel cannot.
    """
    if verb == "log_likelihood":
        return gradient.log_likelihood(problem, usable, otherwise)

    def later(target: Target, *problem: Any) -> PyTree:
        served = usable(target) and not target.derivatives
        return traced(verb, options, *problem) if served else otherwise(target, *problem)

    # A root's derivative belongs with the rotation that made it, so the scan then gives the value too.
    call = eqx.filter_custom_jvp(lambda problem: deferred(later, shapes, *problem))
    by_scan = functools.partial(otherwise, Target("cpu").under("forward"))
    call.def_jvp(functools.partial(eqx.filter_jvp, lambda problem: by_scan(*problem)))
    return call(problem)
