"""The linear workloads beside the fastest library that can do each, and beside a filter written by hand.

That is the fastest of the forms in `plain.py`, which need no LAPACK. All answers are checked.
Times are nanoseconds per trajectory-step. The model is built inside the compiled function and the data are
traced. A gradient is that of the summed log-likelihood, with its value, by every array of the model.
"""

import argparse
import contextlib
import functools
import os
from multiprocessing import get_context

import jax
import numpy as np
import peers
import plain
from timing import assert_same, describe_device, random_problem, timed

import jplg


def ours(arrays, y):
    return jplg.log_likelihood(jplg.LDS(**arrays), y)


def mapped(function, separate):
    return jax.vmap(function, (0 if separate else None, 0))


def with_gradient(function):
    def run(arrays, y):
        value, gradient = jax.value_and_grad(lambda arrays: function(arrays, y).sum())(arrays)
        # Only the symmetric part of a derivative by a covariance has meaning.
        return value, gradient | {
            name: gradient[name] + gradient[name].mT for name in ("Q", "R", "initial_cov")
        }

    return run


KINDS = {"value": lambda function: function, "gradient": with_gradient}


def by_hand(forms, expected, *problem):
    """The fastest form that is right. JAX 0.10 miscompiles some long sums."""
    timings = [timed(function, *problem, budget=0.5) for function in forms]
    for timing in sorted(timings, key=lambda timing: timing.seconds):
        with contextlib.suppress(AssertionError):
            assert_same(expected, timing.result)
            return timing
    raise AssertionError("No form that was written by hand agrees with jplg.")


def batch(count, steps, n, m, separate=False, gaps=0.0, own_vmap=False, cuthbert=False):
    """dynamax cannot skip readings, so with gaps its time is that on separate models and complete data."""
    size = (count, steps, n, m)
    problem = random_problem(*size, separate, gaps)
    their_problem = random_problem(*size, True) if gaps else problem
    mine = mapped(ours, separate) if own_vmap else ours
    for kind, wrap in KINDS.items():
        timing = timed(wrap(mine), *problem)
        theirs = {"dynamax": timed(wrap(mapped(peers.dynamax_likelihood, separate or gaps)), *their_problem)}
        if not gaps:
            assert_same(timing.result, theirs["dynamax"].result)
        if cuthbert:
            theirs["cuthbertlib"] = _in_own_process(_time_cuthbert, kind, size, separate, gaps)
            assert_same(timing.result, theirs["cuthbertlib"].result)
        forms = plain.in_each_form(functools.partial(plain.likelihood, gaps=gaps > 0), separate)
        yield kind, count * steps, timing, theirs, by_hand(map(wrap, forms.values()), timing.result, *problem)


def _in_own_process(function, *arguments):
    """cuthbertlib's batched LAPACK calls deadlock on few cores, so it needs a larger thread pool."""
    # JAX has started here by now, so only the new process reads these.
    os.environ.update(PJRT_NPROC=str(max(8, os.cpu_count())), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    with get_context("spawn").Pool(1) as process:
        return process.apply_async(function, (jax.config.jax_enable_x64, *arguments)).get(timeout=300)


def _time_cuthbert(x64, kind, size, separate, gaps):
    jax.config.update("jax_enable_x64", x64)
    function = KINDS[kind](mapped(peers.cuthbert_likelihood, separate))
    return jax.device_get(timed(function, *random_problem(*size, separate, gaps)))


def plg(count, steps, n, m):
    """The PLG of a shared model with gaps, beside that model."""
    arrays, y = random_problem(count, steps, n, m, gaps=0.1)
    models = jplg.PLG.from_lds(jplg.LDS(**arrays)), jplg.LDS(**arrays)
    mine, theirs = (timed(jplg.log_likelihood, model, y) for model in models)
    assert_same(mine.result, theirs.result)
    yield "value", count * steps, mine, {"jplg's LDS": theirs}, None


def smoother(count, steps, n, m):
    def mine(arrays, y):
        result = jplg.smooth(jplg.LDS(**arrays), y)
        return result.mean, result.cov

    def theirs(arrays, y):
        result = peers.dynamax_smoother(arrays, y)
        return result.smoothed_means, result.smoothed_covariances

    problem = random_problem(count, steps, n, m, separate=True)
    timings = timed(mine, *problem), timed(jax.vmap(theirs), *problem)
    assert_same(*(timing.result for timing in timings))
    forms = plain.in_each_form(functools.partial(plain.with_full_noise, "smooth"), separate=True)
    hand = by_hand(forms.values(), timings[0].result, *problem)
    yield "value", count * steps, timings[0], {"dynamax": timings[1]}, hand


def one_series(steps, n, m, gaps=0.0):
    arrays, (y,) = random_problem(1, steps, n, m, gaps=gaps)
    mine = timed(ours, arrays, y)
    filters = zip(
        ("statsmodels", "statsmodels, univariate"), peers.statsmodels_filters(arrays, y), strict=True
    )
    theirs = {name: timed(model.loglike, compiled=False) for name, model in filters}
    for timing in theirs.values():
        assert_same(mine.result, np.asarray(timing.result))
    forms = (
        functools.partial(plain.likelihood, form, gaps=gaps > 0) for form in (plain.Matrices, plain.Sums)
    )
    yield "value", steps, mine, theirs, by_hand(forms, mine.result, arrays, y)


def workloads(scale):
    many, some = 8192 * scale, 2048 * scale
    separate = functools.partial(batch, separate=True)
    return {
        "a model each, n = 2": (separate, (some, 100, 2, 1), {}),
        "a model each, n = 4": (separate, (some, 100, 4, 2), {"cuthbert": True}),
        "a model each, n = 8": (separate, (some, 100, 8, 4), {}),
        "a model each, n = 16": (separate, (512 * scale, 100, 16, 4), {}),
        "a model each, n = 32": (separate, (128 * scale, 50, 32, 8), {"cuthbert": True}),
        "one model, 10% gaps": (batch, (some, 100, 4, 2), {"gaps": 0.1, "cuthbert": True}),
        "one model, n = 4": (batch, (many, 200, 4, 2), {}),
        "one model, n = 16": (batch, (many, 200, 16, 4), {}),
        "a model each, your own vmap": (separate, (some, 100, 4, 2), {"own_vmap": True}),
        "one model, your own vmap": (batch, (many, 200, 4, 2), {"own_vmap": True}),
        "smoother, a model each": (smoother, (some, 100, 4, 2), {}),
        "one short series": (one_series, (100, 4, 2), {}),
        "one long series": (one_series, (100_000 * scale, 4, 2), {}),
        "one long series, 10% gaps": (one_series, (100_000 * scale, 4, 2), {"gaps": 0.1}),
        "one series, gaps, n = 13": (one_series, (500, 13, 1), {"gaps": 0.1}),
        "one series, gaps, n = 50": (one_series, (500, 50, 1), {"gaps": 0.1}),
        "one series, gaps, n = 100": (one_series, (500, 100, 1), {"gaps": 0.1}),
        "PLG, 10% gaps": (plg, (some, 100, 4, 2), {}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads whose names contain any of these")
    parser.add_argument(
        "--size", nargs=4, type=int, metavar=("K", "T", "N", "M"), help="run this size instead"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiply K, or the length of a long series")
    parser.add_argument("--float32", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)
    chosen = workloads(options.scale)
    if options.size:
        kinds = {"one model": {}, "a model each": {"separate": True}, "10% gaps": {"gaps": 0.1}}
        chosen = {name: (batch, tuple(options.size), kind) for name, kind in kinds.items()}
    print(describe_device())
    print(
        "| workload | size | | jplg | library | times faster | by hand | times faster |\n" + "|---" * 8 + "|"
    )
    for name, (run, size, settings) in chosen.items():
        if options.only and not any(part in name for part in options.only):
            continue
        for kind, steps, mine, others, hand in run(*size, **settings):
            peer = min(others, key=lambda name: others[name].seconds)
            cells = [name, ", ".join(map(str, size)), kind, f"{1e9 * mine.seconds / steps:,.1f}"]
            for label, other in ((f"{peer}: ", others[peer]), ("", hand)):
                ratio = other and other.seconds / mine.seconds
                cells += [f"{label}{1e9 * other.seconds / steps:,.1f}", f"{ratio:.1f}"] if other else ["", ""]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
