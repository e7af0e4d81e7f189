"""The orientation of a real inertial unit, beside VQF's: `python benchmarks/imu.py FOLDER`.

FOLDER, which defaults to $JPLG_REFERENCE_DATA, holds imu_slow.npz: trial 02 of BROAD (Laidig, Caruso,
Cereatti and Seel, 2021; github.com/dlaidig/broad), as the arrays `gyroscope` (rad/s), `accelerometer`
(m/s²), `magnetometer` (µT), `orientation` (scalar first, body to east-north-up), `moving` and `rate` (Hz).

The model's noises maximise the likelihood of the first half of the readings. The optical truth is used only
for the score: the RMS angle of the error, over the whole record's moving part.
"""

import argparse
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from attitude import in_body, product, quaternion
from scipy.spatial.transform import Rotation

import jplg

THINNING = 10
"""The fit reads means of this many samples. The parameters do not depend on the rate."""

GUESS = {
    "gyroscope": 1e-3,  # white noises, per √Hz
    "accelerometer": 1e-2,
    "magnetometer": 0.1,
    "jerk": 1.0,  # what drives the hand's acceleration, and the field's disturbance
    "disturbance": 0.5,
    "frequency": 5.0,  # of the hand's velocity, which is a damped oscillator
    "damping": 20.0,
    "decay": 0.5,  # of the disturbance
}


def unit(p, dt, start, gravity, field):
    """States: attitude; the gyroscope's bias; the hand's velocity and acceleration; the field's disturbance.

    The vectors are held in the body's frame. In the world's, an extended filter would believe that it
    learns its heading from them.
    """
    field = field + jnp.array([0, p["north"], p["up"]])

    def f(x, gyroscope):
        bias, velocity, acceleration, disturbance = x[4:].reshape(4, 3)
        velocity = velocity + dt * acceleration
        acceleration = jnp.exp(-dt * p["damping"]) * acceleration - dt * p["frequency"] ** 2 * velocity
        vectors = jnp.stack([velocity, acceleration, jnp.exp(-dt * p["decay"]) * disturbance])
        turn = quaternion(dt * (gyroscope - bias))
        return jnp.concatenate([product(x[:4], turn), bias, in_body(turn, vectors).ravel()])

    def h(x, gyroscope):
        return jnp.concatenate([in_body(x[:4], gravity) + x[10:13], in_body(x[:4], field) + x[13:]])

    def variances(*deviations):
        return jnp.diag(jnp.repeat(jnp.array(deviations), 3) ** 2)

    return jplg.Nonlinear(
        f=f,
        h=h,
        Q=dt * variances(p["gyroscope"], 0, 0, p["jerk"], p["disturbance"]),
        R=variances(p["accelerometer"], p["magnetometer"]) / dt,
        initial_mean=np.concatenate([start, np.zeros(12)]),
        initial_cov=variances(0.05, 0.01, 0.01, 0.01, 0.01),
        state_rotations=[0],
    )


def at_rest(y):
    """The attitude, gravity and the earth's field, from readings of a unit that lies still."""
    up, field = y[:, :3].mean(0), y[:, 3:].mean(0)
    east = np.cross(field, up)
    axes = np.array([a / np.linalg.norm(a) for a in (east, np.cross(up, east), up)])
    return Rotation.from_matrix(axes).as_quat(scalar_first=True), axes @ up, axes @ field


def error(estimate, truth, counted):
    a, b = (Rotation.from_quat(np.array(q)[counted, :4], scalar_first=True) for q in (estimate, truth))
    return np.degrees(np.sqrt(np.mean((a * b.inv()).magnitude() ** 2)))


def main(folder):
    import vqf

    jax.config.update("jax_enable_x64", True)
    data = {name: array.astype(float, "C") for name, array in np.load(folder / "imu_slow.npz").items()}
    sensors, dt = [data[name] for name in ("gyroscope", "accelerometer", "magnetometer")], 1 / data["rate"]
    # A gyroscope's sample describes the turn that led up to it.
    u, y = np.roll(sensors[0], -1, 0), np.hstack(sensors[1:])
    rest, method = at_rest(y[: int(5 / dt)]), jplg.Extended()

    def thinned(series, first):
        count = len(series) // 2 // THINNING - 1
        return series[first : first + count * THINNING].reshape(count, THINNING, -1).mean(1)

    began = time.perf_counter()
    fitted = jplg.maximize_likelihood(
        lambda p: unit(p, THINNING * dt, *rest),
        {name: jplg.Positive(value) for name, value in GUESS.items()} | {"north": 0.0, "up": 0.0},
        thinned(y, 0),
        thinned(u, THINNING // 2),
        method=method,
        max_steps=20,
        progress=False,
    )
    print(f"The fit took {time.perf_counter() - began:.0f} s, compiling included.")
    print(", ".join(f"{name} {value:.2g}" for name, value in fitted.params.items()))
    model, truth = unit(fitted.params, dt, *rest), data["orientation"]
    estimates = {
        "jplg": [
            verb(model, y, u, method=method, covariances=False).mean for verb in (jplg.filter, jplg.smooth)
        ],
        "VQF": [vqf.VQF(dt).updateBatch(*sensors)["quat9D"], vqf.offlineVQF(*sensors, dt)["quat9D"]],
    }
    counted = (data["moving"] > 0) & ~np.isnan(truth).any(1)
    print("\n| | filtered | smoothed |\n|---|---|---|")
    for name, pair in estimates.items():
        print(f"| {name} | {error(pair[0], truth, counted):.2f}° | {error(pair[1], truth, counted):.2f}° |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("JPLG_REFERENCE_DATA"))
    if (folder := parser.parse_args().folder) is None:
        parser.error("give FOLDER, or set JPLG_REFERENCE_DATA")
    main(folder)
