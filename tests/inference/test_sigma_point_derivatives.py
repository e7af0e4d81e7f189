"""Derivatives by variances too small for sigma points to resolve, against differences of the values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, random_data

import jplg

slow = pytest.mark.slow


def dynamics(x, u):
    """The first state decays, and the second follows it through a slope and through curvature.

    Nothing curves along the second alone. If it did, a variance of zero would have no gradient.
    """
    return jnp.stack([0.3 * x[0], 0.7 * x[1] + jnp.exp(x[0]) + 0.2 * x[0] * x[1]])


def sensor(x, u):
    return jnp.cos(x[:1]) + x[:1] + x[1:]


def likelihood(variances, y, f=dynamics, method=None):
    """The variances are those of the process noise, and then those of the start."""
    Q, start = jnp.diag(variances[:2]), {"initial_mean": np.zeros(2), "initial_cov": jnp.diag(variances[2:])}
    return jplg.log_likelihood(jplg.Nonlinear(f=f, h=sensor, Q=Q, R=1.0, **start), y, method=method)


def from_above(function, point, step=1e-5):
    """One-sided differences of second order, since a variance cannot be negative."""
    steps = step * np.eye(len(point))
    near, far = (np.array([function(point + k * a) for a in steps]) for k in (1, 2))
    return (4 * near - far - 3 * function(point)) / (2 * step)


@pytest.mark.parametrize(
    ("mode", "method"),
    [
        (jax.grad, None),
        pytest.param(jax.jacfwd, None, marks=slow),
        pytest.param(jax.grad, jplg.Cubature(), marks=slow),
    ],
)
def test_a_variance_that_is_zero_or_decays_to_nothing(mode, method):
    loss = functools.partial(likelihood, y=6 + random_data(0, (60, 1)), method=method)
    value, slope = jax.jit(loss), jax.jit(mode(loss))
    for variances in np.array([[0, 1, 0, 1], [0, 1, 0, 0], [1e-24, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1e-7, 1]]):
        assert_close(slope(variances), from_above(value, variances, 1e-6), 1e-6)


@slow
def test_forward_mode_differentiated_again_where_the_function_is_straight():
    """A first derivative alone would spare the column of the second state, which enters linearly."""
    y = random_data(0, (4, 1))

    def loss(q):
        def f(x, u):
            return jnp.stack([jnp.sin(x[0]), q * x[0] * x[1]])

        model = jplg.Nonlinear(
            f=f, h=sensor, Q=q * jnp.eye(2), R=q, initial_mean=np.ones(2), initial_cov=np.eye(2)
        )
        return jplg.log_likelihood(model, y)

    value = jax.jit(loss)
    below, at, above = (value(0.8 + step) for step in (-1e-4, 0, 1e-4))
    first, second = jax.jit(lambda q: jax.jvp(jax.jacfwd(loss), (q,), (1.0,)))(0.8)
    assert_close([first, second], [(above - below) / 2e-4, (above + below - 2 * at) / 1e-8], 1e-5)


@slow
def test_a_function_with_no_second_derivative():
    def outside(function, x):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims"
        )

    sine = jax.custom_jvp(functools.partial(outside, np.sin))
    sine.defjvps(lambda tangent, _, x: tangent * outside(np.cos, x))
    loss = functools.partial(likelihood, y=random_data(0, (3, 1)), f=lambda x, u: sine(x) * x[::-1])
    assert_close(jax.jit(jax.grad(loss))(np.ones(4)), from_above(jax.jit(loss), np.ones(4)), 1e-6)


@slow
def test_a_smoother_whose_states_decay_to_nothing():
    """It regresses each state on the last. The model is linear, so the Kalman smoother has the answer."""
    y, rest = random_data(0, (60, 1)), {"R": 1.0, "initial_mean": np.zeros(2), "initial_cov": np.eye(2)}

    @functools.partial(jax.jit, static_argnums=2)
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(A, Q, linear):
        model = jplg.Nonlinear(f=lambda x, u: A @ x, h=lambda x, u: x[:1] + x[1:], Q=Q, **rest)
        found = jplg.smooth(jplg.LDS(A=A, H=np.ones((1, 2)), Q=Q, **rest) if linear else model, y)
        return (found.mean**2).sum() + found.cov.sum()

    for coupling, variance in ((1.0, 1.0), (0.0, 1.0), (0.0, 0.0)):
        arrays = np.array([[0.3, 0], [coupling, 0.8]]), np.diag([0, variance])
        assert_close(np.stack(gradient(*arrays, False)), np.stack(gradient(*arrays, True)), 1e-5)


@slow
def test_a_smoother_with_a_state_in_tiny_units():
    """Its pivot looks small and it enters linearly, but it is correlated with a state that does not."""

    def loss(a, unit):
        scale = jnp.array([unit, 1])

        def f(x, u):
            first, second = x / scale
            return scale * jnp.stack([a * first, jnp.sin(second) + a * first * second])

        rest = {"Q": jnp.diag(a * scale**2), "initial_mean": scale, "initial_cov": jnp.diag(scale**2)}
        model = jplg.Nonlinear(f=f, h=lambda x, u: (x / scale).sum(keepdims=True), R=1.0, **rest)
        return ((jplg.smooth(model, random_data(0, (5, 1))).mean / scale[None]) ** 2).sum()

    both = jax.jit(jax.value_and_grad(loss))
    expected = both(0.8, 1.0)[0], (both(0.8 + 1e-6, 1.0)[0] - both(0.8 - 1e-6, 1.0)[0]) / 2e-6
    assert_close(np.array(both(0.8, 1e-12)), np.array(expected), 1e-7)
