"""Derivatives after a diffuse start, against the dense equations that a flat prior borders."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close, random_arrays, random_data
from test_adjoints import FIELDS, weighted, without_loops

import jplg

slow = pytest.mark.slow
PATHS = ["auto", pytest.param("scan", marks=slow)]
KINDS = ("plain", "gaps", "unseen", "weak", "unseen, then weak")
T, LATE = 10, 8


def drawn(kind):
    """Where states go unseen, other readings are scored meanwhile. Any change of A or H would show them."""
    seed = KINDS.index(kind)
    arrays = random_arrays(seed, 4, 3, 1, correlated=True, offsets=True)
    del arrays["initial_cov"]
    arrays["A"] = arrays["A"] / 2 + 0.7 * np.eye(4)  # The oracle loses digits on a state that dies at once.
    A, H, y = arrays["A"], arrays["H"], 5 + random_data(seed, (T, 3), 0.2)
    if kind == "gaps":
        y[:3] = y[4] = np.nan
    if kind.startswith("unseen"):
        A[:2, 2:] = A[2:, :2] = H[:2, 2:] = 0
        H[1], y[0], y[:4, 2], y[4:6, 2] = 2 * H[0], np.nan, np.nan, 3
    if kind == "weak":
        H[1], y[0] = H[0] + 3e-4 * random_data(0, 4), [4, 5, np.nan]
    if kind == "unseen, then weak":
        H[2, 2:], A[2:, 2:] = [1, 0.5], [[1, 1e-3], [0, 0.9995]]
    return arrays | {"y": y, "u": random_data(9, (T, 1))}


def split(point):
    arrays = {name: a for name, a in point.items() if name not in ("y", "u")}
    return jplg.LDS(**arrays, initial_cov=jplg.Diffuse()), point["y"], point["u"]


def reported(verb, point):
    """What has a meaning: of a filter, the steps by which the readings have fixed every state."""
    model, y, u = split(point)
    if verb == "smooth":
        return [getattr(jplg.smooth(model, y, u), name) for name in FIELDS[verb][:-1]]
    if verb == "forecast":
        found = jplg.forecast(model, y[..., :LATE, :], u, steps=T - LATE)
        return [found.mean, found.cov]
    found, late = jplg.filter(model, y, u), (slice(None),) * (y.ndim - 2) + (slice(LATE, None),)
    return [getattr(found, name)[late] for name in (*FIELDS[verb], "step_log_likelihood")]


def dense(verb, point):
    def given(steps):
        arrays = point | {"initial_cov": np.zeros((4, 4)), "diffuse": range(4)}
        return oracle.posterior(
            arrays, np.where(np.arange(T)[:, None] < steps, point["y"], np.nan), point["u"]
        )

    if verb == "smooth":
        return [getattr(given(T), name) for name in FIELDS[verb][:-1]]
    if verb == "forecast":
        return [given(LATE).observation_mean[LATE:], given(LATE).observation_cov[LATE:]]
    rows = []
    for t in range(LATE, T):
        before, now = given(t), given(t + 1)
        moments = now.mean, now.cov, before.mean, before.cov, before.observation_mean, before.observation_cov
        rows.append([a[t] for a in moments] + [now.log_likelihood - before.log_likelihood])
    return [np.stack(a) for a in zip(*rows, strict=True)]


def direction_of(point, seed=0):
    found = {name: random_data(seed + k, a.shape) for k, (name, a) in enumerate(point.items())}
    return found | {name: found[name] + found[name].mT for name in "QR"}


def stacked(points):
    return jax.tree.map(lambda *a: np.stack(a), *points)


@functools.cache
def slopes(verb, kind):
    point, found = drawn(kind), {}
    for name, direction in direction_of(point).items():
        moved = point | {name: point[name] + 1e-30j * direction}
        found[name] = weighted(dense(verb, moved)).imag * 1e30
    return found


def assert_slopes(gradient, verb, kind):
    for name, direction in direction_of(drawn(kind)).items():
        assert_close((gradient[name] * direction).sum(), slopes(verb, kind)[name], 1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("verb", FIELDS)
def test_every_array_on_the_kernel(verb):
    def loss(point):
        fields = reported(verb, point)
        return weighted(fields) if point["y"].ndim == 2 else jax.vmap(weighted)(fields).sum()

    gradient, points = jax.jit(jax.grad(loss)), [drawn(kind) for kind in KINDS]
    together = without_loops(jax.grad(loss), stacked(points))
    for k, (kind, point) in enumerate(zip(KINDS, points, strict=True)):
        assert_slopes(gradient(point), verb, kind)
        assert_slopes({name: a[k] for name, a in together.items()}, verb, kind)
        shared = gradient(point | {"y": np.stack([point["y"]] * 3)})
        assert_slopes({name: a / 3 for name, a in (shared | {"y": shared["y"].sum(0)}).items()}, verb, kind)


@slow
@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_two_orders_on_the_scan(verb):
    first, second = (direction_of(drawn("plain"), seed) for seed in (0, 1))

    def slope(point):
        return jax.jvp(lambda a: weighted(reported(verb, a)), (point,), (first,))[1]

    def exact_slope(point, step=0.0):
        moved = {name: a + 1e-30j * first[name] + step * second[name] for name, a in point.items()}
        return weighted(dense(verb, moved)).imag * 1e30

    both = jax.jit(lambda point: jax.jvp(slope, (point,), (second,)))
    for kind in KINDS:
        assert_close(both(drawn(kind))[0], exact_slope(drawn(kind)), 1e-6)
    point = drawn("unseen")
    assert_close(both(point)[1], (exact_slope(point, 1e-6) - exact_slope(point, -1e-6)) / 2e-6, 1e-6)


def streamed(point):
    """Beliefs that are not yet determined, and means that have no meaning."""
    (model, y, u), found, belief = split(point), [], None
    kept = np.array([kind != "weak" for kind in KINDS], float)[:, None, None]  # Its first means are huge.
    for rows in (slice(2), slice(2, 5)):
        piece = jplg.filter(model, y[..., rows, :], u[..., rows, :], start=belief)
        belief = piece.belief
        found += [piece.log_likelihood, piece.mean * kept, jnp.nan_to_num(piece.innovation) * kept]
    rest = y[..., 5:, :], u[..., 5:, :]
    smoothed = jplg.smooth(model, *rest, start=belief)
    found += [jplg.log_likelihood(model, *rest, start=belief), jplg.log_likelihood(model, y, u)]
    return weighted([*found, smoothed.mean, smoothed.cov])


@slow
@pytest.mark.kernel
def test_the_kernel_agrees_with_the_scan_through_a_streams_beliefs():
    points = stacked([drawn(kind) for kind in KINDS])
    gradient, forward = (
        without_loops(jax.grad(streamed), points),
        jax.jit(functools.partial(jax.jvp, streamed)),
    )
    for name, direction in direction_of(points).items():
        with jplg.using("scan"):
            expected = forward((points,), (jax.tree.map(np.zeros_like, points) | {name: direction},))[1]
        assert_close((gradient[name] * direction).sum(), expected, 1e-6)


@pytest.mark.parametrize("path", PATHS)
def test_a_long_wait_for_the_first_reading_changes_no_gradient(path):
    """The dynamics grow by 1e10 in that time, and so would any rounding along the diffuse directions."""
    arrays = {"A": [[1.02, 0.3], [-0.1, 1]], "H": [[1, 0.3]], "Q": [[0.4, 0.1], [0.1, 0.4]], "R": [[1]]}
    arrays, y = {name: np.float32(a) for name, a in arrays.items()}, np.float32(random_data(0, (30, 1)))

    @jax.jit
    @jax.grad
    def gradient(arrays, y, rows):
        model = jplg.LDS(**arrays, initial_mean=np.zeros(2, np.float32), initial_cov=jplg.Diffuse())
        found = jplg.filter(model, y), jplg.smooth(model, y)
        return jplg.log_likelihood(model, y) + sum(
            (a.mean[rows] ** 2).sum() + a.cov[rows].sum() for a in found
        )

    wait, rows = np.full((1000, 1), np.nan, np.float32), np.arange(10, 30)
    with jplg.using(path):
        late = gradient(arrays, np.concatenate([wait, y]), 1000 + rows)
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), late, gradient(arrays, y, rows))


@pytest.mark.parametrize(
    ("verb", "path"), [("filter", "auto"), ("smooth", "auto"), pytest.param("filter", "scan", marks=slow)]
)
def test_a_failure_spoils_only_its_own_gradient(verb, path):
    @jax.jit
    @jax.grad
    def gradient(arrays, y):
        return weighted(a[1] for a in reported(verb, arrays | {"y": y}))

    for kind in ("unseen", "weak"):
        point = drawn(kind)
        y = np.stack([point["y"] * 1e300, *[point["y"]] * 3])
        with jplg.using(path):
            found = gradient(point, y)
        for name in "AHQR":
            assert_close((found[name] * direction_of(point)[name]).sum(), slopes(verb, kind)[name], 1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_many_sensors_and_ragged_lengths(verb):
    """The kernel reads so many sensors in stages."""
    arrays, lengths = random_arrays(0, 3, 20), np.array([6, 4, 5])
    arrays["H"][:, 2] *= np.arange(20) > 14
    arrays["H"][1] = arrays["H"][0] * (1 + 1e-4 * np.arange(3))
    y, direction = random_data(1, (3, 6, 20), 0.2), random_data(2, (20, 3))
    y[0, 0, :2], y[1, :, 1] = 1, np.nan

    def loss(H):
        model = jplg.LDS(**arrays | {"H": H, "R": jplg.Diagonal(np.ones(20)), "initial_cov": jplg.Diffuse()})
        found = getattr(jplg, verb)(model, [y[k, :n] for k, n in enumerate(lengths)])
        return sum(weighted([found.mean[k, :n], found.cov[k, :n]]) for k, n in enumerate(lengths))

    moved = {"H": arrays["H"] + 1e-30j * direction, "R": np.eye(20), "diffuse": range(3)}
    exact = oracle.filtered if verb == "filter" else oracle.posterior
    each = (exact(arrays | moved, y[k, :n]) for k, n in enumerate(lengths))
    expected = sum(weighted([a.mean, a.cov]) for a in each).imag * 1e30
    assert_close((without_loops(jax.grad(loss), arrays["H"]) * direction).sum(), expected, 1e-6)
