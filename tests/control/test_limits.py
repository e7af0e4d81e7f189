"""Plans within limits on states and moves, and general constraints, against SciPy and finite differences."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jplg

slow = pytest.mark.slow
HORIZON = 10


def linear(A, B, **more):
    n = len(B)
    noises = dict(H=np.eye(n), Q=np.eye(n), R=np.eye(n), initial_mean=np.zeros(n), initial_cov=np.eye(n))
    return jplg.LDS(A=A, B=B, **noises | more)


def random_problem(seed, room=(1, 4)):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(3, 3))
    return {
        "A": A * rng.uniform(0.7, 1.1) / np.abs(np.linalg.eigvals(A)).max(),
        "B": rng.normal(size=(3, 2)),
        "start": rng.normal(size=3),
        "target": 3 * rng.normal(size=3),
        "effort": np.array(10 ** rng.uniform(-2, 0)),
        "inputs": rng.uniform(0.3, 2, (2, 2)) * [[-1], [1]],
        "rates": rng.uniform(0.1, 1, (2, 2)) * [[-1], [1]],
        "states": rng.uniform(*room, (2, 3)) * [[-1], [1]],
        "previous": rng.uniform(-0.3, 0.3, 2),
    }


def planned(p):
    def miss(x):
        return ((x - p["target"]) ** 2).sum()

    limits = dict(input_limits=p["inputs"], rate_limits=p["rates"], state_limits=p["states"])
    return jplg.ilqr(
        linear(p["A"], p["B"]),
        lambda x, u: miss(x) + p["effort"] * u @ u,
        p["start"],
        HORIZON,
        final_cost=miss,
        previous_input=p["previous"],
        **limits,
    )


compiled = jax.jit(planned)


def by_scipy(p):
    """The least sum of the states' excesses, by HiGHS; and the best inputs that have those, by SLSQP."""
    free, effect = [p["start"]], [np.zeros((3, 2 * HORIZON))]
    for t in range(HORIZON):
        free.append(p["A"] @ free[-1])
        effect.append(p["A"] @ effect[-1] + p["B"] @ np.eye(2, 2 * HORIZON, 2 * t))
    free, effect = np.concatenate(free[1:]), np.vstack(effect[1:])
    moves, first = (
        np.eye(2 * HORIZON) - np.eye(2 * HORIZON, k=-2),
        np.r_[p["previous"], np.zeros(2 * HORIZON - 2)],
    )
    inputs, rates, states = (np.tile(p[name], HORIZON) for name in ("inputs", "rates", "states"))
    rows = np.vstack([moves, -moves, effect, -effect])
    room = np.r_[rates[1] + first, -rates[0] - first, states[1] - free, free - states[0]]
    soft = np.vstack([np.zeros((4 * HORIZON, 3 * HORIZON)), *[np.eye(3 * HORIZON)] * 2])
    weights, bounds = np.repeat([0, 1], effect.shape[::-1]), [*inputs.T, *[(0, None)] * len(free)]
    least = scipy.optimize.linprog(weights, np.c_[rows, -soft], room, bounds=bounds)
    guess, excess = np.split(least.x, [2 * HORIZON])

    def cost(u):
        miss = effect @ u + free - np.tile(p["target"], HORIZON)
        return (miss @ miss + p["effort"] * u @ u) / 200, (miss @ effect + p["effort"] * u) / 100

    within = scipy.optimize.LinearConstraint(rows, ub=room + soft @ excess + 1e-11)
    found = scipy.optimize.minimize(cost, guess, jac=True, bounds=inputs.T, constraints=within, tol=1e-15)
    return found.x.reshape(HORIZON, 2), excess.max()


@pytest.mark.slow
@settings(max_examples=30)
@given(st.integers(0, 10_000), st.sampled_from([(1, 4), (0.2, 1)]))
def test_plans_match_scipy_whether_or_not_the_limits_can_be_met(seed, room):
    p = random_problem(seed, room)
    plan, (inputs, violation) = compiled(p), by_scipy(p)
    assert plan.converged and (p["inputs"][0] <= np.min(plan.inputs, 0)).all()
    assert_allclose(plan.inputs, inputs, atol=1e-5)
    assert_allclose(plan.violation, violation, atol=1e-8)


@slow
def test_more_starts_than_a_block_holds_with_one_model():
    p, starts = random_problem(3), np.random.default_rng(0).normal(size=(601, 3))
    plans = jax.jit(jax.vmap(lambda start: planned(p | {"start": start})))(starts)
    assert plans.converged.all()
    for k in (0, 300, 301, 600):
        assert_allclose(plans.inputs[k], by_scipy(p | {"start": starts[k]})[0], atol=1e-5)


@slow
def test_float32_and_the_scan_give_the_same_plans():
    problems = jax.tree.map(lambda *a: np.stack(a), *(random_problem(seed, (0.5, 3)) for seed in range(40)))
    wanted = jax.jit(jax.vmap(planned))(problems)
    assert 0 < (wanted.violation > 1e-3).sum() < 40
    assert_allclose(wanted.inputs[7], compiled(random_problem(7, (0.5, 3))).inputs, atol=1e-8)
    with jplg.using("scan"):
        assert_allclose(jax.jit(jax.vmap(planned))(problems).inputs, wanted.inputs, atol=1e-8)
    for path in ("auto", "scan"):
        with jax.enable_x64(False), jplg.using(path):
            found = jax.jit(jax.vmap(planned))(problems)
        assert found.converged.all() and found.inputs.dtype == np.float32
        assert_allclose(found.inputs, wanted.inputs, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(unit):
    p = random_problem(3, (0.5, 2))
    scaled = p | {name: unit * p[name] for name in ("inputs", "rates", "previous")}
    scaled |= {"B": p["B"] / unit, "effort": p["effort"] / unit**2}
    assert_allclose(compiled(scaled).inputs / unit, compiled(p).inputs, atol=1e-8)


@slow
@pytest.mark.parametrize(("wide", "tolerance"), [(True, 1e-5), (False, 2e-3)])
def test_derivatives_reach_every_limit(wide, tolerance):
    def outcome(p):
        plan = planned(p)
        return plan.cost / 100 + jnp.sin(plan.inputs).sum() + plan.states[-1].sum() + plan.violation

    value, slope = jax.jit(outcome), jax.jit(jax.grad(outcome))
    for seed in range(6):
        p = random_problem(seed, (0.5, 3))
        with jax.enable_x64(wide):
            gradient = slope(p)
        for name, array in p.items():
            way = np.random.default_rng(0).normal(size=array.shape)
            ahead, behind = (value(p | {name: array + h * way}) for h in (1e-6, -1e-6))
            assert_allclose(
                (np.asarray(gradient[name]) * way).sum(), (ahead - behind) / 2e-6, tolerance, tolerance
            )


@slow
def test_second_derivatives_on_a_curved_constraint():
    def first(radius):  # The point of a disc that is nearest to (3, 4) has x = 0.6 radius.
        options = dict(
            final_cost=lambda x: ((x - np.array([3, 4.0])) ** 2).sum(),
            constraints=lambda x, u: u @ u - radius**4,
        )
        return jplg.ilqr(linear(np.eye(2), np.eye(2)), lambda x, u: 0.0, [0, 0], 1, **options).inputs[0, 0]

    assert_allclose(jax.jit(jax.hessian(first))(1.5), 1.2, rtol=1e-7)


def drive(x, u, xp=jnp):
    return x + 0.2 * xp.stack([x[3] * xp.cos(x[2]), x[3] * xp.sin(x[2]), x[3] * u[0], u[1]])


CAR = jplg.Nonlinear(f=drive, Q=np.eye(4), initial_mean=np.zeros(4), initial_cov=np.eye(4))
MOVING = np.array([0, 0, 0, 1.0])


def to_goal(x, u):
    return (x[0] - 5) ** 2 + x[1] ** 2 + u @ u


def clearances(x, u, disc, xp=jnp):
    """An obstacle, and the grip of the tyres."""
    return xp.stack([disc[2] ** 2 - ((x[:2] - disc[:2]) ** 2).sum(), (x[3] ** 2 * u[0]) ** 2 + u[1] ** 2 - 4])


@jax.jit
def round_obstacle(disc):
    return jplg.ilqr(
        CAR,
        to_goal,
        MOVING,
        20,
        input_limits=([-1, -2], [1, 2]),
        constraints=lambda x, u: clearances(x, u, disc),
    )


@slow
def test_a_car_goes_round_an_obstacle_as_slsqp_has_it():
    disc = np.array([2.5, 0.2, 0.7])

    def path(u):
        states = [MOVING]
        for row in u.reshape(-1, 2):
            states.append(drive(states[-1], row, np))
        return list(zip(states, u.reshape(-1, 2), states[1:], strict=False))

    def room(u):
        return -np.ravel(
            [
                (clearances(after, row, disc, np)[0], clearances(x, row, disc, np)[1])
                for x, row, after in path(u)
            ]
        )

    wanted = scipy.optimize.minimize(
        lambda u: sum(to_goal(x, row) for x, row, _ in path(u)) / 100,
        np.zeros(40),
        bounds=[(-1, 1), (-2, 2)] * 20,
        constraints={"type": "ineq", "fun": room},
        tol=1e-13,
    )
    plan = round_obstacle(disc)
    assert (
        plan.converged
        and plan.violation < 1e-10
        and (room(np.ravel(plan.inputs)).reshape(-1, 2).min(0) < 1e-9).all()
    )
    assert_allclose(np.ravel(plan.inputs), wanted.x, atol=1e-4)
    slope = jax.jit(jax.grad(lambda disc: round_obstacle(disc).states[:, 1].sum()))(disc)
    ends = [[round_obstacle(disc + s * h).states[:, 1].sum() for s in (1, -1)] for h in 1e-5 * np.eye(3)]
    assert_allclose(slope, [(a - b) / 2e-5 for a, b in ends], rtol=1e-5)


@slow
@pytest.mark.parametrize("wide", [True, False])
def test_no_obstacle_that_the_car_could_stop_for_is_hit(wide):
    discs = np.random.default_rng(0).uniform([1.2, -0.3, 0.3], [3.5, 0.3, 0.85], (30, 3))
    discs[:5, 1] = 0  # Dead ahead, neither side is downhill.
    with jax.enable_x64(wide):
        plans = jax.vmap(round_obstacle)(discs)
        assert plans.converged.all() and plans.violation.max() < 1e-4


CART = linear(np.ones((1, 1)), np.ones((1, 1)))


def squares(x, u):
    return x @ x + 0.1 * u @ u


@slow
@pytest.mark.parametrize(
    ("options", "inputs", "violation"),
    [
        (dict(input_limits=(2, 8), rate_limits=0.5), [2, 2, 2], 1.5),
        (dict(input_limits=1, rate_limits=0.5, state_limits=(None, 2)), [-0.5, -1, -0.5], 1.5),
        (dict(input_limits=(-5, [[5], [5], [-2]]), rate_limits=1, start=-9), [0, -1, -2], 0),
        (
            dict(state_limits=([[-1e20], [3], [-1e20]], None), cost=lambda x, u: (u[0] + 1) ** 2),
            [-0.5, -0.5, -1],
            0,
        ),
        (dict(constraints=lambda x, u: x[:0], cost=lambda x, u: (u[0] + 1) ** 2), [-1, -1, -1], 0),
        (dict(input_limits=(1, 1), rate_limits=2), [1, 1, 1], 0),
        (dict(constraints=lambda x, u: x - 3, cost=lambda x, u: u @ u), [-1, 0, 0], 0),
        (dict(constraints=lambda x, u, t: x - 5 + t, cost=lambda x, u: u @ u), [-2 / 3] * 3, 0),
        (dict(state_limits=([[-9], [-9], [7]], [[9], [9], [7]]), cost=lambda x, u: u @ u), [1, 1, 1], 0),
        (
            dict(
                input_limits=(0, 2), state_limits=([[0], [0], [7]], None), cost=lambda x, u, t: (1 + t) * u[0]
            ),
            [2, 1, 0],
            0,
        ),
    ],
    ids=[
        "far from the previous",
        "too hot",
        "a ramp in time",
        "a huge number for no limit",
        "no obstacles",
        "pinned",
        "not the start",
        "the last state",
        "an end point",
        "a linear cost",
    ],
)
def test_small_cases_by_hand(options, inputs, violation):
    plan = jplg.ilqr(CART, **dict(cost=squares, start=4, horizon=3) | options)
    assert plan.converged
    assert_allclose(plan.inputs[:, 0], inputs, atol=1e-7)
    assert_allclose(plan.violation, violation, atol=1e-7)


def following(x, u, setpoint):
    return (x[0] - setpoint) ** 2 + 1e-3 * u @ u


@slow
def test_mpc_keeps_its_moves_follows_a_live_set_point_and_outlasts_a_bad_state():
    policy = jplg.mpc(CART, following, 8, input_limits=1, rate_limits=0.25, state_limits=(None, 3))
    act, state, x, rows = (
        jax.jit(lambda x, state, r: policy(x, state, setpoint=r)),
        policy.initial_state(),
        0.0,
        [],
    )
    for t in range(45):
        before = state
        u, state = act(np.array([np.nan if t in (3, 4) else x]), state, 5.0 if t < 15 else -1.0)
        if t in (3, 4):
            assert state.plan.status == jplg.Status.NOT_FINITE and u[0] == before.plan.inputs[1, 0]
        rows.append((x := x + float(u[0]), float(u[0])))
    states, inputs = np.transpose(rows)
    assert np.abs(np.diff(inputs, prepend=0)).max() <= 0.25 + 1e-12 and state.unconverged == 2
    assert_allclose([states.max(), states[14], states[-1]], [3, 3, -1], atol=1e-6)
    assert_allclose(policy([9.0], state, setpoint=0, previous_input=0.9)[0], 0.65)
    assert policy([np.nan], state, setpoint=0)[0] == state.plan.inputs[1]
    assert np.isnan(act(np.array([np.nan]), policy.initial_state(), 0.0)[0]).all()


def test_a_bad_state_is_refused_while_there_is_no_plan_to_go_on_with():
    policy = jplg.mpc(CART, squares, 3)
    with pytest.raises(ValueError, match="belief must be finite"):
        policy([np.nan], policy.initial_state())


@slow
def test_the_gradient_of_a_constrained_loop():
    plant = jplg.LDS(A=0.9, B=1, H=1, Q=0.01, R=0.01, initial_mean=0, initial_cov=0.01)

    def spent(theta):
        limits = dict(rate_limits=theta[1], state_limits=(None, theta[2]), input_limits=1)
        policy = jplg.mpc(plant, lambda x, u: (x[0] - 2) ** 2 + theta[0] * u @ u, 6, **limits)
        loop = jplg.closed_loop(
            plant, policy, jax.random.key(0), 12, cost=lambda x, y, u: (y[0] - 1) ** 2, shape=3
        )
        return loop.cost.mean()

    theta, both = np.array([8.0, 0.3, 1.3]), jax.jit(jax.value_and_grad(spent))
    differences = [(both(theta + h)[0] - both(theta - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(both(theta)[1], differences, rtol=1e-5)


@slow
def test_batches_of_starts_and_previous_inputs_broadcast():
    options = dict(rate_limits=0.5, state_limits=(-1, None))
    starts, previous = np.array([4.0, 0, np.nan]).reshape(3, 1, 1), np.array([[0.0], [-1]])
    plans = jax.jit(lambda x: jplg.ilqr(CART, squares, x, 4, previous_input=previous, **options))(starts)
    one = jplg.ilqr(CART, squares, 0, 4, previous_input=-1, **options)
    chex.assert_trees_all_close(jax.tree.map(lambda a: a[1, 1], plans), one, atol=1e-8)
    assert plans.status.astype(bool).tolist() == [[False] * 2] * 2 + [[True] * 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(state_limits=([0, 0], 1)), r"Each of state_limits must be a number, or have shape \(1,\)"),
        (dict(rate_limits=-1), "rate_limits must have lower <= upper"),
        (dict(previous_input=[0, 0]), r"previous_input must have shape \(..., 1\)"),
        (dict(previous_input=np.nan), "previous_input must be finite"),
        (dict(constraints=lambda x: x), r"constraints must be a function constraints\(x, u\)"),
        (dict(constraints=lambda x, u: np.sin(x)), "constraints must be written in JAX"),
        (dict(cost=following), "no setpoint= was given"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jplg.ilqr(**dict(model=CART, cost=squares, start=1, horizon=3) | change)
