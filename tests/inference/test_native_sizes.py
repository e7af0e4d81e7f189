"""The kernel's steps for constant sizes, and its blocks of steps, against a textbook filter."""

import itertools

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, random_arrays, random_data
from test_native import scores, seasonal

import jplg

pytestmark = pytest.mark.kernel

LAYOUTS = ("alone", "separate", "shared")


def textbook(arrays, y, u):
    """The log-likelihood, in covariance form."""
    m, n = arrays["H"].shape
    zeros = {"cross_cov": (n, m), "state_offset": n, "observation_offset": m, "B": (n, 0), "D": (m, 0)}
    a = {name: np.zeros(shape) for name, shape in zeros.items()} | arrays
    x, P, total = a["initial_mean"], a["initial_cov"], 0.0
    for reading, drive in zip(y, np.zeros((len(y), 0)) if u is None else u, strict=False):
        seen = ~np.isnan(reading)
        H, error = a["H"][seen], (reading - a["H"] @ x - a["D"] @ drive - a["observation_offset"])[seen]
        S = H @ P @ H.T + a["R"][np.ix_(seen, seen)]
        gain = np.linalg.solve(S, H @ P @ a["A"].T + a["cross_cov"][:, seen].T).T
        total -= (error @ np.linalg.solve(S, error) + np.linalg.slogdet(2 * np.pi * S)[1]) / 2
        x = a["A"] @ x + a["B"] @ drive + a["state_offset"] + gain @ error
        P = a["A"] @ P @ a["A"].T + a["Q"] - gain @ S @ gain.T
        P = (P + P.T) / 2
    return total


def batch(make, layout, steps, gaps):
    """The arrays of each trajectory's model, those models as one, readings and inputs."""
    count, separate = 1 if layout == "alone" else 19, layout == "separate"
    each = [make(k if separate else 0) for k in range(count)]
    model = jplg.LDS(**jax.tree.map(lambda *a: np.stack(a), *each) if separate else each[0])
    m = len(each[0]["H"])
    y = random_data(0, (count, steps, m)) + random_data(1, (count if separate else 1, steps, m), gaps)
    u = random_data(2, (count, steps, each[0]["B"].shape[1])) if "B" in each[0] else None
    return each, model, y, u


def sum_of_steps(model, y):
    return np.asarray(jplg.filter(model, y).step_log_likelihood).sum(-1)


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "m"), list(itertools.product(range(1, 7), range(1, 5))))
def test_each_small_size_gives_the_value_and_the_slope(n, m, dtype):
    def make(seed):
        return random_arrays(seed, n, m, correlated=n % 2 == 0, offsets=m % 2 == 0)

    for layout in LAYOUTS[1:]:
        each, model, y, _ = batch(make, layout, 5, 0.2)
        model, y = jax.tree.map(lambda a: a.astype(dtype), (model, y))
        along = {name: a - each[-1][name] for name, a in make(99).items()}
        moved = {name: a + 1e-30j * along[name] for name, a in each[-1].items()}
        expected, found = oracle.posterior(moved, y[-1]).log_likelihood, scores(model, y, None)
        slope = sum(np.vdot(found[name][-1], a) for name, a in along.items())
        tolerance = 1e-10 if dtype is np.float64 else 5e-4
        assert_close(np.asarray(jplg.log_likelihood(model, y))[-1], expected.real, tolerance)
        assert_close(slope, expected.imag * 1e30, tolerance)


@pytest.mark.usefixtures("instructions")
@settings(max_examples=60)
@given(
    n=st.sampled_from([1, 2, 3, 4, 5, 8, 13, 17, 33]),
    m=st.integers(1, 4),
    l=st.integers(0, 1),
    options=st.fixed_dictionaries({"correlated": st.booleans(), "offsets": st.booleans()}),
    layout=st.sampled_from(LAYOUTS),
    steps=st.sampled_from([32, 67, 150, 270]),
    gaps=st.sampled_from([0.0, 0.1, 0.6]),
    ragged=st.booleans(),
)
def test_blocks_give_the_textbook_likelihood(n, m, l, options, layout, steps, gaps, ragged):
    each, model, y, u = batch(lambda seed: random_arrays(seed, n, m, l, **options), layout, steps, gaps)
    for k in range(len(y) * ragged):
        y[k, (end := steps - 3 * k % steps) :] = np.nan
        if l:
            u[k, end:] = np.nan
    found = np.asarray(jplg.log_likelihood(model, y, u))
    for k in {0, len(y) // 2, len(y) - 1}:
        assert_close(found[k], textbook(each[k], y[k], None if u is None else u[k]), 1e-12)


def integrated(seed, order=4):
    """The companion form of (1 - B)^order, whose powers are sums of large terms of both signs."""
    A = np.eye(order, k=-1)
    A[0] = -np.poly(np.ones(order))[1:]
    Q = np.diag(np.eye(order)[0])
    return random_arrays(seed, order, 1) | {"A": A, "H": np.eye(1, order), "Q": Q, "R": np.zeros((1, 1))}


HARD = {
    "vague": lambda seed: random_arrays(seed, 4, 1) | {"initial_cov": 1e10 * np.eye(4)},
    "explosive": lambda seed: random_arrays(seed, 2, 1) | {"A": np.array([[3.0, 1.0], [0.0, -2.0]])},
    "integrated": integrated,
    "seasonal": lambda seed: seasonal(seed, 13),
    "noiseless": lambda seed: random_arrays(seed, 4, 2) | {"R": np.zeros((2, 2))},
    "mixed units": lambda seed: (
        random_arrays(seed, 4, 2) | {"H": [[1e9], [1e-9]] * random_data(seed, (2, 4))}
    ),
}


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", HARD)
def test_blocks_lose_no_digits_beside_single_steps(name, layout):
    _, model, y, _ = batch(HARD[name], layout, 200, 0.1)
    y[:, 90:102] = np.nan
    assert_close(np.asarray(jplg.log_likelihood(model, y)), sum_of_steps(model, y), 1e-11)


@pytest.mark.parametrize("count", [1, 19])
def test_blocks_follow_a_diffuse_start(count):
    model = jplg.LDS(**seasonal(0, 4) | {"initial_cov": jplg.Diffuse()})
    y = random_data(0, (count, 200, 1), 0.1)
    assert_close(np.asarray(jplg.log_likelihood(model, y)), sum_of_steps(model, y), 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_does_not_hide_a_reading_that_is_certain(layout):
    """Three noiseless readings fix three noiseless states. They come late, and so does the fourth."""
    noiseless = {"Q": np.zeros((3, 3)), "R": np.zeros((1, 1))}
    _, model, y, _ = batch(lambda seed: random_arrays(seed, 3, 1) | noiseless, layout, 80, 0.0)
    y[:, np.setdiff1d(np.arange(80), [4, 9, 13, 22, 79])] = np.nan
    assert (np.asarray(jax.jit(jplg.log_likelihood)(model, y)) == -np.inf).all()
    y[:, 22:] = np.nan
    assert_close(np.asarray(jplg.log_likelihood(model, y)), sum_of_steps(model, y))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_reading_that_overflows_in_a_block_fails_alone(layout):
    _, model, y, _ = batch(lambda seed: random_arrays(seed, 2, 1), layout, 100, 0.0)
    expected = sum_of_steps(model, y)
    y[3, 41], expected[3] = 1e200, -np.inf
    assert_close(np.asarray(jax.jit(jplg.log_likelihood)(model, y)), expected, 1e-13)


@pytest.mark.parametrize(("dtype", "variance"), [(np.float32, 1e-34), (np.float64, 1e-300)])
def test_a_noise_whose_squares_nearly_underflow_is_kept(dtype, variance):
    R = np.full((19, 1, 1), variance, dtype)
    model = jplg.LDS(A=0 * R, H=0 * R, Q=0 * R, R=R, initial_mean=0 * R[:, 0], initial_cov=0 * R)
    found = np.asarray(jplg.log_likelihood(model, np.zeros((19, 3, 1), dtype)))
    assert_close(found, np.full(19, -1.5 * np.log(2 * np.pi * variance)), 1e-6)
