import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg

pytestmark = pytest.mark.slow


def sensor(x, u):
    return x


def record(steps=300):
    rng = np.random.default_rng(0)
    x = np.zeros(steps)
    for t in range(1, steps):
        x[t] = 2 * np.sin(1.5 * x[t - 1]) + 0.3 * rng.normal()
    return x, x + 0.1 * rng.normal(size=steps)


class Network(eqx.Module):
    layers: eqx.nn.MLP

    def __call__(self, x, u):
        return self.layers(x)


def model_with(f, **changes):
    return jplg.Nonlinear(
        **{"f": f, "h": sensor, "Q": 1, "R": 0.01, "initial_mean": 0, "initial_cov": 1} | changes
    )


def test_a_network_learns_the_dynamics_and_their_noise():
    x, y = record()
    network = Network(eqx.nn.MLP(1, 1, 8, 1, activation=jnp.tanh, key=jax.random.key(0)))
    result = jplg.refine(model_with(network), y, fixed="R", method=jplg.Extended(), max_steps=150)
    error = jax.vmap(result.model.f.layers)(x[:, None])[:, 0] - 2 * np.sin(1.5 * x)
    assert np.sqrt(np.mean(error**2)) < 0.12 and 0.05 < result.model.Q[0, 0] < 0.13
    assert result.model.R[0, 0] == 0.01 and result.model.initial_cov[0, 0] == 1


def test_a_gp_keeps_its_data_and_positive_hyperparameters():
    grid = np.linspace(-3, 3, 12)
    gp = jplg.GP(x=grid, y=2 * np.sin(1.5 * grid), lengthscales=3, signal_variance=1, noise_variance=0.1)
    result = jplg.refine(
        model_with(gp, Q=0.09),
        record()[1],
        trainable=lambda model: model.f,
        method=jplg.Extended(),
        max_steps=20,
    )
    learned = result.model.f
    np.testing.assert_array_equal(learned.x, gp.x)
    np.testing.assert_array_equal(learned.y, gp.y)
    assert learned.lengthscales > 0 and learned.noise_variance > 0 and result.parameter_count == 3
    assert result.log_likelihood > result.history[0] + 100


def test_diagonal_noises_stay_diagonal():
    y = np.random.default_rng(0).normal(size=(50, 2)) * [1, 30]
    one = jplg.Diagonal(np.ones(2))
    start = jplg.Nonlinear(f=sensor, h=lambda x, u: 0 * x, Q=one, R=one, initial_mean=[0, 0], initial_cov=one)
    result = jplg.refine(start, y, trainable="R", method=jplg.Extended())
    np.testing.assert_allclose(result.model.R.variances, (y**2).mean(0), rtol=1e-3)
