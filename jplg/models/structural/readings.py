"""A ready-made density as a part of a structure, so that its own parameters are estimated with the rest."""

import equinox as eqx

from jplg.core.backend import AnyArray
from jplg.models.densities import Density
from jplg.models.structural.blocks import Block
from jplg.models.structural.parameters import Parameter, Period, Start, Variance
from jplg.models.structural.structure import Part, Setting
from jplg.models.structural.summary import Summary

# A Student t's likelihood is nearly quadratic in the reciprocal of its degrees of freedom.
_DOMAINS = {"dispersion": Variance(), "scale": Variance(), "df": Period(1, 1000)}


class Readings(Part):
    """What `fit(density=)` adds to a structure. It takes the place of `Noise`."""

    density: Density
    name: str | None = eqx.field(static=True, default="density", kw_only=True)

    def parameters(self, setting: Setting) -> dict[str, Parameter]:
        given = {name: getattr(self.density, name) for name in self.density.positive_fields}
        return {
            name: Parameter(_DOMAINS[name] if value is None else Variance(), (setting.channels,), value)
            for name, value in given.items()
        }

    def block(self, values: dict[str, AnyArray], setting: Setting) -> Block:
        return Block.stateless(setting.channels)

    def starts(self, summary: Summary, setting: Setting) -> dict[str, Start]:
        scale = summary.deviation / 2
        return {"dispersion": Start([0.1], 0.2), "scale": Start([scale], scale**0.5), "df": Start([5.0])}

    def __repr__(self) -> str:
        given = (f"{name}={getattr(self.density, name)}" for name in self.density.positive_fields)
        return (
            f"{type(self.density).__name__}({', '.join(text for text in given if not text.endswith('None'))})"
        )
