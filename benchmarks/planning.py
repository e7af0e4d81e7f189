"""Swing a pendulum up by MPC through an EKF, and recover a cost's weights from demonstrations.

    python benchmarks/planning.py --seed 0

The planner runs with its default settings, in float32.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jplg

DT, GRAVITY, FRICTION, LIMIT = 0.05, 9.81, 0.1, 3.0
RUNS, STEPS, HORIZON = 256, 160, 40
WEIGHTS = np.array([1.0, 0.3, 0.05])


def swing(x, u):
    """The state is (angle, speed); an angle of zero hangs down. Holding it level takes 3.3 times LIMIT."""
    speed = x[1] + DT * (u[0] - GRAVITY * jnp.sin(x[0]) - FRICTION * x[1])
    return jnp.stack([x[0] + DT * speed, speed])


PENDULUM = jplg.Nonlinear(
    f=swing,
    h=lambda x, u: x[:1],
    Q=np.diag([0, 0.02**2]),
    R=0.05**2,
    initial_mean=[0, 0],
    initial_cov=0.2**2 * np.eye(2),
    state_angles=[0],
    observation_angles=[0],
)


def cost(x, u):
    return 1 + jnp.cos(x[0]) + 0.01 * x[1] ** 2 + 0.01 * u[0] ** 2


def timed(function):
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


def swing_up(key):
    policy = jplg.mpc(PENDULUM, cost, horizon=HORIZON, input_limits=LIMIT)
    runs, seconds = timed(
        lambda: jplg.closed_loop(PENDULUM, policy, key, STEPS, method=jplg.Extended(), shape=RUNS)
    )
    up = (np.cos(runs.states[:, -round(1 / DT) :, 0]) < -np.cos(0.2)).all(axis=1)
    converged = 1 - runs.policy_state.unconverged.mean() / STEPS
    result = f"{up.sum()} of {RUNS} runs succeed; {converged:.2%} of plans converge"
    print(f"| swing-up | {result} | {seconds:.0f} s |")


def recover(key):
    """Least squares on the demonstrated inputs. The price of effort is known, which fixes the scale."""

    def planned(log_weights, starts):
        def cost(x, u):
            features = jnp.stack([1 - jnp.cos(x[0] - 0.25), x[1] ** 2, (x[0] * x[1]) ** 2])
            return jnp.exp(log_weights) @ features + 0.02 * u[0] ** 2

        return jplg.ilqr(PENDULUM, cost, starts, horizon=HORIZON, input_limits=LIMIT).inputs

    start_key, noise_key = jax.random.split(key)
    starts = jax.random.uniform(start_key, (32, 2), minval=-1.5, maxval=1.5)

    @jax.jit
    def misfit(log_weights, shown):
        def loss(log_weights):
            inputs = planned(log_weights, starts)
            return ((inputs - shown) ** 2).mean(), inputs

        return jax.value_and_grad(loss, has_aux=True)(log_weights)

    def fit():
        ideal = misfit(jnp.log(WEIGHTS), jnp.zeros((32, HORIZON, 1)))[0][1]
        shown = ideal + 0.05 * jax.random.normal(noise_key, ideal.shape)

        def objective(log_weights):
            (value, _), gradient = misfit(jnp.asarray(log_weights), shown)
            return np.log(float(value)), np.asarray(gradient / value, float)

        return scipy.optimize.minimize(objective, np.log([0.2] * 3), jac=True, method="L-BFGS-B", tol=1e-5)

    found, seconds = timed(fit)
    weights = ", ".join(f"{w:.3f}" for w in np.exp(found.x))
    print(f"| weights {WEIGHTS.tolist()} | {weights}, after {found.nfev} gradients | {seconds:.0f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    keys = jax.random.split(jax.random.key(parser.parse_args().seed))
    print("| task | result | time, with compiling |\n|---|---|---|")
    swing_up(keys[0])
    recover(keys[1])
