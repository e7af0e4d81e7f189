"""From raw data to a PLG in one call."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jplg.core.backend import host_float64, to_jax
from jplg.core.checks import ArrayInput
from jplg.core.optimize import take
from jplg.core.precision import public_builder
from jplg.identify import kalman_numpy
from jplg.identify.candidates import Candidate, Proposals, best
from jplg.identify.counts import fit_counts
from jplg.identify.episodes import (
    USE_FLOAT64,
    Episodes,
    for_each_group,
    in_pieces,
    in_precision,
    read_episodes,
    read_shape,
    resolution,
)
from jplg.identify.excitation import read_feedthrough, warn_of_poor_inputs
from jplg.identify.search import Outcome, first_estimates, improve, judged, ranked, safe, search_orders
from jplg.identify.structural.estimate import estimate
from jplg.identify.structural.result import StructuralFit
from jplg.identify.units import Units
from jplg.inference.arguments import check_model
from jplg.inference.verbs import log_likelihood
from jplg.learning.records import by_group, mostly_padding
from jplg.learning.result import Refined
from jplg.models.batches import stack
from jplg.models.densities import Density
from jplg.models.plg import PLG
from jplg.models.plg.skyline import Skyline, SkylineInput, even_skyline
from jplg.models.structural.structure import Structure
from jplg.models.with_density import ready_made

# Orders are compared on at most this many steps, in pieces no longer than this.
_SEARCHED_STEPS = 100_000
_SEARCHED_STEPS_WITH_GAPS = 20_000
_LONGEST_PIECE = 5_000
_NOTICEABLE_ROUNDING = 0.02  # Nats a reading.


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
    density: Density | Any = None,
    pooled: bool = True,
    groups: ArrayInput | None = None,
    start: Refined | Any = None,
    progress: bool = True,
) -> Refined:
    """Learns a model from raw data: one long series or many episodes, in any units, with gaps or feedback.

    With a `structure` it maximises that model's likelihood. Without, it learns a PLG: it scores
    autoregressions and subspace, IV and CE estimates by Hannan and Quinn's criterion, refines the most
    promising under a mild prior, and returns the best of them all, which is stable unless the data show that
    it is not. It is deterministic, works in float64, and gives the model in the units and the precision of
    `y`. It cannot be traced.

    Args:
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, likewise.
        dim: The dimension, if it is known.
        skyline: `(lead, channel)` pairs, in place of `dim`.
        feedthrough: Whether `u[t]` may show in `y[t]` already; False if `y[t]` decided `u[t]`. By default
            it does not, and data that say otherwise are refused.
        structure: A sum of parts from `jplg.structural`, in place of the three above.
        density: Such as `Poisson()`, for readings that are not Gaussian. It needs `dim` or a `structure`.
            Parameters that it was not given are estimated.
        pooled: Whether one model serves all the series. With False and a structure each gets its own, every
            field of the result has the batch axes, and `status` marks those that could not be fitted.
        groups: A label for each series. Each label gets its own model, along a batch axis in their sorted
            order. PLGs share one skyline.
        start: An earlier result, whose estimates replace the search for a start. Its structure or size holds.
        progress: Whether a search that lasts more than a few seconds shows a bar.

    Returns:
        A `Fitted`; with a structure a `StructuralFit`; and otherwise with `groups` or a `density` a `Refined`.

    Raises:
        ValueError: If data are too few, or a channel is constant, duplicated, missing or free of noise.

    Warns:
        UserWarning: If an input excites nothing, and so is ignored, or is too poor to teach the model.

    Example:
        >>> import jplg
        >>> jplg.fit(jplg.datasets.nile().y).model.dim
        1
    """
    if start is not None and not isinstance(start, Refined):
        raise TypeError(
            f"start must be the result of an earlier fit; got {type(start).__name__}. Or use refine."
        )
    if isinstance(start, StructuralFit) and structure is None:
        structure = start.structure
    if structure is not None:
        if dim is not None or skyline is not None or feedthrough:
            raise ValueError("structure sets the model's shape, so leave out dim, skyline and feedthrough.")
        return estimate(y, u, structure, density, pooled, groups, start, progress)
    if not pooled:
        raise ValueError(
            "pooled=False needs a structure. For a PLG of each series, pass groups=range(K); or pass a pooled "
            "fit's model to jplg.refine(model, y, u, pooled=False)."
        )
    if start is not None and (
        dim not in (None, start.model.dim) or not (ready_made(start.model) or isinstance(start.model, PLG))
    ):
        raise ValueError(
            f"start must be a fit of this kind and dimension; got {type(start.model).__name__} of {start.model.dim}."
        )
    if density is not None or (start is not None and ready_made(start.model)):
        if skyline is not None or (dim is None and start is None):
            raise ValueError("density needs dim or a structure, and takes no skyline.")
        return fit_counts(y, u, dim, bool(feedthrough), density, groups, start, progress)
    if start is not None:
        skyline, feedthrough = start.model.skyline, start.model.realisation.D is not None  # type: ignore[union-attr]
    labels, parts = (None, [(y, u)]) if groups is None else by_group(y, u, groups)
    episodes, dtype = read_episodes(*in_pieces(y, u))
    dim, skyline = read_shape(dim, skyline, episodes.channels)
    _check_amount(episodes, bool(feedthrough))
    feedthrough = read_feedthrough(feedthrough, episodes)
    each = (
        [episodes]
        if labels is None
        else for_each_group(labels, lambda *part: read_episodes(*in_pieces(*part))[0], parts)
    )
    with host_float64():
        data = for_each_group(
            labels, lambda own: _Standard(own, feedthrough, dtype), [(own,) for own in each]
        )
        if labels is not None and skyline is None:
            dim, skyline = _common_skyline(dim, _Standard(episodes, feedthrough, dtype), data)
        tried = _search(data, labels, dim, skyline, start, progress)
        exact = [
            own.log_likelihood(outcomes[0].candidate) if dtype == np.float32 else -np.inf
            for own, outcomes in zip(data, tried, strict=True)
        ]
    warn_of_poor_inputs(data[0].proposals.episodes, tried[0][0].candidate.dim)
    models = [
        _Models([a.candidate for a in outcomes], own.units, feedthrough, dtype)
        for own, outcomes in zip(data, tried, strict=True)
    ]
    best_models, winners = [own[0] for own in models], [outcomes[0] for outcomes in tried]
    totals = np.array(
        [
            np.asarray(log_likelihood(model, *part), float).sum()
            for model, part in zip(best_models, parts, strict=True)
        ]
    )
    readings = np.array([own.readings for own in each])
    if not np.isfinite(totals).all() or (
        not mostly_padding(y, u) and (exact - totals > _NOTICEABLE_ROUNDING * readings).any()
    ):
        raise ValueError(
            f"{dtype} cannot hold the fitted model. Rescale y and u to moderate sizes and subtract their "
            f"offsets{USE_FLOAT64 * (dtype == np.float32)}."
        )
    histories = [
        totals[k : k + 1] if a.history is None else a.history - data[k].change_of_units
        for k, a in enumerate(winners)
    ]
    stop = np.array([a.stop for a in winners], np.int32)
    steps = np.array([len(a) - 1 for a in histories], np.int32)
    history = np.array([np.pad(a, (0, steps.max() + 1 - len(a)), "edge") for a in histories], dtype)
    rows = {
        "log_likelihood": totals.astype(dtype),
        "converged": stop == 0,
        "steps": steps,
        "history": history,
    }
    rows |= {"readings": readings, "_stop": stop}
    count = round(winners[0].candidate.parameters + episodes.channels * (episodes.channels + 1) / 2)
    if labels is not None:
        return Refined(
            stack(best_models),
            **to_jax(rows | {"status": stop.clip(max=1)}),
            parameter_count=count,
            groups=labels,
        )
    orders = tuple(
        Trial(a.candidate.method, a.candidate.dim, a.history is not None, a.score) for a in tried[0]
    )
    return Fitted(
        best_models[0], **to_jax(take(rows, 0)), parameter_count=count, orders=orders, _models=models[0]
    )


class _Standard:
    """One fit's data in standard units, and the proposals from a sample of them."""

    def __init__(self, episodes: Episodes, feedthrough: bool, dtype: np.dtype):
        _check_amount(episodes, feedthrough)
        self.units = Units.of(episodes)
        self.episodes = self.units.standardise(episodes)
        self.change_of_units = np.isfinite(episodes.y).sum(axis=(0, 1)) @ np.log(self.units.y_scale)
        steps = _SEARCHED_STEPS_WITH_GAPS if episodes.gaps.any() else _SEARCHED_STEPS
        sample = self.episodes.sample(steps, _LONGEST_PIECE)
        self.proposals = Proposals(sample, feedthrough, whole=episodes.y.shape[1] <= _LONGEST_PIECE)
        _check_noise(self.proposals.noise() * self.units.y_scale, episodes, dtype)

    def log_likelihood(self, candidate: Candidate) -> float:
        return kalman_numpy.log_likelihood(candidate.system, self.episodes) - self.change_of_units


def _common_skyline(dim: int | None, pooled: _Standard, data: list[_Standard]) -> tuple[int, Skyline]:
    """The dimension whose subspace estimates score best over all the groups, and the skyline of the pooled one."""
    if dim is None:
        scores = [{a.dim: a.score * own.episodes.readings for a in own.proposals.ladder()} for own in data]
        shared = sorted(set(scores[0]).intersection(*scores))
        dim = max(shared, key=lambda size: sum(own[size] for own in scores), default=1)
    found = best(first_estimates(pooled.proposals, dim, None))
    skyline = found.skyline or found.system.to_plg(pooled.proposals.feedthrough).skyline
    return dim, skyline if len(skyline) == dim else even_skyline(dim, pooled.episodes.channels)


def _search(
    data: list[_Standard], labels: Any, dim: int | None, skyline: Skyline | None, earlier: Any, progress: bool
) -> list[list[Outcome]]:
    """For each group everything tried, the best first."""
    proposals = [own.proposals for own in data]

    def from_earlier(own: _Standard, model: PLG) -> list[Candidate]:
        if check_model(model) != (own.episodes.channels, own.episodes.inputs):
            raise ValueError(f"start was fitted to other numbers of channels and inputs: {model}.")
        system = own.units.inverse.restore(kalman_numpy.System.from_plg(model, own.episodes.inputs))
        return [own.proposals.scored("earlier fit", system, own.proposals.parameters(model.dim), skyline)]

    if dim is None:
        tried = [search_orders(proposals[0], progress)]
    else:
        if earlier is None:
            starts = for_each_group(
                labels, lambda own: first_estimates(own, dim, skyline), [(a,) for a in proposals]
            )
        elif earlier.groups in (None, labels):
            starts = [
                from_earlier(own, earlier.model[k] if earlier.groups else earlier.model)
                for k, own in enumerate(data)
            ]
        else:
            raise ValueError(f"start has the groups {earlier.groups}, but this fit has {labels}.")
        refined = improve(list(map(best, starts)), proposals, progress)
        tried = [[*map(Outcome, own), outcome] for own, outcome in zip(starts, refined, strict=True)]
    tried = [judged(ranked(outcomes, own), own) for outcomes, own in zip(tried, proposals, strict=True)]
    for own, outcomes in zip(data, tried, strict=True):
        if outcomes[0].history is not None and own.proposals.episodes.readings < own.episodes.readings:
            (again,) = improve([outcomes[0].candidate], [own.proposals], progress, [own.episodes])
            outcomes[0] = safe(again, own.proposals).scoring(outcomes[0].score)
    return tried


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
