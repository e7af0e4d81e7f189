"""A 15-state inertial filter as it would be deployed: late fixes, and the wait in a fresh process.

Run it with `python benchmarks/inertial.py`. The states are position, velocity, attitude and the two sensors'
biases. A step reads a barometer and advances by an inertial sample. A position fix comes 30 steps late.
"""

import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from attitude import in_body, product, quaternion
from timing import describe_device, timed

import jplg

DT, LAG, METHOD = 0.01, 30, jplg.Extended()
SAMPLE, HEIGHT, FIX = np.array([0.1, 0, 9.81, 0, 0.02, 0.1]), np.zeros(1), np.zeros(3)


def strapdown(x, sample):
    position, velocity, attitude, biases = jnp.split(x, [3, 6, 10])
    force, rate = jnp.split(sample - biases, 2)
    acceleration = in_body(attitude * np.array([1, -1, -1, -1.0], x.dtype), force) - np.array(
        [0, 0, 9.81], x.dtype
    )
    turned = product(attitude, quaternion(DT * rate))
    return jnp.concatenate([position + DT * velocity, velocity + DT * acceleration, turned, biases])


def sensor(h, R):
    return jplg.Nonlinear(
        f=strapdown,
        h=h,
        Q=DT * np.diag(np.repeat([0, 1e-3, 1e-5, 1e-6, 1e-8], 3)),
        R=R,
        initial_mean=np.eye(16)[6],
        initial_cov=np.diag(np.repeat([1, 0.1, 1e-2, 1e-3, 1e-5], 3)),
        state_rotations=[6],
    )


BAROMETER, GPS = sensor(lambda x, u: x[2:3], 0.25), sensor(lambda x, u: x[:3], np.eye(3))


def step(belief, height, sample, method=METHOD):
    belief, _ = jplg.update(BAROMETER, belief, height, method=method)
    return jplg.predict(BAROMETER, belief, sample, method=method)


def with_any_fix(belief, height, sample, fix, age):
    return step(jplg.update(GPS, belief, fix, age=age, method=METHOD)[0], height, sample)


def replay(belief, heights, samples, fix):
    """What one would do with no lag: go back to the belief of the fix's step, and run the steps since."""
    belief, _ = jplg.update(GPS, belief, fix, method=METHOD)
    return jax.lax.scan(lambda belief, row: (step(belief, *row), None), belief, (heights, samples))[0]


def late_fixes():
    plain, lagged = (jplg.initial_belief(BAROMETER, lag=lag, method=METHOD) for lag in (0, LAG))
    quick, general, none = jax.jit(step), jax.jit(with_any_fix), np.full(3, np.nan)
    for _ in range(LAG):
        lagged = quick(lagged, HEIGHT, SAMPLE)
    record = np.tile(HEIGHT, (LAG + 1, 1)), np.tile(SAMPLE, (LAG + 1, 1))
    calls = {
        "no lag": (quick, plain, HEIGHT, SAMPLE),
        f"a lag of {LAG}": (quick, lagged, HEIGHT, SAMPLE),
        "no lag, and a place for a fix": (general, plain, HEIGHT, SAMPLE, none, 0),
        f"a lag of {LAG}, and a place for a fix": (general, lagged, HEIGHT, SAMPLE, none, 0),
        "a late fix": (general, lagged, HEIGHT, SAMPLE, FIX + 0.01, LAG),
        "a replay from that fix": (jax.jit(replay), plain, *record, FIX + 0.01),
    }
    times, means = {name: [] for name in calls}, {}
    for _ in range(20):
        for name, (function, *arguments) in calls.items():
            for _ in range(20):
                start = time.perf_counter()
                means[name] = np.asarray(function(*arguments).mean)
                times[name].append(time.perf_counter() - start)
    np.testing.assert_allclose(means["a late fix"], means["a replay from that fix"], atol=1e-5)
    print("| step | median |\n|---|---|")
    for name, found in times.items():
        print(f"| {name} | {1e6 * statistics.median(found):.0f} µs |")


def in_a_scan(count=200):
    record = np.tile(HEIGHT, (count, 1)), np.tile(SAMPLE, (count, 1))
    for method, lag in itertools.product((METHOD, jplg.Unscented()), (0, LAG)):

        def steps(belief, record, method=method):
            return jax.lax.scan(lambda belief, row: (step(belief, *row, method), None), belief, record)[0]

        seconds = timed(steps, jplg.initial_belief(BAROMETER, lag=lag, method=method), record).seconds
        print(f"| {type(method).__name__} in a scan, a lag of {lag} | {1e6 * seconds / count:.1f} µs |")


FROM_SOURCE = """
from inertial import BAROMETER, METHOD, jplg, step
belief, run = jplg.initial_belief(BAROMETER, lag=lag, method=METHOD), jax.jit(step)
"""
EXPORTED = """
import jplg, pathlib
files = [bytearray(pathlib.Path(folder, name).read_bytes()) for name in ("start", "step")]
start, run = (jax.export.deserialize(file).call for file in files)
belief = start()
"""
PROCESS = """
import sys, time, jax, numpy as np
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)
folder, lag = sys.argv[1], int(sys.argv[2])
if sys.argv[3] == "True":
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
exec(sys.argv[4])
times, height, sample = [], np.zeros(1), np.array([0.1, 0, 9.81, 0, 0.02, 0.1])
for _ in range(300):
    np.asarray((belief := run(belief, height, sample)).mean)
    times.append(time.time())
print(times[0], np.median(np.diff(times)))
"""


def fresh_processes():
    """From starting Python to the first mean: the median of five processes, after one to fill any cache."""
    print("| route | cache | lag | first estimate | later steps |\n|---|---|---|---|---|")
    for lag in (0, LAG):
        with tempfile.TemporaryDirectory() as folder:
            start = jax.jit(functools.partial(jplg.initial_belief, BAROMETER, lag=lag, method=METHOD))
            Path(folder, "start").write_bytes(jax.export.export(start)().serialize())
            Path(folder, "step").write_bytes(
                jax.export.export(jax.jit(step))(start(), HEIGHT, SAMPLE).serialize()
            )
            for (route, source), cache in itertools.product(
                {"source": FROM_SOURCE, "exported": EXPORTED}.items(), (False, True)
            ):
                found = []
                for _ in range(6):
                    command, began = (
                        [sys.executable, "-c", PROCESS, folder, str(lag), str(cache), source],
                        time.time(),
                    )
                    first, later = map(
                        float, subprocess.check_output(command, cwd=Path(__file__).parent).split()
                    )
                    found.append((first - began, 1e6 * later))
                print(
                    "| {} | {} | {} | {:.1f} s | {:.0f} µs |".format(
                        route, cache, lag, *np.median(found[1:], 0)
                    )
                )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print(describe_device(), end="\n\n")
    late_fixes()
    in_a_scan()
    print()
    fresh_processes()
