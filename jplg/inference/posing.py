"""A linear problem as every back end takes it: arrays by name, each `(*batch, steps, rows, columns)`.

The names are those of native/call.h. Where a root is given, the covariance beside it is zero in value, and
carries derivatives. The functions work in NumPy for a direct call of the kernel, and in JAX under a trace.
"""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jplg.core.backend import AnyArray, namespace, once_per_model, stop_gradient
from jplg.core.checks import broadcast_batches
from jplg.core.factored import Factored
from jplg.core.lyapunov import stationary
from jplg.core.status import Status
from jplg.inference.belief import INFORMATION, PARTS, READOUT, Belief, pack
from jplg.inference.data import Data
from jplg.inference.problem import check_steps
from jplg.models.lds import LDS, is_plain
from jplg.models.markers import Diagonal, Diffuse, PerStep, values
from jplg.models.state_space import StateSpace

Arrays = dict[str, Any]

FEW_SENSORS = 16
"""With more independent sensors than this, their covariance is formed only if it is asked for."""

FOR_COVARIANCES = {
    *("A", "H", "Q", "R", "R_variances", "cross_cov", "noise_root", "initial_cov", "initial_root"),
    *("directions", "dynamics", "information", "volume", "initial_scale", "readout_matrix", "readout_cov"),
}
"""The arguments on which the covariances depend, besides the gaps."""

_AFFINE = {"A": 2, "H": 2, "B": 2, "D": 2, "state_offset": 1, "observation_offset": 1}


class Operands(NamedTuple):
    """A model in that form.

    Attributes:
        laws: What holds at each step.
        start: The first state.
        readout: A PLG's map to its predictive state, with no axis for time. Other models' is empty.
        correlated: Whether a belief has room for the process noise.
        steps: The length of the model's `PerStep` arrays.
    """

    laws: Arrays
    start: Arrays
    readout: Arrays
    correlated: bool
    steps: int | None


def shaped(array: Any, core: int, time: bool = False) -> AnyArray:
    """An array with `core` axes of its own, perhaps after one for time, in the shape of a problem's."""
    time, array = time or isinstance(array, PerStep), values(array)
    split = array.ndim - core
    return array.reshape(*array.shape[:split], *(1,) * (not time), *array.shape[split:], *(1,) * (2 - core))


def padded(array: AnyArray, rows: int, columns: int = 0) -> AnyArray:
    xp = namespace(array)
    for axis, count in ((-2, rows), (-1, columns)):
        if count:
            zeros = xp.zeros((*array.shape[:axis], count, *array.shape[axis:][1:]), array.dtype)
            array = xp.concatenate([array, zeros], axis)
    return array


def of_model(model: Any) -> Operands:
    """An LDS hands over its covariances, which a back end factors. Other models hand over roots."""
    if not is_plain(model):
        return _of_space(model if isinstance(model, StateSpace) else model.state_space())
    laws = _laws(model, _AFFINE | {"Q": 2, "cross_cov": 2})
    if isinstance(model.R, Diagonal):
        laws["R_variances"] = shaped(model.R.variances, 1)
    else:
        laws["R"] = shaped(model.R, 2)
    start = {"initial_mean": shaped(model.initial_mean, 1)} | _first_cov(model)
    if "directions" in start:
        laws["dynamics"] = stop_gradient(laws["A"])
    return Operands(laws, start, {}, "cross_cov" in laws, model.steps)


@once_per_model
def of_known_model(model: Any) -> Operands:
    """The same in NumPy."""
    found = of_model(jax.tree.map(np.asarray, model if is_plain(model) else model.state_space()))
    if (R := found.laws.get("R")) is not None and R.shape[-1] > FEW_SENSORS:
        variances = np.diagonal(R, axis1=-2, axis2=-1)[..., None]
        if np.count_nonzero(variances) == np.count_nonzero(R):
            return found._replace(laws=without(found.laws, "R") | {"R_variances": variances.copy()})
    return found


def _of_space(space: StateSpace) -> Operands:
    laws, m, noise = _laws(space, _AFFINE), values(space.H).shape[-2], _frozen(space.noise)
    laws["noise_root"] = shaped(noise.root, 2, space.noise_varies)
    if noise.slack is not None:
        slack = shaped(noise.slack, 2, space.noise_varies)
        laws |= {"R": slack[..., :m, :m], "Q": slack[..., m:, m:]}
        laws |= {"cross_cov": slack[..., m:, :m]} if space.correlated else {}
    start = {"initial_mean": shaped(space.initial_mean, 1)} | _first_root(
        _frozen(space.initial), space.status
    )
    if space.diffuse is not None:
        start["directions"], laws["dynamics"] = shaped(space.diffuse, 2), stop_gradient(laws["A"])
    readout = dict(zip(READOUT, jax.tree.leaves(space.readout), strict=False))
    return Operands(laws, start, readout, space.correlated, space.steps)


def _frozen(cov: Factored) -> Factored:
    """The kernel makes a root triangular by itself, and NumPy takes no derivatives."""
    return Factored(cov.root) if isinstance(cov.root, np.ndarray) else cov.frozen()


def _laws(model: Any, fields: dict[str, int]) -> Arrays:
    return {name: shaped(a, core) for name, core in fields.items() if (a := getattr(model, name)) is not None}


def _first_cov(model: LDS) -> Arrays:
    found = (
        {"directions": shaped(model.diffuse_directions(), 2)}
        if isinstance(model.initial_cov, Diffuse)
        else {}
    )
    if not model.starts_stationary:
        return found | {"initial_cov": shaped(model.finite_initial_cov(), 2)}
    cov, status = stationary(*model.stationary_part())
    return found | _first_root(jax.tree.map(model.embedded, cov), status)


def _first_root(cov: Factored, status: Any) -> Arrays:
    parts = {"initial_root": (cov.root, 2), "initial_cov": (cov.slack, 2), "initial_status": (status, 0)}
    return {name: shaped(array, core) for name, (array, core) in parts.items() if array is not None}


def of_readout(model: Operands) -> Arrays:
    return {name: shaped(array, READOUT[name]) for name, array in model.readout.items()}


def of_belief(belief: Belief, size: int) -> Arrays:
    """The belief about its first `size` variables. Its `initial_scale` marks a root that has derivatives."""
    own = belief._arrays
    found = _first_root(
        Factored(*(own[name][..., :size, :size] for name in ("root", "slack"))), belief.status
    )
    found["initial_mean"] = shaped(belief._mean[..., :size], 1)
    found["initial_scale"] = shaped(stop_gradient(own["scale"]), 1)
    if "information" not in own:
        return found
    found["directions"] = shaped(own["directions"][..., :size, :], 2)
    return found | {name: shaped(own[name], core) for name, core in INFORMATION.items()}


def posed(model: Operands, data: Data, belief: Belief | None, ahead: int = 0) -> Arrays:
    """All the arguments for a run over the data, and some steps ahead."""
    steps = data.y.shape[-2] + ahead
    if belief is None:
        check_steps(model.steps, steps, resumed=False)
        return model.laws | with_data(model.start, data)
    arrays = resumed(model, belief, steps, model.laws["A"].shape[-1])
    if model.correlated:
        arrays = failing(arrays, belief._observed, Status.INVALID_DATA)
    return with_data(arrays, data)


def with_data(arrays: Arrays, data: Data) -> Arrays:
    arrays = arrays | {"y": shaped(data.y, 1, time=True)}
    if data.u is not None:
        arrays["u"] = shaped(data.u, 1, time=True)
    if data.lengths is not None:
        arrays["lengths"] = shaped(data.lengths, 0)
    if data.seen is not None and not isinstance(data.y, np.ndarray):  # The kernel finds the gaps by itself.
        arrays["seen"] = shaped(data.seen, 1, time=True)
    return arrays if data.status is None else failing(arrays, data.status != 0, data.status)


def resumed(model: Operands, belief: Belief, steps: int, size: int) -> Arrays:
    """The laws for some steps from the belief's own, and the belief."""
    check_steps(model.steps, steps, resumed=True)
    arrays, xp = model.laws | of_belief(belief, size), namespace(belief.step)
    if (status := model.start.get("initial_status")) is not None:
        arrays = failing(arrays, status[..., 0, 0, 0] != 0, status[..., 0, 0, 0])
    if model.steps is None or model.steps == steps:
        return arrays
    rows = xp.minimum(
        shaped(belief.step, 0) + np.arange(steps, dtype=np.int32)[:, None, None], model.steps - 1
    )
    for name, array in model.laws.items():
        if array.shape[-3] > 1:
            rank = max(array.ndim, rows.ndim)
            arrays[name] = xp.take_along_axis(*(a[(None,) * (rank - a.ndim)] for a in (array, rows)), -3)
    return failing(arrays, belief.step + steps > model.steps, Status.INVALID_MODEL)


def failing(arrays: Arrays, where: Any, code: Any) -> Arrays:
    xp = namespace(where, earlier := arrays.get("initial_status"))
    status = shaped(xp.where(where, code, 0).astype(np.int32), 0)
    return arrays | {"initial_status": status if earlier is None else xp.where(earlier == 0, status, earlier)}


def without(arrays: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in arrays.items() if name not in names}


def batch_of(arrays: Arrays) -> tuple[Any, ...]:
    shapes = {array.shape[:-3] for array in arrays.values()} - {()}
    if len(shapes) < 2:
        return next(iter(shapes), ())
    with contextlib.suppress(ValueError):  # Only the error needs the names.
        return jax.lax.broadcast_shapes(*shapes)
    labels = {"y": "y", "u": "u"}
    return broadcast_batches(
        {labels.get(name, f"the model's {name}"): array.shape[:-3] for name, array in arrays.items()}
    )


def for_start(model: Operands) -> Arrays:
    """A step that reads nothing and moves nothing, so that its last belief is the model's first."""
    H = model.laws["H"][..., :1, :, :]
    (m, n), dtype, batch = H.shape[-2:], H.dtype, batch_of(model.laws | model.start)
    still = {"A": np.eye(n, dtype=dtype)[None], "H": H, "Q": np.zeros((1, n, n), dtype)}
    still |= {"dynamics": still["A"]} if "directions" in model.start else {}
    unread = namespace(H).full((*batch, 1, m, 1), np.nan, dtype)
    return still | model.start | {"R_variances": np.ones((1, m, 1), dtype), "y": unread}


def for_update(model: Operands, data: Data, belief: Belief) -> Arrays:
    """An update, as a step that moves nothing. With correlated noises it leaves a belief about (x, w)."""
    size = belief._mean.shape[-1]
    arrays = without(resumed(model, belief, 1, size), "B", "state_offset", *(["D"] if data.u is None else []))
    # Only a step's first reading shares noise with the process.
    drawn = ~namespace(data.y).isnan(data.y).all((-2, -1)) & ~belief._observed if model.correlated else None
    arrays = _with_process_noise(arrays, size, drawn, last=True)
    return with_data(unchecked(arrays) | {"A": np.eye(size, dtype=data.y.dtype)[None]}, data)


def unchecked(arrays: Arrays) -> Arrays:
    """For steps that are not the model's own. A precise state that one holds still has lost no move."""
    return (
        arrays | {"unchecked": np.ones((1, 1, 1), np.float32)} if arrays["H"].dtype == np.float32 else arrays
    )


def for_predict(model: Operands, data: Data, belief: Belief) -> Arrays:
    """A prediction, as a step whose readings are missing."""
    size = belief._mean.shape[-1]
    arrays = without(
        resumed(model, belief, 1, size), "D", "observation_offset", *(["B"] if data.u is None else [])
    )
    if model.correlated:
        n, arrays = size // 2, _with_process_noise(arrays, size, ~belief._observed, last=False)
        arrays["A"] = padded(arrays["A"], n, n) + np.eye(size, k=n, dtype=data.y.dtype)
        arrays |= {name: padded(arrays[name], n) for name in ("B", "state_offset") if name in arrays}
    return with_data(arrays, data)


def _with_process_noise(arrays: Arrays, size: int, drawn: Any, last: bool) -> Arrays:
    """Arguments for `size` states, whose first or `last` n get the process noise where it is `drawn`."""
    (m, n), dtype, xp = arrays["H"].shape[-2:], arrays["H"].dtype, namespace(arrays["H"], drawn)
    place = np.eye(size, n, k=(n - size) * last, dtype=dtype)
    arrays = arrays | {"H": padded(arrays["H"], 0, size - n)}
    if "dynamics" in arrays:
        arrays["dynamics"] = padded(arrays["dynamics"], size - n, size - n)

    def if_drawn(array: AnyArray, always: Any = False) -> AnyArray:
        # This comes last, so that a compiled step finds everything else about a known model constant.
        return xp.where(always if drawn is None else shaped(drawn, 0) | always, array, dtype.type(0))

    def spaced(rows: AnyArray) -> AnyArray:
        return xp.concatenate([rows[..., :m, :], place @ rows[..., m:, :]], -2)

    if (root := arrays.get("noise_root")) is not None:
        root = spaced(root.mT).mT if root.shape[-1] == m + n else root  # So that a triangle stays one.
        arrays["noise_root"] = if_drawn(spaced(root), np.arange(m + size)[:, None] < m)
    if "Q" in arrays:
        arrays["Q"] = (
            np.zeros((1, n, n), dtype) if drawn is None else if_drawn(place @ arrays["Q"] @ place.mT)
        )
    if "cross_cov" in arrays:
        arrays["cross_cov"] = if_drawn(place @ arrays["cross_cov"])
    return arrays


def final_shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    """Those of one trajectory's last belief."""
    m, n = arrays["H"].shape[-2:]
    shapes = {"mean": (n,), "root": (n, n), "slack": (n, n), "scale": (m,)}
    if "directions" in arrays:
        q = arrays["directions"].shape[-1]
        shapes |= {"directions": (n, q)} | {name: (q,) * core for name, core in INFORMATION.items()}
    return {f"final_{name}": shape for name, shape in shapes.items()}


def last_belief(model: Operands, found: Arrays, step: Any, observed: Any) -> Belief:
    """From a pass's results."""
    n, batch, xp = model.laws["A"].shape[-1], found["status"].shape, namespace(found["status"])
    own = {name: found[key] for name in ("mean", *PARTS) if (key := f"final_{name}") in found}
    if model.correlated and own["mean"].shape[-1] == n:
        room = {"mean": (0, n), "root": (n, n), "slack": (n, n), "directions": (n, 0)}
        own |= {name: padded(own[name], *extra) for name, extra in room.items() if name in own}

    def for_each(value: Any, dtype: Any) -> Any:
        array = xp.asarray(value, dtype)
        return array if array.shape == batch else xp.broadcast_to(array, batch)

    own["observed"] = for_each(observed, own["mean"].dtype) if model.correlated else None
    packed, layout = pack(own | model.readout | {"scale": stop_gradient(own["scale"])}, batch)
    fields = own["mean"], packed, for_each(step, np.int32), found["status"], layout, n
    return Belief(*fields, rejected=found.get("final_rejected"))
