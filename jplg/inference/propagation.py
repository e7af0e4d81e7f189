"""Pushing uncertainty through a function, once or for many steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.programs import JUMP, jumps, refusing_derivative
from jplg._jax.vanishing import change
from jplg.core import lanes, random
from jplg.core.checks import (
    ArrayInput,
    check_count,
    check_covariance,
    check_finite,
    common_dtype,
    full_precision,
)
from jplg.core.factored import ORDER, factor_frozen, semidefinite_root
from jplg.core.gaussian import Gaussian, Noise
from jplg.core.geometry import Geometry
from jplg.core.precision import public
from jplg.core.status import Status, first, flag, nan_where, or_worst, plus_nan
from jplg.inference import engine, passes
from jplg.inference.arguments import (
    approximation,
    check_belief,
    check_model,
    check_plain,
    in_precision,
    read_method,
    refuse_switching,
)
from jplg.inference.batch import Batched, Cost, Outcome, batch_of, batched, nan_for, run, shared, widen
from jplg.inference.belief import Belief
from jplg.inference.data import Data, is_ragged, read_inputs
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.results import Expectation, Propagated, Transformed
from jplg.inference.sampling import batch_of_draws, draw_paths
from jplg.inference.scan import once, scan
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import not_finite
from jplg.inference.schemes.conditional import Conditional, approximate, cholesky, no_noise, noise_at
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.laws import flattened, geometry_of, laws_of, watched
from jplg.inference.schemes.switching import Mixture
from jplg.inference.weighted_beliefs import SwitchingBelief
from jplg.methods.base import Method
from jplg.methods.ensemble import Ensemble
from jplg.methods.extended import Extended
from jplg.methods.laplace import Laplace
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.methods.sigma import Unscented
from jplg.methods.traced import Function, at_points, prepared, trace_function
from jplg.models import Model
from jplg.models.fields import check_fields, read_fields
from jplg.models.functions import check_signature, hold, release
from jplg.models.switching import Switching

_AXES = {"mean": "n", "cov": "nn"}


@public
def moments(
    function: Callable, mean: ArrayInput, cov: ArrayInput, *, method: Method | None = None
) -> Transformed:
    """The mean and covariance of `function(x)` for x ~ N(mean, cov), and Cov[x, function(x)].

    Args:
        function: Takes one vector and gives another. A `GP`'s own uncertainty is included.
        mean: `(..., n)`. Leading axes are batch axes.
        cov: `(..., n, n)`, possibly singular.
        method: How to integrate. By default, `Unscented()`.

    Returns:
        A `Transformed`, with `mean` `(..., e)`, `cov` `(..., e, e)` and `cross_cov` `(..., n, e)`.

    Example:
        >>> square = jplg.moments(lambda x: x**2, 1.0, 0.5, method=jplg.GaussHermite(3))
        >>> print(f"{square.mean[0]:.2f} {square.cov[0, 0]:.2f}")
        1.50 2.50
    """
    check_signature("function", function, "x")
    function, method = hold(function), _integrating("moments", method)
    if mean is None or cov is None:
        raise TypeError(f"{'mean' if mean is None else 'cov'} must hold real numbers, got None.")
    dtype = common_dtype(mean, cov, *jax.tree.leaves(function))
    fields = read_fields(_AXES, {"mean": mean, "cov": cov})
    check_fields(_AXES, fields)
    check_finite("mean", fields["mean"])
    check_covariance("cov", fields["cov"])
    return _transformed(*in_precision((function, fields["mean"], fields["cov"]), dtype), method)


@public
def propagate(
    model: Model,
    steps: int,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    start: Belief | SwitchingBelief | None = None,
) -> Propagated:
    """The distribution of the first state and of the `steps` after it, with nothing observed.

    Args:
        model: A `Nonlinear` model, which needs no `h`; an `LDS`; or a `Switching`.
        steps: How many times to apply the dynamics.
        u: Inputs, `(..., steps, l)`.
        method: A Gaussian method gives marginals. `Particles(count, key)` draws `count` independent
            trajectories, each keeping one function from a `GP`. By default, `Unscented()`.
        start: A Gaussian belief about the first state, in place of the model's initial one.

    Returns:
        A `Propagated`, with `mean` `(..., steps + 1, n)` and `cov`.

    Example:
        >>> walk = jplg.Nonlinear(f=lambda x, u: x, Q=0.5, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.propagate(walk, 4).cov[-1, 0, 0]:.2f}")
        3.00
    """
    return _propagate(*_prepare(model, steps, u, start, method))


@public
def expected_utility(
    model: Model,
    utility: Callable,
    steps: int,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    start: Belief | None = None,
) -> Expectation:
    """The expected sum of `utility(x)` over the `steps + 1` states that `propagate` gives.

    It can be differentiated by the model, the inputs and whatever `utility` closes over.

    Args:
        model: A `Nonlinear` model, which needs no `h`, or an `LDS`.
        utility: A function from one state, `(n,)`, to a scalar.
        steps: How many times to apply the dynamics.
        u: Inputs, `(..., steps, l)`.
        method: How to propagate, and to integrate `utility`. By default, `Unscented()`.
        start: A Gaussian belief about the first state, in place of the model's initial one.

    Returns:
        An `Expectation`, with the sum as `value`.

    Example:
        >>> walk = jplg.Nonlinear(f=lambda x, u: x, Q=0.5, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.expected_utility(walk, lambda x: -x @ x, 2).value:.2f}")
        -4.50
    """
    check_signature("utility", utility, "x")
    refuse_switching(model, "expected_utility")
    model, *rest = _prepare(model, steps, u, start, _integrating("expected_utility", method))
    return _expected_utility(model, in_precision(hold(utility), common_dtype(*jax.tree.leaves(model))), *rest)


def _integrating(what: str, method: Any) -> Method:
    if isinstance(method, Ensemble | Laplace):
        raise TypeError(f"{what} needs a Gaussian method or Particles, got {type(method).__name__}.")
    return read_method(method) or Unscented()


def _prepare(model: Any, steps: Any, u: Any, start: Any, method: Any) -> tuple[Any, ...]:
    method = (
        approximation(model, method) if isinstance(model, Switching) else read_method(method) or Unscented()
    )
    sizes, steps = check_model(model), check_count("steps", steps)
    if isinstance(method, Particles):
        check_plain(model, "Particles")
    if isinstance(method, Particles) and method.count < 2:
        raise ValueError(f"A standard error needs a count of at least 2, got {method.count}.")
    if is_ragged(u) and len({len(item) for item in u}) > 1:
        raise ValueError(f"Each item of u must have {steps} rows, one for each step; got a ragged list.")
    if start is not None:
        check_belief("start", start, model, None)
    inputs = read_inputs(u, steps, sizes, (model, start))
    model, start = in_precision((model, start), common_dtype(*jax.tree.leaves((model, inputs, start))))
    return model, steps, inputs, start, method


class _Stateless(NamedTuple):
    status: Any


@functools.partial(jax.jit, static_argnames="steps")
@full_precision
def _propagate(model: Any, steps: int, inputs: Data | None, start: Any, method: Any) -> Propagated:
    if isinstance(method, Particles):
        return _sampled(engine.scheme_of(model, method)[1], steps, inputs, start, method)
    scheme: Any
    scheme, model = engine.scheme_of(model, None if engine.is_linear(model, method) else method)
    linear, dtype = isinstance(scheme, Kalman), common_dtype(*jax.tree.leaves(model))
    blank = jnp.full((steps, scheme.m if linear else 1), jnp.nan, dtype)
    data = Data(blank) if inputs is None else Data(blank, inputs.u, status=inputs.status)

    def marginal(state: Any, laws: Any) -> dict[str, Array]:
        found = dict(zip(("mean", "cov"), scheme.moments(state, laws), strict=True))
        return found | (
            {"probability": jax.nn.softmax(state.log_probability, 0)} if isinstance(state, Mixture) else {}
        )

    def step(state: Any, now: Series) -> tuple[Any, ...]:
        after = scheme.score(state, now)[0] if linear else scheme.predict(state, now.laws)
        return after, None, marginal(state, now.laws)

    def marginals(problem: Problem) -> Outcome:
        found = scan(step, scheme.first(problem), problem.series)
        last = marginal(found.state, jax.tree.map(lambda a: a[-1], problem.series.laws))
        return jax.tree.map(
            lambda a, b: jnp.concatenate([a, b[None]]), found.outputs, last
        ), found.state.status

    problem, batch, cost = scheme.pose(model, data, start, senses=linear)
    found, status = run(marginals, problem, batch, cost)
    found = passes.with_nan(found, nan_for(status, problem, scheme.exact_order))
    return Propagated(found["mean"], found["cov"], status, None, probability=found.get("probability"))


def _sampled(model: Any, steps: int, inputs: Data | None, start: Any, method: Particles) -> Propagated:
    """Independent trajectories, along a first batch axis of their own."""
    key, geometry = method.key, geometry_of(model)
    batch = batch_of_draws(model, steps, inputs, start, False, key=Batched(key, 0))
    keys = jax.vmap(lambda key: jax.random.split(key, method.count), out_axes=1)(key.ravel())
    keys = keys.reshape(method.count, *[1] * (len(batch) - key.ndim), *key.shape)
    states, _, status = draw_paths(model, keys, steps, inputs, (method.count, *batch), start, False)
    span = Window(
        steps, None if inputs is None else batched(inputs.u, 2), getattr(start, "step", None), senses=False
    )
    if method.gradient != "pathwise" and watched(laws_of(model, span)[0].transition)[1]:
        states = refusing_derivative(states, JUMP)
    weight = jnp.asarray(1 / method.count, states.dtype)
    mean, cov = geometry.moments(jnp.moveaxis(states, -1, 0), weight)
    mean, cov = lanes.from_lanes(mean, 1), lanes.from_lanes(cov, 2)
    error = jnp.sqrt(jnp.diagonal(lax.stop_gradient(cov), 0, -2, -1) / (method.count - 1))
    return Propagated(mean, cov, status.max(0), None, error, jnp.moveaxis(states, 0, -3))


@functools.partial(jax.jit, static_argnames="steps")
@full_precision
def _expected_utility(
    model: Any, utility: Any, steps: int, inputs: Data | None, start: Any, method: Any
) -> Expectation:
    found, error = _propagate(model, steps, inputs, start, method), None
    rule = None if isinstance(method, Particles) else plan_of(method).rule
    geometry = geometry_of(model)
    function = trace_alone(
        "utility", release(utility), found.mean, None if geometry.rotations else rule, size=1
    )
    if rule is not None and geometry.rotations:
        call, *shapes = charts.charted(
            function.call, geometry, model.dim, found.mean[(0,) * (found.mean.ndim - 1)], None, False
        )
        function = rule.bind("utility", None, Function(call), shapes[0], shapes[1], None)
    function = shared(function)
    if found.paths is None:
        each, status = _each_step(
            functools.partial(_expect, rule, geometry), function, (found.mean, found.cov), found.status
        )
    else:
        draws, status = _each_step(_evaluate, function, (found.paths,), found.status[..., None])
        draws = _watched(draws, function, method)
        each, status = draws.mean(-2), status.max(-1)
        error = lax.stop_gradient(draws.sum(-1).std(-1, ddof=1) / method.count**0.5)
    nan = nan_where(status != 0, [(found.mean, 2), *((a.array, a.core) for a in jax.tree.leaves(function))])
    return Expectation(
        or_worst(each.sum(-1), nan, -jnp.inf), plus_nan(each, nan), status, plus_nan(error, nan)
    )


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

    def step(state: _Stateless, now: Any) -> tuple[Any, ...]:
        found = value(*now)
        return _Stateless(first(state.status, flag(~jnp.isfinite(found), Status.NOT_FINITE))), None, found

    def values(problem: Problem) -> Outcome:
        found = scan(step, widen(problem.start, problem), problem.series)
        return found.outputs, found.state.status

    batch = arrays[0].shape[:-2]
    series: Any = (function, *(Batched(a, a.ndim - len(batch)) for a in arrays))
    return run(values, Problem(series, _Stateless(Batched(status, 0))), batch, Cost(*arrays[0].shape[-2:]))


def _expect(rule: Any, geometry: Geometry, function: Function, mean: Array, cov: Array) -> Array:
    root, valid = semidefinite_root(cov)
    anchor, x = charts.split(geometry, Gaussian(mean, root, change(cov)))
    inputs = None if anchor is None else (None, (anchor, anchor))
    return jnp.where(valid, rule.image(function, x, inputs, False).joint.mean[0], jnp.nan)


def _evaluate(function: Function, x: Array) -> Array:
    return at_points(function.call, x[:, None], None)[0, 0]


@jax.jit
@full_precision
def _transformed(function: Any, mean: Array, cov: Array, method: Any) -> Transformed:
    n, rule = mean.shape[-1], None if isinstance(method, Particles) else plan_of(method).rule
    traced = trace_alone("function", release(function), mean, rule)
    spread, valid = factor_frozen(cov)
    x = (Batched(mean, 1), Batched(spread.root, 2), Batched(spread.slack, 2))
    normal = None
    if rule is None:
        draws = jax.vmap(lambda key: random.normal(key, (n, method.count), mean.dtype))(method.key.ravel())
        normal = Batched(draws.reshape(*method.key.shape, n, method.count), 2)
    varying = (
        () if traced.noise_cov is None else (flattened(traced.noise_cov, mean[(0,) * (mean.ndim - 1)], None),)
    )
    inputs = (shared((dataclasses.replace(traced, noise_cov=None), varying)), x, normal, Batched(valid, 0))
    batch = batch_of({"mean": x[0], "cov": x[1], "the key": normal})

    def only(inputs: Any) -> Outcome:
        start = widen(_Stateless(flag(~inputs[-1], Status.INVALID_MODEL)), inputs)
        state, found = once(functools.partial(_moments, rule), start, inputs)
        return widen(found, inputs), state.status

    found, status = run(
        only, inputs, batch, Cost(1, n + traced.call.size, method.count if rule is None else rule.points(n))
    )
    nan = nan_for(status, inputs, ORDER if isinstance(rule, Extended) else 2)
    found = found if rule else _watched(found, traced, method)
    return Transformed(*(plus_nan(a, nan) for a in found), status=status)  # type: ignore[misc]


def _watched(values: Any, function: Function, method: Particles) -> Any:
    """Averages over draws have no derivative across a function's jump."""
    if method.gradient == "pathwise" or not jumps(function.call)[0]:
        return values
    return jax.tree.map(lambda a: refusing_derivative(a, JUMP), values)


def _moments(rule: Any, state: _Stateless, inputs: Any) -> tuple[_Stateless, Any]:
    parts, (mean, root, slack), normal, valid = inputs
    function, varying = jax.tree.map(lambda a: a[0], parts)
    x, e = Gaussian(widen(mean, (mean, root)), root, slack), function.call.size
    law = Conditional(function, None, no_noise(e, root), varying)
    if rule is None:
        found, status = _sampled_moments(law, x, normal)
        return _Stateless(first(state.status, status)), found
    image, noise = approximate(law, rule, x, True)
    joint, status = image.joint.cov, first(state.status, jnp.asarray(image.status))
    cov = joint[:e, :e] + noise.cov
    if image.deficit is not None:
        cov = cov - lanes.outer(image.deficit, image.deficit)
        status = first(status, flag(~semidefinite_root(cov)[1], Status.INDEFINITE))
    found = (image.joint.mean[:e], cov, joint[e:, :e], image.slope)
    return _Stateless(status), jax.tree.map(lambda a: jnp.where(valid, a, jnp.nan), found)


def _sampled_moments(law: Conditional, x: Gaussian, normal: Array) -> tuple[Any, Int[Array, "..."]]:
    function: Function = law.function
    points = x.mean[:, None] + lanes.matmul(cholesky(Noise(x.root, x.slack)), normal)
    values, (noise, status) = at_points(function.call, points, None), noise_at(law, points)
    e, weight = len(values), jnp.asarray(1 / points.shape[1], points.dtype)
    mean, cov = Geometry().moments(lanes.join([values, points], 0), weight)
    status = first(not_finite(values), status)
    return (mean[:e], cov[:e, :e] + noise.cov.mean(2), cov[e:, :e], None), status
