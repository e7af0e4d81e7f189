"""Online steps on a belief that remembers its last few states, so that readings may come late.

The states are held jointly, newest first. A reading of any of them is then an ordinary update, and an
advance puts a new state in front and drops the oldest. Where process and sensor noise are correlated, each
state is followed by the standard normals that the two share in its step. A Gaussian scheme that `lags`
supplies a `sensor_line` and a `transition_line`. Particles take their earlier states with them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jplg.core import diffuse, lanes
from jplg.core.checks import full_precision
from jplg.core.cholesky import absorb
from jplg.core.factored import Factored
from jplg.core.gaussian import Gaussian, Noise, add_noise, transform
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.core.status import nan_like
from jplg.inference import engine, passes
from jplg.inference.batch import Batched, Outcome, batch_of, nan_for, run, widen
from jplg.inference.belief import Belief, History
from jplg.inference.data import Data
from jplg.inference.problem import Series
from jplg.inference.scan import once
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import Report, State, lost_move, not_finite, observe, with_evidence
from jplg.inference.schemes.conditional import no_noise, pick
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.system import sighted
from jplg.inference.weighted_beliefs import ParticleBelief
from jplg.methods.base import affine_image


@jax.jit
@full_precision
def update(
    model: Any, belief: Any, y: Array, u: Array | None, age: Int[Array, "..."], method: Any
) -> tuple[Any, Float[Array, "..."]]:
    """Condition on readings of the state `age` steps ago, which the belief remembers."""
    if isinstance(belief, ParticleBelief):
        found, score = engine.online("update", model, belief.past(age), y, u, method)
        belief = belief.broadcast(found.status.shape)
        particles = nan_like(belief.particles, found.status, found.particles)
        return dataclasses.replace(
            belief, particles=particles, log_weights=found.log_weights, status=found.status
        ), score
    steps, then = _Steps(model, belief, method), dataclasses.replace(belief, step=belief.step - age)
    which = jnp.arange(belief.lag + 1) == age[..., None]
    is_first = ~(which & belief._history.observed).any(-1, keepdims=True)
    current = steps.pose(belief, y, u, advances=False)[0].series.laws if steps.shared else None
    more = (Batched(which[..., None, :], 2), Batched(is_first[..., None, :], 2), current)
    (window, present, score, report), status, nan = steps.once(steps.update, then, y, u, more, advances=False)
    observed = belief._history.observed | (which & ~jnp.isnan(y).all(-1, keepdims=True))
    found = steps.belief(window, present, status, belief.step, observed, report)
    spoilt = passes.with_nan({"belief": found, "log_likelihood": score}, nan)
    return spoilt["belief"], spoilt["log_likelihood"]


@jax.jit
@full_precision
def predict(model: Any, belief: Any, u: Array | None, method: Any) -> Any:
    """Advance, and forget the oldest state."""
    steps = _Steps(model, belief, method)
    y = jnp.zeros(1, steps.model.initial_mean.dtype)
    if isinstance(belief, ParticleBelief):
        assert belief._earlier is not None
        earlier = jnp.concatenate([belief.particles[..., None, :, :], belief._earlier[..., :-1, :, :]], -3)
        more = Batched(earlier.mT[..., None, :, :, :], 4)
        (cloud, earlier), status, nan = steps.once(steps.resample, belief, y, u, more, senses=False)
        found = engine.belief_of(
            steps.scheme, steps.model, cloud._replace(status=status), belief.step + 1, False
        )
        return passes.with_nan({"belief": dataclasses.replace(found, _earlier=earlier.mT)}, nan)["belief"]
    (window, present), status, nan = steps.once(steps.predict, belief, y, u, None, senses=False)
    observed = jnp.roll(belief._history.observed, 1, -1).at[..., 0].set(False)
    found = steps.belief(window, present, status, belief.step + 1, observed, Report())
    return passes.with_nan({"belief": found}, nan)["belief"]


class _Steps:
    """The two halves of a step on the joint state, in lanes, for any scheme's linearisation of the model."""

    def __init__(self, model: Any, belief: Any, method: Any) -> None:
        self.scheme: Any
        self.scheme, self.model = engine.scheme_of(model, method)
        self.slots, self.linear = belief.lag + 1, isinstance(self.scheme, Kalman)
        self.shared = self.scheme.m if self.linear and self.model.correlated else 0
        self.single = Geometry() if self.linear else self.scheme.geometry
        self.dim = self.model.initial_mean.shape[-1]
        starts = self.dim * np.arange(self.slots)[:, None]
        self.geometry = Geometry(
            *(tuple((starts + np.array(a, int)).ravel().tolist()) for a in vars(self.single).values())
        )

    def pose(self, belief: Any, y: Array, u: Array | None, **halves: bool) -> Any:
        data = Data(y[..., None, :], None if u is None else u[..., None, :])
        return self.scheme.pose(self.model, data, belief, **halves)

    def once(
        self, half: Any, belief: Any, y: Array, u: Array | None, more: Any, **halves: bool
    ) -> tuple[Any, Int[Array, "..."], Float[Array, "..."]]:
        """What half a step gives, its status, and NaN where it failed."""
        problem, _, cost = self.pose(belief, y, u, **halves)
        start = problem.start
        if isinstance(belief, Belief):
            assert belief._history is not None
            mean, spread, directions, _ = belief._history
            joint = State(
                Gaussian(mean, spread.root, spread.slack), directions, mean, belief.status
            ).batched()  # type: ignore[arg-type]
            start, cost = (
                joint._replace(scale=start.scale, status=start.status, information=start.information),
                cost._replace(rows=mean.shape[-1]),
            )

        def one_row(inputs: Any) -> Outcome:
            row = jax.tree.map(lambda a: a[0], inputs[1])
            state, others = once(
                lambda *given: ((found := half(*given))[0], found[1:]), widen(inputs[0], inputs), row
            )
            return (state, *others), state.status

        inputs = (start, (problem.series, more))
        found, status = run(one_row, inputs, batch_of({"the belief": start, "the step": inputs[1]}), cost)
        status = passes.blame_data(status, y[..., None, :])
        return found, status, nan_for(status, inputs, self.scheme.exact_order)

    def belief(
        self, window: State, present: State, status: Array, step: Array, observed: Array, report: Report
    ) -> Belief:
        found = engine.belief_of(
            self.scheme, self.model, present._replace(status=status), step, observed[..., 0], report
        )
        observed = jnp.broadcast_to(observed, (*status.shape, self.slots))
        history = History(window.x.mean, Factored(*window.x[1:]), window.directions, observed)
        return dataclasses.replace(found, _history=history)

    def update(self, window: State, given: Any) -> tuple[Any, ...]:
        now, (which, is_first, current) = given
        select, (anchor, x) = self._selection(window, which), charts.split(self.geometry, window.x)
        status, report, (slope, offset, noise) = self.scheme.sensor_line(
            self._marginal(window, which), now, is_first
        )
        window, seen = (
            window.failing(status),
            now.seen if report.rejected is None else now.seen & ~report.rejected,
        )
        slope, m = lanes.matmul(slope, select), len(seen)
        joint = affine_image(lanes.matvec(slope, x.mean) + offset, slope, x, True).joint
        room, size = (0, len(x.mean)), lanes.matvec(abs(slope), abs(x.mean)) + abs(offset)
        noise = Noise(lanes.pad(noise.root, room), lanes.pad(noise.slack, room, room))
        both = window._replace(x=joint, directions=_with_image(slope, window.directions))
        sight = None
        if window.directions is not None:
            both, sight = sighted(
                both, slope, window.directions, self._on_each_step(now.laws.system.matrix[m:])
            )
        if self.linear and self.scheme.gate is not None:
            report = Report(self.scheme.rejected(both.rows(slice(m)), noise.root[:m], now))
            seen = seen & ~report.rejected  # type: ignore[operator]
        after, result, _ = observe(both, noise, now.y - joint.mean[:m], seen, m - 1, size=size, sight=sight)
        x = charts.join(self.geometry, anchor, after.x)[0]
        x = x if x.root.shape[1] == len(x.root) else _triangular(x, x.mean)
        after = after._replace(x=x._replace(mean=self.geometry.wrap(x.mean)))
        after = widen(after.failing(not_finite(x.mean, x.root, result.log_likelihood)), window)
        return (
            after,
            self._present(after, current),
            with_evidence(result.log_likelihood, window, after),
            report,
        )

    def predict(self, window: State, given: tuple[Series, None]) -> tuple[State, State]:
        laws, (mean, root, slack) = given[0].laws, window.x
        size = len(root) // self.slots
        status, (slope, newest, noise) = self.scheme.transition_line(self._present(window), laws, mean[:size])
        window = window.failing(status)
        fresh, rest = (0, self.shared), (0, len(root) - len(slope))
        slope = lanes.pad(slope, fresh, (0, len(root) - size))
        image = affine_image(
            jnp.zeros_like(slope[:, 0]), slope, Gaussian(jnp.zeros_like(root[:, 0]), root, slack), True
        )
        x, directions = image.joint.rows(slice(len(root))), _with_image(slope, window.directions)
        if directions is not None and (known := window.information) is not None:
            x, directions, _, volume = diffuse.rebase(
                x, directions[: len(root)], slice(self.dim), ~known.is_weak
            )
            window = window._replace(information=known._replace(volume=known.volume + volume))
        normals = lanes.pattern(
            np.diag((np.arange(len(root)) < size) & (np.arange(len(root)) >= size - self.shared)), root
        )
        x = add_noise(
            x, Noise(lanes.pad(noise.root, rest, rest) + normals, lanes.pad(noise.slack, rest, rest))
        )
        newest = lanes.pad(newest[:, None], fresh)[:, 0]
        x = x._replace(mean=lanes.join_vectors([newest, mean[: -len(newest)]]))
        if self.linear:
            own, system, m = slice(self.dim), laws.system, self.scheme.m
            window = window.failing(
                lost_move(window.x.rows(own), x.rows(own), system.noise.root[m:], system.drifts(m))
            )
        after = window._replace(x=x, directions=directions)
        after = widen(after.failing(not_finite(x.mean, x.root)), window)
        return after, self._present(after)

    def resample(self, cloud: Any, given: tuple[Series, Array]) -> tuple[Any, Array]:
        """Particles take their earlier states with them."""
        after, ancestors = self.scheme.advance(cloud, given[0].laws)
        return after, jax.vmap(pick, (0, None))(widen(given[1], after), ancestors)

    def _on_each_step(self, A: Matrix) -> Matrix:
        """A block diagonal, with the dynamics for each step that is remembered."""
        size = len(A) + self.shared
        places = ((slot * size, (self.slots - slot) * size - len(A)) for slot in range(self.slots))
        return functools.reduce(jnp.add, (lanes.pad(A, place, place) for place in places))

    def _selection(self, window: State, which: Mask) -> Matrix:
        """The matrix that picks the errors of one step."""
        identity = lanes.eye(len(window.x.root) // self.slots, window.x.root)
        blocks = jnp.where(which[:, None], identity[:, None], 0)
        return blocks.reshape(len(identity), -1, blocks.shape[-1])

    def _marginal(self, window: State, which: Mask) -> State:
        points = window.x.mean.reshape(self.slots, self.dim, -1)
        x = transform(self._selection(window, which), window.x._replace(mean=window.x.root[:, 0]))
        return window._replace(x=_triangular(x, jnp.where(which[:, None], points, 0).sum(0)))

    def _present(self, window: State, laws: Any = None) -> State:
        """The newest state. Given this step's laws, it is followed by what is known of the process noise."""
        size, n, m = len(window.x.root) // self.slots, self.dim, self.shared
        x = window.x.rows(slice(size - m))._replace(mean=window.x.mean[:n])
        directions = None if window.directions is None else window.directions[:n]
        if laws is not None:
            coupling = absorb(laws.system.noise.root, laws.system.noise.slack, None, 2)[0][m:, :m]
            both = [lanes.pad(lanes.eye(n, coupling), columns=(0, m)), lanes.pad(coupling, columns=(n, 0))]
            x = transform(lanes.join(both, 0), window.x.rows(slice(size)))
            if window.directions is not None:
                directions = lanes.matmul(lanes.join(both, 0), window.directions[:size])
        return window._replace(x=_triangular(x, x.mean), directions=directions)


def _triangular(x: Gaussian, mean: Vector) -> Gaussian:
    return add_noise(x, no_noise(len(x.root), x.root))._replace(mean=mean)


def _with_image(slope: Matrix, directions: Matrix | None) -> Matrix | None:
    return None if directions is None else lanes.join([diffuse.carry(slope, directions), directions], 0)
