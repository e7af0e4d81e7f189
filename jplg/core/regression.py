"""Regressing Gaussian variables on some of them, whose covariance may be singular."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.diffuse import less, without_rounding
from jplg.core.gaussian import Gaussian
from jplg.core.lanes import Mask, Matrix, Vector


def regressed(
    x: Gaussian, known: Mask, carried: Matrix | None = None, least: Vector | float = 0, earlier: bool = False
) -> tuple[Matrix, Gaussian]:
    """Take from each variable its regression on some of the first: the matrix that does so, and the rest.

    This is Gram-Schmidt on the rows of the root. It passes over a variable that the earlier ones determine,
    or leave with under its `least` variance. If a matrix is `carried`, the first result is multiplied by it.
    With `earlier`, each is regressed only on those before it, which leaves the known ones uncorrelated.
    """
    carried = lanes.eye(len(x.root), x.root) if carried is None else carried
    limits, width = jnp.finfo(x.root.dtype), x.root.shape[1]
    rounding = (64 * limits.eps) ** 2 * (x.root**2).sum(1) + (4 * limits.eps * x.mean) ** 2
    rounding = lax.stop_gradient(rounding + least + limits.tiny**0.5)
    places = np.arange(len(x.root), dtype=np.uint32).reshape(-1, *[1] * (x.root.ndim - 1))

    def eliminate(carry: tuple[Matrix, Matrix], k: Array) -> tuple[tuple[Matrix, Matrix], None]:
        rows, slack = carry[0], change(carry[1])
        cross = lanes.matvec(rows[:, :width], rows[k, :width]) + slack[:, k]
        # Through a slope that is rounding, a reading would see a diffuse direction, and be spent on it.
        sizes = lax.stop_gradient(jnp.abs(rows[:, :width]).max(1))
        cross = without_rounding(cross, sizes * sizes[k])
        usable = known[k] & (cross[k] > rounding[k])
        slope = jnp.where(usable, cross / jnp.where(usable, cross[k], 1), 0)[:, None]
        slope = jnp.where(places > k, slope, 0) if earlier else slope
        half = lanes.transpose(slack - slope * slack[k])
        return (less(rows, slope * rows[k]), change(half - slope * half[k])), None

    rows = lanes.join([x.root, x.mean[:, None], carried], 1)
    shape = jnp.broadcast_shapes(known.shape[1:], rows.shape[2:], x.slack.shape[2:])
    start: Any = tuple(lanes.spread(a, 2, shape) for a in (rows, x.slack))
    rows, slack = lax.scan(eliminate, start, jnp.arange(len(known), dtype=jnp.uint32))[0]
    return rows[:, width + 1 :], Gaussian(rows[:, width], rows[:, :width], change(slack))
