"""Every Gaussian method is the Kalman filter when the functions are linear."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jplg

slow = pytest.mark.slow
METHODS = {
    "extended": jplg.Extended(),
    "unscented": jplg.Unscented(),
    "hermite": jplg.GaussHermite(3),
    "matching": jplg.MomentMatching(),
    "negative": jplg.Unscented(1, 0, -1),
    "iterated": jplg.Iterated(jplg.Unscented(), updates=2, passes=2),
}
Y = oracle.random_data(1, (3, 6, 2), gaps=0.25)
U = oracle.random_data(2, (3, 6, 1))


def cases(quick, *others):
    return [quick, *(pytest.param(name, marks=slow) for name in others)]


def affine(matrix, drive, exact):
    def moments(mean, cov, u):
        return matrix @ mean + drive @ u, matrix @ cov @ matrix.T, cov @ matrix.T

    def function(x, u):
        return matrix @ x + drive @ u

    return jplg.WithMoments(function, moments) if exact else function


def as_functions(arrays, exact=False):
    """The functions close over the arrays, which are traced when this is differentiated."""
    rest = {name: arrays[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
    f, h = affine(arrays["A"], arrays["B"], exact), affine(arrays["H"], arrays["D"], exact)
    return jplg.Nonlinear(f=f, h=h, **rest)


def regular_and_singular():
    """Two models that differ in their covariances, along a batch axis of their own."""
    arrays = oracle.random_arrays(0, n=2, m=2, l=1)
    singular = {"Q": np.diag([0, 0.7]), "initial_cov": np.zeros((2, 2))}
    return arrays | {name: np.stack([arrays[name], value])[:, None] for name, value in singular.items()}


def assert_close(found, wanted, *fields):
    for field in fields:
        np.testing.assert_allclose(getattr(found, field), getattr(wanted, field), 1e-8, 1e-9, err_msg=field)


@pytest.mark.parametrize("name", cases("extended", "hermite", "matching", "negative"))
def test_filter(name):
    arrays = regular_and_singular()
    found = jplg.filter(as_functions(arrays, name == "matching"), Y, U, method=METHODS[name])
    fields = ("mean", "cov", "predicted_mean", "predicted_cov", "observation_mean", "observation_cov")
    more = ("innovation", "standardized_residual", "step_log_likelihood", "log_likelihood", "status")
    wanted = jplg.filter(jplg.LDS(**arrays), Y, U)
    assert_close(found, wanted, *fields, *more)
    assert_close(found.belief, wanted.belief, "mean", "cov", "step")


@pytest.mark.parametrize("name", cases("unscented", "iterated"))
def test_smoother(name):
    arrays = regular_and_singular()
    found = jplg.smooth(as_functions(arrays, name == "matching"), Y, U, method=METHODS[name])
    fields = ("mean", "cov", "lag_one_cov", "observation_mean", "observation_cov", "log_likelihood", "status")
    assert_close(found, jplg.smooth(jplg.LDS(**arrays), Y, U), *fields)


@pytest.fixture(scope="module")
def kalman_gradient():
    return jax.grad(lambda arrays: jplg.log_likelihood(jplg.LDS(**arrays), Y, U).sum())(
        regular_and_singular()
    )


@pytest.mark.parametrize("name", cases("unscented", "extended", "hermite", "matching"))
def test_gradient(name, kalman_gradient):
    def total(arrays):
        return jplg.log_likelihood(as_functions(arrays, name == "matching"), Y, U, method=METHODS[name]).sum()

    for field, found in jax.jit(jax.grad(total))(regular_and_singular()).items():
        np.testing.assert_allclose(found, kalman_gradient[field], 1e-7, 1e-8, err_msg=field)


@pytest.mark.slow
def test_online_steps_forecast_and_per_step_noise():
    arrays = oracle.random_arrays(0, n=2, m=2, l=1)
    arrays["R"] = jplg.PerStep(arrays["R"] * np.linspace(0.5, 2, 6)[:, None, None])
    model, wanted = as_functions(arrays), jplg.filter(jplg.LDS(**arrays), Y[0], U[0])

    def step(belief, data):
        belief, log_likelihood = jplg.update(model, belief, *data)
        return jplg.predict(model, belief, data[1]), (belief.mean, belief.cov, log_likelihood)

    _, found = jax.lax.scan(step, jplg.initial_belief(model), (jnp.asarray(Y[0]), jnp.asarray(U[0])))
    for a, b in zip(found, (wanted.mean, wanted.cov, wanted.step_log_likelihood), strict=True):
        np.testing.assert_allclose(a, b, 1e-9, 1e-10)
    forecasts = (jplg.forecast(m, Y[0, :4], U[0], steps=2) for m in (model, jplg.LDS(**arrays)))
    assert_close(*forecasts, "mean", "cov")
