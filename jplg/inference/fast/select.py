"""The one place that chooses the path on which a verb runs."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jplg._jax.deferred import Target, deferred
from jplg._jax.placing import default_platform
from jplg._jax.tracing import eager, is_known, varying_alike
from jplg.core.backend import AnyArray, sample_leaves, to_jax
from jplg.core.pytrees import replaced
from jplg.inference import engine
from jplg.inference.arguments import check_model
from jplg.inference.data import Data
from jplg.inference.fast import accelerator
from jplg.inference.fast.native import calling as native
from jplg.inference.fast.native import halves
from jplg.inference.fast.posing import traced
from jplg.inference.fast.switch import chosen, using
from jplg.models.switching import Switching

Readings = Data | tuple[AnyArray | None, AnyArray | None]
"""The data, or for `update` and `predict` one step's y and u."""

_ON_CPU = ("scan", "native", "native steps")

directly = native.directly


def pick(verb: str, model: Any, data: Readings, start: Any, method: Any, platform: str) -> str:
    """The name of the path that a verb takes on a platform."""
    if chosen() == "scan" or isinstance(model, Switching):
        return "scan"
    leaves = sample_leaves(model, data, start)
    if platform == "cpu" and chosen() != "accelerator":
        if verb != "smooth" and halves.serves(model, method, leaves):
            return "native steps"
        return "native" if native.serves(verb, model, start, method, leaves) else "scan"
    if method is not None and not isinstance(data, Data) and data[1] is None:
        return "scan"  # The half of the model that this step does not use may need the inputs.
    resumed = verb == "smooth" and start is not None
    if resumed or any(jax.typeof(a).sharding.mesh.explicit_axes for a in leaves):
        return "scan"
    return accelerator.serves(verb, model, _as_data(model, data), start, method) or "scan"


def run(verb: str, model: Any, data: Readings, start: Any, method: Any, *options: Any) -> Any:
    """Run a verb. Under a trace the platform is not known yet, so the choice waits until compilation."""
    problem = (model, data, start, method)
    known, natively = _is_known(problem), pick(verb, *problem, "cpu") == "native"
    if known and natively:
        return directly(verb, model, data, start, *options)
    data = to_jax(data)
    problem = (model, data, start, method)
    if natively:
        return _natively_where_possible(verb, options, model, data, start)
    if known or verb == "forecast" or pick(verb, *problem, "accelerator") == "scan":
        return scan(verb, *problem, *options)
    return _on_any_platform(verb, options, *problem)


def initial_belief(model: Any, method: Any) -> Any:
    if is_direct("update", model, (None, None), None, method):
        return directly("initial_belief", model, None, None)
    return engine.initial_belief(model, method)


def is_direct(verb: str, *problem: Any) -> bool:
    """Whether the verb runs without compiling anything."""
    return _is_known(problem) and pick(verb, *problem, platform="cpu") == "native"  # type: ignore[misc]


def _is_known(problem: tuple[Any, ...]) -> bool:
    on_cpu = eager() and chosen() != "accelerator" and default_platform() == "cpu"
    return on_cpu and all(map(is_known, sample_leaves(*problem)))


def scan(verb: str, model: Any, data: Readings, start: Any, method: Any, *options: Any) -> Any:
    """A verb as a scan. `options` holds `covariances`, for those that take it."""
    if verb == "smooth":
        return engine.smooth(model, data, *options, method, start)
    path = halves.path if pick(verb, model, data, start, method, "cpu") == "native steps" else engine.plainly
    if isinstance(data, Data):
        return getattr(engine, verb)(model, data, start, *options, method, path)
    return getattr(engine, verb)(model, start, *data[verb == "predict" :], method, path)


def for_target(verb: str, options: tuple[bool, ...], shapes: PyTree, target: Target, *problem: Any) -> PyTree:
    """The result, in the given shapes, of `(model, data, start, method)` inside a deferred call."""
    offered = [(), ("reverse",)] if verb == "log_likelihood" else [()]
    model, data, start, method = problem
    if (
        target.derivatives in offered
        and pick(verb, model, data, start, method, target.platform) not in _ON_CPU
    ):
        found = getattr(accelerator, verb)(model, _as_data(model, data), start, *options, method)
        found = _with_nan(found, model, _as_data(model, data), start, method)
    else:
        found = scan(verb, *problem, *options)
    return _in_shapes(found, shapes)


def _with_nan(found: Any, *problem: Any) -> Any:
    """The accelerator's result, with NaN where it failed."""
    if isinstance(found, tuple):
        return _with_nan(found[0]), found[1]
    if isinstance(found, jax.Array):
        model, data, start, method = problem
        return engine.score(found, engine.nan_of(model, data, start, method, found == -jnp.inf))
    dtype = jax.tree.leaves(found)[0].dtype
    return engine.with_nan(found, jnp.where(found.status == 0, 0, jnp.nan).astype(dtype))


def _in_shapes(found: PyTree, shapes: PyTree) -> PyTree:
    """Paths differ in which covariances they store once for the whole batch."""

    def fitted(array: Array, shape: Any) -> Array:
        array = array[(None,) * (shape.ndim - array.ndim) + (0,) * (array.ndim - shape.ndim)]
        if shared := tuple(axis for axis, size in enumerate(shape.shape) if size == 1 != array.shape[axis]):
            array = jnp.nanmax(array, shared, keepdims=True)  # They are equal, but for those that failed.
        return varying_alike(jnp.broadcast_to(array, shape.shape), shape)

    return jax.tree.map(fitted, found, shapes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _natively_where_possible(verb: str, options: tuple[Any, ...], *problem: Any) -> Any:
    """Neither the scan nor the accelerator's path is traced unless the program turns out to need it."""
    choice, shapes = (
        chosen(),
        jax.eval_shape(lambda: varying_alike(native.traced(verb, options, *problem), problem)),
    )

    def otherwise(target: Target, *problem: Any) -> PyTree:
        with using(choice):
            if verb != "forecast":
                return for_target(verb, options, shapes, target, *problem, None)
            return _in_shapes(scan(verb, *problem, None, *options), shapes)

    return native.deferring(verb, options, problem, shapes, otherwise)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_any_platform(
    verb: str, options: tuple[bool, ...], model: Any, data: Readings, start: Any, method: Any
) -> Any:
    if method is not None:
        # What `f` and `h` close over must become arguments.
        h, f = traced(model, _as_data(model, data).u)
        model = replaced(model, _h=h, _f=f)

    def by_scan(problem: Any) -> PyTree:
        return scan(verb, *problem, *options)

    def by_platform(problem: Any) -> PyTree:
        shapes, choice = jax.eval_shape(by_scan, problem), chosen()

        def later(target: Target, *problem: Any) -> PyTree:
            with using(choice):
                return for_target(verb, options, shapes, target, *problem)

        def elsewhere(problem: Any) -> PyTree:
            return deferred(later, shapes, *problem)

        if choice == "accelerator":
            return elsewhere(problem)
        return lax.platform_dependent(problem, cpu=by_scan, default=elsewhere)

    if verb != "log_likelihood":
        # A root's derivative belongs with the rotation that made it, so the scan then gives the value too.
        by_platform = eqx.filter_custom_jvp(by_platform)  # type: ignore[assignment]
        by_platform.def_jvp(functools.partial(eqx.filter_jvp, by_scan))  # type: ignore[attr-defined]
    return by_platform((model, data, start, method))


def _as_data(model: Any, data: Readings) -> Data:
    if isinstance(data, Data):
        return data
    y, u = data
    y = jnp.zeros(check_model(model).channels or 1, jax.tree.leaves(model)[-1].dtype) if y is None else y
    return Data(y[..., None, :], None if u is None else u[..., None, :])
