"""Textbook GP regression and quadrature in NumPy, to test against."""

import itertools

import numpy as np
from scipy.special import gamma, kv

import jplg

X = np.array([[-1, 0], [0, 1], [1, -1], [0.5, 0.5]])
Y = np.array([[1, 0], [-1, 0.5], [0.5, 2], [0, -1]])
SETTINGS = dict(
    x=X,
    y=Y,
    lengthscales=np.array([[1, 2], [0.5, 1.5]]),
    signal_variance=np.array([1.0, 2.0]),
    noise_variance=np.array([0.01, 0.04]),
)
MEAN, COV = np.array([0.2, -0.1]), np.array([[0.3, 0.1], [0.1, 0.2]])


def small_gp(**changes):
    return jplg.GP(**SETTINGS | changes)


def kernel(gp, a, left, right):
    scaled = (np.asarray(left)[:, None] - np.asarray(right)) / np.asarray(gp.lengthscales)[a]
    square, signal = (scaled**2).sum(axis=-1), float(gp.signal_variance[a])
    if gp.kernel == "squared_exponential":
        return signal * np.exp(-square / 2)
    nu = int(gp.kernel[-2]) / 2
    r = np.sqrt(2 * nu * square) + 1e-30
    return signal * 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)


def predict(gp, points):
    """The posterior mean (points, e) and variance (points, e) of an exact GP."""
    x, y = np.asarray(gp.x, float), np.asarray(gp.y, float)
    prior = (lambda z: np.zeros(y.shape[1])) if gp.mean is None else gp.mean
    y = y - np.array([prior(row) for row in x])
    means, variances = [], []
    for a in range(y.shape[1]):
        cross = kernel(gp, a, x, points)
        gain = np.linalg.solve(kernel(gp, a, x, x) + float(gp.noise_variance[a]) * np.eye(len(x)), cross)
        means.append(y[:, a] @ gain)
        variances.append(float(gp.signal_variance[a]) - (cross * gain).sum(axis=0))
    return np.transpose(means) + np.array([prior(row) for row in points]), np.transpose(variances)


def quadrature(function, mean, cov, order=60):
    """The mean, covariance and cross-covariance of `function`, which gives values and variances for rows."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(itertools.product(range(order), repeat=len(mean))))
    weights = (weights / weights.sum())[grid].prod(axis=1)
    values, vectors = np.linalg.eigh(cov)
    offsets = nodes[grid] @ (vectors * np.sqrt(values.clip(0))).T
    values, variances = map(np.asarray, function(mean + offsets))
    centred = values - weights @ values
    spread = centred.T * weights @ centred + np.diag(weights @ variances)
    return weights @ values, spread, offsets.T * weights @ centred


def assert_moments(moments, expected, tolerance):
    for got, wanted in zip((moments.mean, moments.cov, moments.cross_cov), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=0)
