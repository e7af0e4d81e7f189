"""The models that parts build, against statsmodels and the dense joint Gaussian."""

import warnings

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import jplg
from jplg.models.structural.parameters import Polynomial
from jplg.structural import ARIMA, Constant, Cycle, Factors, Level, Noise, Regression, Season, Trend


def autocovariances(model, lags=14):
    """Of a stationary model, in NumPy. They do not depend on the choice of states."""
    A, H, Q, R = (np.asarray(array) for array in model)
    cov = np.linalg.solve(np.eye(A.size) - np.kron(A, A), Q.ravel()).reshape(A.shape)
    return np.array([H @ np.linalg.matrix_power(A, lag) @ cov @ H.T + R * (lag == 0) for lag in range(lags)])


def reading_cov(model, steps=30):
    """The covariance of the readings from a known start, and the span of the paths that the start allows."""
    A, H, Q, R = (np.asarray(array) for array in model)
    paths = np.concatenate([H @ np.linalg.matrix_power(A, t) for t in range(steps)])
    shifted = [np.pad(paths, [(t * len(H), 0), (0, 0)])[: len(paths)] for t in range(1, steps)]
    span = paths @ np.linalg.pinv(
        paths, rtol=1e-10
    )  # statsmodels keeps a sine that is zero but for rounding.
    return sum(path @ Q @ path.T for path in shifted) + np.kron(np.eye(steps), R), span


def ours(structure, **sizes):
    model = structure.model(**sizes)
    return model.A, model.H, model.Q, model.R


def theirs(peer, params):
    peer.update(params)
    noise = peer["selection"] @ peer["state_cov"] @ peer["selection"].T
    return peer["transition"], peer["design"], noise, peer["obs_cov"]


@pytest.mark.parametrize(
    ("structure", "options", "params"),
    [
        (Level(2) + Noise(3), {"level": "llevel"}, [3, 2]),
        (
            Trend(level_variance=2, slope_variance=0.5) + Season(4, variance=0.3) + Noise(3),
            {"level": "lltrend", "seasonal": 4},
            [3, 2, 0.5, 0.3],
        ),
        (
            Level(2) + Season(7, 3, variance=0.3) + Season(10.5, 2, variance=0.1) + Noise(1),
            {"level": "llevel", "freq_seasonal": [{"period": 7}, {"period": 10.5, "harmonics": 2}]},
            [1, 2, 0.3, 0.1],
        ),
        (
            Level(2) + Season(6, 3, variance=0.3) + Noise(1),
            {"level": "llevel", "freq_seasonal": [{"period": 6}]},
            [1, 2, 0.3],
        ),
        (
            Level(2) + Cycle(9, damping=0.8, variance=0.4) + Noise(1),
            {"level": "llevel", "cycle": True, "damped_cycle": True, "stochastic_cycle": True},
            [1, 2, 0.4, 2 * np.pi / 9, 0.8],
        ),
    ],
    ids=repr,
)
def test_unobserved_components_are_those_of_statsmodels(structure, options, params):
    peer = sm.tsa.UnobservedComponents(np.zeros(20), **options)
    for found, expected in zip(reading_cov(ours(structure)), reading_cov(theirs(peer, params)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8)


def test_a_seasonal_arma_has_the_autocovariances_of_its_polynomials():
    structure = ARIMA(
        (2, 0, 1), (1, 0, 2, 4), ar=[0.5, -0.3], ma=0.4, seasonal_ar=0.6, seasonal_ma=[-0.2, 0.1], variance=2
    )
    ar, ma = (
        np.convolve([1, -0.5, 0.3], [1, 0, 0, 0, -0.6]),
        np.convolve([1, 0.4], [1, 0, 0, 0, -0.2, 0, 0, 0, 0.1]),
    )
    expected = 2 * sm.tsa.ArmaProcess(ar, ma).acovf(14)
    np.testing.assert_allclose(autocovariances(ours(structure + Constant(0)))[:, 0, 0], expected, atol=1e-10)


def test_an_integrated_model_scores_the_differences():
    y = np.random.default_rng(0).normal(size=16).cumsum()
    model = ARIMA((1, 1, 0), (0, 1, 0, 2), ar=0.5, drift=0.3, variance=2).model()
    peer = sm.tsa.SARIMAX(np.diff(y[2:] - y[:-2]) - 0.3, order=(1, 0, 0))
    np.testing.assert_allclose(jplg.log_likelihood(model, y), peer.loglike([0.5, 2]))


def test_mixed_frequency_factors_are_those_of_statsmodels():
    rng = np.random.default_rng(0)
    loadings, ar, variance = rng.normal(size=(4, 2)), rng.uniform(-0.5, 0.8, 4), rng.uniform(0.5, 2, 4)
    transition, root = rng.uniform(-0.3, 0.3, (2, 4)), np.array([[1.0, 0], [0.4, 0.7]])
    common = Factors(
        2,
        2,
        quarterly=[3],
        loadings=loadings,
        transition=transition,
        shock_cov=root @ root.T,
        idiosyncratic_ar=ar,
        idiosyncratic_variance=variance,
    )
    with warnings.catch_warnings(action="ignore"):
        peer = sm.tsa.DynamicFactorMQ(
            rng.normal(size=(30, 4)),
            k_endog_monthly=3,
            factor_multiplicities=2,
            factor_orders=2,
            standardize=False,
        )
    params = np.r_[loadings.ravel(), transition.ravel(), root[np.tril_indices(2)], ar, variance]
    found = autocovariances(ours(common + Constant(0), channels=4))
    np.testing.assert_allclose(found, autocovariances(theirs(peer, params)), atol=1e-9)


def test_each_channel_and_each_series_has_its_own_parameters():
    structure, variances = Trend(slope_variance=0.1) + Season(3), np.arange(1.0, 7).reshape(3, 2)
    params = {"trend.level_variance": variances, "season.variance": [0.2, 0.3], "noise.variance": 1}
    model = structure.model(params, channels=2)
    cov = reading_cov((model.A, model.H, model.Q[2], model.R), 8)[0]
    alone = Trend(level_variance=6, slope_variance=0.1) + Season(3, variance=0.3) + Noise(1)
    np.testing.assert_allclose(cov[1::2, 1::2], reading_cov(ours(alone), 8)[0])
    assert not cov[::2, 1::2].any()


def test_a_damped_slope_dies_away():
    A = ours(Trend(damping=0.5, level_variance=1, slope_variance=1) + Noise(1))[0]
    np.testing.assert_allclose(np.linalg.matrix_power(np.asarray(A), 60) @ [0, 1], [2, 0], atol=1e-12)


def test_seasons_share_no_harmonic():
    structure = Level(1) + Season(28, 5, variance=1) + Season(7, 3, variance=1) + Noise(1)
    A, H, *_ = ours(structure)
    assert len(A) == 1 + 8 + 6
    assert np.linalg.matrix_rank(reading_cov((A, H, A * 0, [[0]]), 60)[1], 1e-6) == len(A)


@given(st.lists(st.floats(-30, 30), min_size=1, max_size=2), st.booleans())
def test_any_free_numbers_give_roots_outside_the_circle(free, moving_average):
    coefficients = Polynomial(moving_average).value(np.array(free), np.ones(1))
    assert np.abs(np.roots([1, *(coefficients if moving_average else -coefficients)])).max() < 1


def test_a_polynomial_gives_back_its_free_numbers():
    free = np.random.default_rng(0).uniform(-1, 1, (3, 5))
    for domain in (Polynomial(True), Polynomial(False)):
        np.testing.assert_allclose(domain.free(domain.value(free, np.ones(1)), np.ones(1)), free, atol=1e-4)


def test_parts_take_traced_parameters():
    def arrays(x):
        structure = Trend(damping=x, level_variance=x**2, slope_variance=0) + Cycle(
            10 * x, damping=x, variance=1
        )
        return ours(structure + ARIMA((1, 0, 1), ar=x, ma=-x / 2, variance=x) + Noise(x))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.jit(jax.jacfwd(arrays))(np.float32(0.6))
    for slope, up, down in zip(found, arrays(0.6 + 1e-6), arrays(0.6 - 1e-6), strict=True):
        assert slope.dtype == np.float32
        np.testing.assert_allclose(slope, (np.asarray(up) - np.asarray(down)) / 2e-6, atol=1e-5)


def test_coefficients_as_states_give_least_squares_through_every_verb(tmp_path):
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(9, 2)), rng.normal(size=(8, 1))
    jplg.save(tmp_path / "model", (Regression(diffuse=True) + Constant(0) + Noise(2)).model(inputs=2))
    model = jplg.load(tmp_path / "model")
    coefficients, cov = np.linalg.lstsq(u[:8], y[:, 0])[0], 2 * np.linalg.inv(u[:8].T @ u[:8])
    ahead = jplg.forecast(model, y, u, steps=1)
    np.testing.assert_allclose(
        [ahead.mean[0, 0], ahead.cov[0, 0, 0]], [u[8] @ coefficients, u[8] @ cov @ u[8] + 2]
    )
    belief = jplg.initial_belief(model)
    for reading, inputs in zip(y, u[:8], strict=True):
        belief = jplg.predict(model, jplg.update(model, belief, reading, inputs)[0])
    np.testing.assert_allclose(belief.mean, coefficients)
    with pytest.raises(ValueError, match="u is required"):
        jplg.update(model, belief, y[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Season(365.25), "needs harmonics"),
        (lambda: Season(8766), "limit is 1000"),
        (lambda: Season(12, 7), "at most half"),
        (lambda: Season("12"), "number of steps"),
        (lambda: Level(-1), "variance must be"),
        (lambda: Trend(damping=1.5), "from 0 to 1"),
        (lambda: ARIMA((1, 1)), r"\(p, d, q\)"),
        (lambda: ARIMA((2, 0, 0), ar=[0.5]), r"shape \(2,\)"),
        (lambda: ARIMA((0, 1, 1), (0, 1, 1)), "period"),
        (lambda: (Level() + Trend()).model(), "both model the level"),
        (lambda: (Season(12) + Season(4)).model(), "pattern of period 4"),
        (lambda: Level().model(), "level.variance has no value"),
        (lambda: Level().model({"level": 1}), "the parameters are"),
        (lambda: Level([1, 2, 3]).model(channels=2), r"shape \(2,\)"),
        (lambda: Level().model(inputs=1), "no Regression"),
        (lambda: Regression().model(), "needs regressors"),
        (lambda: Factors(3).model(channels=2), "at least 3 channels"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
