"""Reading observations and inputs as people hold them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import (
    ArrayInput,
    as_float,
    as_numpy,
    cast,
    check_count,
    common_dtype,
    concrete,
    first_index,
    full_precision,
)
from jplg.core.pytrees import quick_pytree
from jplg.core.status import Status, flag


class Sizes(NamedTuple):
    """What a model asks of the data. `inputs` is 0 if it takes none, and None if it takes any."""

    channels: int | None = None
    inputs: int | None = None


_ANY_SIZES = Sizes()

MOST_PADDING = 2**26
"""Beyond this many numbers, a ragged list that would be nearly all padding is refused."""


@quick_pytree("irregular")
@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """Observations and inputs as arrays of one precision.

    Attributes:
        y: The readings, NaN where missing.
        u: The inputs, zero where they were NaN.
        lengths: The number of rows of each item of a ragged list.
        seen: Which readings there are, if that is known to be the same for the whole batch.
        status: `INVALID_DATA` where a traced `u` is missing before the last reading.
        ends: For each trajectory, a row from which it has no more readings.
        irregular: Whether gaps before `ends` differ between trajectories, if that is known.
    """

    y: Float[AnyArray, "... T m"]
    u: Float[AnyArray, "... _T l"] | None = None
    lengths: Int[AnyArray, "..."] | None = None
    seen: Bool[AnyArray, "T m"] | None = None
    status: Int[AnyArray, "..."] | None = None
    ends: Int[AnyArray, "..."] | None = None
    irregular: bool | None = None

    @property
    def regular(self) -> bool:
        """Whether one run of the covariances is known to serve every trajectory's likelihood."""
        return self.seen is not None or self.irregular is False


def read_data(
    y: ArrayInput,
    u: ArrayInput | None = None,
    sizes: Sizes = _ANY_SIZES,
    like: Any = None,
    ahead: int = 0,
    on_host: bool = False,
) -> Data:
    """Check the data and make arrays of them.

    Args:
        y: Readings, `(..., T, m)`, `(T,)` or a list of `(T_i, m)`.
        u: Inputs, in the same form, with `ahead` more rows.
        sizes: The model's numbers of channels and inputs.
        like: A model, whose precision takes part in choosing the result's.
        ahead: How many steps will be forecast. If any, no input may be missing.
        on_host: Whether arrays that came from the host may stay NumPy's, which saves a transfer.
    """
    dtype = common_dtype(*jax.tree.leaves(like), *_items(y), *_items(u))
    y, lengths = read_series("y", y)
    y = cast(y, dtype)
    check_width("y", y, sizes.channels, "channel")
    check_presence(u, sizes.inputs)
    data = _with_pattern(y, lengths)
    if u is not None:
        u, input_lengths = read_series("u", u)
        check_width("u", u, sizes.inputs, "input")
        _check_rows(y, lengths, u, input_lengths, ahead)
        u, status = _fill_inputs(y, lengths, cast(u, dtype), ahead)
        data = dataclasses.replace(data, u=u, status=status)
    return data if on_host else to_jax(data)


def read_inputs(u: ArrayInput | None, steps: int, sizes: Sizes, like: Any) -> Data | None:
    """Inputs for `steps` steps that have no readings."""
    check_presence(u, sizes.inputs)
    if u is None:
        return None
    dtype = common_dtype(*jax.tree.leaves(like), *_items(u))
    u, lengths = read_series("u", u)
    check_width("u", u, sizes.inputs, "input")
    if u.shape[-2] != steps:
        raise ValueError(f"u must have {steps} rows, one for each step; got shape {u.shape}.")
    y = np.zeros((0, sizes.channels or 1), dtype)
    u, status = _fill_inputs(y, None if lengths is None else lengths - steps, cast(u, dtype), steps)
    return to_jax(Data(y, u, lengths, None, status))


def is_ragged(series: Any) -> bool:
    """A list is a ragged batch only if its items are 2-D."""
    return isinstance(series, list | tuple) and len(series) > 0 and all(_rank(item) == 2 for item in series)


def _rank(item: Any) -> int:
    if isinstance(item, list | tuple):
        return 1 + (_rank(item[0]) if item else 0)
    return np.ndim(item)


def _items(series: Any) -> list[Any]:
    return list(series) if isinstance(series, list | tuple) else [series]


def read_floats(name: str, value: ArrayInput) -> Float[AnyArray, "..."]:
    """As `as_float`, but what is on the host stays there."""
    if type(value) is np.ndarray and value.dtype in (np.float32, np.float64):
        return value
    on_host = value is not None and not isinstance(value, jax.Array) and concrete(value)
    return as_numpy(name, value) if on_host else as_float(name, value)


def read_series(name: str, series: ArrayInput) -> tuple[Float[AnyArray, "... T width"], np.ndarray | None]:
    """One array, padded with NaN if it came as a ragged list, and then the items' lengths."""
    if is_ragged(series):
        return _pad(name, series)
    if isinstance(series, list | tuple) and len({len(row) for row in series if _rank(row)}) > 1:
        raise ValueError(
            f"{name} is a list of rows of unequal length. For a ragged batch, give each trajectory as a "
            "2-D array: (T, 1) if there is one channel."
        )
    array = read_floats(name, series)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have shape (..., T, width) and not be empty, got {array.shape}.")
    if array.ndim > 1:
        return array, None
    with jax.ensure_compile_time_eval():
        return _inspectable(array)[:, None], None


def read_items(name: str, series: Any) -> list[Float[AnyArray, "_T width"]]:
    """Those of a ragged list."""
    items = [read_floats(f"{name}[{i}]", item) for i, item in enumerate(series)]
    for i, item in enumerate(items):
        if item.shape[1] != (width := items[0].shape[1]) or item.size == 0:
            raise ValueError(f"{name}[{i}] must have shape (T, {width}) and not be empty, got {item.shape}.")
    return items


def _pad(name: str, series: Any) -> tuple[Float[AnyArray, "K T width"], np.ndarray]:
    xp, items = np if concrete(series) else jnp, read_items(name, series)
    width, longest = items[0].shape[1], max(map(len, items))
    lengths = np.array([len(item) for item in items], np.int32)
    if len(items) * longest * width > max(MOST_PADDING, 100 * width * lengths.sum(dtype=int)):
        raise ValueError(
            f"{name} has {len(items):,} items of {lengths.mean():,.0f} rows on average, and one of "
            f"{longest:,}. At one length they would be over 99% padding: pass the long ones separately."
        )
    filler = xp.full((longest, width), np.nan, np.float32)
    padded = xp.concatenate([part for item in items for part in (item, filler[len(item) :])])
    return padded.reshape(len(items), longest, width), lengths


def check_width(name: str, series: Float[AnyArray, "..."], wanted: int | None, noun: str) -> None:
    if wanted is None or series.shape[-1] == wanted:
        return
    hint = ""
    if series.ndim > 1 and series.shape[-2] == wanted:
        hint = " It looks transposed: time comes before the last axis."
    elif wanted == 1:
        hint = f" For a batch of series with one {noun}, pass {name}[..., None]."
    raise ValueError(
        f"{name} must have shape (..., T, {wanted}), as the model has {wanted} {noun}(s); "
        f"got {series.shape}.{hint}"
    )


def check_presence(u: Any, inputs: int | None) -> None:
    if u is None and inputs:
        raise ValueError(f"u is required, as the model takes {inputs} input(s); got None.")
    if u is not None and inputs == 0:
        raise ValueError("u was given, but the model takes no inputs: it has neither B nor D. Leave u out.")


def _inspectable(array: Any) -> Any:
    """On the CPU, a NumPy view, since looking at that needs no compilation. Elsewhere, the array."""
    if not isinstance(array, jax.Array) or not concrete(array):
        return array
    return np.asarray(array) if [device.platform for device in array.devices()] == ["cpu"] else array


def _with_pattern(y: Float[AnyArray, "... T m"], lengths: AnyArray | None) -> Data:
    """Refuse infinite readings, and find what the trajectories' gaps have in common."""
    if not concrete(y):
        return Data(y, lengths=lengths, ends=lengths)
    values = _inspectable(y)
    if isinstance(values, np.ndarray) and np.isfinite(np.vdot(values, values)):  # the usual case, in one pass
        return Data(y, lengths=lengths, seen=np.ones(y.shape[-2:], bool))
    return _with_gaps(y, values, lengths)


@jax.ensure_compile_time_eval()
def _with_gaps(y: AnyArray, values: AnyArray, lengths: AnyArray | None) -> Data:
    answers, always, ends = (_gaps if isinstance(values, np.ndarray) else _gaps_on_device)(values)
    infinite, common, padded = np.asarray(answers)
    if infinite:
        raise ValueError(
            "y must be finite, or NaN where a reading is missing; got an infinite value at index "
            f"{first_index(np.isinf(np.asarray(values)))} in {y.dtype}."
        )
    if common:
        return Data(y, lengths=lengths, seen=always)
    return Data(y, lengths=lengths, ends=ends if padded else None, irregular=not padded)


def _gaps(y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray | None]:
    """Whether any reading is infinite, the gaps are common, and they are all padding; then where they are.

    The answers come in one array, so that an accelerator is waited for once.
    """
    xp = namespace(y)
    # Readings too large to square make their trajectory fail, which the shortcuts do not allow for.
    tame = ~(abs(y) >= np.sqrt(np.finfo(y.dtype).max)).any()
    seen, batch = ~xp.isnan(y), tuple(range(y.ndim - 2))
    always, ends, padded = seen.all(batch), None, False
    if batch:
        ends = seen.all(-1).sum(-1, dtype=np.int32)
        padded = (seen == (xp.arange(y.shape[-2], dtype=np.int32) < ends[..., None])[..., None]).all()
    common = (always == seen.any(batch)).all()
    return xp.stack([xp.isinf(y).any(), tame & common, tame & padded]), always, ends


_gaps_on_device = jax.jit(full_precision(_gaps))


def _check_rows(y: AnyArray, lengths: Any, u: AnyArray, input_lengths: Any, ahead: int) -> None:
    each = "one for each row of y" + (f" and each of the {ahead} steps ahead" if ahead else "")
    if input_lengths is not None:
        if y.ndim != 3 or len(y) != len(u):
            raise ValueError(f"u is a list of {len(u)} trajectories, so y must be too; got shape {y.shape}.")
        wanted = (np.full(len(y), y.shape[1]) if lengths is None else np.asarray(lengths)) + ahead
        if (wrong := np.asarray(input_lengths) != wanted).any():
            (i,) = first_index(wrong)
            raise ValueError(
                f"u[{i}] must have {wanted[i]} rows, {each}; got {np.asarray(input_lengths)[i]}."
            )
    elif u.shape[-2] != y.shape[-2] + ahead:
        raise ValueError(f"u must have {y.shape[-2] + ahead} rows, {each}; got shape {u.shape}.")
    try:
        np.broadcast_shapes(y.shape[:-2], u.shape[:-2])
    except ValueError:
        raise ValueError(f"The batch axes of y and u must broadcast, got {y.shape} and {u.shape}.") from None


@jax.ensure_compile_time_eval()
def _fill_inputs(y: AnyArray, lengths: Any, u: AnyArray, ahead: int) -> tuple[AnyArray, AnyArray | None]:
    """Zero the inputs that are missing where that is allowed, and refuse or flag the others."""
    inputs = _inspectable(u)
    if concrete(u) and inputs.__array_namespace__().isfinite(inputs).all():
        return u, None
    y, u = _inspectable(y), inputs
    xp = namespace(y, u, lengths)
    rows = xp.arange(u.shape[-2])
    if ahead:
        needed = (y.shape[-2] if lengths is None else lengths[:, None]) + ahead
    else:
        needed = xp.where(xp.isnan(y).all(-1), 0, rows + 1).max(-1, keepdims=True)
    wrong = (xp.isnan(u).any(-1) & (rows < needed)) | xp.isinf(u).any(-1)
    if concrete(wrong) and wrong.any():
        raise ValueError(
            f"u must be finite{'' if ahead else ' up to the last reading'}, got NaN or infinity in "
            f"the row at index {first_index(np.asarray(wrong))}. Only readings may be missing."
        )
    status = None if concrete(wrong) else flag(wrong.any(-1), Status.INVALID_DATA)
    return xp.where(xp.isfinite(u), u, 0), status


def by_step(
    step: ArrayInput, rows: ArrayInput, steps: int, *, fill: ArrayInput = np.nan
) -> Float[np.ndarray, "T width"]:
    """Put the rows that share a step side by side, as that step's readings or inputs.

    Args:
        step: The step of each row, in any order. Rows of one step keep their order.
        rows: `(N, k)`, or `(N,)`.
        steps: The number of steps.
        fill: What an empty slot holds: a scalar, or one row. Readings need NaN. Inputs need a value at which
            `h` is defined, such as a real landmark's position.

    Returns:
        `(steps, S * k)`, where S is the most rows that any step has.

    Example:
        >>> jplg.by_step([2, 0, 2], [5.0, 6.0, 7.0], steps=3).tolist()
        [[6.0, nan], [nan, nan], [5.0, 7.0]]
    """
    steps = check_count("steps", steps)
    step, rows, fill = as_numpy("step", step), as_numpy("rows", rows), as_numpy("fill", fill)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or step.shape != rows.shape[:1]:
        raise ValueError(
            f"step and rows must have shapes (N,) and (N, k), got {step.shape} and {rows.shape}."
        )
    if fill.shape not in ((), rows.shape[1:]):
        raise ValueError(f"fill must be a scalar or have shape {rows.shape[1:]}, got {fill.shape}.")
    if (wrong := ~np.isin(step, np.arange(steps))).any():
        raise ValueError(f"step must hold whole numbers from 0 to {steps - 1}, got {step[wrong][0]}.")
    order = np.argsort(step, kind="stable")
    index = step[order].astype(int)
    slot = np.arange(len(index)) - np.searchsorted(index, index)
    table = np.full((steps, slot.max(initial=0) + 1, rows.shape[1]), fill, rows.dtype)
    table[index, slot] = rows[order]
    return table.reshape(steps, -1)
