"""Each scheme's step serves several verbs. Under every method they must tell the same story."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg

KEY = jax.random.key(0)
ARRAYS = {name: a for name, a in random_arrays(0, 2, 2, 1).items() if name != "D"}
NOISES = {name: ARRAYS[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
CHAIN = [[0.9, 0.1], [0.2, 0.8]]


def linear(**changes):
    return jplg.LDS(**ARRAYS | changes)


def curved(**changes):
    functions = {"f": lambda x, u: jnp.sin(x[::-1]) + 0.5 * u[0], "h": lambda x, u: x + 0.1 * x**2}
    return jplg.Nonlinear(**functions | NOISES | changes)


def turning():
    def f(x, u):
        return x + 0.1 * u[0] * jnp.stack([-x[1], x[0], x[3], -x[2]])

    small = {"Q": 0.01 * np.eye(3), "R": np.eye(2), "initial_cov": 0.1 * np.eye(3)}
    return jplg.Nonlinear(
        f=f, h=lambda x, u: x[0] * x[1:3], initial_mean=[1.0, 0, 0, 0], state_rotations=[0], **small
    )


def heavy_tailed(y, x, u):
    return -2 * jnp.log1p((y - x) ** 2 / 3)


CASES = {
    "Kalman": lambda: (linear(), None),
    "correlated": lambda: (linear(cross_cov=0.05 * np.eye(2)), None),
    "gated Kalman": lambda: (linear(), jplg.Gated(jplg.Extended(), probability=0.5)),
    "Extended": lambda: (curved(), jplg.Extended()),
    "Unscented": lambda: (curved(), jplg.Unscented()),
    "Cubature": lambda: (curved(state_angles=[0]), jplg.Cubature()),
    "GaussHermite": lambda: (curved(), jplg.GaussHermite(3)),
    "MomentMatching": lambda: (curved(), jplg.MomentMatching(otherwise=jplg.Cubature())),
    "Iterated": lambda: (curved(), jplg.Iterated(jplg.Extended(), updates=8)),
    "Gated": lambda: (curved(), jplg.Gated(jplg.Cubature(), probability=0.5)),
    "rotations": lambda: (turning(), jplg.Extended()),
    "Laplace": lambda: (curved(log_density=heavy_tailed), jplg.Laplace()),
    "Particles": lambda: (curved(), jplg.Particles(200, KEY)),
    "Ensemble": lambda: (curved(), jplg.Ensemble(8, KEY)),
    "Switching": lambda: (jplg.Switching([linear(), linear(Q=4 * ARRAYS["Q"])], CHAIN), None),
}
QUICK = ("Kalman", "Extended")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_online_steps_and_a_closed_loop_follow_the_filter(name):
    model, method = CASES[name]()
    plant = {"Switching": linear, "Laplace": curved}.get(name, lambda: model)()
    run = jplg.closed_loop(
        plant, lambda belief: -0.3 * belief.mean[:1], KEY, 5, model=model, method=method, dropout=0.3
    )
    y, u = np.asarray(run.observations), np.asarray(run.inputs)
    expected = jplg.filter(model, y, u, method=method)
    assert expected.status == run.status == 0 and np.isnan(y).any() and np.isfinite(y).any()
    assert_close(run.mean, expected.mean, 1e-8)
    assert_close(run.cov, expected.cov, 1e-8)

    belief = jplg.initial_belief(model, method=method)
    for t in range(len(y)):
        belief, score = jplg.update(model, belief, y[t], u[t], method=method)
        assert_close(belief.mean, expected.mean[t], 1e-8)
        assert_close(belief.cov, expected.cov[t], 1e-8)
        assert_close(score, expected.step_log_likelihood[t], 1e-8)
        belief = jplg.predict(model, belief, u[t], method=method)
    assert_close(belief.mean, expected.belief.mean, 1e-8)
    assert jax.tree.structure(belief) == jax.tree.structure(expected.belief)


@pytest.mark.parametrize("name", QUICK)
def test_a_belief_takes_four_arrays_through_a_compiled_step(name):
    model, method = CASES[name]()
    assert len(jax.tree.leaves(jplg.initial_belief(model, method=method))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [2, 24], ids=["copied for each lane", "shared"])
@pytest.mark.parametrize("path", ["auto", "scan"])
def test_a_failure_leaves_the_gradient_by_shared_weights_alone(hidden, path):
    """The second record fails, and the third would only in its padding."""
    weights, y = 0.3 * random_data(0, (2, hidden, 2)), random_data(1, (3, 6, 2))
    u = np.zeros((3, 6, 1))
    u[1, 2] = u[2, 4] = -1e3

    def total(weights, y, u, chosen):
        def f(x, u):
            return jnp.tanh(weights[0] @ x) @ weights[1] * jnp.sqrt(1 + u[0])

        return jplg.log_likelihood(curved(f=f), y, u, method=jplg.Extended())[chosen].sum()

    def gradient(y, u, chosen):
        return jax.jit(jax.grad(functools.partial(total, y=y, u=u, chosen=np.array(chosen))))(weights)

    y[2, 4:] = np.nan
    with jplg.using(path):
        found, expected = gradient(y, u, [0, 2]), gradient(y[::2], 0 * u[::2], [0, 1])
    assert np.isfinite(expected).all() and np.abs(expected).max() > 0.01
    assert_close(found, expected)


@pytest.mark.slow
def test_a_plan_under_jit_can_start_from_a_known_belief_that_was_diffuse():
    model = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
    belief, _ = jplg.update(model, jplg.initial_belief(model), [3.0])

    def first_input(weight):
        return jplg.ilqr(model, lambda x, u: x @ x + weight * u @ u, belief, horizon=2).inputs[0, 0]

    assert_close(jax.jit(first_input)(2.0), -1.0, 1e-8)
