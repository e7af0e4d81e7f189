import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from plg_reference import paper_filter, parameters, random_system

import jplg


def test_an_lds_with_correlated_noise_matches_scipy():
    system = random_system(0, kind="everything")
    A, H, Q, R, N = (system[name] for name in ("A", "H", "Q", "R", "cross_cov"))
    P = scipy.linalg.solve_discrete_are(A.T, H.T, Q, R, s=N)
    S = H @ P @ H.T + R
    gain = np.linalg.solve(S, H @ P).T
    steady = jplg.steady_state(jplg.LDS(**system))
    expected = dict(predicted_cov=P, observation_cov=S, gain=gain, cov=P - gain @ H @ P)
    for name, value in (expected | {"predictor_gain": A @ gain + N @ np.linalg.inv(S)}).items():
        assert_allclose(getattr(steady, name), value, atol=1e-10)


@pytest.mark.slow
def test_a_plg_settles_where_the_papers_recursion_does():
    plg = jplg.PLG.from_lds(jplg.LDS(**random_system(0)))
    p, steady = parameters(plg), jplg.steady_state(plg)
    Sigma = paper_filter(p, np.zeros((300, 2)), np.zeros((300, 1)))[2][-1]
    assert_allclose(steady.cov, Sigma, atol=1e-9)
    assert_allclose(
        steady.gain @ steady.observation_cov, (p["G"] @ Sigma + p["C_eta"].T) @ p["J"].T, atol=1e-9
    )


def level(Q, H=1.0):
    return jplg.LDS(A=1, H=H, Q=Q, R=1, initial_mean=0, initial_cov=1)


@pytest.mark.slow
def test_the_gradient_ignores_a_model_that_has_no_steady_state():
    def gain(q):
        steady = jplg.steady_state(level(q, jnp.array([1.0, 0.0])[:, None, None]))
        return jnp.nansum(steady.gain), steady.status

    slope, status = jax.jit(jax.grad(gain, has_aux=True))(0.5)
    assert_allclose(slope, jax.grad(lambda q: (jnp.sqrt(q**2 + 4 * q) - q) / 2)(0.5), rtol=1e-10)
    assert status.tolist() == [0, jplg.Status.NO_STEADY_STATE]


def test_models_without_a_steady_state_are_refused():
    with pytest.raises(ValueError, match="no steady state"):
        jplg.steady_state(level(1, H=0))
    with pytest.raises(ValueError, match=r"model\.Q is PerStep"):
        jplg.steady_state(level(jplg.PerStep([1, 2])))
