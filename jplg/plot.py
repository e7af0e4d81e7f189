"""Pictures of forecasts, predictions, residuals, responses and skylines. They need `jplg[plot]`.

Each function draws on `ax` if it is given, or else on a new figure, and returns the axes.
"""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jplg.core.checks import ArrayInput, as_numpy, check_count
from jplg.diagnostics import responses
from jplg.diagnostics.predictions import Prediction
from jplg.diagnostics.residuals import Residuals
from jplg.extras import require
from jplg.identify.structural.components import Component
from jplg.inference.results import Forecast
from jplg.learning.result import Refined
from jplg.learning.uncertainty import normal_quantile
from jplg.models.plg import PLG
from jplg.models.plg.skyline import SkylineInput, as_skyline
from jplg.models.state_space import LinearModel

__all__ = [
    "components",
    "forecast",
    "frequency_response",
    "history",
    "impulse_response",
    "poles",
    "prediction",
    "residuals",
    "skyline",
    "step_response",
]

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:  # Matplotlib is optional, and slow to import.
    Axes = object

Panels = Axes | Sequence[Axes] | np.ndarray
Names = Iterable[object] | None
Bands = dict[float, Sequence[np.ndarray]]  # The lower and upper limits, by probability.
Index = int | tuple[int, ...] | None
_AS_TEXT = {"parse_math": False, "usetex": False}  # A name may hold dollar signs.


def forecast(
    result: Forecast,
    y: ArrayInput | None = None,
    *,
    index: Index = None,
    levels: Sequence[float] = (0.5, 0.95),
    times: ArrayInput | None = None,
    names: Names = None,
    held_out: ArrayInput | None = None,
    recent: int | None = None,
    ax: Panels | None = None,
) -> Panels:
    """A forecast with its bands, after the readings that led to it: one panel for each channel.

    Args:
        result: From `jplg.forecast`.
        y: The readings that the forecast followed.
        index: Which trajectory of a batch to draw.
        levels: The probabilities of the bands.
        times: The times of the readings and then of the forecast, which otherwise continue at the readings'
            average spacing; or a batch's `times`. By default, steps from 0.
        names: The channels' names.
        held_out: The readings that came next, in the form of `y`, to draw over the forecast.
        recent: How many steps of the past to show. By default four times the forecast's, and at least 40.
        ax: One axes for each channel.

    Returns:
        The axes: one, or an array with one for each channel.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> jplg.plot.forecast(jplg.forecast(level, [2.0], steps=2), [2.0], names="depth").get_ylabel()
        'depth'
    """
    mean, deviation = _moments(result, index)
    past = np.empty((0, mean.shape[1])) if y is None else _record(y, index, mean.shape[1])
    times = _own_times(times, index)
    if times is not None and len(times) == len(past) > 1:
        times = _times(times, len(past))
        spacing = (times[-1] - times[0]) / (len(times) - 1)
        times = np.concatenate([times, [times[-1] + spacing * (step + 1) for step in range(len(mean))]])
    times = _times(times, len(past) + len(mean))
    axes = _channel_axes(ax, mean.shape[1], names)
    times = _placed(times, axes)
    later = past[:0] if held_out is None else _record(held_out, index, mean.shape[1])[: len(mean)]
    for channel, panel in enumerate(axes):
        bands = _limits(mean[:, channel], deviation[:, channel], levels)
        _forecast(panel, times, past[:, channel], mean[:, channel], bands, later[:, channel], recent)
    axes[0].legend(fontsize="small")
    return _returned(axes)


def titled_forecast(title: str, name: object, ax: Any, times: Any, *drawn: Any) -> Axes:
    """One panel, for `Fleet.plot`. The last arguments are those of `_forecast`."""
    (panel,) = axes = _channel_axes(_axes(ax, 1, size=(8, 4)), 1, [name])
    _forecast(panel, _placed(_times(times, len(times)), axes), *drawn)
    panel.set_title(title, **_AS_TEXT)
    panel.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=5, frameon=False)
    return panel


def prediction(
    result: Prediction,
    y: ArrayInput,
    *,
    index: Index = None,
    levels: Sequence[float] = (0.95,),
    times: ArrayInput | None = None,
    names: Names = None,
    ax: Panels | None = None,
) -> Panels:
    """A model's account of a record, over the readings: one panel for each channel.

    Args:
        result: From `predict_ahead` or `simulate`.
        y: The readings, `(..., T, m)` or a ragged list.
        index: Which trajectory of a batch to draw.
        levels: The probabilities of the bands.
        times: The time of each step, or a batch's `times`. By default, steps from 0.
        names: The channels' names.
        ax: One axes for each channel.

    Returns:
        The axes: one, or an array with one for each channel.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> y = [2.0, 4.0, 3.0]
        >>> len(jplg.plot.prediction(jplg.predict_ahead(level, y, steps=2), y).lines)
        2
    """
    mean, deviation = _moments(result, index)
    readings, fit = _record(y, index, mean.shape[1]), _pick(result.fit, index, 1)
    steps = min(len(readings), len(mean))
    times = _times(_own_times(times, index), steps)
    axes = _channel_axes(ax, mean.shape[1], names)
    times = _placed(times, axes)
    for channel, panel in enumerate(axes):
        panel.plot(times, readings[:steps, channel], ".", color="0.2", ms=3, label="readings")
        panel.plot(times, mean[:steps, channel], alpha=0)
        limits = panel.get_ylim()  # A vague start's band would flatten the rest.
        panel.lines[-1].remove()
        label = f"model, fit {fit[channel]:.1f}%"
        _band(panel, times, mean[:steps, channel], deviation[:steps, channel], levels, label)
        panel.set_ylim(limits)
        panel.legend(fontsize="small")
    return _returned(axes)


def components(
    parts: Mapping[str, Component],
    y: ArrayInput | None = None,
    *,
    index: Index = None,
    channel: int = 0,
    levels: Sequence[float] = (0.95,),
    times: ArrayInput | None = None,
    ax: Panels | None = None,
) -> Panels:
    """The parts of a structural model with their bands: one panel for each.

    Args:
        parts: From `jplg.components`.
        y: The readings, `(..., T, m)` or a ragged list, to draw behind the first part.
        index: Which series of a batch to draw.
        channel: Which channel to draw.
        levels: The probabilities of the bands.
        times: The time of each step, or a batch's `times`. By default, steps from 0.
        ax: One axes for each part.

    Returns:
        The axes.

    Example:
        >>> nile = jplg.datasets.nile().y
        >>> parts = jplg.components(jplg.fit(nile, structure=jplg.structural.Level()), nile)
        >>> len(jplg.plot.components(parts, nile))
        2
    """
    if not (isinstance(parts, Mapping) and parts):
        raise TypeError(f"parts must come from jplg.components; got {type(parts).__name__}.")
    moments = [_moments(part, index) for part in parts.values()]
    (steps, channels), lengths = moments[0][0].shape, next(iter(parts.values())).lengths
    if channel not in range(channels):
        raise ValueError(f"channel must be from 0 to {channels - 1}; got {channel!r}.")
    steps = steps if lengths is None else int(_pick(lengths, index, 0))
    times, axes = _times(_own_times(times, index), steps), _channel_axes(ax, len(parts), list(parts))
    times = _placed(times, axes)
    if y is not None:
        readings = _record(y, index, channels)[:steps, channel]
        axes[0].plot(times[: len(readings)], readings, ".", color="0.2", ms=2, label="readings")
    for panel, (mean, deviation) in zip(axes, moments, strict=True):
        _band(panel, times, mean[:steps, channel], deviation[:steps, channel], levels, "estimate")
    axes[0].legend(fontsize="small")
    return _returned(axes)


def residuals(result: Residuals, *, names: Names = None, ax: Panels | None = None) -> Panels:
    """Autocorrelations from `check_residuals`, with the band of white noise: one panel for each channel.

    Args:
        result: From `check_residuals`.
        names: The channels' names.
        ax: One axes for each channel.

    Returns:
        The axes: one, or an array with one for each channel.

    Example:
        >>> river = jplg.LDS(A=1, H=1, Q=1469, R=15099, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> jplg.plot.residuals(jplg.check_residuals(river, jplg.datasets.nile().y)).get_ylabel()
        'channel 0'
    """
    correlation = np.asarray(result.autocorrelation)
    lags = np.arange(1, len(correlation) + 1)
    axes = _channel_axes(ax, correlation.shape[1], names)
    for channel, panel in enumerate(axes):
        bound = normal_quantile(result.level) / np.sqrt(max(int(result.count[channel]), 1))
        panel.axhspan(-bound, bound, color="0.9")
        panel.stem(lags, correlation[:, channel], basefmt="k-")
        summary = f"{result.coverage[channel]:.1%} inside the {result.level:.0%} interval"
        panel.set_title(f"whiteness p = {result.p_value[channel]:.2g}; {summary}", fontsize="medium")
        panel.locator_params(axis="x", integer=True)
    axes[-1].set_xlabel("lag of the residuals' autocorrelation")
    return _returned(axes)


def poles(model: LinearModel, *, ax: Panels | None = None) -> Axes:
    """The poles of a linear model, or of a batch of them, and the unit circle.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        ax: The axes to draw on.

    Returns:
        The axes.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> jplg.plot.poles(lag).get_xlabel()
        'real part'
    """
    values = np.asarray(responses.poles(model)).ravel()
    (panel,) = _axes(ax, 1, size=(4, 4))
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    panel.plot(circle.real, circle.imag, color="0.7", lw=1)
    panel.plot(values.real, values.imag, "x")
    panel.set(xlabel="real part", ylabel="imaginary part", aspect="equal")
    return panel


def impulse_response(
    model: LinearModel, steps: int = 50, *, names: Names = None, ax: Panels | None = None
) -> Panels:
    """The response to a unit pulse: one panel for each channel, and one line for each input.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        steps: How many steps to draw.
        names: The channels' names.
        ax: One axes for each channel.

    Returns:
        The axes: one, or an array with one for each channel.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> jplg.plot.impulse_response(lag, 3).get_xlabel()
        'steps after the pulse'
    """
    return _response(responses.impulse_response(model, steps), "steps after the pulse", names, ax)


def step_response(
    model: LinearModel, steps: int = 50, *, names: Names = None, ax: Panels | None = None
) -> Panels:
    """The response to a unit step: one panel for each channel, and one line for each input.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        steps: How many steps to draw.
        names: The channels' names.
        ax: One axes for each channel.

    Returns:
        The axes: one, or an array with one for each channel.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> jplg.plot.step_response(lag, 3).get_xlabel()
        'steps after the change'
    """
    return _response(responses.step_response(model, steps), "steps after the change", names, ax)


def frequency_response(
    model: LinearModel, frequencies: ArrayInput | None = None, *, ax: Panels | None = None
) -> Panels:
    """A Bode plot on two axes, gain and phase. Frequencies are in radians per step.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        frequencies: `(k,)`. By default, 400 from 0.001 to π.
        ax: Two axes.

    Returns:
        The two axes.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> gain, phase = jplg.plot.frequency_response(lag)
        >>> gain.get_yscale()
        'log'
    """
    frequencies = (
        np.geomspace(1e-3, np.pi, 400) if frequencies is None else as_numpy("frequencies", frequencies)
    )
    response = _single(responses.frequency_response(model, frequencies))
    gain, phase = axes = _axes(ax, 2)
    for channel, source in np.ndindex(response.shape[1:]):
        values = response[:, channel, source]
        gain.loglog(frequencies, np.abs(values), label=f"input {source} to channel {channel}")
        phase.semilogx(frequencies, np.degrees(np.unwrap(np.angle(values))))
    gain.set_ylabel("gain")
    gain.legend(fontsize="small")
    phase.set(xlabel="radians per step", ylabel="phase in degrees")
    return axes


def skyline(model: PLG | SkylineInput, *, names: Names = None, ax: Panels | None = None) -> Axes:
    """Which coming observations make up the state of a PLG, numbered in its order.

    Args:
        model: A `PLG`, or a sequence of `(lead, channel)` pairs.
        names: The channels' names.
        ax: The axes to draw on.

    Returns:
        The axes.

    Example:
        >>> len(jplg.plot.skyline([(1, 0), (1, 1), (2, 0)]).patches)
        3
    """
    if not (hasattr(model, "skyline") or isinstance(model, Sequence)):
        raise TypeError(f"model must be a PLG or a skyline; got {type(model).__name__}. Use PLG.from_lds.")
    leads, channels = np.transpose(as_skyline(getattr(model, "skyline", model)))
    count = model.J.shape[-2] if hasattr(model, "J") else int(channels.max()) + 1
    labels = _labels(names, count)
    (panel,) = _axes(ax, 1, size=(4, 3))
    panel.bar(channels, 1, width=1, bottom=leads - 0.5, color="C0", edgecolor="white")
    for position, (lead, channel) in enumerate(zip(leads, channels, strict=True)):
        panel.text(channel, lead, position, color="white", ha="center", va="center")
    panel.set_xticks(range(count), labels, **_AS_TEXT)
    panel.set(yticks=range(1, leads.max() + 1), ylabel="steps ahead", xlim=(-0.6, count - 0.4))
    return panel


def history(result: Refined, *, ax: Panels | None = None) -> Axes:
    """How far the log-likelihood of a fit was below its final value, step by step.

    Args:
        result: From `fit`, `refine`, `em` or `maximize_likelihood`.
        ax: The axes to draw on.

    Returns:
        The axes.

    Example:
        >>> nile = jplg.datasets.nile().y
        >>> result = jplg.fit(nile, structure=jplg.structural.Level())
        >>> jplg.plot.history(result).get_ylabel()
        'nats below the best'
    """
    values = _pick(result.history, None, 1)
    (panel,) = _axes(ax, 1)
    panel.plot(values.max() - values)
    panel.set_yscale("symlog", linthresh=1e-2)
    panel.set(xlabel="step", ylabel="nats below the best")
    return panel


def _axes(ax: Any, count: int, size: tuple[int, int] | None = None) -> np.ndarray:
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(count, sharex=True, figsize=size or (7, 1 + 1.8 * count), layout="constrained")[
            1
        ]
    axes = np.ravel(ax)
    if len(axes) != count:
        raise ValueError(f"ax must hold {count} axes, one for each panel; got {len(axes)}.")
    return axes


def _channel_axes(ax: Any, count: int, names: Names) -> np.ndarray:
    labels = _labels(names, count)
    axes = _axes(ax, count)
    for panel, label in zip(axes, labels, strict=True):
        panel.set_ylabel(label, **_AS_TEXT)
    return axes


def _labels(names: Names, count: int) -> list[str]:
    if names is None:
        return [f"channel {channel}" for channel in range(count)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"names must hold {count} names, one for each channel; got {len(names)}.")
    return [str(name) for name in names]


def _returned(axes: np.ndarray) -> Any:
    return axes[0] if len(axes) == 1 else axes


def _pick(array: Any, index: Any, core: int) -> np.ndarray:
    array = np.asarray(array)
    picked = array if index is None or array.ndim == core else array[index]
    if picked.ndim != core:
        raise ValueError(
            f"The result has batch axes {array.shape[:-core]}; choose one trajectory with index=."
        )
    return picked


def _single(response: Any) -> np.ndarray:
    if response.ndim != 3:
        raise ValueError(f"model must be a single model; it has batch axes {response.shape[:-3]}.")
    return np.asarray(response)


def _moments(result: Any, index: Any) -> tuple[np.ndarray, np.ndarray]:
    mean = _pick(result.mean, index, 2)
    if result.cov is None:
        return mean, np.full_like(mean, np.nan)
    if result.cov.shape[-2] != mean.shape[-1]:
        raise ValueError(
            "result has quaternions, whose covariance is that of rotation vectors. Plot its mean yourself."
        )
    return mean, np.sqrt(np.diagonal(_pick(result.cov, index, 3), axis1=1, axis2=2))


def _record(y: ArrayInput, index: Any, channels: int) -> np.ndarray:
    ragged = isinstance(y, list | tuple) and np.ndim(y[0]) == 2 and index is not None
    record = as_numpy("y", y[index] if ragged else y)
    record = _pick(record[:, None] if record.ndim == 1 else record, index, 2)
    if record.shape[1] != channels:
        raise ValueError(f"y has shape {record.shape}, but the result has {channels} channels.")
    return record


def _own_times(times: Any, index: Any) -> Any:
    """One trajectory's times, from a list that has them for each."""
    if not (isinstance(times, list | tuple) and times and np.ndim(times[0]) == 1):
        return times
    if index is None and len(times) > 1:
        raise ValueError(f"times has {len(times)} series; choose one with index=.")
    return times[0 if len(times) == 1 else index]


def _times(times: Any, count: int) -> np.ndarray:
    if times is not None and len(times) != count:
        raise ValueError(f"times must hold {count} times, one for each step drawn; got {len(times)}.")
    if times is None:
        return np.arange(count)
    # Matplotlib cannot place pandas' periods.
    return np.asarray(times.to_timestamp() if type(times).__name__ == "PeriodIndex" else times)


def _placed(times: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The times as they are drawn. Durations become numbers of a unit, and dates get short labels."""
    if times.dtype.kind == "O" and isinstance(times[0], datetime.timedelta):
        times = times.astype("m8[us]")
    if times.dtype.kind == "m":
        lengths: dict[str, Any] = {
            "days": "D",
            "hours": "h",
            "minutes": "m",
            "seconds": "s",
            "milliseconds": "ms",
        }
        counts = {name: times / np.timedelta64(1, unit) for name, unit in lengths.items()}
        name = next((name for name, count in counts.items() if np.ptp(count) >= 3), "milliseconds")
        axes[-1].set_xlabel(name)
        return counts[name]
    if times.dtype.kind == "M" or isinstance(times[0], datetime.date):
        dates, zone = require("matplotlib.dates", "plot"), getattr(times[0], "tzinfo", None)
        for panel in axes:
            panel.xaxis.set_major_locator(locator := dates.AutoDateLocator(zone))
            panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))
    return times


def _forecast(
    panel: Any, times: Any, past: Any, mean: Any, bands: Bands, later: Any, recent: int | None
) -> None:
    """`times` run through the past and the forecast. Earlier readings are drawn too, outside the view."""
    recent = max(4 * len(mean), 40) if recent is None else check_count("recent", recent)
    shown, ahead = max(len(past) - recent, 0), times[len(past) :]
    if len(past):
        (line,) = panel.plot(
            times[shown : len(past)], past[shown:], ".-", color="0.2", lw=0.8, ms=3, label="readings"
        )
    _shaded(panel, ahead, mean, bands, "forecast")
    if len(later):
        panel.plot(ahead[: len(later)], later, "o", color="C1", ms=3.5, label="held out")
    if shown:
        panel.set(xlim=(times[shown], panel.get_xlim()[1]), ylim=panel.get_ylim())
        line.set_data(times[: len(past)], past)


def _limits(mean: Any, deviation: Any, levels: Sequence[float]) -> Bands:
    finite = np.where(np.isfinite(deviation), deviation, np.nan)
    widths = {level: normal_quantile(level) * finite for level in levels if np.isfinite(finite).any()}
    return {level: (mean - width, mean + width) for level, width in widths.items()}


def _band(panel: Any, times: Any, mean: Any, deviation: Any, levels: Sequence[float], label: str) -> None:
    _shaded(panel, times, mean, _limits(mean, deviation, levels), label)


def _shaded(panel: Any, times: Any, mean: Any, bands: Bands, label: str) -> None:
    """Each band is lighter than the one inside it, in the legend too."""
    single = len(times) == 1  # A line of one point would not show, nor a band without an edge.
    panel.plot(times, mean, color="C0", marker="o" if single else None, label=label)
    for level, (lower, upper) in bands.items():
        alpha = 0.18 * (1 + sum(other > level for other in bands) * 2 / len(bands))
        panel.fill_between(times, lower, upper, color="C0", alpha=alpha, lw=6 * single, label=f"{level:.0%}")


def _response(response: Any, caption: str, names: Names, ax: Any) -> Any:
    response = _single(response)
    axes = _channel_axes(ax, response.shape[1], names)
    for channel, panel in enumerate(axes):
        for source in range(response.shape[2]):
            panel.plot(response[:, channel, source], ".-", label=f"input {source}")
    axes[0].legend(fontsize="small")
    axes[-1].set_xlabel(caption)
    return _returned(axes)
