"""The one loop over time. It treats scores, padding, failure and gradients alike for every scheme.

A gradient runs the steps again in reverse, from the states and the rotations that the forward loop recorded.
Masking a failed trajectory's outputs would not be enough there: 0 × NaN would still reach the gradient of any
array that the batch shares. So each lane gets its own copy of those arrays, whose derivative is masked. If
they are large, as a network's weights are, a healthy trajectory takes the place of each failed one instead.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jplg._jax import programs, tracing
from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call, named
from jplg._jax.loops import Following, Loop
from jplg._jax.tracing import Traced, plain_types, varying_alike
from jplg.core.checks import full_precision
from jplg.core.lanes import Scalar, summed_to
from jplg.inference.batch import choose, differentiable_where, gradient_memory, widen

Step = Callable[[Any, Any], tuple[Any, Scalar | None, Any]]
"""From a state and a row, in lanes, to the next state, a log-likelihood or None, and any outputs."""

_LONGEST_SUM = 2**14
"""A gradient adds up its steps as they come. Beyond this many, it keeps track of what rounding takes."""

_SMALL = 16
"""An array is copied for each lane if it has no more entries than this, or than an array of the state."""


class Scanned(NamedTuple):
    """What `scan` finds, in lanes.

    Attributes:
        state: The state after each trajectory's own last step.
        log_likelihood: The sum over its own steps.
        scores: Each step's term: minus infinity from a failure on, and zero in the padding.
        outputs: What the steps gave, with time first.
        statuses: The status after each step, in the padding too.
    """

    state: Any
    log_likelihood: Scalar
    scores: Array
    outputs: Any
    statuses: Int[Array, "..."]


class Apart(NamedTuple):
    """Marks outputs of a step that few programs read. They are stored apart, so that XLA can drop them."""

    arrays: Any


class _Carry(NamedTuple):
    """The state; that at each trajectory's own last step; and the log-likelihood with its rounding."""

    state: Any
    last: Any
    total: Any
    error: Any


class _Row(NamedTuple):
    """A step's number and arrays; each trajectory's length; and whether the step only fills a group."""

    t: Any
    now: Any
    lengths: Any
    real: Any = None


class _Status(NamedTuple):
    status: Any


def scan(
    step: Step,
    start: Any,
    series: PyTree,
    lengths: Int[Array, " _lanes"] | None = None,
    *,
    reverse: bool = False,
    padding_read: bool = True,
) -> Scanned:
    """Run a step over time.

    Args:
        step: It must set the state's `status` as soon as anything is not finite, and close over nothing
            traced.
        start: The first state, with all the lanes that it will come to have.
        series: Arrays whose first axis is time, of length one if they do not vary.
        lengths: How many steps are each trajectory's own. The rest are padding: they run, but they are not
            scored, and a failure there is not reported.
        reverse: Whether to run from the last step to the first.
        padding_read: Whether anyone reads the outputs in the padding. If not, they need no derivatives.
    """
    (steps,) = jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(series)))
    dtype = next(a.dtype for a in jax.tree.leaves((start, series)) if jnp.issubdtype(a.dtype, jnp.floating))
    zero = jnp.zeros(start.status.shape, dtype)
    carry = _Carry(start, None if lengths is None else widen(start, (start, lengths)), zero, zero)
    rows = _Row(
        jnp.arange(steps, dtype=jnp.int32)[:, None], series, None if lengths is None else lengths[None]
    )

    def run(carry: _Carry, rows: _Row) -> tuple[_Carry, Any]:
        operation = _Scan(step, carry, rows, reverse, padding_read)
        found = call(operation, named(carry, "carry ")[0] | named(rows, "row ")[0], operation.results)
        return operation.carry(found), operation.outputs(found)

    size = steps * sum(leaf.size for leaf in jax.tree.leaves(start))
    if isinstance(size, int) and size > gradient_memory.get() // 2 and steps > 16:
        run = _differentiated_in_groups(run, reverse)
    (state, last, total, _), stacked = run(carry, rows)
    return Scanned(state if last is None else last, total, *stacked)


def once(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, row: PyTree) -> tuple[Any, Any]:
    """`step(state, row)`, which gives a state and any outputs, with `scan`'s care for failures."""

    def only(_: _Status, given: Any) -> tuple[_Status, None, Any]:
        found = step(*given)
        return _Status(jnp.broadcast_to(found[0].status, given[0].status.shape)), None, found

    series = jax.tree.map(lambda a: a[None], (state, row))
    return jax.tree.map(lambda a: a[0], scan(only, _Status(state.status), series).outputs)


def _differentiated_in_groups(run: Callable[..., Any], reverse: bool) -> Callable[..., Any]:
    function = jax.custom_jvp(run)
    function.defjvp(functools.partial(jax.jvp, functools.partial(_in_groups, run, reverse)))
    return function


def _in_groups(run: Callable[..., Any], reverse: bool, carry: _Carry, rows: _Row) -> tuple[Any, Any]:
    """In about √T groups of √T steps, so that a gradient stores only about 2√T states."""
    steps = len(rows.t)
    root = math.isqrt(steps)
    length = min(range(root // 2 + 1, 2 * root + 1), key=lambda length: (-steps % length, abs(length - root)))
    extra = -steps % length

    def grouped(array: Array) -> Array:
        array = jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), "edge")
        return array.reshape((steps + extra) // length, length, *array.shape[1:])

    varying, constant = eqx.partition(rows, lambda a: len(a) > 1)
    real = (jnp.arange(steps + extra) < steps).reshape(-1, length, 1) if extra else None
    groups = jax.tree.map(grouped, varying)._replace(real=real)
    group = jax.checkpoint(lambda carry, own: run(carry, eqx.combine(own, constant)))
    carry, outputs = lax.scan(group, varying_alike(carry, rows), groups, reverse=reverse)
    return carry, jax.tree.map(lambda a: a.reshape(steps + extra, *a.shape[2:])[:steps], outputs)


class _Scan(Operation):
    """The arguments are named "carry ..." and "row ...", the results "carry ..." and "output ..."."""

    def __init__(self, step: Step, carry: _Carry, rows: _Row, reverse: bool, padding_read: bool) -> None:
        self.step, self.reverse, self.padding_read = full_precision(step), reverse, padding_read
        self.steps, self.programs = rows.t.shape[0], dict[Any, tuple[Traced, Any]]()
        (start, self.carry), self.rows = named(plain_types(carry), "carry "), named(rows, "row ")[1]
        self.given = (
            self.carry(start).state,
            jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows.now),
        )
        program, (_, _, outputs) = self.traced(*self.given)
        stacked, self.outputs = named(self.stacked((carry.total, outputs, carry.state.status)), "output ")
        self.results, self.effects = start | stacked, frozenset(program.jaxpr.effects)

    def traced(self, state: Any, now: Any) -> tuple[Traced, Any]:
        """The step, which is traced once for each number of lanes."""
        if (key := tuple(a.shape for a in jax.tree.leaves((state, now)))) not in self.programs:
            self.programs[key] = tracing.traced(self.step, *plain_types((state, now)))
        return self.programs[key]

    def stacked(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((self.steps, *a.shape), a.dtype), tree)

    def advance(self, carry: _Carry, row: _Row, found: tuple[Any, Any, Any]) -> tuple[_Carry, Arrays]:
        """The next carry and the outputs, given what the step found."""
        (state, score, outputs), (_, last, total, error) = found, carry
        score = jnp.where(state.status == 0, jnp.zeros_like(total) if score is None else score, -jnp.inf)
        if row.lengths is not None:
            last, score = choose(row.t < row.lengths, (state, score), (last, 0))
        after = _Carry(state, last, *_added((total, error), jnp.where(state.status == 0, score, 0)))
        after = after if row.real is None else choose(row.real, after, carry)
        return after, named((score, outputs, state.status), "output ")[0]

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        return self.stacked(self.record[0])

    @functools.cached_property
    def record(self) -> tuple[Shapes, Callable[[Arrays], Any]]:
        """The shapes of a step's record, and the function that arranges it as `_recording` does."""
        program = self.traced(*self.given)[0]
        state, records = jax.eval_shape(lambda *given: _recording(program, *given)[1], *self.given)
        return named((state, records), "record ")

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        def body(target: Target, carry: _Carry, row: _Row) -> tuple[_Carry, dict[str, Arrays]]:
            state = _structured(target, carry.state)
            found, record = _recording(self.traced(state, row.now)[0], state, row.now)
            after, outputs = self.advance(carry, row, found)
            if row.real is not None:  # A step that is none passes on the state before it.
                record = after.state, record[1]
            outputs |= named(record, "record ")[0]
            return after, {str(i): {name: outputs[name] for name in group} for i, group in enumerate(groups)}

        groups = self.groups(wanted)
        carry, rows = self.carry(arguments), self.rows(arguments)
        needed = self.carry({name: name in wanted for name in self.results})
        shares = any(a.shape[-1] == 1 for name, a in wanted.items() if name.startswith("output"))
        last, outputs = Loop(body, carry, rows, needed, self.reverse, shares).run(target)
        found = named(last, "carry ")[0] | outputs
        return {
            name: jnp.broadcast_to(
                found[name][..., : a.shape[-1]] if name in found else jnp.zeros((), a.dtype), a.shape
            )
            for name, a in wanted.items()
        }

    def groups(self, wanted: Shapes) -> list[list[str]]:
        """The names of what is to be stacked, by the groups in which it is stored."""
        names = {name: name for name in wanted if not name.startswith("carry")}
        records = any(name.startswith("record") for name in names)
        layout = self.outputs(names), self.record[1](names) if records else ()
        nodes = jax.tree.leaves(layout, lambda node: isinstance(node, Apart))
        apart = [jax.tree.leaves(node) for node in nodes if isinstance(node, Apart)]
        return [[node for node in nodes if not isinstance(node, Apart)], *apart]

    def replay(self, carry: _Carry, row: _Row, record: Arrays, masks: bool = False) -> tuple[_Carry, Arrays]:
        """A step again, with no derivatives in the lanes where it failed or is not read.

        Args:
            masks: Whether it is enough to mask the arguments, as it is in reverse if no lanes share any.
        """
        after, records = self.record[1](record)
        given = [own | rest.arrays for own, rest in records], carry.state, row.now
        healthy = (after.status == 0) & (self.padding_read or row.lengths is None or row.t < row.lengths)
        healthy = healthy if row.real is None else healthy & row.real
        records, state, now = differentiable_where(healthy, given) if masks else _substituted(healthy, given)
        found = programs.replaying(self.traced(state, now)[0], records, state, now)
        state, *others = found if masks else differentiable_where(healthy, found)
        return self.advance(carry, row, (state._replace(status=after.status), *others))

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        varying, constant = eqx.partition((self.rows(arguments), record), lambda a: a.shape[0] == self.steps)
        constant = jax.tree.map(lambda a: a[0], constant)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def body(carry: _Carry, given: Any) -> tuple[_Carry, Arrays]:
            return self.replay(carry, *eqx.combine(given, constant))

        last, outputs = lax.scan(body, self.carry(arguments), varying, reverse=self.reverse)
        return named(last, "carry ")[0] | outputs

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays:
        states = jax.tree.leaves(self.carry({name: name for name in arguments}).state)
        floats = [name for name in states if eqx.is_inexact_array(arguments[name])]
        by_carry = {name: jnp.zeros_like(arguments[name]) for name in floats}
        by_carry |= {name: a for name, a in cotangents.items() if name.startswith("carry")}
        by_outputs = {name: a for name, a in cotangents.items() if name.startswith("output")}
        moving = [name for name in wanted if name.startswith("row")]
        lanes = self.carry(arguments).total.shape
        summing = lanes != (1,) and any(a.shape[-1] == 1 for a in cotangents.values())
        shared = [name for name in (*floats, *moving) if arguments[name].shape[-1:] != lanes]
        # An accelerator's loop keeps each lane's sums apart by itself.
        most = 0 if target.path == "accelerator" else max([_SMALL, *(_size(arguments[a]) for a in floats)])
        masks = not summing and all(name in moving and _size(arguments[name][0]) <= most for name in shared)
        if masks:
            arguments = arguments | widen({name: arguments[name] for name in shared}, arguments)
        start, rows = self.carry(arguments), self.rows(arguments)
        sums = {name: (jnp.zeros_like(a[0]),) * 2 for name in moving if (a := arguments[name]).shape[0] == 1}

        def body(target: Target, carry: Any, given: Any) -> tuple[Any, dict[str, Arrays]]:
            (by_carry, sums), (is_first, start, row, record, earlier, by_outputs) = carry, given
            state = choose(is_first, start.state, earlier.series._replace(status=start.state.status))
            point = (
                named(start._replace(state=_structured(target, state)), "carry ")[0] | named(row, "row ")[0]
            )

            def moved(changed: Arrays) -> tuple[Arrays, Arrays]:
                changed = point | changed
                carry, outputs = self.replay(self.carry(changed), self.rows(changed), record, masks)
                after = named(carry, "carry ")[0]
                return {name: after[name] for name in by_carry}, {name: outputs[name] for name in by_outputs}

            (found,) = jax.vjp(moved, {name: point[name] for name in (*by_carry, *moving)})[1](
                (by_carry, by_outputs)
            )
            add = _added if self.steps > _LONGEST_SUM else lambda sum_, term: (sum_[0] + term, sum_[1])
            sums = {name: add(total, found.pop(name)) for name, total in sums.items()}
            return ({name: found.pop(name) for name in by_carry}, sums), {"outputs": found}

        earlier = Following(self.record[1](record)[0])
        is_first = (jnp.arange(self.steps) == (self.steps - 1) * self.reverse)[:, None]
        series = is_first, jax.tree.map(lambda a: a[None], start), rows, record, earlier, by_outputs
        needed = {name: name in wanted for name in by_carry}, dict.fromkeys(sums, (True, False))
        (by_carry, sums), found = Loop(
            body, (by_carry, sums), series, needed, not self.reverse, sums=summing
        ).run(target)
        found |= by_carry | {name: total[None] for name, (total, _) in sums.items()}
        return {name: summed_to(found[name], a.shape) for name, a in wanted.items() if name in found}


def _substituted(healthy: Bool[Array, " lanes"], tree: PyTree) -> PyTree:
    """With a healthy lane's values, as constants, in the other lanes."""
    donor = jnp.argmax(healthy).astype(jnp.uint32)

    def substitute(a: Array) -> Array:
        spare = lax.dynamic_index_in_dim(lax.stop_gradient(a), donor, a.ndim - 1)
        return lax.select(jnp.broadcast_to(healthy, a.shape), a, jnp.broadcast_to(spare, a.shape))

    shared, own = eqx.partition(tree, lambda a: a.shape[-1] == 1)
    return eqx.combine(differentiable_where(healthy, shared), jax.tree.map(substitute, own))


def _size(array: Array) -> int:
    return math.prod(array.shape[:-1])


def _recording(program: Traced, state: Any, now: Any) -> tuple[Any, Any]:
    """What a step finds, and its record. Few derivatives read the rest of a rotation."""
    found, records = programs.recording(program, state, now)
    rests = [Apart({"rest": record.pop("rest")} if "rest" in record else {}) for record in records]
    return found, (found[0], list(zip(records, rests, strict=True)))


def _structured(target: Target, state: Any) -> Any:
    """With an array for each entry, it pays to say which are zero."""
    return state.triangular() if target.path == "entries" and hasattr(state, "triangular") else state


def _added(sum_: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Kahan's summation: over a million steps in float32, a plain total would be thousands of nats out."""
    total, term = sum_[0], term - lax.stop_gradient(sum_[1])
    return total + term, lax.stop_gradient((total + term) - total - term)
