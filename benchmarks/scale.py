"""How time and memory grow with the job: `python benchmarks/scale.py`.

Each job runs in a process of its own. Its memory is how far the process's peak rose after the data were made.
"""

import resource
import sys
from multiprocessing import get_context

import jax
import numpy as np
from timing import describe_device, random_problem, timed

import jplg

jax.config.update("jax_enable_x64", True)


def gradient(arrays, y):
    return jax.value_and_grad(lambda arrays: jplg.log_likelihood(jplg.LDS(**arrays), y).sum())(arrays)


def smoother(arrays, y):
    result = jplg.smooth(jplg.LDS(**arrays), y)
    return result.mean, result.cov


def batch(count, steps):
    return gradient, *random_problem(count, steps, 4, 2, gaps=0.1)


def sensors(function, count):
    arrays, y = random_problem(8, 250, 4, count, gaps=0.1)
    return function, arrays | {"R": jplg.Diagonal(np.ones(count))}, y


def autoregression(order, steps):
    A, first = np.eye(order, k=-1), np.eye(order)[:1]
    A[0] = 0.9 / order
    arrays = {"A": A, "H": first, "Q": first.T @ first, "R": np.eye(1), "initial_cov": np.eye(order)}
    return gradient, arrays | {"initial_mean": np.zeros(order)}, random_problem(1, steps, 1, 1, gaps=0.1)[1]


def ragged(count):
    arrays, y = jax.device_get(random_problem(count, 20, 4, 2))
    items = [*y, y[: count // 10].reshape(-1, 2)]
    return lambda arrays, y: jplg.log_likelihood(jplg.LDS(**arrays), y), arrays, items


JOBS = {
    "gradient with gaps, K = 2,048, T = 100": (batch, 2048, 100),
    "the same, K = 20,480": (batch, 20_480, 100),
    "the same, T = 1,000": (batch, 2048, 1000),
    "gradient, 50 independent sensors": (sensors, gradient, 50),
    "the same, 500": (sensors, gradient, 500),
    "smoother, 50 independent sensors": (sensors, smoother, 50),
    "smoother, 500": (sensors, smoother, 500),
    "gradient of a 97-state autoregression with gaps, T = 35,000": (autoregression, 97, 35_000),
    "10,000 series of 20 steps and one of 20,000": (ragged, 10_000),
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(name):
    make, *sizes = JOBS[name]
    function, arrays, y = make(*sizes)
    before = peak_megabytes()
    timing = timed(function, arrays, y, compiled=not isinstance(y, list), budget=0.5)
    return timing.seconds, peak_megabytes() - before


if __name__ == "__main__":
    print(describe_device())
    print("| job | ms | MB |\n|---|---|---|")
    with get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for name in JOBS:
            seconds, megabytes = fresh.apply(measure, (name,))
            print(f"| {name} | {1e3 * seconds:,.0f} | {megabytes:,.0f} |", flush=True)
