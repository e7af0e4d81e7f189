"""From raw data to a PLG in one call."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jplg.core.backend import host_float64
from jplg.core.checks import ArrayInput
from jplg.core.precision import public_builder
from jplg.identify import kalman_numpy
from jplg.identify.candidates import Candidate, Proposals
from jplg.identify.episodes import (
    USE_FLOAT64,
    Episodes,
    in_pieces,
    in_precision,
    read_episodes,
    read_shape,
    resolution,
)
from jplg.identify.excitation import read_feedthrough, warn_of_poor_inputs
from jplg.identify.search import improve, ranked, search
from jplg.identify.structural.estimate import estimate
from jplg.identify.structural.result import StructuralFit
from jplg.identify.units import Units
from jplg.inference.verbs import log_likelihood
from jplg.learning.result import Refined
from jplg.models.plg import PLG
from jplg.models.plg.skyline import SkylineInput
from jplg.models.structural.structure import Structure

# Orders are compared on at most this many steps, in pieces no longer than this.
_SEARCHED_STEPS = 100_000
_SEARCHED_STEPS_WITH_GAPS = 20_000
_LONGEST_PIECE = 5_000
_NOTICEABLE_ROUNDING = 0.02  # Nats a reading.


class Trial(NamedTuple):
    """A model that `fit` tried.

    Attributes:
        method: Its estimator: "autoregression", "subspace", "iv" or "ce".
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


class _Models:
    """The candidates of a search, which become PLGs on demand. A result's `orders` stand for them in `==`."""

    def __init__(self, candidates: list[Candidate], units: Units, feedthrough: bool, dtype: np.dtype):
        self.candidates, self.units, self.feedthrough, self.dtype = candidates, units, feedthrough, dtype

    def __getitem__(self, rank: int) -> PLG:
        candidate = self.candidates[rank]
        with host_float64():
            model = self.units.restore(candidate.system).to_plg(self.feedthrough, candidate.skyline)
        return in_precision(model, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Models)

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


@public_builder
def fit(
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    dim: int | None = None,
    skyline: SkylineInput | None = None,
    feedthrough: bool | None = None,
    structure: Structure | None = None,
    density: Any = None,
    pooled: bool = True,
    groups: Any = None,
    start: Any = None,
    progress: bool = True,
) -> Fitted | StructuralFit:
    """Learns a model from raw data: one long series or many episodes, in any units, with gaps or feedback.

    With a `structure` it maximises that model's likelihood. Without, it learns a PLG: it scores
    autoregressions and subspace, IV and CE estimates by Hannan and Quinn's criterion, refines the most
    promising under a mild prior, and returns the best of them all. It is deterministic, works in float64,
    and gives the model in the units and the precision of `y`. It cannot be traced.

    Args:
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, likewise.
        dim: The dimension, if it is known.
        skyline: `(lead, channel)` pairs, in place of `dim`.
        feedthrough: Whether `u[t]` may show in `y[t]` already; False if `y[t]` decided `u[t]`. By default
            it does not, and data that say otherwise are refused.
        structure: A sum of parts from `jplg.structural`, in place of the three above.
        pooled: Whether one model serves all the series. With False and a structure each gets its own, every
            field of the result has the batch axes, and `status` marks those that could not be fitted.
        progress: Whether a search that lasts more than a few seconds shows a bar.

    Returns:
        A `Fitted`, or with a structure a `StructuralFit`.

    Raises:
        ValueError: If data are too few, or a channel is constant, duplicated, missing or free of noise.

    Warns:
        UserWarning: If an input excites nothing, and so is ignored, or is too poor to teach the model.

    Example:
        >>> import jplg
        >>> jplg.fit(jplg.datasets.nile().y).model.dim
        1
    """
    if structure is not None:
        if dim is not None or skyline is not None or feedthrough:
            raise ValueError("structure sets the model's shape, so leave out dim, skyline and feedthrough.")
        return estimate(y, u, structure, density, pooled, groups, start, progress)
    if not pooled:
        raise ValueError(
            "pooled=False needs a structure, since the models of a batch share one shape. For a PLG of each "
            "series, pass a pooled fit's model to jplg.refine(model, y, u, pooled=False)."
        )
    parts = [(y, u)]
    episodes, dtype = read_episodes(*in_pieces(y, u))
    dim, skyline = read_shape(dim, skyline, episodes.channels)
    _check_amount(episodes, bool(feedthrough))
    feedthrough = read_feedthrough(feedthrough, episodes)
    units = Units.of(episodes)
    standard = units.standardise(episodes)
    sample = standard.sample(
        _SEARCHED_STEPS_WITH_GAPS if episodes.gaps.any() else _SEARCHED_STEPS, _LONGEST_PIECE
    )
    with host_float64():
        proposals = Proposals(sample, feedthrough, whole=episodes.y.shape[1] <= _LONGEST_PIECE)
        _check_noise(proposals.noise() * units.y_scale, episodes, dtype)
        tried = ranked(search(proposals, dim, skyline, progress), proposals)
        winner = tried[0]
        if winner.history is not None and sample.readings < standard.readings:
            winner = improve(winner.candidate, proposals, progress, standard)
        exact = (
            kalman_numpy.log_likelihood(winner.candidate.system, standard) if dtype == np.float32 else -np.inf
        )
    warn_of_poor_inputs(sample, winner.candidate.dim)
    models = _Models([winner.candidate, *(o.candidate for o in tried[1:])], units, feedthrough, dtype)
    model = models[0]
    total = sum(np.asarray(log_likelihood(model, *part), float).sum() for part in parts)
    change_of_units = np.isfinite(episodes.y).sum(axis=(0, 1)) @ np.log(units.y_scale)
    spoilt = len(parts) == 1 and exact - change_of_units - total > _NOTICEABLE_ROUNDING * episodes.readings
    if spoilt or not np.isfinite(total):
        raise ValueError(
            f"{dtype} cannot hold the fitted model. Rescale y and u to moderate sizes and subtract their "
            f"offsets{USE_FLOAT64 * (dtype == np.float32)}."
        )
    history = np.array([total]) if winner.history is None else winner.history - change_of_units
    return Fitted(
        model=model,
        log_likelihood=in_precision(total, dtype),
        converged=jax.device_put(winner.converged),
        steps=jax.device_put(len(history) - 1),
        history=in_precision(history, dtype),
        readings=jax.device_put(episodes.readings),
        parameter_count=round(winner.candidate.parameters + episodes.channels * (episodes.channels + 1) / 2),
        orders=tuple(
            Trial(o.candidate.method, o.candidate.dim, o.history is not None, o.score) for o in tried
        ),
        _models=models,
    )


def _check_amount(episodes: Episodes, feedthrough: bool) -> None:
    """The smallest model regresses each channel on one step of the past, and estimates a full covariance."""
    needed = 2 * episodes.channels + episodes.inputs * (1 + feedthrough) + 6
    counts = np.isfinite(episodes.y[:, 1:]).sum(axis=(0, 1))
    if counts.min() < needed:
        raise ValueError(
            f"y has too little data: channel {counts.argmin()} has {counts.min()} readings after the "
            f"first step, and {episodes.channels} channels with {episodes.inputs} inputs need {needed}. "
            f"Record more, or drop channels. y was read as (episodes, steps, channels) = {episodes.y.shape}."
        )


def _check_noise(noise: np.ndarray, episodes: Episodes, dtype: np.dtype) -> None:
    exact = noise <= resolution(episodes.y[episodes.running], dtype)
    rows = episodes.y[episodes.running]
    level, spread = np.nanmean(rows, axis=0), np.nanstd(rows, axis=0)
    if (coarse := exact & (np.abs(level) > 1e3 * spread)).any():
        channel = coarse.argmax()
        raise ValueError(
            f"{dtype} cannot hold the noise of channel {channel} of y, {noise[channel]:.2g}, at its level of "
            f"{level[channel]:.6g}. Subtract that offset{USE_FLOAT64 * (dtype == np.float32)}."
        )
    if exact.any():
        raise ValueError(
            f"Channel {exact.argmax()} of y has no noise in {dtype}: the past, the inputs and the other "
            "channels determine it exactly, so the likelihood has no maximum. Drop it if it is a clock or a "
            "delayed copy, or add sensor noise if the data are simulated."
        )
