"""The extended, sigma-point and assumed-density filters, which differ only in their rule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.tracing import varying_alike
from jplg.core import lanes
from jplg.core.factored import Factored, factor_frozen
from jplg.core.gaussian import Conditioned, Gaussian, Noise, add_noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, flag
from jplg.core.triangular import invert_lower, triangularize
from jplg.inference.batch.layout import Batched, choose, widen
from jplg.inference.batch.running import Cost, Outcome
from jplg.inference.belief import Belief
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import scan
from jplg.inference.schemes import iteration
from jplg.inference.schemes.base import (
    Reading,
    Report,
    Scheme,
    Smoothing,
    State,
    first_gaussian,
    not_finite,
    observe,
)
from jplg.inference.schemes.conditional import (
    Affine,
    Conditional,
    Laws,
    approximate,
    linearise,
    no_noise,
    settle,
)
from jplg.inference.schemes.laws import laws_of
from jplg.inference.schemes.system import System
from jplg.methods.base import Image, zeros
from jplg.methods.options import Gated, Plan
from jplg.models.markers import values
from jplg.models.nonlinear import Nonlinear


class GaussianFilter(Scheme):
    """Each half of a step replaces its function by a Gaussian, and then is the Kalman filter's."""

    def __init__(self, plan: Plan, geometry: Geometry) -> None:
        self.plan, self.geometry = plan, geometry

    def prepare(self, model: Any, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        laws, failure = laws_of(model, window, self.plan.rule)
        if belief is None:
            initial, valid = factor_frozen(model.initial_cov)
            x = first_gaussian(model.initial_mean, initial)
            status = flag(~(valid & jnp.isfinite(x.mean).all(-1)), Status.INVALID_MODEL)
        else:
            x, status = Gaussian(belief._mean, belief._spread.root, belief._spread.slack), belief.status
        if (guide := self.plan.trajectory) is not None and self.plan.smooths:
            if guide.shape[-2:] != (window.steps, model.dim):
                raise ValueError(
                    f"Iterated's trajectory must have shape (..., {window.steps}, {model.dim}), a state for "
                    f"each row of y; got {guide.shape}."
                )
            laws = laws._replace(guide=Batched(guide.astype(x.mean.dtype), 2))
        return laws, State(x, None, jnp.zeros(window.channels or 1, x.mean.dtype), status).batched(), failure

    def belief(self, model: Any, state: State, step: Array, observed: Array, report: Report) -> Belief:
        # A belief may pass between models with different sensors, so it keeps no scale of their channels.
        channels = 0 if isinstance(model, Nonlinear) else values(model.R).shape[-1]
        x, scale, rejected = state.x, jnp.zeros((*step.shape, channels), state.scale.dtype), None
        if self.plan.gate is not None:
            rejected = jnp.zeros_like(step) if report.rejected is None else report.rejected.sum(-1, jnp.int32)
        converged = None
        if self.plan.updates > 1:
            converged = (
                jnp.ones_like(observed) if report.last_move is None else self.plan.settled(report.last_move)
            )
        spread = Factored(x.root, x.slack, lower=True)
        return Belief(
            x.mean, spread, None, scale, observed, step, state.status, None, model.dim, rejected, converged
        )

    def cost(self, model: Any, window: Window) -> Cost:
        return Cost(window.steps, model.dim + (window.channels or 0), self.plan.rule.points(model.dim))

    def moments(self, state: State, laws: Laws) -> tuple[Vector, Matrix]:
        return self.geometry.wrap(state.x.mean), state.x.cov

    def update(self, state: State, now: Series) -> tuple[State, Reading]:
        return self._update(state, now, affine=False)[:2]

    def predict(self, state: State, laws: Laws) -> State:
        return self._advance(
            state, *approximate(laws.transition, self.plan.rule, self._wrapped(state.x), False)
        )

    def tidy(self, state: State) -> State:
        x = self._wrapped(state.x)
        return state._replace(
            x=x if self.plan.rule.needs_triangle else add_noise(x, no_noise(len(x.mean), x.root))
        )

    def smooth(self, problem: Problem) -> Outcome:
        """The linear smoother, on the model as the filter or the last pass linearised it."""
        start, series, plan = self.first(problem), problem.series, self.plan
        system, report, status = None, Report(), start.status
        if series.laws.guide is None or plan.gate is not None:
            filtered = scan(self._linearising_step, start, series, problem.lengths)
            (system, report), status = filtered.outputs, filtered.state.status
        y = series.y if report.rejected is None else jnp.where(report.rejected, jnp.nan, series.y)
        problem = Problem(Series(series.laws, y), start._replace(status=status), problem.lengths)
        posterior, log_likelihood, move, status = iteration.smooth(plan, problem, system)
        if move is None and report.last_move is not None:
            move = jnp.where(jnp.isnan(y).all(1), 0, report.last_move).max(0)
        posterior = posterior._replace(
            mean=jax.vmap(self.geometry.wrap)(posterior.mean),
            observation_mean=jax.vmap(series.laws.sensor.function.range.wrap)(posterior.observation_mean),
        )
        return Smoothing(posterior, log_likelihood, Report(report.rejected, last_move=move)), status

    def _update(self, state: State, now: Series, affine: bool) -> tuple[State, Reading, Any]:
        """The update, and if `affine` the linearised sensor. `predict` triangularises the root."""
        y, seen, sensor, plan = now.y, now.seen, now.laws.sensor, self.plan
        image, noise = approximate(sensor, plan.rule, state.x, True)
        predicted, geometry = image.joint.rows(slice(len(y))), sensor.function.range
        cov = predicted.cov + noise.cov
        if image.deficit is not None:
            cov = cov - lanes.outer(image.deficit, image.deficit)
        innovation, rejected, line, move = geometry.minus(y, predicted.mean), None, None, None
        if plan.gate is not None:
            rejected = _outliers(plan.gate, lanes.join([predicted.root, noise.root], 1), innovation, seen)
            seen = seen & ~rejected
        if plan.updates > 1:
            after, log_likelihood, residual, line, move = self._iterate(state, sensor, y, seen)
        else:
            after, result = _condition(state, image, noise, innovation, seen, plan.rule.needs_triangle)
            log_likelihood, residual = result.log_likelihood, result.residual
            if affine:
                line, status = iteration.line_near(sensor, image, noise, y)
                after = after.failing(status)
        after = after.failing(flag(~jnp.isfinite(log_likelihood), Status.NOT_FINITE))
        residual, report = jnp.where(seen, residual, jnp.nan), Report(rejected, last_move=move)
        return (
            after,
            Reading(log_likelihood, geometry.wrap(predicted.mean), cov, innovation, residual, report),
            line,
        )

    def _iterate(self, prior: State, sensor: Conditional, y: Vector, seen: Mask) -> tuple[Any, ...]:
        """Update the prior again and again, with the sensor linearised about the last posterior."""
        plan, m, n = self.plan, len(y), len(prior.x.mean)

        def again(found: Any, _: None) -> tuple[Any, None]:
            last, *_, last_move = found
            line, status = iteration.line_near(sensor, *approximate(sensor, plan.rule, last.x, True), y)
            image = line.image(prior.x)._replace(status=last.failing(status).status)
            after, result = _condition(prior, image, line.noise, y - image.joint.mean[:m], seen)
            step = after.x.mean - last.x.mean
            move = iteration.size_of(step, after.x.mean, after.x.cov, prior.x.cov)
            if plan.damped:
                fraction = iteration.update_fraction(prior.x, last.x.mean, step, sensor, line, y, seen)
                after = after._replace(x=after.x._replace(mean=after.x.mean - (1 - fraction) * step))
            new = widen((after, result.log_likelihood, result.residual, line, move), prior)
            return new if plan.tolerance is None else choose(plan.settled(last_move), found, new), None

        blank = functools.partial(zeros, like=prior.x.root)
        line = Affine(blank(m, n), blank(m, 1)[:, 0], no_noise(m, prior.x.root))
        found = widen((prior, blank(1, 1)[0, 0], line.offset, line, blank(1, 1)[0, 0] + jnp.inf), prior)
        return lax.scan(again, varying_alike(found), length=plan.updates)[0]

    def _linearising_step(self, state: State, now: Series) -> tuple[State, Scalar, tuple[System, Report]]:
        """A step, with the affine model that takes the same belief to the same prediction."""
        updated, reading, sensor = self._update(state, now, affine=True)
        x = self._wrapped(updated.x)
        image, noise = approximate(now.laws.transition, self.plan.rule, x, True)
        line, status = linearise(now.laws.transition, image, noise)
        image = image._replace(joint=image.joint.rows(slice(len(x.mean))), status=status)
        after = self._advance(updated, image, noise)
        turns = after.x.mean - image.joint.mean + lanes.matvec(line.slope, x.mean - updated.x.mean)
        system = iteration.as_system(sensor, line._replace(offset=line.offset + turns))
        return after, reading.log_likelihood, (widen(system, after), reading.report)

    def _wrapped(self, x: Gaussian) -> Gaussian:
        return x._replace(mean=self.geometry.wrap(x.mean))

    def _advance(self, state: State, image: Image, noise: Noise) -> State:
        x, noise, status = settle(image, noise)
        x = self._wrapped(add_noise(x, noise))
        return widen(state._replace(x=x).failing(status, not_finite(lanes.diagonal(x.root))), state)


def _condition(
    state: State, image: Image, noise: Noise, innovation: Vector, seen: Mask, triangular: bool = True
) -> tuple[State, Conditioned]:
    if image.deficit is not None:
        image = image._replace(deficit=jnp.where(seen[:, None], image.deficit, 0))
    joint, noise, status = settle(image, noise)
    noise = noise if triangular else noise._replace(root=noise.root[:, : len(seen)])
    # A reading's deviation is rounding noise if it is that small beside the reading's own prediction.
    scale = jnp.maximum(state.scale, jnp.abs(lax.stop_gradient(joint.mean[: len(seen)])))
    joint_state = State(joint, None, scale, state.status).failing(status)
    after, result, _ = observe(joint_state, noise, innovation, seen, len(innovation) - 1)
    return widen(after, state), result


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
