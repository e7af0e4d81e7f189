"""One time step of a filter, in lanes: the state that it carries, and how readings change it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jplg.core import diffuse, lanes
from jplg.core.gaussian import Conditioned, Gaussian, Noise, Source, condition
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.core.status import Status, first, flag

_RESOLUTION = 16
"""An innovation whose deviation is under this many roundings of its channel's scale counts as certain."""


class State(NamedTuple):
    """What a filter carries.

    Attributes:
        x: The finite part of the belief.
        directions: Columns that span the directions of infinite variance, if any.
        scale: For each channel, the largest deviation that its innovation has had.
        status: The first failure.
    """

    x: Gaussian
    directions: Matrix | None
    scale: Vector
    status: Int[Array, "..."]


def observe(
    joint: State, noise: Noise, innovation: Vector, seen: Mask, coupled: int, source: Source | None = None
) -> tuple[State, Conditioned, Mask]:
    """Condition on readings of the first rows of `joint.x + noise`; the arguments are those of `condition`.

    Returns:
        The state of the other rows, all that conditioning found, and which readings were scored: those
        seen, less those spent on diffuse directions.
    """
    m, x, directions = len(innovation), joint.x, joint.directions
    if directions is not None:
        x, noise, innovation, seen, directions = diffuse.resolve(x, noise, innovation, seen, directions)
        directions, coupled, source = directions[m:], 0, None
    result = condition(x, noise, innovation, seen, coupled, source)
    root = result.innovation_root
    scale = jnp.maximum(joint.scale, jnp.abs(root).sum(1))
    noiseless = lanes.diagonal(noise.root[:m, :m]) == 0
    certain = seen & noiseless & (lanes.diagonal(root) <= _RESOLUTION * jnp.finfo(root.dtype).eps * scale)
    status = first(joint.status, flag(certain.any(0), Status.SINGULAR))
    return State(result.posterior, directions, scale, status), result, seen


def finite(x: Gaussian) -> Bool[Array, "..."]:
    return jnp.isfinite(x.mean).all(0) & jnp.isfinite(x.root).all((0, 1))


def keep(where: Bool[Array, "..."], new: State, old: State) -> State:
    """The new state in some lanes, and the old in the others."""
    return jax.tree.map(lambda a, b: lax.select(*jnp.broadcast_arrays(where, a, b)), new, old)
