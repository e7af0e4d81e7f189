"""The Kalman filter, which is exact for linear models."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import ORDER
from jplg.core.gaussian import Conditioned, Noise, Source, condition, transform
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.inference import posing
from jplg.inference.batch import Cost, Outcome, widen
from jplg.inference.belief import Belief, with_infinite
from jplg.inference.data import Data
from jplg.inference.problem import Problem, Series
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
    outliers,
    with_evidence,
)
from jplg.inference.schemes.system import Laws, System, final_arrays, first_in_lanes, problem_of
from jplg.methods.options import Gated
from jplg.models.state_space import StateSpace


class Kalman(Scheme):
    """A step observes and advances in one rotation, which allows for correlated noises."""

    exact_order, draws, lags = ORDER, True, True
    checks_moves = True

    def __init__(self, m: int, n: int, correlated: bool, gate: Gated | None = None) -> None:
        self.m, self.n, self.correlated, self.gate = m, n, correlated, gate

    @classmethod
    def of(
        cls, arrays: posing.Arrays, ahead: int = 0, gate: Gated | None = None
    ) -> tuple["Kalman", tuple[Problem, tuple[Any, ...], Cost]]:
        """The scheme for a posed problem, and the arguments of `run`."""
        scheme = cls(*arrays["H"].shape[-2:], "cross_cov" in arrays, gate)  # type: ignore[call-arg]
        scheme.checks_moves = "unchecked" not in arrays
        cost = Cost(arrays["y"].shape[-3] + ahead, scheme.m + scheme.n)
        return scheme, (problem_of(arrays, ahead), posing.batch_of(arrays), cost)

    def pose(self, model: StateSpace, data: Data, belief: Any, **halves: bool) -> Any:
        operands = posing.of_model(model)
        if all(halves.values()):
            arrays = posing.posed(operands, data, belief)
        else:
            arrays = posing.with_data(posing.resumed(operands, belief, 1, belief._mean.shape[-1]), data)
        return self.of(arrays | posing.of_readout(operands))[1]

    def belief(self, model: StateSpace, state: State, step: Array, observed: Array, report: Report) -> Belief:
        operands, found = posing.of_model(model), final_arrays(state) | {"status": state.status}
        if self.gate is not None:
            found["final_rejected"] = report.rejections(step)
        return posing.last_belief(operands, found, step, observed)

    def first(self, problem: Problem) -> State:
        """What a gate rejects depends on the readings, so then the lanes share nothing."""
        return (
            widen(problem.start, problem)
            if self.gate
            else first_in_lanes(problem.series.laws.system, problem)
        )

    def moments(self, state: State, laws: Laws) -> tuple[Vector, Matrix]:
        if laws.readout is None:
            return _moments(state)
        # Mapping the root, not the covariance, keeps the accuracy of an ill-conditioned skyline.
        matrix, offset, cov = laws.readout
        x = transform(matrix, state.x)
        return x.mean + offset, x.cov + cov

    def score(self, state: State, now: Series) -> tuple[State, Scalar, None]:
        after, result = self.advance(state, now)
        return after, result.log_likelihood, None

    def advance(self, state: State, now: Series) -> tuple[State, Conditioned]:
        """The next state, and all that the step's rotation found."""
        after, result, *_ = self._rotate(self._system(now.laws), state, now)
        return _checked(after, result), result

    def step(self, state: State, now: Series) -> tuple[State, Scalar, Any]:
        system, n = self._system(now.laws), self.n
        if now.laws.readout is None:
            # A copy of the present state goes under the next one, and comes out filtered.
            both, result, scored, rejected = self._rotate(
                _with_rows(system, lanes.eye(n, system.matrix)), state, now
            )
            after, (mean, cov) = both.rows(slice(n)), self.moments(both.rows(slice(n, None)), now.laws)
            filtered = mean, cov + lanes.outer(result.leftover[n:], result.leftover[n:])
        else:
            after, result, scored, rejected = self._rotate(system, state, now)
            filtered = self.moments(after, now.laws)
        joint = system.sense(state, self.m, now.laws.dynamics)[0]
        reading = self._reading(joint, after, system.noise, now, result, scored)._replace(
            report=Report(rejected)
        )
        return (
            _checked(after, result),
            result.log_likelihood,
            (self.moments(state, now.laws), filtered, reading),
        )

    def smooth(self, problem: Problem, beyond: smoother.Beyond | None = None) -> Outcome:
        linear = problem._replace(series=problem.series._replace(laws=self._system(problem.series.laws)))
        posterior, log_likelihood, status = smoother.smooth(linear, beyond)
        return Smoothing(posterior, log_likelihood), status

    def rejected(self, readings: State, noise: Matrix, now: Series) -> Mask | None:
        """What the gate rejects, given the readings' prediction and their noise's root."""
        if self.gate is None:
            return None
        x, unknown = readings.whole()
        testable = now.seen if unknown is None else now.seen & (unknown == 0).all(1)
        return outliers(self.gate, lanes.join([x.root, noise], 1), now.y - x.mean, testable)

    def _system(self, laws: Laws) -> System:
        """With the zeros of its noise's root written out, so that the compiler knows them."""
        is_reading = np.arange(self.m + self.n) < self.m
        filled = np.tri(len(is_reading), dtype=bool) & (self.correlated | (is_reading[:, None] == is_reading))
        noise = laws.system.noise
        return laws.system._replace(noise=noise._replace(root=jnp.where(filled[..., None], noise.root, 0)))

    def _rotate(
        self, system: System, state: State, now: Series
    ) -> tuple[State, Conditioned, Mask, Mask | None]:
        m, own = self.m, now.laws.system
        joint, sight = system.sense(state, m, now.laws.dynamics)
        rejected = self.rejected(joint.rows(slice(m)), system.noise.root[:m, :m], now)
        after, result, scored = observe(
            joint,
            system.noise,
            now.y - joint.x.mean[:m],
            now.seen if rejected is None else now.seen & ~rejected,
            m - (not self.correlated),
            Source(system.matrix, state.x),
            system.size(state.x.mean, m),
            sight,
        )
        lost = lost_move(
            state.x, after.x.rows(slice(self.n)), system.noise.root[m : m + self.n], own.drifts(m)
        )
        return after.failing(lost) if self.checks_moves else after, result, scored, rejected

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
