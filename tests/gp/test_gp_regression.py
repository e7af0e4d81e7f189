import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gp_reference import SETTINGS, X, Y, kernel, predict, small_gp
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import jplg

POINTS = np.array([[0.2, -0.1], [1.0, -1.0], [3.0, 2.0], [50.0, 0.0]])


def dense_evidence(gp):
    covs = [
        kernel(gp, a, gp.x, gp.x) + v * np.eye(len(gp.x)) for a, v in enumerate(np.asarray(gp.noise_variance))
    ]
    return sum(
        multivariate_normal(cov=cov).logpdf(y) for cov, y in zip(covs, np.asarray(gp.y).T, strict=True)
    )


def wavy(count, noise=0.1):
    rng = np.random.default_rng(0)
    x = rng.uniform(-10, 10, count)
    return x, 5 * np.sin(2 * x) + noise * rng.normal(size=count)


@pytest.mark.parametrize("mean", [None, lambda z: np.array([[1.0, 2], [0, -1]]) @ z + 3])
def test_predictions_match_the_textbook(mean):
    gp = small_gp(mean=mean)
    expected_mean, expected_variance = predict(gp, POINTS)
    assert gp.mean is mean
    assert_allclose(gp(POINTS), expected_mean, atol=1e-12)
    assert_allclose(gp.variance(POINTS), expected_variance, atol=1e-12)
    assert_allclose(gp(POINTS[0, :1], POINTS[0, 1:]), expected_mean[0], atol=1e-12)
    assert_allclose(gp.noise_cov(POINTS[0]), np.diag(expected_variance[0]), atol=1e-12)


def test_evidence_and_its_gradient():
    gp = small_gp()
    assert_allclose(gp.log_evidence(), dense_evidence(gp), rtol=1e-12)
    gradient = jax.jit(jax.grad(jplg.GP.log_evidence))(gp)
    for name, value in SETTINGS.items():
        step = 1e-6 * np.random.default_rng(0).normal(size=value.shape)
        up, down = (dense_evidence(small_gp(**{name: value + s})) for s in (step, -step))
        assert_allclose((getattr(gradient, name) * step).sum(), (up - down) / 2, rtol=1e-6)


def test_it_follows_its_leaves():
    gp = small_gp()
    gp(POINTS)
    changed = eqx.tree_at(lambda gp: (gp.lengthscales, gp.y), gp, (2 * gp.lengthscales, -gp.y))
    assert_allclose(changed(POINTS), predict(changed, POINTS)[0], atol=1e-12)
    with pytest.raises(ValueError, match="signal_variance contains -1"):
        eqx.tree_at(lambda gp: gp.signal_variance, gp, -gp.signal_variance)(POINTS)


@pytest.mark.slow
def test_a_network_as_the_mean_passes_plain_jit_and_grad():
    gp = small_gp(mean=eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)))
    gradient = jax.jit(jax.grad(lambda gp: gp(POINTS[-1]).sum()))(gp)
    assert_allclose(gradient.mean.layers[-1].bias, 1)  # far from the data only the prior is left


@pytest.mark.parametrize("inducing", [None, X])
def test_a_missing_target_is_left_out(inducing):
    y = Y.copy()
    y[1, 0] = np.nan
    gp = small_gp(y=y, inducing=inducing)
    without = predict(small_gp(x=X[[0, 2, 3]], y=Y[[0, 2, 3]]), POINTS)
    for got, short, full in zip(
        (gp(POINTS), gp.variance(POINTS)), without, predict(small_gp(), POINTS), strict=True
    ):
        assert_allclose(got, np.c_[short[:, 0], full[:, 1]], atol=1e-6)
    gradient = jax.jit(jax.grad(lambda gp: gp.log_evidence() + gp(POINTS).sum()))(gp)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_sparse_form_matches_the_dense_variational_formulas():
    z = np.array([[0.0, 0.0], [1.0, 0.3], [-0.5, -0.5]])
    gp, bound = small_gp(inducing=z), 0
    for a, noise in enumerate(SETTINGS["noise_variance"]):
        kzz, kzx, kzp = (kernel(gp, a, z, other) for other in (z, X, POINTS))
        inner, low_rank = kzz + kzx @ kzx.T / noise, kzx.T @ np.linalg.solve(kzz, kzx)
        variance = gp.signal_variance[a] - np.diag(kzp.T @ (np.linalg.inv(kzz) - np.linalg.inv(inner)) @ kzp)
        assert_allclose(gp(POINTS)[:, a], kzp.T @ np.linalg.solve(inner, kzx @ Y[:, a]) / noise, atol=1e-6)
        assert_allclose(gp.variance(POINTS)[:, a], variance, atol=1e-6)
        bound += multivariate_normal(cov=low_rank + noise * np.eye(4)).logpdf(Y[:, a])
        bound -= np.trace(kernel(gp, a, X, X) - low_rank) / (2 * noise)
    assert_allclose(gp.log_evidence(), bound, rtol=1e-6)
    assert bound < small_gp().log_evidence()


@pytest.mark.slow
def test_fit_reaches_the_optimum_in_any_units():
    x, y = wavy(100)
    gp = jplg.GP.fit(x, y)

    def loss(logs):
        length, signal, noise = np.exp(logs)
        cov = signal * np.exp(-(((x[:, None] - x) / length) ** 2) / 2) + noise * np.eye(100)
        return (y @ np.linalg.solve(cov, y) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2

    assert_allclose(gp.log_evidence(), -minimize(loss, np.log([1, 25, 0.01])).fun, atol=1e-3)
    scaled = jplg.GP.fit(1e6 + 1e3 * x, 1e-8 * y)
    assert_allclose(scaled.lengthscales, 1e3 * gp.lengthscales, rtol=1e-3)
    assert_allclose(scaled.noise_variance, 1e-16 * gp.noise_variance, rtol=1e-3)


@pytest.mark.parametrize("x64", [True, False])
def test_fit_is_safe_with_repeated_points_and_no_noise(x64):
    x = np.repeat(np.linspace(-3, 3, 20), 5)
    with jax.enable_x64(x64):
        gp = jplg.GP.fit(x, np.c_[np.sin(x), np.zeros(100), np.full(100, 7.0)])
        assert gp([0.4]).dtype == (jnp.float64 if x64 else jnp.float32)
        assert_allclose(gp([0.4]), [np.sin(0.4), 0, 7], atol=2e-3)
        assert (np.asarray(gp.variance([0.4])) < 1e-3).all()


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_sparse_fit_on_thousands_of_points(x64):
    grid = np.linspace(-9.5, 9.5, 50)[:, None]
    with jax.enable_x64(x64):
        gp = jplg.GP.fit(*wavy(3000), inducing=60)
        assert gp.inducing.shape == (60, 1)
        assert_allclose(gp(grid), 5 * np.sin(2 * grid), atol=0.05)
        assert_allclose(np.sqrt(gp.noise_variance), 0.1, rtol=0.1)


def test_lists_integers_and_tables_are_read_like_arrays():
    options = dict(lengthscales=1, signal_variance=2, noise_variance=[0.1])
    clean = jplg.GP(x=jnp.array([[0.0], [1], [3]]), y=jnp.array([[1.0], [0], [2]]), **options)
    untidy = jplg.GP(x=pd.DataFrame({"t": [3, 0, 1]}), y=[2, 1, 0], **options)
    assert_allclose(untidy([2]), clean([2.0]), rtol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(y=Y[:3]), r"y has shape \(3, 2\)"),
        (dict(x=np.where(X == 1, np.nan, X)), "x contains nan"),
        (dict(y=np.where(Y == 1, np.inf, Y)), "y contains inf"),
        (dict(x=np.zeros((0, 2))), "x has shape"),
        (dict(lengthscales=[1, 2, 3]), r"lengthscales has shape \(3,\)"),
        (dict(lengthscales=0), "lengthscales contains 0"),
        (dict(noise_variance=-1), "noise_variance contains -1"),
        (dict(inducing=np.zeros((2, 3))), "inducing has shape"),
        (dict(mean=lambda z: z[:1]), "mean returns shape"),
        (dict(mean=jnp.log), "mean is not finite"),
        (dict(x=np.zeros((4, 2)), noise_variance=0), "too small to factor"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        small_gp(**changes)(POINTS)


def test_a_point_of_the_wrong_size_is_named():
    with pytest.raises(ValueError, match="takes 2 numbers"):
        small_gp()([1.0, 2.0], [3.0])
