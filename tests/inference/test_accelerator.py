"""What a GPU or TPU runs, forced on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg
from jplg._jax import loops
from jplg._jax.entrywise import entrywise, join, split
from jplg._jax.tracing import traced
from jplg.inference.backends import choose

slow = pytest.mark.slow
COVARIANCES = ("Q", "R", "initial_cov")


@pytest.fixture
def layout(request, monkeypatch):
    """Forces a form, and afterwards asserts that it ran and that the other did not."""
    ran = set()

    def watch(owner, name, form):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: ran.add(form) or function(*a, **k))

    watch(loops.Loop, "_by_entries", "entries")
    watch(jnp.linalg, "qr", "matrices")
    if request.param == "matrices":
        monkeypatch.setattr(loops, "MOST_ENTRIES", 0)
        monkeypatch.setattr(choose, "_FEW_ROWS", 0)
    jax.clear_caches()
    with jplg.using("accelerator"):
        yield request.param
    jax.clear_caches()
    assert request.param in ran and (request.param == "entries" or "entries" not in ran)


def in_layouts(*names):
    return pytest.mark.parametrize("layout", names, indirect=True)


def assert_same_trees(found, expected, tolerance=1e-9):
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=str(path))


def as_the_scan(function, *arguments):
    found = function(*arguments)
    with jplg.using("scan"):
        assert_same_trees(found, function(*arguments))


def assert_gradient(gradient, arrays, log_likelihood, tolerance=1e-8):
    """Along a random direction in each array, by a complex step."""
    for name, array in arrays.items():
        direction = np.random.default_rng(0).normal(size=array.shape)
        direction = direction + direction.T if name in COVARIANCES else direction
        expected = log_likelihood(arrays | {name: array + 1e-30j * direction}).imag * 1e30
        assert_close((gradient[name] * direction).sum(), expected, tolerance)


def test_entries_compute_what_whole_arrays_do():
    def function(a, x):
        moved = jnp.pad(x, 1)[::2].at[0].add(jnp.arctan2(*x[:2])) + jnp.sort(x)[jnp.array([2, 0, 1])]
        first, second = jnp.unstack(jnp.einsum("ij,kj,j->ik", a, a, x[:3]))
        return jnp.where(x[:3] > 0, jnp.sin(moved), 0) @ a.T + first.max() * jax.nn.relu(second), jnp.eye(2)

    a, x = random_data(0, (2, 3)), random_data(1, (3, 5))
    entries = split(jnp.asarray(a)[..., None]), split(jnp.asarray(x))
    found = jax.tree.map(join, entrywise(traced(function, a, x[:, 0])[0], *entries))
    assert_close(found[0], jax.vmap(function, (None, 1), 1)(a, x)[0])
    assert_close(found[1][..., 0], np.eye(2))


@pytest.mark.slow
@in_layouts("entries")
def test_likelihood_and_gradient_beside_a_failed_trajectory(layout):
    arrays, u = random_arrays(0, 2, 2, 1, correlated=True, offsets=True), random_data(1, (5, 1))
    y = random_data(0, (3, 5, 2), 0.3)
    y[0, 2], y[1, 4] = 1e200, np.nan

    def total(arrays):
        values = jplg.log_likelihood(jplg.LDS(**arrays), y, u)
        return jnp.where(jnp.isfinite(values), values, 0).sum(), values

    def dense(arrays):
        return sum(oracle.posterior(arrays, series, u).log_likelihood for series in y[1:])

    (value, values), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(arrays)
    assert values[0] == -np.inf
    assert_close(value, dense(arrays))
    assert_gradient(gradient, arrays, dense)


@slow
@in_layouts("entries")
def test_a_long_series_beside_a_failed_one(layout):
    y = random_data(0, (3, 2100, 1))
    y[1, 700] = np.inf

    def total(A, y):
        values = jplg.log_likelihood(jplg.LDS(A=A, H=1, Q=1, R=1, initial_mean=0, initial_cov=1), y)
        return values.sum(where=jnp.isfinite(values))

    found = jax.jit(jax.value_and_grad(total))(0.8, y)
    with jplg.using("native"):
        assert_same_trees(found, jax.value_and_grad(total)(0.8, y[::2]))


@slow
@in_layouts("entries")
def test_filter_and_smoother_of_a_ragged_list(layout):
    arrays = random_arrays(0, 2, 2, correlated=True)
    y = [random_data(length, (length, 2), 0.3) for length in (8, 5)]
    filtered, smoothed = (verb(jplg.LDS(**arrays), y) for verb in (jplg.filter, jplg.smooth))
    ahead = oracle.filtered(arrays, np.vstack([y[1], np.zeros(2)]), delay=1)
    for result, expected in (
        (filtered, oracle.filtered(arrays, y[1])),
        (smoothed, oracle.posterior(arrays, y[1])),
    ):
        assert_close(result.mean[1, :5], expected.mean)
        assert_close(result.cov[1, :5], expected.cov)
    assert_close(smoothed.lag_one_cov[1, :4], expected.lag_one_cov)
    assert_close(smoothed.observation_cov[1, :5], expected.observation_cov)
    assert_close(filtered.observation_cov[1, :5], ahead.observation_cov[:5])
    assert_close(filtered.belief.cov[1], ahead.cov[5])


@slow
@in_layouts("matrices")
def test_a_shared_model_with_or_without_gaps(layout):
    arrays = random_arrays(0, 2, 2)
    run = jax.jit(jax.grad(lambda arrays, y: jplg.log_likelihood(jplg.LDS(**arrays), y) @ np.arange(3.0)))
    for y in (random_data(0, (3, 4, 2), gaps) for gaps in (0, 0.3)):
        dense = [functools.partial(oracle.posterior, y=series) for series in y]
        assert_gradient(
            run(arrays, y), arrays, lambda a, d=dense: d[1](a).log_likelihood + 2 * d[2](a).log_likelihood
        )
    y = random_data(0, (3, 4, 2))
    result = jplg.smooth(jplg.LDS(**arrays), y)
    assert len(result._cov) == 1
    assert_close(result.mean[2], oracle.posterior(arrays, y[2]).mean)


def bent(theta, start=1.0):
    return jplg.Nonlinear(
        f=lambda x, u: jnp.array([x[0] + theta[0] * jnp.sin(x[1]), 0.9 * x[1] + u[0]]),
        h=lambda x, u: x[0] * x[1] + theta[1] * x[0],
        Q=jnp.diag(theta[2:4]),
        R=theta[4],
        initial_mean=jnp.array([0.3, theta[0]]),
        initial_cov=start * jnp.eye(2) + theta[2] * np.array([[1, 0.5], [0.5, 1]]),
    )


@slow
@in_layouts("entries")
@pytest.mark.parametrize("method", [jplg.Extended(), jplg.Unscented()], ids=["extended", "unscented"])
def test_nonlinear_gradients_are_the_scans(layout, method):
    y, u = random_data(0, (2, 4, 1), 0.2), random_data(1, (4, 1))

    @jax.jit
    @jax.value_and_grad
    def run(theta, start):
        return jplg.log_likelihood(bent(theta, start), y, u, method=method).sum()

    as_the_scan(run, np.array([0.4, 0.7, 0.2, 0.1, 0.5]), 1.0)
    as_the_scan(run, np.array([0.4, 0.7, 0.0, 0.1, 0.5]), 0.0)


@slow
@in_layouts("matrices")
@pytest.mark.parametrize("kind", ["cubature", "LDS", "PLG"])
def test_whole_results_are_the_scans(layout, kind):
    y, u = random_data(0, (2, 4, 1), 0.2), random_data(1, (4, 1))
    model, method = jplg.LDS(**random_arrays(0, 2, 1, 1)), None
    if kind == "cubature":
        model, method = bent(np.array([0.4, 0.7, 0.2, 0.1, 0.5])), jplg.Cubature()

    @jax.jit
    def run(model):
        filtered = jplg.filter(model, y, u, method=method)
        if kind == "PLG":
            return filtered
        belief, score = jplg.update(model, filtered.belief, y[:, 0], u[0], method=method)
        smoothed = jplg.smooth(model, y, u, method=method) if method else None
        return filtered, smoothed, belief, score, jplg.predict(model, belief, u[0], method=method)

    as_the_scan(run, jplg.PLG.from_lds(model) if kind == "PLG" else model)


@slow
@in_layouts("entries")
def test_a_hessian_and_the_smoothers_gradient(layout):
    arrays, y = random_arrays(0, 1, 1), random_data(0, (3, 1))

    def model(scale):
        return arrays | {"Q": scale * arrays["Q"]}

    def slope(scale, name):
        return getattr(oracle.posterior(model(scale + 1e-30j), y), name).imag.sum() * 1e30

    curvature = jax.jit(jax.hessian(lambda s: jplg.log_likelihood(jplg.LDS(**model(s)), y)))(1.0)
    assert_close(
        curvature, (slope(1 + 1e-5, "log_likelihood") - slope(1 - 1e-5, "log_likelihood")) / 2e-5, 1e-7
    )
    found = jax.jit(jax.grad(lambda s: jplg.smooth(jplg.LDS(**model(s)), y).mean.sum()))(1.0)
    assert_close(found, slope(1.0, "mean"))


@slow
@in_layouts("entries")
def test_a_diffuse_start_a_forecast_and_their_gradient(layout):
    arrays, y = random_arrays(0, 2, 1) | {"initial_cov": jplg.Diffuse()}, random_data(0, (2, 5, 1), 0.2)

    @jax.jit
    @jax.value_and_grad
    def run(A):
        found = jplg.forecast(jplg.LDS(**arrays | {"A": A}), y, steps=2)
        return found.mean.sum() + found.cov.sum()

    as_the_scan(run, arrays["A"])


@slow
@in_layouts("entries")
def test_a_rotation(layout):
    model = jplg.Nonlinear(
        f=lambda q, u: q,
        h=lambda q, u: q[1] * q[2] + q[0] * q[3],
        Q=0.01 * np.eye(3),
        R=0.1,
        initial_mean=[0.5, 0.5, -0.5, 0.5],
        initial_cov=0.1 * np.eye(3),
        state_rotations=[0],
    )
    y = 0.3 * random_data(0, (2, 4, 1), 0.2)
    as_the_scan(jax.jit(lambda: jplg.filter(model, y, method=jplg.Extended()).mean))
