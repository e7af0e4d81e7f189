"""The latency of one extended Kalman step, beside filterpy's and a plain JAX filter's.

Run it with `python benchmarks/online_step.py`. A robot with three states reads its range to two beacons.
Each step is an update and a predict, from a reading in NumPy to a mean in NumPy, in float64. The filters take
turns in rounds, so that they meet the same load on the machine.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from filterpy.kalman import ExtendedKalmanFilter
from timing import describe_device, timed

import jplg

ROUNDS, CALLS = 40, 250
BEACONS, U = np.array([[4.0, 0.0], [-1.0, 5.0]]), np.array([0.1, 0.08])
Q, R, MEAN, COV = 1e-4 * np.eye(3), 0.01 * np.eye(2), np.zeros(3), 0.1 * np.eye(3)


def drive(x, u, xp=jnp):
    return x + xp.array([u[0] * xp.cos(x[2]), u[0] * xp.sin(x[2]), u[1]])


def ranges(x, u=None, xp=jnp):
    return xp.sqrt(((x[:2] - BEACONS) ** 2).sum(1))


def robot():
    return jplg.Nonlinear(f=drive, h=ranges, Q=Q, R=R, initial_mean=MEAN, initial_cov=COV)


def ours():
    model, method = robot(), jplg.Extended()

    @jax.jit
    def step(belief, y, u):
        belief, _ = jplg.update(model, belief, y, u, method=method)
        return jplg.predict(model, belief, u, method=method)

    belief = jplg.initial_belief(model, method=method)
    while True:
        belief = step(belief, (yield np.asarray(belief.mean)), U)


def plain_jax():
    @jax.jit
    def step(x, P, y, u):
        H = jax.jacfwd(ranges)(x)
        gain = jnp.linalg.solve(H @ P @ H.T + R, H @ P).T
        x, P = x + gain @ (y - ranges(x)), P - gain @ H @ P
        F = jax.jacfwd(drive)(x, u)
        return drive(x, u), F @ (P + P.T) @ F.T / 2 + Q

    x, P = jnp.asarray(MEAN), jnp.asarray(COV)
    while True:
        x, P = step(x, P, (yield np.asarray(x)), U)


def filterpy():
    """With Jacobians written by hand."""

    class Robot(ExtendedKalmanFilter):
        def predict_x(self, u):
            self.F[:2, 2] = -u[0] * np.sin(self.x[2]), u[0] * np.cos(self.x[2])
            self.x = drive(self.x, u, np)

    def slope(x):
        H = np.zeros((2, 3))
        H[:, :2] = (x[:2] - BEACONS) / ranges(x, None, np)[:, None]
        return H

    ekf = Robot(3, 2)
    ekf.x, ekf.P, ekf.Q, ekf.R = MEAN, COV, Q, R
    while True:
        ekf.update((yield ekf.x), slope, lambda x: ranges(x, None, np))
        ekf.predict(U)


def association(tracks=200, detections=300):
    """Every detection against every track, beside the formula written out for this sensor."""
    rng, model, method = np.random.default_rng(0), robot(), jplg.Extended()
    beliefs = jplg.initial_belief(model, rng.normal(size=(tracks, 3)), method=method)
    y = jnp.asarray(rng.uniform(3, 6, (detections, 2)))

    def formula(means, covs, y):
        H = jax.vmap(jax.jacfwd(ranges))(means)
        inverse, (a, b) = (
            jnp.linalg.inv(H @ covs @ H.mT + R)[..., None],
            y.T[:, None] - jax.vmap(ranges)(means).T[..., None],
        )
        return inverse[:, 0, 0] * a * a + 2 * inverse[:, 0, 1] * a * b + inverse[:, 1, 1] * b * b

    found = timed(
        lambda beliefs, y: jplg.innovation(model, beliefs[:, None], y, method=method).nis, beliefs, y
    )
    wanted = timed(formula, beliefs.mean, beliefs.cov, y)
    np.testing.assert_allclose(found.result, wanted.result, 1e-9)
    ours, theirs = 1e6 * found.seconds, 1e6 * wanted.seconds
    print(f"\n{tracks} tracks and {detections} detections: {ours:.0f} µs; the formula, {theirs:.0f} µs")


def main():
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    steps = ROUNDS * CALLS
    readings = np.asarray(jplg.sample(robot(), jax.random.key(0), steps, np.tile(U, (steps, 1))).observations)
    filters = {"jplg": ours(), "filterpy": filterpy(), "plain JAX, no checks": plain_jax()}
    means, times = {name: next(run) for name, run in filters.items()}, {name: [] for name in filters}
    for rows in readings.reshape(ROUNDS, CALLS, -1):
        for name, run in filters.items():
            for y in rows:
                start = time.perf_counter()
                means[name] = run.send(y)
                times[name].append(time.perf_counter() - start)
    print(f"{describe_device()}\n\n| filter | median | 99th percentile |\n|---|---|---|")
    for name, found in times.items():
        np.testing.assert_allclose(means[name], means["jplg"], atol=1e-6)
        median, tail = 1e6 * np.percentile(found[CALLS:], [50, 99])
        print(f"| {name} | {median:.0f} µs | {tail:.0f} µs |")
    association()


if __name__ == "__main__":
    main()
