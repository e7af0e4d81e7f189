"""Quaternion states, against SciPy's rotations and a multiplicative Kalman filter written out in NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import jplg
from jplg.core import quaternions
from jplg.core.geometry import Geometry

slow = pytest.mark.slow
FIELDS = np.array([[0.0, 0.0, 1.0], [0.0, 0.6, -0.8]])
Q, R = np.diag([1e-5, 4e-4, 1e-4, 2e-4]), 0.01 * np.eye(6)
START = Rotation.from_rotvec([0.4, -2.0, 1.0])
RNG = np.random.default_rng(0)
U = 0.5 * RNG.normal(size=(12, 3))


def rotation(q):
    return Rotation.from_quat(np.array(q), scalar_first=True)


def as_seen(q, v):
    twice = 2 * jnp.cross(v, q[1:])
    return v + q[0] * twice + jnp.cross(twice, q[1:])


def turn(x, u):
    """The state is an error in the gyroscope's scale, then the attitude."""
    return jnp.concatenate([x[:1], quaternions.multiply(x[1:], quaternions.exp((1 + x[0]) * u))])


def sense(x, u):
    return jnp.concatenate([as_seen(x[1:], v) for v in FIELDS])


def body(Q=Q, **changes):
    fields = {"initial_mean": [0, *START.as_quat(scalar_first=True)], "initial_cov": 0.01 * np.eye(4)}
    return jplg.Nonlinear(
        **{"f": turn, "h": sense, "Q": Q, "R": R, "state_rotations": [1]} | fields | changes
    )


def readings():
    attitude, rows = START * Rotation.from_rotvec([0.1, -0.15, 0.1]), []
    for u in U:
        rows.append(attitude.inv().apply(FIELDS).ravel() + 0.1 * RNG.normal(size=6))
        attitude = attitude * Rotation.from_rotvec(1.05 * u)
    return np.array(rows)


Y = readings()


def jacobian(function, size=4):
    return np.stack([(function(1e-6 * e) - function(-1e-6 * e)) / 2e-6 for e in np.eye(size)], 1)


def plus(x, step):
    return x[0] + step[0], x[1] * Rotation.from_rotvec(step[1:])


def minus(a, b):
    return np.array([a[0] - b[0], *(b[1].inv() * a[1]).as_rotvec()])


def multiplicative_filter():
    """The points and covariances after each reading, and the log-likelihood."""

    def step(x, P, y, u):
        H = jacobian(lambda e: plus(x, e)[1].inv().apply(FIELDS).ravel())
        S, error = H @ P @ H.T + R, y - x[1].inv().apply(FIELDS).ravel()
        K = np.linalg.solve(S, H @ P).T
        after = plus(x, K @ error)
        reset = jacobian(lambda e: minus(plus(x, K @ error + e), after))
        P = reset @ (P - K @ S @ K.T) @ reset.T

        def f(x):
            return x[0], x[1] * Rotation.from_rotvec((1 + x[0]) * u)

        F = jacobian(lambda e: minus(f(plus(after, e)), f(after)))
        score = -(error @ np.linalg.solve(S, error) + np.linalg.slogdet(2 * np.pi * S)[1]) / 2
        return f(after), F @ P @ F.T + Q, (after, P, score)

    x, P, rows = (0.0, START), 0.01 * np.eye(4), []
    for y, u in zip(Y, U, strict=True):
        x, P, row = step(x, P, y, u)
        rows.append(row)
    points, covs, scores = zip(*rows, strict=True)
    return points, np.array(covs), sum(scores)


def distances(means, points):
    return np.array([minus((m[0], rotation(m[1:])), p) for m, p in zip(means, points, strict=True)])


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sampled_from([0, 1e-9, 0.04, 0.06, 0.11, 0.21, 3.0]))
def test_steps_are_scipys(seed, size):
    rng, geometry = np.random.default_rng(seed), Geometry(rotations=(0,))
    q, v = rng.normal(size=4), rng.normal(size=3)
    v *= size / np.linalg.norm(v)
    there = geometry.plus(jnp.array(q), jnp.array(v))
    assert (rotation(there).inv() * rotation(q) * Rotation.from_rotvec(v)).magnitude() < 1e-14
    np.testing.assert_allclose(geometry.minus(-there, jnp.array(q)), v, atol=1e-14)
    slope = jacobian(lambda e: (Rotation.from_rotvec(-v) * Rotation.from_rotvec(v + e)).as_rotvec(), 3)
    np.testing.assert_allclose(geometry.turn(jnp.array(v)), slope, atol=1e-8)
    np.testing.assert_allclose(geometry.turn(jnp.array(v), inverse=True) @ slope, np.eye(3), atol=1e-7)


@pytest.mark.slow
def test_extended_is_the_multiplicative_filter():
    found, (points, covs, total) = jplg.filter(body(), Y, U, method=jplg.Extended()), multiplicative_filter()
    np.testing.assert_allclose(distances(found.mean, points), 0, atol=1e-8)
    np.testing.assert_allclose(np.linalg.norm(found.mean[:, 1:], axis=1), 1, 1e-14)
    np.testing.assert_allclose(found.cov, covs, atol=1e-10)
    np.testing.assert_allclose(found.log_likelihood, total, 1e-8)


@slow
def test_particles_come_close():
    method = jplg.Particles(20_000, jax.random.key(0))
    found, (points, covs, total) = jplg.filter(body(), Y, U, method=method), multiplicative_filter()
    deviations = np.sqrt(np.diagonal(covs, 0, 1, 2))
    assert np.abs(distances(found.mean, points) / deviations).max() < 0.4
    np.testing.assert_allclose(np.sqrt(np.diagonal(found.cov, 0, 1, 2)), deviations, 0.2)
    np.testing.assert_allclose(found.log_likelihood, total, atol=0.5)


def most_probable_path():
    points = multiplicative_filter()[0]

    def residuals(steps):
        xs = [plus(p, e) for p, e in zip(points, steps.reshape(-1, 4), strict=True)]
        ahead = [(x[0], x[1] * Rotation.from_rotvec((1 + x[0]) * u)) for x, u in zip(xs, U, strict=True)]
        moves = [minus(b, a) / np.sqrt(np.diag(Q)) for a, b in zip(ahead, xs[1:], strict=False)]
        errors = [(y - x[1].inv().apply(FIELDS).ravel()) / 0.1 for x, y in zip(xs, Y, strict=True)]
        return np.concatenate([minus(xs[0], (0, START)) / 0.1, *moves, *errors])

    best = least_squares(residuals, np.zeros(4 * len(Y)), xtol=1e-12, ftol=1e-12)
    deviations = np.sqrt(np.diag(np.linalg.inv(best.jac.T @ best.jac))).reshape(-1, 4)
    return [plus(p, e) for p, e in zip(points, best.x.reshape(-1, 4), strict=True)], deviations


@slow
@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (jplg.Unscented(), 0.4),
        (jplg.Iterated(jplg.Extended(), updates=1), 0.03),
        (jplg.Particles(20_000, jax.random.key(0)), 0.4),
    ],
    ids=["unscented", "iterated", "particles"],
)
def test_smoothers_find_the_most_probable_path(method, tolerance):
    found, (points, deviations) = jplg.smooth(body(), Y, U, method=method), most_probable_path()
    assert np.abs(distances(found.mean, points) / deviations).max() < tolerance
    np.testing.assert_allclose(np.sqrt(np.diagonal(found.cov, 0, 1, 2)), deviations, max(tolerance / 2, 0.05))
    if isinstance(method, jplg.Unscented):
        filtered = jplg.filter(body(), Y, U, method=method)
        ends = [(r.mean[-1], r.cov[-1], r.log_likelihood) for r in (found, filtered)]
        chex.assert_trees_all_close(*ends, atol=1e-7)


@slow
def test_online_steps_and_the_gradient():
    model = body()
    filtered, belief = jplg.filter(model, Y, U), jplg.initial_belief(model)
    for y, u in zip(Y, U, strict=True):
        belief = jplg.predict(model, jplg.update(model, belief, y, u)[0], u)
    chex.assert_trees_all_close(
        (belief.mean, belief.cov), (filtered.belief.mean, filtered.belief.cov), atol=1e-12
    )

    total = jax.jit(jax.value_and_grad(lambda s: jplg.log_likelihood(body(s * Q), Y, s * U)))
    np.testing.assert_allclose(total(1.0)[1], (total(1 + 1e-6)[0] - total(1 - 1e-6)[0]) / 2e-6, 1e-6)


@slow
def test_draws_have_the_propagated_spread():
    model, key = body(), jax.random.key(1)
    drawn, wanted = (
        jplg.sample(model, key, 4, U[:4], shape=4000).states[:, -1],
        jplg.propagate(model, 3, U[:3]),
    )
    steps = (rotation(wanted.mean[-1, 1:]).inv() * rotation(drawn[:, 1:])).as_rotvec()
    np.testing.assert_allclose(np.cov(steps.T), wanted.cov[-1, 1:, 1:], atol=1.5e-3)
    each = [
        jplg.expected_utility(model, lambda x: sense(x, None)[0], 3, U[:3], method=method)
        for method in (jplg.Unscented(), jplg.Particles(4000, key))
    ]
    assert abs(each[0].value - each[1].value) < 4 * each[1].standard_error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_rotations": [2]}, "must begin four of the 5 states"),
        ({"state_angles": [2]}, "no other rotation or angle"),
        ({"initial_cov": np.eye(5), "Q": np.eye(5)}, "must have 4 rows"),
        ({"initial_mean": np.zeros(5)}, r"initial_mean\[1:5\] must be a quaternion"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        body(**changes)


@pytest.mark.parametrize("variance", [np.pi**2, 13.0, 100.0])
def test_a_heading_that_is_unknown_stays_so(variance):
    rest = {"Q": np.zeros((3, 3)), "R": 1.0, "initial_mean": [1, 0, 0, 0], "state_rotations": [0]}
    still = jplg.Nonlinear(
        f=still_attitude, h=first_axis, initial_cov=np.diag([0.01, 0.01, variance]), **rest
    )
    assert jplg.filter(still, [np.nan, np.nan]).cov[-1, 2, 2] == pytest.approx(variance, rel=1e-3)


def still_attitude(q, u):
    return q


def first_axis(q, u):
    return q[1:2]
