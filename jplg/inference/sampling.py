"""Drawing trajectories, on arguments that have been read and checked."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jplg._jax.compiling import quick_jit
from jplg._jax.vanishing import change
from jplg.core import lanes, random, rounding
from jplg.core.backend import join
from jplg.core.checks import broadcast_batches, full_precision
from jplg.core.factored import ORDER, factor
from jplg.core.gaussian import Noise
from jplg.core.status import Status, first, flag, plus_nan
from jplg.inference import counts, engine, linear, passes, posing, window
from jplg.inference.backends.choose import linear_pass
from jplg.inference.batch import Batched, Cost, Outcome, batch_of, batched, nan_for, run, widen
from jplg.inference.data import Data
from jplg.inference.engine import scheme_of
from jplg.inference.posing import Arrays
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.results import Trajectory
from jplg.inference.scan import scan
from jplg.inference.schemes.base import not_finite
from jplg.inference.schemes.conditional import cholesky, draw
from jplg.inference.schemes.laws import coloured, deviations, geometry_of, laws_of
from jplg.inference.schemes.system import System, first_cov, joint_noise
from jplg.methods.extended import Extended
from jplg.methods.options import plan_of
from jplg.models.markers import with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import StateSpace
from jplg.models.switching import Switching

_MORE_DRAWS = "For several draws of each, give shape an axis for them first, as in shape=(draws, 1)."


class _Point(NamedTuple):
    x: Any
    status: Any


@functools.partial(jax.jit, static_argnames=("steps", "shape"))
@full_precision
def sample(
    model: Any, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    """Draw trajectories. `inputs.y` is ignored, and diffuse states start at their mean."""
    u, lengths = (None, None) if inputs is None else (inputs.u, inputs.lengths)
    if isinstance(model, Nonlinear):
        batch = batch_of_draws(model, steps, inputs, None, True, shape=Batched(jnp.zeros(shape), 0))
        key = random.typed(key)
        states, readings, status = draw_paths(
            model, jax.random.split(key, batch), steps, inputs, batch, None, True
        )
        return Trajectory(states[..., :-1, :], readings, status, lengths)
    space = model.state_space()
    if space.readout is None:
        return Trajectory(*_draw_linear(space, key, steps, inputs, shape), lengths)
    (wide, places), delay = window.windowed(space), window.delay(space.readout.skyline)
    inputs = None if inputs is None else dataclasses.replace(inputs, u=window.extend(u, delay, 0))
    states, readings, status = _draw_linear(wide, key, steps + delay, inputs, shape)
    states = states[..., delay:, places] - window.later_actions(space, u)
    return Trajectory(states, readings[..., :steps, :], status, lengths)


@quick_jit
@full_precision
def sample_posterior(
    model: Any, key: PRNGKeyArray, data: Data, method: Any, shape: tuple[int, ...]
) -> Trajectory:
    """A nonlinear model's draws are those of the linear model that its smoother ends with."""
    gate = plan_of(method).gate

    def of_linear(model: Any, data: Data) -> Arrays:
        arrays = posing.posed(posing.of_model(model), data, None)
        return _posterior_draws(arrays if gate is None else linear.gated(arrays, gate)[0], key, shape)

    if counts.serves(model, method):
        (key, other), arrays = jax.random.split(key), counts.approximating(model, data, method.iterations)[0]
        found = _posterior_draws(arrays, key, shape)
        drawn = model.density.draw(other, lax.stop_gradient(counts.signal_of(arrays, found["mean"])))
        y = jnp.broadcast_to(data.y, drawn.shape)
        found["observation_mean"] = jnp.where(jnp.isnan(y) | jnp.isnan(drawn), drawn, y)
    elif not engine.is_linear(model, method):
        scheme, model = engine.scheme_of(model, method, smooths=True)
        posed, nan = passes.run_pass("linearise", scheme, scheme.pose(model, data, None))
        found = _posterior_draws(posed["linear"], key, shape)
        found["mean"] += posed["shift"]
        spaces = model.geometry, model.sensor_geometry
        for name, geometry, anchors in zip(
            ("mean", "observation_mean"), spaces, posed["anchors"], strict=True
        ):
            points = found[name] if anchors is None else geometry.plus_last(anchors, found[name])
            found[name] = lanes.from_lanes(geometry.wrap(lanes.to_lanes(points, 1)), 1)
        missing = jnp.isnan(posed["linear"]["y"][..., spaces[1].rows_of_entries(data.y.shape[-1]), 0])
        found["observation_mean"] = jnp.where(missing, found["observation_mean"], data.y)
        found = passes.with_nan(found, jnp.broadcast_to(nan, found["status"].shape))
    elif not posing.of_model(model).readout:
        found = of_linear(model, data)
    else:
        found = window.on_skyline(of_linear, model.state_space(), data) | {"log_density": None}
    return Trajectory(
        found["mean"], found["observation_mean"], found["status"], data.lengths, None, found["log_density"]
    )


def _posterior_draws(arrays: Arrays, key: PRNGKeyArray, shape: tuple[int, ...]) -> Arrays:
    """Draw the first state and the noises, add them to the offsets, and smooth.

    That is Durbin and Koopman's simulation smoother: the smoother's error has the same law for any readings.
    """
    batch = broadcast_batches(
        {"shape": shape, "the model with the data": posing.batch_of(arrays)}, _MORE_DRAWS
    )
    (steps, m), n, dtype = arrays["y"].shape[-3:-1], arrays["A"].shape[-1], arrays["y"].dtype
    first_key, later_key = jax.random.split(key)
    normal = random.normal(later_key, (*batch, steps, m + n), dtype)
    if "noise_root" in arrays or "cross_cov" in arrays:
        v, w = jnp.split(jnp.matvec(joint_noise(arrays)[0].cholesky().root, normal), [m], -1)
    else:
        w = jnp.matvec(factor(arrays["Q"])[0].root, normal[..., m:])
        if "R" in arrays:
            v = jnp.matvec(factor(arrays["R"])[0].root, normal[..., :m])
        else:
            v = deviations(arrays["R_variances"][..., 0])[0] * normal[..., :m]
    x = jnp.matvec(
        first_cov(arrays)[0].cholesky().root[..., None, :, :], random.normal(first_key, (*batch, 1, n), dtype)
    )
    draws = {"initial_mean": x, "observation_offset": v, "state_offset": w}
    found = linear.smooth(
        arrays | {name: arrays.get(name, 0) + a[..., None] for name, a in draws.items()}, False, False
    )
    return found | {"log_density": _log_density(arrays, found["mean"], found["status"])}


def _log_density(arrays: Arrays, states: Array, status: Array) -> Array:
    """log p(x, y) - log p(y). For the first, the states are taken as noiseless readings too."""
    n, dtype = states.shape[-1], states.dtype
    own = jnp.arange(states.shape[-2], dtype=np.int32)[:, None, None] < arrays.get(
        "lengths", states.shape[-2]
    )
    read = {"y": jnp.where(own, states[..., None], np.nan), "H": np.eye(n, dtype=dtype)}
    joint = posing.without(arrays, "seen") | {
        name: join([rows, arrays[name]], -2) for name, rows in read.items()
    }
    # Each state's reading has no input, no offset and no noise.
    room = {
        "D": (n, 0),
        "observation_offset": (n, 0),
        "R_variances": (n, 0),
        "initial_scale": (n, 0),
        "cross_cov": (0, n),
    }
    for name, extra in (room | {"R": (n, n), "noise_root": (n, n)}).items():
        if name in arrays:
            joint[name] = jnp.pad(arrays[name], [(0, 0)] * (arrays[name].ndim - 2) + [(a, 0) for a in extra])
    together = linear_pass("log_likelihood", joint, {})
    found = together["log_likelihood"] - linear.flat_likelihood(arrays)
    return jnp.where(status != 0, np.nan, jnp.where(together["status"] == 0, found, np.inf))


def _draw_linear(
    space: StateSpace, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> tuple[Array, Array, Int[Array, "..."]]:
    scheme, m, dtype = engine.scheme_of(space, None)[0], space.channels, space.initial_mean.dtype
    blank = jnp.zeros((steps, m), dtype)
    problem, batch, cost = scheme.pose(
        space, Data(blank) if inputs is None else dataclasses.replace(inputs, y=blank, seen=None), None
    )
    batch = broadcast_batches({"shape": shape, "the model with u": batch}, _MORE_DRAWS)
    # A draw is differentiated through the roots, so they take all the derivatives.
    noise, initial = space.noise.cholesky().root, space.initial.cholesky().root
    parts: Any = (Batched(noise if space.noise_varies else with_time(noise, 2), 3), None)
    first_key, later_key = jax.random.split(key)
    x = space.initial_mean + (initial * random.normal(first_key, (*batch, 1, initial.shape[-1]), dtype)).sum(
        -1
    )
    normal = Batched(random.normal(later_key, (*batch, steps, noise.shape[-1]), dtype), 2)

    def step(point: _Point, now: Series) -> tuple[Any, ...]:
        system = now.laws
        joint = system.shift(lanes.matvec(system.matrix, point.x)) + lanes.matvec(system.noise.root, now.y)
        status = first(point.status, not_finite(point.x, joint[:m]), _lost_noise(system, point.x, m))
        return _Point(joint[m:], status), None, (point.x, joint[:m])

    series = Series(problem.series.laws.system._replace(noise=Noise(*parts)), normal)
    problem = Problem(series, _Point(Batched(x, 1), problem.start.status))
    (_, (states, readings)), status = run(functools.partial(_walk, step), problem, batch, cost)
    nan = nan_for(status, problem, ORDER)
    return plus_nan(states, nan), plus_nan(readings, nan), status


def _lost_noise(system: System, x: Array, m: int) -> Int[Array, "..."]:
    """A failure where rounding swamps all the noise that one step gives a reading."""
    if not rounding.is_checked(x):
        return jnp.int32(Status.OK)
    H, root = system.matrix[:m], system.noise.root
    deviation = jnp.sqrt((root[:m] ** 2).sum(1) + (lanes.matmul(H, root[m:]) ** 2).sum(1))
    lost = rounding.swamps_noise(system.size(x, m), deviation) & (deviation > 0)
    return flag(lost.any(0), Status.ROUNDING)


def _walk(step: Any, problem: Problem) -> Outcome:
    found = scan(step, widen(problem.start, problem), problem.series, problem.lengths)
    return (found.state.x, found.outputs), found.state.status


def _window(model: Any, steps: int, inputs: Data | None, start: Any, senses: bool) -> Window:
    u, channels = None if inputs is None else inputs.u, model.channels if senses else None
    return Window(steps, batched(u, 2), None if start is None else start.step, channels, senses)


def _first_moments(model: Any, start: Any) -> tuple[Array, Array]:
    return (model.initial_mean, model.initial_cov) if start is None else (start.mean, start.cov)


def batch_of_draws(
    model: Any, steps: int, inputs: Data | None, start: Any, senses: bool, **more: Batched
) -> tuple[int, ...]:
    """The batch shape of the model, its inputs, its start and whatever else is named."""
    span, (mean, cov) = _window(model, steps, inputs, start, senses), _first_moments(model, start)
    laws = [leaf for leaf in jax.tree.leaves(laws_of(model, span, diagonal=True)[0]) if leaf is not span.u]
    return batch_of({"the model": laws, "its start": (Batched(mean, 1), Batched(cov, 2)), "u": span.u} | more)


def draw_paths(
    model: Any, keys: Array, steps: int, inputs: Data | None, batch: tuple[int, ...], start: Any, senses: bool
) -> tuple[Array, Any, Int[Array, "..."]]:
    """The first state and `steps` more, the readings at all but the last, and the status.

    Each trajectory's randomness, and any uncertain function that it draws, comes from its own key.
    """
    span = _window(model, steps, inputs, start, senses)
    laws, failure = laws_of(model, span, keys=keys, diagonal=True, draws=True)
    mean, cov = _first_moments(model, start)

    def normal(stream: int, *shape: int) -> Array:
        def one(key: Array) -> Array:
            return random.normal(jax.random.fold_in(key, stream), shape, mean.dtype)

        return jax.vmap(one)(keys.ravel()).reshape(keys.shape + shape)

    def one(law: Any, x: Array, normal: Any) -> tuple[Any, Array]:
        if law is None:
            return None, jnp.int32(Status.OK)
        value, status = draw(law, x[:, None], normal[:, None])
        return value[:, 0], status

    def step(point: _Point, now: Series) -> tuple[Any, ...]:
        (after, moving), (y, sensing) = (
            one(law, point.x, e) for law, e in zip(now.laws[:2], now.y, strict=True)
        )
        return _Point(after, first(point.status, sensing, moving)), None, (point.x, y)

    offset, valid = coloured(cov, normal(0, cov.shape[-1])[..., None])
    x = geometry_of(model).plus_last(mean, offset[..., 0])
    x = lanes.from_lanes(geometry_of(model).wrap(lanes.to_lanes(x, 1)), 1)
    status = first(flag(~(valid & jnp.isfinite(mean).all(-1)), Status.INVALID_MODEL), failure)
    status = status if inputs is None or inputs.status is None else first(status, inputs.status)
    normals = [
        None if law is None else Batched(normal(stream, steps, law.noise.root.array.shape[-1]), 2)
        for stream, law in enumerate(laws[:2], 1)
    ]
    lengths = None if inputs is None or not senses else batched(inputs.lengths, 0)
    problem = Problem(Series(laws, normals), _Point(Batched(x, 1), Batched(status, 0)), lengths)
    (last, (states, readings)), status = run(
        functools.partial(_walk, step), problem, batch, Cost(steps, model.dim)
    )
    states, nan = jnp.concatenate([states, last[..., None, :]], -2), nan_for(status, problem, 2)
    return plus_nan(states, nan), plus_nan(readings, nan), status


@functools.partial(jax.jit, static_argnames=("steps", "shape"))
@full_precision
def sample_regimes(
    model: Switching, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    """Every regime takes each step, and the one in force is kept."""
    if any(getattr(regime, "log_density", None) is not None for regime in model.models):
        raise ValueError("The readings of a Switching model are Gaussian, so a log_density cannot be drawn.")
    scheme: Any = scheme_of(model, Extended())[0]
    dtype, u = model.transition.dtype, None if inputs is None else Batched(inputs.u, 2)
    blank = jnp.zeros(
        (steps, laws_of(model.models[0], Window(steps, u, advances=False))[0].sensor.size), dtype
    )
    data = Data(blank) if inputs is None else Data(blank, inputs.u, inputs.lengths, status=inputs.status)
    problem, batch, cost = scheme.pose(model, data, None)
    batch = broadcast_batches({"shape": shape, "the model with u": batch})
    chain_key, normal_key = jax.random.split(key)
    regimes = _chain(model, chain_key, steps + 1, batch)
    sizes = [law.noise.root.array.shape[-1] for laws in problem.series.laws.runs for law in laws[:2]]
    normal = random.normal(normal_key, (*batch, steps + 1, 2, max(model.dim, *sizes)), dtype)

    def chosen(regime: Array, rows: Any) -> Any:
        def pick(a: Array) -> Array:
            return jnp.where(jnp.arange(len(a)).reshape(-1, *[1] * (a.ndim - 1)) == regime, a, 0).sum(
                0, a.dtype
            )

        return jax.tree.map(pick, rows)

    def step(point: _Point, now: Series) -> tuple[Any, ...]:
        normal, regimes = now.y

        def one(laws: Any, _: None) -> list[Any]:
            pairs = zip(laws[:2], normal, strict=True)
            return [draw(law, point.x[:, None], e[: len(law.noise.root), None]) for law, e in pairs]

        (after, moving), (y, sensing) = map(chosen, regimes, scheme.each(one, now.laws, None))
        return _Point(after[:, 0], first(point.status, sensing, moving)), None, (point.x, y[:, 0])

    def walk(problem: Problem) -> Outcome:
        mixture, normal, regime = problem.start
        x = chosen(regime, mixture.x)
        root = cholesky(Noise(lax.stop_gradient(x.root), change(x.cov)))
        x = scheme.geometry.wrap(x.mean + lanes.matvec(root, normal))
        found = scan(step, widen(_Point(x, mixture.status), problem), problem.series, problem.lengths)
        return found.outputs, found.state.status

    drawn = (
        Batched(normal[..., 1:, :, :], 3),
        Batched(jnp.stack([regimes[..., 1:], regimes[..., :-1]], -1), 2),
    )
    start = problem.start, Batched(normal[..., 0, 0, : model.dim], 1), Batched(regimes[..., 0], 0)
    problem = Problem(Series(problem.series.laws, drawn), start, problem.lengths)
    (states, readings), status = run(walk, problem, batch, cost)
    nan = nan_for(status, problem, scheme.exact_order)
    return Trajectory(plus_nan(states, nan), plus_nan(readings, nan), status, data.lengths, regimes[..., :-1])


def _chain(model: Switching, key: PRNGKeyArray, steps: int, batch: tuple[int, ...]) -> Int[Array, "... T"]:
    transition = jnp.broadcast_to(model.transition, batch + model.transition.shape[-2:])

    def step(probability: Array, key: Array) -> tuple[Array, Array]:
        regime = random.categorical(key, jnp.log(probability)).astype(jnp.int32)
        return jnp.take_along_axis(transition, regime[..., None, None], -2)[..., 0, :], regime

    start = jnp.broadcast_to(model.first_probability(), transition.shape[:-1])
    return jnp.moveaxis(lax.scan(step, start, jax.random.split(key, steps))[1], 0, -1)
