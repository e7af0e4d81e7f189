"""The user's say in which path runs."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

from jplg._native import library
from jplg.core.native import choice

Choice = Literal["auto", "scan", "accelerator", "native"]


def using(path: Choice) -> AbstractContextManager[None]:
    """Force a path within a `with` block. All paths give the same answers, so nobody has to.

    Args:
        path: "scan" for the pure JAX scan that defines the answers; "accelerator" for what a GPU or TPU
            would run, on any platform; "native" for the CPU kernel, and an error if that was not built; or
            "auto" for the library's choice. What a path does not serve runs on the scan.

    Returns:
        A context manager.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0.1, R=1, initial_mean=0, initial_cov=1)
        >>> with jplg.using("scan"):
        ...     print(f"{jplg.log_likelihood(level, [4.0, 6.0]):.3f}")
        -11.419
    """
    if path not in get_args(Choice):
        raise ValueError(f"path must be one of {', '.join(map(repr, get_args(Choice)))}; got {path!r}.")
    if path == "native" and library.load() is None:
        raise RuntimeError("The native kernel was not built. Install jplg again, with GCC or Clang at hand.")
    return choice(path)


def chosen() -> Choice:
    return choice.value
