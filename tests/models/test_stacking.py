"""`stack`, and indexing a batch of models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitting import arrays, episodes
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jplg

Y, U = episodes(arrays(0), 1, count=4, steps=6)


class Bend(eqx.Module):
    weights: jax.Array

    def __call__(self, x, u):
        return jnp.tanh(self.weights @ x)


def lds(seed, **changes):
    return jplg.LDS(**arrays(seed) | changes)


def curved(seed):
    noises = {name: arrays(seed)[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
    return jplg.Nonlinear(f=Bend(jnp.asarray(arrays(seed)["A"])), h=Bend(jnp.eye(2)), **noises)


KINDS = {
    "lds": lds,
    "markers": lambda k: lds(
        k, R=jplg.Diagonal(jplg.PerStep(np.full((6, 2), 1.0 + k))), initial_cov=jplg.Diffuse([0], 1.0 + k)
    ),
    "plg": lambda k: jplg.PLG.from_lds(lds(k), skyline=[(1, 0), (1, 1)]),
    "regimes": lambda k: jplg.Switching([lds(k), lds(k + 5)], [[0.9, 0.1], [0.1 + k / 10, 0.9 - k / 10]]),
    "nonlinear": curved,
    "counts": lambda k: jplg.with_density(lds(k, R=np.zeros((2, 2))), jplg.NegativeBinomial(0.1 + k)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_indexing_gives_each_model_back(kind):
    models = [KINDS[kind](k) for k in range(3)]
    stacked = jplg.stack(models)
    for place in (0, 2, -1):
        jax.tree.map(assert_array_equal, stacked[place], models[place])
    jax.tree.map(assert_array_equal, stacked[::2], jplg.stack(models[::2]))
    assert len(list(stacked)) == 3


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.slow] * (place > 2 or kind == "markers"))
        for place, kind in enumerate(KINDS)
    ],
)
def test_one_call_scores_everything_under_each(kind):
    models, y = [KINDS[kind](k) for k in range(3)], np.abs(Y).round()
    stacked, expected = jplg.stack(models), [jplg.log_likelihood(model, y, U) for model in models]
    assert_allclose(jplg.log_likelihood(stacked[:, None], y, U), expected, rtol=1e-9)
    found = jplg.forecast(stacked, y[0, :4], U[0], steps=2).mean
    assert_allclose(found[1], jplg.forecast(models[1], y[0, :4], U[0], steps=2).mean, rtol=1e-9)


@given(st.sampled_from([0, -1, np.s_[1:], np.s_[:, 1], np.s_[..., None], np.s_[[1, 0], 2], [True, False]]))
def test_batch_axes_are_indexed_as_an_arrays_are(index):
    batch = lds(
        0, Q=np.arange(1.0, 3).reshape(2, 1, 1, 1) * np.eye(2), R=np.arange(1.0, 4)[:, None, None] * np.eye(2)
    )
    expected = np.asarray(jplg.log_likelihood(batch, Y[0], U[0]))[index]
    assert_allclose(jplg.log_likelihood(batch[index], Y[0], U[0]), expected, strict=True)


def test_an_index_may_be_traced():
    stacked = jplg.stack([lds(k) for k in range(3)])
    assert_array_equal(jax.jit(lambda models, k: models[k].A)(stacked, 1), arrays(1)["A"])


def test_an_offset_that_only_some_have_is_zero_in_the_others():
    models = [lds(0), lds(1, observation_offset=None)]
    expected = [jplg.log_likelihood(model, Y[0], U[0]) for model in models]
    assert_allclose(jplg.log_likelihood(jplg.stack(models), Y[0], U[0]), expected)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda: [], "one or more models"),
        (lambda: [lds(0), KINDS["plg"](0)], "first has a LDS and model 1 has a PLG"),
        (lambda: [lds(0), jplg.LDS(**arrays(0, n=3))], "agree in A"),
        (lambda: [lds(0), lds(0, initial_cov=jplg.Stationary())], "agree in initial_cov"),
        (lambda: [KINDS["plg"](0), jplg.PLG.from_lds(lds(0), skyline=[(1, 1), (1, 0)])], "groups="),
    ],
)
def test_unlike_models_are_refused_by_name(models, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jplg.stack(models())


def test_one_model_cannot_be_indexed():
    with pytest.raises(TypeError, match="no batch axes"):
        lds(0)[0]
