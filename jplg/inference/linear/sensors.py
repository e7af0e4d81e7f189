"""Many independent sensors, taken a few at a time, so that the cost is linear in their number.

Values only: these passes read just the diagonal of R, so they have no derivative by its other entries.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg.core import lanes
from jplg.core.gaussian import Noise, add_noise, transform
from jplg.core.lanes import Scalar, Vector
from jplg.inference.linear import forward
from jplg.inference.linear.forward import Moment, Steps, Updated, scan_time, widened
from jplg.inference.linear.system import Problem
from jplg.inference.step import State, keep, observe

_GROUP = 4


def likelihood_pass(problem: Problem) -> tuple[Scalar, Int[Array, "..."]]:
    problem, end = forward.until_last_reading(problem)
    start, shape = widened(problem)

    def step(carry: tuple[State, Scalar], now: Moment) -> tuple[tuple[State, Scalar], None]:
        state, total = carry
        found = _update(state, now)
        # An unstable model must not overflow in the padding after the last reading.
        x = keep(now.t < end, found.after, state).x
        return (found.after._replace(x=x), total + found.log_likelihood), None

    (state, total), _ = scan_time(step, (start, jnp.zeros(shape, problem.y.dtype)), problem)
    return total, forward.final_status(state, total)


def filter_pass(problem: Problem) -> tuple[tuple[Steps, State], Int[Array, "..."]]:
    return forward.filter_by(_update, problem)


def _update(state: State, now: Moment) -> Updated:
    (matrix, _, _, noise), m, n = now.system, len(now.y), len(state.x.mean)

    def grouped(array: Array) -> Array:
        array = jnp.pad(array, [(0, -m % _GROUP)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(-1, _GROUP, *array.shape[1:])

    def read(
        carry: tuple[State, Scalar], group: tuple[Array, ...]
    ) -> tuple[tuple[State, Scalar], list[Vector]]:
        (before, total), (H, deviation, y, seen, scale) = carry, group
        joint = transform(lanes.join([H, lanes.eye(n, H)], 0), before.x)
        root = lanes.pad(lanes.eye(_GROUP, H) * deviation, (0, n), (0, n))
        after, result, _ = observe(
            before._replace(x=joint, scale=scale),
            Noise(root, jnp.zeros_like(root)),
            y - joint.mean[:_GROUP],
            seen,
            0,
        )
        return (after._replace(scale=before.scale), total + result.log_likelihood), [
            after.scale,
            result.residual,
        ]

    shift = now.system.shift(jnp.zeros_like(matrix[:, 0]), now.u)
    groups = map(
        grouped, (matrix[:m], lanes.diagonal(noise.root)[:m], now.y - shift[:m], now.seen, state.scale)
    )
    (filtered, total), stacked = lax.scan(read, (state, jnp.zeros_like(state.x.mean[0])), tuple(groups))
    scale, residual = (array.reshape(-1, array.shape[-1])[:m] for array in stacked)
    x = transform(matrix[m:], filtered.x)
    x = add_noise(x._replace(mean=x.mean + shift[m:]), Noise(*(part[m:, m:] for part in noise)))
    after = filtered._replace(x=x, scale=scale)
    return Updated(after, filtered.x.mean, filtered.x.cov, residual, now.seen, total)
