"""The checker of the package's signatures. As in static typing, an integer passes for a float."""

import re
from pathlib import Path

from beartype import BeartypeConf, beartype

_check = beartype(conf=BeartypeConf(is_pep484_tower=True, is_random=False))
# Read as text, since the package is only half imported when its functions are decorated.
_PACKAGE = Path(__file__).parents[1] / "jplg"
_PUBLIC = {
    name
    for file in [*_PACKAGE.rglob("__init__.py"), _PACKAGE / "plot.py", _PACKAGE / "structural.py"]
    for names in re.findall(r"__all__ = \[(.*?)\]", file.read_text(), re.DOTALL)
    for name in re.findall(r"\w+", names)
}


def check(function):
    """Public functions refuse a wrong type themselves, in words that tests read, so leave that to them."""
    if function.__qualname__.partition(".")[0] in _PUBLIC:
        hints = function.__annotations__.items()
        function.__annotations__ = {name: t for name, t in hints if name == "return" or "[Array, " in str(t)}
    return _check(function)
