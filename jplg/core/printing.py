"""How models and results print."""

import contextlib
import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jplg.core.checks import readable
from jplg.core.status import Status

_MOST_ENTRIES = 36
"""A larger array prints as its type and shape."""

_MOST_LINES = 12


class Printable(eqx.Module):
    """A module that prints what its user can read: public fields, and private ones through their property."""

    def __repr__(self) -> str:
        lines = (
            f"{name}=" + text.replace("\n", "\n" + " " * (len(name) + 1)) for name, text in _attributes(self)
        )
        return f"{type(self).__name__}(\n  " + ",\n".join(lines).replace("\n", "\n  ") + "\n)"


def _attributes(module: Printable) -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(module):
        name, stored = field.name.lstrip("_"), getattr(module, field.name)
        if stored is None or (isinstance(stored, tuple) and not stored):
            continue
        if name == field.name:
            yield name, describe_status(stored) if name == "status" else describe(stored)
        elif isinstance(getattr(type(module), name, None), property):
            yield name, describe(_through_property(module, name) if holds_arrays(module) else stored)


def holds_arrays(tree: Any) -> bool:
    """False for a tree of something else, such as shapes, flags or an optimiser's labels."""
    return all(eqx.is_array(leaf) for leaf in jax.tree.leaves(tree))


def _through_property(module: Printable, name: str) -> Any:
    # A property may repeat its array for a whole batch, which printing must not pay for.
    if hasattr(getattr(module, f"_{name}"), "size"):
        if (stored := getattr(module, f"_{name}")).size > _MOST_ENTRIES:
            with contextlib.suppress(ValueError):  # A large ensemble has only the variances.
                return eqx.filter_eval_shape(getattr, module, name)
            return stored
        found = eqx.filter_eval_shape(getattr, module, name)
        if found.size > _MOST_ENTRIES:
            return found
    return getattr(module, name)


def _known(value: Any) -> bool:
    return eqx.is_array(value) and jnp.issubdtype(value.dtype, jnp.number) and readable(value)


def describe(value: Any) -> str:
    """A small array by its values, and any other by its type and shape."""
    if _known(value) and value.size <= _MOST_ENTRIES:
        text = np.array2string(np.asarray(value), precision=4, separator=", ")
        # A stack of scalars would take a line or two for each.
        return textwrap.fill(" ".join(text.split()), 75) if text.count("\n") > _MOST_LINES else text
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value) if dataclasses.is_dataclass(value) else eqx.tree_pformat(value)


def describe_status(status: Any) -> str:
    """The names of the failures, and for a batch their count."""
    if not _known(status):
        return describe(status)
    codes = np.asarray(status)
    failed = codes[codes != 0]
    if not failed.size or not np.isin(failed, list(Status)).all():
        return describe(status) if failed.size else "OK"
    names = ", ".join(Status(code).name for code in np.unique(failed))
    return f"{names} in {failed.size} of {codes.size}" if codes.ndim else names
