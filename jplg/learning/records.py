"""A batch or a ragged list of series, held end to end on the host."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from jplg.core.checks import ArrayInput, broadcast_batches, common_dtype, concrete
from jplg.inference.data import Data, is_ragged, read_items, read_series

SPREAD = 8  # Of series that are padded to one length, the longest is at most this many times the shortest.
LITTLE_PADDING = 2**16  # Steps, which cost less than compiling for another length.


class Records:
    """K series in float64, one after another.

    Attributes:
        y: `(rows, m)`: the readings.
        u: Their inputs, zero where they were missing; or None.
        firsts: `(K,)`: the row at which each series begins.
        lengths: `(K,)`: its rows, as it was given...
        ends: ...and up to its last reading.
        invalid: `(K,)`: whether it has an infinite reading, or lacks an input. It then holds no readings.
        shape: The batch shape.
        dtype: The precision in which the caller works.
        devices: Those over which the readings were sharded, if there are several.
    """

    def __init__(self, y: ArrayInput, u: ArrayInput | None, like: PyTree = None):
        series: Any = y, u
        given = [item for data in series for item in (data if is_ragged(data) else [data])]
        self.dtype = common_dtype(*jax.tree.leaves(like), *given)
        devices = sorted(y.devices(), key=lambda device: device.id) if isinstance(y, jax.Array) else []
        self.devices = devices if len(devices) > 1 else []
        tables = {
            name: _rows(name, data) for name, data in zip("yu", series, strict=True) if data is not None
        }
        self.shape = broadcast_batches({name: table[1].shape for name, table in tables.items()})
        own = {name: np.broadcast_to(table[1], self.shape).ravel() for name, table in tables.items()}
        self.lengths = own["y"]
        if (wrong := own.get("u", self.lengths) != self.lengths).any():
            k, name = wrong.argmax(), f"u[{wrong.argmax()}]" if tables["u"][1].ndim else "u"
            raise ValueError(
                f"{name} must have {own['y'][k]} rows, one for each row of y; got {own['u'][k]}."
            )
        self.firsts = np.cumsum(self.lengths) - self.lengths
        time = np.arange(self.lengths.sum()) - self.each_row(self.firsts)

        def spread(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            firsts = np.cumsum(lengths).reshape(lengths.shape) - lengths
            return rows[self.each_row(np.broadcast_to(firsts, self.shape).ravel()) + time].astype(float)

        self.y, self.u = spread(*tables["y"]), spread(*tables["u"]) if "u" in tables else None
        ends = np.maximum.reduceat(np.where(np.isnan(self.y).all(1), 0, time + 1), self.firsts)
        wrong = np.isinf(self.y).any(1)
        if self.u is not None:
            wrong |= ~np.isfinite(self.u).all(1) & (time < self.each_row(ends))
            self.u[~np.isfinite(self.u)] = 0
        self.invalid = np.logical_or.reduceat(wrong, self.firsts)
        self.y[self.each_row(self.invalid)] = np.nan
        self.ends = np.where(self.invalid, 0, ends).astype(np.int32)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def channels(self) -> int:
        return self.y.shape[1]

    @property
    def inputs(self) -> int:
        return 0 if self.u is None else self.u.shape[1]

    def each_row(self, values: np.ndarray) -> np.ndarray:
        """Each series' value, for each of its rows."""
        return np.repeat(values, self.lengths)

    def padded(self, series: Int[np.ndarray, "..."], length: int, dtype: Any) -> Data:
        """These series at one length."""
        inside = np.arange(length) < self.ends[series, None]
        rows = np.where(inside, self.firsts[series, None] + np.arange(length), 0)
        y = np.where(inside[..., None], self.y[rows], np.nan).astype(dtype)
        u = None if self.u is None else np.where(inside[..., None], self.u[rows], 0).astype(dtype)
        return Data(y, u, ends=self.ends[series])

    def joined(self, owner: Int[np.ndarray, " K"]) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
        """For each owner, the readings and the inputs of its series, one after another."""
        ends = np.maximum(self.ends, 1)
        rows = np.flatnonzero(np.arange(len(self.y)) < self.each_row(self.firsts + ends))
        rows = rows[np.argsort(self.each_row(owner)[rows], stable=True)]
        edges = np.cumsum(np.bincount(owner, ends)).astype(int)[:-1]
        return np.split(self.y[rows], edges), None if self.u is None else np.split(self.u[rows], edges)

    def refuse_invalid(self) -> None:
        if self.invalid.any():
            where = f" in series {self.invalid.argmax()}" * bool(self.shape)
            raise ValueError(f"y has an infinite reading{where}, or u is not finite up to the last reading.")


def _rows(name: str, series: ArrayInput) -> tuple[Float[np.ndarray, "rows width"], Int[np.ndarray, "..."]]:
    """All the rows, and how many each series has, in the batch's shape."""
    if is_ragged(series):
        items = list(map(np.asarray, read_items(name, series)))
        return np.concatenate(items), np.array([len(item) for item in items])
    array = np.asarray(read_series(name, series)[0])
    return array.reshape(-1, array.shape[-1]), np.full(array.shape[:-2], array.shape[-2])


def read_groups(groups: ArrayInput, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], Int[np.ndarray, " K"]]:
    """The sorted labels, and the place among them of each series' own."""
    if not concrete(groups):
        raise TypeError("groups is traced, but must be known. Close over it.")
    if not shape or (labels := np.asarray(groups)).shape != shape:
        raise ValueError(
            f"groups must have a label for each series of y, whose batch shape is {shape}; got shape "
            f"{np.shape(groups)}. Pass y as (K, T, m), or as a list of (T, m) arrays."
        )
    given = np.asarray(groups, object).ravel().tolist() if labels.dtype.kind in "OU" else labels.ravel()
    # Of pandas' missing value, `label != label` is neither true nor false.
    missing = [label is None or str(label != label) != "False" for label in given]
    if any(missing):
        raise ValueError(f"groups has no label for series {missing.index(True)}. Label it, or leave it out.")
    if len({isinstance(label, str) for label in given}) > 1:
        raise TypeError("groups mixes text and numbers, which cannot be sorted. Use labels of one kind.")
    found, owner = np.unique(labels.ravel(), return_inverse=True)
    return tuple(found if found.dtype.kind in "mM" else found.tolist()), owner


def with_one_batch(y: ArrayInput, u: ArrayInput | None, batch: tuple[int, ...] = ()) -> tuple[Any, Any]:
    """Readings and inputs, traced or not, as arrays that have the same batch axes, and at least these."""
    given = [None if a is None else read_series(name, a)[0] for name, a in (("y", y), ("u", u))]
    shapes = {name: a.shape[:-2] for name, a in zip("yu", given, strict=True) if a is not None}
    batch, xp = np.broadcast_shapes(batch, broadcast_batches(shapes)), np if concrete(given) else jax.numpy
    return tuple(jax.tree.map(lambda array: xp.broadcast_to(array, batch + array.shape[-2:]), given))


def by_group(y: Any, u: Any, groups: ArrayInput) -> tuple[tuple[Any, ...], list[tuple[Any, Any]]]:
    """The sorted labels, and each one's readings and inputs. Ragged lists stay so."""
    ragged = is_ragged(y) and (u is None or (is_ragged(u) and len(u) == len(y)))
    y, u = (y, u) if ragged else with_one_batch(y, u)
    labels, owner = read_groups(groups, (len(y),) if ragged else y.shape[:-2])

    def chosen(series: Any, members: np.ndarray) -> Any:
        if series is None or ragged:
            return series and [series[k] for k in members]
        return series.reshape(-1, *series.shape[-2:])[members]

    members = (np.flatnonzero(owner == group) for group in range(len(labels)))
    return labels, [(chosen(y, own), chosen(u, own)) for own in members]


def mostly_padding(y: Any, u: Any) -> bool:
    """Whether the data are known ragged lists, which would take far more room at one length."""
    if not (is_ragged(y) and (u is None or is_ragged(u))):
        return False
    lengths = [len(item) for item in y]
    return len(y) * max(lengths) > max(SPREAD * sum(lengths), LITTLE_PADDING) and concrete(y, u)


def rounded_up(count: int) -> int:
    """One of four sizes in each doubling, so that similar data share a compilation."""
    step = 2 ** max(count.bit_length() - 3, 0)
    return step * math.ceil(count / step)
