"""The smoother, in lanes. It inverts no state covariance, so those may be singular.

Write the predicted state as `mean + root @ z`, with z standard normal. The forward pass carries z and the
readings through each step's rotation, which expresses them by the next step's z and by noise that no later
reading sees. The backward pass then needs only the smoothed distribution of z.

A root cannot express the slack, so its derivatives go by the covariance form of the same recursion: the
score r and the information N of the later readings about the state. These multiply only vanishing terms.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.vanishing import first_order, first_order_vector, with_derivatives
from jplg.core import lanes
from jplg.core.elimination import solve
from jplg.core.gaussian import Gaussian, Noise
from jplg.core.lanes import Matrix, Scalar, Vector, matmul, matvec, outer, sandwich, transpose
from jplg.core.status import Status, first, flag
from jplg.core.triangular import invert_lower, lower_root, triangularize
from jplg.inference.linear.forward import Moment, filter_pass, final_status, rows_of, scan_time, widened
from jplg.inference.linear.system import Problem
from jplg.inference.step import State, observe


class Posterior(NamedTuple):
    """The smoothed state and readings at each step. `lag_one_cov[t]` is Cov[x[t+1], x[t]]."""

    mean: Array
    cov: Array
    lag_one_cov: Array
    observation_mean: Array
    observation_cov: Array


class _Link(NamedTuple):
    """One step of the forward pass. `after` is (next x, z, y) given the readings so far."""

    before: Gaussian
    after: Gaussian
    leftover: Matrix
    z_gain: Matrix
    residual: Vector
    whitened_H: Matrix
    closed_loop: Matrix


class _Message(NamedTuple):
    """What the later readings say of a step's predicted state."""

    z_mean: Vector
    z_root: Matrix
    z_cov: Matrix
    score: Vector
    information: Matrix
    information_root: (
        Matrix  # information @ root, carried because multiplying it out cancels under a vague prior
    )


def smoother_pass(problem: Problem) -> tuple[tuple[Posterior, Scalar], Int[Array, "..."]]:
    """The smoothed estimates and the log-likelihood."""
    if problem.start.directions is not None:
        return _diffuse_pass(problem)
    posterior, _, log_likelihood, status = proper_pass(problem)
    return (posterior, log_likelihood), status


def proper_pass(
    problem: Problem, later: Moment | None = None
) -> tuple[Posterior, Array, Scalar, Int[Array, "..."]]:
    """Also gives the residuals. `later` stands for readings after the last step, which are not scored."""
    start, shape = widened(problem)
    carry = (start, jnp.zeros(shape, problem.y.dtype))
    (state, log_likelihood), links = scan_time(_forward, carry, problem)
    zero = jnp.zeros_like(start.x.root)
    identity = zero + lanes.eye(len(zero), zero)
    last = _Message(
        jnp.zeros_like(start.x.mean), identity, identity, jnp.zeros_like(start.x.mean), zero, zero
    )
    if later is not None:
        ended = state._replace(scale=jnp.zeros_like(state.x.root[:, 0]))
        last, _ = _backward(last, _forward((ended, log_likelihood), later)[1])
    _, posterior = lax.scan(_backward, last, links, reverse=True)
    return posterior, links.residual, log_likelihood, final_status(state, log_likelihood)


def _forward(carry: tuple[State, Scalar], now: Moment) -> tuple[tuple[State, Scalar], _Link]:
    state, total = carry
    m, n = len(now.y), len(state.x.mean)
    joint, noise = now.system.apply(state, now.u), now.system.noise
    mean, root, slack = joint.x

    def with_riders(rows: Matrix, z: Matrix | None = None) -> Matrix:
        """Append rows for z, then the readings again."""
        return lanes.join([lanes.pad(rows, rows=(0, n)), rows[:m]] if z is None else [rows, z, rows[:m]], 0)

    def both_ways(cov: Matrix) -> Matrix:
        return with_riders(transpose(with_riders(cov)))

    x = Gaussian(with_riders(mean[:, None])[:, 0], with_riders(root, lanes.eye(n, root)), both_ways(slack))
    noise = Noise(with_riders(noise.root), both_ways(noise.slack))
    seen, result, _ = observe(
        joint._replace(x=x),
        noise,
        now.y - mean[:m],
        now.seen,
        m,
        (with_riders(now.system.matrix), state.x.slack),
    )
    whitened_H = matmul(result.whitener, now.system.matrix[:m])
    closed_loop = now.system.matrix[m:] - matmul(result.gain[:n], whitened_H)
    link = _Link(
        state.x, seen.x, result.leftover[n:], result.gain[n : 2 * n], result.residual, whitened_H, closed_loop
    )
    return (rows_of(seen, slice(n)), total + result.log_likelihood), link


def _backward(later: _Message, link: _Link) -> tuple[_Message, Posterior]:
    n = len(later.z_mean)
    next_root, next_slack = link.after.root[:n], link.after.slack[:n, :n]
    riders, cross = link.after.rows(slice(n, None)), link.after.slack[n:, :n]
    mean = riders.mean + matvec(riders.root, later.z_mean) + first_order_vector(cross, later.score)
    # Cov[rider, next x] @ information, and Cov[rider, next z]: both given all readings.
    informed = outer(riders.root, later.information_root) + first_order(cross, later.information)
    with_z = matmul(riders.root, later.z_cov) - first_order(cross, later.information_root)
    root = lanes.join([matmul(riders.root, later.z_root), link.leftover], 1)

    def cov(which: slice) -> Matrix:
        exact = outer(with_z[which], riders.root[which]) + riders.slack[which, which]
        exact = exact - transpose(first_order(cross[which], transpose(informed[which])))
        return with_derivatives(outer(root[which], root[which]), exact)

    z_root = triangularize(0 * lanes.eye(n, root), root[:n]).lower
    H, L = transpose(link.whitened_H), transpose(link.closed_loop)
    message = _Message(
        mean[:n],
        z_root,
        cov(slice(n)),
        matvec(H, link.residual) + matvec(L, later.score),
        outer(H, H) + sandwich(L, later.information),
        outer(H, link.z_gain) + outer(L, informed[:n]),
    )
    x, U, E = link.before
    x_root = matmul(U, z_root)
    x_with_z = matmul(U, message.z_cov) - first_order(E, message.information_root)
    x_informed = outer(U, message.information_root) + first_order(E, message.information)
    x_cov = outer(x_with_z, U) + E - transpose(first_order(E, transpose(x_informed)))
    # Cov[x, next x] by the same rule. Given the readings so far, it is x_rows next_rootᵀ + x_cross.
    x_rows, x_cross = (
        matmul(U, riders.root[:n]),
        transpose(first_order(transpose(cross[:n]), transpose(U))) + first_order(E, L),
    )
    ahead = outer(x_rows, later.information_root) + first_order(x_cross, later.information)
    lag = (
        outer(matmul(x_rows, later.z_cov) - first_order(x_cross, later.information_root), next_root) + x_cross
    )
    lag = transpose(lag) - first_order(next_slack, transpose(ahead))
    return message, Posterior(
        x + matvec(U, message.z_mean) + first_order_vector(E, message.score),
        with_derivatives(outer(x_root, x_root), x_cov),
        with_derivatives(outer(matmul(next_root, later.z_root), matmul(U, root[:n, :n])), lag),
        mean[n:],
        cov(slice(n, None)),
    )


def _diffuse_pass(problem: Problem) -> tuple[tuple[Posterior, Scalar], Int[Array, "..."]]:
    """Smooth from a proper start shifted by unknown constants, and estimate those by least squares.

    A flat prior is unchanged by adding a proper one. Giving the diffuse states the variance that the filter
    settles to keeps noiseless sensors from being certain, and respects the units.
    """
    directions = problem.start.directions
    assert directions is not None
    count = directions.shape[1]
    (steps, _), status = filter_pass(problem, coupled=0)
    spent = ((~jnp.isnan(problem.y) if problem.seen is None else problem.seen) & ~steps.scored).sum((0, 1))
    deviation = lax.stop_gradient(jnp.sqrt((steps.after.root**2).sum(2)).min(0) * jnp.abs(directions).max(1))
    x = problem.start.x
    x = x._replace(root=x.root + lanes.eye(len(x.mean), x.root) * deviation)

    def shifted(shift: Array) -> tuple[tuple[Array, ...], Any]:
        start = problem.start._replace(
            x=x._replace(mean=x.mean + matvec(directions, shift[:, None])), directions=None
        )
        posterior, residual, _, status = proper_pass(problem._replace(start=start))
        return (posterior.mean, posterior.observation_mean, residual), (posterior, residual, status)

    slopes, (posterior, residual, proper) = jax.jacfwd(shifted, has_aux=True)(jnp.zeros(count, x.mean.dtype))
    state_slope, reading_slope, design = (jnp.moveaxis(slope, -1, 2) for slope in slopes)
    design = transpose(design.reshape(-1, *design.shape[2:]))
    # In the coordinates of a constant triangular factor, the normal equations are close to the identity.
    whitener = invert_lower(lower_root(design), jnp.ones((count, 1), bool))
    design = matmul(whitener, design)
    normal = lanes.from_lanes(outer(design, design), 2)
    shift_cov = lanes.to_lanes(
        solve(normal, jnp.broadcast_to(np.eye(count, dtype=normal.dtype), normal.shape)), 2
    )
    shift = -matvec(shift_cov, matvec(design, residual.reshape(-1, residual.shape[-1])))

    @jax.vmap
    def corrected(posterior: Posterior, now: Matrix, following: Matrix, readings: Matrix) -> Posterior:
        now, following, readings = (outer(slope, whitener) for slope in (now, following, readings))
        return Posterior(
            posterior.mean + matvec(now, shift),
            posterior.cov + sandwich(now, shift_cov),
            posterior.lag_one_cov + outer(matmul(following, shift_cov), now),
            posterior.observation_mean + matvec(readings, shift),
            posterior.observation_cov + sandwich(readings, shift_cov),
        )

    posterior = corrected(posterior, state_slope, jnp.roll(state_slope, -1, 0), reading_slope)
    status = first(status, flag(spent < count, Status.UNRESOLVED), proper)
    return (posterior, steps.log_likelihood.sum(0)), status
