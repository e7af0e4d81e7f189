"""Approximate methods are right, or they say that they are not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jplg

slow = pytest.mark.slow
KEY = jax.random.key(0)


def still(x, u):
    return x


def saturating(Q=0.0):
    return jplg.Nonlinear(f=still, h=lambda x, u: jnp.arctan(x), Q=Q, R=1e-4, initial_mean=2, initial_cov=9)


def test_a_damped_update_finds_the_mode():
    found = jplg.filter(
        saturating(), [0.0], method=jplg.Iterated(jplg.Extended(), updates=20, tolerance=1e-6)
    )
    assert found.converged
    np.testing.assert_allclose(found.mean[0, 0], 2 / (1 + 9e4), 1e-4)


@slow
def test_an_undamped_update_says_that_it_diverged():
    with pytest.warns(UserWarning, match="Iterated did not converge"):
        found = jplg.filter(saturating(), [0.0], method=jplg.Iterated(jplg.Extended(), damped=False))
    assert not found.converged


@slow
def test_a_smoother_finds_the_mode_from_a_given_trajectory():
    y = np.array([0.0, 0.3, -0.2])
    method = jplg.Iterated(jplg.Extended(), updates=1, passes=30, tolerance=1e-6, trajectory=[4.0, -4.0, 4.0])
    found = jplg.smooth(saturating(1.0), y, method=method)
    wanted = optimize.least_squares(
        lambda x: [(x[0] - 2) / 3, *np.diff(x), *(np.arctan(x) - y) / 0.01], np.zeros(3), xtol=1e-14
    )
    assert found.converged
    np.testing.assert_allclose(found.mean[:, 0], wanted.x, atol=1e-7)


@slow
def test_particles_say_when_they_collapse():
    Q = np.array([0.0, 0.1])[:, None, None]
    model = jplg.Nonlinear(f=still, h=still, Q=Q, R=0.01, initial_mean=0, initial_cov=9)
    with pytest.warns(UserWarning, match="collapsed in 1 of 2 trajectories"):
        found = jplg.forecast(model, np.ones(300), steps=1, method=jplg.Particles(2000, KEY))
    assert found.collapsed.tolist() == [True, False]


@slow
def test_a_particle_smoother_of_constant_coefficients_warns():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(100, 6))
    counts = jplg.Nonlinear(
        f=still,
        h=lambda x, u: jnp.exp(x @ u)[None],
        Q=np.zeros((6, 6)),
        R=1,
        initial_mean=np.zeros(6),
        initial_cov=np.eye(6),
        log_density=lambda y, x, u: jax.scipy.stats.poisson.logpmf(y, jnp.exp(x @ u)),
    )
    with pytest.warns(UserWarning, match="particles collapsed"):
        assert jplg.smooth(counts, rng.poisson(1, 100), u, method=jplg.Particles(1000, KEY)).collapsed


def in_a_band(y, x, u):
    return jax.scipy.stats.uniform.logpdf(y, x - 1, 2)


def by_a_grid(Q, mean, y):
    grid = np.arange(-6, 6, 0.01) + 0.005
    density, total, kernel = stats.norm.pdf(grid, mean), 0, stats.norm.pdf(grid[:, None], grid, Q**0.5)
    for reading in y:
        density = density * (np.abs(grid - reading) < 1) / 2
        total += np.log(0.01 * density.sum())
        density = kernel @ density / density.sum()
    return total


@slow
@pytest.mark.parametrize("f", [still, jplg.NonAdditive(lambda x, u, w: x + w)], ids=["additive", "argument"])
def test_the_gradient_of_particles_holds_across_a_jump(f):
    y, point = np.array([0.1, 2.2, 0.0, 2.3, -0.1]), np.array([0.4, -0.5])

    def total(p):
        model = jplg.Nonlinear(
            f=f, h=still, Q=p[0], R=1, initial_mean=p[1], initial_cov=1, log_density=in_a_band
        )
        return jplg.log_likelihood(model, y, method=jplg.Particles(100_000, KEY))

    wanted = optimize.approx_fprime(point, lambda p: by_a_grid(*p, y), 1e-6)
    assert np.abs(wanted).min() > 0.5
    np.testing.assert_allclose(jax.jit(jax.grad(total))(point), wanted, 0.05)


def jumpy(threshold):
    f = jplg.NonAdditive(lambda x, u, w: x + jnp.where(w > threshold, 1.0, 0.0))
    return jplg.Nonlinear(f=f, h=still, Q=1, R=1, initial_mean=0, initial_cov=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, method: jplg.moments(lambda x: 1.0 * (x > 0), a, 1.0, method=method).mean[0],
        pytest.param(lambda a, method: jplg.log_likelihood(jumpy(a), [0.0, 1.0], method=method), marks=slow),
        pytest.param(lambda a, method: jplg.propagate(jumpy(a), 2, method=method).mean.sum(), marks=slow),
    ],
    ids=["moments", "likelihood", "propagate"],
)
def test_a_gradient_by_the_place_of_a_jump_is_refused(function):
    method = jplg.Particles(10, KEY)
    jax.eval_shape(function, 0.5, method)
    with pytest.raises(NotImplementedError, match="compares or rounds"):
        jax.eval_shape(jax.grad(function), 0.5, method)


class Noise(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, x, u):
        return jnp.diag(jnp.exp(self.net(x)))


def test_the_parts_of_a_noise_function_can_be_read_and_replaced():
    model = jplg.Nonlinear(f=still, Q=Noise(eqx.nn.MLP(1, 1, 2, 0, key=KEY)), initial_mean=0, initial_cov=1)
    model = eqx.tree_at(lambda m: m.Q.net.layers[0].bias, model, jnp.ones(1))
    np.testing.assert_allclose(model.Q(jnp.zeros(1), None), [[np.e]])
