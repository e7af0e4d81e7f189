"""Derivatives against those of the dense joint Gaussian, which is smooth across singular covariances."""

import jax
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_cov, random_data

import jplg

T = 4
ORDINARY = random_arrays(0, n=2, l=1, correlated=True, offsets=True)
UNCOUPLED = ORDINARY | {"cross_cov": np.zeros((2, 2))}
MODELS = {
    "ordinary": ORDINARY,
    "identity": UNCOUPLED | dict.fromkeys(("Q", "R", "initial_cov"), np.eye(2)),
    "no process noise": UNCOUPLED | {"Q": np.zeros((2, 2)), "initial_cov": np.ones((2, 2))},
    "known start": UNCOUPLED | {"initial_cov": np.zeros((2, 2)), "Q": np.diag([0.0, 1.0])},
    "singular sensors": UNCOUPLED | {"R": random_cov(np.random.default_rng(1), 2, rank=1)},
}
Y = np.array([[0.3, np.nan], [np.nan, -1.0], [0.5, 2.0], [np.nan, np.nan]])
U = random_data(1, (T, 1))
DIRECTION = {name: random_data(2 + i, array.shape) for i, (name, array) in enumerate(ORDINARY.items())}
DIRECTION |= {name: DIRECTION[name] + DIRECTION[name].T for name in ("Q", "R", "initial_cov")}
FIELDS = {
    "filter": ("mean", "cov"),
    "smooth": ("mean", "cov", "lag_one_cov", "observation_mean", "observation_cov"),
}


def summary(result, verb):
    fields = [getattr(result, name) for name in FIELDS[verb]]
    return sum((field * random_data(0, field.shape)).sum() for field in fields)


def along(theta, arrays):
    moved = {name: array + theta * DIRECTION[name] for name, array in arrays.items()}
    return moved, Y + theta * random_data(3, Y.shape), U * (1 + theta)


def ours(theta, arrays, verb):
    moved, y, u = along(theta, arrays)
    if verb == "log_likelihood":
        return jplg.log_likelihood(jplg.LDS(**moved), y, u)
    return summary(getattr(jplg, verb)(jplg.LDS(**moved), y, u), verb)


def dense(theta, arrays, verb):
    result = (oracle.filtered if verb == "filter" else oracle.posterior)(*along(theta, arrays))
    return result.log_likelihood if verb == "log_likelihood" else summary(result, verb)


def dense_derivatives(arrays, verb):
    """The first two, by Cauchy's integral on a small circle: far more accurate than differences."""
    points = 1e-3 * np.exp(2j * np.pi * np.arange(16) / 16)
    values = np.array([dense(point, arrays, verb) for point in points])
    return (values / points).mean().real, 2 * (values / points**2).mean().real


reverse = jax.jit(jax.grad(ours), static_argnums=2)
second = jax.jit(jax.hessian(ours), static_argnums=2)
forward = jax.jit(jax.jacfwd(ours), static_argnums=2)
twice_reverse = jax.jit(jax.grad(jax.grad(ours)), static_argnums=2)
slow = pytest.mark.slow


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("derivative", "order", "verb"),
    [
        pytest.param(reverse, 0, "log_likelihood", id="grad-log_likelihood"),
        pytest.param(second, 1, "log_likelihood", id="hessian-log_likelihood", marks=slow),
        pytest.param(forward, 0, "filter", id="jacfwd-filter"),
        pytest.param(reverse, 0, "smooth", id="grad-smooth", marks=slow),
        pytest.param(twice_reverse, 1, "log_likelihood", id="grad-grad-log_likelihood", marks=slow),
        pytest.param(second, 1, "smooth", id="hessian-smooth", marks=slow),
    ],
)
def test_derivative(derivative, order, verb, model):
    assert_close(derivative(0.0, MODELS[model], verb), dense_derivatives(MODELS[model], verb)[order], 1e-7)


@slow
def test_gradient_through_online_steps():
    def total(theta, arrays):
        moved, y, u = along(theta, arrays)
        model = jplg.LDS(**moved)

        def step(belief, row):
            belief, log_likelihood = jplg.update(model, belief, *row)
            return jplg.predict(model, belief, row[1]), log_likelihood

        return jax.lax.scan(step, jplg.initial_belief(model), (y, u))[1].sum()

    gradient = jax.jit(jax.grad(total))
    for arrays in MODELS.values():
        assert_close(gradient(0.0, arrays), dense_derivatives(arrays, "log_likelihood")[0], 1e-7)


@slow
def test_derivatives_of_a_draw():
    @jax.jit
    def total(theta):
        moved, _, u = along(theta, ORDINARY)
        return jplg.sample(jplg.LDS(**moved), jax.random.key(0), T, u).observations.sum()

    slope = jax.jit(jax.grad(total))
    assert_close(slope(0.0), (total(1e-6) - total(-1e-6)) / 2e-6, 1e-7)
    assert_close(jax.jit(jax.hessian(total))(0.0), (slope(1e-6) - slope(-1e-6)) / 2e-6, 1e-6)
