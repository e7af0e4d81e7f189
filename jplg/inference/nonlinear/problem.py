"""A model's transition and sensor, as conditionals that a scan in lanes can run."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jplg.core.factored import factor_frozen
from jplg.core.gaussian import Noise
from jplg.core.geometry import Geometry
from jplg.core.status import Status, first, flag
from jplg.inference.batching import align
from jplg.inference.nonlinear.conditional import Conditional
from jplg.inference.nonlinear.running import Batched, batched, shared
from jplg.methods.base import Rule
from jplg.methods.traced import Traced, prepared, shaped, trace, trace_function
from jplg.models.functions import NonAdditive
from jplg.models.markers import PerStep, values, with_time
from jplg.models.nonlinear import Nonlinear, check_angles


class Window(NamedTuple):
    """The steps that a verb covers.

    Attributes:
        steps: How many.
        u: The inputs at each.
        first: The first step's number, if it is not zero.
        rule: The method that the functions are for, if it is Gaussian.
        keys: A key for each trajectory, if uncertain functions are to be drawn whole.
    """

    steps: int
    u: Array | None
    first: Int[Array, "..."] | None = None
    rule: Rule | None = None
    keys: Array | None = None


Posed = tuple[Conditional, Int[Array, "..."]]
"""A conditional of `Batched` arrays with a time axis, and any failure found in the model."""


def without_inputs(*laws: Conditional | None) -> list[Conditional]:
    """What the model alone contributes to the batch shape."""
    return [dataclasses.replace(law, inputs=law.inputs[1]) for law in laws if law is not None]


def geometry_of(model: Any) -> Geometry:
    """The geometry of a model's states."""
    return Geometry(model.state_angles if isinstance(model, Nonlinear) else ())


def transition(model: Any, window: Window) -> Posed:
    """The law of the next state."""
    if not isinstance(model, Nonlinear):
        return _linear(window, model.A, model.B, model.state_offset, model.Q)
    law, status = _nonlinear(model, window, "f", "Q", model.dim, f", as the model has {model.dim} state(s)")
    return _with_range(law, model.state_angles), status


def sensor(model: Any, window: Window, channels: int | None, density: bool = False) -> Posed:
    """The law of the readings, with the model's `log_density` if `density`."""
    if not isinstance(model, Nonlinear):
        return _linear(window, model.H, model.D, model.observation_offset, model.R)
    if model.h is None:
        raise TypeError("model must have h and R to give readings, but it was built without them.")
    reason = f", as {'y' if model.channels is None else 'R'} has {channels} channel(s)" * (
        channels is not None
    )
    law, status = _nonlinear(model, window, "h", "R", channels, reason)
    check_angles("observation_angles", model.observation_angles, law.size)
    if density and model.log_density is not None:
        law = dataclasses.replace(law, log_density=shared(_trace_density(model, law)))
    return _with_range(law, model.observation_angles), status


def _with_range(law: Conditional, angles: tuple[int, ...]) -> Conditional:
    return dataclasses.replace(law, function=dataclasses.replace(law.function, range=Geometry(angles)))


def _nonlinear(
    model: Nonlinear, window: Window, name: str, noise: str, size: int | None, reason: str
) -> Posed:
    source, cov, n, dtype = getattr(model, name), getattr(model, noise), model.dim, model.initial_mean.dtype
    source = prepared(source)
    additive = not isinstance(source, NonAdditive)
    x = jax.ShapeDtypeStruct((n if additive else n + values(cov).shape[-1],), dtype)
    inputs: Any = (batched(window.u, 2), None)
    if window.keys is not None and callable(getattr(source, "draw", None)):
        arrays, rest = _draw_functions(source, window.keys, name)
        inputs = (inputs[0], arrays)
        function = trace_function(
            name, lambda x, i: eqx.combine(i[1], rest)(x, i[0]), x, _row(inputs), size, reason
        )
    else:
        call = source if additive else lambda z, u: source(z[:n], u, z[n:])
        function = trace_function(name, call, x, _row(inputs), size, reason, _only_u)
    if window.rule is not None:
        window.rule.points(x.shape[0])
        function = window.rule.bind(name, source, function, x, _row(inputs), _only_u)
    size, varying = function.call.size, [] if function.noise_cov is None else [function.noise_cov]
    if callable(cov):
        varying.append(
            trace(noise, lambda x, i: shaped(noise, cov(x, i[0]), (size, size), dtype), x, _row(inputs))
        )
        cov = jnp.zeros((size, size), dtype)
    parts = tuple(flattened(part, x, _row(inputs)) for part in varying)
    function = dataclasses.replace(function, noise_cov=None, domain=Geometry(model.state_angles))
    fixed, status = _noise(cov, window)
    return Conditional(shared(function), inputs, fixed, shared(parts), additive=additive), status


def flattened(cov: Traced, x: Any, inputs: PyTree) -> Traced:
    """A covariance function with a vector for its value, which is what rules integrate."""
    return trace("noise_cov", lambda *args: cov(*args).ravel(), x, inputs)


def _only_u(inputs: Any) -> tuple[Any]:
    return (inputs[0],)


def _row(inputs: PyTree) -> PyTree:
    """The shapes of one trajectory's inputs at one step."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.array.shape[len(leaf.batch) + 1 :], leaf.array.dtype), inputs
    )


def _draw_functions(source: Any, keys: Array, name: str) -> tuple[PyTree, PyTree]:
    """One whole function for each key: its arrays, and the rest."""
    drawn = eqx.filter_vmap(lambda key: source.draw(jax.random.fold_in(key, ord(name))))(keys.ravel())
    arrays, rest = eqx.partition(drawn, eqx.is_array)
    return jax.tree.map(lambda a: Batched(a.reshape(*keys.shape, 1, *a.shape[1:]), a.ndim), arrays), rest


def _trace_density(model: Nonlinear, law: Conditional) -> Traced:
    """The log density of the readings that are not NaN, as a function of the state and of (inputs, y)."""
    dtype, m = model.initial_mean.dtype, law.size

    def density(x: Array, given: Any) -> Array:
        (u, _), y = given
        seen = ~jnp.isnan(y)
        # A missing reading is replaced by a typical one, which keeps the derivatives of its term finite.
        typical = lax.stop_gradient(model.h(x, u)) if law.additive else 1
        value = jnp.asarray(model.log_density(jnp.where(seen, y, typical).astype(dtype), x, u))
        if value.shape == ():
            return jnp.where(seen.all(), value, jnp.where(seen.any(), jnp.nan, 0)).astype(dtype)
        return jnp.where(seen, shaped("log_density", value, (m,), dtype, " or a scalar"), 0).sum()

    x, y = (jax.ShapeDtypeStruct((size,), dtype) for size in (model.dim, m))
    return trace("log_density", density, x, (_row(law.inputs), y))


def _linear(window: Window, matrix: Any, drive: Any, offset: Any, cov: Any) -> Posed:
    """An affine function, whose arrays come as inputs since they may vary in time and across the batch."""
    parts = [
        None if a is None else _rows(a, core, window) for a, core in ((matrix, 2), (drive, 2), (offset, 1))
    ]
    inputs = (batched(window.u, 2), parts)

    def affine(x: Array, inputs: Any) -> Array:
        u, (matrix, drive, offset) = inputs
        return (
            (matrix * x).sum(1)
            + (0 if drive is None else (drive * u).sum(1))
            + (0 if offset is None else offset)
        )

    x = jax.ShapeDtypeStruct(values(matrix).shape[-1:], values(matrix).dtype)
    noise, status = _noise(cov, window)
    status = first(status, *(_ran_out(a, core, window) for a, core in ((matrix, 2), (drive, 2), (offset, 1))))
    return Conditional(shared(trace_function("model", affine, x, _row(inputs), None)), inputs, noise), status


def _noise(cov: Any, window: Window) -> tuple[Noise, Int[Array, "..."]]:
    factored, valid = factor_frozen(_rows(cov, 2, window).array)
    status = first(flag(~valid.all(-1), Status.INVALID_MODEL), _ran_out(cov, 2, window))
    return Noise(Batched(factored.root, 3), Batched(factored.slack, 3)), status  # type: ignore[arg-type]


def _rows(field: Any, core: int, window: Window) -> Batched:
    """A model's array with a time axis: the window's rows if it is `PerStep`, or else one."""
    array, steps = with_time(field, core), window.steps
    given = array.shape[-core - 1]
    if not isinstance(field, PerStep) or given == steps:
        return Batched(array, core + 1)
    if window.first is None or given < steps:
        raise ValueError(
            f"The model's PerStep arrays must have {steps} steps, one for each row in time; got {given}."
        )
    lead = np.broadcast_shapes(array.shape[: -core - 1], window.first.shape)
    index = (window.first[..., None] + jnp.arange(steps)).reshape(*window.first.shape, steps, *[1] * core)
    array, index = align(array, core + 1, lead), align(index, core + 1, lead)
    rows = jnp.take_along_axis(array, index, -core - 1, mode="clip")
    return Batched(rows, core + 1)


def _ran_out(field: Any, core: int, window: Window) -> Int[Array, "..."]:
    if not isinstance(field, PerStep) or window.first is None or field.array.shape[-core - 1] == window.steps:
        return jnp.int32(Status.OK)
    return flag(window.first + window.steps > field.array.shape[-core - 1], Status.INVALID_MODEL)
