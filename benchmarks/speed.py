"""The linear workloads beside their peers, in one process, with the answers checked.

Times are nanoseconds per trajectory-step. The model is built inside the compiled function and the data are
traced. A gradient is that of the summed log-likelihood, with its value, by every array of the model.
"""

import argparse
import functools
import json
import os
from multiprocessing import get_context
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from cuthbertlib.kalman import filtering as cuthbert
from dynamax.linear_gaussian_ssm import inference as dynamax
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter
from timing import assert_same, describe_device, random_problem, timed

import jplg


def ours(arrays, y):
    return jplg.log_likelihood(jplg.LDS(**arrays), y)


def dynamax_model(a):
    return dynamax.make_lgssm_params(a["initial_mean"], a["initial_cov"], a["A"], a["Q"], a["H"], a["R"])


def with_dynamax(arrays, y):
    return dynamax.lgssm_filter(dynamax_model(arrays), y).marginal_loglik


def with_cuthbert(arrays, y):
    A, H = arrays["A"], arrays["H"]
    Q, R, P = (jnp.linalg.cholesky(arrays[name]) for name in ("Q", "R", "initial_cov"))

    def step(state, reading):
        state, log_likelihood = cuthbert.update(*state, H, jnp.zeros(len(H)), R, reading)
        return cuthbert.predict(*state, A, jnp.zeros(len(A)), Q), log_likelihood

    return jax.lax.scan(step, (arrays["initial_mean"], P), y)[1].sum()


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


def batch(count, steps, n, m, separate=False, gaps=0.0, own_vmap=False):
    """dynamax cannot skip readings, so with gaps its time is that on separate models and complete data."""
    problem = random_problem(count, steps, n, m, separate, gaps)
    their_problem = random_problem(count, steps, n, m, True) if gaps else problem
    mine, theirs = mapped(ours, separate) if own_vmap else ours, mapped(with_dynamax, separate or gaps)
    for kind, wrap in KINDS.items():
        timings = timed(wrap(mine), *problem), timed(wrap(theirs), *their_problem)
        if not gaps:
            assert_same(*(timing.result for timing in timings))
        elif kind == "value":
            assert_same(timings[0].result[0], statsmodels_filter(problem[0], problem[1][0]).loglike())
        yield kind, count * steps, *timings


def beside_cuthbert(count, steps, n, m):
    """Its batched LAPACK calls deadlock on few cores, so it runs in a process with a larger thread pool."""
    size = (count, steps, n, m)
    for kind, wrap in KINDS.items():
        mine = timed(wrap(ours), *random_problem(*size, separate=True))
        # JAX has started here by now, so only the new process reads these.
        os.environ.update(PJRT_NPROC=str(max(8, os.cpu_count())), XLA_PYTHON_CLIENT_PREALLOCATE="false")
        with get_context("spawn").Pool(1) as process:
            theirs = process.apply_async(_time_cuthbert, (kind, size, jax.config.jax_enable_x64)).get(
                timeout=300
            )
        assert_same(mine.result, theirs.result)
        yield kind, count * steps, mine, theirs


def _time_cuthbert(kind, size, x64):
    jax.config.update("jax_enable_x64", x64)
    return jax.device_get(timed(KINDS[kind](jax.vmap(with_cuthbert)), *random_problem(*size, separate=True)))


def plg(count, steps, n, m):
    """The PLG of a shared model with gaps, beside that model."""
    arrays, y = random_problem(count, steps, n, m, gaps=0.1)
    models = jplg.PLG.from_lds(jplg.LDS(**arrays)), jplg.LDS(**arrays)
    timings = [timed(jplg.log_likelihood, model, y) for model in models]
    assert_same(*(timing.result for timing in timings))
    yield "value", count * steps, *timings


def smoother(count, steps, n, m):
    def mine(arrays, y):
        result = jplg.smooth(jplg.LDS(**arrays), y)
        return result.mean, result.cov

    def theirs(arrays, y):
        result = dynamax.lgssm_smoother(dynamax_model(arrays), y)
        return result.smoothed_means, result.smoothed_covariances

    problem = random_problem(count, steps, n, m, separate=True)
    timings = timed(mine, *problem), timed(jax.vmap(theirs), *problem)
    assert_same(*(timing.result for timing in timings))
    yield "value", count * steps, *timings


def statsmodels_filter(arrays, y):
    arrays = jax.tree.map(lambda a: np.asarray(a, float), arrays)
    n = len(arrays["A"])
    model = KalmanFilter(y.shape[1], n, transition=arrays["A"], design=arrays["H"], selection=np.eye(n))
    model["state_cov"], model["obs_cov"] = arrays["Q"], arrays["R"]
    model.bind(np.array(y, float))
    model.initialize_known(arrays["initial_mean"], arrays["initial_cov"])
    return model


def long_series(steps, n, m, gaps=0.0):
    arrays, (y,) = random_problem(1, steps, n, m, gaps=gaps)
    timings = timed(ours, arrays, y), timed(statsmodels_filter(arrays, y).loglike, compiled=False)
    assert_same(*(timing.result for timing in timings))
    yield "value", steps, *timings


def workloads(scale):
    many, some = 8192 * scale, 2048 * scale
    on = functools.partial
    return {
        "shared, n = 4": ("dynamax", on(batch, many, 200, 4, 2)),
        "shared, n = 16": ("dynamax", on(batch, many, 200, 16, 4)),
        "separate, n = 4": ("dynamax", on(batch, some, 100, 4, 2, separate=True)),
        "gaps, n = 4": ("dynamax", on(batch, some, 100, 4, 2, gaps=0.1)),
        "separate, n = 8": ("dynamax", on(batch, some, 100, 8, 4, separate=True)),
        "separate, n = 32": ("cuthbertlib", on(beside_cuthbert, 128 * scale, 50, 32, 8)),
        "shared, own vmap": ("dynamax", on(batch, many, 200, 4, 2, own_vmap=True)),
        "separate, own vmap": ("dynamax", on(batch, some, 100, 4, 2, separate=True, own_vmap=True)),
        "smoother, separate": ("dynamax", on(smoother, some, 100, 4, 2)),
        "one series of 100": ("dynamax", on(batch, 1, 100, 4, 2)),
        "long series": ("statsmodels", on(long_series, 100_000 * scale, 4, 2)),
        "long series, gaps": ("statsmodels", on(long_series, 100_000 * scale, 4, 2, gaps=0.1)),
        "PLG, gaps": ("jplg's LDS", on(plg, some, 100, 4, 2)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads whose names contain any of these")
    parser.add_argument(
        "--size", nargs=4, type=int, metavar=("K", "T", "N", "M"), help="run this size instead"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiply K, or the length of a long series")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)
    chosen = workloads(options.scale)
    if options.size:
        kinds = {"shared": {}, "separate": {"separate": True}, "gaps": {"gaps": 0.1}}
        chosen = {
            name: ("dynamax", functools.partial(batch, *options.size, **kind)) for name, kind in kinds.items()
        }
    print(describe_device())
    print(f"{'workload':20}{'':9}{'jplg':>10}{'peer':>10}{'ratio':>7}{'first call':>12}")
    rows = []
    for name, (peer, run) in chosen.items():
        if options.only and not any(part in name for part in options.only):
            continue
        for kind, steps, mine, theirs in run():
            ns, their_ns = (1e9 * timing.seconds / steps for timing in (mine, theirs))
            print(
                f"{name:20}{kind:9}{ns:10.1f}{their_ns:10.1f}{their_ns / ns:7.1f}"
                f"{mine.first_call:10.1f} s  {peer}",
                flush=True,
            )
            rows.append({"workload": name, "kind": kind, "peer": peer, "ratio": their_ns / ns})
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
