"""What has failed, or is not exact, is not a number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, random_data

import jplg

Y, U = random_data(0, (4, 12, 1)), random_data(1, (4, 12, 1))
BAD = U.copy()
BAD[3, 5] = np.nan
PATHS = ["auto", pytest.param("scan", marks=pytest.mark.slow)]


def model(R=1.0, **others):
    return jplg.LDS(
        **{"A": 0.5, "B": 1, "H": 1, "Q": 0.1, "R": R, "initial_mean": 0, "initial_cov": 1} | others
    )


def bent(R):
    return jplg.Nonlinear(
        f=lambda x, u: jnp.sin(x) + u, h=lambda x, u: x, Q=0.1, R=R, initial_mean=0, initial_cov=1
    )


@pytest.mark.parametrize("path", PATHS)
def test_the_results_of_a_failed_trajectory(path):
    def run(y, u):
        ahead = jplg.forecast(model(), y[:, :10], u, steps=2)
        return jplg.filter(model(), y, u), jplg.smooth(model(), y, u), ahead

    with jplg.using(path):
        filtered, smoothed, ahead = jax.jit(run)(Y, BAD)
    assert filtered.status.tolist() == [0, 0, 0, jplg.Status.INVALID_DATA]
    for array in (
        filtered.mean[:, -1],
        filtered.cov[:, -1],
        filtered.belief.mean,
        smoothed.mean,
        ahead.mean,
        ahead.cov,
    ):
        assert np.isnan(array[3]).all() and np.isfinite(array[:3]).all()


@pytest.mark.parametrize(
    ("build", "path"),
    [(model, "auto"), *(pytest.param(build, "scan", marks=pytest.mark.slow) for build in (model, bent))],
)
def test_a_gradient_is_nan_unless_the_loss_leaves_the_failure_out(build, path):
    @jax.jit
    @jax.grad
    def slope(R, u, kept):
        return jplg.log_likelihood(build(R), Y, u).sum(where=kept)

    everything, healthy = np.ones(4, bool), np.arange(4) < 3
    with jplg.using(path):
        assert np.isnan(slope(1.0, BAD, everything)) and np.isnan(slope(-0.01, U, everything))
        assert_close(slope(1.0, BAD, healthy), slope(1.0, U, healthy))


def test_forward_mode_finds_nan_for_the_failure_alone():
    def scores(R, u):
        return jplg.log_likelihood(model(R), Y, u)

    found, clean = (jax.jit(jax.jacfwd(scores))(1.0, u) for u in (BAD, U))
    assert np.isnan(found[3])
    assert_close(found[:3], clean[:3])


def test_an_unknown_input_after_the_last_reading_leaves_the_states_unknown():
    y, u = np.r_[np.ones(10), [np.nan] * 3], np.r_[np.ones(11), np.nan, 1]
    found = jplg.filter(model(), y, u)
    assert np.isnan(found.mean[:, 0]).tolist() == [False] * 12 + [True]
    assert found.log_likelihood == jplg.log_likelihood(model(), y[:10], u[:10])


@pytest.mark.parametrize(("variance", "reading"), [(np.inf, 1.0), (np.nan, np.nan)])
def test_a_reading_without_a_finite_variance_is_a_gap(variance, reading):
    R, y, gap = np.ones((12, 1, 1)), Y[0].copy(), Y[0].copy()
    R[4], y[4], gap[4] = variance, reading, np.nan
    expected = jplg.smooth(model(), gap, U[0])

    def smooth(R):
        return jplg.smooth(model(jplg.PerStep(R)), y, U[0])

    for found in (smooth(R), jax.jit(smooth)(R)):
        assert_close(found.log_likelihood, expected.log_likelihood)
        assert_close(found.mean, expected.mean)
    start = jplg.initial_belief(model())
    assert_close(jplg.update(model(), start, reading, R=variance)[0].cov, start.cov)


def test_a_derivative_of_too_high_an_order_is_refused():
    def total(R):
        return jplg.log_likelihood(bent(R), Y[0, :2], U[0, :2], method=jplg.Unscented())

    with pytest.raises(NotImplementedError, match="order"):
        jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.jacfwd(total))), 1.0)


@pytest.mark.slow
def test_a_plan_that_has_not_converged_has_no_derivative():
    def first_input(weight):
        def cost(x, u):
            return jnp.cos(3 * x[0]) + weight * u[0] ** 2

        plan = jplg.ilqr(bent(1.0), cost, [0.1], horizon=8, max_steps=1)
        return plan.inputs[0, 0], plan.converged

    slope, converged = jax.jit(jax.grad(first_input, has_aux=True))(0.01)
    assert not converged and np.isnan(slope)


@pytest.mark.slow
def test_a_likelihood_by_collapsed_particles_says_so():
    X = random_data(0, (60, 12))
    still = jplg.Nonlinear(
        f=lambda x, u: x,
        h=lambda x, u: (u @ x)[None],
        Q=np.zeros((12, 12)),
        R=0.25,
        initial_mean=np.zeros(12),
        initial_cov=np.eye(12),
    )
    with pytest.warns(UserWarning, match="collapse"):
        jplg.log_likelihood(still, X.sum(1), X, method=jplg.Particles(500, jax.random.key(0)))


def test_a_model_is_not_fitted_through_a_gate():
    with pytest.raises(ValueError, match="Student"):
        jplg.refine(model(), Y, U, method=jplg.Gated(jplg.Extended()))


@pytest.mark.slow
def test_a_policy_recovers_from_a_state_that_is_nan():
    policy = jplg.mpc(model(A=1), lambda x, u: x[0] ** 2 + u[0] ** 2, horizon=3, input_limits=2)
    call = jax.jit(lambda x, state: policy(x, state))
    u, state = call(np.array([np.nan]), policy.initial_state())
    assert np.isnan(u).all()
    assert_close(call(np.array([4.0]), state)[0], np.array([-2.0]))
