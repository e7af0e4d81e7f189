"""Data as the eager estimators hold it: NumPy float64, one batch axis, cut into windows of time."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jplg.core.backend import host_float64
from jplg.core.checks import ArrayInput, check_count, concrete
from jplg.inference.data import read_data
from jplg.learning.records import mostly_padding, with_one_batch
from jplg.learning.screening import constant_channel, first_dependent, refuse_copies
from jplg.models.plg.skyline import Skyline, as_skyline

USE_FLOAT64 = ", or pass the data as float64 NumPy arrays"


class Windows(NamedTuple):
    """Runs of steps: `y` is `(N, width, m)`, `u` is `(N, width, l)`, and `time` is where each begins."""

    y: np.ndarray
    u: np.ndarray
    episode: np.ndarray
    time: np.ndarray


class Episodes(NamedTuple):
    """`y` is `(K, T, m)` with NaN for what is missing, and `u` is `(K, T, l)`, where l may be zero."""

    y: np.ndarray
    u: np.ndarray

    @property
    def channels(self) -> int:
        return self.y.shape[-1]

    @property
    def inputs(self) -> int:
        return self.u.shape[-1]

    @property
    def readings(self) -> int:
        return int(np.isfinite(self.y).sum())

    @property
    def running(self) -> np.ndarray:
        """`(K, T)`: true up to each episode's last reading."""
        seen = np.isfinite(self.y).any(axis=-1)
        return np.logical_or.accumulate(seen[:, ::-1], axis=1)[:, ::-1]

    @property
    def gaps(self) -> np.ndarray:
        """`(K, T, m)`: true for a missing reading that is not padding."""
        return np.isnan(self.y) & self.running[..., None]

    def head(self, steps: int) -> "Episodes":
        return Episodes(self.y[:, :steps], self.u[:, :steps])

    def trimmed(self) -> "Episodes":
        """Without the episodes that hold no reading, or the padding that all share."""
        running = self.running
        kept = running.any(axis=1)
        return Episodes(self.y[kept], self.u[kept]).head(int(running.any(axis=0).sum()))

    def sample(self, steps: int, longest: int) -> "Episodes":
        """About `steps` steps at most, spread evenly over the data, with long records cut into pieces."""
        count, length = self.y.shape[:2]
        pieces = -(-length // longest)
        padding = [(0, 0), (0, -length % pieces), (0, 0)]
        y, u = np.pad(self.y, padding, constant_values=np.nan), np.pad(self.u, padding)
        shape = count * pieces, y.shape[1] // pieces
        cut = Episodes(y.reshape(*shape, self.channels), u.reshape(*shape, self.inputs)).trimmed()
        wanted = -(-len(cut.y) * steps // cut.running.sum())
        kept = np.linspace(0, len(cut.y) - 1, min(wanted, len(cut.y))).round().astype(int)
        return Episodes(cut.y[kept], cut.u[kept]).trimmed()

    def window_starts(self, width: int) -> tuple[np.ndarray, ...]:
        """The episode and the time of every run of `width` steps with nothing missing."""
        if width > self.y.shape[1]:
            return np.zeros(0, int), np.zeros(0, int)
        complete = np.isfinite(self.y).all(axis=-1)
        return np.nonzero(sliding_window_view(complete, width, axis=1).all(axis=-1))

    def windows(self, width: int) -> Windows:
        episode, time = self.window_starts(width)
        index = episode[:, None], time[:, None] + np.arange(width)
        return Windows(self.y[index], self.u[index], episode, time)


def flatten(array: np.ndarray) -> np.ndarray:
    """One row for each item of the first axis. Unlike `reshape(N, -1)` it accepts an empty array."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def covariance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sample covariance between the columns of two tables."""
    return (left - left.mean(axis=0)).T @ (right - right.mean(axis=0)) / len(left)


def compress(table: np.ndarray) -> np.ndarray:
    """The triangle of a QR factorisation: a short table with the same products of columns."""
    return np.asarray(np.linalg.qr(table, mode="r"))


def least_squares(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Coefficients, one row for each target. Scaling the columns keeps the rank decision free of units."""
    norms = np.linalg.norm(regressors, axis=0)
    norms = np.where(norms > 0, norms, 1.0)
    return np.linalg.lstsq(regressors / norms, targets, rcond=1e-12)[0].T / norms


# Reading data for the eager estimators, and refusing what no Gaussian model can be learned from.


def read_episodes(y: ArrayInput, u: ArrayInput | None, cut: bool = True) -> tuple[Episodes, np.dtype]:
    episodes, dtype = read_unchecked(y, u, cut)
    _check_channels(episodes, dtype)
    return _without_idle_inputs(episodes, dtype), dtype


def read_unchecked(y: Any, u: Any, cut: bool = True) -> tuple[Episodes, np.dtype]:
    """The data in float64, and the caller's precision. Long records are `cut`, if they would pad the rest."""
    if not concrete(y, u):
        raise TypeError(
            "y and u must be concrete, got traced values: this estimator chooses shapes from the data. "
            "Call it outside jit, vmap and grad; jplg.refine can be traced."
        )
    if cut and mostly_padding(y, u):
        rows = 4 * sum(map(len, y)) // len(y)
        lists = (list(map(np.asarray, series or ())) for series in (y, u))
        y, u = ([a[i : i + rows] for a in own for i in range(0, len(a), rows)] or None for own in lists)
    with host_float64():
        data = read_data(y, u, on_host=True)
    readings, inputs = with_one_batch(data.y, data.u)
    readings = np.asarray(readings, float).reshape(-1, *readings.shape[-2:])
    inputs = readings[..., :0] if u is None else np.asarray(inputs, float).reshape(*readings.shape[:2], -1)
    return Episodes(readings, inputs).trimmed(), jax.dtypes.canonicalize_dtype(data.y.dtype)


def for_each_group(labels: Any, function: Callable[..., Any], arguments: list[tuple[Any, ...]]) -> list[Any]:
    """The function's value for each, with a refusal naming the group. Without labels there is just one."""
    found = []
    for label, own in zip(labels or [None], arguments, strict=True):
        try:
            found.append(function(*own))
        except ValueError as error:
            raise (error if labels is None else ValueError(f"In the group {label!r}: {error}")) from None
    return found


def read_shape(dim: Any, skyline: Any, channels: int) -> tuple[int | None, Skyline | None]:
    """The dimension and the skyline that the caller asked for, if any."""
    dim = None if dim is None else check_count("dim", dim)
    if skyline is None:
        return dim, None
    skyline = as_skyline(skyline, channels)
    if dim not in (None, len(skyline)):
        raise ValueError(f"dim is {dim} but skyline has {len(skyline)} pairs; give only one of the two.")
    return len(skyline), skyline


def in_precision(tree: Any, dtype: np.dtype) -> Any:
    """Casts on the host, where float64 exists whatever JAX's configuration."""
    return jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf, dtype)), tree)


def resolution(table: np.ndarray, dtype: np.dtype) -> Any:
    """For each column, the size below which a deviation is rounding."""
    size = np.nanmax(np.abs(table), axis=0)
    return np.maximum(np.finfo(dtype).eps * size, 1e-7 * np.nanstd(table, axis=0))


def _check_channels(episodes: Episodes, dtype: np.dtype) -> None:
    rows = episodes.y[episodes.running]
    if len(rows) < 3:
        raise ValueError(f"y has too little data: {len(rows)} steps with a reading. Record more steps.")
    for channel, column in enumerate(rows.T):
        if np.isnan(column).all():
            raise ValueError(f"Channel {channel} of y is missing at every step. Drop that channel.")
        _check_range(f"Channel {channel} of y", column[~np.isnan(column)], dtype)
        if np.nanstd(column) <= resolution(column, dtype):
            raise constant_channel(channel, np.nanmean(column), dtype)
    refuse_copies(rows, resolution(rows, dtype))


def _check_range(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Refuse a code for missing values, and sizes whose squares the precision cannot hold."""
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    wild, limits = values[np.abs(values - middle).argmax()], np.finfo(dtype)
    if abs(wild - middle) / 1e9 > high - low > 0 and abs(wild) > 1e3 * max(abs(low), abs(high)):
        raise ValueError(
            f"{name} has the outlier {wild:.3g} among values from {low:.3g} to {high:.3g}. If it is a code "
            "for a missing value, replace it with NaN."
        )
    size = np.abs(values).max()
    if size > 1e-2 * float(limits.max) ** 0.5 or 0 < size < 1e4 * float(limits.tiny) ** 0.5:
        raise ValueError(
            f"{name} is of size {size:.3g}, and {dtype} cannot hold variances of that scale. Rescale it"
            + f"{USE_FLOAT64 * (dtype == np.float32)}."
        )


def _without_idle_inputs(episodes: Episodes, dtype: np.dtype) -> Episodes:
    """Zeroes the inputs whose effect cannot be told from an offset or from that of the other inputs."""
    rows, active = episodes.u[episodes.running], list(range(episodes.inputs))
    floor = resolution(rows, dtype)
    while active and (idle := first_dependent(rows[:, active], floor[active])) is not None:
        warnings.warn(
            f"Input {active.pop(idle)} of u excites nothing: it is constant, or a linear combination of "
            "earlier inputs. The model ignores it. Vary it independently to learn its effect.",
            stacklevel=4,
        )
    return episodes._replace(u=episodes.u * np.isin(range(episodes.inputs), active))
