"""The search finds the maximum, says truly how it ended, and can begin where another ended."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.tsa.arima.model import ARIMA as Reference

import jplg
from jplg.structural import ARIMA, Level, Regression, Season, Trend

AIR, NILE = np.log(jplg.datasets.air().y), jplg.datasets.nile().y


def test_an_arima_with_several_maxima():
    result = jplg.fit(AIR, structure=ARIMA((2, 1, 2)))
    assert result.converged and result.log_likelihood > 144.97  # One search from zero ends at 128.89.
    values = np.r_[*(result.params[f"arima.{name}"] for name in ("ar", "ma", "variance"))]
    assert_allclose(
        Reference(np.diff(AIR[:, 0]), order=(2, 0, 2), trend="n").loglike(values), result.log_likelihood
    )


def test_an_autoregression_with_only_some_lags():
    y = np.random.default_rng(0).normal(size=200)
    for t in range(4, 200):
        y[t] += 0.6 * y[t - 1] + 0.35 * y[t - 4]
    result = jplg.fit(y, structure=ARIMA((4, 0, 0), ar=[np.nan, 0, 0, np.nan]))
    expected = Reference(y, order=([1, 4], 0, 0)).fit(method_kwargs={"maxiter": 500}, cov_type="approx")
    assert result.converged and result.log_likelihood > expected.llf - 1e-4
    assert_allclose(result.errors["arima.ar"][::3], expected.bse[1:3], rtol=0.02)


@given(st.sampled_from([0.0, 2000.0, 1.7e9]), st.sampled_from([1e-3, 1.0, 3e7]), st.booleans())
@settings(max_examples=10)
def test_the_origin_and_scale_of_a_regressor_change_nothing(origin, scale, correlated):
    time, noise = np.arange(144) / 12, ARIMA((1, 0, 0)) if correlated else jplg.structural.Noise()
    plain, moved = (
        jplg.fit(AIR, u, structure=Regression() + noise) for u in (time, (origin / 1e3 + time) * scale)
    )
    assert moved.converged
    assert_allclose(moved.log_likelihood, plain.log_likelihood, atol=1e-4)
    for found, expected in ((moved.params, plain.params), (moved.errors, plain.errors)):
        assert_allclose(
            found["regression.coefficients"] * scale, expected["regression.coefficients"], rtol=2e-3
        )
    if not correlated:
        assert_allclose(plain.log_likelihood, sm.OLS(AIR[:, 0], sm.add_constant(time)).fit().llf, atol=1e-5)


@given(st.integers(0, 300), st.sampled_from([(2, 0, 2), (1, 1, 1), (3, 0, 1)]), st.sampled_from("fd"))
@settings(max_examples=12)
@pytest.mark.slow
def test_the_model_scores_what_the_fit_says(seed, order, dtype):
    y = np.random.default_rng(seed).normal(size=80).cumsum().astype(dtype)
    result = jplg.fit(y, structure=ARIMA(order))
    assert_allclose(
        jplg.log_likelihood(result.model, y), result.log_likelihood, atol=0.02 if dtype == "f" else 1e-6
    )


def test_a_structure_starts_from_an_earlier_fit():
    earlier = jplg.fit(AIR[:-1], structure=Trend() + Season(12))
    warm, cold = jplg.fit(AIR, start=earlier), jplg.fit(AIR, structure=earlier.structure)
    assert warm.converged and warm.history[0] > cold.log_likelihood - 0.1
    assert_allclose(warm.log_likelihood, cold.log_likelihood, atol=1e-4)
    with pytest.raises(ValueError, match="start must be an earlier result"):
        jplg.fit(AIR, structure=Level(), start=earlier)


def test_a_batch_starts_from_an_earlier_one_even_if_a_series_had_no_estimate():
    y = np.stack([NILE, np.r_[np.ones((60, 1)), NILE[60:]]])
    earlier = jplg.fit(y[:, :60], structure=Level(), pooled=False)
    assert earlier.status.tolist() == [0, jplg.FitStatus.CONSTANT]
    warm, cold = (jplg.fit(y, structure=Level(), pooled=False, start=start) for start in (earlier, None))
    assert_allclose(warm.log_likelihood, cold.log_likelihood, atol=1e-4)


def level(p):
    return jplg.LDS(A=1, H=1, Q=p["Q"], R=p["R"], initial_mean=0, initial_cov=jplg.Diffuse())


START = {"Q": jplg.Positive(1.0), "R": jplg.Positive(1.0)}


@pytest.mark.slow
def test_a_search_that_ran_out_of_steps_says_so_and_can_go_on():
    earlier = jplg.maximize_likelihood(level, START, NILE, max_steps=3)
    assert not earlier.converged and "out of steps" in earlier.reason and earlier.reason in str(earlier)
    result = jplg.maximize_likelihood(level, earlier, NILE)
    assert result.reason == "converged"
    assert_allclose(
        [result.history[0], result.log_likelihood], [earlier.log_likelihood, -632.5456], atol=1e-4
    )


@pytest.mark.slow
def test_several_starts_leave_a_poor_maximum():
    def build(p):
        offset = 400 * jnp.sin(p) + 100 * p
        return jplg.LDS(A=0, H=0, Q=0, R=3e4, initial_mean=0, initial_cov=0, observation_offset=offset)

    one, many = (jplg.maximize_likelihood(build, 1.8, NILE, starts=count) for count in (1, 32))
    assert one.model.observation_offset < 600
    assert_allclose(many.model.observation_offset, NILE.mean(), rtol=1e-4)


@pytest.mark.slow
def test_a_jump_stalls_the_search_soon_and_it_says_why():
    def build(p):
        return level({"Q": 1e3, "R": jnp.where(p < 5e3, p, p / 100)})

    result = jplg.maximize_likelihood(build, jplg.Positive(1e3), NILE)
    assert not result.converged and "stalled" in result.reason and result.steps < 100
    assert_allclose(result.params, 5e3, rtol=0.01)


OPTIMISERS = {
    "lookahead": lambda: optax.lookahead(optax.adam(0.05), 5, 0.5),
    "sophia": lambda: optax.contrib.sophia(0.05, weight_decay=0.0),
    "sam": lambda: optax.contrib.sam(optax.adam(0.05), optax.sgd(0.01), opaque_mode=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMISERS)
def test_optimisers_that_need_more_than_a_gradient(name):
    start = level({"Q": 3e3, "R": 1e4})
    result = jplg.refine(start, NILE, trainable=("Q", "R"), optimizer=OPTIMISERS[name](), max_steps=300)
    assert result.log_likelihood > -632.56 > jplg.log_likelihood(start, NILE)


@pytest.mark.slow
def test_an_optimiser_that_diverges_gives_the_best_model_and_no_claim():
    start = level({"Q": 3e3, "R": 1e4})
    result = jplg.refine(start, NILE, trainable=("Q", "R"), optimizer=optax.sgd(1e3), max_steps=30)
    assert not result.converged and result.log_likelihood >= result.history[0]
    assert_allclose(jplg.log_likelihood(result.model, NILE), result.log_likelihood)


@pytest.mark.slow
def test_several_starts_under_jit():
    found = jax.jit(lambda y: jplg.maximize_likelihood(level, START, y, starts=4).log_likelihood)(NILE)
    assert_allclose(found, -632.5456, atol=1e-3)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_structure_with_nothing_to_estimate_is_scored(pooled):
    structure, y = Level(1469.0) + jplg.structural.Noise(15099.0), NILE.reshape(2, 50, 1)
    result, expected = (
        jplg.fit(y, structure=structure, pooled=pooled),
        jplg.log_likelihood(structure.model(), y),
    )
    assert result.converged.all() and result.parameter_count == 0
    assert_allclose(result.log_likelihood, expected.sum() if pooled else expected)
