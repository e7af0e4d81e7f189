"""Choosing a skyline: lead by lead, keep the observations that say something new about the future."""

from collections.abc import Callable

import numpy as np

from jplg.learning.regression import Projection, evidence
from jplg.models.skyline import Skyline, from_heights

Projector = Callable[[int], Projection | None]
"""The projection for a lead, or None if the data do not reach that far."""


def grow_skyline(project: Projector, channels: int, dim: int | None, bar: float = 1.0) -> Skyline:
    """Stacks the channels, the most informative first. One that fails the bar rises no further.

    If every stack stops short of `dim`, the lowest of them are raised until they reach it.
    """
    kept: list[tuple[int, int]] = []
    rising, lead = list(range(channels)), 1
    while rising and len(kept) != dim and (projection := project(lead)) is not None:
        waiting, rising = rising, []
        while waiting and len(kept) != dim:
            scores = [evidence(projection, kept, (lead, channel)) for channel in waiting]
            if kept and max(scores) <= bar:
                break
            rising.append(waiting.pop(int(np.argmax(scores))))
            kept.append((lead, rising[-1]))
        lead += 1
    heights = np.bincount(np.array([channel for _, channel in kept], int), minlength=channels)
    stacks = np.flatnonzero(heights) if kept else np.arange(channels)
    for _ in range((dim or 1) - len(kept)):
        heights[stacks[heights[stacks].argmin()]] += 1
    return from_heights(heights.tolist())


def skylines_of(dim: int, project: Projector, channels: int) -> list[Skyline]:
    """The even skyline, which suits almost every system, and the one that the data suggest if it differs."""
    return list(dict.fromkeys(grow_skyline(project, channels, dim, bar) for bar in (-np.inf, 1.0)))
