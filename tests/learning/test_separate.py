"""`pooled=False` on `refine` and `maximize_likelihood`."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jplg
from jplg.core.lbfgs import Limits
from jplg.core.optimize import descend
from jplg.learning.problems import of_records
from jplg.learning.records import Records

NILE = jplg.datasets.nile().y
SERIES = [NILE, 1e-3 * NILE[::-1], np.full((20, 1), 5.0), NILE[:2], np.r_[NILE[:30], [[np.inf]]]]
VARIANCES = np.array([[1469.18, 15098.52], [1469.18e-6, 15098.52e-6]])


def level(params):
    return jplg.LDS(A=1, H=1, **params, initial_mean=0, initial_cov=jplg.Diffuse())


def check(result):
    names = [jplg.FitStatus(code).name for code in result.status]
    assert names == ["OK", "OK", "CONSTANT", "TOO_SHORT", "FAILED"]
    np.testing.assert_allclose(np.c_[result.model.Q[:2, 0], result.model.R[:2, 0]], VARIANCES, rtol=1e-3)
    np.testing.assert_allclose(result.bic[0], 2 * 632.545625 + 2 * np.log(99))
    np.testing.assert_allclose(result.history[:2, -1], result.log_likelihood[:2])
    assert all(len(leaf) == 5 for leaf in jax.tree.leaves(result)) and not result.converged[2:].any()
    np.testing.assert_allclose(result.table()["Q"], [*VARIANCES[:, 0], np.nan, np.nan, np.nan], rtol=1e-3)


def test_a_finished_problem_costs_nothing_more():
    widths, calls = np.array([[1, 1], [1, 1e4], [1, 1]]), np.zeros(3, int)

    def bowls(some, x):
        calls[some] += 1
        return (widths[some] * (x - 2) ** 2).sum(1), 2 * widths[some] * (x - 2)

    found = descend(lambda some: lambda x: bowls(some, x), np.zeros((3, 2)), Limits(100, 1e-12, 1.0), 100)
    assert found.converged.all() and calls[0] == calls[2] < calls[1]
    np.testing.assert_allclose(found.position, 2, atol=1e-6)


def test_one_long_series_does_not_pad_the_rest():
    lengths = [20] * 300 + [20_000, 25]
    records = Records([np.full((n, 1), float(k)) for k, n in enumerate(lengths)], None)
    problems = of_records(records, np.arange(len(lengths)), np.float64)
    assert sum(table.pool.blocks[0].data.y.size for table in problems.tables) < 2 * sum(lengths)
    some = np.array([301, 5, 300, 5, *range(200)])
    found = problems.bind(lambda pool: lambda own: np.nansum(pool.blocks[0].data.y, (1, 2, 3)) + own, some)(
        -some
    )
    np.testing.assert_array_equal(found, some * (np.array(lengths)[some] - 1))


@pytest.mark.slow
def test_refine_fits_each_series():
    check(jplg.refine(level({"Q": 1.0, "R": 1.0}), SERIES, trainable=("Q", "R"), pooled=False))


@pytest.mark.slow
def test_maximize_likelihood_fits_each_series():
    start = {"Q": jplg.Positive(1.0), "R": jplg.Positive(1.0)}
    result = jplg.maximize_likelihood(level, start, SERIES, pooled=False)
    check(result)
    errors = jplg.standard_errors(result.series(slice(2)), SERIES[:2], kind="opg").error["Q"]
    np.testing.assert_allclose(errors[0], jplg.standard_errors(result.series(0), NILE, kind="opg").error["Q"])


@pytest.mark.slow
def test_each_series_may_have_its_own_start_and_another_optimiser():
    start = level({"Q": 2 * VARIANCES[:, :1, None], "R": VARIANCES[:, 1:, None]})
    result = jplg.refine(start, np.stack(SERIES[:2]), trainable="Q", optimizer=optax.adam(0.02), pooled=False)
    np.testing.assert_allclose(result.model.Q[:, 0, 0], VARIANCES[:, 0], rtol=2e-2)


@pytest.mark.slow
def test_nonlinear_models_are_fitted_one_each():
    y = np.random.default_rng(0).normal(size=(3, 30, 1)) * np.array([1, 2, 3])[:, None, None]
    start = jplg.Nonlinear(f=lambda x, u: x, h=lambda x, u: 0 * x, Q=1, R=1, initial_mean=0, initial_cov=1)
    result = jplg.refine(start, y, trainable="R", method=jplg.Extended(), pooled=False)
    np.testing.assert_allclose(result.model.R[:, 0, 0], (y**2).mean((1, 2)), rtol=1e-3)


SHARDED = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import jplg
scales = np.arange(1.0, 5)
mesh = jax.make_mesh((2,), ("data",))
y = jax.device_put(scales[:, None, None] * jplg.datasets.nile().y, jax.NamedSharding(mesh, jax.P("data")))
level = jplg.LDS(A=1, H=1, Q=1e3, R=1e4, initial_mean=0, initial_cov=jplg.Diffuse())
with jax.set_mesh(mesh):
    structural = jplg.fit(y, structure=jplg.structural.Level(), pooled=False)
for result in (structural, jplg.refine(level, y, trainable=("Q", "R"), pooled=False)):
    np.testing.assert_allclose(np.asarray(result.model.R)[:, 0, 0], 15098.5 * scales**2, rtol=1e-2)
"""


@pytest.mark.slow
def test_sharded_data_are_fitted_one_each():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)
