"""Initial states that hold for new episodes, however few there were to learn from."""

import numpy as np

from jplg.learning.episodes import Episodes, covariance
from jplg.learning.system import System, steps

_STEPS_THAT_SHOW_THE_START = 50

Gaussian = tuple[np.ndarray, np.ndarray]


def own_share(count: int, dim: int) -> float:
    """How far to trust the starts of `count` episodes. One says nothing about their spread."""
    return 0.0 if count < 2 else count / (count + dim / 2)


def blend(own: Gaussian, broad: Gaussian, share: float) -> Gaussian:
    """The mean and covariance of a mixture. The broad part keeps the covariance of full rank."""
    apart = own[0] - broad[0]
    cov = share * own[1] + (1 - share) * broad[1] + share * (1 - share) * np.outer(apart, apart)
    return broad[0] + share * apart, (cov + cov.T) / 2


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
    """Takes three EM steps from the model's start, a broad one, towards where the episodes began."""
    share, broad = own_share(len(episodes.y), model.dim), (model.initial_mean, model.initial_cov)
    for _ in range(3 if share else 0):
        own = _smooth_starts(model, episodes.head(model.dim + _STEPS_THAT_SHOW_THE_START))
        mean, cov = blend(own, broad, share)
        model = model._replace(initial_mean=mean, initial_cov=cov)
    return model


def _smooth_starts(model: System, episodes: Episodes) -> Gaussian:
    """The moments of the first state given the readings, pooled over the episodes."""
    means, cov = model.initial_mean, model.initial_cov
    link = cov[None]  # Cov[prediction error of the state, first state]
    for step, running in zip(steps(model, episodes), episodes.running.T, strict=True):
        shown = model.H @ link
        means = means + (shown.mT @ step.weighted)[..., 0]
        cov = cov - _sum_over(running, shown.mT @ step.gains.precision @ shown) / len(means)
        link = model.A @ link - step.gains.gain @ shown
    return means.mean(axis=0), cov + covariance(means, means)


def _sum_over(running: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Adds up the running episodes' matrices, of which there is one each or one for all."""
    return matrices[running].sum(axis=0) if len(matrices) == len(running) else running.sum() * matrices[0]
