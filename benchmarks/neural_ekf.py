"""Training a network through the extended filter, beside a plain covariance filter in JAX.

Run it with `python benchmarks/neural_ekf.py`. The dynamics are a residual network of two hidden layers on
four states, of which two are read. A step of training is the log-likelihood of 16 windows of 100 steps, and
its gradient by the weights and the noises.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from timing import assert_same, describe_device, timed

import jplg

STATES, CHANNELS = 4, 2


def network(width):
    return eqx.partition(eqx.nn.MLP(STATES, STATES, width, 2, jnp.tanh, key=jax.random.key(0)), eqx.is_array)


def model(parameters, rest):
    weights, log_q, log_r = parameters
    return jplg.Nonlinear(
        f=lambda x, u: x + 0.1 * eqx.combine(weights, rest)(x),
        h=lambda x, u: x[:CHANNELS],
        Q=jnp.diag(jnp.exp(log_q)),
        R=jnp.diag(jnp.exp(log_r)),
        initial_mean=np.zeros(STATES),
        initial_cov=np.eye(STATES),
    )


def ours(model, y):
    return jplg.log_likelihood(model, y, method=jplg.Extended())


def plain_jax(model, y):
    """The textbook's filter: no gaps, no checks, and covariances in place of their factors."""

    def step(belief, reading):
        x, P = belief
        H, innovation = jax.jacfwd(model.h)(x, None), reading - model.h(x, None)
        S = H @ P @ H.T + model.R
        gain = jnp.linalg.solve(S, H @ P).T
        score = jax.scipy.stats.multivariate_normal.logpdf(innovation, jnp.zeros(CHANNELS), S)
        x, P = x + gain @ innovation, P - gain @ S @ gain.T
        F = jax.jacfwd(model.f)(x, None)
        return (model.f(x, None), F @ P @ F.T + model.Q), score

    start = jnp.asarray(model.initial_mean), jnp.asarray(model.initial_cov)
    return jax.vmap(lambda window: jax.lax.scan(step, start, window)[1].sum())(y)


def problem(width, windows, steps):
    """A loss for each filter, and its arguments."""
    weights, rest = network(width)
    y = 0.3 * np.random.default_rng(0).normal(size=(windows, steps, CHANNELS)).cumsum(1)
    losses = {
        name: lambda p, y, run=run: -run(model(p, rest), y).mean()
        for name, run in {"jplg": ours, "plain JAX, no checks": plain_jax}.items()
    }
    return losses, (weights, jnp.full(STATES, -3.0), jnp.full(CHANNELS, -2.0)), jnp.asarray(y)


def main(width, windows, steps):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    losses, parameters, y = problem(width, windows, steps)
    found = {name: timed(jax.value_and_grad(loss), parameters, y) for name, loss in losses.items()}
    assert_same(*(timing.result for timing in found.values()))
    print(f"{describe_device()}\n\n| filter | first call | later calls |\n|---|---|---|")
    for name, timing in found.items():
        print(f"| {name} | {timing.first_call:.1f} s | {1e3 * timing.seconds:.1f} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("width", 32), ("windows", 16), ("steps", 100)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    main(**vars(parser.parse_args()))
