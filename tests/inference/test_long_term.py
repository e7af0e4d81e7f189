"""Long-term prediction and drawn trajectories, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg

U = np.array([[1.0], [-2.0], [0.5]])


def decay(rate, **more):
    return jplg.Nonlinear(f=lambda x, u: rate * x + u, Q=0.2, initial_mean=1, initial_cov=0.5, **more)


def marginals(rate):
    rows = [(1.0, 0.5)]
    for u in U[:, 0]:
        rows.append((rate * rows[-1][0] + u, rate**2 * rows[-1][1] + 0.2))
    return jnp.array(rows).T


def exact_utility(rate):
    mean, variance = marginals(rate)
    return -(mean**2 + variance).sum()


def utility(rate, method):
    found = jplg.expected_utility(decay(rate), lambda x: -x @ x, 3, U, method=method)
    return found.value, found


@pytest.mark.slow
def test_expected_utility_and_its_gradient():
    found = jax.jit(jax.value_and_grad(lambda rate: utility(rate, jplg.Cubature())[0]))(0.8)
    np.testing.assert_allclose(found, jax.value_and_grad(exact_utility)(0.8), 1e-12)


@pytest.mark.slow
def test_sampled_utility_has_an_honest_standard_error():
    method = jplg.Particles(100, jax.random.split(jax.random.key(0), 400))

    def average(rate):
        values, found = utility(rate, method)
        return values.mean(), found

    gradient, found = jax.jit(jax.grad(average, has_aux=True))(0.8)
    np.testing.assert_allclose(found.standard_error.mean(), found.value.std(), 0.1)
    assert abs(found.value.mean() - exact_utility(0.8)) < 3 * found.value.std() / 20
    np.testing.assert_allclose(gradient, jax.grad(exact_utility)(0.8), 0.03)


def test_sampled_marginals():
    found = jplg.propagate(decay(0.8), 3, U, method=jplg.Particles(10_000, jax.random.key(0)))
    mean, variance = marginals(0.8)
    assert found.paths.shape == (10_000, 4, 1)
    assert (np.abs(found.mean[:, 0] - mean) < 4 * found.standard_error[:, 0]).all()
    np.testing.assert_allclose(found.cov[:, 0, 0], variance, 0.05)


def test_sample_has_the_models_moments():
    model = decay(0.8, h=lambda x, u: 2 * x, R=lambda x, u: x**2)
    drawn = jplg.sample(model, jax.random.key(0), 3, U, shape=20_000)
    mean, variance = np.asarray(marginals(0.8))[:, :3]
    np.testing.assert_allclose(drawn.states.mean(0)[:, 0], mean, atol=0.02)
    np.testing.assert_allclose(drawn.observations.var(0)[:, 0], 5 * variance + mean**2, 0.05)


@pytest.mark.slow
def test_a_trajectory_keeps_one_function_of_a_gp():
    """Far from its data this GP is an unknown constant, so each drawn path stays where it first goes."""
    gp = jplg.GP(x=[[1e9]], y=[[0.0]], lengthscales=[[1e4]], signal_variance=[1.0], noise_variance=[0.1])
    model = jplg.Nonlinear(f=gp, Q=0, initial_mean=0, initial_cov=0)
    paths = jplg.propagate(model, 2, method=jplg.Particles(2000, jax.random.key(0))).paths[..., 0]
    np.testing.assert_allclose(paths[:, 2], paths[:, 1], atol=0.01)
    np.testing.assert_allclose(paths[:, 1].var(), 1, 0.1)
    for method in (jplg.MomentMatching(), jplg.Extended()):
        np.testing.assert_allclose(jplg.propagate(model, 2, method=method).cov.ravel(), [0, 1, 1], atol=1e-9)
