"""Initial states that hold for new episodes, however few there were to learn from."""

import numpy as np

from jplg.learning.episodes import Episodes, covariance
from jplg.learning.system import System, steps

_STEPS_THAT_SHOW_THE_START = 50
_FOLDS = 10

Gaussian = tuple[np.ndarray, np.ndarray]


def shrunk_start(starts: np.ndarray, uncertainty: np.ndarray, broad: Gaussian) -> Gaussian:
    """The moments of `(K, n)` starts, mixed with as much of a broad Gaussian as cross-validation asks for."""
    count = len(starts)
    if count < 2:
        return broad
    shares = np.geomspace(0.1 / count**2, 1, 12)[:, None, None]
    folds, losses = np.arange(count) % _FOLDS, np.zeros(len(shares))
    for fold in np.unique(folds):
        means, covs = _mix(starts[folds != fold], uncertainty, broad, shares)
        errors = starts[folds == fold] - means
        scatter = errors.mT @ errors + errors.shape[1] * uncertainty
        losses += (
            np.linalg.trace(np.linalg.solve(covs, scatter)) + errors.shape[1] * np.linalg.slogdet(covs)[1]
        )
    means, covs = _mix(starts, uncertainty, broad, shares)
    return means[losses.argmin(), 0], covs[losses.argmin()]


def _mix(starts: np.ndarray, uncertainty: np.ndarray, broad: Gaussian, shares: np.ndarray) -> Gaussian:
    apart, own = broad[0] - starts.mean(axis=0), covariance(starts, starts) + uncertainty
    cov = (1 - shares) * (own + shares * np.outer(apart, apart)) + shares * broad[1]
    return broad[0] - (1 - shares) * apart, (cov + cov.mT) / 2


def with_broad_start(model: System, episodes: Episodes) -> System:
    """Starts the model anywhere that its state went in the data."""
    means, uncertainty = [], np.zeros_like(model.A)
    for step, running in zip(steps(model, episodes), episodes.running.T, strict=True):
        means.append(step.mean[running, :, 0])
        uncertainty += _sum_over(running, step.gains.cov)
    states = np.concatenate(means)
    cov = covariance(states, states) + uncertainty / len(states)
    return model._replace(initial_mean=states.mean(axis=0), initial_cov=(cov + cov.T) / 2)


def with_own_start(model: System, episodes: Episodes) -> System:
    """Takes a few EM steps from the model's start, a broad one, towards where the episodes began."""
    broad, head = (
        (model.initial_mean, model.initial_cov),
        episodes.head(model.dim + _STEPS_THAT_SHOW_THE_START),
    )
    for _ in range(3 if len(episodes.y) > 1 else 0):
        mean, cov = shrunk_start(*_smooth_starts(model, head), broad)
        model = model._replace(initial_mean=mean, initial_cov=cov)
    return model


def _smooth_starts(model: System, episodes: Episodes) -> Gaussian:
    """Each episode's first state given its readings: the `(K, n)` means, and the average covariance."""
    means, cov = model.initial_mean, model.initial_cov
    link = cov[None]  # Cov[prediction error of the state, first state]
    for step, running in zip(steps(model, episodes), episodes.running.T, strict=True):
        shown = model.H @ link
        means = means + (shown.mT @ step.weighted)[..., 0]
        cov = cov - _sum_over(running, shown.mT @ step.gains.precision @ shown) / len(means)
        link = model.A @ link - step.gains.gain @ shown
    return means, cov


def _sum_over(running: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Adds up the running episodes' matrices, of which there is one each or one for all."""
    return matrices[running].sum(axis=0) if len(matrices) == len(running) else running.sum() * matrices[0]
