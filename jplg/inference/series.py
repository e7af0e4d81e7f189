"""Scanning over arrays whose first axis is time, and has length one if they do not vary."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree


def scan_series(
    step: Callable[..., tuple[Any, PyTree]], carry: Any, series: PyTree, steps: int, recompute: bool = False
) -> tuple[Any, PyTree]:
    """Scan `step(carry, t, now)`. What does not vary stays outside the loop.

    With `recompute`, a gradient keeps only the carry, and works each step out again while that is in cache.
    """
    leaves, structure = jax.tree.flatten(series)
    constant = [leaf[0] if len(leaf) == 1 else None for leaf in leaves]

    def body(carry: Any, inputs: Any) -> tuple[Any, PyTree]:
        t, varying = inputs
        now = [b if a is None else a for a, b in zip(varying, constant, strict=True)]
        return step(carry, t, jax.tree.unflatten(structure, now))

    inputs = (jnp.arange(steps), [None if len(leaf) == 1 else leaf for leaf in leaves])
    return lax.scan(jax.checkpoint(body, prevent_cse=False) if recompute else body, carry, inputs)
