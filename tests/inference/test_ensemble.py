"""The ensemble Kalman filter, against the dense Gaussian of its own first members, and on Lorenz-96."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data
from scipy.optimize import minimize

import jplg

slow = pytest.mark.slow
KEY = jax.random.key(0)


@slow
@pytest.mark.parametrize(("count", "channels"), [(8, 2), (3, 4)], ids=["many members", "many sensors"])
def test_without_process_noise_it_is_exact_for_its_first_members(count, channels):
    arrays, y = random_arrays(0, 3, channels) | {"Q": np.zeros((3, 3))}, random_data(0, (4, channels), 0.3)
    model, method = jplg.LDS(**arrays), jplg.Ensemble(count, KEY)
    first = jplg.initial_belief(model, method=method)
    arrays |= {"initial_mean": np.mean(first.members, 0), "initial_cov": np.cov(first.members.T)}
    assert_close(first.cov, arrays["initial_cov"])
    expected = oracle.posterior(arrays, y)
    filtered, smoothed = (verb(model, y, method=method) for verb in (jplg.filter, jplg.smooth))
    assert_close(filtered.log_likelihood, expected.log_likelihood)
    assert_close(filtered.cov, oracle.filtered(arrays, y).cov)
    for name in ("mean", "cov", "lag_one_cov"):
        assert_close(getattr(smoothed, name), getattr(expected, name), 1e-7)


@slow
def test_many_members_approach_the_kalman_smoother():
    arrays, y = random_arrays(0), random_data(0, (4, 2), 0.3)
    found, expected = (
        jplg.smooth(jplg.LDS(**arrays), y, method=jplg.Ensemble(20_000, KEY)),
        oracle.posterior(arrays, y),
    )
    for name in ("mean", "cov", "log_likelihood"):
        assert_close(getattr(found, name), getattr(expected, name), 0.04)


def lorenz(n, forcing=8.0, start=None):
    def drift(x):
        return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing

    def step(x, u):
        a = drift(x)
        b = drift(x + 0.025 * a)
        c = drift(x + 0.025 * b)
        return x + 0.05 / 6 * (a + 2 * b + 2 * c + drift(x + 0.05 * c))

    ones = jplg.Diagonal(np.ones(n))
    mean = np.full(n, 2.0) if start is None else start
    return jplg.Nonlinear(
        f=step, h=lambda x, u: x, Q=jplg.Diagonal(np.zeros(n)), R=ones, initial_mean=mean, initial_cov=ones
    )


def twin(n, steps):
    """States on the attractor, and readings of them."""
    drawn = jplg.sample(lorenz(n), jax.random.key(1), 100 + steps)
    return drawn.states[100:], drawn.observations[100:]


def ring(n):
    return jplg.Localization(np.arange(n), np.arange(n), radius=10, period=n)


@slow
@pytest.mark.parametrize(("count", "local", "limit"), [(40, False, 0.21), (10, True, 0.26)])
def test_lorenz_96(count, local, limit):
    states, y = twin(40, 600)
    method = jplg.Ensemble(count, KEY, 1.02 + 0.02 * local, ring(40) if local else None)
    result = jplg.filter(lorenz(40, start=y[0]), y, method=method)
    error = np.sqrt(((result.mean - states)[100:] ** 2).mean(1)).mean()
    assert error < limit
    assert 0.7 < np.sqrt(result.variance[100:].mean()) / error < 1.4


@slow
def test_learning_the_forcing():
    _, y = twin(40, 60)

    @jax.jit
    @jax.value_and_grad
    def score(forcing):
        return jplg.log_likelihood(lorenz(40, forcing, y[0]), y, method=jplg.Ensemble(40, KEY, 1.05))

    assert_close(score(7.0)[1], (score(7 + 1e-5)[0] - score(7 - 1e-5)[0]) / 2e-5, 1e-6)
    found = minimize(lambda x: [-float(a) for a in score(float(x[0]))], [6.0], jac=True, method="L-BFGS-B")
    assert abs(found.x[0] - 8) < 0.1


@slow
def test_ten_thousand_states_form_no_large_matrix():
    n, y = 10_000, jax.ShapeDtypeStruct((100, 10_000), float)
    for local in (None, ring(n)):
        method = jplg.Ensemble(40, KEY, 1.02, local)
        run = jax.jit(lambda model, y, method: jplg.filter(model, y, method=method))
        memory = run.lower(lorenz(n), y, method).compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 3e8


@slow
def test_a_large_result_has_variances_and_streams_online():
    model, method, y = lorenz(70), jplg.Ensemble(5, KEY, 1.1), random_data(0, (2, 70), 0.2)
    result, belief = jplg.filter(model, y, method=method), jplg.initial_belief(model, method=method)
    for t, reading in enumerate(y):
        belief, _ = jplg.update(model, belief, reading, method=method)
        assert_close(result.variance[t], np.var(belief.members, 0, ddof=1))
        belief = jplg.predict(model, belief, method=method)
    assert_close(belief.members, result.belief.members)
    assert "Filtered" in repr(result)
    with pytest.raises(ValueError, match="variance"):
        _ = result.cov


def test_localization():
    grid = np.stack(np.meshgrid(np.arange(4), np.arange(3), indexing="ij"), -1).reshape(-1, 2)
    local = jplg.Localization(grid, [[3, 0], [0, 2]], radius=2, period=[4, np.inf])
    assert (local.neighbours[0, 0], np.count_nonzero(local.weights[0])) == (0, 1)
    assert_close(local.weights[0, 0], 5 / 24)  # Gaspari and Cohn's value at half the radius
    with pytest.raises(ValueError, match="model has"):
        jplg.filter(lorenz(5), np.zeros((1, 5)), method=jplg.Ensemble(3, KEY, localization=local))
    with pytest.raises(ValueError, match="negative variance"):
        jplg.Nonlinear(f=lambda x, u: x, Q=jplg.Diagonal([-1.0]), initial_mean=0, initial_cov=1)


@slow
def test_operating_a_belief():
    method, tight = jplg.Ensemble(5, KEY), jplg.Diagonal(np.full(70, 1e-6))
    belief = jplg.initial_belief(lorenz(70), np.ones(70), tight, method=method)
    spread = np.asarray(belief.members) - np.asarray(belief.mean)
    assert_close(belief.replace(mean=np.arange(70)).members, spread + np.arange(70))
    score = jplg.update(lorenz(70), belief, belief.mean, R=jplg.Diagonal(np.full(70, 4.0)), method=method)[1]
    assert_close(score, -35 * np.log(8 * np.pi), 1e-5)
    with pytest.raises(ValueError, match="5 members"):
        belief.replace(cov=np.eye(70))


@pytest.mark.slow
def test_inflation_reaches_only_the_states_that_a_reading_does():
    y = np.full((120, 2), np.nan)
    y[:, 0], y[::30, 1] = np.random.default_rng(6).normal(size=120), 0
    rest = {"Q": np.diag([0.1, 0.001]), "R": jplg.Diagonal(np.ones(2)), "initial_cov": np.eye(2)}
    model = jplg.Nonlinear(f=lambda x, u: x, h=lambda x, u: x, initial_mean=[0, 0], **rest)
    method = jplg.Ensemble(200, jax.random.key(0), 1.05, jplg.Localization([0, 100], [0, 100], radius=5))
    variance = 1.0
    for _ in range(4):
        variance = variance / (variance + 1) * 1.05**2 + 0.03
    assert jplg.filter(model, y, method=method).cov[-1, 1, 1] == pytest.approx(variance, rel=0.2)
