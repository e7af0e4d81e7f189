"""The interacting-multiple-model filter. A step's arrays have the regimes first, and the lanes last.

Kim's smoother for a switching model: a Rauch-Tung-Striebel step for each pair of successive regimes.

It supposes that, given the next regime, later readings tell nothing more about this one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import factor_frozen, semidefinite_root
from jplg.core.gaussian import Gaussian, transform, with_noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Matrix, Vector
from jplg.core.regression import regressed
from jplg.core.status import Status, first, flag
from jplg.core.triangular import lower_root
from jplg.inference.batch import Batched, Cost, Outcome, batch_of, choose, widen
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import scan
from jplg.inference.schemes import noiseless
from jplg.inference.schemes.base import Halves, Posterior, Reading, Report, Smoothing, State, first_gaussian
from jplg.inference.schemes.conditional import Conditional, approximate, settle, whitened
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.inference.schemes.laws import laws_of, sensor_geometry_of
from jplg.inference.weighted_beliefs import SwitchingBelief
from jplg.methods.base import Rule
from jplg.models.lds import LDS
from jplg.models.markers import values
from jplg.models.switching import IMPOSSIBLE, Switching, alike, logarithm


class Chain(NamedTuple):
    """A switching model at each step.

    Attributes:
        runs: The `Laws` of each run of regimes that are alike, which are compiled once.
        transition: The probabilities of the next regime.
    """

    runs: list[Any]
    transition: Any


class Mixture(NamedTuple):
    """For each regime, its log probability and the parts of a `State`."""

    x: Gaussian
    scale: Array
    largest: Array
    log_probability: Vector
    status: Int[Array, "..."]


class SwitchingFilter(Halves):
    """Each regime has a filter. Before a step, it starts from the mixture of all that may lead to it."""

    belief_type = SwitchingBelief

    def __init__(self, inner: GaussianFilter, model: Switching) -> None:
        self.inner, self.gated = GaussianFilter(inner.plan._replace(gate=None), inner.geometry), inner
        self.geometry, self.runs = inner.geometry, alike(model.models)
        self.sensors = sensor_geometry_of(model)

    def prepare(self, model: Switching, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        runs, failures = zip(*(self._laws(run, window) for run in self.runs), strict=True)
        if belief is None:
            starts, statuses = zip(*map(jax.vmap(_start), self.runs), strict=True)
            x = Gaussian(*map(_side_by_side, zip(*starts, strict=True), (1, 2, 2)))
            log_probability = logarithm(model.first_probability())
            status = first(*(status.max(0) for status in statuses))
            largest = jnp.zeros(x.root.shape[-3:-1], x.mean.dtype)
        else:
            x, log_probability, status = Gaussian(*belief._regimes), belief._log_probability, belief.status
            largest = belief._largest
        scale = jnp.zeros((len(model.models), window.channels or 1), x.mean.dtype)
        parts: Any = map(Batched, (*x, scale, largest, log_probability, status), (2, 3, 3, 2, 2, 1, 0))
        mean, root, slack, *rest = parts
        return (
            Chain(list(runs), Batched(model.transition[..., None, :, :], 3)),
            Mixture(Gaussian(mean, root, slack), *rest),
            first(flag(~model.valid(), Status.INVALID_MODEL), *failures),
        )

    def _laws(self, run: Any, window: Window) -> tuple[Any, Int[Array, "..."]]:
        found = []

        def arrays(model: Any) -> tuple[list[Array], Array]:
            laws, failure = laws_of(model, window, self.inner.plan.rule)
            found.append(laws)
            return [leaf.array for leaf in jax.tree.leaves(laws)], failure

        stacked, failure = jax.vmap(arrays)(run)
        leaves, structure = jax.tree.flatten(found[0])
        pairs = zip(stacked, leaves, strict=True)
        after_time = [Batched(jnp.moveaxis(a, 0, -leaf.core), leaf.core + 1) for a, leaf in pairs]
        return structure.unflatten(after_time), failure.max(0)  # type: ignore[attr-defined]

    def belief(
        self, model: Any, state: Mixture, step: Array, observed: Array, report: Report
    ) -> SwitchingBelief:
        rejected = None if self.gated.plan.gate is None else report.rejections(step)
        return SwitchingBelief(
            state.x[:3], state.largest, state.log_probability, step, state.status, self.geometry, rejected
        )

    def cost(self, model: Switching, window: Window) -> Cost:
        own = self.inner.cost(model, window)
        return own._replace(points=len(model.models) * max(own.rows, own.points))

    def each(self, function: Callable[..., PyTree], chain: Chain, regimes: PyTree) -> PyTree:
        """`function(laws, arrays)` for each regime, on its own row of the arrays in `regimes`."""
        results, done = [], 0
        for laws, run in zip(chain.runs, self.runs, strict=True):
            own = slice(done, done + len(run.initial_mean))
            results.append(jax.vmap(function)(laws, jax.tree.map(lambda a, own=own: a[own], regimes)))
            done = own.stop
        return jax.tree.map(lambda *rows: jnp.concatenate(widen(rows, rows)), *results)

    def first(self, problem: Problem) -> Mixture:
        def one(laws: Any, own: Any) -> State:
            return noiseless.with_scale(self.geometry, _regime(own, state.status), laws.sensor)

        state = super().first(problem)
        # Mixing gives each regime the rounding of all.
        state = state._replace(largest=jnp.broadcast_to(state.largest.max(0), state.largest.shape))
        after = self.each(one, jax.tree.map(lambda a: a[0], problem.series.laws), state[:3])
        return state._replace(scale=after.scale, largest=after.largest)

    def moments(self, state: Mixture, laws: Chain) -> tuple[Vector, Matrix]:
        weights = jax.nn.softmax(state.log_probability, 0)
        return _mixture_moments(self.geometry, weights, state.x.mean, _covariances(state.x))

    def update(self, state: Mixture, now: Series) -> tuple[Mixture, Reading]:
        return self._update(state, now, self.inner.triangular_update)

    def online_update(self, state: Mixture, now: Series) -> tuple[Mixture, Reading]:
        return self._update(state, now, self.inner.online_update)

    def _update(self, state: Mixture, now: Series, update: Callable[..., PyTree]) -> tuple[Mixture, Reading]:
        def on(now: Series, half: Callable[..., PyTree]) -> PyTree:
            return self.each(
                lambda laws, own: half(_regime(own, state.status), now._replace(laws=laws)),
                now.laws,
                state[:3],
            )

        y, rejected = now.y, None
        if (
            self.gated.plan.gate is not None
        ):  # A reading passes if any regime that is possible could have made it.
            rejected = (on(now, self.gated.rejected) | (state.log_probability < IMPOSSIBLE / 2)[:, None]).all(
                0
            )
            now = Series(now.laws, jnp.where(rejected, jnp.nan, y))
        after, readings = on(now, update)
        joint = state.log_probability + readings.log_likelihood
        total = jax.nn.logsumexp(joint, 0)
        mean, cov = _mixture_moments(
            self.sensors, jax.nn.softmax(state.log_probability, 0), readings.mean, readings.cov
        )
        innovation, move = self.sensors.minus(y, mean), readings.report.last_move
        report = Report(
            rejected, last_move=None if move is None else move.max(0), probability=jax.nn.softmax(joint, 0)
        )
        log_likelihood = total - jax.nn.logsumexp(state.log_probability, 0)
        return (
            Mixture(after.x, after.scale, state.largest, joint - total, after.status.max(0)),
            Reading(log_likelihood, mean, cov, innovation, whitened(cov, innovation, now.seen), report),
        )

    def predict(self, state: Mixture, laws: Chain) -> Mixture:
        weights, log_probability = _mixing(state.log_probability, laws.transition)
        mixed = jax.vmap(lambda weights: _merged(self.geometry, weights, state.x), 1)(weights)

        def one(laws: Any, own: Any) -> State:
            return self.inner.predict(_regime(own, state.status), laws)

        after = self.each(one, laws, (mixed, *state[1:3]))
        return widen(
            Mixture(after.x, after.scale, state.largest, log_probability, after.status.max(0)), state
        )

    def smooth(self, problem: Problem) -> Outcome:
        return _smooth(self, problem)


def _regime(own: tuple[Gaussian, Vector, Vector], status: Int[Array, "..."]) -> State:
    x, scale, largest = own
    return State(x, None, scale, status, largest=largest)


def _start(model: Any) -> tuple[Gaussian, Int[Array, "..."]]:
    if isinstance(model, LDS):
        space = model.state_space()
        initial, status = space.initial, space.status
    else:
        initial, valid = factor_frozen(values(model.initial_cov))
        status = flag(~valid, Status.INVALID_MODEL)
    finite = jnp.isfinite(model.initial_mean).all(-1)
    return first_gaussian(model.initial_mean, initial), first(status, flag(~finite, Status.INVALID_MODEL))  # type: ignore[arg-type]


def _side_by_side(runs: tuple[Array, ...], core: int) -> Array:
    """Join arrays that have their regimes first. In the result the regimes follow the batch axes."""
    moved = [Batched(jnp.moveaxis(a, 0, -core - 1), core + 1) for a in runs]
    batch = batch_of({"the models' starts": moved})
    return jnp.concatenate([a.broadcast(batch) for a in moved], -core - 1)


def _covariances(x: Gaussian) -> Array:
    return jax.vmap(lambda x: x.cov)(x)


def _mixing(log_probability: Vector, transition: Matrix) -> tuple[Matrix, Vector]:
    """The probability of regime i given that j follows, and the log probability that j does.

    Logarithms let a regime come back after its probability has fallen below the smallest float.
    """
    largest = lax.stop_gradient(log_probability[:, None] + logarithm(transition)).max(0)
    # The cap binds only where a transition is impossible, and keeps the derivative by that entry finite.
    terms = transition * jnp.exp(jnp.minimum(log_probability[:, None] - largest, 80))
    total = terms.sum(0)
    reached = (total > 0) & (largest > IMPOSSIBLE / 2)
    total = jnp.where(reached, total, 1)
    weights = jnp.where(reached, terms / total, jax.nn.softmax(log_probability, 0)[:, None])
    return weights, jnp.where(reached, largest + jnp.log(total), IMPOSSIBLE)


def _mixture_moments(geometry: Geometry, weights: Vector, means: Array, covs: Array) -> tuple[Vector, Matrix]:
    mean, between = geometry.moments(jnp.swapaxes(means, 0, 1), weights)
    return mean, between + (weights[:, None, None] * covs).sum(0)


def _merged(geometry: Geometry, weights: Vector, x: Gaussian) -> Gaussian:
    """The Gaussian with a mixture's moments. The slack has the derivatives, as √weight has none at zero."""
    mean, cov = _mixture_moments(geometry, weights, x.mean, _covariances(x))
    offsets = jax.vmap(geometry.minus, (0, None))(x.mean, mean)
    roots = jnp.concatenate(widen([x.root, offsets[:, :, None]], offsets), 2)
    roots = roots * jnp.sqrt(lax.stop_gradient(weights))[:, None, None]
    columns = jnp.swapaxes(lax.stop_gradient(roots), 0, 1)
    return Gaussian(mean, lower_root(columns.reshape(len(mean), -1, columns.shape[-1])), change(cov))


class _Smoothed(NamedTuple):
    """Each regime's moments and probability, given all the readings."""

    mean: Array
    cov: Array
    probability: Vector
    status: Int[Array, "..."]


def _smooth(scheme: Any, problem: Problem) -> Outcome:
    def forward(state: Any, now: Series) -> tuple[Any, ...]:
        updated, reading = scheme.update(state, now)
        return scheme.predict(updated, now.laws), reading.log_likelihood, (updated, reading.report.rejected)

    start = scheme.first(problem)
    filtered = scan(forward, start, problem.series, problem.lengths)
    (updated, rejected), rows = filtered.outputs, problem.series
    rows = rows if rejected is None else Series(rows.laws, jnp.where(rejected, jnp.nan, rows.y))
    status, read = filtered.state.status, rows.seen.any(1).astype(jnp.int32)
    more = lax.cumsum(read, reverse=True) > read
    nothing = _Smoothed(*map(jnp.zeros_like, (*start.x[:2], start.log_probability)), status)  # type: ignore[call-arg]
    series = (rows, updated, more)
    posterior, probability = scan(functools.partial(_back, scheme), nothing, series, reverse=True).outputs
    return Smoothing(posterior, filtered.log_likelihood, Report(rejected, probability=probability)), status


def _back(scheme: Any, later: _Smoothed, given: Any) -> tuple[_Smoothed, None, tuple[Posterior, Vector]]:
    (now, filtered, more), geometry, rule = given, scheme.geometry, scheme.inner.plan.rule

    def pair(law: Conditional, following: tuple[Vector, Matrix], x: Gaussian) -> tuple[Array, ...]:
        """The moments of x, the mean of the next state, and the covariance of that with x."""
        image, noise = settle(*approximate(law, rule, x, True))
        joint, n = with_noise(image.joint, noise), len(x.mean)
        ahead = joint.rows(slice(n))
        mean, cov = choose(more, following, (ahead.mean, ahead.cov))
        matrix, rest = regressed(joint, jnp.ones((n, 1), bool))
        gain = -matrix[n:, :n]
        return (
            x.mean + lanes.matvec(gain, geometry.minus(mean, ahead.mean)),
            rest.rows(slice(n, None)).cov + lanes.sandwich(gain, cov),
            mean,
            lanes.outer(cov, gain),
        )

    def leading_to(laws: Any, following: tuple[Vector, Matrix]) -> tuple[Array, ...]:
        return jax.vmap(functools.partial(pair, laws.transition, following))(filtered.x)

    # From here the first axis is this regime, and the second the next.
    means, covs, next_means, lags = (
        jnp.swapaxes(a, 0, 1) for a in scheme.each(leading_to, now.laws, later[:2])
    )
    weights, log_next = _mixing(filtered.log_probability, now.laws.transition)
    both = weights * jnp.where(more, later.probability, jax.nn.softmax(log_next, 0))
    both = both / both.sum((0, 1))
    probability = both.sum(1)
    possible = probability[:, None] > jnp.finfo(both.dtype).tiny ** 0.25
    onward = jnp.where(possible, both / jnp.where(possible, probability[:, None], 1), now.laws.transition)
    own = jax.vmap(functools.partial(_mixture_moments, geometry))(onward, means, covs)
    mean, cov = _mixture_moments(geometry, probability, *own)
    pairs, means, next_means, lags = (a.reshape(-1, *a.shape[2:]) for a in (both, means, next_means, lags))
    offsets, next_offsets = (
        geometry.minus(points, geometry.average(points, pairs)[:, None])
        for points in (jnp.swapaxes(a, 0, 1) for a in (means, next_means))
    )
    lag = (pairs[:, None, None] * lags).sum(0) + (next_offsets[:, None] * offsets * pairs).sum(2)
    readings = scheme.each(lambda laws, own: missing_readings(laws.sensor, rule, now, *own), now.laws, own)
    posterior = Posterior(mean, cov, lag, *_mixture_moments(scheme.sensors, probability, *readings))
    return widen(_Smoothed(*own, probability, later.status), later), None, (posterior, probability)


def missing_readings(
    sensor: Conditional, rule: Rule, now: Series, mean: Vector, cov: Matrix
) -> tuple[Vector, Matrix]:
    """The moments of the readings that are missing, given the state's and the noise in the others."""
    x = Gaussian(mean, semidefinite_root(cov)[0], change(cov))
    (value, *_), noise = settle(*approximate(sensor, rule, x, False))
    matrix, rest = regressed(Gaussian(jnp.zeros_like(value.mean), *noise), now.seen)
    error = jnp.where(now.seen, sensor.function.range.minus(now.y, value.mean), 0)
    return value.mean + error - lanes.matvec(matrix, error), transform(matrix, value).cov + rest.cov
