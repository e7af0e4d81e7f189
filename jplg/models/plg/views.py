"""The paper's parameters, read off a state-space model (Rudary and Singh's Theorem 1).

Each coming observation is a linear function of the state x and of the noises still to come:

    Z = M x + offset + sum over j of weights[j] (v, w)[j]

Every parameter of the PLG is a moment of that sum, or of the same sum one step later.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jplg.core.elimination import solve
from jplg.core.matrices import symmetrize
from jplg.models.plg import skyline as sky
from jplg.models.plg.realisation import ConstantSpace, join, spreading
from jplg.models.plg.skyline import Skyline
from jplg.models.state_space import Readout


class Parameters(NamedTuple):
    """The arguments of the PLG's constructor, apart from its skyline."""

    G: Array
    J: Array
    Sigma_eta: Array
    C_eta: Array
    mu0: Array
    Sigma0: Array
    Sigma_adj: Array
    L: Array | None = None
    Gamma: Array | None = None
    D: Array | None = None
    state_offset: Array | None = None
    observation_offset: Array | None = None


def readout(space: ConstantSpace, skyline: Skyline, adjustment: Float[Array, "... k k"] | None) -> Readout:
    """The map from the model's predicted state to the PLG's predictive state."""
    M, weights = expand(space, skyline)
    Phi = _moment(weights, _noise_in_state(space, skyline, adjustment), weights)
    return Readout(matrix=M, offset=_offset(space, skyline, weights), cov=symmetrize(Phi), skyline=skyline)


def parameters(
    space: ConstantSpace,
    skyline: Skyline,
    mixing: Float[Array, "... _ k"] | None,
    adjustment: Float[Array, "... k k"] | None,
    offsets_apart: bool,
) -> Parameters:
    """The paper's parameters of a model that has a PLG on this skyline.

    Args:
        space: The model.
        skyline: Which coming observations make up the state.
        mixing: The part of J for the channels outside the skyline.
        adjustment: The part of the skyline channels' noise that is counted in Sigma_adj, not in the state.
        offsets_apart: Whether mu0 leaves out what the offsets add to the coming observations.
    """
    dtype, m = space.A.dtype, space.H.shape[-2]
    M, weights = expand(space, skyline)
    M_next, weights_next = expand(space, skyline, later=1)
    shift, top = jnp.asarray(sky.shift_matrix(skyline), dtype), sky.top_rows(skyline)
    G = shift + jnp.eye(len(skyline), dtype=dtype)[:, top] @ solve(M.mT, M_next[..., top, :].mT).mT
    J = jnp.asarray(sky.selection_matrix(skyline, m), dtype)
    if mixing is not None:
        J = spreading(mixing, skyline) @ J[sky.observed(skyline)]

    eta = weights_next - G[..., None, :, :] @ weights
    noise = _noise_in_state(space, skyline, adjustment)
    Phi = _moment(weights, noise, weights)
    Sigma_adj = jnp.zeros((m, m), dtype)
    if mixing is not None or adjustment is not None:
        Sigma_adj = symmetrize(space.noise.cov[..., :m, :m] - J @ Phi @ J.mT)

    mu0, observation_offset = jnp.matvec(M, space.initial_mean), space.observation_offset
    state_offset = None if space.state_offset is None else jnp.matvec(M, space.state_offset)
    if not offsets_apart and (state_offset is not None or observation_offset is not None):
        offset = _offset(space, skyline, weights)
        mu0 = mu0 + offset
        state_offset = (0 if state_offset is None else state_offset) + offset - jnp.matvec(G, offset)
        if observation_offset is not None:
            observation_offset = observation_offset - jnp.matvec(J, offset)

    L = None if space.B is None else M @ space.B
    return Parameters(
        G=G,
        J=J,
        Sigma_eta=symmetrize(_moment(eta, noise, eta)),
        C_eta=_moment(weights, noise, eta),
        mu0=mu0,
        Sigma0=symmetrize(M @ space.initial.cov @ M.mT + Phi),
        Sigma_adj=Sigma_adj,
        L=L,
        Gamma=None if L is None else gammas(G, L, skyline),
        D=space.D,
        state_offset=state_offset,
        observation_offset=observation_offset,
    )


def gammas(
    G: Float[Array, "... n n"], L: Float[Array, "... n l"], skyline: Skyline
) -> Float[Array, "... tau n l"]:
    """Gamma_1 to Gamma_tau. An action i steps ahead moves the state by L, shifted up each stack by i."""
    up = sky.shift_matrix(skyline).T
    shifts = np.stack([np.linalg.matrix_power(up, i) for i in range(sky.horizon(skyline) + 1)])
    effects = jnp.asarray(shifts, L.dtype) @ L[..., None, :, :]
    return effects[..., :-1, :, :] - G[..., None, :, :] @ effects[..., 1:, :, :]


def expand(
    space: ConstantSpace, skyline: Skyline, later: int = 0
) -> tuple[Float[Array, "... n n"], Float[Array, "... steps n noises"]]:
    """M, and the weight of each coming step's noises, for the skyline's observations `later` steps on."""
    (m, n), tau = space.H.shape[-2:], sky.horizon(skyline)
    H = jnp.broadcast_to(space.H, (*jnp.broadcast_shapes(space.A.shape[:-2], space.H.shape[:-2]), m, n))
    powers = lax.scan(lambda rows, _: (rows @ space.A, rows), H, length=tau + 1)[1]
    powers = jnp.moveaxis(powers, 0, -3)

    lead, channel = sky.leads(skyline) + later, sky.channels_of(skyline)
    age = lead - np.arange(1, tau + 2)[:, None]  # of each step's noise when each observation is made
    sensor = (age == 0)[..., None] * np.eye(m)[channel]
    process = jnp.where((age > 0)[..., None], powers[..., np.maximum(age - 1, 0), channel, :], 0)
    return powers[..., lead - 1, channel, :], join([jnp.asarray(sensor, H.dtype), process], axis=-1)


def _moment(left: Array, noise: Array, right: Array) -> Float[Array, "... n n"]:
    """The covariance of two weighted sums of the coming noises."""
    return jnp.einsum("...jia,...ab,...jkb->...ik", left, noise, right)


def _noise_in_state(
    space: ConstantSpace, skyline: Skyline, adjustment: Array | None
) -> Float[Array, "... k k"]:
    if adjustment is None:
        return space.noise.cov
    place = jnp.eye(space.noise.cov.shape[-1], dtype=adjustment.dtype)[:, sky.observed(skyline)]
    return space.noise.cov - place @ symmetrize(adjustment) @ place.T


def _offset(space: ConstantSpace, skyline: Skyline, weights: Array) -> Float[Array, "... n"]:
    """What the offsets add to the coming observations. They enter just where the noises do."""
    m, total = space.H.shape[-2], weights.sum(axis=-3)
    offset = jnp.zeros(len(skyline), total.dtype)
    if space.observation_offset is not None:
        offset = offset + space.observation_offset[..., sky.channels_of(skyline)]
    if space.state_offset is not None:
        offset = offset + jnp.matvec(total[..., m:], space.state_offset)
    return offset
