"""Letting one NumPy array take part in float32 and float64 programs.

JAX remembers how it converted an array for as long as any traced program holds the result, and does not look
at the x64 mode again. After a float64 call whose `f` closes over a NumPy matrix, the user's own float32 code
would fail on that matrix. In the other order the float64 call would get it rounded.
"""

import functools

import jax
import numpy as np
from jax._src import dtypes, literals
from jax._src.lib import weakref_lru_cache


@functools.cache
def remember_by_precision() -> None:
    """Replace that memory with one for each mode. A program that keeps to one mode sees no difference."""

    def convert(array: np.ndarray) -> np.ndarray:
        return literals.TypedNdArray(np.asarray(array, dtypes.canonicalize_dtype(array.dtype)))

    by_mode = [weakref_lru_cache.weak_key_weak_value_cache(convert) for _ in (False, True)]
    dtypes.register_canonicalize_value_handler(np.ndarray, lambda array: by_mode[jax.enable_x64.value](array))
