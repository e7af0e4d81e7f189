import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gp_reference import COV, MEAN, assert_moments, predict, quadrature, small_gp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jplg

RANK_ONE = np.outer([0.5, -0.3], [0.5, -0.3])
moments = jax.jit(jplg.GP.moments)


def test_the_test_vector():
    expected = (
        [0.2829085167, 0.0403682756],
        [[0.2548878865, 0.0512973718], [0.0512973718, 0.9380318894]],
        [[-0.0221133779, -0.0285289107], [-0.0951772099, -0.0603544320]],
    )
    assert_moments(small_gp().moments(MEAN, COV), expected, 1e-10)


@settings(max_examples=15)
@given(seed=st.integers(0, 2**31), rank=st.integers(0, 2))
def test_moments_match_quadrature_at_any_rank(seed, rank):
    rng = np.random.default_rng(seed)
    gp = small_gp(x=rng.normal(size=(4, 2)), lengthscales=rng.uniform(0.7, 3, (2, 2)))
    mean, root = rng.normal(size=2), rng.uniform(-0.5, 0.5, (2, rank))
    expected = quadrature(lambda z: predict(gp, z), mean, root @ root.T)
    assert_moments(moments(gp, mean, root @ root.T), expected, 1e-10)


@pytest.mark.parametrize(
    "changes",
    [
        dict(mean=lambda z: np.array([[1.0, 2], [0, -1]]) @ z + 3),
        pytest.param(dict(mean=lambda z: jnp.sin(z) * z[::-1]), marks=pytest.mark.slow),
        dict(inducing=np.array([[0.0, 0.0], [1.0, 0.3], [1.0, 0.3]])),
    ],
    ids=["affine mean", "curved mean", "sparse"],
)
def test_moments_of_other_forms_match_quadrature(changes):
    gp = small_gp(**changes)
    pointwise = jax.jit(lambda z: (gp(z), gp.variance(z)))
    for cov in COV, RANK_ONE:
        assert_moments(moments(gp, MEAN, cov), quadrature(pointwise, MEAN, cov), 1e-8)


def test_a_known_input_is_joined_to_the_state():
    gp = small_gp()
    expected = quadrature(lambda x: predict(gp, np.c_[x, np.full(len(x), 0.7)]), MEAN[:1], COV[:1, :1])
    result = moments(gp, MEAN[:1], COV[:1, :1], np.array([0.7]))
    assert_moments(result, expected, 1e-10)
    assert_allclose(result.slope, expected[2].T / COV[0, 0], atol=1e-10)


@pytest.mark.parametrize(("mean", "cov"), [(MEAN + 1e3, COV), (MEAN + 1e3, 1e4 * COV), (MEAN, 1e12 * COV)])
def test_far_from_the_data_the_prior_is_left(mean, cov):
    result = moments(small_gp(), mean, cov)
    assert_allclose(result.mean, 0, atol=1e-9)
    assert_allclose(result.cov, np.diag([1, 2]), atol=1e-9)


@pytest.mark.slow
def test_gradient_at_a_zero_covariance():
    gp = small_gp()
    gradient = jax.jit(jax.grad(lambda cov: gp.moments(MEAN, cov).cov.sum()))(np.zeros((2, 2)))
    zero, one, two = (quadrature(lambda z: predict(gp, z), MEAN, h * COV)[1].sum() for h in (0, 1e-5, 2e-5))
    assert_allclose((gradient * COV).sum(), (4 * one - 3 * zero - two) / 2e-5, rtol=1e-6)


def test_float32_keeps_a_small_variance(float32):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (100, 2))
    y = 5 * np.sin(x[:, 0]) + x[:, 1] + 0.05 * rng.normal(size=100)
    gp = jplg.GP(x=x, y=y, lengthscales=[2, 10], signal_variance=50, noise_variance=0.05**2)
    expected = quadrature(lambda z: predict(gp, z), MEAN, 1e-4 * COV, order=5)
    result = moments(gp, MEAN, 1e-4 * COV)
    assert result.cov.dtype == jnp.float32
    assert_allclose(result.cov, expected[1], rtol=0.05)


def test_an_indefinite_covariance_is_refused():
    with pytest.raises(ValueError, match="cov must be positive semidefinite"):
        small_gp().moments(MEAN, [[1, 2], [2, 1]])
