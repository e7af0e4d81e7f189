"""A model's transition and sensor, as conditionals that a scan in lanes can run."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jplg._jax.programs import JUMP, jumps, refusing_derivative
from jplg._jax.tracing import Traced, trace
from jplg.core import random
from jplg.core.checks import shaped
from jplg.core.factored import factor, factor_frozen
from jplg.core.gaussian import Noise
from jplg.core.geometry import Geometry
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag
from jplg.inference.batch import Batched, shared
from jplg.inference.problem import Window
from jplg.inference.schemes.charts import charted
from jplg.inference.schemes.conditional import Conditional, Deviations, Laws
from jplg.methods.base import Rule
from jplg.methods.traced import Function, prepared, trace_function
from jplg.models.batches import has_batched_functions
from jplg.models.flow import FlowNoise
from jplg.models.functions import NonAdditive, release
from jplg.models.markers import Diagonal, Diffuse, PerStep, dense, values, with_time
from jplg.models.nonlinear import Nonlinear, check_sensors
from jplg.models.switching import regimes_of
from jplg.models.with_density import ready_made

Posed = tuple[Conditional, Int[Array, "..."]]
"""A conditional of `Batched` arrays with a time axis, and any failure found in the model."""


def laws_of(
    model: Any,
    window: Window,
    rule: Rule | None = None,
    keys: Array | None = None,
    density: bool = False,
    diagonal: bool = False,
    draws: bool = False,
) -> tuple[Any, Int[Array, "..."]]:
    """The `Laws` of a `Nonlinear` or an `LDS`, and any failure found in it.

    Args:
        model: The model.
        window: The steps.
        rule: The method that the functions are for, if it is Gaussian.
        keys: A key for each trajectory, if uncertain functions are to be drawn whole.
        density: Whether the sensor needs the model's `log_density`.
        diagonal: Whether `Diagonal` noises may become `Deviations`.
        draws: Whether readings will be drawn.
    """
    if has_batched_functions(model):
        raise ValueError(
            "The arrays inside this model's functions have batch axes, which only log_likelihood, filter, "
            "smooth, forecast, update and predict take. Index one model, as in models[0], or use jax.vmap."
        )
    if isinstance(model, Nonlinear) and isinstance(model.initial_cov, Diffuse):
        raise ValueError(
            "Only method=Laplace() can start a Nonlinear model from Diffuse(). "
            "Otherwise give initial_cov an array."
        )
    if isinstance(model, Nonlinear):
        plain = {"Q": model.dt is None and _plain(release(model._f)), "R": _plain(model.h)}
        model = replaced(
            model, **{name: dense(getattr(model, name)) for name in "QR" if not (diagonal and plain[name])}
        )
    elif not diagonal:
        model = model.to_lds()
    none = (None, jnp.int32(Status.OK))
    if not (window.advances or window.senses):  # Only the batch shape is wanted.
        noises = [a for a in (model.Q, model.R) if a is not None and not callable(a)]
        noises = [
            with_time(a.variances, 1)[..., None] if isinstance(a, Diagonal) else with_time(a, 2)
            for a in noises
        ]
        lengths = [] if getattr(model, "dt", None) is None else [Batched(with_time(model.dt, 0), 1)]
        return Laws([Batched(a, 3) for a in noises] + lengths, None), none[1]
    transition, moving = _transition(model, window, rule, keys) if window.advances else none
    sensor, sensing = _sensor(model, window, rule, keys, density) if window.senses else none
    if draws and sensor is not None and getattr(model, "log_density", None) is not None:
        sensor = dataclasses.replace(sensor, sampler=shared(_trace_sampler(model, sensor)))
    return Laws(transition, sensor), first(moving, sensing)


def _plain(function: Any) -> bool:
    """Whether all its noise is added to it, and comes from the model's covariance."""
    return not (
        isinstance(function, NonAdditive) or hasattr(function, "noise_cov") or hasattr(function, "prepare")
    )


def first_draws(model: Any, key: Array, count: int) -> tuple[Array, Int[Array, "..."]]:
    """Draws of the first state, one to a column, with batch axes first."""
    mean, size = model.initial_mean, model.initial_cov.shape[-1]
    normal = jax.vmap(lambda key: random.normal(jax.random.fold_in(key, 0), (size, count), mean.dtype))(
        key.ravel()
    ).reshape(*key.shape, size, count)
    steps, valid = coloured(model.initial_cov, normal)
    x = geometry_of(model).plus_last(mean[..., None, :], steps.mT).mT
    return x, flag(~(valid & jnp.isfinite(mean).all(-1)), Status.INVALID_MODEL)


def coloured(cov: Any, normal: Array) -> tuple[Array, Array]:
    """Columns of standard normals given this covariance, and whether it is valid."""
    if isinstance(cov, Diagonal):
        roots, valid = deviations(cov.variances)
        return roots[..., None] * normal, valid
    spread, valid = factor(cov)
    return spread.root @ normal, valid


def deviations(variances: Any) -> tuple[Array, Array]:
    """Their roots, with a derivative of zero at zero; and whether they are valid."""
    positive = variances > 0
    valid = ((variances >= 0) & jnp.isfinite(variances)).all(-1)
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, variances, 1)), 0), valid


def geometry_of(model: Any) -> Geometry:
    """The geometry of a model's states."""
    return model.geometry if isinstance(model, Nonlinear) else Geometry()


def sensor_geometry_of(model: Any) -> Geometry:
    """That of its readings."""
    model = regimes_of(model)[0]
    return model.sensor_geometry if isinstance(model, Nonlinear) else Geometry()


def watched(law: Any, wholly: bool = False) -> tuple[Any, bool]:
    """A law that refuses a derivative that draws cannot give, and whether its functions jump with the state.

    That is a derivative by an array that places a jump, or if `wholly` by any array of the functions.
    """
    found = False

    def watch(function: Any) -> Any:
        nonlocal found
        if not isinstance(function, Traced):
            return function
        jumping, placing = jumps(function)
        found |= jumping
        constants = [
            Batched(refusing_derivative(a.array, JUMP), a.core) if wholly or i in placing else a
            for i, a in enumerate(function.constants)
        ]
        return dataclasses.replace(function, constants=constants)

    return jax.tree.map(watch, law, is_leaf=lambda node: isinstance(node, Traced)), found


def _transition(model: Any, window: Window, rule: Rule | None, keys: Array | None) -> Posed:
    if not isinstance(model, Nonlinear):
        return _linear(window, model.A, model.B, model.state_offset, model.Q)
    if model.dt is not None:
        return _continuous(model, window, rule)
    return _nonlinear(model, window, rule, keys, "f", model.dim, f", as the model has {model.dim} state(s)")


def _sensor(model: Any, window: Window, rule: Rule | None, keys: Array | None, density: bool) -> Posed:
    if not isinstance(model, Nonlinear):
        return _linear(window, model.H, model.D, model.observation_offset, model.R)
    if model.h is None:
        raise TypeError("model must have h and R to give readings, but it was built without them.")
    size = window.channels and window.channels + (window.anchors is not None) * len(
        model.observation_rotations
    )
    reason = "" if size is None else f", as {'y' if model.channels is None else 'R'} has {size} channel(s)"
    law, status = _nonlinear(model, window, rule, keys, "h", size, reason)
    if density and model.log_density is not None:
        law = dataclasses.replace(law, log_density=shared(_trace_density(model, law)))
    if density and ready_made(model):
        law = dataclasses.replace(law, moments=shared(_trace_moments(model, law)))
    return law, status


def _nonlinear(
    model: Nonlinear, window: Window, rule: Rule | None, keys: Any, name: str, size: int | None, reason: str
) -> Posed:
    noise, geometry = ("Q", model.geometry) if name == "f" else ("R", model.sensor_geometry)
    source, cov = (prepared(model.f), model.Q) if name == "f" else (prepared(model.h), model.sensor_noise)
    n, dtype = model.dim, model.initial_mean.dtype
    additive = not isinstance(source, NonAdditive)
    x = jax.ShapeDtypeStruct((n if additive else n + values(cov).shape[-1],), dtype)
    inputs: Any = (window.u, None)
    if keys is not None and callable(getattr(source, "draw", None)):
        arrays, rest = _draw_functions(source, keys, name)
        inputs = (inputs[0], arrays)
        function = trace_function(
            name, lambda x, i: eqx.combine(i[1], rest)(x, i[0]), x, _row(inputs), size, reason
        )
    else:
        call = source if additive else lambda z, u: source(z[:n], u, z[n:])
        function = trace_function(name, call, x, _row(inputs), size, reason, _only_u)
    check_sensors(geometry, function.call.size)
    function = dataclasses.replace(function, domain=model.geometry, range=geometry)
    rows, varying, unanchored = function.call.size - len(geometry.rotations), [], None
    if function.noise_cov is not None and geometry.rotations:
        raise TypeError(
            f"With rotations in its value, {name} cannot have an uncertainty of its own, as a GP has."
        )
    if name == "h" and window.anchors is not None:
        plain, inputs, source = function.call, (*inputs, window.anchors), None
        unanchored = shared(
            Function(trace(name, lambda x, i: plain(x, i[:2]), x, _row(inputs)), range=geometry)
        )
        steps = trace(
            name, lambda x, i: Geometry((), geometry.rotations).minus(plain(x, i[:2]), i[2]), x, _row(inputs)
        )
        function = dataclasses.replace(function, call=steps, range=geometry.local)
    if callable(cov):
        varying.append(
            trace(noise, lambda x, i: shaped(noise, cov(x, i[0]), (rows, rows), dtype), x, _row(inputs))
        )
    fixed, status = _noise(
        jnp.zeros((rows, rows), dtype) if callable(cov) else cov, window, (model._factors or {}).get(noise)
    )
    law = Conditional(function, inputs, fixed, tuple(varying), unanchored=unanchored, additive=additive)
    return _for_rule(law, name, source, rule, x), status


def _continuous(model: Nonlinear, window: Window, rule: Rule | None) -> Posed:
    """The step's length and the noise's density come as inputs, since they may vary in time and batch."""
    if callable(getattr(model.drift, "noise_cov", None)):
        raise TypeError(
            "A drift cannot have an uncertainty of its own, as a GP has. Use its mean, or discrete time."
        )
    size, dtype, Q = model.freedom, model.initial_mean.dtype, model.Q
    dt = window.rows(with_time(model.dt, 0), 0)
    density = None if callable(Q) else window.rows(with_time(Q, 2), 2)
    x, inputs = jax.ShapeDtypeStruct((model.dim,), dtype), (window.u, (dt, density))

    def noise(x: Array, inputs: Any) -> Array:
        u, (dt, density) = inputs
        return FlowNoise(model.flow(dt), Q if density is None else density)(x, u)

    function = trace_function("f", lambda x, i: model.flow(i[1][0])(x, i[0]), x, _row(inputs), model.dim)
    function = dataclasses.replace(function, domain=model.geometry, range=model.geometry)
    fixed, varying = _noise(jnp.zeros((size, size), dtype), window)[0], trace("Q", noise, x, _row(inputs))
    status = first(window.overrun(model.steps), flag(~(dt.array >= 0).all(-1), Status.INVALID_MODEL))
    status = status if density is None else first(status, _noise(Q, window)[1])
    return _for_rule(Conditional(function, inputs, fixed, (varying,)), "f", None, rule, x), status


def _for_rule(law: Conditional, name: str, source: Any, rule: Rule | None, x: Any) -> Conditional:
    """The law with what a Gaussian method needs of it, and with its functions as `Batched` arrays."""
    function, inputs, geometry = law.function, _row(law.inputs), law.function.domain
    if rule is not None and not geometry.rotations:
        rule.points(x.shape[0])
        function = rule.bind(name, source, function, x, inputs, _only_u)
    own = [] if function.noise_cov is None else [function.noise_cov]
    varying = [flattened(part, x, inputs) for part in (*own, *law.varying)]
    if rule is not None and geometry.rotations:
        dim = x.shape[0] - (0 if law.additive else law.noise.root.array.shape[-1])
        varying = [charted(part, geometry, dim, x, inputs, False, rule)[0] for part in varying]
        law = dataclasses.replace(
            law, unanchored=shared(Function(function.call)) if name == "f" else law.unanchored
        )
        call, x, inputs = charted(function.call, geometry, dim, x, inputs, name == "f", rule)
        rule.points(x.shape[0])
        function = Function(call, domain=geometry.local, range=function.range.local)
        function = rule.bind(name, None, function, x, inputs, _only_u)
    function = dataclasses.replace(function, noise_cov=None)
    return dataclasses.replace(law, function=shared(function), varying=shared(tuple(varying)))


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


def _trace_moments(model: Any, law: Conditional) -> Traced:
    """The readings' mean and covariance in one vector, from the state's mean and from (inputs, its cov)."""

    def moments(x: Array, given: Any) -> Array:
        (u, _), cov = given
        H = jax.jacfwd(model.h.signal)(x, u)
        mean, cov = model.density._moments(model.h.signal(x, u), H @ cov @ H.T)
        return jnp.concatenate([mean, cov.ravel()])

    x, cov = (jax.ShapeDtypeStruct((model.dim,) * rank, model.initial_mean.dtype) for rank in (1, 2))
    return trace("moments", moments, x, (_row(law.inputs), cov))


def _trace_sampler(model: Any, law: Conditional) -> Traced:
    """A draw of the readings, from the state and from (inputs, normals). Each normal seeds its channel."""
    if ready_made(model) is None:
        raise ValueError(
            "Readings cannot be drawn from a log_density of your own. Use with_density with Poisson(), "
            "Bernoulli(), NegativeBinomial() or StudentT(); or for Gaussian readings about h, draw from a "
            "model without the log_density."
        )

    def drawn(x: Array, given: Any) -> Array:
        (u, _), normals = given
        seeds = lax.bitcast_convert_type(lax.stop_gradient(normals).astype(jnp.float32), jnp.uint32)
        signal = model.h.signal(x, u)
        density = jax.tree.map(lambda a: jnp.broadcast_to(a, signal.shape), model.density)
        return jax.vmap(lambda one, seed, s: one.draw(jax.random.key(seed), s))(density, seeds, signal)

    x, normals = (jax.ShapeDtypeStruct((size,), model.initial_mean.dtype) for size in (model.dim, law.size))
    return trace("draw", drawn, x, (_row(law.inputs), normals))


def _linear(window: Window, matrix: Any, drive: Any, offset: Any, cov: Any) -> Posed:
    """An affine function, whose arrays come as inputs since they may vary in time and across the batch."""
    fields = ((matrix, 2), (drive, 2), (offset, 1))
    inputs = (window.u, [None if a is None else window.rows(with_time(a, core), core) for a, core in fields])

    def affine(x: Array, inputs: Any) -> Array:
        u, (matrix, drive, offset) = inputs
        return (
            (matrix * x).sum(1)
            + (0 if drive is None else (drive * u).sum(1))
            + (0 if offset is None else offset)
        )

    x = jax.ShapeDtypeStruct(values(matrix).shape[-1:], values(matrix).dtype)
    noise, status = _noise(cov, window)
    status = first(status, *(window.overrun(_steps(a, core)) for a, core in fields))
    return Conditional(shared(trace_function("model", affine, x, _row(inputs), None)), inputs, noise), status


def _noise(cov: Any, window: Window, known: Any = None) -> tuple[Any, Int[Array, "..."]]:
    if isinstance(cov, Diagonal):
        overrun = window.overrun(_steps(cov.variances, 1))
        roots, valid = deviations(window.rows(with_time(cov.variances, 1), 1).array)
        return Deviations(Batched(roots, 2)), first(flag(~valid.all(-1), Status.INVALID_MODEL), overrun)
    overrun = window.overrun(_steps(cov, 2))
    factored, valid = known or factor_frozen(window.rows(with_time(cov, 2), 2).array)
    parts: Any = (Batched(factored.root, 3), Batched(factored.slack, 3))
    return Noise(*parts), first(flag(~valid.all(-1), Status.INVALID_MODEL), overrun)


def _steps(field: Any, core: int) -> Any:
    return field.array.shape[-core - 1] if isinstance(field, PerStep) else None
