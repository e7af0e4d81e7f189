import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jplg
from jplg import control

KEY = jax.random.key(0)
A, B, GAIN = np.array([[1, 0.2], [0, 1]]), np.array([[0.02], [0.2]]), np.array([[-1.0, -1.5]])


def slide(x, u):
    """A mass on a rail, in NumPy: the search may not trace its plant."""
    return A @ np.asarray(x) + B @ np.asarray(u)


def slide_task(**changes):
    settings = dict(
        cost=control.QuadraticCost([0, 0], np.eye(2)),
        input_cost=control.QuadraticCost([0], [[0.5]]),
        initial_mean=[1, 0],
        initial_cov=0.04 * np.eye(2),
        R=1e-4 * np.eye(2),
        steps=15,
        input_limit=5,
    )
    return control.Task(**settings | changes)


def linear_costs(gain, bias=0.0, Q=0.0):
    """The exact expected cost of each step of `slide_task` under an affine policy."""
    mean, cov, loop, costs = np.array([1.0, 0]), 0.04 * np.eye(2), A + B @ gain, []
    for _ in range(15):
        u = gain @ mean + bias
        effort = 0.5 * (u @ u + np.trace(gain @ (cov + 1e-4 * np.eye(2)) @ gain.T))
        mean, cov = A @ mean + B @ u, loop @ cov @ loop.T + 1e-4 * B @ gain @ gain.T @ B.T + Q
        costs.append(effort + mean @ mean + np.trace(cov))
    return np.array(costs)


@pytest.mark.slow
def test_both_rollouts_give_the_exact_cost_of_a_linear_loop():
    dynamics, policy, Q = control.LinearPolicy(np.c_[A, B]), control.LinearPolicy(GAIN), 0.01 * np.eye(2)
    expected = linear_costs(GAIN, Q=Q)
    assert_allclose(control.moment_rollout(dynamics, policy, slide_task(), Q=Q).costs, expected, rtol=1e-12)
    costs = np.asarray(control.pathwise_rollouts(dynamics, policy, slide_task(), KEY, 4096, Q=Q).costs)
    assert (np.abs(costs.mean(axis=0) - expected) < 4 * costs.std(axis=0) / 64).all()


def test_moments_may_come_as_a_tuple():
    def linear(matrix):
        return jplg.WithMoments(
            lambda x: matrix @ x, lambda m, P: (matrix @ m, matrix @ P @ matrix.T, P @ matrix.T)
        )

    square = jplg.WithMoments(
        lambda x: x @ x, lambda m, P: (m @ m + jnp.trace(P), 2 * (P * P).sum() + 4 * m @ P @ m, 2 * P @ m)
    )
    found = control.moment_rollout(linear(np.c_[A, B]), control.Chain(linear(GAIN)), slide_task(cost=square))
    assert_allclose(found.costs, linear_costs(GAIN), rtol=1e-9)
    with pytest.raises(TypeError, match=r"policy.moments must be a function policy.moments\(mean, cov\)"):
        control.moment_rollout(linear(np.c_[A, B]), jplg.WithMoments(sum, lambda m, P, u: m), slide_task())


@pytest.mark.slow
def test_an_unknown_drift_adds_up_in_draws_but_not_in_moments():
    # Nothing is known and the kernel is flat: the change of state is one constant, of variance 0.01.
    gp = jplg.GP(x=[[0, 0]], y=[np.nan], lengthscales=1e6, signal_variance=0.01, noise_variance=1)
    task = control.Task(
        cost=control.QuadraticCost([0], [[1]]), initial_mean=[0], initial_cov=[[0]], steps=20, input_limit=1
    )
    loop = control.GPDynamics(gp), control.LinearPolicy([[0]]), task
    assert_allclose(control.moment_rollout(*loop).cov[-1], 20 * 0.01, rtol=1e-6)
    assert_allclose(control.pathwise_rollouts(*loop, KEY, 2048).states[:, -1].var(), 20**2 * 0.01, rtol=0.1)


@pytest.mark.slow
def test_dynamics_are_learned_from_wrapped_angles_with_gaps():
    rng = np.random.default_rng(0)
    u, angles = rng.uniform(-1, 1, 100), [3.0]
    for push in u:
        angles.append(angles[-1] + 0.5 + 0.3 * np.sin(angles[-1]) + 0.2 * push)
    wrapped = (np.array(angles) + np.pi) % (2 * np.pi) - np.pi
    wrapped[40] = np.nan
    dynamics = control.GPDynamics.fit(wrapped, u, angles=[0])
    assert_allclose(dynamics([3.0], [0.5]), 3.6 + 0.3 * np.sin(3), atol=1e-3)
    moments = jax.jit(control.GPDynamics.moments)(
        dynamics, np.array([1.0]), np.array([[1e-4]]), np.array([0.5])
    )
    slope = 1 + 0.3 * np.cos(1)
    assert_allclose(moments.cov, 1e-4 * slope**2, rtol=0.01)
    assert_allclose(moments.cross_cov, 1e-4 * slope, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pathwise", "moments"])
def test_search_finds_the_regulator_and_compiles_once(method, caplog):
    from scipy.optimize import minimize

    calls, compiled = [], []

    def plant(x, u):
        calls.append(u)
        compiled.append(sum("Compiling" in record.getMessage() for record in caplog.records))
        return slide(x, u)

    start = control.LinearPolicy(np.zeros((1, 2)))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result = control.policy_search(plant, slide_task(), KEY, trials=4, policy=start, method=method)
    assert len(calls) == 60
    assert 0 < compiled[30] == compiled[-1]  # from the start of the third trial to the end of the fourth
    best = minimize(lambda p: linear_costs(p[None, :2], p[2]).sum(), np.zeros(3)).fun
    assert linear_costs(np.asarray(result.policy.weights), np.asarray(result.policy.bias)).sum() < 1.03 * best
    assert_allclose(result.predicted_costs[-1], best, rtol=0.1)
    assert_allclose(result.episodes.inputs.ravel(), np.ravel(calls))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cost=lambda x: x), r"cost returns shape \(2,\)"),
        (dict(initial_cov=[1, 1]), "initial_cov must have shape"),
        (dict(R=-np.eye(2)), "R must be positive semidefinite"),
        (dict(steps=0), "steps must be at least 1"),
        (dict(input_limit=np.inf), "input_limit is inf"),
        (dict(angles=[2]), "angles is"),
    ],
)
def test_a_bad_task_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        slide_task(**changes)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ({}, dict(method="exact"), "method is 'exact'"),
        ({}, dict(trials=0), "trials must be at least 1"),
        ({}, dict(policy=lambda x: x[:1]), "arrays to train"),
        ({}, dict(policy=eqx.nn.Linear(2, 3, key=KEY)), r"policy returns shape \(3,\)"),
        (dict(cost=jnp.linalg.norm), dict(method="moments"), "cost is .* no `moments`"),
    ],
)
def test_bad_options_are_refused_before_the_plant_runs(task, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        control.policy_search(lambda x, u: pytest.fail("the plant ran"), slide_task(**task), KEY, **options)


def test_a_plant_that_fails_is_named():
    with pytest.raises(ValueError, match=r"plant returned \[nan nan\]"):
        control.policy_search(lambda x, u: np.full(2, np.nan), slide_task(), KEY, progress=False)
