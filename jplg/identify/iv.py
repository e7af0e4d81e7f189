"""Estimates that use the past as an instrument, and so need neither many episodes nor moving means."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np

from jplg.core.checks import ArrayInput
from jplg.core.precision import public_builder
from jplg.identify.autoregression import autoregression, choose_lags, fill_gaps
from jplg.identify.episodes import Episodes, covariance, flatten, in_precision, read_episodes, read_shape
from jplg.identify.excitation import read_feedthrough
from jplg.identify.kalman_numpy import shrunk_start
from jplg.identify.regression import Projection, Projector, estimate, grow_skyline, project, skylines_of
from jplg.identify.repair import best_repair
from jplg.identify.units import Units
from jplg.models.plg import PLG
from jplg.models.plg.skyline import Skyline, SkylineInput, longest_lead

# With fewer episodes the means at each step are mostly noise, and as instruments they bias the estimate.
_EPISODES_FOR_MEANS = 30


class Order(NamedTuple):
    """The size of a PLG's state, and the `(lead, channel)` pairs that make it up.

    Attributes:
        dim: The number of states.
        skyline: Their pairs, as `fit`, `iv` and `ce` take them.

    Example:
        >>> jplg.choose_order(jplg.datasets.nile().y).dim
        1
    """

    dim: int
    skyline: Skyline


@public_builder
def iv(
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    dim: int | None = None,
    skyline: SkylineInput | None = None,
    feedthrough: bool | None = None,
) -> PLG:
    """Estimates a PLG by instrumental variables, from one long series or from many episodes.

    It is CE's regression with recent readings and actions as further instruments. It does not iterate, and
    is consistent if the actions do not depend on the readings. For data recorded under feedback use `fit`.

    Args:
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Actions, likewise.
        dim: The dimension. Without it or a skyline, `choose_order` decides.
        skyline: `(lead, channel)` pairs, in place of `dim`.
        feedthrough: Whether `u[t]` may show in `y[t]` already, as for `fit`.

    Returns:
        A valid PLG in the precision of `y`. A warning says if it had to be repaired.

    Example:
        >>> import jax, jplg
        >>> truth = jplg.LDS(A=0.8, H=1, Q=1, R=0.5, initial_mean=0, initial_cov=3)
        >>> y = jplg.sample(truth, jax.random.key(0), 5000).observations
        >>> print(f"{jplg.iv(y).G[0, 0]:.1f}")
        0.8
    """
    episodes, dtype = read_episodes(y, u)
    dim, skyline = read_shape(dim, skyline, episodes.channels)
    D, delayed = without_feedthrough(episodes, feedthrough)
    if dim is None:
        skylines = [grow_skyline(_on_past(delayed), episodes.channels, None)]
    else:
        skylines = [skyline] if skyline else skylines_of(dim, _on_past(delayed), episodes.channels)
    skylines[1:] = [other for other in skylines[1:] if _project(delayed, longest_lead(other) + 1) is not None]
    repairs = (best_repair(estimate_by_past(delayed, own) | {"D": D}, episodes) for own in skylines)
    model = (repair := max(repairs, key=lambda repair: repair.score)).model()
    if message := repair.notice("The"):
        warnings.warn(message, stacklevel=2)
    return in_precision(model, dtype)


@public_builder
def choose_order(y: ArrayInput, u: ArrayInput | None = None, *, feedthrough: bool | None = None) -> Order:
    """Chooses a PLG's dimension and skyline by rank tests, without fitting a model.

    A coming observation joins the state if the past predicts something in it that the state so far does
    not. The test errs towards too few states, and assumes that the actions do not depend on the readings.
    `fit` compares likelihoods instead.

    Args:
        y: Readings: `(..., T, m)`, `(T,)` for one channel, or a list of `(T_i, m)`. NaN is a missing reading.
        u: Inputs, in the same form.
        feedthrough: Whether `u[t]` may show in `y[t]` already, as for `fit`.

    Returns:
        An `Order`.

    Example:
        >>> import jax, jplg
        >>> truth = jplg.LDS(A=0.8, H=1, Q=1, R=0.5, initial_mean=0, initial_cov=3)
        >>> jplg.choose_order(jplg.sample(truth, jax.random.key(0), 5000).observations)
        Order(dim=1, skyline=((1, 0),))
    """
    _, episodes = without_feedthrough(read_episodes(y, u)[0], feedthrough)
    if _project(episodes, 1) is None:
        raise _too_little(episodes, 1)
    skyline = grow_skyline(_on_past(episodes), episodes.channels, None)
    return Order(len(skyline), skyline)


def estimate_by_past(episodes: Episodes, skyline: Skyline) -> dict[str, Any]:
    """The arguments for `PLG`, which may be invalid."""
    width = longest_lead(skyline) + 1
    projection = _project(episodes, width, 2 * width, by_time=len(episodes.y) >= _EPISODES_FOR_MEANS)
    if projection is None:
        raise _too_little(episodes, width)
    arguments, states = estimate(projection, skyline)
    broad = states.mean(axis=0), covariance(states, states)
    mu0, Sigma0 = shrunk_start(states[projection.windows.time == 0], np.zeros_like(broad[1]), broad)
    return arguments | {"mu0": mu0, "Sigma0": Sigma0}


def _on_past(episodes: Episodes) -> Projector:
    return functools.cache(lambda lead: _project(episodes, lead))


def _project(
    episodes: Episodes, width: int, lags: int | None = None, by_time: bool = False
) -> Projection | None:
    """Projects windows on their own actions and on the steps before them. None if the data are too few."""
    windows, lags = episodes.windows(width), lags or width + 4
    if len(windows.y) < _windows_needed(episodes, width) or not windows.time.any():
        return None
    steps = np.concatenate([episodes.y, episodes.u], axis=-1)
    # What is missing, or lies before the start, counts as average: a weaker instrument, but a valid one.
    steps = np.nan_to_num(steps - np.nanmean(steps[episodes.running], axis=0))
    steps = np.pad(steps, [(0, 0), (lags, 0), (0, 0)])
    past = steps[windows.episode[:, None], windows.time[:, None] + np.arange(lags)]
    instruments = np.hstack([flatten(past), flatten(windows.u[:, :-1])])
    return project(windows, by_time=by_time, instruments=instruments)


def _windows_needed(episodes: Episodes, width: int) -> int:
    return 3 * (width + 2) * (episodes.channels + episodes.inputs)


def _too_little(episodes: Episodes, width: int) -> ValueError:
    return ValueError(
        f"y has too little data: this order needs {_windows_needed(episodes, width)} runs of {width} steps "
        f"without a gap, some after the start, and there are {len(episodes.window_starts(width)[0])}. "
        "Record more steps, lower dim, or use jplg.fit, which takes any gaps."
    )


def without_feedthrough(episodes: Episodes, feedthrough: bool | None) -> tuple[np.ndarray | None, Episodes]:
    """D from a long autoregression, and the readings with its effect removed."""
    if not (feedthrough := read_feedthrough(feedthrough, episodes)):
        return None, episodes
    if _project(episodes, 2) is None:
        raise _too_little(episodes, 2)
    units = Units.of(episodes)
    filled = fill_gaps(units.standardise(episodes), feedthrough)
    D = autoregression(filled, choose_lags(filled, feedthrough)[1], feedthrough).D
    D = units.y_scale[:, None] * D / units.u_scale
    return D, episodes._replace(y=episodes.y - episodes.u @ D.T)
