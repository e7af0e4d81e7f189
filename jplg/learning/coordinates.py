"""The coordinates in which `refine` searches an LDS, a PLG or a nonlinear model."""

import abc
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jplg.core.backend import AnyArray, namespace, outer, to_jax
from jplg.core.optimize import to_host
from jplg.learning.ascent import Chart, Family, Scorer
from jplg.learning.pooling import Pool, on_host
from jplg.learning.scaling import (
    Run,
    Sensitivity,
    average,
    episode_length,
    exact_root,
    ridge,
    row_weights,
    sensitivity,
    whiten,
)
from jplg.learning.trainable import Layout, Mask, as_array
from jplg.models.lds import LDS
from jplg.models.plg import PLG, skyline
from jplg.models.state_space import LinearModel

FAR = 3  # An offset this many standard deviations from the readings' mean is tried there instead.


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
        return [leaves[0] * namespace(step).exp(step)]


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
        root = self.root + self.left @ step
        cov = root @ root.mT
        cov = (cov + cov.mT) / 2
        m = leaves[0].shape[-1]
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

    def completed(self, like: PyTree) -> Chart:
        return Moves(eqx.combine(self.model, like), self.moves, self.free)

    def __call__(self, coordinates: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(self.model)
        for move, step in zip(self.moves, coordinates, strict=True):
            moved = move([leaves[place] for place in move.places], step)
            for place, new in zip(move.places, moved, strict=True):
                old, mask = leaves[place], self.free[place]
                new = new.astype(old.dtype)
                leaves[place] = (
                    new if mask is True else namespace(new).where(as_array(mask, old.shape), new, old)
                )
        return jax.tree.unflatten(structure, leaves)


def _nudged(root: AnyArray, nudge: Any) -> AnyArray:
    xp = namespace(root, nudge)
    return xp.broadcast_to(nudge * xp.eye(root.shape[-2], root.shape[-1]), root.shape).astype(root.dtype)


class FreeLeaves(Family):
    """The models that differ from `start` only in the `free` entries. A point is the model itself."""

    start: Any
    free: tuple[Mask, ...] = eqx.field(static=True)

    def model(self, point: PyTree) -> Any:
        return point

    def recentred(self, point: PyTree, pool: Pool) -> PyTree | None:
        plan = _Plan(point, self.free)
        if not (isinstance(point, LinearModel) and plan.plain("observation_offset", 1)):
            return None
        (place,), sample = plan.named("observation_offset"), pool.batch(0)
        y, weights, offset = on_host(sample.y, sample.weights, plan.leaves[place])
        xp, weights = namespace(y), weights[..., None, None] * ~namespace(y).isnan(y)
        mean = average(y, weights, 0, keep=1)
        variance = average((y - mean) ** 2, weights, 0, keep=1)
        far = (variance > 0) & ((mean - offset) ** 2 > FAR**2 * variance)
        if xp is np and not far.any():
            return None
        plan.leaves[place] = to_jax(xp.where(far, mean, offset).astype(offset.dtype))
        return jax.tree.unflatten(jax.tree.structure(point), plan.leaves)

    def survey(self, point: PyTree, pool: Pool, score: Scorer) -> tuple[Chart, AnyArray | None]:
        # A PLG's filter reports the predictive state, but its leaves are those of its realisation.
        filtered_model, sample = point.to_lds() if isinstance(point, PLG) else point, pool.batch(0)
        filtered = sample.run("filter", filtered_model)
        total = pool.total(filtered.log_likelihood) if pool.is_whole and not isinstance(point, PLG) else None
        parts = (point, self.start, filtered_model, Run.of(sample, filtered))
        point, start, filtered_model, run = to_host(parts)
        plan = _Plan(point, self.free)
        if isinstance(point, LinearModel):
            _plan_linear(plan, point, _typical_matrices(filtered_model), run)
        else:
            _plan_nonlinear(plan, Layout(start), run)
        _plan_remaining(plan, Layout(start))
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

    def covariance(self, name: str, left: AnyArray) -> None:
        for place in self.waiting(name):
            leaf = self.leaves[place]
            if place in self.variances(name):
                self.moves.append(Variances((place,), _sizes(left)))
                continue
            if leaf.shape[-2:] != left.shape:  # The part of a start that is not diffuse.
                left = whiten(_typical(leaf))[0]
            # Rows that move together suit a mask badly.
            step = left if self.free[place] is True else namespace(left).diag(_sizes(left))
            self.moves.append(Covariance((place,), step, exact_root(leaf)))

    def vector(self, name: str, left: AnyArray) -> None:
        if self.plain(name, 1):
            self.moves.append(Regression(tuple(self.named(name)), left, np.ones((1, 1), left.dtype)))
        self.shift(name, _sizes(left))

    def shift(self, name: str, scale: AnyArray) -> None:
        self.moves += [Shift((place,), scale) for place in self.waiting(name)]

    def root(self, name: str, left: AnyArray) -> None:
        self.moves += [Root((place,), left) for place in self.waiting(name)]

    def equation(self, names: tuple[str, str, str], left: AnyArray, felt: Sensitivity) -> None:
        """Move the coefficients of x, u and 1 along whitened regressors, about their mean if 1 is free."""
        xp, n, (*matrices, offset) = namespace(felt), len(felt.state), names
        columns = dict(zip(matrices, np.split(np.arange(len(felt.mean)), [n]), strict=True))
        together = [name for name in matrices if self.plain(name, 2)]
        if together:
            index = np.concatenate([columns[name] for name in together])
            mean, cov = felt.mean[index], felt.cov[np.ix_(index, index)]
            if self.plain(offset, 1):
                inverse = whiten(cov + ridge(cov.dtype) * xp.diag(mean**2))[1]
                constant = xp.eye(1, len(index) + 1, len(index), dtype=cov.dtype)
                right = xp.vstack([xp.column_stack([inverse, -inverse @ mean]), constant])
                together.append(offset)
            else:
                right = whiten(cov + outer(mean, mean))[1]
            self.moves.append(Regression(tuple(self.named(*together)), left, right))
        extent = _nonzero(xp.sqrt(xp.diag(felt.cov) + felt.mean**2))
        for name in matrices:
            self.shift(name, _sizes(left)[:, None] / extent[columns[name]])
        self.vector(offset, left)


def _plan_linear(plan: _Plan, model: LinearModel, matrices: tuple[AnyArray, ...], run: Run) -> None:
    A, H, noise = matrices
    felt = sensitivity(A, H, noise, run)
    plan.equation(("A", "B", "state_offset"), felt.state, felt)
    plan.vector("initial_mean", felt.start)
    if isinstance(model, PLG):
        return _plan_plg(plan, model, felt)
    plan.equation(("H", "D", "observation_offset"), felt.reading, felt)
    plan.covariance("initial_cov", felt.start)
    if all(plan.plain(name, 2) for name in ("R", "cross_cov", "Q")) and not plan.variances():
        left = _noise_step(felt.reading, felt.gain, felt.state)
        plan.moves.append(Covariance(tuple(plan.named("R", "cross_cov", "Q")), left, exact_root(noise)))
    plan.covariance("R", felt.reading)
    plan.covariance("Q", felt.state)
    plan.shift("cross_cov", outer(_sizes(felt.state), _sizes(felt.reading)))


def _plan_plg(plan: _Plan, model: PLG, felt: Sensitivity) -> None:
    """H and the noise root hold only the skyline's channels; the other channels are a mix of those."""
    xp, m, n = namespace(felt), len(felt.reading), len(felt.state)
    inside, outside = skyline.observed(model.skyline), skyline.unobserved(model.skyline, m)
    reading, gain = felt.reading, felt.gain
    if len(outside):
        H, mixing = _typical(model.realisation.H), _typical(model.realisation.mixing)
        reading = whiten(felt.reading[inside] @ felt.reading[inside].T)[0]
        gain = gain[:, inside] + gain[:, outside] @ mixing
        extent = xp.diag(H @ felt.cov[:n, :n] @ H.T) + (H @ felt.mean[:n]) ** 2 + _sizes(reading) ** 2
        plan.shift("mixing", _sizes(felt.reading)[outside, None] / xp.sqrt(extent))
        plan.root("extra_root", felt.reading)
        plan.equation(("H", "", ""), reading, felt)
    plan.equation(("H", "D", "observation_offset"), felt.reading, felt)
    plan.root("initial_root", felt.start)
    plan.root("noise_root", _noise_step(reading, gain, felt.state))


def _plan_nonlinear(plan: _Plan, start: Layout, run: Run) -> None:
    """Without a linear form, steps are in proportion to the covariances themselves."""
    rows, settled = row_weights(run, run.mean.shape[-1])
    state, length = average(run.cov, settled, 2), episode_length(rows)
    for name in ("Q", "R", "initial_cov"):
        for place in set(plan.waiting(name)) & set(plan.covariances(name)):
            # A share of the starting value lets a variance that has shrunk too far grow again.
            size = _typical(plan.leaves[place] + start.leaves[place] / 100)
            size = size + state if name != "R" and size.shape == state.shape else size
            left = whiten(size * (length if name == "initial_cov" else 1))[0]
            plan.covariance(name, left)
        for place in set(plan.waiting(name)) & set(plan.variances(name)):
            size = plan.leaves[place] + start.leaves[place] / 100
            plan.moves.append(Variances((place,), _nonzero(size**0.5)))
    initial = sum(_typical(plan.leaves[place]) for place in plan.covariances("initial_cov"))
    plan.vector("initial_mean", whiten(length * (initial + state))[0])


def _plan_remaining(plan: _Plan, start: Layout) -> None:
    """Leaves whose meaning is unknown, such as a network's weights, move in units of their starting size."""
    positive = plan.declared("positive_fields")
    for place in plan.waiting():
        size = _nonzero((start.leaves[place] ** 2).mean() ** 0.5)
        plan.moves.append(Stretch((place,)) if place in positive else Shift((place,), size))


def _noise_step(reading: AnyArray, gain: AnyArray, state: AnyArray) -> AnyArray:
    """Steps in (v, w) that move the innovation, and the part of w that the filter cannot correct."""
    xp = namespace(reading)
    return xp.block([[reading, xp.zeros_like(gain.T)], [gain @ reading, state]])


def _typical_matrices(model: LinearModel) -> tuple[AnyArray, ...]:
    """A, H and the covariance of (v, w)."""
    if isinstance(model, LDS):
        return _typical(model.A), _typical(model.H), _typical(model._joint_noise(namespace(model)))
    space = to_jax(model).state_space()
    return to_host((_typical(space.A), _typical(space.H), _typical(space.noise.root @ space.noise.root.mT)))


def _typical(matrices: Any) -> AnyArray:
    """The mean over time and batch."""
    (array,) = jax.tree.leaves(matrices)
    return array.mean(tuple(range(array.ndim - 2)))


def _sizes(root: AnyArray) -> AnyArray:
    return (root**2).sum(-1) ** 0.5


def _nonzero(size: AnyArray) -> AnyArray:
    return namespace(size).where(size > 0, size, 1)
