"""The Laplace approximation: of the whole path for the smoother, and of each step for the filter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.lanewise import in_lanes
from jplg._jax.tracing import needed_inputs
from jplg._jax.vanishing import change
from jplg.core import diffuse, lanes
from jplg.core.factored import semidefinite_root
from jplg.core.gaussian import Gaussian
from jplg.core.geometry import Geometry
from jplg.core.lanes import Matrix, Vector
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag
from jplg.inference.batch import Batched, Outcome, choose, widen
from jplg.inference.belief import with_infinite
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import once
from jplg.inference.schemes import modes
from jplg.inference.schemes.base import Posterior, Reading, Report, Scheme, Smoothing, State
from jplg.inference.schemes.conditional import Laws, approximate, lost_density, whitened
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.inference.schemes.laws import laws_of
from jplg.methods.extended import Extended
from jplg.methods.laplace import Laplace
from jplg.methods.options import MethodPlan
from jplg.methods.traced import at_points, jacobian_at
from jplg.models.markers import Diffuse
from jplg.models.nonlinear import Nonlinear

_LARGEST_MOVE = 0.1
"""If one more step would move a state by more than this many deviations, the search found no mode."""


class LaplaceFilter(GaussianFilter):
    """It predicts as the extended filter does. `h` and `R` serve only to describe the readings."""

    draws = lags = False

    def __init__(self, method: Laplace, geometry: Geometry) -> None:
        super().__init__(MethodPlan(Extended()), geometry)
        self.iterations, self.exact_order = method.iterations, Scheme.exact_order

    def prepare(self, model: Nonlinear, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        directions = None
        if isinstance(start := model.initial_cov, Diffuse):
            identity = np.eye(model.dim, dtype=model.initial_mean.dtype)
            directions, rest = (jnp.asarray(identity[:, states]) for states in start.split(model.dim))
            model = replaced(
                model,
                initial_cov=rest @ rest.T if start.rest is None else rest @ start.rest @ rest.T,  # type: ignore[operator]
            )
        directions = directions if belief is None else belief._arrays.get("directions")
        laws, failure = laws_of(model, window, self.plan.rule, density=True)
        if window.advances and (
            not laws.transition.additive or any(needed_inputs(a, [True])[0] for a in laws.transition.varying)
        ):
            raise ValueError(
                "Laplace needs process noise that is added to f and does not depend on the state. "
                "Use Particles, or give the model a Q that is an array or a function of u alone."
            )
        state = self.start(model, window, belief)
        return (
            laws,
            state._replace(directions=None if directions is None else Batched(directions, 2)),
            failure,
        )

    def moments(self, state: State, laws: Laws) -> tuple[Vector, Matrix]:
        return self.geometry.wrap(state.x.mean), _widened(state.x.cov, state.directions)

    def online_update(self, state: State, now: Series) -> tuple[State, Reading]:
        return self.update(state, now)

    def first(self, problem: Problem) -> State:
        return Scheme.first(self, problem)

    def predict(self, state: State, laws: Laws) -> State:
        after = super().predict(state, laws)
        return widen(after._replace(directions=_carried(laws.transition, state)), state)

    def update(self, state: State, now: Series) -> tuple[State, Reading]:
        row = jax.tree.map(lambda a: a[None], now._replace(laws=Laws(None, now.laws.sensor)))
        given = (state.x.mean, state.x.cov, state.directions, row, jnp.ones((1, 1), bool))
        mode = self._polish(given, self._search(given, state.x.mean[None]))
        root, valid = semidefinite_root(mode.cov[0])
        x, read = Gaussian(mode.mean[0], root, change(mode.cov[0])), now.seen.any(0)
        found = state._replace(x=x, directions=mode.diffuse).failing(
            lost_density(now.laws.sensor, mode.mean[0], now.y), _failure(mode), flag(~valid, Status.NO_MODE)
        )
        sensor = now.laws.sensor
        (mean, cov), unknown = self._readings(sensor, state.x), _carried(sensor, state)
        innovation = sensor.function.range.minus(now.y, mean)
        scored = now.seen if unknown is None else now.seen & (unknown == 0).all(1)
        return widen(choose(read, found, state), state), Reading(
            jnp.where(read, mode.log_likelihood, 0),
            mean,
            _widened(cov, unknown),
            innovation,
            whitened(cov, innovation, scored),
            Report(last_move=mode.last_move),
        )

    def likelihood(self, problem: Problem) -> Outcome:
        """The smoother's, and not the sum of the filter's steps."""
        smoothing, status = self.smooth(problem)
        return smoothing.log_likelihood, status

    def smooth(self, problem: Problem) -> Outcome:
        start, steps = self.first(problem), len(problem.series.y)
        series = jax.tree.map(lambda a: jnp.broadcast_to(a, (steps, *a.shape[1:])), problem.series)
        lengths = jnp.full(1, steps) if problem.lengths is None else problem.lengths
        given = (start.x.mean, start.x.cov, start.directions, series, jnp.arange(steps)[:, None] < lengths)

        guide = in_lanes(lambda given: modes.rough_filter(self._posed(given)), lax.stop_gradient(given))
        path = self._search(given, guide)

        def finish(state: State, given: Any) -> tuple[State, Smoothing]:
            mode = self._polish(*given)
            flat = False if mode.diffuse is None else (mode.diffuse != 0).any((0, 1))
            series = given[0][3]
            lost = jax.vmap(lost_density)(series.laws.sensor, mode.mean, series.y).max(0)
            state = state.failing(lost, _failure(mode), flag(jnp.asarray(flat), Status.UNRESOLVED))
            x = Gaussian(mode.mean, jax.vmap(semidefinite_root)(mode.cov)[0], change(mode.cov))
            readings = jax.vmap(self._readings)(given[0][3].laws.sensor, x)
            posterior = Posterior(
                jax.vmap(self.geometry.wrap)(mode.mean), mode.cov, mode.lag_one_cov, *readings
            )
            return state, Smoothing(posterior, mode.log_likelihood, Report(last_move=mode.last_move))

        state, smoothing = once(finish, start, (given, path))
        return smoothing, state.status

    def _readings(self, sensor: Any, x: Gaussian) -> tuple[Vector, Matrix]:
        if sensor.moments is not None:
            found, m = at_points(sensor.moments, x.mean[:, None], (sensor.inputs, x.cov))[:, 0], sensor.size
            return found[:m], found[m:].reshape(m, m, *found.shape[1:])
        image, noise = approximate(sensor, self.plan.rule, x, False)
        return sensor.function.range.wrap(image.joint.mean), image.joint.cov + noise.cov

    def _posed(self, given: Any) -> modes.Posed:
        move = None if given[3].laws.transition is None else _move
        return modes.Posed._make((*given, _density, move, self.geometry))

    def _search(self, given: Any, guide: Array) -> modes.Path:
        def one(given: Any, guide: Array) -> modes.Path:
            return modes.search(self._posed(given), guide, self.iterations)

        return in_lanes(one, *lax.stop_gradient((given, guide)))

    def _polish(self, given: Any, path: modes.Path) -> modes.Mode:
        return in_lanes(lambda given, path: modes.polish(self._posed(given), path), given, path)


def _density(row: Series, x: Array) -> Array:
    sensor = row.laws.sensor
    return sensor.log_density(x, (sensor.inputs, row.y))


def _move(row: Series, x: Array) -> tuple[Array, Array]:
    law = row.laws.transition
    cov = law.noise.root @ law.noise.root.T + law.noise.slack
    return law.function.call(x, law.inputs), sum(
        (part(x, law.inputs).reshape(cov.shape) for part in law.varying), cov
    )


def _failure(mode: modes.Mode) -> Int[Array, "..."]:
    finite = jnp.isfinite(mode.mean[0]).all(0)
    found = (mode.last_move <= _LARGEST_MOVE) & jnp.isfinite(mode.log_likelihood)
    return first(flag(~finite, Status.NOT_FINITE), flag(~found, Status.NO_MODE))


def _carried(law: Any, state: State) -> Matrix | None:
    """The flat directions of a function's value."""
    if state.directions is None:
        return None
    point = state.x.mean if law.additive else lanes.pad(state.x.mean[:, None], (0, len(law.noise.root)))[:, 0]
    slope = jacobian_at(law.function.call, point, law.inputs)[0]
    return diffuse.carry(slope[:, : len(state.directions)], state.directions)


def _widened(cov: Matrix, directions: Matrix | None) -> Matrix:
    return cov if directions is None else with_infinite(cov, lanes.outer(directions, directions))
