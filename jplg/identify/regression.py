"""The paper's parameters by two-stage least squares, for any instruments.

Each top row of `Z[t+1] = G Z[t] + sum_i Gamma_i u[t+i] + eta` is a regression whose noise covaries with
its regressors. Both sides are first projected on instruments, which that noise does not reach. CE's
instruments are the time steps themselves: it regresses means on means.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jplg.identify.episodes import Windows, covariance, flatten, least_squares
from jplg.models.plg import skyline as sky
from jplg.models.plg.skyline import Skyline, from_heights


class Projection(NamedTuple):
    """Windows as a table, readings then inputs, and the part of that table which instruments explain.

    `table` has had `mean` removed. `explained` has a row for each of an orthonormal set of instruments.
    """

    windows: Windows
    table: np.ndarray
    mean: np.ndarray
    explained: np.ndarray

    def readings(self, pairs: Sequence[tuple[int, int]]) -> list[int]:
        """The columns of these (lead, channel) pairs."""
        return [(lead - 1) * self.windows.y.shape[-1] + channel for lead, channel in pairs]

    def actions(self, steps: int) -> list[int]:
        """The columns of the first so many actions."""
        first = self.windows.y[0].size
        return list(range(first, first + steps * self.windows.u.shape[-1]))

    def regress(self, target: int | np.integer, columns: list[int]) -> tuple[np.ndarray, float]:
        """The coefficients and the intercept."""
        slopes = least_squares(self.explained[:, columns], self.explained[:, target])
        return slopes, self.mean[target] - slopes @ self.mean[columns]


def project(
    windows: Windows, *, by_time: bool, instruments: np.ndarray | None = None, intercept: bool = True
) -> Projection:
    """Projects on a dummy for each time step if `by_time`, and on further `(N, q)` instruments."""
    table = np.hstack([flatten(windows.y), flatten(windows.u)])
    mean = table.mean(axis=0) * intercept
    table = table - mean
    _, group, counts = np.unique(windows.time * by_time, return_inverse=True, return_counts=True)

    def group_means(columns: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(group, column) / counts for column in columns.T], axis=1)

    # Both sides of a row average the same episodes, and a step that more episodes reach weighs more.
    explained = group_means(table) * np.sqrt(counts)[:, None]
    if instruments is not None:
        instruments = instruments - group_means(instruments)[group]
        explained = np.vstack([explained, whitener(instruments).T @ (instruments.T @ table)])
    return Projection(windows, table, mean, explained)


def whitener(table: np.ndarray) -> np.ndarray:
    """A matrix that turns the table's columns into an orthonormal basis of their span."""
    norms = np.linalg.norm(table, axis=0)
    norms = np.where(norms > 0, norms, 1.0)
    values, vectors = np.linalg.eigh(table.T @ table / np.outer(norms, norms))
    kept = values > 1e-13 * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept]) / norms[:, None]


def estimate(projection: Projection, skyline: Skyline) -> tuple[dict[str, Any], np.ndarray]:
    """The arguments of `PLG` but for the start, and each window's Z with its later actions taken out."""
    G, Gamma, offset = _trend(projection, skyline)
    windows, lead, channel = projection.windows, sky.leads(skyline), sky.channels_of(skyline)
    state, next_state = windows.y[:, lead - 1, channel], windows.y[:, lead, channel]
    noise = next_state - state @ G.T - np.einsum("inl,kil->kn", Gamma, windows.u[:, :-1], optimize=True)
    noise[:, sky.copy_rows(skyline)] = 0
    # `effect` is what the action i steps ahead adds to Z. At i = 0 that is L.
    effect = np.zeros_like(Gamma[0])
    for i in reversed(range(len(Gamma))):
        state = state - windows.u[:, i] @ effect.T
        effect = Gamma[i] + G @ effect
    arguments = {
        "skyline": skyline,
        "G": G,
        "L": effect if effect.size else None,
        "state_offset": offset,
        "Sigma_eta": covariance(noise, noise),
        "C_eta": covariance(state, noise),
    }
    return arguments | _next_observation(projection, skyline), state


def _trend(projection: Projection, skyline: Skyline) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """G, the Gammas and the state's offset. A row uses nothing later than the reading that it predicts."""
    n, l = len(skyline), projection.windows.u.shape[-1]
    G, Gamma, offset = sky.shift_matrix(skyline), np.zeros((sky.longest_lead(skyline), n, l)), np.zeros(n)
    for row in sky.top_rows(skyline):
        lead, channel = skyline[row]
        causal = np.flatnonzero(sky.causal_columns(skyline)[row])
        columns = projection.readings([skyline[i] for i in causal]) + projection.actions(lead)
        slopes, offset[row] = projection.regress(projection.readings([(lead + 1, channel)])[0], columns)
        G[row, causal], Gamma[:lead, row] = slopes[: len(causal)], slopes[len(causal) :].reshape(lead, l)
    return G, Gamma, offset


def _next_observation(projection: Projection, skyline: Skyline) -> dict[str, np.ndarray]:
    """J, and for channels outside the skyline their offsets and the variance adjustment."""
    y = projection.windows.y[:, 0]
    m, inside, first = y.shape[1], sky.observed(skyline), sky.first_rows(skyline)
    J, offset = sky.selection_matrix(skyline, m), np.zeros(m)
    if len(inside) == m:
        return {"J": J}
    for channel in sky.unobserved(skyline, m):
        J[channel, first], offset[channel] = projection.regress(channel, list(map(int, inside)))
    implied = y[:, inside] @ J[:, first].T
    adjustment = covariance(y, y) - covariance(implied, implied)
    adjustment[np.ix_(inside, inside)] = 0
    return {"J": J, "observation_offset": offset, "Sigma_adj": adjustment}


def evidence(projection: Projection, kept: Sequence[tuple[int, int]], pair: tuple[int, int]) -> float:
    """Sargan's statistic for `pair` being, in expectation, more than a combination of the `kept` pairs.

    It is divided by its degrees of freedom and by half the log of the sample size, so 1 is the bar.
    """
    (target,), columns = projection.readings([pair]), projection.readings(kept)
    columns += projection.actions(pair[0] - 1)
    weights = np.zeros(projection.table.shape[1])
    weights[target], weights[columns] = 1, -projection.regress(target, columns)[0]
    count, freedom = len(projection.table), len(projection.explained) - 1 - len(columns)
    explained, total = (np.sum((part @ weights) ** 2) for part in (projection.explained, projection.table))
    if freedom < 1 or total == 0:
        return 0.0
    return float(count * explained / total / (freedom * np.log(count) / 2))


# Choosing a skyline: lead by lead, keep the observations that say something new about the future.

Projector = Callable[[int], Projection | None]
"""The projection for a lead, or None if the data do not reach that far."""


def grow_skyline(
    project: Projector, channels: int, dim: int | None, bar: float = 1.0, known: dict | None = None
) -> Skyline:
    """Stacks the channels, the most informative first. One that fails the bar rises no further.

    If every stack stops short of `dim`, the lowest of them are raised until they reach it. `known` keeps the
    evidence for another call on the same data.
    """
    kept: list[tuple[int, int]] = []
    rising, lead, known = list(range(channels)), 1, {} if known is None else known
    while rising and len(kept) != dim and (projection := project(lead)) is not None:
        waiting, rising = rising, []
        while waiting and len(kept) != dim:
            if (key := (lead, *kept, *waiting)) not in known:
                known[key] = [evidence(projection, kept, (lead, channel)) for channel in waiting]
            if max(scores := known[key]) <= bar and kept:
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
    known: dict = {}
    return list(dict.fromkeys(grow_skyline(project, channels, dim, bar, known) for bar in (-np.inf, 1.0)))
