"""Batches, ragged lists and failed trajectories, against the dense joint Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg

K, T = 150, 7
ARRAYS = random_arrays(0, n=2, l=1, correlated=True, offsets=True)
U = random_data(1, (K, T, 1))
COMPLETE = random_data(2, (K, T, 2))
GAPPY = random_data(3, (K, T, 2), gaps=0.2)
PADDED = np.where(np.arange(T)[:, None] <= np.arange(K)[:, None, None] % T, COMPLETE, np.nan)
SAME_GAPS = np.where(np.isnan(GAPPY[0]), np.nan, COMPLETE)
WEIGHTS = np.random.default_rng(4).random(K)
DIRECTION = {name: random_data(5, array.shape) for name, array in ARRAYS.items()}
DIRECTION |= {name: DIRECTION[name] + DIRECTION[name].T for name in ("Q", "R", "initial_cov")}


def moved(theta):
    return {name: array + theta * DIRECTION[name] for name, array in ARRAYS.items()}


def dense(y, theta=0.0):
    return np.array([oracle.posterior(moved(theta), *row).log_likelihood for row in zip(y, U, strict=True)])


def weighted(theta, y):
    values = jplg.log_likelihood(jplg.LDS(**moved(theta)), y, U)
    return WEIGHTS @ values, values


def assert_matches_dense(outcome, y):
    (_, values), slope = outcome
    assert_close(values, dense(y))
    assert_close(slope, WEIGHTS @ (dense(y, 1e-6) - dense(y, -1e-6)) / 2e-6, 1e-7)


traced = jax.jit(jax.value_and_grad(weighted, has_aux=True))


@pytest.mark.parametrize("y", [COMPLETE, GAPPY, PADDED], ids=["complete", "gappy", "padded"])
def test_traced_data(y):
    assert_matches_dense(traced(0.0, y), y)


@pytest.mark.parametrize("y", [PADDED, SAME_GAPS], ids=["padded", "same gaps"])
def test_known_data(y):
    assert_matches_dense(jax.jit(jax.value_and_grad(lambda theta: weighted(theta, y), has_aux=True))(0.0), y)


@pytest.mark.parametrize("reading", [np.inf, 1e300])
def test_a_failed_trajectory_spoils_the_gradient_unless_it_is_left_out(reading):
    broken, blank = COMPLETE.copy(), COMPLETE.copy()
    broken[5, 2, 0], blank[5] = reading, np.nan
    (_, values), slope = traced(0.0, broken)
    (_, expected), expected_slope = traced(0.0, blank)
    assert_close(values, expected.at[5].set(-np.inf))
    assert np.isnan(slope)

    def of_the_healthy(theta, y):
        values = weighted(theta, y)[1]
        return WEIGHTS @ jnp.where(values > -np.inf, values, 0)

    assert_close(jax.jit(jax.grad(of_the_healthy))(0.0, broken), expected_slope)


@pytest.mark.slow
def test_the_callers_own_vmap():
    def total(theta, y):
        model = jplg.LDS(**moved(theta))
        values = jax.vmap(lambda y, u: jplg.log_likelihood(model, y, u))(y, U)
        return WEIGHTS @ values, values

    run = jax.jit(jax.value_and_grad(total, has_aux=True))
    for y in (COMPLETE, GAPPY):
        assert_matches_dense(run(0.0, y), y)


@pytest.mark.slow
def test_hessian_and_data_gradient_of_a_batch():
    def total(theta, y):
        return weighted(theta, y)[0]

    curvature, by_data = jax.jit(jax.hessian(total)), jax.jit(jax.grad(total, 1))
    for y in (COMPLETE, GAPPY):
        expected = (traced(1e-6, y)[1] - traced(-1e-6, y)[1]) / 2e-6
        assert_close(curvature(0.0, y), expected, 1e-7)
        expected = WEIGHTS @ (dense(y + 1e-5 * COMPLETE[::-1]) - dense(y - 1e-5 * COMPLETE[::-1])) / 2e-5
        assert_close((by_data(0.0, y) * COMPLETE[::-1]).sum(), expected, 1e-7)


def test_models_broadcast_against_data():
    scales = np.linspace(1, 2, 50)[:, None, None, None]
    model = jplg.LDS(**ARRAYS | {"Q": scales * ARRAYS["Q"]})
    values = jplg.log_likelihood(model, GAPPY[:3], U[0])
    assert values.shape == (50, 3)
    for i, k in [(0, 0), (20, 1), (49, 2)]:
        arrays = ARRAYS | {"Q": scales[i, 0] * ARRAYS["Q"]}
        assert_close(values[i, k], oracle.posterior(arrays, GAPPY[k], U[0]).log_likelihood)


def test_a_shared_models_covariances_are_stored_once():
    result = jplg.filter(jplg.LDS(**ARRAYS), COMPLETE, U)
    assert result._cov.shape == (1, T, 2, 2)
    expected = oracle.filtered(ARRAYS, COMPLETE[-1], U[-1])
    assert_close(result.cov[-1], expected.cov)
    assert_close(result.mean[-1], expected.mean)


def test_ragged_lists():
    y = [GAPPY[0, :5], GAPPY[1, :2], GAPPY[2, :4]]
    lengths = [len(item) for item in y]
    u = [U[k, : length + 2] for k, length in enumerate(lengths)]
    model = jplg.LDS(**ARRAYS)
    result = jplg.forecast(model, y, u, steps=2)
    assert result.lengths.tolist() == lengths
    for k, item in enumerate(y):
        expected = oracle.posterior(ARRAYS, np.vstack([item, np.full((2, 2), np.nan)]), u[k])
        assert_close(result.mean[k], expected.observation_mean[-2:])
        assert_close(result.cov[k], expected.observation_cov[-2:])


def test_ragged_results_are_padded_to_the_longest():
    result = jplg.filter(jplg.LDS(**ARRAYS), [GAPPY[0, :5], GAPPY[1, :2]], [U[0, :5], U[1, :2]])
    expected = oracle.filtered(ARRAYS, GAPPY[1, :2], U[1, :2])
    assert result.mean.shape == (2, 5, 2) and result.step_log_likelihood.shape == (2, 5)
    assert_close(result.cov[1, :2], expected.cov)
    assert_close(result.log_likelihood[1], expected.log_likelihood[-1])
    assert result.belief.step.tolist() == [5, 2]


def test_an_unstable_model_does_not_overflow_in_the_padding():
    def total(A, y):
        return jplg.log_likelihood(jplg.LDS(A=A, H=1, Q=1, R=1, initial_mean=0, initial_cov=1), y)

    y = np.r_[1.0, 2.0, np.full(400, np.nan)]
    value, slope = jax.jit(jax.value_and_grad(total))(50.0, y)
    arrays = {"H": [[1]], "Q": [[1]], "R": [[1]], "initial_mean": [0], "initial_cov": [[1]]}
    below, at, above = (
        oracle.posterior(arrays | {"A": [[50 + d]]}, y[:2, None]).log_likelihood for d in (-1e-4, 0, 1e-4)
    )
    assert_close(value, at)
    assert_close(slope, (above - below) / 2e-4, 1e-7)


@pytest.mark.slow
def test_many_sensors():
    arrays, y, u = (
        random_arrays(0, n=2, m=70, l=1, offsets=True),
        random_data(0, (2, 3, 70), gaps=0.2),
        U[0, :3],
    )
    run = jax.jit(lambda R: jplg.log_likelihood(jplg.LDS(**arrays | {"R": R}), y, u))
    for R in (arrays["R"], np.diag(np.r_[0, np.diag(arrays["R"])[1:]])):
        assert_close(run(R), [oracle.posterior(arrays | {"R": R}, item, u).log_likelihood for item in y])
