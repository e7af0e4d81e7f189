"""CE, the consistent estimator of Rudary and Singh."""

import functools
import warnings
from typing import Any

import numpy as np

from jplg.core.backend import host_float64
from jplg.core.checks import ArrayInput
from jplg.core.precision import public_builder
from jplg.identify.episodes import (
    Episodes,
    covariance,
    for_each_group,
    in_precision,
    read_episodes,
    read_shape,
)
from jplg.identify.iv import without_feedthrough
from jplg.identify.regression import Projection, estimate, project, skylines_of, whitener
from jplg.identify.repair import Repair, best_repair
from jplg.learning.records import by_group
from jplg.models.batches import stack
from jplg.models.plg import PLG
from jplg.models.plg.skyline import Skyline, SkylineInput, longest_lead

# Means that move no more than sampling noise have a strength of about 1.
_WEAK = 2.0


@public_builder
def ce(
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    dim: int | None = None,
    skyline: SkylineInput | None = None,
    feedthrough: bool | None = None,
    groups: ArrayInput | None = None,
) -> PLG:
    """Estimates a PLG from many episodes, by regressing the mean at each step on the means before it.

    It does not iterate, and its error falls as 1 / sqrt(K) in the number of episodes K. It needs episodes
    that share a starting distribution and whose means move in time, as must those of the actions. For any
    other data use `fit`. It chooses shapes from values, so it cannot be traced.

    Args:
        y: Readings, `(K, T, m)` or a ragged list of `(T, m)` arrays, with NaN for gaps. Enough episodes
            must have `n + (l + 1) tau + 1` steps, where tau is the skyline's longest lead.
        u: Actions, likewise.
        dim: The dimension n. The skyline is then chosen from the data.
        skyline: `(lead, channel)` pairs, in place of `dim`. If it leaves out a channel, the estimate is
            variance-adjusted.
        feedthrough: Whether `u[t]` may show in `y[t]` already, as for `fit`.
        groups: A label for each episode. Each label gets its own model on one skyline, along a batch axis in
            their sorted order.

    Returns:
        A valid PLG, estimated in float64 and given in the precision of `y`.

    Raises:
        ValueError: If the episodes are too short or too few, their means stand still, or a channel is
            constant, duplicated or missing.

    Warns:
        UserWarning: If the estimate had to be repaired, or the means move in too few directions.

    Example:
        >>> import jax, jplg
        >>> truth = jplg.LDS(A=0.8, H=1, Q=0.1, R=0.1, initial_mean=5, initial_cov=1)
        >>> y = jplg.sample(truth, jax.random.key(0), 20, shape=(2000,)).observations
        >>> print(f"{jplg.ce(y, dim=1).G[0, 0]:.2f}")
        0.80
    """
    episodes, dtype = read_episodes(y, u, cut=False)
    dim, skyline = read_shape(dim, skyline, episodes.channels)
    if dim is None:
        raise TypeError("ce needs dim or skyline, got neither. jplg.fit and jplg.choose_order choose them.")
    D, delayed = without_feedthrough(episodes, feedthrough)
    skylines, labels, each = [skyline] if skyline else _skylines(delayed, dim), None, [(episodes, D, delayed)]
    if groups is not None:
        labels, parts = by_group(y, u, groups)

        def read(y: Any, u: Any) -> tuple[Any, ...]:
            return (own := read_episodes(y, u, cut=False)[0]), *without_feedthrough(own, D is not None)

        each = for_each_group(labels, read, parts)
        skylines[1:] = [a for a in skylines[1:] if not any(_obstacle(own, a) for *_, own in each)]

    def estimates(own: Episodes, D: Any, delayed: Episodes) -> list[tuple[Repair, str | None]]:
        found = (estimate_by_means(delayed, skyline) for skyline in skylines)
        return [(best_repair(arguments | {"D": D}, own), doubt) for arguments, doubt in found]

    found = for_each_group(labels, estimates, each)
    chosen = max(zip(*found, strict=True), key=lambda column: sum(repair.score for repair, _ in column))
    models = for_each_group(labels, Repair.model, [(repair,) for repair, _ in chosen])
    messages = (text for repair, doubt in chosen for text in (doubt, repair.notice("CE's")) if text)
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=2)
    with host_float64():
        return in_precision(models[0] if labels is None else stack(models), dtype)


def estimate_by_means(episodes: Episodes, skyline: Skyline) -> tuple[dict[str, Any], str | None]:
    """CE's arguments for `PLG`, which may be invalid, and any reason to doubt them."""
    if obstacle := _obstacle(episodes, skyline):
        raise ValueError(obstacle)
    windows, tau = episodes.windows(longest_lead(skyline) + 1), longest_lead(skyline)
    spare = len(np.unique(windows.time)) - len(skyline) - episodes.inputs * tau
    projection = project(windows, by_time=True, intercept=spare > 0)
    state = projection.readings(skyline)
    # The largest singular value of pure noise exceeds this bound with a probability of about 1%.
    bound = (1 + (len(state) ** 0.5 + 3) / len(projection.explained) ** 0.5) ** 2
    if _strengths(projection, state)[0] < bound:
        raise ValueError(
            "The means of y over the episodes do not move in time by more than chance, and CE learns from "
            "nothing else. Start the episodes away from equilibrium, or give them actions whose mean varies. "
            "Or use jplg.fit or jplg.iv, which do not need moving means."
        )
    arguments, states = estimate(projection, skyline)
    starts = states[windows.time == 0]
    arguments |= {"mu0": starts.mean(axis=0), "Sigma0": covariance(starts, starts)}
    return arguments, _doubt(projection, state + projection.actions(tau), spare)


def _skylines(episodes: Episodes, dim: int) -> list[Skyline]:
    @functools.cache
    def by_time(lead: int) -> Projection | None:
        windows = episodes.windows(lead)
        return project(windows, by_time=True) if len(windows.y) > 1 else None

    even, *others = skylines_of(dim, by_time, episodes.channels)
    return [even, *(other for other in others if not _obstacle(episodes, other))]


def _obstacle(episodes: Episodes, skyline: Skyline) -> str | None:
    """Why the episodes are too short or too few for this skyline, if they are."""
    n, tau, count = len(skyline), longest_lead(skyline), len(episodes.y)
    least, lengths = n + (episodes.inputs + 1) * tau, episodes.running.sum(axis=1)
    if count <= n + 1:
        return (
            f"y has too few episodes for CE: it needs more than {n + 1} at dimension {n}, shaped (K, T, m), "
            f"and got {count}. Use jplg.fit or jplg.iv, which learn from even one long series."
        )
    if (lengths >= least).sum() <= n + 1:
        return (
            f"The episodes are too short for CE: more than {n + 1} of them need n + (l + 1) tau = {least} "
            f"steps, and {(lengths >= least).sum()} have that many (the longest has {lengths.max()}). "
            "Record longer episodes, lower dim, or use jplg.fit."
        )
    counts = np.bincount(episodes.window_starts(tau + 1)[1], minlength=1)
    if counts[0] <= n + 1 or (counts > 1).sum() < least - tau:
        return (
            f"y has too many gaps for CE: too few episodes have {tau + 1} complete steps in a row, at their "
            f"start and at {least - tau - 1} later times. Use jplg.fit, which takes any gaps."
        )
    return None


def _strengths(projection: Projection, columns: list[int]) -> np.ndarray:
    """Cragg and Donald's F in each direction, largest first: variance between steps over that within them."""
    whiten = whitener(projection.table[:, columns])
    between = np.linalg.svd(projection.explained[:, columns] @ whiten, compute_uv=False) ** 2
    count, steps = len(projection.table), len(projection.explained)
    return between / np.maximum(1 - between, np.finfo(float).eps) * (count - steps) / steps


def _doubt(projection: Projection, regressors: list[int], spare: int) -> str | None:
    if spare == 0:
        return "The episodes are one step too short for CE to estimate an offset, so it assumed none."
    weakest = _strengths(projection, regressors)[-1] * len(projection.explained) / spare
    if weakest < _WEAK:
        return (
            f"The episodes' means move in fewer directions than CE needs (weakest F = {weakest:.2g}), "
            "so its estimate may be poor. Improve it with jplg.refine, lower dim, or use jplg.fit."
        )
    return None
