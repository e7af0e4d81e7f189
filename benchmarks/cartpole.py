"""Learn the cart-pole swing-up from nothing, then test the policy on fresh episodes.

    python benchmarks/cartpole.py --seed 0

The plant, start distribution, sensor noise and cost are those of pilco-matlab. The learner sees only noisy
states and its own inputs. The last line printed is JSON.
"""

import time

STARTED = time.perf_counter()  # before the imports, so that wall_seconds is all that the user waits

import argparse  # noqa: E402
import json  # noqa: E402

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

from jplg import control  # noqa: E402

CART, POLE, LENGTH, FRICTION, GRAVITY = 0.5, 0.5, 0.5, 0.1, 9.82
DT, SUBSTEPS, STEPS = 0.1, 10, 40
TOLERANCE, TEST_EPISODES = 0.06, 200


def rates(state, force):
    """The state is (position, velocity, angular velocity, angle); an angle of zero hangs down."""
    _, v, omega, theta = state
    s, c, push = jnp.sin(theta), jnp.cos(theta), force - FRICTION * v
    mass = 4 * (CART + POLE) - 3 * POLE * c**2
    swing = POLE * LENGTH * omega**2 * s
    acceleration = (2 * swing + 3 * POLE * GRAVITY * s * c + 4 * push) / mass
    spin = -(3 * swing * c + 6 * (CART + POLE) * GRAVITY * s + 6 * push * c) / (LENGTH * mass)
    return jnp.stack([v, acceleration, spin, omega])


@jax.jit
def plant(state, u):
    """One step with the force held, by Runge-Kutta."""
    h = DT / SUBSTEPS

    def substep(_, x):
        k1 = rates(x, u[0])
        k2 = rates(x + h / 2 * k1, u[0])
        k3 = rates(x + h / 2 * k2, u[0])
        k4 = rates(x + h * k3, u[0])
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return jax.lax.fori_loop(0, SUBSTEPS, substep, state)


def swing_up_task():
    # The tip's offset from the goal is linear in the features (position, velocity, spin, sine, cosine).
    tip = np.array([[1, 0, 0, LENGTH, 0], [0, 0, 0, 0, LENGTH]])
    near_goal = control.SaturatingCost(target=[0, 0, 0, 0, -1], weight=tip.T @ tip / 0.25**2)
    return control.Task(
        cost=control.Chain(control.AngleFeatures([3]), near_goal),
        initial_mean=np.zeros(4),
        initial_cov=0.1**2 * np.eye(4),
        R=0.01**2 * np.eye(4),
        steps=STEPS,
        input_limit=10,
        angles=[3],
    )


def success_rate(policy, task, key):
    """The share of fresh episodes whose tip stays within 6 cm of the goal through the last second."""
    states = control.pathwise_rollouts(plant, policy, task, key, TEST_EPISODES).states
    position, _, _, angle = np.moveaxis(states[:, -round(1 / DT) - 1 :], -1, 0)
    distance = np.hypot(position + LENGTH * np.sin(angle), LENGTH * (1 + np.cos(angle)))
    return float((distance < TOLERANCE).all(axis=1).mean())


def main():
    parser = argparse.ArgumentParser(description="Learn the cart-pole swing-up from nothing.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=6, help="episodes of 4 s on the plant")
    parser.add_argument("--method", choices=["pathwise", "moments"], default="pathwise")
    args = parser.parse_args()

    task = swing_up_task()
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
        "wall_seconds": round(time.perf_counter() - STARTED, 1),
        "cpu_seconds": round(time.process_time(), 1),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
