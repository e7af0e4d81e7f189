"""`to_system`, run by SciPy and by python-control."""

import control
import jax
import numpy as np
import pytest
from fitting import arrays
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal

import jplg

U = np.random.default_rng(0).normal(size=(20, 2))


def noiseless(model):
    return jplg.forecast(model, np.full((1, 2), np.nan), U, steps=19).mean


@given(st.integers(0, 100), st.booleans(), st.sampled_from([1e-6, 1.0, 1e6]))
@settings(max_examples=10)
def test_both_libraries_give_the_models_own_run(seed, as_plg, unit):
    system = arrays(seed, n=3, l=2) | {"state_offset": [1, 2, 3], "D": np.ones((2, 2))}
    T = np.diag([1, unit, 1])
    system |= {name: T @ system[name] for name in ("B", "state_offset", "initial_mean")}
    system |= {"A": T @ system["A"] / np.diag(T), "H": system["H"] / np.diag(T)}
    model = jplg.LDS(**system | {name: T @ system[name] @ T for name in ("Q", "initial_cov")})
    model = jplg.PLG.from_lds(model) if as_plg else model
    plant = jplg.to_system(model, dt=0.5)
    assert not plant.input.any() and control.ss(*plant.system).dt == 0.5
    by_scipy = signal.dlsim(plant.system, U, x0=plant.initial_state)[1]
    by_control = control.forced_response(control.ss(*plant.system), None, U.T, plant.initial_state).outputs.T
    for run in (by_scipy, by_control):
        assert_allclose(run[1:] + plant.output, noiseless(model), rtol=1e-6, atol=1e-6)


def falling(B):
    return jplg.LDS(**arrays(0, l=2) | {"A": [[1, 0.1], [0, 1]], "B": B, "state_offset": [0, -0.98]})


def test_an_integrator_rests_at_the_input_that_holds_it():
    plant = jplg.to_system(model := falling([[0, 0], [0.1, 0]]))
    assert_allclose(plant.input, [9.8, 0])
    run = signal.dlsim(plant.system, U - plant.input, x0=plant.initial_state)[1]
    assert_allclose(run[1:] + plant.output, noiseless(model))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jplg.to_system(falling(np.zeros((2, 2)))), "no point of rest"),
        (lambda: jplg.to_system(jplg.stack([falling(np.eye(2))] * 2)), r"model\[k\]"),
        (lambda: jplg.to_system(jplg.LDS(**arrays(0) | {"B": None})), "no inputs"),
        (lambda: jplg.to_system(falling(np.eye(2)), dt=0), "above zero"),
        (lambda: jax.jit(jplg.to_system)(falling(np.eye(2))), "traced"),
    ],
)
def test_what_is_no_plant_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
