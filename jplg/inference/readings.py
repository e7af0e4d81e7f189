"""The readings of one step, in a fixed number of rows. Batch axes come first."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call
from jplg._jax.vanishing import change, scaled, second_order
from jplg._native.lanes import operate_on_batch
from jplg.core import lanes
from jplg.core.diffuse import less, without_rounding
from jplg.core.factored import semidefinite_root
from jplg.core.gaussian import Gaussian, Noise, condition, transform
from jplg.inference.batch import Batched

Table = Float[Array, "*_batch _rows _columns"]
"""`[H, R, y, seen]` in one array. A row that is not seen has zeros, but for a variance of one."""


class Readings(NamedTuple):
    """`y = H x + noise` in the rows that are `seen`, where the noise has covariance R."""

    H: Float[Array, "..."]
    R: Float[Array, "..."]
    y: Float[Array, "..."]
    seen: Bool[Array, "..."]

    @staticmethod
    def of(table: Table) -> "Readings":
        size = table.shape[-1] - table.shape[-2] - 2
        return Readings(table[..., :size], table[..., size:-2], table[..., -2], table[..., -1] != 0)

    def last(self, rows: int) -> "Readings":
        H, R, y, seen = self
        return Readings(H[..., -rows:, :], R[..., -rows:, -rows:], y[..., -rows:], seen[..., -rows:])

    def table(self, batch: tuple[Any, ...]) -> Table:
        H, R, y, seen = self
        R = jnp.where(seen[..., None] & seen[..., None, :], R, np.eye(y.shape[-1], dtype=y.dtype))
        parts = jnp.where(seen[..., None], H, 0), R, jnp.where(seen, y, 0)[..., None], seen[..., None]
        return jnp.concatenate([Batched(a.astype(y.dtype), 2).broadcast(batch) for a in parts], -1)


def covariance(x: Gaussian | Noise) -> lanes.Matrix:
    """In lanes. It could not be factored again if a variance underflowed while its covariances did not."""
    root = jnp.where(abs(x.root) > 2 * jnp.finfo(x.root.dtype).tiny ** 0.5, x.root, change(x.root))
    return lanes.outer(root, root) + x.slack


def no_readings(rows: int, size: int, dtype: Any) -> Table:
    return jnp.asarray(np.eye(rows, size + rows + 2, size, dtype))


def emptied(table: Table) -> Table:
    rows, columns = table.shape[-2:]
    return jnp.broadcast_to(no_readings(rows, columns - rows - 2, table.dtype), table.shape)


def stacked(first: Table, second: Table) -> Table:
    """With independent noises."""
    rows, more, batch = first.shape[-2], second.shape[-2], [(0, 0)] * (first.ndim - 1)

    def widened(table: Table, at: int, room: int) -> Table:
        return jnp.concatenate([jnp.pad(table[..., :at], [*batch, (0, room)]), table[..., at:]], -1)

    return jnp.concatenate([widened(first, -2, more), widened(second, -2 - more, rows)], -2)


def joined(held: Table, new: Table) -> Table:
    """The same number of rows, with the new ones last. If they do not fit, all are compressed."""
    return call(_Joining(), {"held": held, "new": new}, {"table": held})["table"]


class _Joining(Operation):
    """Rounding may decide the pivots, so derivatives have the elimination as their record."""

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        held, rows = arguments["held"], sum(arguments[name].shape[-2] for name in ("held", "new"))
        return {"matrix": jax.ShapeDtypeStruct((*held.shape[:-2], rows, rows), held.dtype)}

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        held, new = arguments["held"], arguments["new"]
        both, more = stacked(held, new), new.shape[-2]

        def last_rows(table: Table) -> Table:
            return Readings.of(table).last(held.shape[-2]).table(held.shape[:-2])

        some = new[..., -1:].any(-2, keepdims=True)
        full = some & both[..., :more, -1:].any(-2, keepdims=True)
        table = jnp.where(some, last_rows(both), held)
        blank = jnp.zeros_like(Readings.of(both).R)

        def compress() -> Arrays:
            matrix = record["matrix"] if record else _elimination(lax.stop_gradient(both))
            found = last_rows(stacked(emptied(held), _compressed(both, matrix)))
            return {"table": jnp.where(full, found, table), "matrix": matrix}

        return lax.cond(full.any(), compress, lambda: {"table": table, "matrix": blank})

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        if target.path != "native":
            return self.define(target, arguments, {})
        matrix = wanted["matrix"].shape[-2:] if "matrix" in wanted else (0, 0)
        found = operate_on_batch(
            "join", [arguments["held"], arguments["new"]], [arguments["held"].shape[-2:], matrix]
        )
        return dict(zip(("table", "matrix"), found, strict=True))


@functools.partial(jnp.vectorize, signature="(k,c)->(k,k)")
def _elimination(table: Table) -> Float[Array, "..."]:
    """A matrix that leaves H in as many last rows as it has columns.

    Rows are in units of their noise, and the noiseless ones are the first pivots. Complete pivoting keeps a
    rough sensor beside a precise one, where a QR factorisation would lose it in rounding.
    """
    H, R, _, _ = Readings.of(table)
    (count, n), variances = H.shape, jnp.diag(R)
    weight, places = lax.rsqrt(jnp.where(variances > 0, variances, 1)), jnp.arange(count)

    def eliminate(state: tuple[Array, Array], place: Array) -> tuple[tuple[Array, Array], None]:
        (rows, noiseless), free = state, (places < count - n) | (places >= place)
        sizes = abs(rows[:, :n]).max(1)
        first = free & noiseless & (sizes > 0)
        chosen = jnp.where(jnp.where(first.any(), first, free), sizes, -1).argmax()
        order = places.at[chosen].set(place).at[place].set(chosen)
        rows = rows[order]
        column = rows[:, abs(rows[place, :n]).argmax()]
        multiples = jnp.where(free & (places != place) & (column != 0), column / column[place], 0)
        return (less(rows, multiples[:, None] * rows[place][None]), noiseless[order]), None

    start = jnp.concatenate([weight[:, None] * H, jnp.diag(weight)], 1), variances <= 0
    return lax.scan(eliminate, start, places[count - n :])[0][0][:, n:]


@functools.partial(jnp.vectorize, signature="(k,c),(k,k)->(r,d)")
def _compressed(table: Table, matrix: Float[Array, "..."]) -> Table:
    """All that they say of n variables, in n + 1 rows. Derivatives by H above the first are NaN.

    After the elimination the first rows tell only of the noise in the others. Under another H they would see
    a little too, and the last row stands for that.
    """
    (H, R, y, _), matrix = (a[..., None] for a in Readings.of(table)), matrix[..., None]
    terms = lanes.matmul(abs(matrix), abs(H))
    H, y, n, k = lanes.matmul(matrix, H), lanes.matvec(matrix, y), H.shape[1], len(H) - H.shape[1]
    # A row that saw a diffuse direction by rounding alone would be spent on it.
    H = without_rounding(H, lax.stop_gradient(terms))
    noise = transform(matrix, Gaussian(0 * y, semidefinite_root(R)[0], change(R)))
    found = condition(noise, Noise(*[0 * lanes.eye(k, R)] * 2), y[:k], jnp.ones((k, 1), bool), 0)
    little = lanes.matmul(found.whitener, change(H[:k]))
    H = lanes.join([H[k:] - lanes.matmul(found.gain, little), lanes.matmul(found.residual[None], little)], 0)
    flat = little.reshape(1, -1, 1)
    last = 1 + second_order(scaled(flat, jnp.full((), np.nan, y.dtype)), flat)[0]
    y, R = lanes.join_vectors([y[k:] - found.posterior.mean, last]), found.posterior.cov[..., 0]
    return Readings(H[..., 0], jnp.pad(R, (0, 1)).at[n, n].set(1), y[:, 0], jnp.ones(n + 1, bool)).table(())
