"""`fit(structure=)`, its components and its tables."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter
from statsmodels.tsa.statespace.tests.results import results_structural

import jplg
from jplg.frames import from_frame, to_frame
from jplg.identify.structural import likelihoods as direct
from jplg.identify.structural.space import Space
from jplg.inference.data import Data
from jplg.learning.pooling import Block, Pool
from jplg.models.structural.structure import Assembly, Setting
from jplg.structural import ARIMA, Constant, Cycle, Factors, Level, Noise, Regression, Season, Trend

NILE = jplg.datasets.nile().y


@pytest.fixture(scope="module")
def nile():
    return jplg.fit(NILE, structure=Level())


def quietly(fit):
    with warnings.catch_warnings(action="ignore"):
        return fit()


def test_the_nile_has_durbin_and_koopmans_variances(nile):
    assert nile.converged and nile.status == jplg.FitStatus.OK
    found = [nile.params["level.variance"], nile.params["noise.variance"]]
    np.testing.assert_allclose(found, [1469.1, 15099], rtol=2e-4)
    assert nile.bic == pytest.approx(2 * 632.545625 + 2 * np.log(99))
    assert nile.history[-1] == nile.log_likelihood and len(nile.history) == nile.steps + 1

    peer = sm.tsa.UnobservedComponents(NILE, "llevel", use_exact_diffuse=True)
    expected = peer.smooth(found[::-1], cov_type="approx").bse[::-1]
    np.testing.assert_allclose(
        [nile.errors["level.variance"], nile.errors["noise.variance"]], expected, rtol=1e-3
    )
    np.testing.assert_allclose(np.diag(jplg.standard_errors(nile, NILE).cov), expected**2, rtol=2e-3)
    assert "level.variance" in repr(nile) and "1280" in repr(nile) and "BIC 1274.28" in repr(nile)


@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e22, 0), (1, 1e9)])
def test_units_do_not_matter(nile, scale, offset):
    result = jplg.fit(scale * NILE + offset, structure=Level())
    assert result.converged
    np.testing.assert_allclose(
        result.params["level.variance"], scale**2 * nile.params["level.variance"], rtol=1e-3
    )


def test_float32_gets_the_same_estimate_or_an_error(nile, float32):
    result = jplg.fit(np.float32(NILE), structure=Level())
    assert result.model.Q.dtype == result.log_likelihood.dtype == np.float32
    np.testing.assert_allclose(result.model.Q, nile.model.Q, rtol=1e-6)
    with pytest.raises(ValueError, match="float32 cannot hold"):
        jplg.fit(np.float32(1e22 * NILE), structure=Level())


def test_a_variance_of_zero_is_on_its_bound():
    y = np.diff(np.random.default_rng(0).normal(size=101))
    result = jplg.fit(y, structure=Level())
    assert result.converged and result.params["level.variance"] < 1e-9 and "on its bound" in repr(result)
    np.testing.assert_allclose(result.params["noise.variance"], y.var(ddof=1), rtol=1e-3)
    np.testing.assert_allclose(result.errors["noise.variance"], y.var(ddof=1) * np.sqrt(2 / 99), rtol=1e-3)


def test_components_add_up_and_match_statsmodels(nile):
    y = np.where(np.arange(100)[:, None] % 7 == 3, np.nan, NILE)
    parts = jplg.components(nile, y)
    variances = [nile.params["noise.variance"], nile.params["level.variance"]]
    peer = sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True).smooth(variances, cov_type="none")
    np.testing.assert_allclose(parts["level"].mean[:, 0], peer.level.smoothed)
    np.testing.assert_allclose(parts["level"].cov[:, 0, 0], peer.level.smoothed_cov)
    np.testing.assert_allclose(parts["noise"].mean.T, peer.smoothed_measurement_disturbance, atol=1e-8)
    np.testing.assert_allclose(parts["noise"].cov.T, peer.smoothed_measurement_disturbance_cov)

    batch = from_frame(pd.DataFrame({"year": range(1871, 1971), "flow": y[:, 0]}), time="year")
    assert list(to_frame(parts, batch)) == ["year", "level", "level_std", "noise", "noise_std"]
    axes = jplg.plot.components(parts, y, times=batch.times)
    assert [panel.get_ylabel() for panel in axes] == ["level", "noise"]
    np.testing.assert_allclose(axes[0].lines[1].get_xydata(), np.c_[1871:1971, peer.level.smoothed])


def test_each_series_is_fitted_alone_and_bad_ones_are_marked(nile, tmp_path):
    items = {
        "a": NILE,
        "b": 3 * NILE[:90],
        "c": np.full((50, 1), 7.0),
        "d": NILE[:3],
        "e": np.r_[NILE[:40], [[np.inf]]],
    }
    result = jplg.fit(list(items.values()), structure=Level(), pooled=False)
    assert [jplg.FitStatus(code).name for code in result.status] == [
        "OK",
        "OK",
        "CONSTANT",
        "TOO_SHORT",
        "FAILED",
    ]
    assert result.converged.tolist() == [True, True, False, False, False]
    assert all(len(leaf) == 5 for leaf in jax.tree.leaves(result))
    np.testing.assert_allclose(result.series(0).model.Q, nile.model.Q, rtol=1e-6)
    np.testing.assert_allclose(result.bic[1], jplg.fit(items["b"], structure=Level()).bic)
    assert "2 converged, 1 constant, 1 too short, 1 failed" in repr(result)

    items["e"] = NILE[:40]
    table = pd.concat(pd.DataFrame({"id": key, "t": range(len(y)), "y": y[:, 0]}) for key, y in items.items())
    batch = from_frame(table, id="id", time="t")
    rows = to_frame(result, batch).set_index("id")
    assert rows.loc["a", "level.variance_std"] == result.errors["level.variance"][0]
    assert rows.loc["c", "status"] == "CONSTANT" and np.isnan(rows.loc["c", "level.variance"])

    jplg.save(tmp_path / "models", result.model)
    ahead = jplg.forecast(jplg.load(tmp_path / "models"), batch.y, steps=2)
    assert (ahead.status != 0).tolist() == [False, False, True, True, True]
    np.testing.assert_allclose(ahead.mean[0, 0], 798.37, atol=0.01)


def test_a_series_that_some_parameters_explain_exactly_is_marked(float32):
    settled = np.r_[30, np.full(12, 25)][:, None]
    result = jplg.fit([NILE, settled], structure=Trend(damped=True), pooled=False)
    assert result.status.tolist() == [jplg.FitStatus.OK, jplg.FitStatus.CONSTANT]


def test_pooled_series_share_their_parameters(nile):
    result = jplg.fit([NILE, NILE + 500], structure=Level())
    np.testing.assert_allclose(result.log_likelihood, 2 * nile.log_likelihood)
    np.testing.assert_allclose(
        result.errors["noise.variance"], nile.errors["noise.variance"] / 2**0.5, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.ones(100), {}, "constant"),
        (NILE[:3], {}, "too little data"),
        (NILE, {"pooled": False}, "needs a batch"),
        (NILE.T, {}, "more channels than steps"),
        (NILE, {"dim": 2}, "leave out dim"),
        (NILE, {"u": NILE}, "no Regression"),
        (NILE, {"structure": None, "pooled": False}, "needs a structure"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        jplg.fit(y, **{"structure": Level()} | options)


def test_the_airline_model_has_statas_figures():
    y = np.log(jplg.datasets.air().y)
    result = jplg.fit(y, structure=ARIMA((0, 1, 1), seasonal=(0, 1, 1, 12)))
    found = [result.params["arima.ma"][0], result.params["arima.seasonal_ma"][0]]
    np.testing.assert_allclose(found, [-0.401832, -0.556934], atol=1e-4)
    np.testing.assert_allclose([result.log_likelihood, result.bic], [244.69651, -474.7674], atol=1e-3)
    assert list(result.params) == ["arima.ma", "arima.seasonal_ma", "arima.variance"]


def test_the_seat_belt_law_has_its_published_effect(reference_data):
    table = pd.read_csv(reference_data / "seatbelts.csv")
    y, u = np.log(table["drivers"]), np.c_[np.log(table["PetrolPrice"]), table["law"]]
    result = jplg.fit(y, u, structure=Level() + Season(12, harmonics=6) + Regression())
    np.testing.assert_allclose(result.params["noise.variance"], 0.003784, rtol=2e-3)
    np.testing.assert_allclose(result.params["level.variance"], 0.000268, rtol=2e-3)
    law = [result.params["regression.coefficients"][1], result.errors["regression.coefficients"][1]]
    np.testing.assert_allclose(law, [-0.237737, 0.04631], atol=3e-5)

    kept, repealed = (jplg.forecast(result.model, y, np.r_[u, [[-2.2, law]]], steps=1) for law in (1, 0))
    np.testing.assert_allclose(kept.mean - repealed.mean, law[0])
    np.testing.assert_allclose(sum(part.mean for part in jplg.components(result, y, u).values())[:, 0], y)


# The structure, and its parameters in the stored order.
NOISE, LEVEL, SLOPE = "noise.variance", "trend.level_variance", "trend.slope_variance"
NO_MEAN = Constant(0)
STORED = {
    "irregular": (Noise() + NO_MEAN, [NOISE]),
    "deterministic_constant": (Level(0), [NOISE]),
    "local_level": (Level(), [NOISE, "level.variance"]),
    "random_walk": (Level() + Noise(0), ["level.variance"]),
    "deterministic_trend": (Trend(level_variance=0, slope_variance=0), [NOISE]),
    "local_linear_deterministic_trend": (Trend(slope_variance=0), [NOISE, LEVEL]),
    "random_walk_with_drift": (Trend(slope_variance=0) + Noise(0), [LEVEL]),
    "local_linear_trend": (Trend(), [NOISE, LEVEL, SLOPE]),
    "smooth_trend": (Trend(level_variance=0), [NOISE, SLOPE]),
    "random_trend": (Trend(level_variance=0) + Noise(0), [SLOPE]),
    "cycle": (Cycle(10, damping=1) + NO_MEAN, [NOISE, "cycle.variance"]),
    "seasonal": (Season(4) + NO_MEAN, [NOISE, "season.variance"]),
    "freq_seasonal": (Season(5, harmonics=2) + NO_MEAN, [NOISE, "season.variance"]),
    "reg": (Regression(diffuse=True) + NO_MEAN, [NOISE]),
    "rtrend_ar1": (
        Trend(level_variance=0) + ARIMA((1, 0, 0)) + Noise(0),
        [SLOPE, "arima.variance", "arima.ar"],
    ),
    "lltrend_cycle_seasonal_reg_ar1": (
        Trend() + Season(4) + Cycle(10, damping=1) + ARIMA((1, 0, 0)) + Regression(),
        [NOISE, LEVEL, SLOPE, "season.variance", "cycle.variance", "arima.variance", None, "arima.ar"],
    ),
}


def volume_of_the_start(model, u):
    """KFAS also counts the Jacobian from the diffuse states to the readings that fix them."""
    seen, model = model.diffuse_directions(), model if u is None else model.given(u)
    if not isinstance(model.initial_cov, jplg.Diffuse):
        return 0
    H = np.broadcast_to(getattr(model.H, "array", model.H), (203, 1, model.dim))
    rows = [H[t, 0] @ np.linalg.matrix_power(np.asarray(model.A), t) @ seen for t in range(seen.shape[1])]
    return np.linalg.slogdet(rows)[1]


@pytest.mark.parametrize("name", STORED)
def test_unemployment_has_the_results_that_statsmodels_stores_from_kfas(name):
    (structure, names), stored = STORED[name], getattr(results_structural, name)
    table = sm.datasets.macrodata.load_pandas().data
    y, u = table["unemp"], np.log(table["realgdp"]) if "reg" in name.split("_") else None
    params = {name: value for name, value in zip(names, stored["params"], strict=False) if name}
    model = structure.model(params, inputs=int(u is not None))
    theirs = jplg.log_likelihood(model, y, u)
    np.testing.assert_allclose(theirs - volume_of_the_start(model, u), stored["llf"], atol=1e-3)
    result = jplg.fit(y, u, structure=structure)
    assert result.converged and theirs - 1e-6 <= result.log_likelihood


@pytest.mark.parametrize(
    ("structure", "channels"),
    [
        (ARIMA((2, 1, 1), seasonal=(1, 0, 0, 3), drift=True) + Noise(), 2),
        (Trend(damped=True) + Cycle() + Season(4) + Regression(drift=True), 1),
        (Factors(2, order=2, idiosyncratic=True, quarterly=[2]) + Regression(diffuse=True), 3),
        (ARIMA((0, 0, 2), variance=2.0) + Regression(), 1),
        (Level() + Season(50, 2) + ARIMA((1, 0, 1)), 2),
    ],
    ids=["arima", "unobserved", "factors", "regression", "harmonics"],
)
def test_the_gradient_that_compiles_nothing_is_that_of_the_likelihood(structure, channels):
    rng, inputs = np.random.default_rng(0), 2 * ("Regression" in repr(structure))
    space = Space(Assembly(structure, Setting(channels, inputs)))
    y = np.where(rng.random((3, 30, channels)) < 0.1, np.nan, rng.normal(size=(3, 30, channels)))
    u = rng.normal(size=(3, 1, 30, inputs)) if inputs else None
    data = direct.posed(space, Pool((Block(Data(y[:, None], u), np.ones((3, 1))),), np.ones(3)))
    free, direction = rng.uniform(0.1, 0.3, (3, space.size)), rng.normal(size=(3, space.size))
    unit = np.ones((3, space.size))
    _, gradient = direct.score(space, data, free, unit)
    up, down = (direct.score(space, data, free + step * direction, unit)[0] for step in (1e-6, -1e-6))
    np.testing.assert_allclose((gradient * direction).sum(1), (up - down) / 2e-6, rtol=1e-5)

    free[1] = np.nan
    with np.errstate(all="ignore"):
        value, spared = direct.score(space, data, free, unit)
    assert value[1] == -np.inf
    np.testing.assert_allclose(spared[::2], gradient[::2])


def test_the_airline_model_compiles_nothing_however_often_it_is_fitted(float32):
    y, compiled = np.log(jplg.datasets.air().y[:131]), []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for _ in range(6):
        result = jplg.fit(y, structure=ARIMA((0, 1, 1), seasonal=(0, 1, 1, 12)))
    jplg.forecast(result.model, y, steps=24)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


@pytest.mark.slow
def test_the_scan_finds_the_same_estimates():
    u, structure = np.arange(100) > 27, ARIMA((1, 0, 0)) + Regression(diffuse=True)
    expected = jplg.fit(NILE, u, structure=structure)
    with jplg.using("scan"):
        found = jplg.fit(NILE, u, structure=structure)
    for name, value in expected.params.items():
        np.testing.assert_allclose(
            [found.params[name], found.errors[name]], [value, expected.errors[name]], 1e-3
        )


def test_regression_with_arma_errors_and_gaps_matches_sarimax():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(150, 2)) * [1e3, 1]
    y = (
        50
        + u @ [2e-3, -1]
        + sm.tsa.ArmaProcess([1, -0.5, 0, 0.3], [1, 0.5]).generate_sample(150, distrvs=rng.normal)
    )
    y[rng.random(150) < 0.1] = np.nan
    result = jplg.fit(y, u, structure=ARIMA((3, 0, 1), ar=[np.nan, 0, np.nan]) + Regression())
    found = result.estimates()
    found = [
        found.pop(name) for name in ("constant.value", *(f"regression.coefficients[{i}]" for i in (0, 1)))
    ] + [*found.values()]
    peer = sm.tsa.SARIMAX(y, sm.add_constant(u), order=([1, 0, 1], 0, 1))
    np.testing.assert_allclose(result.log_likelihood, peer.loglike(np.array(found)))
    assert (
        type(result.model) is jplg.LDS and result.params["arima.ar"][1] == result.errors["arima.ar"][1] == 0
    )
    assert quietly(lambda: peer.fit(found, disp=False)).llf < result.log_likelihood + 1e-4


def daily(steps=1100):
    rng, t = np.random.default_rng(0), np.arange(steps)
    year = 2 * np.sin(2 * np.pi * t / 365.25) + 0.5 * np.cos(6 * np.pi * t / 365.25)
    level = 50 + 0.03 * rng.normal(size=steps).cumsum()
    return level + year + np.sin(2 * np.pi * t / 7) + 0.3 * rng.normal(size=steps), year


@pytest.mark.parametrize("errors", [Noise(), ARIMA((1, 0, 0)) + Noise(0)], ids=["white", "autoregressive"])
def test_a_long_season_is_fitted_from_a_diffuse_start(errors, float32):
    (y, year), structure = daily(), Level() + Season(7, variance=0) + Season(365.25, 5, variance=0) + errors
    result = jplg.fit(y, structure=structure)
    assert result.converged and result.parameter_count == len(result.estimates())
    rounded = jax.jit(jplg.log_likelihood)(result.model, y)
    np.testing.assert_allclose(rounded, result.log_likelihood, atol=0.05)
    assert result.model.diffuse_directions().shape[1] == 17
    np.testing.assert_allclose(result.params["level.variance"], 0.03**2, rtol=0.5)
    season = jplg.components(result, y)["season_365.25"]
    assert (
        np.abs(season.mean[:, 0] - year) < 4 * np.sqrt(season.cov[:, 0, 0])
    ).all() and season.cov.max() < 0.05


def test_smooth_regressors_are_parameters():
    y, angles = daily()[0], 2 * np.pi * np.outer(np.arange(1100), np.arange(1, 6)) / 365.25
    result = jplg.fit(y, np.c_[np.sin(angles), np.cos(angles)], structure=Level() + Season(7) + Regression())
    misses = result.params["regression.coefficients"] - (2 * np.eye(10)[0] + 0.5 * np.eye(10)[7])
    assert result.converged and (np.abs(misses) < 3.5 * result.errors["regression.coefficients"]).all()


def test_an_autoregression_with_clustered_roots_is_found():
    ar = np.poly([0.97] * 4)
    y = lfilter([1], ar, np.random.default_rng(0).normal(size=2500))[1500:]
    structure = ARIMA((4, 0, 0)) + Constant(0)
    truth = jplg.log_likelihood(structure.model({"arima.ar": -ar[1:], "arima.variance": 1.0}), y)
    assert truth < jplg.fit(y, structure=structure).log_likelihood < truth + 10


def test_a_series_that_float32_cannot_hold_leaves_the_others_alone(nile, float32):
    result = jplg.fit(
        [np.float32(scale * NILE) for scale in (1, 1e30, 1e-30)], structure=Level(), pooled=False
    )
    assert result.status.tolist() == [0, jplg.FitStatus.FAILED, jplg.FitStatus.FAILED]
    np.testing.assert_allclose(result.model.Q[0], nile.model.Q, rtol=1e-6)


def test_a_cycle_and_a_drifting_coefficient_are_found():
    rng = np.random.default_rng(0)
    u, coefficient = rng.normal(size=300), 1 + 0.1 * rng.normal(size=300).cumsum()
    y = coefficient * u + 2 * np.sin(2 * np.pi * np.arange(300) / 17) + 0.3 * rng.normal(size=300)
    result = jplg.fit(y, u, structure=Cycle() + Regression(drift=True))
    np.testing.assert_allclose(result.params["cycle.period"], 17, rtol=0.01)
    path = jplg.components(result, y, u)["regression"]
    assert np.mean(np.abs(path.state_mean[:, 0] - coefficient) < 2 * np.sqrt(path.state_cov[:, 0, 0])) > 0.9


@pytest.mark.slow
def test_a_quarter_is_nowcast_as_by_statsmodels():
    """Its example: the New York Fed's monthly indicators and quarterly GDP, as they stood in June 2016."""
    from statsmodels.tsa.statespace.tests.test_dynamic_factor_mq_frbny_nowcast import us_data

    monthly = us_data[["UNRATE", "PAYEMS", "RSAFS", "TCU"]].diff().iloc[-198:]
    quarterly = np.log(us_data[["GDPC1"]]).diff(3).iloc[-196::3].to_timestamp().to_period("Q")
    peer = quietly(lambda: sm.tsa.DynamicFactorMQ(monthly, endog_quarterly=quarterly))
    fitted, y = quietly(lambda: peer.fit(maxiter=200, disp=False)), peer.endog
    loadings, transition, root, ar, variance = np.split(np.asarray(fitted.params), [5, 6, 7, 12])
    given = {
        "factors.loadings": loadings[:, None] * root,
        "factors.transition": transition,
        "factors.idiosyncratic_ar": ar,
        "factors.idiosyncratic_variance": variance,
    }
    structure = Factors(1, idiosyncratic=True, quarterly=[4]) + Constant(0)
    expected = peer.smooth(fitted.params, cov_type="none")
    smoothed = jplg.smooth(structure.model(given, channels=5), y)
    assert np.isnan(y[-1, 4])
    np.testing.assert_allclose(smoothed.log_likelihood, expected.llf)
    np.testing.assert_allclose(
        smoothed.observation_mean[-1], expected.smoother_results.smoothed_forecasts[:, -1], atol=1e-6
    )
    result = jplg.fit(y, structure=structure)
    assert result.converged and result.log_likelihood >= expected.llf


def test_idiosyncratic_factors_have_a_common_part_and_an_own_part():
    rng = np.random.default_rng(0)
    common = lfilter([1], [1, -0.8], rng.normal(size=150))[:, None] * np.linspace(1, 2, 5)
    y = common + lfilter([1], [1, -0.5], 0.5 * rng.normal(size=(150, 5)), axis=0)
    parts = jplg.components(jplg.fit(y, structure=Factors(1, 1, idiosyncratic=True)), y)
    np.testing.assert_allclose(sum(part.mean for part in parts.values()), y, atol=1e-6)
    assert np.std(parts["factors"].mean - (common - common.mean(0))) < 0.7 * np.std(y - common)
    assert all((parts[name].cov.diagonal(0, 1, 2) > 0).all() for name in ("factors", "idiosyncratic"))


@pytest.mark.parametrize("variances", [(0.1, 1e-3), (0, 0.02), (2, 0)])
def test_one_search_from_the_periodogram_finds_the_maximum_of_many(variances, monkeypatch):
    random, structure = np.random.default_rng(0), Level() + Season(16) + Regression()
    level, season, noise, u = random.normal(size=(4, 520)) * np.sqrt([[*variances, 1, 1]]).T
    y = level.cumsum() + lfilter([1], np.ones(16), season) + 5 * np.sin(np.arange(520) * np.pi / 8)
    y = np.where(random.random(520) < 0.02, np.nan, y + noise + 3 * u)
    with monkeypatch.context() as patch:
        patch.setattr("jplg.identify.structural.estimate._SCATTERED", None)  # Many starts need it.
        one = jplg.fit(y, u, structure=structure, progress=False)
    monkeypatch.setattr("jplg.identify.structural.spectrum._LEAST_STEPS", 10**6)
    many = jplg.fit(y, u, structure=structure, progress=False)
    assert one.log_likelihood == pytest.approx(float(many.log_likelihood), abs=1e-3)
    assert one.errors["noise.variance"] == pytest.approx(float(many.errors["noise.variance"]), rel=0.01)
