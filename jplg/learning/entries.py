"""The estimated numbers among the leaves of a pytree: by name, as one vector, and in print."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jplg.core.backend import AnyArray, namespace
from jplg.core.optimize import to_host
from jplg.learning.masks import Mask, as_array
from jplg.models.with_density import PATHS


class Entries:
    """The `free` entries, or all, of trees like this one after its `batch` axes.

    Of the leaves at the `symmetric` places, only the lower triangle counts.
    """

    def __init__(self, tree: PyTree, batch: int, free: Sequence[Mask] = (), symmetric: Sequence[int] = ()):
        self.masks, self.symmetric, self.names = [], tuple(symmetric), tuple[str, ...]()
        for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
            mask, name = as_array(free[place] if free else True, np.shape(leaf)[batch:]), _name(path)
            self.masks.append(mask := np.tril(mask) if place in symmetric else mask)
            self.names += tuple(name + str(at) * (mask.size > 1) for at in np.argwhere(mask).tolist())

    def __hash__(self) -> int:
        return hash(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entries) and self.names == other.names

    def values(self, tree: PyTree) -> Float[AnyArray, "*batch entries"]:
        parts = [
            leaf.reshape(*leaf.shape[: leaf.ndim - mask.ndim], mask.size)[..., np.flatnonzero(mask)]
            for leaf, mask in zip(to_host(jax.tree.leaves(tree)), self.masks, strict=True)
        ]
        return namespace(parts).concatenate([part for part in parts if part.size] or parts, -1)

    def by_name(self, tree: PyTree) -> dict[str, np.ndarray]:
        values = np.asarray(self.values(tree))
        return {name: values[..., k] for k, name in enumerate(self.names)}

    def fill(self, tree: PyTree, vector: Float[AnyArray, "*batch entries"]) -> PyTree:
        leaves, structure = jax.tree.flatten(to_host(tree))
        for place, mask in enumerate(self.masks):
            if mask.any():
                index = np.where(mask, np.cumsum(mask).reshape(mask.shape), 0)
                index = np.maximum(index, index.mT) if place in self.symmetric else index
                part, vector = vector[..., index - 1].astype(leaves[place].dtype), vector[..., mask.sum() :]
                chosen = np.broadcast_to(index > 0, part.shape)
                leaves[place] = namespace(part, leaves).where(chosen, part, leaves[place])
        return jax.tree.unflatten(structure, leaves)


def _name(path: Any) -> str:
    text = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
    return next((text.replace(own, name) for name, own in PATHS.items() if text.startswith(own)), text)


def lines(rows: dict[str, Sequence[Any]]) -> list[str]:
    """A table of names and their numbers or words. The name of a heading is empty."""
    width = max(map(len, rows), default=0)
    cells = ([f"{a:>12}" if isinstance(a, str) else f"{a:12.6g}" for a in row] for row in rows.values())
    return [" ".join([f"{name:{width}}", *row]) for name, row in zip(rows, cells, strict=True)]


def lines_with_errors(names: Sequence[str], values: Any, errors: Any) -> list[str]:
    words = ("on its bound" if np.isnan(a) else "undetermined" if np.isinf(a) else f"{a:.4g}" for a in errors)
    rows = dict(zip(names, zip(values, words, strict=True), strict=True))
    return lines({"": ("estimate", "std. error"), **rows}) if rows else []
