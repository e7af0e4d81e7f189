import jax
import numpy as np
import pandas as pd
import pytest
from known_systems import arguments, gap, plant, random_plant, simulate, with_gaps
from scipy.linalg import expm
from scipy.signal import lfilter

import jplg
from jplg.identify.episodes import Episodes
from jplg.identify.excitation import read_feedthrough

PLANT = random_plant(0, 2, 1, 1)._replace(D=np.array([[0.7]]), observation_offset=np.array([40.0]))
Y, U = (part[0] for part in simulate(PLANT, 1, 600))
HELD_OUT = simulate(PLANT, 1, 3000, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return jplg.fit(Y, U, feedthrough=True)


def test_one_series_gives_the_order_and_predicts_as_well_as_the_truth(fitted):
    assert isinstance(fitted.model, jplg.PLG)
    assert fitted.model.dim == 2
    assert fitted.converged
    assert gap(fitted.model, PLANT, HELD_OUT, skip=20) < 0.02
    np.testing.assert_allclose(fitted.log_likelihood, jplg.log_likelihood(fitted.model, Y, U))


def test_one_series_leaves_a_broad_start(fitted):
    # Left to the likelihood, the first reading's variance would collapse around the one that was seen.
    assert 0.5 < fitted.model.Sigma0[0, 0] / Y.var() < 2
    assert abs(fitted.model.mu0[0] - Y.mean()) < Y.std()


def test_the_result_records_the_search(fitted):
    scores = [trial.score for trial in fitted.orders]
    assert scores == sorted(scores, reverse=True)
    assert fitted.orders[0].dim == fitted.model.dim
    assert {"autoregression", "subspace", "iv"} <= {trial.method for trial in fitted.orders}
    assert len(fitted.history) == fitted.steps + 1
    assert (np.diff(fitted.history) >= 0).all()
    assert abs(fitted.history[-1] - fitted.log_likelihood) < 10
    assert "dimension 2" in str(fitted)
    assert len(str(fitted).splitlines()) < 10


def test_the_runners_up_can_be_reached(fitted):
    assert jax.tree.all(jax.tree.map(np.array_equal, fitted.runner_up(0), fitted.model))
    rank = next(rank for rank, trial in enumerate(fitted.orders) if trial.method == "autoregression")
    assert fitted.runner_up(rank).dim == fitted.orders[rank].dim
    assert gap(fitted.runner_up(rank), PLANT, HELD_OUT, skip=20) < 0.05


@pytest.mark.parametrize("estimate", [jplg.fit, jplg.iv, jplg.ce, jplg.choose_order])
def test_feedthrough_in_the_data_must_be_confirmed_or_denied(estimate):
    y, u = simulate(PLANT, 300, 12) if estimate is jplg.ce else (Y, U)
    with pytest.raises(ValueError, match=r"feedthrough=True .* feedthrough=False"):
        estimate(y, u, **{} if estimate is jplg.choose_order else {"dim": 2})


@pytest.mark.parametrize("feedback", [None, np.array([[1.0]])])
def test_feedback_is_not_taken_for_feedthrough(feedback):
    y, u = simulate(random_plant(1, 3, 1, 1), 1, 600, feedback=feedback)
    assert not read_feedthrough(None, Episodes(y, u))


def test_one_sinusoid_is_too_poor_an_input():
    u = np.sin(0.3 * np.arange(600)).round(4)
    y = lfilter([0, 0.2, 0.1], [1, -1.4, 0.55], u) + 0.05 * np.random.default_rng(0).normal(size=600)
    with pytest.warns(UserWarning, match="Input 0 of u is too poor"):
        jplg.fit(y[100:], u[100:], dim=2)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.r_[Y, [[9.97e36]]], "code for a missing value"),
        (1e22 * Y, "cannot hold variances"),
        (1e-25 * Y, "cannot hold variances"),
        (Y / 10 + 1e7 + 100 * np.sin(np.arange(600) / 7)[:, None], "Subtract that offset"),
        (Y + 2e7, "subtract its offset"),
    ],
)
def test_what_float32_cannot_hold_is_named(y, message, float32):
    with pytest.raises(ValueError, match=message):
        jplg.fit(np.float32(y))


@pytest.mark.slow
def test_a_lead_from_one_overflow_does_not_win(reference_data):
    table = pd.read_csv(reference_data / "cascaded_tanks.csv").query("record == 'estimation'")[
        ["level", "pump"]
    ]
    y, u = np.hsplit(((table - table[:716].mean()) / table[:716].std(ddof=0)).to_numpy(), 2)
    model = jplg.fit(y[:716], u[:716]).model
    assert jplg.filter(model, y, u).step_log_likelihood[716:].mean() > 2.330 - 0.05


def test_it_is_deterministic_and_free_of_units(fitted):
    assert jplg.fit(Y, U, feedthrough=True).log_likelihood == fitted.log_likelihood
    changed = jplg.fit(1e-5 * Y - 3, 1e4 * U + 1e6, feedthrough=True)
    np.testing.assert_allclose(changed.log_likelihood + 600 * np.log(1e-5), fitted.log_likelihood, atol=1e-3)


def test_float32_is_as_good(fitted, float32):
    result = jplg.fit(np.float32(Y), np.float32(U), feedthrough=True)
    assert not jax.config.jax_enable_x64
    assert {leaf.dtype for leaf in jax.tree.leaves(result.model)} == {np.dtype("float32")}
    np.testing.assert_allclose(result.log_likelihood, np.asarray(fitted.log_likelihood), rtol=1e-4)


def test_an_idle_input_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="Input 0 of u excites nothing"):
        result = jplg.fit(Y, np.full_like(U, 3.0), dim=2, feedthrough=True)
    assert np.isfinite(result.log_likelihood)
    np.testing.assert_allclose(result.model.L, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y[:5], {}, "too little data"),
        (Y[:1], {}, "too little data"),
        (Y[:, None], {}, "too little data"),
        (Y.T, {}, "too little data"),
        (Y[:30], {"dim": 25}, "too little data for a model of dimension 25"),
        (np.hstack([Y, 0 * Y + 0.1]), {}, "Channel 1 of y is constant"),
        (np.hstack([Y, 1.8 * Y + 32]), {}, "Channel 1 of y duplicates"),
        (np.hstack([np.nan * Y, Y]), {}, "Channel 0 of y is missing"),
        (np.hstack([Y[1:], Y[:-1]]), {}, "Channel 1 of y has no noise"),
        (np.c_[np.arange(600), Y], {}, "Channel 0 of y has no noise"),
        (np.sin(np.arange(300) / 7), {}, "Channel 0 of y has no noise"),
    ],
)
def test_bad_input_is_refused_with_its_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        jplg.fit(y, **options)


SLOW = random_plant(1, 3, 1, 1)
HARD = {
    "episodes with gaps": (random_plant(1, 4, 2, 1), 200, 30, 0.2, None),
    "more channels than states": (random_plant(1, 2, 6), 1, 1000, 0, None),
    "feedback": (random_plant(1, 3, 1, 1), 1, 2000, 0, np.array([[1.0]])),
    "oversampled": (
        plant(expm(0.05 * (SLOW.A - np.eye(3))), SLOW.H, SLOW.B / 10, q=1e-4, r=1e-3),
        1,
        2000,
        0,
        None,
    ),
    "drift": (
        plant(np.diag([1, 0.7]), [1, 1], q=0.05)._replace(state_offset=np.array([0.3, 0])),
        1,
        2000,
        0,
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", HARD)
def test_awkward_data(case):
    system, count, steps, share, feedback = HARD[case]
    result = jplg.fit(*arguments(with_gaps(simulate(system, count, steps, feedback=feedback), share)))
    assert result.model.dim <= system.dim
    held_out = simulate(system, count, steps, seed=1, feedback=feedback)
    assert gap(result.model, system, held_out, skip=20 * (count == 1)) < 0.015


@pytest.mark.slow
def test_a_skyline_that_is_asked_for_is_kept():
    oven, skyline = plant([[0.8, -0.4], [0.4, 0.8]], [[1, 0], [1, 0]]), ((1, 1), (2, 1))
    result = jplg.fit(simulate(oven, 1, 2000).y, skyline=skyline)
    assert result.model.skyline == skyline
    assert gap(result.model, oven, simulate(oven, 1, 3000, seed=1), skip=20) < 0.01
