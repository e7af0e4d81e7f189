"""One step of GP-ADF on the growth model, with both functions learned from 100 noisy points.

    python benchmarks/gp_growth.py

Setting A follows Deisenroth et al. (2012) and setting B follows Deisenroth, Huber and Hanebeck (2009).
"""

import jax
import numpy as np

import jplg

RUNS, PRIOR_SD, PROCESS_SD = 5000, 0.5, 0.2
SETTINGS = {
    "A": dict(rate=1, sensor_sd=0.2, centres=np.linspace(-3, 3, 100)),
    "B": dict(rate=2, sensor_sd=0.01, centres=np.linspace(-10, 10, 200)),
}


def growth(x):
    return x / 2 + 25 * x / (1 + x**2)


def scores(seed, rate, sensor_sd, centres):
    """The RMSE for each prior mean, averaged, and the mean negative log density of the true state."""
    rng = np.random.default_rng(seed)

    def advance(x):
        return growth(x) + PROCESS_SD * rng.normal(size=x.shape)

    def read(x):
        return 5 * np.sin(rate * x) + sensor_sd * rng.normal(size=x.shape)

    f, h = (jplg.GP.fit(x := rng.uniform(-10, 10, 100), function(x)) for function in (advance, read))
    model = jplg.Nonlinear(
        f=f,
        h=h,
        Q=f.noise_variance[None],
        R=h.noise_variance[None],
        initial_mean=centres[:, None],
        initial_cov=[[PRIOR_SD**2]],
    )
    # The estimate is affine in the reading, so filtering the readings 0 and 1 gives it for every run.
    probes = np.array([[np.nan, 0], [np.nan, 1]]).reshape(2, 1, 2, 1)
    result = jplg.filter(model, probes, method=jplg.MomentMatching())
    (at_zero, at_one), variance = np.asarray(result.mean)[..., 1, 0], np.asarray(result.cov)[0, :, 1, 0, 0]

    states = advance(centres + PRIOR_SD * rng.normal(size=(RUNS, len(centres))))
    squared_error = ((at_zero + (at_one - at_zero) * read(states) - states) ** 2).mean(axis=0)
    return np.sqrt(squared_error).mean(), (squared_error / variance + np.log(2 * np.pi * variance)).mean() / 2


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name, setting in SETTINGS.items():
        for seed in range(3):
            rmse, surprise = scores(seed, **setting)
            print(f"setting {name}, seed {seed}: RMSE {rmse:.2f}, negative log density {surprise:.2f}")
