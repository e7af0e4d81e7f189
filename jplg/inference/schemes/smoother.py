"""The linear smoother, in lanes. It inverts no state covariance, so those may be singular.

Write the predicted state as `mean + root @ z`, with z standard normal. The forward pass appends z and the
readings to the rows of each step's rotation, which expresses them by the next step's z and by noise that no
later reading sees. The backward pass then needs only the smoothed distribution of z.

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
from jplg.core.gaussian import Gaussian, Noise, add_noise
from jplg.core.lanes import Matrix, Scalar, Vector, matmul, matvec, outer, sandwich, transpose
from jplg.core.status import Status, first, flag
from jplg.core.triangular import invert_lower, lower_root, triangularize
from jplg.inference.batch.failures import guarded
from jplg.inference.batch.layout import choose
from jplg.inference.problem import Problem, Series
from jplg.inference.scan import scan
from jplg.inference.schemes.base import Posterior, State, lost_move, not_finite, observe
from jplg.inference.schemes.system import first_in_lanes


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
    information_root: Matrix  # information @ root, which would cancel under a vague prior if multiplied out
    status: Int[Array, "..."]


def smooth(problem: Problem) -> tuple[Posterior, Array, Scalar, Int[Array, "..."]]:
    """The posterior, the residuals, the log-likelihood and the status, for laws that are a `System`."""
    start = first_in_lanes(problem.series.laws, problem)
    forward = scan(_forward, start, problem.series, problem.lengths)
    status, links, inner = forward.state.status, forward.outputs, None
    if problem.lengths is not None and problem.series.pattern is None:
        inner = jnp.arange(1, links.residual.shape[0] + 1, dtype=jnp.int32)[:, None] < problem.lengths

    def backward(later: _Message, now: Any) -> tuple[_Message, None, Posterior]:
        link, status, inner = now
        if inner is not None:  # Padding tells nothing, even where it has overflowed.
            later = choose(inner, later, _no_readings(link.before, status))
        message, posterior = _backward(later, link)
        return message._replace(status=status), None, posterior

    series = (links, first(status, forward.statuses), inner)
    posterior = scan(backward, _no_readings(start.x, status), series, reverse=True).outputs
    return posterior, links.residual, forward.log_likelihood, status


def _no_readings(x: Gaussian, status: Int[Array, "..."]) -> _Message:
    vector, zero = jnp.zeros_like(x.mean), jnp.zeros_like(x.root)
    identity = zero + lanes.eye(len(zero), zero)
    return _Message(vector, identity, identity, vector, zero, zero, status)


def _forward(state: State, now: Series) -> tuple[State, Scalar, _Link]:
    m, n = len(now.y), len(state.x.mean)
    joint, noise, matrix = now.laws.apply(state), now.laws.noise, now.laws.matrix
    mean, root, slack = joint.x

    def extended(rows: Matrix, z: Matrix | None = None) -> Matrix:
        """Append rows for z, then the readings again."""
        return lanes.join([lanes.pad(rows, rows=(0, n)), rows[:m]] if z is None else [rows, z, rows[:m]], 0)

    def both_ways(cov: Matrix) -> Matrix:
        return extended(transpose(extended(cov)))

    x = Gaussian(extended(mean[:, None])[:, 0], extended(root, lanes.eye(n, root)), both_ways(slack))
    noise = Noise(extended(noise.root), both_ways(noise.slack))
    seen, result, _ = observe(
        joint._replace(x=x),
        noise,
        now.y - mean[:m],
        now.seen,
        m,
        (extended(matrix), state.x.slack),
        now.laws.size(state.x.mean, m),
    )
    whitened_H = matmul(result.whitener, matrix[:m])
    closed_loop = matrix[m:] - matmul(result.gain[:n], whitened_H)
    link = _Link(
        state.x, seen.x, result.leftover[n:], result.gain[n : 2 * n], result.residual, whitened_H, closed_loop
    )
    after = seen.rows(slice(n))
    lost = lost_move(state.x, after.x, now.laws.noise.root[m:], now.laws.drifts(m))
    return after.failing(not_finite(*after.x[:2], result.log_likelihood), lost), result.log_likelihood, link


def _backward(later: _Message, link: _Link) -> tuple[_Message, Posterior]:
    n = len(later.z_mean)
    next_root, next_slack = link.after.root[:n], link.after.slack[:n, :n]
    extra, cross = link.after.rows(slice(n, None)), link.after.slack[n:, :n]
    mean = extra.mean + matvec(extra.root, later.z_mean) + first_order_vector(cross, later.score)
    # Cov[extra, next x] @ information, and Cov[extra, next z]: both given all readings.
    informed = outer(extra.root, later.information_root) + first_order(cross, later.information)
    with_z = matmul(extra.root, later.z_cov) - first_order(cross, later.information_root)
    root = lanes.join([matmul(extra.root, later.z_root), link.leftover], 1)

    def cov(which: slice) -> Matrix:
        exact = outer(with_z[which], extra.root[which]) + extra.slack[which, which]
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
        later.status,
    )
    x, U, E = link.before
    x_root = matmul(U, z_root)
    x_with_z = matmul(U, message.z_cov) - first_order(E, message.information_root)
    x_informed = outer(U, message.information_root) + first_order(E, message.information)
    x_cov = outer(x_with_z, U) + E - transpose(first_order(E, transpose(x_informed)))
    # Cov[x, next x] by the same rule. Given the readings so far, it is x_rows next_rootᵀ + x_cross.
    x_rows, x_cross = (
        matmul(U, extra.root[:n]),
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


def smooth_diffuse(
    problem: Problem, status: Int[Array, "..."], spent: Array, deviations: Array
) -> tuple[Posterior, Int[Array, "..."]]:
    """Smooth from a proper start shifted by unknown constants, and estimate those by least squares.

    A flat prior is unchanged by adding a proper one. Giving the diffuse states the variance that the filter
    settles to keeps noiseless sensors from being certain, and respects the units.

    Args:
        problem: As for `smooth`.
        status: That of the diffuse filter.
        spent: Which readings it spent on diffuse directions.
        deviations: The finite deviations of its states at each step.
    """
    (x, directions, scale, _), series = problem.start, problem.series
    # A belief keeps a column of zeros for each direction that earlier readings have determined.
    count, unknown = directions.shape[1], (directions != 0).any(0)
    status = first(status, flag(spent.sum((0, 1)) < unknown.sum(0), Status.UNRESOLVED))
    settled = jnp.where(jnp.isfinite(deviations), deviations, jnp.inf).min(0)[:, None]
    reach = jnp.where(directions == 0, jnp.inf, settled / jnp.abs(directions)).min(0)
    added = directions * lax.stop_gradient(jnp.where(unknown, reach, 0))
    x = add_noise(x._replace(root=lanes.join([x.root, added], 1)), Noise(*[jnp.zeros_like(x.slack)] * 2))

    @jax.vmap
    def respond(weights: Array) -> tuple[Posterior, Array, Any, Int[Array, "..."]]:
        """The means are linear in the data and in the shifts, so run one of those at a time."""
        offset, u, y, mean = jax.tree.map(
            lambda a: weights[0] * a, (series.laws.offset, series.laws.u, series.y, x.mean)
        )
        start = State(x._replace(mean=mean + matvec(directions, weights[1:, None])), None, scale, status)
        laws = series.laws._replace(offset=offset, u=u)
        return smooth(Problem(Series(laws, y, series.pattern), start, problem.lengths))

    posteriors, residuals, _, statuses = respond(jnp.eye(count + 1, dtype=x.mean.dtype))
    residuals, status = jnp.where(series.seen, residuals, 0), statuses.max(0)
    slopes = [jnp.moveaxis(a[1:], 0, 2) for a in (posteriors.mean, posteriors.observation_mean, residuals)]
    if posteriors.cov.shape[-1] == 1:  # The lanes share their covariances, and so these slopes.
        slopes = [lax.dynamic_index_in_dim(a, jnp.argmin(status), a.ndim - 1) for a in slopes]
    given = (*jax.tree.map(lambda a: a[0], (posteriors, residuals)), slopes, unknown)
    found, posterior = guarded(_shifted, problem.start._replace(status=status), given)
    return posterior, found.status


def _shifted(state: State, given: Any) -> tuple[State, Posterior]:
    """The posterior, with the shifts that make the residuals least and with their uncertainty."""
    posterior, residual, (state_slope, reading_slope, design), unknown = given
    count = design.shape[2]
    design = transpose(design.reshape(-1, *design.shape[2:]))
    # In the coordinates of a constant triangular factor, the normal equations are close to the identity.
    whitener = invert_lower(lower_root(design), unknown)
    design = matmul(whitener, design)
    normal = lanes.from_lanes(outer(design, design) + lanes.eye(count, design) * ~unknown, 2)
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
    return state.failing(not_finite(shift)), posterior
