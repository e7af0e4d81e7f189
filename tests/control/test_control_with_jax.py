"""Control, GPs and the PLG under JAX's strict settings and inside `shard_map`. Tracing shows these faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jplg
from jplg import control

KEY, ONE = jax.random.key(0), np.ones((1, 1))


def cart(s):
    return jplg.LDS(A=s, B=1, H=1, Q=1, R=1, initial_mean=s, initial_cov=1)


def bent(s):
    functions = dict(f=lambda x, u: s * jnp.sin(x) + u, h=lambda x, u: x)
    return jplg.Nonlinear(**functions, Q=1, R=1, initial_mean=0, initial_cov=1)


def cost(x, u):
    return x @ x + u @ u


def gp(s):
    return jplg.GP(np.eye(2), jnp.stack([s, s]), lengthscales=s, signal_variance=1, noise_variance=1)


def task():
    goal = control.Chain(control.AngleFeatures([0]), control.SaturatingCost([0, 1], np.eye(2)))
    return control.Task(cost=goal, initial_mean=[0], initial_cov=ONE, steps=2, input_limit=1)


def policy(s):
    return control.Chain(control.RBFPolicy([[0], [1]], s * np.ones((1, 2)), [1]), control.Squash(1))


def queries(s):
    model, points = gp(s), np.ones((3, 2))
    parts = model(points), model.noise_cov(points), model.covariance(points), model.draw(KEY)(points)
    return sum(part.sum() for part in parts) + model.log_evidence()


def plg(s):
    model = jplg.PLG(G=s, J=1, Sigma_eta=1, C_eta=-0.2, mu0=0, Sigma0=2, skyline=[(1, 0)])
    return model.C_eta.sum() + model.to_lds().Q.sum()


CASES = {
    "lqr": lambda s: jplg.lqr(cart(s), 1, 2, setpoint=1).policy(jplg.initial_belief(cart(s)))[0],
    "linearize": lambda s: jplg.linearize(bent(s), [1], [0]).A[0, 0],
    "ilqr": lambda s: jplg.ilqr(bent(s), cost, [1], 3, input_limits=1).inputs.sum(),
    "closed_loop": lambda s: jplg.closed_loop(cart(s), lambda b: -b.mean, KEY, 3, shape=2).inputs.sum(),
    "expected_cost": lambda s: jplg.expected_cost(cart(s), lambda b: -b.mean, lambda x, y, u: x @ x),
    "GP": queries,
    "PLG": plg,
    "pathwise_rollouts": lambda s: control.pathwise_rollouts(
        control.GPDynamics(gp(s)), policy(s), task(), KEY, 2
    ).costs.sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_device_may_have_its_own_model(name):
    mesh, split = jax.make_mesh((1,), ("x",), (AxisType.Auto,)), PartitionSpec("x")
    each = jax.shard_map(lambda s: CASES[name](s[0])[None], mesh=mesh, in_specs=split, out_specs=split)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(jax.grad(lambda s: each(s).sum()), np.array([0.5]))
    assert (found.shape, found.dtype) == ((1,), np.float64)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jplg.closed_loop(cart(0.5), lambda b: b.mean, KEY, 10**6, shape=10**6),
        lambda: jplg.ilqr(cart(0.5), cost, [1], 10**9),
        lambda: jplg.lqr(cart(0.5), 1, 1, horizon=10**9),
    ],
)
def test_a_job_that_no_device_would_hold_is_refused(call):
    with pytest.raises(ValueError, match="Ask for less"):
        call()
