"""Online steps on a belief that remembers its last few states, so that readings may come late.

A Gaussian belief has a `History`. Particles take their earlier states with them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jplg.core import diffuse, lanes
from jplg.core.checks import full_precision
from jplg.core.gaussian import Gaussian, Noise, transform, with_noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Scalar, Vector
from jplg.core.status import nan_like
from jplg.inference import engine, history, passes
from jplg.inference.batch import Batched, Outcome, batch_of, nan_for, run, widen
from jplg.inference.belief import Belief, select_beliefs
from jplg.inference.data import Data
from jplg.inference.history import Estimate, History, Late, Link
from jplg.inference.problem import Series
from jplg.inference.scan import once
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import Report, State, not_finite, observe, with_evidence
from jplg.inference.schemes.conditional import pick
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.system import sighted
from jplg.inference.weighted_beliefs import ParticleBelief
from jplg.methods.base import affine_image


@jax.jit
@full_precision
def update(
    model: Any, belief: Any, y: Array, u: Array | None, age: Int[Array, "..."] | None, method: Any
) -> tuple[Any, Float[Array, "..."]]:
    """Condition on readings of the state `age` steps ago, which the belief remembers, or of the present."""
    if isinstance(belief, ParticleBelief):
        found, score = engine.online("update", model, belief.past(0 if age is None else age), y, u, method)
        belief = belief.broadcast(found.status.shape)
        particles = nan_like(belief.particles, found.status, found.particles)
        return dataclasses.replace(
            belief, particles=particles, log_weights=found.log_weights, status=found.status
        ), score
    is_late = jnp.array(False) if age is None else (age > 0) & ~jnp.isnan(y).all(-1)
    on_time = y if age is None else jnp.where(is_late[..., None], jnp.nan, y)
    found, score = engine.online(
        "update", model, dataclasses.replace(belief, _history=None), on_time, u, method
    )
    found = dataclasses.replace(found, _history=belief.broadcast(found.status.shape)._history)
    if age is None:
        return found, score

    def with_late() -> tuple[Belief, Array]:
        late = _Steps(model, belief, method).late(jnp.where(is_late[..., None], y, jnp.nan), u, age)
        return select_beliefs(jnp.broadcast_to(is_late, score.shape), late, (found, score))

    return lax.cond(is_late.any(), with_late, lambda: (found, score))


@jax.jit
@full_precision
def predict(model: Any, belief: Any, u: Array | None, method: Any) -> Any:
    """Advance, and forget the oldest state."""
    steps = _Steps(model, belief, method)
    return steps.predict_particles(u) if isinstance(belief, ParticleBelief) else steps.predict(u)


class _Steps:
    """What a scheme does to a belief's history. The private methods work in lanes."""

    def __init__(self, model: Any, belief: Any, method: Any) -> None:
        self.scheme: Any
        self.given, self.belief, self.method = model, belief, method
        self.scheme, self.model = engine.scheme_of(model, method)
        self.linear, self.dim = isinstance(self.scheme, Kalman), self.model.initial_mean.shape[-1]
        self.geometry = Geometry() if self.linear else self.scheme.geometry
        self.unread = jnp.full(self.scheme.m if self.linear else 1, jnp.nan, self.model.initial_mean.dtype)

    def late(self, y: Array, u: Array | None, age: Int[Array, "..."]) -> tuple[Belief, Array]:
        belief, past = self.belief, self.belief._history
        which = jnp.arange(1, belief.lag + 1, dtype=jnp.int32) == age[..., None]
        more = past.batched(), Batched(age, 0), Batched(~(which & past.observed).any(-1), 0)
        then = dataclasses.replace(belief, step=belief.step - age)
        (state, links, score, report), status, nan = self._once(self._late, then, y, u, more, advances=False)
        observed = past.observed | (which & ~jnp.isnan(y).all(-1, keepdims=True))
        now = False if belief._observed is None else belief._observed
        found = engine.belief_of(
            self.scheme, self.model, state._replace(status=status), belief.step, now, report
        )
        past = belief.broadcast(status.shape)._history._replace(links=links, observed=observed)
        arrays = {"belief": dataclasses.replace(found, _history=past), "log_likelihood": score}
        return tuple(passes.with_nan(arrays, nan).values())

    def predict(self, u: Array | None) -> Belief:
        belief = self.belief
        observed = jnp.array(False) if belief._observed is None else belief._observed
        more = Batched(belief._history.anchors[..., 0, :], 1), Batched(observed, 0)
        half = self._predict_linearly if self.linear else self._predict
        (state, *newest), status, nan = self._once(half, belief, self.unread, u, more, senses=False)
        if self.linear:
            found = engine.online(
                "predict", self.given, dataclasses.replace(belief, _history=None), self.unread, u, self.method
            )
        else:
            found = engine.belief_of(
                self.scheme, self.model, state._replace(status=status), belief.step + 1, False
            )
            found = passes.with_nan({"belief": found}, nan)["belief"]
        time = found.status.ndim

        def in_front(new: Array, old: Array) -> Array:
            new = jnp.expand_dims(jnp.broadcast_to(new, old.shape[:time] + old.shape[time + 1 :]), time)
            return jnp.concatenate([new, lax.slice_in_dim(old, 0, -1, axis=time)], time)

        past = jax.tree.map(
            in_front, History(*newest, observed), belief.broadcast(found.status.shape)._history
        )
        return dataclasses.replace(found, _history=past)

    def predict_particles(self, u: Array | None) -> ParticleBelief:
        belief = self.belief
        earlier = jnp.concatenate([belief.particles[..., None, :, :], belief._earlier[..., :-1, :, :]], -3)

        def resample(cloud: Any, now: Series, earlier: Array) -> tuple[Any, Array]:
            after, ancestors = self.scheme.advance(cloud, now.laws)
            return after, jax.vmap(pick, (0, None))(widen(earlier, after), ancestors)

        (cloud, earlier), status, nan = self._once(
            resample, belief, self.unread, u, Batched(earlier.mT, 3), senses=False
        )
        found = engine.belief_of(
            self.scheme, self.model, cloud._replace(status=status), belief.step + 1, False
        )
        return passes.with_nan({"belief": dataclasses.replace(found, _earlier=earlier.mT)}, nan)["belief"]

    def _once(
        self, half: Any, belief: Any, y: Array, u: Array | None, more: Any, **halves: bool
    ) -> tuple[Any, Int[Array, "..."], Float[Array, "..."]]:
        """What `half(state, now, more)` gives, its status, and NaN where it failed."""
        data = Data(y[..., None, :], None if u is None else u[..., None, :])
        problem, _, cost = self.scheme.pose(self.model, data, belief, **halves)

        def one_row(inputs: Any) -> Outcome:
            row = jax.tree.map(lambda a: a[0], inputs[1]), inputs[2]
            state, others = once(
                lambda state, row: ((found := half(state, *row))[0], found[1:]), widen(inputs[0], inputs), row
            )
            return (state, *others), state.status

        inputs = problem.start, problem.series, more
        found, status = run(
            one_row, inputs, batch_of({"the belief": inputs[::2], "the step": inputs[1]}), cost
        )
        status = passes.blame_data(status, y[..., None, :])
        return found, status, nan_for(status, inputs, self.scheme.exact_order)

    def _predict(self, state: State, now: Series, more: tuple[Vector, Mask]) -> tuple[State, Vector, Link]:
        after, (slope, _, noise) = self.scheme.move(state, now.laws, affine=True)
        step = self.geometry.minus(state.x.mean, more[0])
        both = lanes.join([slope, self.geometry.turn(step, inverse=True)], 0)
        pair = with_noise(transform(both, state.x._replace(mean=step)), noise)
        pair = pair._replace(mean=lanes.join_vectors([jnp.zeros_like(step), step]))
        return after, after.x.mean, history.link(Estimate(pair, None), len(step))

    def _predict_linearly(
        self, state: State, now: Series, more: tuple[Vector, Mask]
    ) -> tuple[State, Vector, Link]:
        """Only the anchor and the link. If the noises are correlated, the state is followed by the process's."""
        (x, directions), (anchor, observed), system = state.whole(), more, now.laws.system
        m, n, size = self.scheme.m, self.dim, len(x.mean)
        own, shared = lanes.pad(lanes.eye(n, x.root), columns=(0, size - n)), m * (size > n)
        moves = lanes.matmul(system.matrix[m:], own)
        moves += jnp.where(observed, lanes.pad(own[:, : size - n], columns=(n, 0)), 0)
        both = lanes.pad(lanes.join([moves, own], 0), (0, shared))
        # The process noise goes to the next state, and that of the first reading after this one.
        order = jnp.eye(m + n, dtype=x.root.dtype)[..., None]
        places = lanes.join([lanes.pad(order[m:], (0, n)), order[:shared]], 0)
        noise = transform(jnp.where(observed, 0, places), Gaussian(order[0], *system.noise))
        pair = with_noise(transform(both, x), Noise(noise.root, noise.slack))
        following = pair.mean[:n] + system.shift(jnp.zeros_like(system.matrix[:, 0]))[m:]
        pair = pair._replace(mean=lanes.pad((x.mean[:n] - anchor)[:, None], (n, shared))[:, 0])
        directions = None if directions is None else diffuse.carry(both, directions)
        return state, following, history.link(Estimate(pair, directions), n)

    def _late(
        self, state: State, now: Series, more: tuple[History, Array, Mask]
    ) -> tuple[State, Link, Scalar, Report]:
        (past, age, is_first), geometry, m = more, self.geometry, len(now.y)
        size, anchor = past.links.map.shape[2] - 1, history.anchor_at(past, age)
        x, directions = state.whole()
        present = Estimate(
            x.rows(slice(size))._replace(mean=x.mean[: self.dim]),
            None if directions is None else directions[:size],
        )
        then = history.earlier(past.links, history.from_anchor(geometry, past.anchors[0], present), age)
        read = self._read_linearly if self.linear else self._read
        late, terms, state, report = read(state, now, anchor, then, is_first)
        late = late._replace(map=jnp.where(late.seen[:, None], late.map, 0))
        (slope, noise, seen), links = history.to_present(past.links, late, age)

        step = geometry.minus(state.x.mean[: self.dim], past.anchors[0])
        innovation = -lanes.matvec(slope[:, :size], step) - slope[:, -1]
        origin, x = charts.split(geometry, state.x)
        slope = lanes.pad(
            lanes.matmul(slope[:, :size], geometry.turn(step, inverse=True)), columns=(0, len(x.mean) - size)
        )
        room = (0, len(x.mean))
        noise = Noise(lanes.pad(noise.root, room), lanes.pad(noise.slack, room, room))
        joint, sight = state._replace(x=affine_image(jnp.zeros_like(innovation), slope, x, True).joint), None
        if state.directions is not None:
            joint = joint._replace(
                directions=lanes.join([lanes.matmul(slope, state.directions), state.directions], 0)
            )
            joint, sight = sighted(joint, slope, state.directions, 0 * lanes.eye(len(x.mean), slope))
        after, result, _ = observe(joint, noise, innovation, seen, m - 1, size=terms, sight=sight)
        x = history.triangular(charts.join(geometry, origin, after.x)[0])
        after = after._replace(x=x._replace(mean=geometry.wrap(x.mean)))
        after = widen(after.failing(not_finite(x.mean, x.root, result.log_likelihood)), state)
        return after, links, with_evidence(result.log_likelihood, state, after), report

    def _read(
        self, state: State, now: Series, anchor: Vector, then: Estimate, is_first: Mask
    ) -> tuple[Late, Vector, State, Report]:
        """The readings, linearised about the earlier state; the size of their terms; any failure; a report."""
        x = history.at_anchor(self.geometry, anchor, then.x)
        after, reading, (slope, offset, noise), _ = self.scheme.sense(state._replace(x=x), now, affine=True)
        point, report = charts.split(self.geometry, x)[1].mean, reading.report
        terms = lanes.matvec(abs(slope), abs(point)) + abs(offset)
        miss, slope = (
            lanes.matvec(slope, point) + offset - now.y,
            lanes.matmul(slope, self.geometry.turn(then.x.mean)),
        )
        rows = lanes.join([slope, (miss - lanes.matvec(slope, then.x.mean))[:, None]], 1)
        seen = now.seen if report.rejected is None else now.seen & ~report.rejected
        return Late(rows, noise, seen), terms, state.failing(after.status), report

    def _read_linearly(
        self, state: State, now: Series, anchor: Vector, then: Estimate, is_first: Mask
    ) -> tuple[Late, Vector, State, Report]:
        system, m = now.laws.system, self.scheme.m
        slope, noise = system.matrix[:m], Noise(*(part[:m, :m] for part in system.noise))
        if self.scheme.correlated:  # Only a step's first reading shares noise with the process.
            slope = lanes.join([slope, jnp.where(is_first, lanes.eye(m, slope), 0)], 1)
            noise = Noise(*(jnp.where(is_first, 0, part) for part in noise))
        expected, readings = system.shift(lanes.matvec(system.matrix, anchor))[:m], transform(slope, then.x)
        directions = None if then.directions is None else diffuse.carry(slope, then.directions)
        readings = State(
            readings._replace(mean=readings.mean + expected), directions, state.scale, state.status
        )
        rejected = self.scheme.rejected(readings, noise.root, now)
        late = Late(
            lanes.join([slope, (expected - now.y)[:, None]], 1),
            noise,
            now.seen if rejected is None else now.seen & ~rejected,
        )
        return late, system.size(anchor, m), state, Report(rejected)
