"""From estimated parameters, which may be invalid, to the best valid PLG."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import host_float64
from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System, log_likelihood
from jplg.models.plg import PLG
from jplg.models.plg.repair import repair
from jplg.models.plg.validity import InvalidPLG


class Valid(NamedTuple):
    """A float64 model, and what was done to make it valid, if anything."""

    model: PLG
    remedy: str | None


def best_valid(estimates: list[dict[str, Any]], episodes: Episodes) -> Valid:
    """Builds or repairs each set of `PLG` arguments, and keeps the model that explains the data best."""
    with host_float64():
        models = [valid for arguments in estimates for valid in _build(_centre(arguments), episodes)]
        if not models:
            raise ValueError(
                "The estimate is not a valid PLG and could not be repaired: the data hardly determine a "
                "model of this size, or hold no noise. Lower dim, or use jplg.fit."
            )
        # A model wrapped anew counts its offsets in the state, so that mu0 is the mean of the first readings.
        models = [Valid(PLG.from_realisation(model.realisation, model.skyline), how) for model, how in models]
        if len(models) == 1:
            return models[0]
        return max(models, key=lambda v: log_likelihood(System.from_plg(v.model, episodes.inputs), episodes))


def _centre(arguments: dict[str, Any]) -> dict[str, Any]:
    """The same model with the level of the data kept out of the state, where float32 would round it."""
    G, J, skyline = arguments["G"], arguments["J"], arguments["skyline"]
    level = arguments["mu0"][[skyline.index((1, channel)) for _, channel in skyline]]
    return arguments | {
        "mu0": arguments["mu0"] - level,
        "state_offset": arguments["state_offset"] + G @ level - level,
        "observation_offset": arguments.get("observation_offset", 0) + J @ level,
    }


def _build(arguments: dict[str, Any], episodes: Episodes) -> list[Valid]:
    with contextlib.suppress(InvalidPLG):
        return [Valid(PLG(**arguments), None)]
    # Projection keeps the estimate consistent. Dropping C is biased, but better when G is far off.
    remedies = {
        "projecting its covariances on the valid set": arguments,
        "setting C_eta to zero": arguments | {"C_eta": np.zeros_like(arguments["C_eta"])},
    }
    models = []
    for remedy, changed in remedies.items():
        with contextlib.suppress(InvalidPLG):
            models.append(Valid(repair(np.nanvar(episodes.y, axis=(0, 1)), **changed), remedy))
    return models
