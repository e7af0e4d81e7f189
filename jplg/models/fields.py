"""Reading and checking the named arrays of a model against the sizes that they share."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax

from jplg.core.checks import cast, common_dtype
from jplg.core.matrices import Axes, check_shapes, read_array
from jplg.models.markers import Diagonal, Diffuse, PerStep, Stationary, values


def read_fields(axes: Axes, given: Mapping[str, Any]) -> dict[str, Any]:
    """Make arrays of one precision. Scalars stand for 1 × 1 matrices; markers and `None` pass through."""
    marked = [value for value in given.values() if isinstance(value, eqx.Module)]
    dtype = common_dtype(
        *(v for v in given.values() if not isinstance(v, eqx.Module)), *jax.tree.leaves(marked)
    )

    def read(name: str, value: Any, time: int = 0) -> Any:
        if isinstance(value, PerStep):
            return PerStep(read(name, value.array, time=1))
        if isinstance(value, Diagonal):
            return jax.tree.map(lambda a: cast(a, dtype), value)
        if isinstance(value, Diffuse):
            return Diffuse(value.states, read(name, value.rest))
        if value is None or isinstance(value, Stationary):
            return value
        return read_array(name, value, len(axes[name]), dtype, time)

    return {name: read(name, value) for name, value in given.items()}


def check_fields(axes: Axes, fields: Mapping[str, Any]) -> tuple[int, ...]:
    """Check that the shapes agree, and return the batch shape. Fields that are None are left out."""
    arrays = {name: values(field) for name, field in fields.items() if field is not None}
    for name, array in arrays.items():
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} must be an array, got {type(array).__name__}.")
    per_step = [name for name, field in fields.items() if isinstance(field, PerStep)]
    return check_shapes(axes, {name: array.shape for name, array in arrays.items()}, per_step=per_step)
