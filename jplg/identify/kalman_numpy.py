"""Candidate models in NumPy. A search tries dozens of shapes once each, and the scan would compile every one.

The native kernel scores them where it can. It refuses the indefinite noises of raw IV and CE estimates.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import matvec
from jplg.identify.episodes import Episodes, covariance
from jplg.inference import posing
from jplg.inference.backends.choose import is_direct, linear_pass
from jplg.inference.data import Data
from jplg.models.lds import LDS, unchecked_lds
from jplg.models.plg import PLG
from jplg.models.plg.skyline import Skyline


class System(NamedTuple):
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

    @classmethod
    def from_plg(cls, model: PLG, inputs: int) -> "System":
        lds: Any = model.to_lds()
        m, n = lds.H.shape
        absent = {"B": (n, inputs), "D": (m, inputs), "state_offset": (n,), "observation_offset": (m,)}
        arrays = {name: getattr(lds, name) for name in cls._fields}
        return cls(
            **{k: np.zeros(absent[k]) if v is None else np.asarray(v, float) for k, v in arrays.items()}
        )

    def to_plg(self, feedthrough: bool, skyline: Skyline | None = None) -> PLG:
        """Call it with x64 enabled."""
        arrays = {name: array if array.size else None for name, array in self._asdict().items()}
        return PLG.from_lds(LDS(**arrays | {"D": arrays["D"] if feedthrough else None}), skyline=skyline)


class Gains(NamedTuple):
    """The part of a filter step that the values read do not affect. Its batch axis is 1 without gaps."""

    cov: np.ndarray
    precision: np.ndarray
    log_det: np.ndarray
    gain: np.ndarray
    next_cov: np.ndarray


class Step(NamedTuple):
    """A filter step. Vectors are `(K, size)`; `weighted` is the innovation times its precision."""

    gains: Gains
    mean: np.ndarray
    innovation: np.ndarray
    weighted: np.ndarray


def _gains(model: System, cov: np.ndarray, seen: np.ndarray) -> Gains:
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


def steady_gains(model: System) -> Gains:
    """Those after enough complete steps to settle, or nearly."""
    shape = 1, model.dim + 300
    *_, last = steps(model, Episodes(np.zeros((*shape, len(model.H))), np.zeros((*shape, model.B.shape[1]))))
    return last.gains


def steps(model: System, episodes: Episodes) -> Iterator[Step]:
    """Runs the Kalman predictor, reusing its gains for as long as they stand still."""
    seen = ~episodes.gaps
    whole = np.asarray(seen.all(axis=(0, 2)))
    present = np.isfinite(episodes.y)
    target = episodes.y - episodes.u @ model.D.T - model.observation_offset
    drive = episodes.u @ model.B.T + model.state_offset
    mean = np.tile(model.initial_mean, (len(target), 1))
    cov, steady = model.initial_cov[None], False
    for t in range(target.shape[1]):
        if not (steady and whole[t]):
            gains = _gains(model, cov, seen[:1, t] if whole[t] else seen[:, t])
            cov = gains.next_cov
            steady = whole[t] and np.abs(cov - gains.cov).max() <= 1e-9 * np.abs(cov).max()
        innovation = np.where(present[:, t], target[:, t] - mean @ model.H.T, 0.0)
        yield Step(gains, mean, innovation, _times(gains.precision, innovation))
        mean = mean @ model.A.T + drive[:, t] + _times(gains.gain, innovation)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """One matrix for all the vectors takes a single product."""
    return vectors @ matrices[0].T if len(matrices) == 1 else matvec(matrices, vectors)


def log_likelihood(model: System, episodes: Episodes, skip: int = 0) -> float:
    """The total over the episodes, given their first `skip` steps. Minus infinity if the filter fails."""
    total = step_scores(model, episodes)[:, skip:].sum()
    return float(total) if np.isfinite(total) else -np.inf


def step_scores(model: System, episodes: Episodes) -> np.ndarray:
    """`(K, T)`: the log density of each step's readings. Call it with x64 enabled."""
    running, regular = episodes.running, not episodes.gaps.any()
    # Readings made up after an episode's end change nothing before it, and let covariances be shared.
    y = np.where(running[..., None], episodes.y, 0 if regular else np.nan)
    data = Data(y, episodes.u if episodes.inputs else None, running.sum(1, np.int32))
    lds = unchecked_lds({name: array for name, array in model._asdict().items() if array.size})
    if is_direct(lds, data):
        arrays = posing.posed(posing.of_model(lds), data, None)
        found = linear_pass("filter", arrays, {"step_log_likelihood": running.shape[1:]})
        if not found["status"].any():
            return np.where(running, found["step_log_likelihood"], 0)
    try:
        with np.errstate(over="raise", invalid="raise"):
            misfits = [(s.innovation * s.weighted).sum(1) + s.gains.log_det for s in steps(model, episodes)]
    except (np.linalg.LinAlgError, FloatingPointError):
        return np.full(running.shape, -np.inf)
    constants = np.isfinite(episodes.y).sum(-1) * np.log(2 * np.pi)
    return np.where(running, -(np.stack(misfits, 1) + constants) / 2, 0)


def misfit_ahead(model: System, filled: Episodes, ahead: int, skip: int) -> float:
    """Nats a reading, up to a constant: the log spread of the errors of predictions this many steps ahead."""
    means, count = np.stack([step.mean for step in steps(model, filled)], 1), filled.y.shape[1] - ahead + 1
    means, drive = means[:, :count], filled.u @ model.B.T + model.state_offset
    for lead in range(ahead - 1):
        means = means @ model.A.T + drive[:, lead : lead + count]
    return _misfit(model, filled, means[:, skip:], ahead - 1 + skip)


def free_run_misfit(model: System, filled: Episodes, skip: int) -> float:
    """Likewise, for a run on the inputs alone, given each episode's first steps."""
    *_, last = steps(model, filled.head(skip + 1))
    drive, means = filled.u @ model.B.T + model.state_offset, [last.mean]
    for t in range(skip, filled.y.shape[1] - 1):
        means.append(means[-1] @ model.A.T + drive[:, t])
    return _misfit(model, filled, np.stack(means, 1), skip)


def _misfit(model: System, filled: Episodes, means: np.ndarray, first: int) -> float:
    """`means` are the states predicted for the steps from `first` on."""
    errors = (filled.y - filled.u @ model.D.T - model.observation_offset)[:, first:] - means @ model.H.T
    errors = errors[filled.running[:, first:]]
    return float(np.log((errors**2).mean(0)).mean() / 2) if len(errors) else 0.0


def smooth_readings(model: System, episodes: Episodes) -> np.ndarray:
    """`(K, T, m)`: the expected readings given all the others, for a model with no observation noise."""
    adjoint = np.zeros((len(episodes.y), model.dim))
    smoothed = []
    for step in reversed(list(steps(model, episodes))):
        adjoint = adjoint @ model.A + (step.weighted - _times(step.gains.gain.mT, adjoint)) @ model.H
        smoothed.append((step.mean + _times(step.gains.cov, adjoint)) @ model.H.T)
    return np.stack(smoothed[::-1], axis=1) + episodes.u @ model.D.T + model.observation_offset


# Initial states that hold for new episodes, however few there were to learn from.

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
        losses += np.linalg.trace(np.linalg.solve(covs, scatter))
        losses += errors.shape[1] * np.linalg.slogdet(covs)[1]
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
        means.append(step.mean[running])
        uncertainty += _sum_over(running, step.gains.cov)
    states = np.concatenate(means)
    cov = covariance(states, states) + uncertainty / len(states)
    return model._replace(initial_mean=states.mean(axis=0), initial_cov=(cov + cov.T) / 2)


def with_own_start(model: System, episodes: Episodes) -> System:
    """Takes a few EM steps from the model's start, a broad one, towards where the episodes began."""
    broad = (model.initial_mean, model.initial_cov)
    head = episodes.head(model.dim + _STEPS_THAT_SHOW_THE_START)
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
        means = means + _times(shown.mT, step.weighted)
        cov = cov - _sum_over(running, shown.mT @ step.gains.precision @ shown) / len(means)
        link = model.A @ link - step.gains.gain @ shown
    return means, cov


def _sum_over(running: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Adds up the running episodes' matrices, of which there is one each or one for all."""
    return matrices[running].sum(axis=0) if len(matrices) == len(running) else running.sum() * matrices[0]
