import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jplg import control
from jplg.control.pilco.policies import ScaledNetwork

CENTRES, WEIGHTS = np.array([[0.0, 1], [1, -1], [-0.5, 0]]), np.array([[1.0, -2, 0.5], [0.3, 1, 1]])
LENGTHS, TARGET, SINGULAR = np.array([1.0, 2]), np.array([0.5, -1]), np.array([[4.0, 2], [2, 1]])


def bumps(x):
    return np.exp(-(((x[:, None] - CENTRES) / LENGTHS) ** 2).sum(axis=-1) / 2) @ WEIGHTS.T


def distance(x):
    return ((x - TARGET) @ [[2], [1]]) ** 2


# Each part beside its formula, for rows of points.
PARTS = {
    "angles": (
        lambda: control.AngleFeatures([0]),
        lambda x: np.c_[x[:, 1], np.sin(x[:, 0]), np.cos(x[:, 0])],
    ),
    "two angles": (lambda: control.AngleFeatures([0, 1]), lambda x: np.c_[np.sin(x), np.cos(x)]),
    "squash": (lambda: control.Squash([10, 2]), lambda x: [10, 2] * (9 * np.sin(x) + np.sin(3 * x)) / 8),
    "linear": (lambda: control.LinearPolicy(CENTRES, [1, 2, 3]), lambda x: x @ CENTRES.T + [1, 2, 3]),
    "rbf": (lambda: control.RBFPolicy(CENTRES, WEIGHTS, LENGTHS), bumps),
    "network": (
        lambda: ScaledNetwork(
            *map(jnp.array, (TARGET, 2 * LENGTHS, CENTRES, WEIGHTS, np.log(LENGTHS), SINGULAR))
        ),
        lambda x: bumps(z := (x - TARGET) / (2 * LENGTHS)) + z @ SINGULAR.T,
    ),
    "quadratic": (lambda: control.QuadraticCost(TARGET, SINGULAR), distance),
    "saturating": (lambda: control.SaturatingCost(TARGET, SINGULAR), lambda x: 1 - np.exp(-distance(x) / 2)),
    "chain": (
        lambda: control.Chain(control.LinearPolicy([[1, 0.5]]), control.AngleFeatures([0])),
        lambda x: np.c_[np.sin(x @ [1, 0.5]), np.cos(x @ [1, 0.5])],
    ),
}
NODES, MASSES = np.polynomial.hermite_e.hermegauss(80)
GRID = np.array(list(itertools.product(NODES, repeat=2)))
GRID_MASSES = np.outer(MASSES, MASSES).ravel() / MASSES.sum() ** 2


@jax.jit
def evaluate(part, mean, cov):
    return part(mean), part.moments(mean, cov)


@pytest.mark.parametrize("name", PARTS)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**31), rank=st.integers(0, 2))
def test_values_and_moments_match_quadrature(name, seed, rank):
    build, formula = PARTS[name]
    rng = np.random.default_rng(seed)
    mean, root = rng.normal(size=2), rng.uniform(-0.3, 0.3, (2, 2)) * (np.arange(2) < rank)
    value, moments = evaluate(build(), mean, root @ root.T)
    offsets = GRID @ root.T
    values = formula(mean + offsets)
    centred = values - GRID_MASSES @ values
    assert_allclose(value, formula(mean[None])[0], atol=1e-12)
    assert_allclose(moments.mean, GRID_MASSES @ values, atol=1e-10)
    assert_allclose(moments.cov, centred.T * GRID_MASSES @ centred, atol=1e-10)
    assert_allclose(moments.cross_cov, offsets.T * GRID_MASSES @ centred, atol=1e-10)


def test_a_wholly_unknown_angle_is_uniform_on_the_circle():
    moments = evaluate(control.AngleFeatures([0]), np.zeros(2), 1e6 * np.eye(2))[1]
    assert_allclose(moments.cov[1:, 1:], np.eye(2) / 2, atol=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: control.AngleFeatures([1, 1]), "angles is"),
        (lambda: control.AngleFeatures([2])([0.0, 1.0]), "x has only 2 entries"),
        (lambda: control.Squash(-1), "limit is -1"),
        (lambda: control.Squash([1, 2])([0.0]), "takes 2 numbers"),
        (lambda: control.LinearPolicy([1, 2]), r"weights must have shape \(l, d\), got \(2,\)"),
        (lambda: control.RBFPolicy(CENTRES, WEIGHTS.T, LENGTHS), "weights must have shape"),
        (lambda: control.RBFPolicy(CENTRES, WEIGHTS, [0, 1]), "lengthscales is"),
        (lambda: control.QuadraticCost(TARGET, -SINGULAR), "weight must be positive semidefinite"),
        (lambda: control.SaturatingCost([np.nan, 0], SINGULAR), "target must be finite"),
        (lambda: control.Chain(jnp.sin).moments(TARGET, SINGULAR), "no `moments` method"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
