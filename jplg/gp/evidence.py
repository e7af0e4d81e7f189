"""Choosing a GP's hyperparameters by the evidence, and its inducing points by coverage."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.backend import host_float64
from jplg.core.checks import full_precision
from jplg.core.optimize import evaluator, minimize
from jplg.gp.regression import condition, noise_floor

# Starts, as lengthscales over the spread of the inputs and as noise variance over signal variance.
_STARTS = tuple(itertools.product((3.0, 1.0, 0.3, 0.1, 0.03), (1e-1, 1e-3)))
# Past this multiple of the data's own scale, up or down, a lengthscale or the signal is pulled back.
_WIDEST = 100.0


@full_precision
def best_hyperparameters(
    x: Float[Array, "N d"], y: Float[Array, "N e"], inducing: Array | None, kernel: str
) -> tuple[Array, Array, Array]:
    """Lengthscales, signal variances and noise variances, found in float64 and valid in `x`'s precision."""
    dtype = x.dtype
    floor = noise_floor(len(x if inducing is None else inducing), dtype)
    inputs, targets = np.asarray(x, float), np.asarray(y, float).T
    spread = input_spread(inputs[~np.isnan(targets).all(axis=0)])
    size = np.sqrt(np.nanmean(targets**2, axis=1))
    size = np.where(size > 0, size, 1)
    points = None if inducing is None else np.asarray(inducing, float) / spread
    with host_float64():
        logs = [_maximise(inputs / spread, t, points, floor, kernel) for t in targets / size[:, None]]
    found = np.exp(logs)
    signal = (size * found[:, -2]) ** 2
    lengthscales, noise = found[:, :-2] * spread, signal * (floor + found[:, -1])
    return jnp.asarray(lengthscales, dtype), jnp.asarray(signal, dtype), jnp.asarray(noise, dtype)


def input_spread(x: np.ndarray) -> np.ndarray:
    """The standard deviation of each column, or 1 where the column is constant."""
    return np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)


def covering_points(x: np.ndarray, count: int) -> np.ndarray:
    """`count` rows of `x`, each as far as can be from those before it."""
    scaled = (x - x.mean(axis=0)) / input_spread(x)
    chosen = [int((scaled**2).sum(axis=1).argmin())]
    distance = np.full(len(x), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, ((scaled - scaled[chosen[-1]]) ** 2).sum(axis=1))
        chosen.append(int(distance.argmax()))
    return x[chosen]


def _maximise(
    x: np.ndarray, y: np.ndarray, inducing: np.ndarray | None, floor: float, kernel: str
) -> np.ndarray:
    """For one standardised output: the logs of its lengthscales, signal sd and noise ratio above `floor`."""
    data = *jax.device_put((x, y, inducing, np.array(floor))), kernel
    # The evidence has a broad optimum that calls everything noise: start from the best of a few scales.
    starts = np.log([[length] * x.shape[1] + [1, noise] for length, noise in _STARTS])
    start = starts[np.nanargmin([evaluator(_loss, start, *data)(start[None])[0] for start in starts])]
    return np.asarray(minimize(_loss, start, *data, max_steps=200, tolerance=1e-5, label="GP.fit").params)


def _loss(logs: Array, x: Array, y: Array, inducing: Array | None, floor: Array, kernel: str) -> Array:
    """Minus the log evidence for each target, and a penalty on absurd scales."""
    missing = jnp.isnan(y)
    scaled = jnp.where(missing, jnp.nan, jnp.where(missing, 0, y) * jnp.exp(-logs[-2]))
    fit = condition(x, scaled, jnp.exp(-2 * logs[:-2]), floor + jnp.exp(logs[-1]), inducing, kernel)
    excess = jnp.maximum(jnp.abs(logs[:-1]) - jnp.log(_WIDEST), 0)
    return logs[-2] - fit.log_evidence / (~missing).sum() + 10 * (excess**2).sum()
