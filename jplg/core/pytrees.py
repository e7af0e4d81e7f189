"""Pytrees that are quick to make and to flatten, for calls that take microseconds."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax

Class = TypeVar("Class", bound=type)
Module = TypeVar("Module", bound=eqx.Module)


def quick_pytree(*static: str) -> Callable[[Class], Class]:
    """Register a frozen dataclass that has some static fields.

    It behaves as an Equinox module does, which takes longer to flatten than a small filter takes to step.
    """

    def register(cls: Any) -> Any:
        names = [field.name for field in dataclasses.fields(cls) if field.name not in static]
        children, keys = operator.attrgetter(*names), [jax.tree_util.GetAttrKey(name) for name in names]
        settings = operator.attrgetter(*static)

        def unflatten(setting: Any, parts: Any) -> Any:
            node = object.__new__(cls)
            node.__dict__.update(zip(names, parts, strict=True))
            node.__dict__.update(zip(static, setting if len(static) > 1 else (setting,), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda node: (list(zip(keys, children(node), strict=True)), settings(node)),
            unflatten,
            lambda node: (children(node), settings(node)),
        )
        cls.__eq__ = eqx.tree_equal
        return cls

    return register


def assembled(cls: type[Module], **fields: Any) -> Module:
    """A module of these fields, with no `__init__` and no checks, which take longer than a short filter."""
    module = object.__new__(cls)
    module.__dict__.update(_defaults(cls), **fields)
    return module


@functools.cache
def _defaults(cls: Any) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(cls) if f.default is not dataclasses.MISSING}


def replaced(module: Any, **fields: Any) -> Any:
    """A copy with other fields, static ones too, which is not checked. Equinox never frees a `copy.copy`."""
    copy = object.__new__(type(module))
    copy.__dict__.update(vars(module), **fields)
    return copy
