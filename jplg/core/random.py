"""Random numbers that a key fixes, whether or not a call was widened to float64."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jplg.core.checks import widened


def typed(key: Any) -> Array:
    """A key as `jax.random.key` makes it, from one of those or from `jax.random.PRNGKey`."""
    return key if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


def normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    return jax.random.normal(key, shape, drawn_dtype(dtype)).astype(dtype)


def uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    return jax.random.uniform(key, shape, drawn_dtype(dtype)).astype(dtype)


def categorical(key: Array, logits: Float[Array, "..."], axis: int = -1) -> Int[Array, "..."]:
    return (logits + jax.random.gumbel(key, logits.shape, drawn_dtype(logits.dtype))).argmax(axis)


def choice(key: Array, weights: Float[Array, " k"], shape: tuple[int, ...]) -> Int[Array, "..."]:
    return jax.random.choice(key, len(weights), shape, p=weights.astype(drawn_dtype(weights.dtype)))


def drawn_dtype(dtype: Any) -> Any:
    """A plain call must draw what the same call draws under the caller's `jit`."""
    return np.float32 if widened.value else dtype
