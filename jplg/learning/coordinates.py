"""The coordinates in which `refine` searches an LDS, a PLG or a nonlinear model."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jplg.core.factored import factor_frozen
from jplg.learning.ascent import Chart, Family
from jplg.learning.pooling import Pool
from jplg.learning.scaling import Sensitivity, average, ridge, row_weights, sensitivity, whiten
from jplg.learning.trainable import Layout, Mask, as_array
from jplg.models.plg import PLG, skyline
from jplg.models.state_space import LinearModel, StateSpace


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


class Realised(LinearModel):
    """A linear model whose verbs report the state of its realisation, even if it is a PLG."""

    model: LinearModel

    @property
    def dim(self) -> int:
        return self.model.dim

    def state_space(self) -> StateSpace:
        return dataclasses.replace(self.model.state_space(), readout=None)


class FreeLeaves(Family):
    """The models that differ from `start` only in the `free` entries. A point is the model itself."""

    start: Any
    free: tuple[Mask, ...] = eqx.field(static=True)

    def model(self, point: PyTree) -> Any:
        return point

    def survey(self, point: PyTree, pool: Pool) -> tuple[Chart, Array]:
        sample, plan = pool.batch(0), _Plan(point, self.free)
        linear = isinstance(point, LinearModel)
        filtered = sample.run("filter", Realised(point) if linear else point)
        if linear:
            _plan_linear(plan, point, filtered, sample)
        else:
            _plan_nonlinear(plan, Layout(self.start), filtered, sample)
        _plan_remaining(plan, Layout(self.start))
        total = pool.log_likelihood(point) if pool.batches else pool.total(filtered.log_likelihood)
        return Moves(point, plan.moves, self.free), total


class _Plan(Layout):
    """Collects moves, so that each free leaf gets exactly one."""

    def __init__(self, model: Any, free: tuple[Mask, ...]):
        super().__init__(model)
        self.free, self.moves = free, list[Move]()

    def waiting(self, *names: str) -> list[int]:
        """The free leaves of these names, or of any, that have no move yet."""
        taken = {place for move in self.moves for place in move.places}
        places = self.named(*names) if names else range(len(self.leaves))
        return [place for place in places if self.free[place] and place not in taken]

    def plain(self, name: str, ndim: int) -> bool:
        """Whether an array is wholly free, with neither batch axes nor time."""
        return any(self.free[p] is True and self.leaves[p].ndim == ndim for p in self.waiting(name))

    def covariance(self, name: str, left: Array) -> None:
        for place in self.waiting(name):
            leaf = self.leaves[place]
            if leaf.shape[-2:] != left.shape:  # The part of a start that is not diffuse.
                left = whiten(_typical(leaf))[0]
            # Rows that move together suit a mask badly.
            step = left if self.free[place] is True else jnp.diag(_sizes(left))
            self.moves.append(Covariance((place,), step, factor_frozen(leaf)[0].root))

    def vector(self, name: str, left: Array) -> None:
        if self.plain(name, 1):
            self.moves.append(Regression(tuple(self.named(name)), left, jnp.ones((1, 1), left.dtype)))
        self.shift(name, _sizes(left))

    def shift(self, name: str, scale: Array) -> None:
        self.moves += [Shift((place,), scale) for place in self.waiting(name)]

    def root(self, name: str, left: Array) -> None:
        self.moves += [Root((place,), left) for place in self.waiting(name)]

    def equation(self, names: tuple[str, str, str], left: Array, felt: Sensitivity) -> None:
        """Move the coefficients of x, u and 1 along whitened regressors, about their mean if 1 is free."""
        n, (*matrices, offset) = len(felt.state), names
        columns = dict(zip(matrices, np.split(np.arange(len(felt.mean)), [n]), strict=True))
        together = [name for name in matrices if self.plain(name, 2)]
        if together:
            index = np.concatenate([columns[name] for name in together])
            mean, cov = felt.mean[index], felt.cov[np.ix_(index, index)]
            if self.plain(offset, 1):
                inverse = whiten(cov + ridge(cov.dtype) * jnp.diag(mean**2))[1]
                right = jnp.eye(len(index) + 1, dtype=cov.dtype)
                right = right.at[:-1].set(jnp.column_stack([inverse, -inverse @ mean]))
                together.append(offset)
            else:
                right = whiten(cov + jnp.outer(mean, mean))[1]
            self.moves.append(Regression(tuple(self.named(*together)), left, right))
        extent = _nonzero(jnp.sqrt(jnp.diag(felt.cov) + felt.mean**2))
        for name in matrices:
            self.shift(name, _sizes(left)[:, None] / extent[columns[name]])
        self.vector(offset, left)


def _plan_linear(plan: _Plan, model: LinearModel, filtered: Any, pool: Pool) -> None:
    space = model.state_space()
    A, H = _typical(space.A), _typical(space.H)
    noise, initial = (_typical(part.root @ part.root.mT) for part in (space.noise, space.initial))
    felt = sensitivity(A, H, noise, initial, filtered, pool)

    plan.equation(("A", "B", "state_offset"), felt.state, felt)
    plan.vector("initial_mean", felt.start)
    if isinstance(model, PLG):
        return _plan_plg(plan, model, felt)
    plan.equation(("H", "D", "observation_offset"), felt.reading, felt)
    plan.covariance("initial_cov", felt.start)
    if all(plan.plain(name, 2) for name in ("R", "cross_cov", "Q")):
        left = _noise_step(felt.reading, felt.gain, felt.state)
        plan.moves.append(
            Covariance(tuple(plan.named("R", "cross_cov", "Q")), left, factor_frozen(noise)[0].root)
        )
    plan.covariance("R", felt.reading)
    plan.covariance("Q", felt.state)
    plan.shift("cross_cov", jnp.outer(_sizes(felt.state), _sizes(felt.reading)))


def _plan_plg(plan: _Plan, model: PLG, felt: Sensitivity) -> None:
    """H and the noise root hold only the skyline's channels; the other channels are a mix of those."""
    m, n = len(felt.reading), len(felt.state)
    inside, outside = skyline.observed(model.skyline), skyline.unobserved(model.skyline, m)
    reading, gain = felt.reading, felt.gain
    if len(outside):
        H, mixing = _typical(model.realisation.H), _typical(model.realisation.mixing)
        reading = whiten(felt.reading[inside] @ felt.reading[inside].T)[0]
        gain = gain[:, inside] + gain[:, outside] @ mixing
        extent = jnp.diag(H @ felt.cov[:n, :n] @ H.T) + (H @ felt.mean[:n]) ** 2 + _sizes(reading) ** 2
        plan.shift("mixing", _sizes(felt.reading)[outside, None] / jnp.sqrt(extent))
        plan.root("extra_root", felt.reading)
        plan.equation(("H", "", ""), reading, felt)
    plan.equation(("H", "D", "observation_offset"), felt.reading, felt)
    plan.root("initial_root", felt.start)
    plan.root("noise_root", _noise_step(reading, gain, felt.state))


def _plan_nonlinear(plan: _Plan, start: Layout, filtered: Any, pool: Pool) -> None:
    """Without a linear form, steps are in proportion to the covariances themselves."""
    n = filtered.mean.shape[-1]
    rows, settled = row_weights(pool, n)
    state = average(filtered.cov, settled, 2)
    length = jnp.sum(rows) / jnp.sum(rows.max(-1))
    for name in ("Q", "R", "initial_cov"):
        for place in set(plan.waiting(name)) & set(plan.covariances(name)):
            # A share of the starting value lets a variance that has shrunk too far grow again.
            size = _typical(plan.leaves[place] + start.leaves[place] / 100)
            size = size + state if name != "R" and size.shape == state.shape else size
            left = whiten(size * (length if name == "initial_cov" else 1))[0]
            plan.covariance(name, left)
    initial = sum(_typical(plan.leaves[place]) for place in plan.named("initial_cov"))
    plan.vector("initial_mean", whiten(length * (initial + state))[0])


def _plan_remaining(plan: _Plan, start: Layout) -> None:
    """Leaves whose meaning is unknown, such as a network's weights, move in units of their starting size."""
    positive = plan.declared("positive_fields")
    for place in plan.waiting():
        size = _nonzero(jnp.sqrt(jnp.mean(start.leaves[place] ** 2)))
        plan.moves.append(Stretch((place,)) if place in positive else Shift((place,), size))


def _noise_step(reading: Array, gain: Array, state: Array) -> Array:
    """Steps in (v, w) that move the innovation, and the part of w that the filter cannot correct."""
    return jnp.block([[reading, jnp.zeros_like(gain.T)], [gain @ reading, state]])


def _typical(matrices: Any) -> Array:
    """The mean over time and batch."""
    (array,) = jax.tree.leaves(matrices)
    return array.mean(tuple(range(array.ndim - 2)))


def _sizes(root: Array) -> Array:
    return jnp.sqrt(jnp.sum(root**2, -1))


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)
