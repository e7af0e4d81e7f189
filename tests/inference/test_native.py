"""The native kernel against the dense joint Gaussian, at sizes that fill its registers badly."""

import contextlib
import subprocess
import sys
import warnings

import jax
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data

import jplg
from jplg._native import library
from jplg.inference import posing
from jplg.inference.backends import kernel
from jplg.inference.backends.choose import linear_pass
from jplg.inference.results import SensorCov

pytestmark = pytest.mark.kernel

COVARIANCES = ("Q", "R", "initial_cov")
CONSTANT = ("lengths", "directions", "dynamics", "initial_status")
TOLERANCE = {np.float64: 1e-9, np.float32: 5e-4}


@contextlib.contextmanager
def kernel_calls(count):
    before = library.calls()
    yield
    assert library.calls() - before == count


def seasonal(seed, n):
    """A level and a season, whose matrix is mostly a shift."""
    A = np.eye(n, k=-1)
    A[0, 0], A[1] = 1, [0, *-np.ones(n - 1)]
    H, Q = np.eye(1, n) + np.eye(1, n, 1), np.diag([0.3, 0.1, *np.zeros(n - 2)])
    return random_arrays(seed, n, 1) | {"A": A, "H": H, "Q": Q}


def sensors(seed, n, m):
    return random_arrays(seed, n, m, 1, offsets=True) | {"R": np.diag(np.linspace(0.5, 2, m) + seed % 2)}


def singular(seed):
    Q = oracle.random_cov(np.random.default_rng(seed), 4, 2)
    return random_arrays(seed, 4, 1) | {"Q": Q, "R": np.zeros((1, 1))}


def varying(seed, steps=6):
    rows = [random_arrays(100 * seed + t, 3, 2, 2, correlated=True, offsets=True) for t in range(steps)]
    per_step = {name: jplg.PerStep(np.stack([row[name] for row in rows])) for name in rows[0]}
    return per_step | {name: rows[0][name] for name in ("initial_mean", "initial_cov")}


MODELS = {
    "scalar": lambda seed: random_arrays(seed, 1, 1),
    "small": lambda seed: random_arrays(seed, 3, 2, 1, offsets=True),
    "correlated": lambda seed: random_arrays(seed, 5, 3, 2, correlated=True, offsets=True),
    "wide": lambda seed: random_arrays(seed, 2, 9, correlated=True),
    "middling": lambda seed: random_arrays(seed, 17, 5),
    "large": lambda seed: random_arrays(seed, 33, 1),
    "singular": lambda seed: singular(seed),
    "seasonal": lambda seed: seasonal(seed, 13),
    "long season": lambda seed: seasonal(seed, 31),
    "sensors": lambda seed: sensors(seed, 3, 19),
    "varying": varying,
}


def problem(name, layout, dtype, steps=6):
    """The arrays of each of some models, those models as one, their readings and their inputs."""
    count = 1 if layout == "alone" else 19
    each = [MODELS[name](k if layout == "separate" else 0) for k in range(count)]
    stacked = jax.tree.map(lambda *a: np.stack(a), *each) if layout == "separate" else each[0]
    model = jplg.LDS(**jax.tree.map(lambda a: a.astype(dtype), stacked))
    m = jplg.models.markers.values(model.H).shape[-2]
    y = random_data(0, (count, steps, m)) + random_data(
        1, (count if layout == "separate" else 1, steps, m), 0.2
    )
    y[-1, -2:] = np.nan
    u = (
        None
        if model.B is None
        else random_data(2, (count, steps, jplg.models.markers.values(model.B).shape[-1]))
    )
    return each, model, y.astype(dtype), None if u is None else u.astype(dtype)


def scores(model, y, u):
    """Each trajectory's derivatives, straight from the kernel, since a gradient would have to be compiled."""
    model, data, _ = jax.tree.map(np.asarray, jplg.inference.arguments.prepare(model, y, u))
    arrays = posing.posed(posing.of_model(model), data, None)
    shapes = {f"by_{name}": a.shape[-3:] for name, a in arrays.items() if name not in CONSTANT}
    return {name[3:]: a for name, a in linear_pass("scores", arrays, shapes).items() if name in shapes}


def everywhere(test):
    for name, values in {
        "name": MODELS,
        "layout": ("alone", "separate", "shared"),
        "dtype": TOLERANCE,
    }.items():
        test = pytest.mark.parametrize(name, values)(test)
    return pytest.mark.usefixtures("instructions")(test)


@everywhere
def test_every_verb(name, layout, dtype):
    each, model, y, u = problem(name, layout, dtype)
    with kernel_calls(4):
        total, filtered, smoothed = (
            verb(model, y, u) for verb in (jplg.log_likelihood, jplg.filter, jplg.smooth)
        )
        forecast = jplg.forecast(model, y[:, :-2], u, steps=2)
    total = np.asarray(total)
    assert total.dtype == filtered.mean.dtype == dtype
    for k in {len(y) // 2, len(y) - 1}:
        inputs = None if u is None else u[k]

        def check(result, field, expected, rows=slice(None), k=k):
            found = getattr(result, f"_{field}" if field.endswith("cov") else field)
            found = np.asarray(found.matrices() if isinstance(found, SensorCov) else found)
            assert_close(found[min(k, len(found) - 1)][rows], expected, TOLERANCE[dtype])

        whole = oracle.posterior(each[k], y[k], inputs)
        assert_close(total[k], whole.log_likelihood, TOLERANCE[dtype])
        for field in ("mean", "cov", "lag_one_cov", "observation_mean", "observation_cov"):
            check(smoothed, field, getattr(whole, field))
        early = oracle.posterior(each[k], np.where(np.arange(6)[:, None] < 4, y[k], np.nan), inputs)
        check(filtered, "mean", early.mean[3], 3)
        check(filtered, "cov", early.cov[3], 3)
        check(filtered, "predicted_mean", early.mean[4], 4)
        check(filtered, "predicted_cov", early.cov[4], 4)
        check(filtered, "observation_cov", early.observation_cov[4], 4)
        check(filtered, "innovation", y[k, 4] - early.observation_mean[4], 4)
        check(forecast, "mean", early.observation_mean[4:])
        check(forecast, "cov", early.observation_cov[4:])
        assert_close(
            np.asarray(filtered.step_log_likelihood)[k, :4].sum(), early.log_likelihood, TOLERANCE[dtype]
        )


@everywhere
def test_scores_by_a_complex_step(name, layout, dtype):
    each, model, y, u = problem(name, layout, dtype)
    found, k = scores(model, y, u), len(y) // 2
    given = each[k] | {"y": y[k].astype(float)} | ({} if u is None else {"u": u[k].astype(float)})
    for field, score in found.items():
        array = np.asarray(jplg.models.markers.values(given[field]))
        direction = np.random.default_rng(0).normal(size=array.shape)
        direction = direction + direction.mT if field in COVARIANCES else direction
        moved = array + 1e-30j * direction
        is_per_step = isinstance(given[field], jplg.PerStep)
        moved = jax.tree.unflatten(jax.tree.structure(given[field]), [moved]) if is_per_step else moved
        point = given | {field: moved}
        expected = oracle.posterior(point, point["y"], point.get("u")).log_likelihood.imag * 1e30
        terms = score[k].reshape(array.shape) * direction
        assert abs(terms.sum() - expected) <= 10 * TOLERANCE[dtype] * max(1, np.abs(terms).sum()), field


def by_differences(function, array, direction, size=1e-6):
    return (function(array + size * direction) - function(array - size * direction)) / (2 * size)


DIFFUSE = {
    "all": lambda: random_arrays(0, 3, 2, correlated=True) | {"initial_cov": jplg.Diffuse()},
    "some": lambda: random_arrays(1, 5, 1, 1) | {"initial_cov": jplg.Diffuse([0, 3], np.eye(3))},
    "sensors": lambda: sensors(0, 3, 19) | {"initial_cov": jplg.Diffuse()},
    "seasonal": lambda: seasonal(0, 13) | {"initial_cov": jplg.Diffuse()},
}


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("layout", ["alone", "separate", "shared"])
@pytest.mark.parametrize("name", DIFFUSE)
def test_a_diffuse_start_is_the_limit_of_a_vague_one(name, layout):
    arrays, count, steps = DIFFUSE[name](), 1 if layout == "alone" else 5, 20
    (m, n), model = arrays["H"].shape, jplg.LDS(**arrays)
    gaps = 0.0 if name == "seasonal" else 0.2
    y = random_data(0, (count, steps, m)) + random_data(
        1, (count if layout == "separate" else 1, steps, m), gaps
    )
    u = None if model.B is None else random_data(2, (steps, 1))
    directions = model.diffuse_directions()
    vague = jplg.LDS(
        **arrays | {"initial_cov": model.finite_initial_cov() + 1e10 * directions @ directions.T}
    )
    found, expected = jplg.smooth(model, y, u), jplg.smooth(vague, y, u)
    for field in ("mean", "_cov", "_lag_one_cov", "observation_mean", "observation_cov"):
        assert_close(getattr(found, field), getattr(expected, field), 1e-6)
    found, expected = (jax.tree.map(np.asarray, jplg.filter(a, y, u)) for a in (model, vague))
    assert (
        np.isnan(found.standardized_residual).sum((1, 2)) == np.isnan(y).sum((1, 2)) + directions.shape[1]
    ).all()
    assert_close(found.step_log_likelihood[:, n + 2 :], expected.step_log_likelihood[:, n + 2 :], 1e-6)
    for field, score in scores(model, y, u).items():
        if field in ("A", "H", "Q", "R"):
            direction = np.random.default_rng(0).normal(size=arrays[field].shape)
            direction = arrays[field] if field in COVARIANCES else direction

            def total(array, field=field):
                return np.asarray(jplg.log_likelihood(jplg.LDS(**arrays | {field: array}), y, u))

            assert_close(
                (score * direction).sum((1, 2, 3)), by_differences(total, arrays[field], direction), 1e-5
            )


@pytest.mark.parametrize(("n", "steps", "gaps"), [(2, 3000, 0.0), (2, 3000, 0.002), (40, 4000, 0.1)])
@pytest.mark.parametrize("count", [1, 4])
def test_long_records_that_settle_or_are_run_twice(n, steps, gaps, count):
    """A model whose arrays are given for every step never settles, and a large one is not stored whole."""
    arrays, y = random_arrays(0, n, 1), random_data(0, (count if n < 9 else 1, steps, 1), gaps)
    model = jplg.LDS(**arrays)
    restless = jplg.LDS(**arrays | {"H": jplg.PerStep(np.tile(arrays["H"], (steps, 1, 1)))})
    direction = np.random.default_rng(0).normal(size=(n, n)) / n

    def total(A):
        return np.asarray(jplg.log_likelihood(jplg.LDS(**arrays | {"A": A}), y))

    assert_close(total(arrays["A"]), jplg.log_likelihood(restless, y), 1e-13)
    assert_close(
        (scores(model, y, None)["A"] * direction).sum((1, 2, 3)),
        by_differences(total, arrays["A"], direction),
        1e-6,
    )
    smoothed, window = jplg.smooth(model, y), slice(steps // 2 - 400, steps // 2 + 400)
    # So far from both its ends, a window's smoother has forgotten them.
    local = jplg.smooth(model, y[:, window])
    for found, expected in ((smoothed.mean, local.mean), (smoothed._cov, local._cov)):
        assert_close(np.asarray(found)[:, steps // 2 - 50 :][:, :100], np.asarray(expected)[:, 350:450])


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("kind", ["forgets", "remembers", "explodes", "goes dark", "diffuse", "fails"])
def test_a_long_series_scored_in_pieces_is_the_sum_of_its_steps(kind, dtype):
    arrays = random_arrays(0, 3, 2, 1, correlated=True, offsets=True)
    y, u = random_data(0, (33_333, 2), 0.1), random_data(1, (33_333, 1))
    if kind in ("remembers", "explodes"):
        A = np.diag([1.0 if kind == "remembers" else 1.2, 0.5, 0.2])
        arrays |= {"A": A, "Q": np.diag([0.0, 1.0, 1.0]), "cross_cov": None}
    if kind == "remembers":  # Were that state driven, the filter itself would gather rounding in it.
        arrays["B"][0] = arrays["state_offset"][0] = 0
    if kind == "goes dark":
        arrays["A"], y[5000:20_000] = np.diag([0.999, 0.5, 0.2]), np.nan
    if kind == "diffuse":
        arrays["initial_cov"] = jplg.Diffuse()
    if kind == "fails":
        y[20_000] = np.finfo(dtype).max / 2
    model, y, u = jax.tree.map(lambda a: a.astype(dtype), (jplg.LDS(**arrays), y, u))
    with warnings.catch_warnings(action="ignore"):  # of the reading that float32 cannot hold
        total, steps = jplg.log_likelihood(model, y, u), jplg.filter(model, y, u).step_log_likelihood
    assert float(total) == pytest.approx(
        np.asarray(steps).sum(dtype=float), rel=20 * float(np.finfo(dtype).eps)
    )


def test_a_slowly_converging_model_is_not_taken_for_settled():
    steps, Q = 300_000, 1e-10
    model = jplg.LDS(
        **{k: np.float32(v) for k, v in dict(A=1, H=1, Q=Q, R=1, initial_mean=0, initial_cov=1).items()}
    )
    variance = np.asarray(jplg.filter(model, np.zeros(steps, np.float32)).predicted_cov)[-1, 0, 0]
    assert variance == pytest.approx(np.sqrt(Q) / np.tanh(np.sqrt(Q) * steps), rel=0.03)


def test_a_grid_of_models_by_ragged_data_gives_each_pair_its_own_answer():
    each = [random_arrays(k, 2, 1) for k in range(3)]
    grid = jplg.LDS(**jax.tree.map(lambda *a: np.stack(a)[:, None], *each))
    items = [random_data(k, (1 + k % 7, 1), 0.1 * (k % 2)) for k in range(21)]
    totals, filtered = np.asarray(jplg.log_likelihood(grid, items)), jplg.filter(grid, items)
    smoothed, gradient = np.asarray(jplg.smooth(grid, items).mean), scores(grid, items, None)["A"]
    for i, k in np.ndindex(3, 21):
        expected, model = oracle.posterior(each[i], items[k]), jplg.LDS(**each[i])
        assert_close(totals[i, k], expected.log_likelihood)
        assert_close(smoothed[i, k, : len(items[k])], expected.mean)
        assert_close(gradient[i, k], scores(model, items[k], None)["A"])
        assert_close(np.asarray(filtered.belief._mean)[i, k], each[i]["A"] @ expected.mean[-1])


def lds_total(arrays, y):
    return jplg.log_likelihood(jplg.LDS(**arrays), y).sum()


def test_value_and_gradient_take_one_call_under_any_transformation():
    arrays, y = random_arrays(0), random_data(0, (4, 5, 2))
    expected = scores(jplg.LDS(**arrays), y, None)["A"][:, 0]
    with kernel_calls(1):
        assert_close(jax.jit(jax.value_and_grad(lds_total))(arrays, y)[1]["A"], expected.sum(0))
    with kernel_calls(1):
        assert_close(jax.jit(jax.vmap(jax.grad(lds_total), (None, 0)))(arrays, y)["A"], expected)
    with kernel_calls(1):
        mapped = jax.jit(jax.jacfwd(lambda A: jax.vmap(lds_total, (None, 0))(arrays | {"A": A}, y)))
        assert_close(mapped(arrays["A"]), expected)


def test_the_scan_can_be_forced_and_is_what_gets_exported():
    arrays, y = random_arrays(0, 1, 1), random_data(0, (3, 1))
    expected = oracle.posterior(arrays, y).log_likelihood
    assert jplg.which_path() == jplg.which_path(jplg.LDS(**arrays), y) == "native"
    with kernel_calls(0):
        with jplg.using("scan"):
            assert jplg.which_path() == "scan"
            assert_close(jax.jit(lds_total)(arrays, y), expected)
        assert_close(jax.export.export(jax.jit(lds_total))(arrays, y).call(arrays, y), expected)


def test_a_failed_trajectory_has_no_gradient_and_spoils_no_other():
    arrays, y = random_arrays(0), random_data(0, (9, 5, 2))
    y[3, 2] = 1e200
    values, gradient = (
        np.asarray(jplg.log_likelihood(jplg.LDS(**arrays), y)),
        scores(jplg.LDS(**arrays), y, None),
    )
    assert values[3] == -np.inf and np.isfinite(np.delete(values, 3)).all()
    assert all(np.isnan(a[3]).all() and np.isfinite(np.delete(a, 3, 0)).all() for a in gradient.values())


@pytest.mark.parametrize("correlated", [False, True])
def test_online_steps_are_the_filter(correlated):
    arrays = random_arrays(0, 3, 2, 1, correlated, offsets=True)
    model, y, u = jplg.LDS(**arrays), random_data(0, (5, 2), 0.3), random_data(1, (5, 1))
    y[2] = np.nan
    expected, belief = oracle.filtered(arrays, y, u), jplg.initial_belief(model)
    for t in range(5):
        with kernel_calls(1):
            belief, _ = jplg.update(model, belief, y[t], u[t])
        assert_close(belief.mean, expected.mean[t])
        assert_close(belief.cov, expected.cov[t])
        belief = jplg.predict(model, belief, u[t])


@pytest.mark.slow
def test_without_the_kernel_there_is_one_notice_and_the_same_answer():
    program = """
import sys
sys.modules["_jplg_kernel"] = None
import jplg
level = jplg.LDS(A=1, H=1, Q=0.1, R=1, initial_mean=0, initial_cov=1)
print(jplg.which_path(), f"{jplg.log_likelihood(level, [4.0, 6.0]):.3f}")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["scan", "-11.419"]
    assert done.stderr.count("native kernel is not in use") == 1


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("slot", "array"),
    [
        ("initial_mean", np.ones((1, 2, 1), np.int32)),
        ("initial_mean", np.ones((1, 2, 1), bool)),
        ("A", np.ones((1, 2, 2), np.float32)),
        ("initial_mean", np.ones((1, 1, 1))),
        ("Q", np.ones((1, 2, 1))),
        ("H", np.ones((3, 1, 2))),
    ],
)
def test_a_buffer_of_the_wrong_type_or_size_is_refused(slot, array, traced):
    shapes = {
        "A": (2, 2),
        "Q": (2, 2),
        "initial_cov": (2, 2),
        "H": (1, 2),
        "R": (1, 1),
        "initial_mean": (2, 1),
    }
    arrays = {name: np.eye(*shape)[None] for name, shape in shapes.items()} | {"y": np.ones((5, 1, 1))}

    def run(arrays):
        return kernel.run("log_likelihood", arrays, {"log_likelihood": (), "status": ()})["log_likelihood"]

    run = jax.jit(run) if traced else run
    assert np.isfinite(run(arrays))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"type|shape"):
        jax.block_until_ready(run(arrays | {slot: array}))


@pytest.mark.slow
def test_ctrl_c_stops_a_long_call():
    program = """
import signal, threading, numpy as np, jplg
I = np.eye(200)
model = jplg.LDS(A=I + 1e-9, H=I[:1], Q=I, R=1, initial_mean=I[0], initial_cov=I)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
threading.Timer(1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
try:
    jplg.log_likelihood(model, np.resize([1.0, np.nan], 10**7))  # Hours of work.
except KeyboardInterrupt:
    assert np.isfinite(jplg.log_likelihood(model, [1.0]))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
