"""Letting the native kernel stand in for a piece of JAX code, where the program can call it."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from jplg._jax.deferred import Target, deferred
from jplg._native import library

# JAX's caches are keyed on it, so a function that is already compiled obeys it too.
choice = jax.make_user_context("auto")


def usable(target: Target) -> bool:
    """Whether a program may call the kernel."""
    return target.platform == "cpu" and not target.exported and not target.partitioned


def offered(*arguments: PyTree) -> bool:
    """Whether the kernel is built and wanted, and could take arrays of these types."""

    def plain(kind: Any) -> bool:
        sized = all(isinstance(size, int) for size in kind.shape)
        return sized and not kind.sharding.mesh.explicit_axes and kind.dtype.itemsize != 2

    leaves = map(jax.typeof, jax.tree.leaves(arguments))
    return choice.value in ("auto", "native") and all(map(plain, leaves)) and library.load() is not None


def either(native: Callable[..., PyTree], definition: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`definition(*arguments)`, which has no derivatives. If `native` can run, that alone is traced."""
    if not offered(arguments):
        return definition(*arguments)

    def later(target: Target, *arguments: PyTree) -> PyTree:
        return (native if usable(target) else definition)(*arguments)

    return deferred(later, jax.eval_shape(native, *arguments), *arguments)
