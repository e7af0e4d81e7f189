"""The extended and unscented filters, beside dynamax's and those of `plain.py`.

K trajectories of two coupled pendulums, seen by two nonlinear sensors: n = 4, m = 2, float64. The gradient
is that of the summed log-likelihood by every array of the model, those inside f and h included.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain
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


def by_hand(name, form):
    """With these settings the unscented filter is the cubature filter."""

    def scores(p, y):
        f, h = functools.partial(dynamics, p), functools.partial(sensors, p)
        moments = plain.by_jacobian if name == "EKF" else plain.by_cubature
        arrays = {"Q": p["Q"], "R": p["R"], "initial_mean": p["mean"], "initial_cov": p["cov"]}
        return form.run(functools.partial(plain.nonlinear_likelihood, form, moments, f, h), arrays, y)

    return scores


def check(found, wanted):
    """A covariance's gradient counts by its symmetric part. dynamax adds 1e-9 inside its solves."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a + a.T, b + b.T, rtol=1e-5, atol=1e-5 * np.abs(b).max())


def main(trajectories=2048, steps=100):
    jax.config.update("jax_enable_x64", True)
    p = parameters()
    y = jplg.sample(model(p), jax.random.key(0), steps, shape=trajectories).observations
    print(f"K = {trajectories}, T = {steps}, {describe_device()}; ns per trajectory-step")
    print("| filter | | jplg | dynamax | times faster | by hand | times faster | first call, s |")
    for name in ("EKF", "UKF"):
        forms = [by_hand(name, form) for form in (*plain.FORMS.values(), plain.InBlocks)]
        functions = ours(name), peer(name), *(lambda p, y, run=run: run(p, y).sum() for run in forms)
        for label, wrap in (("value", lambda function: function), ("gradient", jax.grad)):
            own, *others = (timed(wrap(function), p, y) for function in functions)
            for other in others:
                check(own.result, other.result)
            cells = [name, label, f"{1e9 * own.seconds / (trajectories * steps):,.0f}"]
            for seconds in (others[0].seconds, min(other.seconds for other in others[1:])):
                cells += f"{1e9 * seconds / (trajectories * steps):,.0f}", f"{seconds / own.seconds:.1f}"
            print("|", " | ".join(cells), f"| {own.first_call:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
