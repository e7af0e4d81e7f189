"""The one score by which `fit` compares models of every kind and size."""

from typing import NamedTuple

import numpy as np

from jplg.learning.episodes import Episodes
from jplg.learning.starts import with_own_start
from jplg.learning.system import System, log_likelihood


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
