"""The ways in which one array of coordinates moves some leaves of a model, and keeps them valid."""

import abc
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jplg.core.backend import AnyArray, namespace
from jplg.learning.driver import Chart
from jplg.learning.masks import Mask, as_array

_MOST_STRETCH = 30  # Of a variance's logarithm, so that no step overflows float32.


class Move(eqx.Module):
    """New values for the leaves at `places`, from one array of coordinates."""

    places: tuple[int, ...] = eqx.field(static=True)

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        """The coordinates that leave the leaves as they are."""
        return namespace(leaves).zeros_like(leaves[0])

    @abc.abstractmethod
    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]: ...


class Shift(Move):
    """Each entry moves on its own, in units of `scale`."""

    scale: AnyArray

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        return [leaves[0] + self.scale * step]


class Stretch(Move):
    """Each entry moves by its logarithm, and so stays positive."""

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        return [leaves[0] * namespace(step).exp(step.clip(-_MOST_STRETCH, _MOST_STRETCH))]


class Replace(Move):
    """The coordinates are the leaf."""

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        return leaves[0]

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        return [step]


class Probabilities(Move):
    """Each moves by its root, and the `free` ones of a row keep their sum. A zero stays."""

    free: AnyArray

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        xp, old = namespace(leaves, step), leaves[0] * self.free.astype(step.dtype)
        new = xp.where(old > 0, (old**0.5 + step) ** 2 + np.finfo(step.dtype).eps * old, 0)
        return [new * old.sum(-1, keepdims=True) / nonzero(new.sum(-1, keepdims=True))]


class Regression(Move):
    """The matrices and the offset of one equation, side by side, move by `left @ step @ right`."""

    left: AnyArray
    right: AnyArray

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        return namespace(leaves).zeros((len(self.left), len(self.right)), leaves[0].dtype)

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        edges = np.cumsum([leaf.size // len(self.left) for leaf in leaves])[:-1]
        parts = namespace(step).split(self.left @ step @ self.right, edges, axis=1)
        return [leaf + part.reshape(leaf.shape) for leaf, part in zip(leaves, parts, strict=True)]


class Root(Move):
    """A leaf that is the root of a covariance moves by `left @ step`."""

    left: AnyArray

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        return _nudged(leaves[0], nudge)

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        return [leaves[0] + self.left @ step]


class Covariance(Move):
    """A covariance whose `root` moves by `left @ step`. Three places are the blocks R, cross_cov and Q."""

    left: AnyArray
    root: AnyArray

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        return _nudged(self.root, nudge)

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        return _blocks(self.root + self.left @ step, leaves)


class Correlations(Move):
    """Likewise, for a root whose rows each move in their own units, and stretch by the step's last column."""

    root: AnyArray

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        unit_rows = self.root / nonzero(deviations(self.root))[..., None]
        return namespace(self).concatenate([unit_rows, 0 * self.root[..., :1]], -1)

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        stretch = namespace(step).exp(step[..., -1:].clip(-_MOST_STRETCH / 2, _MOST_STRETCH / 2))
        return _blocks(deviations(self.root)[..., None] * stretch * step[..., :-1], leaves)


def _nudged(root: AnyArray, nudge: Any) -> AnyArray:
    xp = namespace(root, nudge)
    return xp.broadcast_to(nudge * xp.eye(*root.shape[-2:]), root.shape).astype(root.dtype)


def _blocks(root: AnyArray, leaves: list[AnyArray]) -> list[AnyArray]:
    cov, m = root @ root.mT, leaves[0].shape[-1]
    cov = (cov + cov.mT) / 2
    return [cov] if len(leaves) == 1 else [cov[:m, :m], cov[m:, :m], cov[m:, m:]]


class Variances(Move):
    """Each variance moves by its root, in units of `scale`."""

    scale: AnyArray

    def origin(self, leaves: list[AnyArray], nudge: Any) -> AnyArray:
        return namespace(leaves, nudge).full(leaves[0].shape, nudge, leaves[0].dtype)

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        return [(leaves[0] ** 0.5 + namespace(step).broadcast_to(self.scale, step.shape) * step) ** 2]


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
                new, xp = new.astype(old.dtype), namespace(new)
                leaves[place] = new if mask is True else xp.where(as_array(mask, old.shape), new, old)
        return jax.tree.unflatten(structure, leaves)


def deviations(root: AnyArray) -> AnyArray:
    return (root**2).sum(-1) ** 0.5


def nonzero(size: AnyArray) -> AnyArray:
    return namespace(size).where(size > 0, size, 1)
