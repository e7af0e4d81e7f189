"""An identified plant is stable unless the data show that it is not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jplg
from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System, misfit_ahead


def record(pole, seed, steps, gain=0.0):
    rng, x, rows = np.random.default_rng(seed), 0.0, []
    for push in np.repeat(rng.normal(size=steps // 5), 5):
        y = x + 0.3 * rng.normal()
        rows.append((y, u := push - gain * y))
        x = pole * x + 0.5 * u + 0.3 * rng.normal()
    return np.array(rows).T


def radius(model):
    return np.abs(jplg.poles(model)).max()


@pytest.mark.slow
def test_a_slow_plant_is_stable_from_every_short_record():
    found = [jplg.fit(*record(0.999, seed, 100), dim=1, feedthrough=False).model for seed in range(8)]
    assert all(0.9 < radius(model) < 1 for model in found)


@pytest.mark.parametrize("pole", [1.02, 1.2])
@pytest.mark.slow
def test_a_plant_that_only_feedback_holds_stays_unstable(pole):
    model = jplg.fit(*record(pole, 0, 1000, gain=0.8), dim=1, feedthrough=False).model
    assert_allclose(radius(model), pole, atol=0.015)


@pytest.mark.slow
def test_the_arm_of_a_cd_player_runs_free(reference_data):
    table = pd.read_csv(reference_data / "cd_player_arm.csv")
    y, u, first = table[["y1", "y2"]].to_numpy(), table[["u1", "u2"]].to_numpy(), 7 * len(table) // 10
    model = jplg.fit(y[:first], u[:first], feedthrough=True).model
    errors = y[first:] - jplg.forecast(model, y[:first], u, steps=len(y) - first).mean
    assert radius(model) < 1
    assert (
        errors.std(0) < np.array([0.44, 0.36]) * y[first:].std(0)
    ).all()  # Those of an ARX with five lags.


@pytest.mark.slow
def test_a_heater_has_the_static_gains_of_its_step_test(reference_data):
    runs = [run for _, run in pd.read_csv(reference_data / "tclab_runs.csv").groupby("run")]
    y, u = ([run[columns].to_numpy(float) for run in runs] for columns in (["temp1", "temp2"], ["heater"]))
    model = jplg.fit(y, u, feedthrough=False).model
    assert radius(model) < 1
    assert_allclose(jplg.frequency_response(model, [0.0]).real.ravel(), (y[-1][-1] - y[-1][0]) / 50, rtol=0.1)


@pytest.mark.parametrize("steps", [3, 8])
@pytest.mark.slow
def test_episodes_shorter_than_the_judged_horizon(steps):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(400, 1, 1)) * 0.8 ** np.arange(steps)[:, None] + 0.05 * rng.normal(
        size=(400, steps, 1)
    )
    assert_allclose(radius(jplg.fit(y, dim=1).model), 0.8, atol=0.03)


def test_candidates_are_judged_by_their_errors_several_steps_ahead():
    y, u = (series[None, :, None] for series in record(0.9, 0, 200))
    model = jplg.PLG.from_lds(jplg.LDS(A=0.9, B=0.5, H=1, Q=0.1, R=0.1, initial_mean=0, initial_cov=1))
    errors = (y - np.asarray(jplg.predict_ahead(model, y, u, steps=10).mean))[:, 12:]
    assert_allclose(
        misfit_ahead(System.from_plg(model, 1), Episodes(y, u), 10, 3), np.log((errors**2).mean()) / 2
    )
