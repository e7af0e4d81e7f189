import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from plg_reference import random_system

import jplg

W, R = np.diag([1.0, 2, 0, 1]), np.array([[0.3]])


def scipy_gain(A, B, Q, R):
    X = scipy.linalg.solve_discrete_are(A, B, Q, R)
    return np.linalg.solve(R + B.T @ X @ B, B.T @ X @ A)


@settings(max_examples=30)
@given(st.integers(0, 2**31))
def test_the_gain_matches_scipy_on_unstable_systems(seed):
    system = random_system(seed, kind="unstable")
    expected = scipy_gain(system["A"], system["B"], W, R)
    assert_allclose(
        jplg.lqr(jplg.LDS(**system), W, R).gain, expected, atol=1e-8 * np.abs(expected).max(), rtol=0
    )


@pytest.mark.slow
def test_the_gradient_matches_finite_differences():
    system, turn = random_system(0, kind="unstable"), random_system(1)

    def arguments(t):
        return system["A"] + t * turn["A"], system["B"] + t * turn["B"], W + t * turn["Q"], R + t

    def total(t):
        A, B, Q, R = arguments(t)
        return jplg.lqr(jplg.LDS(**system | {"A": A, "B": B}), Q, R).gain.sum()

    expected = (scipy_gain(*arguments(1e-6)) - scipy_gain(*arguments(-1e-6))).sum() / 2e-6
    assert_allclose(jax.jit(jax.grad(total))(0.0), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_plg_is_regulated_on_its_predictive_state():
    plg = jplg.PLG.from_lds(jplg.LDS(**random_system(0, kind="unstable")))
    G, L, J = map(np.asarray, (plg.G, plg.L, plg.J))
    assert_allclose(jplg.lqr(plg, J.T @ J, R).gain, scipy_gain(G, L, J.T @ J, R), atol=1e-9)


def settle(system, regulator):
    """Where the noise-free loop comes to rest, by running it."""

    class Known:
        state, process_noise, step = np.zeros(len(system["A"])), np.zeros(len(system["A"])), np.array(0)

    offset = np.asarray(regulator.policy(Known))
    closed = system["A"] - system["B"] @ np.asarray(regulator.gain)
    x = np.linalg.solve(np.eye(len(closed)) - closed, system["B"] @ offset + system["state_offset"])
    return system["H"] @ x + system["observation_offset"], offset - np.asarray(regulator.gain) @ x


@pytest.mark.slow
def test_the_loop_settles_at_the_setpoint_with_the_cheapest_of_its_spare_inputs():
    rng = np.random.default_rng(0)
    system = random_system(0) | {"B": rng.normal(size=(4, 3))}
    system |= {"state_offset": rng.normal(size=4), "observation_offset": rng.normal(size=2)}
    regulator = jplg.lqr(
        jplg.LDS(**system), observation_cost=np.eye(2), input_cost=np.eye(3), setpoint=[1, -2]
    )
    y, u = settle(system, regulator)
    steady = system["H"] @ np.linalg.inv(np.eye(4) - system["A"])
    wanted = [1, -2] - system["observation_offset"] - steady @ system["state_offset"]
    assert_allclose(y, [1, -2], atol=1e-8)
    assert_allclose(u, np.linalg.pinv(steady @ system["B"]) @ wanted, atol=1e-5)
    assert_allclose(regulator.input_setpoint, u, atol=1e-8)


def test_a_finite_horizon_solves_the_whole_least_squares_problem():
    rng, steps = np.random.default_rng(0), 5
    A, path, push = rng.normal(size=(steps, 4, 4)), rng.normal(size=(steps, 4)), rng.normal(size=4)
    system = random_system(0) | {"A": jplg.PerStep(A), "state_offset": push}
    regulator = jplg.lqr(
        jplg.LDS(**system),
        W,
        R,
        setpoint=jplg.PerStep(path),
        input_setpoint=0.5,
        horizon=steps,
        final_cost=4 * W,
    )

    def residuals(u):
        x, parts = system["initial_mean"], [R[0, 0] ** 0.5 * (u - 0.5)]
        for t in range(steps):
            parts.append(W**0.5 @ (x - path[t]))
            x = A[t] @ x + system["B"][:, 0] * u[t] + push
        return np.concatenate([*parts, 2 * W**0.5 @ (x - path[-1])])

    rest = residuals(np.zeros(steps))
    best = np.linalg.lstsq(np.stack([residuals(u) - rest for u in np.eye(steps)], 1), -rest)[0]
    x = system["initial_mean"]
    for t in range(steps):
        known = dataclasses.replace(jplg.initial_belief(jplg.LDS(**system), mean=x), step=jnp.array(t))
        assert_allclose(regulator.policy(known), best[t], rtol=1e-8)
        x = A[t] @ x + system["B"][:, 0] * best[t] + push
    assert regulator.gain.shape == (steps, 1, 4)


def test_a_system_that_cannot_be_stabilised_is_refused():
    system = random_system(0) | {"A": np.diag([1.2, 0.5, 0.5, 0.5]), "B": np.array([[0.0], [1], [1], [1]])}
    with pytest.raises(ValueError, match="cannot be stabilised"):
        jplg.lqr(jplg.LDS(**system), W, R)
    assert jax.jit(lambda lds: jplg.lqr(lds, W, R).status)(jplg.LDS(**system)) == jplg.Status.NO_STEADY_STATE


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ({"B": None}, {}, "no inputs"),
        ({}, {"state_cost": np.eye(2)}, r"state_cost must have shape \(..., 4, 4\)"),
        ({}, {"input_cost": -1}, "input_cost must be positive semidefinite"),
        ({}, {"observation_cost": np.eye(2)}, "exactly one of"),
        ({}, {"final_cost": W}, "without a horizon"),
        ({}, {"setpoint": jplg.PerStep(np.zeros((3, 4)))}, "setpoint is PerStep"),
        ({"D": np.ones((2, 1))}, {"state_cost": None, "observation_cost": np.eye(2)}, "feed-through"),
    ],
)
def test_bad_arguments_are_named(model, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jplg.lqr(jplg.LDS(**random_system(0) | model), **{"state_cost": W, "input_cost": R} | change)


def test_an_angle_is_compared_with_its_set_point_the_short_way_round():
    def swing(x, u):
        speed = x[1] + 0.05 * (u[0] - 9.81 * jnp.sin(x[0]))
        return jnp.stack([x[0] + 0.05 * speed, speed])

    rest = {"Q": 1e-5 * np.eye(2), "R": 1e-4, "initial_cov": np.eye(2), "state_angles": [0]}
    model = jplg.Nonlinear(f=swing, h=lambda x, u: x[:1], initial_mean=[0.01 - np.pi, 0], **rest)
    regulator = jplg.lqr(jplg.linearize(model, [np.pi, 0], [0]), np.eye(2), 0.1, setpoint=[np.pi, 0])
    assert_allclose(regulator.policy(jplg.initial_belief(model)), -0.01 * regulator.gain[:, 0], atol=1e-9)


@pytest.mark.parametrize("horizon", [None, pytest.param(4, marks=pytest.mark.slow)])
def test_a_live_setpoint_acts_as_if_the_regulator_had_been_made_for_it(horizon):
    model = jplg.LDS(**{name: a for name, a in random_system(0, kind="everything").items() if name != "D"})
    costs, wanted = (
        dict(observation_cost=np.eye(2), input_cost=R, horizon=horizon),
        np.array([[3.0, -1], [0, 2]]),
    )
    belief = jplg.update(model, jplg.initial_belief(model), [1.0, -2.0])[0]
    found = jax.jit(jplg.Regulator.policy)(jplg.lqr(model, setpoint=[1, 1], **costs), belief, wanted)
    assert_allclose(found[1], jplg.lqr(model, setpoint=wanted[1], **costs).policy(belief), rtol=1e-9)
    with pytest.raises(ValueError, match="needs a constant one"):
        jplg.lqr(model, **costs).policy(belief, wanted)
