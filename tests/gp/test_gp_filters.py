"""GP-EKF, GP-UKF and GP-ADF with their smoothers, against the covariance-form recursions in NumPy."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from gp_reference import X, predict, quadrature
from numpy.testing import assert_allclose

import jplg

READINGS, INPUTS = np.array([[0.3], [-0.2], [0.8]]), np.array([[0.5], [-0.5], [0.1]])
OPTIONS = dict(x=X, lengthscales=[1.5, 2], signal_variance=1, noise_variance=0.01)
Q, R = np.array([[0.02]]), np.array([[0.05]])


def gp_model():
    f = jplg.GP(y=[0.2, -1, 0.5, 0.6], mean=lambda z: z[:1], **OPTIONS)
    h = jplg.GP(y=[-1, 0.1, 1.2, 0.4], **OPTIONS)
    return jplg.Nonlinear(f=f, h=h, Q=Q, R=R, initial_mean=[0.1], initial_cov=[[0.3]])


def linearise(function, mean, cov):
    values, variances = function(mean + np.array([[0], [1e-5], [-1e-5]]))
    slope = (values[1] - values[2]) / 2e-5
    return values[0], slope**2 * cov + variances[0], cov * slope


def reference(model, transform):
    """Filtered and smoothed (mean, variance) pairs for a scalar state."""

    def through(gp, u, mean, cov):
        return transform(lambda x: predict(gp, np.c_[x, np.full(len(x), u[0])]), mean, cov)

    mean, cov, filtered, ahead = np.array([0.1]), np.array([[0.3]]), [], []
    for y, u in zip(READINGS, INPUTS, strict=True):
        expected, spread, cross = through(model.h, u, mean, cov)
        mean, cov = mean + (cross / (spread + R))[0] * (y - expected), cov - cross**2 / (spread + R)
        filtered.append((mean.item(), cov.item()))
        mean, spread, cross = through(model.f, u, mean, cov)
        cov = spread + Q
        ahead.append((mean.item(), cov.item(), (cross / cov).item()))
    smoothed = [filtered[-1]]
    for (mean, variance), (next_mean, next_variance, gain) in zip(
        filtered[-2::-1], ahead[-2::-1], strict=True
    ):
        later = smoothed[0]
        smoothed.insert(
            0, (mean + gain * (later[0] - next_mean), variance + gain**2 * (later[1] - next_variance))
        )
    return filtered, smoothed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "transform"),
    [
        pytest.param(jplg.Extended(), linearise, id="GP-EKF"),
        pytest.param(
            jplg.Unscented(alpha=1, beta=0, kappa=2),
            lambda *args: quadrature(*args, order=3),
            id="GP-UKF",
        ),
        pytest.param(jplg.MomentMatching(), quadrature, id="GP-ADF"),
    ],
)
def test_filter_and_smoother(method, transform):
    model = gp_model()
    for verb, expected in zip((jplg.filter, jplg.smooth), reference(model, transform), strict=True):
        result = verb(model, READINGS, INPUTS, method=method)
        assert_allclose(np.c_[result.mean.ravel(), result.cov.ravel()], expected, atol=1e-8)


@pytest.mark.slow
def test_a_sampled_trajectory_keeps_one_function():
    drift = jplg.GP(
        x=[0], y=[np.nan], lengthscales=1e6, signal_variance=1, noise_variance=1, mean=lambda z: z
    )
    model = jplg.Nonlinear(f=drift, h=lambda x, u: x, Q=[[0]], R=[[1]], initial_mean=[0], initial_cov=[[0]])
    steps = np.diff(jplg.sample(model, jax.random.key(0), 6, shape=(500,)).states[..., 0])
    assert np.ptp(steps, axis=1).max() < 1e-3
    assert_allclose(steps.var(), 1, rtol=0.2)


@pytest.mark.slow
def test_refine_moves_hyperparameters_and_not_data():
    model, method = gp_model(), jplg.Cubature()
    result = jplg.refine(model, READINGS, INPUTS, method=method, max_steps=3)
    assert result.log_likelihood > jplg.log_likelihood(model, READINGS, INPUTS, method=method)
    assert not np.allclose(result.model.h.lengthscales, model.h.lengthscales)
    assert np.array_equal(result.model.h.x, model.h.x) and np.array_equal(result.model.h.y, model.h.y)


@pytest.mark.slow
def test_gp_adf_on_the_growth_model():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gp_growth.py"))
    rmse, surprise = benchmark["scores"](0, **benchmark["SETTINGS"]["A"])
    # With the true functions and exact moments these are 2.83 and 1.97.
    assert 2.8 < rmse < 2.95
    assert 1.9 < surprise < 2.2
