"""The halves of a Gaussian scheme's step, for a belief with a `History`. They work in lanes."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jplg.core import diffuse, lanes
from jplg.core.gaussian import Gaussian, Noise, transform, triangularized, with_noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Scalar, Vector
from jplg.inference import history
from jplg.inference.batch import widen
from jplg.inference.history import Estimate, History, Late, Link
from jplg.inference.problem import Series
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import Report, State, not_finite, observe, with_evidence
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.system import sighted
from jplg.methods.base import affine_image


def advance(scheme: GaussianFilter, state: State, now: Series, anchor: Vector) -> tuple[State, Vector, Link]:
    """The next state, its anchor, and the link to it of this one."""
    after, (slope, _, noise) = scheme.move(state, now.laws, affine=True)
    step = scheme.geometry.minus(state.x.mean, anchor)
    both = lanes.join([slope, scheme.geometry.turn(step, inverse=True)], 0)
    pair = with_noise(transform(both, state.x._replace(mean=step)), noise)
    pair = pair._replace(mean=lanes.join_vectors([jnp.zeros_like(step), step]))
    return after, after.x.mean, history.link(Estimate(pair, None), len(step))


def linear_link(
    scheme: Kalman, state: State, now: Series, anchor: Vector, observed: Mask
) -> tuple[State, Vector, Link]:
    """Likewise, but the state stays as it is, since the kernel advances that."""
    (x, directions), system, m, n = state.whole(), now.laws.system, scheme.m, scheme.n
    # With correlated noises the state is followed by the process noise, once the step has been `observed`.
    extra, shared = len(x.mean) - n, m * scheme.correlated
    own = lanes.pad(lanes.eye(n, x.root), columns=(0, extra))
    moves = lanes.matmul(system.matrix[m:], own) + jnp.where(
        observed, lanes.pad(own[:, :extra], columns=(n, 0)), 0
    )
    both = lanes.pad(lanes.join([moves, own], 0), (0, shared))
    # Otherwise it is still to come, and so is the noise of the first reading, which follows this state.
    noises = lanes.eye(m + n, x.root)
    places = jnp.where(observed, 0, lanes.join([lanes.pad(noises[m:], (0, n)), noises[:shared]], 0))
    pair = with_noise(transform(both, x), Noise(*transform(places, Gaussian(noises[0], *system.noise))[1:]))
    following = pair.mean[:n] + system.shift(jnp.zeros_like(system.matrix[:, 0]))[m:]
    pair = pair._replace(mean=lanes.pad((x.mean[:n] - anchor)[:, None], (n, shared))[:, 0])
    directions = None if directions is None else diffuse.carry(both, directions)
    return state, following, history.link(Estimate(pair, directions), n)


def late_update(
    scheme: Any, state: State, now: Series, past: History, age: Array, is_first: Mask
) -> tuple[State, Link, Scalar, Report]:
    """The present and the links, given readings of the state `age` steps ago; their log density; a report."""
    geometry, size = getattr(scheme, "geometry", Geometry()), past.links.map.shape[2] - 1
    (x, directions), anchor = state.whole(), history.anchor_at(past, age)
    x = x.rows(slice(size))._replace(mean=x.mean[: len(anchor)])
    present = history.from_anchor(
        geometry, past.anchors[0], Estimate(x, None if directions is None else directions[:size])
    )
    then = history.earlier(past.links, present, age)
    if isinstance(scheme, Kalman):
        late, terms, report = _linear_readings(scheme, state, now, anchor, then, is_first)
    else:
        late, terms, report, state = _linearised_readings(scheme, state, now, anchor, then.x)
    seen = late.seen if report.rejected is None else late.seen & ~report.rejected
    late, links = history.to_present(
        past.links, Late(jnp.where(seen[:, None], late.map, 0), late.noise, seen), age
    )
    after, score = _given(geometry, state, past.anchors[0], late, terms)
    return after, links, with_evidence(score, state, after), report


def _linearised_readings(
    scheme: GaussianFilter, state: State, now: Series, anchor: Vector, step: Gaussian
) -> tuple[Late, Vector, Report, State]:
    """The readings of an earlier step; the size of their terms; a report; and the state with any failure."""
    x = history.at_anchor(scheme.geometry, anchor, step)
    after, reading, (slope, offset, noise), _ = scheme.sense(state._replace(x=x), now, affine=True)
    point = charts.split(scheme.geometry, x)[1].mean
    by_step = lanes.matmul(slope, scheme.geometry.turn(step.mean))
    miss = lanes.matvec(slope, point) + offset - now.y - lanes.matvec(by_step, step.mean)
    late = Late(lanes.join([by_step, miss[:, None]], 1), noise, now.seen)
    return (
        late,
        lanes.matvec(abs(slope), abs(point)) + abs(offset),
        reading.report,
        state.failing(after.status),
    )


def _linear_readings(
    scheme: Kalman, state: State, now: Series, anchor: Vector, step: Estimate, is_first: Mask
) -> tuple[Late, Vector, Report]:
    system, m = now.laws.system, scheme.m
    slope, noise = system.matrix[:m], Noise(*(part[:m, :m] for part in system.noise))
    if scheme.correlated:  # Only a step's first reading shares noise with the process.
        slope = lanes.join([slope, jnp.where(is_first, lanes.eye(m, slope), 0)], 1)
        noise = Noise(*(jnp.where(is_first, 0, part) for part in noise))
    expected, x = system.shift(lanes.matvec(system.matrix, anchor))[:m], transform(slope, step.x)
    directions = None if step.directions is None else diffuse.carry(slope, step.directions)
    rejected = scheme.rejected(
        State(x._replace(mean=x.mean + expected), directions, *state[2:4]), noise.root, now
    )
    late = Late(lanes.join([slope, (expected - now.y)[:, None]], 1), noise, now.seen)
    return late, system.size(anchor, m), Report(rejected)


def _given(
    geometry: Geometry, state: State, anchor: Vector, late: Late, terms: Vector
) -> tuple[State, Scalar]:
    """The present, given readings of its step from the anchor; and their log density."""
    step, (origin, x) = geometry.minus(state.x.mean[: len(anchor)], anchor), charts.split(geometry, state.x)
    by_step, room = late.map[:, : len(step)], (0, len(x.mean))
    innovation = -lanes.matvec(by_step, step) - late.map[:, -1]
    slope = lanes.pad(
        lanes.matmul(by_step, geometry.turn(step, inverse=True)), columns=(0, len(x.mean) - len(step))
    )
    noise = Noise(lanes.pad(late.noise.root, room), lanes.pad(late.noise.slack, room, room))
    joint, sight = state._replace(x=affine_image(jnp.zeros_like(innovation), slope, x, True).joint), None
    if (
        directions := state.directions
    ) is not None:  # The slope has gathered rounding, whatever the dynamics.
        joint = joint._replace(directions=lanes.pad(directions, (len(slope), 0)))
        joint, sight = sighted(joint, slope, directions, 0 * lanes.eye(len(x.mean), slope))
    after, result, _ = observe(joint, noise, innovation, late.seen, len(slope) - 1, size=terms, sight=sight)
    x = triangularized(charts.join(geometry, origin, after.x)[0])
    after = after._replace(x=x._replace(mean=geometry.wrap(x.mean)))
    return widen(
        after.failing(not_finite(x.mean, x.root, result.log_likelihood)), state
    ), result.log_likelihood
