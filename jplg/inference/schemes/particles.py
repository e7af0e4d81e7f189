"""The bootstrap particle filter. Arrays are in lanes, with the particles on the axis before them.

Its smoother draws whole paths, backwards through the filter's particles.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jplg._jax.lanewise import in_lanes
from jplg._jax.programs import refusing_derivative
from jplg._jax.vanishing import change, with_derivatives
from jplg.core import lanes, random
from jplg.core.factored import factor_frozen, semidefinite_root
from jplg.core.gaussian import Noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Matrix, Vector
from jplg.core.status import Status, first, flag
from jplg.inference.batch import Batched, Cost, Outcome, widen
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import scan
from jplg.inference.schemes.base import Halves, Posterior, Reading, Report, Smoothing, not_finite
from jplg.inference.schemes.conditional import (
    Conditional,
    Laws,
    against,
    cholesky,
    draw,
    gaussian_density,
    lost_density,
    lost_noise,
    noise_at,
    pick,
    without_noise,
)
from jplg.inference.schemes.laws import first_draws, laws_of, watched
from jplg.inference.weighted_beliefs import ParticleBelief
from jplg.methods.particles import Particles
from jplg.methods.traced import at_points
from jplg.models.markers import dense


class Cloud(NamedTuple):
    """Particles, one to a column, and the logarithms of weights that sum to one."""

    particles: Matrix
    log_weights: Vector
    status: Int[Array, "..."]

    @property
    def weights(self) -> Vector:
        return jax.nn.softmax(self.log_weights, 0)


class ParticleFilter(Halves):
    """Weigh the particles by the readings, resample them when few count, and draw their next states."""

    belief_type, lags = ParticleBelief, True

    def __init__(self, method: Particles, geometry: Geometry) -> None:
        self.method, self.geometry, self.by_score = method, geometry, method.gradient == "score"

    def prepare(self, model: Any, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        laws, failure = laws_of(model, window, density=True)
        if self.method.gradient != "pathwise" and (window.senses or window.advances):
            laws, belief = self._watch_jumps(laws, belief)
        return laws._replace(keys=step_keys(self.method.key, window)), self._start(model, belief), failure

    def _watch_jumps(self, laws: Laws, belief: Any) -> tuple[Laws, Any]:
        """Choose the gradient, and refuse to take it by anything whose effect it would miss."""
        (transition, moves), (sensor, senses) = (watched(law) for law in laws[:2])
        if transition is not None and not transition.additive and (moves or senses):
            transition = watched(transition, wholly=True)[0]
        if senses and transition is None and not self.by_score:
            advice = 'Online, a sensor that jumps needs Particles(gradient="score") at every step.'
            belief = dataclasses.replace(belief, particles=refusing_derivative(belief.particles, advice))
        self.by_score |= moves or senses
        return Laws(transition, sensor), belief

    def cost(self, model: Any, window: Window) -> Cost:
        return Cost(window.steps, model.dim + (window.channels or 0), self.method.count)

    def smooth(self, problem: Problem) -> Outcome:
        return _smooth(self, problem)

    def key(self, data: Array) -> Array:
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(self.method.key))

    def _start(self, model: Any, belief: ParticleBelief | None) -> Cloud:
        if belief is not None:
            particles, log_weights, status = belief.particles.mT, belief.log_weights, belief.status
        else:
            count = self.method.count
            particles, status = first_draws(model, self.method.key, count)
            log_weights = jnp.full(count, -math.log(count), particles.dtype)
            if self.by_score:
                cov = dense(model.initial_cov)
                particles, density = _held_start(self.geometry, model.initial_mean, cov, particles)
                log_weights = log_weights + density
        return Cloud(Batched(particles, 2), Batched(log_weights, 1), Batched(status, 0))  # type: ignore[arg-type]

    def belief(
        self, model: Any, state: Cloud, step: Array, observed: Array, report: Report
    ) -> ParticleBelief:
        return ParticleBelief(state.particles.mT, state.log_weights, step, state.status, self.geometry)

    def moments(self, state: Cloud, laws: Laws) -> tuple[Vector, Matrix]:
        return self.geometry.moments(state.particles, state.weights)

    def update(self, state: Cloud, now: Series) -> tuple[Cloud, Reading]:
        cloud, sensor, y = state, now.laws.sensor, now.y
        if not sensor.additive:
            raise ValueError(
                "Particles need the density of the readings, which a NonAdditive h does not give. "
                "Give the model an additive h and R that approximate it, and the true log_density."
            )
        seen, geometry, weights = now.seen, sensor.function.range, cloud.weights
        expected, noise, density, status = gaussian_density(
            sensor, cloud.particles, y[:, None], seen[:, None]
        )
        if sensor.log_density is not None:
            density = at_points(sensor.log_density, cloud.particles, (sensor.inputs, y))
            status = jnp.int32(Status.OK)
        # Resampling leaves the weights' sum with a derivative, which is no part of this step's score.
        total = jax.nn.logsumexp(cloud.log_weights + density, 0)
        log_likelihood = total - jax.nn.logsumexp(cloud.log_weights, 0)
        status = first(cloud.status, status, flag(~jnp.isfinite(total), Status.NOT_FINITE))
        after = Cloud(cloud.particles, cloud.log_weights + density - total, status)
        mean, cov = geometry.moments(expected, weights)
        cov = cov + (noise.cov * weights).sum(2)
        innovation, best = geometry.minus(y, mean), after.log_weights.argmax(0)[None]
        if sensor.log_density is None:
            lost = lost_noise(mean, cov, seen)
        else:
            lost = lost_density(sensor, pick(widen(cloud.particles, best), best)[:, 0], y)
        after = after._replace(status=first(status, lost))
        residual = against(Noise(semidefinite_root(cov)[0], change(cov)), innovation, seen)[0].residual
        report = Report(effective_size=1 / (after.weights**2).sum(0), collapsed=_collapsed(after))
        return after, Reading(
            log_likelihood, mean, cov, innovation, jnp.where(seen, residual, jnp.nan), report
        )

    def predict(self, state: Cloud, laws: Laws) -> Cloud:
        return self.advance(state, laws)[0]

    def advance(self, cloud: Cloud, laws: Laws) -> tuple[Cloud, Int[Array, "..."]]:
        """Resample if need be, and draw the next states. Also gives each new particle's ancestor."""
        transition, count, dtype = laws.transition, self.method.count, cloud.particles.dtype

        def randomness(data: Array) -> tuple[Array, Array]:
            one, other = jax.random.split(self.key(data))
            shape = (len(transition.noise.root), count)
            return random.uniform(one, (), dtype), random.normal(other, shape, dtype)

        offset, normal = in_lanes(randomness, laws.keys)
        weights = lax.stop_gradient(cloud.weights)
        thin = 1 / (weights**2).sum(0) < self.method.resample_below * count
        ancestors = jnp.where(
            thin, in_lanes(_systematic, weights, offset), jnp.arange(count, dtype=jnp.int32)[:, None]
        )
        # A resampled particle keeps the derivative of its ancestor's log weight, for the chance that it was
        # chosen. Without that the gradient is biased (Ścibior and Wood, 2021).
        inherited = change(jnp.take_along_axis(cloud.log_weights, ancestors, 0)) - math.log(count)
        log_weights, x = jnp.where(thin, inherited, cloud.log_weights), pick(cloud.particles, ancestors)
        if not self.by_score:
            particles, status = draw(transition, x, normal)
        elif transition.additive:
            (particles, status), noise = draw(transition, x, normal), noise_at(transition, x)[0]
            particles, density = _held(self.geometry, without_noise(transition, x), noise, particles)
            log_weights = log_weights + density
        else:
            noise = Noise(*(part[:, :, None] for part in transition.noise))
            drawn = lanes.matvec(noise.root, normal)
            drawn, density = _held(Geometry(), jnp.zeros_like(drawn), noise, drawn)
            particles = self.geometry.wrap(
                at_points(transition.function.call, lanes.join([x, drawn], 0), transition.inputs)
            )
            log_weights, status = log_weights + density, not_finite(particles)
        return Cloud(particles, log_weights, first(cloud.status, status)), ancestors


def _held(geometry: Geometry, centre: Array, noise: Noise, drawn: Array) -> tuple[Array, Array]:
    """Draws that stay where they are as their law changes, and that change of their log density.

    Along a direction without noise there is no density, so there they move with the centre.
    """
    drawn, noisy = lax.stop_gradient(drawn), lanes.diagonal(noise.root) > 0
    found = against(noise, geometry.minus(drawn, centre), noisy)[0]
    step = lanes.matvec(cholesky(noise), found.residual)
    return with_derivatives(drawn, geometry.plus(centre, step)), change(found.log_likelihood)


def _held_start(geometry: Geometry, mean: Array, cov: Array, particles: Array) -> tuple[Array, Array]:
    """`_held` for the first particles, with batch axes first."""

    def one(mean: Array, cov: Array, particles: Array) -> tuple[Array, Array]:
        noise = Noise(*(part[..., None] for part in jax.tree.leaves(factor_frozen(cov)[0])))
        return _held(geometry, mean[:, None], noise, particles)

    return jnp.vectorize(one, signature="(n),(d,d),(n,k)->(n,k),(k)")(mean, cov, particles)


def step_keys(key: Array, window: Window) -> Batched:
    """The data of a key for each step. Number zero is kept for the first draws."""
    numbers = jnp.arange(1, window.steps + 1, dtype=jnp.int32)
    numbers = numbers if window.first is None else numbers + window.first[..., None]
    shape = jnp.broadcast_shapes(numbers.shape, (*key.shape, 1))
    pairs = (jnp.broadcast_to(a, shape).ravel() for a in (key[..., None], numbers))
    return Batched(jax.random.key_data(jax.vmap(jax.random.fold_in)(*pairs).reshape(shape)), 2)


def _systematic(weights: Array, offset: Array) -> Int[Array, " N"]:
    """The particle under each of N evenly spaced points, found by counting and so in linear time."""
    count, cumulative = len(weights), jnp.cumsum(weights)
    ends = jnp.ceil(count * (cumulative / cumulative[-1]) - offset).astype(jnp.int32)
    return jnp.minimum(jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop")), count - 1)


def _collapsed(cloud: Cloud) -> Bool[Array, " _lanes"]:
    """Whether some state that the particles still disagree on has its weight on only a few values.

    The effective sample size misses this: copies of one particle count as many, unless noise parts them.
    Copies lie side by side, so each run of equal values is weighed as one.
    """
    particles, weights = lax.stop_gradient((cloud.particles, cloud.weights))
    starts = particles != jnp.roll(particles, 1, 1)
    before = jnp.cumsum(weights, 0) - weights
    earlier_in_run = before - lax.cummax(jnp.where(starts, before, 0), 1)
    distinct = 1 / (weights * (weights + 2 * earlier_in_run)).sum(1)
    # A state that is a whole number, such as a regime, may rightly be certain.
    continuous = starts.any(1) & (particles != jnp.round(particles)).any(1)
    return (continuous & (distinct < min(10, 1 + len(weights) / 100))).any(0)


_CANDIDATES = 8
"""How many particles each path chooses from at each step. Weighing all would take quadratic time."""


class _Paths(NamedTuple):
    """Where each path is at the following step: its particle's number, and its state."""

    particle: Int[Array, "..."]
    states: Matrix
    status: Int[Array, "..."]


def _smooth(scheme: Any, problem: Problem) -> Outcome:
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
