"""From the paper's parameters to a realisation: checks of structure, factors, and a better basis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg._jax.compiling import quick_jit
from jplg._jax.vanishing import change
from jplg.core.checks import ArrayInput, concrete, full_precision
from jplg.core.elimination import solve
from jplg.core.factored import Factored
from jplg.core.matrices import diagonal, read_arrays, require, symmetrize
from jplg.models.plg import skyline as sky
from jplg.models.plg.conversion import change_basis, realise
from jplg.models.plg.realisation import Realisation, Slack, with_noise_where
from jplg.models.plg.skyline import Skyline
from jplg.models.plg.validity import Factors, InvalidPLG, Recursion, find_factors
from jplg.models.plg.views import Parameters, gammas
from jplg.models.state_space import StateSpace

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
    slack: Slack
    holds: dict[str, Array]


def read_parameters(skyline: Skyline, arguments: dict[str, ArrayInput | None]) -> Parameters:
    """Check the shapes of the constructor's arguments, and that they are finite."""
    for name in ("G", "J", "Sigma_eta", "C_eta", "mu0", "Sigma0"):
        if arguments.get(name) is None:
            raise TypeError(f"{name} is None; a PLG needs an array for it.")
    if arguments.get("L") is not None and arguments.get("Gamma") is not None:
        raise ValueError("Both L and Gamma were given; give one, since each determines the other.")
    sizes = {"n": len(skyline), "t": sky.horizon(skyline)}
    arrays = read_arrays(sizes, **{name: (value, AXES[name]) for name, value in arguments.items()})
    m = arrays["J"].shape[-2]
    sky.as_skyline(skyline, m)
    return Parameters(**{"Sigma_adj": jnp.zeros((m, m), arrays["J"].dtype)} | arrays)


def refuse_faults(holds: dict[str, Array], skyline: Skyline) -> None:
    """Raise for the first concrete condition that fails."""
    rows = {"copies": sky.copy_rows(skyline).tolist(), "first": sky.first_rows(skyline).tolist()}
    for name, message in MALFORMED.items():
        require(holds[name], message.format(**rows))
    for name, message in INVALID.items():
        require(holds[name], message, InvalidPLG)


def build(
    skyline: Skyline, arguments: dict[str, ArrayInput | None]
) -> tuple[Realisation, Slack | None, Array | None]:
    """Check and realise the constructor's arguments. The last result is `own_adjustment`."""
    given = read_parameters(skyline, arguments)
    dtype, traced = given.G.dtype, not concrete(arguments)
    eps = float(jnp.finfo(dtype).eps)
    if traced:
        realisation, slack, holds = construct(given, skyline, eps)
    else:
        # The skyline basis needs more digits than the realisation, so leave it in float64, unrounded.
        with jax.enable_x64(True):
            precise = jax.tree.map(lambda x: x.astype(float), read_parameters(skyline, arguments))
            realisation, _, holds = construct(precise, skyline, eps)
            realisation, slack = jax.tree.map(lambda x: x.astype(dtype), realisation), None
    refuse_faults(holds, skyline)
    return realisation, slack, None if arguments.get("Sigma_adj") is None else own_adjustment(given, skyline)


def own_adjustment(given: Parameters, skyline: Skyline) -> Float[Array, "... k k"] | None:
    """Sigma_adj for the skyline's own channels. It is zero if the state holds their very readings."""
    block, zero = _adjustment_inside(given, skyline)
    return None if concrete(block, zero) and zero else block


@quick_jit
def _adjustment_inside(
    given: Parameters, skyline: Skyline
) -> tuple[Float[Array, "... k k"], Bool[Array, ""]]:
    inside = sky.observed(skyline)
    block = given.Sigma_adj[..., inside[:, None], inside]
    size = jnp.sqrt(jnp.abs(diagonal(given.Sigma0)[..., sky.first_rows(skyline)]))
    return block, jnp.all(jnp.abs(block) <= 16 * jnp.finfo(block.dtype).eps * _outer(size, size))


@quick_jit
@full_precision
def construct(given: Parameters, skyline: Skyline, eps: float | Float[Array, ""]) -> Construction:
    """Realise parameters that were rounded to the relative precision `eps`."""
    recursion, state, channel = in_own_units(given, skyline)
    L = given.L if given.Gamma is None else _total_effect(given.G, given.Gamma)
    holds = _structure(recursion, skyline, eps) | {"Gamma": _causal(given, L, skyline, state, eps)}

    def one(*matrices: Array) -> tuple[Array, ...]:
        recursion = Recursion(*matrices)
        found = find_factors(lax.stop_gradient(recursion), jnp.asarray(eps))
        return *_covariances(recursion, found), found.noise_valid, found.start_valid

    *parts, holds["noise"], holds["start"] = jnp.vectorize(
        one, signature="(n,n),(m,n),(n,n),(n,n),(n,n),(m,m)->(p,p),(p,p),(n,n),(n,n),(n,n),(),()"
    )(*recursion)
    noise_root, noise_slack, initial_root, initial_slack, basis = parts
    both = jnp.concatenate([channel, state], axis=-1)
    space = StateSpace(
        A=given.G,
        H=given.J,
        initial_mean=given.mu0,
        initial=Factored(state[..., None] * initial_root, _outer(state, state) * initial_slack),
        noise=Factored(both[..., None] * noise_root, _outer(both, both) * noise_slack),
        B=L,
        D=given.D,
        state_offset=given.state_offset,
        observation_offset=given.observation_offset,
    )
    inverse = solve(basis, jnp.eye(len(skyline), dtype=basis.dtype))
    space = change_basis(space, basis / state[..., None, :], state[..., None] * inverse)
    realisation, slack, _, _ = realise(space, skyline)
    valid = jax.tree.reduce(jnp.logical_and, holds)
    return Construction(with_noise_where(realisation, valid, jnp.nan), slack, holds)


@quick_jit
def in_own_units(given: Parameters, skyline: Skyline) -> tuple[Recursion, Array, Array]:
    """The recursion with each channel in units of its own noise, and the units of state and channels."""
    channels, top = sky.channels_of(skyline), sky.top_rows(skyline)
    tops = top[np.argmax(channels[:, None] == channels[top], axis=1)]
    eta, adjusted, J = lax.stop_gradient((diagonal(given.Sigma_eta), diagonal(given.Sigma_adj), given.J))
    state = jnp.sqrt(jnp.abs(eta[..., tops]) + jnp.abs(adjusted[..., channels]))
    state = jnp.where(state > 0, state, 1)
    inside = jnp.asarray(sky.selection_matrix(skyline, J.shape[-2]), J.dtype)
    outside = jnp.sqrt(jnp.abs(adjusted)) + jnp.matvec(jnp.abs(J), state)
    channel = jnp.where(inside.any(axis=1), jnp.matvec(inside, state), outside)
    channel = jnp.where(channel > 0, channel, 1)
    recursion = Recursion(
        G=given.G * _outer(1 / state, state),
        J=given.J * _outer(1 / channel, state),
        Sigma_eta=given.Sigma_eta / _outer(state, state),
        C_eta=given.C_eta / _outer(state, state),
        Sigma0=given.Sigma0 / _outer(state, state),
        Sigma_adj=given.Sigma_adj / _outer(channel, channel),
    )
    return recursion, jnp.broadcast_to(state, (*channel.shape[:-1], len(skyline))), channel


def _covariances(recursion: Recursion, found: Factors) -> tuple[Array, ...]:
    """The root and slack of the noise and of the start, and a well-conditioned basis for the state."""
    valid = found.start_valid
    Delta, noise_root, initial_root = (jnp.where(valid, x, 0) for x in found[:3])
    basis = jnp.where(valid, found.steady.near.T, jnp.eye(len(Delta), dtype=Delta.dtype))
    noise, start = recursion.noise(Delta), symmetrize(recursion.Sigma0)
    return noise_root, change(noise), initial_root, change(start), basis


def _structure(recursion: Recursion, skyline: Skyline, eps: float | Array) -> dict[str, Array]:
    """Whether the entries that the skyline fixes have their values, and the covariances are symmetric."""
    G, J, Sigma_eta, C_eta, Sigma0, Sigma_adj = recursion
    copies = np.isin(np.arange(len(skyline)), sky.copy_rows(skyline))
    selection = sky.selection_matrix(skyline, J.shape[-2])
    fixed = (selection.sum(axis=1, keepdims=True) > 0) | (sky.leads(skyline) > 1)

    def vanishes(part: Array, whole: Array) -> Array:
        size = 1 + jnp.abs(whole).max(axis=(-2, -1), keepdims=True)
        return jnp.all(jnp.abs(part) <= jnp.sqrt(eps) * size, axis=(-2, -1))

    return {
        "G": vanishes(jnp.where(copies[:, None], G - sky.shift_matrix(skyline), 0), G),
        "J": vanishes(jnp.where(fixed, J - selection, 0), J),
        "Sigma_eta": vanishes(jnp.where(copies, Sigma_eta, Sigma_eta - Sigma_eta.mT), Sigma_eta),
        "C_eta": vanishes(jnp.where(copies, C_eta, 0), C_eta),
        "Sigma0": vanishes(Sigma0 - Sigma0.mT, Sigma0),
        "Sigma_adj": vanishes(Sigma_adj - Sigma_adj.mT, Sigma_adj),
    }


def _total_effect(G: Float[Array, "... n n"], Gamma: Float[Array, "... tau n l"]) -> Float[Array, "... n l"]:
    """L = Gamma_1 + G Gamma_2 + G^2 Gamma_3 + ..."""
    L = Gamma[..., -1, :, :]
    for i in reversed(range(Gamma.shape[-3] - 1)):
        L = Gamma[..., i, :, :] + G @ L
    return L


def _causal(
    given: Parameters, L: Array | None, skyline: Skyline, state: Array, eps: float | Array
) -> Bool[Array, "..."]:
    """Whether the Gammas, if they were given, are the ones that their own L implies."""
    if given.Gamma is None or L is None:
        return jnp.asarray(True)
    unit = state[..., None, :, None]
    size = (jnp.abs(given.Gamma) + jnp.abs(L[..., None, :, :])) / unit
    gap = jnp.abs(gammas(given.G, L, skyline) - given.Gamma) / unit
    return jnp.all(gap <= jnp.sqrt(eps) * size.max(axis=(-3, -2), keepdims=True), axis=(-3, -2, -1))


def _outer(left: Float[Array, "... a"], right: Float[Array, "... b"]) -> Float[Array, "... a b"]:
    return left[..., :, None] * right[..., None, :]
