"""Readings of quaternions. A body that turns about one axis is a linear model of its angle."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import jplg
from jplg.core import quaternions

slow = pytest.mark.slow
RATE, STEPS = 0.7, 10
ANGLE = jplg.LDS(A=1, H=1, Q=1e-3, R=4e-3, state_offset=RATE, initial_mean=0, initial_cov=0.01)
ANGLES = RATE * np.arange(STEPS) + 0.05 * np.random.default_rng(0).normal(size=STEPS)
ANGLES[[4, 5]] = np.nan  # The second is near half a turn.


def about_z(angles):
    angles = np.asarray(angles)
    return np.stack([np.cos(angles / 2), 0 * angles, 0 * angles, np.sin(angles / 2)], -1)


Y = np.c_[np.zeros(STEPS), about_z(ANGLES) * np.random.default_rng(1).choice([-1, 1, 2], (STEPS, 1))]


def body(**changes):
    """A constant reading comes first, so that the quaternion's rows are not the first."""
    arrays = dict(
        Q=1e-3 * np.eye(3), R=4e-3 * np.eye(4), initial_mean=about_z(0), initial_cov=0.01 * np.eye(3)
    )
    functions = dict(
        f=lambda q, u: quaternions.multiply(q, jnp.array(about_z(RATE), q.dtype)),
        h=lambda q, u: jnp.append(0 * q[0], q),
    )
    return jplg.Nonlinear(
        **arrays | functions | dict(state_rotations=[0], observation_rotations=[1]) | changes
    )


def assert_turned(found, angles, tolerance):
    found, wanted = (
        Rotation.from_quat(np.array(q), scalar_first=True)
        for q in (found[..., -4:], about_z(np.ravel(angles)))
    )
    assert (found * wanted.inv()).magnitude().max() < tolerance


@slow
@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (jplg.Extended(), 1e-9),
        (jplg.Unscented(), 1e-3),
        (jplg.Iterated(jplg.Extended()), 1e-9),
        (jplg.Ensemble(4000, jax.random.key(0)), 0.02),
        (jplg.Particles(4000, jax.random.key(0)), 0.03),
    ],
)
def test_the_filter_is_that_of_the_angle_whatever_the_signs(method, tolerance):
    found, wanted = jplg.filter(body(), Y, method=method), jplg.filter(ANGLE, ANGLES)
    assert_turned(found.mean, wanted.mean, tolerance)
    assert_turned(found.observation_mean, wanted.observation_mean, tolerance)
    assert_allclose(found.innovation[:, 3], wanted.innovation[:, 0], atol=tolerance)
    assert_allclose(found.observation_cov[:, 3, 3], wanted.observation_cov[:, 0, 0], atol=tolerance / 10)
    chex.assert_trees_all_close(jplg.filter(body(), -Y, method=method).mean, found.mean, atol=1e-12)


@slow
@pytest.mark.parametrize(("method", "tolerance"), [(jplg.Extended(), 1e-9), (jplg.Unscented(), 1e-3)])
def test_smoothing_forecasting_and_drawing(method, tolerance):
    for verb, more in ((jplg.smooth, {}), (jplg.forecast, {"steps": 5})):
        found, wanted = verb(body(), Y, **more, method=method), verb(ANGLE, ANGLES, **more)
        assert_turned(found.mean, wanted.mean, tolerance)
    assert_turned(
        jplg.smooth(body(), Y, method=method).observation_mean,
        jplg.smooth(ANGLE, ANGLES).observation_mean,
        tolerance,
    )
    drawn = jplg.sample_posterior(body(), jax.random.key(0), Y, method=method, shape=50).observations
    assert_turned(drawn[:, 5], np.full(50, 5 * RATE), 0.35)
    assert (np.asarray(drawn)[:, 3] == Y[3]).all()


@slow
def test_drawn_readings_have_the_noise_of_R():
    drawn = jplg.sample(body(), jax.random.key(0), 1000)
    residual = jplg.filter(body(), drawn.observations, method=jplg.Extended()).standardized_residual
    assert_allclose(np.cov(residual.T), np.eye(4), atol=0.12)


@slow
def test_online_late_and_reported():
    model, method, wanted = body(), jplg.Extended(), jplg.filter(ANGLE, ANGLES[:2])
    belief = jplg.predict(model, jplg.initial_belief(model, lag=1, method=method), method=method)
    belief, _, report = jplg.update(
        model, belief, Y[0], age=1, method=method, report=True, R=4e-3 * np.eye(4)
    )
    assert_allclose(report.nis, wanted.standardized_residual[0, 0] ** 2)
    assert_turned(jplg.update(model, belief, Y[1], method=method)[0].mean, wanted.mean[1], 1e-9)
    rows = np.array([[0, 0, 0, 0, 0], [0, np.nan, 0, 0, 1]])
    assert jplg.update(model, belief, rows, method=method)[0].status.tolist() == [jplg.Status.INVALID_DATA, 0]


@slow
def test_a_loop_a_tangent_and_a_gradient(float32):
    def f(q, u):
        return quaternions.multiply(q, quaternions.exp(u))

    def spent(gain):
        model = body(f=f, initial_mean=about_z(1.0))
        policy = lambda belief: -gain * belief.mean[1:] * jnp.sign(belief.mean[0])  # noqa: E731
        loop = jplg.closed_loop(
            model, policy, jax.random.key(0), 8, method=jplg.Extended(), cost=lambda q, y, u: q[1:] @ q[1:]
        )
        return loop.cost

    both = jax.jit(jax.value_and_grad(spent))
    assert_allclose(both(1.0)[1], (both(1.01)[0] - both(0.99)[0]) / 0.02, rtol=1e-2)
    assert_allclose(jplg.linearize(body(), about_z(2.0)).H, np.eye(4, 3, -1), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(observation_rotations=[2]), "Each of observation_rotations must begin four of the 5 channels"),
        (dict(observation_angles=[1]), "no other rotation or angle"),
        (dict(log_density=lambda y, x, u: y), "takes no observation_rotations"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        body(**changes)
