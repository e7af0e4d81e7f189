"""Reading and checking the named arrays of a model against the sizes that they share."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax

from jplg.core.checks import as_float, broadcast_batches, cast, common_dtype
from jplg.models.markers import Diffuse, PerStep, Stationary, values

Axes = Mapping[str, str]
"""For each array, a letter for each of its core axes: n states, m channels, l inputs."""

_MEANING = {"n": "states", "m": "channels", "l": "inputs"}


def read_fields(axes: Axes, given: Mapping[str, Any]) -> dict[str, Any]:
    """Make arrays of one precision. Scalars stand for 1 × 1 matrices; markers and `None` pass through."""
    marked = [value for value in given.values() if isinstance(value, eqx.Module)]
    dtype = common_dtype(
        *(v for v in given.values() if not isinstance(v, eqx.Module)), *jax.tree.leaves(marked)
    )

    def read(name: str, value: Any, time: int = 0) -> Any:
        if isinstance(value, PerStep):
            return PerStep(read(name, value.array, time=1))
        if isinstance(value, Diffuse):
            return Diffuse(value.states, read(name, value.rest))
        if value is None or isinstance(value, Stationary):
            return value
        array = cast(as_float(name, value), dtype)
        with jax.ensure_compile_time_eval():
            return array.reshape(array.shape + (1,) * len(axes[name])) if array.ndim == time else array

    return {name: read(name, value) for name, value in given.items()}


def check_fields(axes: Axes, fields: Mapping[str, Any]) -> tuple[int, ...]:
    """Check that the shapes agree, and return the batch shape. The first array with an axis sets its size."""
    sizes: dict[str, tuple[int, str]] = {}
    batches, steps = {}, {}
    for name, field in fields.items():
        if field is None:
            continue
        array, letters, time = values(field), axes[name], isinstance(field, PerStep)
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} must be an array, got {type(array).__name__}.")
        lead = array.ndim - len(letters)
        known = dict(sizes)
        core = zip(letters, array.shape[lead:], strict=False)
        if lead < time or any(size < 1 or sizes.setdefault(a, (size, name))[0] != size for a, size in core):
            wanted = ["..."] + ["T"] * time + [str(known[a][0]) if a in known else a for a in letters]
            reasons = [
                f"{known[a][1]} has {known[a][0]} {_MEANING[a]}" for a in dict.fromkeys(letters) if a in known
            ]
            hint = " A 1-D array is never a matrix." if array.ndim == 1 and len(letters) == 2 else ""
            because = f" ({' and '.join(reasons)})" if reasons else ""
            raise ValueError(
                f"{name} must have shape ({', '.join(wanted)}){because}, got {array.shape}.{hint}"
            )
        batches[name] = array.shape[: lead - time]
        if time:
            steps[name] = array.shape[lead - 1]
    if len(set(steps.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in steps.items())
        raise ValueError(f"PerStep arrays must have the same number of steps, but {found}.")
    return broadcast_batches(batches)
