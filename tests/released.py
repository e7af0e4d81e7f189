"""List an interface as text that a later version can be compared with.

At a release, record it with `python tests/released.py > tests/files/interface-VERSION.json`.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import sys
import types

PACKAGES = ["jplg", "jplg.control", "jplg.datasets", "jplg.frames", "jplg.plot"]
MODULES = ["jplg.inference.results", "jplg.learning.result", "jplg.methods.base", "jplg.models.state_space"]


def public_objects():
    """Every exported function and class, by its dotted path."""
    found = {}
    for path in PACKAGES:
        package = importlib.import_module(path)
        found |= {f"{path}.{name}": getattr(package, name) for name in package.__all__}
    return {path: value for path, value in found.items() if not isinstance(value, types.ModuleType)}


def classes_of_modules():
    return {
        f"{path}.{name}": value
        for path in MODULES
        for name, value in vars(importlib.import_module(path)).items()
        if inspect.isclass(value) and value.__module__ == path and not name.startswith("_")
    }


def arguments(function):
    """Each argument as "name", or "name=default". Those after "*" are keyword-only."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return [str(p) if p.kind != p.KEYWORD_ONLY else f"*, {p}" for p in bare.parameters.values()]


def members(cls):
    """The arguments of each public method, and None for each field, property and constant."""
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = [name for base in cls.__mro__ if base.__module__.startswith("jplg") for name in vars(base)]
    found = {}
    for name in fields + own:
        if name == "__call__" or not name.startswith("_"):
            is_method = name not in fields and inspect.isroutine(getattr(cls, name))
            found[name] = arguments(getattr(cls, name)) if is_method else None
    return found


def describe(value):
    if isinstance(value, enum.EnumType):
        return {"values": {member.name: member.value for member in value}}
    if inspect.isfunction(value) or (callable(value) and not inspect.isclass(value)):
        return {"arguments": arguments(value)}
    if not inspect.isclass(value):
        return {}
    found = {"members": members(value)}
    # A constructor that takes private fields is the library's own.
    if not any(name.removeprefix("*, ").startswith("_") for name in arguments(value.__init__)):
        found["arguments"] = list(value._fields) if issubclass(value, tuple) else arguments(value.__init__)
    return found


def write(objects):
    lines = [f" {json.dumps(path)}: {json.dumps(describe(value))}" for path, value in sorted(objects.items())]
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(public_objects() | classes_of_modules())
