"""From a linear state-space model to the realisation of its PLG.

The state is kept as it is, apart from dropping what can never be seen. Noise factors are computed with their
derivatives stopped: derivatives go through the covariances themselves, which have them at any rank.
"""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jplg._jax.compiling import quick_jit
from jplg._jax.vanishing import change
from jplg.core.backend import (
    AnyArray,
    join,
    matvec,
    namespace,
    numpy_or_jit,
    stop_gradient,
    suits_numpy,
    to_jax,
)
from jplg.core.checks import concrete, full_precision
from jplg.core.elimination import solve
from jplg.core.matrices import require, symmetrize
from jplg.models.lds import LDS
from jplg.models.markers import Diffuse, PerStep, Stationary
from jplg.models.plg import skyline as sky
from jplg.models.plg.observability import choose_skyline, orthonormalise, rescale, skyline_basis, units
from jplg.models.plg.realisation import (
    Dense,
    Realisation,
    Tangents,
    assemble,
    unchanged_arrays,
    with_noise_where,
)
from jplg.models.plg.skyline import Skyline
from jplg.models.plg.validity import uncertain_root

REDUNDANT = "skyline {skyline} is redundant: the mean of one of its observations follows from the others'."
MISFITS = {
    "complete": "skyline {skyline} does not determine every later observation of this model. "
    "The models of a batch must have the same observable dimension.",
    "spanned": "skyline {skyline} leaves out a channel whose mean does not follow from the next readings of "
    "the channels in it. In a batch, H must have the same rank throughout.",
    "uncorrelated": "lds has no exact PLG on the skyline {skyline}. When H has rank below the number of "
    "channels, cross_cov must have the form N @ H.T; otherwise use the LDS itself.",
}
ADVICE = " Leave skyline out to have one chosen."


class Conditions(NamedTuple):
    """The conditions under which a model has a PLG on a skyline, for each model of a batch."""

    complete: AnyArray  # The skyline determines the mean of every later observation.
    spanned: (
        AnyArray  # The next readings of the skyline's channels determine the means of the other channels.
    )
    uncorrelated: AnyArray  # What is left of the other channels says nothing about the process noise.


def realise_lds(lds: Any, skyline: Any) -> tuple[Realisation, Tangents | None, Skyline]:
    """Check that an LDS has a PLG, choose a skyline unless one is given, and convert it."""
    lds = lds.to_lds() if isinstance(lds, LDS) else lds
    _check_convertible(lds)
    m, n = lds.H.shape[-2:]
    with jax.ensure_compile_time_eval() if concrete(lds) else contextlib.nullcontext():
        space, valid = _factor_known(lds) if _factors_in_numpy(lds) else _factor(lds)
    chosen = skyline is None
    if chosen:
        if not concrete(lds):
            raise ValueError(
                "skyline is None, but lds is traced, and choosing a skyline needs its values. "
                "Convert an example outside jit, vmap or grad, and pass skyline=example.skyline."
            )
        skyline = choose_skyline(space)
        if not skyline:
            raise ValueError("lds.H is zero, so the readings show nothing of the state; a PLG needs a state.")
    skyline = sky.as_skyline(skyline, m)
    if len(skyline) > n:
        raise ValueError(f"skyline has {len(skyline)} pairs; it can have at most lds.dim = {n}.")
    # A redundant skyline spoils only the views, so a sweep of traced models may pass through one.
    if not chosen and concrete(lds):
        require(_independent(space, skyline), REDUNDANT.format(skyline=skyline) + ADVICE)
    realisation, tangents, conditions = _convert(space, valid, skyline)
    for name, message in MISFITS.items():
        require(getattr(conditions, name), message.format(skyline=skyline) + ("" if chosen else ADVICE))
    return to_jax(realisation), None if concrete(lds) else tangents, skyline


def _check_convertible(lds: Any) -> None:
    if not isinstance(lds, LDS):
        raise TypeError(f"lds must be a jplg.LDS, got {type(lds).__name__}.")
    for name, value in vars(lds).items():
        if isinstance(value, PerStep):
            raise ValueError(f"lds.{name} is PerStep; a PLG is constant in time, so it needs a plain array.")
    if isinstance(lds.initial_cov, Diffuse):
        raise ValueError("lds.initial_cov is Diffuse; a PLG's Sigma0 is finite, so it needs a covariance.")
    lds.check()


def _factors_in_numpy(lds: LDS) -> bool:
    return suits_numpy(lds) and not isinstance(lds.initial_cov, Stationary)


@quick_jit
@full_precision
def _factor(lds: LDS) -> tuple[Dense, Bool[AnyArray, "..."]]:
    """The model with its covariances factored, and whether they are valid."""
    space: Any = lds.state_space()
    roots = dict(initial_root=space.initial.root, noise_root=space.noise.root)
    covs = dict(initial_cov=space.initial.cov, noise_cov=space.noise.cov)
    return Dense(H=space.H, **roots, **covs, **unchanged_arrays(space)), space.status == 0


@numpy_or_jit
def _factor_known(lds: Any) -> tuple[Dense, Bool[AnyArray, ""]]:
    """`_factor` for covariances that have passed `check`."""

    def root(cov: np.ndarray) -> np.ndarray:
        lower = uncertain_root(cov, cov.diagonal(), len(cov) * np.finfo(cov.dtype).eps)[0]
        return lower * (cov.diagonal() > 0)[:, None]

    N = np.zeros(lds.H.shape[-2:], lds.H.dtype).T if lds.cross_cov is None else lds.cross_cov
    noise = join([join([lds.R, N.mT], axis=-1), join([N, lds.Q], axis=-1)], axis=-2)
    start, noise = symmetrize(lds.initial_cov), symmetrize(noise)
    start_root, noise_root = map(np.vectorize(root, signature="(k,k)->(k,k)"), (start, noise))
    covariances = dict(initial_root=start_root, initial_cov=start, noise_root=noise_root, noise_cov=noise)
    return Dense(H=lds.H, **covariances, **unchanged_arrays(lds)), np.True_


@numpy_or_jit
def _convert(
    space: Dense, valid: AnyArray, skyline: Skyline
) -> tuple[Realisation, Tangents | None, Conditions]:
    """The realisation of a model's PLG. Where the model has none on this skyline, its noise is NaN."""
    space, complete = _observable_part(space, skyline)
    realisation, tangents, spanned, uncorrelated = realise(space, skyline)
    realisation = with_noise_where(realisation, valid & complete & spanned & uncorrelated, np.nan)
    return realisation, tangents, Conditions(complete, spanned, uncorrelated)


def realise(space: Dense, skyline: Skyline) -> tuple[Realisation, Tangents | None, AnyArray, AnyArray]:
    """The realisation of an observable model, its tangents, and the last two of the `Conditions`."""
    xp, H, root = namespace(space), space.H, stop_gradient(space.noise_root)
    mixing = extra_root = None
    spanned = uncorrelated = xp.asarray(True)
    if len(sky.unobserved(skyline, H.shape[-2])):
        weight, _ = units(space)
        mixing, spanned = xp.vectorize(lambda H: _mixing(H, skyline), signature="(m,n)->(o,k),()")(
            rescale(space.A, H, weight)[1]
        )
        root, extra_root, uncorrelated = xp.vectorize(
            lambda root, mixing: _split_noise(root, mixing, skyline), signature="(p,c),(o,k)->(q,c),(m,o),()"
        )(root, stop_gradient(mixing))
    realisation = Realisation(
        H=H[..., sky.observed(skyline), :],
        initial_root=stop_gradient(space.initial_root),
        noise_root=root,
        mixing=mixing,
        extra_root=extra_root,
        **unchanged_arrays(space),
    )
    if xp is np:
        return realisation, None, spanned, uncorrelated
    kept = assemble(realisation, skyline)
    lost = H - kept.H, space.initial_cov - kept.initial_cov, space.noise_cov - kept.noise_cov
    return realisation, Tangents(*map(change, lost)), spanned, uncorrelated


def change_basis(space: Dense, to: Float[AnyArray, "... r n"], back: Float[AnyArray, "... n r"]) -> Dense:
    """The model of the state `to @ x`, from which `back` recovers all of x that matters."""
    (m, n), dtype = space.H.shape[-2:], to.dtype
    both = join([np.eye(m, m + n, dtype=dtype), join([np.zeros((to.shape[-2], m), dtype), to], -1)], -2)
    return space._replace(
        A=to @ space.A @ back,
        H=space.H @ back,
        initial_mean=matvec(to, space.initial_mean),
        initial_root=to @ space.initial_root,
        initial_cov=to @ space.initial_cov @ to.mT,
        noise_root=both @ space.noise_root,
        noise_cov=both @ space.noise_cov @ both.mT,
        B=None if space.B is None else to @ space.B,
        state_offset=None if space.state_offset is None else matvec(to, space.state_offset),
    )


def _observable_part(space: Dense, skyline: Skyline) -> tuple[Dense, Bool[AnyArray, "..."]]:
    """The model of the part of the state that the skyline sees, and whether that is all that can be seen."""
    xp = namespace(space)
    if len(skyline) == space.A.shape[-1]:
        return space, xp.asarray(True)
    weight, _ = units(space)
    size = xp.abs(rescale(space.A, space.H, weight)[0]).max(axis=(-2, -1), keepdims=True)
    weight = xp.where(weight > 0, weight, 1)  # A state that is hidden now may show in a derivative.
    A, H = rescale(space.A, space.H, weight)
    basis, _ = skyline_basis(A, H, skyline)
    complete = _within(basis @ A, basis, size) & _within(H, basis)
    return change_basis(space, basis * weight[..., None, :], basis.mT / weight[..., None]), complete


@numpy_or_jit
def _independent(space: Dense, skyline: Skyline) -> Bool[AnyArray, "..."]:
    _, shares = skyline_basis(*rescale(space.A, space.H, units(space)[0]), skyline)
    return (shares > 4 * space.A.shape[-1] * np.finfo(shares.dtype).eps).all(axis=-1)


def _within(rows: AnyArray, basis: AnyArray, size: AnyArray | None = None) -> Bool[AnyArray, "..."]:
    """Whether rows lie in the span of an orthonormal basis, up to the rounding in finding that basis."""
    xp = namespace(rows)
    size = xp.abs(rows).max(axis=-1, keepdims=True) if size is None else size
    gap = xp.abs(rows - rows @ basis.mT @ basis)
    return xp.all(gap <= xp.sqrt(np.finfo(rows.dtype).eps) * size, axis=(-2, -1))


def _mixing(
    H: Float[AnyArray, "m n"], skyline: Skyline
) -> tuple[Float[AnyArray, "others k"], Bool[AnyArray, ""]]:
    """The other channels' rows of H as combinations of the skyline channels', and whether they are such."""
    xp = namespace(H)
    inside, outside = H[sky.observed(skyline)], H[sky.unobserved(skyline, len(H))]
    basis = stop_gradient(orthonormalise(inside, xp.zeros(len(inside), H.dtype)))
    lacking = xp.diag(~basis.any(axis=1)).astype(H.dtype)
    return solve(basis @ inside.T + lacking, basis @ outside.T).T, _within(outside, basis)


def _split_noise(
    root: AnyArray, mixing: AnyArray, skyline: Skyline
) -> tuple[AnyArray, AnyArray, Bool[AnyArray, ""]]:
    """Split off the sensor noise that is revealed by comparing the other channels with the skyline's."""
    xp, m, eps = namespace(root), sum(mixing.shape), np.finfo(root.dtype).eps
    inside, outside, process = root[sky.observed(skyline)], root[sky.unobserved(skyline, m)], root[m:]
    mismatch = outside - mixing @ inside
    size = xp.linalg.norm(xp.abs(outside) + xp.abs(mixing) @ xp.abs(inside), axis=1)
    revealed = orthonormalise(mismatch, 16 * eps * size)
    bound = xp.sqrt(eps) * xp.outer(xp.linalg.norm(process, axis=1), size)
    hidden = xp.vstack([inside - inside @ revealed.T @ revealed, process])
    return hidden, root[:m] @ revealed.T, xp.all(xp.abs(process @ mismatch.T) <= bound)
