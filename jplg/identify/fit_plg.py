"""`fit` with no structure: from raw data to a PLG, or to one for each group."""

from typing import Any

import numpy as np

from jplg.core.backend import host_float64, to_jax
from jplg.core.optimize import take
from jplg.identify import kalman_numpy
from jplg.identify.candidates import Candidate, Proposals, best
from jplg.identify.episodes import (
    USE_FLOAT64,
    Episodes,
    for_each_group,
    read_episodes,
    read_shape,
    resolution,
)
from jplg.identify.excitation import read_feedthrough, warn_of_poor_inputs
from jplg.identify.result import Fitted, Models, Trial
from jplg.identify.search import Outcome, first_estimates, improve, judged, ranked, safe, search_orders
from jplg.identify.units import Units
from jplg.inference.arguments import check_model
from jplg.inference.verbs import log_likelihood
from jplg.learning.records import by_group, mostly_padding
from jplg.learning.result import Refined
from jplg.models.batches import batch_shape, stack
from jplg.models.plg import PLG
from jplg.models.plg.skyline import Skyline, even_skyline

# Orders are compared on at most this many steps, in pieces no longer than this.
_SEARCHED_STEPS = 100_000
_SEARCHED_STEPS_WITH_GAPS = 20_000
_LONGEST_PIECE = 5_000
_NOTICEABLE_ROUNDING = 0.02  # Nats a reading.


def fit_plg(
    y: Any,
    u: Any,
    dim: Any,
    skyline: Any,
    feedthrough: bool | None,
    groups: Any,
    earlier: Any,
    progress: bool,
) -> Refined:
    """`earlier` is the model of an earlier fit, or None."""
    if earlier is not None:
        skyline, feedthrough = earlier.skyline, earlier.realisation.D is not None
    labels, parts = (None, [(y, u)]) if groups is None else by_group(y, u, groups)
    episodes, dtype = read_episodes(y, u)
    dim, skyline = read_shape(dim, skyline, episodes.channels)
    _check_amount(episodes, bool(feedthrough))
    feedthrough = read_feedthrough(feedthrough, episodes)

    def standard(*part: Any) -> _Standard:
        return _Standard(read_episodes(*part)[0] if labels else episodes, feedthrough, dtype)

    with host_float64():
        data = for_each_group(labels, standard, parts)
        if labels and skyline is None:
            dim, skyline = _common_skyline(dim, _Standard(episodes, feedthrough, dtype), data)
        tried = _search(data, labels, dim, skyline, earlier, progress)
    warn_of_poor_inputs(data[0].proposals.episodes, tried[0][0].candidate.dim)
    models, winners, totals, histories = zip(*map(_Standard.finished, data, tried, parts), strict=True)
    stop, steps = np.array([[own[0].stop for own in tried], [len(a) - 1 for a in histories]], np.int32)
    history = np.array([np.pad(a, (0, steps.max() + 1 - len(a)), "edge") for a in histories], dtype)
    rows = {"log_likelihood": np.array(totals, dtype), "converged": stop == 0, "steps": steps}
    rows |= {"readings": np.array([own.episodes.readings for own in data]), "_stop": stop, "history": history}
    count = round(tried[0][0].candidate.parameters + episodes.channels * (episodes.channels + 1) / 2)
    if labels:
        rows = to_jax(rows | {"status": stop.clip(max=1)})
        return Refined(stack(winners), **rows, parameter_count=count, groups=labels)
    orders = tuple(Trial(a.method, a.dim, history is not None, a.score) for a, history, _ in tried[0])
    rows = to_jax(take(rows, 0))
    return Fitted(winners[0], **rows, parameter_count=count, orders=orders, _models=models[0])


class _Standard:
    """One fit's data in standard units, and the proposals from a sample of them."""

    def __init__(self, episodes: Episodes, feedthrough: bool, dtype: np.dtype):
        _check_amount(episodes, feedthrough)
        self.units, self.dtype = Units.of(episodes), dtype
        self.episodes = self.units.standardise(episodes)
        self.change_of_units = np.isfinite(episodes.y).sum(axis=(0, 1)) @ np.log(self.units.y_scale)
        steps = _SEARCHED_STEPS_WITH_GAPS if episodes.gaps.any() else _SEARCHED_STEPS
        sample = self.episodes.sample(steps, _LONGEST_PIECE)
        self.proposals = Proposals(sample, feedthrough, whole=episodes.y.shape[1] <= _LONGEST_PIECE)
        _check_noise(self.proposals.noise() * self.units.y_scale, episodes, dtype)

    def finished(self, tried: list[Outcome], given: tuple[Any, Any]) -> tuple[Models, PLG, float, Any]:
        """The models in the caller's units; the best; its score on the given data; and its history."""
        models = Models([a.candidate for a in tried], self.units, self.proposals.feedthrough, self.dtype)
        total = float(np.asarray(log_likelihood(model := models[0], *given), float).sum())
        (winner, history, _), narrow, exact = tried[0], self.dtype == np.float32, -np.inf
        if narrow and not mostly_padding(*given):
            with host_float64():
                exact = kalman_numpy.log_likelihood(winner.system, self.episodes)
        if not exact - self.change_of_units - _NOTICEABLE_ROUNDING * self.episodes.readings < total < np.inf:
            raise ValueError(
                f"{self.dtype} cannot hold the fitted model. Rescale y and u to moderate sizes and subtract "
                f"their offsets{USE_FLOAT64 * narrow}."
            )
        return models, model, total, [total] if history is None else history - self.change_of_units


def _common_skyline(dim: int | None, pooled: _Standard, data: list[_Standard]) -> tuple[int, Skyline]:
    """The dimension whose subspace estimates score best over the groups, and the pooled data's skyline."""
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

    def first(place: int, own: _Standard) -> list[Candidate]:
        if earlier is None:
            return first_estimates(own.proposals, dim or 1, skyline)
        if check_model(earlier) != (own.episodes.channels, own.episodes.inputs):
            raise ValueError(f"start was fitted to other numbers of channels and inputs: {earlier}.")
        model = earlier[place] if batch_shape(earlier) else earlier
        system = own.units.inverse.restore(kalman_numpy.System.from_plg(model, own.episodes.inputs))
        return [own.proposals.scored("earlier fit", system, own.proposals.parameters(model.dim), skyline)]

    if dim is None:
        tried = [search_orders(proposals[0], progress)]
    else:
        starts = for_each_group(labels, first, list(enumerate(data)))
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
    exact = noise <= resolution(rows := episodes.y[episodes.running], dtype)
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
