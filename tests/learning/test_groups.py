"""`groups=`: a model for each class, in one call."""

import jax
import numpy as np
import pytest
from fitting import arrays, episodes, perturbed
from numpy.testing import assert_allclose

import jplg
from jplg.structural import Level

NAMES = np.array(["walk", "run", "sit"])
ORDER = np.random.default_rng(0).permutation(180)
LABELS = NAMES.repeat(60)[ORDER]


def system(k):
    return arrays(k) | {"initial_mean": np.array([8.0, -6.0])}


def classes(seed):
    parts = zip(*(episodes(system(k), seed + k) for k in range(3)), strict=True)
    return [np.concatenate(part)[ORDER] for part in parts]


(Y, U), (NEW_Y, NEW_U) = classes(10), classes(20)


def accuracy(models):
    return (np.sort(NAMES)[jplg.log_likelihood(models[:, None], NEW_Y, NEW_U).argmax(0)] == LABELS).mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ce_gives_each_class_its_own_estimate_on_one_skyline():
    models = jplg.ce(Y, U, dim=2, groups=LABELS)
    for place, name in enumerate(np.sort(NAMES)):
        alone = jplg.ce(Y[name == LABELS], U[name == LABELS], skyline=models.skyline)
        assert_allclose(jplg.log_likelihood(models[place], Y, U), jplg.log_likelihood(alone, Y, U), rtol=1e-8)
    assert accuracy(models) > 0.9


@pytest.mark.parametrize("dim", [2, None])
@pytest.mark.slow
def test_fit_classifies_and_each_model_scores_what_it_says(dim, tmp_path):
    result = jplg.fit(Y, U, dim=dim, groups=list(LABELS))
    assert result.groups == ("run", "sit", "walk") and result.model.dim == 2
    scores = np.asarray(jplg.log_likelihood(result.model[:, None], Y, U))
    assert_allclose(result.log_likelihood, (scores * (np.sort(NAMES)[:, None] == LABELS)).sum(1))
    truths = [jplg.log_likelihood(jplg.LDS(**system(k)), Y, U)[NAMES[k] == LABELS].sum() for k in (1, 2, 0)]
    assert (result.log_likelihood > np.array(truths) - 3).all() and accuracy(result.model) > 0.97
    assert list(result.table()["group"]) == ["run", "sit", "walk"] and "3 PLG models" in str(result)
    jplg.save(tmp_path / "classes", result.model)
    assert accuracy(jplg.load(tmp_path / "classes")) == accuracy(result.model)
    again = jplg.fit(Y, U, groups=LABELS, start=result)
    assert (again.log_likelihood > result.log_likelihood - 0.5).all()


@pytest.mark.slow
def test_refine_finds_each_groups_own_maximum_from_ragged_data():
    start, kept = jplg.LDS(**perturbed(arrays(0))), np.arange(180) % 7 + 6
    y, u = ([row[:count] for row, count in zip(part, kept, strict=True)] for part in (Y, U))
    settings = {"trainable": ("R", "observation_offset")}
    result = jplg.refine(start, y, u, groups=LABELS, **settings)
    own = np.flatnonzero(LABELS == "sit")
    alone = jplg.refine(start, *(data := [[part[k] for k in own] for part in (y, u)]), **settings)
    assert result.converged.all()
    assert_allclose(result.series(1).log_likelihood, alone.log_likelihood, atol=1e-3)
    errors = jplg.standard_errors(result, y, u, groups=LABELS).error.R[1]
    assert_allclose(errors, jplg.standard_errors(alone, *data).error.R, rtol=0.01)


def level(p):
    return jplg.LDS(A=1, H=1, Q=p["Q"], R=p["R"], initial_mean=0, initial_cov=jplg.Diffuse())


RIVERS = jplg.datasets.nile().y.reshape(4, 25, 1)
START = {"Q": jplg.Positive(1e3), "R": jplg.Positive(1e4)}


@pytest.mark.slow
def test_a_structure_and_a_function_of_your_own_agree():
    groups = [7, 2, 7, 2]
    named = jplg.fit(RIVERS, structure=Level(), groups=groups)
    own = jplg.maximize_likelihood(level, START, RIVERS, groups=groups)
    assert named.groups == own.groups == (2, 7)
    assert_allclose(named.log_likelihood, own.log_likelihood, atol=1e-4)
    assert_allclose(
        named.log_likelihood[1], jplg.fit(RIVERS[::2], structure=Level()).log_likelihood, atol=1e-4
    )


@pytest.mark.slow
def test_groups_under_jit():
    def fitted(y):
        return jplg.maximize_likelihood(level, START, y, groups=[7, 2, 7, 2]).log_likelihood

    assert_allclose(jax.jit(fitted)(RIVERS), fitted(RIVERS), atol=1e-3)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0, 1], "a label for each series"),
        ([0, 1, np.nan, 1], "no label for series 2"),
        (["a", None, "b", "a"], "no label for series 1"),
        (["a", 1, "b", 1], "mixes text and numbers"),
    ],
)
def test_bad_labels_are_refused(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jplg.fit(RIVERS, structure=Level(), groups=groups)


def test_a_group_that_cannot_be_learned_is_named():
    with pytest.raises(ValueError, match=r"group 'rare'.*too few episodes"):
        jplg.ce(Y, U, dim=2, groups=["rare"] * 2 + ["usual"] * 178)
