"""The command line that the cart-pole and the pendulum share. Import it first: it starts the clock."""

import argparse
import json
import time

STARTED = time.perf_counter()
TEST_EPISODES = 200


def learn_and_report(description, plant, task, succeeded, trials, steps, dt):
    """Learn on `task(steps)`, then count the episodes of the whole `task()` whose last second `succeeded`."""
    # Imported after the clock has started, so that wall_seconds is all that the user waits.
    import jax
    import numpy as np

    from jplg import control

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=trials, help="episodes on the plant")
    parser.add_argument("--steps", type=int, default=steps, help="the length of each")
    parser.add_argument("--method", choices=["pathwise", "moments"], default="pathwise")
    args = parser.parse_args()

    learn_key, test_key = jax.random.split(jax.random.key(args.seed))
    result = control.policy_search(plant, task(args.steps), learn_key, trials=args.trials, method=args.method)
    np.set_printoptions(precision=1)
    print("cost of each episode on the plant:", result.episodes.costs.sum(axis=1))
    print("cost predicted after each episode:", result.predicted_costs)
    states = control.pathwise_rollouts(plant, result.policy, task(), test_key, TEST_EPISODES).states
    report = {
        "seed": args.seed,
        "method": args.method,
        "success_rate": float(succeeded(np.asarray(states[:, -round(1 / dt) - 1 :])).all(axis=1).mean()),
        "interaction_seconds": round(result.episodes.costs.size * dt, 6),
        "wall_seconds": round(time.perf_counter() - STARTED, 1),
        "cpu_seconds": round(time.process_time(), 1),
    }
    print(json.dumps(report))
