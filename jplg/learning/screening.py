"""Questions about the data of a fit: has the likelihood a maximum, and how many readings does it score?"""

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import cheap_to_read, concrete
from jplg.core.pytrees import replaced
from jplg.learning.masks import Layout, Mask, as_array
from jplg.learning.pooling import Block, Pool, on_host
from jplg.learning.problems import Problems
from jplg.learning.result import FitStatus
from jplg.models.markers import Diffuse
from jplg.models.plg import PLG
from jplg.models.with_density import DensityModel

_FEWEST_READINGS = 8  # Fewer may well be equal by chance.


def screen(
    problems: Problems, noisy: Bool[np.ndarray, "m m"], scored: AnyArray, count: int
) -> Int[AnyArray, " K"]:
    """Each problem's `FitStatus` before the search. A single one raises instead, unless it is traced.

    Args:
        noisy: The entries of the readings' noise that are free. A constant channel lets them shrink for ever.
        count: The parameters, which the scored readings of a batch's problem must outnumber.
    """
    xp = namespace(problems.extent, scored)
    least, most, seen = problems.extent
    eps = np.finfo(problems.dtype).eps
    constant = (seen >= _FEWEST_READINGS) & (most - least <= 2 * eps * abs(most)) & np.diag(noisy)[None]
    if not problems.shape and concrete(constant):
        if not seen.any():
            raise ValueError("y has no readings: every entry is NaN. There is nothing to fit.")
        if constant.any():
            raise ValueError(
                f"Channel {constant.argmax()} of y is constant in {problems.dtype}, at "
                f"{most[constant][0]:.6g}, so it has no variance to model. Drop that channel, hold its noise "
                "fixed, or subtract its offset if it does vary."
            )
        if noisy.all() and cheap_to_read(y := problems.tables[0].pool.blocks[0].data.y):
            _refuse_copies(np.asarray(y, float).reshape(-1, len(noisy)), eps * np.fmax(-least, most)[0])
    short = xp.minimum(scored, problems.readings) <= (count if problems.shape else -1)
    codes = FitStatus.FAILED, FitStatus.TOO_SHORT, FitStatus.CONSTANT
    return xp.select([problems.invalid, short, constant.any(1)], list(map(int, codes)), 0)


def _refuse_copies(rows: Float[np.ndarray, "N m"], rounding: Float[np.ndarray, " m"]) -> None:
    complete = rows[~np.isnan(rows).any(1)]
    if len(complete) > 2 * len(rounding) + 10:
        triangle = np.linalg.qr(complete - complete.mean(0), mode="r")
        unexplained = np.abs(np.diag(triangle)) / len(complete) ** 0.5
        # Only well above rounding can a channel be told to follow from the others.
        if (copies := (unexplained <= rounding) & (complete.std(0) > 1e3 * rounding)).any():
            raise ValueError(
                f"Channel {copies.argmax()} of y duplicates an earlier channel, or is a linear combination "
                "of them, so the likelihood has no maximum. Drop that channel, or hold R fixed."
            )


def ceilings(problems: Problems, scored: AnyArray) -> Float[AnyArray, " K"]:
    """The log-likelihood of readings whose only noise is rounding. Above it, only that stops a search."""
    xp, limits = namespace(problems.extent, scored), np.finfo(problems.dtype)
    size = xp.maximum(-problems.extent.least, problems.extent.most).min(-1)
    return -scored * (xp.log(xp.maximum(size, limits.tiny)) + math.log(limits.eps))


def count_scored(model: Any, pool: Pool, method: Any = None) -> AnyArray:
    """The readings that the likelihood scores: all but those that a `Diffuse()` start conditions on."""
    if not isinstance(getattr(model, "initial_cov", None), Diffuse):
        return pool.readings
    if isinstance(model, DensityModel):  # Gaussian readings fix the same states.
        model, method = replaced(model.linear, R=np.eye(model.channels, dtype=model.H.dtype)), None

    def unscored(block: Block) -> AnyArray:
        filtered = block.run("filter", model, method)
        residual, status, y = on_host(filtered.standardized_residual, filtered.status, block.data.y)
        xp = namespace(residual)
        return block.total(
            xp.where(status == 0, (xp.isnan(residual) & ~xp.isnan(y)).sum((-2, -1)), 0).astype(y.dtype)
        )

    readings, skipped = on_host(pool.readings, pool.sum(unscored))
    return readings - namespace(skipped).round(skipped)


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
