import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jplg
from jplg.core.elimination import solve

seeds = st.integers(0, 2**31)


def problem(seed, kind="plain"):
    rng = np.random.default_rng(seed)
    A, B, root = 0.7 * rng.normal(size=(4, 4)), rng.normal(size=(4, 2)), rng.normal(size=(6, 6))
    if kind == "singular R":
        root[4:] = 0
    if kind == "singular A":
        A[:, :2] = 0
    if kind == "zero Q":
        root[:4] = 0
    if kind == "one output":
        root[:4] = np.outer([1, 0, 0, 0], root[0])
    if kind == "dear inputs":
        root[4:] *= 1e3
    cost = root @ root.T
    return A, B, cost[:4, :4], cost[4:, 4:], cost[:4, 4:]


def reference(A, B, Q, R, S):
    return scipy.linalg.solve_discrete_are(A, B, Q, R, s=S)


KINDS = ["plain", "singular R", "singular A", "zero Q", "one output", "dear inputs"]


@settings(max_examples=120)
@given(seeds, st.sampled_from(KINDS))
def test_riccati_matches_scipy_in_any_units(seed, kind):
    A, B, Q, R, S = problem(seed, kind)
    expected = reference(A, B, Q, R, S)
    x, u = np.split(10 ** np.random.default_rng(seed).uniform(-8, 8, (6, 1)), [4])
    X = jplg.solve_riccati(A * x.T / x, B * u.T / x, Q * x * x.T, R * u * u.T, S * x * u.T)
    assert_allclose(X / (x * x.T), expected, atol=1e-8 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_riccati_in_float32(kind, float32):
    arguments = problem(3, kind)
    X, expected = jplg.solve_riccati(*map(np.float32, arguments)), reference(*arguments)
    assert X.dtype == jnp.float32
    assert_allclose(X, expected, atol=1e-4 * max(np.abs(expected).max(), 1))


@pytest.mark.slow
def test_riccati_has_first_and_second_derivatives():
    point, direction = problem(0, "singular R"), problem(1)

    def along(t):
        return jplg.solve_riccati(*(p + t * d for p, d in zip(point, direction, strict=True))).sum()

    def exact(t):
        return reference(*(p + t * d for p, d in zip(point, direction, strict=True))).sum()

    h = 2e-5
    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(along), (t,), (1.0,)))(0.0)
    assert_allclose(slope, (exact(h) - exact(-h)) / (2 * h), rtol=1e-5)
    assert_allclose(curvature, (exact(h) - 2 * exact(0) + exact(-h)) / h**2, rtol=1e-3)


@pytest.mark.slow
def test_an_unsolvable_equation_raises_or_leaves_its_batch_alone():
    B = jnp.array([1.0, 0.0])[:, None, None]
    with pytest.raises(ValueError, match=r"no stabilising solution.*batch index \(1,\)"):
        jplg.solve_riccati(2.0, B, 1.0, 1.0)
    value, slope = jax.jit(jax.value_and_grad(lambda a: jnp.nansum(jplg.solve_riccati(a, B, 1.0, 1.0))))(2.0)
    assert_allclose(value, 2 + 5**0.5)
    assert_allclose(slope, 2 + 4 / 5**0.5)


@settings(max_examples=25)
@given(seeds, st.sampled_from([0.0, 0.5, 0.99, 0.99999]))
def test_lyapunov_matches_scipy_in_any_units(seed, radius):
    A, _, Q, _, _ = problem(seed)
    A *= radius / np.abs(np.linalg.eigvals(A)).max()
    expected = scipy.linalg.solve_discrete_lyapunov(A, Q)
    x = 10 ** np.random.default_rng(seed).uniform(-8, 8, (4, 1))
    X = jplg.solve_lyapunov(A * x / x.T, Q * x * x.T)
    assert_allclose(X / (x * x.T), expected, atol=1e-8 * np.abs(expected).max())


@pytest.mark.slow
def test_lyapunov_has_first_and_second_derivatives():
    A, _, Q, _, _ = problem(0)

    def dense(A):
        return jnp.linalg.solve(jnp.eye(16) - jnp.kron(A, A), Q.ravel()).sum()

    hessian = jax.jit(jax.hessian(lambda A: jplg.solve_lyapunov(A, Q).sum()))(0.3 * A)
    assert_allclose(hessian, jax.jit(jax.hessian(dense))(0.3 * A), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("A", [np.eye(2), [[0.6, 0.8], [-0.8, 0.6]], [[1.5, 0], [0, 0]]])
def test_lyapunov_refuses_unstable_dynamics(A):
    with pytest.raises(ValueError, match="A has an eigenvalue on or outside"):
        jplg.solve_lyapunov(A, np.eye(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"B": np.ones(2)}, r"B must have shape \(..., 2, l\).*got \(2,\)"),
        ({"R": np.eye(2)}, r"R must have shape.*got \(2, 2\)"),
        ({"Q": [[1, 1], [0, 1]]}, "Q must be symmetric"),
        ({"A": np.full((2, 2), np.nan)}, "A must be finite"),
        ({"A": np.ones((3, 2, 2)), "R": np.ones((4, 1, 1))}, "must broadcast"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jplg.solve_riccati(**{"A": np.eye(2), "B": np.ones((2, 1)), "Q": np.eye(2), "R": 1} | change)


def test_elimination_pivots_and_broadcasts():
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(3, 5, 5)), rng.normal(size=(5, 2))
    A[:, 0, 0] = 0
    assert_allclose(solve(jnp.asarray(A), jnp.asarray(B)), np.linalg.solve(A, B), rtol=1e-10)
