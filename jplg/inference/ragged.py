"""Running a very uneven ragged list in groups of like length, so that its cost follows its data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jplg.core.checks import ArrayInput
from jplg.core.pytrees import replaced
from jplg.inference import engine
from jplg.inference.data import is_ragged
from jplg.inference.results import Forecast
from jplg.models.lds import AXES, LDS
from jplg.models.markers import Diagonal, PerStep

_FEW_ROWS = 2**20
"""A list that has no more rows than this when padded stays whole."""

_MOST_PADDING = 4
"""No item is padded to more than this many times its length."""


def in_groups(
    run: Callable[[Any, ArrayInput, ArrayInput | None], Any],
    model: Any,
    y: ArrayInput,
    u: ArrayInput | None,
    start: Any,
    method: Any,
) -> Any:
    """Give `run(model, y, u)`, which is a log-likelihood or a forecast."""
    groups = _groups(y) if is_ragged(y) and (u is None or (is_ragged(u) and len(u) == len(y))) else []
    if len(groups) < 2 or not _divisible(model, start, method):
        return run(model, y, u)
    longest, results = len(y[groups[0][0]]), []
    for group in groups:
        own = _some(model, group, len(y), longest - len(y[group[0]])) if isinstance(model, LDS) else model
        try:
            results.append(run(own, [y[i] for i in group], None if u is None else [u[i] for i in group]))
        except ValueError as error:
            error.add_note(f"The items are counted among those of like length: {np.array2string(group)}.")
            raise
    order = np.argsort(np.concatenate(groups))
    if not isinstance(results[0], Forecast):
        return jnp.concatenate(results, -1)[..., order]

    def joined(name: str, core: int) -> Any:
        arrays = [getattr(result, name) for result in results]
        if arrays[0] is None:
            return None
        whole = [
            jnp.broadcast_to(a, result.status.shape + a.shape[a.ndim - core :]) if core else a
            for a, result in zip(arrays, results, strict=True)
        ]
        return jnp.take(jnp.concatenate(whole, -core - 1), order, -core - 1)

    cores = {"mean": 2, "_cov": 3, "status": 0, "lengths": 0, "probability": 2, "collapsed": 0}
    return dataclasses.replace(results[0], **{name: joined(name, core) for name, core in cores.items()})


def _groups(items: Any) -> list[np.ndarray]:
    """Indices of the items, with the longest first in each group. None if the list should stay whole."""
    lengths = np.array([len(item) for item in items])
    if len(items) * lengths.max() <= max(_FEW_ROWS, _MOST_PADDING * lengths.sum()):
        return []
    rest, groups = np.argsort(-lengths, stable=True), []
    while len(rest):
        count = np.count_nonzero(_MOST_PADDING * lengths[rest] >= lengths[rest[0]])
        groups.append(rest[:count])
        rest = rest[count:]
    return groups


def _divisible(model: Any, start: Any, method: Any) -> bool:
    """Whether each group can be given its part of the model. Only an LDS is cut."""
    if start is not None and (start.status.shape[-1:] not in ((), (1,)) or getattr(model, "steps", None)):
        return False
    if isinstance(model, LDS):
        return method is None or not jax.tree.leaves(method)
    batch = jax.eval_shape(lambda: engine.initial_belief(model, method).status).shape
    return batch[-1:] in ((), (1,)) and not getattr(model, "steps", None)


def _some(model: LDS, items: np.ndarray, count: int, shorter: int) -> LDS:
    """The models of some of `count` items, with `shorter` steps fewer."""

    def cut(field: Any, core: int) -> Any:
        if isinstance(field, Diagonal):
            return replaced(field, variances=cut(field.variances, 1))
        if isinstance(field, PerStep):
            rows = field.array[(..., slice(-shorter or None), *[slice(None)] * core)]
            return replaced(field, array=cut(rows, core + 1))
        own = (..., items, *[slice(None)] * core)
        return jax.tree.map(lambda a: a[own] if a.shape[: a.ndim - core][-1:] == (count,) else a, field)

    return replaced(model, **{name: cut(getattr(model, name), len(axes)) for name, axes in AXES.items()})
