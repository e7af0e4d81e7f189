"""What a scheme is, and the Gaussian state that several of them carry."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.compiling import stored
from jplg._jax.vanishing import change
from jplg.core import diffuse, lanes, rounding
from jplg.core.backend import unless_idle
from jplg.core.diffuse import CORES, Information
from jplg.core.factored import SMALLEST_PIVOT, Factored
from jplg.core.gaussian import Conditioned, Gaussian, Noise, Source, condition
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, first, flag
from jplg.core.triangular import invert_lower, triangularize
from jplg.inference.batch import Batched, Cost, Outcome, batch_of, batched, widen
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import Scanned, Step, scan
from jplg.inference.schemes import attitudes
from jplg.methods.options import Gated
from jplg.models.nonlinear import check_sensors

RESOLUTION = 16
"""An innovation whose deviation is under this many roundings of its channel's scale counts as certain."""


class Report(NamedTuple):
    """What an approximate method says of its own work, at a step or over a trajectory.

    Attributes:
        rejected: Which readings a gate left out.
        effective_size: Of the particles, after the readings.
        collapsed: Whether too few distinct particles were left.
        last_move: How far the last iteration moved the estimate, in standard deviations.
        probability: Of each regime, given the readings.
    """

    rejected: Mask | None = None
    effective_size: Scalar | None = None
    collapsed: Array | None = None
    last_move: Scalar | None = None
    probability: Array | None = None

    def given(self) -> dict[str, Any]:
        return {name: field for name, field in self._asdict().items() if field is not None}

    def rejections(self, like: Array) -> Array:
        """How many readings were rejected, if the batch axes come first."""
        return jnp.zeros_like(like) if self.rejected is None else self.rejected.sum(-1, jnp.int32)


class Reading(NamedTuple):
    """What an update finds out about one step's readings.

    Attributes:
        log_likelihood: Their log density.
        mean: Their prediction...
        cov: ...and its covariance.
        innovation: NaN where a reading is missing.
        residual: The innovation whitened. NaN where a reading is missing or not scored.
        report: The method's own checks.
    """

    log_likelihood: Scalar
    mean: Vector
    cov: Matrix
    innovation: Vector
    residual: Vector
    report: Report = Report()


class Posterior(NamedTuple):
    """The smoothed state and readings at each step. `lag_one_cov[t]` is Cov[x[t+1], x[t]]."""

    mean: Array
    cov: Array
    lag_one_cov: Array
    observation_mean: Array
    observation_cov: Array


class Smoothing(NamedTuple):
    """What a smoother finds."""

    posterior: Posterior
    log_likelihood: Scalar
    report: Report = Report()
    paths: Array | None = None


class Scheme(abc.ABC):
    """A kind of belief, and how a step changes it. The passes need nothing else.

    The state is any named tuple of arrays with a field `status`. `pose` and `belief` see the model, and
    arrays whose batch axes come first. The other methods work in lanes, on what `pose` gave.

    Attributes:
        exact_order: The order up to which its derivatives are exact.
        belief_type: What `belief` gives.
        draws: Whether its posterior is a linear model's, which `sample_posterior` can draw from.
        lags: Whether a belief can remember earlier steps: see `jplg.inference.lagged`.
    """

    exact_order = 2
    belief_type: type = Belief
    draws = lags = False

    @abc.abstractmethod
    def pose(
        self, model: Any, data: Data, belief: Any, **halves: bool
    ) -> tuple[Problem, tuple[Any, ...], Cost]:
        """The arguments of `run`. `halves` may turn off `senses` or `advances`."""

    @abc.abstractmethod
    def belief(self, model: Any, state: Any, step: Array, observed: Array, report: Report) -> Any:
        """The public form of a state."""

    @abc.abstractmethod
    def score(self, state: Any, now: Series) -> tuple[Any, Scalar, None]:
        """A step, for the log-likelihood alone."""

    @abc.abstractmethod
    def step(self, state: Any, now: Series) -> tuple[Any, Scalar, Any]:
        """A step, with the predicted moments, the filtered ones and the `Reading`."""

    @abc.abstractmethod
    def moments(self, state: Any, laws: Any) -> tuple[Vector, Matrix]:
        """The mean and covariance that results report."""

    @abc.abstractmethod
    def smooth(self, problem: Problem) -> Outcome:
        """The `Smoothing` of a whole problem, and its status."""

    def likelihood(self, problem: Problem) -> Outcome:
        """The log-likelihood of a whole problem, and its status."""
        found = self.scan(self.score, problem, padding_read=False)
        return total_of(problem.start, found), found.state.status

    def scan(self, step: Step, problem: Problem, padding_read: bool = True) -> Scanned:
        """Run one of its steps over a problem."""
        return scan(step, self.first(problem), problem.series, problem.lengths, padding_read=padding_read)

    def first(self, problem: Problem) -> Any:
        """The first state, with the lanes that it will come to have."""
        return widen(problem.start, problem)


class Halves(Scheme):
    """A scheme whose step is an update and then a prediction. All but the Kalman filter's are."""

    @abc.abstractmethod
    def prepare(self, model: Any, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        """The laws and the first state, as `Batched` arrays, and any failure found in the model."""

    @abc.abstractmethod
    def cost(self, model: Any, window: Window) -> Cost:
        """The size of one trajectory's work."""

    @abc.abstractmethod
    def update(self, state: Any, now: Series) -> tuple[Any, Reading]:
        """Condition on a step's readings."""

    @abc.abstractmethod
    def predict(self, state: Any, laws: Any) -> Any:
        """Advance to the next step."""

    def score(self, state: Any, now: Series) -> tuple[Any, Scalar, None]:
        updated, reading = self.update(state, now)
        return self.predict(updated, now.laws), reading.log_likelihood, None

    def step(self, state: Any, now: Series) -> tuple[Any, Scalar, Any]:
        updated, reading = self.read(state, now)
        outputs = (self.moments(state, now.laws), self.moments(updated, now.laws), reading)
        return self.predict(updated, now.laws), reading.log_likelihood, outputs

    def read(self, state: Any, now: Series) -> tuple[Any, Reading]:
        """`update`, with a prediction of the readings in the form in which users give them."""
        if not attitudes.reads_rotations(now.laws):
            return self.update(state, now)
        space, central = (
            attitudes.space_of(now),
            now.laws.sensor.unanchored_at(self.moments(state, now.laws)[0]),
        )
        anchors = attitudes.filled(space, now.y, attitudes.anchors_of(now), central)
        after, reading = self.update(state, attitudes.with_anchors(now, anchors))
        return after, reading._replace(mean=space.same_sign(space.plus(anchors, reading.mean), central))

    def online_update(self, state: Any, now: Series) -> tuple[Any, Reading]:
        """An update whose result is to become a belief, if `update` leaves some work to `predict`."""
        return self.update(state, now)

    def pose(
        self, model: Any, data: Data, belief: Any, **halves: bool
    ) -> tuple[Problem, tuple[Any, ...], Cost]:
        y, seen, anchors = data.y, data.seen, None
        if getattr(model, "observation_rotations", ()) and halves.get("senses", True):
            check_sensors(model.sensor_geometry, y.shape[-1])
            points, y = (lanes.from_lanes(a, 1) for a in model.sensor_geometry.as_steps(lanes.to_lanes(y, 1)))
            seen, anchors = None, Batched(points, 2)
        first_step = None if belief is None else belief.step
        window = Window(y.shape[-2], batched(data.u, 2), first_step, y.shape[-1], anchors=anchors, **halves)
        laws, state, failure = self.prepare(model, window, belief)
        series = Series(laws, Batched(y, 2), batched(seen, 2))
        named = {"the model": [leaf for leaf in jax.tree.leaves(laws) if leaf not in (window.u, anchors)]}
        named["the model's start" if belief is None else "the belief"] = state
        batch = batch_of(named | {"y": series.y, "u": window.u})
        status = first(state.status.array, failure, *([] if data.status is None else [data.status]))
        problem = Problem(series, state._replace(status=Batched(status, 0)), batched(data.lengths, 0))
        return problem, batch, self.cost(model, window)


class State(NamedTuple):
    """A Gaussian belief, as a filter carries it.

    Attributes:
        x: The finite part of the belief.
        directions: Columns that span the directions of infinite variance, if any.
        scale: For each channel, the largest deviation that the state has given it.
        status: The first failure.
        information: What weak readings have said of those directions, in a linear model.
        largest: In a nonlinear model, the largest deviation with which each state has begun a pass.
    """

    x: Gaussian
    directions: Matrix | None
    scale: Vector
    status: Int[Array, "..."]
    information: Information | None = None
    largest: Any = None

    def rows(self, which: slice) -> "State":
        """The marginal of some of the variables."""
        directions = None if self.directions is None else self.directions[which]
        return self._replace(x=self.x.rows(which), directions=directions)

    def batched(self) -> Any:
        """A state whose batch axes come first, as `Batched` arrays."""
        x: Any = map(Batched, self.x, (1, 2, 2))
        known = self.information and Information._make(map(Batched, self.information, CORES))
        parts = batched(self.directions, 2), batched(self.scale, 1), batched(self.status, 0)
        return State(Gaussian(*x), *parts, known, batched(self.largest, 1))

    def whole(self) -> tuple[Gaussian, Matrix | None]:
        """The finite part with all that is known of the diffuse directions, and those that are left."""
        if self.information is None or self.directions is None:
            return self.x, self.directions
        return diffuse.with_estimate(self.x, self.directions, self.information)

    def triangular(self) -> "State":
        """The same state between steps, written so that the compiler knows its zeros."""
        return self._replace(x=Gaussian(self.x.mean, lanes.tril(self.x.root), change(self.x.slack)))

    def failing(self, *failures: Int[Array, "..."]) -> "State":
        return self._replace(status=first(self.status, *failures))


class Sight(NamedTuple):
    """How a step's readings see the diffuse directions.

    Attributes:
        zero: The size under which each of their loadings is rounding...
        weak: ...and that under which it is weak.
        states: How many of the rows after theirs are the state's.
    """

    zero: Matrix
    weak: Matrix
    states: int


class Diffused(NamedTuple):
    """What a smoother needs of an update under a diffuse start.

    Attributes:
        whitener: From the errors of the readings and of the next state, as they came, to the residual.
        fixing: How much of those errors was taken out of the other rows.
        residual: That at d = 0...
        design: ...which is less by `design @ d`.
    """

    whitener: Matrix
    fixing: Matrix
    residual: Vector
    design: Matrix


def first_gaussian(mean: Array, cov: Factored) -> Gaussian:
    """The model's first state, with batch axes first."""
    cov = cov.cholesky(SMALLEST_PIVOT, order=1)
    assert cov.slack is not None
    return Gaussian(mean, cov.root, cov.slack)


def observe(
    joint: State,
    noise: Noise,
    innovation: Vector,
    seen: Mask,
    coupled: int,
    source: Source | None = None,
    size: Vector | None = None,
    sight: Sight | None = None,
    triangular: bool = False,
) -> tuple[State, Conditioned, Mask]:
    """Condition on readings of the first rows of `joint.x + noise`; the arguments are those of `condition`.

    `size` is that of the terms of each reading's prediction, by which its rounding goes. A state with
    diffuse directions needs a `sight`.

    Returns:
        The state of the other rows, all that conditioning found, and which readings were scored: those
        seen, less those spent on diffuse directions.
    """
    own_noise = noise.root[: len(innovation), : len(innovation)]
    if sight is None:
        result = condition(joint.x, noise, innovation, seen, coupled, source, triangular)
        scored, directions, known = seen, None, None
    else:
        result, seen, scored, directions, known = _observe_diffuse(joint, noise, innovation, seen, sight)
    root = result.innovation_root
    whole, deviation = jnp.abs(root).sum(1), lanes.diagonal(root)
    scale = jnp.maximum(joint.scale, whole - jnp.abs(own_noise).sum(1))
    resolution = RESOLUTION * jnp.finfo(root.dtype).eps * jnp.maximum(scale, whole)
    # Elimination mixes the readings' noises, so there the deviation alone tells.
    noiseless = lanes.diagonal(own_noise) == 0 if sight is None else True
    certain = seen & (noiseless) & (deviation <= resolution)
    status = first(joint.status, flag(certain.any(0), Status.SINGULAR))
    if size is not None and rounding.is_checked(root):
        swamped = seen & rounding.swamps_noise(jnp.maximum(size, scale), deviation)
        if known is not None:
            swamped |= known.is_weak & rounding.swamps_noise(
                jnp.abs(result.diffuse.residual), jnp.ones_like(deviation)
            )
        status = first(status, flag(swamped.any(0), Status.ROUNDING))
    return State(result.posterior, directions, scale, status, known, joint.largest), result, scored


def _observe_diffuse(
    joint: State, noise: Noise, innovation: Vector, seen: Mask, sight: Sight
) -> tuple[Conditioned, Mask, Mask, Matrix, Information]:
    """What conditioning finds; the readings not spent, and those scored; the directions; the information."""
    m, directions, known = len(innovation), joint.directions, joint.information
    assert directions is not None and known is not None
    weak = known.is_weak | diffuse.any_is_weak(directions[:m], sight.weak, seen)
    idle = ~weak & ~(seen[:, None] & (directions[:m] != 0)).any((0, 1))
    x, noise, directions = diffuse.with_coordinates(joint.x, noise, directions)
    based = diffuse.rebase(x, directions, slice(m, m + sight.states), idle)
    posed = diffuse.eliminate(based.x, noise, innovation, seen, based.directions, ~weak)
    posed, known, earlier = diffuse.use_information(posed, known)
    result = condition(posed.joint, posed.noise, posed.innovation, posed.seen, 0)

    remaining = stored(posed.directions)
    design = lanes.matmul(result.whitener, jnp.where(weak, remaining[:m], change(remaining[:m])))
    directions = stored(diffuse.less(remaining[m:], lanes.matmul(result.gain, design)))
    zero = lanes.matmul(jnp.abs(result.whitener), sight.zero)
    after, residual, opens, added = diffuse.inform(known, design, result.residual, zero)
    # Under the flat prior the readings that were spent count too.
    log_scale = result.log_scale + earlier + added - jnp.where(weak & ~known.is_weak, known.volume, 0)
    mixing = lanes.join([posed.mixing, -based.absorbed[: len(remaining)]], 1)
    extra = Diffused(lanes.matmul(result.whitener, mixing[:m]), -mixing[m:], result.residual, design)
    # The derivatives are those at d = 0, to which `total_of` adds the rest.
    log_scale -= jnp.where(weak, change((result.residual**2).sum(0) / 2), 0)
    result = result._replace(
        log_scale=log_scale, residual=jnp.where(weak, residual, result.residual), diffuse=extra
    )
    after = after._replace(volume=known.volume + based.volume + posed.volume)
    return result, posed.seen, posed.seen & ~opens, directions, after


def total_of(start: Any, found: Scanned) -> Scalar:
    """The log-likelihood of a scan, with all its derivatives."""
    if getattr(start, "information", None) is None:
        return found.log_likelihood
    first, last = (diffuse.log_evidence(state.information) for state in (start, found.state))
    return found.log_likelihood + last - first


def with_evidence(log_likelihood: Scalar, before: State, after: State) -> Scalar:
    """Likewise for one step."""
    if before.information is None or after.information is None:
        return log_likelihood
    return log_likelihood + diffuse.step_evidence(before.information, after.information)


def outliers(gate: Gated, root: Matrix, innovation: Vector, seen: Mask) -> Mask:
    """The readings whose group is too far from its prediction. The groups run as a further lane axis."""
    groups = gate.groups(len(innovation))
    sizes = np.bincount(groups)
    slots = np.arange(sizes.max())[:, None]
    channels = np.minimum(np.cumsum(sizes) - sizes + slots, len(groups) - 1)
    active = seen[channels] & (slots < sizes)[..., None]
    body = jnp.swapaxes(root[channels], 1, 2)
    lower = triangularize(0 * lanes.eye(len(slots), body), body, active).lower
    whitened = lanes.matvec(invert_lower(lower, active), jnp.where(active, innovation[channels], 0))
    limits = jnp.asarray([np.inf] + [gate.limit(freedom + 1) for freedom in range(len(slots))], root.dtype)
    return seen & ((whitened**2).sum(0) > limits[active.sum(0)])[groups]


def lost_move(before: Gaussian, after: Gaussian, noise: Matrix, drifts: Any = None) -> Int[Array, "..."]:
    """A failure where rounding swamps a step's move. `noise` is a root of the process noise."""
    if not rounding.is_checked(noise):
        return jnp.int32(Status.OK)
    mean, move, *roots = lax.stop_gradient(
        (before.mean, after.mean - before.mean, before.root, after.root, noise)
    )
    drifts = move != 0 if drifts is None else drifts

    def test(mean: Vector, move: Vector, roots: list[Matrix], drifts: Mask) -> Array:
        variance, next_variance, noise = ((a**2).sum(1) for a in roots)
        return rounding.swamps_move(mean, move, variance, next_variance, noise, drifts).any(0)

    def passed(mean: Vector, move: Vector, roots: list[Matrix], drifts: Mask) -> Array:
        shapes = move.shape[1:], drifts.shape[1:], *(a.shape[2:] for a in roots)
        return jnp.zeros(jnp.broadcast_shapes(*shapes), bool)

    # Most steps move every state far enough, and are spared the variances.
    lost = unless_idle(rounding.is_slight(mean, move).any(), test, passed, mean, move, roots, drifts)
    return flag(lost, Status.ROUNDING)


def not_finite(*arrays: Array) -> Int[Array, "..."]:
    """A failure in each lane that has a NaN or an infinity. Testing one sum is cheaper than testing each."""
    rows = (lax.stop_gradient(a).reshape(1, -1, a.shape[-1]) for a in arrays)
    total: Any = sum(lanes.matmul(row, jnp.ones((row.shape[1], 1, 1), row.dtype)) for row in rows)
    return flag(~jnp.isfinite(stored(total)[0, 0]), Status.NOT_FINITE)
