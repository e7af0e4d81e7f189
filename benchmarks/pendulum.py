"""Learn to swing up a pendulum whose motor is too weak to lift it, by the same loop as the cart-pole.

    python benchmarks/pendulum.py --seed 0

Success is the rod within 0.1 rad of upright through the last second. The last line printed is JSON.
"""

import argparse
import json
import time

import jax
import jax.numpy as jnp
import numpy as np

from jplg import control

MASS, LENGTH, FRICTION, GRAVITY = 1.0, 1.0, 0.01, 9.82
TORQUE = 2.5  # holding the rod level takes 4.9
DT, SUBSTEPS, STEPS = 0.1, 10, 40
TOLERANCE, TEST_EPISODES = 0.1, 200


def rates(state, torque):
    """The state is (angular velocity, angle) of a uniform rod; an angle of zero hangs down."""
    omega, theta = state
    total = torque - FRICTION * omega - MASS * GRAVITY * LENGTH * jnp.sin(theta) / 2
    return jnp.stack([total / (MASS * LENGTH**2 / 3), omega])


@jax.jit
def plant(state, u):
    """One step with the torque held, by the midpoint rule."""
    h = DT / SUBSTEPS
    return jax.lax.fori_loop(0, SUBSTEPS, lambda _, x: x + h * rates(x + h / 2 * rates(x, u[0]), u[0]), state)


def swing_up_task():
    # On the features (angular velocity, sine, cosine): the tip's distance from the top, in half lengths.
    near_top = control.SaturatingCost(target=[0, 0, -1], weight=np.diag([0, 4, 4]))
    return control.Task(
        cost=control.Chain(control.AngleFeatures([1]), near_top),
        initial_mean=np.zeros(2),
        initial_cov=0.1**2 * np.eye(2),
        R=0.01**2 * np.eye(2),
        steps=STEPS,
        input_limit=TORQUE,
        angles=[1],
    )


def success_rate(policy, task, key):
    angles = control.pathwise_rollouts(plant, policy, task, key, TEST_EPISODES).states[..., 1]
    upright = np.cos(angles[:, -round(1 / DT) - 1 :]) < -np.cos(TOLERANCE)
    return float(upright.all(axis=1).mean())


def main():
    parser = argparse.ArgumentParser(description="Learn the pendulum swing-up from nothing.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=4, help="episodes of 4 s on the plant")
    parser.add_argument("--method", choices=["pathwise", "moments"], default="pathwise")
    args = parser.parse_args()

    started, task = time.perf_counter(), swing_up_task()
    learn_key, test_key = jax.random.split(jax.random.key(args.seed))
    result = control.policy_search(plant, task, learn_key, trials=args.trials, method=args.method)
    np.set_printoptions(precision=1)
    print("cost of each episode on the plant:", result.episodes.costs.sum(axis=1))
    print("cost predicted after each episode:", result.predicted_costs)
    report = {
        "seed": args.seed,
        "method": args.method,
        "success_rate": success_rate(result.policy, task, test_key),
        "interaction_seconds": round(result.episodes.costs.size * DT, 6),
        "wall_seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(time.process_time(), 1),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
