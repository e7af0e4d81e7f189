"""Each part's share of the readings."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jplg.core.backend import matvec, to_jax
from jplg.core.checks import ArrayInput, concrete
from jplg.core.optimize import to_host
from jplg.core.precision import public
from jplg.identify.structural.result import StructuralFit
from jplg.inference.arguments import prepare
from jplg.inference.results import Estimates
from jplg.inference.verbs import smooth
from jplg.models.markers import with_time
from jplg.models.structural.readings import Readings


class Component(Estimates):
    """One part's contribution to each channel, given all the readings.

    Attributes:
        mean: `(..., T, m)`. The parts' means add up to the readings.
        cov: `(..., T, m, m)`.
        state_mean: `(..., T, n)`: the part's own states, such as a trend's level and slope, a regression's
            coefficients, or the factors.
        state_cov: `(..., T, n, n)`.
        status: The smoother's, for each series.
        lengths: The lengths of a ragged batch, or None.
    """

    state_mean: Float[Array, "*batch T states"]
    state_cov: Float[Array, "*batch T states states"]


@public
def components(result: StructuralFit, y: ArrayInput, u: ArrayInput | None = None) -> dict[str, Component]:
    """Split the readings into the parts of a fitted structure. Gaps are filled.

    With a density the parts are those of the signal, such as the logarithm of a rate, and there is no noise.

    Args:
        result: From `fit(structure=)`.
        y: Readings, `(..., T, m)` or a ragged list. Append rows of NaN to see the parts' forecasts.
        u: Inputs, likewise.

    Returns:
        A `Component` for each part's name, `"noise"` included. `jplg.plot.components` draws them, and
        `jplg.frames.to_frame` makes a table of them.

    Example:
        >>> nile = jplg.datasets.nile().y
        >>> parts = jplg.components(jplg.fit(nile, structure=jplg.structural.Level()), nile)
        >>> print(list(parts), parts["level"].mean[0].round())
        ['level', 'noise'] [1112.]
    """
    if not isinstance(result, StructuralFit):
        raise TypeError(f"result must come from jplg.fit(y, structure=...); got {type(result).__name__}.")
    if not concrete(result, y, u):
        raise TypeError("components cannot be traced. Use jplg.smooth on result.model.")
    smoothed, assembly = smooth(result.model, y, u), result._space.assembly
    model, data, _ = prepare(result.model, y, u)
    H, mean, cov, y, u = to_host((with_time(model.H, 2), smoothed.mean, smoothed.cov, data.y, data.u))

    def component(own: np.ndarray, own_cov: np.ndarray, states: slice) -> Component:
        arrays = own, own_cov, mean[..., states], cov[..., states, states]
        placed = to_jax([np.asarray(array, mean.dtype) for array in arrays])
        return Component(placed[0], placed[1], smoothed.status, smoothed.lengths, placed[2], placed[3])

    def of_states(states: slice, known: Any = 0) -> Component:
        own = matvec(H[..., states], mean[..., states]) + known
        return component(own, _spread(H[..., states], cov[..., states, states]), states)

    parts, first, blocks = {}, 0, assembly.blocks(assembly.values(to_host(result.params)))
    for name, block in blocks.items():
        known = 0 if block.D is None else u @ block.D.mT
        known = known + (0 if block.observation_offset is None else block.observation_offset[..., None, :])
        states = slice(first, first := first + len(block.diffuse) - block.idiosyncratic)
        if not isinstance(assembly.parts[name], Readings):
            parts[name] = of_states(states, known)
        if block.idiosyncratic:
            label = "idiosyncratic" if name == "factors" else f"{name}_idiosyncratic"
            parts[label] = of_states(slice(first, first := first + block.idiosyncratic))

    # The noise is what the other parts leave of a reading. In a gap the readings say nothing of it.
    seen, noises = ~np.isnan(y), {name: block.R for name, block in blocks.items() if block.R is not None}
    left = np.where(seen, y - sum(np.asarray(part.mean) for part in parts.values()), 0)
    left_cov = np.where(seen[..., None] & seen[..., None, :], _spread(H, cov), 0)
    total = sum(np.diagonal(R, axis1=-2, axis2=-1) for R in noises.values())
    for name, R in noises.items():
        variance = np.diagonal(R, axis1=-2, axis2=-1)
        share = np.divide(variance, total, np.zeros(np.shape(total)), where=total > 0)[..., None, :]
        unknown = (variance[..., None, :] * (1 - share * seen))[..., None] * np.eye(y.shape[-1])
        own_cov = share[..., None] * left_cov * share[..., None, :] + unknown
        parts[name] = component(share * left, own_cov, slice(0))
    return parts


def _spread(H: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """`H cov Hᵀ`, which is infinite only where H sees a state that the readings leave undetermined."""
    finite = np.isfinite(cov)
    unknown = np.abs(H) @ ~finite @ np.abs(H).mT > 0
    found = H @ np.where(finite, cov, 0) @ H.mT
    # The variance of what the readings fix exactly may round to below zero.
    found = np.where(np.eye(found.shape[-1], dtype=bool), np.maximum(found, 0), found)
    return np.where(unknown, np.inf, np.where(np.isnan(cov).any((-2, -1), keepdims=True), np.nan, found))
