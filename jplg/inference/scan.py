"""The one loop over time. It scores the steps, and treats padding and failure alike for every scheme."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jplg._jax.tracing import varying_alike
from jplg.core.lanes import Scalar
from jplg.inference.batch.failures import Step, guarded
from jplg.inference.batch.layout import choose, widen
from jplg.inference.batch.running import GRADIENT_MEMORY

LONGEST_SUM = 2**14
"""A gradient adds up its steps as they come. Beyond this many it adds them in groups, to limit rounding."""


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


def scan(
    step: Step,
    start: Any,
    series: PyTree,
    lengths: Int[Array, " _lanes"] | None = None,
    *,
    reverse: bool = False,
    padding_read: bool = True,
) -> Scanned:
    """Run `step(state, now)`, which gives the next state, a log-likelihood or None, and any outputs.

    Args:
        step: It must set the state's `status` as soon as anything is not finite.
        start: The first state, with all the lanes that it will come to have.
        series: Arrays whose first axis is time, of length one if they do not vary. `now` is a row of them.
        lengths: How many steps are each trajectory's own. The rest are padding: they run, but they are not
            scored, and a failure there is not reported.
        reverse: Whether to run from the last step to the first.
        padding_read: Whether anyone reads the outputs in the padding. If not, they need no derivatives.
    """
    leaves, structure = jax.tree.flatten(series)
    (steps,) = jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in leaves))
    constant = [leaf[0] if leaf.shape[0] == 1 else None for leaf in leaves]

    def body(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (state, last, total, error), (t, varying) = carry, inputs
        now = jax.tree.unflatten(
            structure, [b if a is None else a for a, b in zip(varying, constant, strict=True)]
        )
        own = None if lengths is None else t < lengths
        state, score, outputs = guarded(step, state, now, None if padding_read else own)
        score = jnp.zeros_like(total) if score is None else score
        score = jnp.where(state.status == 0, score, -jnp.inf)
        if own is not None:
            last, score = choose(own, (state, score), (last, 0))
        # Kahan's summation: over a million steps in float32, a plain total would be thousands of nats out.
        term = jnp.where(state.status == 0, score, 0) - error
        error = lax.stop_gradient((total + term) - total - term)
        return (state, last, total + term, error), (score, outputs, state.status)

    dtype = next(a.dtype for a in jax.tree.leaves((start, series)) if jnp.issubdtype(a.dtype, jnp.floating))
    zero = jnp.zeros(start.status.shape, dtype)
    last = None if lengths is None else widen(start, (start, lengths))
    inputs = (jnp.arange(steps, dtype=jnp.int32), [None if leaf.shape[0] == 1 else leaf for leaf in leaves])
    size = sum(leaf.size for leaf in jax.tree.leaves(start))
    long = isinstance(steps * size, int) and (steps * size > GRADIENT_MEMORY or steps > LONGEST_SUM)
    carry = varying_alike((start, last, zero, zero), series)
    (state, last, total, _), stacked = (_in_groups if long else lax.scan)(
        body, carry, inputs, reverse=reverse
    )
    return Scanned(state if last is None else last, total, *stacked)


def _in_groups(body: Callable[..., Any], carry: Any, inputs: Any, reverse: bool) -> tuple[Any, Any]:
    """`lax.scan`, in about √T groups of √T steps, so that a gradient stores only about 2√T states."""
    steps = len(inputs[0])
    root = math.isqrt(steps)
    length = min(range(root // 2 + 1, 2 * root + 1), key=lambda length: (-steps % length, abs(length - root)))
    extra = -steps % length

    def grouped(array: Array) -> Array:
        array = jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), "edge")
        return array.reshape((steps + extra) // length, length, *array.shape[1:])

    def masked(carry: Any, inputs: Any) -> tuple[Any, Any]:
        after, outputs = body(carry, inputs[1])
        return choose(inputs[0], after, carry) if extra else after, outputs

    group = jax.checkpoint(lambda carry, inputs: lax.scan(masked, carry, inputs, reverse=reverse))
    real = (jnp.arange(steps + extra) < steps).reshape(-1, length)
    carry, outputs = lax.scan(group, carry, (real, jax.tree.map(grouped, inputs)), reverse=reverse)
    return carry, jax.tree.map(lambda a: a.reshape(steps + extra, *a.shape[2:])[:steps], outputs)
