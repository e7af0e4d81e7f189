"""Reading and checking the named arrays of a model against the sizes that they share."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jplg.core.checks import common_dtype
from jplg.core.matrices import Axes, check_shapes, read_array
from jplg.core.precision import as_parameter, keeps_digits
from jplg.core.pytrees import replaced
from jplg.models.markers import Diagonal, Diffuse, PerStep, Stationary, values


def read_fields(axes: Axes, given: Mapping[str, Any]) -> dict[str, Any]:
    """Make a model's own arrays. Scalars stand for 1 × 1 matrices; markers and `None` pass through."""
    marked = jax.tree.leaves([value for value in given.values() if isinstance(value, eqx.Module)])
    plain = [value for value in given.values() if not isinstance(value, eqx.Module)]
    dtype = common_dtype(*plain, *marked)
    beside_float32 = any(getattr(value, "dtype", None) == np.float32 for value in (*plain, *marked))

    def read(name: str, value: Any, core: int, time: int = 0) -> Any:
        if isinstance(value, PerStep):
            return replaced(value, array=read(name, value.array, core, time=1))
        if isinstance(value, Diagonal):
            return replaced(value, variances=read(name, value.variances, 1))
        if isinstance(value, Diffuse):
            return replaced(value, rest=read(name, value.rest, core))
        if value is None or isinstance(value, Stationary):
            return value
        if keeps_digits(value):
            value = as_parameter(name, value)
            with np.errstate(over="ignore"):
                has_more_digits = not beside_float32 or (value != value.astype(np.float32)).any()
            if has_more_digits:
                return value.reshape(value.shape + (1,) * core) if value.ndim == time else value
        return read_array(name, value, core, dtype, time)

    return {name: read(name, value, len(axes[name])) for name, value in given.items()}


def check_fields(axes: Axes, fields: Mapping[str, Any]) -> tuple[int, ...]:
    """Check that the shapes agree, and return the batch shape. Fields that are None are left out."""
    arrays = {name: values(field) for name, field in fields.items() if field is not None}
    for name, array in arrays.items():
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} must be an array, got {type(array).__name__}.")
    per_step = [name for name, field in fields.items() if isinstance(field, PerStep)]
    return check_shapes(axes, {name: array.shape for name, array in arrays.items()}, per_step=per_step)
