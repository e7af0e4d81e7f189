"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f'jplg.{extra} needs {package}. Install it with: pip install "jplg[{extra}]"'
        ) from error
