"""The free parameters of a structure as one vector."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import AnyArray, namespace
from jplg.learning.scaling import whiten
from jplg.models.lds import LDS
from jplg.models.structural.blocks import model_of
from jplg.models.structural.parameters import Variance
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
            given = np.nan if parameter.given is None else parameter.given
            given = parameter.from_public(np.asarray(given), name)
            if given.shape != parameter.shape:
                raise ValueError(
                    f"{name} must have shape {parameter.public_shape}; got {parameter.given.shape}."
                )
            free = np.isnan(given)
            self.given[name], self.places[name] = given, self.size + np.arange(free.sum())
            self._sources[name] = self.size + np.maximum(np.cumsum(free) - 1, 0).reshape(free.shape)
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
                value = self.assembly.parameters[name].domain.value(
                    self.spread(name, free), self.spread(name, unit)
                )
                whole = len(self.places[name]) == given.size
                given = given.reshape((1,) * (free.ndim - 1) + given.shape)
                values[name] = value if whole else namespace(free).where(np.isnan(given), value, given)
        return values

    def spread(self, name: str, vector: AnyArray) -> AnyArray:
        """A parameter's entries of a vector, in its shape. Those that were given repeat a neighbour."""
        return vector[..., self._sources[name]]

    def gather(self, values: dict[str, Any], batch: tuple[int, ...]) -> np.ndarray:
        """The free entries of the parameters, as a vector."""
        parts = [
            np.broadcast_to(values[name], batch + given.shape)[..., np.isnan(given)]
            for name, given in self.given.items()
            if len(self.places[name])
        ]
        return np.concatenate([np.zeros((*batch, 0)), *parts], -1)

    def free(self, values: dict[str, Any], unit: np.ndarray) -> np.ndarray:
        """The free numbers of these values. Their batch axes are those of `unit`."""
        batch, parameters = unit.shape[:-1], self.assembly.parameters
        whole = {
            name: np.broadcast_to(a, batch + self.given[name].shape)
            for name, a in values.items()
            if len(self.places[name])
        }
        return self.gather(
            {name: parameters[name].domain.free(a, self.spread(name, unit)) for name, a in whole.items()},
            batch,
        )

    def starts(self, summary: Summary) -> Beginnings:
        starts, count = self.assembly.starts(summary), len(summary.y)
        starts = {name: starts[name] for name in self.given if len(self.places[name])}
        unit = self.gather({name: start.unit for name, start in starts.items()}, (count,))

        def points(changes: dict[str, dict[int, Any]]) -> np.ndarray:
            """For each parameter, the points at which it leaves its usual value."""
            size = max((k + 1 for own in changes.values() for k in own), default=0)
            values = {name: np.empty((size, count, *self.given[name].shape)) for name in starts}
            for name, rows in values.items():
                rows[...] = starts[name].values[0]
                for k, value in changes[name].items():
                    rows[k] = value
            return self.free(values, np.broadcast_to(unit, (size, *unit.shape))).swapaxes(0, 1)

        places = itertools.count(1)
        singly = points(
            {
                name: {0: a.values[0]} | {next(places): value for value in a.values[1:]}
                for name, a in starts.items()
            }
        )
        corners, scattered = (
            points({name: dict(enumerate(getattr(a, kind))) for name, a in starts.items()})
            for kind in ("corners", "scattered")
        )
        return Beginnings(singly[:, 0] if starts else unit, corners, singly[:, 1:], scattered, unit)

    def basis(self, summary: Summary) -> np.ndarray:
        """`(K, size, size)`: steps that move a regression along whitened inputs, and about their mean.

        So neither the origin nor the scale of a regressor changes the search.
        """
        basis, parts = np.tile(np.eye(self.size), (len(summary.y), 1, 1)), self.assembly.parts
        names = {type(part): name for name, part in parts.items()}
        slopes, level = f"{names.get(Regression)}.coefficients", f"{names.get(Constant)}.value"
        if summary.u is None or slopes not in self.given:
            return basis
        wanders = any(
            0 in part.frequencies(frozenset()) for part in parts.values() if type(part) is not Constant
        )
        for channel, free in enumerate(np.isnan(self.given[slopes])):
            own = self.spread(slopes, np.arange(self.size))[channel, free] if free.any() else []
            centred = level in self.given and np.isnan(self.given[level][channel])
            for matrix, u, deviation in (
                zip(basis, summary.u, summary.deviation[:, channel], strict=True) if len(own) else ()
            ):
                # Taking out the mean first keeps the digits of a regressor that is far from zero.
                mean = u[:, free].mean(0) * centred
                table = np.diff(u[:, free], axis=0, prepend=u[:1, free]) if wanders else u[:, free] - mean
                matrix[np.ix_(own, own)] = steps = deviation * whiten(table.T @ table / len(table))[1].T
                if centred:
                    matrix[self.spread(level, np.arange(self.size))[channel], own] = (
                        -mean @ steps / (2 * deviation)
                    )
        return basis

    @functools.cached_property
    def example(self) -> LDS:
        """The linear model at an ordinary point."""
        return self.linear(np.ones(self.size), np.ones(self.size))

    @functools.cached_property
    def stationary(self) -> np.ndarray:
        """The states that start from their stationary covariance."""
        return self.example._finite_start[0]

    def fields(self, free: AnyArray, unit: AnyArray) -> dict[str, Any]:
        """Those of the linear model. Only the arrays that depend on the point have its batch axes."""
        values = self.values(free, unit)
        return self.assembly.fields({name: a.astype(free.dtype) for name, a in values.items()}, free.dtype)

    def linear(self, free: AnyArray, unit: AnyArray) -> LDS:
        return model_of(self.fields(free, unit), checked=False)

    def model(self, free: AnyArray, unit: AnyArray) -> Any:
        return self.assembly.with_density(self.linear(free, unit), self.values(free, unit))
