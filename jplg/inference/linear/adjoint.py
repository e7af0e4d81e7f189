"""The gradient of the log-likelihood by the disturbance smoother, which is far cheaper than autodiff.

Going backwards, r and N are the score and the information of the later readings about the predicted state.
With ρ and Ω the same for the vector (y[t], x[t+1]), the derivatives at a step are ρ by its mean,
(ρρᵀ - Ω) / 2 by its covariance, and ρ x̂ᵀ - Ω C P by the matrix C = [H; A], where x̂ is the smoothed state.

Where a vague prior collapses, N is tiny along the directions in which P is huge, and their product is lost to
rounding. So the recursion watches that product, and from there back to the start it carries M = N U itself,
through the rotations of the forward pass, where P = U Uᵀ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.fusion import stored
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Noise, rotate
from jplg.core.lanes import Matrix, Vector, matmul, matvec, outer, transpose
from jplg.inference.linear.forward import Record, recorded_pass
from jplg.inference.linear.system import Problem, System


class _Sums(NamedTuple):
    """The derivatives so far. The three noise blocks are twice those by R, by the cross term and by Q."""

    H: Matrix
    A: Matrix
    R: Matrix
    cross: Matrix
    Q: Matrix
    drive: Matrix | None
    offset: Vector
    means: Array  # ρ at each step


class _Backward(NamedTuple):
    t: Int[Array, ""]  # the step that r and N are about
    r: Vector
    N: Matrix
    sums: _Sums


def scores(problem: Problem, coupled: int) -> tuple[tuple[Array, Problem], Int[Array, "..."]]:
    """Each lane's log-likelihood and its gradient, for a constant system and a proper start."""
    total, status, records = recorded_pass(problem, coupled)
    system = jax.tree.map(lambda a: a[0], problem.system)
    (steps, m), n, width = problem.y.shape[:2], len(problem.start.x.mean), total.shape[-1]

    def zeros(*shape: int) -> Array:
        return jnp.zeros((*shape, width), total.dtype)

    def at(t: Array) -> Record:
        return jax.tree.map(lambda a: a[t], records)

    drive = None if problem.u is None else zeros(m + n, problem.u.shape[1])
    sums = _Sums(
        zeros(m, n),
        zeros(n, n),
        zeros(m, m),
        zeros(n, m),
        zeros(n, n),
        drive,
        zeros(m + n),
        zeros(steps, m + n),
    )

    def plain(carry: tuple[_Backward, Array]) -> tuple[_Backward, Array]:
        state = _step(system, at(carry[0].t - 1), problem.u, carry[0], None)[0]
        return state, _is_safe(state, records.root)

    def careful(carry: tuple[_Backward, Vector, Matrix]) -> tuple[_Backward, Vector, Matrix]:
        state, z, M = carry
        record = at(state.t - 1)
        seen = lanes.diagonal(record.whitener) != 0
        rotation = rotate(
            matmul(system.matrix, record.root), system.noise.root, seen, coupled, rare=True
        ).rotation
        return _step(system, record, problem.u, state, (rotation, z, M))

    state = _Backward(jnp.int32(steps), zeros(n), zeros(n, n), sums)
    state, _ = lax.while_loop(lambda carry: (carry[0].t > 0) & carry[1], plain, (state, jnp.array(True)))
    root = records.root[jnp.minimum(state.t, steps - 1)]
    carry = (state, matvec(transpose(root), state.r), matmul(state.N, root))
    (_, r, N, sums), z, M = lax.while_loop(lambda carry: carry[0].t > 0, careful, carry)

    noise = (
        lanes.join([lanes.join([sums.R, transpose(sums.cross)], 1), lanes.join([sums.cross, sums.Q], 1)], 0)
        / 2
    )
    by_system = System(
        lanes.join([sums.H, sums.A], 0),
        None if system.drive is None else sums.drive,
        None if system.offset is None else sums.offset,
        Noise(zeros(m + n, m + n), noise),
    )
    by_start = Gaussian(r, r[:, None] * z - M, (r[:, None] * r - N) / 2)
    gradient = problem._replace(
        system=jax.tree.map(lambda a: a[None], by_system),
        start=problem.start._replace(x=by_start, scale=zeros(m)),
        y=-sums.means[:, :m],
        u=None if system.drive is None else (sums.means[:, :, None] * system.drive).sum(1),
    )
    return (total, gradient), status


def _step(
    system: System, record: Record, inputs: Array | None, later: _Backward, exact: Any
) -> tuple[_Backward, Any, Any]:
    """One step back. `exact` is None, or the step's rotation with the next step's Uᵀr and N U."""
    x, U, whitener, K, residual = record
    m, t, sums = len(residual), later.t - 1, later.sums
    H, A = system.matrix[:m], system.matrix[m:]
    whitened_H, L = matmul(whitener, H), stored(A - matmul(K, H))
    reading = stored(matvec(transpose(whitener), residual) - matvec(transpose(K), later.r))
    r = stored(matvec(transpose(H), reading) + matvec(transpose(A), later.r))
    NK, NL = matmul(later.N, K), matmul(later.N, L)
    N = matmul(transpose(whitened_H), whitened_H) + matmul(transpose(L), NL)
    if exact is None:
        P, z, M = outer(U, U), None, None
        smoothed, NLP, whitened_HP = x + matvec(P, r), matmul(NL, P), matmul(whitened_H, P)
    else:
        rotation, z, M = exact
        z = matvec(rotation[:, :m], residual) + matvec(rotation[:, m:], z)
        NLU = outer(M, rotation[:, m:])
        M = transpose(matmul(rotation[:, :m], whitened_H)) + matmul(transpose(L), NLU)
        smoothed, NLP, whitened_HP = x + matvec(U, z), outer(NLU, U), transpose(matmul(U, rotation[:, :m]))
    smoothed, rho = stored(smoothed), jnp.concatenate([reading, later.r])
    sums = _Sums(
        sums.H
        + reading[:, None] * smoothed
        - matmul(transpose(whitener), whitened_HP)
        + matmul(transpose(K), NLP),
        sums.A + later.r[:, None] * smoothed - NLP,
        sums.R
        + reading[:, None] * reading
        - matmul(transpose(whitener), whitener)
        - matmul(transpose(K), NK),
        sums.cross + later.r[:, None] * reading + NK,
        sums.Q + later.r[:, None] * later.r - later.N,
        None if inputs is None or sums.drive is None else sums.drive + rho[:, None] * inputs[t],
        sums.offset + rho,
        sums.means.at[t].set(rho),
    )
    return _Backward(t, r, N, sums), z, M


def _is_safe(state: _Backward, roots: Array) -> Array:
    """Whether the step before can multiply N by its covariance and keep three quarters of the digits."""
    variances = (roots[jnp.maximum(state.t - 1, 0)] ** 2).sum(1)
    return ~(lanes.diagonal(state.N) * variances > jnp.finfo(roots.dtype).eps ** -0.25).any()
