"""The NumPy estimates behind `fit`, none of which compiles anything."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_systems import dense_log_likelihood, dense_moments, gap, plant, random_plant, simulate, with_gaps
from scipy.stats import multivariate_normal

import jplg
from jplg.identify.autoregression import autoregression, realise
from jplg.identify.candidates import Proposals, best
from jplg.identify.episodes import Episodes, in_precision
from jplg.identify.kalman_numpy import log_likelihood, smooth_readings
from jplg.identify.units import Units
from jplg.models.plg.skyline import even_skyline

SIZES = dict(seed=st.integers(0, 999), n=st.integers(1, 4), m=st.integers(1, 3), l=st.integers(0, 2))


def awkward(system, seed):
    random, (m, n) = np.random.default_rng(seed), system.H.shape
    return system._replace(
        D=random.normal(size=system.D.shape),
        cross_cov=random.uniform(-0.05, 0.05, (n, m)),
        state_offset=random.normal(size=n),
        observation_offset=random.normal(size=m),
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(share=st.sampled_from([0, 0.02, 0.4]), **SIZES)
def test_the_filter_matches_a_dense_gaussian(seed, n, m, l, share):
    system = awkward(random_plant(seed, n, m, l), seed)
    episodes = with_gaps(simulate(system, 3, 40, seed), share)
    episodes.y[1, 25:] = np.nan
    whole, start = (dense_log_likelihood(system, part) for part in (episodes, episodes.head(4)))
    for path in ("auto", "scan"):
        with jplg.using(path):
            assert log_likelihood(system, episodes) == pytest.approx(whole, rel=1e-7)
            assert log_likelihood(system, episodes, skip=4) == pytest.approx(whole - start, rel=1e-7)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(**SIZES)
def test_restoring_units_only_adds_the_jacobian(seed, n, m, l):
    system = awkward(random_plant(seed, n, m, l), seed)
    episodes = simulate(system, 2, 12, seed)
    units = Units.of(episodes)
    expected = dense_log_likelihood(system, units.standardise(episodes)) - 24 * np.log(units.y_scale).sum()
    assert dense_log_likelihood(units.restore(system), episodes) == pytest.approx(expected)


def test_an_autoregression_and_its_realisation_predict_alike():
    episodes = simulate(awkward(random_plant(0, 3, 2, 1), 0), 1, 300)
    model, (y, u) = autoregression(episodes, 3, feedthrough=True), (part[0] for part in episodes)
    steps = np.hstack([y, u])
    errors = [
        y[t] - np.einsum("ijk,jk->i", model.past, steps[t - 3 : t][::-1]) - model.D @ u[t] - model.intercept
        for t in range(3, 300)
    ]
    expected = multivariate_normal(cov=model.noise_cov).logpdf(errors).sum()
    assert log_likelihood(realise(model, episodes), episodes, skip=3) == pytest.approx(expected)


def test_a_long_autoregression_of_an_unstable_plant_survives_float32():
    episodes = simulate(plant([[1.5]], [1], [[1.0]]), 1, 600, feedback=np.array([[1.2]]))
    system = realise(autoregression(episodes, 40, feedthrough=False), episodes)
    model = in_precision(system.to_plg(False, even_skyline(40, 1)), np.dtype("float32"))
    found = jplg.log_likelihood(model, *(part.astype("float32") for part in episodes))
    np.testing.assert_allclose(found, log_likelihood(system, episodes), rtol=1e-4)


def test_smoothed_readings_match_a_dense_gaussian():
    complete = simulate(random_plant(0, 3, 2, 1), 1, 200)
    system, episodes = realise(autoregression(complete, 2, True), complete), with_gaps(complete.head(15), 0.3)
    (mean, cov), y = dense_moments(system, episodes.u[0]), episodes.y.ravel()
    seen = np.isfinite(y)
    expected = mean + cov[:, seen] @ np.linalg.solve(cov[np.ix_(seen, seen)], (y - mean)[seen])
    np.testing.assert_allclose(smooth_readings(system, episodes).ravel(), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("n", "m", "l", "count", "steps", "share", "feedback"),
    [
        (4, 2, 1, 200, 30, 0, None),
        (4, 2, 1, 200, 30, 0.3, None),
        (4, 1, 1, 1, 2000, 0, None),
        (3, 12, 0, 1, 800, 0, None),
        (3, 1, 1, 1, 2000, 0, np.array([[1.0]])),
    ],
    ids=["episodes", "gaps", "one series", "twelve channels", "feedback"],
)
def test_the_ladder_finds_the_order_and_a_good_start(n, m, l, count, steps, share, feedback):
    system = random_plant(1, n, m, l)
    episodes = with_gaps(simulate(system, count, steps, feedback=feedback), share)
    units = Units.of(episodes)
    proposals = Proposals(units.standardise(episodes), feedthrough=False, whole=True)
    leader = best(proposals.ladder() + proposals.autoregressions(None))
    assert (leader.method, leader.dim) == ("subspace", n)
    held_out = simulate(system, count, steps, seed=1, feedback=feedback)
    assert gap(units.restore(leader.system), system, held_out, skip=20 * (count == 1)) < 0.015


def test_a_sample_cuts_long_records_and_spans_them():
    y = np.arange(1000.0).reshape(1, -1, 1)
    sample = Episodes(y, -y).sample(steps=300, longest=100)
    assert sample.y.shape == (3, 100, 1)
    assert (sample.y[0, 0, 0], sample.y[-1, -1, 0]) == (0, 999)
    np.testing.assert_array_equal(sample.u, -sample.y)
