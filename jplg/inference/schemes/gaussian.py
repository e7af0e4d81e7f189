"""The extended, sigma-point and assumed-density filters, which differ only in their rule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg.core import lanes, rounding
from jplg.core.factored import ORDER, factor_frozen
from jplg.core.gaussian import Conditioned, Gaussian, Noise, add_noise, triangularized
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, first, flag
from jplg.inference.batch import Batched, Cost, Outcome, choose, widen
from jplg.inference.belief import Belief, pack
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import scan
from jplg.inference.schemes import charts, iteration, noiseless
from jplg.inference.schemes.base import (
    RESOLUTION,
    Halves,
    Reading,
    Report,
    Smoothing,
    State,
    first_gaussian,
    lost_move,
    not_finite,
    observe,
    outliers,
)
from jplg.inference.schemes.conditional import Conditional, Laws, approximate, no_noise, settle
from jplg.inference.schemes.laws import laws_of
from jplg.inference.schemes.linearising import Affine, linearise
from jplg.methods.base import Image, zeros
from jplg.methods.extended import Extended
from jplg.methods.options import MethodPlan
from jplg.models.markers import values


class GaussianFilter(Halves):
    """Each half of a step replaces its function by a Gaussian, and then is the Kalman filter's."""

    draws = lags = True

    def __init__(self, plan: MethodPlan, geometry: Geometry) -> None:
        iterates = plan.updates > 1 or (plan.smooths and (plan.passes > 1 or plan.trajectory is not None))
        if type(plan.rule) is Extended and not iterates:
            plan = plan._replace(rule=charts.AtAnchors())
        self.plan, self.geometry = plan, geometry
        if isinstance(plan.rule, Extended):
            self.exact_order = ORDER

    def prepare(self, model: Any, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        laws, failure = laws_of(model, window, self.plan.rule)
        if (guide := self.plan.trajectory) is not None and self.plan.smooths:
            if guide.shape[-2:] != (window.steps, model.dim):
                raise ValueError(
                    f"Iterated's trajectory must have shape (..., {window.steps}, {model.dim}), a state for "
                    f"each row of y; got {guide.shape}."
                )
            laws = laws._replace(guide=Batched(guide.astype(model.initial_mean.dtype), 2))
        return laws, self.start(model, window, belief), failure

    def start(self, model: Any, window: Window, belief: Any) -> Any:
        """The first state, as `Batched` arrays."""
        if belief is None:
            initial, valid = factor_frozen(values(model.initial_cov))
            x = first_gaussian(model.initial_mean, initial)
            status = flag(~(valid & jnp.isfinite(x.mean).all(-1)), Status.INVALID_MODEL)
        else:
            own, status = belief._arrays, belief.status
            x = Gaussian(belief._mean, own["root"], own["slack"])
        scale, none = (jnp.zeros(size, x.mean.dtype) for size in (window.channels or 1, x.root.shape[-1]))
        largest = none if belief is None else belief._arrays.get("largest", none)
        return State(x, None, scale, status, largest=largest).batched()

    def first(self, problem: Problem) -> State:
        sensor = jax.tree.map(lambda a: a[0], problem.series.laws.sensor)
        return noiseless.with_scale(self.geometry, super().first(problem), sensor)

    def belief(self, model: Any, state: State, step: Array, observed: Array, report: Report) -> Belief:
        own = state.x._asdict() | {"directions": state.directions, "largest": state.largest}
        packed, layout = pack(own, step.shape)
        rejected, converged = None if self.plan.gate is None else report.rejections(step), None
        if self.plan.updates > 1:
            converged = (
                jnp.ones_like(observed) if report.last_move is None else self.plan.settled(report.last_move)
            )
        fields = state.x.mean, packed, step, state.status, layout, model.dim, rejected, converged
        return Belief(*fields, _geometry=self.geometry)

    def cost(self, model: Any, window: Window) -> Cost:
        return Cost(window.steps, model.dim + (window.channels or 0), self.plan.rule.points(model.dim))

    def moments(self, state: State, laws: Laws) -> tuple[Vector, Matrix]:
        return self.geometry.wrap(state.x.mean), state.x.cov

    def update(self, state: State, now: Series) -> tuple[State, Reading]:
        return self.sense(state, now, affine=False)[:2]

    def predict(self, state: State, laws: Laws) -> State:
        return self.move(state, laws, affine=False)[0]

    def sense(
        self, state: State, now: Series, affine: bool, triangular: bool = False
    ) -> tuple[State, Reading, Any, Matrix | None]:
        """The update. Also, if `affine`, the linearised sensor, and the matrix that `charts.join` applied.

        Unless its root is to be `triangular`, or the rule needs that, `predict` makes it so.
        """
        triangular |= self.plan.rule.needs_triangle
        anchor, step = charts.split(self.geometry, state.x)
        now = now._replace(laws=now.laws._replace(sensor=charts.anchored(now.laws.sensor, anchor)))
        after, reading, line = self._update(state._replace(x=step), now, affine, triangular)
        x, turn = charts.join(self.geometry, anchor, after.x)
        if turn is not None and triangular:
            x = triangularized(x)
        return after._replace(x=x), reading, line, turn

    def move(self, state: State, laws: Laws, affine: bool) -> tuple[State, Any]:
        """The prediction. Also, if `affine`, the slope and the noise that take an error to the next one."""
        anchor, step = charts.split(self.geometry, state.x)
        step = step._replace(mean=self.geometry.local.wrap(step.mean))
        target = charts.destination(self.geometry, laws.transition, anchor, step.mean)
        law, line = charts.anchored(laws.transition, anchor, target), None
        image, noise = approximate(law, self.plan.rule, step, affine)
        if affine:
            line, status = linearise(law, image, noise, self.plan.smooths)
            source = image.source._replace(jointly=False) if image.source and image.source.exact else None
            image = image._replace(joint=image.joint.rows(slice(law.size)), status=status, source=source)
        image, noise = settle(image, noise)
        x = add_noise(image.joint, noise, image.source)
        status = first(jnp.asarray(image.status), lost_move(step, x, noise.root))
        x = x._replace(mean=self.geometry.local.wrap(x.mean))
        # Only a rule that evaluates several points moves the mean away from the target.
        if target is not None and type(self.plan.rule) in (Extended, charts.AtAnchors):
            x = x._replace(mean=self.geometry.merge(target, x.mean))
        elif target is not None:
            x, turn = charts.join(self.geometry, target, x)
            x = triangularized(self._wrapped(x))
            line = None if line is None or turn is None else line.turned(turn)
        return widen(state._replace(x=x).failing(status, not_finite(lanes.diagonal(x.root))), state), line

    def triangular_update(self, state: State, now: Series) -> tuple[State, Reading]:
        after, reading, *_ = self.sense(state, now, affine=False, triangular=True)
        return after._replace(x=self._wrapped(after.x)), reading

    def online_update(self, state: State, now: Series) -> tuple[State, Reading]:
        after, reading = self.triangular_update(state, now)
        return noiseless.with_exact_states(state, after, now.laws.sensor), reading

    def rejected(self, state: State, now: Series) -> Mask:
        """What the gate alone says of a step's readings."""
        rejected = self.update(*lax.stop_gradient((state, now)))[1].report.rejected
        assert rejected is not None
        return rejected

    def smooth(self, problem: Problem) -> Outcome:
        """The linear smoother, on the model as the filter or the last pass linearised it."""
        (found, _, anchors), status = self.linearised(problem)
        posterior = charts.join_posterior(self.geometry, anchors, found.posterior)
        posterior = posterior._replace(
            mean=jax.vmap(self.geometry.wrap)(posterior.mean),
            observation_mean=jax.vmap(problem.series.laws.sensor.function.range.wrap)(
                posterior.observation_mean
            ),
        )
        return found._replace(posterior=posterior), status

    def linearised(self, problem: Problem) -> Outcome:
        """The `Smoothing` of the steps from anchors; the linear problem with its damping; the anchors."""
        start, series, plan, geometry = self.first(problem), problem.series, self.plan, self.geometry
        laws, system, report, anchors, status = series.laws, None, Report(), None, start.status
        if laws.guide is None or plan.gate is not None or geometry.rotations:
            filtered = scan(self._linearising_step, start, series, problem.lengths)
            (system, report, (anchors, targets)), status = filtered.outputs, filtered.state.status
        if anchors is not None:
            # Every pass works on the steps from the filter's predicted rotations.
            laws = Laws(
                charts.anchored(laws.transition, anchors, targets),
                charts.anchored(laws.sensor, anchors),
                guide=None if laws.guide is None else jax.vmap(geometry.minus)(laws.guide, anchors),
            )
        y = series.y if report.rejected is None else jnp.where(report.rejected, jnp.nan, series.y)
        start = start._replace(x=charts.split(geometry, start.x)[1], status=status)
        problem = Problem(Series(laws, y), start, problem.lengths)
        posterior, log_likelihood, move, status, (system, shift) = iteration.smooth(plan, problem, system)
        if move is None and report.last_move is not None:
            move = jnp.where(jnp.isnan(y).all(1), 0, report.last_move).max(0)
        found = Smoothing(posterior, log_likelihood, Report(report.rejected, last_move=move))
        return (found, (iteration.as_arrays(system, problem, status), shift), anchors), status

    def _update(
        self, state: State, now: Series, affine: bool, triangular: bool
    ) -> tuple[State, Reading, Any]:
        y, seen, sensor, plan = now.y, now.seen, now.laws.sensor, self.plan
        image, noise = approximate(sensor, plan.rule, state.x, True)
        predicted, geometry = image.joint.rows(slice(len(y))), sensor.function.range
        cov = predicted.cov + noise.cov
        if image.deficit is not None:
            cov = cov - lanes.outer(image.deficit, image.deficit)
        innovation, rejected, line, move = geometry.minus(y, predicted.mean), None, None, None
        if plan.gate is not None:
            rejected = outliers(plan.gate, lanes.join([predicted.root, noise.root], 1), innovation, seen)
            seen = seen & ~rejected
        if plan.updates > 1:
            after, log_likelihood, residual, line, move = self._iterate(state, sensor, y, seen)
        else:
            after, result = _condition(state, image, noise, innovation, seen, triangular)
            log_likelihood, residual = result.log_likelihood, result.residual
            if affine:
                line, status = linearise(sensor, image, noise, plan.smooths, y)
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
            line, status = linearise(sensor, *approximate(sensor, plan.rule, last.x, True), True, y)
            line = line.triangular()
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
        return lax.scan(again, found, length=plan.updates)[0]

    def _linearising_step(self, state: State, now: Series) -> tuple[State, Scalar, Any]:
        """A step, with the affine model that makes the same prediction, and that model's anchors."""
        updated, reading, sensor, turn = self.sense(state, now, affine=True)
        after, line = self.move(updated, now.laws, affine=True)
        (anchor, _), (target, following) = (charts.split(self.geometry, s.x) for s in (state, after))
        slope, mean = line.slope, updated.x.mean
        if turn is not None:
            slope = lanes.matmul(slope, turn)
            mean = Geometry(rotations=self.geometry.rotations).minus(mean, anchor)
        system = iteration.as_system(
            sensor, Affine(slope, following.mean - lanes.matvec(slope, mean), line.noise)
        )
        return after, reading.log_likelihood, (widen(system, after), reading.report, (anchor, target))

    def _wrapped(self, x: Gaussian) -> Gaussian:
        return x._replace(mean=self.geometry.wrap(x.mean))


def _condition(
    state: State, image: Image, noise: Noise, innovation: Vector, seen: Mask, triangular: bool = True
) -> tuple[State, Conditioned]:
    if image.deficit is not None:
        image = image._replace(deficit=jnp.where(seen[:, None], image.deficit, 0))
    image, noise = settle(image, noise)
    joint, m, (mean, root, _) = image.joint, len(seen), lax.stop_gradient(state.x)
    value, image_root, slope = lax.stop_gradient((joint.mean[:m], joint.root[:m, : len(mean)], image.slope))
    if slope is None:
        size = rounding.size_at_points(mean, lanes.diagonal(root), image_root)
    else:
        size = lanes.matvec(jnp.abs(slope), jnp.abs(mean))
    before = state._replace(x=joint).failing(jnp.asarray(image.status, jnp.int32))
    size = jnp.maximum(size, jnp.abs(value))
    after, result, _ = observe(
        before, noise, innovation, seen, m - 1, image.source, size, triangular=triangular
    )
    # A reading's deviation is rounding noise if it is that small beside the reading's own prediction.
    tiny = lanes.diagonal(result.innovation_root) <= RESOLUTION * jnp.finfo(root.dtype).eps * jnp.abs(value)
    certain = (seen & tiny & (lanes.diagonal(noise.root[:m, :m]) == 0)).any(0)
    status = first(before.status, flag(certain, Status.SINGULAR), after.status)
    return widen(after._replace(status=status), state), result
