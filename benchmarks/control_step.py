"""The latency of one compiled update, policy and predict, as a real-time loop would call them.

Run it with `python benchmarks/control_step.py`. The target is 100 microseconds at four states.
"""

import argparse
import time

import jax
import numpy as np

import jplg

STATES, CHANNELS, CALLS = 4, 2, 5000


def plant() -> jplg.LDS:
    rng = np.random.default_rng(0)
    A = rng.normal(size=(STATES, STATES))
    return jplg.LDS(
        A=0.95 * A / np.abs(np.linalg.eigvals(A)).max(),
        B=rng.normal(size=(STATES, 1)),
        H=rng.normal(size=(CHANNELS, STATES)),
        Q=0.1 * np.eye(STATES),
        R=0.1 * np.eye(CHANNELS),
        initial_mean=np.zeros(STATES),
        initial_cov=np.eye(STATES),
    )


def latencies(model: jplg.LDS | jplg.PLG) -> np.ndarray:
    """Microseconds from a reading in NumPy to an action in NumPy."""
    regulator = jplg.lqr(model, observation_cost=np.eye(CHANNELS), input_cost=1.0)

    @jax.jit
    def step(belief, y):
        belief, _ = jplg.update(model, belief, y)
        u = regulator.policy(belief)
        return jplg.predict(model, belief, u), u

    belief, stamps = jplg.initial_belief(model), []
    for y in np.random.default_rng(1).normal(size=(CALLS + 100, CHANNELS)):
        belief, u = step(belief, y)
        np.asarray(u)
        stamps.append(time.perf_counter())
    assert belief.status == 0
    return 1e6 * np.diff(stamps[-CALLS:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--synchronous", action="store_true", help="run in the calling thread")
    jax.config.update("jax_cpu_enable_async_dispatch", not parser.parse_args().synchronous)
    jax.config.update("jax_enable_x64", True)
    for name, model in (("LDS", plant()), ("PLG", jplg.PLG.from_lds(plant()))):
        least, median, tail = np.percentile(latencies(model), [0, 50, 99])
        print(f"{name}: median {median:.0f} µs, fastest {least:.0f} µs, 99th percentile {tail:.0f} µs")
