import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jplg.core.optimize import minimize


def rosenbrock(x, target):
    return (target - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def barrier(x):
    """NaN for x <= 0; least at 0.01."""
    return jnp.sum(100 * x - jnp.log(x))


START = np.array([-1.2, 1.0])


def test_finds_the_minimum_of_a_curved_valley():
    found = minimize(rosenbrock, START, jnp.array(1.0))
    np.testing.assert_allclose(found.params, [1, 1], atol=1e-6)
    assert found.converged and found.steps < 60
    assert found.history.shape == (found.steps + 1,)
    assert found.history[0] == pytest.approx(24.2)
    assert np.all(np.diff(found.history) <= 0)


def test_float32_is_not_stopped_by_rounded_values(float32):
    found = minimize(lambda x: 1e3 + rosenbrock(x, 1.0), jnp.asarray(START))
    assert found.converged and found.params.dtype == jnp.float32
    np.testing.assert_allclose(found.params, [1, 1], atol=1e-3)


def test_jit_and_vmap_solve_each_problem():
    targets = jnp.array([0.5, 1.0, 2.0])
    found = jax.jit(jax.vmap(lambda target: minimize(rosenbrock, START, target, max_steps=200)))(targets)
    np.testing.assert_allclose(found.params, np.stack([targets, targets**2], -1), atol=1e-5)
    assert found.converged.all() and found.history.shape == (3, 201)


def test_the_objective_is_traced_once():
    traces = []

    def objective(x, target):
        traces.append(x)
        return rosenbrock(x, target)

    minimize(objective, START, jnp.array(1.0))
    minimize(objective, 2 * START, jnp.array(2.0), tolerance=1e-3)
    assert len(traces) == 1


def test_steps_that_fail_are_rejected():
    np.testing.assert_allclose(minimize(barrier, jnp.array([0.3])).params, 0.01, rtol=1e-2)


def test_a_large_problem_keeps_pairs_in_place_of_a_matrix():
    widths = jnp.geomspace(1, 100, 50)
    found = minimize(lambda x: (widths * (x - 2) ** 2).sum(), np.zeros(50), tolerance=1e-12)
    assert found.converged
    np.testing.assert_allclose(found.params, 2, atol=1e-5)


def test_no_convergence_is_claimed_short_of_a_minimum():
    assert not minimize(rosenbrock, START, jnp.array(1.0), max_steps=3).converged


def test_a_failed_start_is_returned_unchanged():
    found = minimize(barrier, jnp.array([-1.0]))
    assert found.params == -1 and found.value == np.inf and not found.converged and found.steps == 0


def test_a_start_at_the_minimum_has_converged():
    found = minimize(rosenbrock, np.ones(2), jnp.array(1.0))
    assert found.converged and found.steps == 0


def test_only_floating_arrays_move():
    network = eqx.nn.MLP(1, 1, 2, 1, activation=jnp.tanh, key=jax.random.key(0))
    found = minimize(lambda p: jnp.sum((p[0](jnp.ones(1)) - p[1]) ** 2), (network, 3))
    assert found.params[1] == 3
    np.testing.assert_allclose(found.params[0](jnp.ones(1)), 3, atol=1e-6)


@pytest.mark.parametrize("option", [{"max_steps": -1}, {"tolerance": -1.0}])
def test_bad_options_are_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        minimize(barrier, jnp.ones(1), **option)
