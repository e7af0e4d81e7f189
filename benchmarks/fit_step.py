"""Time one value and gradient of the summed log-likelihood, as `refine` computes it, beside dynamax.

    python benchmarks/fit_step.py [K ...]

One model with 4 states and 2 channels scores K complete trajectories of 200 steps, in float64. `refine`
first reduces them, once, to 401 made-up trajectories that give every linear model the same sum. dynamax
filters all K, so most of the first ratio comes from that reduction. The second is jplg's on all K.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.linear_gaussian_ssm import lgssm_filter
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
from timing import describe_device, timed

import jplg
from jplg.learning.problems import pose

STATES, CHANNELS, STEPS = 4, 2, 200


def random_arrays():
    rng = np.random.default_rng(0)
    arrays = {
        "A": 0.9 * np.linalg.qr(rng.normal(size=(STATES, STATES)))[0],
        "H": rng.normal(size=(CHANNELS, STATES)),
        "Q": 0.1 * np.eye(STATES) + 0.02,
        "R": 0.5 * np.eye(CHANNELS) + 0.1,
        "initial_mean": rng.normal(size=STATES),
        "initial_cov": np.eye(STATES),
    }
    return jax.tree.map(jnp.asarray, arrays)


def pool_of(model, y, reduce):
    return pose(model, y, None, reduce=reduce)[1].tables[0].pool


@jax.value_and_grad
def ours(arrays, pool):
    return pool.log_likelihood(jplg.LDS(**arrays))


@jax.value_and_grad
def theirs(arrays, y):
    params = make_lgssm_params(
        *(arrays[name] for name in ("initial_mean", "initial_cov", "A", "Q", "H", "R"))
    )
    return jax.vmap(lambda y: lgssm_filter(params, y).marginal_loglik)(y).sum()


def check_agreement(found, expected):
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-7)
    for name, gradient in expected[1].items():
        # Only the symmetric part of the derivative by a covariance has a meaning.
        wanted = (gradient + gradient.T) / 2 if name in ("Q", "R", "initial_cov") else gradient
        np.testing.assert_allclose(found[1][name], wanted, atol=1e-4 * np.abs(wanted).max())


def main(counts):
    jax.config.update("jax_enable_x64", True)
    arrays = random_arrays()
    model = jplg.LDS(**arrays)
    print(f"{describe_device()}; times in ms\n")
    print(
        "| K | reducing, once | step on reduced data | step on all | dynamax | ratio, reduced | ratio, all |"
    )
    print("|---" * 7 + "|")
    for count in counts:
        y = jplg.sample(model, jax.random.key(0), STEPS, shape=(count,)).observations
        once, _, pool = timed(pool_of, model, y, True, compiled=False)
        step, _, found = timed(ours, arrays, pool)
        whole, _, unreduced = timed(ours, arrays, pool_of(model, y, False))
        peer, _, expected = timed(theirs, arrays, y)
        check_agreement(found, expected)
        check_agreement(unreduced, expected)
        figures = (1e3 * once, 1e3 * step, 1e3 * whole, 1e3 * peer, peer / step, peer / whole)
        print(f"| {count} |", " | ".join(f"{figure:.1f}" for figure in figures), "|")


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [2048, 8192])
