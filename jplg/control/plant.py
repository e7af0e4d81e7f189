"""A model in the role of the plant: it is read first, and moved once the action is known."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jplg.core import random
from jplg.core.factored import Factored, factor
from jplg.core.lanes import Vector, from_lanes, matvec, to_lanes
from jplg.inference.batch import Batched, batched
from jplg.inference.problem import Window
from jplg.inference.schemes import conditional
from jplg.inference.schemes.base import not_finite
from jplg.inference.schemes.conditional import Conditional, Deviations, with_input
from jplg.inference.schemes.laws import laws_of
from jplg.models.markers import values, with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.plg.views import expand
from jplg.models.state_space import StateSpace

Drawn = tuple[Vector, Int[Array, "..."]]
"""A value in lanes, and any failure."""


class NonlinearPlant:
    """Independent runs of a model without feed-through. Each keeps one draw of an uncertain function.

    `read`, `move` and `shown` work in lanes, on one step's row of `laws` and of `draws`.

    Attributes:
        start: Each run's first state.
        laws: `Batched` arrays with a time axis.
        sources: The arrays on which the draws depend.
    """

    def __init__(self, plant: Nonlinear, key: Array, batch: tuple[int, ...], steps: int, inputs: int) -> None:
        keys = jax.random.split(key, 3)
        function_keys, self._keys = jax.vmap(jax.random.split, out_axes=1)(keys[1:])
        spread, geometry = factor(values(plant.initial_cov))[0], plant.geometry
        start = geometry.plus_last(plant.initial_mean, draw(keys[0], spread.root, batch))
        self.start, self.batch = from_lanes(geometry.wrap(to_lanes(start, 1)), 1), batch
        windows = (
            Window(steps, None, jnp.int32(0), plant.channels, advances=False),
            Window(steps, Batched(jnp.zeros((1, inputs), start.dtype), 2), jnp.int32(0), senses=False),
        )
        self.laws, self.sources = [], []
        for window, function_key in zip(windows, function_keys, strict=True):
            laws, _ = laws_of(plant, window, keys=jax.random.split(function_key, batch), draws=True)
            law, root = _with_white_noise(laws.sensor if window.senses else laws.transition)
            self.laws.append(law)
            self.sources.append(Batched(root, 3))
        self.channels, self.shown_size = self.laws[0].size, plant.dim

    def draws(self, times: Int[Array, " T"]) -> PyTree:
        roots = [source.array for source in self.sources]
        return [Batched(a, 2) for a in _noises(self._keys, roots, self.batch, times)]

    @staticmethod
    def read(laws: Any, draws: Any, x: Vector) -> Drawn:
        y, status = conditional.draw(laws[0], x[:, None], draws[0][:, None])
        return y[:, 0], status

    @staticmethod
    def move(laws: Any, draws: Any, x: Vector, u: Vector) -> Drawn:
        after, status = conditional.draw(with_input(laws[1], u), x[:, None], draws[1][:, None])
        return after[:, 0], status

    @staticmethod
    def shown(laws: Any, draws: Any, x: Vector, after: Vector) -> Vector:
        """The state that the user sees."""
        return x


def _with_white_noise(law: Conditional) -> tuple[Conditional, Array]:
    """The law, and a root that multiplies its draws. So a fixed noise is coloured outside the loop."""
    root, slack = (part.array for part in law.noise)
    if law.varying or not law.additive:
        return law, jnp.eye(root.shape[-1], dtype=root.dtype)[None]
    white = Deviations(Batched(jnp.ones((1, root.shape[-1]), root.dtype), 2))
    return dataclasses.replace(law, noise=white), Factored(root, slack, lower=True).cholesky(order=2).root


class LinearPlant:
    """The same for a linear model. A PLG shows its coming observations."""

    def __init__(self, space: StateSpace, key: Array, batch: tuple[int, ...]) -> None:
        first_key, self._key = jax.random.split(key)
        root = space.noise.cholesky().root
        self._space, self._root = space, root if space.noise_varies else with_time(root, 2)
        self.start = space.initial_mean + draw(first_key, space.initial.cholesky().root, batch)
        self.batch, self.channels = batch, space.channels
        matrices = [with_time(a, 2) for a in (space.H, space.A, space.B)]
        readout = None if space.readout is None else space.readout.matrix[..., None, :, :]
        self.laws = [batched(a, 3) for a in (*matrices, readout)]
        offsets = [with_time(a, 1) for a in (space.observation_offset, space.state_offset) if a is not None]
        self.sources = [Batched(self._root, 3), *(Batched(a, 2) for a in offsets)]
        self.shown_size = (matrices[1] if readout is None else readout).shape[-2]

    def draws(self, times: Int[Array, " T"]) -> PyTree:
        """What noise and offsets add to the readings, to the next state and to the state that is shown."""
        space, coming = self._space, None
        v, w = jnp.split(self._noise(times), [self.channels], -1)
        if (readout := space.readout) is not None:
            weights = expand(values(space.A), values(space.H), readout.skyline)[1][..., :-1, :, :]
            later = times[:, None] + 1 + jnp.arange(weights.shape[-3], dtype=times.dtype)[None]
            noise = self._noise(later.ravel()).reshape(*self.batch, *later.shape, -1)
            coming = jnp.einsum("...jik,...tjk->...ti", weights, noise) + readout.offset[..., None, :]
        v, w = v + at(space.observation_offset, times, 1), w + at(space.state_offset, times, 1)
        return [batched(a, 2) for a in (v, w, coming)]

    def _noise(self, times: Int[Array, " T"]) -> Float[Array, "... T _n"]:
        return _noises(self._key[None], [self._root], self.batch, times)[0]

    @staticmethod
    def read(laws: Any, draws: Any, x: Vector) -> Drawn:
        y = matvec(laws[0], x) + draws[0]
        return y, not_finite(y)

    @staticmethod
    def move(laws: Any, draws: Any, x: Vector, u: Vector) -> Drawn:
        after = matvec(laws[1], x) + matvec(laws[2], u) + draws[1]
        return after, not_finite(after)

    @staticmethod
    def shown(laws: Any, draws: Any, x: Vector, after: Vector) -> Vector:
        return x if laws[3] is None else matvec(laws[3], after) + draws[2]


def _noises(keys: Array, roots: list[Array], batch: tuple[int, ...], times: Array) -> list[Array]:
    """`(*batch, T, n)` for each key and root. They are drawn together, since each call is slow to compile."""
    shapes = [(*batch, root.shape[-1]) for root in roots]

    def normals(key: Array, t: Array) -> Array:
        return random.normal(jax.random.fold_in(key, t), (max(map(math.prod, shapes)),), roots[0].dtype)

    def coloured(white: Array, root: Array, shape: tuple[int, ...]) -> Array:
        white = jnp.moveaxis(white[:, : math.prod(shape)].reshape(len(times), *shape), 0, -2)
        root = root if root.shape[-3] == 1 else jnp.take(root, times, axis=-3, mode="clip")
        return (root * white[..., None, :]).sum(-1)

    white = jax.vmap(lambda key: jax.vmap(functools.partial(normals, key))(times))(keys)
    return list(map(coloured, white, roots, shapes))


def mean_reading(space: StateSpace, x: Array, t: Array) -> Float[Array, "... m"]:
    return jnp.matvec(at(space.H, t, 2), x) + at(space.observation_offset, t, 1)


def mean_move(space: StateSpace, x: Array, u: Array, t: Array) -> Float[Array, "... n"]:
    return jnp.matvec(at(space.A, t, 2), x) + jnp.matvec(at(space.B, t, 2), u) + at(space.state_offset, t, 1)


def at(field: Any, t: Int[Array, "..."], core: int) -> Any:
    """A model's array at step t, or 0 if it has none."""
    return 0 if field is None else jnp.take(with_time(field, core), t, axis=-core - 1, mode="clip")


def draw(key: Array, root: Float[Array, "... n k"], batch: tuple[int, ...]) -> Float[Array, "... n"]:
    return jnp.matvec(root, random.normal(key, (*batch, root.shape[-1]), root.dtype))
