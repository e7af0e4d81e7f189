import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jplg

NILE = np.asarray(jplg.datasets.nile().y, float)
slow = pytest.mark.slow


def level(params):
    return jplg.LDS(A=1, H=1, Q=params["Q"], R=params["R"], initial_mean=0, initial_cov=jplg.Diffuse())


def white(params):
    """Independent readings with a mean and a covariance, whose estimates are known in closed form."""
    mean, cov = params
    return jplg.LDS(
        A=0, H=np.zeros((2, 1)), Q=1, R=cov, initial_mean=0, initial_cov=1, observation_offset=mean
    )


def fit_level(start=1.0, y=NILE):
    return jplg.maximize_likelihood(level, {"Q": jplg.Positive(start), "R": jplg.Positive(start)}, y)


@pytest.mark.parametrize("start", [1e-6, 1.0, 1e10])
def test_nile_variances_from_any_start(start):
    result = fit_level(start)
    assert result.converged and result.model.Q[0, 0] == result.params["Q"]
    np.testing.assert_allclose([result.params["Q"], result.params["R"]], [1469.18, 15098.52], rtol=1e-4)
    assert result.aic == pytest.approx(2 * 632.545625 + 4)
    assert result.bic == pytest.approx(2 * 632.545625 + 2 * np.log(99))  # The first is not scored.


def test_a_result_prints_its_estimates():
    result = fit_level()
    printed = dict(line.split() for line in repr(result).splitlines()[2:])
    assert {name: float(value) for name, value in printed.items()} == pytest.approx(
        {"Q": 1469.18, "R": 15098.52}, rel=1e-4
    )


def test_a_variance_may_end_on_its_bound():
    result = fit_level(y=np.resize([1.0, -1.0], (100, 1)))
    assert result.converged and 0 <= result.params["Q"] < 1e-9
    assert result.params["R"] == pytest.approx(100 / 99, rel=1e-5)


@slow
@pytest.mark.parametrize(
    ("kind", "theirs"), [("hessian", "approx"), ("opg", "opg"), ("sandwich", "robust_approx")]
)
def test_standard_errors_agree_with_statsmodels(kind, theirs):
    result = fit_level()
    errors = jplg.standard_errors(result, NILE, kind=kind)
    reference = UnobservedComponents(NILE, "llevel")
    reference.ssm.initialize_approximate_diffuse(1e12)
    reference = reference.smooth(np.array([result.params["R"], result.params["Q"]]), cov_type=theirs)
    np.testing.assert_allclose([errors.error["R"], errors.error["Q"]], reference.bse, rtol=1e-3)
    lower, upper = errors.interval(0.9)
    np.testing.assert_allclose([lower["R"], upper["R"]], reference.conf_int(0.1)[0], rtol=1e-3)
    assert errors.interval(0.999)[0]["Q"] == 0 and errors.names == ("Q", "R") and "std. error" in repr(errors)


@slow
def test_mean_and_covariance_in_odd_units_with_their_errors():
    unit = np.array([1e-7, 1e6])
    y = np.random.default_rng(0).multivariate_normal([5, -3], [[1, 0.6], [0.6, 2]], 200) * unit
    result = jplg.maximize_likelihood(white, ([0, 0], jplg.PositiveDefinite(np.eye(2))), y)
    cov = np.cov(y.T, ddof=0)
    np.testing.assert_allclose(result.params[0], y.mean(0), rtol=1e-4)
    np.testing.assert_allclose(result.params[1], cov, rtol=1e-3)
    assert result.parameter_count == 5
    mean_error, cov_error = jplg.standard_errors(result, y).error
    np.testing.assert_allclose(mean_error, np.sqrt(np.diag(cov) / 200), rtol=1e-3)
    np.testing.assert_allclose(
        cov_error, np.sqrt((cov**2 + np.outer(np.diag(cov), np.diag(cov))) / 200), rtol=1e-3
    )


@slow
def test_errors_of_a_refined_model_need_it_to_be_identified():
    start = level({"Q": 1, "R": 1})
    errors = jplg.standard_errors(jplg.refine(start, NILE, trainable=("Q", "R")), NILE)
    assert errors.error.A == 0
    assert errors.error.R[0, 0] == pytest.approx(
        float(jplg.standard_errors(fit_level(), NILE).error["R"]), rel=1e-3
    )

    def product(params):
        return level({"Q": params["a"] * params["b"], "R": 15000})

    result = jplg.maximize_likelihood(product, {"a": jplg.Positive(3), "b": jplg.Positive(5)}, NILE)
    with pytest.raises(ValueError, match="combination of a, b"):
        jplg.standard_errors(result, NILE)


@slow
def test_float32_under_vmap(float32):
    result = jax.vmap(lambda y: fit_level(y=y))(jnp.stack([NILE, NILE * 1e-3]))
    assert result.converged.all()
    np.testing.assert_allclose(result.params["Q"], [1469.18, 1469.18e-6], rtol=5e-3)


@settings(max_examples=20)
@given(st.floats(-0.99, 1.99), st.floats(-1e3, 1e3))
def test_bounds_hold_and_the_start_is_kept(value, free):
    lower, upper = np.array([-1, -1, -np.inf, -np.inf]), np.array([2, np.inf, 2, np.inf])
    bounded = jplg.Bounded(np.full(4, value), lower, upper)
    np.testing.assert_allclose(bounded.constrain(bounded.unconstrain()), value, atol=1e-12)
    anywhere = bounded.constrain(jnp.full(4, free))
    assert np.all((lower <= anywhere) & (anywhere <= upper))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jplg.Positive(0), "above zero"),
        (lambda: jplg.Bounded(1, -1, 1), "lower < value < upper"),
        (lambda: jplg.Bounded([0, 0], [-1] * 3, 1), "shapes"),
        (lambda: jplg.PositiveDefinite([[1, 2], [2, 1]]), "positive-definite"),
        (lambda: jplg.maximize_likelihood(lambda p: p, {"a": 1.0}, NILE), "build must return"),
        (lambda: jplg.maximize_likelihood(level, {}, NILE), "at least one"),
        (lambda: jplg.maximize_likelihood(level, {"Q": np.nan}, NILE), "finite"),
        (lambda: jplg.standard_errors(None, NILE, kind="oim"), "kind"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
