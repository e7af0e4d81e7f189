"""Timing compiled functions fairly, and the random models that they run on."""

import time
from typing import NamedTuple

import jax
import numpy as np


class Timing(NamedTuple):
    seconds: float
    first_call: float
    result: object


def timed(function, *arguments, compiled=True, budget=1.5):
    """The fastest of several calls after the first, which compiles."""
    run = jax.jit(function) if compiled else function

    def call():
        start = time.perf_counter()
        result = jax.block_until_ready(run(*arguments))
        return time.perf_counter() - start, result

    first_call, result = call()
    times = [call()[0]]
    while len(times) < 2 or (sum(times) < budget and len(times) < 50):
        times.append(call()[0])
    return Timing(min(times), first_call, result)


def assert_same(ours, theirs):
    """Agreement to the accuracy that the peers' added jitter allows."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        tolerance = 1e-6 if a.dtype == np.float64 else 1e-2
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def random_problem(count, steps, n, m, separate=False, gaps=0.0):
    """The arrays of a stable model, or of one for each trajectory, and readings."""
    rng = np.random.default_rng(0)
    batch = (count,) if separate else ()

    def cov(size):
        root = rng.normal(size=(*batch, size, size))
        return root @ root.mT / size + 0.3 * np.eye(size)

    arrays = {
        "A": 0.9 * np.linalg.qr(rng.normal(size=(*batch, n, n)))[0],
        "H": rng.normal(size=(*batch, m, n)),
        "Q": cov(n),
        "R": cov(m),
        "initial_mean": rng.normal(size=(*batch, n)),
        "initial_cov": cov(n),
    }
    y = rng.normal(size=(count, steps, m))
    if gaps:
        y[rng.random(y.shape) < gaps] = np.nan
    return jax.device_put((arrays, y))


def describe_device():
    device = jax.devices()[0]
    precision = "float64" if jax.config.jax_enable_x64 else "float32"
    return f"jax {jax.__version__} on {device.platform} ({device.device_kind}), {precision}"
