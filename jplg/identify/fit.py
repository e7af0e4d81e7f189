"""From raw data to a model in one call."""

from typing import Any

import numpy as np

from jplg.core.checks import ArrayInput
from jplg.core.precision import public_builder
from jplg.identify.counts import fit_counts
from jplg.identify.fit_plg import fit_plg
from jplg.identify.structural.estimate import estimate
from jplg.identify.structural.result import StructuralFit
from jplg.learning.records import read_groups
from jplg.learning.result import Refined, check_earlier
from jplg.models.densities import Density
from jplg.models.plg import PLG
from jplg.models.plg.skyline import SkylineInput
from jplg.models.structural.structure import Structure
from jplg.models.with_density import ready_made


@public_builder
def fit(
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    dim: int | None = None,
    skyline: SkylineInput | None = None,
    feedthrough: bool | None = None,
    structure: Structure | None = None,
    density: Density | None = None,
    pooled: bool = True,
    groups: ArrayInput | None = None,
    start: Refined | None = None,
    progress: bool = True,
) -> Refined:
    """Learns a model from raw data: one long series or many episodes, in any units, with gaps or feedback.

    With a `structure` it maximises that model's likelihood. Without, it learns a PLG: it scores
    autoregressions and subspace, IV and CE estimates by Hannan and Quinn's criterion, refines the most
    promising under a mild prior, and returns the best of them all, which is stable unless the data show that
    it is not. It is deterministic, works in float64, and gives the model in the units and the precision of
    `y`. It cannot be traced.

    Args:
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, likewise.
        dim: The dimension, if it is known.
        skyline: `(lead, channel)` pairs, in place of `dim`.
        feedthrough: Whether `u[t]` may show in `y[t]` already; False if `y[t]` decided `u[t]`. By default
            it does not, and data that say otherwise are refused.
        structure: A sum of parts from `jplg.structural`, in place of the three above.
        density: Such as `Poisson()`, for readings that are not Gaussian. It needs `dim` or a `structure`.
            Parameters that it was not given are estimated.
        pooled: Whether one model serves all the series. With False and a structure each gets its own, every
            field of the result has the batch axes, and `status` marks those that could not be fitted.
        groups: A label for each series. Each label gets its own model, along a batch axis in their sorted
            order. PLGs share one skyline.
        start: An earlier result, whose estimates replace the search for a start. Its structure or size holds.
        progress: Whether a search that lasts more than a few seconds shows a bar.

    Returns:
        A `StructuralFit` for a structure; a `Refined` with `groups` or a `density`; and otherwise a `Fitted`.

    Raises:
        ValueError: If data are too few, or a channel is constant, duplicated, missing or free of noise.

    Warns:
        UserWarning: If an input excites nothing, and so is ignored, or is too poor to teach the model.

    Example:
        >>> import jplg
        >>> jplg.fit(jplg.datasets.nile().y).model.dim
        1
    """
    if start is not None and not isinstance(start, Refined):
        raise TypeError(f"start must be an earlier result; got {type(start).__name__}. Or use refine.")
    if isinstance(start, StructuralFit) and structure is None:
        structure = start.structure
    if structure is not None:
        if dim is not None or skyline is not None or feedthrough:
            raise ValueError("structure sets the model's shape, so leave out dim, skyline and feedthrough.")
        return estimate(y, u, structure, density, pooled, groups, start, progress)
    if not pooled:
        raise ValueError("pooled=False needs a structure. For a PLG of each series, pass groups=range(K).")
    earlier: Any = start and start.model
    counts = density is not None or ready_made(earlier)
    if start and not (
        dim in (None, earlier.dim) and (ready_made(earlier) if counts else type(earlier) is PLG)
    ):
        kind = f"{type(earlier).__name__} of dimension {earlier.dim}"
        raise ValueError(f"start must be a fit of this kind and dimension; got a {kind}.")
    if start:
        labels = () if groups is None else read_groups(groups, np.shape(groups))[0]
        check_earlier(start, (len(labels),) if labels else (), labels or None)
    if not counts:
        return fit_plg(y, u, dim, skyline, feedthrough, groups, earlier, progress)
    if skyline is not None or (dim is None and start is None):
        raise ValueError("density needs dim or a structure, and takes no skyline.")
    return fit_counts(y, u, dim, bool(feedthrough), density, groups, start, progress)
