"""The extended and unscented filters beside dynamax's: `python benchmarks/nonlinear.py`.

K trajectories of two coupled pendulums, seen by two nonlinear sensors: n = 4, m = 2, float64. The gradient
is that of the summed log-likelihood by every array of the model, those inside f and h included.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from timing import describe_device, timed

import jplg

SIGMA_POINTS = {"alpha": 1.0, "beta": 0.0, "kappa": 0.0}


def parameters():
    return {
        "stiffness": jnp.array([1.0, 1.5, 0.3]),
        "offset": jnp.array([2.0, 3.0]),
        "Q": 0.01 * jnp.eye(4),
        "R": 0.1 * jnp.eye(2),
        "mean": jnp.array([0.5, -0.5, 0.0, 0.0]),
        "cov": 0.1 * jnp.eye(4),
    }


def dynamics(p, x):
    angle, rate = x[:2], x[2:]
    pull = -p["stiffness"][:2] * jnp.sin(angle) + p["stiffness"][2] * (angle[::-1] - angle) - 0.1 * rate
    return x + 0.1 * jnp.concatenate([rate, pull])


def sensors(p, x):
    return jnp.stack([jnp.sqrt(((x[:2] - p["offset"]) ** 2).sum()), x[0] * (1 + 0.1 * x[1])])


def model(p):
    return jplg.Nonlinear(
        f=lambda x, u: dynamics(p, x),
        h=lambda x, u: sensors(p, x),
        Q=p["Q"],
        R=p["R"],
        initial_mean=p["mean"],
        initial_cov=p["cov"],
    )


def ours(name):
    method = jplg.Extended() if name == "EKF" else jplg.Unscented(**SIGMA_POINTS)
    return lambda p, y: jplg.log_likelihood(model(p), y, method=method).sum()


def peer(name):
    from dynamax import nonlinear_gaussian_ssm as dynamax

    def total(p, y):
        params = dynamax.ParamsNLGSSM(
            p["mean"], p["cov"], lambda x: dynamics(p, x), p["Q"], lambda x: sensors(p, x), p["R"]
        )

        def one(y):
            if name == "EKF":
                return dynamax.extended_kalman_filter(params, y, output_fields=[])
            return dynamax.unscented_kalman_filter(
                params, y, dynamax.UKFHyperParams(**SIGMA_POINTS), output_fields=[]
            )

        return jax.vmap(one)(y).marginal_loglik.sum()

    return total


def check(found, wanted):
    """A covariance's gradient counts by its symmetric part. dynamax adds 1e-9 inside its solves."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a + a.T, b + b.T, rtol=1e-5, atol=1e-5 * np.abs(b).max())


def main(trajectories=2048, steps=100):
    jax.config.update("jax_enable_x64", True)
    p = parameters()
    y = jplg.sample(model(p), jax.random.key(0), steps, shape=trajectories).observations
    print(f"K = {trajectories}, T = {steps}, {describe_device()}; ns per trajectory-step")
    print(f"{'':14}{'jplg':>8}{'dynamax':>9}{'ratio':>7}{'first call':>12}")
    for name in ("EKF", "UKF"):
        for label, wrap in (("value", lambda function: function), ("gradient", jax.grad)):
            (own, first_call, found), (other, _, wanted) = (
                timed(wrap(make(name)), p, y) for make in (ours, peer)
            )
            check(found, wanted)
            scale = 1e9 / (trajectories * steps)
            times = f"{own * scale:8.0f}{other * scale:9.0f}{other / own:7.1f}{first_call:10.1f} s"
            print(f"{name} {label:10}{times}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
