import jax
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg

T = 6
FULL = random_arrays(0, l=2, correlated=True, offsets=True)
Y, U = random_data(1, (T, 2), gaps=0.3), random_data(2, (T, 2))
SMOOTHED = ("log_likelihood", "mean", "cov", "lag_one_cov", "observation_mean", "observation_cov")


def varying():
    draws = [random_arrays(seed, l=2, correlated=True, offsets=True) for seed in range(T)]
    stacked = {
        name: jplg.PerStep(np.stack([d[name] for d in draws])) for name in FULL if "initial" not in name
    }
    return FULL | stacked


CASES = {
    "plain": (random_arrays(3), Y, None),
    "full": (FULL, Y, U),
    "varying": (varying(), Y, U),
    "large": (random_arrays(4, n=14, m=7), random_data(5, (T, 7), gaps=0.3), None),
}
every_case = pytest.mark.parametrize(("arrays", "y", "u"), CASES.values(), ids=CASES)


@every_case
def test_log_likelihood(arrays, y, u):
    assert_close(jplg.log_likelihood(jplg.LDS(**arrays), y, u), oracle.posterior(arrays, y, u).log_likelihood)


@every_case
def test_filter(arrays, y, u):
    result = jplg.filter(jplg.LDS(**arrays), y, u)
    after, before = oracle.filtered(arrays, y, u), oracle.filtered(arrays, y, u, delay=1)
    assert_close(result.mean, after.mean)
    assert_close(result.cov, after.cov)
    assert_close(result.predicted_mean, before.mean)
    assert_close(result.predicted_cov, before.cov)
    assert_close(result.observation_mean, before.observation_mean)
    assert_close(result.observation_cov, before.observation_cov)
    assert_close(result.innovation, y - before.observation_mean)
    assert_close(np.cumsum(result.step_log_likelihood), after.log_likelihood)
    assert result.status == 0
    for t, seen in enumerate(~np.isnan(y)):
        root = np.linalg.cholesky(before.observation_cov[t][np.ix_(seen, seen)])
        assert_close(root @ result.standardized_residual[t][seen], result.innovation[t][seen])
    assert np.array_equal(np.isnan(result.standardized_residual), np.isnan(y))


@every_case
def test_smooth(arrays, y, u):
    result, expected = jplg.smooth(jplg.LDS(**arrays), y, u), oracle.posterior(arrays, y, u)
    for name in SMOOTHED:
        assert_close(getattr(result, name), getattr(expected, name))


@pytest.mark.parametrize("case", ["full", "varying"])
def test_forecast(case):
    arrays, y, u = CASES[case]
    result = jplg.forecast(jplg.LDS(**arrays), y[:4], u, steps=2)
    expected = oracle.posterior(arrays, np.where(np.arange(T)[:, None] < 4, y, np.nan), u)
    assert_close(result.mean, expected.observation_mean[4:])
    assert_close(result.cov, expected.observation_cov[4:])


@pytest.mark.parametrize("case", ["plain", "full", "varying"])
def test_online_steps_equal_the_filter(case):
    arrays, y, u = CASES[case]
    model = jplg.LDS(**arrays)
    expected = jplg.filter(model, y, u)

    def step(belief, row):
        belief, log_likelihood = jplg.update(model, belief, *row)
        return jplg.predict(model, belief, row[1]), (belief.mean, belief.cov, log_likelihood)

    last, (mean, cov, log_likelihood) = jax.lax.scan(step, jplg.initial_belief(model), (y, u))
    assert_close(mean, expected.mean)
    assert_close(cov, expected.cov)
    assert_close(log_likelihood, expected.step_log_likelihood)
    assert_close(last.cov, expected.belief.cov)
    assert last.step == expected.belief.step == T


def test_a_repeated_update_is_a_second_reading():
    arrays = random_arrays(3)
    model, y = jplg.LDS(**arrays), random_data(0, (2, 2))
    belief, first = jplg.update(model, jplg.initial_belief(model), y[0])
    belief, second = jplg.update(model, belief, y[1])
    expected = oracle.posterior(arrays | {"A": np.eye(3), "Q": np.zeros((3, 3))}, y)
    assert_close(belief.mean, expected.mean[1])
    assert_close(first + second, expected.log_likelihood)


def test_a_skipped_update_is_a_gap():
    model = jplg.LDS(**FULL)
    belief = jplg.predict(model, jplg.initial_belief(model), U[0])
    assert_close(belief.cov, oracle.posterior(FULL, Y * np.nan, U).cov[1])


@pytest.mark.parametrize("case", ["full", "varying"])
def test_a_stream_resumes_from_a_belief(case):
    arrays, y, u = CASES[case]
    model = jplg.LDS(**arrays)
    head = jplg.filter(model, y[:3], u[:3], start=jplg.initial_belief(model))
    tail = jplg.filter(model, y[3:], u[3:], start=head.belief)
    whole = jplg.filter(model, y, u)
    assert_close(tail.mean, whole.mean[3:])
    rest = jplg.log_likelihood(model, y[3:], u[3:], start=head.belief)
    assert_close(head.log_likelihood + rest, whole.log_likelihood)


def assert_draws_follow(draws, mean, cov):
    deviation = np.sqrt(np.maximum(np.diag(cov), 0))
    error = 5 / np.sqrt(len(draws))
    assert (np.abs(draws.mean(0) - mean) <= error * deviation + 1e-9).all()
    assert (np.abs(np.cov(draws.T) - cov) <= 1.5 * error * np.outer(deviation, deviation) + 1e-9).all()


def test_samples_follow_the_joint_gaussian():
    drawn = jplg.sample(jplg.LDS(**FULL), jax.random.key(0), T, U, shape=20_000)
    draws = np.hstack([drawn.states.reshape(20_000, -1), drawn.observations.reshape(20_000, -1)])
    assert_draws_follow(draws, *oracle.joint(FULL, T, U))


@pytest.mark.slow
def test_posterior_paths_follow_the_posterior():
    drawn = jplg.sample_posterior(jplg.LDS(**FULL), jax.random.key(0), Y, U, shape=20_000)
    expected = oracle.posterior(FULL, Y, U)
    draws = np.asarray(drawn.states).reshape(20_000, -1)
    assert_draws_follow(draws, expected.mean.ravel(), expected.path_cov.reshape(3 * T, 3 * T))
    assert_close(drawn.observations[0][~np.isnan(Y)], Y[~np.isnan(Y)])
