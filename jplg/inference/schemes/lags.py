"""The halves of a Gaussian scheme's step, which also give the linear model that a `History` keeps.

They work in lanes. Each takes the state and gives it back first, as `lagged._once` wants. A Kalman filter's
stays as it is, since the kernel updates that.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jplg._jax.vanishing import change
from jplg.core import diffuse, lanes
from jplg.core.cholesky import absorb
from jplg.core.gaussian import Noise, transform, triangularized, with_noise
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.inference.batch import widen
from jplg.inference.problem import Series
from jplg.inference.readings import Readings, covariance
from jplg.inference.replay import Transition
from jplg.inference.schemes import charts, noiseless
from jplg.inference.schemes.base import Report, State, not_finite
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.system import System


def sense(
    scheme: Any, state: State, now: Series, anchor: Vector, is_first: Mask, pair: State | None
) -> tuple[State, Readings, Report, Scalar | None]:
    """The readings of a step with this anchor. It is the present, unless it is the second of a `pair`."""
    then = None if pair is None else pair.rows(slice(len(pair.x.mean) // 2, None))
    if isinstance(scheme, Kalman):
        return state, *_linear_readings(scheme, state, now, anchor, is_first, then), None
    geometry = scheme.geometry
    if then is None:
        x, step = state.x, geometry.minus(state.x.mean, anchor)
    else:
        earlier = then.whole()[0]
        x, step = charts.at_anchor(geometry, anchor, earlier), earlier.mean
    state = noiseless.with_scale(geometry, widen(state._replace(x=x), (state, x)), now.laws.sensor)
    after, reading, (slope, offset, noise), _ = scheme.sense(state, now, affine=True, triangular=True)
    H, point = lanes.matmul(slope, geometry.turn(step)), charts.split(geometry, x)[1].mean
    y = now.y - (lanes.matvec(slope, point) + offset) + lanes.matvec(H, step)
    after = after._replace(x=after.x._replace(mean=geometry.wrap(after.x.mean)))
    after = noiseless.with_exact_states(state, after, now.laws.sensor)
    return (
        after,
        _accepted(H, covariance(noise), y, now, reading.report),
        reading.report,
        reading.log_likelihood,
    )


def advance(scheme: Any, state: State, now: Series, anchor: Vector) -> tuple[State, Transition, Vector]:
    """The transition from the present's anchor, and the next anchor."""
    if isinstance(scheme, Kalman):
        return state, _linear_transition(scheme, now.laws.system, anchor), jnp.zeros_like(anchor)
    after, (slope, _, noise) = scheme.move(state, now.laws, affine=True)
    step = scheme.geometry.minus(state.x.mean, anchor)
    A = lanes.matmul(slope, scheme.geometry.turn(step))
    return after, Transition(A, covariance(noise), step, jnp.zeros_like(step)), after.x.mean


def present(
    scheme: Kalman | GaussianFilter, state: State, now: Series, anchor: Vector, observed: Mask, own: State
) -> tuple[State]:
    """The state, from a belief whose first variables are its step's."""
    if not isinstance(scheme, Kalman):
        step = own.rows(slice(len(state.x.root))).whole()[0]
        found = state._replace(x=charts.at_anchor(scheme.geometry, anchor, step))
    else:
        n, (x, directions) = scheme.n, own[:2]
        if scheme.correlated:  # The process noise follows, once the step has been observed.
            _, shared, rest = _split_noise(scheme, now.laws.system)
            noises = lanes.pad(jnp.where(observed, shared, 0), columns=(n, 0))
            both = lanes.join([lanes.pad(lanes.eye(n, shared), columns=(0, scheme.m)), noises], 0)
            root, slack = (jnp.where(observed, a, 0) for a in rest)
            x = with_noise(
                transform(both, x), Noise(lanes.pad(root, (n, 0)), lanes.pad(slack, (n, 0), (n, 0)))
            )
            directions = None if directions is None else diffuse.carry(both, directions)
        mean = x.mean + lanes.pad(anchor[:, None], (0, len(x.mean) - n))[:, 0]
        found = State(
            triangularized(x)._replace(mean=mean), directions, state.scale, state.status, own.information
        )
    return (widen(found.failing(own.status, not_finite(*found.x[:2])), (state, own)),)


def _accepted(H: Matrix, R: Matrix, y: Vector, now: Series, report: Report) -> Readings:
    seen = now.seen if report.rejected is None else now.seen & ~report.rejected
    return Readings(H, R, y, seen)


def _linear_readings(
    scheme: Kalman, state: State, now: Series, anchor: Vector, is_first: Mask, then: State | None
) -> tuple[Readings, Report]:
    system, m, n = now.laws.system, scheme.m, scheme.n
    H, noise = system.matrix[:m], Noise(*(part[:m, :m] for part in system.noise))
    offset = system.shift(jnp.zeros_like(system.matrix[:, 0]))[:m]
    expected, tested = offset + lanes.matvec(H, anchor), System(H, None, offset, noise)
    if scheme.correlated:  # Only a step's first reading shares noise with the process.
        own = _split_noise(scheme, system)[0]
        H = lanes.join([H, jnp.where(is_first, own.root, 0)], 1)
        noise = Noise(jnp.where(is_first, 0, noise.root), jnp.where(is_first, own.slack, noise.slack))
    if then is not None:  # The gate then tests the earlier step's variables, and not the state.
        tested = System(H, None, expected, noise)
    report = Report()
    if scheme.gate is not None:
        predicted = tested.apply(state.rows(slice(n)) if then is None else then)
        report = Report(scheme.rejected(predicted, tested.noise.root, now))
    return _accepted(H, noise.cov, now.y - expected, now, report), report


def _linear_transition(scheme: Kalman, system: System, anchor: Vector) -> Transition:
    m, n = scheme.m, scheme.n
    A, vectors = system.matrix[m:], (-anchor, system.shift(jnp.zeros_like(system.matrix[:, 0]))[m:])
    if not scheme.correlated:
        return Transition(A, Noise(*(part[m:, m:] for part in system.noise)).cov, *vectors)
    _, shared, rest = _split_noise(scheme, system)
    Q = lanes.pad(rest.cov, (0, m), (0, m)) + lanes.pad(lanes.eye(m, A), (n, 0), (n, 0))
    origin, offset = (lanes.pad(a[:, None], (0, m))[:, 0] for a in vectors)
    return Transition(lanes.pad(lanes.join([A, shared], 1), (0, m)), Q, origin, offset)


def _split_noise(scheme: Kalman, system: System) -> tuple[Noise, Matrix, Noise]:
    """The readings' noise as standard normals, the process noise's share of those, and the rest of it."""
    (lower, left), m = absorb(system.noise.root, system.noise.slack, None, 2), scheme.m
    own = lower[m:, m:]
    return (
        Noise(lower[:m, :m], left[:m, :m]),
        lower[m:, :m],
        Noise(lax.stop_gradient(own), change(lanes.outer(own, own)) + left[m:, m:]),
    )
