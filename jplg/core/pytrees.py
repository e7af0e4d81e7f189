"""Pytrees that are quick to make and to flatten, for calls that take microseconds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax

Class = TypeVar("Class", bound=type)
Module = TypeVar("Module")


def quick_pytree(*static: str) -> Callable[[Class], Class]:
    """Register a frozen dataclass that has some static fields. It behaves as an Equinox module does.

    JAX flattens it in C++, and makes it again with none of a frozen dataclass's checks, which take
    microseconds.
    """

    def register(cls: Any) -> Any:
        names, checked = [field.name for field in dataclasses.fields(cls)], cls.__init__

        @functools.wraps(checked)
        def __init__(self: Any, *parts: Any, **fields: Any) -> None:
            if len(fields) == len(names):
                self.__dict__.update(fields)
            else:
                checked(self, *parts, **fields)

        cls.__init__ = __init__
        jax.tree_util.register_dataclass(cls, [name for name in names if name not in static], static)
        cls.__eq__ = eqx.tree_equal
        return cls

    return register


def assembled(cls: type[Module], **fields: Any) -> Module:
    """A dataclass of these fields, with no `__init__` and no checks, which outlast a short filter."""
    module = object.__new__(cls)
    module.__dict__.update(_defaults(cls), **fields)  # type: ignore[arg-type]
    return module


@functools.cache
def _defaults(cls: Any) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(cls) if f.default is not dataclasses.MISSING}


def replaced(module: Any, **fields: Any) -> Any:
    """A copy with other fields, static ones too, which is not checked. Equinox never frees a `copy.copy`."""
    copy = object.__new__(type(module))
    copy.__dict__.update(vars(module), **fields)
    return copy
