"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"jplg.{extra} needs {how_to_install(module.partition('.')[0], extra)}") from error


def how_to_install(package: str, extra: str) -> str:
    return (
        f'{package}, from the extra jplg[{extra}]. Run pip install ".[{extra}]" in a clone of jplg, '
        f"or pip install {package}."
    )
