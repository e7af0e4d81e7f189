"""The ready-made densities, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jplg

PAIRS = {
    "poisson": (jplg.Poisson, lambda s: stats.poisson(np.exp(s))),
    "negative binomial": (
        lambda: jplg.NegativeBinomial(0.25),
        lambda s: stats.nbinom(4, 1 / (1 + np.exp(s) / 4)),
    ),
    "bernoulli": (jplg.Bernoulli, lambda s: stats.bernoulli(special.expit(s))),
    "student": (lambda: jplg.StudentT(5, 2.0), lambda s: stats.t(5, s, 2)),
}


def logarithm(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


def wandering(name, **changes):
    arrays = {"A": 0.8, "H": [[1.0], [-0.5]], "Q": 0.1, "R": np.zeros((2, 2)), "initial_mean": 0}
    linear = jplg.LDS(**arrays | {"initial_cov": 0.3, "observation_offset": [1.0, 0.5]} | changes)
    return jplg.with_density(linear, PAIRS[name][0]())


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.slow
def test_values_and_moments(name):
    density, reference = PAIRS[name][0](), PAIRS[name][1]

    @given(st.integers(0, 1000))
    @settings(max_examples=5)
    def check(seed):
        signal = (rng := np.random.default_rng(seed)).uniform(-6, 9, 50)
        y = reference(signal + rng.normal(size=50)).rvs(random_state=rng).astype(float)
        assert_allclose(density(y, signal), logarithm(reference(signal), y), rtol=1e-8, atol=1e-10)
        assert_allclose(
            [density.mean(signal), density.variance(signal)], reference(signal).stats(), rtol=1e-8
        )

    check()


@pytest.mark.parametrize("name", ["poisson", "negative binomial"])
def test_large_counts_keep_their_digits_in_float32(name, float32):
    signal = np.log([3e2, 1e4, 1e6, 1e7]).astype("f")
    reference = PAIRS[name][1](signal.astype(float))
    y = reference.ppf(0.8).astype("f")
    found = jax.jit(lambda *args: PAIRS[name][0]()(*args))(y, signal)
    assert found.dtype == np.float32
    assert_allclose(found, reference.logpmf(y.astype(float)), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_draws_have_the_densitys_own_distribution(name, float32):
    for signal in (0.5, 12.0):
        model = wandering(name, Q=0, initial_cov=0, observation_offset=[signal, signal])
        drawn = np.asarray(jplg.sample(model, jax.random.key(0), 10, shape=1000).observations, float).ravel()
        reference = PAIRS[name][1](signal)
        points = reference.ppf([0.01, 0.1, 0.5, 0.9, 0.99])
        assert_allclose((drawn[:, None] <= points).mean(0), reference.cdf(points), atol=0.012)
        assert name == "student" or ((drawn >= 0) & (drawn == drawn.round())).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_a_forecast_has_the_moments_of_the_mixture(name):
    found = jplg.forecast(wandering(name), np.full((1, 2), np.nan), steps=1)
    signal = stats.norm(1.0, np.sqrt(0.64 * 0.3 + 0.1))

    def expected(order):
        return integrate.quad(lambda s: PAIRS[name][1](s).moment(order) * signal.pdf(s), -4, 6)[0]

    assert_allclose(
        [found.mean[0, 0], found.cov[0, 0, 0]], [expected(1), expected(2) - expected(1) ** 2], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jplg.log_likelihood(wandering("poisson"), [[1, -2]]),
            r"whole numbers.*-2 at index \(0, 1\)",
        ),
        (lambda: jplg.smooth(wandering("poisson"), [[1.5, 2]]), "whole numbers"),
        (lambda: jplg.filter(wandering("bernoulli"), [[1, 2]]), "0 or 1"),
        (lambda: jplg.NegativeBinomial(0), "above zero"),
        (lambda: jplg.with_density(wandering("poisson").linear, jplg.Poisson), r"Call it: Poisson\(\)"),
        (lambda: jplg.with_density(wandering("poisson").linear, jplg.StudentT(4)), "needs its scale"),
        (lambda: jplg.with_density(wandering("poisson").linear, jplg.NegativeBinomial([1, 1, 1])), r"\(2,\)"),
        (lambda: jplg.with_density(wandering("poisson").linear, jplg.Poisson(), jnp.exp), "its own mean"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_model_has_one_copy_of_each_array():
    assert len(jax.tree.leaves(wandering("poisson"))) == 6


def test_a_function_of_your_own_is_not_drawn_from_as_if_it_were_gaussian():
    model = jplg.with_density(wandering("poisson").linear, lambda y, s: y * s - jnp.exp(s), jnp.exp, jnp.exp)
    with pytest.raises((TypeError, ValueError), match="Poisson"):
        jplg.sample(model, jax.random.key(0), 3)
