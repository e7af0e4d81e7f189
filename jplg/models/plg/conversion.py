"""From a linear state-space model to the realisation of its PLG.

The state is kept as it is, apart from dropping what can never be seen. Noise factors are computed with their
derivatives stopped: those travel in the slack, as derivatives of covariances, which exist at any rank.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg._jax.compiling import quick_jit
from jplg._jax.vanishing import change
from jplg.core.checks import concrete, full_precision
from jplg.core.elimination import solve
from jplg.core.factored import Factored
from jplg.core.matrices import require
from jplg.models.lds import LDS
from jplg.models.markers import Diffuse, PerStep
from jplg.models.plg import skyline as sky
from jplg.models.plg.observability import choose_skyline, orthonormalise, rescale, skyline_basis, units
from jplg.models.plg.realisation import ConstantSpace, Realisation, Slack, assemble, join, with_noise_where
from jplg.models.plg.skyline import Skyline
from jplg.models.state_space import StateSpace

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


class Fit(NamedTuple):
    """The conditions under which a model has a PLG on a skyline, for each model of a batch."""

    complete: Array  # The skyline determines the mean of every later observation.
    spanned: Array  # The next readings of the skyline's channels determine the means of the other channels.
    uncorrelated: Array  # What is left of the other channels says nothing about the process noise.


def realise_lds(lds: Any, skyline: Any) -> tuple[Realisation, Slack | None, Skyline]:
    """Check that an LDS has a PLG, choose a skyline unless one is given, and convert it."""
    _check_convertible(lds)
    m, n = lds.H.shape[-2:]
    chosen = skyline is None
    if chosen:
        if not concrete(lds):
            raise ValueError(
                "skyline is None, but lds is traced, and choosing a skyline needs its values. "
                "Convert an example outside jit, vmap or grad, and pass skyline=example.skyline."
            )
        skyline = choose_skyline(lds)
        if not skyline:
            raise ValueError("lds.H is zero, so the readings show nothing of the state; a PLG needs a state.")
    skyline = sky.as_skyline(skyline, m)
    if len(skyline) > n:
        raise ValueError(f"skyline has {len(skyline)} pairs; it can have at most lds.dim = {n}.")
    # A redundant skyline spoils only the views, so a sweep of traced models may pass through one.
    if not chosen and concrete(lds):
        require(_independent(lds, skyline), REDUNDANT.format(skyline=skyline) + ADVICE)
    realisation, slack, fit = _convert(lds, skyline)
    for name, message in MISFITS.items():
        require(getattr(fit, name), message.format(skyline=skyline) + ("" if chosen else ADVICE))
    return realisation, None if concrete(lds) else slack, skyline


def _check_convertible(lds: Any) -> None:
    if not isinstance(lds, LDS):
        raise TypeError(f"lds must be a jplg.LDS, got {type(lds).__name__}.")
    for name, value in vars(lds).items():
        if isinstance(value, PerStep):
            raise ValueError(f"lds.{name} is PerStep; a PLG is constant in time, so it needs a plain array.")
    if isinstance(lds.initial_cov, Diffuse):
        raise ValueError("lds.initial_cov is Diffuse; a PLG's Sigma0 is finite, so it needs a covariance.")
    lds.check()


@quick_jit
@full_precision
def _convert(lds: LDS, skyline: Skyline) -> tuple[Realisation, Slack, Fit]:
    """The realisation of a model's PLG. Where the model has none on this skyline, its noise is NaN."""
    space: ConstantSpace = lds.state_space()
    sound = space.status == 0
    space, complete = _observable_part(space, skyline)
    realisation, slack, spanned, uncorrelated = realise(space, skyline)
    realisation = with_noise_where(realisation, sound & complete & spanned & uncorrelated, jnp.nan)
    return realisation, slack, Fit(complete, spanned, uncorrelated)


def realise(space: ConstantSpace, skyline: Skyline) -> tuple[Realisation, Slack, Array, Array]:
    """The realisation of an observable model, its slack, and the last two conditions of `Fit`."""
    H, root = space.H, lax.stop_gradient(space.noise.root)
    mixing = extra_root = None
    spanned = uncorrelated = jnp.asarray(True)
    if len(sky.unobserved(skyline, H.shape[-2])):
        weight, _ = units(space)
        mixing, spanned = jnp.vectorize(lambda H: _mixing(H, skyline), signature="(m,n)->(o,k),()")(
            rescale(space.A, H, weight)[1]
        )
        root, extra_root, uncorrelated = jnp.vectorize(
            lambda root, mixing: _split_noise(root, mixing, skyline), signature="(p,c),(o,k)->(q,c),(m,o),()"
        )(root, lax.stop_gradient(mixing))
    realisation = Realisation(
        A=space.A,
        H=H[..., sky.observed(skyline), :],
        initial_mean=space.initial_mean,
        initial_root=lax.stop_gradient(space.initial.root),
        noise_root=root,
        mixing=mixing,
        extra_root=extra_root,
        B=space.B,
        D=space.D,
        state_offset=space.state_offset,
        observation_offset=space.observation_offset,
    )
    kept = assemble(realisation, skyline)
    lost = Slack(H - kept.H, space.initial.cov - kept.initial.cov, space.noise.cov - kept.noise.cov)
    return realisation, jax.tree.map(change, lost), spanned, uncorrelated


def change_basis(
    space: ConstantSpace, to: Float[Array, "... r n"], back: Float[Array, "... n r"]
) -> StateSpace:
    """The model of the state `to @ x`, from which `back` recovers all of x that matters."""
    (m, n), dtype = space.H.shape[-2:], to.dtype
    both = join([jnp.eye(m, m + n, dtype=dtype), join([jnp.zeros((to.shape[-2], m), dtype), to], -1)], -2)

    def carry(matrix: Array, part: Factored) -> Factored:
        return Factored(matrix @ part.root, None if part.slack is None else matrix @ part.slack @ matrix.mT)

    return StateSpace(
        A=to @ space.A @ back,
        H=space.H @ back,
        initial_mean=jnp.matvec(to, space.initial_mean),
        initial=carry(to, space.initial),
        noise=carry(both, space.noise),
        B=None if space.B is None else to @ space.B,
        D=space.D,
        state_offset=None if space.state_offset is None else jnp.matvec(to, space.state_offset),
        observation_offset=space.observation_offset,
    )


def _observable_part(space: ConstantSpace, skyline: Skyline) -> tuple[StateSpace, Bool[Array, "..."]]:
    """The model of the part of the state that the skyline sees, and whether that is all that can be seen."""
    if len(skyline) == space.A.shape[-1]:
        return space, jnp.asarray(True)
    weight, _ = units(space)
    size = jnp.abs(rescale(space.A, space.H, weight)[0]).max(axis=(-2, -1), keepdims=True)
    weight = jnp.where(weight > 0, weight, 1)  # A state that is hidden now may show in a derivative.
    A, H = rescale(space.A, space.H, weight)
    basis, _ = skyline_basis(A, H, skyline)
    complete = _within(basis @ A, basis, size) & _within(H, basis)
    return change_basis(space, basis * weight[..., None, :], basis.mT / weight[..., None]), complete


@quick_jit
@full_precision
def _independent(lds: LDS, skyline: Skyline) -> Bool[Array, "..."]:
    space: ConstantSpace = lds.state_space()
    _, shares = skyline_basis(*rescale(space.A, space.H, units(space)[0]), skyline)
    return jnp.all(shares > 4 * space.A.shape[-1] * jnp.finfo(shares.dtype).eps, axis=-1)


def _within(rows: Array, basis: Array, size: Array | None = None) -> Bool[Array, "..."]:
    """Whether rows lie in the span of an orthonormal basis, up to the rounding in finding that basis."""
    size = jnp.abs(rows).max(axis=-1, keepdims=True) if size is None else size
    gap = jnp.abs(rows - rows @ basis.mT @ basis)
    return jnp.all(gap <= jnp.sqrt(jnp.finfo(rows.dtype).eps) * size, axis=(-2, -1))


def _mixing(H: Float[Array, "m n"], skyline: Skyline) -> tuple[Float[Array, "others k"], Bool[Array, ""]]:
    """The other channels' rows of H as combinations of the skyline channels', and whether they are such."""
    inside, outside = H[sky.observed(skyline)], H[sky.unobserved(skyline, len(H))]
    basis = lax.stop_gradient(orthonormalise(inside, jnp.zeros(len(inside), H.dtype)))
    lacking = jnp.diag(~basis.any(axis=1)).astype(H.dtype)
    return solve(basis @ inside.T + lacking, basis @ outside.T).T, _within(outside, basis)


def _split_noise(root: Array, mixing: Array, skyline: Skyline) -> tuple[Array, Array, Bool[Array, ""]]:
    """Split off the sensor noise that is revealed by comparing the other channels with the skyline's."""
    m, eps = sum(mixing.shape), jnp.finfo(root.dtype).eps
    inside, outside, process = root[sky.observed(skyline)], root[sky.unobserved(skyline, m)], root[m:]
    mismatch = outside - mixing @ inside
    size = jnp.linalg.norm(jnp.abs(outside) + jnp.abs(mixing) @ jnp.abs(inside), axis=1)
    revealed = orthonormalise(mismatch, 16 * eps * size)
    bound = jnp.sqrt(eps) * jnp.outer(jnp.linalg.norm(process, axis=1), size)
    hidden = jnp.vstack([inside - inside @ revealed.T @ revealed, process])
    return hidden, root[:m] @ revealed.T, jnp.all(jnp.abs(process @ mismatch.T) <= bound)
