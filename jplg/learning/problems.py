"""The data of several fits at once: one pool of episodes, one for each group, or one for each series."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int, PyTree

from jplg._jax.placing import default_platform
from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import ArrayInput, cheap_to_read, check_count, concrete, full_precision
from jplg.core.optimize import Rows, take, to_host
from jplg.inference.arguments import check_model, in_precision, prepare
from jplg.inference.data import Data, check_presence, check_width, read_data
from jplg.learning.pooling import Block, Pool, is_exact, on_host, reduce_episodes
from jplg.learning.records import LITTLE_PADDING, SPREAD, Records, mostly_padding, read_groups, rounded_up
from jplg.methods.options import Gated, Iterated, plan_of
from jplg.models.batches import batch_shape
from jplg.models.markers import PerStep
from jplg.models.regression import RegressionLDS
from jplg.models.with_density import ready_made

_WIDEST_ON_CPU, _WIDEST = 128, 4096  # Problems in a chunk.
_MOST_STEPS = 2**20  # In a chunk, unless one problem has more.
_MOST_KEPT = 16  # More chunks than this are gathered again at each call, and not held in memory.


class Extent(NamedTuple):
    """For each problem and channel, the least and the greatest reading, and how many there are."""

    least: AnyArray
    most: AnyArray
    count: AnyArray


class Table(NamedTuple):
    """Pools of one shape, with a row for each; and how many of them run together."""

    pool: Pool
    width: int

    @property
    def most(self) -> int:
        """How many may run together if nothing is compiled for their number."""
        return _width(_WIDEST, sum(math.prod(a.data.y.shape[-3:-1]) for a in self.pool.blocks), None)


@dataclasses.dataclass
class Problems:
    """K fits. If there is just one its pool has no row, and all its starts share it.

    Attributes:
        shape: The batch shape of the results.
        places: `(K, 2)`: each problem's table, and its row there.
        episodes: The fewest episodes that any model has to learn from.
        invalid: `(K,)`: whether a problem has an infinite reading, or lacks an input.
    """

    shape: tuple[int, ...]
    tables: list[Table]
    places: Int[np.ndarray, "K 2"]
    extent: Extent
    episodes: int
    invalid: np.ndarray
    dtype: np.dtype
    labels: tuple[Any, ...] | None = None
    devices: Any = ()

    def __len__(self) -> int:
        return len(self.places)

    @property
    def readings(self) -> AnyArray:
        return self.extent.count.sum(-1)

    @property
    def channels(self) -> int:
        return self.extent.count.shape[-1]

    def bind(
        self, prepare: Callable[..., Any], which: Rows, *own: PyTree, fill: bool = True
    ) -> Callable[..., Any]:
        """A function of rows for these problems, which runs `prepare(pool, *own)(*more)` on chunks of them.

        Args:
            fill: Whether a last chunk is filled up, so that all have the shape that was compiled for.
        """
        if not concrete(self.tables, own):
            return prepare(self.tables[0].pool, *own)
        first = self.tables[0]
        if len(self) == 1 and (len(which) == first.width if fill else len(which) <= first.most):
            whole = prepare(first.pool, *own)
            return (lambda *more: to_host(whole(*more))) if fill else whole
        calls, (table, row) = [], self.places[which].T

        def prepared(pool: Pool, count: int, rows: Rows) -> Any:
            if len(self) > 1:
                for block in (pool := take(pool, row[rows])).blocks:  # The filling ends at once.
                    block.data.y[count:], block.data.ends[count:] = np.nan, 0  # type: ignore[index]
            return prepare(*self._placed((pool, *take(own, rows))))

        for number in np.unique(table):
            (pool, width), chosen = self.tables[number], np.flatnonzero(table == number)
            width = width if fill else self.tables[number].most
            if len(self) > 1:  # Those of like length run together.
                chosen = chosen[np.argsort(pool.readings[row[chosen]], stable=True)]
            for rows in np.split(chosen, range(width, len(chosen), width)):
                filled = rows[np.minimum(np.arange(width), len(rows) - 1)] if fill else rows
                calls.append((functools.partial(prepared, pool, len(rows), filled), rows, filled))
        if len(calls) <= _MOST_KEPT:
            calls = [(functools.cache(make), *rest) for make, *rest in calls]  # type: ignore[misc]
        back = np.argsort(np.concatenate([rows for _, rows, _ in calls]))

        def joined(*parts: AnyArray) -> AnyArray:
            kept = [part[: len(rows)] for part, (_, rows, _) in zip(parts, calls, strict=True)]
            return namespace(kept).concatenate(kept)[back]

        def call(*more: PyTree) -> PyTree:
            with self._mesh():
                found = [make()(*self._placed(take(more, filled))) for make, _, filled in calls]
            return jax.tree.map(joined, *to_host(found))

        return call

    def _placed(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, jax.P("series")) if self.devices else tree

    def _mesh(self) -> Any:
        """Sharded data are gathered, since the running problems change; each chunk is sharded afresh."""
        mesh = jax.sharding.Mesh(np.array(self.devices), ("series",)) if self.devices else None
        return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def owners(
    records: Records, pooled: bool, groups: ArrayInput | None
) -> tuple[np.ndarray, tuple[int, ...], Any]:
    """The problem to which each series belongs, the problems' batch shape, and any labels."""
    if groups is not None:
        if not pooled:
            raise ValueError("groups gives each group a model, and pooled=False each series. Pass only one.")
        labels, owner = read_groups(groups, records.shape)
        return owner, (len(labels),), labels
    if pooled:
        records.refuse_invalid()
        return np.zeros(len(records), int), (), None
    if not records.shape:
        raise ValueError(
            "pooled=False needs a batch, (K, T, m), or a list of (T, m) arrays; y is one series of shape "
            f"{records.y.shape}. For K series of one channel, pass y[..., None]."
        )
    return np.arange(len(records)), records.shape, None


def of_records(
    records: Records,
    owner: np.ndarray,
    dtype: Any,
    copies: int = 1,
    length: int = 0,
    batch_size: int | None = None,
    widest: int | None = None,
) -> Problems:
    """Series of like length share a block, and problems whose blocks are of like size share a table.

    Args:
        copies: How often one problem may come in a call.
        length: That of every block, if the model needs one. Otherwise lengths are rounded up.
        widest: The most problems in a chunk, in place of the default.
    """
    count, lengths = owner.max() + 1, np.maximum(records.ends, 16)
    seen = np.add.reduceat(~np.isnan(records.y), records.firsts, dtype=float)
    extent = Extent(*(np.full((count, records.channels), start) for start in (np.inf, -np.inf, 0.0)))
    for whole, join in zip(extent, (np.fmin, np.fmax, np.add), strict=True):
        join.at(whole, owner, seen if join is np.add else join.reduceat(records.y, records.firsts))

    little = len(records) * lengths.max() <= LITTLE_PADDING
    classes = _size_classes(lengths, SPREAD) * (not length and not little)
    sizes = np.zeros((count, classes.max() + 1), int)
    np.add.at(sizes, (owner, classes), 1)
    order, firsts = np.lexsort((classes, owner)), np.cumsum(sizes).reshape(sizes.shape) - sizes
    kinds = np.where(sizes > 0, _size_classes(np.maximum(sizes, 1), 4), -1)
    table, tables, row = np.unique(kinds, axis=0, return_inverse=True)[1].ravel(), [], np.zeros(count, int)
    for number in range(table.max() + 1):
        members, blocks = np.flatnonzero(table == number), []
        row[members] = np.arange(len(members))
        for kind in np.flatnonzero(sizes[members[0]]):
            own = sizes[members, kind, None]
            series = order[firsts[members, kind, None] + np.minimum(np.arange(own.max()), own - 1)]
            data = records.padded(series, length or rounded_up(int(lengths[series].max())), dtype)
            blocks.append(Block(data, (np.arange(own.max()) < own).astype(dtype)))
        blocks.sort(key=lambda block: -np.asarray(block.data.ends).sum())
        episodes, steps = (sum(math.prod(a.data.y.shape[1:axes]) for a in blocks) for axes in (2, 3))
        if split := episodes > (size := batch_size or episodes):
            blocks = [block.dealt(block.weights.shape[1:], size, rows=1) for block in blocks]
        pool = Pool(tuple(blocks), extent.count[members].sum(1).clip(1).astype(dtype), split)
        most = batch_size // episodes if batch_size else widest
        width = _width(rounded_up(copies * len(members)), steps, most)
        tables.append(Table(pool, width + -width % max(len(records.devices) * (count > 1), 1)))
    return Problems(
        shape=(),
        tables=tables if count > 1 else [Table(take(tables[0].pool, 0), tables[0].width)],
        places=np.column_stack([table, row]),
        extent=extent,
        episodes=int(sizes.sum(1).min()),
        invalid=np.bincount(owner, records.invalid) > 0,
        dtype=records.dtype,
        devices=records.devices * int(count > 1),
    )


@full_precision
def pose(
    model: Any,
    y: ArrayInput,
    u: ArrayInput | None,
    method: Any = None,
    batch_size: int | None = None,
    *,
    pooled: bool = True,
    groups: ArrayInput | None = None,
    copies: int = 1,
    reduce: bool = True,
) -> tuple[Any, Problems]:
    """The model in the data's precision, and the data checked against it.

    Args:
        reduce: Whether a pool's episodes may be replaced by fewer with the same summed log-likelihood.
    """
    if isinstance(method, Gated | Iterated) and plan_of(method).gate is not None:
        raise ValueError(
            "A model cannot be fitted through Gated: the likelihood counts only the readings that the gate "
            "keeps, so it is highest for a model that rejects most of them. For outliers, give the model "
            "StudentT readings with with_density; or find them first and mark them NaN."
        )
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    reduce &= is_exact(model, method) and not isinstance(model, RegressionLDS)
    nodes = jax.tree.leaves(model, lambda node: isinstance(node, PerStep))
    timed = any(isinstance(node, PerStep) for node in nodes) or bool(np.ndim(getattr(model, "dt", 0)))
    if pooled and groups is None and (timed or not mostly_padding(y, u) or _model_batch(model)):
        return _as_given(model, y, u, batch_size, copies, reduce)
    records, sizes = Records(y, u, like=model), check_model(model)
    check_presence(u, sizes.inputs)
    check_width("y", records.y[: records.lengths[0]], sizes.channels, "channel")
    check_width("u", records.y[:0] if u is None else records.u, None if u is None else sizes.inputs, "input")
    if density := ready_made(model):
        density.check_readings(records.y)
    owner, shape, labels = owners(records, pooled, groups)
    model = in_precision(model, records.dtype)
    length = int(records.lengths.max()) * timed
    problems = of_records(records, owner, records.dtype, copies, length, batch_size)
    if len(problems) == 1:
        pool, width = problems.tables[0]
        blocks = (_reduced(a.data, a.weights.shape) if reduce and not pool.split else a for a in pool.blocks)
        problems.tables = [Table(to_jax(dataclasses.replace(pool, blocks=tuple(blocks))), width)]
    return model, dataclasses.replace(problems, shape=shape, labels=labels)


def _as_given(
    model: Any, y: ArrayInput, u: ArrayInput | None, batch_size: int | None, copies: int, reduce: bool
) -> tuple[Any, Problems]:
    """One pool of data that may be traced or sharded, and whose batch axes may meet those of the model."""
    data = prepare(model, y, u)[1]
    model, y, u = in_precision(model, data.y.dtype), data.y, data.u
    if data.status is not None and u is not None:  # Traced inputs that are missing must still fail.
        u = jax.numpy.where(data.status[..., None, None] == 0, u, np.nan)
    models = _model_batch(model)
    shape = np.broadcast_shapes(models, y.shape[:-2], () if u is None else u.shape[:-2])
    (values,), episodes, axes = on_host(y), math.prod(shape), tuple(range(y.ndim - 1))
    if isinstance(values, np.ndarray):  # NumPy reduces far faster if each channel is contiguous.
        values = np.asfortranarray(values)
    xp, seen = namespace(values), ~namespace(values).isnan(values)
    least, most = xp.where(seen, values, np.inf).min(axes), xp.where(seen, values, -np.inf).max(axes)
    count = seen.sum(axes).astype(y.dtype) * (episodes // math.prod(y.shape[:-2]))
    extent = to_host(Extent(least, most, count))

    block = Block(dataclasses.replace(data, u=u, lengths=None, status=None), to_jax(np.ones((), y.dtype)))
    if reduce and shape and not models and cheap_to_read(y) and cheap_to_read(u):
        block = _reduced(block.data, shape)
        shape = block.weights.shape
    if split := batch_size is not None and math.prod(shape) > batch_size:
        if models:
            raise ValueError(f"batch_size needs a model without batch axes; this one has {models}.")
        block = eqx.filter_jit(Block.dealt)(block, shape, batch_size)
    pool = Pool((block,), to_jax(extent.count.sum()), split)
    table = Table(pool, _width(copies, math.prod(shape) * y.shape[-2], batch_size and 1))
    alone = np.zeros((1, 2), int), take(extent, None), episodes // math.prod(models), np.zeros(1, bool)
    return model, Problems((), [table], *alone, y.dtype)


def _width(wanted: int, steps: int, most: int | None) -> int:
    most = (_WIDEST_ON_CPU if default_platform() == "cpu" else _WIDEST) if most is None else most
    return max(min(wanted, most, _MOST_STEPS // steps), 1)


def _size_classes(sizes: np.ndarray, spread: int) -> np.ndarray:
    """A number for each, which is the same only for those within this factor of one another."""
    return np.floor(np.log(sizes.max(0) / sizes) / np.log(spread)).astype(int)


def _reduced(data: Data, shape: tuple[int, ...]) -> Block:
    def flat(array: AnyArray) -> np.ndarray:
        return np.broadcast_to(array, shape + array.shape[-2:]).reshape(-1, *array.shape[-2:])

    y, u, weights = reduce_episodes(*jax.tree.map(flat, (data.y, data.u)))
    return Block(read_data(y, u), to_jax(weights))


def _model_batch(model: Any) -> tuple[int, ...]:
    return batch_shape(model if model.core_axes else eqx.filter_eval_shape(type(model).to_lds, model))
