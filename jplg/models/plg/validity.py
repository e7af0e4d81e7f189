"""Whether the paper's parameters describe a process, and a realisation if they do.

The paper's recursion is a Kalman predictor for (G, J) whose "noise covariance" is indefinite. Moving any
symmetric Delta out of the state's covariance and into the noise leaves the predictions as they are:

    R = Sigma_adj + J Delta J'        N = (C' + G Delta) J'        P0 = Sigma0 - Delta
    Q = Sigma_eta + G C + C' G' + G Delta G' - Delta

The parameters are valid when some Delta makes P0 and the joint noise positive semidefinite. For the noise,
Delta may run from X - inv(O) to X, where X is the steady state of the recursion and O is the information
that the steady-state innovations hold about the start. Because Delta does not affect the predictions, it is
found with derivatives stopped, and the parameters reach the realisation through the sums above.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg.core.elimination import eliminate
from jplg.core.lyapunov import doublings
from jplg.core.matrices import symmetrize
from jplg.core.riccati import Riccati, iterate
from jplg.core.triangular import lower_root

# How far from X towards X - inv(O) to try Delta. The middle gives the noise more rank, which suits learning.
DEPTHS = (0.5, 0.75, 0.9, 0.99, 1.0, 0.0)
# The realisation's state is orthonormal as seen through this many innovations, as a power of two.
BASIS_DOUBLINGS = 6


class InvalidPLG(ValueError):
    """The parameters are well formed, but the paper's recursion would reach a negative variance."""


class Recursion(NamedTuple):
    """The matrices of the paper's covariance recursion, for one model, in units that make them of order 1."""

    G: Array
    J: Array
    Sigma_eta: Array
    C_eta: Array
    Sigma0: Array
    Sigma_adj: Array

    def noise(self, Delta: Float[Array, "n n"]) -> Float[Array, "noises noises"]:
        """The joint covariance of (v, w) for this Delta."""
        G, J, C = self.G, self.J, self.C_eta
        R, N = self.Sigma_adj + J @ Delta @ J.T, (C.T + G @ Delta) @ J.T
        Q = self.Sigma_eta + 2 * G @ C + G @ Delta @ G.T - Delta
        return symmetrize(jnp.block([[R, N.T], [N, Q]]))


class SteadyState(NamedTuple):
    """The limit X of the recursion, and roots of O over a short horizon and an endless one."""

    X: Array
    near: Array
    far: Array


class Factors(NamedTuple):
    """A Delta, the roots of the covariances that it gives, and whether each of the two has one."""

    Delta: Array
    noise_root: Array
    initial_root: Array
    steady: SteadyState
    noise_valid: Array
    start_valid: Array


def find_factors(recursion: Recursion, eps: Float[Array, ""]) -> Factors:
    """Search for a Delta, for parameters that were rounded to the relative precision `eps`.

    On the boundary of the valid set, as for a constant level, rounding alone decides whether X exists. So the
    search allows for a little error, and then for more, up to what rounding of the parameters can explain.
    """

    def unfinished(search: tuple[Array, Array, Factors]) -> Array:
        count, _, found = search
        return (count < 2) | ((allowance(count) < most) & ~found.start_valid)

    def attempt(search: tuple[Array, Array, Factors]) -> tuple[Array, Array, Factors]:
        count, size, earlier = search
        found = _attempt(recursion, size, allowance(count))
        measured = jnp.sqrt(jnp.abs(jnp.diag(found.steady.X)))
        size = jnp.where((count == 0) & (measured > 0) & jnp.isfinite(measured), measured, size)
        noise_valid = found.noise_valid | (earlier.noise_valid & (count > 1))
        return count + 1, size, found._replace(noise_valid=noise_valid)

    def allowance(count: Array) -> Array:
        """The first attempt is generous, and serves only to measure the size of the state."""
        return jnp.where(count == 0, most, jnp.finfo(dtype).eps * 4.0 ** (count.astype(dtype) - 3))

    dtype = recursion.G.dtype
    most, size = (eps**0.7).astype(dtype), jnp.ones(len(recursion.G), dtype)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(_attempt, recursion, size, most))
    return lax.while_loop(unfinished, attempt, (jnp.int32(0), size, nothing))[2]


@jax.jit
def _attempt(recursion: Recursion, size: Float[Array, " n"], allowance: Float[Array, ""]) -> Factors:
    G, J, Sigma_eta, _, Sigma0, Sigma_adj = map(jnp.abs, recursion)
    variance = jnp.concatenate(
        [jnp.diag(Sigma_adj) + (J @ size) ** 2, jnp.diag(Sigma_eta) + size**2 + (G @ size) ** 2]
    )
    steady = _steady_state(recursion, allowance * variance)
    inverse_root = eliminate(steady.far, jnp.eye(len(G), dtype=G.dtype))
    Deltas = steady.X - jnp.asarray(DEPTHS, G.dtype)[:, None, None] * (inverse_root.T @ inverse_root)

    def try_one(Delta: Array) -> tuple[Array, ...]:
        large = jnp.abs(jnp.diag(Delta))  # A weakly observed mode can put Delta far below X.
        beyond = jnp.sqrt(jnp.maximum(large - size**2, 0))
        extra = jnp.concatenate([J @ beyond, beyond + G @ beyond]) ** 2
        return (
            *_root(recursion.noise(Delta), variance + extra, allowance),
            *_root(symmetrize(recursion.Sigma0) - Delta, jnp.diag(Sigma0) + size**2 + large, allowance),
        )

    noise_root, noise_valid, initial_root, start_valid = jax.vmap(try_one)(Deltas)
    best = jnp.argmax(noise_valid & start_valid)
    valid = noise_valid[best] & start_valid[best]
    return Factors(Deltas[best], noise_root[best], initial_root[best], steady, noise_valid.any(), valid)


def _steady_state(recursion: Recursion, margin: Float[Array, " noises"]) -> SteadyState:
    """The steady state with a little more variance in each noise, which moves it off the boundary."""
    G, J = recursion.G, recursion.J
    m, n = J.shape
    noise = recursion.noise(jnp.zeros_like(G)) + jnp.diag(margin)
    R, N, Q = noise[:m, :m], noise[m:, :m], noise[m:, m:]
    # Any start will do but one that meets a zero variance on the way, which round numbers can.
    X = iterate(Riccati(G.T, J.T, Q, R, N), jnp.full(n, jnp.pi / 2, G.dtype))
    S = R + J @ X @ J.T
    root, _ = _root(S, jnp.abs(jnp.diag(S)), jnp.zeros((), G.dtype))
    seen, explained = jnp.hsplit(eliminate(root, jnp.hstack([J, J @ X @ G.T + N.T])), 2)
    closed = G.T - seen.T @ explained

    def refine(roots: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        """Powers lose digits in the skyline basis, so sum again in the basis that the first sum gives."""
        basis = roots[1]
        power, start = jnp.split(eliminate(basis, jnp.hstack([closed @ basis, seen.T])), [n], axis=1)
        near, far = _information(power, start)
        return (basis @ near, basis @ far), None

    return SteadyState(X, *lax.scan(refine, (jnp.eye(n, dtype=G.dtype),) * 2, length=2)[0])


def _information(A: Float[Array, "n n"], B: Float[Array, "n m"]) -> tuple[Array, Array]:
    """Roots of the sum of `A^k B B' A^k'`, over a short horizon and an endless one."""
    n = len(A)

    def double(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        power, root = state
        root = lower_root(jnp.hstack([root, power @ root]))
        return (power @ power, jnp.pad(root, ((0, 0), (0, B.shape[1])))), root

    roots = lax.scan(double, (A, jnp.pad(B, ((0, 0), (0, n)))), length=doublings(A))[1]
    return roots[max(BASIS_DOUBLINGS, n.bit_length()) - 1], roots[-1]


def _root(
    matrix: Float[Array, "k k"], variance: Float[Array, " k"], allowance: Float[Array, ""]
) -> tuple[Float[Array, "k k"], Bool[Array, ""]]:
    """Pivoted Cholesky of a matrix whose entries are uncertain by `allowance`, relative to `variance`.

    That is the size of the terms that cancelled in the matrix, which its own diagonal does not show.
    """
    size = jnp.sqrt(jnp.where(variance > 0, variance, 1))

    def peel(rest: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmax(jnp.diag(rest))
        column = jnp.where(rest[best, best] > allowance, rest[best] / jnp.sqrt(rest[best, best]), 0)
        return rest - jnp.outer(column, column), column

    rest, columns = lax.scan(peel, matrix / jnp.outer(size, size), length=len(matrix))
    return size[:, None] * columns.T, jnp.all(jnp.abs(rest) <= 4 * len(matrix) * allowance)
