"""From the paper's parameters to a realisation: checks of structure, factors, and a better basis."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jplg.core import rounding
from jplg.core.backend import (
    AnyArray,
    host_float64,
    matvec,
    namespace,
    numpy_or_jit,
    outer,
    stop_gradient,
    to_jax,
)
from jplg.core.checks import ArrayInput, concrete
from jplg.core.elimination import solve
from jplg.core.matrices import diagonal, read_arrays, require, symmetrize
from jplg.core.precision import public_builder
from jplg.models.plg import skyline as sky
from jplg.models.plg.conversion import change_basis, realise
from jplg.models.plg.realisation import Dense, Realisation, Tangents, with_noise_where
from jplg.models.plg.skyline import Skyline
from jplg.models.plg.validity import Factors, InvalidPLG, Recursion, find_factors
from jplg.models.plg.views import Parameters, gammas

_MOST_GROWTH = 50
"""If the change of basis magnifies the rounding of G by more, float32 is out by tenths of a nat."""

AXES = {
    "G": "nn",
    "J": "mn",
    "Sigma_eta": "nn",
    "C_eta": "nn",
    "mu0": "n",
    "Sigma0": "nn",
    "Sigma_adj": "mm",
    "L": "nl",
    "Gamma": "tnl",
    "D": "ml",
    "state_offset": "n",
    "observation_offset": "m",
}

MALFORMED = {
    "G": "G must shift each stack of the skyline down: row (lead, channel) is 1 in column "
    "(lead + 1, channel) and 0 elsewhere, whenever the skyline has that pair. Here those are rows {copies}.",
    "J": "J must read the next observation off the state: the row of a channel in the skyline is 1 in column "
    "(1, channel) and 0 elsewhere, and the other rows may use only the columns of lead 1, here {first}.",
    "Sigma_eta": "Sigma_eta must be symmetric, and 0 in the rows and columns that G copies, here {copies}.",
    "C_eta": "C_eta is Cov[Z, eta], so it must be 0 in the columns of the rows that G copies, here {copies}. "
    "Is it transposed?",
    "Sigma0": "Sigma0 must be symmetric.",
    "Sigma_adj": "Sigma_adj must be symmetric.",
    "Gamma": "Gamma must be 0 in the rows that G copies, here {copies}, and Gamma[i] must be 0 in the rows "
    "of lead i or less, since an action cannot move an earlier observation. Or give L instead.",
}
INVALID = {
    "noise": "Sigma_eta, C_eta and Sigma_adj are not the noise of any process with this G and J: the "
    "variance of some prediction would turn negative. Make Sigma_eta or Sigma_adj larger, or C_eta smaller.",
    "start": "Sigma0 is too small for this Sigma_eta and C_eta: the variance of some prediction would turn "
    "negative. It must cover the noise that the coming observations have yet to receive; make it larger.",
}


class Construction(NamedTuple):
    """A realisation, whose noise is NaN unless every one of the conditions holds."""

    realisation: Realisation
    tangents: Tangents | None
    holds: dict[str, AnyArray]


def read_parameters(skyline: Skyline, arguments: dict[str, ArrayInput | None]) -> Parameters:
    """Check the shapes of the constructor's arguments, and that they are finite."""
    for name in ("G", "J", "Sigma_eta", "C_eta", "mu0", "Sigma0"):
        if arguments.get(name) is None:
            raise TypeError(f"{name} is None; a PLG needs an array for it.")
    if arguments.get("L") is not None and arguments.get("Gamma") is not None:
        raise ValueError("Both L and Gamma were given; give one, since each determines the other.")
    sizes = {"n": len(skyline), "t": sky.longest_lead(skyline)}
    arrays = read_arrays(sizes, **{name: (value, AXES[name]) for name, value in arguments.items()})
    m = arrays["J"].shape[-2]
    sky.as_skyline(skyline, m)
    return Parameters(**{"Sigma_adj": np.zeros((m, m), arrays["J"].dtype)} | arrays)


def refuse_faults(holds: dict[str, AnyArray], skyline: Skyline) -> None:
    """Raise for the first concrete condition that fails."""
    rows = {"copies": sky.copy_rows(skyline).tolist(), "first": sky.first_rows(skyline).tolist()}
    for name, message in MALFORMED.items():
        require(holds[name], message.format(**rows))
    for name, message in INVALID.items():
        require(holds[name], message, InvalidPLG)


@public_builder
def build(
    skyline: Skyline, arguments: dict[str, ArrayInput | None]
) -> tuple[Realisation, Tangents | None, AnyArray | None]:
    """Check and realise the constructor's arguments. The last result is `own_adjustment`."""
    given = read_parameters(skyline, arguments)
    dtype = given.G.dtype
    eps = float(np.finfo(dtype).eps)
    if concrete(arguments):
        # The skyline basis needs more digits than the realisation, so leave it in float64, unrounded.
        with host_float64():
            precise = jax.tree.map(lambda x: np.asarray(x, float), read_parameters(skyline, arguments))
            realisation, _, holds = construct(precise, skyline, eps)
            realisation, tangents = jax.tree.map(lambda x: x.astype(dtype), realisation), None
    else:
        realisation, tangents, holds = construct(given, skyline, eps)
    refuse_faults(holds, skyline)
    adjustment = None if arguments.get("Sigma_adj") is None else own_adjustment(given, skyline)
    return to_jax((realisation, tangents, adjustment))


def own_adjustment(given: Parameters, skyline: Skyline) -> Float[AnyArray, "... k k"] | None:
    """Sigma_adj for the skyline's own channels. It is zero if the state holds their very readings."""
    block, zero = _adjustment_inside(given, skyline)
    return None if concrete(block, zero) and zero else block


@numpy_or_jit
def _adjustment_inside(
    given: Parameters, skyline: Skyline
) -> tuple[Float[AnyArray, "... k k"], Bool[AnyArray, ""]]:
    xp, inside = namespace(given), sky.observed(skyline)
    block = given.Sigma_adj[..., inside[:, None], inside]
    size = xp.sqrt(xp.abs(diagonal(given.Sigma0)[..., sky.first_rows(skyline)]))
    return block, xp.all(xp.abs(block) <= 16 * np.finfo(block.dtype).eps * outer(size, size))


@numpy_or_jit
def construct(given: Parameters, skyline: Skyline, eps: float | Float[AnyArray, ""]) -> Construction:
    """Realise parameters that were rounded to the relative precision `eps`."""
    xp = namespace(given)
    recursion, state, channel = in_own_units(given, skyline)
    L = given.L if given.Gamma is None else _total_effect(given.G, given.Gamma)
    holds = _structure(recursion, skyline, eps) | {"Gamma": _causal(given, L, skyline, state, eps)}

    def one(*matrices: AnyArray) -> tuple[AnyArray, ...]:
        recursion = Recursion(*matrices)
        found = find_factors(stop_gradient(recursion), xp.asarray(eps))
        return *_covariances(recursion, found), found.noise_valid, found.start_valid

    *parts, holds["noise"], holds["start"] = xp.vectorize(
        one, signature="(n,n),(m,n),(n,n),(n,n),(n,n),(m,m)->(p,p),(p,p),(n,n),(n,n),(n,n),(),()"
    )(*recursion)
    noise_root, noise_cov, initial_root, initial_cov, basis = parts
    both = xp.concatenate([channel, state], axis=-1)
    space = Dense(
        A=given.G,
        H=given.J,
        initial_mean=given.mu0,
        initial_root=state[..., None] * initial_root,
        initial_cov=outer(state, state) * initial_cov,
        noise_root=both[..., None] * noise_root,
        noise_cov=outer(both, both) * noise_cov,
        B=L,
        D=given.D,
        state_offset=given.state_offset,
        observation_offset=given.observation_offset,
    )
    inverse = solve(basis, xp.eye(len(skyline), dtype=basis.dtype))
    space = change_basis(space, basis / state[..., None, :], state[..., None] * inverse)
    realisation, tangents, _, _ = realise(space, skyline)
    valid = jax.tree.reduce(xp.logical_and, holds)
    realisation = with_noise_where(realisation, valid, np.nan)
    if rounding.is_checked(basis):
        growth = (xp.abs(inverse) @ xp.abs(recursion.G) @ xp.abs(basis)).max((-2, -1))
        realisation = with_noise_where(realisation, ~(valid & (growth > _MOST_GROWTH)), np.inf)
    return Construction(realisation, tangents, holds)


@numpy_or_jit
def in_own_units(given: Parameters, skyline: Skyline) -> tuple[Recursion, AnyArray, AnyArray]:
    """The recursion with each channel in units of its own noise, and the units of state and channels."""
    xp, channels, top = namespace(given), sky.channels_of(skyline), sky.top_rows(skyline)
    tops = top[np.argmax(channels[:, None] == channels[top], axis=1)]
    eta, adjusted, J = stop_gradient((diagonal(given.Sigma_eta), diagonal(given.Sigma_adj), given.J))
    state = xp.sqrt(xp.abs(eta[..., tops]) + xp.abs(adjusted[..., channels]))
    state = xp.where(state > 0, state, 1)
    inside = xp.asarray(sky.selection_matrix(skyline, J.shape[-2]), J.dtype)
    outside = xp.sqrt(xp.abs(adjusted)) + matvec(xp.abs(J), state)
    channel = xp.where(inside.any(axis=1), matvec(inside, state), outside)
    channel = xp.where(channel > 0, channel, 1)
    recursion = Recursion(
        G=given.G * outer(1 / state, state),
        J=given.J * outer(1 / channel, state),
        Sigma_eta=given.Sigma_eta / outer(state, state),
        C_eta=given.C_eta / outer(state, state),
        Sigma0=given.Sigma0 / outer(state, state),
        Sigma_adj=given.Sigma_adj / outer(channel, channel),
    )
    return recursion, xp.broadcast_to(state, (*channel.shape[:-1], len(skyline))), channel


def _covariances(recursion: Recursion, found: Factors) -> tuple[AnyArray, ...]:
    """The root and covariance of the noise and of the start, and a well-conditioned basis for the state."""
    xp, valid = namespace(found), found.start_valid
    Delta, noise_root, initial_root = (xp.where(valid, x, 0) for x in found[:3])
    basis = xp.where(valid, found.limit.near.T, xp.eye(len(Delta), dtype=Delta.dtype))
    noise, start = recursion.noise(Delta), symmetrize(recursion.Sigma0)
    return noise_root, noise, initial_root, start, basis


def _structure(recursion: Recursion, skyline: Skyline, eps: float | AnyArray) -> dict[str, AnyArray]:
    """Whether the entries that the skyline fixes have their values, and the covariances are symmetric."""
    xp, (G, J, Sigma_eta, C_eta, Sigma0, Sigma_adj) = namespace(recursion), recursion
    copies = np.isin(np.arange(len(skyline)), sky.copy_rows(skyline))
    selection = sky.selection_matrix(skyline, J.shape[-2])
    fixed = (selection.sum(axis=1, keepdims=True) > 0) | (sky.leads(skyline) > 1)

    def vanishes(part: AnyArray, whole: AnyArray) -> AnyArray:
        size = 1 + xp.abs(whole).max(axis=(-2, -1), keepdims=True)
        return xp.all(xp.abs(part) <= xp.sqrt(eps) * size, axis=(-2, -1))

    return {
        "G": vanishes(xp.where(copies[:, None], G - sky.shift_matrix(skyline), 0), G),
        "J": vanishes(xp.where(fixed, J - selection, 0), J),
        "Sigma_eta": vanishes(xp.where(copies, Sigma_eta, Sigma_eta - Sigma_eta.mT), Sigma_eta),
        "C_eta": vanishes(xp.where(copies, C_eta, 0), C_eta),
        "Sigma0": vanishes(Sigma0 - Sigma0.mT, Sigma0),
        "Sigma_adj": vanishes(Sigma_adj - Sigma_adj.mT, Sigma_adj),
    }


def _total_effect(
    G: Float[AnyArray, "... n n"], Gamma: Float[AnyArray, "... tau n l"]
) -> Float[AnyArray, "... n l"]:
    """L = Gamma_1 + G Gamma_2 + G^2 Gamma_3 + ..."""
    L = Gamma[..., -1, :, :]
    for i in reversed(range(Gamma.shape[-3] - 1)):
        L = Gamma[..., i, :, :] + G @ L
    return L


def _causal(
    given: Parameters, L: AnyArray | None, skyline: Skyline, state: AnyArray, eps: float | AnyArray
) -> Bool[AnyArray, "..."]:
    """Whether the Gammas, if they were given, are the ones that their own L implies."""
    xp = namespace(given)
    if given.Gamma is None or L is None:
        return xp.asarray(True)
    unit = state[..., None, :, None]
    size = (xp.abs(given.Gamma) + xp.abs(L[..., None, :, :])) / unit
    gap = xp.abs(gammas(given.G, L, skyline) - given.Gamma) / unit
    return xp.all(gap <= xp.sqrt(eps) * size.max(axis=(-3, -2), keepdims=True), axis=(-3, -2, -1))
