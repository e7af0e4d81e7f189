import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from plg_reference import random_system

import jplg

KEY, INPUT_COST = jax.random.key(0), 0.3
CART = dict(A=1.1, B=1, H=1, Q=0.5, R=1, initial_mean=2, initial_cov=1)


def reading_cost(x, y, u):
    return y @ y + INPUT_COST * u @ u


def state_cost(x, y, u):
    return x @ x + INPUT_COST * u @ u


def regulator_for(model):
    return jplg.lqr(model, observation_cost=np.eye(2), input_cost=INPUT_COST)


def lqg_cost(system):
    """The least average `reading_cost`: that of full information, and the price of the filter's error."""
    A, B, H, Q, R = (system[name] for name in "ABHQR")
    N = system.get("cross_cov", 0 * H.T)
    X = scipy.linalg.solve_discrete_are(A, B, H.T @ H, INPUT_COST)
    P = scipy.linalg.solve_discrete_are(A.T, H.T, Q, R, s=N)
    regret = X @ B @ np.linalg.solve(INPUT_COST + B.T @ X @ B, B.T @ X)
    return np.trace(R) + np.trace(X @ Q) + np.trace(regret @ (P - Q))


def correlated():
    system = random_system(0, kind="everything")
    return {name: system[name] for name in system if name not in ("D", "state_offset", "observation_offset")}


def assert_mean_is(samples, expected):
    assert abs(np.mean(samples) - expected) < 4 * np.std(samples) / np.sqrt(np.size(samples))


@pytest.mark.parametrize("form", [lambda lds: lds, jplg.PLG.from_lds])
@pytest.mark.slow
def test_the_regulator_attains_the_lqg_cost_with_correlated_noise(form):
    plant = jplg.LDS(**correlated())
    model = form(plant)
    found = jplg.expected_cost(plant, regulator_for(model).policy, reading_cost, model=model)
    assert_allclose(found, lqg_cost(correlated()), rtol=1e-10)


def integrating(belief, total):
    return -0.5 * belief.mean - 0.1 * total, total + belief.mean - 1


@pytest.mark.slow
def test_a_stateful_loop_with_a_wrong_model_follows_the_equations():
    plant, model = jplg.LDS(**CART), jplg.LDS(**CART | {"A": 1.0, "R": 2})
    loop = dict(model=model, policy_state=np.zeros(1))
    runs = jplg.closed_loop(plant, integrating, KEY, 7, cost=state_cost, shape=20_000, **loop)
    x, y, u, mean = (np.asarray(a)[..., 0] for a in (runs.states, runs.observations, runs.inputs, runs.mean))
    estimate, variance, total = 2.0, 1.0, 0.0
    for t in range(7):
        estimate = estimate + variance / (variance + 2) * (y[:, t] - estimate)
        assert_allclose(mean[:, t], estimate, atol=1e-12)
        assert_allclose(u[:, t], -0.5 * estimate - 0.1 * total, atol=1e-12)
        estimate, variance, total = (
            estimate + u[:, t],
            2 * variance / (variance + 2) + 0.5,
            total + estimate - 1,
        )
    assert_allclose(runs.policy_state[:, 0], total, atol=1e-12)
    assert_allclose(runs.cost, (x**2 + INPUT_COST * u**2).sum(1), rtol=1e-12)
    assert_mean_is((x[:, 1:] - 1.1 * x[:, :-1] - u[:, :-1]) ** 2, 0.5)
    assert_mean_is((y - x) ** 2, 1.0)
    assert_mean_is(runs.cost, jplg.expected_cost(plant, integrating, state_cost, 7, **loop))


@pytest.mark.slow
def test_a_plg_as_the_plant_shows_its_coming_observations():
    plg = jplg.PLG.from_lds(jplg.LDS(**correlated(), state_offset=np.ones(4), observation_offset=[3, 4]))
    policy = regulator_for(plg).policy
    runs = jplg.closed_loop(plg, policy, KEY, 6, cost=state_cost, shape=20_000)
    assert_allclose(runs.states[:, :-1, :2], runs.observations[:, 1:], atol=1e-10)
    assert_mean_is(runs.cost, jplg.expected_cost(plg, policy, state_cost, 6))


@pytest.mark.slow
def test_gradients_reach_the_policy_the_model_and_the_plant_past_a_failed_run():
    def total(theta):
        growth = jnp.stack([theta[0], 1e200 * theta[0]])[:, None, None]
        plant = jplg.LDS(**CART | {"A": growth, "Q": theta[1]})
        model = jplg.LDS(**CART | {"R": theta[2]})
        runs = jplg.closed_loop(plant, lambda b: -theta[3] * b.mean, KEY, 7, model=model, cost=state_cost)
        return jnp.where(runs.status == 0, runs.cost, 0).sum(), runs

    theta, evaluate = jnp.array([1.1, 0.5, 2.0, 0.6]), jax.jit(jax.value_and_grad(total, has_aux=True))
    (_, runs), gradient = evaluate(theta)
    differences = [(evaluate(theta + h)[0][0] - evaluate(theta - h)[0][0]) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_allclose(gradient, differences, rtol=1e-6)
    assert runs.status[1] != 0 and runs.cost[1] == np.inf


@pytest.mark.slow
def test_the_memory_of_a_gradient_grows_far_more_slowly_than_the_horizon():
    def memory(steps):
        def cost(gain):
            runs = jplg.closed_loop(
                jplg.LDS(**CART), lambda b: -gain * b.mean, KEY, steps, cost=state_cost, shape=32
            )
            return runs.cost.mean()

        return jax.jit(jax.grad(cost)).lower(0.5).compile().memory_analysis().temp_size_in_bytes

    assert memory(10_000) < 12 * memory(100)


@pytest.mark.slow
def test_regimes_may_filter_but_not_be_the_plant():
    cart = jplg.LDS(**CART)
    twins = jplg.Switching([cart, cart], transition=[[0.9, 0.1], [0.3, 0.7]])
    runs = jplg.closed_loop(cart, lambda b: -b.mean, KEY, 1, model=twins)
    assert_allclose(runs.inputs, -(2 + runs.observations) / 2)
    with pytest.raises(TypeError, match="Switching"):
        jplg.closed_loop(twins, lambda b: -b.mean, KEY, 1)
    with pytest.raises(TypeError, match="Switching"):
        jplg.ilqr(twins, lambda x, u: x @ x, [1], 3)


def curved(**changes):
    arrays = {name: CART[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
    return jplg.Nonlinear(**dict(f=lambda x, u: 1.1 * x + u, h=lambda x, u: x) | arrays | changes)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jplg.Extended(), jplg.Particles(200, KEY)])
def test_a_nonlinear_loop_that_is_linear_has_the_exact_cost(method):
    loop = dict(policy_state=np.zeros(1))
    runs = jplg.closed_loop(curved(), integrating, KEY, 7, cost=state_cost, method=method, shape=2000, **loop)
    assert_mean_is(runs.cost, jplg.expected_cost(jplg.LDS(**CART), integrating, state_cost, 7, **loop))


@pytest.mark.slow
def test_a_nonlinear_plant_has_its_own_noise_and_angles():
    plant = curved(f=lambda x, u: jnp.sin(x) + u, Q=lambda x, u: 0.01 * x[0] ** 2, observation_angles=[0])
    runs = jplg.closed_loop(plant, lambda b: -0.1 * b.mean, KEY, 2, model=jplg.LDS(**CART), shape=20_000)
    x, u = np.asarray(runs.states), np.asarray(runs.inputs)
    assert_mean_is(((x[:, 1] - np.sin(x[:, 0]) - u[:, 0]) / x[:, 0]) ** 2, 0.01)
    assert np.abs(runs.observations).max() <= np.pi
    with pytest.raises(ValueError, match="feed-through"):
        jplg.closed_loop(curved(h=lambda x, u: x + u), lambda b: b.mean, KEY, 2)


@pytest.mark.slow
def test_the_expected_cost_knows_its_limits():
    cart = jplg.LDS(**CART)
    with pytest.raises(ValueError, match="policy is not affine"):
        jplg.expected_cost(cart, lambda b: -jnp.tanh(b.mean), state_cost)
    with pytest.raises(ValueError, match="cost is not quadratic"):
        jplg.expected_cost(cart, lambda b: -b.mean, lambda x, y, u: jnp.abs(x[0]))


@pytest.mark.slow
def test_the_expected_cost_is_flat_at_the_optimum_and_infinite_when_unstable():
    cart = jplg.LDS(**CART)
    evaluate = jax.jit(
        jax.value_and_grad(lambda k: jplg.expected_cost(cart, lambda b: -k * b.mean, state_cost))
    )
    assert abs(evaluate(float(jplg.lqr(cart, 1, INPUT_COST).gain[0, 0]))[1]) < 1e-10
    assert_allclose(evaluate(0.5)[1], (evaluate(0.5 + 1e-6)[0] - evaluate(0.5 - 1e-6)[0]) / 2e-6, rtol=1e-6)
    np.testing.assert_equal(jax.device_get(evaluate(0.0)), (np.inf, np.nan))


@pytest.mark.parametrize(
    ("plant", "change", "message"),
    [
        ({"D": 1}, {}, "plant has feed-through"),
        ({"B": None}, {}, "plant has no inputs"),
        ({"initial_cov": jplg.Diffuse()}, {}, "cannot be drawn"),
        ({"Q": jplg.PerStep([1, 2])}, {}, "steps must be at most their 2"),
        ({"B": [[1, 1]]}, {"model": jplg.LDS(**CART)}, "model has 1 inputs; it must have the plant's 2"),
        ({}, {"policy": np.ones(1)}, "policy must be a function"),
        ({}, {"policy": lambda b: jnp.ones(2)}, r"policy returned shape \(2,\)"),
    ],
)
def test_bad_arguments_are_named(plant, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jplg.closed_loop(
            jplg.LDS(**CART | plant), **{"policy": lambda b: b.mean, "key": KEY, "steps": 3} | change
        )


@pytest.mark.slow
def test_a_loop_has_side_data_time_dropouts_and_covariances():
    cart, reference = jplg.LDS(**CART), np.linspace(0, 1, 6)

    def policy(belief, data):
        return data["goal"] - belief.mean

    def cost(x, y, u, t, data):
        return 0.5**t * (y[0] - data["goal"]) ** 2

    chance, data = np.array([[0, 1, 0.3, 0, 1, 0], [0] * 6])[:, None, :, None], {"goal": reference}
    runs = jplg.closed_loop(cart, policy, KEY, 6, cost=cost, data=data, dropout=chance, shape=(2, 5000))
    lost = np.isnan(runs.observations[..., 0])
    assert_allclose(lost.mean(1), chance[:, 0, :, 0], atol=0.02)
    assert_allclose(runs.inputs[..., 0], reference - np.asarray(runs.mean)[..., 0], atol=1e-12)
    variance = np.ones(lost.shape[:2])
    for t in range(6):
        variance = np.where(lost[..., t], variance, variance / (variance + 1))
        assert_allclose(runs.cov[..., t, 0, 0], variance, rtol=1e-12)
        variance = 1.21 * variance + 0.5
    assert np.isfinite(runs.cost).all()
    assert_mean_is(runs.cost[1], jplg.expected_cost(cart, policy, cost, 6, data=data))


@pytest.mark.slow
@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_a_policy_gets_a_key_for_each_run_and_step(key):
    cart = jplg.LDS(**CART | {"A": 0, "B": 0})
    runs = jplg.closed_loop(cart, lambda belief, key: jax.random.normal(key), key, 300, shape=(4, 5))
    draws = np.reshape(runs.inputs, (20, 300))
    assert len(np.unique(draws)) == draws.size and abs(draws.std() - 1) < 0.05
    assert abs(np.corrcoef(draws.ravel(), np.ravel(runs.observations))[0, 1]) < 0.05
    assert_allclose(runs.states, jplg.closed_loop(cart, lambda belief: 0.0, key, 300, shape=(4, 5)).states)
