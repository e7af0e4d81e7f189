import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jplg.learning.pooling import reduce_episodes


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
