"""The free parameters of a structure as one vector, and the compiled functions of that vector."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg._jax.compiling import quick_jit
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import full_precision
from jplg.inference.fast import select
from jplg.learning.records import Chunk
from jplg.models.lds import LDS
from jplg.models.regression import given_inputs
from jplg.models.structural.parameters import Variance
from jplg.models.structural.sketch import Sketch
from jplg.models.structural.structure import Assembly


class Space:
    """A point is a vector of free numbers and a vector of their units, each `(..., size)`.

    Spaces of equal structures are equal, and so share their compilations.
    """

    def __init__(self, assembly: Assembly):
        self.assembly, self.given, self.places = assembly, {}, {}
        self.size = 0
        for name, parameter in assembly.parameters.items():
            given = parameter.from_public(
                np.asarray(np.nan if parameter.given is None else parameter.given), name
            )
            if given.shape != parameter.shape:
                raise ValueError(
                    f"{name} must have shape {parameter.public_shape}; got {parameter.given.shape}."
                )
            free = np.isnan(given)
            self.given[name], self.places[name] = given, self.size + np.arange(free.sum())
            self.size += int(free.sum())
        self._key = repr(assembly.structure), assembly.setting

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._key == other._key

    @property
    def variances(self) -> np.ndarray:
        """`(size,)`: which free numbers are variances."""
        kinds = [
            (isinstance(p.domain, Variance), self.places[name])
            for name, p in self.assembly.parameters.items()
        ]
        return np.array([kind for kind, places in kinds for _ in places], bool)

    def values(self, free: AnyArray, unit: AnyArray) -> dict[str, AnyArray]:
        """Every parameter in its full shape. One that is wholly given has no batch axes."""
        values = dict(self.given)
        for name, given in self.given.items():
            if len(self.places[name]):
                domain = self.assembly.parameters[name].domain
                value = domain.value(self.spread(name, free), self.spread(name, unit))
                given = given.reshape((1,) * (free.ndim - 1) + given.shape)
                values[name] = (
                    value if np.isnan(given).all() else namespace(free).where(np.isnan(given), value, given)
                )
        return values

    def spread(self, name: str, vector: AnyArray) -> AnyArray:
        """A parameter's entries of a vector, in its shape. Those that were given repeat a neighbour."""
        free, places = np.isnan(self.given[name]), self.places[name]
        own = vector[..., places[0] : places[-1] + 1]
        own = own if free.all() else own[..., np.maximum(np.cumsum(free) - 1, 0)]
        return own.reshape(vector.shape[:-1] + free.shape)

    def gather(self, values: dict[str, Any], batch: tuple[int, ...]) -> np.ndarray:
        """The free entries of the parameters, as a vector."""
        parts = [
            np.broadcast_to(values[name], batch + given.shape)[..., np.isnan(given)]
            for name, given in self.given.items()
            if len(self.places[name])
        ]
        return np.concatenate([np.zeros((*batch, 0)), *parts], -1)

    def starts(self, sketch: Sketch) -> tuple[np.ndarray, np.ndarray]:
        """Free numbers `(K, starts, size)`: the usual ones, then with one parameter changed; and units."""
        starts, batch = self.assembly.starts(sketch), (len(sketch.y),)
        names = [name for name in self.given if len(self.places[name])]

        def free(name: str, value: Any) -> np.ndarray:
            value = np.broadcast_to(np.asarray(value, float), batch + self.given[name].shape)
            return self.assembly.parameters[name].domain.free(value, starts[name].unit)

        usual = {name: free(name, starts[name].values[0]) for name in names}
        others = [usual | {name: free(name, value)} for name in names for value in starts[name].values[1:]]
        points = np.stack([self.gather(point, batch) for point in (usual, *others)], 1)
        return points, self.gather({name: starts[name].unit for name in names}, batch)

    def model(self, free: AnyArray, unit: AnyArray) -> LDS:
        return self.assembly.build(self.values(free, unit), free.dtype)


def _run(verb: str, space: Space, data: Chunk, free: Array, unit: Array, *options: bool) -> Any:
    return select.run(verb, given_inputs(space.model(free, unit), data.u), data.data(), None, None, *options)


@functools.partial(quick_jit, repeated=True)
@full_precision
def _score(space: Space, data: Chunk, free: Array, unit: Array) -> tuple[Array, Array]:
    value, back = jax.vjp(lambda free: _run("log_likelihood", space, data, free, unit), free)
    return value, back(jnp.ones_like(value))[0]


@quick_jit
@full_precision
def _inspect(space: Space, data: Chunk, free: Array, unit: Array) -> tuple[Array, Array]:
    residual = _run("filter", space, data, free, unit, False).standardized_residual
    scored = ~jnp.isnan(residual)
    return scored.sum(-2), (jnp.where(scored, residual, 0) ** 2).sum(-2)


@quick_jit
@full_precision
def _last_state(space: Space, data: Chunk, free: Array, unit: Array) -> tuple[Array, Array]:
    belief = _run("filter", space, data, free, unit, False).belief
    return belief.mean, jnp.broadcast_to(jnp.diagonal(belief.cov, axis1=-2, axis2=-1), belief.mean.shape)


def scorer(space: Space) -> Callable[..., Any]:
    """Gives each series' log-likelihood and its gradient."""
    return functools.partial(_score, space)


def inspector(space: Space) -> Callable[..., Any]:
    """Gives, for each series and channel, the readings scored and their squared residuals' sum."""
    return functools.partial(_inspect, space)


def last_state(space: Space) -> Callable[..., Any]:
    """Gives the means and the variances of the states after each series."""
    return functools.partial(_last_state, space)
