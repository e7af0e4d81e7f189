"""The paper's parameters, read off a state-space model (Rudary and Singh's Theorem 1).

Each coming observation is a linear function of the state x and of the noises still to come:

    Z = M x + offset + sum over j of weights[j] (v, w)[j]

Every parameter of the PLG is a moment of that sum, or of the same sum one step later.
"""

import itertools
import operator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jplg.core.backend import (
    AnyArray,
    join,
    matvec,
    namespace,
    scan,
)
from jplg.core.elimination import solve
from jplg.core.matrices import symmetrize
from jplg.models.plg import skyline as sky
from jplg.models.plg.realisation import Dense, spreading
from jplg.models.plg.skyline import Skyline

# A few products compile sooner than a loop does.
_MOST_UNROLLED = 4


class Parameters(NamedTuple):
    """The arguments of the PLG's constructor, apart from its skyline."""

    G: AnyArray
    J: AnyArray
    Sigma_eta: AnyArray
    C_eta: AnyArray
    mu0: AnyArray
    Sigma0: AnyArray
    Sigma_adj: AnyArray
    L: AnyArray | None = None
    Gamma: AnyArray | None = None
    D: AnyArray | None = None
    state_offset: AnyArray | None = None
    observation_offset: AnyArray | None = None


def readout(
    space: Dense, skyline: Skyline, adjustment: Float[AnyArray, "... k k"] | None
) -> tuple[AnyArray, ...]:
    """The arrays of the `Readout`, which maps the model's predicted state to the PLG's predictive state."""
    M, weights = expand(space.A, space.H, skyline)
    Phi = _moment(weights, _noise_in_state(space, skyline, adjustment), weights)
    return M, _offset(space, skyline, weights), symmetrize(Phi)


def parameters(
    space: Dense,
    skyline: Skyline,
    mixing: Float[AnyArray, "... _ k"] | None,
    adjustment: Float[AnyArray, "... k k"] | None,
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
    M, weights = expand(space.A, space.H, skyline)
    M_next, weights_next = expand(space.A, space.H, skyline, later=1)
    shift, top = np.asarray(sky.shift_matrix(skyline), dtype), sky.top_rows(skyline)
    G = shift + np.eye(len(skyline), dtype=dtype)[:, top] @ solve(M.mT, M_next[..., top, :].mT).mT
    J = np.asarray(sky.selection_matrix(skyline, m), dtype)
    if mixing is not None:
        J = spreading(mixing, skyline) @ J[sky.observed(skyline)]

    eta = weights_next - G[..., None, :, :] @ weights
    noise = _noise_in_state(space, skyline, adjustment)
    Phi = _moment(weights, noise, weights)
    Sigma_adj = np.zeros((m, m), dtype)
    if mixing is not None or adjustment is not None:
        Sigma_adj = symmetrize(space.noise_cov[..., :m, :m] - J @ Phi @ J.mT)

    mu0, observation_offset = matvec(M, space.initial_mean), space.observation_offset
    state_offset = None if space.state_offset is None else matvec(M, space.state_offset)
    if not offsets_apart and (state_offset is not None or observation_offset is not None):
        offset = _offset(space, skyline, weights)
        mu0 = mu0 + offset
        state_offset = (0 if state_offset is None else state_offset) + offset - matvec(G, offset)
        if observation_offset is not None:
            observation_offset = observation_offset - matvec(J, offset)

    L = None if space.B is None else M @ space.B
    return Parameters(
        G=G,
        J=J,
        Sigma_eta=symmetrize(_moment(eta, noise, eta)),
        C_eta=_moment(weights, noise, eta),
        mu0=mu0,
        Sigma0=symmetrize(M @ space.initial_cov @ M.mT + Phi),
        Sigma_adj=Sigma_adj,
        L=L,
        Gamma=None if L is None else gammas(G, L, skyline),
        D=space.D,
        state_offset=state_offset,
        observation_offset=observation_offset,
    )


def gammas(
    G: Float[AnyArray, "... n n"], L: Float[AnyArray, "... n l"], skyline: Skyline
) -> Float[AnyArray, "... tau n l"]:
    """Gamma_1 to Gamma_tau. An action i steps ahead moves the state by L, shifted up each stack by i."""
    up = sky.shift_matrix(skyline).T
    shifts = np.stack([np.linalg.matrix_power(up, i) for i in range(sky.longest_lead(skyline) + 1)])
    effects = np.asarray(shifts, L.dtype) @ L[..., None, :, :]
    return effects[..., :-1, :, :] - G[..., None, :, :] @ effects[..., 1:, :, :]


def expand(
    A: Float[AnyArray, "... n n"], H: Float[AnyArray, "... m n"], skyline: Skyline, later: int = 0
) -> tuple[Float[AnyArray, "... n n"], Float[AnyArray, "... steps n noises"]]:
    """M, and the weight of each coming step's noises, for the skyline's observations `later` steps on."""
    xp, (m, n), tau = namespace(A), H.shape[-2:], sky.longest_lead(skyline)
    H = xp.broadcast_to(H, (*np.broadcast_shapes(A.shape[:-2], H.shape[:-2]), m, n))
    count = tau + later
    if count <= _MOST_UNROLLED:
        powers = list(itertools.accumulate([A] * (count - 1), operator.matmul, initial=H))
    else:
        powers = [
            xp.moveaxis(scan(lambda rows, _: (rows @ A, rows), H, count)[1], 0, -3).reshape(
                *H.shape[:-2], -1, n
            )
        ]
    rows = join([np.zeros((1, n), H.dtype), *powers], axis=-2)  # zero, H, H A, H A^2, ...

    lead, channel = sky.leads(skyline) + later, sky.channels_of(skyline)
    age = lead - np.arange(tau + 2)[:, None]  # of the state, then of each step's noise, at each observation
    effects = rows[..., np.where(age > 0, 1 + (age - 1) * m + channel, 0), :]
    sensor = (age[1:] == 0)[..., None] * np.eye(m, dtype=H.dtype)[channel]
    return effects[..., 0, :, :], join([sensor, effects[..., 1:, :, :]], axis=-1)


def _moment(left: AnyArray, noise: AnyArray, right: AnyArray) -> Float[AnyArray, "... n n"]:
    """The covariance of two weighted sums of the coming noises."""
    return (left @ noise[..., None, :, :] @ right.mT).sum(axis=-3)


def _noise_in_state(
    space: Dense, skyline: Skyline, adjustment: AnyArray | None
) -> Float[AnyArray, "... k k"]:
    if adjustment is None:
        return space.noise_cov
    place = np.eye(space.noise_cov.shape[-1], dtype=adjustment.dtype)[:, sky.observed(skyline)]
    return space.noise_cov - place @ symmetrize(adjustment) @ place.T


def _offset(space: Dense, skyline: Skyline, weights: AnyArray) -> Float[AnyArray, "... n"]:
    """What the offsets add to the coming observations. They enter just where the noises do."""
    m, total = space.H.shape[-2], weights.sum(axis=-3)
    offset = np.zeros(len(skyline), total.dtype)
    if space.observation_offset is not None:
        offset = offset + space.observation_offset[..., sky.channels_of(skyline)]
    if space.state_offset is not None:
        offset = offset + matvec(total[..., m:], space.state_offset)
    return offset
