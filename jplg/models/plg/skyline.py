"""The skyline of a PLG: which coming observations make up its state.

The pair `(lead, channel)` stands for that channel of the observation `lead` steps ahead. A channel that is
in the state at some lead is in it at every shorter lead, so the pairs stack up like a skyline. The highest
pair of a stack is a *top row*. The others are *copy rows*: one step later they hold what the pair above held.

Skylines are static, so everything here is plain Python and NumPy.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

Skyline = tuple[tuple[int, int], ...]
SkylineInput = Iterable[Sequence[int]]


def as_skyline(skyline: Any, channels: int | None = None) -> Skyline:
    """Check a skyline, for a model with so many channels, and return it as a tuple in the order given."""
    try:
        pairs = tuple((operator.index(lead), operator.index(channel)) for lead, channel in skyline)
    except (TypeError, ValueError):
        raise TypeError(
            f"skyline must be a sequence of (lead, channel) pairs of integers, such as ((1, 0), (2, 0)); "
            f"got {skyline!r}. It sets shapes, so under jit it must be static."
        ) from None
    if not pairs:
        raise ValueError("skyline is empty; it needs at least one (lead, channel) pair.")
    for lead, channel in pairs:
        if lead < 1 or channel < 0:
            raise ValueError(f"skyline has the pair {(lead, channel)}; leads count from 1, channels from 0.")
        if channels is not None and channel >= channels:
            raise ValueError(f"skyline has the pair {(lead, channel)}; the channels are 0 to {channels - 1}.")
        if pairs.count((lead, channel)) > 1:
            raise ValueError(f"skyline has the pair {(lead, channel)} more than once; pairs must differ.")
        if lead > 1 and (lead - 1, channel) not in pairs:
            raise ValueError(
                f"skyline has {(lead, channel)} without {(lead - 1, channel)}; "
                "a channel that is in the state at one lead must be in it at every shorter lead."
            )
    return pairs


def from_heights(heights: Sequence[int] | Int[np.ndarray, " m"]) -> Skyline:
    """The skyline with `heights[c]` leads of channel `c`, sorted by lead and then by channel."""
    return tuple(sorted((lead + 1, c) for c, height in enumerate(heights) for lead in range(height)))


def even_skyline(dim: int, channels: int | Sequence[int] | Int[np.ndarray, " k"]) -> Skyline:
    """Fill `dim` places lead by lead. `channels` is their number, or a list with the preferred ones first."""
    order = range(channels) if isinstance(channels, int) else [int(c) for c in channels]
    return tuple(sorted((i // len(order) + 1, order[i % len(order)]) for i in range(dim)))


def longest_lead(skyline: Skyline) -> int:
    """The paper's tau."""
    return max(lead for lead, _ in skyline)


def leads(skyline: Skyline) -> Int[np.ndarray, " n"]:
    """The lead of each element of the state."""
    return np.array([lead for lead, _ in skyline])


def channels_of(skyline: Skyline) -> Int[np.ndarray, " n"]:
    """The channel of each element of the state."""
    return np.array([channel for _, channel in skyline])


def observed(skyline: Skyline) -> Int[np.ndarray, " k"]:
    """The channels that are in the state, in increasing order."""
    return np.unique(channels_of(skyline))


def unobserved(skyline: Skyline, channels: int) -> Int[np.ndarray, " others"]:
    """The channels that are not in the state. A PLG that has some is variance-adjusted."""
    return np.setdiff1d(np.arange(channels), observed(skyline))


def first_rows(skyline: Skyline) -> Int[np.ndarray, " k"]:
    """Where the state holds the next reading of each observed channel."""
    return np.array([skyline.index((1, channel)) for channel in observed(skyline)])


def top_rows(skyline: Skyline) -> Int[np.ndarray, " k"]:
    """The rows of G that are free parameters, in the order of the state."""
    return np.flatnonzero(~shift_matrix(skyline).any(axis=1))


def copy_rows(skyline: Skyline) -> Int[np.ndarray, " copies"]:
    """The rows of G that only copy another element, in the order of the state."""
    return np.flatnonzero(shift_matrix(skyline).any(axis=1))


def shift_matrix(skyline: Skyline) -> Float[np.ndarray, "n n"]:
    """The fixed part of G: its copy rows, with zeros in the top rows."""
    lead, channel = leads(skyline), channels_of(skyline)
    return ((lead[:, None] + 1 == lead) & (channel[:, None] == channel)).astype(float)


def selection_matrix(skyline: Skyline, channels: int) -> Float[np.ndarray, "m n"]:
    """The fixed part of J: the rows of the observed channels, with zeros for the others."""
    return ((leads(skyline) == 1) & (np.arange(channels)[:, None] == channels_of(skyline))).astype(float)


def causal_columns(skyline: Skyline) -> Bool[np.ndarray, "n n"]:
    """The entries of G that predict an observation from none later than itself."""
    return leads(skyline) <= leads(skyline)[:, None] + 1
