"""The result of `fit`'s search for a PLG."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jplg.core.backend import host_float64
from jplg.core.precision import public_builder
from jplg.identify.candidates import Candidate
from jplg.identify.episodes import in_precision
from jplg.identify.units import Units
from jplg.learning.result import Refined
from jplg.models.plg import PLG


class Trial(NamedTuple):
    """A model that `fit` tried.

    Attributes:
        method: Its estimator: "autoregression", "subspace", "iv", "ce" or "earlier fit".
        dim: Its dimension.
        refined: Whether the estimate was then refined.
        score: The penalised log-likelihood per reading, in nats and in standard units. Higher is better.

    Example:
        >>> jplg.fit(jplg.datasets.nile().y, dim=1).orders[0].dim
        1
    """

    method: str
    dim: int
    refined: bool
    score: float

    def __str__(self) -> str:
        return f"{self.score:9.4f}  dim {self.dim:<3} {self.method}{', refined' * self.refined}"


class Models:
    """The candidates of a search, which become PLGs on demand. A result's `orders` stand for them in `==`."""

    def __init__(self, candidates: list[Candidate], units: Units, feedthrough: bool, dtype: np.dtype):
        self.candidates, self.units, self.feedthrough, self.dtype = candidates, units, feedthrough, dtype

    def __getitem__(self, rank: int) -> PLG:
        candidate = self.candidates[rank]
        with host_float64():
            model = self.units.restore(candidate.system).to_plg(self.feedthrough, candidate.skyline)
        return in_precision(model, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Models)

    def __hash__(self) -> int:
        return 0


class Fitted(Refined):
    """The result of `fit`: that of `refine`, and a record of the search.

    If an estimate won without refinement, `steps` is 0 and `history` has one entry.

    Attributes:
        orders: Every model tried, the best first. `runner_up(rank)` gives any of them.

    Example:
        >>> result = jplg.fit(jplg.datasets.nile().y, dim=1)
        >>> result.model.dim, len(result.orders) > 1
        (1, True)
    """

    orders: tuple[Trial, ...] = eqx.field(static=True, default=())
    _models: Any = eqx.field(static=True, default=None)

    @public_builder
    def runner_up(self, rank: int = 1) -> PLG:
        """The model of `orders[rank]`.

        Raises:
            ValueError: If that is an IV or CE estimate whose covariances are not valid.
        """
        trial = self.orders[rank]
        try:
            return self._models[rank]
        except ValueError as error:
            raise ValueError(
                f"The {trial.method} estimate of dimension {trial.dim} was scored but is not a valid model. "
                f"jplg.fit(y, u, dim={trial.dim}) gives the best valid one of that size."
            ) from error

    def __repr__(self) -> str:
        leaders = "".join(f"\n{trial}" for trial in self.orders[:4])
        return f"{super().__repr__()}\nbest scores of {len(self.orders)} models tried:{leaders}"
