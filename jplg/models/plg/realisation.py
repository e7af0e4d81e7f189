"""What a PLG stores: a state-space form in which every value of every array is a valid PLG.

The skyline basis is too ill-conditioned to store on slow systems, and the paper's noise parameters are valid
only inside a set with a complicated boundary. A realisation has neither fault.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jplg._jax.vanishing import change
from jplg.core.backend import (
    AnyArray,
    join,
    namespace,
)
from jplg.models.plg.skyline import Skyline, observed, unobserved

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

    A: Float[AnyArray, "... n n"]
    H: Float[AnyArray, "... k n"]
    initial_mean: Float[AnyArray, "... n"]
    initial_root: Float[AnyArray, "... n _"]
    noise_root: Float[AnyArray, "... _ _"]
    mixing: Float[AnyArray, "... _ k"] | None = None
    extra_root: Float[AnyArray, "... m _"] | None = None
    B: Float[AnyArray, "... n l"] | None = None
    D: Float[AnyArray, "... m l"] | None = None
    state_offset: Float[AnyArray, "... n"] | None = None
    observation_offset: Float[AnyArray, "... m"] | None = None

    core_axes: ClassVar[dict[str, str]] = AXES


class Dense(NamedTuple):
    """A state-space model of all the channels. Its `noise` is that of the readings, then that of the state.

    Each covariance is held twice. The root is the more accurate, but at a singular covariance only the
    matrix itself has derivatives.
    """

    A: AnyArray
    H: AnyArray
    initial_mean: AnyArray
    initial_root: AnyArray
    initial_cov: AnyArray
    noise_root: AnyArray
    noise_cov: AnyArray
    B: AnyArray | None
    D: AnyArray | None
    state_offset: AnyArray | None
    observation_offset: AnyArray | None


class Tangents(NamedTuple):
    """Zeros whose derivatives are those of H and of the two covariances that a realisation cannot carry."""

    H: Array
    initial: Array
    noise: Array

    def unmoved(self) -> "Tangents":
        """An optimiser may move these leaves off zero. They then stop counting, so the model stays valid."""
        return Tangents(*(jnp.where(part == 0, part, 0) for part in self))


def unchanged_arrays(model: Any) -> dict[str, Any]:
    """The arrays that mean the same in every form of a model."""
    names = ("A", "initial_mean", "B", "D", "state_offset", "observation_offset")
    return {name: getattr(model, name) for name in names}


def assemble(realisation: Realisation, skyline: Skyline, tangents: Tangents | None = None) -> Dense:
    """The realisation as a model of all the channels."""
    H, start, noise = realisation.H, realisation.initial_root, realisation.noise_root
    if realisation.mixing is not None and (extra := realisation.extra_root) is not None:
        (k, n), spread = H.shape[-2:], spreading(realisation.mixing, skyline)
        H, extra = spread @ H, join([extra, np.zeros((n, extra.shape[-1]), H.dtype)], axis=-2)
        noise = join([join([spread @ noise[..., :k, :], noise[..., k:, :]], axis=-2), extra], axis=-1)
    initial_cov, noise_cov = start @ start.mT, noise @ noise.mT
    if tangents is not None and namespace(tangents) is jnp:
        zero = tangents.unmoved()
        H = H + zero.H
        initial_cov = initial_cov + change(zero.initial)
        noise_cov = noise_cov + change(zero.noise)
    covariances = dict(initial_root=start, initial_cov=initial_cov, noise_root=noise, noise_cov=noise_cov)
    return Dense(H=H, **covariances, **unchanged_arrays(realisation))


def with_noise_where(realisation: Realisation, keep: Bool[AnyArray, "..."], otherwise: float) -> Realisation:
    """Replace the noise of some models of a batch. NaN marks one as invalid, and infinity as too rounded."""
    root = namespace(keep).where(keep[..., None, None], realisation.noise_root, otherwise)
    return dataclasses.replace(realisation, noise_root=root)


def spreading(mixing: Float[AnyArray, "*batch others k"], skyline: Skyline) -> Float[AnyArray, "*batch m k"]:
    """J1, which gives the mean of every channel from those of the channels in the skyline."""
    others, k = mixing.shape[-2:]
    order = np.argsort(np.concatenate([observed(skyline), unobserved(skyline, others + k)]))
    return join([np.eye(k, dtype=mixing.dtype), mixing], axis=-2)[..., order, :]
