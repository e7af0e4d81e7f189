"""Candidate models in NumPy. A search tries dozens of shapes once each, and JAX would compile every one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jplg.learning.episodes import Episodes

_STEPS_THAT_SHOW_THE_START = 50


class Realisation(NamedTuple):
    """The arrays of an `LDS`, under the same names. Without inputs, `B` and `D` have no columns."""

    A: np.ndarray
    B: np.ndarray
    H: np.ndarray
    D: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    cross_cov: np.ndarray
    state_offset: np.ndarray
    observation_offset: np.ndarray
    initial_mean: np.ndarray
    initial_cov: np.ndarray

    @property
    def dim(self) -> int:
        return len(self.A)


class Gains(NamedTuple):
    """The part of a filter step that the values read do not affect. Its batch axis is 1 without gaps."""

    cov: np.ndarray
    precision: np.ndarray
    log_det: np.ndarray
    gain: np.ndarray
    next_cov: np.ndarray


class Step(NamedTuple):
    """A filter step. Vectors are `(K, size, 1)`; `weighted` is the innovation times its precision."""

    gains: Gains
    predicted: np.ndarray
    innovation: np.ndarray
    weighted: np.ndarray


def _gains(model: Realisation, cov: np.ndarray, seen: np.ndarray) -> Gains:
    pairs = seen[:, :, None] & seen[:, None, :]
    shown = cov @ model.H.T
    root = np.linalg.cholesky(np.where(pairs, model.H @ shown + model.R, np.eye(len(model.H))))
    whiten = np.linalg.inv(root)
    precision = (whiten.mT @ whiten) * pairs
    cross = model.A @ shown + model.cross_cov
    gain = cross @ precision
    next_cov = model.A @ cov @ model.A.T + model.Q - gain @ cross.mT
    log_det = 2 * np.log(np.linalg.diagonal(root)).sum(axis=-1)
    return Gains(cov, precision, log_det, gain, (next_cov + next_cov.mT) / 2)


def steps(model: Realisation, episodes: Episodes) -> Iterator[Step]:
    """Runs the Kalman predictor, reusing its gains for as long as they stand still."""
    seen = ~episodes.gaps
    whole = seen.all(axis=(0, 2))
    present = np.isfinite(episodes.y)[..., None]
    target = (episodes.y - episodes.u @ model.D.T - model.observation_offset)[..., None]
    drive = (episodes.u @ model.B.T + model.state_offset)[..., None]
    mean = np.tile(model.initial_mean[:, None], (len(target), 1, 1))
    cov, steady = model.initial_cov[None], False
    for t in range(target.shape[1]):
        if not (steady and whole[t]):
            gains = _gains(model, cov, seen[:1, t] if whole[t] else seen[:, t])
            cov = gains.next_cov
            steady = whole[t] and np.abs(cov - gains.cov).max() <= 1e-9 * np.abs(cov).max()
        predicted = model.H @ mean
        innovation = np.where(present[:, t], target[:, t] - predicted, 0.0)
        yield Step(gains, predicted, innovation, gains.precision @ innovation)
        mean = model.A @ mean + drive[:, t] + gains.gain @ innovation


def log_likelihood(model: Realisation, episodes: Episodes) -> float:
    """The total over the episodes, or minus infinity if the filter fails."""
    total = episodes.readings * np.log(2 * np.pi)
    try:
        with np.errstate(over="raise", invalid="raise"):
            for step, running in zip(steps(model, episodes), episodes.running.T, strict=True):
                total += np.vdot(step.innovation, step.weighted) + (step.gains.log_det * running).sum()
    except (np.linalg.LinAlgError, FloatingPointError):
        return -np.inf
    return -float(total) / 2


def with_own_start(model: Realisation, episodes: Episodes) -> Realisation:
    """Moves the initial state from the model's, a broad one, towards where the episodes began.

    These are EM steps in which the broad start counts as n / 2 further episodes. That keeps the
    covariance of full rank however few episodes there are. One episode says nothing of the spread.
    """
    count, weight = len(episodes.y), model.dim / 2
    if count == 1:
        return model
    broad = model
    for _ in range(3):
        starts, uncertainty = _smooth_starts(model, episodes.head(model.dim + _STEPS_THAT_SHOW_THE_START))
        mean = (starts.sum(axis=0) + weight * broad.initial_mean) / (count + weight)
        shift = broad.initial_mean - mean
        scatter = (starts - mean).T @ (starts - mean) + uncertainty
        cov = (scatter + weight * (broad.initial_cov + np.outer(shift, shift))) / (count + weight)
        model = model._replace(initial_mean=mean, initial_cov=(cov + cov.T) / 2)
    return model


def _smooth_starts(model: Realisation, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's first state given its readings: the means, and the sum of the covariances."""
    count = len(episodes.y)
    means = np.tile(model.initial_mean[:, None], (count, 1, 1))
    uncertainty = count * model.initial_cov
    link = model.initial_cov[None]  # Cov[prediction error of the state, first state]
    for step, running in zip(steps(model, episodes), episodes.running.T, strict=True):
        shown = model.H @ link
        means = means + shown.mT @ step.weighted
        learned = shown.mT @ step.gains.precision @ shown
        uncertainty = uncertainty - np.einsum("k,kij->ij", running.reshape(len(learned), -1).sum(1), learned)
        link = model.A @ link - step.gains.gain @ shown
    return means[..., 0], uncertainty


def smooth_readings(model: Realisation, episodes: Episodes) -> np.ndarray:
    """`(K, T, m)`: the expected readings given all the others, for a model with no observation noise."""
    adjoint = np.zeros((len(episodes.y), model.dim, 1))
    smoothed = []
    for step in reversed(list(steps(model, episodes))):
        adjoint = model.A.T @ adjoint + model.H.T @ (step.weighted - step.gains.gain.mT @ adjoint)
        smoothed.append(step.predicted + model.H @ (step.gains.cov @ adjoint))
    return np.stack(smoothed[::-1], axis=1)[..., 0] + episodes.u @ model.D.T + model.observation_offset
