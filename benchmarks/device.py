"""Check and time jplg on JAX's default device: `python benchmarks/device.py`. It needs no other library.

Every trajectory's answer is checked against the CPU's in float64, and a wrong one is an error. The peer is
the fastest form in `plain.py` that is right, which on a CPU not all are: JAX 0.10 miscompiles some long sums.
What would not fit in the memory, or in the time allowed, is left out and marked.
"""

import argparse
import functools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import nonlinear
import numpy as np
import plain
from timing import describe_device, random_problem, timed

import jplg

STEPS, DISTINCT = 50, 100
"""A batch repeats this many distinct trajectories, so that all of it can be checked."""

COUNTS = (10_000, 1_000_000, 100, 100_000, 1000)
"""In the order in which they are run."""

FORMS = {name: plain.FORMS[name] for name in ("sums", "batch last")}


class Workload(NamedTuple):
    """Functions of a model's arrays and of readings, whose results have the batch first."""

    ours: Any
    theirs: list
    arrays: dict
    y: np.ndarray
    separate: bool = True


def gradient(function):
    """Only the symmetric part of a derivative by a covariance has meaning."""

    def run(arrays, y):
        found = jax.grad(lambda arrays: function(arrays, y).sum())(arrays)
        return found | {name: found[name] + found[name].mT for name in ("Q", "R", "initial_cov")}

    return run


def workloads():
    arrays, y = jax.device_get(random_problem(DISTINCT, STEPS, 4, 2, separate=True))
    one, gappy = jax.device_get(random_problem(DISTINCT, STEPS, 4, 2, gaps=0.1))

    def likelihood(arrays, y):
        return jplg.log_likelihood(jplg.LDS(**arrays), y)

    def moments(verb, arrays, y):
        found = getattr(jplg, verb)(jplg.LDS(**arrays), y)
        return found.mean, found.cov

    def by_hand(function, separate=True):
        return list(plain.in_each_form(function, separate, FORMS).values())

    def extended(p, y):
        return jplg.log_likelihood(nonlinear.model(p), y, method=jplg.Extended())

    found = {
        "`log_likelihood`": Workload(likelihood, by_hand(plain.likelihood), arrays, y),
        "its gradient": Workload(
            gradient(likelihood), [*map(gradient, by_hand(plain.likelihood))], arrays, y
        ),
        "one model, with gaps": Workload(
            likelihood, by_hand(functools.partial(plain.likelihood, gaps=True), False), one, gappy, False
        ),
    }
    for verb in ("filter", "smooth"):
        theirs = by_hand(functools.partial(plain.with_full_noise, verb))
        found[f"`{verb}`"] = Workload(functools.partial(moments, verb), theirs, arrays, y)
    p = nonlinear.parameters()
    swings = jplg.sample(nonlinear.model(p), jax.random.key(0), STEPS, shape=DISTINCT).observations
    theirs = [nonlinear.by_hand("EKF", form) for form in FORMS.values()]
    return found | {"`Extended`": Workload(extended, theirs, *jax.device_get((p, swings)), False)}


@functools.partial(jax.jit, static_argnums=0)
def repeated(count, tree):
    return jax.tree.map(lambda a: jnp.tile(a, (count // DISTINCT,) + (1,) * (a.ndim - 1)), tree)


def arguments(work, count):
    arrays = repeated(count, work.arrays) if work.separate else jax.tree.map(jnp.asarray, work.arrays)
    return arrays, repeated(count, work.y)


@jax.jit
def error(found, expected):
    """The largest, as a share of its array's largest entry. It is NaN if any entry is."""
    errors = jax.tree.map(
        lambda a, b: jnp.abs(a.reshape(-1, *b.shape) - b).max() / jnp.abs(b).max(), found, expected
    )
    return jnp.stack(jax.tree.leaves(errors)).max()


def fits(program):
    """In half the memory, since two results exist at a time."""
    use, stats = program.memory_analysis(), jax.devices()[0].memory_stats()
    limit = stats["bytes_limit"] if stats else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes < limit / 2


def compiled(work, count):
    """jplg's program, and then the peers'. XLA compiles them side by side."""
    shapes = jax.eval_shape(functools.partial(arguments, work, count))
    lowered = [jax.jit(function).lower(*shapes) for function in (work.ours, *work.theirs)]
    return [POOL.submit(program.compile) for program in lowered]


POOL = ThreadPoolExecutor(os.cpu_count())


def measure(work, count, programs, expected):
    """The seconds and the error of each program that fits, and None for the others."""

    def one(program):
        timing = timed(program, *given, compiled=False, budget=0.1)
        return timing.seconds, float(error(timing.result, expected))

    given = arguments(work, count) if fits(programs[0]) else None
    return [one(program) if given and fits(program) else None for program in programs]


def run(works, expected, deadline):
    """For each workload and count, what `measure` finds; or why it was left out."""
    found, compiling = {}, 0.0
    for count in COUNTS:
        # Time grows no faster than the batch, so the first count tells what the others will take at most.
        chosen, planned = {}, time.monotonic() + compiling
        for name, work in works.items():
            earlier = found.get((name, COUNTS[0]), [])
            calls = sum(result[0] for result in earlier if isinstance(result, tuple))
            if planned + (needed := 5 * calls * count / COUNTS[0] + 1) < deadline:
                chosen[name], planned = work, planned + needed
            else:
                found[name, count] = "time"
        began = time.monotonic()
        programs = {name: compiled(work, count) for name, work in chosen.items()}
        programs = {name: [future.result() for future in futures] for name, futures in programs.items()}
        compiling = max(compiling, time.monotonic() - began)
        for name, work in chosen.items():
            results = measure(work, count, programs[name], expected[name])
            found[name, count] = results if results[0] else "memory"
            print(f"{name}, K = {count:,}: {cell(found[name, count], count)}", file=sys.stderr, flush=True)
    return found


def cell(results, count):
    if isinstance(results, str):
        return f"no {results}"
    theirs = [result[0] for result in results[1:] if result and is_right(result[1])]
    each, ratio = 1e9 * results[0][0] / count / STEPS, theirs and f"{min(theirs) / results[0][0]:.2f}"
    return f"{each:,.{0 if each >= 100 else 2}f} ({ratio or 'no peer'})"


def is_right(error):
    return error < (1e-9 if jax.config.jax_enable_x64 else 1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", action="store_true", help="force what a GPU runs, on any device")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--seconds", type=float, default=270, help="start nothing that would end later")
    options, began = parser.parse_args(), time.monotonic()
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        works = workloads()
        expected = {name: jax.device_get(jax.jit(w.ours)(w.arrays, w.y)) for name, w in works.items()}
    jax.config.update("jax_enable_x64", options.float64)
    jax.config.update("jax_default_matmul_precision", "highest")
    with jplg.using("accelerator" if options.accelerator else "auto"):
        found, path = run(works, expected, began + options.seconds), jplg.which_path()

    print(f"{describe_device()}, on the {path} path, in {time.monotonic() - began:.0f} s.")
    print(f"T = {STEPS}, n = 4, m = 2. Unless a row says otherwise, linear trajectories have a model each.")
    print("Nanoseconds per trajectory-step, and in brackets times faster than plain JAX.\n")
    print("| K |", " | ".join(f"{count:,}" for count in sorted(COUNTS)), "| error |\n" + "|---" * 7 + "|")
    wrong = []
    for name in works:
        ran = [found[name, count] for count in COUNTS if not isinstance(found[name, count], str)]
        own = np.max([results[0][1] for results in ran], initial=0)
        print(f"| {name} |", *(f"{cell(found[name, k], k)} |" for k in sorted(COUNTS)), f"{own:.0e} |")
        if not ran or not is_right(own):
            wrong.append(f"{name} is off by {own:.0e}." if ran else f"{name} never ran.")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
