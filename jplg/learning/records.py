"""Series held apart on the host, and compiled functions run on any few of them in chunks of a fixed shape."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jplg._jax.placing import default_platform
from jplg.core.backend import AnyArray
from jplg.core.checks import ArrayInput, as_numpy, check_count, common_dtype, concrete
from jplg.inference.data import Data, is_ragged
from jplg.models.markers import PerStep

_WIDEST_ON_CPU, _WIDEST = 128, 4096  # Series in a chunk.
_MOST_STEPS = 2**20  # In a chunk, unless one series has more.
_SPREAD = 8  # The longest series of a chunk is at most this many times the shortest.
_LITTLE_PADDING = 2**16  # Steps, which cost less than compiling for another length.


class Records:
    """A batch or a ragged list as K series, in float64.

    Attributes:
        y: K arrays of readings, each as long as it was given.
        u: Their inputs, zero where they were missing; or None.
        shape: The batch shape.
        dtype: The precision in which the caller works.
        ends: `(K,)`: the row after each one's last reading.
        readings: `(K,)`: how many scalars each has.
        invalid: `(K,)`: whether it has an infinite reading, or lacks an input. It then holds no readings.
    """

    def __init__(self, y: ArrayInput, u: ArrayInput | None, like: PyTree = None):
        series: Any = y, u
        given = [item for data in series for item in (data if is_ragged(data) else [data])]
        self.dtype = common_dtype(*jax.tree.leaves(like), *given)
        self.devices = sorted(y.devices(), key=lambda device: device.id) if isinstance(y, jax.Array) else []
        self.y, self.shape = _split("y", y)
        self.u = None if u is None else self._inputs(*_split("u", u))
        self.ends, self.invalid = np.zeros(len(self), np.int32), np.zeros(len(self), bool)
        for k, record in enumerate(self.y):
            end = np.flatnonzero(~np.isnan(record).all(1)).max(initial=-1) + 1
            self.invalid[k] = np.isinf(record).any()
            if self.u is not None:
                known = np.isfinite(self.u[k])
                self.invalid[k] |= not known[:end].all()
                self.u[k] = np.where(known, self.u[k], 0)
            self.ends[k], self.y[k] = (0, np.full_like(record, np.nan)) if self.invalid[k] else (end, record)
        self.readings = np.array([np.count_nonzero(~np.isnan(record)) for record in self.y])

    def __len__(self) -> int:
        return len(self.y)

    @property
    def channels(self) -> int:
        return self.y[0].shape[1]

    @property
    def inputs(self) -> int:
        return 0 if self.u is None else self.u[0].shape[1]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """`(K, m)`: each channel's largest magnitude."""
        return np.array([np.fmax.reduce(np.abs(record), initial=0) for record in self.y])

    def refuse_invalid(self) -> None:
        if self.invalid.any():
            where = f" in series {self.invalid.argmax()}" * bool(self.shape)
            raise ValueError(f"y has an infinite reading{where}, or u is not finite up to the last reading.")

    def constant(self, fewest: int = 2) -> np.ndarray:
        """`(K, m)`: whether a channel has this many readings, and they differ by no more than rounding."""
        most, least = (np.array([f.reduce(record) for record in self.y]) for f in (np.fmax, np.fmin))
        counts = np.array([(~np.isnan(record)).sum(0) for record in self.y])
        return (counts >= fewest) & (most - least <= 2 * np.finfo(self.dtype).eps * np.abs(most))

    def _inputs(self, u: list[np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
        try:
            batch = np.broadcast_shapes(self.shape, shape)
        except ValueError:
            raise ValueError(
                f"The batch axes of y and u must broadcast, got {self.shape} and {shape}."
            ) from None
        self.y, u = (
            [items[k] for k in np.broadcast_to(np.arange(len(items)).reshape(own), batch).flat]
            for items, own in ((self.y, self.shape), (u, shape))
        )
        self.shape = batch
        for k, (readings, inputs) in enumerate(zip(self.y, u, strict=True)):
            if len(inputs) != len(readings):
                name = f"u[{k}]" if shape else "u"
                raise ValueError(
                    f"{name} must have {len(readings)} rows, one for each row of y; got {len(inputs)}."
                )
        return u


def _split(name: str, series: ArrayInput) -> tuple[list[np.ndarray], tuple[int, ...]]:
    if is_ragged(series):
        items = [as_numpy(f"{name}[{k}]", item).astype(float) for k, item in enumerate(series)]
        for k, item in enumerate(items):
            if item.shape[1] != items[0].shape[1] or not item.size:
                width = items[0].shape[1]
                raise ValueError(
                    f"{name}[{k}] must have shape (T, {width}) and not be empty, got {item.shape}."
                )
        return items, (len(items),)
    if isinstance(series, list | tuple) and len({np.shape(row) for row in series}) > 1:
        raise ValueError(
            f"{name} is a list of rows of unequal length. For a ragged batch, give each trajectory as a "
            "2-D array: (T, 1) if there is one channel."
        )
    array = as_numpy(name, series).astype(float)
    if not array.ndim or not array.size:
        raise ValueError(f"{name} must have shape (..., T, width) and not be empty, got {array.shape}.")
    array = array[:, None] if array.ndim == 1 else array
    return list(array.reshape(-1, *array.shape[-2:])), array.shape[:-2]


class Chunk(NamedTuple):
    """Series padded with NaN, and the row after each one's last reading."""

    y: AnyArray
    u: AnyArray | None
    ends: AnyArray

    def data(self) -> Data:
        return Data(self.y, self.u, ends=self.ends)


class Chunks:
    """Runs a function on chosen series. Each group of similar lengths is padded once, and compiles once.

    Args:
        records: The series.
        dtype: The precision to run in.
        copies: How often one series may be chosen in a call.
        rows: The length of every chunk, if the model needs one. Otherwise lengths are rounded up.
        width: The most series in a chunk.
    """

    def __init__(
        self, records: Records, dtype: Any, copies: int = 1, rows: int | None = None, width: int | None = None
    ):
        self.records, self.devices = records, records.devices if len(records.devices) > 1 else []
        widest = _WIDEST_ON_CPU if default_platform() == "cpu" else _WIDEST
        widest = widest if width is None else check_count("batch_size", width)
        lengths = np.maximum(records.ends, 16)
        self.group = length_classes(lengths) * (rows is None)
        self.place, self.tables = np.zeros(len(records), int), {}
        for group in np.unique(self.group):
            members = np.flatnonzero(self.group == group)
            self.place[members] = np.arange(len(members))
            length = rows or _rounded_up(int(lengths[members].max()))
            y = _stacked([records.y[k] for k in members], length, np.nan, dtype)
            u = records.u and _stacked([records.u[k] for k in members], length, 0, dtype)
            size = min(_rounded_up(copies * len(members)), widest, max(_MOST_STEPS // length, 1))
            self.tables[group] = y, u, size + -size % max(len(self.devices), 1)

    def map(self, function: Callable[..., PyTree], series: np.ndarray, *own: PyTree) -> PyTree:
        """`function(chunk, *own)` for these series. `own` and the result have a row for each."""
        order = np.lexsort((self.records.ends[series], self.group[series]))
        results = []
        with self._mesh():
            for group, (y, u, width) in self.tables.items():
                chosen = order[self.group[series[order]] == group]
                for first in range(0, len(chosen), width):
                    count = min(width, len(chosen) - first)
                    rows = chosen[first + np.minimum(np.arange(width), count - 1)]
                    place = self.place[series[rows]]
                    # The filling of a last chunk ends at once, so that it costs nothing.
                    ends = np.where(np.arange(width) < count, self.records.ends[series[rows]], 0)
                    data = Chunk(y[place], None if u is None else u[place], ends.astype(np.int32))
                    data.y[count:] = np.nan
                    arguments = data, *jax.tree.map(lambda array: array[rows], own)  # noqa: B023
                    results.append((function(*self._placed(arguments)), count))
        back = np.argsort(order)

        def joined(*parts: Any) -> np.ndarray:
            return np.concatenate([np.asarray(a)[:n] for a, (_, n) in zip(parts, results, strict=True)])[back]

        return jax.tree.map(joined, *(result for result, _ in results))

    def _placed(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, jax.P("series")) if self.devices else tree

    @contextlib.contextmanager
    def _mesh(self) -> Iterator[None]:
        """Sharded data are gathered, since the series still running change; each chunk is sharded afresh."""
        mesh = jax.sharding.Mesh(np.array(self.devices), ("series",)) if self.devices else None
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            yield


def length_classes(lengths: np.ndarray) -> np.ndarray:
    """A number for each series, which is the same only for those of similar lengths. The longest has 0."""
    return np.floor(np.log(lengths.max() / lengths) / np.log(_SPREAD)).astype(int)


def mostly_padding(y: Any, u: Any) -> bool:
    """Whether the data are known ragged lists, which would take far more room at one length."""
    if not (is_ragged(y) and (u is None or is_ragged(u))):
        return False
    lengths = [len(item) for item in y]
    return len(y) * max(lengths) > max(_SPREAD * sum(lengths), _LITTLE_PADDING) and concrete(y, u)


def in_classes(y: ArrayInput, u: ArrayInput | None, like: PyTree = None) -> list[tuple[Any, Any]]:
    """Ragged lists as several, each of similar lengths. The one with the most readings is first."""
    records = Records(y, u, like)
    records.refuse_invalid()
    classes = length_classes(np.array([max(len(record), 16) for record in records.y]))
    counts = np.bincount(classes, records.readings)

    def chosen(series: Any, number: int) -> Any:
        return series and [series[k].astype(records.dtype) for k in np.flatnonzero(classes == number)]

    order = np.argsort(-counts)[: max(np.count_nonzero(counts), 1)]
    return [(chosen(records.y, number), chosen(records.u, number)) for number in order.tolist()]


def varies_in_time(model: Any) -> bool:
    """Whether a model fits data of one length only."""
    nodes = jax.tree.leaves(model, lambda node: isinstance(node, PerStep))
    return any(isinstance(node, PerStep) for node in nodes) or bool(np.ndim(getattr(model, "dt", 0)))


def _rounded_up(count: int) -> int:
    """One of four sizes in each doubling, so that similar data share a compilation."""
    step = 2 ** max(count.bit_length() - 3, 0)
    return step * math.ceil(count / step)


def _stacked(items: list[np.ndarray], length: int, filler: float, dtype: Any) -> np.ndarray:
    table = np.full((len(items), length, items[0].shape[1]), filler, dtype)
    for row, item in zip(table, items, strict=True):
        row[: len(item)] = item[:length]
    return table
