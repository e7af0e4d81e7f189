"""Diffuse and stationary starts, and figures from other programs."""

import json
from fractions import Fraction

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.linalg
from oracle import assert_close, random_arrays, random_data
from scipy.signal import lfilter
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jplg

ARRAYS = random_arrays(0)
Y = random_data(1, (8, 2), gaps=0.25)
Y[0, 0] = np.nan


def statsmodels_smoother(arrays, y, diffuse=False):
    smoother = KalmanSmoother(y.shape[1], len(arrays["A"]), tolerance=0)
    smoother.bind(y.copy())
    names = {"transition": "A", "design": "H", "state_cov": "Q", "obs_cov": "R"}
    for theirs, ours in names.items():
        smoother[theirs] = arrays[ours]
    smoother["selection"] = np.eye(len(arrays["A"]))
    if diffuse:
        smoother.initialize_diffuse()
    else:
        smoother.initialize_known(arrays["initial_mean"], arrays["initial_cov"])
    return smoother.smooth()


def test_statsmodels_agrees():
    result, theirs = jplg.smooth(jplg.LDS(**ARRAYS), Y[:6]), statsmodels_smoother(ARRAYS, Y[:6])
    assert_close(result.log_likelihood, theirs.llf)
    assert_close(result.mean, theirs.smoothed_state.T)
    assert_close(result.cov, theirs.smoothed_state_cov.T)


def test_nile():
    volume = jplg.datasets.nile().y
    level = {"A": 1, "H": 1, "Q": 1469.1, "R": 15099, "initial_mean": 0}
    assert_close(
        jplg.log_likelihood(jplg.LDS(**level, initial_cov=jplg.Diffuse()), volume), -632.545625, 1e-9
    )
    assert_close(jplg.log_likelihood(jplg.LDS(**level, initial_cov=1e7), volume), -641.585578, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1.0, 0.0])
def test_diffuse_states_agree_with_statsmodels(noise):
    arrays = ARRAYS | {"R": noise * np.diag(np.diag(ARRAYS["R"]))}
    model, theirs = (
        jplg.LDS(**arrays | {"initial_cov": jplg.Diffuse()}),
        statsmodels_smoother(arrays, Y, diffuse=True),
    )
    filtered, smoothed, known = jplg.filter(model, Y), jplg.smooth(model, Y), theirs.nobs_diffuse
    assert np.isinf(filtered.cov[0]).any()
    assert_close(filtered.mean[known:], theirs.filtered_state.T[known:])
    assert_close(filtered.cov[known:], theirs.filtered_state_cov.T[known:])
    assert_close(filtered.step_log_likelihood[known:], theirs.llf_obs[known:])
    assert_close(smoothed.mean, theirs.smoothed_state.T)
    assert_close(smoothed.cov[known:], theirs.smoothed_state_cov.T[known:])
    assert jplg.smooth(model, np.where(np.arange(8)[:, None] < 1, Y, np.nan)).status == jplg.Status.UNRESOLVED


@pytest.mark.slow
def test_some_diffuse_states_are_the_limit_of_a_vague_prior():
    arrays = random_arrays(0, correlated=True)
    spent = np.where(np.cumsum(~np.isnan(Y)).reshape(Y.shape) <= 2, Y, np.nan)

    def vague(scale):
        moved = arrays | {"A": scale * arrays["A"], "initial_cov": np.diag([1e7, 2.0, 1e7])}
        result = oracle.posterior(moved, Y)
        result.log_likelihood -= oracle.posterior(moved, spent).log_likelihood
        return result

    def exact(scale):
        return jplg.LDS(**arrays | {"A": scale * arrays["A"], "initial_cov": jplg.Diffuse([0, 2], 2.0)})

    result, expected = jplg.smooth(exact(1.0), Y), vague(1.0)
    for name in ("log_likelihood", "mean", "lag_one_cov", "observation_mean"):
        assert_close(getattr(result, name), getattr(expected, name), 1e-5)
    assert_close(result.cov[1:], expected.cov[1:], 1e-5)
    slope = jax.grad(lambda scale: jplg.log_likelihood(exact(scale), Y))(1.0)
    assert_close(slope, (vague(1.001).log_likelihood - vague(0.999).log_likelihood) / 0.002, 1e-4)
    belief, total = jplg.initial_belief(exact(1.0)), 0
    for row in Y:
        belief, log_likelihood = jplg.update(exact(1.0), belief, row)
        belief, total = jplg.predict(exact(1.0), belief), total + log_likelihood
    assert_close(total, result.log_likelihood)


def test_stationary_start():
    belief = jplg.initial_belief(jplg.LDS(**ARRAYS | {"initial_cov": jplg.Stationary()}))
    assert_close(belief.cov, scipy.linalg.solve_discrete_lyapunov(ARRAYS["A"], ARRAYS["Q"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tolerance"), [("kfas_missing", 1e-6), ("kfas_var", 1e-6), ("matlab_ar3_missing", 1e-4)]
)
def test_kfas_and_matlab(reference_data, name, tolerance):
    reference = json.loads((reference_data / "references.json").read_text())[name]
    table = pd.read_csv(reference_data / reference["file"])
    model, y = jplg.LDS(**reference["model"]), table.filter(regex=r"^y\d?$")
    filtered, smoothed = jplg.filter(model, y), jplg.smooth(model, y)
    assert_close(smoothed.log_likelihood, reference["loglik"], 1e-8)
    assert_close(smoothed.mean, table.filter(regex=r"^smooth\d").to_numpy(), tolerance)
    predicted = table.filter(regex=r"pred\d").to_numpy()
    ahead = "next_pred1" in table
    assert_close(filtered.predicted_mean[ahead:], predicted[: len(predicted) - ahead], tolerance)


def autoregression(roots, dtype=np.float64):
    n = len(roots)
    A = np.eye(n, k=-1)
    A[0] = -np.poly(roots)[1:]
    arrays = {"A": A, "H": np.eye(1, n), "Q": np.diag(np.eye(n)[0]), "R": np.zeros((1, 1))}
    return {name: a.astype(dtype) for name, a in (arrays | {"initial_mean": np.zeros(n)}).items()}


def exact_autoregression(coefficients, y):
    """Its log-likelihood in rational arithmetic, by running the Levinson recursion backwards."""
    orders, variances = [[Fraction(a) for a in coefficients]], [Fraction(1)]
    while a := orders[0]:
        shrink = 1 - a[-1] ** 2
        orders.insert(0, [(a[j] + a[-1] * a[-2 - j]) / shrink for j in range(len(a) - 1)])
        variances.insert(0, variances[0] / shrink)
    total = 0.0
    for t, reading in enumerate(y):
        k = min(t, len(coefficients))
        error = Fraction(reading) - sum(a * Fraction(y[t - 1 - j]) for j, a in enumerate(orders[k]))
        total -= (np.log(2 * np.pi * float(variances[k])) + float(error**2 / variances[k])) / 2
    return total


@pytest.mark.parametrize("path", ["auto", pytest.param("scan", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("roots", "dtype", "nats"),
    [
        ([0.98] * 4, np.float64, 1e-5),
        ([0.9] * 6, np.float64, 1e-5),
        ([0.95, 0.9, 0.85, 0.8], np.float32, 0.02),
        ([0.999, 0.99], np.float32, 0.02),
    ],
)
def test_a_stationary_start_with_clustered_roots(roots, dtype, nats, path):
    arrays = autoregression(roots, dtype)
    y = lfilter([1], np.poly(roots), np.random.default_rng(0).normal(size=5000))[-60:].astype(dtype)
    with jplg.using(path):
        found = jplg.log_likelihood(jplg.LDS(**arrays, initial_cov=jplg.Stationary()), y)
    assert found == pytest.approx(exact_autoregression(arrays["A"][0].tolist(), y.tolist()), abs=nats)


def test_the_gradient_through_a_stationary_start_of_each_model_in_a_batch():
    each = [autoregression(roots) for roots in ([0.9, 0.8], [0.5, -0.7], [1.5, 0.1], [0.99, 0.2], [0.0, 0.0])]
    stacked, y = jax.tree.map(lambda *a: np.stack(a), *each), np.random.default_rng(0).normal(size=9)

    def total(A):
        found = jplg.log_likelihood(jplg.LDS(**stacked | {"A": A}, initial_cov=jplg.Stationary()), y)
        return found.sum(where=found > -np.inf), found

    gradient, values = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(stacked["A"]))
    assert values[2] == -np.inf and not gradient[2].any()
    for k in (0, 1, 3, 4):
        a, moves = each[k]["A"][0], 1e-7 * np.eye(2)
        expected = [(exact_autoregression(a + d, y) - exact_autoregression(a - d, y)) / 2e-7 for d in moves]
        assert_close(gradient[k, 0], np.array(expected), 1e-6)
