"""The linear smoother, in lanes. It inverts no state covariance, so those may be singular.

Write the predicted state as `mean + root @ z`, with z standard normal. The forward pass appends z and the
readings to the rows of each step's rotation, which expresses them by the next step's z and by noise that no
later reading sees. The backward pass then needs only the smoothed distribution of z. Under a diffuse start, z
is followed by the coordinates d of the diffuse directions, and the root by those directions.

A root cannot express the slack, so its derivatives go by the covariance form of the same recursion: the
score r and the information N of the later readings about the state. These multiply only vanishing terms.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.vanishing import first_order, first_order_vector, with_derivatives
from jplg.core import lanes
from jplg.core.diffuse import Information, estimate
from jplg.core.gaussian import Gaussian, Noise, Source
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec, outer, sandwich, transpose
from jplg.core.status import Status, first, flag
from jplg.core.triangular import triangularize
from jplg.inference.batch import choose
from jplg.inference.problem import Problem, Series
from jplg.inference.scan import Apart, scan
from jplg.inference.schemes.base import Posterior, State, lost_move, not_finite, observe, total_of
from jplg.inference.schemes.system import first_in_lanes


class _Flat(NamedTuple):
    """What a diffuse start adds to a step of the forward pass.

    Attributes:
        before: The directions of the predicted state...
        after: ...and of the rows of `_Link.after`, by the next step's d.
        fixed: How the readings that were spent move the coordinates, for a move of the state.
        design: The residual is less by `design @ d`, for the next step's d.
        score: What `jplg.core.diffuse.use_information` takes from the state's score.
        unscored: The readings that went to determine d.
    """

    before: Matrix
    after: Matrix
    fixed: Matrix
    design: Matrix
    score: Vector
    unscored: Mask


class _Gains(NamedTuple):
    """What the covariance form needs of a step, and so only derivatives do."""

    z_gain: Matrix
    residual: Vector
    whitened_H: Matrix
    dynamics: Matrix
    gain: Matrix

    def back(self, later: Matrix) -> Matrix:
        """The transposed closed loop times `later`, by its factors, as in `jplg.core.step.of_update`."""
        explained = matmul(transpose(self.whitened_H), matmul(transpose(self.gain), later))
        return matmul(transpose(self.dynamics), later) - explained


class _Link(NamedTuple):
    """One step of the forward pass. `after` is (next x, z, y) given the readings so far.

    Its mean, its root and `leftover` stop before the rows of y, which are in `readings`.
    """

    before: Gaussian
    after: Gaussian
    leftover: Matrix
    readings: Apart
    gains: Apart
    flat: _Flat | None


class _Message(NamedTuple):
    """What the later readings say of a step's predicted state."""

    z_mean: Vector
    z_root: Matrix
    z_cov: Matrix
    score: Vector
    information: Matrix
    information_root: Matrix  # information @ root, which would cancel under a vague prior if multiplied out
    status: Int[Array, "..."]


Beyond = Callable[[Matrix], tuple[Vector, Matrix]]
"""For later readings: from the last state's root to the mean and root of its z, in value only."""


def smooth(problem: Problem, beyond: Beyond | None = None) -> tuple[Posterior, Scalar, Int[Array, "..."]]:
    """The posterior, the log-likelihood and the status, for laws that are a `System`."""
    start = first_in_lanes(problem.series.laws, problem)
    forward = scan(_forward, start, problem.series, problem.lengths)
    status, links, inner = forward.state.status, forward.outputs, None
    if problem.lengths is not None and problem.series.pattern is None:
        inner = jnp.arange(1, links.leftover.shape[0] + 1, dtype=jnp.int32)[:, None] < problem.lengths
    if start.directions is not None and start.information is not None:
        # A belief keeps a column of zeros for each direction that earlier readings have determined.
        unknown = ((start.directions != 0).any(0) & ~start.information.opened).sum(0)
        status = first(status, flag(links.flat.unscored.sum((0, 1)) < unknown, Status.UNRESOLVED))

    def backward(later: _Message, now: Any) -> tuple[_Message, None, Posterior]:
        link, status, inner, last = now
        if inner is not None:  # Padding tells nothing, even where it has overflowed.
            later = choose(inner, later, last._replace(status=status))
        message, posterior = _backward(later, link)
        return message._replace(status=status), None, posterior

    last = _no_readings(start.x, forward.state.information, status)
    if beyond is not None:
        mean, root = beyond(forward.state.x.root)
        last = last._replace(z_mean=mean, z_root=root)
    series = (
        links,
        first(status, forward.statuses),
        inner,
        None if inner is None else jax.tree.map(lambda a: a[None], last),
    )
    posterior = scan(backward, last, series, reverse=True).outputs
    return posterior, total_of(start, forward), status


def _no_readings(x: Gaussian, known: Information | None, status: Int[Array, "..."]) -> _Message:
    """The message from beyond the end: z is standard normal, and d is as all the readings estimate it."""
    vector, zero = jnp.zeros_like(x.mean), jnp.zeros_like(x.root)
    identity = zero + lanes.eye(len(zero), zero)
    if known is None:
        return _Message(vector, identity, identity, vector, zero, zero, status)
    d, n, q = estimate(known), len(zero), len(known.sums)

    def beside(block: Matrix) -> Matrix:
        if zero.shape[-1] == 1:  # The lanes share their covariances.
            block = lax.dynamic_index_in_dim(block, jnp.argmin(status) % block.shape[-1], block.ndim - 1)
        return lanes.pad(identity, (0, q), (0, q)) + lanes.pad(block, (n, 0), (n, 0))

    mean, wide = lanes.join_vectors([vector, d.mean]), lanes.pad(zero, columns=(0, q))
    return _Message(mean, beside(d.root), beside(d.cov), vector, zero, wide, status)


def _forward(state: State, now: Series) -> tuple[State, Scalar, _Link]:
    m, n, noise, matrix = len(now.y), len(state.x.mean), now.laws.noise, now.laws.matrix
    joint, sight = now.laws.sense(state, m, matrix[m:])
    (mean, root, slack), k = joint.x, n + (0 if state.directions is None else state.directions.shape[1])

    def extended(rows: Matrix, z: Matrix | None = None) -> Matrix:
        """Append rows for z, then the readings again."""
        return lanes.join([lanes.pad(rows, rows=(0, k)), rows[:m]] if z is None else [rows, z, rows[:m]], 0)

    def both_ways(cov: Matrix) -> Matrix:
        return extended(transpose(extended(cov)))

    identity = lanes.eye(k, root)
    x = Gaussian(extended(mean[:, None])[:, 0], extended(root, identity[:, :n]), both_ways(slack))
    directions = None if joint.directions is None else extended(joint.directions, identity[:, n:])
    seen, result, scored = observe(
        joint._replace(x=x, directions=directions),
        Noise(extended(noise.root), both_ways(noise.slack)),
        now.y - mean[:m],
        now.seen,
        m,  # A missing reading comes again in the last rows, with its noise.
        Source(extended(matrix), state.x, exact=False),
        now.laws.size(state.x.mean, m),
        sight,
    )
    dynamics, own, flat = matrix[m:], result if sight is None else result.diffuse, None
    if state.directions is not None and seen.directions is not None and state.information is not None:
        fixed = matmul(result.diffuse.fixing, matrix)
        score = first_order(state.information.sums_slack[None], fixed[2 * n : n + k])[0]
        parts = fixed[n : n + k], result.diffuse.design, score, now.seen & ~scored
        flat, dynamics = _Flat(state.directions, seen.directions, *parts), dynamics - fixed[:n]
    whitened_H = matmul(own.whitener, matrix[: own.whitener.shape[1]])
    gains = _Gains(result.gain[n : n + k], own.residual, whitened_H, dynamics, result.gain[:n])
    rows = (*seen.x[:2], result.leftover)
    (mean, root, leftover), readings = ([a[part] for a in rows] for part in (slice(-m), slice(-m, None)))
    link = _Link(state.x, Gaussian(mean, root, seen.x.slack), leftover, Apart(readings), Apart(gains), flat)
    after = seen.rows(slice(n))
    lost = lost_move(state.x, after.x, noise.root[m:], now.laws.drifts(m))
    return after.failing(not_finite(*after.x[:2], result.log_likelihood), lost), result.log_likelihood, link


def _backward(later: _Message, link: _Link) -> tuple[_Message, Posterior]:
    n, k, (x, U, E) = len(later.score), len(later.z_mean), link.before
    *rows, leftover = map(
        jnp.concatenate, zip((*link.after[:2], link.leftover), link.readings.arrays, strict=True)
    )
    after = Gaussian(rows[0], rows[1], link.after.slack)
    if link.flat is not None:
        U = lanes.join([U, link.flat.before], 1)
        after = after._replace(root=lanes.join([after.root, link.flat.after], 1))
    next_root, next_slack = after.root[:n], after.slack[:n, :n]
    extra, cross = after.rows(slice(n, None)), after.slack[n:, :n]
    mean = extra.mean + matvec(extra.root, later.z_mean) + first_order_vector(cross, later.score)
    # Cov[extra, next x] @ information, and Cov[extra, next z]: both given all readings.
    informed = outer(extra.root, later.information_root) + first_order(cross, later.information)
    with_z = matmul(extra.root, later.z_cov) - first_order(cross, later.information_root)
    root = lanes.join([matmul(extra.root, later.z_root), leftover[n:]], 1)

    def cov(which: slice) -> Matrix:
        exact = outer(with_z[which], extra.root[which]) + extra.slack[which, which]
        exact = exact - transpose(first_order(cross[which], transpose(informed[which])))
        return with_derivatives(outer(root[which], root[which]), exact)

    z_root = triangularize(0 * lanes.eye(k, root), root[:k]).lower
    gains: _Gains = link.gains.arrays
    H, back = transpose(gains.whitened_H), gains.back
    message = _Message(
        mean[:k],
        z_root,
        cov(slice(k)),
        matvec(H, gains.residual) + back(later.score[:, None])[:, 0],
        outer(H, H) + back(transpose(back(later.information))),
        outer(H, gains.z_gain) + back(transpose(informed[:k])),
        later.status,
    )
    if link.flat is not None:
        message = _with_flat(message, later, link.flat, gains, with_z[:k, n:])
    x_root = matmul(U, z_root)
    x_with_z = matmul(U, message.z_cov) - first_order(E, message.information_root)
    x_informed = outer(U, message.information_root) + first_order(E, message.information)
    x_cov = outer(x_with_z, U) + E - transpose(first_order(E, transpose(x_informed)))
    # Cov[x, next x] by the same rule. Given the readings so far, it is x_rows next_rootᵀ + x_cross.
    x_rows = matmul(U, extra.root[:k])
    x_cross = transpose(first_order(transpose(cross[:k]), transpose(U))) + first_order(
        E, back(lanes.eye(n, E))
    )
    if link.flat is not None:
        x_rows -= lanes.pad(first_order(E, matmul(H, link.flat.design)), columns=(n, 0))
    ahead = outer(x_rows, later.information_root) + first_order(x_cross, later.information)
    lag = (
        outer(matmul(x_rows, later.z_cov) - first_order(x_cross, later.information_root), next_root) + x_cross
    )
    lag = transpose(lag) - first_order(next_slack, transpose(ahead))
    return message, Posterior(
        x + matvec(U, message.z_mean) + first_order_vector(E, message.score),
        with_derivatives(outer(x_root, x_root), x_cov),
        with_derivatives(outer(matmul(next_root, later.z_root), matmul(U, root[:k, :k])), lag),
        mean[k:],
        cov(slice(k, None)),
    )


def _with_flat(message: _Message, later: _Message, flat: _Flat, gains: _Gains, with_d: Matrix) -> _Message:
    """Count the spent readings, and how the score moves with the next d. `with_d` is Cov[z, next d]."""
    n, slope = len(later.score), matmul(transpose(gains.whitened_H), flat.design)
    cross = outer(slope, gains.back(later.information_root[:, n:]))
    return message._replace(
        score=message.score - matvec(slope, later.z_mean[n:]) - flat.score,
        information=message.information - sandwich(slope, later.z_cov[n:, n:]) - lanes.plus_transpose(cross),
        information_root=message.information_root + transpose(flat.fixed) + outer(slope, with_d),
    )
