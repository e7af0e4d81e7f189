"""Long-term prediction, on arguments that have been read and checked."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import semidefinite_root
from jplg.core.gaussian import Gaussian
from jplg.core.status import Status, first, flag
from jplg.inference.blocks import Blocks
from jplg.inference.data import Data
from jplg.inference.nonlinear.forward import Problem, pose, scheme_of, widened
from jplg.inference.nonlinear.problem import geometry_of
from jplg.inference.nonlinear.running import Batched, run, scan_time, shared
from jplg.inference.nonlinear.simulation import batch_of_draws, simulate
from jplg.inference.results import Expectation, Propagated
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.methods.traced import Function, at_points, prepared, trace_function
from jplg.models.functions import release


@functools.partial(jax.jit, static_argnames="steps")
def propagate(model: Any, steps: int, inputs: Data | None, start: Any, method: Any) -> Propagated:
    if isinstance(method, Particles):
        return _sampled(model, steps, inputs, start, method)
    scheme, geometry = scheme_of(method), geometry_of(model)

    def marginals(problem: Problem) -> tuple[Any, Int[Array, "..."]]:
        def step(state: Any, t: Array, now: Any) -> tuple[Any, Any]:
            return scheme.predict(state, now.transition, None), scheme.moments(state, geometry)

        last, earlier = scan_time(step, widened(problem), problem.series, steps)
        pairs = zip(earlier, scheme.moments(last, geometry), strict=True)
        return [jnp.concatenate([a, b[None]]) for a, b in pairs], last.status

    blank = jnp.zeros((steps, 1), model.initial_mean.dtype)
    data = Data(blank) if inputs is None else Data(blank, inputs.u, status=inputs.status)
    (mean, cov), status = run(marginals, *pose(model, data, start, scheme, senses=False))
    return Propagated(mean, cov, status, None)


def _sampled(model: Any, steps: int, inputs: Data | None, start: Any, method: Particles) -> Propagated:
    """Independent trajectories, along a first batch axis of their own."""
    key, geometry = method.key, geometry_of(model)
    batch = batch_of_draws(model, steps, inputs, start, False, key=Batched(key, 0))
    keys = jax.vmap(lambda key: jax.random.split(key, method.count), out_axes=1)(key.ravel())
    keys = keys.reshape(method.count, *[1] * (len(batch) - key.ndim), *key.shape)
    states, _, status = simulate(model, keys, steps, inputs, (method.count, *batch), start, False)
    weight = jnp.asarray(1 / method.count, states.dtype)
    mean, cov = geometry.moments(jnp.moveaxis(states, -1, 0), weight)
    mean, cov = lanes.from_lanes(mean, 1), lanes.from_lanes(cov, 2)
    error = jnp.sqrt(jnp.diagonal(lax.stop_gradient(cov), 0, -2, -1) / (method.count - 1))
    return Propagated(mean, cov, status.max(0), None, error, jnp.moveaxis(states, 0, -3))


@functools.partial(jax.jit, static_argnames="steps")
def expected_utility(
    model: Any, utility: Any, steps: int, inputs: Data | None, start: Any, method: Any
) -> Expectation:
    found, error = propagate(model, steps, inputs, start, method), None
    rule = None if isinstance(method, Particles) else plan_of(method).rule
    function = shared(trace_alone("utility", release(utility), found.mean, rule, size=1))
    if found.paths is None:
        each, status = _each_step(
            functools.partial(_expect, rule), function, (found.mean, found.cov), found.status
        )
    else:
        draws, status = _each_step(_evaluate, function, (found.paths,), found.status[..., None])
        each, status = draws.mean(-2), status.max(-1)
        error = lax.stop_gradient(draws.sum(-1).std(-1, ddof=1) / method.count**0.5)
    return Expectation(jnp.where(status == 0, each.sum(-1), -jnp.inf), each, status, error)


def trace_alone(name: str, source: Any, like: Array, rule: Any, size: int | None = None) -> Function:
    """Trace a function that takes no inputs, for points like those along the last axis of `like`."""
    source = prepared(source)
    x = jax.ShapeDtypeStruct(like.shape[-1:], like.dtype)
    function = trace_function(name, source, x, None, size, unpack=lambda _: ())
    if rule is None:
        return function
    rule.points(x.shape[0])
    return rule.bind(name, source, function, x, None, lambda _: ())


def _each_step(value: Any, function: Any, arrays: tuple[Array, ...], status: Array) -> tuple[Array, Array]:
    """Apply `value(function, *arrays)` at each step, sparing the trajectories that have failed or do."""

    def scan(problem: Any) -> tuple[Array, Int[Array, "..."]]:
        series, status = problem
        _, values = scan_time(lambda _, t, now: (None, value(*now)), None, series, len(series[1]))
        return values, first(status, flag(~jnp.isfinite(values).all(0), Status.NOT_FINITE))

    batch = arrays[0].shape[:-2]
    series = (function, *(Batched(a, a.ndim - len(batch)) for a in arrays))
    return run(scan, (series, Batched(status, 0)), batch, Blocks.sized(*arrays[0].shape[-2:]))


def _expect(rule: Any, function: Function, mean: Array, cov: Array) -> Array:
    root, valid = semidefinite_root(cov)
    return jnp.where(
        valid, rule.image(function, Gaussian(mean, root, change(cov)), None, False).joint.mean[0], jnp.nan
    )


def _evaluate(function: Function, x: Array) -> Array:
    return at_points(function.call, x[:, None], None)[0, 0]
