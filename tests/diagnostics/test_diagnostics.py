import numpy as np
import pytest
from fitting import arrays, episodes, with_gaps
from scipy import signal
from statsmodels.stats.diagnostic import acorr_ljungbox

import jplg

TRUTH = arrays(0)
Y, U = episodes(TRUTH, 1)
MODEL = jplg.LDS(**TRUTH)


def percentage(y, prediction):
    spread = np.nansum((y - np.nanmean(y, -2, keepdims=True)) ** 2, -2)
    return 100 * (1 - np.sqrt(np.nansum((y - prediction) ** 2, -2) / spread))


@pytest.mark.parametrize("steps", [1, 3])
def test_predicting_ahead_is_filtering_with_the_latest_readings_hidden(steps):
    y = with_gaps(Y)
    result = jplg.predict_ahead(MODEL, y, U, steps=steps)
    for t in (0, 1, 3, 11):
        hidden = np.where(np.arange(12)[:, None] > t - steps, np.nan, y)
        expected = jplg.filter(MODEL, hidden, U)
        np.testing.assert_allclose(result.mean[:, t], expected.observation_mean[:, t], rtol=1e-9)
        np.testing.assert_allclose(result.cov[:, t], expected.observation_cov[:, t], rtol=1e-9)
    np.testing.assert_allclose(result.fit, percentage(y[:, steps:], result.mean[:, steps:]))
    pooled = percentage(y[:, steps:].reshape(-1, 2), result.mean[:, steps:].reshape(-1, 2))
    np.testing.assert_allclose(result.pooled_fit, pooled)


def test_simulation_finds_the_start_of_noise_free_records():
    silent = TRUTH | {"Q": np.zeros((2, 2)), "R": np.zeros((2, 2))}
    y, u = episodes(silent, 2)
    result = jplg.simulate(MODEL, with_gaps(y), u)
    np.testing.assert_allclose(result.mean, y, atol=1e-9)
    np.testing.assert_allclose(result.fit, 100)
    assert np.all(jplg.simulate(MODEL, with_gaps(y), -u).pooled_fit < 50)


def test_residuals_accept_the_truth_and_expose_a_wrong_model():
    right = jplg.check_residuals(MODEL, with_gaps(Y), U, lags=3)
    assert np.all(right.p_value > 0.01) and "whiteness" in repr(right)
    np.testing.assert_allclose(right.coverage, 0.95, atol=0.03)
    np.testing.assert_allclose(right.variance, 1, atol=0.2)
    wrong = jplg.check_residuals(jplg.LDS(**TRUTH | {"A": 0 * TRUTH["A"]}), with_gaps(Y), U, lags=3)
    assert wrong.p_value.min() < 1e-6 and wrong.coverage.min() < 0.9


def test_ljung_box_agrees_with_statsmodels_after_a_diffuse_start():
    model = jplg.LDS(A=1, H=1, Q=1469.1, R=15099, initial_mean=0, initial_cov=jplg.Diffuse())
    result = jplg.check_residuals(model, jplg.datasets.nile().y, lags=9)
    assert result.count == 99
    reference = acorr_ljungbox(np.asarray(result.values[1:, 0]), lags=[9])
    np.testing.assert_allclose([result.ljung_box[0], result.p_value[0]], reference.iloc[0])


@pytest.mark.parametrize(
    "convert", [lambda lds: lds, pytest.param(jplg.PLG.from_lds, marks=pytest.mark.slow)]
)
def test_responses_agree_with_scipy(convert):
    D = np.array([[0.5], [-1.0]])
    model, system = convert(jplg.LDS(**TRUTH, D=D)), (TRUTH["A"], TRUTH["B"], TRUTH["H"], D)
    np.testing.assert_allclose(
        jplg.impulse_response(model, 9)[..., 0], signal.dimpulse((*system, 1), n=9)[1][0]
    )
    np.testing.assert_allclose(jplg.step_response(model, 9)[..., 0], signal.dstep((*system, 1), n=9)[1][0])
    numerators, denominator = signal.ss2tf(*system)
    frequencies = np.linspace(0, np.pi, 7)
    expected = np.stack([signal.freqz(row, denominator, frequencies)[1] for row in numerators], -1)
    np.testing.assert_allclose(jplg.frequency_response(model, frequencies)[..., 0], expected)
    poles = np.asarray(jplg.poles(model))
    np.testing.assert_allclose(np.sort_complex(poles), np.sort_complex(np.roots(denominator)))
    assert abs(poles[0]) >= abs(poles[1])


def test_responses_follow_a_batch_of_models():
    response = jplg.impulse_response(jplg.LDS(**TRUTH | {"H": np.stack([TRUTH["H"], 2 * TRUTH["H"]])}), 9)
    np.testing.assert_allclose(response[1], 2 * jplg.impulse_response(MODEL, 9))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jplg.impulse_response(jplg.LDS(**TRUTH | {"B": None}), 5), "no inputs"),
        (
            lambda: jplg.poles(jplg.LDS(**TRUTH | {"A": jplg.PerStep(np.zeros((5, 2, 2)))})),
            "constant in time",
        ),
        (lambda: jplg.poles(np.eye(2)), "LDS or a PLG"),
        (lambda: jplg.predict_ahead(MODEL, Y, U, steps=12), "steps"),
        (lambda: jplg.check_residuals(MODEL, Y, U, level=95), "level"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
