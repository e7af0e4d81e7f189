"""Laplace's method on the linear pass, against the dense approximation and against the general scheme."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jplg

STEPS = 6
DENSITIES = {"poisson": jplg.Poisson, "binary": jplg.Bernoulli, "spread": lambda: jplg.NegativeBinomial(0.3)}


def case(name, channels, **changes):
    rng = np.random.default_rng(channels)
    arrays = {"A": np.array([[0.8, 0.3], [-0.2, 0.7]]), "H": rng.normal(size=(channels, 2)) / 2}
    arrays |= {"Q": np.eye(2) / 5, "R": np.zeros((channels,) * 2), "observation_offset": np.ones(channels)}
    linear = jplg.LDS(**arrays | {"initial_mean": np.zeros(2), "initial_cov": np.eye(2)} | changes)
    y = rng.poisson(3, (STEPS, channels)) % (2 if name == "binary" else 99) * 1.0
    y[2], y[4, 0] = np.nan, np.nan
    return jplg.with_density(linear, DENSITIES[name]()), y


def dense(model, y):
    """The mode, the covariance and the likelihood, from the joint density of the whole path."""
    move = np.eye(2 * STEPS) - np.kron(np.eye(STEPS, k=-1), model.A)
    precision = move.T @ np.diag(np.r_[1, 1, np.full(2 * STEPS - 2, 5)]) @ move

    def cost(x):
        readings = model.density(np.nan_to_num(y), x.reshape(STEPS, 2) @ model.H.T + 1)
        return x @ precision @ x / 2 - jnp.where(np.isnan(y), 0, readings).sum()

    slope, curvature = jax.jit(jax.grad(cost)), jax.jit(jax.hessian(cost))
    mode = optimize.root(slope, np.zeros(2 * STEPS), jac=curvature, tol=1e-13).x
    volume = np.linalg.slogdet(precision)[1] - np.linalg.slogdet(curvature(mode))[1]
    return mode, np.linalg.inv(curvature(mode)), volume / 2 - cost(mode)


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("poisson", 6),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [("binary", 2), ("spread", 6)]),
    ],
)
def test_it_is_the_dense_approximation(name, channels):
    model, y = case(name, channels)
    (mode, cov, value), found = dense(model, y), jplg.smooth(model, y)
    assert_allclose(found.mean.ravel(), mode, atol=1e-7)
    assert_allclose(found.cov, [cov[k : k + 2, k : k + 2] for k in range(0, 2 * STEPS, 2)], atol=1e-7)
    assert_allclose(found.log_likelihood, value, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"initial_cov": jplg.Diffuse()}], ids=["proper", "diffuse"])
def test_the_gradient_is_that_of_differences_and_the_value_that_of_the_general_scheme(changes):
    model, y = case("spread", 6, **changes)
    own = jplg.with_density(model.linear, lambda y, s: model.density(y, s))
    score = jax.jit(lambda free: jplg.log_likelihood(free.model, y))
    assert_allclose(score(free := jplg.Trainable(model)), jplg.log_likelihood(own, y, method=jplg.Laplace()))
    way = jax.tree.map(lambda leaf: np.random.default_rng(0).normal(size=leaf.shape), free)
    up, down = (score(jax.tree.map(lambda a, b, h=h: a + h * b, free, way)) for h in (1e-5, -1e-5))
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(score)(free), way)))
    assert_allclose(slope, (up - down) / 2e-5, rtol=1e-5)


@pytest.mark.slow
def test_a_second_derivative_is_that_of_differences():
    y = case("poisson", 2)[1]

    def score(q):
        return jplg.log_likelihood(case("poisson", 2, Q=q * jnp.eye(2))[0], y)

    slope = jax.jit(jax.grad(score))
    assert_allclose(jax.hessian(score)(0.2), (slope(0.2 + 1e-5) - slope(0.2 - 1e-5)) / 2e-5, rtol=1e-4)


@pytest.mark.slow
def test_posterior_draws_have_the_approximations_moments():
    model, y = case("poisson", 6)
    mode, cov, _ = dense(model, y)
    drawn = jplg.sample_posterior(model, jax.random.key(0), y, shape=4000)
    paths = np.asarray(drawn.states).reshape(4000, -1)
    assert_allclose(paths.mean(0), mode, atol=0.03)
    assert_allclose(np.cov(paths.T), cov, atol=0.02)
    assert_allclose(drawn.log_density, stats.multivariate_normal(mode, cov).logpdf(paths), atol=1e-5)


@pytest.mark.slow
def test_counts_that_have_no_mode_fail_alone_and_large_ones_hold_in_float32(float32):
    level = jplg.LDS(A=1, H=1, Q=1e-4, R=0, initial_mean=0, initial_cov=jplg.Diffuse())
    model, y = jplg.with_density(level, jplg.Poisson()), np.array([[0, 0, 0], [3, 0, 5], [1e5, 1.01e5, 1e5]])
    exact, rounded = (jplg.smooth(model, y[..., None].astype(dtype)) for dtype in "df")
    assert rounded.status.tolist() == exact.status.tolist() == [jplg.Status.NO_MODE, 0, 0]
    assert_allclose(rounded.log_likelihood[1:], exact.log_likelihood[1:], atol=0.01)


@pytest.mark.slow
def test_online_steps_are_the_filter():
    model, y = case("poisson", 2)
    belief = jplg.initial_belief(model)
    for row in y[:-1]:
        belief = jplg.predict(model, jplg.update(model, belief, row)[0])
    assert_allclose(jplg.update(model, belief, y[-1])[0].mean, jplg.filter(model, y).mean[-1], atol=1e-8)
