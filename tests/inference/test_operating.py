"""Monitoring a filter, keeping many tracks, and shipping a step."""

import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jplg

slow = pytest.mark.slow
PLAIN = oracle.random_arrays(0, n=3, m=2, l=1, offsets=True)
CORRELATED = oracle.random_arrays(1, n=3, m=2, l=1, correlated=True)
Y, U = oracle.random_data(2, (4, 2), gaps=0), oracle.random_data(3, (4, 1))
Y[2, 0] = np.nan
MEANS = oracle.random_data(4, (5, 3))


def compass():
    return jplg.Nonlinear(
        f=lambda x, u: x + 0.1 * jnp.sin(x[::-1]) + u[0],
        h=lambda x, u: jnp.stack([x[0], x[1] * x[2]]),
        Q=0.1 * np.eye(3),
        R=0.5 * np.eye(2),
        initial_mean=[3, 1, 0],
        initial_cov=0.2 * np.eye(3),
        state_angles=[0],
        observation_angles=[0],
    )


def either():
    return jplg.Switching(
        [jplg.LDS(**PLAIN), jplg.LDS(**PLAIN | {"Q": 9 * PLAIN["Q"]})], [[0.9, 0.1], [0.2, 0.8]]
    )


KINDS = {
    "linear": lambda: (jplg.LDS(**PLAIN), None),
    "PLG": lambda: (jplg.PLG.from_lds(jplg.LDS(**CORRELATED)), None),
    "extended": lambda: (compass(), jplg.Extended()),
    "switching": lambda: (either(), None),
    "particles": lambda: (compass(), jplg.Particles(20, jax.random.key(0))),
    "ensemble": lambda: (compass(), jplg.Ensemble(20, jax.random.key(0))),
}
EVERY_KIND = [kind if kind in ("linear", "PLG") else pytest.param(kind, marks=slow) for kind in KINDS]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_update_reports_what_the_filter_does(kind):
    model, method = KINDS[kind]()
    belief, wanted = jplg.initial_belief(model, method=method), jplg.filter(model, Y, U, method=method)
    for t in range(4):
        belief, score, found = jplg.update(model, belief, Y[t], U[t], method=method, report=True)
        belief = jplg.predict(model, belief, U[t], method=method)
        assert_allclose(found.value, wanted.innovation[t], atol=1e-9)
        assert_allclose(found.cov, wanted.observation_cov[t], atol=1e-9)
        assert_allclose(found.nis, np.nansum(wanted.standardized_residual[t] ** 2))
        assert found.freedom == 2 - (t == 2)
        if isinstance(belief, jplg.Belief):
            assert_allclose(found.log_likelihood, score)


@pytest.mark.parametrize("gaps", [[], [(1, 0), (1, 1)], [(0, 1)]], ids=["whole", "padded", "partial"])
def test_every_detection_is_scored_against_every_track(gaps):
    model, detections = jplg.LDS(**PLAIN | {"D": None}), oracle.random_data(6, (3, 2), gaps=0)
    for gap in gaps:
        detections[gap] = np.nan
    covs = np.arange(1, 6)[:, None, None] * PLAIN["initial_cov"]
    found = jplg.innovation(model, jplg.initial_belief(model, MEANS, covs)[:, None], detections)
    assert found.cov.shape == (5, 1, 2, 2)
    for k, d in np.ndindex(5, 3):
        seen = ~np.isnan(detections[d])
        H, R = PLAIN["H"][seen], PLAIN["R"][seen][:, seen]
        error = (detections[d] - PLAIN["observation_offset"])[seen] - H @ MEANS[k]
        wanted = scipy.stats.multivariate_normal.logpdf(error, cov=H @ covs[k] @ H.T + R) if seen.any() else 0
        assert_allclose(found.log_likelihood[k, d], wanted)


@slow
def test_the_innovation_of_a_late_reading_and_its_gradient(float32):
    def both(scale):
        model = jplg.LDS(**PLAIN | {"Q": scale * PLAIN["Q"]})
        belief = jplg.predict(model, jplg.initial_belief(model, lag=2), U[0])
        belief = jplg.predict(model, jplg.update(model, belief, Y[1], U[1])[0], U[1])
        _, score, found = jplg.update(model, belief, Y[0], U[0], age=2, report=True)
        return jnp.stack([score, found.log_likelihood])

    for score, reported in (jax.jit(both)(2.0), jax.jit(jax.jacrev(both))(2.0)):
        assert_allclose(reported, score, rtol=1e-4)


def test_a_reading_of_a_diffuse_state_does_not_count():
    model = jplg.LDS(
        A=np.eye(2),
        H=np.eye(2),
        Q=np.eye(2),
        R=np.eye(2),
        initial_mean=[0, 0],
        initial_cov=jplg.Diffuse([0], 3.0),
    )
    found = jplg.innovation(model, jplg.initial_belief(model), [7.0, 4.0])
    assert (found.nis, found.freedom) == (pytest.approx(4), 1)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_bad_input_is_skipped(kind):
    model, method = KINDS[kind]()
    belief = jplg.initial_belief(model, method=method)
    found = jplg.predict(model, belief, [[np.nan], [0.5], [np.inf]], on_failure="skip", method=method)
    assert found.step.tolist() == [0, 1, 0] and not found.status.any()
    chex.assert_trees_all_equal(found[0], belief)
    if method is None:
        assert_allclose(found[1].mean, jplg.predict(model, belief, [0.5]).mean)


@slow
@pytest.mark.parametrize("lag", [0, 2])
def test_a_skipped_step_keeps_the_gradient_finite(lag):
    def last(rate):
        noises = dict(h=lambda x, u: x, Q=1, R=1, initial_mean=1, initial_cov=1)
        model = jplg.discretize(1.0, f=lambda x, u: u - rate * x, **noises)

        def step(belief, row):
            return jplg.predict(model, belief, row[:1], dt=row[1], on_failure="skip"), None

        rows = np.array([[0, 0.1], [np.nan, 0.1], [0, -1], [0, np.nan], [0, 0.2]])
        return jax.lax.scan(step, jplg.initial_belief(model, lag=lag), rows)[0].mean[0]

    assert_allclose(jax.jit(jax.value_and_grad(last))(2.0), np.exp(-0.6) * np.array([1, -0.3]), rtol=1e-6)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_tracks_are_indexed_stacked_and_replaced(kind):
    model, method = KINDS[kind]()
    fresh = jplg.initial_belief(model, method=method)
    tracks = jplg.update(model, fresh, Y, U[0], method=method)[0]
    chex.assert_trees_all_equal(jplg.stack(list(tracks)), tracks)
    assert_allclose(tracks[[3, 1]].cov, tracks.cov[np.array([3, 1])])
    assert tracks[np.array([True, False, True, False])][..., None].mean.shape == (2, 1, 3)
    for edited in (tracks.at[2].set(fresh), jax.jit(lambda k: tracks.at[k].set(fresh))(2)):
        chex.assert_trees_all_equal(edited, jplg.stack([tracks[0], tracks[1], fresh, tracks[-1]]))
    chex.assert_trees_all_equal(jax.jit(lambda k: tracks[k])(1), tracks[1])
    with pytest.raises(IndexError):
        tracks.at[4].set(fresh)
    with pytest.raises(IndexError):
        tracks[0, 0]


def test_tracks_keep_their_digits_and_must_be_alike(float32):
    model = jplg.LDS(A=1, H=1, Q=1e-4, R=1e-4, initial_mean=5e6 + 0.01, initial_cov=1e-4)
    one = jplg.initial_belief(model)
    tracks = jplg.stack([one, one]).at[1].set(one.replace(mean=np.array([5e6 + 0.02])))
    assert_allclose([tracks[0].mean[0] - 5e6, tracks[1].mean[0] - 5e6], [0.01, 0.02], rtol=1e-6)
    with pytest.raises(ValueError, match="same method and lag"):
        jplg.stack([one, jplg.initial_belief(model, lag=1)])
    with pytest.raises(TypeError, match="no batch axes"):
        one[0]


@slow
def test_regimes_are_read_and_edited():
    model = either()
    belief = jplg.predict(model, jplg.initial_belief(model).broadcast((2,)), U[0])
    for k, regime in enumerate(model.models):
        assert_allclose(belief.regimes.cov[0, k], jplg.predict(regime, jplg.initial_belief(regime), U[0]).cov)
    edited = belief.replace(regimes=belief.regimes.at[1, 0].set(belief.regimes[1, 0].replace(mean=MEANS[0])))
    chex.assert_trees_all_equal(edited[0], belief[0])
    assert_allclose(edited.mean[1], belief.probability[1] @ np.array([MEANS[0], belief.regimes.mean[1, 1]]))


@pytest.mark.parametrize(
    ("kind", "lag"),
    [
        ("linear", 0),
        *(pytest.param(kind, 2 * (kind in ("PLG", "extended", "particles")), marks=slow) for kind in KINDS),
    ],
)
def test_a_step_is_exported_and_a_belief_stored(kind, lag, tmp_path):
    model, method = KINDS[kind]()

    def step(belief, y):
        belief, _, found = jplg.update(model, belief, y, U[0], method=method, report=True)
        return jplg.predict(model, belief, U[0], method=method), found

    belief = jplg.initial_belief(model, lag=lag, method=method)
    loaded = jax.export.deserialize(jax.export.export(jax.jit(step))(belief, Y[0]).serialize())
    after = loaded.call(belief, Y[0])[0]
    chex.assert_trees_all_close(loaded.call(after, Y[1]), jax.jit(step)(after, Y[1]), atol=1e-9)
    eqx.tree_serialise_leaves(tmp_path / "belief.eqx", after)
    for stored in (
        eqx.tree_deserialise_leaves(tmp_path / "belief.eqx", belief),
        pickle.loads(pickle.dumps(after)),
    ):
        chex.assert_trees_all_equal(stored, after)


@slow
def test_a_controller_is_exported():
    model = jplg.LDS(**PLAIN)
    policy = jplg.mpc(model, lambda x, u: x @ x + u @ u, 5, rate_limits=0.1)
    arguments, act = (jplg.initial_belief(model), policy.initial_state()), jax.jit(lambda *now: policy(*now))
    loaded = jax.export.deserialize(jax.export.export(act)(*arguments).serialize())
    chex.assert_trees_all_close(loaded.call(*arguments), act(*arguments), atol=1e-7)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state := act(*arguments)[1])), state)
