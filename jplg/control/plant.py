"""A model in the role of the plant: it is read first, and moved once the action is known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jplg.core.factored import Factored
from jplg.inference.linear.system import channels
from jplg.models.markers import with_time
from jplg.models.state_space import StateSpace
from jplg.models.views import expand


class Plant(NamedTuple):
    """A batch of running systems, with their random draws fixed.

    Attributes:
        start: The first state.
        read: `(x, t) -> y`.
        move: `(x, u, t) -> next x`.
        shown: `(x, next x, t) -> the state that the user sees`, which for a PLG is not x.
    """

    start: Array
    read: Callable[[Array, Array], Array]
    move: Callable[[Array, Array, Array], Array]
    shown: Callable[[Array, Array, Array], Array] = lambda x, after, t: x


def linear_plant(space: StateSpace, key: PRNGKeyArray, batch: tuple[int, ...]) -> Plant:
    """An LDS or a PLG without feed-through."""
    m, (first_key, later_key) = channels(space), jax.random.split(key)
    root = space.noise.cholesky().root
    root = root if space.noise_varies else with_time(root, 2)

    def noise(t: Array) -> Array:
        return draw(jax.random.fold_in(later_key, t), jnp.take(root, t, axis=-3, mode="clip"), batch)

    def read(x: Array, t: Array) -> Array:
        return mean_reading(space, x, t) + noise(t)[..., :m]

    def move(x: Array, u: Array, t: Array) -> Array:
        return mean_move(space, x, u, t) + noise(t)[..., m:]

    plant = Plant(first_state(space.initial_mean, space.initial, first_key, batch), read, move)
    if (readout := space.readout) is None:
        return plant
    weights = expand(space, readout.skyline)[1][..., :-1, :, :]

    def coming_observations(x: Array, after: Array, t: Array) -> Array:
        coming = jax.vmap(noise, out_axes=-2)(t + 1 + jnp.arange(weights.shape[-3], dtype=t.dtype))
        return readout.mean_of(after) + jnp.matvec(weights, coming).sum(axis=-2)

    return plant._replace(shown=coming_observations)


def mean_reading(space: StateSpace, x: Array, t: Array) -> Float[Array, "... m"]:
    return jnp.matvec(at(space.H, t, 2), x) + at(space.observation_offset, t, 1)


def mean_move(space: StateSpace, x: Array, u: Array, t: Array) -> Float[Array, "... n"]:
    return jnp.matvec(at(space.A, t, 2), x) + jnp.matvec(at(space.B, t, 2), u) + at(space.state_offset, t, 1)


def at(field: Any, t: Int[Array, ""], core: int) -> Any:
    """A model's array at step t, or 0 if it has none."""
    return 0 if field is None else jnp.take(with_time(field, core), t, axis=-core - 1, mode="clip")


def first_state(mean: Array, spread: Factored, key: PRNGKeyArray, batch: tuple[int, ...]) -> Array:
    return mean + draw(key, spread.cholesky().root, batch)


def draw(key: PRNGKeyArray, root: Float[Array, "... n k"], batch: tuple[int, ...]) -> Float[Array, "... n"]:
    return jnp.matvec(root, jax.random.normal(key, (*batch, root.shape[-1]), root.dtype))
