"""The settings of the ensemble Kalman filter."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jplg.core.checks import ArrayInput, as_numpy, check_count, check_finite, readable
from jplg.core.precision import as_parameter
from jplg.methods.base import Method
from jplg.methods.particles import read_key
from jplg.methods.sigma import read_number

_DISTANCES = 2**20
"""How many are worked out at once."""


class Localization(eqx.Module):
    """Lets each sensor correct only the states near it, so that a small ensemble can follow many states.

    A sensor's precision is tapered with distance by the function of Gaspari and Cohn (1999).

    Args:
        states: Where each state is: `(n,)`, or `(n, d)` in d dimensions.
        sensors: Where each channel is read: `(m,)` or `(m, d)`.
        radius: The distance at which a sensor's weight reaches zero.
        period: For a space that wraps around, its length: a number, or `(d,)` with `inf` for an open axis.

    Example:
        >>> ring = jplg.Localization(np.arange(40), np.arange(0, 40, 2), radius=5, period=40)
        >>> print(ring.neighbours[0])
        [ 0  1 19  2 18]
    """

    neighbours: Int[Array, "n k"]
    weights: Float[Array, "n k"]
    channels: int = eqx.field(static=True)

    def __init__(
        self, states: ArrayInput, sensors: ArrayInput, radius: float, period: ArrayInput | None = None
    ) -> None:
        states, sensors = _read_places("states", states), _read_places("sensors", sensors)
        radius, lengths = (
            read_number("radius", radius),
            as_numpy("period", np.inf if period is None else period),
        )
        if states.shape[1] != sensors.shape[1] or lengths.shape not in ((), states.shape[1:]):
            raise ValueError(
                "states, sensors and period must have the same number of dimensions; "
                f"got shapes {states.shape}, {sensors.shape} and {lengths.shape}."
            )
        if not (radius > 0 and (lengths > 0).all()):
            raise ValueError(f"radius and period must be above zero, got {radius} and {period}.")
        states, sensors = (np.where(np.isfinite(lengths), a % lengths, a) for a in (states, sensors))
        near = []
        for block in np.array_split(states, min(len(states), 1 + len(states) * sensors.size // _DISTANCES)):
            apart = np.abs(block[:, None] - sensors)
            for distances in np.sqrt((np.minimum(apart, lengths - apart) ** 2).sum(-1)):
                within = np.flatnonzero(distances < radius)
                within = within[np.argsort(distances[within], kind="stable")]
                near.append((within, _taper(2 * distances[within] / radius)))
        if not (width := max(len(within) for within, _ in near)):
            raise ValueError(f"No sensor is within the radius {radius} of any state.")
        indices, weights = (
            np.array([np.pad(a, (0, width - len(a))) for a in rows]) for rows in zip(*near, strict=True)
        )
        self.neighbours, self.weights = jnp.asarray(indices, jnp.int32), as_parameter("weights", weights)
        self.channels = len(sensors)


class Ensemble(Method):
    """Represent beliefs by a few equally weighted states: the ensemble transform Kalman filter.

    Time and memory are linear in the states and in the sensors, if the covariances are given as `Diagonal`.
    Above 64 states or channels, results hold `.variance` in place of `.cov`.

    Args:
        count: The number of members, at least 2.
        key: A random key, for the first members and the process noise. A batch shares it, unless it has batch
            axes.
        inflation: What each update multiplies the members' spread by, to make up for their small number.
            Try 1.01 to 1.1. It may be traced.
        localization: A `Localization`, needed when the members are fewer than the growing directions.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> found = jplg.filter(level, [2.0], method=jplg.Ensemble(5000, jax.random.key(0)))
        >>> print(f"{found.mean[0, 0]:.1f}")
        1.0
    """

    count: int = eqx.field(static=True)
    key: Key[Array, "..."]
    inflation: Float[Array, ""]
    localization: Localization | None

    def __init__(
        self,
        count: int,
        key: ArrayInput,
        inflation: ArrayInput = 1.0,
        localization: Localization | None = None,
    ) -> None:
        self.count, self.key = check_count("count", count, 2), read_key(key)
        self.inflation, self.localization = as_parameter("inflation", inflation), localization
        if self.inflation.ndim or (readable(self.inflation) and not 0 < np.asarray(self.inflation) < np.inf):
            raise ValueError(f"inflation must be one finite number above zero, got {inflation}.")
        if not isinstance(localization, Localization | None):
            raise TypeError(
                f"localization must be Localization(states, sensors, radius), got {localization!r}."
            )


def _read_places(name: str, places: ArrayInput) -> np.ndarray:
    array = as_numpy(name, places)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must be positions of shape (count,) or (count, d), got {array.shape}.")
    check_finite(name, array)
    return array.reshape(len(array), -1).astype(float)


def _taper(z: np.ndarray) -> np.ndarray:
    """It falls from one at zero to zero at two."""
    inner = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], z)
    return np.where(z < 1, inner, (2 - z) ** 4 * (z**2 + 2 * z - 1 / 2) / (12 * np.maximum(z, 1)))
