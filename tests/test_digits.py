"""Under JAX's defaults, float64 data give the float64 answer, and float32 is right or fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import precise
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import random_arrays, random_cov
from scipy import stats

import jplg
from jplg.structural import ARIMA

pytestmark = pytest.mark.usefixtures("float32")

T, NORTHING = 40, 5.8e6
PATHS = ["auto", pytest.param("scan", marks=pytest.mark.slow)]


def problem(seed, offset, lead, vague, slow):
    """Three states and two sensors. The first state is a walk that starts at `offset`."""
    rng, arrays = np.random.default_rng(seed), random_arrays(seed)
    arrays["A"][0], arrays["A"][:, 0], arrays["A"][0, 0] = 0, 0, 1
    if slow:
        arrays["A"][1], arrays["Q"] = [0, 1 - slow, 0], arrays["Q"] * slow
    arrays["initial_mean"][0] += offset
    arrays |= {"initial_cov": vague * random_cov(rng, 3), "cross_cov": np.zeros((3, 2))}
    x, y = arrays["initial_mean"] + rng.normal(size=3), np.empty((T, 2))
    for t in range(T):
        y[t] = rng.multivariate_normal(arrays["H"] @ x, arrays["R"])
        x = rng.multivariate_normal(arrays["A"] @ x, arrays["Q"])
    y[(rng.random((T, 2)) < 0.1) | (np.arange(T) < lead)[:, None]] = np.nan
    return arrays, y


problems = st.builds(
    problem,
    seed=st.integers(0, 2**31),
    offset=st.sampled_from([0, 100, 2e4, NORTHING, 1.7e9]),
    lead=st.sampled_from([0, 1, 25]),
    vague=st.sampled_from([1, 1e4, 1e10]),
    slow=st.sampled_from([0, 1e-3, 1e-6]),
)


def errors(found, exact):
    """In nats, and in deviations of the last state."""
    mean, cov = exact.last
    deviation, found_cov = np.sqrt(cov.diagonal()), np.float64(found.belief.cov)
    spread = np.abs(found_cov - cov) / np.outer(deviation, deviation)
    place = np.abs(np.float64(found.belief.mean) - mean) / deviation
    return abs(float(found.log_likelihood) - exact.log_likelihood), place.max(), spread.max()


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=60)
@given(posed=problems)
def test_a_plain_call_gives_the_float64_answer(path, posed):
    arrays, y = posed
    with jplg.using(path):
        found = jplg.filter(jplg.LDS(**arrays), y)
    assert max(errors(found, precise.filtered(arrays, y))) < 2e-3
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=150)
@given(posed=problems)
def test_float32_is_right_or_fails(path, posed):
    arrays, y = jax.tree.map(np.float32, posed)
    with jplg.using(path):
        found = jplg.filter(jplg.LDS(**arrays), y)
    if found.status == jplg.Status.OK:
        assert max(errors(found, precise.filtered(arrays, y))) < 0.2
    else:
        assert found.status == jplg.Status.ROUNDING and np.isnan(found.mean[-1]).all()
        assert arrays["initial_mean"][0] > 1e3 or arrays["initial_cov"].max() > 1e6


def walk(offset):
    rng = np.random.default_rng(0)
    y = offset + np.cumsum(0.01 * rng.normal(size=200)) + 0.02 * rng.normal(size=200)
    return jplg.LDS(A=1, H=1, Q=1e-4, R=4e-4, initial_mean=offset, initial_cov=1), y


def dense_walk(y):
    t = np.arange(len(y))
    return stats.multivariate_normal(cov=1 + 1e-4 * np.minimum.outer(t, t) + 4e-4 * np.eye(len(y))).logpdf(y)


@pytest.mark.parametrize(
    "held", [np.asarray, list, pd.Series, lambda y: y.astype(">f8"), np.longdouble], ids=lambda f: f.__name__
)
def test_map_coordinates_however_they_are_held(held):
    model, y = walk(NORTHING)
    found = jplg.smooth(model, held(y))
    assert found.log_likelihood == pytest.approx(dense_walk(y - NORTHING), abs=1e-3)
    np.testing.assert_allclose(found.mean - NORTHING, jplg.smooth(*walk(0.0)).mean, atol=1e-5)


def test_results_that_float32_holds_are_rounded():
    found = jplg.filter(*walk(0.0))
    assert isinstance(found.mean, jax.Array) and found.mean.dtype == found.cov.dtype == np.float32


def test_traced_float32_fails_and_names_the_cure():
    model, y = walk(NORTHING)
    status = jplg.Status(int(jax.jit(jplg.filter)(model, y).status))
    assert status == jplg.Status.ROUNDING and "x64" in str(status)
    assert np.isnan(jax.grad(jplg.log_likelihood)(jax.tree.map(jnp.asarray, model), y).R).all()


def test_unix_time_among_the_inputs():
    (_, y), seconds = walk(0.0), 1.7e9 + np.arange(200.0)
    model = jplg.LDS(A=1, H=1, D=1, Q=1e-4, R=4e-4, initial_mean=-1.7e9, initial_cov=1)
    assert jplg.log_likelihood(model, y + np.arange(200), seconds) == pytest.approx(dense_walk(y), abs=1e-3)


@pytest.mark.parametrize("linear", [True, False])
def test_a_move_below_the_rounding_of_the_state(linear):
    A, rest = np.array([[1, 0.005], [0, 1]]), {"Q": np.diag([0, 1e-4]), "R": 0.25, "initial_cov": np.eye(2)}
    dynamics = {"A": A, "H": [[1, 0]]} if linear else {"f": lambda x, u: A @ x, "h": lambda x, u: x[:1]}
    model = (jplg.LDS if linear else jplg.Nonlinear)(**dynamics, **rest, initial_mean=[NORTHING, 1.5])
    method, t = None if linear else jplg.Extended(), np.arange(100)
    y = np.where(t % 40, np.nan, NORTHING + 1.5 * 0.005 * t)
    belief = jplg.initial_belief(model, method=method)
    for y_t in y:
        belief = jplg.predict(model, jplg.update(model, belief, y_t, method=method)[0], method=method)
    np.testing.assert_allclose(belief.mean - [NORTHING, 0], [0.75, 1.5], atol=1e-3)
    assert jax.jit(lambda y: jplg.filter(model, y, method=method).status)(y) == jplg.Status.ROUNDING


def test_the_kernel_does_not_freeze_a_covariance_that_still_moves():
    y = np.float32(3 + np.random.default_rng(0).normal(size=100_000))
    model = jplg.LDS(
        A=np.eye(2), H=[[1, 1]], Q=np.zeros((2, 2)), R=1, initial_mean=[0, 0], initial_cov=1e6 * np.eye(2)
    )
    assert jplg.log_likelihood(model, y) == pytest.approx(-141919.72, abs=0.5)
    slow = jplg.LDS(A=1, H=1, Q=8e-7, R=1, initial_mean=0, initial_cov=1)
    assert jplg.filter(slow, np.full(10**6, np.nan, np.float32)).cov[-1, 0, 0] == pytest.approx(1.8, abs=0.05)


def test_a_fitted_model_keeps_a_root_that_float32_would_round_to_one(tmp_path):
    t, rng = np.arange(240), np.random.default_rng(0)
    y = 23 + 3 * np.sin(np.pi * t / 6) + 0.3 * rng.normal(size=240)
    result = jplg.fit(y, structure=ARIMA((1, 0, 0), seasonal=(1, 0, 1, 12)), progress=False)
    jplg.save(tmp_path / "model", result.model)
    for model in (result.model, jplg.load(tmp_path / "model")):
        assert jplg.log_likelihood(model, y) == pytest.approx(float(result.log_likelihood), abs=1e-3)
        np.testing.assert_allclose(
            jplg.forecast(model, y, steps=12).mean[:, 0], 23 + 3 * np.sin(np.pi * t[:12] / 6), atol=0.4
        )


@pytest.mark.parametrize("variance", [1e40, 1e-50, 1 + 1e-12])
def test_a_saved_model_keeps_its_digits(variance, tmp_path):
    R = jplg.Diagonal(np.full((2, 1), variance))
    jplg.save(tmp_path / "model", jplg.LDS(A=1, H=1, Q=variance, R=R, initial_mean=0, initial_cov=1))
    model = jplg.load(tmp_path / "model")
    assert model.Q[0, 0] == model.R.variances[1, 0] == variance


@pytest.mark.slow
def test_counts_near_a_million():
    def density(y, signal):
        return jax.scipy.stats.poisson.logpmf(y, jnp.exp(signal))

    level = jplg.LDS(A=1, H=1, Q=1e-4, R=0, initial_mean=np.log(1e6), initial_cov=1)
    y = np.random.default_rng(0).poisson(1e6, 50).astype(float)
    found = jplg.log_likelihood(jplg.with_density(level, density, jnp.exp, jnp.exp), y, method=jplg.Laplace())
    # The logarithm of such a count is all but Gaussian.
    t = np.arange(50)
    logs = stats.multivariate_normal(
        np.full(50, np.log(1e6)), 1 + 1e-4 * np.minimum.outer(t, t) + np.diag(1 / y)
    )
    assert found == pytest.approx(logs.logpdf(np.log(y)) - np.log(y).sum(), abs=0.01)


def test_a_function_that_insists_on_float32_still_runs():
    weights = jnp.ones((1, 1, 1), jnp.float32)

    def f(x, u):
        return jax.lax.conv(x[None, None], weights, (1,), "VALID")[0, 0]

    (linear, y), rest = walk(0.0), {"Q": 1e-4, "R": 4e-4, "initial_mean": 0, "initial_cov": 1}
    found = jplg.log_likelihood(jplg.Nonlinear(f=f, h=lambda x, u: x, **rest), y, method=jplg.Extended())
    assert found == pytest.approx(float(jplg.log_likelihood(linear, y)), abs=0.01)


@pytest.mark.slow
def test_a_traced_plg_is_right_or_fails():
    score = jax.jit(lambda skyline, a, y: jplg.filter(jplg.PLG(skyline=skyline, **a), y), static_argnums=0)
    rest = {"H": np.ones((1, 3)), "Q": 0.01 * np.eye(3), "R": 0.01, "initial_mean": np.zeros(3)}
    for poles, holds in (([0.999, 0.99, 0.97], False), ([0.99, 0.95, 0.9], False), ([0.98, 0.9, 0.5], True)):
        lds = jplg.LDS(A=np.diag(poles), **rest, initial_cov=jplg.Stationary())
        plg, y = jplg.PLG.from_lds(lds), np.float64(jplg.sample(lds, jax.random.key(0), 500).observations)
        arrays = {name: getattr(plg, name) for name in ("G", "J", "Sigma_eta", "C_eta", "mu0", "Sigma0")}
        found, exact = score(plg.skyline, arrays, y), float(jplg.log_likelihood(lds, y))
        assert found.status == (jplg.Status.OK if holds else jplg.Status.ROUNDING)
        assert found.log_likelihood == pytest.approx(exact if holds else -np.inf, abs=0.01)
        assert jplg.log_likelihood(jplg.PLG(skyline=plg.skyline, **arrays), y) == pytest.approx(
            exact, abs=0.01
        )


@pytest.mark.parametrize("jit_first", [False, True])
def test_a_numpy_array_in_f_serves_both_precisions(jit_first):
    factor = np.array([1.1])
    own = jax.jit(lambda x: factor * x)
    model = jplg.Nonlinear(f=lambda x, u: own(x), h=lambda x, u: x, Q=1, R=1, initial_mean=1e9, initial_cov=1)
    if jit_first:
        own(jnp.ones(1))
    found = jplg.filter(model, np.full(2, np.nan), method=jplg.Extended())
    assert found.mean[1, 0] == pytest.approx(1.1e9, abs=1e-3)
    assert own(jnp.ones(1)) == jnp.ones(1) * factor == np.float32(1.1)


def test_a_belief_beyond_the_range_of_float32_keeps_its_mean():
    level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=1e40, initial_cov=1e78)
    assert jplg.initial_belief(level).mean[0] == 1e40


@pytest.mark.parametrize("path", PATHS)
def test_an_update_does_not_take_a_precise_state_for_one_that_is_stuck(path):
    """With no process noise the deviation falls past the mean's spacing, while the input moves the mean."""
    model = jplg.LDS(A=0.5, B=1, H=1, Q=0, R=1, initial_mean=0, initial_cov=1)
    y, u = np.random.default_rng(0).normal(size=(2, 40, 1)).astype(np.float32)

    def step(belief, row):
        return jplg.predict(model, jplg.update(model, belief, row[0])[0], row[1]), None

    with jplg.using(path):
        found = jax.lax.scan(step, jplg.initial_belief(model), (y, u))[0]
    assert found.status == 0
    assert found.mean[0] == pytest.approx(0.5 ** np.arange(40)[::-1] @ u[:, 0], abs=1e-6)
