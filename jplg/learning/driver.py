"""The one search behind `fit`, `refine` and `maximize_likelihood`. Every array has a row for each problem.

It climbs in rounds, each in coordinates that are scaled to the point where it starts. Scaled steps make a fit
independent of units, and scaling again as the model improves lets it start far away. The first round may have
several starts. Where the coordinates are few, the curvature at the end of a round decides whether that is a
maximum, and whitens the next round.
"""

import abc
import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree
from tqdm import tqdm

from jplg.core.backend import AnyArray, matvec, namespace
from jplg.core.checks import concrete
from jplg.core.lbfgs import WINDOW, Descent, Limits, select
from jplg.core.optimize import Evaluate, Minima, Proposer, Rows, descend, iterate, once, progress_bar, take
from jplg.core.pytrees import replaced
from jplg.learning.problems import Problems

FIRST_ROUND, LONGEST_ROUND = 20, 200  # Rounds double in length between these.
# A round's scaling is fitted at its start. If it gains more nats a reading than this, another round must
# confirm convergence.
_LARGE_GAIN = 0.05
_TRIALS = 3.0  # A round ends early if its steps take more evaluations than this, on average...
_SLOW_GAIN = 0.1  # ...and so does the search, if the round gained fewer nats than this.
_TRAILING = 10  # A start is dropped if it trails the best by this many times its last four steps' gain.
_MARGIN = 0.01  # Nats. A start that could pass the best by no more than this is not waited for.
_OFF_SADDLE = 0.3  # The length of the step that leaves one.
_MOST_AT_ONCE = 2**24  # Numbers in the optimiser's memory.

Positions = Float[AnyArray, "K P"]


class Stop(enum.IntEnum):
    """Why a search ended."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    STALLED = 2
    UNBOUNDED = 3
    NOT_STARTED = 4


class Chart(eqx.Module):
    """Coordinates about a point, in which a unit step costs about one nat per reading."""

    @abc.abstractmethod
    def origin(self, nudge: Any) -> PyTree:
        """The coordinates of the point, with covariance roots moved by `nudge`."""

    @abc.abstractmethod
    def __call__(self, coordinates: PyTree) -> PyTree:
        """The point at these coordinates."""


class Affine(Chart):
    """For a point that is a vector. A `matrix` of the point's own shape holds a diagonal."""

    point: AnyArray
    matrix: AnyArray

    def origin(self, nudge: Any) -> PyTree:
        return np.zeros(self.point.shape, self.point.dtype)

    def __call__(self, coordinates: PyTree) -> PyTree:
        diagonal = self.matrix.ndim == self.point.ndim
        return self.point + (self.matrix * coordinates if diagonal else matvec(self.matrix, coordinates))


class Survey(NamedTuple):
    """Coordinates about each point, and where in them a round begins."""

    chart: Chart
    origin: Positions


class Starts(NamedTuple):
    """Several places to begin, and when to give one up.

    Attributes:
        positions: A row of NaN is no start.
        mirror: `(K, P)`: where each coordinate's sign has no effect, the position of its zero; or `-inf`.
        radius: Two searches this close in every coordinate will end at one maximum.
        patience: A search is dropped if it trails the best by this many times its next step's promise.
    """

    positions: Float[AnyArray, "K starts P"]
    mirror: Positions
    radius: Any = 0.0
    patience: float = 100.0


class Settings(NamedTuple):
    """`tolerance` is in nats per reading. An optax schedule and a prior about the start need `one_round`."""

    max_steps: int
    tolerance: Any
    progress: bool
    label: str
    one_round: bool = False
    window: int = WINDOW
    dense: bool = True


class Objectives(abc.ABC):
    """What is maximised for each of the `problems`. `which` names the problem of each row."""

    problems: Problems
    size: int  # About how many coordinates a problem has.
    copies: int = 1  # The most starts that a problem has.

    @abc.abstractmethod
    def losses(self, which: Rows, chart: Chart) -> Evaluate:
        """Minus the penalised log-likelihood per reading, and its gradient."""

    @abc.abstractmethod
    def survey(self, which: Rows, point: PyTree) -> Survey:
        """Coordinates about the points."""

    def begin(self, which: Rows, point: PyTree) -> tuple[Survey, Float[AnyArray, " K"]]:
        """The first round's coordinates, and the loss at the points."""
        survey = self.survey(which, point)
        return survey, self.losses(which, survey.chart)(0 * survey.origin)[0]

    @abc.abstractmethod
    def moved(self, which: Rows, chart: Chart, position: Positions) -> tuple[PyTree, Float[AnyArray, " K"]]:
        """The points at these positions, and their penalties."""

    def starts(self, which: Rows, survey: Survey) -> Starts | None:
        """The first is the origin. The others lie in pairs about it, near and far, by a fixed seed."""
        if self.copies == 1:
            return None
        steps = np.random.default_rng(0).normal(size=(self.copies // 2, survey.origin.shape[1]))
        steps *= (np.geomspace(1, 10, len(steps)) / np.linalg.norm(steps, axis=1))[:, None]
        steps = np.vstack([0 * steps[:1], steps, -steps])[None, : self.copies].astype(survey.origin.dtype)
        return Starts(survey.origin[:, None] + steps, np.full(survey.origin.shape, -np.inf))

    def proposer(self, which: Rows, survey: Survey) -> Proposer | None:
        """What steps in the place of L-BFGS."""
        return None


class Curvature(NamedTuple):
    """The loss's gradient; and the eigenvectors and eigenvalues of its Hessian, scaled to a unit diagonal."""

    gradient: Positions
    directions: Float[AnyArray, "K P P"]
    values: Positions


class Maxima(NamedTuple):
    """The best points. `history` holds the penalised log-likelihood of the best after each step."""

    point: PyTree
    log_likelihood: AnyArray
    stop: AnyArray
    steps: AnyArray
    history: AnyArray
    curvature: Curvature | None = None  # In the coordinates that `survey` gives there, if those are few.


class _Progress(NamedTuple):
    maxima: Maxima
    survey: Survey  # About the latest point, which a nudge may have left below the best.
    score: AnyArray  # Of the latest point.
    best_score: AnyArray
    settled: AnyArray  # Whether a round has come to rest at the best point.
    rounds: AnyArray
    done: AnyArray


def maximize(
    objectives: Objectives, start: PyTree, usable: Bool[AnyArray, " K"], ceiling: AnyArray, settings: Settings
) -> Maxima:
    """The best point found from each start, which is the start itself if nothing is better.

    Args:
        usable: Which problems to solve. The others get a log-likelihood of minus infinity.
        ceiling: For each, a log-likelihood that it passes only if it has no maximum.
    """
    count, size = len(objectives.problems), objectives.size
    numbers = (objectives.copies + min(size, 64)) * size * min(size + 8, 90) + 4 * settings.max_steps
    waves = np.array_split(np.arange(count), min(math.ceil(count * numbers / _MOST_AT_ONCE), count))
    total = settings.max_steps if count == 1 else count
    with progress_bar(total, settings.label, settings.progress) as bar, np.errstate(all="ignore"):
        search = _Search(objectives, ceiling, settings, bar)
        found = [search.run(which, take(start, which), usable[which]) for which in waves]
    if not concrete(found):
        return found[0]
    entries = max(part.steps.max() for part in found) + 1
    found = [part._replace(history=part.history[:, :entries]) for part in found]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)


class _Search:
    def __init__(self, objectives: Objectives, ceiling: AnyArray, settings: Settings, bar: tqdm):
        self.objectives, self.ceiling, self.settings, self.bar = objectives, ceiling, settings, bar
        self.readings = objectives.problems.readings.clip(1)
        xp = namespace(settings.tolerance)
        self.tolerance = xp.broadcast_to(settings.tolerance, len(self.readings)).astype(np.float32)

    def run(self, which: Rows, start: PyTree, usable: AnyArray) -> Maxima:
        survey, loss = self.objectives.begin(which, start)
        xp, readings = namespace(survey, loss, usable), self.readings[which].astype(loss.dtype)
        score = xp.where(usable & xp.isfinite(loss), -readings * loss, -np.inf).astype(loss.dtype)
        starts, zero = self.objectives.starts(which, survey), xp.zeros(len(which), np.int32)
        hopeless = score == -np.inf if starts is None else ~usable
        value = score + self.objectives.moved(which, survey.chart, 0 * survey.origin)[1]
        stop = xp.where(score > -np.inf, int(Stop.OUT_OF_STEPS), int(Stop.NOT_STARTED)).astype(np.int32)
        history = xp.repeat(score[:, None], self.settings.max_steps + 1, 1)
        maxima = Maxima(start, xp.where(score > -np.inf, value, score), stop, zero, history)
        chart = survey.chart
        if isinstance(chart, Affine) and chart.matrix.ndim == 3 and not self.settings.one_round:
            maxima = maxima._replace(curvature=Curvature(0 * chart.point, 0 * chart.matrix, 0 * chart.point))
        done = hopeless | (self.settings.max_steps == 0)
        state = _Progress(maxima, survey, score, score, zero > 0, zero, done)

        def from_several(rows: Rows, state: _Progress) -> _Progress:
            assert starts is not None
            found = self._best_of(which[rows], state.survey, Starts(*take(starts[:2], rows), *starts[2:]))
            return self._conclude(which[rows], state, found, found.history.shape[1] - 1)

        state = state if starts is None else once(from_several, state)
        return iterate(lambda rows, state: self._round(which[rows], state), state).maxima

    def _limits(self, which: Rows, steps: Any, window: int) -> Limits:
        tolerance, trials = self.tolerance[which], np.inf if self.settings.one_round else _TRIALS
        return Limits(steps, tolerance, np.float32(1), window, trials, self.settings.dense)

    def _descend(self, which: Rows, survey: Survey, limits: Limits, capacity: int, watch: Callable) -> Minima:
        def losses(rows: Rows) -> Evaluate:
            return self.objectives.losses(which[rows], take(survey.chart, rows))

        proposer = self.objectives.proposer(which, survey)
        return descend(losses, survey.origin, limits, capacity, watch, proposer)

    def _round(self, which: Rows, state: _Progress) -> _Progress:
        xp, most = namespace(state), self.settings.max_steps
        capacity = most if self.settings.one_round else LONGEST_ROUND
        length = most if self.settings.one_round else FIRST_ROUND * 2 ** xp.minimum(state.rounds, 4)
        length = xp.minimum(xp.minimum(length, capacity), most - state.maxima.steps)

        def watch(rows: Rows, descent: Descent) -> None:
            if len(self.readings) == 1:
                self.bar.update(int(state.maxima.steps[0] + descent.steps[0]) - self.bar.n)
            else:
                self.bar.update(int((descent.done & (state.rounds[rows] == 0)).sum()))

        limits = self._limits(which, length, max(self.settings.window, WINDOW // 2))
        found = self._descend(which, state.survey, limits, capacity, watch)
        return self._conclude(which, state, found, length)

    def _best_of(self, which: Rows, survey: Survey, starts: Starts) -> Minima:
        """One round from every start. A search that follows a better one, or cannot catch it, is dropped."""
        count, each, size = starts.positions.shape
        xp, flat = namespace(starts), starts.positions.reshape(-1, size)
        lanes = np.flatnonzero(np.isfinite(flat).all(1)) if xp is np else np.arange(len(flat))
        owner, values, places = lanes // each, np.full((count, each), np.inf), np.zeros((size, count, each))
        floor, margin = -self.ceiling[which] / self.readings[which], _MARGIN / self.readings[which]
        radius, finished = np.reshape(starts.radius, (-1, 1, 1)), np.zeros(count, bool)

        def watch(rows: Rows, state: Descent) -> np.ndarray | None:
            value, lane, own = state.best.value, lanes[rows], owner[rows]
            place = np.maximum(state.best.position, 2 * starts.mirror[own] - state.best.position).T
            values.flat[lane], places.reshape(size, -1)[:, lane] = value, place
            if state.evaluations[0] % 2:  # Comparing and dropping cost a fifth of a small model's evaluation.
                return None
            near, rivals = (np.abs(places.take(own, 1) - place[..., None]) < radius).all(0), values[own]
            promised, best = np.abs(np.vecdot(state.current.gradient, state.line.direction)), rivals.min(1)
            dropped = (near & (rivals < value[:, None])).any(1) | (best < floor[own])
            gap = value - best + (value > best) * margin[own]
            dropped |= (state.steps > size) & (gap > starts.patience * promised)
            dropped |= gap > _TRAILING * np.maximum(state.recent[:, 4] - state.recent[:, 0], 0)
            before, finished[:] = np.count_nonzero(finished), True
            finished[own[~(dropped | state.done)]] = False
            self.bar.update(2 if len(self.readings) == 1 else np.count_nonzero(finished) - before)
            return dropped

        steps, survey = self.settings.max_steps, Survey(take(survey.chart, owner), flat[lanes])
        steps = steps if self.settings.one_round else min(steps, 200 + 10 * size)
        limits = self._limits(which[owner], steps, self.settings.window)
        found = self._descend(which[owner], survey, limits, steps, watch)
        order = namespace(found).lexsort((found.value, owner))
        return take(found, order[np.searchsorted(owner, np.arange(count))])

    def _conclude(self, which: Rows, state: _Progress, found: Minima, length: Any) -> _Progress:
        """Take in a round's result, and decide whether another is needed."""
        xp, old, first = namespace(found, state), state.maxima, state.rounds == 0
        readings = self.readings[which].astype(found.value.dtype)
        point, penalty = self.objectives.moved(which, state.survey.chart, found.position)
        score = -readings * found.value
        # A gain within rounding could be a loss by another order of summation.
        rounding = 4 * np.finfo(score.dtype).eps * xp.maximum(xp.abs(score), readings)
        noticeable = xp.maximum(self.tolerance[which] * readings, rounding)
        finite, gain = xp.isfinite(score), score - state.score
        better = finite & (score > xp.maximum(state.best_score - rounding, old.history[:, 0] + rounding))
        before = old.point, old.log_likelihood, state.best_score
        best_point, best_value, best_score = select(better, (point, score + penalty, score), before)

        since = np.arange(old.history.shape[1], dtype=np.int32)[None] - old.steps[:, None]
        climb = xp.maximum.accumulate(-readings[:, None] * found.history, axis=1)
        climb = xp.take_along_axis(climb, xp.clip(since, 0, climb.shape[1] - 1), 1)
        later = (since > 0) | (old.history == -np.inf)
        history = xp.where(later, xp.maximum(old.history, climb), old.history)
        steps = old.steps + found.steps

        # A stationary point below the best so far says nothing about the best.
        on_top = finite & (score >= best_score - 100 * noticeable)
        idle = ~first & ~(score > state.best_score + noticeable)
        settled = xp.where(on_top, found.converged | (idle & state.settled), state.settled)
        survey, curvature, confirmed = state.survey, old.curvature, gain < _LARGE_GAIN * readings
        if not self.settings.one_round:
            survey = self.objectives.survey(which, select(finite, point, old.point))
            survey = survey._replace(origin=0 * survey.origin)
        if curvature is not None:
            latest = curvature_at(self.objectives, which, survey)
            whitened, remaining = _whitened(survey.chart, latest, readings)
            # Far from a maximum, the curvature is a poor guide.
            survey = select(confirmed | found.converged, whitened, survey)
            curvature, confirmed = select(on_top, latest, curvature), remaining < 100 * noticeable
        converged = settled & (confirmed | idle | self.settings.one_round)
        laboured = ~found.converged & (found.steps < length) & ~(gain > _SLOW_GAIN)
        stalled = ~converged & ~first & (laboured | ~(gain > noticeable))
        # Rounding stalls a search somewhat before a noise has shrunk to it.
        margin = xp.where(stalled, -0.4 * np.log(np.finfo(self.objectives.problems.dtype).eps) * readings, 0)
        reasons = {
            Stop.NOT_STARTED: best_score == -np.inf,
            Stop.UNBOUNDED: best_value + margin > self.ceiling[which],
            Stop.CONVERGED: converged,
            Stop.OUT_OF_STEPS: steps >= self.settings.max_steps,
            Stop.STALLED: stalled | self.settings.one_round,
        }
        stop = xp.select(list(reasons.values()), list(map(int, reasons)), -1).astype(np.int32)
        maxima = Maxima(best_point, best_value, stop, steps, history, curvature)
        score = xp.where(finite, score, state.score)
        return _Progress(maxima, survey, score, best_score, settled, state.rounds + 1, stop >= 0)


def _whitened(chart: Any, curvature: Curvature, readings: AnyArray) -> tuple[Survey, AnyArray]:
    """Coordinates in which the Hessian is the identity, and the nats that Newton's step would gain."""
    xp, (gradient, directions, values) = namespace(curvature), curvature
    scale, length = abs(values) ** -0.5, xp.sqrt((directions[..., 0] ** 2).sum(-1))
    slopes = (gradient[:, None] @ directions)[:, 0] * scale
    # L-BFGS can come to rest on a saddle, such as a variance of zero that should grow.
    resolved = max(1e-3, 4 * difference_step(scale.dtype))
    saddle = values[:, 0] < -xp.maximum(1e-3 * length**2 / readings, resolved)
    push = xp.where(saddle, xp.where(slopes[:, 0] > 0, -1, 1) * _OFF_SADDLE / length / scale[:, 0], 0)
    origin = xp.pad(push[:, None].astype(scale.dtype), [(0, 0), (0, scale.shape[1] - 1)])
    survey = Survey(replaced(chart, matrix=chart.matrix @ directions * scale[:, None]), origin)
    return survey, xp.where(saddle, np.inf, readings * (slopes**2).sum(-1) / 2)


def curvature_at(objectives: Objectives, which: Rows, survey: Survey, central: bool = False) -> Curvature:
    """At the chart's point, by differences of the gradient. No value is nearer zero than their rounding."""
    chart, size, dtype = survey.chart, survey.origin.shape[1], survey.origin.dtype
    step, axes = difference_step(dtype), np.eye(size, dtype=dtype)[None].repeat(len(which), 0)
    steps = step * np.hstack([0 * axes[:, :1], axes, *[-axes] * central])
    slopes = gradients(objectives, which, chart, steps)
    xp, gradient, ahead = namespace(slopes), slopes[:, 0], slopes[:, 1 : size + 1]
    hessian = (ahead - slopes[:, size + 1 :]) / (2 * step) if central else (ahead - slopes[:, :1]) / step
    hessian = xp.nan_to_num(hessian + hessian.mT, posinf=0, neginf=0) / 2
    scale = xp.sqrt(xp.maximum(abs(hessian.diagonal(0, 1, 2)), 30 * step**2))
    curvatures, directions = xp.linalg.eigh(hessian / scale[:, None] / scale[..., None])
    curvatures = xp.where(abs(curvatures) > 4 * step**2, curvatures, 4 * step**2)
    return Curvature(gradient, directions / scale[..., None], curvatures)


def gradients(
    objectives: Objectives, which: Rows, chart: Chart, positions: Float[AnyArray, "K S P"]
) -> Float[AnyArray, "K S P"]:
    """The loss's, at several positions of each chart."""
    count, each, size = positions.shape
    most = max(_MOST_AT_ONCE // sum(leaf.size for leaf in jax.tree.leaves(chart)), 1)

    def at(first: int) -> AnyArray:
        part = positions[:, first : first + most]
        rows = np.arange(count).repeat(part.shape[1])
        losses = objectives.losses(which[rows], take(chart, rows))
        return losses(part.reshape(-1, size))[1].reshape(part.shape)

    parts = list(map(at, range(0, each, most)))
    return namespace(parts).concatenate(parts, 1)


def difference_step(dtype: Any) -> float:
    """In a chart's units. It balances the rounding of a central difference with its truncation."""
    return float(np.finfo(dtype).eps) ** (1 / 3)
