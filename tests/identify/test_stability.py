"""An identified plant is stable unless the data show that it is not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jplg


def record(pole, seed, steps, gain=0.0):
    rng, x, rows = np.random.default_rng(seed), 0.0, []
    for push in np.repeat(rng.normal(size=steps // 5), 5):
        y = x + 0.3 * rng.normal()
        rows.append((y, u := push - gain * y))
        x = pole * x + 0.5 * u + 0.3 * rng.normal()
    return np.array(rows).T


def radius(model):
    return np.abs(jplg.poles(model)).max()


def test_a_slow_plant_is_stable_from_every_short_record():
    found = [jplg.fit(*record(0.999, seed, 100), dim=1, feedthrough=False).model for seed in range(12)]
    assert all(0.9 < radius(model) < 1 for model in found)


@pytest.mark.parametrize("pole", [1.02, 1.2])
def test_a_plant_that_only_feedback_holds_stays_unstable(pole):
    model = jplg.fit(*record(pole, 0, 1000, gain=0.8), dim=1, feedthrough=False).model
    assert_allclose(radius(model), pole, atol=0.015)


@pytest.mark.slow
def test_the_arm_of_a_cd_player_runs_free(reference_data):
    table = pd.read_csv(reference_data / "cd_player_arm.csv")
    y, u, first = table[["y1", "y2"]].to_numpy(), table[["u1", "u2"]].to_numpy(), 7 * len(table) // 10
    model = jplg.fit(y[:first], u[:first], feedthrough=True).model
    assert radius(model) < 1 and (jplg.simulate(model, y[first:], u[first:]).fit > np.array([56.0, 63.0])).all()
