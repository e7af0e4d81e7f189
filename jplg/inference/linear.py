"""The verbs for linear models. Each poses one problem, and runs it as a linear pass."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jplg._jax.deferred import named
from jplg._jax.placing import frozen, placed
from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.factored import Factored
from jplg.core.precision import stays_on_host
from jplg.core.status import Status, first, flag
from jplg.inference import passes, posing, window
from jplg.inference.backends.choose import linear_pass
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.posing import FEW_SENSORS, Arrays, Operands
from jplg.inference.results import SensorCov
from jplg.inference.schemes.kalman import Kalman
from jplg.methods.options import Gated


def run(
    verb: str, model: Operands, data: Data, start: Belief | None, option: Any, gate: Gated | None
) -> Arrays:
    """The arrays of a result by name. `option` is a forecast's steps, or whether to keep the covariances."""
    if verb == "initial_belief":
        arrays = posing.for_start(model)
    elif verb in ("update", "read", "predict"):
        assert start is not None
        arrays = (posing.for_predict if verb == "predict" else posing.for_update)(model, data, start)
    else:
        arrays = posing.posed(model, data, start, option if verb == "forecast" else 0)
    if verb == "read":
        m = arrays["y"].shape[-2]
        return _placed(
            linear_pass("filter", arrays, {"observation_mean": (1, m)}, {"observation_cov": (1, m, m)})
        )
    y, rejected, regular = arrays["y"], None, data.seen is not None and gate is None
    if gate is not None and verb not in ("initial_belief", "predict"):
        arrays, rejected = gated(arrays, gate)
    if verb == "log_likelihood":
        return _placed({verb: _likelihood(arrays, data if gate is None else Data(data.y))})
    if verb == "forecast":
        own, covs = {"observation_mean": (option, m := y.shape[-2])}, {"observation_cov": (option, m, m)}
        found = linear_pass(verb, arrays, own, covs, regular and data.lengths is None)
        return _placed(passes.determined(found) if "directions" in arrays else found)
    if verb == "smooth":
        return smooth(arrays, option, regular) | ({} if rejected is None else {"rejected": rejected})
    found = (
        _filter(arrays, model, option, regular)
        if verb == "filter"
        else linear_pass("filter", arrays, posing.final_shapes(arrays))
    )
    if gate is not None:
        counted = rejected[..., 0, :].sum(-1, np.int32) if verb == "update" else 0  # type: ignore[index]
        found["final_rejected"] = jnp.zeros_like(found["status"]) + counted
        if verb == "filter":
            found |= {"rejected": rejected, "innovation": y[..., 0] - found["observation_mean"]}
    belief = posing.last_belief(model, found, *passes.progress(verb, data, start))
    found = _placed(
        {name: a for name, a in found.items() if not name.startswith("final")} | {"belief": belief}
    )
    return _with_sensor_cov(found, arrays, "predicted_cov", None)


def gated(arrays: Arrays, gate: Gated) -> tuple[Arrays, Any]:
    """The problem without the readings that a gate rejects; and which those are."""
    own = {
        name: a if a.shape[-3] == 1 else a[..., : arrays["y"].shape[-3], :, :] for name, a in arrays.items()
    }
    scheme, posed = Kalman.of(lax.stop_gradient(own), gate=gate)
    rejected = passes.run_pass("filter", scheme, posed)[0]["rejected"]
    return posing.without(arrays, "seen") | {
        "y": jnp.where(rejected[..., None], np.nan, arrays["y"])
    }, rejected


def _likelihood(arrays: Arrays, data: Data) -> AnyArray:
    if not isinstance(data.y, np.ndarray) and data.ends is not None:
        arrays = arrays | {"lengths": posing.shaped(data.ends, 0)}
        if (
            data.irregular is False
        ):  # The only gaps are padding, which is not scored. So covariances can be shared.
            arrays["seen"] = jnp.ones((*data.y.shape[-2:], 1), bool)
    return linear_pass("log_likelihood", arrays, {})["log_likelihood"]


def flat_likelihood(arrays: Arrays) -> AnyArray:
    """The log-likelihood with a flat prior on any diffuse states, under which every reading counts."""
    if "directions" not in arrays:
        return linear_pass("log_likelihood", arrays, {})["log_likelihood"]
    found = linear_pass("filter", arrays, posing.final_shapes(arrays))
    return found["log_likelihood"] - jnp.where(
        found["final_information"].any((-2, -1)), 0, found["final_volume"]
    )


def _filter(arrays: Arrays, model: Operands, covariances: bool, regular: bool) -> Arrays:
    arrays, (steps, m) = arrays | posing.of_readout(model), arrays["y"].shape[-3:-1]
    n = arrays["readout_matrix" if model.readout else "A"].shape[-2]
    own = dict.fromkeys(("observation_mean", "innovation", "standardized_residual"), (steps, m))
    own |= {"mean": (steps, n), "predicted_mean": (steps, n), "step_log_likelihood": (steps,)}  # type: ignore[dict-item]
    covs = {"cov": (steps, n, n), "predicted_cov": (steps, n, n)}
    if not _has_many_sensors(arrays) or "directions" in arrays:
        covs["observation_cov"] = (steps, m, m)
    return linear_pass(
        "filter", arrays, own | posing.final_shapes(arrays), covs if covariances else {}, regular
    )


def smooth(arrays: Arrays, covariances: bool, regular: bool) -> Arrays:
    (steps, m), n = arrays["y"].shape[-3:-1], arrays["A"].shape[-1]
    own = {"mean": (steps, n), "observation_mean": (steps, m)}
    covs = {"cov": (steps, n, n), "lag_one_cov": (steps - 1, n, n)}
    if not _has_many_sensors(arrays):
        covs["observation_cov"] = (steps, m, m)
    found = _placed(linear_pass("smooth", arrays, own, covs if covariances else {}, regular))
    if "observation_cov" in covs:
        return found
    y = arrays["y"][..., 0]
    return _with_sensor_cov(
        found, arrays, "cov", namespace(y).isnan(y[(0,) * (y.ndim - 2)] if regular else y)
    )


def smooth_skyline(
    space: Any, data: Data, start: Belief | None, covariances: bool, gate: Gated | None
) -> Arrays:
    """A PLG's smoothed state is that of a wider model, which remembers its readings."""
    if start is not None:
        n, status = start.state.shape[-1], first(start.status, flag(start._observed, Status.INVALID_DATA))
        spread = Factored(start._arrays["root"][..., :n, :n], start._arrays["slack"][..., :n, :n], lower=True)
        status = status if space.status is None else first(space.status, status)
        space = dataclasses.replace(space, initial_mean=start.state, initial=spread, status=status)
    return window.on_skyline(
        lambda wide, data: run("smooth", posing.of_model(wide), data, None, covariances, gate), space, data
    )


def _has_many_sensors(arrays: Arrays) -> bool:
    return "R_variances" in arrays and "cross_cov" not in arrays and arrays["H"].shape[-2] > FEW_SENSORS


def _with_sensor_cov(found: Arrays, arrays: Arrays, state: str, unread: AnyArray | None) -> Arrays:
    """With the covariance of many sensors, from that of the state, if the pass has left it out."""
    if state not in found or "observation_cov" in found:
        return found

    def ranked(array: Any, core: int) -> Any:
        return None if array is None else array[(None,) * (found[state].ndim - 3 + core - array.ndim)]

    parts = ranked(arrays["H"], 3), ranked(arrays["R_variances"][..., 0], 2), ranked(unread, 2)
    cov = SensorCov(found[state], *to_jax(parts))
    # The compiler drops a matrix that is not used.
    return found | {"observation_cov": cov if isinstance(arrays["y"], np.ndarray) else cov.matrices()}


def _placed(found: Arrays) -> Arrays:
    """What a direct call found, as its caller is to get it."""
    if not isinstance(next(iter(found.values())), np.ndarray):
        return found
    arrays, arranged = named(found)
    return arranged(
        {name: frozen(np.asarray(a)) for name, a in arrays.items()} if stays_on_host() else placed(arrays)
    )
