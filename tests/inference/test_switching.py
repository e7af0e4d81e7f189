"""Regimes: against listing every path, filterpy's IMM, and results that statsmodels takes from elsewhere."""

import ast
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg

slow = pytest.mark.slow
CHAIN = np.array([[0.7, 0.3], [0.4, 0.6]])


def switching(regimes, transition=CHAIN, first=(0.35, 0.65)):
    return jplg.Switching([jplg.LDS(**arrays) for arrays in regimes], transition, first)


def every_path(regimes, transition, first, y):
    """The likelihood, and the smoothed probabilities and moments, from each path's dense Gaussian."""
    paths, weights, posteriors = [], [], []
    for path in map(np.array, itertools.product(range(len(regimes)), repeat=len(y))):
        if prior := first[path[0]] * transition[path[:-1], path[1:]].prod():
            arrays = dict(regimes[path[0]])
            for names, order in (("AQ", np.roll(path, -1)), ("HR", path)):
                arrays |= {name: jplg.PerStep([regimes[i][name] for i in order]) for name in names}
            posteriors.append(oracle.posterior(arrays, y))
            paths.append(np.eye(len(regimes))[path])
            weights.append(prior * np.exp(posteriors[-1].log_likelihood))

    def average(arrays):
        return np.tensordot(weights, arrays, 1) / sum(weights)

    found = {"log_likelihood": np.log(sum(weights)), "probability": average(paths)}
    for mean, cov in (("mean", "cov"), ("observation_mean", "observation_cov")):
        found[mean] = average([getattr(p, mean) for p in posteriors])
        offsets = np.array([getattr(p, mean) - found[mean] for p in posteriors])
        found[cov] = average(
            [getattr(p, cov) for p in posteriors] + offsets[..., None] * offsets[..., None, :]
        )
    offsets = np.array([p.mean - found["mean"] for p in posteriors])
    lags = [p.lag_one_cov for p in posteriors] + offsets[:, 1:, :, None] * offsets[:, :-1, None]
    return found | {"lag_one_cov": average(lags)}


def lossless(kind):
    """Regimes, a chain and readings for which merging loses nothing."""
    regimes, y = [random_arrays(seed, 2, 2) for seed in (0, 1)], random_data(3, (5, 2), 0.2)
    y[-1] = np.nan
    if kind == "no memory":
        return [arrays | {"A": np.zeros((2, 2))} for arrays in regimes], CHAIN, y
    if kind == "states read exactly":
        exact = {"H": np.eye(2), "R": np.zeros((2, 2))}
        return [arrays | exact for arrays in regimes], CHAIN, random_data(0, (5, 2))
    singular = {"Q": np.zeros((2, 2)), "initial_cov": np.ones((2, 2))} if kind == "singular" else {}
    return [arrays | singular for arrays in regimes], np.eye(2)[:: 1 if kind == "fixed" else -1], y


@slow
@pytest.mark.parametrize("kind", ["no memory", "states read exactly", "fixed", "alternating", "singular"])
def test_exact_where_merging_loses_nothing(kind):
    regimes, transition, y = lossless(kind)
    expected = every_path(regimes, transition, (0.35, 0.65), y)
    smoothed, filtered = (verb(switching(regimes, transition), y) for verb in (jplg.smooth, jplg.filter))
    for name, value in expected.items():
        assert_close(getattr(smoothed, name), value, 1e-8)
    for name in ("mean", "cov", "probability"):
        assert_close(getattr(filtered, name)[-1], expected[name][-1], 1e-8)


def test_the_filter_is_filterpys():
    kalman = pytest.importorskip("filterpy.kalman")
    regimes, y = [random_arrays(seed, 2, 2) for seed in (0, 1)], random_data(0, (5, 2))
    filters = [kalman.KalmanFilter(2, 2) for _ in regimes]
    for own, a in zip(filters, regimes, strict=True):
        own.F, own.H, own.Q, own.R = (a[name] for name in "AHQR")
        own.x, own.P = a["initial_mean"], a["initial_cov"]
    # It applies the chain once before the first reading.
    peer = kalman.IMMEstimator(filters, np.array([0.5, 0.5]), CHAIN)
    result = jplg.filter(switching(regimes, first=CHAIN.mean(0)), y)
    for t, reading in enumerate(y):
        peer.update(reading)
        assert_close(result.probability[t], peer.mu)
        assert_close(result.mean[t], peer.x)
        assert_close(result.cov[t], peer.P)
        peer.predict()


@slow
def test_online_steps_batches_and_nonlinear_regimes():
    regimes, y = [random_arrays(seed, 2, 2) for seed in (0, 1)], random_data(0, (5, 2), 0.2)
    linear, a = switching(regimes), dict(regimes[1])
    A, H = a.pop("A"), a.pop("H")
    bent = jplg.Nonlinear(f=lambda x, u: A @ x, h=lambda x, u: H @ x, **a)
    mixed = jplg.Switching([linear.models[0], bent], CHAIN, linear.initial_probability)
    expected, found = jplg.filter(linear, y), jplg.filter(mixed, [y[:3], y])
    assert_close(found.cov[1], expected.cov)
    assert_close(found.log_likelihood[0], expected.step_log_likelihood[:3].sum())
    belief = jplg.initial_belief(linear)
    for t, reading in enumerate(y):
        belief, score = jplg.update(linear, belief, reading)
        for name in ("mean", "cov", "probability"):
            assert_close(getattr(belief, name), getattr(expected, name)[t])
        assert_close(score, expected.step_log_likelihood[t])
        belief = jplg.predict(linear, belief)
    assert_close(belief.cov, expected.belief.cov)


@slow
def test_forecasts_have_the_moments_of_draws():
    model = switching([random_arrays(seed, 2, 2, offsets=True) for seed in (0, 1)], first=None)
    drawn = jplg.sample(model, jax.random.key(0), 4, shape=100_000)
    ahead = jplg.forecast(model, np.full((1, 2), np.nan), steps=3)
    assert_close(ahead.probability, np.tile([4 / 7, 3 / 7], (3, 1)))
    assert_close(drawn.regimes[drawn.regimes[:, 1] == 0, 2].mean(), 0.3, 0.01)
    assert_close(drawn.observations[:, 1:].mean(0), ahead.mean, 0.03)
    assert_close(np.cov(drawn.observations[:, -1].T), ahead.cov[-1], 0.03)


@slow
def test_the_gradient_with_nonlinear_regimes_under_the_default_method():
    y = random_data(0, (3, 4, 2), 0.2)

    @jax.jit
    @jax.value_and_grad
    def score(theta):
        noises = {"R": theta * jnp.eye(2), "initial_mean": np.ones(2), "initial_cov": np.eye(2)}
        regimes = [
            jplg.Nonlinear(
                f=lambda x, u, k=k: k * jnp.sin(theta * x), h=lambda x, u: x, Q=k * np.eye(2), **noises
            )
            for k in (0.5, 1.0)
        ]
        return jplg.log_likelihood(jplg.Switching(regimes, CHAIN), y).sum()

    assert_close(score(1.0)[1], (score(1 + 1e-6)[0] - score(1 - 1e-6)[0]) / 2e-6, 1e-7)


@slow
def test_gradients_at_impossible_moves_and_singular_noise():
    regimes, y = [random_arrays(seed, 2, 1) for seed in (0, 1)], random_data(0, (5, 1), 0.2)

    @jax.jit
    def score(theta):
        changed = [regimes[0] | {"Q": theta[0] * jnp.eye(2)}, regimes[1] | {"A": theta[1] * regimes[1]["A"]}]
        chain = jnp.array([[1 - theta[2], theta[2]], [0.4, 0.6]])
        return jplg.log_likelihood(switching(changed, chain), y)

    theta = np.array([0.0, 1.0, 0.0])
    slopes = [
        (4 * score(theta + e) - score(theta + 2 * e) - 3 * score(theta)) / 2e-6 for e in 1e-6 * np.eye(3)
    ]
    assert_close(jax.jit(jax.grad(score))(theta), np.array(slopes), 1e-6)
    assert score(np.array([0.1, 1.0, -0.1])) == -np.inf


def test_a_regime_comes_back_from_below_the_smallest_float():
    regimes = [random_arrays(0, 2, 2) | {"H": np.zeros((2, 2)), "R": r * np.eye(2)} for r in (1, 100)]
    y = np.vstack([np.full(2, 50.0), np.zeros((4, 2))])
    regimes[0]["observation_offset"], regimes[1]["observation_offset"] = np.zeros(2), np.full(2, 300.0)
    result = jplg.filter(switching(regimes, np.eye(2)), y)
    assert_close(result.probability[np.array([0, -1]), 0], np.array([0, 1]))


def published(module, name):
    """A list in statsmodels' tests, read without running them."""
    folder = Path(pytest.importorskip("statsmodels").__file__).parent / "tsa/regime_switching/tests"
    for node in ast.parse((folder / f"test_markov_{module}.py").read_text()).body:
        if isinstance(node, ast.Assign) and node.targets[0].id == name:
            return np.array(ast.literal_eval(node.value))
    raise LookupError(name)


def hamilton(p00, p10, low, high, variance, *ar):
    """The mean switches, so a regime of the filter is the last five of the economy."""
    histories = np.array(list(itertools.product((0, 1), repeat=5)))
    chain, means = np.array([[p00, 1 - p00], [p10, 1 - p10]]), np.array([low, high])[histories]
    follows = (histories[:, None, :-1] == histories[None, :, 1:]).all(-1)
    blank = {"A": 0, "H": 0, "Q": 0, "initial_mean": 0, "initial_cov": 0, "R": variance, "D": [ar]}
    models = [jplg.LDS(**blank, observation_offset=row[0] - row[1:] @ ar) for row in means]
    return jplg.Switching(models, follows * chain[histories[:, :1], histories[:, 0]]), histories[:, 0]


@slow
def test_hamiltons_business_cycle():
    """The estimates, likelihood and probabilities are from EViews."""
    growth = published("autoregression", "rgnp")
    model, state = hamilton(
        0.754673,
        0.095915,
        -0.358811,
        1.163516,
        np.exp(-0.262658) ** 2,
        0.013486,
        -0.057521,
        -0.246983,
        -0.212923,
    )
    lags = np.stack([growth[4 - lag : -lag] for lag in range(1, 5)], 1)
    result = jplg.smooth(model, growth[4:], lags)
    assert abs(result.log_likelihood + 181.26339) < 1e-5
    np.testing.assert_allclose(
        np.asarray(result.probability) @ state,
        published("autoregression", "hamilton_ar4_smoothed"),
        atol=1e-5,
    )


@slow
def test_fitting_the_federal_funds_rate():
    """The estimates and the likelihood are from Stata."""

    def build(p):
        blank = {"A": 0, "H": 0, "Q": 0, "initial_mean": 0, "initial_cov": 0, "R": p["variance"]}
        return jplg.Switching([jplg.LDS(**blank, observation_offset=mean) for mean in p["means"]], p["chain"])

    start = {"variance": jplg.Positive(5.0), "means": np.array([3.0, 8.0]), "chain": jplg.Stochastic(CHAIN)}
    fitted = jplg.maximize_likelihood(build, start, published("regression", "fedfunds"))
    assert fitted.converged
    assert abs(fitted.log_likelihood + 508.63592) < 1e-4
    np.testing.assert_allclose(fitted.params["chain"][:, 0], [0.9820939, 0.0503587], atol=1e-4)
    np.testing.assert_allclose(fitted.params["means"], [3.70877, 9.556793], atol=1e-3)


def test_the_constraint_keeps_rows_and_zeros():
    start = np.array([[0.2, 0.3, 0.5], [0.6, 0.4, 0], [0, 1, 0]])
    constraint = jplg.Stochastic(start)
    assert_close(constraint.constrain(constraint.unconstrain()), start)
    moved = constraint.constrain(np.array([4.0, -1.0, 0.3]))
    assert_close(moved.sum(1), np.ones(3))
    assert ((moved > 0) == (start > 0)).all()


def test_saving(tmp_path):
    model = switching([random_arrays(0), random_arrays(1, l=1) | {"initial_cov": jplg.Stationary()}])
    jplg.save(tmp_path / "model", model)
    loaded = jplg.load(tmp_path / "model")
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, model))


@pytest.mark.parametrize(
    ("change", "transition", "message"),
    [
        ({}, CHAIN.T, "Each row of transition"),
        ({}, np.eye(3), "for 2 models"),
        (random_arrays(0, 2), CHAIN, "has dim 2"),
        (random_arrays(0, 3, 1), CHAIN, "same number of channels"),
        ({"initial_cov": jplg.Diffuse()}, CHAIN, "wide initial_cov"),
        ({"cross_cov": np.zeros((3, 2))}, CHAIN, "cross_cov"),
    ],
)
def test_bad_models(change, transition, message):
    with pytest.raises(ValueError, match=message):
        jplg.filter(switching([random_arrays(0), random_arrays(1) | change], transition), np.zeros((3, 2)))


@slow
def test_operating_a_belief():
    regimes, y = [random_arrays(seed, 2, 2) for seed in (0, 1)], random_data(0, (2,))
    model, start = switching(regimes), {"initial_mean": np.array([1.0, -2]), "initial_cov": 3 * np.eye(2)}
    other = switching([arrays | start | {"R": 5 * np.eye(2)} for arrays in regimes], first=(0.9, 0.1))
    belief = jplg.initial_belief(model, *start.values()).replace(probability=[0.9, 0.1])
    found, score = jplg.update(model, belief, y, R=5 * np.eye(2))
    expected, expected_score = jplg.update(other, jplg.initial_belief(other), y)
    assert_close(found.cov, expected.cov)
    assert_close(score, expected_score)
    kept, score = jplg.update(model, belief, [np.inf, 0], on_failure="skip")
    assert (score, kept.status) == (-np.inf, 0)
    assert_close(kept.mean, start["initial_mean"])
    with pytest.raises(ValueError, match="lag is not offered"):
        jplg.initial_belief(model, lag=2)


@pytest.mark.slow
def test_moving_one_track_leaves_the_others():
    rest = {"A": [[1, 1], [0, 1]], "H": [[1, 0]], "R": 1, "initial_mean": [0, 1], "initial_cov": np.eye(2)}
    model = jplg.Switching(
        [jplg.LDS(Q=np.diag([0, q]), **rest) for q in (1e-4, 4)], [[0.95, 0.05], [0.2, 0.8]]
    )
    belief = jplg.filter(model, np.tile(np.array([0, 1, 2, 3, 4, 5, 9.0])[:, None], (2, 1, 1))).belief
    moved = belief.replace(mean=belief.mean.at[0].set(0.0))
    np.testing.assert_allclose(moved.cov[1], belief.cov[1])
    np.testing.assert_allclose(moved.mean, [[0, 0], belief.mean[1]], atol=1e-12)
