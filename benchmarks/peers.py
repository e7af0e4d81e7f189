"""The other libraries, each set up to do jplg's job on a dictionary of a model's arrays."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from cuthbertlib.kalman import filtering as cuthbert
from dynamax.linear_gaussian_ssm import inference as dynamax
from statsmodels.tools.sm_exceptions import OutputWarning
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

# About a smoothed output that is not compared.
warnings.simplefilter("ignore", OutputWarning)


def dynamax_model(a):
    return dynamax.make_lgssm_params(a["initial_mean"], a["initial_cov"], a["A"], a["Q"], a["H"], a["R"])


def dynamax_filter(arrays, y):
    return dynamax.lgssm_filter(dynamax_model(arrays), y)


def dynamax_smoother(arrays, y):
    return dynamax.lgssm_smoother(dynamax_model(arrays), y)


def dynamax_likelihood(arrays, y):
    return dynamax_filter(arrays, y).marginal_loglik


def cuthbert_likelihood(arrays, y):
    """A scan over cuthbertlib's square-root steps, which skip missing readings."""
    A, H = arrays["A"], arrays["H"]
    Q, R, P = (jnp.linalg.cholesky(arrays[name]) for name in ("Q", "R", "initial_cov"))

    def step(state, reading):
        state, log_likelihood = cuthbert.update(*state, H, jnp.zeros(len(H)), R, reading)
        return cuthbert.predict(*state, A, jnp.zeros(len(A)), Q), log_likelihood

    return jax.lax.scan(step, (arrays["initial_mean"], P), y)[1].sum()


def statsmodels_filters(arrays, y):
    """Its conventional filter and its univariate one. Either may be the faster."""
    arrays = jax.tree.map(lambda a: np.asarray(a, float), arrays)
    n = len(arrays["A"])
    for univariate in (False, True):
        model = KalmanSmoother(y.shape[1], n, transition=arrays["A"], design=arrays["H"], selection=np.eye(n))
        model["state_cov"], model["obs_cov"] = arrays["Q"], arrays["R"]
        model.bind(np.array(y, float))
        model.initialize_known(arrays["initial_mean"], arrays["initial_cov"])
        model.filter_univariate = univariate
        yield model


def numpy_step(a, belief, y):
    """The textbook update and predict, in covariance form."""
    mean, cov = belief
    across = cov @ a["H"].T
    gain = across @ np.linalg.inv(a["H"] @ across + a["R"])
    mean, cov = mean + gain @ (y - a["H"] @ mean), cov - gain @ across.T
    return a["A"] @ mean, a["A"] @ cov @ a["A"].T + a["Q"]
