"""A model in the role of the plant: it is read first, and moved once the action is known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jplg.core.factored import factor
from jplg.core.geometry import Geometry
from jplg.core.lanes import from_lanes, to_lanes
from jplg.inference.schemes.system import channels
from jplg.models.functions import NonAdditive
from jplg.models.markers import values, with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.plg.views import expand
from jplg.models.state_space import StateSpace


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


def run_plant(plant: Any, key: Array, batch: tuple[int, ...]) -> Plant:
    """Start a batch of independent runs of a model without feed-through."""
    if not isinstance(plant, Nonlinear):
        return _linear_plant(plant.state_space(), key, batch)
    first_key, read_key, move_key = jax.random.split(key, 3)
    read = _noisy(plant.h, plant.R, plant.observation_angles, read_key, batch)
    move = _noisy(plant.f, plant.Q, plant.state_angles, move_key, batch)
    start = plant.initial_mean + draw(first_key, _root(values(plant.initial_cov)), batch)
    return Plant(_wrapped(start, plant.state_angles), lambda x, t: read(x, None, t), move)


def each(function: Callable, batch: tuple[int, ...]) -> Callable:
    """Apply a function of one run to every run."""
    for _ in batch:
        function = eqx.filter_vmap(function)
    return function


def _noisy(function: Any, cov: Any, angles: tuple[int, ...], key: Array, batch: tuple[int, ...]) -> Callable:
    """A sampler `(x, u, t)` for half of a nonlinear model. A run keeps one draw of an uncertain function."""
    function_key, noise_key, doubt_key = jax.random.split(key, 3)
    function = function.prepare() if hasattr(function, "prepare") else function
    drawn = (
        each(function.draw, batch)(jax.random.split(function_key, batch))
        if hasattr(function, "draw")
        else None
    )
    root = None if callable(cov) else _root(with_time(cov, 2))

    def sample(x: Array, u: Array | None, t: Array) -> Array:
        def apply(function: Any, *more: Any, axes: int = 1) -> Array:
            value = jnp.asarray(each(function, batch)(x, u, *more), x.dtype)
            return value.reshape(batch + (value.shape[len(batch) :] or (1,) * axes))

        now = _root(apply(cov, axes=2)) if root is None else jnp.take(root, t, axis=-3, mode="clip")
        noise = draw(jax.random.fold_in(noise_key, t), now, batch)
        if isinstance(function, NonAdditive):
            return _wrapped(apply(function, noise), angles)
        value = apply(function) if drawn is None else apply(lambda x, u, own: own(x, u), drawn)
        if value.shape != noise.shape:
            raise ValueError(
                f"The plant's f or h returned shape {value.shape[len(batch) :]}; "
                f"its noise covariance needs {noise.shape[-1:]}."
            )
        if drawn is None and hasattr(function, "noise_cov"):
            noise += draw(jax.random.fold_in(doubt_key, t), _root(apply(function.noise_cov, axes=2)), batch)
        return _wrapped(value + noise, angles)

    return sample


def _root(cov: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    spread, valid = factor(cov)
    return jnp.where(valid[..., None, None], spread.root, jnp.nan)


def _wrapped(x: Float[Array, "*batch n"], angles: tuple[int, ...]) -> Float[Array, "*batch n"]:
    return from_lanes(Geometry(angles).wrap(to_lanes(x, 1)), 1)


def _linear_plant(space: StateSpace, key: Array, batch: tuple[int, ...]) -> Plant:
    m, (first_key, later_key) = channels(space), jax.random.split(key)
    root = space.noise.cholesky().root
    root = root if space.noise_varies else with_time(root, 2)

    def noise(t: Array) -> Array:
        return draw(jax.random.fold_in(later_key, t), jnp.take(root, t, axis=-3, mode="clip"), batch)

    def read(x: Array, t: Array) -> Array:
        return mean_reading(space, x, t) + noise(t)[..., :m]

    def move(x: Array, u: Array, t: Array) -> Array:
        return mean_move(space, x, u, t) + noise(t)[..., m:]

    plant = Plant(space.initial_mean + draw(first_key, space.initial.cholesky().root, batch), read, move)
    if (readout := space.readout) is None:
        return plant
    weights = expand(values(space.A), values(space.H), readout.skyline)[1][..., :-1, :, :]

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


def draw(key: Array, root: Float[Array, "... n k"], batch: tuple[int, ...]) -> Float[Array, "... n"]:
    return jnp.matvec(root, jax.random.normal(key, (*batch, root.shape[-1]), root.dtype))
