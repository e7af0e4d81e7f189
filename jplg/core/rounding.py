"""Noticing when float32 cannot hold a problem. native/rounding.h makes the same tests.

Each compares the spacing of the numbers, `eps` times their size, with something that it must stay well below.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Values = Float[Array, "..."]

TOLERATED = 0.03
"""The spacing that a reading tolerates, in its deviations. It costs about 0.01 nats times √T."""

EPS = float(np.finfo(np.float32).eps)


def is_checked(array: Any) -> bool:
    """Whether a wider type could be asked for."""
    return array.dtype == np.float32


def swamps_noise(size: Values, deviation: Values) -> Bool[Array, "..."]:
    """Whether the rounding of terms of this size is not small beside a deviation."""
    return EPS * size > TOLERATED * deviation


def is_slight(mean: Values, move: Values) -> Bool[Array, "..."]:
    """Whether a step moves a state by only a few spacings."""
    return jnp.abs(move) < 16 * EPS * jnp.abs(mean)


def swamps_move(
    mean: Values, move: Values, variance: Values, next_variance: Values, noise: Values, drifts: Any
) -> Bool[Array, "..."]:
    """For each state, whether a step moves it by little more than the spacing, and the errors add up.

    They add up if the state is slow to forget, so that a step hardly changes its variance, and if neither its
    noise nor its corrections are large enough to make the rounding random. The errors of a state that the
    dynamics move all have one sign, so such a state tolerates less than a constant does.

    Args:
        mean: The states before the step.
        move: What it adds to them.
        variance: Their variances before...
        next_variance: ...and after.
        noise: The variances of the process noise.
        drifts: Whether the dynamics move each.
    """
    spacing, change = EPS * jnp.abs(mean), noise + jnp.abs(next_variance - variance)
    lost = spacing**2 > jnp.where(
        drifts, jnp.maximum(change / 4, 1e-5 * variance), jnp.maximum(4 * change, 1e-3 * variance)
    )
    # With a deviation far below the spacing, the state is known exactly.
    slow = (100 * change < variance) & (spacing**2 < 4096 * variance)
    return lost & slow & is_slight(mean, move)


def size_at_points(mean: Values, deviations: Values, image: Values) -> Values:
    """In place of |slope| |mean|, for a function that is known only by its `image` `(e, n)` of sigma points.

    A reading is spoilt if much of its deviation comes from points that rounding displaces by a tenth of
    their step, `deviations`.
    """
    return jnp.where(10 * EPS * jnp.abs(mean) > deviations, jnp.abs(image), 0).max(1) * (0.1 / EPS)
