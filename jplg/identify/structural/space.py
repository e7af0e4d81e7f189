"""The free parameters of a structure as one vector."""

from typing import Any, NamedTuple

import numpy as np

from jplg.core.backend import AnyArray, namespace
from jplg.learning.scaling import whiten
from jplg.models.lds import AXES, LDS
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
        self.size = 0
        for name, parameter in assembly.parameters.items():
            given = np.nan if parameter.given is None else parameter.given
            given = parameter.from_public(np.asarray(given), name)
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

        def points(changes: list[dict[str, Any]]) -> np.ndarray:
            values = {name: np.empty((len(changes), count, *self.given[name].shape)) for name in starts}
            for name, rows in values.items():
                for row, some in zip(rows, changes, strict=True):
                    row[...] = some.get(name, starts[name].values[0])
            return self.free(values, np.broadcast_to(unit, (len(changes), *unit.shape))).swapaxes(0, 1)

        def together(kind: str) -> np.ndarray:
            own = {name: getattr(start, kind) for name, start in starts.items() if len(getattr(start, kind))}
            return points(
                [
                    {name: a[k % len(a)] for name, a in own.items()}
                    for k in range(max(map(len, own.values()), default=0))
                ]
            )

        others = points([{name: value} for name, start in starts.items() for value in start.values[1:]])
        return Beginnings(points([{}])[:, 0], together("corners"), others, together("scattered"), unit)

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

    def example(self) -> LDS:
        """The linear model at an ordinary point."""
        return self.linear(np.ones(self.size), np.ones(self.size))

    def fields(self, free: AnyArray, unit: AnyArray) -> dict[str, Any]:
        """Those of the linear model. Only the arrays that depend on the point have its batch axes."""
        values = self.values(free, unit)
        return self.assembly.fields({name: a.astype(free.dtype) for name, a in values.items()}, free.dtype)

    def linear(self, free: AnyArray, unit: AnyArray) -> LDS:
        return self.of_fields(self.fields(free, unit))

    def model(self, free: AnyArray, unit: AnyArray) -> Any:
        return self.assembly.with_density(self.linear(free, unit), self.values(free, unit))

    def of_fields(self, fields: dict[str, Any]) -> LDS:
        """Unchecked. A model that overflows starts from NaN, so that the filter fails."""
        moving = {
            name: a for name, a in fields.items() if isinstance(a, np.ndarray) and a.ndim > len(AXES[name])
        }
        if not all(np.isfinite(array).all() for array in moving.values()):
            sound = np.all([np.isfinite(a).all(tuple(range(-len(AXES[k]), 0))) for k, a in moving.items()], 0)
            fields = fields | {name: np.where(np.isfinite(array), array, 0) for name, array in moving.items()}
            fields["initial_mean"] = np.where(sound[..., None], fields["initial_mean"], np.nan)
        return model_of(fields, checked=False)
