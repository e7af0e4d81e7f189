"""The kernel's half steps, and loops that XLA runs as one function, give what the plain scan gives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplg
from jplg._jax import loops
from jplg._native import library
from jplg._native.lanes import OPERATIONS, operate

slow = pytest.mark.slow
pytestmark = pytest.mark.kernel
METHODS = {"extended": jplg.Extended(), "unscented": jplg.Unscented(1, 2, 0.5)}
COUNT, STEPS = 11, 5


def robot(p):
    """Its heading is an angle. The range is NaN for a negative input, which fails that trajectory."""

    def f(x, u):
        return x + p["speed"] * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[0] * x[0]])

    def h(x, u):
        dx, dy = p["beacon"] - x[:2]
        return jnp.array([jnp.sqrt(u[0] * (dx**2 + dy**2)), jnp.arctan2(dy, dx) - x[2], x[0] * x[1]])

    return jplg.Nonlinear(
        f=f,
        h=h,
        Q=p["Q"],
        R=jplg.PerStep(p["R"]),
        initial_mean=p["mean"],
        initial_cov=p["cov"],
        state_angles=[2],
        observation_angles=[1],
    )


def awkward():
    """Gaps, early ends, correlated sensors, singular covariances, a failure, and an odd batch size."""
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(2, COUNT, 3, 3)) * (rng.random((2, COUNT, 1, 3)) < 0.7)
    y = rng.normal(size=(COUNT, STEPS, 3)) * 0.3 + [3, -2.5, 0]
    y[rng.random(y.shape) < 0.25], y[1, 3:], y[2] = np.nan, np.nan, np.nan
    u = rng.uniform(0.5, 1, (COUNT, STEPS, 1))
    u[0, 1], u[1, 4] = -1, -1
    Q, cov = 0.02 * roots @ roots.mT
    R = (0.1 + 0.2 * np.eye(3)) * np.linspace(1, 2, STEPS)[:, None, None]
    return {
        "speed": 0.5,
        "beacon": np.array([2.0, 2]),
        "Q": Q,
        "R": R,
        "mean": np.array([0, 0.1, 3.1]),
        "cov": cov,
        "y": y,
        "u": u,
    }


def lowered(function, arguments, path="auto"):
    """With no loop as one function, which would take the place of the half steps."""
    with pytest.MonkeyPatch.context() as patch, jplg.using(path):
        patch.setattr(loops, "for_one_kernel", lambda *_: None)
        return jax.jit(lambda *given: function(*given)).lower(*arguments)


def both(operation, function, *arguments):
    natively, purely = lowered(function, arguments), lowered(function, arguments, "scan")
    assert f"operation = {OPERATIONS.index(operation)} : i32" in natively.as_text()
    assert library.LANES_TARGET not in purely.as_text()
    return natively.compile()(*arguments), purely.compile()(*arguments)


@slow
@pytest.mark.parametrize("name", ["extended", "unscented"])
def test_likelihood_and_gradient(name):
    def total(p):
        each = jplg.log_likelihood(robot(p), p["y"], p["u"], method=METHODS[name])
        return jnp.where(jnp.isfinite(each), each * np.linspace(1, 2, COUNT), 0).sum(), each

    found, wanted = both("step adjoint", jax.grad(total, has_aux=True), awkward())
    assert np.isfinite(found[1]).tolist() == [False] + [True] * (COUNT - 1)
    chex.assert_tree_all_finite(found[0])
    chex.assert_trees_all_close(found, wanted, rtol=1e-7, atol=1e-8)


@slow
def test_filter():
    def run(p):
        found = jplg.filter(robot(p), p["y"], p["u"], method=jplg.Cubature())
        fields = (
            "mean",
            "cov",
            "observation_mean",
            "observation_cov",
            "standardized_residual",
            "log_likelihood",
        )
        return found.status, [getattr(found, field)[2:] for field in fields]

    chex.assert_trees_all_close(*both("step", run, awkward()), rtol=1e-9, atol=1e-10)


@slow
def test_awkward_trajectories_take_a_late_reading_with_or_without_the_jacobian():
    def run(p):
        model, y, u = robot(p), p["y"], p["u"]
        belief = jplg.initial_belief(model, lag=1).broadcast((COUNT,))
        belief = jplg.predict(model, jplg.update(model, belief, y[:, 0], u[:, 0])[0], u[:, 1])
        belief, score = jplg.update(model, belief, y[:, 1], u[:, 0], age=1)
        return belief.status, belief.mean, belief.cov, score

    # Some variances are too small for sigma points. Then none is, though one state may be known.
    some = awkward()
    kept = np.arange(3) != np.arange(COUNT)[:, None] % 4
    every = some | {"cov": (some["cov"] + 0.01 * np.eye(3)) * kept[:, None] * kept[..., None]}
    cases = jax.tree.map(lambda *a: np.stack(a), some, every)
    found, wanted = both("regression", lambda cases: jax.lax.map(run, cases), cases)
    chex.assert_trees_all_close(*jax.tree.map(lambda a: a[:, 1:], (found, wanted)), rtol=1e-9, atol=1e-10)


@slow
def test_one_at_a_time_and_under_vmap():
    p = awkward() | {"Q": np.diag([0, 0.1, 0.1]), "cov": np.diag([0.1, 0, 0.1])}
    one = jax.jit(jax.grad(lambda p, y, u: jplg.log_likelihood(robot(p), y, u, method=METHODS["extended"])))
    together = jax.jit(jax.vmap(one, (None, 0, 0)))(p, p["y"], p["u"])
    for k in (0, 1, 10):
        alone = one(p, p["y"][k], p["u"][k])
        chex.assert_trees_all_close(alone, jax.tree.map(lambda a, k=k: a[k], together), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("n", "width", "count"),
    [(2, 300, 1), *(pytest.param(*sizes, marks=slow) for sizes in [(3, 4, 3), (8, 4, 1), (16, 4, 1)])],
)
def test_a_small_loop_runs_as_one_function(n, width, count):
    """The larger sizes have sums and products that XLA would hand to a library, and then abort."""
    rng = np.random.default_rng(n)
    p = {"centres": rng.normal(size=(width, n)), "Q": 0.1 * np.eye(n), "y": rng.normal(size=(count, 20, 1))}
    p["y"][:, 3] = np.nan

    def loss(p):
        model = jplg.Nonlinear(
            f=lambda x, u: 0.5 * x + jnp.tanh(x[None] - p["centres"]).mean(0),
            h=lambda x, u: jnp.arcsinh(x[:1]) + x[-1:],
            Q=p["Q"],
            R=np.eye(1),
            initial_mean=np.zeros(n),
            initial_cov=np.eye(n),
        )
        found = jplg.filter(model, p["y"], method=METHODS["extended"])
        return (found.mean**2).sum() + found.log_likelihood.sum()

    fused, plain = jax.jit(jax.grad(loss)).lower(p), lowered(jax.grad(loss), [p], "scan")
    assert fused.as_text().count("xla_cpu_small_call") >= (2 if n < 16 else 1)
    assert "xla_cpu_small_call" not in plain.as_text()
    chex.assert_trees_all_close(fused.compile()(p), plain.compile()(p), rtol=1e-9, atol=1e-11)


def test_a_noiseless_sensor_read_twice_is_singular():
    model = jplg.Nonlinear(f=lambda x, u: x, h=lambda x, u: x, Q=0, R=0, initial_mean=0, initial_cov=1)
    assert jplg.which_path(model, [1.0], method=jplg.Extended()) == "native"
    assert jplg.filter(model, [1.0, 1.0], method=jplg.Extended()).status == jplg.Status.SINGULAR


@pytest.fixture(params=library.INSTRUCTION_SETS, scope="module")
def instruction_set(request):
    yield library.choose_instruction_set(request.param)
    library.choose_instruction_set(library.INSTRUCTION_SETS[-1])


@settings(max_examples=20)
@given(
    st.sampled_from([1, 2, 5, 9, 51]),
    st.integers(1, 7),
    st.sampled_from([1, 3, 17]),
    st.sampled_from([np.float32, np.float64]),
)
def test_rotations_and_factors_at_awkward_sizes(instruction_set, rows, width, lanes, dtype):
    rng, pivots = np.random.default_rng(rows), (rows + 1) // 2
    head = (np.abs(rng.normal(size=(rows, pivots, 1))) * np.tri(rows, pivots)[..., None]).astype(dtype)
    body = rng.normal(size=(rows, width, lanes)).astype(dtype)
    shapes = [(rows, pivots), (rows - pivots, width), (width, pivots), (width, width)]
    lower, leftover, rotation, _ = operate(
        "triangle", [head, body, np.ones((0, 1), bool)], [(shape, dtype) for shape in shapes]
    )

    def outer(a, b=None):
        return np.einsum("ik...,jk...->ij...", a, a if b is None else b)

    tolerance = 300 * np.finfo(dtype).eps * rows
    rest = np.pad(leftover, [(pivots, 0), (0, 0), (0, 0)])
    np.testing.assert_allclose(outer(lower) + outer(rest), outer(head) + outer(body), atol=tolerance)
    np.testing.assert_allclose(outer(lower, rotation)[:pivots], body[:pivots], atol=tolerance)
    root, valid = operate("factor", [outer(body)], [((rows, rows), dtype), ((), bool)])
    assert valid.all()
    np.testing.assert_allclose(outer(root), outer(body), atol=tolerance)
