"""Loops, in the form that XLA runs best on each target."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jplg._jax import entrywise, programs, tracing
from jplg._jax.deferred import Arrays, Target
from jplg._jax.one_kernel import as_one_kernel, depending_on, for_one_kernel, in_scalars, may_suit
from jplg._jax.tracing import Traced, in_shard_map, varying_alike

Body = Callable[[Target, PyTree, PyTree], tuple[PyTree, dict[str, Arrays]]]
"""From a target, a carry and a row, to the next carry and to groups of outputs."""

MOST_ENTRIES = 10_000
"""The most entries that a step may compute if each is an array. A thousand take four seconds to compile."""

_MOST_CARRIED, _MOST_COMPUTED = 32, 2000
"""The most entries that a step may carry and compute, for XLA to make one GPU kernel of it."""

_MOST_FUSED = 3000
"""The most that XLA fuses in good time. A reverse step, with its few square roots, may have twice that."""


class Following(NamedTuple):
    """Series of which each step gets the row of the step that runs after it. The last to run gets any row."""

    series: PyTree


class Loop(NamedTuple):
    """A scan over arrays whose last axis is the lanes, and has length one where they share it.

    Attributes:
        series: Their first axis is time, of length one if they do not vary.
        needed: For each array of the carry, whether its last value is. What is not needed may not be updated.
        shares: Whether the lanes must go on sharing the arrays of the carry that they share...
        sums: ...or whether the body sums over the lanes, to make what they share.
    """

    body: Body
    carry: PyTree
    series: PyTree
    needed: PyTree
    reverse: bool = False
    shares: bool = False
    sums: bool = False

    def run(self, target: Target) -> tuple[PyTree, Arrays]:
        """The last carry and the stacked outputs. What the lanes share may come back repeated."""
        lanes, sizes = self._lanes, [size for a in jax.tree.leaves(self[1:3]) for size in a.shape]
        sized = all(isinstance(size, int) for size in sizes)
        numbers = sum(math.prod(a.shape[:-1]) for a in jax.tree.leaves(self.carry)) if sized else math.inf
        lanes = lanes if sized else 1
        if target.path == "accelerator" and not self.sums and numbers < 1000:
            step, live = self._step(Target("entries", False), one_lane=True)
            most = min(MOST_ENTRIES, _MOST_FUSED) if self._steps == 1 == lanes else MOST_ENTRIES
            if entrywise.takes(step.jaxpr) and entrywise.size(step.jaxpr) <= most:
                return self._whole(live, *self._by_entries(step, live))
        elif (
            target.local
            and not target.mapped
            and target.path != "accelerator"
            and may_suit(numbers + (self._row_size if sized and self._steps == 1 else 0), lanes, self.reverse)
        ):
            step, live = self._step(Target("scan", False))
            single = self._steps == 1 == lanes and not self.reverse
            if plain := (single and in_scalars(step)) or for_one_kernel(step, lanes, self.reverse):
                return self._whole(
                    live, *as_one_kernel(functools.partial(self._unless, plain, live), *self[1:3])
                )
        step, live = self._step(target)
        return self._whole(live, *self._scan(*_on_live(step, live, self.carry), self.series))

    def _whole(self, live: list[bool], last: list[Array], groups: dict[str, Arrays]) -> tuple[PyTree, Arrays]:
        carry, structure = jax.tree.flatten(self.carry)
        outputs = {name: a for group in groups.values() for name, a in group.items()}
        return jax.tree.unflatten(structure, _merged(live, last, carry)), outputs

    @property
    def _lanes(self) -> Any:
        return jnp.broadcast_shapes(*(a.shape[-1:] for a in jax.tree.leaves(self[1:3])))[0]

    @property
    def _steps(self) -> Any:
        return jnp.broadcast_shapes(*(a.shape[:1] for a in jax.tree.leaves(self.series)))[0]

    @property
    def _row_size(self) -> int:
        """The numbers in one lane of a row. A loop of one step has its state among them."""
        return sum(math.prod(a.shape[1:-1]) for a in jax.tree.leaves(self.series))

    def _step(self, target: Target, one_lane: bool = False) -> tuple[Traced, list[bool]]:
        """The body, for the arrays of the carry that are live; and which those are."""

        def shape(array: Array, time: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (*array.shape[time:-1], 1 if one_lane else array.shape[-1]), array.dtype
            )

        shapes = [jax.tree.map(functools.partial(shape, time=time), self[1 + time]) for time in (0, 1)]
        body = functools.partial(programs.resolved, target, functools.partial(self.body, target))
        whole, (_, outputs) = tracing.traced(body, *shapes)
        live, stacked = jax.tree.leaves(self.needed), [True] * len(jax.tree.leaves(outputs))
        while live != (
            more := [a or b for a, b in zip(live, tracing.needed_inputs(whole, live + stacked), strict=False)]
        ):
            live = more
        step = tracing.pruned(whole, live + stacked)
        return Traced(step.constants, step.jaxpr, jax.tree.structure(([0] * sum(live), outputs))), live

    def _rows(self, t: Array, series: PyTree) -> PyTree:
        """`t` is unsigned. A signed index would cost one more kernel at each step, to wrap negative ones."""

        def row(a: Any) -> PyTree:
            if isinstance(a, Following):  # Beyond the end, an index is clamped.
                return Following(self._rows(t - 1 if self.reverse else t + 1, a.series))
            return lax.squeeze(a if a.shape[0] == 1 else lax.dynamic_slice_in_dim(a, t, 1), (0,))

        return jax.tree.map(row, series, is_leaf=lambda a: isinstance(a, Following))

    def _scan(self, body: Callable[..., Any], carry: PyTree, series: PyTree) -> tuple[PyTree, Any]:
        times = jnp.arange(self._steps, dtype=jnp.uint32)
        return lax.scan(
            lambda carry, t: body(carry, self._rows(t, series)), carry, times, reverse=self.reverse
        )

    def _unless(self, step: Traced, live: list[bool], never: Array, carry: PyTree, series: PyTree) -> Any:
        """The loop for `as_one_kernel`. Stacked outputs depend on `never` by their count, to copy nothing."""
        body, first = _on_live(step, live, carry)
        if self._steps == 1:
            last, rows = body(first, jax.tree.map(lambda a: a[0], series))
            return depending_on(never, (last, jax.tree.map(lambda a: a[None], rows)))

        def storing(i: Array, so_far: Any) -> Any:
            t = self._steps - 1 - i if self.reverse else i
            after, rows = body(so_far[0], self._rows(t, series))
            return after, jax.tree.map(
                lambda a, b: lax.dynamic_update_index_in_dim(a, b, t, 0), so_far[1], rows
            )

        shapes = step.outputs.unflatten([v.aval for v in step.jaxpr.outvars])[1]
        blank = jax.tree.map(lambda a: jnp.zeros((self._steps, *a.shape), a.dtype), shapes)
        count = jnp.where(never, 0, np.uint32(self._steps))
        last, groups = lax.fori_loop(np.uint32(0), count, storing, (first, blank))
        return depending_on(never, last), groups

    def _by_entries(self, step: Traced, live: list[bool]) -> tuple[list[Array], dict[str, Arrays]]:
        """With an array for each entry a step is elementwise, so XLA fuses it into a few kernels."""
        carry = jax.tree.leaves(self.carry)
        if not self.shares:  # A shared entry is a scalar, whose arithmetic would be a kernel of its own.
            carry = [jnp.broadcast_to(a, (*a.shape[:-1], self._lanes)) for a in carry]
        whole, tables = list(map(entrywise.split, carry)), {}
        first = _Table(dict(enumerate(itertools.compress(whole, live))))
        # If a step is several kernels, XLA copies each entry that one overwrites and a later one reads.
        packed = len(step.jaxpr.outvars) > sum(live) or len(first.entries) > _MOST_CARRIED
        packed |= (size := entrywise.size(step.jaxpr)) > _MOST_COMPUTED
        long = size > _MOST_FUSED * (2 if self.reverse else 1)
        run = entrywise.entrywise_in_parts if long else entrywise.entrywise

        def body(held: list[Array], row: PyTree) -> tuple[list[Array], Any]:
            before = first.with_entries(first.unpacked(held) if packed else held)
            given = _merged(live, before.values(), whole), jax.tree.map(entrywise.split, row)
            after, groups = run(step, *jax.tree.map(lambda a: a[..., None], given))
            tables.update(
                {name: _Table(jax.tree.map(lambda a: a[..., 0], group)) for name, group in groups.items()}
            )
            found = first.like(dict(enumerate(after))), {k: a.entries for k, a in tables.items()}
            # Without a barrier, the kernels that store new entries would work them out again.
            old = {id(entry) for array in jax.tree.leaves(given) for entry in array.flat}
            new, passed = eqx.partition(found, lambda entry: id(entry) not in old)
            entries, outputs = eqx.combine(lax.optimization_barrier(new), passed)
            stored = {name: tables[name].packed(a) for name, a in outputs.items()}
            return first.packed(entries) if packed else entries, stored

        start = first.packed(first.entries) if packed else first.entries
        last, stacked = self._scan(body, start, jax.tree.map(_in_order, self.series))
        last = first.arrays(first.unpacked(last) if packed else last)
        for name, table in tables.items():
            unpack = jax.vmap(
                lambda rows, table=table: table.arrays(table.unpacked(rows)), axis_size=self._steps
            )
            stacked[name] = unpack(stacked[name])
        return [last.get(i, a) for i, a in enumerate(itertools.compress(carry, live))], stacked


def _on_live(step: Traced, live: list[bool], carry: PyTree) -> tuple[Callable[..., Any], list[Array]]:
    """The step as a function of the carry's live arrays and a row; and their first values."""
    whole = jax.tree.leaves(carry)
    return lambda some, row: step(_merged(live, some, whole), row), list(itertools.compress(whole, live))


def _merged(live: list[bool], changed: Iterable[Any], whole: list[Any]) -> list[Any]:
    rest = iter(changed)
    return [next(rest) if kept else a for a, kept in zip(whole, live, strict=True)]


class _Table:
    """Arrays of entries, packed by type and number of lanes, since storing each array is a kernel.

    Entries that are known or repeated take no room.
    """

    def __init__(self, arrays: dict[Any, np.ndarray]) -> None:
        self.given, self.kinds = arrays, collections.defaultdict[Any, dict[int, Array]](dict)
        unknown = [e for array in arrays.values() for e in array.flat if not isinstance(e, np.generic)]
        floats = max(
            (e.dtype for e in unknown if e.dtype.kind == "f"), key=lambda a: a.itemsize, default=None
        )
        for entry in unknown:
            fits = floats is not None and entry.dtype.itemsize <= floats.itemsize
            self.kinds[floats if fits else entry.dtype, entry.shape][id(entry)] = entry
        self.entries = [entry for kind in self.kinds.values() for entry in kind.values()]

    def like(self, arrays: dict[Any, np.ndarray]) -> list[Array]:
        """The entries of other arrays, in the order and the shapes of its own."""
        found = {
            id(old): jnp.broadcast_to(new, old.shape)
            for name, array in arrays.items()
            for old, new in zip(self.given[name].flat, array.flat, strict=True)
        }
        return [found[id(entry)] for entry in self.entries]

    def packed(self, entries: list[Array]) -> list[Array]:
        rest = iter(entries)
        return [jnp.stack([_as(next(rest), dtype) for _ in kind]) for (dtype, _), kind in self.kinds.items()]

    def unpacked(self, packed: list[Array]) -> list[Array]:
        rows = (lax.index_in_dim(table, i, keepdims=False) for table in packed for i in range(len(table)))
        return [_as(row, entry.dtype) for row, entry in zip(rows, self.entries, strict=True)]

    def with_entries(self, entries: list[Array]) -> dict[Any, np.ndarray]:
        found = dict(zip(map(id, self.entries), entries, strict=True))
        return {
            name: entrywise.shaped([found.get(id(entry), entry) for entry in array.flat], array.shape)
            for name, array in self.given.items()
        }

    def arrays(self, entries: list[Array]) -> dict[Any, Array]:
        """Ordinary arrays in lanes. Those that are empty are left out."""
        return {name: entrywise.join(a) for name, a in self.with_entries(entries).items() if a.size}


def _as(entry: Array, dtype: Any) -> Array:
    """In another type, with nothing lost."""
    return (
        lax.bitcast_convert_type(entry, dtype)
        if entry.dtype.itemsize == dtype.itemsize
        else entry.astype(dtype)
    )


def _in_order(array: Array) -> Array:
    """With its lanes last in memory too. XLA might keep a model's own order, and slice it at every step."""
    return (
        lax.optimization_barrier(array.ravel()).reshape(array.shape)
        if len(array) == 1 < array.shape[-1]
        else array
    )


def scan(step: Callable, carry: PyTree, rows: PyTree, **options: Any) -> tuple[PyTree, PyTree]:
    """`lax.scan`, also inside `shard_map`, where a step must not change which devices a carry varies on."""
    if not in_shard_map():
        return lax.scan(step, carry, rows, **options)
    row = jax.tree.map(lambda a: a[0], rows)
    start = varying_alike(carry, jax.eval_shape(step, carry, row)[0])

    def alike(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        after, output = step(carry, row)
        return varying_alike(after, carry), output

    return lax.scan(alike, start, rows, **options)


def while_loop(condition: Callable, step: Callable, carry: PyTree) -> PyTree:
    if not in_shard_map():
        return lax.while_loop(condition, step, carry)
    start = varying_alike(carry, jax.eval_shape(step, carry), jax.eval_shape(condition, carry))
    return lax.while_loop(condition, lambda carry: varying_alike(step(carry), carry), start)
