"""From estimated parameters, which may be invalid, to the best valid PLG."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import host_float64
from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System, log_likelihood
from jplg.models.plg import PLG
from jplg.models.plg.repair import mending, repair
from jplg.models.plg.validity import InvalidPLG


class Repair(NamedTuple):
    """The mended arguments of a PLG, what was done to them if anything, and their log-likelihood."""

    arguments: dict[str, Any]
    variance: np.ndarray
    remedy: str | None
    score: float

    def model(self) -> PLG:
        """In float64. Only the best estimate is built, since that takes longer than all the rest."""
        try:
            with host_float64():
                model = repair(self.variance, **self.arguments)
        except ValueError:
            raise ValueError(
                "The estimate is not a valid PLG and could not be repaired: the data hardly determine a "
                "model of this size, or hold no noise. Lower dim, or use jplg.fit."
            ) from None
        # A model wrapped anew counts its offsets in the state, so that mu0 is the mean of the first readings.
        return PLG.from_realisation(model.realisation, model.skyline)

    def notice(self, whose: str) -> str | None:
        advice = "Improve it with jplg.refine, or record more data."
        return (
            self.remedy
            and f"{whose} estimate was not a valid PLG, and was repaired by {self.remedy}. {advice}"
        )


def best_repair(arguments: dict[str, Any], episodes: Episodes) -> Repair:
    """The arguments as they are if they are valid, and otherwise the repair that explains the data best."""
    arguments, variance = _centre(arguments), np.nanvar(episodes.y, axis=(0, 1))
    # Projection keeps the estimate consistent. Dropping C is biased, but better when G is far off.
    remedies = {
        "projecting its covariances on the valid set": arguments,
        "setting C_eta to zero": arguments | {"C_eta": np.zeros_like(arguments["C_eta"])},
    }
    found = [Repair(arguments, variance, next(iter(remedies)), -np.inf)]
    for remedy, own in remedies.items():
        with host_float64(), contextlib.suppress(InvalidPLG):
            changes = mending(variance, own["skyline"], own)
            score = log_likelihood(as_system(own | changes, episodes), episodes)
            if own is arguments and not changes and score > -np.inf:
                return Repair(own, variance, None, score)
            found.append(Repair(own | changes, variance, remedy, score))
    return max(found, key=lambda repair: repair.score)


def _centre(arguments: dict[str, Any]) -> dict[str, Any]:
    """The same model with the level of the data kept out of the state, where float32 would round it."""
    G, J, skyline = arguments["G"], arguments["J"], arguments["skyline"]
    level = arguments["mu0"][[skyline.index((1, channel)) for _, channel in skyline]]
    return arguments | {
        "mu0": arguments["mu0"] - level,
        "state_offset": arguments["state_offset"] + G @ level - level,
        "observation_offset": arguments.get("observation_offset", 0) + J @ level,
    }


def as_system(arguments: dict[str, Any], episodes: Episodes) -> System:
    """The paper's recursion as a Kalman predictor. Its noise is indefinite, so it can only be scored."""
    G, J, C = arguments["G"], arguments["J"], arguments["C_eta"]
    m, l = episodes.channels, episodes.inputs
    return System(
        A=G,
        B=arguments["L"] if l else np.zeros((len(G), 0)),
        H=J,
        D=np.zeros((m, l)) if arguments["D"] is None else arguments["D"],
        Q=G @ C + C.T @ G.T + arguments["Sigma_eta"],
        R=arguments.get("Sigma_adj", np.zeros((m, m))),
        cross_cov=C.T @ J.T,
        state_offset=arguments["state_offset"],
        observation_offset=arguments.get("observation_offset", np.zeros(m)),
        initial_mean=arguments["mu0"],
        initial_cov=arguments["Sigma0"],
    )
