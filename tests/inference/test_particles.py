"""Particles against the Kalman filter, and against a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import jplg

ARRAYS = oracle.random_arrays(3, n=2, m=2, l=1, offsets=True)
LDS = jplg.LDS(**ARRAYS)
U = oracle.random_data(1, (8, 1))
Y = oracle.random_data(2, (8, 2), gaps=0.25)
Y[3] = np.nan
MANY = jplg.Particles(40_000, jax.random.key(0))


def assert_near(found, wanted, *fields):
    for field in fields:
        a, b = getattr(found, field), getattr(wanted, field)
        np.testing.assert_allclose(a, b, rtol=0, atol=0.05 * np.nanmax(np.abs(b)), err_msg=field)


@pytest.mark.slow
def test_filter_is_near_the_kalman_filter():
    found = jplg.filter(LDS, Y, U, method=MANY)
    fields = (
        "mean",
        "cov",
        "predicted_mean",
        "observation_cov",
        "standardized_residual",
        "step_log_likelihood",
    )
    assert_near(found, jplg.filter(LDS, Y, U), *fields)
    assert found.status == 0 and found.step_log_likelihood[3] == 0
    assert found.effective_size.min() < 20_000, "this problem must resample"


@pytest.mark.slow
def test_smoother_is_near_the_kalman_smoother():
    found = jplg.smooth(LDS, [Y, Y[:5]], [U, U[:5]], method=MANY)
    fields = ("mean", "cov", "lag_one_cov", "observation_mean", "observation_cov", "log_likelihood")
    assert_near(found, jplg.smooth(LDS, [Y, Y[:5]], [U, U[:5]]), *fields)
    assert found.paths.shape == (2, 40_000, 8, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The particles collapsed")
def test_likelihood_is_unbiased_and_its_gradient_consistent():
    keys = jax.random.split(jax.random.key(1), 4000)
    exact = jplg.log_likelihood(LDS, Y, U)
    ratios = np.exp(jplg.log_likelihood(LDS, Y, U, method=jplg.Particles(50, keys)) - exact)
    assert abs(ratios.mean() - 1) < 3 * stats.sem(ratios) < 0.1

    @jax.jit
    def gradient(keys):
        method = jplg.Particles(10_000, keys, resample_below=1)
        return ravel_pytree(jax.grad(lambda lds: jplg.log_likelihood(lds, Y, U, method=method).mean())(LDS))[
            0
        ]

    found = np.array([gradient(pair) for pair in keys[:240].reshape(120, 2)])
    wanted = ravel_pytree(jax.grad(jplg.log_likelihood)(LDS, Y, U))[0]
    assert (np.abs(found.mean(0) - wanted) < 4 * stats.sem(found)).all()
    assert stats.sem(found).max() < 0.01 * np.abs(wanted).max()


@pytest.mark.slow
def test_online_steps_repeat_the_filter():
    method = jplg.Particles(100, jax.random.key(2))
    wanted, belief = jplg.filter(LDS, Y, U, method=method), jplg.initial_belief(LDS, method=method)
    for t in range(len(Y)):
        belief, log_likelihood = jplg.update(LDS, belief, Y[t], U[t], method=method)
        np.testing.assert_allclose(belief.mean, wanted.mean[t], 1e-9)
        np.testing.assert_allclose(log_likelihood, wanted.step_log_likelihood[t], 1e-9, 1e-12)
        belief = jplg.predict(LDS, belief, U[t], method=method)
    np.testing.assert_allclose(belief.cov, wanted.belief.cov, 1e-9)


@pytest.mark.slow
def test_poisson_counts_against_a_grid():
    model = jplg.Nonlinear(
        f=lambda x, u: 0.8 * x,
        h=lambda x, u: jnp.exp(x),
        Q=0.3,
        R=lambda x, u: jnp.diag(jnp.exp(x)),
        initial_mean=0,
        initial_cov=1,
        log_density=lambda y, x, u: jax.scipy.stats.poisson.logpmf(y, jnp.exp(x)),
    )
    counts, grid = [0, 3, np.nan, 5, 1], np.linspace(-7, 7, 701)
    mass, total, means = stats.norm.pdf(grid) * 0.02, 0, []
    for count in counts:
        mass = mass * (1 if np.isnan(count) else stats.poisson.pmf(count, np.exp(grid)))
        total, mass = total + np.log(mass.sum()), mass / mass.sum()
        means.append(mass @ grid)
        mass = stats.norm.pdf(grid[:, None], 0.8 * grid, 0.3**0.5) @ mass * 0.02
    found = jplg.filter(model, counts, method=MANY)
    np.testing.assert_allclose(found.mean[:, 0], means, atol=0.02)
    np.testing.assert_allclose(found.log_likelihood, total, atol=0.04)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*collapse")
def test_a_forecast_of_a_very_uneven_list_reports_on_each():
    model = jplg.LDS(A=0.5, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    y = [np.zeros((3000, 1)), *[np.zeros((3, 1))] * 40]
    found = jplg.forecast(model, y, steps=1, method=jplg.Particles(50, jax.random.key(0)))
    assert found.collapsed.shape == (41,)
