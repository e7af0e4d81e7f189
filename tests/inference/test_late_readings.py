"""Late readings where a covariance is singular or infinite, and more of them than a step has rows for."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jplg

pytestmark = pytest.mark.slow
LAG, STEPS = 5, 14


@jax.jit(static_argnums=4)
def deliver(arrays, y, u, delays, diffuse=False):
    """Row t arrives `delays[t]` steps late. Gives the last states, the log-likelihood and the status."""
    model = jplg.LDS(**arrays | ({"initial_cov": jplg.Diffuse()} if diffuse else {}))

    def step(belief, t):
        def receive(belief, age):
            age, due = jnp.minimum(age, t), (age <= t) & (delays[t - age] == age)
            return jplg.update(model, belief, jnp.where(due, y[t - age], jnp.nan), age=age)

        belief, scores = jax.lax.scan(receive, belief, jnp.arange(LAG + 1))
        return jplg.predict(model, belief, u[t]), scores

    belief, scores = jax.lax.scan(step, jplg.initial_belief(model, lag=LAG), jnp.arange(STEPS))
    past = belief.past(jnp.arange(LAG, -1, -1))
    return past.mean, past.cov, scores.sum()


def hard_case(kind, seed):
    """A model whose states have units from 0.01 to 100; those units; and data."""
    rng = np.random.default_rng(seed)
    A, H, G = rng.normal(size=(5, 5)), rng.normal(size=(2, 5)), rng.normal(size=(5, 5))
    A, Q, R, start = A / np.abs(np.linalg.eigvals(A)).max(), G @ G.T / 10, np.eye(2) / 2, np.eye(5)
    if kind == "hidden":  # Two directions never have any variance.
        turn, some, A[3:, :3] = np.linalg.qr(G)[0], np.diag([1, 1, 1, 0, 0]), 0
        A, Q, start = (turn @ a @ turn.T for a in (A, some @ Q @ some, some))
    elif kind == "decaying":
        A, Q = A * rng.uniform(0.1, 1), 0 * Q
    elif kind == "ARMA":
        A, noise = np.c_[A[:, 0] / 2, np.eye(5, 4)], np.r_[1, G[0, 1:] / 3]
        Q, H[0], R[0, 0] = np.outer(noise, noise), np.eye(5)[0], 0
    else:  # A damped trend and a season.
        A = np.zeros((5, 5))
        A[:2, :2], A[2, 2:], A[3, 2], A[4, 3] = [[1, rng.uniform(0.1, 2)], [0, rng.uniform(0.7, 1)]], -1, 1, 1
        H = np.array([[1, 0, 1, 0, 0], np.eye(5)[rng.integers(5)]])
    units, y = 10 ** rng.uniform(-2, 2, 5), rng.normal(size=(STEPS + 1, 2))
    covs = {
        name: (a + a.T) / 2 * np.outer(units, units) for name, a in {"Q": Q, "initial_cov": start}.items()
    }
    arrays = dict(
        A=A * units[:, None] / units, B=units[:, None], H=H / units, R=R, initial_mean=units, **covs
    )
    y[rng.random(y.shape) < 0.25] = np.nan
    return arrays, units, y, rng.normal(size=(STEPS + 1, 1)), rng.integers(0, LAG + 1, STEPS + 1)


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.parametrize("kind", ["hidden", "decaying", "ARMA", "diffuse"])
@settings(max_examples=40)
@given(st.integers(0, 10_000))
def test_singular_and_infinite_covariances_give_the_sorted_record(kind, wide, seed):
    arrays, units, y, u, delays = hard_case(kind, seed)
    arrived = np.where((np.arange(STEPS + 1) + delays < STEPS)[:, None], y, np.nan)
    if kind == "diffuse":
        wanted = jplg.smooth(jplg.LDS(**arrays | {"initial_cov": jplg.Diffuse()}), arrived, u)
        assume(wanted.status == 0)  # Gaps may leave a state undetermined.
    else:
        wanted = oracle.posterior(arrays, arrived, u)
    with jax.enable_x64(wide):
        mean, cov, total = map(np.asarray, deliver(arrays, y, u, delays, kind == "diffuse"))
    squares, tolerance = np.outer(units, units), 1e-8 if wide else 2e-3
    chex.assert_trees_all_close(
        (mean / units, cov / squares, float(total)),
        (
            np.asarray(wanted.mean)[-LAG - 1 :] / units,
            np.asarray(wanted.cov)[-LAG - 1 :] / squares,
            float(wanted.log_likelihood),
        ),
        atol=tolerance,
        rtol=tolerance,
    )


REPEATS = 7
CROWDED = oracle.random_arrays(0, n=3, m=2, l=1) | {"H": np.array([[1.0, 0, 0], [300, 200, 0]])}
CROWDED |= {"R": np.array([[1, 100], [100, 4e4]]), "D": np.zeros((2, 1))}
MANY = oracle.random_data(1, (REPEATS, 2), gaps=0.15) * [1, 200]


def crowded(arrays, many):
    """A late reading, then many at the next step, which never see the last state."""
    model, u = jplg.LDS(**arrays), np.zeros(1)
    belief = jplg.predict(model, jplg.initial_belief(model, lag=2), u)
    belief, scores = jax.lax.scan(
        lambda belief, y: jplg.update(model, belief, y, u), belief.broadcast(many.shape[1:-1]), many
    )
    belief, score = jplg.update(model, jplg.predict(model, belief, u), [1.0, 100], u, age=2)
    return belief.mean, belief.past(2).cov, scores.sum(0) + score


def side_by_side(arrays, many):
    wide = {name: jnp.tile(arrays[name], (REPEATS, 1)) for name in "HD"} | {
        "R": jnp.kron(np.eye(REPEATS), arrays["R"])
    }
    y = np.full((3, 2 * REPEATS), np.nan)
    y[0, :2], y[1] = [1.0, 100], many.ravel()
    found = oracle.posterior(arrays | wide, y, np.zeros((3, 1)), jnp)
    return found.mean[2], found.cov[0], found.log_likelihood


@pytest.mark.parametrize("path", ["auto", "scan"])
def test_more_readings_than_rows(path):
    tracks = np.stack([MANY, np.where(np.arange(REPEATS)[:, None] < 2, MANY, np.nan), MANY[::-1]], 1)
    with jplg.using(path):
        found, alone = jax.jit(crowded)(CROWDED, tracks), jax.jit(crowded)(CROWDED, MANY)
    chex.assert_trees_all_close(alone, side_by_side(CROWDED, MANY), atol=1e-9)
    for k in range(3):
        chex.assert_trees_all_close(
            tuple(a[k] for a in found), side_by_side(CROWDED, tracks[:, k]), atol=1e-9
        )


def test_the_gradient_with_more_readings_than_rows():
    found, wanted = (
        jax.grad(lambda a, f=f: sum(x.sum() for x in f(a, MANY))) for f in (crowded, side_by_side)
    )
    found, wanted = jax.jit(found)(CROWDED), wanted(CROWDED)
    wanted |= {name: (wanted[name] + wanted[name].T) / 2 for name in ("Q", "R", "initial_cov")}
    chex.assert_trees_all_close(found, wanted, atol=1e-7)


def test_second_derivatives_by_the_sensors_are_right_or_nan():
    def total(function, scales, many):
        arrays = CROWDED | {"Q": scales[0] * CROWDED["Q"], "H": CROWDED["H"] + (scales[1] - 1)}
        return function(arrays, many)[2]

    hessian = jax.jit(jax.hessian(lambda scales, many: total(crowded, scales, many)))
    for count in (2, REPEATS):
        many = np.where(np.arange(REPEATS)[:, None] < count, MANY, np.nan)
        found, wanted = hessian(np.ones(2), many), jax.hessian(total, 1)(side_by_side, np.ones(2), many)
        assert np.isnan(found[1, 1]) == (count == REPEATS)
        np.testing.assert_allclose(np.where(np.isnan(found), wanted, found), wanted, rtol=1e-7)
        assert np.isfinite(found[0, 0])


def test_an_edit_keeps_what_the_present_had_read():
    """Doubling the error is a transition of its own."""
    model = jplg.LDS(A=0.5, H=1, Q=3, R=1, initial_mean=0, initial_cov=1)
    belief = jplg.update(model, jplg.predict(model, jplg.initial_belief(model, lag=1)), 2.0)[0]
    edited = belief.replace(mean=7.0, cov=4 * belief.cov)
    plain, found = (jplg.update(model, a, -1.0, age=1) for a in (belief, edited))
    wanted = 7 + 2 * (plain[0].mean - belief.mean), 4 * plain[0].cov, plain[1]
    chex.assert_trees_all_close((found[0].mean, found[0].cov, found[1]), wanted, atol=1e-12)


@jax.jit(static_argnums=0)
def edited_midway(linear, arrays, y, more):
    """Each step's belief, and what running the remembered steps again makes of it."""
    A, H = arrays["A"], arrays["H"]
    noises = {name: arrays[name] for name in ("Q", "R", "initial_mean", "initial_cov")}
    if linear:
        model = jplg.LDS(A=A, H=H, **noises)
    else:
        model = jplg.Nonlinear(f=lambda x, u: A @ x, h=lambda x, u: H @ x, **noises)

    def step(belief, t):
        belief = jplg.update(model, belief, y[t])[0]
        belief = jax.lax.cond(t == 8, lambda: belief.replace(cov=2 * belief.cov + more), lambda: belief)
        return jplg.predict(model, belief), [(a.mean, a.cov) for a in (belief, belief.past(0))]

    return jax.lax.scan(step, jplg.initial_belief(model, lag=LAG), jnp.arange(STEPS))[1]


@pytest.mark.parametrize(("linear", "wide"), [(True, True), (False, False)])
def test_singular_covariances_are_remembered_through_an_edit(linear, wide):
    for kind, seed in itertools.product(["hidden", "decaying", "ARMA"], range(60)):
        arrays, units, y, *_ = hard_case(kind, seed)
        with jax.enable_x64(wide):
            found = edited_midway(linear, arrays, y, np.diag(units**2) / 10)
        scaled = [(np.array(mean) / units, np.array(cov) / np.outer(units, units)) for mean, cov in found]
        chex.assert_tree_all_finite(scaled)
        chex.assert_trees_all_close(*scaled, rtol=0, atol=1e-6 if wide else 1e-2)


@jax.jit
def read_and_edited(model, y, factors):
    """Within one step, the readings of each row and then an edit; and the replay of all that."""

    def step(belief, row):
        belief = jax.lax.scan(lambda belief, y: jplg.update(model, belief, y), belief, row[0])[0]
        return belief.replace(cov=row[1] * belief.cov), None

    belief = jax.lax.scan(step, jplg.predict(model, jplg.initial_belief(model, lag=1)), (y, factors))[0]
    deviation = jnp.sqrt(jnp.diag(belief.cov))
    return [(a.mean / deviation, a.cov / jnp.outer(deviation, deviation)) for a in (belief, belief.past(0))]


@pytest.mark.slow
def test_precise_readings_are_remembered_through_edits(float32):
    model = jplg.LDS(A=1, H=1, Q=0, R=1e-4, initial_mean=0, initial_cov=1)
    y = 0.5 + oracle.random_data(0, (3, 3, 1)) / 100
    chex.assert_trees_all_close(*read_and_edited(model, y, np.full(3, 1e4)), rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("wide", [True, False])
def test_an_edit_that_float32_cannot_remember_fails(wide):
    """The state's error is the reading's noise, which goes with the process noise."""
    with jax.enable_x64(wide):
        model = jplg.LDS(A=1, H=1, Q=1, R=1e-4, cross_cov=9e-3, initial_mean=0, initial_cov=1)

        @jax.jit
        def edited(factor):
            belief = jplg.update(model, jplg.predict(model, jplg.initial_belief(model, lag=1)), 0.0)[0]
            return [a.replace(cov=factor * a.cov).status for a in (belief, jplg.predict(model, belief))]

        np.testing.assert_array_equal(edited(100.0), [0, 0])
        np.testing.assert_array_equal(edited(1e8), [0 if wide else jplg.Status.ROUNDING, 0])


@pytest.mark.slow
def test_an_edit_hides_no_diffuse_direction_behind_rounding():
    rng = np.random.default_rng(0)
    for _ in range(200):
        H = rng.normal(size=(4, 4)) * (rng.random((4, 4)) < 0.4) + np.eye(4)
        start = jplg.Diffuse([0, 1], np.eye(2))
        model = jplg.LDS(A=np.eye(4), H=H, Q=0 * H, R=np.eye(4), initial_mean=np.zeros(4), initial_cov=start)
        y = rng.normal(size=(3, 4, 4))
        y[1:][rng.random((2, 4, 4)) < 0.7] = np.nan
        chex.assert_trees_all_close(*read_and_edited(model, y, np.full(3, 2.0)), rtol=0, atol=1e-8)


def test_sigma_points_remember_a_state_that_decays_until_its_variance_underflows(float32):
    A, Q = np.array([[0.1, 0], [1, 0.9]]), np.diag([0, 1.0])
    arrays = dict(A=A, H=np.ones((1, 2)), Q=Q, R=np.eye(1), initial_mean=np.ones(2), initial_cov=np.eye(2))
    model = jplg.Nonlinear(
        f=lambda x, u: jnp.array([0.1 * x[0], x[0] + 0.9 * x[1]]),
        h=lambda x, u: x.sum(keepdims=True),
        **{name: a for name, a in arrays.items() if name not in "AH"},
    )

    def step(belief, y):
        belief = jplg.update(model, jplg.predict(model, belief), y, age=1)[0]
        return belief, belief.mean

    y = oracle.random_data(0, (30, 1))
    found = jax.lax.scan(step, jplg.initial_belief(model, lag=2), y)[1]
    wanted = jplg.filter(jplg.LDS(**arrays), y).mean
    np.testing.assert_allclose(found, np.array(wanted) @ A.T, atol=1e-4)


@jax.jit
def crowded_start(arrays, first, many):
    """The present, and its replay, after one reading and more than the step has rows for."""
    model = jplg.LDS(**arrays | {"initial_cov": jplg.Diffuse([0], np.eye(2))})
    belief = jplg.update(model, jplg.initial_belief(model, lag=1), first, R=arrays["R"] * 1e-28)[0]
    belief = jax.lax.scan(lambda belief, y: jplg.update(model, belief, y), belief, many)[0]
    return [(a.mean, a.cov) for a in (belief, belief.past(0))]


@pytest.mark.parametrize("path", ["auto", "scan"])
def test_more_readings_than_rows_under_a_diffuse_start_and_beside_an_exact_one(path):
    for seed in range(20):
        arrays = {
            name: a for name, a in oracle.random_arrays(seed, n=3, m=2, l=1).items() if name not in "BD"
        }
        first = np.array([1.0 if seed % 2 else np.nan, np.nan])
        with jplg.using(path):
            chex.assert_trees_all_close(*crowded_start(arrays, first, MANY / [1, 200]), atol=1e-9)


def test_a_row_may_hold_sensors_of_any_units(float32):
    """An edit rewrites the step's readings in units of their noise, and the next step's are far smaller."""
    unit = 1e-7
    tiny, plain = (
        jplg.LDS(A=1, H=[[a], [a]], Q=1, R=a * a * np.eye(2), initial_mean=0, initial_cov=1)
        for a in (unit, 1)
    )

    def run(model, unit):
        belief = jplg.predict(model, jplg.update(model, jplg.initial_belief(model, lag=2), unit)[0])
        belief = jplg.update(model, belief, 2 * unit)[0].replace(cov=4.0)
        belief = jplg.update(model, jplg.predict(model, belief), 3 * unit)[0]
        belief = jplg.update(model, belief, -unit, age=2)[0]
        return belief.mean, belief.cov

    run = jax.jit(run)
    chex.assert_trees_all_close(run(tiny, np.full(2, unit)), run(plain, np.ones(2)), rtol=1e-5)
