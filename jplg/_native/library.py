"""Loading the kernel, and calling it: directly on NumPy arrays, or from a program that XLA compiles."""

import array
import ctypes
import functools
import importlib.util
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

VERSION = 11
"""That of the interface, which native/call.h states."""

VERBS = ("log_likelihood", "scores", "filter", "forecast", "smooth", "stationary")

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

Shape = tuple[int, ...]

LANES_TARGET = "jplg_operation"

_TARGET = "jplg_linear_filter"
_XLA_TYPES = {np.dtype(np.int32): 4, np.dtype(np.float32): 11, np.dtype(np.float64): 12}

OUTCOMES = (
    None,
    (MemoryError, "jplg's kernel ran out of memory."),
    (TypeError, "jplg's kernel was given an array of the wrong type."),
    (ValueError, "jplg's kernel was given an array of the wrong shape."),
)

_LONG_CALL = 1e8
"""From about this many multiplications, a direct call runs on a thread, so that Ctrl-C is heard."""

_ALIGNMENT = 64  # JAX takes over memory that is aligned so, without copying it.


@functools.cache
def _open() -> ctypes.CDLL | str:
    """The kernel, or why there is none. It is installed beside the package, so a clone finds it too."""
    found = importlib.util.find_spec("_jplg_kernel")
    if found is None or found.origin is None:
        return "it was not built, which needs GCC or Clang"
    try:
        library = ctypes.CDLL(found.origin)
        if library.jplg_interface_version() != VERSION:
            return "it was built from another version of jplg"
        # XLA refuses handlers that were built against headers over a year older than its own.
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.jplg_xla), platform="cpu")
        jax.ffi.register_ffi_target(LANES_TARGET, jax.ffi.pycapsule(library.jplg_xla_lanes), platform="cpu")
    except (OSError, RuntimeError) as error:
        return str(error)
    library.jplg_direct.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    library.jplg_lbfgs.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool)
    library.jplg_calls.restype = ctypes.c_int64
    library.jplg_slot_names.restype = ctypes.c_char_p
    return library


# An executable that was compiled elsewhere may be loaded before any verb runs, and needs the handlers.
_open()


@functools.cache
def load() -> ctypes.CDLL | None:
    """The kernel, or None and a notice."""
    if not isinstance(library := _open(), str):
        return library
    logging.getLogger("jplg").warning(
        "jplg's native kernel is not in use: %s. Linear models run on the JAX scan, which gives the same "
        "answers more slowly. Install jplg again to build it.",
        library,
    )
    return None


def _loaded() -> ctypes.CDLL:
    library = load()
    assert library is not None
    return library


@functools.cache
def slots() -> dict[str, int]:
    """The number of each array that a call may have. The derivative by `A` is `by_A`."""
    names = _loaded().jplg_slot_names().decode().split()
    return {name: slot for slot, name in enumerate(names + [f"by_{name}" for name in names])}


def calls() -> int:
    """How many calls the kernel has served."""
    return 0 if load() is None else _loaded().jplg_calls()


def choose_instruction_set(newest: str) -> str:
    """Use the best instruction set that is no newer than this one, and say which that is."""
    return INSTRUCTION_SETS[_loaded().jplg_choose_instruction_set(INSTRUCTION_SETS.index(newest))]


def call(verb: str, arguments: Mapping[str, Any], results: Mapping[str, Shape]) -> dict[str, Any]:
    """Run the kernel. Every shape is `(*batch, steps, rows, columns)`, and the batch axes broadcast.

    Args:
        verb: One of `VERBS`.
        arguments: Arrays by slot. If `y`, or without that `A`, is NumPy's, they all must be, and so
            will the results be.
        results: The shapes of the results, all of one rank. The status has the whole batch's.
    """
    leading = arguments["y" if "y" in arguments else "A"]
    run = _directly if isinstance(leading, np.ndarray) else _through_xla
    return run(verb, arguments, results, leading.dtype, len(results["status"]))


def _directly(
    verb: str, arguments: Mapping[str, Any], results: Mapping[str, Shape], dtype: np.dtype, rank: int
) -> dict[str, Any]:
    table, slot = [VERBS.index(verb), dtype.itemsize == 8, rank - 3, _threads()], slots()
    held = [np.ascontiguousarray(argument) for argument in arguments.values()]
    for name, argument in zip(arguments, held, strict=True):
        if argument.ndim > rank:
            _raise_for(3)
        table += (slot[name], argument.ctypes.data, _XLA_TYPES.get(argument.dtype, 0))
        table += (*(1,) * (rank - argument.ndim), *argument.shape)
    found = {}
    for name, shape in results.items():
        memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        address = _address(memory)
        skip = -address % _ALIGNMENT
        found[name] = np.ndarray(shape, np.int32 if name == "status" else dtype, memory, skip)
        table += (slot[name], address + skip, _XLA_TYPES.get(found[name].dtype, 0), *shape)
    packed = array.array("q", table)
    run = functools.partial(_loaded().jplg_direct, *packed.buffer_info())
    n, (steps, m) = arguments["A"].shape[-1], arguments["y"].shape[-3:-1] if "y" in arguments else (100, 0)
    steps = max(steps, *(shape[-3] for shape in results.values()))
    is_long = math.prod(results["status"]) * steps * (n + m) * (n + 4) ** 2 > _LONG_CALL
    _raise_for(_interruptibly(run) if is_long else run(None))
    return found


def bind_lbfgs(arrays: Sequence[np.ndarray], pairs: int, recent: int) -> Callable[[], None]:
    """A function that makes one turn, in place. native/lbfgs.h lists the arrays, which must be contiguous."""
    table = array.array("q", [*arrays[0].shape, pairs, recent, *map(_address, arrays)])
    # The function holds `arrays`, and so keeps them alive.
    return lambda: _raise_for(_loaded().jplg_lbfgs(*table.buffer_info(), arrays[0].itemsize == 8))


def _address(memory: np.ndarray) -> int:
    """That of a writable array, in a third of the time of `ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # type: ignore[arg-type]


def _raise_for(outcome: int) -> None:
    if (failure := OUTCOMES[outcome]) is not None:
        raise failure[0](failure[1])


@functools.cache
def _threads() -> int:
    """As many as XLA takes."""
    if (asked := os.environ.get("PJRT_NPROC") or os.environ.get("NPROC", "")).isdigit():
        return max(1, int(asked))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _interruptibly(run: Callable[[Any], int]) -> int:
    interrupted = ctypes.c_int32(0)
    with ThreadPoolExecutor(1) as pool:  # Leaving it waits for the kernel, which still holds the arrays.
        try:
            return pool.submit(run, ctypes.byref(interrupted)).result()
        finally:
            interrupted.value = 1


def _through_xla(
    verb: str, arguments: Mapping[str, Any], results: Mapping[str, Shape], dtype: np.dtype, rank: int
) -> dict[str, Any]:
    # The kernel takes the precision from the first.
    given = sorted(arguments, key=slots().__getitem__)
    shapes = [
        jax.ShapeDtypeStruct(shape, np.int32 if name == "status" else dtype)
        for name, shape in results.items()
    ]
    arrays = (arguments[name] for name in given)
    found = jax.ffi.ffi_call(_TARGET, shapes, vmap_method="expand_dims")(
        *(a.reshape(*(1,) * (rank - a.ndim), *a.shape) for a in arrays),
        verb=np.int32(VERBS.index(verb)),
        rank=np.int32(rank - 3),
        slots=np.array([slots()[name] for name in (*given, *results)], np.int32),
    )
    return dict(zip(results, found, strict=True))
