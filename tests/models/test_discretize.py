import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jplg

READING = dict(H=np.ones((1, 3)), R=1, initial_mean=np.zeros(3), initial_cov=np.eye(3))


def process(seed):
    rng = np.random.default_rng(seed)
    A, root = rng.normal(size=(3, 3)), rng.normal(size=(3, 1))
    A -= (np.linalg.eigvals(A).real.max() + 0.2) * np.eye(3)
    return dict(A=A, Q=root @ root.T, B=rng.normal(size=(3, 2)), state_offset=rng.normal(size=3))


@settings(max_examples=10)
@given(st.integers(0, 2**31))
def test_matches_quadrature_in_any_units(seed):
    dt, given = np.array([0, 1e-9, 0.3, 7]), process(seed)
    A, Q, x = given["A"], given["Q"], 10 ** np.random.default_rng(seed).uniform(-6, 6, (3, 1))
    factors = dict(A=x / x.T, Q=x * x.T, B=x, state_offset=x[:, 0])
    lds = jplg.discretize(dt, **{name: given[name] * factors[name] for name in given}, **READING)
    for t, length in enumerate(dt):
        flow = scipy.integrate.quad_vec(lambda s: scipy.linalg.expm(A * s), 0, length, epsrel=1e-12)[0]
        noise = scipy.integrate.quad_vec(
            lambda s: scipy.linalg.expm(A * s) @ Q @ scipy.linalg.expm(A.T * s), 0, length, epsrel=1e-12
        )[0]
        expected = dict(A=scipy.linalg.expm(A * length), Q=noise, B=flow @ given["B"])
        for name, value in (expected | {"state_offset": flow @ given["state_offset"]}).items():
            assert_allclose(
                getattr(lds, name).array[t] / factors[name], value, atol=1e-11 * np.abs(value).max()
            )


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-11), (False, 1e-4)])
@pytest.mark.slow
def test_long_steps_reach_the_stationary_covariance(x64, tolerance):
    given = process(0)
    expected = scipy.linalg.solve_continuous_lyapunov(given["A"], -given["Q"])
    with jax.enable_x64(x64):
        lds = jplg.discretize([1e-3, 1e3, 1e6, 1e12], **given, **READING | {"initial_cov": jplg.Stationary()})
    for cov in (*np.asarray(lds.Q.array)[1:], np.asarray(lds.initial_cov)):
        assert_allclose(cov, expected, atol=tolerance * np.abs(expected).max())
    assert_allclose(np.asarray(lds.A.array)[1:], 0, atol=tolerance)


@pytest.mark.slow
def test_gradient_of_an_integrator_over_many_steps():
    dt = np.linspace(0, 2, 600)

    def position_variance(dt, drag):
        A = jnp.array([[0, 1], [0, -drag]])
        lds = jplg.discretize(
            dt, A=A, Q=np.diag([0, 1]), H=[[1, 0]], R=1, initial_mean=[0, 0], initial_cov=np.eye(2)
        )
        return lds.Q.array[:, 0, 0].sum()

    value, (by_step, by_drag) = jax.jit(jax.value_and_grad(position_variance, (0, 1)))(dt, 0.0)
    assert_allclose(value, (dt**3).sum() / 3, rtol=1e-13)
    assert_allclose(by_step, dt**2, atol=1e-13)
    assert_allclose(by_drag, -(dt**4).sum() / 4, rtol=1e-12)


@pytest.mark.parametrize(
    ("dt", "change", "message"),
    [
        ([1, -1], {}, "dt has a negative step"),
        ([1, np.nan], {}, "dt must be finite"),
        (1, {"Q": -np.eye(3)}, "Q must be positive semidefinite"),
        (1, {"A": np.zeros((3, 3)), "initial_cov": jplg.Stationary()}, "negative real part"),
    ],
)
def test_bad_arguments_are_named(dt, change, message):
    with pytest.raises(ValueError, match=message):
        jplg.discretize(dt, **process(0) | READING | change)
