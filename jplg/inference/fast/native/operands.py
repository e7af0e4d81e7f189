"""A linear problem as the kernel's arguments: arrays by name, each `(*batch, steps, rows, columns)`.

The functions work in NumPy for a direct call, and in JAX under a trace.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jplg._jax.vanishing import change
from jplg.core.backend import AnyArray, stop_gradient
from jplg.core.checks import broadcast_batches
from jplg.core.factored import Factored
from jplg.core.status import Status
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.fast.native.stationary import stationary_change, stationary_root
from jplg.inference.problem import check_steps
from jplg.inference.schemes.system import steps_given
from jplg.models.lds import LDS, is_plain
from jplg.models.markers import Diagonal, Diffuse, PerStep, values
from jplg.models.state_space import Readout, StateSpace

Arrays = dict[str, Any]

_SHARED_FIELDS = {"A": 2, "H": 2, "B": 2, "D": 2, "state_offset": 1, "observation_offset": 1}


class Operands(NamedTuple):
    """A model as the kernel reads it.

    Attributes:
        laws: What holds at each step.
        start: The first state.
        readout: A PLG's map to its predictive state.
        correlated: Whether a belief has room for the process noise.
        steps: The length of the model's `PerStep` arrays.
        factors: The noise and the first covariance, if the kernel is given roots of them.
    """

    laws: Arrays
    start: Arrays
    readout: Readout | None
    correlated: bool
    steps: int | None
    factors: tuple[Factored, Factored] | None = None


def shaped(array: Any, core: int, time: bool = False) -> AnyArray:
    """An array with `core` axes of its own, and perhaps one for time before them, in the kernel's shape."""
    time, array = time or isinstance(array, PerStep), values(array)
    split = array.ndim - core
    return array.reshape(*array.shape[:split], *(1,) * (not time), *array.shape[split:], *(1,) * (2 - core))


def padded(xp: Any, array: AnyArray, rows: int, columns: int = 0) -> AnyArray:
    for axis, count in ((-2, rows), (-1, columns)):
        if count:
            zeros = xp.zeros((*array.shape[:axis], count, *array.shape[axis:][1:]), array.dtype)
            array = xp.concatenate([array, zeros], axis)
    return array


def of_model(model: Any) -> Operands:
    """An LDS hands over its covariances, which the kernel factors. Other models hand over roots."""
    if not is_plain(model):
        return of_space(model.state_space())
    laws = _laws(model, _SHARED_FIELDS | {"Q": 2, "cross_cov": 2})
    if isinstance(model.R, Diagonal):
        laws["R_variances"] = shaped(model.R.variances, 1)
    else:
        laws["R"] = shaped(model.R, 2)
    start = {"initial_mean": shaped(model.initial_mean, 1)} | _first_cov(model)
    if "directions" in start:
        laws["dynamics"] = laws["A"]
    return Operands(laws, start, None, "cross_cov" in laws, model.steps)


def of_space(space: StateSpace) -> Operands:
    laws, steps = _laws(space, _SHARED_FIELDS), steps_given(space)
    laws["noise_root"] = shaped(space.noise.root, 2, space.noise_varies)
    start = {"initial_mean": shaped(space.initial_mean, 1), "initial_root": shaped(space.initial.root, 2)}
    if space.diffuse is not None:
        start["directions"], laws["dynamics"] = shaped(space.diffuse, 2), laws["A"]
    if space.status is not None:
        start["initial_status"] = shaped(space.status, 0)
    return Operands(laws, start, space.readout, space.correlated, steps, (space.noise, space.initial))


def _laws(model: Any, fields: dict[str, int]) -> Arrays:
    return {name: shaped(a, core) for name, core in fields.items() if (a := getattr(model, name)) is not None}


def _first_cov(model: LDS) -> Arrays:
    found = {}
    if isinstance(model.initial_cov, Diffuse):
        found["directions"] = shaped(model.diffuse_directions(), 2)
    if not model.starts_stationary:
        return found | {"initial_cov": shaped(model.finite_initial_cov(), 2)}
    root, status = stationary_root(*stop_gradient(model.stationary_part()))
    return found | {"initial_root": shaped(model.embedded(root), 2), "initial_status": shaped(status, 0)}


def of_belief(belief: Belief, size: int) -> Arrays:
    """The belief about its first `size` variables."""
    found = {
        "initial_mean": shaped(belief._mean[..., :size], 1),
        "initial_root": shaped(belief._spread.root[..., :size, :size], 2),
        "initial_scale": shaped(belief._scale, 1),
        "initial_status": shaped(belief.status, 0),
    }
    if belief._diffuse is None or (known := belief._information) is None:
        return found
    found |= {"directions": shaped(belief._diffuse[..., :size, :], 2), "information": shaped(known.root, 2)}
    return found | {"sums": shaped(known.sums, 1), "volume": shaped(known.volume, 0)}


def of_data(data: Data) -> Arrays:
    found = {"y": shaped(data.y, 1, time=True)}
    if data.u is not None:
        found["u"] = shaped(data.u, 1, time=True)
    return found if data.lengths is None else found | {"lengths": shaped(data.lengths, 0)}


def posed(xp: Any, model: Operands, data: Data, belief: Belief | None, ahead: int = 0) -> Arrays:
    """All the arguments for a run over the data, and some steps ahead."""
    steps = data.y.shape[-2] + ahead
    if belief is None:
        check_steps(model.steps, steps, resumed=False)
        arrays = model.laws | model.start
    else:
        arrays = resumed(xp, model, belief, steps, model.laws["A"].shape[-1])
        arrays = failing(xp, arrays, belief._observed & model.correlated, Status.INVALID_DATA)
    arrays |= of_data(data)
    return arrays if data.status is None else failing(xp, arrays, data.status != 0, data.status)


def resumed(xp: Any, model: Operands, belief: Belief, steps: int, size: int) -> Arrays:
    """The laws for some steps from the belief's own, and the belief."""
    check_steps(model.steps, steps, resumed=True)
    arrays = model.laws | of_belief(belief, size)
    if (status := model.start.get("initial_status")) is not None:
        arrays = failing(xp, arrays, status[..., 0, 0, 0] != 0, status[..., 0, 0, 0])
    if model.steps is None or model.steps == steps:
        return arrays
    rows = xp.minimum(
        shaped(belief.step, 0) + np.arange(steps, dtype=np.int32)[:, None, None], model.steps - 1
    )
    for name, array in model.laws.items():
        if array.shape[-3] > 1:
            rank = max(array.ndim, rows.ndim)
            arrays[name] = xp.take_along_axis(*(a[(None,) * (rank - a.ndim)] for a in (array, rows)), -3)
    return failing(xp, arrays, belief.step + steps > model.steps, Status.INVALID_MODEL)


def failing(xp: Any, arrays: Arrays, where: Any, code: Any) -> Arrays:
    status = shaped(xp.where(where, code, 0).astype(np.int32), 0)
    if (earlier := arrays.get("initial_status")) is not None:
        status = xp.where(earlier == 0, status, earlier)
    return arrays | {"initial_status": status}


def batch_of(arrays: Arrays) -> tuple[int, ...]:
    shapes = {array.shape[:-3] for array in arrays.values()} - {()}
    if len(shapes) < 2:
        return next(iter(shapes), ())
    labels = {"y": "y", "u": "u"}
    return broadcast_batches(
        {labels.get(name, f"the model's {name}"): array.shape[:-3] for name, array in arrays.items()}
    )


def scored(model: Any, data: Data, belief: Belief | None) -> Arrays:
    """The arrays by which the kernel differentiates, with covariances in the place of roots."""
    operands = of_model(model)
    m, n = operands.laws["H"].shape[-2:]
    if operands.factors is not None:
        noise, initial = map(_derivative_of, operands.factors)
        noise = noise.reshape(*operands.laws["noise_root"].shape[:-2], m + n, m + n)
        blocks = {"R": noise[..., :m, :m], "Q": noise[..., m:, m:], "cross_cov": noise[..., m:, :m]}
        operands = operands._replace(laws=operands.laws | blocks)
        operands.start["initial_cov"] = shaped(initial, 2)
    elif model.starts_stationary:
        operands.start["initial_cov"] = shaped(model.embedded(stationary_change(*model.stationary_part())), 2)
    arrays = posed(jnp, operands, data, belief)
    if belief is not None:
        arrays["initial_cov"] = shaped(_derivative_of(belief._spread)[..., :n, :n], 2)
    return arrays


def _derivative_of(spread: Factored) -> AnyArray:
    # A NaN root must fail by its status alone, and not also poison the gradient of a batch.
    return change(Factored(jnp.where(jnp.isfinite(spread.root), spread.root, 0), spread.slack).cov)
