"""The kernel's gradients of what `filter`, `forecast` and `smooth` report, against a complex step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import test_native as native
import test_paths as paths
from oracle import assert_close, random_arrays, random_data

import jplg

pytestmark = pytest.mark.kernel
slow = pytest.mark.slow
FIELDS = {
    "filter": ("mean", "cov", "predicted_mean", "predicted_cov", "observation_mean", "observation_cov"),
    "smooth": ("mean", "cov", "lag_one_cov", "observation_mean", "observation_cov", "log_likelihood"),
    "forecast": ("mean", "cov"),
}


def weighted(fields):
    return sum((a * random_data(k, a.shape)).sum() for k, a in enumerate(fields))


def loss(verb, model, y, u, k):
    """On one trajectory of a batch."""
    found = (
        jplg.forecast(model, y[:, :-2], u, steps=2)
        if verb == "forecast"
        else getattr(jplg, verb)(model, y, u)
    )
    return weighted(getattr(found, name)[k] for name in FIELDS[verb])


def dense_loss(verb, arrays, y, u):
    if verb == "smooth":
        return weighted(getattr(oracle.posterior(arrays, y, u), name) for name in FIELDS[verb])
    if verb == "forecast":
        found = oracle.posterior(arrays, np.where(np.arange(len(y))[:, None] < len(y) - 2, y, np.nan), u)
        return weighted([found.observation_mean[-2:], found.observation_cov[-2:]])
    now, before = (oracle.filtered(arrays, y, u, delay=delay) for delay in (0, 1))
    return weighted(
        [now.mean, now.cov, before.mean, before.cov, before.observation_mean, before.observation_cov]
    )


def without_loops(function, *arguments):
    """Its value, having checked that no scan ran."""
    lowered = jax.jit(function).lower(*arguments)
    assert "stablehlo.while" not in lowered.as_text()
    return lowered.compile()(*arguments)


@pytest.mark.parametrize("verb", FIELDS)
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("correlated", "separate"),
        ("singular", "shared"),
        ("varying", "alone"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("scalar", "shared"),
                ("wide", "separate"),
                ("seasonal", "alone"),
                ("middling", "shared"),
            ]
        ),
    ],
)
def test_every_array(verb, name, layout):
    each, model, y, u = native.problem(name, layout, np.float64)
    k = len(y) // 2
    if layout == "shared":  # Known gaps, which all trajectories have alike, let them share covariances.
        y[-1] = y[0]
        by_model, by_u = without_loops(jax.grad(lambda a, u: loss(verb, a, y, u, k), (0, 1)), model, u)
        by_y = None
    else:
        by_model, by_y, by_u = without_loops(
            jax.grad(functools.partial(loss, verb, k=k), (0, 1, 2)), model, y, u
        )
    arrays = each[k if layout == "separate" else 0]
    point = arrays | {"y": y[k], "u": None if u is None else u[k]}
    found = {field: jplg.models.markers.values(getattr(by_model, field)) for field in arrays}
    found = {field: a[k] if layout == "separate" else a for field, a in found.items()}
    for field, by in (
        found | {field: a[k] for field, a in (("y", by_y), ("u", by_u)) if a is not None}
    ).items():
        direction = random_data(0, by.shape)
        direction = direction + direction.mT if field in native.COVARIANCES else direction
        moved = point | {field: jax.tree.map(lambda a, d=direction: np.asarray(a) + 1e-30j * d, point[field])}
        assert_close(
            (by * direction).sum(), dense_loss(verb, moved, moved["y"], moved["u"]).imag * 1e30, 1e-7
        )


@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_many_sensors_with_variances_for_each_reading(verb):
    arrays, y = random_arrays(0, 2, 19), random_data(0, (4, 19), 0.2)
    variances, direction = np.exp(random_data(1, y.shape)), random_data(2, y.shape)

    def total(variances):
        found = getattr(jplg, verb)(jplg.LDS(**arrays | {"R": jplg.Diagonal(jplg.PerStep(variances))}), y)
        return weighted([found.mean, found.cov])

    R = jax.tree.map(
        lambda a: np.asarray(a) * (variances + 1e-30j * direction)[..., None],
        jplg.PerStep(np.tile(np.eye(19), (4, 1, 1))),
    )
    expected = (oracle.filtered if verb == "filter" else oracle.posterior)(arrays | {"R": R}, y)
    found = (without_loops(jax.grad(total), variances) * direction).sum()
    assert_close(found, weighted([expected.mean, expected.cov]).imag * 1e30, 1e-8)


def in_deviations(verb, arrays, y, scale):
    found = getattr(jplg, verb)(jplg.LDS(**arrays), y)
    return weighted([found.mean / scale, found.cov / (scale[..., None] * scale[..., None, :])])


@slow
@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_nasty_models_in_both_modes_and_precisions(verb):
    """Forward mode runs on the scan, so the two are independent. Each slope is by a relative change."""
    function = functools.partial(in_deviations, verb)
    backward = jax.jit(jax.grad(function))
    forward = jax.jit(
        lambda arrays, direction, *rest: jax.jvp(lambda a: function(a, *rest), (arrays,), (direction,))[1]
    )
    for seed in range(2 * len(paths.KINDS)):
        narrow, y, *_ = paths.drawn(seed, paths.SHORT)
        arrays, y = jax.tree.map(lambda a: a.astype(float), (narrow, y))
        scale = np.sqrt(np.asarray(jplg.filter(jplg.LDS(**arrays), y).variance))
        scale = np.where(scale > 1e-9, scale, 1.0)  # The others are known exactly.
        found = backward(arrays, y, scale)
        with jax.numpy_dtype_promotion("standard"):
            rough = backward(narrow, y.astype(np.float32), scale.astype(np.float32))
        for name, array in arrays.items():
            direction = jax.tree.map(np.zeros_like, arrays) | {name: array}
            expected, size = forward(arrays, direction, y, scale), 1 + np.abs(found[name] * array).sum()
            assert abs((found[name] * array).sum() - expected) <= 1e-6 * size, (seed, name)
            assert abs((np.float64(rough[name]) * array).sum() - expected) <= 5e-2 * size, (seed, name)


@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_a_failure_and_the_callers_vmap(verb):
    arrays, y = random_arrays(0), random_data(0, (9, 5, 2), 0.2)
    y[3, 2] = 1e200

    def total(A, y, kept):
        return jnp.where(
            kept[..., None, None], getattr(jplg, verb)(jplg.LDS(**arrays | {"A": A}), y).mean, 0
        ).sum()

    healthy, gradient = np.arange(9) != 3, jax.jit(jax.grad(total))
    each = jax.jit(jax.vmap(jax.grad(total), (None, 0, 0)))(arrays["A"], y, np.ones(9, bool))
    assert np.isnan(each).all((1, 2)).tolist() == (~healthy).tolist()
    assert np.isnan(gradient(arrays["A"], y, np.ones(9, bool))).all()
    assert_close(gradient(arrays["A"], y, healthy), each[healthy].sum(0))


@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_a_record_too_long_to_keep_whole(verb):
    arrays, y = random_arrays(0, 24, 1), random_data(0, (6000, 1), 0.1)
    direction = random_data(1, (24, 24)) / 24

    def total(A):
        return (getattr(jplg, verb)(jplg.LDS(**arrays | {"A": A}), y).mean ** 2).mean()

    found = (without_loops(jax.grad(total), arrays["A"]) * direction).sum()
    assert_close(found, native.by_differences(total, arrays["A"], direction), 1e-7)
