"""Repair of estimated parameters that are not quite a valid PLG.

The result is a starting point for refinement, not a nearest model. It is placed well inside the valid set,
because models near the boundary score badly on new data.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jplg.core.backend import (
    AnyArray,
    numpy_or_jit,
)
from jplg.core.checks import ArrayInput
from jplg.models.plg.construction import INVALID, in_own_units, read_parameters
from jplg.models.plg.model import PLG
from jplg.models.plg.skyline import as_skyline
from jplg.models.plg.validity import InvalidPLG, Limit, Recursion, find_factors

# The least and the most sensor noise to add, as powers of two times the variance of the data.
NOISE_RANGE = (-40.0, 20.0)
BISECTIONS = 12
# Sigma0 may lie below the steady state by this share of the distance to the boundary.
START_FLOOR = -0.5


def repair(variance: ArrayInput, *, skyline: Any, **arguments: ArrayInput | None) -> PLG:
    """A valid PLG with the same G, J, L, mu0 and offsets. It takes one model, concrete and in float64.

    If the noise is that of no process, twice the least white sensor noise that mends it is added. Then Sigma0
    is raised in the directions in which it is too small.

    Args:
        variance: The variance of each channel of the data, `(m,)`, which shapes the added noise.
        skyline: As for `PLG`.
        **arguments: The other arguments of `PLG`.

    Raises:
        InvalidPLG: If no amount of sensor noise helps.
    """
    skyline = as_skyline(skyline)
    given = read_parameters(skyline, arguments)
    recursion, state, channel = in_own_units(given, skyline)
    unit = np.diag(np.asarray(variance) / channel**2)

    def with_noise(amount: float) -> Recursion:
        return recursion._replace(Sigma_adj=recursion.Sigma_adj + amount * unit)

    amount = 0.0
    if not _examine(recursion, False)[1]:
        low, high = NOISE_RANGE
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if _examine(with_noise(2**middle), False)[1] else (middle, high)
        amount = 2 * 2**high
    limit, noise_valid, valid = _examine(with_noise(amount), True)
    if not noise_valid:
        raise InvalidPLG(INVALID["noise"])
    Sigma0 = recursion.Sigma0 if valid and not amount else _raise_start(recursion.Sigma0, limit)
    mended = {
        "Sigma0": Sigma0 * np.outer(state, state),
        "Sigma_adj": np.asarray(given.Sigma_adj) + amount * np.diag(variance),
    }
    model = PLG(skyline=skyline, **arguments | mended)
    # The added noise belongs to the observations, so the predictive state must count it.
    return PLG._of(skyline, model.realisation, offsets_apart=model._offsets_apart)


@numpy_or_jit
def _examine(recursion: Recursion, tightly: bool) -> tuple[Limit, AnyArray, AnyArray]:
    found = find_factors(recursion, np.finfo(recursion.G.dtype).eps, tightly)
    return found.limit, found.noise_valid, found.start_valid


def _raise_start(Sigma0: Float[AnyArray, "n n"], limit: Limit) -> Float[np.ndarray, "n n"]:
    X, root = np.asarray(limit.X), np.asarray(limit.far)
    values, vectors = np.linalg.eigh(root.T @ (np.asarray(Sigma0) - X) @ root)
    directions = np.linalg.solve(root.T, vectors)
    return np.asarray(Sigma0) + directions * np.maximum(START_FLOOR - values, 0) @ directions.T
