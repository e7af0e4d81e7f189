"""`fit(density=)`."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jplg
from jplg.structural import Constant, Level, Regression, Season

pytestmark = pytest.mark.slow


def population(density, seed=0):
    H, A = np.random.default_rng(seed).normal(size=(8, 2)) * 0.6, [[0.9, 0.3], [-0.3, 0.9]]
    start = {"initial_mean": np.zeros(2), "initial_cov": np.eye(2), "observation_offset": np.full(8, 0.5)}
    truth = jplg.with_density(jplg.LDS(A=A, H=H, Q=np.eye(2) / 10, R=np.zeros((8, 8)), **start), density)
    return truth, np.array(jplg.sample(truth, jax.random.key(seed), 40, shape=30).observations)


@pytest.mark.parametrize(
    ("true", "given"),
    [
        (jplg.Poisson(), jplg.Poisson()),
        (jplg.Bernoulli(), jplg.Bernoulli()),
        (jplg.NegativeBinomial(0.3), jplg.NegativeBinomial()),
    ],
    ids=["poisson", "binary", "spread"],
)
def test_it_finds_its_own_start_and_the_dynamics(true, given, float32):
    truth, y = population(true)
    y[0, 5:9], y[3, :, 2] = np.nan, np.nan
    result = jplg.fit(y, dim=2, density=given)
    assert result.converged and result.log_likelihood > jplg.log_likelihood(truth, y).sum()
    assert_allclose(jplg.log_likelihood(result.model, y).sum(), result.log_likelihood, atol=0.05)
    assert_allclose(np.sort(np.linalg.eigvals(result.model.A)), [0.9 - 0.3j, 0.9 + 0.3j], atol=0.06)
    assert {"A[0, 1]", "observation_offset[7]"} <= set(result.estimates())
    if given.positive_fields:
        assert abs(np.median(result.model.density.dispersion) - 0.3) < 0.08
    else:
        assert jplg.fit(y, start=result).steps < result.steps


@pytest.mark.parametrize("shape", [{"dim": 1}, {"structure": Level()}], ids=["dim", "structure"])
def test_going_on_from_a_fit_holds_what_was_given(shape):
    y = population(jplg.NegativeBinomial(0.3))[1][:8, :, :2]
    earlier = jplg.fit(y, density=jplg.NegativeBinomial(0.7), **shape)
    for density, held in ((None, 0.7), (jplg.NegativeBinomial(0.2), 0.2)):
        assert_allclose(jplg.fit(y, start=earlier, density=density).model.density.dispersion, held, rtol=1e-5)
    freed = jplg.fit(y, start=earlier, density=jplg.NegativeBinomial())
    assert freed.parameter_count > earlier.parameter_count and freed.log_likelihood > earlier.log_likelihood


def test_a_static_structure_is_a_poisson_regression():
    rng = np.random.default_rng(0)
    year = 1990 + np.arange(120) / 12
    y = rng.poisson(np.exp(2 + 0.1 * (year - 1995)))
    expected = sm.GLM(y, sm.add_constant(year), sm.families.Poisson()).fit()
    found = jplg.fit(y, year, structure=Constant() + Regression(diffuse=False), density=jplg.Poisson())
    assert found.converged
    assert_allclose(found.log_likelihood, expected.llf, atol=1e-5)
    assert_allclose(found.params["regression.coefficients"], expected.params[1], rtol=1e-3)
    assert_allclose(found.errors["regression.coefficients"], expected.bse[1], rtol=1e-2)


def test_a_fleet_of_counts_is_fitted_forecast_split_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    rate = np.log([21, 3])[:, None] + np.tile([0.3, 0, -0.3, 0], 20) + rng.normal(0, 0.02, (2, 80)).cumsum(1)
    y = np.vstack([rng.negative_binomial(20, 1 / (1 + np.exp(rate) / 20)), np.zeros(80)])[..., None]
    each = jplg.fit(
        y, structure=Level() + Season(4, variance=0), density=jplg.NegativeBinomial(), pooled=False
    )
    assert each.status[:2].tolist() == [0, 0] and each.status[2] >= jplg.FitStatus.CONSTANT
    assert_allclose(jplg.log_likelihood(each.model, y)[:2], each.log_likelihood[:2], atol=1e-6)
    jplg.save(tmp_path / "fleet", each.model)
    ahead = jplg.forecast(jplg.load(tmp_path / "fleet"), y, steps=4).mean[:2, :, 0]
    assert_allclose(ahead, np.exp(rate[:, -4:]), rtol=0.3)
    parts = jplg.components(each.series(0), y[0])
    assert list(parts) == ["level", "season"]
    assert_allclose(parts["level"].mean[:, 0] + parts["season"].mean[:, 0], rate[0], atol=0.2)


def test_student_readings_ignore_an_outlier():
    flow = jplg.datasets.nile().y.copy()
    flow[50] = 1e4
    found = jplg.fit(flow, structure=Level(), density=jplg.StudentT(df=4))
    assert found.converged and 80 < found.params["density.scale"] < 130
    assert 700 < jplg.smooth(found.model, flow).mean[50, 0] < 950


def test_refining_a_model_of_your_own_density_moves_its_forecast():
    linear = jplg.LDS(A=0.5, H=1, Q=0.01, R=0, observation_offset=1, initial_mean=0, initial_cov=0.01)
    model = jplg.with_density(linear, lambda y, s: y * s - jax.numpy.exp(s), jax.numpy.exp, jax.numpy.exp)
    y = np.random.default_rng(0).poisson(21, 60)
    found = jplg.refine(model, y, trainable="observation_offset", method=jplg.Laplace()).model
    assert_allclose(jplg.forecast(found, y, steps=9, method=jplg.Laplace()).mean[-1], y.mean(), rtol=0.03)
