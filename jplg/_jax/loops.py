"""`lax.scan` and `lax.while_loop` that also work inside `shard_map`.

There a carry must vary over the same device axes before and after a step, which a start of zeros does not.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from jplg._jax.tracing import in_shard_map, varying_alike


def scan(step: Callable, carry: PyTree, rows: PyTree, **options: Any) -> tuple[PyTree, PyTree]:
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
