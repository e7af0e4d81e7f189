"""The Kalman filter, which is exact for linear models."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jplg._jax.vanishing import change
from jplg.core import diffuse, lanes
from jplg.core.factored import ORDER
from jplg.core.gaussian import Conditioned, Noise, add_noise, condition, transform
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, flag
from jplg.inference.batch.layout import Batched, choose
from jplg.inference.batch.running import Cost, Outcome
from jplg.inference.belief import Belief, with_infinite
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.schemes import smoother
from jplg.inference.schemes.base import (
    Reading,
    Report,
    Scheme,
    Smoothing,
    State,
    lost_move,
    not_finite,
    observe,
    with_evidence,
)
from jplg.inference.schemes.system import (
    System,
    as_system,
    belief_of,
    channels,
    first_in_lanes,
    first_state,
    model_status,
    state_of,
    steps_given,
)
from jplg.models.markers import values, with_time
from jplg.models.state_space import StateSpace


class Laws(NamedTuple):
    """A linear model at each step.

    Attributes:
        system: Its matrices and inputs.
        readout: For a PLG, the matrix, offset and added covariance that give its predictive state.
        observed: Online, whether a reading has come already in this step.
    """

    system: System
    readout: Any = None
    observed: Any = None


class Kalman(Scheme):
    """A whole step observes and advances in one rotation, which allows for correlated noises.

    Online the two halves are apart. If the noises are correlated, the state between them also holds the
    process noise, of which the readings have told something.
    """

    exact_order = ORDER

    def __init__(self, space: StateSpace) -> None:
        self.m, self.n = values(space.H).shape[-2:]
        self.coupled = self.m - (not space.correlated)

    def prepare(self, model: StateSpace, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        system, observed, readout = as_system(model), None, None
        failure = window.overrun(steps_given(model))
        if belief is None:
            state = first_state(model, system)
        elif window.senses and window.advances:
            mid_step = flag(belief._observed & model.correlated, Status.INVALID_DATA)
            state = state_of(belief, self.n).failing(mid_step)
        else:
            state, observed = (
                state_of(belief, belief._mean.shape[-1]),
                Batched(belief._observed[..., None], 1),
            )
        if belief is not None:
            failure = jnp.maximum(failure, model_status(model, system))
        if (given := model.readout) is not None:
            parts = ((given.matrix, 2), (given.offset, 1), (given.cov, 2))
            readout = [window.rows(with_time(array, core), core) for array, core in parts]
        rows: Any = map(window.rows, (*system[:3], *system.noise), (2, 2, 1, 2, 2))
        matrix, drive, offset, *noise = rows
        u: Any = window.u
        return (
            Laws(System(matrix, drive, offset, Noise(*noise), u), readout, observed),
            state.batched(),
            failure,
        )

    def belief(self, model: StateSpace, state: State, step: Array, observed: Array, report: Report) -> Belief:
        return belief_of(state, model, step, observed, step.shape)

    def cost(self, model: StateSpace, window: Window) -> Cost:
        return Cost(window.steps, channels(model) + self.n)

    def first(self, problem: Problem) -> State:
        return first_in_lanes(problem.series.laws.system, problem)

    def moments(self, state: State, laws: Laws) -> tuple[Vector, Matrix]:
        if laws.readout is None:
            return _moments(state)
        # Mapping the root, not the covariance, keeps the accuracy of an ill-conditioned skyline.
        matrix, offset, cov = laws.readout
        x = transform(matrix, state.x)
        return x.mean + offset, x.cov + cov

    def score(self, state: State, now: Series) -> tuple[State, Scalar, None]:
        after, result, _ = self._rotate(now.laws.system, state, now)
        return _checked(after, result), result.log_likelihood, None

    def step(self, state: State, now: Series) -> tuple[State, Scalar, Any]:
        system, n = now.laws.system, self.n
        if now.laws.readout is None:
            # A copy of the present state goes under the next one, and comes out filtered.
            both, result, scored = self._rotate(_with_rows(system, lanes.eye(n, system.matrix)), state, now)
            after, (mean, cov) = both.rows(slice(n)), self.moments(both.rows(slice(n, None)), now.laws)
            filtered = mean, cov + lanes.outer(result.leftover[n:], result.leftover[n:])
        else:
            after, result, scored = self._rotate(system, state, now)
            filtered = self.moments(after, now.laws)
        joint = system.sense(state, self.m, system.matrix[self.m :])[0]
        reading = self._reading(joint, after, system.noise, now, result, scored)
        outputs = (self.moments(state, now.laws), filtered, reading)
        return _checked(after, result), result.log_likelihood, outputs

    def smooth(self, problem: Problem) -> Outcome:
        linear = problem._replace(series=problem.series._replace(laws=problem.series.laws.system))
        posterior, _, log_likelihood, status = smoother.smooth(linear)
        return Smoothing(posterior, log_likelihood), status

    def update(self, state: State, now: Series) -> tuple[State, Reading]:
        (matrix, drive, offset, noise, u), m, n = now.laws.system, self.m, self.n
        size = len(state.x.mean)

        def spaced(rows: Matrix) -> Matrix:
            """Rows for (v, w) to rows for (v, x) or (v, x, w). Only a first reading shares w's noise."""
            top = lanes.pad(rows[:m], rows=(0, n))
            return top if size == n else lanes.join([top, jnp.where(now.laws.observed, 0, rows[m:])], 0)

        sensors = System(
            lanes.pad(matrix[:m], columns=(0, size - n)),
            None if drive is None else drive[:m],
            None if offset is None else offset[:m],
            noise,
            u,
        )
        noise = Noise(*(lanes.transpose(spaced(lanes.transpose(spaced(part)))) for part in noise))
        system = _with_rows(sensors, lanes.eye(size, matrix))._replace(noise=noise)
        joint, sight = system.sense(state, m, matrix[m:])
        innovation, terms = now.y - joint.x.mean[:m], system.size(state.x.mean, m)
        after, result, scored = observe(
            joint, noise, innovation, now.seen, self.coupled, size=terms, sight=sight
        )
        after = choose(now.seen.any(0), after, state)
        return _checked(after, result), self._reading(joint, after, noise, now, result, scored)

    def predict(self, state: State, laws: Laws) -> State:
        system, m, n = laws.system, self.m, self.n
        root, slack = system.noise
        noise, holds_noise = Noise(root[m:, m:], slack[m:, m:]), len(state.x.mean) > n
        if holds_noise:
            # After a reading the belief holds w. Before one, w is still to be drawn, its part in v included.
            enters = lanes.pad(lanes.eye(n, system.matrix), rows=(m, 0))
            system = system._replace(matrix=lanes.join([system.matrix, enters], 1))
            noise = Noise(*(jnp.where(laws.observed, 0, part) for part in noise))
        after = system.apply(state).rows(slice(m, None))
        x = after.x
        if after.directions is not None and after.information is not None:
            known = after.information
            directions, spread, volume = diffuse.rebase(after.directions, x.root, slice(n), ~known.is_weak)
            after = after._replace(
                directions=directions, information=known._replace(volume=known.volume + volume)
            )
            x = x._replace(root=spread)
        if holds_noise:
            x = x._replace(root=lanes.join([x.root, jnp.where(laws.observed, 0, root[m:, :m])], 1))
        x = add_noise(x, noise)
        lost = lost_move(state.x.rows(slice(n)), x, root[m:], laws.system.drifts(m))
        return after._replace(x=x).failing(not_finite(x.mean, x.root), lost)

    def _rotate(self, system: System, state: State, now: Series) -> tuple[State, Conditioned, Mask]:
        joint, sight = system.sense(state, self.m, system.matrix[self.m : self.m + self.n])
        innovation, source = now.y - joint.x.mean[: self.m], (system.matrix, state.x.slack)
        size, own = (
            system.size(state.x.mean, self.m),
            now.laws.system,
        )
        after, result, scored = observe(
            joint, system.noise, innovation, now.seen, self.coupled, source, size, sight
        )
        lost = lost_move(state.x, after.x.rows(slice(self.n)), own.noise.root[self.m :], own.drifts(self.m))
        return after.failing(lost), result, scored

    def _reading(
        self, joint: State, after: State, noise: Noise, now: Series, result: Conditioned, scored: Mask
    ) -> Reading:
        m = self.m
        readings, residual = joint.rows(slice(m)), jnp.where(scored, result.residual, jnp.nan)
        mean, cov = _moments(readings)
        cov = cov + Noise(noise.root[:m, :m], noise.slack[:m, :m]).cov
        if joint.information is not None and after.information is not None:
            # The rotations that gave a weak step's residuals are constant, so these have their derivatives.
            x = readings.whole()[0]
            own = Noise(noise.root[:m, :m], noise.slack[:m, :m])
            exact = condition(x, own, now.y - x.mean, scored, m).residual
            residual = residual + jnp.where(after.information.is_weak, change(exact), 0)
        return Reading(with_evidence(result.log_likelihood, joint, after), mean, cov, now.y - mean, residual)


def _checked(state: State, result: Conditioned) -> State:
    return state.failing(not_finite(state.x.mean, state.x.root, result.log_likelihood))


def _moments(state: State) -> tuple[Vector, Matrix]:
    x, directions = state.whole()
    return x.mean, x.cov if directions is None else with_infinite(x.cov, lanes.outer(directions, directions))


def _with_rows(system: System, rows: Matrix) -> System:
    """Append noiseless functions of the state to what a step gives."""
    matrix, drive, offset, noise, u = system
    room = (0, len(rows))
    return System(
        lanes.join([matrix, rows], 0),
        None if drive is None else lanes.pad(drive, room),
        None if offset is None else lanes.pad(offset[:, None], room)[:, 0],
        Noise(lanes.pad(noise.root, room), lanes.pad(noise.slack, room, room)),
        u,
    )
