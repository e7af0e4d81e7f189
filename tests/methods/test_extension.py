"""Sigma points, a method and a linear model, written as a user would: on public names alone."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg

slow = pytest.mark.slow
KEY, Y, U = jax.random.key(0), np.array([0.3, np.nan, 0.9, -0.2]), np.array([1.0, 0.0, -1.0, 0.5])
AXES = np.sqrt(1.5) * np.concatenate([np.zeros((1, 2)), np.eye(2), -np.eye(2)])
MASSES = np.array([-1 / 3] + [1 / 3] * 4)
SWING = jplg.Nonlinear(
    f=lambda x, u: x + 0.3 * jnp.array([x[1], -jnp.sin(x[0])]),
    h=lambda x, u: jnp.sin(x[:1]),
    Q=0.05 * np.eye(2),
    R=0.1,
    initial_mean=[0.5, 0],
    initial_cov=0.2 * np.eye(2),
)


class Tangent(jplg.GaussianMethod):
    def moments(self, function, mean, cov):
        slope = jax.jacfwd(function)(mean)
        return function(mean), slope @ cov @ slope.T, cov @ slope.T


class Cooling(jplg.LinearModel):
    rate: jax.Array

    def to_lds(self):
        return jplg.LDS(A=jnp.exp(-self.rate), B=0.5, H=1, Q=0.2, R=0.1, initial_mean=0, initial_cov=1)


def moments(result):
    return result.mean, result.cov


def online(model, method, u=None):
    belief, score = jplg.update(model, jplg.initial_belief(model, method=method), 0.3, method=method)
    return moments(jplg.predict(model, belief, u, method=method)), score


METHOD_VERBS = {
    "moments": lambda m: moments(jplg.moments(jnp.cos, SWING.initial_mean, SWING.initial_cov, method=m)),
    "filter": lambda m: moments(jplg.filter(SWING, Y, method=m)),
    "smooth": lambda m: moments(jplg.smooth(SWING, Y, method=m)),
    "forecast": lambda m: moments(jplg.forecast(SWING, Y, steps=2, method=m)),
    "online": lambda m: online(SWING, m),
    "utility": lambda m: jplg.expected_utility(SWING, lambda x: jnp.cos(x[0]), 3, method=m).value,
    "gradient": lambda m: jax.grad(lambda y: jplg.log_likelihood(SWING, y, method=m))(np.nan_to_num(Y)),
}


@pytest.mark.parametrize("verb", ["moments", *(pytest.param(v, marks=slow) for v in list(METHOD_VERBS)[1:])])
@pytest.mark.parametrize(
    ("own", "built_in"),
    [(jplg.SigmaPoints(AXES, MASSES), jplg.Unscented(1, 0, -0.5)), (Tangent(), jplg.Extended())],
    ids=["points", "method"],
)
def test_a_method_of_ones_own(own, built_in, verb):
    chex.assert_trees_all_close(METHOD_VERBS[verb](own), METHOD_VERBS[verb](built_in), atol=1e-9)


MODEL_VERBS = {
    "filter": lambda m: moments(jplg.filter(m, Y, U)),
    "smooth": lambda m: moments(jplg.smooth(m, Y, U)),
    "forecast": lambda m: moments(jplg.forecast(m, Y[:2], U, steps=2)),
    "online": lambda m: online(m, None, 1.0),
    "sample": lambda m: jplg.sample(m, KEY, 4, U).observations,
    "propagate": lambda m: moments(jplg.propagate(m, 4, U, method=jplg.Particles(9, KEY))),
    "gate": lambda m: jplg.log_likelihood(m, Y, U, method=jplg.Gated(jplg.Extended())),
    "diagnostics": lambda m: (jplg.poles(m), jplg.predict_ahead(m, Y, U, steps=2).mean),
    "steady state": lambda m: jplg.steady_state(m).gain,
}


@pytest.mark.parametrize("verb", ["filter", *(pytest.param(v, marks=slow) for v in list(MODEL_VERBS)[1:])])
def test_a_linear_model_of_ones_own(verb):
    model = Cooling(jnp.array(0.2, float))
    chex.assert_trees_all_close(MODEL_VERBS[verb](model), MODEL_VERBS[verb](model.to_lds()), atol=1e-12)


@slow
def test_gradients_come_back_by_its_own_parameters():
    total = jax.jit(jax.value_and_grad(lambda model: jplg.log_likelihood(model, Y, U)))
    low, middle, high = (total(Cooling(jnp.array(0.2 + step, float))) for step in (-1e-6, 0, 1e-6))
    np.testing.assert_allclose(middle[1].rate, (high[0] - low[0]) / 2e-6, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jplg.SigmaPoints(AXES, 2 * MASSES), "sum to one"),
        (lambda: jplg.SigmaPoints(AXES + 1, MASSES), "mean of zero"),
        (lambda: jplg.SigmaPoints(2 * AXES, MASSES), "identity as covariance"),
        (lambda: jplg.moments(jnp.cos, 0.0, 1.0, method=jplg.SigmaPoints(AXES, MASSES)), "have 2 dimension"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
