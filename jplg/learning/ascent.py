"""Climb a likelihood in rounds, each in coordinates that are scaled to the point where it starts.

Scaled steps make a fit independent of units. Scaling again as the model improves lets it start far away.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jplg._jax.compiling import quick_jit
from jplg.core.checks import concrete
from jplg.core.optimize import Limits, Minimum, descend, iterate, progress_bar, select, trimmed
from jplg.learning.pooling import Pool, by_epochs

FIRST_ROUND, LONGEST_ROUND = 40, 200  # Rounds double in length between these.
STALE = 0.05  # After gaining this many nats a reading, coordinates are too old to vouch for convergence.
NUDGE = 0.01  # A singular covariance is a saddle point of its root, so the first round starts beside it.


class Chart(eqx.Module):
    """Coordinates about a point, in which a unit step costs about one nat per time step."""

    @abc.abstractmethod
    def origin(self, nudge: Any) -> PyTree:
        """The coordinates of the point, with covariance roots moved by `nudge`."""

    @abc.abstractmethod
    def __call__(self, coordinates: PyTree) -> PyTree:
        """The point at these coordinates."""


class Family(eqx.Module):
    """A set of models to search."""

    @abc.abstractmethod
    def model(self, point: PyTree) -> Any:
        """The model at a point."""

    def subject(self, point: PyTree) -> PyTree:
        """What a penalty is a function of."""
        return self.model(point)

    @abc.abstractmethod
    def survey(self, point: PyTree, pool: Pool) -> tuple[Chart, Array]:
        """Coordinates about a point, and its log-likelihood."""


class Problem(NamedTuple):
    """Maximise the log-likelihood less `penalty(subject)` and `shrinkage * |coordinates|² / 2`."""

    family: Family
    pool: Pool
    penalty: Callable[[Any], Any] | None
    shrinkage: Any


class Summit(NamedTuple):
    """The best point so far. `history` holds the penalised log-likelihood of the best after each step."""

    point: PyTree
    log_likelihood: Array
    converged: Array
    steps: Array
    history: Array


class _Progress(NamedTuple):
    summit: Summit
    chart: Chart  # About the latest point, which the nudge may have left below the best.
    score: Array  # Of the latest point.
    best_score: Array
    length: Array  # Of the next round.
    nudge: Array
    done: Array


def ascend(
    problem: Problem,
    start: PyTree,
    optimizer: optax.GradientTransformation | None,
    max_steps: int,
    tolerance: float,
    progress: bool,
    label: str,
) -> Summit:
    """The best point found from `start`, which is `start` itself if nothing is better."""
    # An optimiser's schedule, and a prior that is centred on the start, both need their coordinates kept.
    single = optimizer is not None or bool(problem.shrinkage > 0)
    capacity = max_steps if single else LONGEST_ROUND
    if optimizer is not None and problem.pool.batches:
        optimizer = by_epochs(optimizer, problem.pool.batches)

    chart, log_likelihood, score = _survey(problem, start)
    if concrete(score) and not np.isfinite(score):
        raise ValueError(
            f"The starting model has log-likelihood {log_likelihood} and penalised score {score}; both must "
            "be finite. jplg.filter(model, y, u).status says which trajectories fail, and why."
        )
    state = _begin(start, chart, log_likelihood, score, max_steps, max_steps if single else FIRST_ROUND)

    def one_round(state: _Progress) -> _Progress:
        limits = Limits(state.length, np.float32(tolerance), np.float32(1))
        args = state.chart, problem
        found = descend(_loss, _origin(state.chart, state.nudge), args, optimizer, capacity, limits, bar)
        point = _locate(state.chart, found.params)
        return _conclude(problem, state, found, point, _survey(problem, point), limits, single)

    with progress_bar(max_steps, label, progress) as bar:
        state = iterate(one_round, state)
    return state.summit._replace(history=trimmed(state.summit.history, state.summit.steps))


def _loss(coordinates: PyTree, chart: Chart, problem: Problem, batch: Any = None) -> Array:
    """Nats per reading, on all the data or estimated from one mini-batch."""
    point = chart(coordinates)
    pool = problem.pool if batch is None else problem.pool.batch(batch)
    cost = _penalty(problem, point) + _prior(problem, coordinates)
    return cost / problem.pool.readings - pool.log_likelihood(problem.family.model(point)) / pool.readings


def _penalty(problem: Problem, point: PyTree) -> Any:
    return 0 if problem.penalty is None else problem.penalty(problem.family.subject(point))


def _prior(problem: Problem, coordinates: PyTree) -> Array:
    return problem.shrinkage * jnp.sum(ravel_pytree(coordinates)[0] ** 2) / 2


@quick_jit
def _survey(problem: Problem, point: PyTree) -> tuple[Chart, Array, Array]:
    chart, log_likelihood = problem.family.survey(point, problem.pool)
    penalty = _penalty(problem, point)
    if jnp.ndim(penalty):
        raise ValueError(f"penalty must return a scalar; got shape {jnp.shape(penalty)}.")
    return chart, log_likelihood, jnp.asarray(log_likelihood - penalty, log_likelihood.dtype)


@quick_jit
def _origin(chart: Chart, nudge: Array) -> PyTree:
    return chart.origin(nudge)


@quick_jit
def _locate(chart: Chart, coordinates: PyTree) -> PyTree:
    return chart(coordinates)


@quick_jit
def _begin(start: PyTree, chart: Chart, value: Array, score: Array, max_steps: int, length: int) -> _Progress:
    summit = Summit(start, value, jnp.zeros((), bool), jnp.int32(0), jnp.full(max_steps + 1, score))
    done = ~jnp.isfinite(score) | (max_steps == 0)
    return _Progress(summit, chart, score, score, jnp.int32(min(length, max_steps)), jnp.float32(NUDGE), done)


@quick_jit
def _conclude(
    problem: Problem,
    state: _Progress,
    found: Minimum,
    point: PyTree,
    survey: tuple[Chart, Array, Array],
    limits: Limits,
    single: bool,
) -> _Progress:
    """Take in a round's result, and decide whether another is needed."""
    chart, log_likelihood, score = survey
    summit, readings = state.summit, problem.pool.readings
    score = (score - _prior(problem, found.params)).astype(state.score.dtype)
    # A gain within rounding could be a loss by another order of summation.
    rounding = 4 * jnp.finfo(score.dtype).eps * jnp.maximum(jnp.abs(state.best_score), readings)
    sound = jnp.isfinite(score)
    better = sound & (score > state.best_score + jnp.where(state.nudge > 0, rounding, -rounding))
    better &= score > summit.history[0] + rounding
    point, log_likelihood, best_score = select(
        better, (point, log_likelihood, score), (summit.point, summit.log_likelihood, state.best_score)
    )

    since = jnp.arange(summit.history.size) - summit.steps
    climb = jax.lax.cummax(-readings * found.history)[jnp.clip(since, 0, found.history.size - 1)]
    history = jnp.where(since > 0, jnp.maximum(summit.history, climb), summit.history).astype(score.dtype)
    steps = summit.steps + found.steps
    remaining = summit.history.size - 1 - steps

    gain = (score - state.score) / readings
    converged = found.converged & sound & (single | (gain < STALE))
    stuck = (state.nudge == 0) & ~(gain > jnp.maximum(limits.tolerance, rounding / readings))
    done = converged | stuck | single | (remaining <= 0) | ((state.nudge == 0) & (found.steps == 0))
    chart, score = select(sound, (chart, score), (state.chart, state.score))
    length = jnp.minimum(jnp.minimum(2 * state.length, LONGEST_ROUND), remaining)
    summit = Summit(point, log_likelihood, converged, steps, history)
    return _Progress(summit, chart, score, best_score, length, 0 * state.nudge, done)
