"""What a PLG stores: a state-space form in which every value of every array is a valid PLG.

The skyline basis is too ill-conditioned to store on slow systems, and the paper's noise parameters are valid
only inside a set with a complicated boundary. A realisation has neither fault.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jplg.core.factored import Factored
from jplg.models.plg.skyline import Skyline, observed, unobserved
from jplg.models.state_space import StateSpace

ConstantSpace = Any
"""A `StateSpace` with no `PerStep` array, which that class's own types cannot express."""

# A letter for each core axis of each array of a realisation.
AXES = {
    "A": "nn",
    "H": "kn",
    "initial_mean": "n",
    "initial_root": "na",
    "noise_root": "pb",
    "mixing": "ok",
    "extra_root": "mc",
    "B": "nl",
    "D": "ml",
    "state_offset": "n",
    "observation_offset": "m",
}


class Realisation(eqx.Module):
    """A state-space model with noise factors, shaped so that it has a PLG on a given skyline.

    With `k` channels in the skyline, and `J1` the identity on those and `mixing` on the others,

        y[t]   = J1 (H x[t] + a[t]) + extra_root e[t] + D u[t] + observation_offset
        x[t+1] = A x[t] + B u[t] + state_offset + w[t]            (a[t], w[t]) = noise_root z[t]

    where e and z are independent standard normals. `mixing` and `extra_root` are None if every channel is in
    the skyline. Roots may have any number of columns. Leading axes are batch axes, and broadcast.
    """

    A: Float[Array, "... n n"]
    H: Float[Array, "... k n"]
    initial_mean: Float[Array, "... n"]
    initial_root: Float[Array, "... n _"]
    noise_root: Float[Array, "... _ _"]
    mixing: Float[Array, "... _ k"] | None = None
    extra_root: Float[Array, "... m _"] | None = None
    B: Float[Array, "... n l"] | None = None
    D: Float[Array, "... m l"] | None = None
    state_offset: Float[Array, "... n"] | None = None
    observation_offset: Float[Array, "... m"] | None = None


class Slack(NamedTuple):
    """Zeros that carry the derivatives which a realisation cannot, such as those at a singular covariance."""

    H: Array
    initial: Array
    noise: Array


def assemble(realisation: Realisation, skyline: Skyline, slack: Slack | None = None) -> ConstantSpace:
    """The realisation as a state-space model of all the channels."""
    H, root = realisation.H, realisation.noise_root
    if realisation.mixing is not None and realisation.extra_root is not None:
        k, n = H.shape[-2:]
        spread = spreading(realisation.mixing, skyline)
        H = spread @ H
        extra = jnp.pad(
            realisation.extra_root, [(0, 0)] * (realisation.extra_root.ndim - 2) + [(0, n), (0, 0)]
        )
        root = join([join([spread @ root[..., :k, :], root[..., k:, :]], axis=-2), extra], axis=-1)
    initial, noise = Factored(realisation.initial_root), Factored(root)
    if slack is not None:
        # An optimiser may move these leaves off zero. They then stop counting, so the model stays valid.
        for_H, for_initial, for_noise = (jnp.where(part == 0, part, 0) for part in slack)
        H, initial, noise = H + for_H, Factored(initial.root, for_initial), Factored(root, for_noise)
    return StateSpace(
        A=realisation.A,
        H=H,
        initial_mean=realisation.initial_mean,
        initial=initial,
        noise=noise,
        B=realisation.B,
        D=realisation.D,
        state_offset=realisation.state_offset,
        observation_offset=realisation.observation_offset,
    )


def with_noise_where(realisation: Realisation, keep: Bool[Array, "..."], otherwise: float) -> Realisation:
    """Replace the noise of some models of a batch. NaN there marks a model as invalid."""
    root = jnp.where(keep[..., None, None], realisation.noise_root, otherwise)
    return eqx.tree_at(lambda stored: stored.noise_root, realisation, root)


def spreading(mixing: Float[Array, "*batch others k"], skyline: Skyline) -> Float[Array, "*batch m k"]:
    """J1, which gives the mean of every channel from those of the channels in the skyline."""
    others, k = mixing.shape[-2:]
    order = np.argsort(np.concatenate([observed(skyline), unobserved(skyline, others + k)]))
    return join([jnp.eye(k, dtype=mixing.dtype), mixing], axis=-2)[..., order, :]


def join(matrices: list[Array], axis: int) -> Float[Array, "..."]:
    """Concatenate matrices whose batch axes broadcast."""
    batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return jnp.concatenate([jnp.broadcast_to(m, batch + m.shape[-2:]) for m in matrices], axis=axis)


def batch_shape(realisation: Realisation) -> tuple[int, ...]:
    """The batch axes of all the arrays, broadcast."""
    arrays = {name: array for name, array in vars(realisation).items() if array is not None}
    return np.broadcast_shapes(*(array.shape[: -len(AXES[name])] for name, array in arrays.items()))
