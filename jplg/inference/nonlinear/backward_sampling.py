"""The particle smoother: whole paths, drawn backwards through the filter's particles."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.lanewise import in_lanes
from jplg.core import lanes
from jplg.core.gaussian import Noise
from jplg.core.lanes import Matrix, Vector
from jplg.inference.data import Data
from jplg.inference.nonlinear.conditional import Conditional, noise_at
from jplg.inference.nonlinear.forward import Problem, pose, widened
from jplg.inference.nonlinear.particles import Cloud, ParticleFilter, against, gaussian_density, pick
from jplg.inference.nonlinear.running import choose, run, scan_time
from jplg.inference.reporting import blame_data, score
from jplg.inference.results import Smoothed
from jplg.methods.traced import at_points

_CANDIDATES = 8
"""How many particles each path chooses from at each step. Weighing all would take quadratic time."""


def smooth(model: Any, data: Data, scheme: ParticleFilter) -> Smoothed:
    outputs, status = run(functools.partial(_smooth, scheme), *pose(model, data, None, scheme))
    total, (paths, mean, cov, lag_one_cov, readings, readings_cov) = outputs
    status, missing = blame_data(status, data.y), jnp.isnan(data.y)
    return Smoothed(
        mean=mean,
        _cov=cov,
        status=status,
        lengths=data.lengths,
        log_likelihood=score(total, status),
        observation_mean=jnp.where(missing, readings, data.y),
        _observation_cov=jnp.where(missing[..., None] & missing[..., None, :], readings_cov, 0),
        _lag_one_cov=lag_one_cov[..., :-1, :, :],
        paths=jnp.moveaxis(paths, -1, -3),
    )


def _smooth(scheme: ParticleFilter, problem: Problem) -> tuple[Any, Int[Array, "..."]]:
    steps, count = len(problem.series.y), scheme.method.count

    def forward(carry: Any, t: Array, now: Any) -> tuple[Any, Any]:
        cloud, total = carry
        updated, reading = scheme.update(cloud, now.sensor, now.y)
        after, ancestors = scheme.advance(updated, now.transition, now.keys)
        found = (after, total + reading.log_likelihood), (updated, ancestors)
        if problem.lengths is None:
            return found
        # Whatever goes wrong in a ragged item's padding must not reach back into its own rows.
        sound = (t < problem.lengths) | (after.status == 0)
        return choose(sound, found, (carry, (cloud, jnp.arange(count)[:, None])))

    def backward(carry: Any, _: Array, given: Any) -> tuple[Any, Any]:
        (index, following), (now, cloud, ancestors) = carry, given
        index = jnp.take_along_axis(ancestors, index, 0)
        if now.transition.additive:
            index = _reconsider(scheme, now.transition, cloud, index, following, now.keys)
        paths = pick(cloud.particles, index)
        return (index, paths), (
            paths,
            *_summary(now.transition, paths, following),
            *_readings(now.sensor, paths, now.y),
        )

    start = widened(problem)
    total = jnp.zeros(start.status.shape, start.particles.dtype)
    (last, total), history = scan_time(forward, (start, total), problem.series, steps)
    index = in_lanes(
        lambda data, weights: _choices(scheme, data, 2, weights, 1)[0], problem.series.keys[-1], last.weights
    )
    reversed_in_time = jax.tree.map(lambda a: a[::-1], (problem.series, *history))
    _, outputs = scan_time(backward, (index, pick(last.particles, index)), reversed_in_time, steps)
    return (total, jax.tree.map(lambda a: a[::-1], outputs)), last.status


def _choices(
    scheme: ParticleFilter, data: Array, stream: int, weights: Array, each: int
) -> Int[Array, "each N"]:
    key = jax.random.fold_in(scheme.key(data), stream)
    return jax.random.choice(key, len(weights), (each, len(weights)), p=lax.stop_gradient(weights))


def _reconsider(
    scheme: ParticleFilter,
    transition: Conditional,
    cloud: Cloud,
    ancestors: Array,
    following: Matrix,
    key: Array,
) -> Int[Array, "..."]:
    """Choose between each path's ancestor and a few fresh particles, by the density of the path's next state.

    That leaves the backward kernel invariant. Where the transition has no density, the ancestor stays.
    """
    transition, cloud, following = lax.stop_gradient((transition, cloud, following))
    others = in_lanes(
        lambda data, weights: _choices(scheme, data, 3, weights, _CANDIDATES - 1), key, cloud.weights
    )
    candidates = jnp.concatenate([ancestors[None], others])
    x = pick(cloud.particles, candidates.reshape(-1, candidates.shape[-1]))
    seen = jnp.ones((len(x), 1, 1), bool)
    *_, density, status = gaussian_density(transition, x, jnp.tile(following, (1, _CANDIDATES, 1)), seen)

    def sample(data: Array, logits: Array) -> Array:
        return jax.random.categorical(jax.random.fold_in(scheme.key(data), 4), logits, 0)

    chosen = jnp.where(status == 0, in_lanes(sample, key, density.reshape(candidates.shape)), 0)
    return jnp.take_along_axis(candidates, chosen[None], 0)[0]


def _summary(transition: Conditional, paths: Matrix, following: Matrix) -> tuple[Vector, Matrix, Matrix]:
    """The mean and covariance of the paths, and their covariance with the next step."""
    geometry, weight = transition.function.range, jnp.asarray(1 / paths.shape[1], paths.dtype)
    mean, cov = geometry.moments(paths, weight)
    ahead = geometry.minus(following, geometry.average(following, weight)[:, None])
    return mean, cov, lanes.outer(ahead, geometry.minus(paths, mean[:, None])) * weight


def _readings(sensor: Conditional, paths: Matrix, y: Vector) -> tuple[Vector, Matrix]:
    """The moments of the readings, given the paths and the readings that there are."""
    geometry, weight = sensor.function.range, jnp.asarray(1 / paths.shape[1], paths.dtype)
    expected, (noise, _) = at_points(sensor.function.call, paths, sensor.inputs), noise_at(sensor, paths)
    root = lanes.pad(lanes.join([noise.root] * 2, 0), columns=(0, len(y)))
    twice = Noise(root, lanes.join([lanes.join([noise.slack] * 2, 0)] * 2, 1))
    rest = against(twice, geometry.minus(y[:, None], expected), ~jnp.isnan(y)[:, None])[0].posterior
    mean, cov = geometry.moments(expected + rest.mean, weight)
    return mean, cov + rest.cov.mean(2)
