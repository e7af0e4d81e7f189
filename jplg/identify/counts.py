"""`fit(dim=, density=)`: a subspace estimate from rough signals, refined by Laplace's method."""

from typing import Any

import numpy as np

from jplg.core.backend import host_float64
from jplg.core.checks import ArrayInput, check_count
from jplg.core.pytrees import replaced
from jplg.identify.autoregression import autoregression, fill_gaps, most_lags
from jplg.identify.episodes import Episodes, in_precision, read_unchecked
from jplg.identify.subspace import compressor
from jplg.identify.units import Units
from jplg.learning.refine import refine
from jplg.learning.result import Refined
from jplg.models.densities import Density
from jplg.models.lds import LDS
from jplg.models.with_density import DensityModel, check_density, of_linear, with_density

_SEARCHED_STEPS = 20_000
_TOLERANCE = 1e-6  # Nats a reading.


def fit_counts(
    y: ArrayInput,
    u: ArrayInput | None,
    dim: Any,
    feedthrough: bool,
    density: Any,
    groups: ArrayInput | None,
    earlier: Refined | None,
    progress: bool,
) -> Refined:
    """Every group begins at the `earlier` fit, or if that is None at the estimate from all the data."""
    episodes, dtype = read_unchecked(y, u)
    if density is not None:
        check_density(density, episodes.channels, complete=False)
    if earlier is None:
        density.check_readings(episodes.y)
        with host_float64():
            model = in_precision(_start(episodes, check_count("dim", dim), feedthrough, density), dtype)
    else:
        model, density = _again(earlier, density)
    return refine(model, y, u, fixed=_given(density), tolerance=_TOLERANCE, groups=groups, progress=progress)


def _given(density: Density) -> list[str]:
    return [name for name in density.positive_fields if getattr(density, name) is not None]


def _again(earlier: Refined, density: Density | None) -> tuple[DensityModel, Density]:
    """An earlier fit's model with the density's given parameters, which by default are those that it held."""
    model: Any = earlier.model
    if density is None:
        estimated = {name.split("[")[0] for name in earlier.estimates()}
        free = [name for name in model.density.positive_fields if f"density.{name}" in estimated]
        return model, replaced(model.density, **dict.fromkeys(free))
    if type(density) is not type(model.density):
        raise ValueError(f"start has {type(model.density).__name__} readings, so leave out density.")
    given = {name: getattr(density, name) for name in _given(density)}
    both, batch = replaced(model.density, **given), np.ndim(earlier.steps)
    ranks = [getattr(both, name).ndim - batch * (name not in given) for name in both.positive_fields]
    return of_linear(model.linear, both, ranks), density


def _start(episodes: Episodes, dim: int, feedthrough: bool, density: Density) -> DensityModel:
    rows, m = episodes.y[episodes.running], episodes.channels
    if np.isnan(rows).all(0).any():
        raise ValueError(f"Channel {np.isnan(rows).all(0).argmax()} of y is missing at every step. Drop it.")
    # Outliers are cut off, and a little noise gives a silent channel a variance.
    signal = density._link(np.clip(episodes.y, *np.nanquantile(rows, [0.001, 0.999], axis=0)))
    noise = np.random.default_rng(0).normal(size=signal.shape)
    signal = signal + 0.01 * (np.nanstd(signal, (0, 1)) + (discrete := density.largest is not None)) * noise
    units = Units.of(rough := Episodes(signal, episodes.u))
    filled = fill_gaps(units.standardise(rough).sample(_SEARCHED_STEPS, _SEARCHED_STEPS), feedthrough)
    lags = max(min(most_lags(filled), 10), least := -(-dim // m))
    needed = 2 * (least + 1) * (m + episodes.inputs)
    if len(filled.window_starts(lags + 1)[0]) < needed or not units.y_scale.all():
        raise ValueError(f"y has too little data, or a constant channel, for {m} channels and {dim} states.")
    system = units.restore(compressor(autoregression(filled, lags, feedthrough), filled, feedthrough)(dim))
    A = system.A * min(0.98 / np.abs(np.linalg.eigvals(system.A)).max(), 1)
    # Where counts are few, the mean of their links is well above the link of their mean.
    level = density._link(np.nanmean(rows, 0), 0.5 / len(rows)) - units.y_mean if discrete else 0
    arrays = system._asdict() | {"A": A, "Q": system.Q + 0.01 * np.eye(dim), "R": np.zeros((m, m))}
    arrays["observation_offset"] += np.minimum(level, 0)
    absent = ["cross_cov", *["D"] * (not feedthrough), *["B", "D", "state_offset"] * (not episodes.inputs)]
    linear = LDS(**arrays | dict.fromkeys(absent))
    guesses = {"dispersion": np.full(m, 0.1), "df": np.array(5.0), "scale": np.sqrt(np.diag(system.R)) / 2}
    own = {name: guesses[name] for name in density.positive_fields if getattr(density, name) is None}
    return with_density(linear, replaced(density, **own))
