"""The cheap estimates from which `fit` starts: autoregressions, subspace estimates, IV and CE."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jplg.identify.autoregression import (
    autoregression,
    choose_lags,
    fill_gaps,
    most_lags,
    realise,
    unexplained,
)
from jplg.identify.ce import estimate_by_means
from jplg.identify.episodes import Episodes
from jplg.identify.iv import estimate_by_past
from jplg.identify.kalman_numpy import System, log_likelihood, with_own_start
from jplg.identify.repair import as_system, best_repair
from jplg.identify.subspace import compressor
from jplg.models.plg import skyline as sky
from jplg.models.plg.skyline import Skyline


class Criterion(NamedTuple):
    """Hannan and Quinn's criterion, in nats per reading, with a correction for small samples.

    Like BIC it finds the true order in the limit, but it underfits real data less. A lone record cannot
    teach an initial state, so the score then leaves out its first `burn_in` steps.
    """

    episodes: Episodes
    burn_in: int

    def start(self, model: System) -> System:
        """Given a model with a broad start, the same with the start that it is scored by."""
        return model if self.burn_in else with_own_start(model, self.episodes)

    def score(self, model: System, parameters: float) -> float:
        """Higher is better. `parameters` counts neither the innovations' covariance nor the start."""
        count, m, n = len(self.episodes.y), self.episodes.channels, model.dim
        readings = self.episodes.readings - self.episodes.head(self.burn_in).readings
        spare = max(readings - parameters - m * (m + 1), 1)
        penalty = parameters * _price(readings / m) * readings / spare
        if not self.burn_in:
            # Shrinkage leaves the start fewer effective parameters when episodes are few.
            penalty += count / (count + n / 2) * n * (n + 3) / 2 * _price(count)
        return float(log_likelihood(model, self.episodes, self.burn_in) - penalty) / readings


def _price(samples: float) -> float:
    """Nats for a parameter. Consistency needs a factor above 1, and the floor is AIC's price."""
    return max(1.0, 1.25 * np.log(np.log(max(samples, 3))))


_DIMS = (*range(1, 17), 18, 20, 22, 24, 28, 32)
# The ladder of dimensions ends after this many rungs that bring no gain, and not before twice the best.
_PATIENCE = 5


class Candidate(NamedTuple):
    """A scored model of standardised data. Without a skyline, the conversion to a PLG chooses one."""

    method: str
    system: System
    parameters: float
    score: float
    skyline: Skyline | None = None

    @property
    def dim(self) -> int:
        return self.system.dim


def best(candidates: list[Any]) -> Any:
    return max(candidates, key=lambda candidate: candidate.score)


class Proposals:
    """Makes and scores the estimates for one standardised data set.

    Args:
        episodes: The data.
        feedthrough: Whether an input may show in the reading of its own step.
        whole: Whether the episodes begin where the user's did, or are pieces of longer records.
    """

    def __init__(self, episodes: Episodes, feedthrough: bool, whole: bool):
        self.episodes, self.feedthrough = episodes, feedthrough
        self.filled = fill_gaps(episodes, feedthrough)
        self.short_lags, self.long_lags = choose_lags(self.filled, feedthrough)
        burn_in = min(max(self.long_lags, 3), episodes.y.shape[1] // 4)
        self.criterion = Criterion(episodes, 0 if whole and len(episodes.y) > 1 else burn_in)
        self._regression = functools.cache(lambda lags: autoregression(self.filled, lags, feedthrough))
        self._compressor: Callable[[int], Callable[[int], System]] = functools.cache(
            lambda lags: compressor(self._regression(lags), self.filled, feedthrough)
        )

    def noise(self) -> np.ndarray:
        """The standard deviation of what the past and the earlier channels leave unexplained in each."""
        return unexplained(self.filled, most_lags(self.filled), self.feedthrough)

    def parameters(self, dim: int) -> int:
        """The coefficients of an innovations form, less a change of basis."""
        m, l = self.episodes.channels, self.episodes.inputs
        return dim * (m + min(dim, m) + l) + m * l * self.feedthrough + m

    def autoregressions(self, dim: int | None) -> list[Candidate]:
        """Those from BIC's lags to AIC's, or the one of this dimension if there is one."""
        m, most = self.episodes.channels, most_lags(self.filled)
        spread = np.geomspace(self.short_lags, self.long_lags, 5).round().astype(int).tolist()
        wanted = {self.short_lags - 1, self.short_lags + 1, *spread} if dim is None else {dim / m}
        candidates = []
        for lags in (lags for lags in range(1, most + 1) if lags in wanted):
            model, skyline = self._regression(lags), sky.even_skyline(m * lags, m)
            system = self.criterion.start(realise(model, self.filled))
            candidates.append(self.scored("autoregression", system, model.parameters, skyline))
        return candidates

    def ladder(self) -> list[Candidate]:
        """The best subspace estimate of each dimension, for as long as more states might help."""
        rungs: list[Candidate] = []
        for dim in _DIMS:
            if 2 * self.parameters(dim) > self.episodes.readings or not (found := self.subspace(dim)):
                break
            rungs.append(best(found))
            leader = best(rungs)
            if dim >= max(2 * leader.dim, leader.dim + _PATIENCE):
                break
        return rungs

    def subspace(self, dim: int) -> list[Candidate]:
        """An estimate for each of a few lengths of past. Slow plants need a longer one than AIC's."""
        most, least = most_lags(self.filled), -(-dim // self.episodes.channels)
        pasts = {min(most, max(least + 1, factor * self.long_lags)) for factor in (1, 2)}
        systems = [self._compressor(lags)(dim) for lags in sorted(pasts)]
        return [
            self.scored("subspace", self.criterion.start(system), self.parameters(dim))
            for system in systems
            if system.dim == dim
        ]

    def instrumental(self, skyline: Skyline, to_beat: float) -> list[Candidate]:
        """IV and CE on a skyline. Only a leader is made valid."""
        parameters, candidates = self.parameters(len(skyline)), []
        for method, arguments in self._estimates(skyline):
            found = self.scored(method, as_system(arguments, self.episodes), parameters, skyline)
            if found.score > to_beat or to_beat == -np.inf:
                with contextlib.suppress(ValueError):
                    model = best_repair(arguments, self.episodes).model()
                    valid = System.from_plg(model, self.episodes.inputs)
                    candidates.append(self.scored(method, valid, parameters, skyline))
            else:
                candidates.append(found)
        return candidates

    def _estimates(self, skyline: Skyline) -> Iterator[tuple[str, dict[str, Any]]]:
        """Those of the two that accept these data."""
        D = self._regression(self.long_lags).D
        delayed = self.filled._replace(y=self.filled.y - self.filled.u @ D.T)
        for method, estimate in (("iv", estimate_by_past), ("ce", lambda *args: estimate_by_means(*args)[0])):
            try:
                arguments = estimate(delayed, skyline)
            except ValueError:
                continue
            yield method, arguments | {"D": D if D.size else None}

    def scored(
        self, method: str, system: System, parameters: float, skyline: Skyline | None = None
    ) -> Candidate:
        return Candidate(method, system, parameters, self.criterion.score(system, parameters), skyline)
