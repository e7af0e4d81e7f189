"""The two halves of a step, for methods that keep beliefs Gaussian. Arrays are in lanes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jplg.core import lanes
from jplg.core.factored import Factored, factor_frozen
from jplg.core.gaussian import Conditioned, Gaussian, Noise, add_noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, first, flag
from jplg.core.triangular import invert_lower, triangularize
from jplg.inference.belief import Belief
from jplg.inference.nonlinear.conditional import (
    Affine,
    Conditional,
    approximate,
    covariance,
    linearise,
    no_noise,
    not_finite,
    settle,
)
from jplg.inference.nonlinear.running import Batched
from jplg.inference.step import State, observe
from jplg.methods.base import Image, zeros
from jplg.methods.options import Gated, Plan
from jplg.models.markers import values
from jplg.models.nonlinear import Nonlinear

_SMALLEST_PIVOT = 0.03
"""As for linear models, the first root takes the derivatives along pivots above this share of their row."""


class Reading(NamedTuple):
    """What an update finds out about one step's readings.

    Attributes:
        mean: Their prediction...
        cov: ...and its covariance.
        innovation: NaN where a reading is missing.
        residual: The innovation whitened. NaN where a reading is missing or rejected.
        effective_size: Of the particles, afterwards.
        affine: The sensor as the update saw it, if that was asked for.
    """

    log_likelihood: Scalar
    mean: Vector
    cov: Matrix
    innovation: Vector
    residual: Vector
    rejected: Mask | None = None
    effective_size: Scalar | None = None
    affine: Affine | None = None


class GaussianFilter(NamedTuple):
    """The extended, sigma-point and assumed-density filters, which differ only in their plan's rule."""

    plan: Plan

    def width(self, dim: int) -> int:
        """How many points each trajectory's step evaluates."""
        return self.plan.rule.points(dim)

    def keys(self, first_step: Any, steps: int) -> None:
        """Nothing here is random."""

    def start(self, model: Any, belief: Belief | None, channels: int) -> State:
        """The first state, of `Batched` arrays."""
        if belief is None:
            initial, valid = factor_frozen(model.initial_cov)
            mean, spread = model.initial_mean, initial.cholesky(_SMALLEST_PIVOT, order=1)
            status = flag(~(valid & jnp.isfinite(mean).all(-1)), Status.INVALID_MODEL)
        else:
            mean, spread, status = belief._mean, belief._spread, belief.status
        scale = jnp.zeros(channels, mean.dtype)
        parts: Any = (Batched(mean, 1), Batched(spread.root, 2), Batched(spread.slack, 2))
        return State(Gaussian(*parts), None, Batched(scale, 1), Batched(status, 0))  # type: ignore[arg-type]

    def belief(self, model: Any, state: State, step: Array, observed: Array, rejected: Any = None) -> Belief:
        """Wrap a state whose batch axes come first."""
        # A belief may pass between models with different sensors, so it keeps no scale of their channels.
        channels = 0 if isinstance(model, Nonlinear) else values(model.R).shape[-1]
        x, scale = state.x, jnp.zeros((*step.shape, channels), state.scale.dtype)
        spread = Factored(x.root, x.slack, lower=True)
        if self.plan.gate is not None:
            rejected = jnp.zeros(step.shape, jnp.int32) if rejected is None else rejected.sum(-1, jnp.int32)
        return Belief(x.mean, spread, None, scale, observed, step, state.status, None, model.dim, rejected)

    def moments(self, state: State, geometry: Geometry) -> tuple[Vector, Matrix]:
        return geometry.wrap(state.x.mean), state.x.cov

    def update(
        self, state: State, sensor: Conditional, y: Vector, affine: bool = False
    ) -> tuple[State, Reading]:
        """Condition on the readings. The result is for `predict` or `tidy` to take up."""
        m, plan, geometry = len(y), self.plan, sensor.function.range
        image, noise = approximate(sensor, plan.rule, state.x, True)
        predicted = image.joint.rows(slice(m))
        cov = predicted.cov + covariance(noise)
        if image.deficit is not None:
            cov = cov - image.deficit[:, None] * image.deficit
        innovation, seen, rejected = geometry.minus(y, predicted.mean), ~jnp.isnan(y), None
        if plan.gate is not None:
            rejected = _outliers(plan.gate, lanes.join([predicted.root, noise.root], 1), innovation, seen)
            seen = seen & ~rejected
        triangular = plan.rule.needs_triangle or plan.updates > 1
        after, result = _condition(state, image, noise, innovation, seen, triangular)
        line = None
        if affine or plan.updates > 1:
            line, status = sensor_line(sensor, image, noise, y)
            after = after._replace(status=first(after.status, status))
        if plan.updates > 1:
            after, result, line = self._iterate(state, sensor, y, seen, (after, result, line))
        sound = jnp.isfinite(result.log_likelihood)
        after = after._replace(status=first(after.status, flag(~sound, Status.NOT_FINITE)))
        residual = jnp.where(seen, result.residual, jnp.nan)
        mean = geometry.wrap(predicted.mean)
        return after, Reading(result.log_likelihood, mean, cov, innovation, residual, rejected, affine=line)

    def _iterate(self, prior: State, sensor: Conditional, y: Vector, seen: Mask, found: Any) -> Any:
        """Update the prior afresh, with the sensor linearised about the last posterior."""

        def again(found: Any, _: None) -> tuple[Any, None]:
            posterior = found[0]
            line, status = sensor_line(sensor, *approximate(sensor, self.plan.rule, posterior.x, True), y)
            image = line.image(prior.x)._replace(status=first(posterior.status, status))
            after, result = _condition(prior, image, line.noise, y - image.joint.mean[: len(y)], seen)
            return (after, result, line), None

        shapes = jax.eval_shape(again, found, None)[0]
        found = jax.tree.map(lambda a, b: jnp.broadcast_to(a, b.shape), _fitted(found, shapes), shapes)
        return lax.scan(again, found, length=self.plan.updates - 1)[0]

    def predict(self, state: State, transition: Conditional, key: None = None) -> State:
        image, noise = approximate(transition, self.plan.rule, _wrapped(state.x, transition), False)
        return _advance(state, transition, image, noise)

    def predict_with_line(self, state: State, transition: Conditional) -> tuple[State, Affine]:
        """As `predict`, with the affine dynamics that take the same belief to the same prediction."""
        x = _wrapped(state.x, transition)
        image, noise = approximate(transition, self.plan.rule, x, True)
        line, status = linearise(transition, image, noise)
        image = image._replace(joint=image.joint.rows(slice(len(x.mean))), status=status)
        after = _advance(state, transition, image, noise)
        turns = after.x.mean - image.joint.mean + lanes.matvec(line.slope, x.mean - state.x.mean)
        return after, line._replace(offset=line.offset + turns)

    def tidy(self, state: State, geometry: Geometry) -> State:
        """An updated state as a belief holds it: wrapped, and with a triangular root."""
        x = state.x._replace(mean=geometry.wrap(state.x.mean))
        return state._replace(
            x=x if self.plan.rule.needs_triangle else add_noise(x, no_noise(len(x.mean), x.root))
        )


def sensor_line(
    sensor: Conditional, image: Image, noise: Noise, y: Vector
) -> tuple[Affine, Int[Array, "..."]]:
    """The affine sensor, with its angles on the same turn as the readings."""
    line, status = linearise(sensor, image, noise)
    value = image.joint.mean[: len(y)]
    return line._replace(offset=line.offset + (sensor.function.range.nearest(value, y) - value)), status


def _fitted(found: Any, shapes: Any) -> Any:
    """The first update's rotation may have had other columns than later ones; nobody reads what they left."""
    after, result, line = found
    return after, result._replace(leftover=jnp.zeros_like(shapes[1].leftover)), line


def _wrapped(x: Gaussian, transition: Conditional) -> Gaussian:
    return x._replace(mean=transition.function.domain.wrap(x.mean))


def _advance(state: State, transition: Conditional, image: Image, noise: Noise) -> State:
    x, noise, status = settle(image, noise)
    x = _wrapped(add_noise(x, noise), transition)
    return _like(
        state, state._replace(x=x, status=first(state.status, status, not_finite(lanes.diagonal(x.root))))
    )


def _condition(
    state: State, image: Image, noise: Noise, innovation: Vector, seen: Mask, triangular: bool = True
) -> tuple[State, Conditioned]:
    if image.deficit is not None:
        image = image._replace(deficit=jnp.where(seen, image.deficit, 0))
    joint, noise, status = settle(image, noise)
    noise = noise if triangular else noise._replace(root=noise.root[:, : len(seen)])
    # A reading's deviation is rounding noise if it is that small beside the reading's own prediction.
    scale = jnp.maximum(state.scale, jnp.abs(lax.stop_gradient(joint.mean[: len(seen)])))
    joint_state = State(joint, None, scale, first(state.status, status))
    after, result, _ = observe(joint_state, noise, innovation, seen, len(innovation) - 1)
    return _like(state, after), result


def _like(old: State, new: State) -> State:
    return jax.tree.map(lambda a, b: jnp.broadcast_to(b, b.shape[:-1] + a.shape[-1:]), old, new)


def _outliers(gate: Gated, root: Matrix, innovation: Vector, seen: Mask) -> Mask:
    """The readings whose group is too far from its prediction. The groups run as a further lane axis."""
    groups = gate.groups(len(innovation))
    sizes = np.bincount(groups)
    slots = np.arange(sizes.max())[:, None]
    channels = np.minimum(np.cumsum(sizes) - sizes + slots, len(groups) - 1)
    active = seen[channels] & (slots < sizes)[..., None]
    body = jnp.swapaxes(root[channels], 1, 2)
    lower = triangularize(zeros(len(slots), len(slots), body), body, active).lower
    whitened = lanes.matvec(invert_lower(lower, active), jnp.where(active, innovation[channels], 0))
    limits = jnp.asarray([np.inf] + [gate.limit(freedom + 1) for freedom in range(len(slots))], root.dtype)
    return seen & ((whitened**2).sum(0) > limits[active.sum(0)])[groups]
