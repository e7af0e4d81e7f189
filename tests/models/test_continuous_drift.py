"""Nonlinear models in continuous time, against SciPy's solution of the moment equations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import jplg
from jplg.core import quaternions

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
DT = np.array([0.3, 0.0, 1.1, 0.05, 0.6, 0.4])
Y, U = RNG.normal(size=(6, 1)) / 3, RNG.normal(size=(6, 1))
DENSITY, START = np.diag([0.0, 0.3]), {"initial_mean": [1.0, 0.0], "initial_cov": 0.1 * np.eye(2)}
A, B = np.array([[0.0, 1.0], [-2.0, -0.3]]), np.array([[0.0], [1.0]])


def swing(x, u):
    return jnp.array([x[1], u[0] - 9.81 * jnp.sin(x[0])])


def linear(x, u):
    return A @ x + B @ u


def angle(x, u):
    return x[:1]


def model(dt=DT, f=swing, Q=DENSITY, **more):
    return jplg.discretize(dt, f=f, Q=Q, h=angle, R=0.05, **START, **more)


def by_moment_equations():
    def rates(_, z, u):
        F, P = np.array([[0, 1], [-9.81 * np.cos(z[0]), 0]]), z[2:].reshape(2, 2)
        return [z[1], u - 9.81 * np.sin(z[0]), *(F @ P + P @ F.T + DENSITY).ravel()]

    (mean, P), total, rows = map(np.array, START.values()), 0, []
    for dt, y, u in zip(DT, Y[:, 0], U[:, 0], strict=True):
        S, error = P[0, 0] + 0.05, y - mean[0]
        total -= (error**2 / S + np.log(2 * np.pi * S)) / 2
        mean, P = mean + P[0] * error / S, P - np.outer(P[0], P[0]) / S
        rows.append((mean, P))
        z = solve_ivp(rates, (0, dt), [*mean, *P.ravel()], args=(u,), rtol=1e-11, atol=1e-12).y[:, -1]
        mean, P = z[:2], z[2:].reshape(2, 2)
    return *map(np.array, zip(*rows, strict=True)), total


@pytest.mark.parametrize(
    ("more", "tolerance"), [({}, 2e-4), pytest.param({"substeps": 200}, 1e-8, marks=slow)]
)
def test_extended_solves_the_moment_equations(more, tolerance):
    found = jplg.filter(model(**more), Y, U, method=jplg.Extended())
    chex.assert_trees_all_close(
        (found.mean, found.cov, found.log_likelihood), by_moment_equations(), rtol=tolerance, atol=tolerance
    )


@slow
@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (jplg.Unscented(), 1e-5),
        (jplg.MomentMatching(), 1e-5),
        (jplg.Particles(20_000, jax.random.key(0)), 0.15),
    ],
    ids=["unscented", "matching", "particles"],
)
def test_a_linear_drift_gives_the_exact_smoother(method, tolerance):
    exact = jplg.discretize(DT, A=A, B=B, Q=DENSITY, H=[[1, 0]], R=0.05, **START)
    y = jplg.sample(exact, jax.random.key(0), 6, U).observations
    found, wanted = jplg.smooth(model(f=linear), y, U, method=method), jplg.smooth(exact, y, U)
    chex.assert_trees_all_close(*((r.mean, r.cov, r.log_likelihood) for r in (found, wanted)), atol=tolerance)


@slow
def test_online_steps_with_a_traced_length_and_the_gradient():
    method = jplg.Extended()

    def online(scale):
        def step(belief, row):
            dt, y, u = row
            belief, score = jplg.update(model(0.1), belief, y, u, method=method)
            return jplg.predict(model(0.1, Q=scale * DENSITY), belief, u, dt=scale * dt, method=method), score

        return jax.lax.scan(step, jplg.initial_belief(model(0.1), method=method), (DT, Y, U))[1].sum()

    total = jax.jit(jax.value_and_grad(online))
    np.testing.assert_allclose(total(1.0)[0], by_moment_equations()[2], 2e-4)
    np.testing.assert_allclose(total(1.0)[1], (total(1 + 1e-6)[0] - total(1 - 1e-6)[0]) / 2e-6, 1e-6)


def test_one_step_is_a_discrete_model():
    exact = jplg.discretize(DT[2], A=A, B=B, Q=DENSITY, H=[[1, 0]], R=0.05, **START)
    step, x = model(f=linear).at(2), jnp.array([1.0, 2.0])
    np.testing.assert_allclose(step.f(x, U[0]), exact.A @ x + exact.B @ U[0], atol=1e-5)
    np.testing.assert_allclose(step.Q(x, U[0]), exact.Q, atol=1e-5)


def test_noise_on_a_spinning_body_turns_with_it():
    def spin(q, u):
        return quaternions.multiply(q, jnp.array([0, 0, 0, np.pi / 2]))

    start = {"initial_mean": [1, 0, 0, 0], "initial_cov": np.eye(3), "state_rotations": [0]}
    step = jplg.discretize(1.0, f=spin, Q=np.diag([2.0, 0, 3]), **start).at(0)
    np.testing.assert_allclose(step.f(step.initial_mean, None), [0, 0, 0, 1], atol=1e-5)
    np.testing.assert_allclose(step.Q(step.initial_mean, None), np.diag([1, 1, 3]), atol=1e-4)


def test_a_drift_too_fast_for_its_steps_fails():
    stiff = jplg.discretize([[0.01], [1.0]], f=lambda x, u: -60 * x, Q=1, initial_mean=1, initial_cov=1)
    found = jplg.propagate(stiff, 1, method=jplg.Extended())
    assert found.status.tolist() == [0, jplg.Status.NOT_FINITE]
    assert "substeps" in jplg.Status.NOT_FINITE.message


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: model(-DT), ValueError, "negative step"),
        (lambda: model(A=A), TypeError, "one drift"),
        (lambda: model().f, ValueError, r"model.at\(step\).f"),
        (lambda: jplg.filter(model(), Y[:3], U[:3]), ValueError, "must have 3 steps"),
        (lambda: model(f=jplg.NonAdditive(lambda x, u, w: w)), TypeError, "cannot be NonAdditive"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
