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

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jplg.core.backend import (
    AnyArray,
    namespace,
    outer,
    scan,
    while_loop,
)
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
    """A PLG's parameters are well formed, but its recursion would reach a negative variance.

    Example:
        >>> try:
        ...     jplg.PLG(skyline=[(1, 0)], G=0, J=1, Sigma_eta=1, C_eta=0.6, mu0=0, Sigma0=1)
        ... except jplg.InvalidPLG:
        ...     print("No MA(1) has a correlation of 0.6.")
        No MA(1) has a correlation of 0.6.
    """


class Recursion(NamedTuple):
    """The matrices of the paper's covariance recursion, for one model, in units that make them of order 1."""

    G: AnyArray
    J: AnyArray
    Sigma_eta: AnyArray
    C_eta: AnyArray
    Sigma0: AnyArray
    Sigma_adj: AnyArray

    def noise(self, Delta: Float[AnyArray, "n n"]) -> Float[AnyArray, "noises noises"]:
        """The joint covariance of (v, w) for this Delta."""
        G, J, C = self.G, self.J, self.C_eta
        R, N = self.Sigma_adj + J @ Delta @ J.T, (C.T + G @ Delta) @ J.T
        Q = self.Sigma_eta + 2 * G @ C + G @ Delta @ G.T - Delta
        return symmetrize(namespace(Delta).block([[R, N.T], [N, Q]]))


class Limit(NamedTuple):
    """The limit X of the recursion, and roots of O over a short horizon and an endless one."""

    X: AnyArray
    near: AnyArray
    far: AnyArray


class Factors(NamedTuple):
    """A Delta, the roots of the covariances that it gives, and whether each of the two has one."""

    Delta: AnyArray
    noise_root: AnyArray
    initial_root: AnyArray
    limit: Limit
    noise_valid: AnyArray
    start_valid: AnyArray


def find_factors(recursion: Recursion, eps: Float[AnyArray, ""], tightly: bool = True) -> Factors:
    """Search for a Delta, for parameters that were rounded to the relative precision `eps`.

    On the boundary of the valid set, as for a constant level, rounding alone decides whether X exists. So the
    search allows for a little error, and then for more, up to what rounding of the parameters can explain.
    Unless `tightly`, it allows for the most at once, which is enough to tell valid from invalid.
    """

    def unfinished(search: tuple[AnyArray, AnyArray, Factors]) -> AnyArray:
        count, _, found = search
        return (count < 2) | ((allowance(count) < most) & ~found.start_valid)

    def attempt(search: tuple[AnyArray, AnyArray, Factors]) -> tuple[AnyArray, AnyArray, Factors]:
        count, size, earlier = search
        found = _attempt(recursion, size, allowance(count), nothing if xp is np and not count else None)
        measured = xp.sqrt(xp.abs(xp.diag(found.limit.X)))
        size = xp.where((count == 0) & (measured > 0) & xp.isfinite(measured), measured, size)
        noise_valid = found.noise_valid | (earlier.noise_valid & (count > 1))
        return count + 1, size, found._replace(noise_valid=noise_valid)

    def allowance(count: AnyArray) -> AnyArray:
        """The first attempt is generous, and serves only to measure the size of the state."""
        return xp.where(
            (count == 0) | (not tightly), most, np.finfo(dtype).eps * 4.0 ** (xp.asarray(count, dtype) - 3)
        )

    xp, dtype, (m, n) = namespace(recursion), recursion.G.dtype, recursion.J.shape
    most, size, zero = (eps**0.7).astype(dtype), xp.ones(n, dtype), xp.zeros((n, n), dtype)
    nothing = Factors(
        zero, xp.zeros((m + n, m + n), dtype), zero, Limit(zero, zero, zero), np.False_, np.False_
    )
    return while_loop(unfinished, attempt, (np.int32(0), size, nothing))[2]


def _attempt(
    recursion: Recursion, size: Float[AnyArray, " n"], allowance: Float[AnyArray, ""], blank: Factors | None
) -> Factors:
    """With `blank` factors, only their limit is found."""
    xp = namespace(recursion)
    G, J, Sigma_eta, _, Sigma0, Sigma_adj = map(xp.abs, recursion)
    variance = xp.concatenate(
        [xp.diag(Sigma_adj) + (J @ size) ** 2, xp.diag(Sigma_eta) + size**2 + (G @ size) ** 2]
    )
    limit = steady_limit(recursion, allowance * variance)
    if blank is not None:
        return blank._replace(limit=limit)
    inverse_root = eliminate(limit.far, xp.eye(len(G), dtype=G.dtype))
    Deltas = limit.X - xp.asarray(DEPTHS, G.dtype)[:, None, None] * (inverse_root.T @ inverse_root)

    def try_one(Delta: AnyArray) -> tuple[AnyArray, ...]:
        large = xp.abs(xp.diag(Delta))  # A weakly observed mode can put Delta far below X.
        beyond = xp.sqrt(xp.maximum(large - size**2, 0))
        extra = xp.concatenate([J @ beyond, beyond + G @ beyond]) ** 2
        return (
            *uncertain_root(recursion.noise(Delta), variance + extra, allowance),
            *uncertain_root(
                symmetrize(recursion.Sigma0) - Delta, xp.diag(Sigma0) + size**2 + large, allowance
            ),
        )

    if xp is np and (usual := try_one(Deltas[0]))[1] and usual[3]:
        return Factors(Deltas[0], usual[0], usual[2], limit, usual[1], usual[3])
    noise_root, noise_valid, initial_root, start_valid = xp.vectorize(
        try_one, signature="(n,n)->(k,k),(),(n,n),()"
    )(Deltas)
    best = xp.argmax(noise_valid & start_valid)
    valid = noise_valid[best] & start_valid[best]
    return Factors(Deltas[best], noise_root[best], initial_root[best], limit, noise_valid.any(), valid)


def steady_limit(recursion: Recursion, margin: Float[AnyArray, " noises"]) -> Limit:
    """The steady state with a little more variance in each noise, which moves it off the boundary."""
    xp, G, J = namespace(recursion), recursion.G, recursion.J
    m, n = J.shape
    noise = recursion.noise(xp.zeros_like(G)) + xp.diag(margin)
    R, N, Q = noise[:m, :m], noise[m:, :m], noise[m:, m:]
    # Any start will do but one that meets a zero variance on the way, which round numbers can.
    X = iterate(Riccati(G.T, J.T, Q, R, N), xp.full(n, xp.pi / 2, G.dtype))
    S = R + J @ X @ J.T
    root, _ = uncertain_root(S, xp.abs(xp.diag(S)), xp.zeros((), G.dtype))
    seen, explained = xp.hsplit(eliminate(root, xp.hstack([J, J @ X @ G.T + N.T])), 2)
    closed = G.T - seen.T @ explained

    def refine(roots: tuple[AnyArray, AnyArray], _: Any) -> tuple[tuple[AnyArray, AnyArray], None]:
        """Powers lose digits in the skyline basis, so sum again in the basis that the first sum gives."""
        basis = roots[1]
        power, start = xp.split(eliminate(basis, xp.hstack([closed @ basis, seen.T])), [n], axis=1)
        near, far = _information(power, start)
        return (basis @ near, basis @ far), None

    return Limit(X, *scan(refine, (xp.eye(n, dtype=G.dtype),) * 2, 2)[0])


def _information(A: Float[AnyArray, "n n"], B: Float[AnyArray, "n m"]) -> tuple[AnyArray, AnyArray]:
    """Roots of the sum of `A^k B B' A^k'`, over a short horizon and an endless one."""
    xp, n = namespace(A), len(A)

    def double(state: tuple[AnyArray, AnyArray], _: Any) -> tuple[tuple[AnyArray, AnyArray], AnyArray]:
        power, root = state
        root = _triangle(xp.hstack([root, power @ root]))
        return (power @ power, xp.hstack([root, xp.zeros_like(B)])), root

    start, count = (A, xp.hstack([B, xp.zeros_like(A)])), doublings(A)
    if xp is np and np.isfinite(A).all() and 0 < (radius := np.abs(np.linalg.eigvals(A)).max()) < 1:
        # After this many the powers are below rounding, even those of a chain of n equal poles.
        count = min(count, int(np.log2(n + (40 + 10 * n) / -np.log(radius))) + 2)
    roots = scan(double, start, count)[1]
    return roots[min(max(BASIS_DOUBLINGS, n.bit_length()), count) - 1], roots[-1]


def _triangle(root: Float[AnyArray, "n k"]) -> Float[AnyArray, "n n"]:
    if namespace(root) is not np:
        return lower_root(root)
    lower = np.transpose(np.linalg.qr(root.T, mode="r"))
    return lower * np.sign(lower.diagonal())


def uncertain_root(
    matrix: Float[AnyArray, "k k"], variance: Float[AnyArray, " k"], allowance: Float[AnyArray, ""]
) -> tuple[Float[AnyArray, "k k"], Bool[AnyArray, ""]]:
    """Pivoted Cholesky of a matrix whose entries are uncertain by `allowance`, and whether it reproduces it.

    The allowance is relative to `variance`, the size of the terms that cancelled in the matrix. The filter's
    own Cholesky judges by the diagonal, and so would refuse a zero that rounding has left at -1e-17.
    """
    xp = namespace(matrix)
    size = xp.sqrt(xp.where(variance > 0, variance, 1))

    def peel(rest: AnyArray, _: Any) -> tuple[AnyArray, AnyArray]:
        best = (left := rest.diagonal()).argmax()
        column = xp.where(left[best] > allowance, rest[best] / xp.sqrt(left[best]), 0)
        # An entry beyond its row's remaining deviation is rounding divided by a small pivot.
        bound = xp.sqrt(xp.maximum(left, 0) + 4 * len(matrix) * allowance)
        column = xp.minimum(xp.maximum(column, -bound), bound)
        return rest - outer(column, column), column

    rest, columns = scan(peel, matrix / outer(size, size), len(matrix))
    return size[:, None] * columns.T, xp.all(xp.abs(rest) <= 4 * len(matrix) * allowance)
