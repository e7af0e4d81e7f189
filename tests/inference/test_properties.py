"""Random ranks, scales and gaps, at a few sizes so that compilations are shared."""

import jax
import numpy as np
import oracle
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import assert_close, random_arrays, random_cov, random_data

import jplg

T = 5


@jax.jit
def run(arrays, y):
    result = jplg.smooth(jplg.LDS(**arrays), y)
    return result.log_likelihood, result.mean, result.cov


def in_units(arrays, state, sensor):
    scales = {
        "A": (state, 1 / state),
        "H": (sensor, 1 / state),
        "R": (sensor, sensor),
        "cross_cov": (state, sensor),
    }
    scales |= dict.fromkeys(("Q", "initial_cov"), (state, state))
    scaled = {name: arrays[name] * np.outer(*pair) for name, pair in scales.items()}
    return scaled | {"initial_mean": arrays["initial_mean"] * state}


@pytest.mark.parametrize(
    ("n", "m"), [(4, 2), *(pytest.param(*size, marks=pytest.mark.slow) for size in [(1, 1), (2, 5), (7, 3)])]
)
@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**31), gaps=st.floats(0, 0.9), decades=st.sampled_from([0, 3, 12]), data=st.data()
)
def test_any_ranks_gaps_and_units(n, m, seed, gaps, decades, data):
    rng = np.random.default_rng(seed)
    noise = random_cov(rng, m + n, data.draw(st.integers(0, m + n)))
    start = random_cov(rng, n, data.draw(st.integers(0, n)))
    arrays = random_arrays(seed, n, m) | {
        "R": noise[:m, :m],
        "cross_cov": noise[m:, :m],
        "Q": noise[m:, m:],
        "initial_cov": start,
    }
    y = random_data(seed, (T, m), gaps)
    seen = T * n + np.flatnonzero(~np.isnan(y))
    assume(np.linalg.eigvalsh(oracle.joint(arrays, T)[1][np.ix_(seen, seen)]).min(initial=1) > 1e-4)
    expected = oracle.posterior(arrays, y)
    state, sensor = (10 ** rng.uniform(-decades, decades, size) for size in (n, m))
    log_likelihood, mean, cov = jax.device_get(run(in_units(arrays, state, sensor), y * sensor))
    assert_close(log_likelihood + (~np.isnan(y) * np.log(sensor)).sum(), expected.log_likelihood, 1e-8)
    assert_close(mean / state, expected.mean, 1e-8)
    assert_close(cov / np.outer(state, state), expected.cov, 1e-8)
