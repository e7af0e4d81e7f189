"""The transforms against their textbook forms, and what the nonlinear interface refuses."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplg

FIELDS = {"Q": np.eye(2), "R": 1, "initial_mean": [0, 0], "initial_cov": np.eye(2)}
FIELDS |= {"f": lambda x, u: x, "h": lambda x, u: jnp.sin(x[:1])}
Y = np.zeros((3, 1))


def build(**changes):
    return jplg.Nonlinear(**FIELDS | changes)


def bent(x):
    return jnp.stack([x @ x, jnp.sin(x[0]) * x[1]])


def textbook(mean, cov, alpha, beta, kappa):
    n = len(mean)
    reach = alpha**2 * (n + kappa)
    steps = np.sqrt(reach) * np.linalg.cholesky(cov).T
    steps = np.concatenate([np.zeros((1, n)), steps, -steps])
    weights = np.array([1 - n / reach] + [0.5 / reach] * 2 * n)
    points = mean + steps
    values = np.c_[(points**2).sum(1), np.sin(points[:, 0]) * points[:, 1]]
    average = weights @ values
    weights[0] += 1 - alpha**2 + beta
    centred = values - average
    return average, centred.T * weights @ centred, steps.T * weights @ centred


@pytest.mark.parametrize("setting", [(0.01, 2, 0), (1, 0, -1), (3**0.5, 2, 1)])
@settings(max_examples=10)
@given(seed=st.integers(0, 1000))
def test_unscented_is_the_textbooks(setting, seed):
    rng = np.random.default_rng(seed)
    mean, cov = rng.normal(size=4), oracle.random_cov(rng, 4)
    found = jplg.moments(bent, mean, cov, method=jplg.Unscented(*setting))
    wanted = textbook(mean, cov, *setting)
    fails = np.linalg.eigvalsh(wanted[1])[0] < 0
    for a, b in zip((found.mean, found.cov, found.cross_cov), wanted, strict=True):
        np.testing.assert_allclose(a, b * np.nan if fails else b, 1e-7, 1e-7)
    assert found.status == (jplg.Status.INDEFINITE if fails else 0)


def test_a_negative_variance_is_flagged():
    found = jplg.moments(bent, np.zeros(4), np.eye(4), method=jplg.Unscented(1, 0, -1))
    assert np.isnan(found.cov).all() and found.status == jplg.Status.INDEFINITE


def test_monte_carlo_moments_with_a_singular_covariance():
    method = jplg.Particles(100_000, jax.random.key(0))
    found = jplg.moments(lambda x: x[0] * x[1], [[1, 1], [0, 0]], np.ones((2, 2)), method=method)
    np.testing.assert_allclose(np.c_[found.mean, found.cov[:, 0]], [[2, 6], [1, 2]], 0.03)


def test_float32(float32):
    found = jplg.moments(lambda x: x, [1.5, -1.5], 0.01 * np.eye(2))
    assert found.cov.dtype == np.float32
    np.testing.assert_allclose(found.cov, 0.01 * np.eye(2), atol=1e-7)
    narrow = jplg.Unscented(1e-3, 2, 0)
    assert jplg.moments(lambda x: x, 1.5, 0.01, method=narrow).cov == pytest.approx(0.01)
    with pytest.raises(ValueError, match=r"alpha=0\.001 .* float32"):
        jplg.moments(lambda x: x, np.float32(1.5), np.float32(0.01), method=narrow)


class Network(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, x, u):
        return self.mlp(x)


def test_functions_read_back_and_pass_through_plain_jit():
    network = Network(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)))
    model = build(f=network)
    assert model.h is FIELDS["h"] and eqx.tree_equal(model.f, network) and model.dim == 2
    assert len(jax.tree.leaves(model)) == 8 and "Network" in repr(model)
    gradient = jax.jit(jax.grad(lambda model: model.f(jnp.ones(2), None).sum()))(model)
    np.testing.assert_array_equal(gradient.f.mlp.layers[-1].bias, 1)
    changed = eqx.tree_at(lambda m: m.f.mlp.layers[0].bias, model, jnp.zeros(3))
    assert not changed.f.mlp.layers[0].bias.any()


def test_a_second_call_is_not_traced_again():
    calls = []
    model = build(f=lambda x, u: calls.append(1) or x)
    jplg.predict(model, jplg.initial_belief(model), method=jplg.Extended())
    traces = len(calls)
    jplg.predict(model, jplg.initial_belief(model), method=jplg.Extended())
    assert len(calls) == traces


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: build(f=lambda x: x), TypeError, r"f must be a function f\(x, u\)"),
        (lambda: build(h=np.eye(2)), TypeError, "h must be a function"),
        (lambda: build(R=None), TypeError, "h and R go together"),
        (lambda: build(Q=np.eye(3)), ValueError, r"Q must have shape \(..., 2, 2\)"),
        (lambda: build(R=-1), ValueError, "R must be positive semidefinite"),
        (lambda: build(state_angles=[2]), ValueError, "state_angles must be indices below 2"),
        (lambda: jplg.filter(build(initial_cov=jplg.Diffuse()), Y), ValueError, "Only method=Laplace"),
        (lambda: jplg.filter(build(f=lambda x, u: x[:1]), Y), ValueError, r"f must return shape \(2,\)"),
        (lambda: jplg.filter(build(h=lambda x, u: x), Y), ValueError, r"h must return shape \(1,\)"),
        (lambda: jplg.filter(build(f=lambda x, u: x + u), Y), TypeError, "jplg was calling f"),
        (lambda: jplg.filter(build(h=None, R=None), Y), TypeError, "must have h and R"),
        (lambda: jplg.filter(build(Q=jplg.PerStep([np.eye(2)] * 2)), Y), ValueError, "must have 3 steps"),
        (lambda: jplg.filter(build(), Y, method="ukf"), TypeError, "method must be"),
        (lambda: jplg.filter(build(), Y, method=jplg.Extended), TypeError, "Call it"),
        (lambda: jplg.filter(build(), Y, method=jplg.MomentMatching()), TypeError, "h has no method"),
        (lambda: jplg.filter(build(), Y, method=jplg.Unscented(kappa=-2)), ValueError, "kappa"),
        (lambda: jplg.filter(build(), Y, method=jplg.Gated(sizes=2)), ValueError, "sizes"),
        (
            lambda: jplg.moments(bent, np.ones(30), np.eye(30), method=jplg.GaussHermite(5)),
            ValueError,
            "grid",
        ),
        (lambda: jplg.moments(FIELDS["f"], 0, 1), TypeError, r"function\(x\)"),
        (lambda: jplg.Particles(10, 0), TypeError, "key must be"),
        (lambda: jplg.Iterated(jplg.Particles(10, jax.random.key(0))), TypeError, "Gaussian method"),
        (lambda: jplg.by_step([0, 7], [1, 2], 3), ValueError, "step must hold"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
