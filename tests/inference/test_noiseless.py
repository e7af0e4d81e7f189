"""A noiseless reading of what is known already fails, however the filter came to know it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("linear", None),
        pytest.param("nonlinear", jplg.Extended(), marks=slow),
        pytest.param("nonlinear", None, marks=slow),
        pytest.param("switching", jplg.Extended(), marks=slow),
    ],
)
@pytest.mark.parametrize("how", ["again", "edited", "given", "resumed"])
def test_a_constraint_that_is_known_is_singular(kind, method, how):
    statuses = jax.jit(jax.vmap(lambda *given: _statuses(kind, method, how, *given)))(*_cases())
    assert (statuses[0] == jplg.Status.OK).all()
    assert (statuses[1] == jplg.Status.SINGULAR).all()


def test_a_nonlinear_belief_remembers_a_vague_start():
    statuses = jax.jit(jax.vmap(lambda *given: _statuses("nonlinear", jplg.Extended(), "again", *given)))
    first, second = statuses(*_cases())
    assert (first == jplg.Status.OK).all() and (second == jplg.Status.SINGULAR).all()


def test_a_covariance_made_tiny_is_still_read():
    model = jplg.LDS(A=1, H=1, Q=1, R=0, initial_mean=0, initial_cov=1)
    belief, score = jplg.update(model, jplg.initial_belief(model).replace(cov=[[1e-60]]), [0.0])
    assert belief.status == jplg.Status.OK
    np.testing.assert_allclose(score, -np.log(2 * np.pi * 1e-60) / 2)


@slow
def test_a_vague_start_leaves_the_variance_of_a_state_with_a_noisy_sensor(float32):
    arrays = {"Q": np.eye(2), "R": np.diag([0, 1.0]), "initial_mean": np.zeros(2)}
    model = jplg.Nonlinear(f=lambda x, u: x, h=lambda x, u: x, initial_cov=np.diag([1, 3e11]), **arrays)
    method = jplg.Extended()

    def step(belief, y):
        return jplg.update(model, jplg.predict(model, belief, method=method), y, method=method)

    belief = jax.lax.scan(step, jplg.initial_belief(model), jnp.zeros((20, 2)))[0]
    np.testing.assert_allclose(belief.cov, np.diag([0, (5**0.5 - 1) / 2]), atol=1e-5)


@slow
def test_a_loop_that_starts_with_the_constraint_known_is_singular():
    H, root, _ = (a[1] for a in _cases())
    root -= np.outer(H[0], H[0] @ root) / (H[0] @ H[0])
    arrays = {"Q": np.eye(3), "R": 0, "initial_mean": np.zeros(3), "initial_cov": root @ root.T}
    model = jplg.Nonlinear(f=lambda x, u: x + u, h=lambda x, u: H[:1] @ x, **arrays)
    run = jplg.closed_loop(model, lambda belief: -belief.mean, jax.random.key(0), 1, method=jplg.Extended())
    assert run.status == jplg.Status.SINGULAR


def _cases(count=24):
    """The first sensor is noiseless, and in half of the cases it reads one state."""
    rng = np.random.default_rng(0)
    H = rng.normal(size=(count, 3, 3))
    H[::2, 0] = np.eye(3)[1]
    return H, 2 * np.eye(3) + rng.uniform(size=(count, 3, 3)), rng.normal(size=(count, 3))


def _statuses(kind, method, how, H, root, y):
    """After all the sensors have been read from a vague start, and after the first is read again."""
    arrays = {"Q": np.zeros((3, 3)), "R": np.diag([0, 0.01, 0.01]), "initial_mean": np.ones(3)}
    arrays["initial_cov"] = 1e6 * root @ root.T
    if kind == "linear":
        model = jplg.LDS(A=np.eye(3), H=H, **arrays)
    else:
        model = jplg.Nonlinear(f=lambda x, u: x, h=lambda x, u: H @ x, **arrays)
    if kind == "switching":
        model = jplg.Switching([model, model], transition=[[0.9, 0.1], [0.2, 0.8]])
    belief, again = jplg.initial_belief(model, method=method), y.at[1:].set(jnp.nan)
    if how == "given":
        root -= jnp.outer(H[0], H[0] @ root) / (H[0] @ H[0])
        belief = belief.replace(cov=root @ root.T)
    else:
        belief = jplg.update(model, belief, y, method=method)[0]
    if how == "edited":
        belief = belief.replace(cov=2 * belief.cov)
    if how == "resumed":
        return belief.status, jplg.filter(model, again[None], method=method, start=belief).status
    return belief.status, jplg.update(model, belief, again, method=method)[0].status
