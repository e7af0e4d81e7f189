"""Readings beside a belief's prediction of them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jplg.core.checks import full_precision
from jplg.core.elimination import without_pivots
from jplg.core.geometry import Geometry
from jplg.core.precision import Result, survives_rounding
from jplg.inference.batch import align


class Innovation(Result):
    """How far one step's readings are from their prediction.

    Attributes:
        value: `(..., m)`, the readings less their prediction; NaN where one is missing. Angles go the short
            way round, and a quaternion gives a rotation vector.
        nis: The normalised innovation squared, `value @ inv(cov) @ value` over the readings that count. If
            the filter is right, it is chi-squared with `freedom` degrees of freedom.
        freedom: How many count: those that are there, and have a finite variance.
        log_likelihood: Their log density, if they are Gaussian with this mean and covariance.
        mean: `(..., m)`, the prediction. It lacks the batch axes that only the readings have.
        cov: `(..., m, m)`, its covariance, with the readings' noise. Likewise.
    """

    value: Float[Array, "*batch d"]
    nis: Float[Array, "*batch"]
    freedom: Int[Array, "*batch"]
    log_likelihood: Float[Array, "*batch"]
    mean: Float[Array, "... m"]
    cov: Float[Array, "... d d"]

    @property
    def _survives_rounding(self) -> bool:
        return survives_rounding(self.mean[..., None, :], self.cov[..., None, :, :])


@jax.jit(static_argnums=3)
@full_precision
def compared(y: Float[Array, "... m"], mean: Array, cov: Array, space: Geometry) -> Innovation:
    """Each covariance is inverted once, however many readings meet it, unless some of those have gaps."""
    batch, size = jnp.broadcast_shapes(y.shape[:-1], mean.shape[:-1]), cov.shape[-2]
    anchors, steps = space.as_steps(jnp.moveaxis(align(y, 1, batch), -1, 0))
    seen = ~jnp.isnan(steps)
    value = space.minus(
        space.plus(anchors, jnp.where(seen, steps, 0)), jnp.moveaxis(align(mean, 1, batch), -1, 0)
    )
    unit, matrices = (align(a, 2, batch) for a in (jnp.eye(size, dtype=cov.dtype), cov))
    matrices = matrices if cov.shape[-1] == size else unit * matrices  # A large ensemble has only variances.
    finite = jnp.moveaxis(jnp.diagonal(matrices, 0, -2, -1) != jnp.inf, -1, 0)

    def scores(counted: Array) -> tuple[Array, Array, Array]:
        rows = jnp.moveaxis(counted, 0, -1)
        own = jnp.where(rows[..., None] & rows[..., None, :], matrices, unit)
        inverse, pivots = jnp.vectorize(without_pivots, signature="(m,m),(m,m)->(m,m),(m)")(own, unit)
        errors = jnp.where(counted, value, 0)
        # The few channels are the outer sum, so that the arithmetic runs along the batch.
        terms = jnp.moveaxis(inverse, (-2, -1), (0, 1)) * errors[None] * errors[:, None]
        nis: Any = sum(terms.reshape(-1, *batch)) if size <= 6 else terms.sum((0, 1))
        freedom = counted.sum(0, jnp.int32)
        log_scale = jnp.log(pivots).sum(-1) + freedom.astype(nis.dtype) * math.log(2 * math.pi)
        return nis, jnp.broadcast_to(freedom, batch), -(nis + log_scale) / 2

    def shared() -> tuple[Array, Array, Array]:
        """A row with no readings at all, as padding has, needs no inverse of its own."""
        return jax.tree.map(lambda a: jnp.where(seen.any(0), a, 0), scores(finite))

    if batch == matrices.shape[:-2]:
        found = scores(seen & finite)
    else:
        found = lax.cond((seen.all(0) == seen.any(0)).all(), shared, lambda: scores(seen & finite))
    return Innovation(jnp.moveaxis(jnp.where(seen, value, jnp.nan), 0, -1), *found, mean, cov)
