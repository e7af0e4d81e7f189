"""The result of fitting a structure."""

import collections
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jplg.core.checks import concrete
from jplg.learning.entries import Entries, lines_with_errors
from jplg.learning.result import Refined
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
        given = self._space.given
        tree = collections.OrderedDict((name, tree[name]) for name in given | tree)
        free = [tuple(np.isnan(given[name]).ravel().tolist()) if name in given else True for name in tree]
        return Entries(tree, np.ndim(self.steps), free).by_name(tree)

    def __repr__(self) -> str:
        if not (eqx.is_array(self.steps) and concrete(self.log_likelihood)):
            return eqx.tree_pformat(self)
        return f"{self.structure!r}\n{super().__repr__()}"

    def _estimate_lines(self) -> list[str]:
        estimates = self.estimates()
        return lines_with_errors(list(estimates), estimates.values(), self._entries(self.errors).values())
