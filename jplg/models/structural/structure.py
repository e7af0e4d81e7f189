"""Parts, their sums, and the models that they build."""

import abc
import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jplg._jax.placing import frozen
from jplg.core.backend import AnyArray, to_jax
from jplg.core.checks import ArrayInput, as_float, as_numpy, check_count, common_dtype, concrete
from jplg.core.precision import public_builder
from jplg.core.pytrees import replaced
from jplg.models.lds import LDS
from jplg.models.structural.blocks import Block, diagonal, model_of, side_by_side
from jplg.models.structural.parameters import Domain, Parameter, Start, Variance, variance_start
from jplg.models.structural.summary import Summary
from jplg.models.with_density import of_linear

MOST_STATES = 1000
_LEAST = 1e-15  # A dispersion of exactly zero has no density.


class Setting(NamedTuple):
    """What a part must know of the data, and of the parts beside it."""

    channels: int
    inputs: int
    pooled: bool = False  # Whether several series share the parameters.
    taken: frozenset[float] = frozenset()  # Frequencies, in cycles a step, that other parts hold.
    unobserved: bool = True  # Whether the sum has more than regressions and ARIMA.


class Structure(eqx.Module):
    """A part of a model, or a sum of parts. Pass it to `jplg.fit`, or call `model`.

    Every parameter is estimated unless it is given, and NaN in a given array marks an entry to estimate.
    With several channels, each has its own copy of every part but `Factors`.

    Example:
        >>> from jplg.structural import Season, Trend
        >>> len((Trend() + Season(12)).parts)
        2
    """

    # Its parameters are read on the host, whatever the precision of the call.
    holds_numpy: ClassVar[bool] = True
    # Equinox would wrap each method in a module, which takes longer than building a part's matrices.
    __getattribute__ = object.__getattribute__

    @property
    @abc.abstractmethod
    def parts(self) -> tuple["Part", ...]:
        """The parts as they were added."""

    def __add__(self, other: "Structure") -> "Structure":
        return Sum(self.parts + other.parts) if isinstance(other, Structure) else NotImplemented

    def __radd__(self, other: Any) -> "Structure":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For `sum`.

    @public_builder
    def model(
        self, params: Mapping[str, ArrayInput] | None = None, *, channels: int = 1, inputs: int = 0
    ) -> LDS:
        """The model with these parameters, which may be traced. Their leading axes are batch axes.

        Args:
            params: By name, as `fit` gives them, the parameters that the parts were not given.
            channels: The number of channels.
            inputs: The number of regressors.

        Returns:
            An `LDS`, which starts diffuse where the parts wander and stationary where they do not.

        Example:
            >>> from jplg.structural import Level, Noise
            >>> print((Level(variance=2.0) + Noise()).model({"noise.variance": 5.0}).R)
            [[5.]]
        """
        channels, inputs = check_count("channels", channels), check_count("inputs", inputs, minimum=0)
        return Assembly(self, Setting(channels, inputs)).model(params or {})


class Part(Structure):
    """One term of a sum. Its name is the start of its parameters' names."""

    wants_noise: ClassVar[bool] = True

    name: str | None = eqx.field(static=True, default=None, kw_only=True)

    @property
    def parts(self) -> tuple["Part", ...]:
        return (self,)

    @abc.abstractmethod
    def parameters(self, setting: Setting) -> dict[str, Parameter]: ...

    @abc.abstractmethod
    def block(self, values: dict[str, AnyArray], setting: Setting) -> Block: ...

    @abc.abstractmethod
    def starts(self, summary: Summary, setting: Setting) -> dict[str, Start]: ...

    def frequencies(self, taken: frozenset[float]) -> frozenset[float]:
        """Where its unit roots lie, in cycles a step, if other parts have those `taken`."""
        return frozenset()

    def suffix(self) -> str:
        """What tells it from another part of its kind, if anything does."""
        return ""

    def __repr__(self) -> str:
        fields = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = [(field, value) for field, value in fields if value is not field.default]
        texts = (f"{f.name}={v.tolist() if isinstance(v, np.ndarray) else v!r}" for f, v in shown)
        return f"{type(self).__name__}({', '.join(texts)})"


class Sum(Structure):
    terms: tuple[Part, ...]

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.terms

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


def read_value(name: str, value: ArrayInput | None, domain: Domain = Domain()) -> Any:  # noqa: B008
    """A given parameter as an array, checked if it is known."""
    if value is None:
        return None
    if not concrete(value):
        return as_float(name, value)
    array, (lower, upper) = frozen(as_numpy(name, value).copy()), domain.limits
    if np.isinf(array).any() or (array < lower).any() or (array > upper).any():
        raise ValueError(f"{name} must be finite, and from {lower:g} to {upper:g}; got {value}.")
    return array


def reads(name: str, domain: Domain = Domain()) -> Callable:  # noqa: B008
    """A field's converter. Equinox shows its annotation in the signature, so it cannot be a lambda."""

    def read(value: ArrayInput | None) -> Any:
        return read_value(name, value, domain)

    return read


def counts(name: str) -> Callable:
    def read(value: int) -> int:
        return check_count(name, value)

    return read


def read_flag(value: bool) -> bool:
    return bool(value)


def read_variance(value: ArrayInput | None) -> Any:
    return read_value("A variance", value, Variance())


class Noise(Part):
    """White noise on each reading. A sum has it unless it holds only ARIMA and regressions.

    Args:
        variance: A number, or `(m,)`. `Noise(0)` turns the noise off.
        name: The part's name, in place of `"noise"`.

    Example:
        >>> from jplg.structural import Level, Noise
        >>> print((Level(1.0) + Noise(0)).model().R)
        [[0.]]
    """

    variance: ArrayInput = eqx.field(default=None, converter=read_variance)

    def parameters(self, setting: Setting) -> dict[str, Parameter]:
        return {"variance": Parameter(Variance(), (setting.channels,), self.variance)}

    def block(self, values: dict[str, AnyArray], setting: Setting) -> Block:
        return Block.stateless(setting.channels, R=diagonal(values["variance"]))

    def starts(self, summary: Summary, setting: Setting) -> dict[str, Start]:
        return {"variance": variance_start(summary.deviation, 0.6, 0.3, (0.6, 0.6, 0))}


class Constant(Part):
    """A fixed mean. A sum has it unless a `Level`, a `Trend` or differencing takes its place.

    Args:
        value: A number, or `(m,)`. `Constant(0)` turns the mean off.
        name: The part's name, in place of `"constant"`.

    Example:
        >>> from jplg.structural import ARIMA, Constant
        >>> print((ARIMA((1, 0, 0), ar=0.5, variance=1) + Constant(3)).model().observation_offset)
        [3.]
    """

    value: ArrayInput = eqx.field(default=None, converter=reads("value"))

    def parameters(self, setting: Setting) -> dict[str, Parameter]:
        return {"value": Parameter(Domain(), (setting.channels,), self.value)}

    def block(self, values: dict[str, AnyArray], setting: Setting) -> Block:
        return Block.stateless(setting.channels, observation_offset=values["value"])

    def starts(self, summary: Summary, setting: Setting) -> dict[str, Start]:
        return {"value": Start([summary.intercept], 2 * summary.deviation)}

    def frequencies(self, taken: frozenset[float]) -> frozenset[float]:
        return frozenset([0.0] if self.value is None else [])


class Assembly:
    """A structure for data of a given size: its parts by name, with the noise and mean that it implies."""

    def __init__(self, structure: Structure, setting: Setting):
        if not isinstance(structure, Structure):
            hint = f" Call it: {structure.__name__}()." if isinstance(structure, type) else ""
            raise TypeError(
                f"structure must be a sum of parts from jplg.structural; got {structure!r}.{hint}"
            )
        self.structure, self.setting, parts = structure, setting, list(structure.parts)
        kinds = collections.Counter(type(part).__name__ for part in parts)
        if kinds["Regression"] > 1:
            raise ValueError("A structure takes one Regression, which serves all the columns of u.")
        if bool(kinds["Regression"]) != bool(setting.inputs):
            raise ValueError(
                "u was given, but the structure has no Regression(). Add one, or leave u out."
                if setting.inputs
                else "Regression() needs regressors: pass u, or inputs= to model()."
            )
        if not kinds["Constant"] and not any(0 in part.frequencies(frozenset()) for part in parts):
            parts.append(Constant())
        dynamic = [
            part
            for part in parts
            if type(part).__name__ not in ("Regression", "Constant", "Noise", "Readings")
        ]
        self.density = next((getattr(part, "density") for part in parts if hasattr(part, "density")), None)  # noqa: B009
        if self.density and any(type(part) is Noise and np.any(part.variance != 0) for part in parts):
            raise ValueError("density takes the place of the noise, so leave out Noise().")
        own_noise = any(part.wants_noise is False for part in dynamic if type(part).__name__ == "Factors")
        unobserved = any(part.wants_noise for part in dynamic)
        if not kinds["Noise"] and not own_noise and not self.density and (unobserved or not dynamic):
            parts.append(Noise())

        self.parts = dict(zip(_names(parts), parts, strict=True))
        self.settings = {
            name: setting._replace(taken=taken, unobserved=unobserved)
            for name, taken in _share_frequencies(self.parts).items()
        }
        self._keys = {name: part.parameters(self.settings[name]) for name, part in self.parts.items()}
        self.parameters = {f"{name}.{key}": a for name, own in self._keys.items() for key, a in own.items()}

    def blocks(self, values: Mapping[str, AnyArray]) -> dict[str, Block]:
        """Each part's block, from all the parameters in their full shapes."""
        blocks = {}
        for name, part in self.parts.items():
            own = {key: values[f"{name}.{key}"] for key in self._keys[name]}
            blocks[name] = part.block(own, self.settings[name])
        check_states(sum(len(block.diffuse) for block in blocks.values()))
        return blocks

    def fields(self, values: Mapping[str, AnyArray], dtype: Any) -> dict[str, Any]:
        return side_by_side(list(self.blocks(values).values()), dtype)

    def values(self, params: Mapping[str, ArrayInput]) -> dict[str, AnyArray]:
        """All the parameters in their full shapes, from those that a user names and those that were given."""
        known = {*self.parameters, *(f"{name}.coefficients" for name in self.parts if self.setting.inputs)}
        if unknown := [name for name in params if name not in known]:
            raise ValueError(f"params has {unknown}, but the parameters are {list(self.parameters)}.")
        values = {}
        for name, parameter in self.parameters.items():
            value = read_value(name, params.get(name, parameter.given), parameter.domain)
            if value is None or (concrete(value) and np.isnan(value).any()):
                raise ValueError(
                    f"{name} has no value. Give it to its part or in params, or estimate it with jplg.fit."
                )
            values[name] = parameter.from_public(value, name)
        return values

    def model(self, params: Mapping[str, ArrayInput]) -> Any:
        values = self.values(params)
        traced = [value for value in values.values() if isinstance(value, jax.Array)]
        dtype = common_dtype(*(traced or params.values()))
        values = {name: value.astype(dtype) for name, value in values.items()}
        return self.with_density(model_of(self.fields(values, dtype)), values)

    def with_density(self, linear: LDS, values: Mapping[str, AnyArray]) -> Any:
        """The model with its readings' density, if it has one."""
        if self.density is None:
            return linear
        own = {
            name: values[f"density.{name}"] + _LEAST * (name == "dispersion")
            for name in self.density.positive_fields
        }
        return to_jax(of_linear(linear, replaced(self.density, **own), [1] * len(own)))

    def starts(self, summary: Summary) -> dict[str, Start]:
        return {
            f"{name}.{key}": start
            for name, part in self.parts.items()
            for key, start in part.starts(summary, self.settings[name]).items()
        }


def check_states(count: int) -> None:
    if count > MOST_STATES:
        raise ValueError(
            f"This structure needs {count} states, and the limit is {MOST_STATES}. Write a long season as "
            "Season(period, harmonics=...). For separate series, pass a long table to jplg.frames.fit."
        )


def _names(parts: list[Part]) -> list[str]:
    names = [part.name or type(part).__name__.lower() for part in parts]
    for label in (lambda place: parts[place].suffix(), lambda place: str(place + 1)):
        names = [
            f"{name}_{label(place)}" if names.count(name) > 1 and label(place) else name
            for place, name in enumerate(names)
        ]
    return names


def _share_frequencies(parts: dict[str, Part]) -> dict[str, frozenset[float]]:
    """For each part, the frequencies that others hold. No data could divide a unit root between two parts."""
    owners: dict[float, str] = {}
    taken = {}

    def rank(name: str) -> tuple[bool, float]:
        """Harmonics can give way, and those of a longer period do."""
        flexible = getattr(parts[name], "harmonics", None) is not None
        return flexible, getattr(parts[name], "period") if flexible else 0  # noqa: B009

    for name in sorted(parts, key=rank):
        taken[name] = frozenset(owners)
        for frequency in sorted(parts[name].frequencies(taken[name])):
            if frequency in owners:
                what = f"a pattern of period {1 / frequency:g}" if frequency else "the level of the series"
                cure = "Drop one of them" + (", or give a season harmonics=." if frequency else ".")
                raise ValueError(f"{owners[frequency]} and {name} both model {what}. {cure}")
            owners[frequency] = name
    return taken


def harmonics_of(period: float, count: int) -> list[float]:
    """Frequencies, rounded so that those of two periods can be compared."""
    return [round(harmonic / period, 12) for harmonic in range(1, count + 1)]
