"""The free parameters of a structure as one vector."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import AnyArray, namespace
from jplg.learning.scaling import whiten
from jplg.models.lds import LDS
from jplg.models.structural.blocks import model_of
from jplg.models.structural.parameters import Start, Variance
from jplg.models.structural.regression import Regression
from jplg.models.structural.structure import Assembly, Constant
from jplg.models.structural.summary import Summary


class Beginnings(NamedTuple):
    """Free numbers from which to search, and their units. Each array has K first."""

    usual: np.ndarray
    corners: np.ndarray  # `(K, 3, size)`, or none if there are no variances to share out the noise.
    others: np.ndarray  # `(K, count, size)`: the usual start with one parameter changed.
    scattered: np.ndarray  # Likewise, with all those changed whose likelihood has many maxima.
    unit: np.ndarray


class Space:
    """A point is a vector of free numbers and a vector of their units, both `(..., size)`.

    Spaces of equal structures are equal, and so share their compilations.
    """

    def __init__(self, assembly: Assembly):
        self.assembly, self.given, self.places = assembly, {}, {}
        self.size, self._sources = 0, {}
        for name, parameter in assembly.parameters.items():
            given = np.asarray(np.nan if parameter.given is None else parameter.given)
            if (given := parameter.from_public(given, name)).shape != parameter.shape:
                wanted = parameter.public_shape
                raise ValueError(f"{name} must have shape {wanted}; got {parameter.given.shape}.")
            free = np.isnan(given)
            self.given[name], self.places[name] = given, self.size + np.arange(free.sum())
            self._sources[name] = self.size + np.maximum(np.cumsum(free) - 1, 0).reshape(free.shape)
            self.size += int(free.sum())
        self.shapes = {name: given.shape for name, given in self.given.items()}
        self.estimated = [name for name, places in self.places.items() if len(places)]
        domains = (a.domain for name, a in assembly.parameters.items() for _ in self.places[name])
        self.variances = np.array([isinstance(domain, Variance) for domain in domains], bool)
        self._key = repr(assembly.structure), assembly.setting

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._key == other._key

    def values(self, free: AnyArray, unit: AnyArray) -> dict[str, AnyArray]:
        """Every parameter in its full shape. One that is wholly given has no batch axes."""
        values = dict(self.given)
        for name in self.estimated:
            domain = self.assembly.parameters[name].domain
            values[name] = domain.value(self.spread(name, free), self.spread(name, unit))
            if len(self.places[name]) < self.given[name].size:
                given = self.given[name][(None,) * (free.ndim - 1)]
                values[name] = namespace(free).where(np.isnan(given), values[name], given)
        return values

    def spread(self, name: str, vector: AnyArray) -> AnyArray:
        """A parameter's entries of a vector, in its shape. Those that were given repeat a neighbour."""
        return vector.take(self._sources[name], -1, mode="clip")

    def gather(self, values: dict[str, Any], batch: tuple[int, ...]) -> np.ndarray:
        """The free entries of the parameters, as a vector."""
        whole = {name: np.broadcast_to(values[name], batch + self.shapes[name]) for name in self.estimated}
        parts = (array[..., np.isnan(self.given[name])] for name, array in whole.items())
        return np.concatenate([np.zeros((*batch, 0)), *parts], -1)

    def free(self, values: dict[str, Any], unit: np.ndarray) -> np.ndarray:
        """The free numbers of these values. Their batch axes are those of `unit`."""
        batch, found = unit.shape[:-1], {}
        for name in self.estimated:
            value = np.broadcast_to(values[name], batch + self.shapes[name])
            found[name] = self.assembly.parameters[name].domain.free(value, self.spread(name, unit))
        return self.gather(found, batch)

    def starts(self, summary: Summary) -> Beginnings:
        starts, count = self.assembly.starts(summary), len(summary.y)
        starts = {name: starts[name] for name in self.estimated}
        unit = self.gather({name: start.unit for name, start in starts.items()}, (count,))

        def points(changes: Callable[[Start], Iterable[tuple[int, Any]]]) -> np.ndarray:
            """`changes` numbers the points at which a parameter leaves its usual value."""
            own = {name: dict(changes(start)) for name, start in starts.items()}
            size = max((k + 1 for values in own.values() for k in values), default=0)
            values = {name: np.empty((size, count, *self.shapes[name])) for name in starts}
            for name, rows in values.items():
                rows[...] = starts[name].values[0]
                for k, value in own[name].items():
                    rows[k] = value
            return self.free(values, np.broadcast_to(unit, (size, *unit.shape))).swapaxes(0, 1)

        usual, places = self.free({name: a.values[0] for name, a in starts.items()}, unit), itertools.count()
        others = points(lambda start: ((next(places), value) for value in start.values[1:]))
        corners, scattered = points(lambda a: enumerate(a.corners)), points(lambda a: enumerate(a.scattered))
        return Beginnings(usual, corners, others, scattered, unit)

    def basis(self, summary: Summary) -> np.ndarray:
        """`(K, size, size)`: steps that move a regression along whitened inputs, and about their mean.

        So neither the origin nor the scale of a regressor changes the search.
        """
        basis, parts = np.tile(np.eye(self.size), (len(summary.y), 1, 1)), self.assembly.parts
        names = {type(part): name for name, part in parts.items()}
        slopes, level = f"{names.get(Regression)}.coefficients", f"{names.get(Constant)}.value"
        if summary.u is None or slopes not in self.given:
            return basis
        wanders = any(0 in a.frequencies(frozenset()) for a in parts.values() if type(a) is not Constant)
        for channel in np.flatnonzero(np.isnan(self.given[slopes]).any(1)):
            own = self._sources[slopes][channel, free := np.isnan(self.given[slopes][channel])]
            centred = level in self.given and np.isnan(self.given[level][channel])
            for matrix, u, deviation in zip(basis, summary.u, summary.deviation[:, channel], strict=True):
                # Taking out the mean first keeps the digits of a regressor that is far from zero.
                mean = u[:, free].mean(0) * centred
                table = np.diff(u[:, free], axis=0, prepend=u[:1, free]) if wanders else u[:, free] - mean
                matrix[np.ix_(own, own)] = steps = deviation * whiten(table.T @ table / len(table))[1].T
                if centred:
                    matrix[self._sources[level][channel], own] = -mean @ steps / (2 * deviation)
        return basis

    @functools.cached_property
    def example(self) -> LDS:
        """The linear model at an ordinary point."""
        return self.linear(np.ones(self.size), np.ones(self.size))

    @functools.cached_property
    def stationary(self) -> tuple[Any, ...]:
        """The index of the states that start from their stationary covariance, in a matrix; if any do."""
        if not len(states := self.example._finite_start[0]):
            return ()
        together = slice(states[0], states[-1] + 1)  # A slice is far quicker than an array.
        return (..., together, together) if np.ptp(states) < len(states) else (..., states[:, None], states)

    def fields(self, free: AnyArray, unit: AnyArray) -> dict[str, Any]:
        """Those of the linear model. Only the arrays that depend on the point have its batch axes."""
        values = self.values(free, unit)
        return self.assembly.fields({name: a.astype(free.dtype) for name, a in values.items()}, free.dtype)

    def linear(self, free: AnyArray, unit: AnyArray) -> LDS:
        return model_of(self.fields(free, unit), checked=False)

    def model(self, free: AnyArray, unit: AnyArray) -> Any:
        return self.assembly.with_density(self.linear(free, unit), self.values(free, unit))
