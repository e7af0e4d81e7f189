"""Angles, gates, noise that is not additive, and failures."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from scipy import stats

import jplg

slow = pytest.mark.slow


def wrap(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def turn(x, u):
    return jnp.array([wrap(x[0] + x[1]), 0.9 * x[1] + 0.02])


def compass(x, u):
    return wrap(x[:1] + x[1:] ** 2)


@pytest.mark.parametrize(
    ("verb", "method"),
    [
        (jplg.filter, jplg.Unscented()),
        pytest.param(jplg.smooth, jplg.Iterated(jplg.Extended(), updates=2, passes=2), marks=slow),
        pytest.param(jplg.filter, jplg.Particles(200, jax.random.key(0)), marks=slow),
    ],
    ids=["unscented", "iterated", "particles"],
)
def test_crossing_half_a_turn_changes_nothing(verb, method):
    shifts = np.array([0, 3.0, -2.9])[:, None]
    y = wrap(np.linspace(-0.5, 0.9, 8) + 0.1 * oracle.random_data(0, 8) + shifts)
    model = jplg.Nonlinear(
        f=turn,
        h=compass,
        Q=0.01 * np.eye(2),
        R=0.02,
        initial_mean=np.c_[wrap(shifts - 0.5), [0.2] * 3],
        initial_cov=np.diag([0.3, 0.01]),
        state_angles=[0],
        observation_angles=[0],
    )
    found = verb(model, y[..., None], method=method)
    assert np.abs(found.mean[..., 0]).max() <= np.pi and not found.status.any()
    np.testing.assert_allclose(wrap(found.mean[..., 0] - found.mean[:1, :, 0] - shifts), 0, atol=1e-9)
    for field in (found.cov, found.log_likelihood):
        np.testing.assert_allclose(field[1:], np.stack([field[0]] * 2), 1e-8)


def test_an_unknown_heading_stays_unknown():
    model = jplg.Nonlinear(f=lambda x, u: wrap(x + 1), Q=0, initial_mean=3, initial_cov=9, state_angles=[0])
    found = jplg.propagate(model, 1)
    np.testing.assert_allclose([found.mean[1, 0], found.cov[1, 0, 0]], [wrap(4), 9])


@slow
def test_a_gate_treats_outliers_as_missing():
    lds = jplg.LDS(**oracle.random_arrays(0, n=2, m=3))
    y = oracle.random_data(0, (6, 3))
    y[1, 0], y[4, 2], y[4, 1] = 90, -70, np.nan
    wanted = np.zeros((6, 3), bool)
    wanted[1, :2] = wanted[4, 2] = True
    method = jplg.Gated(jplg.Extended(), sizes=(2, 1))
    for verb in (jplg.filter, jplg.smooth):
        found, clean = verb(lds, y, method=method), verb(lds, np.where(wanted, np.nan, y))
        np.testing.assert_array_equal(found.rejected, wanted)
        np.testing.assert_allclose(found.mean, clean.mean, 1e-9)
        np.testing.assert_allclose(found.log_likelihood, clean.log_likelihood, 1e-9)
    start = jplg.initial_belief(lds, method=method)
    belief, _ = jplg.update(lds, start, y[1], method=method)
    assert belief.rejected == 2 and jax.tree.structure(belief) == jax.tree.structure(start)


@given(st.integers(1, 200), st.floats(0.01, 1 - 1e-9))
def test_the_gate_is_a_quantile_of_chi_squared(freedom, probability):
    limit = jplg.Gated(probability=probability).limit(freedom)
    np.testing.assert_allclose(limit, stats.chi2.ppf(probability, freedom), 1e-6)


@given(st.lists(st.integers(0, 4), max_size=12))
def test_by_step_keeps_every_row_in_order(steps):
    table = jplg.by_step(steps, np.arange(len(steps)), 5)
    for t, row in enumerate(table):
        assert row[~np.isnan(row)].tolist() == [i for i, step in enumerate(steps) if step == t]


@slow
@pytest.mark.parametrize("method", [jplg.Extended(), jplg.Unscented()], ids=["extended", "unscented"])
def test_noise_as_an_argument(method):
    arrays, G, J = oracle.random_arrays(0, n=2, m=1), np.array([[0.5], [1.0]]), np.array([[1.0, 2.0]])
    model = jplg.Nonlinear(
        f=jplg.NonAdditive(lambda x, u, w: arrays["A"] @ x + G @ w),
        h=jplg.NonAdditive(lambda x, u, v: arrays["H"] @ x + J @ v),
        Q=0.3,
        R=np.eye(2),
        initial_mean=arrays["initial_mean"],
        initial_cov=arrays["initial_cov"],
    )
    lds, y = jplg.LDS(**arrays | {"Q": 0.3 * G @ G.T, "R": J @ J.T}), oracle.random_data(0, (6, 1), 0.2)
    found, wanted = jplg.smooth(model, y, method=method), jplg.smooth(lds, y)
    for field in ("mean", "cov", "log_likelihood"):
        np.testing.assert_allclose(getattr(found, field), getattr(wanted, field), 1e-9)


def test_counts_by_their_mean_and_variance():
    """For a lognormal rate, the three moments that the update needs are known."""
    model = jplg.Nonlinear(
        f=lambda x, u: x,
        h=lambda x, u: jnp.exp(x),
        Q=0,
        R=lambda x, u: jnp.exp(x)[None],
        initial_mean=1,
        initial_cov=0.2,
    )
    method = jplg.GaussHermite(20)
    belief, log_likelihood = jplg.update(model, jplg.initial_belief(model), 6, method=method)
    rate = np.exp(1.1)
    variance = rate + rate**2 * np.expm1(0.2)
    np.testing.assert_allclose(belief.mean, 1 + 0.2 * rate / variance * (6 - rate), 1e-10)
    np.testing.assert_allclose(log_likelihood, stats.norm.logpdf(6, rate, variance**0.5), 1e-10)


class Root(eqx.Module):
    gain: jax.Array

    def __call__(self, x, u):
        return self.gain * jnp.sqrt(x + u)


@slow
def test_a_nan_spares_the_batch_and_padding_is_harmless():
    model = jplg.Nonlinear(
        f=lambda x, u: 0.5 * x, h=Root(jnp.array(1.2)), Q=0.01, R=0.1, initial_mean=-1, initial_cov=0.01
    )
    y, u = np.ones((3, 4, 1)), np.full((3, 4, 1), 3.0)
    u[1, 1], y[2, 1:], u[2, 1:] = -5, np.nan, np.nan

    def total(model, y, u):
        values = jplg.log_likelihood(model, y, u)
        return values.sum(where=values > -np.inf), values

    gradient = jax.jit(jax.grad(total, has_aux=True))
    found, values = gradient(model, y, u)
    assert values[1] == -np.inf and np.isfinite(np.asarray(values)[[0, 2]]).all()
    y[1], u[1] = np.nan, 3
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(gradient(model, y, u)[0])[0], 1e-12)


@slow
@pytest.mark.parametrize("verb", ["likelihood", "smoother"])
def test_derivatives_against_differences(verb):
    y = oracle.random_data(0, (4, 1))

    def value(a):
        model = jplg.Nonlinear(
            f=lambda x, u: jnp.array([x[0] + 0.3 * x[1], x[1] - a * jnp.sin(x[0])]),
            h=lambda x, u: jnp.sin(x[0]) + a * x[1] ** 2,
            Q=a**2 * jnp.array([[0.2, 0.1], [0.1, 0.3]]),
            R=a,
            initial_mean=[a, 0],
            initial_cov=a * jnp.eye(2),
        )
        if verb == "likelihood":
            return jplg.log_likelihood(model, y)
        found = jplg.smooth(model, y)
        return found.mean.sum() + found.cov.sum()

    def first(a):
        return jax.jvp(value, (a,), (1.0,))

    # The likelihood is checked to second order.
    function = jax.jit(first if verb == "smoother" else lambda a: jax.jvp(first, (a,), (1.0,)))
    above, here, below = (np.array(function(0.5 + step)) for step in (1e-5, 0, -1e-5))
    np.testing.assert_allclose(here[1], (above[0] - below[0]) / 2e-5, 1e-6)
