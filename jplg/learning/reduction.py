"""Replace many episodes by a few that give every linear model the same summed log-likelihood.

Under a linear model, the log-likelihood of episodes that miss the same readings is one quadratic in their
`r` numbers. Its sum therefore depends only on their count, mean and covariance, which `r + 1` made-up
episodes can match exactly. These are ordinary data, so the verbs need to know nothing about them.
"""

import numpy as np
from jaxtyping import Float


def reduce_episodes(
    y: Float[np.ndarray, "K T m"], u: Float[np.ndarray, "K T l"] | None
) -> tuple[
    Float[np.ndarray, "fewer T m"], Float[np.ndarray, "fewer T l"] | None, Float[np.ndarray, " fewer"]
]:
    """Readings, inputs and weights whose weighted log-likelihood is the sum over the episodes given."""
    count, _, channels = y.shape
    seen = ~np.isnan(y)
    record, known = y, seen
    if u is not None:
        # Inputs after the last reading affect nothing.
        acting = np.logical_or.accumulate(seen.any(-1)[:, ::-1], axis=1)[:, ::-1]
        record = np.concatenate([y, u], -1)
        known = np.concatenate([seen, np.broadcast_to(acting[..., None], u.shape)], -1)

    untouched = np.ones(count, bool)
    parts, weights = [], []
    for members in _groups(seen.reshape(count, -1)):
        pattern = known[members[0]]
        if len(members) > pattern.sum() + 1:
            rows = _matching_rows(record[members][:, pattern])
            part = np.repeat(record[members[:1]], len(rows), axis=0)
            part[:, pattern] = rows
            parts.append(part)
            weights.append(np.full(len(rows), len(members) / len(rows)))
            untouched[members] = False
    record = np.concatenate([record[untouched], *parts])
    weight = np.concatenate([np.ones(untouched.sum()), *weights]).astype(y.dtype)
    return record[..., :channels], None if u is None else record[..., channels:].astype(u.dtype), weight


def _groups(patterns: np.ndarray) -> list[list[int]]:
    """The indices of equal rows."""
    groups: dict[bytes, list[int]] = {}
    for index, pattern in enumerate(np.packbits(patterns, axis=1)):
        groups.setdefault(pattern.tobytes(), []).append(index)
    return list(groups.values())


def _matching_rows(rows: np.ndarray) -> np.ndarray:
    """One more row than there are columns, with the same mean and covariance."""
    count, size = rows.shape
    mean = rows.mean(0, dtype=np.float64)
    root = np.linalg.qr(rows - mean, mode="r") * np.sqrt((size + 1) / count)
    # The reflection that takes the first axis to the diagonal makes the rows of [0; root] sum to zero.
    share = root.sum(0) / np.sqrt(size + 1)
    return mean + np.vstack([share, root - share / max(np.sqrt(size + 1) - 1, np.finfo(float).tiny)])
