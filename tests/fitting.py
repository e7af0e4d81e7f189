"""Systems and data that the fitting tests share, so that they share compilations too. NumPy only."""

import numpy as np


def arrays(seed, n=2, m=2, l=1):
    """The arrays of a random stable LDS with inputs and offsets."""
    rng = np.random.default_rng(seed)

    def covariance(size):
        root = rng.normal(size=(size, size))
        return root @ root.T / size + 0.2 * np.eye(size)

    return {
        "A": np.linalg.qr(rng.normal(size=(n, n)))[0] * rng.uniform(0.6, 0.9, n),
        "H": rng.normal(size=(m, n)),
        "Q": covariance(n) / 2,
        "R": covariance(m) / 2,
        "initial_mean": 2 * rng.normal(size=n),
        "initial_cov": covariance(n),
        "B": rng.normal(size=(n, l)),
        "observation_offset": 3 * rng.normal(size=m),
    }


def episodes(system, seed, count=60, steps=12):
    rng = np.random.default_rng(seed)

    def noise(cov):
        return rng.multivariate_normal(np.zeros(len(cov)), cov, count)

    u = rng.normal(size=(count, steps, system["B"].shape[1]))
    x, y = system["initial_mean"] + noise(system["initial_cov"]), []
    for t in range(steps):
        y.append(x @ system["H"].T + system["observation_offset"] + noise(system["R"]))
        x = x @ system["A"].T + u[:, t] @ system["B"].T + noise(system["Q"])
    return np.stack(y, 1), u


def perturbed(system):
    """A poor start."""
    return system | {
        "A": 0.7 * system["A"],
        "B": 0 * system["B"],
        "Q": np.eye(len(system["Q"])),
        "R": 3 * np.eye(len(system["R"])),
        "observation_offset": 0 * system["observation_offset"],
    }


def with_gaps(y, seed=0):
    return np.where(np.random.default_rng(seed).random(y.shape) < 0.15, np.nan, y)
