import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg

ARRAYS, DRIVEN = random_arrays(3), random_arrays(0, l=2, correlated=True, offsets=True)
Y, U = random_data(1, (6, 2)), random_data(2, (6, 2))


def with_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": with_entry(ARRAYS["A"], (0, 1), np.nan)}, r"A must be finite, got nan at index \(0, 1\)"),
        ({"Q": with_entry(ARRAYS["Q"], (0, 1), 0.01)}, "Q must be symmetric"),
        ({"R": [[1, 2], [2, 1]]}, "R must be positive semidefinite"),
        ({"R": [[1e12, 0], [0, -1e-12]]}, "R must be positive semidefinite"),
        ({"R": [[0, 1e-9], [1e-9, 1]]}, "R must be positive semidefinite"),
        ({"cross_cov": np.full((3, 2), 5)}, "cross_cov"),
        ({"H": np.ones((3, 2))}, r"H must have shape \(..., m, 3\).*got \(3, 2\)"),
        ({"R": [1, 1]}, "1-D array is never a matrix"),
        ({"A": np.ones((4, 3, 3)), "H": np.ones((5, 2, 3))}, "must broadcast"),
        ({"A": np.eye(3), "initial_cov": jplg.Stationary()}, "needs stable dynamics"),
        ({"initial_cov": jplg.Diffuse([0])}, "Diffuse's rest must be"),
        ({"initial_mean": jplg.PerStep(np.ones((4, 3)))}, "cannot be PerStep"),
        ({"Q": "large"}, "Q must hold real numbers"),
    ],
)
def test_bad_models(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jplg.LDS(**ARRAYS | change)


@pytest.mark.parametrize(
    ("arrays", "y", "u", "message"),
    [
        (ARRAYS, Y.T, None, "looks transposed"),
        (ARRAYS, Y[:0], None, "not be empty"),
        (ARRAYS, with_entry(Y, (2, 1), np.inf), None, r"infinite value at index \(2, 1\)"),
        (ARRAYS, [[1, 2], [3]], None, r"\(T, 1\)"),
        (ARRAYS, [Y, Y[:, :1]], None, r"y\[1\] must have shape"),
        (ARRAYS, Y, U, "takes no inputs"),
        (DRIVEN, Y, None, "u is required"),
        (DRIVEN, Y, U[:5], "u must have 6 rows"),
        (DRIVEN, Y, with_entry(U, 3, np.nan), "u must be finite up to the last reading"),
        (DRIVEN, [Y, Y[:3]], [U, U[:4]], r"u\[1\] must have 3 rows"),
        (ARRAYS | {"A": jplg.PerStep(np.zeros((5, 3, 3)))}, Y, None, "must have 6 steps"),
    ],
)
def test_bad_data(arrays, y, u, message):
    with pytest.raises(ValueError, match=message):
        jplg.log_likelihood(jplg.LDS(**arrays), y, u)


def test_verbs_check_a_model_that_bypassed_its_constructor():
    with pytest.raises(ValueError, match="Q must be positive semidefinite"):
        jplg.filter(eqx.tree_at(lambda m: m.Q, jplg.LDS(**ARRAYS), replace_fn=lambda Q: -Q), Y)


def test_inputs_may_be_missing_only_after_the_last_reading():
    model, y, u = jplg.LDS(**DRIVEN), with_entry(Y, 5, np.nan), with_entry(U, 5, np.nan)
    assert_close(jplg.log_likelihood(model, y, u), jplg.log_likelihood(model, y, U))
    with pytest.raises(ValueError, match="u must be finite"):
        jplg.forecast(model, Y[:4], u, steps=2)


def test_data_as_people_hold_them():
    model, whole = jplg.LDS(**ARRAYS), np.round(5 * Y).astype(int)
    mask = with_entry(np.zeros(Y.shape, bool), (1, 0), True)
    expected = jplg.log_likelihood(model, np.where(mask, np.nan, whole))
    forms = [
        np.ma.array(whole, mask=mask),
        np.where(mask, None, whole).tolist(),
        pd.DataFrame(whole, dtype="Int64").mask(mask),
    ]
    for y in forms:
        assert jplg.log_likelihood(model, y) == expected


def test_each_failure_has_its_status_and_spares_the_rest():
    Q, R = np.array([1, -1, 0, np.nan, 1, 1.0]), np.array([1, 1, 0, 1, 1, 1.0])
    y = with_entry(random_data(0, (6, 4, 1)), (4, 2), np.inf)

    @jax.jit
    def run(Q, R, y):
        def total(A):
            model = jplg.LDS(
                A=A, H=0.7, Q=Q[:, None, None], R=R[:, None, None], initial_mean=0, initial_cov=1
            )
            result = jplg.filter(model, y)
            both = result.log_likelihood + jplg.log_likelihood(model, y)
            return both.sum(where=result.status == 0), result

        return jax.grad(total, has_aux=True)(0.9)

    slope, result = run(Q, R, y)
    names = ["OK", "INVALID_MODEL", "SINGULAR", "INVALID_MODEL", "INVALID_DATA", "OK"]
    assert [jplg.Status(int(code)).name for code in result.status] == names
    assert "noise" in str(jplg.Status(int(result.status[2])))
    expected_slope, expected = run(np.ones(6), np.ones(6), with_entry(y, slice(1, 5), np.nan))
    assert_close(result.log_likelihood, expected.log_likelihood.at[1:5].set(-np.inf))
    assert_close(slope, expected_slope)
