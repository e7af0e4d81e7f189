"""What the inputs of a record can teach, and whether they feed through."""

import warnings

import numpy as np

from jplg.identify.autoregression import choose_lags, fill_gaps, history
from jplg.identify.episodes import Episodes, compress, flatten, least_squares
from jplg.identify.units import Units

_MANY_EPISODES = 8
_NOTICEABLE = 0.02  # Nats per reading.
_CLIFF = 100  # A fall by this factor between singular values marks the rank.
_MOST_ORDERS = 12
_EXAMINED_STEPS = 20_000


def read_feedthrough(feedthrough: bool | None, episodes: Episodes) -> bool:
    """What the user said. If nothing, and the data show feed-through, they are asked."""
    if feedthrough is None and episodes.inputs and episodes.y.shape[1] > 2:
        standard = Units.of(episodes).standardise(episodes).sample(_EXAMINED_STEPS, _EXAMINED_STEPS // 4)
        filled = fill_gaps(standard, False)
        lags = choose_lags(filled, False)[1]
        _refuse_feedthrough(filled, lags)
        if len(filled.y) >= _MANY_EPISODES:
            # What the episodes have in common tells the time, and so passes for feedback.
            y, u = (a - np.nansum(a, 0) / np.isfinite(a).sum(0).clip(1) for a in (filled.y, filled.u))
            _refuse_feedthrough(Episodes(y, u), lags)
    return bool(feedthrough and episodes.inputs)


def _refuse_feedthrough(filled: Episodes, lags: int) -> None:
    """Raise if `u[t]` tells about `y[t]` what the past does not, unless feedback explains that better."""
    windows, (m, l) = filled.windows(lags + 1), (filled.channels, filled.inputs)
    past, count = history(windows)[:, 1:], len(windows.y)
    table = np.hstack([windows.y[:, -1], windows.u[:, -1], flatten(past[..., m:]), flatten(past[..., :m])])
    y, u, past_u, past_y = np.split(compress(table - table.mean(0)), np.cumsum([m, l, lags * l]), axis=1)

    def misfit(target: np.ndarray, *known: np.ndarray) -> float:
        """Nats a step. The floor keeps an input that its past determines from counting as infinitely good."""
        rest = target - np.hstack(known) @ least_squares(np.hstack(known), target).T
        return float(np.linalg.slogdet(rest.T @ rest / count + 1e-12 * np.eye(rest.shape[1]))[1]) / 2

    gain = misfit(y, past_y, past_u) - misfit(y, past_y, past_u, u)
    gain_by_feedback = misfit(u, past_u) - misfit(u, past_u, y)
    chance = m * l * np.log(count) / max(count - table.shape[1], 1)
    if gain > _NOTICEABLE * m + chance and gain_by_feedback < gain + chance:
        raise ValueError(
            f"u[t] shows in y[t] already, by about {gain / m:.2f} nats a reading, and the data cannot tell "
            "which causes which. Pass feedthrough=True if the input acts on the reading of its own step, or "
            "feedthrough=False if it acts only later, as when a controller computed u[t] from y[t]."
        )


def warn_of_poor_inputs(episodes: Episodes, dim: int) -> None:
    """A transfer function of order n needs an input of order 2n, such as n sinusoids."""
    needed = int(np.clip(2 * -(-dim // episodes.channels), 3, _MOST_ORDERS))
    running = np.where(episodes.running[..., None], 0.0, np.nan)
    windows = Episodes(running, episodes.u).windows(needed).u
    for index in range(episodes.inputs if len(windows) > 2 * needed else 0):
        sizes = np.linalg.svd(compress(windows[..., index] - windows[..., index].mean(0)), compute_uv=False)
        cliffs = np.flatnonzero(sizes[:-1] > _CLIFF * sizes[1:])
        if len(cliffs):
            warnings.warn(
                f"Input {index} of u is too poor: it excites only {cliffs[0] + 1} directions, as a few "
                f"sinusoids do, and a model of dimension {dim} needs {needed}. It may predict such records, "
                "but its gain at other frequencies is a guess. Record steps, or a richer input.",
                stacklevel=3,
            )
