import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gp_reference import MEAN, kernel, small_gp
from numpy.testing import assert_allclose

import jplg
from jplg.gp.pathwise import _cos_turns

DRAWS = 10000
INSIDE_AND_OUTSIDE = np.array([[0.0], [0.45], [1.3], [2.0], [2.3], [40.0]])


def noisy_gp(**options):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 20)
    y = np.sin(3 * x) + 0.3 * rng.normal(size=20)
    return jplg.GP(x=x, y=y, lengthscales=0.5, signal_variance=2, noise_variance=0.09, **options)


def draw_values(gp):
    def one(key):
        return gp.draw(key, features=33)(INSIDE_AND_OUTSIDE)[:, 0]

    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), DRAWS)))


def assert_sample_mean(samples, expected):
    assert (np.abs(samples.mean(axis=0) - expected) < 4 * samples.std(axis=0) / np.sqrt(DRAWS)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squared_exponential", "matern32"])
def test_draws_have_the_joint_moments_of_the_posterior(name):
    gp, points = noisy_gp(kernel=name), INSIDE_AND_OUTSIDE
    cross = kernel(gp, 0, gp.x, points)
    gain = np.linalg.solve(kernel(gp, 0, gp.x, gp.x) + 0.09 * np.eye(20), cross)
    errors = draw_values(gp) - np.asarray(gp.y)[:, 0] @ gain
    assert_sample_mean(errors, 0)
    assert_sample_mean(errors[:, None] * errors[..., None], kernel(gp, 0, points, points) - cross.T @ gain)


@pytest.mark.slow
def test_draws_of_a_sparse_gp_with_a_mean_function():
    gp = noisy_gp(inducing=np.linspace(-1, 1, 5), mean=lambda z: 2 * z)
    errors = draw_values(gp) - np.asarray(gp(INSIDE_AND_OUTSIDE))[:, 0]
    assert_sample_mean(errors, 0)
    assert_sample_mean(errors**2, gp.variance(INSIDE_AND_OUTSIDE)[:, 0])


@pytest.mark.slow
def test_a_draw_is_differentiable_by_the_point_and_by_the_gp():
    @jax.jit
    def value(x, lengthscales):
        return small_gp(lengthscales=lengthscales).draw(jax.random.key(1), features=16)(x).sum()

    lengthscales, step = np.array([1.0, 2.0]), 1e-5 * np.array([0.6, -0.8])
    by_point = jax.jit(jax.grad(value))
    difference = value(MEAN + step, lengthscales) - value(MEAN - step, lengthscales)
    assert_allclose(by_point(MEAN, lengthscales) @ step, difference / 2, rtol=1e-6)
    difference = by_point(MEAN + step, lengthscales) - by_point(MEAN - step, lengthscales)
    assert_allclose(jax.jit(jax.hessian(value))(MEAN, lengthscales) @ step, difference / 2, rtol=1e-6)
    difference = value(MEAN, lengthscales + step) - value(MEAN, lengthscales - step)
    assert_allclose(jax.jit(jax.grad(value, 1))(MEAN, lengthscales) @ step, difference / 2, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_the_polynomial_cosine_is_accurate_to_rounding(dtype):
    turns = np.linspace(-1, 1, 1001).astype(dtype)
    expected = np.cos(2 * np.pi * turns.astype(float))
    assert_allclose(jax.jit(_cos_turns)(turns), expected, atol=6 * jnp.finfo(dtype).eps, rtol=0)
