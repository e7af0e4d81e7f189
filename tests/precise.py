"""The textbook Kalman filter in 60 digits, which needs no care to be right."""

import decimal
import math
from types import SimpleNamespace

import numpy as np

_exact = np.vectorize(lambda x: decimal.Decimal(float(x)), [object])
_STEP = decimal.Decimal("1e-25")
_VAGUE = decimal.Decimal("1e100")


def filtered(arrays, y):
    """The log-likelihood, the moments after the last step, and the first state's given all the readings."""
    with decimal.localcontext(prec=60):
        total, mean, cov = _run({name: _exact(a) for name, a in arrays.items()}, y, 2)
    n, mean, cov = len(mean) // 2, mean.astype(float), cov.astype(float)
    return SimpleNamespace(
        log_likelihood=float(total), last=(mean[:n], cov[:n, :n]), first=(mean[n:], cov[n:, n:])
    )


def slopes(arrays, y, directions):
    """The derivative of the log-likelihood along each named array's direction."""
    with decimal.localcontext(prec=60):
        exact = {name: _exact(a) for name, a in arrays.items()}
        base = _run(exact, y, 1)[0]
        moved = {name: exact | {name: exact[name] + _STEP * _exact(d)} for name, d in directions.items()}
        return {name: float((_run(model, y, 1)[0] - base) / _STEP) for name, model in moved.items()}


def scalar(A, Q, cross_cov, mean, variance, y):
    """The log-likelihood for one state, with H = R = 1. Float64 is enough to judge float32 by."""
    total = 0.0
    for reading in y.tolist():
        error, spread, cross = reading - mean, variance + 1, A * variance + cross_cov
        total -= (error * error / spread + math.log(2 * math.pi * spread)) / 2
        mean, variance = A * mean + cross * error / spread, A * A * variance + Q - cross * cross / spread
    return total


def _run(a, y, copies):
    """A second copy of the first state stays still, and so is smoothed."""
    m, n = a["H"].shape
    size = m + copies * n
    matrix, noise = _exact(np.eye(size, size - m, -m)), _exact(np.zeros((size, size)))
    matrix[: m + n, :n] = np.vstack([a["H"], a["A"]])
    noise[: m + n, : m + n] = np.block([[a["R"], a["cross_cov"].T], [a["cross_cov"], a["Q"]]])
    mean, cov = np.tile(a["initial_mean"], copies), np.tile(a["initial_cov"], (copies, copies))
    squares, determinant, turn = 0, decimal.Decimal(1), decimal.Decimal(2 * np.pi)
    for row in y:
        mean, cov = matrix @ mean, matrix @ cov @ matrix.T + noise
        for reading in row:
            (predicted, variance), cross = (mean[0], cov[0, 0]), cov[1:, 0]
            mean, cov = mean[1:], cov[1:, 1:]
            if not np.isnan(reading):
                error, gain = decimal.Decimal(float(reading)) - predicted, cross / variance
                mean, cov = mean + gain * error, cov - np.outer(gain, cross)
                squares, determinant = squares + error * error / variance, determinant * variance * turn
        cov = (cov + cov.T) / 2
    return -(squares + determinant.ln()) / 2, mean, cov


def diffuse(arrays, y, states=None, along=None):
    """The filter and smoother in 300 digits, with a variance of 1e100 for the `states`, by default all.

    `flat` is the log-likelihood under a flat prior, and `conditional` leaves out the readings whose variance
    is of that size. `slope` is the derivative of `flat` `along` some changes of the arrays. R is diagonal,
    and H may have a time axis.
    """
    with decimal.localcontext(prec=300):
        exact = {name: _exact(a) for name, a in arrays.items()}
        states = range(len(exact["A"])) if states is None else states
        for state in states:
            exact["initial_cov"][state, state] += _VAGUE
        found, history = _history(exact, y)
        if along:
            moved = exact | {name: exact[name] + _STEP**2 * _exact(d) for name, d in along.items()}
            found["slope"] = (_history(moved, y)[0]["flat"] - found["flat"]) / _STEP**2
        found |= _smoothed(exact["A"], history)
        return SimpleNamespace(**{name: np.array(value).astype(float) for name, value in found.items()})


def every_slope(arrays, y, directions, states=()):
    """For each named array's direction, the derivatives of all that `diffuse` finds."""

    def run(exact):
        found, history = _history(exact, y)
        return {name: np.array(a) for name, a in (found | _smoothed(exact["A"], history)).items()}

    with decimal.localcontext(prec=400):
        exact = {name: _exact(a) for name, a in arrays.items()}
        for state in states:
            exact["initial_cov"][state, state] += _VAGUE
        base, slopes = run(exact), {}
        for name, direction in directions.items():
            moved = run(exact | {name: exact[name] + _STEP**2 * _exact(direction)})
            slopes[name] = {
                field: np.array((moved[field] - a) / _STEP**2, float) for field, a in base.items()
            }
        return slopes


def _history(a, y):
    mean, cov, history, turn = a["initial_mean"], a["initial_cov"], [], decimal.Decimal(2 * np.pi)
    squares, product, spent = 0, decimal.Decimal(1), decimal.Decimal(1)
    for t, row in enumerate(y):
        updates, H = [], a["H"][t] if a["H"].ndim == 3 else a["H"]
        for j in np.flatnonzero(~np.isnan(row)):
            cross, error = cov @ H[j], decimal.Decimal(float(row[j])) - H[j] @ mean
            variance = H[j] @ cross + a["R"][j, j]
            mean, cov = mean + cross * error / variance, cov - np.outer(cross, cross / variance)
            squares += error * error / variance
            if variance > 1e30:
                spent *= variance / _VAGUE
            else:
                product *= variance * turn
            updates.append((H[j], cross / variance, error, variance))
        history.append((mean, cov, updates))
        mean, cov = a["A"] @ mean, a["A"] @ cov @ a["A"].T + a["Q"]
    conditional = -(squares + product.ln()) / 2
    means, covs, _ = zip(*history, strict=True)
    return {
        "conditional": conditional,
        "flat": conditional - spent.ln() / 2,
        "mean": means,
        "cov": covs,
    }, history


def _smoothed(A, history):
    score, information, means, covs = 0 * A[0], 0 * A, [], []
    for mean, cov, updates in reversed(history):
        means.insert(0, mean + cov @ score)
        covs.insert(0, cov - cov @ information @ cov)
        for row, gain, error, variance in reversed(updates):
            kept = _exact(np.eye(len(A))) - np.outer(gain, row)
            score = row * error / variance + score @ kept
            information = np.outer(row, row / variance) + kept.T @ information @ kept
        score, information = score @ A, A.T @ information @ A
    return {"smoothed_mean": means, "smoothed_cov": covs}
