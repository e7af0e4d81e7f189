"""Slow cycles after a vague or a diffuse start, whose gains are huge, against derivatives in 400 digits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import precise
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_close, random_arrays, random_data
from test_diffuse import harmonics

import jplg
from jplg._native import library

slow = pytest.mark.slow
T, N, DIFFUSE = 60, 6, np.inf
LOSSES = ("log_likelihood", "filter", "smooth")


def model_of(arrays):
    return jplg.LDS(**{"initial_cov": jplg.Diffuse()} | arrays)


def linear(matrix, x, u, noise=0):
    return matrix @ x + noise


def reported(verb, arrays, y):
    """Under the names that `precise` gives them."""
    model = model_of(arrays)
    if verb == "log_likelihood":
        return {"flat": jplg.log_likelihood(model, y)}
    if verb == "smooth":
        found = jplg.smooth(model, y)
        return {"smoothed_mean": found.mean, "smoothed_cov": found.cov}
    method = None
    if verb in ("extended", "noise inside", "unscented"):
        rest = {name: a for name, a in arrays.items() if name not in "AH"}
        f, h = (functools.partial(linear, arrays[name]) for name in "AH")
        f, h = map(jplg.NonAdditive, (f, h)) if verb == "noise inside" else (f, h)
        model, method = jplg.Nonlinear(f=f, h=h, **rest), None if verb == "unscented" else jplg.Extended()
    found = jplg.filter(model, y, method=method)
    return {"flat": found.log_likelihood, "mean": found.mean, "cov": found.cov}


def total(fields, weights):
    each = ((np.broadcast_to(weights[name], a.shape), a) for name, a in fields.items())
    return sum((jnp.where(weight != 0, a, 0) * weight).sum() for weight, a in each)


@functools.cache
def posed(prior):
    """The weights are in units of the deviations, and the directions change each array by its own size."""
    rng, states = np.random.default_rng(0), range(N if prior == DIFFUSE else 0)
    start = {} if states else {"initial_cov": prior * np.eye(N)}
    arrays = jax.tree.map(np.float32, harmonics(168, 2) | start | {"initial_mean": np.zeros(N)})
    y = np.float32(10 + 3 * np.sin(np.arange(T) / 20)[:, None] + rng.normal(size=(T, 1)))
    y[:3] = y[20] = np.nan
    along = {name: arrays[name] * np.float32(rng.uniform(0.5, 1.5, arrays[name].shape)) for name in "AHQR"}
    along["A"] *= np.float32(1e-3)
    full = {"initial_cov": np.zeros((N, N))} | arrays
    exact, weights = precise.diffuse(full, y, states), {"flat": np.array(1.0)}
    for kind, first in (("", T - 20), ("smoothed_", 0)):
        scale = (np.arange(T) >= first)[:, None] / np.sqrt(getattr(exact, f"{kind}cov").diagonal(0, 1, 2))
        weights[f"{kind}mean"] = rng.normal(size=(T, N)) * scale
        weights[f"{kind}cov"] = rng.normal(size=(T, N, N)) * scale[:, None] * scale[..., None]
    return arrays, y, jax.tree.map(np.float32, weights), along, precise.every_slope(full, y, along, states)


def check(verb, prior, dtype, tolerance, copies=1, forward=False):
    *given, slopes = posed(prior)
    arrays, y, weights, along = jax.tree.map(dtype, given)

    def loss(arrays):
        if copies == 1:
            return total(reported(verb, arrays, y), weights)
        return total(reported(verb, arrays, np.stack([y] * copies)), weights) / copies

    if forward:
        slope, still = jax.jit(functools.partial(jax.jvp, loss)), jax.tree.map(np.zeros_like, arrays)
        found = {name: slope((arrays,), (still | {name: a},))[1] for name, a in along.items()}
    else:
        gradient = jax.jit(jax.grad(loss))(arrays)
        found = {name: (np.float64(gradient[name]) * a).sum() for name, a in along.items()}
    fields = jax.eval_shape(functools.partial(reported, verb), arrays, y)
    for name, slope in found.items():
        expected = sum((slopes[name][field] * weights[field]).sum() for field in fields)
        assert slope == pytest.approx(expected, rel=tolerance, abs=tolerance), name


@pytest.mark.kernel
@pytest.mark.parametrize("verb", LOSSES)
@pytest.mark.parametrize(
    ("prior", "dtype", "tolerance"),
    [(1e10, np.float64, 1e-5), (1e7, np.float32, 1e-3), (DIFFUSE, np.float32, 1e-2)],
)
def test_on_the_kernel(verb, prior, dtype, tolerance):
    check(verb, prior, dtype, tolerance)
    check(verb, prior, dtype, tolerance, copies=19)


@slow
@pytest.mark.kernel
@pytest.mark.parametrize(("verb", "prior", "tolerance"), [("filter", DIFFUSE, 1e-2), ("smooth", 1e7, 1e-4)])
def test_forward_mode_in_float32(verb, prior, tolerance, float32):
    check(verb, prior, np.float32, tolerance, forward=True)


@pytest.mark.kernel
@pytest.mark.slow
def test_a_hessian_in_float32(float32):
    """Against differences of the kernel's float64 gradient. The second trajectory fails only in float32."""
    arrays, y = posed(1e7)[:2]

    def loss(scales, y, which=0):
        given = {name: a.astype(y.dtype) for name, a in arrays.items()}
        scaled = {name: given[name] * scale for name, scale in zip("QR", scales, strict=True)}
        return jplg.log_likelihood(model_of(given | scaled), y)[which]

    hessian, both = jax.jit(jax.hessian(loss)), np.stack([y, y + np.float32(1e8)])
    found, failed = (hessian(np.ones(2, np.float32), both, which) for which in (0, 1))
    assert found.dtype == np.float32 and np.isnan(failed).all()
    with jax.enable_x64(True):
        gradient = jax.jit(functools.partial(jax.grad(loss), y=np.float64(y[None])))
        expected = np.array([gradient(1 + step) - gradient(1 - step) for step in 1e-3 * np.eye(2)]) / 2e-3
    assert_close(found, expected, 1e-4)


@slow
@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize(("verb", "prior"), [("filter", 1e10), ("smooth", 1e8)])
def test_on_the_scan(verb, prior, forward):
    """Its smoothed covariances lose digits sooner, as the manual's page on derivatives says."""
    with jplg.using("scan"):
        check(verb, prior, np.float64, 1e-4, forward=forward)


@slow
def test_the_half_steps_of_a_nonlinear_filter():
    check("extended", 1e10, np.float64, 1e-5)
    check("extended", 1e10, np.float64, 1e-5, copies=19)


@pytest.mark.parametrize(
    ("verb", "path", "options"),
    [
        ("extended", "auto", {"copies": 130}),
        pytest.param("extended", "auto", {}, marks=slow),
        pytest.param("noise inside", "auto", {}, marks=slow),
        pytest.param("unscented", "auto", {}, marks=slow),
        pytest.param("filter", "scan", {}, marks=slow),
    ],
)
def test_the_step_in_float32(verb, path, options):
    """In covariance form these derivatives would have no digit right."""
    with jplg.using(path):
        check(verb, 1e7, np.float32, 2e-2, **options)


@functools.cache
def compiled_gradient(verb, copies):
    return jax.jit(jax.grad(lambda arrays, y: reported(verb, arrays, jnp.stack([y] * copies))["flat"][0]))


@pytest.mark.parametrize(
    ("verb", "copies"),
    [("extended", 130), pytest.param("extended", 1, marks=slow), pytest.param("unscented", 1, marks=slow)],
)
@given(
    seed=st.integers(0, 999),
    jitter=st.sampled_from([0, 1e-20, 1e-14, 1e-8]),
    R=st.sampled_from([1, 1e-8, 1e-20]),
    correlated=st.booleans(),
)
def test_tiny_variances_keep_their_derivatives_in_float32(verb, copies, seed, jitter, R, correlated):
    """States with little noise or none decay at several rates. A root alone would lose these derivatives."""
    rng = np.random.default_rng(seed)
    A = np.diag(rng.uniform(0.3, 0.9, N))
    A[-1, :-1] = rng.normal(size=N - 1)
    drive = np.eye(N)[-1] + correlated * 1e-4 * np.eye(N)[0]
    arrays = {"A": A, "H": np.ones((1, N)), "Q": np.outer(drive, drive) + jitter * np.eye(N), "R": [[R]]}
    arrays = {name: np.float32(a) for name, a in (arrays | {"initial_cov": np.eye(N)}).items()}
    arrays, y = arrays | {"initial_mean": np.zeros(N, np.float32)}, np.float32(random_data(seed, (T, 1)))
    found = compiled_gradient(verb, copies)(arrays, y)
    expected = compiled_gradient("log_likelihood", 1)(*jax.tree.map(np.float64, (arrays, y)))
    for name in "QR":
        assert_close(found[name], expected[name], 1e-3)


@slow
def test_twice_in_reverse_through_a_belief_in_float32():
    """There the derivative by a root is not that by its covariance, and must not be taken for it."""
    y = random_data(0, (4, 1))

    def loss(q, y):
        rest = {"Q": q, "R": q**2, "initial_mean": 0 * q, "initial_cov": 1 + 0 * q}
        model = jplg.Nonlinear(f=lambda x, u: q * jnp.sin(x), h=lambda x, u: x, **rest)
        method = jplg.Extended()
        belief = jplg.filter(model, y, method=method).belief
        return jplg.log_likelihood(model, y, method=method, start=belief)

    value = jax.jit(loss)
    expected = sum(weight * value(0.8 + step, y) for weight, step in ((1, -1e-4), (-2, 0), (1, 1e-4))) / 1e-8
    found = jax.jit(jax.grad(jax.grad(loss)))(np.float32(0.8), np.float32(y))
    assert float(found) == pytest.approx(float(expected), rel=1e-4)


@slow
@pytest.mark.kernel
def test_forward_mode_through_a_diffuse_belief_in_float32():
    """Its derivatives must be in the coordinates that float32 chose."""
    arrays = jax.tree.map(np.float32, harmonics(12, 2) | {"initial_mean": np.zeros(N)})
    y = np.float32(random_data(0, (20, 1)))

    def loss(scale, y):
        given = {name: a.astype(y.dtype) for name, a in arrays.items()}
        model = model_of(given | {name: given[name] * scale for name in "AQ"})
        return jplg.filter(model, y[3:], start=jplg.filter(model, y[:3]).belief).mean[-1].sum()

    expected = (loss(1 + 1e-6, np.float64(y)) - loss(1 - 1e-6, np.float64(y))) / 2e-6
    assert jax.jit(jax.jacfwd(loss))(np.float32(1), y) == pytest.approx(float(expected), rel=1e-3)


def passes(gradient, *arguments):
    before = library.calls()
    return jax.block_until_ready(gradient(*arguments)), library.calls() - before


@pytest.mark.kernel
def test_float64_is_used_only_where_it_is_needed():
    gradient = jax.jit(jax.grad(lambda arrays, y: jplg.log_likelihood(model_of(arrays), y)))
    arrays, y = posed(1e7)[:2]
    tame = random_arrays(0, N, 1)
    tame = arrays | {name: np.float32(tame[name]) for name in "AHQR"}
    assert (passes(gradient, tame, y)[1], passes(gradient, arrays, y)[1]) == (1, 2)


@pytest.mark.kernel
@pytest.mark.parametrize("verb", ["log_likelihood", "filter"])
def test_float64_keeps_what_float32_decided(verb):
    """Two states are read alike to within float32, Q is indefinite by as little, and one trajectory fails."""
    arrays, y = jax.tree.map(np.float32, harmonics(300, 2)), posed(DIFFUSE)[1]
    x = np.float32(random_data(0, (T, 1, 1)))
    H = np.concatenate([np.broadcast_to(arrays["H"], (T, 1, N)), x, x / np.float32(3)], -1)
    A, Q = np.eye(N + 2, dtype=np.float32), np.pad(arrays["Q"], (0, 2))
    A[:N, :N], Q[2, 3], Q[3, 2] = arrays["A"], Q[2, 2] * 1.00002, Q[2, 2] * 1.00002

    def gradient(A, H, Q, y):
        def loss(R):
            start = np.zeros(len(A), np.float32)
            model = jplg.LDS(A=A, H=jplg.PerStep(H), Q=Q, R=R, initial_mean=start, initial_cov=jplg.Diffuse())
            if verb == "log_likelihood":
                return jplg.log_likelihood(model, y)[0]
            found = jplg.filter(model, y)
            return found.log_likelihood[0] + found.observation_mean[0, -1, 0]

        return passes(jax.jit(jax.grad(loss)), arrays["R"])

    found, count = gradient(A, H, Q, np.stack([y, y + np.float32(1e8)]))
    assert count == (2 if verb == "log_likelihood" else 3)
    expected, _ = gradient(A[:-1, :-1], H[..., :-1], Q[:-1, :-1], y[None])
    assert found.item() == pytest.approx(expected.item(), rel=1e-2)


@pytest.mark.kernel
@pytest.mark.parametrize("separate", [False, True])
def test_a_batch_in_which_only_some_trajectories_need_float64(separate):
    """Over a long gap an unstable model's variances grow by 1e7, and so does the rounding on the way back."""
    arrays = {
        name: random_arrays(1, N, 2)[name] for name in ("A", "H", "Q", "R", "initial_mean", "initial_cov")
    }
    arrays["A"] = 0.5 * np.eye(N) + 0.75 / N
    y = random_data(0, (40, T, 2))
    y[[3, 17, 18, 39], 10:46] = np.nan
    if separate:
        arrays["R"] = arrays["R"] * np.linspace(1, 2, len(y))[:, None, None]
    arrays, y = jax.tree.map(np.float32, (arrays, y))

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(R, y):
        rest = {name: a.astype(y.dtype) for name, a in arrays.items()}
        found = jplg.smooth(model_of(rest | {"R": R}), y)
        return (found.cov[:, 46:50] ** 2).sum() + (found.mean[:, :5] ** 2).sum()

    found, count = passes(gradient, arrays["R"], y)
    assert count == 3
    for a, expected in zip(found, gradient(np.float64(arrays["R"]), np.float64(y)), strict=True):
        assert_close(a, expected, 1e-3)
