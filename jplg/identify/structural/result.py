"""The result of fitting a structure."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jplg.core.checks import concrete
from jplg.learning.result import Refined, entry_name
from jplg.learning.uncertainty import describe_error
from jplg.models.structural.structure import Structure


class StructuralFit(Refined):
    """The result of `fit(structure=)`: that of `refine`, with named estimates. It prints as a table.

    Attributes:
        params: Every parameter by name, the given ones too, and a regression's coefficients after the last
            step. With several channels, each has a leading axis for them.
        errors: Their standard errors, from the observed information. They are 0 for what was given, NaN for
            an estimate on its bound, and infinite for one that the data do not determine.

    Example:
        >>> nile = jplg.datasets.nile().y
        >>> result = jplg.fit(nile, structure=jplg.structural.Level())
        >>> sorted(result.errors)
        ['level.variance', 'noise.variance']
    """

    errors: dict[str, Array] = eqx.field(default_factory=dict)
    _space: Any = eqx.field(static=True, default=None)

    @property
    def structure(self) -> Structure:
        """The structure that was fitted."""
        return self._space.assembly.structure

    def estimates(self) -> dict[str, np.ndarray]:
        """Each estimated number by name, with the batch axes."""
        return self._entries(self.params)

    def table(self) -> dict[str, np.ndarray]:
        """Columns with an entry for each series: those of `Refined.table`, and the standard errors."""
        return super().table() | {f"{name}_std": error for name, error in self._entries(self.errors).items()}

    def _entries(self, tree: dict[str, Array]) -> dict[str, np.ndarray]:
        batch, given, entries = np.ndim(self.steps), self._space.given, {}
        for name in [*given, *(name for name in tree if name not in given)]:
            array = np.asarray(tree[name])
            core = array.shape[batch:]
            for index in np.argwhere(np.isnan(given[name]).reshape(core) if name in given else np.ones(core)):
                entries[entry_name(name, index, core)] = array[(..., *index)]
        return entries

    def __repr__(self) -> str:
        if not (eqx.is_array(self.steps) and concrete(self.log_likelihood)):
            return eqx.tree_pformat(self)
        return f"{self.structure!r}\n{super().__repr__()}"

    def _estimate_lines(self) -> list[str]:
        if not (estimates := self.estimates()):
            return []
        width, errors = max(map(len, estimates)), self._entries(self.errors)
        lines = [f"{'':{width}} {'estimate':>12} {'std. error':>14}"]
        for name, value in estimates.items():
            lines.append(f"{name:{width}} {value:12.6g} {describe_error(errors[name]):>14}")
        return lines
