"""The particle smoother: whole paths, drawn backwards through the filter's particles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.lanewise import in_lanes
from jplg.core import lanes, random
from jplg.core.gaussian import Noise
from jplg.core.lanes import Matrix, Vector
from jplg.core.status import first
from jplg.inference.batch.running import Outcome
from jplg.inference.problem import Problem, Series
from jplg.inference.scan import scan
from jplg.inference.schemes.base import Posterior, Report, Smoothing
from jplg.inference.schemes.conditional import Conditional, against, gaussian_density, noise_at, pick
from jplg.methods.traced import at_points

_CANDIDATES = 8
"""How many particles each path chooses from at each step. Weighing all would take quadratic time."""


class _Paths(NamedTuple):
    """Where each path is at the following step: its particle's number, and its state."""

    particle: Int[Array, "..."]
    states: Matrix
    status: Int[Array, "..."]


def smooth(scheme: Any, problem: Problem) -> Outcome:
    """The `Smoothing` by a `ParticleFilter`, and its status."""

    def forward(cloud: Any, now: Series) -> tuple[Any, ...]:
        updated, reading = scheme.update(cloud, now)
        after, ancestors = scheme.advance(updated, now.laws)
        return after, reading.log_likelihood, (updated, ancestors, reading.report.collapsed)

    def backward(later: _Paths, given: Any) -> tuple[Any, ...]:
        now, cloud, ancestors, status, continues = given
        transition = now.laws.transition
        # A step that fails in the padding leaves the paths as they are.
        index = jnp.where(status == 0, jnp.take_along_axis(ancestors, later.particle, 0), later.particle)
        if transition.additive:
            index = jnp.where(continues, _reconsider(scheme, now.laws, cloud, index, later.states), index)
        paths = pick(cloud.particles, index)
        summary = _summary(transition, paths, jnp.where(continues, later.states, paths))
        thinned = _all_equal(paths) & ~_all_equal(cloud.particles) & (paths != jnp.round(paths)).any(1)
        posterior = Posterior(*summary, *_readings(now.laws.sensor, paths, now.y))
        return _Paths(index, paths, status), None, (posterior, paths, thinned.any(0))

    filtered = scan(forward, scheme.first(problem), problem.series, problem.lengths)
    last, (clouds, ancestors, collapsed) = filtered.state, filtered.outputs
    index = in_lanes(
        lambda data, weights: _choices(scheme, data, 2, weights, 1)[0],
        problem.series.laws.keys[-1],
        last.weights,
    )
    statuses = first(last.status, filtered.statuses)
    continues = jnp.concatenate([statuses[1:] == 0, jnp.zeros_like(statuses[:1], bool)])
    series = (problem.series, clouds, ancestors, statuses, continues)
    end = _Paths(index.astype(jnp.int32), jnp.zeros_like(last.particles), last.status)
    posterior, paths, thinned = scan(backward, end, series, reverse=True).outputs
    report = Report(collapsed=((collapsed | thinned) & (statuses == 0)).any(0))
    return Smoothing(posterior, filtered.log_likelihood, report, paths), last.status


def _all_equal(particles: Matrix) -> Array:
    return (particles == particles[:, :1]).all(1)


def _choices(scheme: Any, data: Array, stream: int, weights: Array, each: int) -> Int[Array, "each N"]:
    key = jax.random.fold_in(scheme.key(data), stream)
    return random.choice(key, lax.stop_gradient(weights), (each, len(weights)))


def _reconsider(scheme: Any, laws: Any, cloud: Any, ancestors: Array, following: Matrix) -> Int[Array, "..."]:
    """Choose between each path's ancestor and a few fresh particles, by the density of the path's next state.

    That leaves the backward kernel invariant. Where the transition has no density, the ancestor stays.
    """
    (transition, cloud, following), key = lax.stop_gradient((laws.transition, cloud, following)), laws.keys
    others = in_lanes(
        lambda data, weights: _choices(scheme, data, 3, weights, _CANDIDATES - 1), key, cloud.weights
    )
    candidates = jnp.concatenate([ancestors[None], others.astype(ancestors.dtype)])
    x = pick(cloud.particles, candidates.reshape(-1, candidates.shape[-1]))
    seen = jnp.ones((len(transition.noise.root), 1, 1), bool)
    *_, density, status = gaussian_density(transition, x, jnp.tile(following, (1, _CANDIDATES, 1)), seen)

    def sample(data: Array, logits: Array) -> Array:
        return random.categorical(jax.random.fold_in(scheme.key(data), 4), logits, 0)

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
