"""`Trainable`: whatever an optimiser does to its leaves, the model stays valid."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fitting import arrays, episodes, perturbed
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jplg
from jplg.structural import Level, Noise, Regression

SYSTEM = arrays(0)
Y, U = episodes(SYSTEM, 1)
OFF_DIAGONAL = ~np.eye(2, dtype=bool)


def lds(**changes):
    return jplg.LDS(**SYSTEM | changes)


def curved():
    noises = {name: SYSTEM[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
    return jplg.Nonlinear(f=lambda x, u: jnp.tanh(x), h=lambda x, u: x, **noises)


CASES = {
    "plain": (lds, {}),
    "correlated": (lambda: lds(cross_cov=np.full((2, 2), 0.02)), {}),
    "correlated, R held": (lambda: lds(cross_cov=np.full((2, 2), 0.02)), {"fixed": "R"}),
    "diagonal": (lambda: lds(R=jplg.Diagonal([1.0, 2.0])), {}),
    "covariances held": (lds, {"fixed": {"R": OFF_DIAGONAL, "Q": ~OFF_DIAGONAL}}),
    "singular": (lambda: lds(Q=np.ones((2, 2))), {}),
    "stationary": (lambda: lds(initial_cov=jplg.Stationary()), {}),
    "diffuse": (lambda: lds(initial_cov=jplg.Diffuse([0], 2.0)), {}),
    "batch": (lambda: lds(Q=np.stack([SYSTEM["Q"], 2 * SYSTEM["Q"]])[:, None]), {}),
    "plg": (lambda: jplg.PLG.from_lds(lds()), {}),
    "regimes": (lambda: jplg.Switching([lds(), lds(Q=np.eye(2))], [[0.9, 0.1], [0.3, 0.7]]), {}),
    "nonlinear": (curved, {}),
    "counts": (lambda: jplg.with_density(lds(R=np.zeros((2, 2))), jplg.NegativeBinomial(0.3)), {}),
    "regression": (lambda: (Level(1.0) + Regression() + Noise(1.0)).model(inputs=1), {}),
}


def shaken(free, seed, size):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + size * rng.normal(size=leaf.shape), free)


def covariances(model):
    for part in getattr(model, "models", [model.to_lds() if isinstance(model, jplg.PLG) else model]):
        if getattr(part, "cross_cov", None) is not None:
            yield np.block([[part.R, part.cross_cov.T], [part.cross_cov, part.Q]])
        for cov in (part.Q, part.R, part.initial_cov):
            for leaf in jax.tree.leaves(cov):
                yield np.diag(leaf) if isinstance(cov, jplg.Diagonal) else leaf


@pytest.mark.parametrize(
    "case", [pytest.param(a, marks=[pytest.mark.slow] * (k > 1)) for k, a in enumerate(CASES)]
)
def test_it_starts_at_the_model_and_any_step_leaves_that_valid(case):
    model = CASES[case][0]()
    free = jplg.Trainable(model, **CASES[case][1])
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-10, atol=1e-12), free.model, model)

    @given(st.integers(0, 1000), st.sampled_from([0.1, 1.0, 5.0]))
    @settings(max_examples=8)
    def check(seed, size):
        moved = shaken(free, seed, size).model
        for cov in covariances(moved):
            assert_allclose(cov, cov.mT)
            assert np.linalg.eigvalsh(cov).min() >= -1e-12 * np.abs(cov).max()
        if case == "stationary":
            assert np.abs(np.linalg.eigvals(moved.A)).max() < 1
        if case == "regimes":
            assert (moved.transition > 0).all() and np.allclose(moved.transition.sum(1), 1)
        if case == "counts":
            assert moved.density.dispersion > 0

    check()


def test_what_is_held_stays_even_under_weight_decay():
    free = jplg.Trainable(lds(R=np.eye(2)), fixed={"A": True, "R": OFF_DIAGONAL, "H": [[1, 0], [0, 0]]})
    moved = jax.tree.map(lambda leaf: 0.5 * leaf, shaken(free, 0, 1.0)).model
    assert_array_equal(moved.A, SYSTEM["A"])
    assert (moved.R[OFF_DIAGONAL] == 0).all() and (np.diag(moved.R) != 1).all()
    assert_array_equal(np.asarray(moved.H) == SYSTEM["H"], [[True, False], [False, False]])
    assert len(jax.tree.leaves(jplg.Trainable(lds(), trainable=("Q", "B")))) == 2


@pytest.mark.slow
def test_adam_in_the_users_own_loop_reaches_the_maximum(float32):
    y, u, optimizer = Y.astype("f"), U.astype("f"), optax.adam(optax.cosine_decay_schedule(0.1, 2000))
    start = jplg.LDS(**perturbed(SYSTEM))

    @jax.jit
    @jax.numpy_dtype_promotion("standard")  # For the schedule.
    def train(free):
        def step(carry, _):
            free, state = carry
            loss, gradient = jax.value_and_grad(lambda a: -jplg.log_likelihood(a.model, y, u).sum())(free)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(free, updates), state), loss

        return jax.lax.scan(step, (free, optimizer.init(free)), length=2000)

    (free, _), losses = train(jplg.Trainable(start))
    assert np.isfinite(losses).all()
    assert jplg.log_likelihood(free.model, Y, U).sum() > jplg.refine(start, Y, U).log_likelihood - 0.5


@pytest.mark.slow
def test_it_can_be_built_under_a_trace_and_stored(tmp_path):
    def variance(scale):
        free = jplg.Trainable(lds(Q=scale * SYSTEM["Q"]), trainable="Q")
        return optax.apply_updates(free, jax.grad(lambda own: -own.model.Q.sum() / 9)(free)).model.Q

    assert_allclose(jax.vmap(variance)(jnp.array([1.0, 4.0]))[1], variance(4.0))
    eqx.tree_serialise_leaves(tmp_path / "free", trained := shaken(jplg.Trainable(lds()), 0, 1.0))
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "free", jplg.Trainable(lds())), trained)


@pytest.mark.slow
def test_traced_arrays_are_held_under_weight_decay_too():
    optimizer = optax.adamw(0.1, weight_decay=1.0)

    @jax.jit
    @jax.numpy_dtype_promotion("standard")
    def step(free, state):
        updates, state = optimizer.update(jax.grad(lambda a: a.model.Q.sum())(free), state, free)
        return optax.apply_updates(free, updates), state

    def train(model):
        free = jplg.Trainable(model, fixed={"A": True, "R": OFF_DIAGONAL})
        return jax.lax.fori_loop(0, 5, lambda _, carry: step(*carry), (free, optimizer.init(free)))[0].model

    models = jplg.stack([lds(), lds(A=SYSTEM["A"] / 2)])
    for transform in (jax.jit, jax.vmap):
        found = transform(train)(models)
        assert_array_equal(found.A, models.A)
        assert_array_equal(found.R[:, OFF_DIAGONAL], models.R[:, OFF_DIAGONAL])
        assert (found.Q[:, 0, 0] < models.Q[:, 0, 0]).all()
        assert_allclose(transform(jplg.Trainable)(models).model.Q, models.Q)
        with pytest.raises(ValueError, match="left their jit or vmap"):
            _ = transform(lambda model: jplg.Trainable(model, fixed="A"))(models).model


@pytest.mark.slow
def test_a_gp_keeps_its_data():
    x = np.linspace(-1, 1, 5)[:, None]
    gp = jplg.GP(x, np.sin(x), lengthscales=1.0, signal_variance=1.0, noise_variance=0.1)
    model = jplg.Nonlinear(f=gp, h=lambda x, u: x, Q=1, R=1, initial_mean=0, initial_cov=1)
    moved = shaken(jplg.Trainable(model), 0, 5.0).model.f
    assert_array_equal(moved.x, gp.x)
    assert (moved.lengthscales > 0).all() and (moved.lengthscales != 1).all()


@pytest.mark.slow
def test_refine_takes_regimes():
    def build(p):
        still = {"A": 0, "H": 0, "Q": 0, "initial_mean": 0, "initial_cov": 0}
        regimes = [jplg.LDS(**still, R=p["R"][k], observation_offset=p["means"][k]) for k in range(2)]
        return jplg.Switching(regimes, p["chain"])

    y = np.tile(np.repeat([0, 4], [30, 10]), 5) + np.random.default_rng(0).normal(size=200)
    start = {"means": np.array([1.0, 3.0]), "R": np.ones(2), "chain": np.array([[0.8, 0.2], [0.2, 0.8]])}
    wrapped = start | {"R": jplg.Positive(start["R"]), "chain": jplg.Stochastic(start["chain"])}
    expected = jplg.maximize_likelihood(build, wrapped, y)
    found = jplg.refine(build(start), y, trainable=("R", "observation_offset", "transition"))
    assert found.converged and found.parameter_count == expected.parameter_count == 6
    assert_allclose(found.log_likelihood, expected.log_likelihood, atol=1e-4)
    errors = jplg.standard_errors(found, y).error.transition
    assert_allclose(errors, jplg.standard_errors(expected, y).error["chain"], rtol=0.01)
    # The regimes are so far apart that their changes can be counted: 5 in 150 steps, and 4 in 49.
    counted = np.sqrt([5 * 145 / 150**3, 4 * 45 / 49**3])
    assert_allclose(errors[:, 0], counted, rtol=0.15)


@pytest.mark.slow
def test_refine_takes_a_regression():
    flow, dam = jplg.datasets.nile().y, np.arange(1871, 1971) >= 1899
    expected = jplg.fit(flow, dam, structure=Level(500.0) + Regression(diffuse=True))
    start = (Level(500.0) + Regression(diffuse=True) + Noise(1.0)).model(inputs=1)
    found = jplg.refine(start, flow, dam, trainable="R")
    assert found.converged and type(found.model) is type(start)
    assert_allclose(found.log_likelihood, expected.log_likelihood, atol=1e-4)
