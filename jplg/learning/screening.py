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
            remedy = "hold its noise fixed, "
            raise constant_channel(constant.argmax(), most[constant][0], problems.dtype, remedy)
        if noisy.all() and cheap_to_read(y := problems.tables[0].pool.blocks[0].data.y):
            rounding = eps * np.fmax(-least, most)[0]
            # Only well above rounding can a channel be told to follow from the others.
            floor = np.where((most - least)[0] > 4e3 * rounding, rounding, -1)
            refuse_copies(np.asarray(y, float).reshape(-1, len(noisy)), floor, ", or hold R fixed")
    short = xp.minimum(scored, problems.readings) <= (count if problems.shape else -1)
    return first_fault(problems, short, constant.any(1))


def first_fault(problems: Problems, short: AnyArray, constant: AnyArray) -> Int[AnyArray, " K"]:
    codes = FitStatus.FAILED, FitStatus.TOO_SHORT, FitStatus.CONSTANT
    return namespace(short, constant).select([problems.invalid, short, constant], list(map(int, codes)), 0)


def constant_channel(channel: Any, value: Any, dtype: np.dtype, remedy: str = "") -> ValueError:
    return ValueError(
        f"Channel {channel} of y is constant in {dtype}, at {value:.6g}, so it has no variance to model. "
        f"Drop that channel, {remedy}or subtract its offset if it does vary."
    )


def refuse_copies(rows: Float[np.ndarray, "N m"], floor: Float[np.ndarray, " m"], remedy: str = "") -> None:
    complete = rows[~np.isnan(rows).any(1)]
    if len(complete) > 2 * len(floor) + 10 and (copy := first_dependent(complete, floor)) is not None:
        raise ValueError(
            f"Channel {copy} of y duplicates an earlier channel, or is a linear combination of them, so the "
            f"likelihood has no maximum. Drop that channel{remedy}."
        )


def first_dependent(table: Float[np.ndarray, "N k"], floor: Float[np.ndarray, " k"]) -> int | None:
    """The first column that those before it, and a constant, determine to within its floor."""
    left = np.abs(np.diag(np.linalg.qr(table - table.mean(0), mode="r"))) / len(table) ** 0.5
    return next((k for k, least in enumerate(floor) if k == len(left) or left[k] <= least), None)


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
        count = (xp.isnan(residual) & ~xp.isnan(y)).sum((-2, -1))
        return block.total(xp.where(status == 0, count, 0).astype(y.dtype))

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
