"""The settings of the sampling method."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jplg.core.checks import ArrayInput, check_count
from jplg.methods.base import Method
from jplg.methods.sigma import read_number


class Particles(Method):
    """Represent beliefs by weighted draws: the bootstrap particle filter.

    It assumes no shape, so it suits beliefs with several modes and readings that are not Gaussian. The
    likelihood is unbiased, though its logarithm is not, and the gradient is consistent for the score.

    Args:
        count: The number of particles.
        key: A random key, into which each step is folded. A batch shares it, unless it has batch axes.
        resample_below: Resample, systematically, when the effective sample size falls below this fraction.
        gradient: "pathwise" differentiates the draws, which needs continuous functions. "score" holds the
            draws and differentiates their density: it allows jumps, but is noisier where the noise is small.
            "auto" takes "score" if a function compares or rounds the state, and warns if even that fails.

    Example:
        >>> walk = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> found = jplg.filter(walk, [2.0], method=jplg.Particles(10_000, jax.random.key(0)))
        >>> print(f"{found.mean[0, 0]:.1f}")
        1.0
    """

    count: int = eqx.field(static=True)
    key: Key[Array, "..."]
    resample_below: float = eqx.field(static=True)
    gradient: str = eqx.field(static=True)

    def __init__(
        self, count: int, key: Array, *, resample_below: float = 0.5, gradient: str = "auto"
    ) -> None:
        if gradient not in ("auto", "pathwise", "score"):
            raise ValueError(f'gradient must be "auto", "pathwise" or "score", got {gradient!r}.')
        self.count, self.gradient = check_count("count", count), gradient
        self.key, self.resample_below = read_key(key), read_number("resample_below", resample_below)
        if not 0 <= self.resample_below <= 1:
            raise ValueError(f"resample_below must be between 0 and 1, got {resample_below}.")


def read_key(key: ArrayInput) -> Key[Array, "..."]:
    if getattr(key, "dtype", None) == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a random key, such as jax.random.key(0); got {key!r}.")
    return key
