"""The two halves of a step for particles. Arrays are in lanes, with the particles on the axis before them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.lanewise import in_lanes
from jplg._jax.vanishing import change
from jplg.core.factored import factor, semidefinite_root
from jplg.core.gaussian import Conditioned, Gaussian, Noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.core.status import Status, first, flag
from jplg.inference.belief import ParticleBelief
from jplg.inference.nonlinear.conditional import Conditional, covariance, draw, noise_at
from jplg.inference.nonlinear.gaussian import Reading
from jplg.inference.nonlinear.problem import geometry_of
from jplg.inference.nonlinear.running import Batched
from jplg.inference.step import State, observe
from jplg.methods.base import zeros
from jplg.methods.particles import Particles
from jplg.methods.traced import at_points


class Cloud(NamedTuple):
    """Particles, one to a column, and the logarithms of weights that sum to one."""

    particles: Matrix
    log_weights: Vector
    status: Int[Array, "..."]

    @property
    def weights(self) -> Vector:
        return jax.nn.softmax(self.log_weights, 0)


class ParticleFilter(NamedTuple):
    """The bootstrap filter. Its methods mirror those of `GaussianFilter`."""

    method: Particles

    def width(self, dim: int) -> int:
        return self.method.count

    def keys(self, first_step: Any, steps: int) -> Batched:
        """The data of a key for each step. Step zero's number is kept for the first particles."""
        numbers = jnp.arange(1, steps + 1) + (0 if first_step is None else first_step[..., None])
        shape = jnp.broadcast_shapes(numbers.shape, (*self.method.key.shape, 1))
        pairs = (jnp.broadcast_to(a, shape).ravel() for a in (self.method.key[..., None], numbers))
        return Batched(jax.random.key_data(jax.vmap(jax.random.fold_in)(*pairs).reshape(shape)), 2)

    def key(self, data: Array) -> Array:
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(self.method.key))

    def start(self, model: Any, belief: ParticleBelief | None, channels: int) -> Cloud:
        if belief is not None:
            particles, log_weights, status = belief.particles.mT, belief.log_weights, belief.status
        else:
            key, count, mean = self.method.key, self.method.count, model.initial_mean
            normal = jax.vmap(
                lambda key: jax.random.normal(jax.random.fold_in(key, 0), (model.dim, count), mean.dtype)
            )(key.ravel()).reshape(*key.shape, model.dim, count)
            spread, valid = factor(model.initial_cov)
            particles = mean[..., None] + spread.root @ normal
            log_weights = jnp.full(count, -math.log(count), mean.dtype)
            status = flag(~(valid & jnp.isfinite(mean).all(-1)), Status.INVALID_MODEL)
        return Cloud(Batched(particles, 2), Batched(log_weights, 1), Batched(status, 0))  # type: ignore[arg-type]

    def belief(
        self, model: Any, cloud: Cloud, step: Array, observed: Array, rejected: None = None
    ) -> ParticleBelief:
        return ParticleBelief(cloud.particles.mT, cloud.log_weights, step, cloud.status, geometry_of(model))

    def moments(self, cloud: Cloud, geometry: Geometry) -> tuple[Vector, Matrix]:
        return geometry.moments(cloud.particles, cloud.weights)

    def tidy(self, cloud: Cloud, geometry: Geometry) -> Cloud:
        return cloud

    def update(self, cloud: Cloud, sensor: Conditional, y: Vector) -> tuple[Cloud, Reading]:
        """Weigh each particle by the density of the readings."""
        if not sensor.additive:
            raise ValueError(
                "Particles need the density of the readings, which a NonAdditive h does not give. "
                "Give the model an additive h and R that approximate it, and the true log_density."
            )
        seen, geometry, weights = ~jnp.isnan(y), sensor.function.range, cloud.weights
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
        cov = cov + (covariance(noise) * weights).sum(2)
        innovation = geometry.minus(y, mean)
        residual = against(Noise(semidefinite_root(cov)[0], change(cov)), innovation, seen)[0].residual
        size = 1 / (after.weights**2).sum(0)
        return after, Reading(
            log_likelihood, mean, cov, innovation, jnp.where(seen, residual, jnp.nan), None, size
        )

    def predict(self, cloud: Cloud, transition: Conditional, key: Array) -> Cloud:
        return self.advance(cloud, transition, key)[0]

    def advance(self, cloud: Cloud, transition: Conditional, key: Array) -> tuple[Cloud, Int[Array, "..."]]:
        """Resample if need be, and draw the next states. Also gives each new particle's ancestor."""
        count, dtype = self.method.count, cloud.particles.dtype

        def randomness(data: Array) -> tuple[Array, Array]:
            one, other = jax.random.split(self.key(data))
            shape = (len(transition.noise.root), count)
            return jax.random.uniform(one, (), dtype), jax.random.normal(other, shape, dtype)

        offset, normal = in_lanes(randomness, key)
        weights = lax.stop_gradient(cloud.weights)
        thin = 1 / (weights**2).sum(0) < self.method.resample_below * count
        ancestors = jnp.where(thin, in_lanes(_systematic, weights, offset), jnp.arange(count)[:, None])
        # A resampled particle keeps the derivative of its ancestor's log weight, for the chance that it was
        # chosen. Without that the gradient is biased (Ścibior and Wood, 2021).
        inherited = change(jnp.take_along_axis(cloud.log_weights, ancestors, 0)) - math.log(count)
        particles, status = draw(transition, pick(cloud.particles, ancestors), normal)
        return Cloud(
            particles, jnp.where(thin, inherited, cloud.log_weights), first(cloud.status, status)
        ), ancestors


def pick(particles: Matrix, index: Int[Array, "..."]) -> Matrix:
    return jnp.take_along_axis(particles, index[None], 1, mode="clip")


def _systematic(weights: Array, offset: Array) -> Int[Array, " N"]:
    """The particle under each of N evenly spaced points, found by counting and so in linear time."""
    count, cumulative = len(weights), jnp.cumsum(weights)
    ends = jnp.ceil(count * (cumulative / cumulative[-1]) - offset).astype(jnp.int32)
    return jnp.minimum(jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop")), count - 1)


def gaussian_density(law: Conditional, x: Matrix, value: Matrix, seen: Mask) -> tuple[Any, ...]:
    """For each column of `x`: the function, its noise and the log density of `value`. Then any failure."""
    expected = at_points(law.function.call, x, law.inputs)
    noise, status = noise_at(law, x)
    result, singular = against(noise, law.function.range.minus(value, expected), seen)
    status = first(flag(~jnp.isfinite(expected).all((0, 1)), Status.NOT_FINITE), status, singular.max(0))
    return expected, noise, result.log_likelihood, status


def against(noise: Noise, innovation: Vector, seen: Mask) -> tuple[Conditioned, Int[Array, "..."]]:
    """Condition noise on readings of its first rows."""
    size, m = len(noise.root), len(innovation)
    known = Gaussian(
        zeros(size, 1, noise.root)[:, 0], zeros(size, 1, noise.root), zeros(size, size, noise.root)
    )
    state, result, _ = observe(
        State(known, None, known.mean[:m], jnp.int32(Status.OK)), noise, innovation, seen, m
    )
    return result, state.status
