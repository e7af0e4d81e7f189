"""The verbs. Each takes `xp`, which is NumPy for a direct call and `jax.numpy` under a trace."""

from typing import Any

import numpy as np

from jplg._jax.placing import frozen, placed
from jplg._native.library import call
from jplg._native.slots import FOR_COVARIANCES
from jplg.core.backend import AnyArray, to_jax
from jplg.core.factored import Factored
from jplg.core.information import Information
from jplg.core.precision import stays_on_host
from jplg.core.pytrees import assembled
from jplg.core.status import Status, plus_nan
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.fast.native.operands import Arrays, Operands, batch_of, padded, posed, shaped
from jplg.inference.results import Filtered, Forecast, SensorCov, Smoothed
from jplg.models.state_space import Readout

Shapes = dict[str, tuple[int, ...]]

FEW_SENSORS = 16
"""With more independent sensors than this, their covariance is formed only if it is asked for."""

_INFORMATION = ("final_information", "information_slack", "final_sums", "sums_slack", "final_volume")
_READOUT = {"matrix": 2, "offset": 1, "cov": 2}


def run(
    verb: str, arrays: Arrays, own: Shapes, shared: Shapes | None = None, regular: bool = False
) -> Arrays:
    """Call the kernel.

    Args:
        verb: The kernel's verb.
        arrays: Its arguments.
        own: The shapes of one trajectory's results.
        shared: Those of its covariances, which are stored once for trajectories that share them.
        regular: Whether all trajectories have the same gaps.
    """
    batch = batch_of(arrays)
    shapes = {name: batch + shape for name, shape in {"log_likelihood": (), "status": (), **own}.items()}
    if shared:
        few = (
            batch_of({name: a for name, a in arrays.items() if name in FOR_COVARIANCES}) if regular else batch
        )
        shapes |= {name: (1,) * (len(batch) - len(few)) + few + shape for name, shape in shared.items()}
    rank = len(batch) + 3

    def in_full(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = (*batch, 1, *shape[len(batch) :]) if name.startswith("final") else shape
        return shape + (1,) * (rank - len(shape))

    found = call(verb, arrays, {name: in_full(name, shape) for name, shape in shapes.items()})
    return {name: array.reshape(shapes[name]) for name, array in found.items()}


def in_jax(xp: Any, found: Arrays, data: Data | None = None) -> Arrays:
    found = found if data is None or data.lengths is None else found | {"lengths": data.lengths}
    if xp is not np:
        return found
    return {name: frozen(np.asarray(a)) for name, a in found.items()} if stays_on_host() else placed(found)


def log_likelihood(xp: Any, model: Operands, data: Data, start: Belief | None) -> AnyArray:
    found = run("log_likelihood", posed(xp, model, data, start), {})
    return in_jax(xp, {"total": found["log_likelihood"]})["total"]


def filter(xp: Any, model: Operands, data: Data, start: Belief | None, covariances: bool) -> Filtered:
    arrays, (steps, m) = posed(xp, model, data, start), data.y.shape[-2:]
    n = arrays["A"].shape[-1]
    if (readout := model.readout) is not None:
        arrays |= {f"readout_{name}": shaped(getattr(readout, name), core) for name, core in _READOUT.items()}
        n = readout.matrix.shape[-2]
    own: Shapes = {name: (steps, m) for name in ("observation_mean", "innovation", "residual")}
    own |= {"mean": (steps, n), "predicted_mean": (steps, n), "step_log_likelihood": (steps,)}
    shared: Shapes = {"cov": (steps, n, n), "predicted_cov": (steps, n, n), "observation_cov": (steps, m, m)}
    if factored := covariances and _has_many_sensors(arrays) and "directions" not in arrays:
        del shared["observation_cov"]
    found = run(
        "filter", arrays, own | final_shapes(arrays), shared if covariances else {}, data.seen is not None
    )
    taken = (steps if data.lengths is None else data.lengths) + (0 if start is None else start.step)
    found = in_jax(xp, with_belief(xp, model, found, taken, False), data)
    if factored:
        found["observation_cov"] = _sensor_cov(xp, arrays, found["predicted_cov"], None)
    return assembled(
        Filtered,
        mean=found["mean"],
        _cov=found.get("cov"),
        status=found["status"],
        lengths=found.get("lengths"),
        log_likelihood=found["log_likelihood"],
        observation_mean=found["observation_mean"],
        _observation_cov=found.get("observation_cov"),
        step_log_likelihood=found["step_log_likelihood"],
        predicted_mean=found["predicted_mean"],
        _predicted_cov=found.get("predicted_cov"),
        innovation=found["innovation"],
        standardized_residual=found["residual"],
        belief=belief_in(found, model),
    )


def _has_many_sensors(arrays: Arrays) -> bool:
    return "R_variances" in arrays and "cross_cov" not in arrays and arrays["H"].shape[-2] > FEW_SENSORS


def _sensor_cov(xp: Any, arrays: Arrays, state_cov: AnyArray, unread: AnyArray | None) -> Any:
    def ranked(array: Any, core: int) -> Any:
        return None if array is None else array[(None,) * (state_cov.ndim - 3 + core - array.ndim)]

    parts = ranked(arrays["H"], 3), ranked(arrays["R_variances"][..., 0], 2), ranked(unread, 2)
    cov = SensorCov(state_cov, *to_jax(parts))
    # The compiler drops a matrix that is not used.
    return cov if xp is np else cov.matrices()


def final_shapes(arrays: Arrays) -> Shapes:
    m, n = arrays["H"].shape[-2:]
    shapes: Shapes = {"final_mean": (n,), "final_root": (n, n), "final_scale": (m,)}
    if "directions" not in arrays:
        return shapes
    q = arrays["directions"].shape[-1]
    return shapes | {
        "final_directions": (n, q),
        "final_information": (q, q),
        "final_sums": (q,),
        "final_volume": (),
    }


def with_belief(xp: Any, model: Operands, found: Arrays, step: Any, observed: Any) -> Arrays:
    """The kernel's results, with every array of the last belief."""
    n, batch = model.laws["A"].shape[-1], found["status"].shape
    mean, root = found["final_mean"], found["final_root"]
    if model.correlated and mean.shape[-1] == n:
        mean, root = padded(xp, mean, 0, n), padded(xp, root, n, n)

    def for_each(array: Any, core: int) -> Any:
        shape = batch + array.shape[array.ndim - core :]
        return array if array.shape == shape else xp.broadcast_to(array, shape)

    found = found | {"final_mean": mean, "final_root": root, "slack": xp.zeros(root.shape, root.dtype)}
    found |= {
        "observed": for_each(xp.asarray(observed, bool), 0),
        "step": for_each(xp.asarray(step, np.int32), 0),
    }
    if "final_directions" in found:
        directions = found["final_directions"]
        found["final_directions"] = padded(xp, directions, mean.shape[-1] - directions.shape[-2])
        found |= {f"{name}_slack": xp.zeros_like(found[f"final_{name}"]) for name in ("information", "sums")}
    if model.readout is not None:
        found |= {
            f"readout_{name}": for_each(getattr(model.readout, name), k) for name, k in _READOUT.items()
        }
    return found


def belief_in(found: Arrays, model: Operands) -> Belief:
    readout = model.readout and Readout(
        *(found[f"readout_{name}"] for name in _READOUT), model.readout.skyline
    )  # type: ignore[call-arg]
    return Belief(
        found["final_mean"],
        Factored(found["final_root"], found["slack"], lower=True),
        found.get("final_directions"),
        found["final_scale"],
        found["observed"],
        found["step"],
        found["status"],
        readout,
        model.laws["A"].shape[-1],
        _information=Information._make(map(found.get, _INFORMATION)) if "final_sums" in found else None,
    )


def forecast(xp: Any, model: Operands, data: Data, start: Belief | None, steps: int) -> Forecast:
    arrays, m = posed(xp, model, data, start, steps), data.y.shape[-1]
    regular = data.seen is not None and data.lengths is None
    found = run(
        "forecast", arrays, {"observation_mean": (steps, m)}, {"observation_cov": (steps, m, m)}, regular
    )
    mean, cov, status = found["observation_mean"], found["observation_cov"], found["status"]
    if "directions" in arrays:
        unresolved = (status == 0) & xp.isinf(cov).any((-3, -2, -1))
        status = xp.where(unresolved, np.int32(Status.UNRESOLVED), status)
        mean, cov = (plus_nan(a, xp.where(unresolved, np.nan, 0).astype(a.dtype)) for a in (mean, cov))
    found = in_jax(xp, {"mean": mean, "cov": cov, "status": status}, data)
    return Forecast(found["mean"], found["cov"], found["status"], found.get("lengths"))


def smooth(xp: Any, model: Operands, data: Data, start: Belief | None, covariances: bool) -> Smoothed:
    arrays, (steps, m) = posed(xp, model, data, start), data.y.shape[-2:]
    n = arrays["A"].shape[-1]
    shared = {"cov": (steps, n, n), "lag_one_cov": (steps - 1, n, n), "observation_cov": (steps, m, m)}
    own = {"mean": (steps, n), "observation_mean": (steps, m)}
    if factored := covariances and _has_many_sensors(arrays):
        del shared["observation_cov"]
    found = run("smooth", arrays, dict(own), dict(shared) if covariances else {}, data.seen is not None)
    found = in_jax(xp, found, data)
    if factored:
        unread = xp.isnan(data.y) if data.seen is None else ~data.seen
        found["observation_cov"] = _sensor_cov(xp, arrays, found["cov"], unread)
    return assembled(
        Smoothed,
        mean=found["mean"],
        _cov=found.get("cov"),
        status=found["status"],
        lengths=found.get("lengths"),
        log_likelihood=found["log_likelihood"],
        observation_mean=found["observation_mean"],
        _observation_cov=found.get("observation_cov"),
        _lag_one_cov=found.get("lag_one_cov"),
    )
