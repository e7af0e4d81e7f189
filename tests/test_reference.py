"""Every public name is documented well enough to be used from the reference alone."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path

import pytest

import jplg

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from exported(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]


def section(value, title):
    found = re.search(rf"^{title}:\n(.*?)(?=^\S|\Z)", inspect.getdoc(value) or "", re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def unexplained(names, text):
    return [name for name in names if not re.search(rf"^    \**{name}( \(.*\))?:", text, re.MULTILINE)]


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self" and name[0] != "_"]


def untyped(function):
    """Arguments, and the result, whose annotation is absent or says nothing."""
    signature = inspect.signature(function)
    hints = {name: signature.parameters[name].annotation for name in arguments(function)}
    if not inspect.isclass(function):
        hints["return"] = signature.return_annotation
    return [name for name, hint in hints.items() if re.search(r"\bAny\b|_empty", str(hint))]


def faults_of_function(function):
    yield from (
        f"{name} is not in Args" for name in unexplained(arguments(function), section(function, "Args"))
    )
    yield from (f"{name} has no type" for name in untyped(function))
    if inspect.signature(function).return_annotation is not None and not section(function, "Returns"):
        yield "no Returns"


def faults_of_class(cls):
    """A class that users build documents its Args, and a result its Attributes."""
    explained = "\n".join(section(base, title) for base in cls.__mro__ for title in ("Args", "Attributes"))
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        yield from (f"{name} is not explained" for name in unexplained(arguments(cls), explained))
        yield from (f"{name} has no type" for name in untyped(cls))
    for name in vars(cls):
        member = getattr(cls, name)
        is_property = isinstance(member, property | functools.cached_property)
        if name[0] != "_" and is_property and not inspect.getdoc(member):
            yield f"{name} has no docstring"
        if name[0] != "_" and inspect.isroutine(member) and not is_property and not is_protocol(cls, name):
            if not inspect.getdoc(member):
                yield f"{name} has no docstring"
            yield from (f"{name}: {argument} has no type" for argument in untyped(member))


def is_protocol(cls, name):
    """Whether it is how the engine talks to a class, which the reference leaves out."""
    return any(name in vars(base) for base in cls.__mro__[1:])


PUBLIC = dict(exported(jplg))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    value, module = PUBLIC[name], name.rpartition(".")[0]
    assert f"::: {name}\n" in REFERENCE or (module != "jplg" and f"::: {module}\n" in REFERENCE)
    if not callable(value):
        return  # An alias of types.
    faults = list(faults_of_class(value) if inspect.isclass(value) else faults_of_function(value))
    is_called = not inspect.isclass(value) or section(value, "Args")
    if is_called and not re.search(r"^\s*>>> ", value.__doc__ or "", re.MULTILINE):
        faults.append("no Example")
    assert faults == []
