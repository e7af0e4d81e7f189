import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplg
from jplg.learning.pooling import reduce_episodes
from jplg.learning.problems import pose


def quadratic(y, u, seed):
    """A quadratic in each episode's numbers that, like a log-likelihood, depends on which are missing."""
    values = []
    for readings, inputs in zip(y, u, strict=True):
        seen = ~np.isnan(readings)
        end = np.flatnonzero(seen.any(1)).max(initial=-1) + 1
        numbers = np.concatenate([[1], readings[seen], inputs[:end].ravel()])
        form = np.random.default_rng([seed, *seen.ravel().astype(int)]).normal(size=(len(numbers),) * 2)
        values.append(numbers @ form @ numbers)
    return np.array(values)


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 80), st.integers(1, 4), st.integers(1, 2), st.integers(1, 4))
def test_every_quadratic_keeps_its_sum(seed, count, steps, channels, patterns):
    rng = np.random.default_rng(seed)
    gaps = (rng.random((patterns, steps, channels)) < 0.3)[rng.integers(patterns, size=count)]
    y = np.where(gaps, np.nan, 5 + rng.normal(size=gaps.shape))
    u = np.concatenate([rng.normal(size=(count, steps, 1)), np.ones((count, steps, 1))], -1)
    few_y, few_u, weights = reduce_episodes(y, u)
    np.testing.assert_allclose(
        weights @ quadratic(few_y, few_u, seed), quadratic(y, u, seed).sum(), rtol=1e-9
    )
    np.testing.assert_allclose(weights.sum(), count)
    assert len(few_y) <= min(count, patterns * (1 + steps * (channels + 2)))


def test_the_size_does_not_grow_with_the_episodes():
    rng = np.random.default_rng(0)
    for count in (100, 10_000):
        y, u, weights = reduce_episodes(rng.normal(size=(count, 10, 2)).astype(np.float32), None)
        assert y.shape == (21, 10, 2) and u is None and y.dtype == weights.dtype == np.float32


def lopsided(short=600, long=1500):
    """Many short records with gaps, and one long one."""
    rng = np.random.default_rng(0)
    y = [rng.normal(size=(n, 1)).cumsum(0) + 2 * rng.normal(size=(n, 1)) for n in [8] * short + [long]]
    return [np.where(rng.random(item.shape) < 0.1, np.nan, item) for item in y]


LEVEL = jplg.LDS(A=1, H=1, Q=3, R=1, initial_mean=0, initial_cov=jplg.Diffuse())


def total(model, y):
    return float(jplg.log_likelihood(model, y[:-1]).sum() + jplg.log_likelihood(model, y[-1]))


@pytest.mark.slow
def test_one_long_record_does_not_pad_the_rest():
    y = lopsided(10_000, 20_000)
    problems = pose(LEVEL, y, None)[1]
    pool = problems.tables[0].pool
    assert problems.episodes == len(y) and sum(block.data.y.size for block in pool.blocks) <= 1.1 * sum(
        map(len, y)
    )
    np.testing.assert_allclose(pool.log_likelihood(LEVEL), total(LEVEL, y))
    y[77][0] = np.inf
    with pytest.raises(ValueError, match="infinite reading in series 77"):
        jplg.refine(LEVEL, y)


def test_mini_batches_of_unlike_lengths_average_to_the_whole():
    y = lopsided()
    pool = pose(LEVEL, y, None, batch_size=250, reduce=False)[1].tables[0].pool
    estimates = jax.lax.map(lambda index: pool.estimate(LEVEL, None, index), np.arange(pool.mini_batches))
    assert pool.mini_batches == 4
    np.testing.assert_allclose(estimates.mean(), total(LEVEL, y))


@pytest.mark.slow
def test_every_fit_takes_records_of_unlike_lengths():
    y = lopsided()
    results = [fit(LEVEL, y, trainable=("Q", "R"), tolerance=1e-9) for fit in (jplg.refine, jplg.em)]
    results.append(jplg.fit(y, structure=jplg.structural.Level()))
    for result in results:
        assert result.converged and int(result.scored_readings) == np.isfinite(np.vstack(y)).sum() - len(y)
        np.testing.assert_allclose(result.log_likelihood, total(result.model, y))
        np.testing.assert_allclose(result.model.Q, results[0].model.Q, rtol=1e-3)
    np.testing.assert_allclose([results[0].model.Q[0, 0], results[0].model.R[0, 0]], [1, 4], rtol=0.15)
    learned = jplg.fit(y, dim=1)
    np.testing.assert_allclose(learned.log_likelihood, total(learned.model, y))
    np.testing.assert_allclose([learned.model.G, jplg.iv(y, dim=1).G], 1, atol=0.02)
