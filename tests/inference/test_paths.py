"""Every path, forced in turn, on models drawn to be nasty, against a filter in 60 digits."""

import functools
from typing import get_args

import jax
import numpy as np
import precise
import pytest
from oracle import assert_close, random_cov

import jplg
from jplg.inference.fast import passes, posing
from jplg.inference.fast.switch import Choice

pytestmark = pytest.mark.slow
SHORT, LONG = 60, 2100
PATHS = [name for name in get_args(Choice) if name not in ("auto", "accelerator")] + ["entries", "matrices"]
TOLERANCES = {
    "float64": {"log_likelihood": 1e-9, "gradient": 1e-6, "moments": 1e-5},
    "float32": {"log_likelihood": 2e-4, "gradient": 2e-2, "moments": 5e-2},
}


def _unstable_and_noiseless(rng):
    return {"A": np.diag([rng.uniform(1.01, 1.3), -rng.uniform(1, 1.1), 0.5]), "Q": np.diag([0, 0, 1])}


def _zero_outside_the_circle(rng):
    theta = 1 + rng.integers(1, 16) / 64
    return {
        "A": np.diag([0, 0.5, 0.9]),
        "H": [[1, 0, 0], [0, 1, 1]],
        "Q": np.diag([theta**2, 1, 0]),
        "cross_cov": [[theta, 0], [0, 0], [0, 0]],
    }


def _clustered_roots(rng):
    companion = np.vstack([-np.poly(rng.uniform(0.9, 0.97) - rng.uniform(0, 0.01, 3))[1:], np.eye(2, 3)])
    return {"A": companion, "H": np.eye(2, 3), "Q": np.diag([1, 0, 0]), "R": np.diag([0, 1])}


def _slow_cycle(rng):
    turn = 2 * np.pi / rng.uniform(300, 9000)
    return {"A": [[np.cos(turn), np.sin(turn), 0], [-np.sin(turn), np.cos(turn), 0], [0, 0, 0.5]]}


def _vague_trend(rng):
    return {"A": [[1, 1, 0], [0, 1, 0], [0, 0, 0.5]], "initial_cov": 10 ** rng.uniform(4, 7) * np.eye(3)}


def _offset(rng):
    return {"A": np.diag([1, 0.5, 0]), "Q": 0.01 * np.eye(3), "initial_mean": [rng.uniform(100, 1000), 0, 0]}


def _mixed_units(rng):
    units = 10.0 ** rng.integers(-6, 7, 3)
    return {
        "A": rng.uniform(-0.5, 0.5, (3, 3)) * units[:, None] / units,
        "H": rng.normal(size=(2, 3)) / units,
        "Q": random_cov(rng, 3) * np.outer(units, units),
        "initial_cov": np.diag(units**2),
    }


KINDS = [
    _unstable_and_noiseless,
    _zero_outside_the_circle,
    _clustered_roots,
    _slow_cycle,
    _vague_trend,
    _offset,
    _mixed_units,
]


@functools.cache
def drawn(seed, steps):
    """A model and readings that float32 holds exactly, directions in its arrays, and the right answers."""
    rng = np.random.default_rng(seed)
    plain = {
        "H": rng.normal(size=(2, 3)),
        "Q": np.zeros((3, 3)),
        "R": np.eye(2),
        "cross_cov": np.zeros((3, 2)),
    }
    plain |= {"initial_mean": np.zeros(3), "initial_cov": random_cov(rng, 3)}
    arrays = {k: np.asarray(a, np.float32) for k, a in (plain | KINDS[seed % len(KINDS)](rng)).items()}
    y = (arrays["H"] @ arrays["initial_mean"] + rng.normal(size=(steps, 2))).astype(np.float32)
    y[rng.random(y.shape) < 0.1 * (seed % 2)] = np.nan
    directions = {"H": arrays["H"], "R": np.eye(2), "initial_cov": arrays["initial_cov"]}
    return arrays, y, directions, precise.filtered(arrays, y), precise.slopes(arrays, y, directions)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    forced = request.param in ("entries", "matrices")
    if forced:
        monkeypatch.setattr(posing, "LARGEST_ENTRYWISE", 99 if request.param == "entries" else 0)
        jax.clear_caches()
    with jplg.using("accelerator" if forced else request.param):
        yield request.param
    if forced:
        jax.clear_caches()


def score(arrays, y):
    return jplg.log_likelihood(jplg.LDS(**arrays), y)


def check_score(run, seed, steps, dtype):
    arrays, y, directions, expected, slopes = drawn(seed, steps)
    value, gradient = run(*jax.tree.map(lambda a: a.astype(dtype), (arrays, y)))
    errors = {"log_likelihood": abs(value / expected.log_likelihood - 1)}
    errors["gradient"] = max(
        abs((gradient[name] * directions[name]).sum() - slope) / max(abs(slope), steps**0.5)
        for name, slope in slopes.items()
    )
    for name, error in errors.items():
        assert error <= TOLERANCES[dtype][name], (name, KINDS[seed % len(KINDS)].__name__, seed)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("steps", "draws"), [(SHORT, 4), (LONG, 1)], ids=["short", "long"])
def test_likelihood_and_gradient(path, dtype, steps, draws):
    if path == "entries" and steps == LONG:
        pytest.skip("A CPU compiles this for minutes. The chunks are tested on matrices.")
    run = jax.jit(jax.value_and_grad(score))
    for seed in range(draws * len(KINDS)):
        check_score(run, seed, steps, dtype)


def assert_moments(found, expected, tolerance, label):
    """In deviations. Those of a state that is known exactly are the rounding of its neighbours'."""
    deviation = np.sqrt(np.abs(np.diag(expected[1])))
    deviation = np.where(deviation > 1e-9, deviation, 1e-3)
    assert (np.abs(found[0] - expected[0]) <= tolerance * deviation).all(), label
    assert (np.abs(found[1] - expected[1]) <= tolerance * np.outer(deviation, deviation)).all(), label


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_filter_and_smoother(path, dtype):
    @jax.jit
    def run(arrays, y):
        belief, smoothed = jplg.filter(jplg.LDS(**arrays), y).belief, jplg.smooth(jplg.LDS(**arrays), y)
        return (belief.mean, belief.cov), (smoothed.mean[0], smoothed.cov[0]), belief.status + smoothed.status

    for seed in range(4 * len(KINDS)):
        arrays, y, _, expected, _ = drawn(seed, SHORT)
        last, first, status = run(*jax.tree.map(lambda a: a.astype(dtype), (arrays, y)))
        assert status == 0, seed
        assert_moments(last, expected.last, TOLERANCES[dtype]["moments"], ("filter", seed))
        assert_moments(first, expected.first, TOLERANCES[dtype]["moments"], ("smoother", seed))


@pytest.mark.parametrize("path", ["matrices"], indirect=True)
def test_chunks_of_a_long_series_join_without_the_sequential_pass(path, monkeypatch):
    def poisoned(*arguments, filter_pass=passes.filter_pass):
        last, total, series = filter_pass(*arguments)
        return last, total * np.nan, series

    monkeypatch.setattr(passes, "filter_pass", poisoned)
    run = jax.jit(lambda arrays, y: jplg.filter(jplg.LDS(**arrays), y))
    for seed in range(len(KINDS)):
        arrays, y, _, expected, _ = drawn(seed, LONG)
        result = run(*jax.tree.map(lambda a: a.astype(float), (arrays, y)))
        assert_close(result.log_likelihood, expected.log_likelihood)
        assert_close(result.step_log_likelihood.sum(), expected.log_likelihood)
        assert_moments((result.belief.mean, result.belief.cov), expected.last, 1e-5, seed)
