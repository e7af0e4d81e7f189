"""Whatever a release offered must stay. Additions are allowed wherever they change no existing call."""

import json
import pkgutil
from pathlib import Path

import pytest
from released import arguments, describe

RELEASED = {
    f"{file.stem.removeprefix('interface-')}:{path}": record
    for file in sorted(Path(__file__).parent.glob("files/interface-*.json"))
    for path, record in json.loads(file.read_text()).items()
}


def breaks(old, new):
    """The reasons for which a call with the old arguments might fail, or mean something else."""
    name_of = lambda argument: argument.removeprefix("*, ").partition("=")[0]  # noqa: E731
    now, reasons = {name_of(argument): argument for argument in new}, []
    for place, argument in enumerate(old):
        name = name_of(argument)
        if name not in now:
            reasons.append(f"{name} is gone")
        elif "=" in argument and argument.partition("=")[2] != now[name].partition("=")[2]:
            reasons.append(f"{name} has another default")
        elif not argument.startswith("*") and (now[name].startswith("*") or new.index(now[name]) != place):
            reasons.append(f"{name} has moved")
    added = set(now) - set(map(name_of, old))
    return reasons + [f"{name} is required" for name in added if "=" not in now[name] and name[0] != "*"]


@pytest.mark.parametrize("key", RELEASED)
def test_a_released_name_keeps_its_interface(key):
    old, new = RELEASED[key], describe(pkgutil.resolve_name(key.partition(":")[2]))
    assert old.get("values", {}).items() <= new.get("values", {}).items()
    if "arguments" in old:
        assert breaks(old["arguments"], new["arguments"]) == []
    for name, method in old.get("members", {}).items():
        assert name in new["members"]
        if method is not None:
            assert breaks(method, new["members"][name]) == [], name


@pytest.mark.parametrize(
    ("changed", "reasons"),
    [
        (lambda a, b=1, extra=0, *, c=None, more=0: None, []),
        (lambda a=0, b=1, c=None: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b=2, *, c=None: None, ["b has another default"]),
        (lambda a, extra=0, b=1, *, c=None: None, ["b has moved"]),
        (lambda a, *, b=1, c=None: None, ["b has moved"]),
        (lambda a, b=1, *, c=None, more: None, ["more is required"]),
    ],
)
def test_the_comparison_allows_additions_only(changed, reasons):
    assert breaks(arguments(lambda a, b=1, *, c=None: None), arguments(changed)) == reasons
