"""Which states of a structure can start diffuse, for given data.

A diffuse start is solved for from the first readings. Long cycles, a trend and smooth regressors are nearly
alike over so few steps, and the rounding errors of that solution would swamp the likelihood.
"""

import numpy as np

from jplg.identify.structural.space import Space
from jplg.learning.records import Records
from jplg.models.markers import Diffuse, values
from jplg.models.structural.structure import Assembly, Setting, Structure

# The condition numbers beyond which the solution is not trusted.
_WORST = {np.dtype(np.float32): 1e5, np.dtype(np.float64): 1e8}


def space_for(structure: Structure, records: Records, pooled: bool) -> Space:
    worst, setting = (
        _WORST[records.dtype],
        Setting(records.channels, records.inputs, pooled and len(records) > 1),
    )
    setting = setting._replace(slow_inputs=any(_condition_of_inputs(u) > worst for u in records.u or ()))
    space = Space(Assembly(structure, setting))
    if _condition_of_start(space) > worst:
        return Space(Assembly(structure, setting._replace(slow_seasons=True)))
    return space


def _condition_of_start(space: Space) -> float:
    """That of the map from the diffuse states to the first channel's first readings."""
    model = space.example()
    if not isinstance(model.initial_cov, Diffuse):
        return 1.0
    A, H = (np.asarray(array).reshape(-1, *array.shape[-2:])[0] for array in map(values, (model.A, model.H)))
    row, directions, rows = H[0], model.diffuse_directions(), []
    for _ in range(directions.shape[1]):
        rows.append(row @ directions)
        row = row @ A
    seen = np.any(rows, 0)
    return float(np.linalg.cond(np.array(rows)[: seen.sum(), seen])) if seen.any() else 1.0


def _condition_of_inputs(u: np.ndarray) -> float:
    """That of the first changes in the regressors that change at every step, as smooth ones do."""
    changes = np.diff(u[: u.shape[1] + 2], axis=0)
    smooth = changes[:, changes.all(0)]
    if len(smooth) <= smooth.shape[1] or not smooth.size:
        return 1.0
    return float(np.linalg.cond(smooth / np.linalg.norm(smooth, axis=0)))
