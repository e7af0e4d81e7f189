"""The discrete algebraic Riccati equation, by doubling from a guess.

Writing X = guess + Y gives a Riccati equation for Y whose input cost is R + B' guess B. That is invertible
even when R is not, and A is never inverted. Solving again from the answer removes the rounding error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg.core.backend import (
    AnyArray,
    namespace,
    while_loop,
)
from jplg.core.checks import ArrayInput, full_precision
from jplg.core.elimination import eliminate, solve
from jplg.core.lyapunov import doublings, is_stable, solve_stable
from jplg.core.matrices import read_arrays, require, require_symmetric, symmetrize
from jplg.core.precision import public
from jplg.core.status import nan_where, plus_nan
from jplg.core.units import inherit

MAX_PASSES = 6


class Riccati(NamedTuple):
    """The equation X = A'XA - (A'XB + S) (R + B'XB)^-1 (B'XA + S') + Q."""

    A: AnyArray
    B: AnyArray
    Q: AnyArray
    R: AnyArray
    S: AnyArray

    def gain(self, X: Float[AnyArray, "... n n"]) -> Float[AnyArray, "... l n"]:
        """The feedback u = -gain x that is best when the next state costs x'Xx."""
        return solve(self.R + self.B.mT @ X @ self.B, self.B.mT @ X @ self.A + self.S.mT)

    def cost(
        self, X: Float[AnyArray, "... n n"], gain: Float[AnyArray, "... l n"]
    ) -> Float[AnyArray, "... n n"]:
        """The cost of a step under that feedback, with X after it. At the best gain it is the right side."""
        closed = self.A - self.B @ gain
        return symmetrize(closed.mT @ X @ closed + self.Q + (gain.mT @ self.R - 2 * self.S) @ gain)


@public
def solve_riccati(
    A: ArrayInput, B: ArrayInput, Q: ArrayInput, R: ArrayInput, S: ArrayInput | None = None
) -> Float[Array, "... n n"]:
    """The stabilising solution of `X = A'XA - (A'XB + S) inv(R + B'XB) (B'XA + S') + Q`.

    The convention is that of `scipy.linalg.solve_discrete_are`. A and R may be singular, provided that
    R + B'XB is not. It works under `jit` and `vmap`, and has derivatives of every order in both modes.

    Args:
        A: `(..., n, n)`. The batch axes of all arguments broadcast.
        B: `(..., n, l)`.
        Q: `(..., n, n)`, symmetric.
        R: `(..., l, l)`, symmetric.
        S: `(..., n, l)`, zero by default.

    Returns:
        X. If the arguments are traced, an element of the batch that has no solution is NaN.

    Raises:
        ValueError: If the arguments are concrete and there is no stabilising solution.

    Example:
        >>> import jplg
        >>> round(float(jplg.solve_riccati(1.0, 1.0, 1.0, 1.0)[0, 0]), 4)  # the golden ratio
        1.618
    """
    arrays = read_arrays(A=(A, "nn"), B=(B, "nl"), Q=(Q, "nn"), R=(R, "ll"), S=(S, "nl"))
    require_symmetric("Q", arrays["Q"])
    require_symmetric("R", arrays["R"])
    X, _, solved = riccati(Riccati(**{"S": jnp.zeros_like(arrays["B"])} | arrays))
    require(
        solved,
        "The Riccati equation has no stabilising solution. B must reach every mode of A on or outside the "
        "unit circle, Q must weigh every mode on it, and R + B'XB must be invertible.",
    )
    return plus_nan(X, nan_where(~solved, ((a, 2) for a in arrays.values())))


@jax.jit
@full_precision
def riccati(equation: Riccati) -> tuple[Float[Array, "... n n"], Float[Array, "... l n"], Bool[Array, "..."]]:
    """The stabilising solution, its gain, and whether it exists. Where not, both are constant zeros."""

    def one(*matrices: Array) -> tuple[Array, Array, Array]:
        A, B, Q, R, S = matrices
        equation = Riccati(A, B, symmetrize(Q), symmetrize(R), S)
        fixed = lax.stop_gradient(equation)
        X = iterate(fixed, _typical_size(fixed))
        gain = fixed.gain(X)
        solved = is_stable(fixed.A - fixed.B @ gain) & satisfies(fixed, X, gain)
        harmless = Riccati(*map(jnp.zeros_like, fixed))._replace(R=jnp.eye(len(R), dtype=R.dtype))
        equation = jax.tree.map(lambda given, other: jnp.where(solved, given, other), equation, harmless)
        X = _implicit(equation, jnp.where(solved, X, 0))
        return X, equation.gain(X), solved

    return jnp.vectorize(one, signature="(n,n),(n,l),(n,n),(l,l),(n,l)->(n,n),(l,n),()")(*equation)


@jax.custom_jvp
def _implicit(equation: Riccati, X: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Give a solution the derivatives that its equation implies."""
    return X


@_implicit.defjvp
@full_precision
def _implicit_jvp(primals: tuple[Riccati, Array], tangents: tuple[Riccati, Array]) -> tuple[Array, Array]:
    equation, X = primals[0], _implicit(*primals)
    gain = equation.gain(X)
    # The gain is optimal, so to first order it may be held still. What is left is a Lyapunov equation.
    _, change = jax.jvp(lambda equation: equation.cost(X, gain), (equation,), (tangents[0],))
    return X, solve_stable((equation.A - equation.B @ gain).T, change)


def satisfies(equation: Riccati, X: Float[Array, "n n"], gain: Float[Array, "l n"]) -> Bool[Array, ""]:
    """Whether the residual is small beside the terms that cancel in it."""
    eps = jnp.finfo(X.dtype).eps
    closed, magnitude = jnp.abs(equation.A - equation.B @ gain), jnp.abs(gain)
    terms = jnp.abs(X) + closed.T @ jnp.abs(X) @ closed + magnitude.T @ jnp.abs(equation.R) @ magnitude
    size = jnp.sqrt(jnp.diag(terms + jnp.abs(equation.Q)) + eps * _typical_size(equation) ** 2)
    return jnp.all(jnp.abs(equation.cost(X, gain) - X) <= 10 * jnp.sqrt(eps) * jnp.outer(size, size))


def iterate(equation: Riccati, size: Float[AnyArray, " n"]) -> Float[AnyArray, "n n"]:
    """The limit of the Riccati recursion from `diag(size**2)`, unchecked, for one equation."""
    xp, (A, B, Q, R, S) = namespace(size), equation
    units = xp.outer(size, size)
    scaled = Riccati(size[:, None] * A / size, size[:, None] * B, Q / units, R, S / size[:, None])
    eps = np.finfo(A.dtype).eps

    def unsettled(state: tuple[AnyArray, AnyArray, AnyArray]) -> AnyArray:
        count, X, correction = state
        scale = xp.sqrt(xp.abs(xp.diag(X)) + eps)
        return (count < MAX_PASSES) & xp.any(xp.abs(correction) > xp.sqrt(eps) * xp.outer(scale, scale))

    def correct(state: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
        count, X, _ = state
        correction = _correction(scaled, X)
        return count + 1, X + correction, correction

    start = xp.eye(len(A), dtype=A.dtype)
    return units * while_loop(unsettled, correct, (np.int32(0), start, start))[1]


def _correction(equation: Riccati, guess: Float[AnyArray, "n n"]) -> Float[AnyArray, "n n"]:
    """Solve Y = F'Y (I + GY)^-1 F + H for what the guess lacks. Each round doubles the horizon."""
    xp, (A, B, _, R, S) = namespace(guess), equation
    identity = xp.eye(len(A), dtype=A.dtype)
    curvature = R + B.T @ guess @ B
    unit = xp.sqrt(xp.abs(xp.diag(curvature)))
    unit = xp.where(unit > 0, unit, 1)[:, None]
    both = eliminate(curvature / (unit * unit.T), xp.hstack([B.T @ guess @ A + S.T, B.T]) / unit) / unit
    gain, reach = xp.hsplit(both, 2)

    def unfinished(state: tuple[AnyArray, ...]) -> AnyArray:
        count, F, _, _ = state
        return (count < doublings(A)) & xp.any(xp.abs(F) > np.finfo(A.dtype).eps)

    def double(state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
        count, F, G, H = state
        damped_F, damped_G = xp.hsplit(eliminate(identity + G @ H, xp.hstack([F, G])), 2)
        return count + 1, F @ damped_F, symmetrize(G + F @ damped_G @ F.T), symmetrize(H + F.T @ H @ damped_F)

    start: tuple[AnyArray, ...] = (
        np.int32(0),
        A - B @ gain,
        symmetrize(B @ reach),
        equation.cost(guess, gain) - guess,
    )
    return while_loop(unfinished, double, start)[3]


def _typical_size(equation: Riccati) -> Float[Array, " n"]:
    """A rough size for the root of X's diagonal, positive and in the units of the problem."""
    A, B, Q, R, _ = map(jnp.abs, equation)
    size = inherit(jnp.sqrt(jnp.diag(Q)), A)  # A state costs as much as the states that it drives.
    price, effect = jnp.sqrt(jnp.diag(R)) + size @ B, jnp.hstack([B, A])

    def fill(_: Array | int, size: Array) -> Array:
        """A state that never costs anything takes its units from the inputs or the states that drive it."""
        prices = jnp.concatenate([price, size])
        cheapest = jnp.where((prices > 0) & (effect > 0), prices / effect, jnp.inf).min(axis=1)
        return jnp.where((size == 0) & jnp.isfinite(cheapest), cheapest, size)

    size = lax.fori_loop(0, len(A), fill, size)
    return jnp.where(size > 0, size, 1)
