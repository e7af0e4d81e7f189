"""The ways in which coordinates move a model's leaves. Covariances move by their roots, and so stay valid."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jplg.learning.ascent import Chart
from jplg.learning.trainable import Mask, as_array


class Move(eqx.Module):
    """New values for the leaves at `places`, from one array of coordinates."""

    places: tuple[int, ...] = eqx.field(static=True)

    def origin(self, leaves: list[Array], nudge: Any) -> Array:
        """The coordinates that leave the leaves as they are."""
        return jnp.zeros_like(leaves[0])

    @abc.abstractmethod
    def __call__(self, leaves: list[Array], step: Array) -> list[Array]: ...


class Shift(Move):
    """Each entry moves on its own, in units of `scale`."""

    scale: Array

    def __call__(self, leaves: list[Array], step: Array) -> list[Array]:
        return [leaves[0] + self.scale * step]


class Stretch(Move):
    """Each entry moves by its logarithm, and so stays positive."""

    def __call__(self, leaves: list[Array], step: Array) -> list[Array]:
        return [leaves[0] * jnp.exp(step)]


class Regression(Move):
    """The matrices and the offset of one equation, side by side, move by `left @ step @ right`."""

    left: Array
    right: Array

    def origin(self, leaves: list[Array], nudge: Any) -> Array:
        return jnp.zeros((len(self.left), len(self.right)), leaves[0].dtype)

    def __call__(self, leaves: list[Array], step: Array) -> list[Array]:
        edges = np.cumsum([leaf.size // len(self.left) for leaf in leaves])[:-1]
        parts = jnp.split(self.left @ step @ self.right, edges, axis=1)
        return [leaf + part.reshape(leaf.shape) for leaf, part in zip(leaves, parts, strict=True)]


class Root(Move):
    """A leaf that is the root of a covariance moves by `left @ step`."""

    left: Array

    def origin(self, leaves: list[Array], nudge: Any) -> Array:
        return _nudged(leaves[0], nudge)

    def __call__(self, leaves: list[Array], step: Array) -> list[Array]:
        return [leaves[0] + self.left @ step]


class Covariance(Move):
    """A covariance whose `root` moves by `left @ step`. Three places are the blocks R, cross_cov and Q."""

    left: Array
    root: Array

    def origin(self, leaves: list[Array], nudge: Any) -> Array:
        return _nudged(self.root, nudge)

    def __call__(self, leaves: list[Array], step: Array) -> list[Array]:
        root = self.root + self.left @ step
        cov = root @ root.mT
        cov = (cov + cov.mT) / 2
        m = leaves[0].shape[-1]
        return [cov] if len(leaves) == 1 else [cov[:m, :m], cov[m:, :m], cov[m:, m:]]


class Moves(Chart):
    """Coordinates about `model`, with one array for each move. Entries that are not free stay."""

    model: Any
    moves: list[Move]
    free: tuple[Mask, ...] = eqx.field(static=True)

    def origin(self, nudge: Any) -> PyTree:
        leaves = jax.tree.leaves(self.model)
        return [move.origin([leaves[place] for place in move.places], nudge) for move in self.moves]

    def __call__(self, coordinates: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(self.model)
        for move, step in zip(self.moves, coordinates, strict=True):
            moved = move([leaves[place] for place in move.places], step)
            for place, new in zip(move.places, moved, strict=True):
                old, mask = leaves[place], self.free[place]
                new = new.astype(old.dtype)
                leaves[place] = new if mask is True else jnp.where(as_array(mask, old.shape), new, old)
        return jax.tree.unflatten(structure, leaves)


def _nudged(root: Array, nudge: Any) -> Array:
    return jnp.broadcast_to(nudge * jnp.eye(root.shape[-2], root.shape[-1]), root.shape).astype(root.dtype)
