import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose
from plg_reference import random_system

import jplg
from jplg.control.ddp.box import box_minimum
from jplg.core.checks import full_precision

KEY, HORIZON = jax.random.key(0), 12
CART = dict(A=1.1, B=1, H=1, Q=0.5, R=1, initial_mean=2, initial_cov=1)


def linear(A, B, **more):
    n = len(B)
    noises = dict(H=np.eye(n), Q=np.eye(n), R=np.eye(n), initial_mean=np.zeros(n), initial_cov=np.eye(n))
    return jplg.LDS(A=A, B=B, **noises | more)


def tracking(x, u, data):
    return ((x - data) ** 2).sum() + 0.05 * u @ u


def at_the_end(x, data):
    return ((x - data) ** 2).sum()


def bounded_least_squares(A, B, offset, start, reference, lower, upper):
    """The same problem with the states eliminated, for SciPy."""
    (n, l), free = B.shape, [start]
    effect = [np.zeros((n, HORIZON * l))]
    for t in range(HORIZON):
        free.append(A @ free[-1] + offset)
        effect.append(A @ effect[-1] + B @ np.eye(l, HORIZON * l, t * l))
    matrix = np.vstack([*effect, np.sqrt(0.05) * np.eye(HORIZON * l)])
    target = np.r_[(reference - free).ravel(), np.zeros(HORIZON * l)]
    bounds = np.tile(lower, HORIZON), np.tile(upper, HORIZON)
    found = scipy.optimize.lsq_linear(matrix, target, bounds, method="bvls", tol=1e-14)
    return found.x.reshape(HORIZON, l), 2 * found.cost


@pytest.mark.slow
def test_limited_plans_match_bounded_least_squares():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        A, B, offset, start, reference = (
            rng.normal(size=s) for s in [(3, 3), (3, 2), 3, 3, (HORIZON + 1, 3)]
        )
        A *= rng.uniform(0.7, 1.2) / np.abs(np.linalg.eigvals(A)).max()
        lower, upper = -rng.uniform(0.1, 1, 2), np.array([rng.uniform(0.1, 1), np.inf])
        options = dict(final_cost=at_the_end, input_limits=(lower, upper), data=reference)
        plan = jplg.ilqr(linear(A, B, state_offset=offset), tracking, 3 * start, HORIZON, **options)
        inputs, cost = bounded_least_squares(A, B, offset, 3 * start, reference, lower, upper)
        assert plan.converged, seed
        assert_allclose(plan.cost, cost, rtol=1e-10)
        assert_allclose(plan.inputs, inputs, atol=1e-8)
        assert_allclose(
            plan.states[1:], np.asarray(plan.states)[:-1] @ A.T + inputs @ B.T + offset, atol=1e-7
        )


def test_the_box_minimum_matches_scipy():
    solve = jax.jit(full_precision(box_minimum))
    for seed in range(100):
        rng = np.random.default_rng(seed)
        root, target = rng.normal(size=(5, 5)) + rng.normal(size=(5, 1)), 3 * rng.normal(size=5)
        lower, upper = -rng.uniform(size=5) * rng.integers(2, size=5), rng.uniform(size=5)
        expected = scipy.optimize.lsq_linear(root, target, (lower, upper), method="bvls", tol=1e-14).x
        assert_allclose(solve(root.T @ root, -root.T @ target, lower, upper)[0], expected, atol=1e-9)


def swing(x, u, gravity=9.81):
    speed = x[1] + 0.1 * (u[0] - gravity * jnp.sin(x[0]))
    return jnp.stack([x[0] + 0.1 * speed, speed])


def pendulum(f=swing, **more):
    start = dict(initial_mean=[0, 0], initial_cov=0.01 * np.eye(2))
    return jplg.Nonlinear(**dict(f=f, h=lambda x, u: x[:1], Q=1e-4 * np.eye(2), R=1e-3) | start | more)


def upright(x, u):
    return 1 + jnp.cos(x[0]) + 0.01 * x[1] ** 2 + 0.01 * u @ u


@pytest.mark.slow
def test_a_hanging_pendulum_is_swung_up_to_a_local_minimum_in_float32(float32):
    plan = jplg.ilqr(pendulum(), upright, [[0, 0], [0.3, 0]], horizon=50, input_limits=5)
    assert plan.converged.all() and plan.inputs.dtype == np.float32 and np.abs(plan.inputs).max() == 5
    assert (np.cos(plan.states[:, 40, 0]) < -0.99).all()


@pytest.mark.slow
def test_a_long_horizon_costs_no_more_than_a_short_one_that_ends_upright(float32):
    short, long = (jplg.ilqr(pendulum(), upright, [0, 0], h, input_limits=5) for h in (50, 500))
    assert long.converged and long.cost < short.cost + 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("horizon", "limits"), [(600, {}), (600, {"rate_limits": 50}), (60, {"rate_limits": 50})]
)
def test_an_unstable_plant_whose_first_guess_explodes(float32, horizon, limits):
    cart = jplg.LDS(**CART | {"A": 1.5})
    plan = jax.jit(lambda x: jplg.ilqr(cart, lambda x, u: x @ x + u @ u, x, horizon, **limits))(2.0)
    assert plan.converged
    assert_allclose(plan.cost, 4 * scipy.linalg.solve_discrete_are(1.5, 1, 1, 1)[0, 0], rtol=1e-5)


@pytest.mark.slow
def test_derivatives_match_finite_differences_and_need_no_memory_for_iterations():
    def outcome(theta, max_steps=100):
        gravity, weight, limit, angle = theta
        model = pendulum(lambda x, u: swing(x, u, gravity))

        def cost(x, u):
            return weight * (x[0] - 1) ** 2 + 0.1 * jnp.cos(x[1]) + 0.02 * u @ u

        options = dict(input_limits=(-1, limit), final_cost=lambda x: x @ x, max_steps=max_steps)
        plan = jplg.ilqr(model, cost, jnp.stack([angle, 0.2]), HORIZON, **options)
        return plan.cost + jnp.sin(plan.inputs).sum() + (plan.states**2).sum(), plan

    theta, slope = jnp.array([9.81, 2.0, 5.0, -0.3]), jax.jit(jax.value_and_grad(outcome, has_aux=True))
    (_, plan), gradient = slope(theta)
    assert plan.converged and 0 < (plan.inputs == 5).sum() < HORIZON - 2
    ends = [(slope(theta + h), slope(theta - h)) for h in 1e-5 * np.eye(4)]
    assert_allclose(gradient, [(a[0][0] - b[0][0]) / 2e-5 for a, b in ends], rtol=1e-7)
    program = jax.jit(jax.grad(lambda theta: outcome(theta, 12345)[0])).lower(theta).as_text()
    assert "dense<12345>" in program and "12345x" not in program


@pytest.mark.slow
def test_second_derivatives_are_exact():
    def action(weight):  # (1 + u)² + weight u² is least at u = -1 / (1 + weight)
        cart = jplg.LDS(**CART | {"A": 1})
        return jplg.ilqr(cart, lambda x, u: weight * u @ u, 1, 1, final_cost=lambda x: x @ x).inputs[0, 0]

    assert_allclose(jax.jit(jax.hessian(action))(2.0), -2 / 27)


@pytest.mark.slow
def test_a_plan_for_a_plg_from_a_belief_is_the_regulator():
    system = {name: a for name, a in random_system(0, kind="everything").items() if name != "D"}
    plg = jplg.PLG.from_lds(jplg.LDS(**system))
    belief = jplg.update(plg, jplg.initial_belief(plg), [1.0, -2.0])[0]
    regulator = jplg.lqr(plg, np.eye(4), 0.3, horizon=5)
    plan = jplg.ilqr(plg, lambda x, u: x @ x + 0.3 * u @ u, belief, 5, final_cost=lambda x: x @ x)
    assert_allclose(plan.inputs[0], regulator.policy(belief), rtol=1e-8)
    assert_allclose(plan.gain, regulator.gain, rtol=1e-7)
    later = regulator.feedforward[1:] - np.einsum("tln,tn->tl", regulator.gain[1:], plan.states[1:-1])
    assert_allclose(plan.inputs[1:], later, rtol=1e-7)


@pytest.mark.slow
def test_inputs_that_cost_nothing_and_do_nothing_are_no_obstacle():
    plan = jplg.ilqr(jplg.LDS(**CART), lambda x, u, t: (x[0] - t) ** 2, 2, horizon=4)
    assert plan.converged
    assert_allclose(plan.states[:4, 0], [2, 1, 2, 3], atol=1e-12)


@pytest.mark.slow
class TestAPolicyInALoopOfOnesOwn(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_the_finite_regulator_and_is_traced_once(self):
        A, B, x = np.array([[1, 0.2], [0, 1]]), np.array([[0.02], [0.2]]), np.array([1.0, -0.5])
        value = np.zeros((2, 2))
        for _ in range(5):
            gain = np.linalg.solve(0.1 + B.T @ value @ B, B.T @ value @ A)
            value = np.eye(2) + A.T @ value @ (A - B @ gain)
        policy = jplg.mpc(linear(A, B), jplg.control.QuadraticCost([0, 0, 0], np.diag([1, 1, 0.1])), 5)
        chex.clear_trace_counter()
        act, state = (
            self.variant(chex.assert_max_traces(lambda *now: policy(*now), n=1)),
            policy.initial_state(),
        )
        for _ in range(3):
            u, after = act(x, state)
            assert_allclose(u, -gain @ x, rtol=1e-9)
            chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
            x, state = A @ x + B @ np.asarray(u), after


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda x, u: x + u[0], 1),
        (lambda x, u: x + u[2], 3),
        (lambda x, u: x + u, 2),
        (lambda x, u: x + np.ones((2, 4)) @ u, 4),
    ],
)
def test_the_number_of_inputs_is_read_from_the_dynamics(f, count):
    assert jplg.mpc(pendulum(f), upright, 3).initial_state().plan.inputs.shape == (3, count)


@pytest.mark.slow
def test_mpc_without_limits_is_the_regulator_and_previews_the_reference():
    cart, reference = jplg.LDS(**CART), np.r_[np.zeros(4), np.ones(6)][:, None]
    policy = jplg.mpc(cart, tracking, horizon=25)
    regulator = jplg.lqr(
        cart, 1, 0.05, setpoint=jplg.PerStep(np.r_[reference[:, 0], np.ones(40)]), horizon=50
    )
    loop = dict(shape=3, data=reference, cost=lambda x, y, u, data: tracking(x, u, data))
    runs, expected = (jplg.closed_loop(cart, p, KEY, 10, **loop) for p in (policy, regulator.policy))
    chex.assert_trees_all_close((runs.inputs, runs.cost), (expected.inputs, expected.cost), atol=1e-9)
    assert not runs.policy_state.unconverged.any()


@pytest.mark.slow
def test_mpc_swings_up_through_a_filter_and_a_warm_start_saves_iterations():
    model = pendulum(state_angles=[0], observation_angles=[0])
    policy = jplg.mpc(model, upright, horizon=25, input_limits=5)
    runs = jplg.closed_loop(model, policy, KEY, 64, method=jplg.Extended(), shape=8, dropout=0.1)
    assert (np.cos(runs.states[:, -10:, 0]) < -0.98).all() and np.abs(runs.inputs).max() <= 5
    assert runs.policy_state.plan.steps.max() <= 6


def test_linearize_gives_the_tangent_model():
    model = pendulum(
        jplg.NonAdditive(lambda x, u, w: swing(x, u) + x * w), Q=0.5, h=lambda x, u: jnp.sin(x[:1])
    )
    x, u = np.array([[0.3, 1.0], [0.5, -1.0], [9, 9]]), np.array([[2.0], [1.0]])
    point, path = jplg.linearize(model, x[1], u[1]), jplg.linearize(model, x, u)
    pull = -0.981 * np.cos(0.5)
    assert_allclose(point.A, [[1 + 0.1 * pull, 0.1], [pull, 1]])
    assert_allclose(point.B, [[0.01], [0.1]])
    assert_allclose(point.A @ x[1] + point.B @ u[1] + point.state_offset, swing(x[1], u[1]))
    assert_allclose(point.H @ x[1] + point.observation_offset, np.sin(0.5))
    assert_allclose(point.Q, 0.5 * np.outer(x[1], x[1]))
    assert point.D is None and path.A.array.shape == (2, 2, 2)
    for name in ("A", "B", "H", "Q", "R", "state_offset", "observation_offset"):
        assert_allclose(getattr(path, name).array[1], getattr(point, name), atol=1e-15)
    assert_allclose(jplg.linearize(pendulum(h=lambda x, u: 3 * u), x[0], u[0]).D, [[3]])


def test_a_regulator_shows_its_feedforward():
    cart = jplg.LDS(**CART, state_offset=0.5)
    regulator = jplg.lqr(cart, 1, 2, setpoint=3)
    assert_allclose(1.1 * 3 + 0.5 + regulator.feedforward - regulator.gain[0] * 3, 3, rtol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(horizon=None), "horizon must be a Python integer"),
        (dict(start=[1, 2]), r"start must have shape \(..., 1\)"),
        (dict(start=np.nan), "start must be finite"),
        (dict(cost=lambda x: x), r"cost must be a function cost\(x, u\)"),
        (dict(cost=lambda x, u: jnp.ones(2)), r"cost returned shape \(2,\)"),
        (dict(cost=tracking), "no data= was given"),
        (dict(cost=tracking, data=[1, 2]), "data must have a row for each of 3"),
        (dict(input_limits=(1, -1)), "lower <= upper"),
        (dict(input_limits=([1, 2], 3)), "Each of input_limits"),
        (dict(inputs=np.zeros((4, 1))), r"inputs must have shape \(..., 3, 1\)"),
        (dict(model=jplg.LDS(**CART | {"B": None})), "model has no inputs"),
        (dict(model=jplg.LDS(**CART | {"A": jplg.PerStep([1, 2])})), "PerStep arrays have only 2"),
        (dict(cost=lambda x, u: jnp.log(u[0])), "not finite along the path"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jplg.ilqr(**dict(model=jplg.LDS(**CART), cost=lambda x, u: x @ x, start=1, horizon=3) | change)


def spinning(x, u):
    w, v = x[0], x[1:]
    return 0.5 * jnp.concatenate([-(v @ u)[None], w * u + jnp.cross(v, u)])


@pytest.mark.slow
def test_a_rotation_in_continuous_time_is_linearised_planned_and_looped():
    dt, level = np.array([0.1, 0.3, 0.0, 0.2]), np.array([1.0, 0, 0, 0])
    noises = dict(Q=0.01 * np.eye(3), R=0.01 * np.eye(4), initial_cov=0.01 * np.eye(3))
    body = jplg.discretize(
        dt, f=spinning, h=lambda x, u: x, initial_mean=level, state_rotations=[0], **noises
    )
    tangent = jplg.linearize(body, [0.6, 0, 0.8, 0], np.zeros((4, 3)))
    assert_allclose(tangent.B.array, dt[:, None, None] * np.eye(3), atol=1e-12)
    assert_allclose(tangent.Q.array, 0.01 * dt[:, None, None] * np.eye(3), atol=1e-12)
    goal = np.array([np.cos(0.3), 0, np.sin(0.3), 0])
    plan = jplg.ilqr(body, lambda x, u: 1e-6 * u @ u, level, 4, final_cost=lambda x: (x - goal) @ (x - goal))
    assert plan.converged
    assert_allclose(plan.states[-1], goal, atol=1e-4)
    runs = jplg.closed_loop(
        body, lambda b, data: data, KEY, 4, data=plan.inputs, method=jplg.Extended(), shape=400
    )
    assert_allclose(runs.states[:, -1].mean(0), plan.states[-2], atol=0.02)
