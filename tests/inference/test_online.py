"""Operating a filter: editing beliefs, bad samples, late readings and resuming a smoother."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplg

slow = pytest.mark.slow
PLAIN = oracle.random_arrays(0, n=2, m=2, l=1, offsets=True)
CORRELATED = oracle.random_arrays(1, n=2, m=2, l=1, correlated=True)
WIDER = oracle.random_arrays(4, n=3, m=2, l=1, correlated=True)
# A known start and noise in one direction, so that the first predictions are singular.
SINGULAR = WIDER | {"Q": np.ones((3, 3)), "initial_cov": np.zeros((3, 3)), "cross_cov": np.zeros((3, 2))}
VARYING = PLAIN | {"H": jplg.PerStep(oracle.random_data(5, (7, 2, 2)))}
Y, U = oracle.random_data(2, (7, 2), gaps=0.2), oracle.random_data(3, (7, 1))
MEAN, COV = np.array([3.0, -1.0]), np.array([[2.0, 0.5], [0.5, 1.0]])
LAG = 2


def as_functions(arrays):
    def affine(*names):
        matrix, drive, offset = (arrays[name] for name in names)
        return lambda x, u: matrix @ x + drive @ u + offset

    rest = {name: arrays[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
    return jplg.Nonlinear(
        f=affine("A", "B", "state_offset"), h=affine("H", "D", "observation_offset"), **rest
    )


@jax.jit
def deliver(model, delays, method=None):
    """Row t arrives `delays[t]` steps late. Gives the states that are remembered, and the log-likelihood."""
    y, u = jnp.asarray(Y), jnp.asarray(U)

    def step(belief, t):
        def receive(belief, age):
            age, due = jnp.minimum(age, t), (age <= t) & (delays[t - age] == age)
            row = jnp.where(due, y[t - age], jnp.nan)
            return jplg.update(model, belief, row, u[t - age], age=age, method=method)

        belief, scores = jax.lax.scan(receive, belief, jnp.arange(LAG + 1))
        return jplg.predict(model, belief, u[t], method=method), scores

    belief, scores = jax.lax.scan(step, jplg.initial_belief(model, lag=LAG, method=method), jnp.arange(6))
    past = belief.past(jnp.arange(LAG, -1, -1))
    return past.mean, past.cov, scores.sum()


def delivered(arrays, delays, xp=np):
    wanted = oracle.posterior(arrays, np.where((np.arange(7) + delays < 6)[:, None], Y, np.nan), U, xp)
    return wanted.mean[-LAG - 1 :], wanted.cov[-LAG - 1 :], wanted.log_likelihood


@pytest.mark.parametrize(
    "arrays",
    [VARYING, pytest.param(WIDER, marks=slow), pytest.param(SINGULAR, marks=slow)],
    ids=["varying", "correlated", "singular"],
)
@settings(max_examples=10)
@given(st.lists(st.integers(0, LAG), min_size=7, max_size=7))
def test_late_readings_give_the_sorted_record(arrays, delays):
    found, wanted = deliver(jplg.LDS(**arrays), np.array(delays)), delivered(arrays, np.array(delays))
    chex.assert_trees_all_close(found, wanted, atol=1e-9)


DELAYS = np.array([2, 0, 1, 2, 0, 0, 0])


@slow
@pytest.mark.parametrize(
    ("method", "tolerance"), [(jplg.Unscented(), 1e-9), (jplg.Particles(50_000, jax.random.key(0)), 0.1)]
)
def test_late_readings_of_functions(method, tolerance):
    arrays = PLAIN | {"R": 9 * PLAIN["R"], "state_offset": np.zeros(2)}
    found = deliver(as_functions(arrays), DELAYS, method)
    chex.assert_trees_all_close(found, delivered(arrays, DELAYS), atol=tolerance)


@slow
@pytest.mark.parametrize("A", [PLAIN["A"], np.diag([0.5, 0])], ids=["regular", "forgetting a diffuse state"])
def test_late_readings_after_a_diffuse_start(A):
    model = jplg.LDS(**PLAIN | {"A": A, "initial_cov": jplg.Diffuse()})
    wanted = jplg.smooth(model, np.where(np.arange(7)[:, None] < 6, Y, np.nan), U)
    chex.assert_trees_all_close(deliver(model, DELAYS)[:2], (wanted.mean[-3:], wanted.cov[-3:]), atol=1e-9)


@slow
@pytest.mark.parametrize("path", ["auto", "scan", "accelerator"])
def test_each_track_has_its_own_age_in_float32(float32, path):
    model, ages, late = jplg.LDS(**PLAIN), np.array([0, 2, 1]), np.array([1.0, -2])
    with jplg.using(path):
        belief = jplg.initial_belief(model, lag=LAG)
        advance = jax.jit(lambda belief, u: jplg.predict(model, belief, u))
        belief = advance(advance(belief, U[0]), U[1])
        found = jax.jit(lambda b: jplg.update(model, b, late, U[2 - ages], age=ages)[0].past(2))(belief)
    for k, age in enumerate(ages):
        wanted = oracle.posterior(PLAIN, np.where(np.arange(3)[:, None] == 2 - age, late, np.nan), U[:3])
        chex.assert_trees_all_close((found.mean[k], found.cov[k]), (wanted.mean[0], wanted.cov[0]), atol=1e-4)


@slow
def test_an_edit_leaves_the_past_its_moments_and_correlations():
    model = jplg.LDS(A=1, H=1, Q=3, R=1, initial_mean=0, initial_cov=1)
    belief = jplg.predict(model, jplg.initial_belief(model, lag=1)).replace(mean=5.0, cov=1.0)
    chex.assert_trees_all_close((belief.past(1).mean[0], belief.past(1).cov[0, 0]), (0.0, 1.0), atol=1e-12)
    # The correlation was a half, so a reading of the present moves the past by half as much.
    assert jplg.update(model, belief, 9.0)[0].past(1).mean[0] == pytest.approx(1.0)


@slow
@pytest.mark.parametrize("arrays", [CORRELATED, SINGULAR], ids=["correlated", "singular"])
def test_the_gradient_through_late_readings(arrays):
    def total(function):
        return jax.grad(lambda arrays: sum(a.sum() for a in function(arrays)))(arrays)

    found = total(lambda arrays: deliver(jplg.LDS(**arrays), DELAYS))
    wanted = total(lambda arrays: delivered(arrays, DELAYS, jnp))
    wanted |= {name: (wanted[name] + wanted[name].T) / 2 for name in ("Q", "R", "initial_cov")}
    chex.assert_trees_all_close(found, wanted, atol=1e-8)


@pytest.mark.parametrize("lag", [0, pytest.param(1, marks=slow)])
def test_a_bad_sample_is_skipped_or_repaired(lag):
    model = jplg.LDS(**CORRELATED)
    belief, rows = jplg.initial_belief(model, lag=lag), np.array([[np.inf, 0], [1.0, 2.0], [1e300, 0]])
    skipped, score = jplg.update(model, belief, rows, U[0], on_failure="skip")
    assert np.isneginf(score).tolist() == [True, False, True]
    assert not skipped.status.any()
    chex.assert_trees_all_equal(jax.tree.map(lambda a: a[0], skipped), belief)
    oracle.assert_close(skipped.mean[1], oracle.posterior(CORRELATED, rows[1:2], U).mean[0])

    failed, _ = jplg.update(model, belief, np.minimum(rows, 1e300), U[0])
    assert failed.replace(cov=COV).status.astype(bool).tolist() == [True, False, True]
    ahead = jplg.predict(model, failed.replace(mean=MEAN, cov=COV), U[0])
    assert not ahead.status.any()
    oracle.assert_close(ahead.cov[0], CORRELATED["A"] @ COV @ CORRELATED["A"].T + CORRELATED["Q"])
    same = skipped.replace(mean=skipped.mean, cov=skipped.cov)
    ahead = [jplg.predict(model, b, U[0]) for b in (same, skipped)]
    chex.assert_trees_all_close(*((b.mean, b.cov) for b in ahead), atol=1e-12)


@pytest.mark.parametrize("build", [lambda arrays: jplg.LDS(**arrays), as_functions], ids=["LDS", "Nonlinear"])
def test_any_start_and_a_readings_own_noise(build):
    model, y = build(PLAIN), np.ones((1, 2))
    belief, score = jplg.update(model, jplg.initial_belief(model, MEAN, COV), y[0], U[0], R=3 * COV)
    wanted = oracle.posterior(PLAIN | {"initial_mean": MEAN, "initial_cov": COV, "R": 3 * COV}, y, U)
    chex.assert_trees_all_close(
        (belief.mean, belief.cov, score), (wanted.mean[0], wanted.cov[0], wanted.log_likelihood)
    )


def test_a_plgs_belief_is_its_predictive_state():
    model = jplg.PLG.from_lds(jplg.LDS(**PLAIN))
    cov = jplg.initial_belief(model).cov + COV
    belief = jplg.initial_belief(model, mean=MEAN, cov=cov)
    chex.assert_trees_all_close((belief.mean, belief.cov), (MEAN, cov), atol=1e-12)
    with pytest.raises(ValueError, match="at least"):
        belief.replace(cov=1e-9 * COV)


def test_particles_are_moved_to_given_moments():
    belief = jplg.initial_belief(jplg.LDS(**PLAIN), method=jplg.Particles(50, jax.random.key(0)))
    moved = belief.replace(mean=MEAN, cov=COV)
    chex.assert_trees_all_close((moved.mean, moved.cov), (MEAN, COV), atol=1e-12)


@slow
@pytest.mark.parametrize(
    ("model", "split"),
    [
        (lambda: jplg.LDS(**VARYING), 3),
        (lambda: jplg.LDS(**PLAIN | {"initial_cov": jplg.Diffuse()}), 1),
        (lambda: jplg.PLG.from_lds(jplg.LDS(**CORRELATED)), 3),
    ],
    ids=["varying", "half diffuse", "PLG"],
)
def test_smooth_resumes(model, split):
    model, y = model(), np.where(np.eye(7, 2) > 0, np.nan, oracle.random_data(0, (7, 2)))
    belief = jplg.initial_belief(model)
    for t in range(split):
        belief = jplg.predict(model, jplg.update(model, belief, y[t], U[t])[0], U[t])
    found, wanted = jplg.smooth(model, y[split:], U[split:], start=belief), jplg.smooth(model, y, U)
    chex.assert_trees_all_close((found.mean, found.cov), (wanted.mean[split:], wanted.cov[split:]), atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"age": 3}, ValueError, "belief's lag, 2"),
        ({"age": 1}, ValueError, "before the belief's first step"),
        ({"age": 0.5}, TypeError, "whole number"),
        ({"R": np.eye(3)}, ValueError, r"R must have shape \(..., 2, 2\)"),
        ({"R": -np.eye(2)}, ValueError, "positive semidefinite"),
        ({"on_failure": "ignore"}, ValueError, '"status" or "skip"'),
    ],
)
def test_refusals(arguments, error, message):
    model = jplg.LDS(**PLAIN)
    with pytest.raises(error, match=message):
        jplg.update(model, jplg.initial_belief(model, lag=2), Y[0], U[0], **arguments)


def test_the_past_is_right_when_the_count_of_steps_wraps():
    model = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    young = jplg.initial_belief(model, lag=2)
    old = dataclasses.replace(young, step=young.step + np.iinfo(np.int32).max - 4)
    for y_t in np.arange(9.0):
        young, old = (jplg.predict(model, jplg.update(model, belief, y_t)[0]) for belief in (young, old))
        if y_t > 1:
            np.testing.assert_allclose(old.past(2).mean, young.past(2).mean)
