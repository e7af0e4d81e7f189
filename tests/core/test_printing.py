import jax
import numpy as np

import jplg

LEVEL = jplg.LDS(A=0.5, H=1, Q=0.25, R=1, initial_mean=0, initial_cov=jplg.Stationary())


def test_a_model_shows_its_values_and_leaves_out_what_it_lacks():
    assert "Q=[[0.25]]" in repr(LEVEL) and "Stationary()" in repr(LEVEL) and "None" not in repr(LEVEL)


def test_a_result_shows_public_names_whole_shapes_and_failures():
    y = np.zeros((40, 5, 1))
    assert "cov=float64[40, 5, 1, 1]" in (text := repr(jplg.filter(LEVEL, y))) and "status=OK" in text
    assert " _" not in text
    y[3, 1] = np.inf
    assert "status=INVALID_DATA in 1 of 40" in repr(jax.jit(jplg.filter)(LEVEL, y))


def test_trees_of_other_leaves_print():
    result = jplg.filter(LEVEL, np.zeros((40, 5, 1)))
    for tree in (LEVEL, result):
        assert "float64[" in repr(jax.eval_shape(lambda tree: tree, tree))
        assert "True" in repr(jax.tree.map(lambda _: True, tree))
    texts = []
    jax.eval_shape(lambda result: texts.append(repr(result)), result)
    assert "mean=float64[40, 5, 1]" in texts[0]
