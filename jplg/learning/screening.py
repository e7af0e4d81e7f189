"""Questions about the data of a fit: has the likelihood a maximum, and how many readings does it score?"""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jplg.core.backend import namespace, to_jax
from jplg.core.checks import cheap_to_read
from jplg.learning.pooling import Pool, on_host
from jplg.learning.trainable import Layout, Mask, as_array
from jplg.models.markers import Diffuse
from jplg.models.plg import PLG

FEWEST_READINGS = 8  # Fewer may well be equal by chance.


def screen(model: Any, free: tuple[Mask, ...], pool: Pool) -> Array | None:
    """Refuse a channel that lets a free noise shrink for ever. For traced data, say that there is none."""
    channels = pool.y.shape[-1]
    entries = free_noise(model, free, channels)
    if not entries.any():
        return None
    if not cheap_to_read(pool.y):
        xp, axes = namespace(pool.y), tuple(range(pool.y.ndim - 1))
        varies = xp.nanmax(pool.y, axes) > xp.nanmin(pool.y, axes)
        return (varies | ~np.diag(entries) | ((~xp.isnan(pool.y)).sum(axes) < FEWEST_READINGS)).all()
    rows = np.concatenate([np.asarray(group.y, float).reshape(-1, channels) for group in pool.groups])
    rounding = np.finfo(pool.y.dtype).eps * np.fmax.reduce(np.abs(rows))
    for channel in np.flatnonzero(np.diag(entries)):
        column = rows[~np.isnan(rows[:, channel]), channel]
        if len(column) >= FEWEST_READINGS and np.ptp(column) <= 2 * rounding[channel]:
            raise ValueError(
                f"Channel {channel} of y is constant in {pool.y.dtype}, at {column.mean():.6g}, so it has no "
                "variance to model. Drop that channel, hold its noise fixed, or subtract its offset if it "
                "does vary."
            )
    complete = rows[~np.isnan(rows).any(1)]
    if entries.all() and len(complete) > 2 * channels + 10:
        triangle = np.linalg.qr(complete - complete.mean(0), mode="r")
        unexplained = np.abs(np.diag(triangle)) / len(complete) ** 0.5
        # Only well above rounding can a channel be told to follow from the others.
        copies = (unexplained <= rounding) & (complete.std(0) > 1e3 * rounding)
        if copies.any():
            raise ValueError(
                f"Channel {copies.argmax()} of y duplicates an earlier channel, or is a linear combination "
                "of them, so the likelihood has no maximum. Drop that channel, or hold R fixed."
            )
    return None


def above_rounding(log_likelihood: Any, pool: Pool) -> Any:
    """Whether the fitted noise exceeds the rounding of the readings. If not, only that stopped the climb."""
    y, value, readings = on_host(pool.y, log_likelihood, pool.readings)
    xp = namespace(y, value)
    size = xp.where(xp.isnan(y), 0, abs(y)).max(tuple(range(y.ndim - 1)))
    return value < readings * rounding_limit(size, y.dtype)


def rounding_limit(size: Any, dtype: Any) -> Any:
    """The log density of a reading whose only noise is rounding, for channels of `(..., m)` sizes."""
    xp, limits = namespace(size), np.finfo(dtype)
    return -xp.log(xp.maximum(size.min(-1), limits.tiny)) - math.log(limits.eps)


def count_scored(model: Any, pool: Pool) -> Array:
    """The readings that the likelihood scores: all but those that a `Diffuse()` start conditions on."""
    if not isinstance(getattr(model, "initial_cov", None), Diffuse):
        return pool.readings

    def unscored(part: Pool) -> Any:
        residual, y = on_host(part.run("filter", model).standardized_residual, part.y)
        xp = namespace(residual)
        return part.total((xp.isnan(residual) & ~xp.isnan(y)).sum((-2, -1)).astype(y.dtype))

    def in_group(group: Pool) -> Any:
        if not group.batches:
            return unscored(group)
        return jax.lax.map(lambda index: unscored(group.batch(index)), np.arange(group.batches)).sum()

    readings, skipped = on_host(pool.readings, sum(map(in_group, pool.groups)))
    return to_jax(readings - namespace(skipped).round(skipped))


def free_noise(model: Any, free: tuple[Mask, ...], channels: int) -> np.ndarray:
    """`(m, m)`: which entries of the readings' noise covariance may change."""
    layout, entries = Layout(model), np.zeros((channels, channels), bool)
    if isinstance(model, PLG):
        return entries | all(free[place] is True for place in layout.named("noise_root", "extra_root"))
    for place in layout.covariances("R"):
        if (shape := layout.leaves[place].shape)[-2:] == entries.shape:
            entries |= as_array(free[place], shape).reshape(-1, channels, channels).any(0)
    for place in layout.variances("R"):
        entries |= np.diag(as_array(free[place], layout.leaves[place].shape).reshape(-1, channels).any(0))
    return entries
