"""Common mistakes get an error that names them."""

import os

import jax
import numpy as np
import pytest

import jplg

REST = {"Q": 1, "R": 1, "initial_mean": 0, "initial_cov": 1}
WALK = jplg.LDS(A=1, B=1, H=1, **REST)
KEY, Y = jax.random.key(0), np.zeros((3, 5, 1))


def bent(f):
    return jplg.Nonlinear(f=f, h=lambda x, u: x, **REST)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jplg.PerStep(jplg.Diagonal(np.ones((5, 2)))), r"Diagonal\(PerStep"),
        (lambda: jplg.Switching([WALK] * 2, jplg.PerStep(np.ones((5, 2, 2)) / 2)), "transition"),
        (lambda: jplg.filter(bent(lambda x, u: np.sin(x)), Y), r"jax\.numpy"),
        (lambda: jplg.filter(jplg.LDS(A=np.ones((4, 1, 1)), H=1, **REST), [Y[0], Y[0, :2], Y[0]]), r"4.*3"),
        (lambda: jplg.closed_loop(WALK, lambda belief, gain: gain, KEY, 3), "gain"),
        (lambda: jplg.save(os.devnull, bent(lambda x, u: x)), "functions"),
        (lambda: jplg.sample_posterior(WALK, KEY, Y, Y, shape=4), r"shape=\(draws, 1\)"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
