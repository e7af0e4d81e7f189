"""Running a filter over steps that were recorded as linear models. Batch axes come first."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call, deferred
from jplg._native.lanes import operate_on_batch
from jplg.core.diffuse import Information
from jplg.core.gaussian import Gaussian
from jplg.inference import posing
from jplg.inference.backends.choose import linear_pass, with_root
from jplg.inference.batch import Batched
from jplg.inference.belief import INFORMATION
from jplg.inference.readings import Readings, Table, emptied
from jplg.inference.schemes.base import State

DIFFUSE = {"directions": 2} | INFORMATION


class Moments(NamedTuple):
    """A Gaussian belief: `[root, slack, mean]` in one array, and any arrays of `DIFFUSE` by name."""

    table: Float[Array, "..."]
    diffuse: Arrays

    @staticmethod
    def of(root: Array, slack: Array, mean: Array, diffuse: Arrays) -> "Moments":
        return Moments(jnp.concatenate([root, slack, mean[..., None]], -1), diffuse)

    def state(self, status: Int[Array, "..."]) -> State:
        """As `Batched` arrays."""
        root, slack, mean = _blocks(self.table)
        known = Information._make(self.diffuse[name] for name in INFORMATION) if self.diffuse else None
        return State(
            Gaussian(mean, root, slack), self.diffuse.get("directions"), mean[..., :0], status, known
        ).batched()


class Transition(NamedTuple):
    """The next step's variables are `A (x - origin) + offset + noise`, where the noise has covariance Q."""

    A: Float[Array, "..."]
    Q: Float[Array, "..."]
    origin: Float[Array, "..."]
    offset: Float[Array, "..."]

    @staticmethod
    def of(table: Float[Array, "..."]) -> "Transition":
        return Transition(*_blocks(table[..., :-1]), table[..., -1])

    def table(self, batch: tuple[Any, ...]) -> Float[Array, "..."]:
        parts = self.A, self.Q, self.origin[..., None], self.offset[..., None]
        return jnp.concatenate([Batched(a, 2).broadcast(batch) for a in parts], -1)


def still(size: int, dtype: Any) -> Float[Array, "size columns"]:
    """The table of a transition that moves nothing."""
    return jnp.asarray(np.eye(size, 2 * size + 2, dtype=dtype))


def _blocks(table: Float[Array, "..."]) -> tuple[Array, Array, Array]:
    """Two square matrices and a vector."""
    size = table.shape[-2]
    return table[..., :size], table[..., size:-1], table[..., -1]


class Replayed(NamedTuple):
    """What `replayed` finds."""

    last: Moments
    log_likelihood: Float[Array, "..."]
    status: Int[Array, "..."]


def replayed(start: Moments, readings: Readings, transitions: Transition) -> Replayed:
    """Over steps whose arrays have an axis for time. Any variables that the start lacks are zero."""

    def run(target: Target, start: Moments, readings: Readings, transitions: Transition) -> Replayed:
        if target.path != "native" or target.mapped:
            return _by_pass(start, readings, transitions)
        # Most steps fill only their last few rows, and the kernel would work on them all.
        few = max(1, readings.y.shape[-1] // 3)
        whole, last = (
            functools.partial(_by_pass, start, a, transitions) for a in (readings, readings.last(few))
        )
        return lax.cond(readings.seen[..., :-few].any(), whole, last)

    given = start, readings, transitions
    return deferred(run, jax.eval_shape(_by_pass, *given), *given)


def _by_pass(
    start: Moments, readings: Readings, transitions: Transition, root: Array | None = None
) -> Replayed:
    """If the last `root` is known, derivatives are those of that one."""
    (H, R, y, seen), (A, Q, origin, offset) = readings, transitions
    own, slack, mean = _blocks(start.table[..., None, :, :])
    room = A.shape[-1] - mean.shape[-1]
    weight = _weights(*lax.stop_gradient((start, readings, Q)))
    arrays = {
        "A": A,
        "Q": Q,
        "state_offset": offset[..., None] - A @ origin[..., None],
        "H": weight[..., None] * H,
        "R": weight[..., None] * R * weight[..., None, :],
        "y": jnp.where(seen, weight * y, jnp.nan)[..., None],
        "initial_mean": posing.padded(mean[..., None], room),
        "initial_root": posing.padded(own, room, room),
        "initial_cov": posing.padded(slack, room, room),
        "initial_scale": jnp.zeros((1, y.shape[-1], 1), y.dtype),
    }
    arrays |= {name: posing.shaped(a, DIFFUSE[name]) for name, a in start.diffuse.items()}
    if start.diffuse:
        arrays |= {"directions": posing.padded(arrays["directions"], room), "dynamics": lax.stop_gradient(A)}
    found = linear_pass("filter", posing.unchecked(arrays), posing.final_shapes(arrays))
    found = found if root is None else with_root(found, root)
    parts = (found[f"final_{name}"] for name in ("root", "slack", "mean"))
    last = Moments.of(*parts, {name: found[f"final_{name}"] for name in start.diffuse})  # type: ignore[call-arg]
    return Replayed(last, found["log_likelihood"] + jnp.log(weight).sum((-2, -1)), found["status"])


def _weights(start: Moments, readings: Readings, Q: Array) -> Float[Array, "..."]:
    """Powers of two that bring the readings to like sizes, unless a diffuse start would leave some unscored.

    A filter judges rounding by what a row has held before, and here that may be another sensor's reading.
    """
    own, noises = (_blocks(start.table)[0] ** 2).sum(-1, keepdims=True), jnp.diagonal(Q, 0, -2, -1)
    states = posing.padded(own, Q.shape[-1] - own.shape[-2]).mT + noises.max(-2, keepdims=True)
    variances = (readings.H**2 * states[..., None, :, :]).sum(-1) + jnp.diagonal(readings.R, 0, -2, -1)
    if start.diffuse:
        variances = jnp.where(start.diffuse["directions"].any((-2, -1), keepdims=True), 1, variances)
    return jnp.ldexp(jnp.ones_like(variances), -(jnp.frexp(jnp.where(readings.seen, variances, 1))[1] // 2))


def after_step(start: Moments, readings: Table, transition: Float[Array, "..."]) -> tuple[Moments, Table]:
    """The moments after one step, whose mean is NaN if that fails; and the step's table of readings, emptied.

    As a constant, that table would be one more operation that can begin at once. With ten, XLA wakes its
    threads, which takes longer than the step.
    """
    arguments = {"start": start.table, "readings": readings, "transition": transition}
    if start.diffuse:
        return _one_step(start, arguments), emptied(readings)
    found = call(_Step(), arguments, {"table": start.table, "readings": readings})
    return Moments(found["table"], {}), lax.stop_gradient(found["readings"])


def _one_step(start: Moments, arguments: Arrays, root: Array | None = None) -> Moments:
    readings, transition = (arguments[name][..., None, :, :] for name in ("readings", "transition"))
    return _by_pass(start, Readings.of(readings), Transition.of(transition), root).last


class _Step(Operation):
    """A whole pass would take twice as long, since it works on the rows that are not seen too."""

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        return {"table": jax.ShapeDtypeStruct(arguments["start"].shape, arguments["start"].dtype)}

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        root = _blocks(record["table"])[0] if record else None
        last = _one_step(Moments(arguments["start"], {}), arguments, root)
        return {"table": last.table, "readings": emptied(arguments["readings"])}

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        if target.path != "native":
            return self.define(target, arguments, {})
        given = [arguments[name] for name in ("start", "readings", "transition")]
        found = operate_on_batch("replay", given, [a.shape[-2:] for a in given[:2]])
        return dict(zip(("table", "readings"), found, strict=True))
