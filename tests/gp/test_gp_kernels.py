"""Matérn kernels against their definition by Bessel functions, and the joint posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gp_reference import COV, MEAN, X, kernel, predict, small_gp
from numpy.testing import assert_allclose

import jplg
from jplg.core.checks import full_precision
from jplg.gp.kernel import correlation, kernel_sum
from jplg.gp.pathwise import draw_waves

MATERN = ["matern12", "matern32", "matern52"]
POINTS = np.array([[0.2, -0.1], [1.0, -1.0], [0.3, 0.0], [50.0, 0.0]])  # The second is a training point.


@pytest.mark.parametrize("name", ["squared_exponential", "matern32"])
def test_the_joint_posterior_is_the_conditioned_gaussian(name):
    gp = small_gp(kernel=name)
    assert_allclose(gp(POINTS), predict(gp, POINTS)[0], atol=1e-12)
    for a, found in enumerate(gp.covariance(POINTS)):
        cross, noisy = kernel(gp, a, X, POINTS), kernel(gp, a, X, X) + gp.noise_variance[a] * np.eye(4)
        expected = kernel(gp, a, POINTS, POINTS) - cross.T @ np.linalg.solve(noisy, cross)
        assert_allclose(found, expected, atol=1e-12)


@pytest.mark.slow
def test_a_sparse_joint_posterior_on_the_data_is_the_exact_one():
    sparse, exact = (small_gp(kernel="matern32", inducing=points) for points in (X, None))
    assert_allclose(sparse.covariance(POINTS), exact.covariance(POINTS), atol=1e-6)


@pytest.mark.parametrize("name", MATERN)
def test_values_and_slopes_hold_on_a_training_point_too(name):
    gp, step = small_gp(kernel=name), 1e-6 * np.array([0.6, -0.8])
    precision, weights = np.asarray(gp.lengthscales) ** -2, np.arange(8.0).reshape(2, 4)

    def expected(points):
        return np.array([kernel(gp, a, points, X) @ weights[a] / gp.signal_variance[a] for a in range(2)]).T

    def total(x):
        return kernel_sum(x, *map(jnp.asarray, (X, precision, weights)), kernel=name)

    value, slope = jax.jit(jax.vmap(lambda x: jax.jvp(total, (x,), (step,))))(POINTS)
    assert_allclose(value, expected(POINTS), atol=1e-12)
    assert_allclose(slope, (expected(POINTS + step) - expected(POINTS - step)) / 2, atol=1e-10)


@pytest.mark.parametrize(("name", "curvature"), [("matern32", -3), ("matern52", -5 / 3)])
def test_the_curvature_at_zero_distance(name, curvature):
    bend = jax.jit(jax.hessian(lambda x: correlation(x, jnp.zeros((1, 1)), jnp.ones(1), name)[0]))
    assert_allclose(bend(jnp.zeros(1)), curvature)


@pytest.mark.slow
@pytest.mark.parametrize("name", MATERN)
def test_the_spectrum_of_a_draw_gives_back_the_kernel(name):
    gp, keys = small_gp(kernel=name), jax.random.split(jax.random.key(0))
    draw = jax.jit(full_precision(draw_waves), static_argnums=(4, 5))
    waves = draw(*keys, gp.lengthscales**-2, gp.signal_variance**0.5, 400_000, name)
    for a in range(2):
        found = (
            np.asarray(waves.amplitudes[a]) ** 2
            @ np.cos(2 * np.pi * np.asarray(waves.frequencies[a]) @ X.T)
            / 2
        )
        assert_allclose(found, kernel(gp, a, np.zeros((1, 2)), X)[0], atol=0.02)


@pytest.mark.slow
def test_the_evidence_prefers_the_rough_kernel_on_a_random_walk():
    x, y = np.arange(100.0), np.random.default_rng(0).normal(size=100).cumsum()
    rough, smooth = (jplg.GP.fit(x, y, kernel=name) for name in ("matern12", "squared_exponential"))
    assert rough.log_evidence() > smooth.log_evidence() + 3
    assert_allclose(2 * rough.signal_variance / rough.lengthscales[0], 1, rtol=0.3)


@pytest.mark.slow
def test_a_matern_gp_has_no_exact_moments_and_takes_sigma_points():
    gp, points = small_gp(kernel="matern32"), jplg.Cubature()
    with pytest.raises(TypeError, match="'matern32' has no exact moments"):
        gp.moments(MEAN, COV)
    found = jplg.moments(gp, MEAN, COV, method=jplg.MomentMatching(otherwise=points))
    offsets = np.sqrt(2) * np.linalg.cholesky(COV).T
    means, variances = predict(gp, MEAN + np.r_[offsets, -offsets])
    assert_allclose(found.cov, np.cov(means.T, bias=True) + np.diag(variances.mean(0)), atol=1e-12)


def test_sizes_that_would_exhaust_memory_are_refused():
    with pytest.raises(ValueError, match="at most 20,000"):
        small_gp().covariance(np.zeros((10**5, 2)))
    with pytest.raises(ValueError, match="inducing="):
        jplg.GP.fit(np.arange(1e5), np.zeros(10**5))
