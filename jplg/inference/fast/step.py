"""The square-root step for one trajectory, as accelerators run it, with its first derivative.

A step is one or two stages. Each maps the state to a joint Gaussian of readings and a new state, and
conditions on the readings. Means have a column for each trajectory that shares their covariance.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg.core import rounding
from jplg.core.backend import AnyArray
from jplg.core.checks import full_precision
from jplg.inference.fast.layouts import Layout

Matrix = Float[AnyArray, "_ _"]
Function = Callable[[Float[Array, " n"]], Float[Array, " _"]]


class Spread(NamedTuple):
    """The covariance `root @ root.T + slack`. The slack is zero, and is there only to be differentiated."""

    root: Matrix
    slack: Matrix | None = None


class Image(NamedTuple):
    """A function of the state, as a Gaussian. The root's first columns are those of the state's root.

    Attributes:
        slope: The function's Jacobian...
        slack: ...and the state's slack, which goes through it.
        size: That of the terms of the first rows of the mean, by which their rounding goes.
    """

    mean: Matrix
    root: Matrix
    slope: Matrix | None
    slack: Matrix | None
    size: Matrix | None = None


class Rotated(NamedTuple):
    """What conditioning finds. Rows after the new state's are riders: variables that only watch.

    Attributes:
        mean: Of the new state, then of the riders...
        root: ...and their root, whose first columns are the new state's triangle.
        gain: Their covariance with the residual.
        lower: The Cholesky factor of the innovation's covariance, with a one for each missing reading.
        whitener: Its inverse, with a zero for each.
        residual: The innovation, whitened.
    """

    mean: Matrix
    root: Matrix
    gain: Matrix
    lower: Matrix
    whitener: Matrix
    residual: Matrix
    log_likelihood: Float[Array, " columns"]


def tril(a: Matrix, k: int = 0) -> Matrix:
    """The mask is a NumPy array, so that a layout knows the zeros."""
    return jnp.where(np.tri(*a.shape, k, dtype=bool), a, 0)  # type: ignore[call-overload]


def diagonal(a: Matrix) -> Float[Array, " _"]:
    return jnp.where(np.eye(*a.shape, dtype=bool), a, 0).sum(1)  # type: ignore[type-var]


def symmetric(lower: Matrix) -> Matrix:
    """From the lower triangle alone, which halves the derivatives to be summed."""
    return tril(lower) + tril(lower, -1).T


def padded(a: Matrix, rows: int, columns: int) -> Matrix:
    return jnp.pad(a, ((0, rows - a.shape[0]), (0, columns - a.shape[1])))


def condition(
    layout: Layout,
    n: int,
    joint: Image,
    noise: Spread,
    y: Matrix,
    seen: Bool[Array, " m"],
    riders: Any = None,
) -> Rotated:
    """Condition `joint + noise`, whose rows are m readings and then n states, on the readings seen.

    One rotation of the columns gives everything:

        [noise.root, joint.root]  ->  [[lower, 0   ],
                                       [gain,  root]]

    Args:
        riders: The mean, the root and the noise's root of further variables, if any.
    """
    m, mean, body, head = len(y), joint.mean, joint.root, padded(noise.root, len(joint.root), len(y) + n)
    if riders is not None:
        mean, body, head = (
            jnp.vstack([a, padded(b, len(b), a.shape[1])])
            for a, b in zip((mean, body, head), riders, strict=True)
        )
    # A missing reading becomes unit noise of its own. The noise it shared with later rows joins the body.
    kept = jnp.concatenate([seen, np.ones(len(head) - m, bool)])[:, None]
    body = jnp.where(kept, jnp.hstack([body, jnp.where(seen[None], 0, tril(head[:, :m], -1))]), 0)
    head = jnp.where(kept & kept[: m + n].T, head, np.eye(*head.shape, dtype=head.dtype))
    rotated = layout.rotate(head, body)
    lower, gain = rotated[:m, :m], rotated[m:, :m]
    whitener = jnp.where(seen[:, None], layout.invert(lower), 0) if m else lower
    residual = whitener @ jnp.where(seen[:, None], y - mean[:m], 0)
    log_scale = jnp.where(seen, jnp.log(math.sqrt(2 * math.pi) * diagonal(lower)), 0).sum()
    log_likelihood = -log_scale - (residual * residual).sum(0) / 2
    return Rotated(
        mean[m:] + gain @ residual, rotated[m:, m:], gain, lower, whitener, residual, log_likelihood
    )


def standard_riders(joint: Image, count: int) -> tuple[Matrix, Matrix, Matrix]:
    """The standard normals that the first `count` columns of the root multiply. They record the rotation."""
    nothing = np.zeros((count, 1), joint.root.dtype)
    return nothing, np.eye(count, joint.root.shape[1], dtype=nothing.dtype), nothing


def derivative(
    found: Rotated, joint: Image, noise: Spread, y: Matrix, seen: Bool[Array, " m"]
) -> tuple[Matrix, Spread, Float[Array, " columns"]]:
    """The linear map that has the first derivatives of the new mean, spread and log-likelihood.

    It holds the rotation and the gain fixed, so it inverts no state covariance and serves singular ones.
    `found` must have a standard rider for each column of the joint's root.
    """
    assert joint.slope is not None and joint.slack is not None and noise.slack is not None
    m, n, residual = len(y), len(joint.slack), found.residual
    root, gain, to_residual, to_state = found.root[:n, :n], found.gain[:n], found.gain[n:], found.root[n:, :n]

    def decouple(rows: Matrix) -> Matrix:
        """To the residual and the state's error, which are independent."""
        whitened = found.whitener @ rows[:m]
        return jnp.vstack([whitened, rows[m:] - gain @ whitened])

    # Whitening the slope before it meets the slack keeps the digits of nearly collinear sensors.
    slope, moved = decouple(lax.stop_gradient(joint.slope)), decouple(joint.root)
    slack = slope @ joint.slack @ slope.T + decouple(decouple(padded(noise.slack, m + n, m + n)).T)
    stretch = moved[:m] @ to_residual + slack[:m, :m] / 2
    extra_gain = moved[m:] @ to_residual + root @ (moved[:m] @ to_state).T + slack[m:, :m]
    shift = found.whitener @ jnp.where(seen[:, None], y - joint.mean[:m], 0)
    return (
        joint.mean[m:] + gain @ shift + extra_gain @ residual,
        Spread(moved[m:] @ to_state, tril(slack[m:, m:])),
        (residual * (stretch @ residual - shift)).sum(0) - diagonal(stretch).sum(),
    )


def _jacobian(function: Function, x: Float[Array, " n"]) -> tuple[Float[Array, " e"], Matrix]:
    return jax.vmap(lambda v: jax.jvp(function, (x,), (v,)), out_axes=(None, 1))(
        np.eye(len(x), dtype=x.dtype)
    )


def with_state(value: Matrix, root: Matrix, slope: Any, mean: Matrix, spread: Spread, jointly: bool) -> Image:
    """The function's value, followed by the state itself if `jointly`."""
    if jointly:
        value, root = (
            jnp.vstack([value, mean]),
            jnp.vstack([root, padded(spread.root, len(mean), root.shape[1])]),
        )
        slope = None if slope is None else jnp.vstack([slope, np.eye(len(mean), dtype=mean.dtype)])
    return Image(value, root, slope, spread.slack)


def extended(function: Function, mean: Matrix, spread: Spread, jointly: bool) -> Image:
    """Linearise at the mean."""
    value, slope = _jacobian(function, mean[:, 0])
    image = with_state(value[:, None], slope @ spread.root, slope, mean, spread, jointly)
    return image._replace(size=jnp.abs(slope) @ jnp.abs(mean))


def sigma_points(
    layout: Layout,
    reach: float,
    excess: float,
    function: Function,
    mean: Matrix,
    spread: Spread,
    jointly: bool,
) -> Image:
    """The image by pairs of points at ±√reach along each column, for the unscented β - α² = `excess`."""
    n, spread = len(mean), spread if spread.slack is None else _as_cholesky(layout, mean, spread)
    offsets, stretch = math.sqrt(reach) * spread.root, 1 + excess * n / reach
    plus, minus = jnp.split(jax.vmap(function, 1, 1)(mean + jnp.hstack([offsets, -offsets])), 2, 1)
    # Where the centre has no weight, any value near the others serves as their origin.
    centre = plus[:, :1] if reach == n and stretch == 0 else function(mean[:, 0])[:, None]
    middle = ((plus - centre) + (minus - centre)) / 2
    average = middle.sum(1, keepdims=True) / n
    root = jnp.hstack([(plus - minus) / 2, middle + (math.sqrt(stretch) - 1) * average]) / math.sqrt(reach)
    slope = None
    if spread.slack is not None:
        # Points cannot feel a variance that grows from zero, so that derivative goes through the Jacobian.
        slope = lax.stop_gradient(_jacobian(function, lax.stop_gradient(mean[:, 0]))[1])
        slope = jnp.where(jnp.isfinite(slope), slope, 0)
    size = rounding.size_at_points(mean[:, 0], diagonal(spread.root), root[:, :n])[:, None]
    return with_state(centre + average * (n / reach), root, slope, mean, spread, jointly)._replace(size=size)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_cholesky(layout: Layout, mean: Matrix, spread: Spread) -> Spread:
    """Give the root the Cholesky factor's derivatives, along the columns that sigma points can resolve."""
    return spread


@_as_cholesky.defjvp
@full_precision
def _as_cholesky_jvp(layout: Layout, primals: Any, tangents: Any) -> tuple[Spread, Spread]:
    (mean, spread), (_, (d_root, d_slack)) = primals, tangents
    root, eps = tril(spread.root), jnp.finfo(mean.dtype).eps
    pivots, identity = diagonal(root), np.eye(len(root), dtype=root.dtype)
    resolved = (pivots * pivots > eps * (root * root).sum(1)) & (pivots > 64 * eps * jnp.abs(mean[:, 0]))
    both = resolved[:, None] & resolved[None]
    inverse = jnp.where(both, layout.invert(jnp.where(both, root, identity)), 0)
    d_cov = d_root @ root.T + root @ d_root.T + d_slack
    half = d_cov @ inverse.T
    whitened = inverse @ half
    unresolved = jnp.where(resolved[:, None], 0, identity - root @ inverse)
    upper = (tril(whitened, -1) + whitened * (identity / 2)).T
    return spread, Spread(half - root @ upper, unresolved @ d_cov @ unresolved.T)
