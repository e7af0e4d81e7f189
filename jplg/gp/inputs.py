"""How the functions of this layer take their arguments: a state and an input, joined."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, as_float, check_covariance, check_finite
from jplg.core.moments import Moments


def join(x: ArrayInput, u: ArrayInput | None, size: int | None = None) -> Float[Array, "*batch d"]:
    """`x` followed by `u` along the last axis, which must come to `size` entries if that is given."""
    joined = jnp.atleast_1d(as_float("x", x))
    came = f"x has shape {joined.shape}"
    if u is not None:
        u = jnp.atleast_1d(as_float("u", u))
        came += f" and u has shape {u.shape}"
        batch = jnp.broadcast_shapes(joined.shape[:-1], u.shape[:-1])
        joined = jnp.concatenate([jnp.broadcast_to(a, (*batch, a.shape[-1])) for a in (joined, u)], axis=-1)
    if size is not None and joined.shape[-1] != size:
        raise ValueError(f"{came}, but this function takes {size} numbers in all, along the last axis.")
    return joined


def join_gaussian(
    mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None, size: int | None = None
) -> tuple[Float[Array, " d"], Float[Array, "d d"], int]:
    """The mean and covariance of a Gaussian state followed by a known input, and the size of the state."""
    mean, cov = as_float("mean", mean), as_float("cov", cov)
    if mean.ndim != 1 or cov.shape != 2 * mean.shape:
        raise ValueError(
            f"mean has shape {mean.shape} and cov has shape {cov.shape}; wanted (n,) and (n, n)."
        )
    check_finite("mean", mean)
    check_covariance("cov", cov)
    joined = join(mean, u, size)
    return joined, jnp.pad((cov + cov.T) / 2, (0, len(joined) - len(mean))), len(mean)


def state_moments(mean: Array, cov: Array, slope: Array, input_cov: Array, n: int) -> Moments:
    """`Moments` with respect to the first `n` inputs, the cross-covariance following by Stein's lemma."""
    return Moments(mean, (cov + cov.T) / 2, input_cov[:n] @ slope.T, slope[:, :n])
