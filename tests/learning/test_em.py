import jax
import numpy as np
import pytest
from fitting import arrays, episodes, perturbed, with_gaps
from hypothesis import given, settings
from hypothesis import strategies as st

import jplg

slow = pytest.mark.slow


def problem(seed, **changes):
    truth = arrays(seed)
    y, u = episodes(truth, seed + 1, count=20)
    y = with_gaps(y, seed)
    y[:5, 7:] = np.nan
    return jplg.LDS(**perturbed(truth) | changes), y, u


def steepest(model, y, u):
    gradient = jax.grad(lambda model: jplg.log_likelihood(model, y, u).sum())(model)
    return max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient))


@settings(max_examples=3)
@given(st.integers(0, 1000))
def test_the_likelihood_never_falls(seed):
    start, y, u = problem(seed)
    result = jplg.em(start, y, u, max_steps=40)
    assert np.all(np.diff(result.history) > 0) and len(result.history) == 41
    ends = [jplg.log_likelihood(model, y, u).sum() for model in (start, result.model)]
    np.testing.assert_allclose(result.history[np.array([0, -1])], ends, rtol=1e-10)


@slow
def test_its_limit_is_a_stationary_point_with_correlated_noise():
    start, y, u = problem(0, cross_cov=0.1 * np.eye(2), state_offset=np.zeros(2))
    result = jplg.em(start, y, u, max_steps=3000)
    assert np.diff(result.history).min() > -1e-9
    assert steepest(result.model, y, u) < 1e-3 * steepest(start, y, u)


@slow
def test_a_diagonal_covariance_stays_diagonal():
    start, y, u = problem(0)
    result = jplg.em(start, y, u, fixed={"R": ~np.eye(2, dtype=bool), "initial_mean": True}, max_steps=40)
    assert result.model.R[0, 1] == 0 and np.all(np.diff(result.history) > 0)
    np.testing.assert_array_equal(result.model.initial_mean, start.initial_mean)


@slow
def test_nile_variances_under_jit():
    start = jplg.LDS(A=1, H=1, Q=1e3, R=1e3, initial_mean=0, initial_cov=jplg.Diffuse())
    result = jax.jit(lambda y: jplg.em(start, y, trainable=("Q", "R"), tolerance=1e-11))(
        jplg.datasets.nile().y
    )
    assert result.converged
    np.testing.assert_allclose([result.model.Q[0, 0], result.model.R[0, 0]], [1469.18, 15098.52], rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"initial_cov": jplg.Stationary()}, {}, "Stationary"),
        ({"initial_mean": np.zeros((20, 2))}, {}, "batch axes"),
        ({}, {"fixed": {"A": np.eye(2, dtype=bool)}}, "entries of A"),
        ({}, {"fixed": {"Q": np.eye(2, dtype=bool) * [True, False]}}, "entries of Q"),
        ({"cross_cov": np.zeros((2, 2))}, {"fixed": "R"}, "cross_cov"),
    ],
)
def test_what_has_no_closed_form_is_refused(changes, options, message):
    with pytest.raises(ValueError, match=message):
        jplg.em(*problem(0, **changes), **options)


@slow
def test_variances_given_as_such_are_fitted_as_a_masked_matrix_is():
    start, y, u = problem(0)
    diagonal = problem(0, R=jplg.Diagonal([3.0, 0.5]))[0]
    expected = jplg.refine(start, y, u, trainable={"R": np.eye(2, dtype=bool)})
    results = [fit(diagonal, y, u, trainable="R", tolerance=1e-10) for fit in (jplg.refine, jplg.em)]
    each = jplg.refine(diagonal, y[5:7], u[5:7], trainable="R", pooled=False)
    for result in results:
        np.testing.assert_allclose(result.model.R.variances, np.diag(expected.model.R), rtol=1e-3)
        assert result.converged and result.parameter_count == 2
    alone = jplg.refine(diagonal, y[6], u[6], trainable="R")
    np.testing.assert_allclose(each.log_likelihood[1], alone.log_likelihood, atol=1e-3)
