"""Expectation-maximisation for an LDS.

The E-step smooths a larger state, (x, v, w). The moments of the noises then come straight from the smoother:
missing channels and correlated noises need no formulas of their own, and no large terms cancel in float32.
The M-step regresses the noises on (x, u, 1), and adds the coefficients to the model.
"""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg._jax.compiling import quick_jit
from jplg.core.backend import namespace, to_jax
from jplg.core.checks import ArrayInput, concrete
from jplg.core.lbfgs import WINDOW, select
from jplg.core.optimize import iterate, progress_bar, read_options, take, to_host, trimmed
from jplg.core.precision import public
from jplg.learning.driver import Maxima, Stop
from jplg.learning.masks import Layout, Mask, Selection, as_array, count_parameters, free_entries
from jplg.learning.pooling import Pool
from jplg.learning.problems import pose
from jplg.learning.result import Refined, fields_of
from jplg.learning.scaling import ridge, whiten
from jplg.learning.screening import ceilings, count_scored, free_noise, screen
from jplg.models.lds import LDS
from jplg.models.markers import Diagonal, Diffuse, Stationary, dense
from jplg.models.regression import given_inputs

EQUATIONS = ("H", "D", "observation_offset"), ("A", "B", "state_offset")
USE_REFINE = "jplg.refine has no such limit."


class _State(NamedTuple):
    model: LDS  # The next to be scored.
    best: LDS
    log_likelihood: Array
    history: Array
    steps: Array  # -1 until the start has been scored.
    stop: Array  # It has stalled if the last step failed, or lowered the likelihood.
    done: Array


class _Moments(NamedTuple):
    mean: Array
    cov: Array
    weight: Array


@public
def em(
    model: LDS,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    trainable: Selection = None,
    fixed: Selection = None,
    max_steps: int = 1000,
    tolerance: float = 1e-7,
    progress: bool = True,
) -> Refined:
    """Fit an LDS by expectation-maximisation. No step lowers the likelihood, beyond rounding.

    It has no step size and is steady far from the optimum, but near it `refine` is much faster. It cannot
    move what the model knows exactly: a noise of zero variance stays zero, and its equation stays too.

    Args:
        model: The start: an `LDS` that is constant in time and has no batch axes.
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps. Batch axes are pooled.
        u: Inputs, `(..., T, l)` or a ragged list.
        trainable: What may change, as in `refine`. A mask of entries is allowed only on a covariance, to
            keep it diagonal or block diagonal.
        fixed: What must not change, in the same forms.
        max_steps: The most steps to take.
        tolerance: Stop when ten steps gain less than this many nats per reading.
        progress: Whether a run of more than a few seconds shows a bar. A traced run never does.

    Returns:
        A `Refined`. If a step fails or lowers the likelihood, it holds the model before, with a warning.

    Raises:
        ValueError: If there is no closed-form step, or if R is free and a channel is constant or duplicated.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1e3, R=1e4, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.em(level, jplg.datasets.nile().y, trainable=('Q', 'R')).log_likelihood:.1f}")
        -632.5
    """
    if not isinstance(model, LDS):
        raise TypeError(f"model must be an LDS; got {type(model).__name__}. For a PLG, pass plg.to_lds().")
    read_options(None, max_steps, tolerance)
    model, problems = pose(model, y, u)
    pool, m = problems.tables[0].pool, problems.channels
    model = given_inputs(model, pool.sample.data.u)
    free = free_entries(model, trainable, fixed, learn_start=problems.episodes > max(model.dim, m))
    _check(model, free)
    scored = take(to_host(count_scored(model, pool)), None)
    status = screen(problems, free_noise(model, free, m), scored, 0)
    lowest = np.full((), -np.inf, problems.dtype)
    start: Any = model, model, lowest, np.full(max_steps + 1, lowest), np.int32(-1), np.int32(0), np.False_

    def step(_: Any, state: _State) -> _State:
        bar.update()
        return to_host(_step(state, pool, free, np.float32(tolerance)))

    with progress_bar(max_steps + 1, "em", progress) as bar:
        state = take(iterate(step, take(to_host(_State(*start)), None)), 0)
    if concrete(state) and not np.isfinite(state.log_likelihood):
        raise ValueError("The starting model fails on these data: jplg.filter(model, y, u).status says why.")
    if concrete(state) and state.stop == Stop.STALLED:
        warnings.warn(
            f"em stopped after {state.steps} steps, since the next failed or lowered the likelihood. A noise "
            "has probably collapsed: some combination of the channels is predicted exactly. Drop that "
            "channel, or hold its noise fixed.",
            stacklevel=3,
        )
    unbounded = state.log_likelihood > ceilings(problems, scored)[0]
    stop = namespace(unbounded).where(unbounded, np.int32(Stop.UNBOUNDED), state.stop)
    history = trimmed(state.history, state.steps)
    maxima = take(Maxima(None, state.log_likelihood, stop, state.steps, history), None)
    fields: Any = fields_of(problems, maxima, scored, status) | {"status": None}
    return Refined(to_jax(state.best), **fields, parameter_count=count_parameters(model, free, m), _free=free)


@functools.partial(quick_jit, repeated=True)
def _step(row: _State, pool: Pool, free: tuple[Mask, ...], tolerance: Any) -> _State:
    state = take(row, 0)
    enlarged, totals, steps_seen, starts_seen = _enlarged(state.model), [], [], []
    for block in pool.blocks:
        smoothed, n = block.run("smooth", enlarged), state.model.dim
        # Rows after an episode's last reading say nothing, and would only slow the steps.
        read = (~jnp.isnan(block.data.y)).any(-1).astype(int)
        live = jax.lax.cummax(read, read.ndim - 1, reverse=True)
        weights = jnp.broadcast_to(live * block.weights[..., None], smoothed.mean.shape[:-1])
        first_mean, first_cov = smoothed.mean[..., 0, :n], smoothed.cov[..., 0, :n, :n]
        totals.append(block.total(smoothed.log_likelihood))
        steps_seen.append(_moments(smoothed.mean, smoothed.cov, block.data.u, weights))
        starts_seen.append(_moments(first_mean, first_cov, None, weights[..., 0]))
    value = jnp.stack(totals).sum()
    reached = state.history[jnp.maximum(state.steps, 0)]
    rounding = 4 * jnp.finfo(value.dtype).eps * jnp.maximum(jnp.abs(value), pool.readings)
    negligible = jnp.maximum(tolerance * pool.readings, rounding)
    # In exact arithmetic EM cannot descend, so a real fall means that the numbers no longer mean anything.
    valid = jnp.isfinite(value) & (value >= reached - 100 * negligible)
    steps = jnp.maximum(state.steps + valid, 0)
    later = valid & (jnp.arange(state.history.size) >= steps)
    history = jnp.where(later, jnp.maximum(value, reached), state.history)

    better = valid & (value >= jnp.maximum(reached - rounding, history[0]))
    best, log_likelihood = select(better, (state.model, value), (state.best, state.log_likelihood))
    gain = history[steps] - history[jnp.maximum(steps - WINDOW, 0)]
    converged = valid & (steps >= WINDOW) & (gain <= negligible)
    done = converged | ~valid | (steps >= history.size - 1)
    model = _maximised(state.model, free, _joined(steps_seen), _joined(starts_seen))
    stop = jnp.select([converged, valid], [int(Stop.CONVERGED), int(Stop.OUT_OF_STEPS)], int(Stop.STALLED))
    return take(_State(model, best, log_likelihood, history, steps, stop.astype(np.int32), done), None)


def _enlarged(lds: Any) -> LDS:
    """The same model with the state (x, v, w)."""
    lds, (m, n) = lds.to_lds(), lds.H.shape
    dtype = lds.A.dtype
    cross = jnp.zeros((n, m), dtype) if lds.cross_cov is None else lds.cross_cov
    noise = jnp.pad(jnp.block([[lds.R, cross.T], [cross, lds.Q]]), (n, 0))

    def padded(array: Array | None) -> Array | None:
        return None if array is None else jnp.pad(array, [(0, m + n)] + [(0, 0)] * (array.ndim - 1))

    if isinstance(start := lds.initial_cov, Diffuse):
        diffuse, rest = start.split(n)
        cov = noise[len(diffuse) :, len(diffuse) :]
        initial: Any = Diffuse(diffuse, cov.at[: len(rest), : len(rest)].set(start.rest) if rest else cov)
    else:
        initial = noise.at[:n, :n].set(lds.initial_cov)
    return LDS(
        A=padded(jnp.hstack([lds.A, jnp.zeros((n, m), dtype), jnp.eye(n, dtype=dtype)])),
        H=jnp.hstack([lds.H, jnp.eye(m, m + n, dtype=dtype)]),
        Q=noise,
        R=jnp.zeros_like(lds.R),
        initial_mean=padded(lds.initial_mean),
        initial_cov=initial,
        B=padded(lds.B),
        D=lds.D,
        state_offset=padded(lds.state_offset),
        observation_offset=lds.observation_offset,
    )


def _maximised(lds: Any, free: tuple[Mask, ...], steps: _Moments, starts: _Moments) -> LDS:
    """From the moments of (x, v, w, u) over all steps, and of x over the first steps."""
    layout, (m, n) = Layout(lds), lds.H.shape
    new: dict[str, Array] = {}

    def is_free(name: str) -> bool:
        return any(free[place] for place in layout.named(name))

    mean, cov, _ = steps
    # The noises that the new model leaves are `rows @ (x, v, w, u)`, whose mean is `bias`.
    rows, bias = jnp.eye(m + n, len(mean), n, mean.dtype), mean[n : 2 * n + m]
    blocks = np.split(np.arange(m + n), [m])
    for (*matrices, offset), own, other in zip(EQUATIONS, blocks, blocks[::-1], strict=True):
        columns = dict(zip(matrices, (np.arange(n), np.arange(2 * n + m, len(mean))), strict=True))
        chosen = [name for name in matrices if is_free(name)]
        index = np.concatenate([np.arange(0), *(columns[name] for name in chosen)])
        target, level = rows[own], bias[own]
        if lds.cross_cov is not None:  # Given the other equation, only the part it does not explain is noise.
            of_readings = offset == "observation_offset"
            inverse = whiten(lds.Q if of_readings else dense(lds.R))[1]
            share = (lds.cross_cov.T if of_readings else lds.cross_cov) @ inverse.T @ inverse
            target, level = target - share @ rows[other], level - share @ bias[other]
        cross, spread = target @ cov[:, index], cov[np.ix_(index, index)]
        slope, constant = _regress(cross, level, mean[index], spread, is_free(offset))
        rows = rows.at[np.ix_(own, index)].add(-slope)
        bias = bias.at[own].add(-slope @ mean[index] - constant)
        for name in chosen:
            new[name] = getattr(lds, name) + slope[:, np.isin(index, columns[name])]
        if is_free(offset):
            new[offset] = getattr(lds, offset) + constant

    noise = rows @ cov @ rows.T + jnp.outer(bias, bias)
    noise = (noise + noise.T) / 2
    R = jnp.diag(noise)[:m] if isinstance(lds.R, Diagonal) else noise[:m, :m]
    new |= {"R": R, "Q": noise[m:, m:], "cross_cov": noise[m:, :m]}
    mean, cov, _ = starts
    miss = 0 * mean if is_free("initial_mean") else mean - lds.initial_mean
    rest = np.array(lds.initial_cov.split(n)[1] if isinstance(lds.initial_cov, Diffuse) else range(n), int)
    cov = (cov + cov.T) / 2 + jnp.outer(miss, miss)
    new |= {"initial_mean": mean, "initial_cov": cov[np.ix_(rest, rest)]}

    leaves, structure = jax.tree.flatten(lds)
    for name, value in new.items():
        for place in layout.named(name):
            mask = as_array(free[place], value.shape)
            leaves[place] = jnp.where(mask, value.astype(lds.A.dtype), leaves[place])
    return jax.tree.unflatten(structure, leaves)


def _moments(means: Array, covs: Array, u: Array | None, weights: Array) -> _Moments:
    """The mean and covariance of a mixture of Gaussians, with the known inputs appended."""
    share = weights / weights.sum()
    spread = jnp.tensordot(share, covs, share.ndim)
    if u is not None:
        means = jnp.concatenate([means, jnp.broadcast_to(u, means.shape[:-1] + u.shape[-1:])], -1)
        spread = jnp.pad(spread, (0, u.shape[-1]))
    mean = jnp.tensordot(share, means, share.ndim)
    between = jnp.einsum("...i,...j->ij", share[..., None] * (means - mean), means - mean)
    return _Moments(mean, spread + between, weights.sum())


def _joined(groups: list[_Moments]) -> _Moments:
    means, covs, weights = map(jnp.stack, zip(*groups, strict=True))
    return _moments(means, covs, None, weights)


def _regress(cross: Array, level: Array, mean: Array, cov: Array, intercept: bool) -> tuple[Array, Array]:
    """Least squares from moments. Its ridge damps the change in a model, so it cannot bias the limit."""
    if not len(mean):
        return cross, level * intercept
    if intercept:
        cov = cov + ridge(cov.dtype) * jnp.diag(mean**2)
    else:
        cross, cov = cross + jnp.outer(level, mean), cov + jnp.outer(mean, mean)
    inverse = whiten(cov)[1]
    slope = cross @ inverse.T @ inverse
    return slope, (level - slope @ mean) * intercept


def _check(lds: LDS, free: tuple[Mask, ...]) -> None:
    """Refuse what has no M-step in closed form."""
    layout = Layout(lds)
    if isinstance(lds.initial_cov, Diffuse) and any(free[place] for place in layout.named("A", "H")):
        # They decide which readings are conditioned on, and with what Jacobian, which EM does not see.
        raise ValueError(f"With a Diffuse() start, em must hold A and H fixed. {USE_REFINE}")
    if layout.per_step() or isinstance(getattr(lds.initial_cov, "rest", lds.initial_cov), Stationary):
        raise ValueError(f"em cannot fit a model with PerStep arrays or a Stationary() start. {USE_REFINE}")
    for name in vars(lds):
        for place in layout.named(name):
            leaf, mask = layout.leaves[place], as_array(free[place], layout.leaves[place].shape)
            diagonal = place in layout.variances()
            if leaf.ndim > (1 if diagonal or name.endswith(("mean", "offset")) else 2):
                raise ValueError(
                    f"em needs a model without batch axes, but {name} has shape {leaf.shape}. Use vmap."
                )
            if not isinstance(free[place], bool) and not (
                diagonal or (name in ("Q", "R", "initial_cov") and _blocks(leaf, mask))
            ):
                raise ValueError(
                    f"em can hold entries of {name} only if it is a covariance whose free entries form "
                    f"diagonal blocks, with zeros beside them. {USE_REFINE}"
                )
    noises = {free[place] for place in layout.named("Q", "R", "cross_cov")}
    if lds.cross_cov is not None and layout.variances() and any(noises):
        raise ValueError(f"With a cross_cov, em cannot keep R diagonal. {USE_REFINE}")
    if lds.cross_cov is not None and noises not in ({True}, {False}):
        raise ValueError(f"With a cross_cov, em must fit all of Q, R and cross_cov, or none. {USE_REFINE}")


def _blocks(cov: Array, mask: np.ndarray) -> bool:
    touched = np.asarray(mask.any(0))
    beside = (touched | touched[:, None]) & ~mask
    return np.array_equal(mask @ mask, mask) and not (concrete(cov) and np.asarray(cov)[beside].any())
