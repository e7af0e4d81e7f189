"""Where arrays lie, and turning NumPy's into JAX's."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jplg._jax.tracing import is_known

Name = TypeVar("Name")

_SMALL = 2**18
"""Up to this many bytes, the cost of a transfer is that of the call."""

_MOST_PROGRAMS = 64

_compiled: set[tuple[Any, ...]] = set()
_identity = jax.jit(lambda arrays: arrays)


def default_platform() -> str:
    """That of the device on which JAX puts new arrays."""
    device: Any = jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def has_one_device() -> bool:
    """Whether all arrays must lie together. Beside any accelerator there is a CPU."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def committed_device(arrays: Iterable[Any]) -> Any:
    """The one device to which some of the arrays are committed, or None."""
    devices = {device for a in arrays if is_known(a) and a.committed for device in a.devices()}
    return devices.pop() if len(devices) == 1 else None


def frozen(array: Any) -> Any:
    """An array that nobody else holds, made read-only if it is NumPy's."""
    part = array
    while isinstance(part, np.ndarray):
        part.flags.writeable, part = False, part.base
    return array


def can_change(array: Any) -> bool:
    """Whether it is NumPy's, and someone could write to its memory."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return True
        array = array.base
    return False


def put(array: Any) -> jax.Array:
    """A JAX array of the values as they are now. `jax.device_put` may share memory, or read it later."""
    return jax.device_put(array.copy() if can_change(array) else array)


def placed(arrays: dict[Name, Any], device: Any = None) -> dict[Name, jax.Array]:
    """Arrays that nobody else holds, on a device. Shapes that recur go through `jit`, which is quicker."""
    signature = tuple((name, array.shape, array.dtype) for name, array in arrays.items())
    if signature in _compiled and device is None and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        # These are not the user's transfers or values, so JAX's checks are not for them.
        with jax.transfer_guard_host_to_device("allow"), jax.debug_infs(False), jax.debug_nans(False):
            return _identity(arrays)
    small = sum(array.nbytes for array in arrays.values()) < _SMALL
    if arrays and small and next(_uses(signature)) > 3 and len(_compiled) < _MOST_PROGRAMS:
        _compiled.add(signature)
    return jax.device_put({name: np.asarray(array) for name, array in arrays.items()}, device)


@functools.lru_cache(maxsize=32)
def _uses(signature: tuple[Any, ...]) -> Iterator[int]:
    return itertools.count()
