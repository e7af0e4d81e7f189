"""The kernel's L-BFGS against `advance`, which defines it."""

import itertools

import jax
import numpy as np
import pytest

import jplg
from jplg.core import lbfgs

pytestmark = pytest.mark.kernel

COUNT = 14


def awkward_objectives(seed, size, dtype):
    """A kink, a wall, a false gradient, a failure, a constant, and a spell of NaN. The others are smooth."""
    rng, calls = np.random.default_rng(seed), itertools.count()
    weights, centres = np.exp(rng.normal(size=(2, COUNT, size)))
    weights *= np.geomspace(1e-3, 1e2, COUNT)[rng.permutation(COUNT), None]

    def evaluate(position):
        x = position - centres
        value, gradient = (weights * (x**2 / 4 - np.cos(2 * x))).sum(1), weights * (x / 2 + 2 * np.sin(2 * x))
        value[0], gradient[0] = abs(x[0]).sum(), np.sign(x[0])
        value[1] = value[1] if abs(position[1]).max() < 0.1 else np.nan
        gradient[2] *= -1
        gradient[3, 0] = np.inf
        value[4], gradient[4] = 1, 0
        value[5] = np.nan if 4 < next(calls) < 32 else value[5]
        return lbfgs.Point(position, value.astype(dtype), gradient.astype(dtype))

    return evaluate


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("seed", "size", "dense"),
    [(0, 1, True), (1, 5, True), pytest.param(2, 3, False, marks=pytest.mark.slow), (3, 30, True)],
)
def test_every_turn_is_that_of_the_definition(seed, size, dense, dtype):
    evaluate, state = (
        awkward_objectives(seed, size, dtype),
        lbfgs.begin(np.zeros((COUNT, size), dtype), None, dense),
    )
    steps, tolerance = np.arange(COUNT, dtype=np.int32) * 3 + 20, np.full(COUNT, 1e-4, np.float32)
    limits = lbfgs.Limits(steps, tolerance, np.float32(1), 1 + 3 * seed, 2.0 if seed % 2 else np.inf)
    running, endings = np.ones(COUNT, bool), set()
    while running.any():
        with np.errstate(all="ignore"):
            tried = evaluate(lbfgs.trial(state))
            found, state = lbfgs.stepper(state, limits, None)(tried), lbfgs.advance(state, tried, limits)
        for row in np.flatnonzero(running):
            for own, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(state), strict=True):
                scale = np.abs(
                    wanted[row], where=np.isfinite(wanted[row]), out=np.zeros(wanted[row].shape)
                ).max()
                assert own.dtype == wanted.dtype
                np.testing.assert_allclose(own[row], wanted[row], 0, 2000 * np.finfo(dtype).eps * scale)
        endings |= set(state.converged[running & state.done])
        running &= ~state.done
    assert endings == {True, False}


def test_the_kernel_steps_unless_the_scan_is_chosen(monkeypatch):
    state, limits = lbfgs.begin(np.zeros((1, 2))), lbfgs.Limits(10, 1e-6, 1.0)
    tried = lbfgs.Point(np.zeros((1, 2)), np.ones(1), np.array([[3.0, 4.0]]))
    monkeypatch.setattr(lbfgs, "advance", lambda *_: state)
    np.testing.assert_allclose(lbfgs.trial(lbfgs.stepper(state, limits, None)(tried)), [[-0.6, -0.8]])
    assert state.steps == -1
    with jplg.using("scan"):
        assert lbfgs.stepper(state, limits, None)(tried) is state
