"""Diffuse starts that are hard to resolve, against a filter of 300 digits."""

import functools

import jax
import numpy as np
import precise
import pytest
from oracle import assert_close
from scipy.linalg import block_diag

import jplg
from jplg.structural import ARIMA, Level, Noise, Regression, Season, Trend

T = 90
TREND = [[1, 1], [0, 1]]
PATHS = ["auto", pytest.param("scan", marks=pytest.mark.slow)]


def harmonics(period, count, noise=1e-3, sensors=1):
    angles = 2 * np.pi * np.arange(1, count + 1) / period
    A = block_diag(TREND, *([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles))
    H = np.tile([1.0, 0], (sensors, count + 1))
    H[1:, 2] = 0.5
    return {"A": A, "H": H, "Q": noise * np.diag([1, 0.01] + [0.1] * 2 * count), "R": np.eye(sensors)}


def regressors(offset):
    t = np.arange(T)
    H = np.stack([t >= 0, offset + t / 52, t > T // 2], 1)[:, None]
    return {"A": np.eye(3), "H": H, "Q": np.diag([0.01, 0, 0]), "R": np.eye(1)}


def one_sensor(A, Q, R):
    return {"A": np.array(A), "H": np.eye(1, len(A)), "Q": np.diag(Q), "R": R * np.eye(1)}


# The arrays, the leading gaps, and whether the likelihood is that of the flat prior.
CASES = {
    "weekly": (harmonics(168, 2), 0, True),
    "weekly after gaps": (harmonics(168, 2), 20, True),
    "fixed": (harmonics(52.18, 4, noise=0), 0, True),
    "no noise": (harmonics(52, 2, noise=1) | {"R": np.zeros((1, 1))}, 0, True),
    "two sensors": (harmonics(100, 2, sensors=2), 3, True),
    "many sensors": (harmonics(100, 2, sensors=12), 0, True),
    "decimal year": (regressors(2020), 5, True),
    "nearly two levels": (one_sensor(np.diag([1, 0.9999]), [0.1, 0.1], 1) | {"H": np.ones((1, 2))}, 0, True),
    "monthly": (harmonics(12, 3), 0, False),
    "damped": (one_sensor([[1, 1], [0, 0.8]], [0.1, 0.1], 1), 40, False),
    "integrated": (one_sensor([[1.5, -0.5], [1, 0]], [1, 0], 0), 20, False),
}

ON_THE_SCAN = ("weekly", "weekly after gaps", "no noise", "decimal year")


@functools.cache
def posed(name):
    """Float32 holds the arrays and the readings exactly, so that one reference serves both precisions."""
    (arrays, lead, flat), rng = CASES[name], np.random.default_rng(0)
    n, m = len(arrays["A"]), len(arrays["R"])
    arrays = {key: np.float32(a) for key, a in (arrays | {"initial_mean": np.zeros(n)}).items()}
    y = np.float32(10 + 3 * np.sin(np.arange(T) / 20)[:, None] + rng.normal(size=(T, m)))
    y[(rng.random((T, m)) < 0.1) | (np.arange(T) < lead)[:, None]] = np.nan
    # Only under the flat prior do A and H leave the constant of the likelihood alone.
    along = {key: arrays[key] * rng.random(arrays[key].shape) * 1e-4 * flat for key in "AH"}
    along |= {"Q": arrays["Q"], "R": 2 * arrays["R"]}
    exact = precise.diffuse(arrays | {"initial_cov": np.zeros((n, n))}, y, along=along)
    exact.log_likelihood = exact.flat if flat else exact.conditional
    return arrays, y, along, exact


def model_of(arrays):
    H = jplg.PerStep(arrays["H"]) if arrays["H"].ndim == 3 else arrays["H"]
    return jplg.LDS(**arrays | {"H": H}, initial_cov=jplg.Diffuse())


@functools.cache
def scored(path):
    return jax.jit(jax.value_and_grad(lambda arrays, y: jplg.log_likelihood(model_of(arrays), y)))


def widened(tree):
    return jax.tree.map(np.float64, tree)


def assert_moments(mean, cov, exact_mean, exact_cov, tolerance):
    mean, cov = np.float64(mean), np.float64(cov)
    deviation = np.sqrt(np.abs(exact_cov.diagonal(0, -2, -1))) + 1e-3
    assert np.abs((mean - exact_mean) / deviation).max() < tolerance
    assert np.abs((cov - exact_cov) / (deviation[..., None] * deviation[..., None, :])).max() < tolerance


@pytest.mark.parametrize(
    ("name", "dtype", "path"),
    [
        *((name, dtype, "auto") for name in CASES for dtype in (np.float32, np.float64)),
        *(pytest.param(name, np.float32, "scan", marks=pytest.mark.slow) for name in ON_THE_SCAN),
        pytest.param("two sensors", np.float64, "scan", marks=pytest.mark.slow),
    ],
)
def test_the_verbs_and_the_gradient(name, dtype, path):
    tolerance = 1e-8 if dtype is np.float64 else 0.02 if name == "decimal year" else 5e-3
    arrays, y, along, exact = posed(name)
    arrays, y = jax.tree.map(dtype, (arrays, y))
    with jplg.using(path):
        filtered, smoothed = jplg.filter(model_of(arrays), y), jplg.smooth(model_of(arrays), y)
        value, gradient = scored(path)(arrays, y)
    for found in (
        value,
        filtered.log_likelihood,
        filtered.step_log_likelihood.sum(),
        smoothed.log_likelihood,
    ):
        assert found == pytest.approx(exact.log_likelihood, abs=tolerance)
    assert_moments(filtered.mean[-20:], filtered.cov[-20:], exact.mean[-20:], exact.cov[-20:], tolerance)
    assert_moments(smoothed.mean, smoothed.cov, exact.smoothed_mean, exact.smoothed_cov, tolerance)
    slope = sum((np.float64(gradient[key]) * change).sum() for key, change in along.items())
    assert slope == pytest.approx(exact.slope, abs=tolerance, rel=tolerance)


@pytest.mark.parametrize("name", ["weekly after gaps", "two sensors", "decimal year"])
def test_a_variance_is_infinite_until_the_readings_fix_it(name):
    arrays, y, _, exact = posed(name)
    found, variance = jplg.filter(model_of(widened(arrays)), np.float64(y)), exact.cov.diagonal(0, 1, 2)
    assert_close(
        np.log(found.cov.diagonal(0, 1, 2)), np.log(np.where(variance > 1e30, np.inf, variance)), 1e-6
    )


@pytest.mark.parametrize(
    ("lag", "path"),
    [(0, "auto"), *(pytest.param(2, path, marks=pytest.mark.slow) for path in ("auto", "scan"))],
)
def test_online_steps(lag, path):
    arrays, y, _, exact = posed("weekly after gaps")
    model = model_of(widened(arrays))

    def step(belief, y_t):
        belief, score = jplg.update(model, belief, y_t)
        past = belief.past(lag)
        return jplg.predict(model, belief), (score, belief.mean, belief.cov, past.mean, past.cov)

    with jplg.using(path):
        found = jax.lax.scan(step, jplg.initial_belief(model, lag=lag), np.float64(y))[1]
    assert found[0].sum() == pytest.approx(exact.log_likelihood, abs=1e-8)
    assert_moments(found[1][-1], found[2][-1], exact.mean[-1], exact.cov[-1], 1e-8)
    assert_moments(
        found[3][-1], found[4][-1], exact.smoothed_mean[-1 - lag], exact.smoothed_cov[-1 - lag], 1e-8
    )


@pytest.mark.parametrize("split", [1, 4, 40])
def test_a_stream_goes_on_from_its_belief(split):
    arrays, y, _, exact = posed("weekly")
    model, (early, late) = model_of(widened(arrays)), np.split(np.float64(y), [split])
    first = jplg.filter(model, early)
    rest = jplg.smooth(model, late, start=first.belief)
    assert first.log_likelihood + rest.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-8)
    assert_moments(rest.mean, rest.cov, exact.smoothed_mean[split:], exact.smoothed_cov[split:], 1e-8)
    ahead = jplg.forecast(model, late, steps=1, start=first.belief)
    assert_close(ahead.mean[0], model.H @ model.A @ exact.mean[-1])


@pytest.mark.slow
def test_the_gradient_through_a_streams_belief():
    arrays, y, along, exact = posed("weekly")

    def total(arrays):
        first = jplg.filter(model_of(arrays), np.float64(y[:4]))
        return first.log_likelihood + jplg.log_likelihood(
            model_of(arrays), np.float64(y[4:]), start=first.belief
        )

    gradient = jax.jit(jax.grad(total))(widened(arrays))
    assert sum((gradient[key] * np.float64(a)).sum() for key, a in along.items()) == pytest.approx(
        exact.slope
    )


def test_an_edited_belief_keeps_what_was_not_edited():
    arrays, y, _, exact = posed("weekly")
    model = model_of(widened(arrays))
    belief = jplg.filter(model, np.float64(y)).belief
    moved, spread = belief.replace(mean=np.ones(6)), belief.replace(cov=np.eye(6))
    assert_close(moved.mean, np.ones(6)), assert_close(moved.cov, belief.cov)
    assert_close(spread.mean, arrays["A"] @ exact.mean[-1]), assert_close(spread.cov, np.eye(6))
    plain = jplg.LDS(**widened(arrays) | {"initial_mean": np.ones(6)}, initial_cov=belief.cov)
    assert_close(jplg.log_likelihood(model, [1.0, 2.0], start=moved), jplg.log_likelihood(plain, [1.0, 2.0]))


@pytest.mark.parametrize("path", PATHS)
def test_a_batch_whose_members_start_differently(path):
    each = [harmonics(period, 2) | {"initial_mean": np.zeros(6)} for period in (168, 12, 40, 7, 1000)] * 2
    stacked = jax.tree.map(lambda *a: np.stack(a), *each)
    y = np.stack([posed("weekly")[1]] * len(each)).astype(float)
    for k in range(len(each)):
        y[k, : 3 * k], y[k, T - 2 * k :] = np.nan, np.nan

    def run(arrays, y):
        def total(arrays):
            return jplg.log_likelihood(jplg.LDS(**arrays, initial_cov=jplg.Diffuse()), y).sum()

        found = jplg.smooth(jplg.LDS(**arrays, initial_cov=jplg.Diffuse()), y)
        return found.log_likelihood, found.mean, found.cov, jax.grad(total)(arrays)

    with jplg.using(path):
        together = jax.jit(run)(stacked, y)
    alone = jax.tree.map(lambda *a: np.stack(a), *map(jax.jit(run), each, y))
    for k in (0, 1, 2, 3, 5, 6, 7, 8):
        jax.tree.map(lambda a, b, k=k: assert_close(a[k], b[k], 1e-7), together, alone)
    assert_close(together[0], alone[0], 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("period", "count"), [(168, 4), (52.18, 6), (365.25, 2), (288, 6), (24, 3), (1000, 2)]
)
def test_fixed_harmonics_are_least_squares(period, count, dtype):
    t = np.arange(600.0)
    y = 10 + 0.01 * t + 3 * np.sin(2 * np.pi * t / period) + np.random.default_rng(0).normal(size=600)
    waves = (f(2 * np.pi * k * t / period) for k in range(1, count + 1) for f in (np.sin, np.cos))
    X = np.stack([t * 0 + 1, t, *waves], -1)
    line = X @ np.linalg.lstsq(X, y)[0]
    squares, volume = ((y - line) ** 2).sum(), np.linalg.slogdet(X.T @ X)[1]
    structure = Trend(level_variance=0, slope_variance=0) + Season(period, count, variance=0) + Noise(1.0)
    found = jplg.smooth(jax.tree.map(dtype, structure.model()), dtype(y))
    expected = -(squares + (600 - X.shape[1]) * np.log(2 * np.pi) + volume) / 2
    assert found.log_likelihood == pytest.approx(expected, abs=5e-3 if dtype is np.float32 else 1e-7)
    np.testing.assert_allclose(found.observation_mean[:, 0], y, atol=1e-4)
    np.testing.assert_allclose(np.float64(found.mean) @ structure.model().H[0], line, atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "structure",
    [
        ARIMA((1, 1, 0), ar=[0.5], variance=1.0),
        ARIMA((0, 2, 1), ma=[-0.99], variance=1.0),
        Trend(level_variance=0.1, slope_variance=0.01) + Season(12, variance=0.1) + Noise(1.0),
    ],
    ids=["ARI", "IMA", "seasonal"],
)
def test_leading_gaps_change_nothing(structure, dtype):
    model, y = (
        jax.tree.map(dtype, structure.model()),
        dtype(np.random.default_rng(0).normal(size=60).cumsum()),
    )
    late, plain = jplg.smooth(model, np.r_[dtype([np.nan] * 500), y]), jplg.smooth(model, y)
    tolerance = 1e-4 if dtype is np.float32 else 1e-10
    assert_close(late.log_likelihood, plain.log_likelihood, tolerance)
    assert_close(late.mean[520:], plain.mean[20:], tolerance)


def test_a_long_dummy_season_with_gaps_is_the_same_in_float32():
    model = (
        Trend(level_variance=0.01, slope_variance=1e-6) + Season(168, variance=1e-4) + Noise(1.0)
    ).model()
    rng = np.random.default_rng(0)
    y = np.where(rng.random(800) < 0.1, np.nan, rng.normal(size=800))
    rounded = jplg.log_likelihood(jax.tree.map(np.float32, model), np.float32(y))
    assert rounded == pytest.approx(float(jplg.log_likelihood(model, y)), abs=0.01)


def test_a_state_that_no_reading_sees_leaves_the_likelihood_finite():
    arrays, y, _, exact = posed("weekly")
    twice = {"A": block_diag(arrays["A"], 1), "Q": block_diag(arrays["Q"], 0), "H": np.c_[arrays["H"], 1]}
    found = jplg.filter(model_of(widened(arrays | twice | {"initial_mean": np.zeros(7)})), np.float64(y))
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-8)
    assert np.isinf(found.cov[-1].diagonal()).tolist() == [True, *[False] * 5, True]


def test_the_model_that_a_fit_on_a_decimal_year_returns(float32):
    rng, t = np.random.default_rng(0), 2020 + np.arange(365) / 365
    y = 30 * (t - 2020) + 0.5 * rng.normal(size=365) + np.cumsum(0.1 * rng.normal(size=365))
    result, centred = (jplg.fit(y, u, structure=Level() + Regression()) for u in (t, t - 2020))
    slope = centred.params["regression.coefficients"][0]
    assert result.params["regression.coefficients"][0] == pytest.approx(slope, abs=0.01)
    for smooth in (jplg.smooth, jax.jit(jplg.smooth)):
        assert smooth(result.model, y, t).mean[-1, 1] == pytest.approx(slope, abs=0.1)
