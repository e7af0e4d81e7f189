"""Repair of estimated parameters that are not quite a valid PLG.

The result is a starting point for refinement, not a nearest model. It is placed well inside the valid set,
because models near the boundary score badly on new data.
"""

import contextlib
from typing import Any

import numpy as np
from jaxtyping import Float

from jplg.core.checks import ArrayInput
from jplg.models.plg.construction import INVALID, in_own_units
from jplg.models.plg.model import PLG
from jplg.models.plg.skyline import as_skyline
from jplg.models.plg.validity import InvalidPLG, Recursion, steady_limit
from jplg.models.plg.views import Parameters

# Sigma0 may lie below the steady state by this share of the distance to the boundary.
START_FLOOR = -0.5
_FREQUENCIES = 32
# If the spectrum dips between the frequencies, these shares of the data's variance are added in turn.
_FURTHER_NOISE = (0.0, 1e-6, 1e-4, 1e-2, 1.0, 100.0)


def repair(variance: ArrayInput, *, skyline: Any, **arguments: Any) -> PLG:
    """A valid PLG with the same G, J, L, mu0 and offsets. It takes one model, concrete and in float64.

    Args:
        variance: The variance of each channel of the data, `(m,)`, which shapes the added noise.
        skyline: As for `PLG`.
        **arguments: The other arguments of `PLG`. They stay as they are if they are valid.

    Raises:
        InvalidPLG: If no amount of sensor noise helps.
    """
    for further in (None, *_FURTHER_NOISE):
        with contextlib.suppress(InvalidPLG):
            changes = {} if further is None else mending(variance, skyline, arguments, further)
            model = PLG(skyline=skyline, **arguments | changes)
            # The added noise belongs to the observations, so the predictive state must count it.
            return PLG._of(model.skyline, model.realisation, offsets_apart=model._offsets_apart)
    raise InvalidPLG(INVALID["noise"])


@np.errstate(all="ignore")
def mending(variance: Any, skyline: Any, arguments: dict[str, Any], further: float = 0.0) -> dict[str, Any]:
    """The arguments to change, if any.

    If the noise is that of no process, twice the least white sensor noise that mends it is added. Then Sigma0
    is raised in the directions in which it is too small.
    """
    given = {
        name: np.asarray(arguments[name], float) for name in ("G", "J", "Sigma_eta", "C_eta", "mu0", "Sigma0")
    }
    adjustment = (
        np.zeros((len(variance),) * 2) if arguments.get("Sigma_adj") is None else arguments["Sigma_adj"]
    )
    recursion, state, channel = in_own_units(Parameters(**given, Sigma_adj=adjustment), as_skyline(skyline))
    try:
        amount = 2 * _least_noise(recursion, unit := np.asarray(variance) / channel**2) + further
        recursion = recursion._replace(Sigma_adj=recursion.Sigma_adj + amount * np.diag(unit))
        X, _, root = steady_limit(recursion, np.full(len(state) + len(channel), 1e-11))
        values, vectors = np.linalg.eigh(root.T @ (recursion.Sigma0 - X) @ root)
        directions = np.linalg.solve(root.T, vectors) * state[:, None]
    except np.linalg.LinAlgError:
        raise InvalidPLG(INVALID["noise"]) from None
    if not amount and values[0] > -1:
        return {}
    Sigma0 = given["Sigma0"] + directions * np.maximum(START_FLOOR - values, 0) @ directions.T
    return {"Sigma0": Sigma0, "Sigma_adj": adjustment + amount * np.diag(variance)}


def _least_noise(recursion: Recursion, unit: Float[np.ndarray, " m"]) -> float:
    """The multiple of these variances that makes the readings' spectrum positive at every frequency."""
    G, J = recursion[:2]
    angles = np.r_[np.linspace(0, np.pi, _FREQUENCIES), np.unique(np.abs(np.angle(np.linalg.eigvals(G))))]
    response = J @ np.linalg.inv(np.exp(1j * (angles + 1e-4))[:, None, None] * np.eye(len(G)) - G)
    response = np.concatenate([np.broadcast_to(np.eye(len(J)), (len(angles), len(J), len(J))), response], -1)
    response = response / unit[:, None] ** 0.5
    values = np.linalg.eigvalsh(response @ recursion.noise(0 * G) @ response.conj().mT)
    return float(np.maximum(-values[:, 0] - 1e-12 * values[:, -1], 0).max())
