"""Outside a scan batch axes come first and broadcast. Inside they are one last axis, the lanes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree, Shaped

from jplg.core.checks import broadcast_batches


@dataclasses.dataclass(eq=False)
class Batched:
    """An array whose last `core` axes are its own, and the others batch axes. It is a leaf of a pytree."""

    array: Any
    core: int

    @property
    def batch(self) -> tuple[Any, ...]:
        return self.array.shape[: self.array.ndim - self.core]

    def broadcast(self, batch: tuple[Any, ...]) -> Shaped[Array, "..."]:
        return jnp.broadcast_to(self.array, batch + self.array.shape[len(self.batch) :])


def batched(array: Any, core: int) -> Any:
    return None if array is None else Batched(array, core)


def shared(tree: PyTree) -> PyTree:
    """Arrays that are the same for the whole batch and at every step."""
    return jax.tree.map(lambda a: Batched(a[None], a.ndim + 1), tree)


def batch_of(named: dict[str, PyTree]) -> tuple[Any, ...]:
    """The batch shape of some trees of `Batched` arrays. The names are for the error if there is none."""
    shapes = {name: [leaf.batch for leaf in jax.tree.leaves(tree)] for name, tree in named.items()}
    return broadcast_batches({name: jnp.broadcast_shapes((), *found) for name, found in shapes.items()})


def align(array: Shaped[Array, "..."], core: int, batch: tuple[Any, ...]) -> Shaped[Array, "..."]:
    """Give an array with `core` axes of its own as many leading axes as the batch has."""
    return array.reshape((1,) * (len(batch) + core - array.ndim) + array.shape)


def widen(tree: PyTree, like: PyTree) -> PyTree:
    """Give arrays as many lanes as any in `like` has."""
    lanes = jnp.broadcast_shapes(*(leaf.shape[-1:] for leaf in jax.tree.leaves(like)))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, a.shape[:-1] + lanes), tree)


def choose(where: Bool[Array, "..."], new: PyTree, old: PyTree) -> PyTree:
    """The new arrays in some lanes, and the old in the others."""
    return jax.tree.map(lambda a, b: jnp.where(where, a, b), new, old)
