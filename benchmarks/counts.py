"""Laplace's likelihood of Poisson counts and its gradient, beside plain JAX; and a whole fit.

    python benchmarks/counts.py

There are 50 channels, 5 states and 40 trials of 100 steps. Plain JAX takes eight Newton steps, each a
block-tridiagonal solve, and differentiates through them. The answers are checked against each other.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jax.scipy.special import gammaln
from timing import describe_device, timed

import jplg

CHANNELS, STATES, TRIALS, STEPS, NEWTON_STEPS = 50, 5, 40, 100, 8


def random_arrays():
    rng = np.random.default_rng(0)
    arrays = {
        "A": 0.95 * np.linalg.qr(np.eye(STATES) + 0.2 * rng.normal(size=(STATES, STATES)))[0],
        "H": 0.3 * rng.normal(size=(CHANNELS, STATES)),
        "Q": 0.1 * np.eye(STATES),
        "observation_offset": rng.normal(size=CHANNELS) / 2,
        "initial_mean": np.zeros(STATES),
        "initial_cov": np.eye(STATES),
    }
    return jax.tree.map(jnp.asarray, arrays)


def build(arrays):
    return jplg.with_density(jplg.LDS(**arrays, R=jplg.Diagonal(jnp.zeros(CHANNELS))), jplg.Poisson())


def ours(arrays, y):
    return jplg.log_likelihood(build(arrays), y).sum()


def plain_trial(arrays, y):
    A, H, offset, mean = (arrays[name] for name in ("A", "H", "observation_offset", "initial_mean"))
    Q, P = ((arrays[name] + arrays[name].T) / 2 for name in ("Q", "initial_cov"))
    moving, starting = jnp.linalg.inv(Q), jnp.linalg.inv(P)
    blocks = jnp.tile(moving, (STEPS, 1, 1)).at[0].set(starting).at[:-1].add(A.T @ moving @ A)
    beside = -moving @ A

    def joint(x):
        signal, w = x @ H.T + offset, x[1:] - x[:-1] @ A.T
        prior = (x[0] - mean) @ starting @ (x[0] - mean) + (w @ moving * w).sum()
        return (y * signal - jnp.exp(signal)).sum() - prior / 2

    def newton(x, _):
        def eliminate(carry, row):
            block, score = row[0] - carry[0], row[1] - carry[1]
            root = jnp.linalg.cholesky(block)
            solved = cho_solve((root, True), jnp.column_stack([beside.T, score]))
            later = beside @ solved
            return (later[:, :-1], later[:, -1]), (solved, jnp.log(jnp.diag(root)).sum())

        def substitute(later, solved):
            return (step := solved[:, -1] - solved[:, :-1] @ later), step

        curvature = blocks + jnp.einsum("mi,tm,mj->tij", H, jnp.exp(x @ H.T + offset), H)
        solved, logs = lax.scan(eliminate, (0 * A, 0 * mean), (curvature, jax.grad(joint)(x)))[1]
        return x + lax.scan(substitute, 0 * mean, solved, reverse=True)[1], logs.sum()

    guess = (jnp.log(y + 0.5) - offset) @ jnp.linalg.pinv(lax.stop_gradient(H)).T
    x, logs = lax.scan(newton, lax.stop_gradient(guess), length=NEWTON_STEPS)
    volume = jnp.linalg.slogdet(P)[1] + (STEPS - 1) * jnp.linalg.slogdet(Q)[1]
    return joint(x) - gammaln(y + 1).sum() - logs[-1] - volume / 2


def plain(arrays, y):
    return jax.vmap(plain_trial, (None, 0))(arrays, y).sum()


def compare(y, arrays):
    (mine, my_wait, found), (theirs, their_wait, expected) = (
        timed(jax.value_and_grad(function), arrays, y) for function in (ours, plain)
    )
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)
    for name, gradient in expected[1].items():
        np.testing.assert_allclose(found[1][name], gradient, atol=2e-3 * np.abs(gradient).max(), err_msg=name)
    times = f"{1e3 * mine:.0f} | {1e3 * theirs:.0f} | {theirs / mine:.1f} | {my_wait:.2f} | {their_wait:.2f}"
    print(f"| {y.dtype} | {times} |", flush=True)


def main():
    truth = build(random_arrays())
    y = np.asarray(jplg.sample(truth, jax.random.key(0), STEPS, shape=TRIALS).observations).astype(int)
    print(f"{describe_device()}\n\n| | jplg, ms | plain JAX, ms | ratio | compiling, s | plain JAX, s |")
    print("|---" * 6 + "|")
    for wide in (False, True):
        with jax.enable_x64(wide):
            compare(jnp.asarray(y, float), random_arrays())
    start = time.perf_counter()
    result = jplg.fit(y, dim=STATES, density=jplg.Poisson(), progress=False)
    seconds, lead = time.perf_counter() - start, result.log_likelihood - jplg.log_likelihood(truth, y).sum()
    print(f"\nThe fit took {seconds:.1f} s and {result.steps} steps, and is {lead:.0f} nats above the truth.")


if __name__ == "__main__":
    main()
