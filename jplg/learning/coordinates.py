"""Coordinates for a model's own arrays: scaled by the data for `refine`, and plain for `Trainable`."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jplg._jax.compiling import quick_jit
from jplg.core.backend import AnyArray, namespace, outer, to_jax
from jplg.core.checks import full_precision
from jplg.core.optimize import to_host
from jplg.core.pytrees import replaced
from jplg.inference import counts
from jplg.inference.data import Data
from jplg.learning.driver import Chart
from jplg.learning.masks import COVARIANCES, Layout, Mask, as_array
from jplg.learning.pooling import Block, on_host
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
from jplg.methods.laplace import Laplace
from jplg.models.densities import LogConcave
from jplg.models.lds import LDS
from jplg.models.markers import Diagonal, PerStep
from jplg.models.plg import PLG, skyline
from jplg.models.regression import given_inputs
from jplg.models.state_space import LinearModel
from jplg.models.switching import regimes_of
from jplg.models.with_density import ready_made

FAR = 3  # An offset this many standard deviations from the readings' mean is tried there instead.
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
        return [new * old.sum(-1, keepdims=True) / _nonzero(new.sum(-1, keepdims=True))]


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
        xp = namespace(self)
        return xp.concatenate(
            [self.root / _nonzero(_sizes(self.root))[..., None], 0 * self.root[..., :1]], -1
        )

    def __call__(self, leaves: list[AnyArray], step: AnyArray) -> list[AnyArray]:
        stretch = namespace(step).exp(step[..., -1:].clip(-_MOST_STRETCH / 2, _MOST_STRETCH / 2))
        return _blocks(_sizes(self.root)[..., None] * stretch * step[..., :-1], leaves)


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
                new = new.astype(old.dtype)
                leaves[place] = (
                    new if mask is True else namespace(new).where(as_array(mask, old.shape), new, old)
                )
        return jax.tree.unflatten(structure, leaves)


def _nudged(root: AnyArray, nudge: Any) -> AnyArray:
    xp = namespace(root, nudge)
    return xp.broadcast_to(nudge * xp.eye(root.shape[-2], root.shape[-1]), root.shape).astype(root.dtype)


def scaled(model: Any, start: Any, free: tuple[Mask, ...], sample: Block, method: Any) -> Moves:
    """Coordinates about a model, from one run of the filter. `start` is where the search began."""
    if gaussian := ready_made(model):
        (filtered_model, sample), method = _approximating(model, sample), None
    else:  # A PLG's filter reports the predictive state, but its leaves are those of its realisation.
        filtered_model = model.to_lds() if isinstance(model, PLG) else model
    run = Run.of(sample, sample.run("filter", filtered_model, method))
    filtered_model = given_inputs(filtered_model, sample.data.u)
    model, start, filtered_model, run = to_host((model, start, filtered_model, run))
    plan, before = _Plan(model, free), Layout(start)
    for part, regime in zip(regimes_of(plan.parts), regimes_of(filtered_model), strict=True):
        plan.owners = [part]
        if not isinstance(regime, LinearModel):
            _plan_nonlinear(plan, before, run)
            continue
        A, H, noise = _typical_matrices(regime)
        if gaussian:  # The least precise pseudo-readings would dominate any mean of their variances.
            xp, m = namespace(run), len(H)
            weights = sample.weights[..., None, None] * ~xp.isnan(run.y)
            variances = 1 / _nonzero(
                average(1 / filtered_model.R.variances.array, to_host(weights), 0, keep=1)
            )
            noise = xp.pad(noise[m:, m:], (m, 0)) + xp.diag(xp.pad(variances, (0, len(A))))
            run = run._replace(innovation=np.nan * run.innovation)
        _plan_linear(plan, model, (A, H, noise), run)
    plan.owners = [plan.parts]
    return plan.finished(lambda place: Shift((place,), _nonzero((before.leaves[place] ** 2).mean() ** 0.5)))


@quick_jit
@full_precision
def _approximating(model: Any, sample: Block) -> tuple[LDS, Block]:
    """A linear model and readings that tell as much of the states as those of a ready-made density do."""
    xp, y = namespace(sample), sample.data.y
    if isinstance(model.density, LogConcave):
        arrays = counts.approximating(model, sample.data, Laplace().iterations)[0]
        y, variances = arrays["y"][..., 0], arrays["R_variances"][..., 0]
    else:
        variances = xp.broadcast_to(model.density.scale**2, y.shape)
    return replaced(model.linear, R=Diagonal(PerStep(variances))), Block(
        Data(y, sample.data.u), sample.weights
    )


def unconstrained(model: Any, free: tuple[Mask, ...]) -> Moves:
    """Coordinates that need no data, all of whose values keep each array valid."""
    plan = _Plan(model, free)
    for part, regime in zip(regimes_of(plan.parts), regimes_of(model), strict=True):
        plan.owners = [part]
        if all(plan.plain(name, 2) for name in ("R", "cross_cov", "Q")) and not plan.variances():
            root = exact_root(_typical(regime._joint_noise(namespace(regime))))
            plan.moves.append(Correlations(tuple(plan.named("R", "cross_cov", "Q")), root))
        for place in plan.waiting(*COVARIANCES):
            if place in plan.covariances():
                plan.moves.append(Correlations((place,), exact_root(plan.leaves[place])))
            elif place in plan.variances():
                plan.moves.append(Stretch((place,)))
    plan.owners = [plan.parts]
    return plan.finished(lambda place: Replace((place,)))


def recentred(model: Any, free: tuple[Mask, ...], sample: Block) -> Any:
    """The model with its offset at the level of the data, if it may be far from there. Otherwise None."""
    plan = _Plan(model, free)
    if not (isinstance(model, LinearModel) and plan.plain("observation_offset", 1)):
        return None
    (place,) = plan.named("observation_offset")
    y, weights, offset = on_host(sample.data.y, sample.weights, plan.leaves[place])
    xp, weights = namespace(y), weights[..., None, None] * ~namespace(y).isnan(y)
    mean = average(y, weights, 0, keep=1)
    variance = average((y - mean) ** 2, weights, 0, keep=1)
    far = (variance > 0) & ((mean - offset) ** 2 > FAR**2 * variance)
    if xp is np and not far.any():
        return None
    plan.leaves[place] = xp.where(far, mean, offset).astype(offset.dtype)
    return jax.tree.unflatten(jax.tree.structure(model), plan.leaves)


class _Plan(Layout):
    """Collects moves, so that each free leaf gets exactly one."""

    def __init__(self, model: Any, free: tuple[Mask, ...]):
        super().__init__(model)
        self.model, self.free, self.moves = model, free, list[Move]()

    def finished(self, other: Callable[[int], Move]) -> Moves:
        """With a move for each leaf that is left. `other` gives those whose meaning is unknown."""
        positive = self.declared("positive_fields")
        for place in self.waiting():
            if place in self.probabilities():
                self.moves.append(
                    Probabilities((place,), as_array(self.free[place], self.leaves[place].shape))
                )
            else:
                self.moves.append(Stretch((place,)) if place in positive else other(place))
        return Moves(self.model, self.moves, self.free)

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


def _plan_linear(plan: _Plan, model: Any, matrices: tuple[AnyArray, ...], run: Run) -> None:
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
