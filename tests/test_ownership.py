"""No call keeps a user's array, or any memory."""

import gc
import inspect

import equinox as eqx
import jax
import numpy as np
import pytest
from oracle import random_arrays, random_data

import jplg
from jplg import control, structural

KEY = jax.random.key(0)
ARRAYS = random_arrays(0, 2, 1, 1)
Y, U, EYE = random_data(1, (60, 1)), random_data(2, (60, 1)), np.eye(2)
QUIET = {"progress": False, "max_steps": 2}


def swing(x, u):
    return 0.9 * jax.numpy.sin(x) + u


def first(x, u):
    return x[:1]


def cost(x, u):
    return x @ x + u @ u


def lds(own, **others):
    return jplg.LDS(**jax.tree.map(own, ARRAYS) | others)


def nonlinear(own):
    names = ("Q", "R", "initial_mean", "initial_cov")
    return jplg.Nonlinear(f=swing, h=first, **{name: own(ARRAYS[name]) for name in names})


def belief(own):
    return jplg.initial_belief(lds(own), own([1, 2]), own(EYE))


def on_data(verb, model=lds, **options):
    return lambda own: verb(model(own), own(Y), own(U), **options)


def walk(params):
    return jplg.LDS(A=1, H=1, Q=params["Q"], R=1, initial_mean=params["start"], initial_cov=1)


def levels(own):
    return jplg.fit(own(Y), structure=structural.Level())


# Each is given a function that marks the user's arrays.
CALLS = {
    "LDS": lambda own: lds(own, Q=jplg.PerStep(own([EYE] * 3)), R=jplg.Diagonal(own([2]))),
    "Diffuse": lambda own: lds(own, initial_cov=jplg.Diffuse([0], own([[2]]))),
    "Nonlinear": nonlinear,
    "PLG": lambda own: jplg.PLG(
        skyline=[(1, 0)],
        G=own([[0.5]]),
        J=own([[1]]),
        Sigma_eta=own([[1]]),
        C_eta=own([[0]]),
        mu0=own([0]),
        Sigma0=own([[1]]),
    ),
    "Switching": lambda own: jplg.Switching([lds(own)] * 2, own(EYE), own([0.5, 0.5])),
    "GP": lambda own: jplg.GP(
        own(U), own(Y), lengthscales=own([1]), signal_variance=own([1]), noise_variance=own([1])
    ),
    "constraints": lambda own: (
        jplg.Positive(own([1])),
        jplg.Bounded(own([1]), own([0]), own([2])),
        jplg.PositiveDefinite(own(EYE)),
        jplg.Stochastic(own([0.5, 0.5])),
    ),
    "SigmaPoints": lambda own: jplg.moments(
        jax.numpy.sin, 0.5, 1.0, method=jplg.SigmaPoints(own([[1], [-1]]), own([0.5, 0.5]))
    ),
    "Localization": lambda own: jplg.Localization(own([0, 1]), own([0]), 1.0),
    "policies": lambda own: (
        control.LinearPolicy(own(EYE), own([0, 1])),
        control.RBFPolicy(own(EYE), own(EYE), own([1, 1])),
        control.Squash(own([1])),
    ),
    "costs": lambda own: [
        kind(own([0, 1]), own(EYE)) for kind in (control.QuadraticCost, control.SaturatingCost)
    ],
    "parts": lambda own: (
        structural.Level(own([1]))
        + structural.ARIMA((1, 0, 0), ar=own([0.5]))
        + structural.Regression(coefficients=own([1]))
    ),
    "replace": lambda own: belief(own).replace(mean=own([3, 4]), cov=own(2 * EYE)),
    "initial_belief": belief,
    "update": lambda own: jplg.update(lds(own), belief(own), own([1]), own([1]), R=own([[2]])),
    "innovation": lambda own: jplg.innovation(lds(own), belief(own), own([1]), own([1]), R=own([[2]])),
    "predict": lambda own: jplg.predict(lds(own), belief(own), own([1])),
    "log_likelihood": on_data(jplg.log_likelihood, nonlinear, method=jplg.Extended()),
    "filter": on_data(jplg.filter),
    "smooth": on_data(jplg.smooth),
    "forecast": lambda own: jplg.forecast(lds(own), own(Y[:-3]), own(U), steps=3),
    "by_step": lambda own: jplg.by_step(own([0, 2]), own(EYE), 3),
    "discretize": lambda own: jplg.discretize(
        0.1,
        Q=own(EYE),
        A=own(-EYE),
        H=own([[1, 0]]),
        R=own([[1]]),
        initial_mean=own([0, 0]),
        initial_cov=own(EYE),
    ),
    "with_density": lambda own: jplg.with_density(lds(own, R=0), lambda y, signal: -((y - signal) ** 2)),
    "components": lambda own: jplg.components(levels(own), own(Y)),
    "stack": lambda own: jplg.stack([lds(own), lds(own)]),
    "Trainable": lambda own: jplg.Trainable(lds(own), fixed="A"),
    "to_system": lambda own: jplg.to_system(lds(own)).system[:4],
    "poles": lambda own: jplg.poles(lds(own)),
    "iv": lambda own: jplg.iv(own(np.cumsum(Y, 0) + U), dim=1),
}
SLOW_CALLS = {
    **{
        verb.__name__: on_data(verb)
        for verb in (jplg.backtest, jplg.check_residuals, jplg.predict_ahead, jplg.simulate)
    },
    **{verb.__name__: on_data(verb, trainable="Q", **QUIET) for verb in (jplg.em, jplg.refine)},
    **{
        verb.__name__: lambda own, verb=verb: verb(lds(own), 3)
        for verb in (jplg.impulse_response, jplg.step_response)
    },
    "fit": levels,
    "ce": lambda own: jplg.ce(own(random_data(0, (900, 6, 1)) + 9 * 0.5 ** np.arange(6)[:, None]), dim=1),
    "choose_order": lambda own: np.float64([jplg.choose_order(own(Y)).dim]),
    "standard_errors": lambda own: jplg.standard_errors(levels(own), own(Y)),
    "maximize_likelihood": lambda own: jplg.maximize_likelihood(
        walk, {"Q": jplg.Positive(own(1)), "start": own([0])}, own(Y), **QUIET
    ),
    "frequency_response": lambda own: jplg.frequency_response(lds(own), own([0.1, 0.2])),
    "steady_state": lambda own: jplg.steady_state(lds(own)),
    "solve_lyapunov": lambda own: jplg.solve_lyapunov(own(EYE / 2), own(EYE)),
    "solve_riccati": lambda own: jplg.solve_riccati(*(own(EYE) for _ in range(4))),
    "linearize": lambda own: jplg.linearize(nonlinear(own), own([0, 1]), own([0])),
    "moments": lambda own: jplg.moments(jax.numpy.sin, own([0, 1]), own(EYE)),
    "nees": lambda own: jplg.nees(on_data(jplg.filter)(own), own(np.c_[Y, U])),
    "sample": lambda own: jplg.sample(lds(own), KEY, 60, own(U)),
    "sample_posterior": lambda own: jplg.sample_posterior(lds(own), KEY, own(Y), own(U)),
    "propagate": lambda own: jplg.propagate(lds(own), 60, own(U)),
    "expected_utility": lambda own: jplg.expected_utility(lds(own), lambda y: y @ y, 60, own(U)),
    "lqr": lambda own: jplg.lqr(lds(own), own(EYE), own([[1]]), setpoint=own([0, 0])),
    "ilqr": lambda own: jplg.ilqr(lds(own), cost, own([1, 1]), inputs=own(U[:3])),
    "mpc": lambda own: jplg.mpc(lds(own), cost, inputs=own(U[:3]), input_limits=(own([-1]), own([1]))),
    "closed_loop": lambda own: jplg.closed_loop(
        lds(own, D=None), lambda belief, data: data, KEY, 60, data=own(U)
    ),
    "expected_cost": lambda own: jplg.expected_cost(
        lds(own, D=None), lambda belief: belief.mean[:1] / 9, lambda x, u, y: cost(x, u), 3
    ),
}


def test_every_public_function_is_listed():
    functions = {name for name in jplg.__all__ if inspect.isfunction(getattr(jplg, name))}
    assert functions - CALLS.keys() - SLOW_CALLS.keys() == {"load", "save", "using", "which_path"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "dtype", "x64"),
    [
        *((name, np.float64, False) for name in CALLS),
        *((name, np.float32, False) for name in CALLS),
        *((name, np.float64, True) for name in CALLS),
        *(pytest.param(name, np.float32, False, marks=pytest.mark.slow) for name in SLOW_CALLS),
    ],
)
def test_no_argument_is_aliased(name, dtype, x64):
    owned = []

    def own(values):
        """JAX takes over memory that is aligned to 64 bytes."""
        memory = np.empty(np.size(values) * 8 + 64, np.uint8)
        owned.append(np.ndarray(np.shape(values), dtype, memory, -memory.ctypes.data % 64))
        owned[-1][...] = values
        return owned[-1]

    call = (CALLS | SLOW_CALLS)[name]
    with jax.enable_x64(x64):
        expected = call(lambda values: np.array(values, dtype))
        found = call(own)
        for array in owned:
            array[...] = 12345
    found, expected = (jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array)) for tree in (found, expected))
    assert owned and found
    np.testing.assert_equal(jax.device_get(found), jax.device_get(expected))


@pytest.mark.parametrize("value", [np.int32([5]), np.array([True]), np.float16([5]), 5])
def test_a_leaf_of_another_type_is_read_as_its_value(value):
    model = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=np.float64(value), initial_cov=1)
    edited = eqx.tree_at(lambda m: m.initial_mean, model, jax.numpy.asarray(value).reshape(1))
    for score in (jplg.log_likelihood, jax.jit(jplg.log_likelihood)):
        assert score(edited, Y) == score(model, Y)


@pytest.mark.parametrize(
    ("linear", "steps"),
    [
        (True, 150),
        *(pytest.param(kind, 10_000, marks=pytest.mark.slow) for kind in (True, False)),
    ],
)
def test_online_steps_hold_memory_flat(linear, steps, float32):
    rest = {"Q": 1, "R": 1, "initial_mean": 0, "initial_cov": 1}
    model = (
        jplg.LDS(A=0.5, H=1, **rest) if linear else jplg.Nonlinear(f=lambda x, u: -x, h=first, dt=0.1, **rest)
    )
    method, options = (None, {}) if linear else (jplg.Extended(), {"dt": 0.2})

    def held_after(count):
        for k in range(0, count, 2):
            if k % 10 == 0:
                state = jplg.initial_belief(model, mean=[k], method=method)
            state, _ = jplg.update(model, state, 1.0, R=1.0 + k, method=method)
            state = jplg.predict(model, state, method=method, **options)
        gc.collect()
        return len(gc.get_objects()), len(jax.live_arrays())

    before = held_after(120)
    after = held_after(steps)
    assert after[0] < before[0] + 100 and after[1] < before[1] + 20


def test_no_tracer_is_kept():
    model = nonlinear(np.asarray)
    with jax.checking_leaks():
        jax.eval_shape(
            lambda R: jplg.update(model, jplg.initial_belief(model, mean=[R, R]), 1.0, [0.0], R=R), 2.0
        )
