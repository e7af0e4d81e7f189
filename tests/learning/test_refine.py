import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fitting import arrays, episodes, perturbed, with_gaps

import jplg

TRUTH = arrays(0)
Y, U = episodes(TRUTH, 1)
START = perturbed(TRUTH)
slow = pytest.mark.slow


def total(model, y=Y, u=U):
    return float(jplg.log_likelihood(model, y, u).sum())


def level(**changes):
    return jplg.LDS(
        **{"A": 1, "H": 1, "Q": 1, "R": 1, "initial_mean": 0, "initial_cov": jplg.Diffuse()} | changes
    )


@pytest.fixture(scope="module")
def fitted():
    return jplg.refine(jplg.LDS(**START), Y, U)


def test_reaches_the_likelihood_that_the_truth_implies(fitted):
    assert fitted.converged and isinstance(fitted.model, jplg.LDS)
    assert fitted.log_likelihood == pytest.approx(total(fitted.model), rel=1e-12)
    # Twice the gain over the truth is chi-squared in the number of parameters.
    assert fitted.parameter_count == 19
    assert 0 < 2 * (fitted.log_likelihood - total(jplg.LDS(**TRUTH))) < 45
    assert fitted.history[0] == pytest.approx(total(jplg.LDS(**START)))
    assert fitted.history[-1] == pytest.approx(float(fitted.log_likelihood))
    assert np.all(np.diff(fitted.history) >= 0) and len(fitted.history) == fitted.steps + 1
    assert "converged" in repr(fitted)


def test_units_do_not_matter(fitted):
    sensor, state, force = np.array([1e-6, 1e5]), np.array([1e4, 1e-3]), 1e7
    start = jplg.LDS(
        A=state[:, None] * START["A"] / state,
        H=sensor[:, None] * START["H"] / state,
        Q=START["Q"] * np.outer(state, state),
        R=START["R"] * np.outer(sensor, sensor),
        initial_mean=state * START["initial_mean"],
        initial_cov=START["initial_cov"] * np.outer(state, state),
        B=START["B"],
        observation_offset=START["observation_offset"],
    )
    history = jplg.refine(start, Y * sensor, U * force).history + Y[..., 0].size * np.log(sensor).sum()
    np.testing.assert_allclose(history[:15], fitted.history[:15], rtol=1e-6)
    assert history[-1] == pytest.approx(float(fitted.log_likelihood), abs=1e-2)


def test_escapes_a_singular_covariance(fitted):
    result = jplg.refine(jplg.LDS(**START | {"Q": np.zeros((2, 2)), "initial_cov": np.zeros((2, 2))}), Y, U)
    assert result.log_likelihood == pytest.approx(float(fitted.log_likelihood), abs=1e-2)


@pytest.mark.parametrize("max_steps", [0, 1, 1000])
def test_never_returns_a_worse_model(fitted, max_steps):
    result = jplg.refine(fitted.model, Y, U, max_steps=max_steps)
    assert total(result.model) >= total(fitted.model) and result.steps <= max_steps


def test_shrinkage_holds_the_model_near_the_start(fitted):
    scores = [
        jplg.refine(jplg.LDS(**START), Y, U, shrinkage=k, max_steps=200).log_likelihood for k in (1e4, 10)
    ]
    assert fitted.history[0] < scores[0] < scores[1] < fitted.log_likelihood


def test_a_start_that_fails_is_refused():
    certain = jplg.LDS(**START | {name: np.zeros((2, 2)) for name in ("Q", "R", "initial_cov")})
    with pytest.raises(ValueError, match="starting model"):
        jplg.refine(certain, Y, U)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "Z"}, "trainable names 'Z'"),
        ({"trainable": "D"}, "trainable names 'D'"),
        ({"trainable": "A", "fixed": "A"}, "no array"),
        ({"fixed": {"A": np.ones(3, bool)}}, r"mask of shape \(3,\)"),
        ({"fixed": {"Q": [[False, True], [False, False]]}}, "symmetric"),
        ({"trainable": lambda model: model.A[0]}, "whole arrays"),
        ({"trainable": 3}, "trainable must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"shrinkage": -1.0}, "shrinkage"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jplg.refine(jplg.LDS(**START), Y, U, **options)


@slow
def test_a_likelihood_without_a_maximum_has_not_converged():
    trend = level(A=[[1, 1], [0, 1]], H=[[1, 0]], Q=np.eye(2), initial_mean=[0, 0])
    assert not jplg.refine(trend, np.arange(50.0), trainable=("Q", "R")).converged


def test_no_readings_are_refused():
    with pytest.raises(ValueError, match="no readings"):
        jplg.refine(jplg.LDS(**START), Y * np.nan, U)


@slow
def test_every_way_of_selecting_gives_the_nile_variances():
    nothing = jax.tree.map(lambda _: False, level())
    flags = eqx.tree_at(lambda model: (model.Q, model.R), nothing, (True, True))
    for options in (
        {"trainable": ("Q", "R")},
        {"trainable": lambda model: (model.Q, model.R)},
        {"trainable": flags},
        {"fixed": ["A", "H"]},
    ):
        result = jplg.refine(level(), jplg.datasets.nile().y, **options)
        assert result.converged and result.model.A == 1 and result.model.H == 1
        np.testing.assert_allclose(
            [result.model.Q[0, 0], result.model.R[0, 0]], [1469.18, 15098.52], rtol=1e-4
        )


@slow
def test_a_plg_stays_a_plg_and_does_at_least_as_well(fitted):
    start = jplg.PLG.from_lds(jplg.LDS(**START))
    result = jplg.refine(start, Y, U)
    assert result.converged and result.model.skyline == start.skyline
    assert fitted.log_likelihood - 1e-2 < result.log_likelihood < fitted.log_likelihood + 10
    assert result.log_likelihood == pytest.approx(total(result.model), rel=1e-12)


@slow
def test_float32_with_more_channels_than_states_and_gaps(float32):
    truth = arrays(2, n=1, m=3)
    y, u = episodes(truth, 3)
    y, u = np.float32(with_gaps(y)), np.float32(u)
    result = jplg.refine(jplg.PLG.from_lds(jplg.LDS(**perturbed(truth))), y, u)
    assert result.converged and result.model.G.dtype == jnp.float32
    assert 0 < result.log_likelihood - total(jplg.LDS(**truth), y, u) < 25


@slow
def test_held_entries_stay_and_the_free_ones_are_stationary():
    start, corner = jplg.LDS(**START), np.array([[False, True], [False, False]])
    result = jplg.refine(start, Y, U, fixed={"A": corner, "R": ~np.eye(2, dtype=bool), "H": True})
    assert result.model.A[0, 1] == start.A[0, 1] and result.model.R[0, 1] == 0
    np.testing.assert_array_equal(result.model.H, start.H)
    gradient = jax.grad(lambda model: jplg.log_likelihood(model, Y, U).sum())(result.model)
    assert np.abs(np.hstack([gradient.A[~corner], np.diag(gradient.R), gradient.B.ravel()])).max() < 0.05
    assert abs(gradient.A[0, 1]) > 1


@slow
def test_vmap_fits_each_series_and_spares_the_rest_when_one_fails():
    nile = np.asarray(jplg.datasets.nile().y, float)
    y = np.stack([nile, nile / 100, np.where(nile > 1300, np.inf, nile)])
    result = jax.jit(jax.vmap(lambda y: jplg.refine(level(), y, trainable=("Q", "R"))))(y)
    np.testing.assert_allclose(result.model.R.ravel(), [15098.52, 1.509852, 1], rtol=1e-4)
    assert result.converged.tolist() == [True, True, False] and result.log_likelihood[2] == -np.inf


@slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(optax.cosine_decay_schedule(0.05, 1200))])
def test_mini_batches_reach_the_same_maximum(fitted, optimizer):
    result = jplg.refine(jplg.LDS(**START), Y, U, optimizer=optimizer, batch_size=16, max_steps=300)
    assert result.log_likelihood == pytest.approx(float(fitted.log_likelihood), abs=0.5)
    assert result.log_likelihood == pytest.approx(total(result.model), rel=1e-12)


@slow
def test_a_penalty_is_a_prior():
    """A regression with known noise and a Gaussian prior, whose answer is ridge regression."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2))
    y = x @ [2.0, -1.0] + rng.normal(size=40)
    zero = np.zeros((2, 2))
    start = jplg.LDS(
        A=np.eye(2), H=jplg.PerStep(x[:, None]), Q=zero, R=1, initial_mean=[0, 0], initial_cov=zero
    )
    result = jplg.refine(
        start, y, trainable="initial_mean", penalty=lambda model: 5 * jnp.sum(model.initial_mean**2)
    )
    np.testing.assert_allclose(
        result.model.initial_mean, np.linalg.solve(x.T @ x + 10 * np.eye(2), x.T @ y), rtol=1e-5
    )


@slow
def test_a_stationary_start_gives_the_exact_autoregression():
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    y = np.cumsum(np.random.default_rng(0).normal(size=60))
    start = level(A=0.1, R=0, initial_cov=jplg.Stationary())
    result = jplg.refine(start, y, trainable=("A", "Q"))
    reference = SARIMAX(y, order=(1, 0, 0)).fit([0.5, 1], disp=False)
    np.testing.assert_allclose([result.model.A[0, 0], result.model.Q[0, 0]], reference.params, rtol=1e-3)


@slow
def test_ragged_episodes_are_scored_as_the_verbs_score_them():
    lengths = np.resize([3, 3, 3, 12, 7], len(Y))
    y, u = ([episode[:length] for episode, length in zip(part, lengths, strict=True)] for part in (Y, U))
    result = jplg.refine(jplg.LDS(**START), y, u)
    assert result.converged and result.log_likelihood > total(jplg.LDS(**TRUTH), y, u)
    np.testing.assert_allclose(
        [result.log_likelihood, result.history[-1]], total(result.model, y, u), rtol=1e-9
    )
