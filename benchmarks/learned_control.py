"""How well a PLG that `fit` learns from logged data controls the true plant.

Run it with `python benchmarks/learned_control.py`. Each of 20 random plants with four states is logged under
random inputs for 200 episodes of 50 steps. The target is a median cost within 5% of the optimum.
"""

import argparse

import jax
import numpy as np

import jplg

STATES, CHANNELS, EPISODES, STEPS, INPUT_COST = 4, 2, 200, 50, 0.1


def random_plant(rng: np.random.Generator) -> jplg.LDS:
    A, root = rng.normal(size=(2, STATES, STATES))
    return jplg.LDS(
        A=0.95 * A / np.abs(np.linalg.eigvals(A)).max(),
        B=rng.normal(size=(STATES, 1)),
        H=rng.normal(size=(CHANNELS, STATES)),
        Q=root @ root.T / STATES,
        R=0.3 * np.eye(CHANNELS),
        initial_mean=np.zeros(STATES),
        initial_cov=np.eye(STATES),
    )


def cost(state, y, u):
    return y @ y + INPUT_COST * u @ u


def average_cost(plant: jplg.LDS, model: jplg.LDS | jplg.PLG) -> float:
    regulator = jplg.lqr(model, observation_cost=np.eye(CHANNELS), input_cost=INPUT_COST)
    return float(jplg.expected_cost(plant, regulator.policy, cost, model=model))


def excess(seed: int) -> float:
    """The learned controller's long-run cost over the optimal one's, less 1."""
    rng = np.random.default_rng(seed)
    plant, u = random_plant(rng), rng.normal(size=(EPISODES, STEPS, 1))
    y = jplg.sample(plant, jax.random.key(seed), STEPS, u).observations
    learned = jplg.fit(y, u, dim=STATES, progress=False).model
    return average_cost(plant, learned) / average_cost(plant, plant) - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", type=int, default=20)
    jax.config.update("jax_enable_x64", True)
    results = []
    for seed in range(parser.parse_args().plants):
        results.append(excess(seed))
        print(f"plant {seed}: {results[-1]:.3%} above the optimum", flush=True)
    print(f"median {np.median(results):.3%}, worst {max(results):.3%}")
