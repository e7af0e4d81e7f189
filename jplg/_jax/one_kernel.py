"""A small loop as one function of machine code. XLA's CPU back end would dispatch each operation in turn.

The attribute that asks for this is not documented, and XLA aborts on what that function cannot hold. So only
arithmetic that is known to be safe goes in.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, PyTree

from jplg._jax import entrywise, programs
from jplg._jax.compiling import stored
from jplg._jax.product import is_for_library, looped_sum, written_out
from jplg._jax.tracing import Traced, is_known, needed_inputs, pruned, traced

MOST_ENTRIES, MOST_IN_REVERSE, MOST_IN_A_LANE = 14_000, 155_000, 2000
"""The most that a step may compute, forwards and in reverse, and what each lane adds.

Beyond that the native kernel is as quick. It takes on more of a forward step than of its derivative.
"""

_LONGEST_REDUCTION = 1024
"""XLA hands larger ones to a library, as it does any `dot_general`."""

_MOST_SCALARS = 1500
"""With more, compiling a step on numbers takes seconds."""

_FEW_ARGUMENTS = 12
"""A sum over this many is cheaper to repeat for each result than to store."""

_PLAIN = {
    *entrywise.MOVING,
    *entrywise.ELEMENTWISE,
    *("add_any", "custom_vmap_call", "dynamic_update_slice", "gather", "iota", "jit", "scan"),
    *("reduce", "reduce_precision"),
}


def _most_entries(lanes: int, reverse: bool) -> int:
    return (MOST_IN_REVERSE if reverse else MOST_ENTRIES) + MOST_IN_A_LANE * lanes


def may_suit(carried: float, lanes: int, reverse: bool) -> bool:
    """Whether a step is worth tracing. A filter computes 45 entries or more for each it carries."""
    return lanes <= 128 and 45 * carried * lanes <= _most_entries(lanes, reverse)


def for_one_kernel(step: Traced, lanes: int, reverse: bool) -> Traced | None:
    """A loop's step with its products written out, or None if it does not suit."""
    if entrywise.size(step.jaxpr) > _most_entries(lanes, reverse):
        return None
    if not _is_all_plain(step):
        step = traced(functools.partial(programs.run, step, _without_library), *_shapes(step))[0]
    return step if _is_all_plain(step) else None


def in_scalars(step: Traced) -> Traced | None:
    """One trajectory's step as arithmetic on numbers, or None if it does not suit.

    Each reduction and each constant array has a buffer, which costs time at every call of the program. That
    counts for a single step. A loop is quicker with arrays.
    """
    empty = any(0 in v.aval.shape for v in step.jaxpr.outvars)
    if empty or not entrywise.takes(step.jaxpr) or entrywise.size(step.jaxpr) > _MOST_SCALARS:
        return None

    def run(*arrays: Array) -> PyTree:
        found = entrywise.entrywise(step, *(entrywise.split(a[..., None]) for a in arrays))
        return jax.tree.map(lambda a: entrywise.join(a)[..., 0], found)

    scalars = traced(run, *_shapes(step))[0]
    return scalars if _is_all_plain(scalars) else None


def _shapes(step: Traced) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in step.jaxpr.invars]


def _is_all_plain(step: Traced) -> bool:
    keyed = any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in step.jaxpr.invars)
    return not keyed and all(map(_is_plain, programs.equations(step.jaxpr)))


def _without_library(equation: Any, inputs: list[Any]) -> Sequence[Any] | None:
    if equation.primitive.name == "lane_product" and is_for_library(*inputs):
        return [written_out(*map(jnp.asarray, inputs))]
    if equation.primitive.name == "reduce_sum" and inputs[0].dtype.kind == "f" and not _is_plain(equation):
        return [looped_sum(inputs[0], equation.params["axes"])]
    return None


def _is_plain(equation: Any) -> bool:
    name, operands = equation.primitive.name, [v.aval for v in equation.invars]
    if name == "lane_product":
        return not is_for_library(*operands)
    if name in ("argmax", *entrywise.REDUCTIONS):
        return math.prod(operands[0].shape) <= _LONGEST_REDUCTION
    return name in _PLAIN


def as_one_kernel(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(never, *arguments)`. Its loops' steps must come from `for_one_kernel`.

    XLA aborts on an argument that its own optimisations have left unread. So every result must depend on
    `never`, which is a test of every argument that XLA cannot know to be always false.
    """
    program = pruned(traced(function, np.False_, *arguments)[0])
    read = [True] * len(program.constants) + needed_inputs(program, [True] * len(program.jaxpr.outvars))[1:]
    arrays, structure = jax.tree.flatten((program, arguments))
    passed = {i: a.ravel() for i, a in enumerate(arrays) if read[i] and a.size and not is_known(a)}

    @jax.jit
    def kernel(passed: dict[int, Array], bound: Float[Array, ""]) -> PyTree:
        inside = [a if is_known(a) else jnp.zeros(a.shape, a.dtype) for a in arrays]
        inside = [passed[i].reshape(a.shape) if i in passed else a for i, a in enumerate(inside)]
        program, arguments = jax.tree.unflatten(structure, inside)
        total = sum(
            (lax.index_in_dim(a, 0, keepdims=False).astype(np.float32) for a in passed.values()),
            jnp.float32(0),
        )
        return program((stored(total) if len(passed) > _FEW_ARGUMENTS else total) > bound, *arguments)

    # Without the barrier, it would move constant arguments inside.
    found = kernel(*lax.optimization_barrier((passed, jnp.float32(jnp.inf))))
    return set_xla_metadata(found, xla_cpu_small_call="true", inlineable="false")


def depending_on(never: Bool[Array, ""], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: lax.select(never, lax.full_like(a, 0), a), tree)
