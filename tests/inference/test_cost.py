"""Cost follows the job: uneven lists, many lengths and many sensors."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg
from jplg.inference import engine, ragged


@pytest.fixture
def shapes_run(monkeypatch):
    """The shape of the readings in each run of a verb."""
    found, run = [], engine.run

    def watched(verb, model, data, *rest, **options):
        found.append(data.y.shape)
        return run(verb, model, data, *rest, **options)

    monkeypatch.setattr(engine, "run", watched)
    return found


@pytest.mark.kernel
def test_one_long_item_does_not_pad_the_short_ones(shapes_run):
    model = jplg.LDS(**random_arrays(0, 2, 1))
    items = [*random_data(0, (10_000, 20, 1))]
    items.insert(7, random_data(1, (20_000, 1)))
    totals = jplg.log_likelihood(model, items)
    assert sorted(shapes_run) == [(1, 20_000, 1), (10_000, 20, 1)]
    for k in (6, 7, 8):
        assert_close(totals[k], jplg.log_likelihood(model, items[k]))
    with pytest.raises(ValueError, match="99% padding"):
        jplg.filter(model, items)


@pytest.mark.kernel
def test_groups_get_their_own_models_and_steps(monkeypatch, shapes_run):
    monkeypatch.setattr(ragged, "_FEW_ROWS", 0)
    lengths = [2, 1, 40, 2, 1, 1, 9, 1, 2, 1]
    each = [random_arrays(k, 2, 1, 1) for k in range(len(lengths))]
    stacked = jax.tree.map(lambda *a: np.stack(a), *each)
    items, inputs = ([random_data(k + s, (n + 2 * s, 1)) for k, n in enumerate(lengths)] for s in (0, 1))
    variances = np.repeat(stacked["R"], 42, 1)
    model = jplg.LDS(**stacked | {"R": jplg.Diagonal(jplg.PerStep(variances))})
    forecast = jplg.forecast(model, items, inputs, steps=2)
    totals = jplg.log_likelihood(jplg.LDS(**stacked), items, [u[:-2] for u in inputs])
    assert len(shapes_run) == 6 and forecast.lengths.tolist() == lengths
    for k, arrays in enumerate(each):
        expected = oracle.posterior(arrays, np.r_[items[k], np.full((2, 1), np.nan)], inputs[k])
        assert_close(np.asarray(totals)[k], expected.log_likelihood)
        assert_close(np.asarray(forecast.mean)[k], expected.observation_mean[-2:])
        assert_close(np.asarray(forecast.cov)[k], expected.observation_cov[-2:])


@pytest.mark.slow
@pytest.mark.parametrize("path", ["scan", "accelerator", "extended"])
def test_an_expanding_window_needs_few_programs(path, caplog):
    arrays, y = random_arrays(3, 1, 1), random_data(0, (16, 1), 0.2)
    model = jplg.LDS(**arrays)
    method = jplg.Extended() if path == "extended" else None
    for verb in (jplg.log_likelihood, jplg.filter, jplg.smooth, jplg.forecast):
        options = {"steps": 2} if verb is jplg.forecast else {}
        # Lengths that are met first run as they are. Posing them is enough to count as that.
        with jplg.using("scan" if method else path):
            for steps in (1, 2, 3):
                jax.eval_shape(lambda: verb(model, y[:steps], method=method, **options))  # noqa: B023
            found = [verb(model, y[:9], method=method, **options)]
            with jax.log_compiles():
                found.append(verb(model, y[:13], method=method, **options))
        assert "Compiling" not in caplog.text
        for result, steps in zip(found, (9, 13), strict=True):
            expected = verb(model, y[:steps], **options)
            if verb is jplg.log_likelihood:
                assert_close(result, expected)
                continue
            assert result.lengths is None
            assert_close(result.mean, expected.mean)
            assert_close(result.cov, expected.cov)
            if verb is jplg.filter:
                assert result.belief.step == steps
                assert_close(result.belief.mean, expected.belief.mean)


@pytest.mark.kernel
@pytest.mark.parametrize("form", ["matrix", "variances", "varying"])
def test_many_sensors_give_the_dense_answer_without_storing_a_matrix(form):
    variances, y = np.linspace(0.5, 2, 19), random_data(0, (2, 5, 19), 0.3)
    arrays = random_arrays(0, 2, 19) | {"R": np.diag(variances)}
    R = {
        "matrix": arrays["R"],
        "variances": jplg.Diagonal(variances),
        "varying": jplg.Diagonal(jplg.PerStep(np.tile(variances, (5, 1)))),
    }[form]
    model, expected = jplg.LDS(**arrays | {"R": R}), oracle.posterior(arrays, y[1])
    smoothed, filtered = jplg.smooth(model, y), jplg.filter(model, y)
    assert max(a.size for a in jax.tree.leaves((smoothed, filtered))) <= y.size
    assert_close(smoothed.observation_cov[1], expected.observation_cov)
    assert_close(smoothed.observation_variance[1], expected.observation_cov.diagonal(0, 1, 2))
    early = oracle.posterior(arrays, np.where(np.arange(5)[:, None] < 3, y[1], np.nan))
    assert_close(filtered.observation_cov[1, 3], early.observation_cov[3])
    assert "observation_cov=float64[2, 5, 19, 19]" in repr(smoothed)


def test_the_gradient_by_variances_is_the_diagonal_of_that_by_the_matrix():
    arrays, y = random_arrays(0, 2, 19), random_data(0, (5, 19), 0.3)

    @jax.jit
    def gradients(variances):
        def total(variances, form):
            return jplg.log_likelihood(jplg.LDS(**arrays | {"R": form(variances)}), y)

        return [jax.grad(total)(variances, form) for form in (jplg.Diagonal, jnp.diag)]

    assert_close(*gradients(np.linspace(0.5, 2, 19)))


def test_a_negative_variance_is_refused():
    with pytest.raises(ValueError, match="R must have no negative variance"):
        jplg.LDS(**random_arrays(0) | {"R": jplg.Diagonal([1.0, -1.0])})


@pytest.mark.parametrize("steps", [10**9, 10**12])
def test_an_absurd_horizon_is_refused_at_once(steps):
    model = jplg.LDS(**random_arrays(0, 1, 1))
    with pytest.raises(ValueError, match="steps"):
        jplg.forecast(model, [1.0], steps=steps)
    with pytest.raises(ValueError, match="steps"):
        jplg.sample(model, jax.random.key(0), steps)


def test_variances_are_saved_as_they_are_and_convert_to_a_plg(tmp_path):
    arrays, y = random_arrays(0) | {"R": np.diag([1.0, 2.0])}, random_data(0, (4, 2))
    jplg.save(tmp_path / "model", jplg.LDS(**arrays | {"R": jplg.Diagonal([1.0, 2.0])}))
    model = jplg.load(tmp_path / "model")
    assert model.R.variances.tolist() == [1.0, 2.0]
    assert_close(jplg.log_likelihood(jplg.PLG.from_lds(model), y), oracle.posterior(arrays, y).log_likelihood)
