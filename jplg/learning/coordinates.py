"""Coordinates for a model's own arrays: scaled by the data for `refine`, and plain for `Trainable`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jplg._jax.compiling import quick_jit
from jplg.core.backend import AnyArray, namespace, outer, to_jax
from jplg.core.checks import full_precision
from jplg.core.optimize import to_host
from jplg.core.pytrees import replaced
from jplg.inference import counts
from jplg.inference.data import Data
from jplg.learning import moves, scaling
from jplg.learning.masks import COVARIANCES, Layout, Mask, as_array
from jplg.learning.moves import Move, Moves, deviations, nonzero
from jplg.learning.pooling import Block, on_host
from jplg.learning.scaling import Run, Sensitivity, average, exact_root, ridge, whiten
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
            precisions = average(1 / filtered_model.R.variances.array, to_host(weights), 0, keep=1)
            noise = xp.pad(noise[m:, m:], (m, 0)) + xp.diag(xp.pad(1 / nonzero(precisions), (0, len(A))))
            run = run._replace(innovation=np.nan * run.innovation)
        _plan_linear(plan, model, (A, H, noise), run)
    plan.owners = [plan.parts]
    return plan.finished(
        lambda place: moves.Shift((place,), nonzero((before.leaves[place] ** 2).mean() ** 0.5))
    )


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
    linear = replaced(model.linear, R=Diagonal(PerStep(variances)))
    return linear, Block(Data(y, sample.data.u), sample.weights)


def unconstrained(model: Any, free: tuple[Mask, ...]) -> Moves:
    """Coordinates that need no data, all of whose values keep each array valid."""
    plan = _Plan(model, free)
    for part, regime in zip(regimes_of(plan.parts), regimes_of(model), strict=True):
        plan.owners = [part]
        if joint := plan.joint_noise():
            root = exact_root(_typical(regime._joint_noise(namespace(regime))))
            plan.moves.append(moves.Correlations(joint, root))
        for place in plan.waiting(*COVARIANCES):
            if place in plan.covariances():
                plan.moves.append(moves.Correlations((place,), exact_root(plan.leaves[place])))
            elif place in plan.variances():
                plan.moves.append(moves.Stretch((place,)))
    plan.owners = [plan.parts]
    return plan.finished(lambda place: moves.Replace((place,)))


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
                mask = as_array(self.free[place], self.leaves[place].shape)
                self.moves.append(moves.Probabilities((place,), mask))
            else:
                self.moves.append(moves.Stretch((place,)) if place in positive else other(place))
        return Moves(self.model, self.moves, self.free)

    def waiting(self, *names: str) -> list[int]:
        """The free leaves of these names, or of any, that have no move yet."""
        taken = {place for move in self.moves for place in move.places}
        places = self.named(*names) if names else range(len(self.leaves))
        return [place for place in places if self.free[place] and place not in taken]

    def plain(self, name: str, ndim: int) -> bool:
        """Whether an array is wholly free, with neither batch axes nor time."""
        return any(self.free[p] is True and self.leaves[p].ndim == ndim for p in self.waiting(name))

    def joint_noise(self) -> tuple[int, ...]:
        """The places of R, cross_cov and Q, if they can move as one matrix."""
        whole = all(self.plain(name, 2) for name in ("R", "cross_cov", "Q")) and not self.variances()
        return tuple(self.named("R", "cross_cov", "Q")) if whole else ()

    def covariance(self, name: str, left: AnyArray) -> None:
        for place in self.waiting(name):
            leaf = self.leaves[place]
            if place in self.variances(name):
                self.moves.append(moves.Variances((place,), deviations(left)))
                continue
            if leaf.shape[-2:] != left.shape:  # The part of a start that is not diffuse.
                left = whiten(_typical(leaf))[0]
            # Rows that move together suit a mask badly.
            step = left if self.free[place] is True else namespace(left).diag(deviations(left))
            self.moves.append(moves.Covariance((place,), step, exact_root(leaf)))

    def vector(self, name: str, left: AnyArray) -> None:
        if self.plain(name, 1):
            self.moves.append(moves.Regression(tuple(self.named(name)), left, np.ones((1, 1), left.dtype)))
        self.shift(name, deviations(left))

    def shift(self, name: str, scale: AnyArray) -> None:
        self.moves += [moves.Shift((place,), scale) for place in self.waiting(name)]

    def root(self, name: str, left: AnyArray) -> None:
        self.moves += [moves.Root((place,), left) for place in self.waiting(name)]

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
            self.moves.append(moves.Regression(tuple(self.named(*together)), left, right))
        extent = nonzero(xp.sqrt(xp.diag(felt.cov) + felt.mean**2))
        for name in matrices:
            self.shift(name, deviations(left)[:, None] / extent[columns[name]])
        self.vector(offset, left)


def _plan_linear(plan: _Plan, model: Any, matrices: tuple[AnyArray, ...], run: Run) -> None:
    A, H, noise = matrices
    felt = scaling.sensitivity(A, H, noise, run)
    plan.equation(("A", "B", "state_offset"), felt.state, felt)
    plan.vector("initial_mean", felt.start)
    if isinstance(model, PLG):
        return _plan_plg(plan, model, felt)
    plan.equation(("H", "D", "observation_offset"), felt.reading, felt)
    plan.covariance("initial_cov", felt.start)
    if joint := plan.joint_noise():
        left = _noise_step(felt.reading, felt.gain, felt.state)
        plan.moves.append(moves.Covariance(joint, left, exact_root(noise)))
    plan.covariance("R", felt.reading)
    plan.covariance("Q", felt.state)
    plan.shift("cross_cov", outer(deviations(felt.state), deviations(felt.reading)))


def _plan_plg(plan: _Plan, model: PLG, felt: Sensitivity) -> None:
    """H and the noise root hold only the skyline's channels; the other channels are a mix of those."""
    xp, m, n = namespace(felt), len(felt.reading), len(felt.state)
    inside, outside = skyline.observed(model.skyline), skyline.unobserved(model.skyline, m)
    reading, gain = felt.reading, felt.gain
    if len(outside):
        H, mixing = _typical(model.realisation.H), _typical(model.realisation.mixing)
        reading = whiten(felt.reading[inside] @ felt.reading[inside].T)[0]
        gain = gain[:, inside] + gain[:, outside] @ mixing
        extent = xp.diag(H @ felt.cov[:n, :n] @ H.T) + (H @ felt.mean[:n]) ** 2 + deviations(reading) ** 2
        plan.shift("mixing", deviations(felt.reading)[outside, None] / xp.sqrt(extent))
        plan.root("extra_root", felt.reading)
        plan.equation(("H", "", ""), reading, felt)
    plan.equation(("H", "D", "observation_offset"), felt.reading, felt)
    plan.root("initial_root", felt.start)
    plan.root("noise_root", _noise_step(reading, gain, felt.state))


def _plan_nonlinear(plan: _Plan, start: Layout, run: Run) -> None:
    """Without a linear form, steps are in proportion to the covariances themselves."""
    rows, settled = scaling.row_weights(run, run.mean.shape[-1])
    state, length = average(run.cov, settled, 2), scaling.episode_length(rows)
    for name in ("Q", "R", "initial_cov"):
        for place in set(plan.waiting(name)) & set(plan.covariances(name)):
            # A share of the starting value lets a variance that has shrunk too far grow again.
            size = _typical(plan.leaves[place] + start.leaves[place] / 100)
            size = size + state if name != "R" and size.shape == state.shape else size
            left = whiten(size * (length if name == "initial_cov" else 1))[0]
            plan.covariance(name, left)
        for place in set(plan.waiting(name)) & set(plan.variances(name)):
            size = plan.leaves[place] + start.leaves[place] / 100
            plan.moves.append(moves.Variances((place,), nonzero(size**0.5)))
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
