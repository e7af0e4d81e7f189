"""NEES, and predictions of a record by a nonlinear model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from scipy import stats

import jplg

ARRAYS = oracle.random_arrays(0, n=2, m=2, l=1)
LINEAR = jplg.LDS(**ARRAYS)
FUNCTIONS = jplg.Nonlinear(
    f=lambda x, u: ARRAYS["A"] @ x + ARRAYS["B"] @ u,
    h=lambda x, u: ARRAYS["H"] @ x + ARRAYS["D"] @ u,
    **{name: ARRAYS[name] for name in ("Q", "R", "initial_mean", "initial_cov")},
)
Y = [oracle.random_data(1, (7, 2), gaps=0.2), oracle.random_data(2, (5, 2))]
U = [oracle.random_data(3, (len(y), 1)) for y in Y]


def test_nees_is_the_mahalanobis_distance():
    mean, states = oracle.random_data(0, (4, 3, 2)), 3 * oracle.random_data(1, (4, 3, 2))
    cov, states[0, 0] = np.tile(ARRAYS["Q"], (3, 1, 1)), np.nan
    model = jplg.Nonlinear(
        f=lambda x, u: x, Q=cov[0], initial_mean=[0, 0], initial_cov=cov[0], state_angles=[1]
    )
    found = jplg.nees(jplg.Estimates(*map(jnp.asarray, (mean, cov, [0] * 4)), None), states, model)
    error = states - mean
    error[..., 1] = (error[..., 1] + np.pi) % (2 * np.pi) - np.pi
    wanted = np.einsum("kti,ij,ktj->kt", error, np.linalg.inv(cov[0]), error)
    np.testing.assert_allclose(found.values, wanted)
    inside = (wanted < stats.chi2.ppf(0.95, 2)).sum() / 11
    np.testing.assert_allclose([found.mean, found.expected, found.coverage], [np.nanmean(wanted), 2, inside])
    tail = stats.chi2.cdf(np.nansum(wanted, 0), [6, 8, 8])
    np.testing.assert_allclose(found.p_value, 2 * np.minimum(tail, 1 - tail), atol=1e-12)


@pytest.mark.slow
def test_predictions_ahead_are_the_linear_models():
    found = jplg.predict_ahead(FUNCTIONS, Y, U, steps=3, method=jplg.Extended())
    wanted = oracle.filtered(ARRAYS, Y[0], U[0], delay=3)
    oracle.assert_close(found.mean[0], wanted.observation_mean)
    oracle.assert_close(found.cov[0], wanted.observation_cov)
    oracle.assert_close(found.fit, jplg.predict_ahead(LINEAR, Y, U, steps=3).fit)


def test_a_free_run_is_the_linear_models():
    found, wanted = (jplg.simulate(model, Y, U) for model in (FUNCTIONS, LINEAR))
    chex.assert_trees_all_close((found.mean, found.fit), (wanted.mean, wanted.fit), atol=1e-7)


@pytest.mark.slow
def test_a_free_run_finds_the_start_of_a_long_swing():
    def pendulum(start):
        arrays = {"Q": np.zeros((2, 2)), "R": 0, "initial_mean": start, "initial_cov": np.zeros((2, 2))}
        return jplg.discretize(
            0.1,
            f=lambda x, u: jnp.array([x[1], -9.81 * jnp.sin(x[0])]),
            h=lambda x, u: x[:1],
            substeps=1,
            **arrays,
        )

    y = jplg.sample(pendulum([2.0, 1.0]), jax.random.key(0), 500).observations
    np.testing.assert_allclose(jplg.simulate(pendulum([0.0, 0.0]), y).mean, y, atol=1e-6)
