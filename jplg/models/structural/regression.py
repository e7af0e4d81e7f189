"""Regression on the inputs."""

import equinox as eqx
import numpy as np

from jplg.core.backend import AnyArray
from jplg.core.checks import ArrayInput
from jplg.models.structural.blocks import Block, diagonal
from jplg.models.structural.parameters import Domain, Parameter, Start, Variance, variance_start
from jplg.models.structural.structure import Part, Setting, read_flag, read_variance, reads
from jplg.models.structural.summary import Summary


class Regression(Part):
    """The effect of the inputs: `coefficients @ u[t]`.

    Args:
        drift: Whether the coefficients are random walks.
        variance: That of their steps: a number, `(l,)` or `(m, l)`. With `[nan, 0]` only the first drifts.
        coefficients: Known values, `(l,)` or `(m, l)`, with NaN for those to estimate.
        diffuse: Whether fixed coefficients are states with a diffuse start, so that bands allow for their
            uncertainty, or parameters of the likelihood, in `D`. By default they are states beside a level,
            trend, season or cycle of one series, and parameters otherwise, as with ARIMA errors.
        name: The part's name, in place of `"regression"`.

    Example:
        >>> from jplg.structural import Regression
        >>> result = jplg.fit([1.1, 2.9, 4.9, 7.1, 9.0], [0, 1, 2, 3, 4], structure=Regression())
        >>> print(result.params["regression.coefficients"].round(2))
        [2.]
    """

    drift: bool = eqx.field(static=True, default=False, converter=read_flag)
    variance: ArrayInput = eqx.field(default=None, converter=read_variance, kw_only=True)
    coefficients: ArrayInput = eqx.field(default=None, converter=reads("coefficients"), kw_only=True)
    diffuse: bool | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        if (self._drifts() or self.diffuse) and (self.coefficients is not None or self.diffuse is False):
            raise ValueError(
                "Coefficients that drift, or are diffuse, are states: they cannot also be given."
            )

    def parameters(self, setting: Setting) -> dict[str, Parameter]:
        shape = (setting.channels, setting.inputs)
        if self._drifts():
            return {"variance": Parameter(Variance(), shape, self.variance)}
        if self.diffuse is None:
            in_state = self.coefficients is None and setting.unobserved and not setting.pooled
        else:
            in_state = self.diffuse
        return {} if in_state else {"coefficients": Parameter(Domain(), shape, self.coefficients)}

    def block(self, values: dict[str, AnyArray], setting: Setting) -> Block:
        m, l = setting.channels, setting.inputs
        if "coefficients" in values:
            return Block.stateless(m, D=values["coefficients"])
        Q = diagonal(values["variance"]) if "variance" in values else np.zeros((l, l))
        return Block.channelwise(
            m, np.eye(l), np.zeros(l), Q, True, coefficients=np.arange(m * l).reshape(m, l)
        )

    def starts(self, summary: Summary, setting: Setting) -> dict[str, Start]:
        coefficients = summary.regression
        assert summary.u is not None
        sizes = np.sqrt([(record**2).mean(0) for record in summary.u])[:, None]
        deviation = summary.deviation[..., None]
        return {
            "coefficients": Start([coefficients]),
            "variance": variance_start(deviation / np.where(sizes > 0, sizes, 1), 0.1, 0.02),
        }

    def _drifts(self) -> bool:
        return self.drift or self.variance is not None
