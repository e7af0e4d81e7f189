"""What a Gaussian belief remembers of its last steps: each as a linear model, and the belief before them.

A late reading joins its step, and a filter runs the steps again. That only goes forwards. Keeping each state
given the next would be less work, but those gains invert covariances, and so magnify rounding without bound
where the dynamics shrink a direction that has no noise.

A step's variables are the state's distance from an anchor, so that they are flat for rotations too. Where
process and sensor noise are correlated, the standard normals that both share follow. Batch axes come first.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jplg._jax.vanishing import change
from jplg.core import lanes, rounding
from jplg.core.backend import join
from jplg.core.checks import full_precision
from jplg.core.factored import SMALLEST_PIVOT, Factored, semidefinite_root
from jplg.core.gaussian import Gaussian, Noise, transform, with_noise
from jplg.core.geometry import Geometry
from jplg.core.pytrees import quick_pytree
from jplg.core.regression import regressed
from jplg.core.status import Status, first, flag
from jplg.inference.batch import Batched, Cost, Outcome, run, widen
from jplg.inference.belief import INFORMATION, Belief, Memory, before_first, unless_failed
from jplg.inference.posing import padded
from jplg.inference.readings import Readings, Table, covariance, emptied, joined, no_readings, stacked
from jplg.inference.replay import Moments, Replayed, Transition, after_step, replayed, still
from jplg.inference.schemes import charts
from jplg.inference.schemes.base import State

SPARE_ROWS = 8
"""A step has rows for at least this many more readings than the first model's channels."""

_get = jnp.vectorize(functools.partial(lax.dynamic_index_in_dim, keepdims=False), signature="(l,s),()->(s)")
_put = jnp.vectorize(
    functools.partial(lax.dynamic_update_index_in_dim, axis=0), signature="(l,s),(s),()->(l,s)"
)


class Step(NamedTuple):
    """One that is remembered. With correlated noises, `observed` is one if it has had a reading."""

    readings: Table
    transition: Float[Array, "..."]
    anchor: Float[Array, "..."]
    observed: Float[Array, "..."]


@quick_pytree()
@dataclasses.dataclass(frozen=True, eq=False)
class History(Memory):
    """The present step's readings and anchor, and a ring buffer of the earlier steps.

    Attributes:
        packed: The present's `anchor`, and then `spare`. Apart, they would make XLA wake its threads.
        start: The belief about the oldest step's variables, before its readings.
        rows: Each `Step` end to end, since each array costs a compiled step a microsecond or more.
    """

    readings: Float[Array, "*batch m columns"]
    packed: Float[Array, "*batch numbers"]
    start: Moments
    rows: Float[Array, "*batch steps size"]

    @staticmethod
    @jax.jit(static_argnums=(1, 2))
    def of(belief: Belief, lag: int, channels: int) -> "History":
        """At first the earlier steps are the present."""
        n, d, own = belief._dim, belief._rows, belief._arrays
        batch, dtype = belief.status.shape, belief._mean.dtype
        shared = own["scale"].shape[-1] if belief._mean.shape[-1] > n else 0
        root, slack = (padded(own[name][..., :d, :d], shared, shared) for name in ("root", "slack"))
        root += jnp.broadcast_to(np.diag(np.arange(d + shared) >= d).astype(dtype), root.shape)
        diffuse = {name: own[name] for name in INFORMATION if name in own}
        diffuse |= {"directions": padded(own["directions"][..., :d, :], shared)} if diffuse else {}
        mean = padded((belief._mean[..., :n] - belief.state)[..., :d, None], shared)[..., 0]
        none = no_readings(max(d + shared + 1, channels + SPARE_ROWS), d + shared, dtype)
        none = Batched(none, 2).broadcast(batch)
        row = _end_to_end(Step(none, still(d + shared, dtype), belief.state, jnp.ones((), dtype)), batch)
        start, rows = Moments.of(root, slack, mean, diffuse), jnp.repeat(row[..., None, :], lag + 1, -2)
        return History(none, _packed(belief.state, jnp.zeros(batch, jnp.uint32)), start, rows)

    @property
    def lag(self) -> int:
        return self.rows.shape[-2] - 1

    @property
    def anchor(self) -> Float[Array, "*batch n"]:
        return self.packed[..., :-1]

    @property
    def spare(self) -> UInt32[Array, "*batch"]:
        """The row that the present will take; the next is the oldest. JAX would test a signed index."""
        return self.packed[..., -1].astype(jnp.uint32)

    def restarted(self, belief: Belief) -> "History":
        return History.of(belief, self.lag, self.readings.shape[-2] - SPARE_ROWS)

    def step(self, age: Int[Array, "..."]) -> Step:
        return self._split(_get(self._with_present(), self._row(age)))

    def with_readings(self, new: Readings) -> "History":
        return dataclasses.replace(self, readings=joined(self.readings, new.table(self.spare.shape)))

    def with_earlier_readings(self, age: Int[Array, "..."], new: Readings, observed: Array) -> "History":
        step = self.step(age)
        step = step._replace(readings=joined(step.readings, new.table(self.spare.shape)))
        return self._with_step(age, step._replace(observed=jnp.where(observed, 1, step.observed)))

    def advanced(self, transition: Transition, observed: Array, anchor: Array) -> "History":
        """With a new present, and the oldest step taken into the start."""
        batch, spare = self.spare.shape, jnp.where(self.spare == self.lag, 0, self.spare + 1)
        rows = self._with_present(transition.table(batch), observed)
        # Reading after writing lets XLA keep the rows in place.
        start, unread = after_step(self.start, *self._split(_get(rows, spare))[:2])
        return History(unread, _packed(anchor, spare), start, rows)

    def again(self, age: Int[Array, "..."], new: Readings) -> Replayed:
        """The present's variables, given more readings of an earlier step; and the log density of those."""
        steps, is_then = self._in_order(age)
        every = Readings.of(new.table(self.spare.shape)[..., None, :, :])
        more = every._replace(seen=every.seen & is_then[..., None]).table(is_then.shape)
        before, after = (
            replayed(self.start, Readings.of(table), Transition.of(steps.transition))
            for table in (steps.readings, stacked(steps.readings, more))
        )
        score = after.log_likelihood - before.log_likelihood
        return Replayed(after.last, score, first(after.status, before.status))

    def with_copy(self, age: Int[Array, "..."]) -> Replayed:
        """The present's variables, and then those `age` steps ago."""
        (steps, is_then), size = self._in_order(age), self._size
        readings, (A, Q, *vectors) = Readings.of(steps.readings), Transition.of(steps.transition)
        below = jnp.where(is_then[..., None, None], *(np.eye(size, 2 * size, k, A.dtype) for k in (0, size)))
        origin, offset = (padded(a[..., None], size)[..., 0] for a in vectors)
        # The copy is of the variables themselves, and not of their distance from the origin.
        offset += jnp.where(is_then[..., None], jnp.roll(origin, size, -1), 0)
        both = Transition(join([padded(A, 0, size), below], -2), padded(Q, size, size), origin, offset)
        return replayed(self.start, readings._replace(H=padded(readings.H, 0, size)), both)

    def given(self, pair: Moments, new: Readings) -> Replayed:
        """What `with_copy` found, given readings of the earlier step."""
        table = new._replace(H=jnp.concatenate([jnp.zeros_like(new.H), new.H], -1)).table(self.spare.shape)
        transition = Transition.of(still(2 * self._size, table.dtype)[None])
        return replayed(pair, Readings.of(table[..., None, :, :]), transition)

    @jax.jit
    @full_precision
    def past(self, belief: Belief, age: Int[Array, "..."], status: Int[Array, "..."]) -> Belief:
        age, d, size = jnp.where(before_first(age, belief.step), belief.step, age), belief._rows, self._size
        pair = self.with_copy(age)
        status = first(status, pair.status)

        def in_lanes(given: tuple[State, Array]) -> Outcome:
            both, anchor = given
            step, directions = both.rows(slice(size, size + d)).whole()
            return widen((charts.at_anchor(belief._geometry, anchor, step), directions), given), both.status

        given = pair.last.state(status), Batched(self.step(age).anchor, 1)
        (x, directions), _ = run(in_lanes, given, status.shape, Cost(1, 2 * size))
        then = belief._about(unless_failed(x.mean, status), Factored(x.root, x.slack))
        if "directions" in (own := belief._arrays):
            unread = {name: jnp.zeros_like(own[name]) for name in INFORMATION}
            then = then._with(directions=padded(directions, belief._mean.shape[-1] - d), **unread)
        return dataclasses.replace(then, step=belief.step - age, status=status)

    def edited(self, belief: Belief, mean: Array, spread: Factored | None) -> tuple["History", Array]:
        geometry, d, batch, one = belief._geometry, belief._rows, self.spare.shape, jnp.int32(1)
        old, anchor, new = (lanes.to_lanes(a, 1) for a in (belief.state, self.anchor, mean))
        step = geometry.minus(old, anchor)
        if spread is None:  # The anchor moves with the mean.
            return self._anchored(lanes.from_lanes(geometry.plus(new, -step), 1)), jnp.int32(Status.OK)
        own, last = belief._whole()._arrays, self.step(one)
        # The columns of two Cholesky factors stand for the same correlations.
        before = Factored(own["root"][..., :d, :], own["slack"][..., :d, :d])
        before = before.cholesky(SMALLEST_PIVOT, order=1)
        roots = [Batched(a, 2) for a in (before.root, before.slack, spread.root, spread.slack)]
        finite = ~own["directions"][..., :d, :].any(-1) if "directions" in own else jnp.ones(d, bool)
        arrays = [*Readings.of(self.readings), *Transition.of(last.transition)]
        arrays += [finite, *(lanes.from_lanes(a, 1) for a in (step, geometry.split(old)[1]))]
        given = (
            list(map(Batched, arrays, (2, 2, 1, 1, 2, 2, 1, 1, 1, 1, 1))),
            roots,
            Batched(belief.status, 0),
        )

        def in_lanes(given: tuple[list[Array], list[Array], Array]) -> Outcome:
            return _rescaled(geometry, *given[:2]), given[2]

        (readings, transition, left), _ = run(in_lanes, given, batch, Cost(1, d))
        last = Step(joined(last.readings, readings.table(batch)), transition.table(batch), *last[2:])
        after = dataclasses.replace(self._with_step(one, last), readings=emptied(self.readings))
        return after._anchored(mean), _lost_correlation(left[..., :d], spread.root, own["root"][..., d:, :])

    @property
    def _size(self) -> int:
        return self.start.table.shape[-2]

    def _anchored(self, anchor: Array) -> "History":
        return dataclasses.replace(self, packed=_packed(anchor, self.spare))

    def _row(self, age: Int[Array, "..."], spare: Array | None = None) -> Array:
        spare, count = self.spare if spare is None else spare, self.lag + 1
        return (spare + (count - age).astype(jnp.uint32)) % count

    def _with_present(self, transition: Array | None = None, observed: Array | bool = True) -> Array:
        """The rows."""
        transition = still(self._size, self.rows.dtype) if transition is None else transition
        step = Step(self.readings, transition, self.anchor, jnp.asarray(observed, self.rows.dtype))
        return _put(self.rows, _end_to_end(step, self.spare.shape), self.spare)

    def _with_step(self, age: Int[Array, "..."], step: Step) -> "History":
        rows = _put(self.rows, _end_to_end(step, self.spare.shape), self._row(age))
        return dataclasses.replace(self, rows=rows)

    def _in_order(self, age: Int[Array, "..."]) -> tuple[Step, Bool[Array, "... steps"]]:
        """All the steps, oldest first; and which has this age."""
        ages = self.lag - lax.broadcasted_iota(jnp.int32, self.rows.shape[:-1], self.spare.ndim)
        order = self._row(ages, self.spare[..., None])
        rows = jnp.take_along_axis(self._with_present(), order[..., None], -2, mode="clip")
        return self._split(rows), ages == age[..., None]

    def _split(self, rows: Float[Array, "... size"]) -> Step:
        shapes = self.readings.shape[-2:], (self._size, 2 * self._size + 2), self.anchor.shape[-1:], ()
        parts = jnp.split(rows, np.cumsum([math.prod(shape) for shape in shapes[:-1]]), -1)
        return Step._make(a.reshape(rows.shape[:-1] + shape) for a, shape in zip(parts, shapes, strict=True))


def _packed(anchor: Array, spare: UInt32[Array, "*batch"]) -> Float[Array, "*batch numbers"]:
    return jnp.append(Batched(anchor, 1).broadcast(spare.shape), spare[..., None].astype(anchor.dtype), -1)


def _end_to_end(step: Step, batch: tuple[Any, ...]) -> Float[Array, "... size"]:
    arrays = (Batched(a, core).broadcast(batch) for a, core in zip(step, (2, 2, 1, 0), strict=True))
    return jnp.concatenate([a.reshape(*batch, math.prod(a.shape[len(batch) :])) for a in arrays], -1)


def _rescaled(
    geometry: Geometry, arrays: list[Array], roots: list[Array]
) -> tuple[Readings, Transition, Array]:
    """In lanes: the present's readings as the last step's, and the transition to a state with a new root.

    `roots` has the old root and slack, then the new. Only states that are `finite` keep their correlations.
    Last comes the root of the part of the new state that keeps none.
    """
    H, R, y, seen, A, Q, origin, offset, finite, step, mean = arrays
    d = len(step)
    m, room, root = len(y), (0, len(A) - d), lanes.join(roots[::2], 0)
    slack = lanes.pad(roots[1], (0, d), (0, d)) + lanes.pad(roots[3], (d, 0), (d, 0))
    # The new error is `gain` times the old, plus what is `left` where the old had no variance.
    # The gain would magnify a replay's rounding, so a variance that is tiny beside these counts as none.
    # A holds the gains of this step's earlier edits.
    eps, (old, new) = jnp.finfo(Q.dtype).eps, jnp.split((root**2).sum(1), 2)
    magnified = lanes.matvec(A[:d, :d] ** 2, old) + jnp.maximum(lanes.diagonal(A)[:d] ** 2, 1) * new
    least = eps**0.7 * old + eps * (lanes.diagonal(Q)[:d] + magnified) + (64 * eps * mean) ** 2
    matrix, left = regressed(Gaussian(0 * root[:, 0], root, slack), finite, least=jnp.tile(least, (2, 1)))
    gain = lanes.pad(lanes.matmul(-matrix[d:, :d], geometry.turn(step)), room, room)
    # The readings and the new variables, as functions of the last step's. Then the second given the first.
    both = lanes.join([H, gain + lanes.pad(lanes.eye(room[1], A), (d, 0), (d, 0))], 0)
    shift = lanes.matvec(both, offset) - lanes.join_vectors([y, lanes.matvec(gain[:, :d], step)])
    x = transform(both, Gaussian(0 * offset, semidefinite_root(Q)[0], change(Q)))
    x = with_noise(x, Noise(semidefinite_root(R)[0], change(R)))
    before = lanes.join([lanes.matmul(both, A), shift[:, None]], 1)
    # Readings that share much process noise would lose their own in its covariance, so they are decorrelated.
    after, rest = regressed(x, seen, before, earlier=True)
    cov = covariance(rest.rows(slice(m, None))) + lanes.pad(covariance(left.rows(slice(d, None))), room, room)
    H = after[:m, :-1]
    readings = Readings(H, covariance(rest.rows(slice(m))), lanes.matvec(H, origin) - after[:m, -1], seen)
    return readings, Transition(after[m:, :-1], cov, origin, after[m:, -1]), left.root[d:]


def _lost_correlation(left: Array, state: Array, noise: Array) -> Int[Array, "..."]:
    """A failure where the part of a new state that is `left` out of the history goes with the process noise.

    The belief keeps that correlation, so a replay would not give the belief. The arguments are roots.
    """
    if not rounding.is_checked(left):
        return jnp.int32(Status.OK)
    shared, sizes = (
        left @ noise[..., : left.shape[-1]].mT,
        [(a**2).sum(-1, keepdims=True) for a in (state, noise)],
    )
    return flag((shared**2 > rounding.TOLERATED**2 * sizes[0] * sizes[1].mT).any((-2, -1)), Status.ROUNDING)
