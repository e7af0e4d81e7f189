"""Fitting a robot's sensor noise through its outliers: `python benchmarks/outliers.py`.

It needs the three `mrclam_*.csv` files of UTIAS MRCLAM (Leung and others, 2011), data set 6, robot 3, in the
folder that `JPLG_REFERENCE_DATA` names. Each way of fitting sees the same 80 s with the four gross outliers,
and again without them. The error is that of its own filter over the whole record, outliers and all.
"""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jplg

jax.config.update("jax_enable_x64", True)
GROSS, WINDOW = [1089, 1092, 1095, 1098], slice(2200, 3000)
METHODS = {
    "Gaussian": jplg.Extended(),
    "Gaussian, through a gate": jplg.Gated(jplg.Extended(), sizes=2),
    "Student t, by `Laplace()`": jplg.Laplace(),
}


def read():
    """The true poses, the sightings with and without the outliers, and the inputs."""
    folder = Path(os.environ["JPLG_REFERENCE_DATA"])
    track, seen, marks = (
        np.genfromtxt(folder / f"mrclam_{name}.csv", delimiter=",", names=True)
        for name in ("track", "measurements", "landmarks")
    )
    places = np.c_[marks["x"], marks["y"]][np.searchsorted(marks["landmark"], seen["landmark"])]
    raw = np.c_[seen["range"], seen["bearing"]]
    clean = np.where(np.isin(np.arange(len(raw)), GROSS)[:, None], np.nan, raw)
    u = np.c_[track["v"], track["omega"], jplg.by_step(seen["step"], places, len(track), fill=places[0])]
    poses = np.c_[track["x"], track["y"], track["theta"]]
    return poses, [jplg.by_step(seen["step"], rows, len(track)) for rows in (raw, clean)], u


def move(x, u):
    return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])


def sight(x, u):
    dx, dy = (u[2:].reshape(-1, 2) - x[:2]).T
    return jnp.stack([jnp.hypot(dx, dy), jnp.arctan2(dy, dx) - x[2]], 1).ravel()


def robot(scales, pose):
    scales = jnp.tile(scales, 8)

    def student(y, x, u):
        error = y - sight(x, u)
        return stats.t.logpdf(error.at[1::2].set((error[1::2] + np.pi) % (2 * np.pi) - np.pi), 4, 0, scales)

    return jplg.Nonlinear(
        f=move,
        h=sight,
        Q=np.diag([0.005, 0.005, 0.02]) ** 2,
        R=jnp.diag(scales**2),
        initial_mean=pose,
        initial_cov=0.01**2 * np.eye(3),
        state_angles=[2],
        observation_angles=range(1, 16, 2),
        log_density=student,
    )


def main():
    poses, records, u = read()

    def build(scales):
        return robot(scales, poses[WINDOW.start])

    print("| readings | range and bearing scales | without outliers | position error, m |\n|---|---|---|---|")
    for name, method in METHODS.items():
        start = jplg.Positive([0.15, 0.03])
        options = {"method": method, "max_steps": 20, "progress": False}
        fits = [jplg.maximize_likelihood(build, start, y[WINDOW], u[WINDOW], **options) for y in records]
        found = jplg.filter(robot(fits[0].params, poses[0]), records[0], u, method=method)
        error = np.sqrt(((found.mean - poses)[:, :2] ** 2).sum(1).mean())
        cells = [
            "{:.3f}, {:.4f}".format(*fit.params) + ("" if fit.converged else ", not converged")
            for fit in fits
        ]
        print(f"| {name} | {cells[0]} | {cells[1]} | {error:.3f} |", flush=True)


if __name__ == "__main__":
    main()
