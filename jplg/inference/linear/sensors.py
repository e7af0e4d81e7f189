"""The likelihood with many independent sensors: a few at a time, so its cost is linear in their number."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg.core import lanes
from jplg.core.gaussian import Noise, add_noise, transform
from jplg.core.lanes import Scalar
from jplg.inference.linear import forward
from jplg.inference.linear.forward import Moment, scan_time, widened
from jplg.inference.linear.system import Problem
from jplg.inference.step import State, keep, observe

_GROUP = 4


def likelihood_pass(problem: Problem) -> tuple[Scalar, Int[Array, "..."]]:
    """Values only: it reads just the diagonal of R, so it has no derivative by the other entries."""
    problem, end = forward.until_last_reading(problem)
    start, shape = widened(problem)
    m, n = problem.y.shape[1], len(start.x.mean)

    def grouped(array: Array) -> Array:
        array = jnp.pad(array, [(0, -m % _GROUP)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(-1, _GROUP, *array.shape[1:])

    def read(carry: tuple[State, Scalar], group: tuple[Array, ...]) -> tuple[tuple[State, Scalar], Array]:
        (state, total), (H, deviation, y, seen, scale) = carry, group
        joint = transform(lanes.join([H, lanes.eye(n, H)], 0), state.x)
        root = lanes.pad(lanes.eye(_GROUP, H) * deviation, (0, n), (0, n))
        state = state._replace(x=joint, scale=scale)
        state, result, _ = observe(state, Noise(root, jnp.zeros_like(root)), y - joint.mean[:_GROUP], seen, 0)
        return (state._replace(scale=carry[0].scale), total + result.log_likelihood), state.scale

    def step(carry: tuple[State, Scalar], now: Moment) -> tuple[tuple[State, Scalar], None]:
        matrix, _, _, noise = now.system
        shift = now.system.shift(jnp.zeros_like(matrix[:, 0]), now.u)
        deviation = lanes.diagonal(noise.root)[:m]
        groups = map(grouped, (matrix[:m], deviation, now.y - shift[:m], now.seen, carry[0].scale))
        (state, total), scale = lax.scan(read, carry, tuple(groups))
        x = transform(matrix[m:], state.x)
        x = add_noise(x._replace(mean=x.mean + shift[m:]), Noise(*(part[m:, m:] for part in noise)))
        state = state._replace(x=x, scale=scale.reshape(-1, scale.shape[-1])[:m])
        # An unstable model must not overflow in the padding after the last reading.
        return (state._replace(x=keep(now.t < end, state, carry[0]).x), total), None

    (state, total), _ = scan_time(step, (start, jnp.zeros(shape, problem.y.dtype)), problem)
    return total, forward.final_status(state, total)
