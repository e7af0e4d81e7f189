"""Moving a covariance's derivatives from its slack into its root, as those of the Cholesky factor.

Draws and sigma points need that, since they lie along the root's columns. The manual's page on derivatives
has the algebra, under Sigma points, and native/operations.cc has the same adjoint.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jplg._jax.compiling import stored, stored_cotangent
from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call, in_higher_derivative, named
from jplg._jax.vanishing import change, second_order, with_derivatives
from jplg._native.lanes import operate
from jplg.core import lanes
from jplg.core.lanes import Mask, Matrix, Vector, diagonal, matmul, outer, plus_transpose, transpose
from jplg.core.triangular import invert_lower


def absorb(lower: Matrix, slack: Matrix, smallest_pivot: float | None, order: int) -> tuple[Matrix, Matrix]:
    """`as_cholesky`, along the pivots above a fraction of their row's norm, or else above rounding."""
    fraction = float(jnp.finfo(lower.dtype).eps) ** 0.75 if smallest_pivot is None else smallest_pivot
    resolved = diagonal(lower) ** 2 > fraction**2 * (lower**2).sum(1)
    found = as_cholesky(lower[:0, 0], lower, slack, resolved, order)
    return found["root"], found["slack"]


def as_cholesky(
    mean: Vector, lower: Matrix, slack: Matrix, resolved: Mask, order: int, curved: PyTree = None
) -> Arrays:
    """Give a root that is triangular in value the derivatives of the Cholesky factor.

    Args:
        mean: The centre of the sigma points, or empty for other uses.
        lower: The root.
        slack: The vanishing part of the covariance.
        resolved: The columns that take the slack's derivatives. Along the others those stay where they are.
        order: The order up to which the root takes them. The slack keeps the rest.
        curved: A pytree that, when called, says along which columns the points' function is not straight.
            A first derivative in forward mode spares the others, whose pivots may be tiny.

    Returns:
        The "mean", the "root" and the "slack" that is left, which are the same Gaussian to every order. Also
        "origin" and "axes", copies of the first two for placing the points. The derivatives by those show the
        size of the points' rounding, which might cancel in a total.
    """
    shape = jnp.broadcast_shapes(lower.shape, slack.shape, resolved[None].shape)
    given, structure = named(lax.stop_gradient(curved))
    given |= {"mean": mean, "root": lower, "slack": slack, "resolved": resolved}
    results = dict.fromkeys(("root", "axes", "slack"), jax.ShapeDtypeStruct(shape, lower.dtype))
    return call(_Cholesky(order, shape, structure), given, results | {"mean": mean, "origin": mean})


@dataclasses.dataclass(frozen=True)
class _Cholesky(Operation):
    order: int
    shape: tuple[Any, ...]
    curved: Callable[[Arrays], PyTree]

    def linearize(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        curved = None if in_higher_derivative.value else self.curved(arguments)
        return dataclasses.replace(self, order=1).define(target, arguments, record, curved and curved())

    def define(self, target: Target, arguments: Arrays, record: Arrays, taken: Mask | None = None) -> Arrays:
        lower, moved = lax.stop_gradient(arguments["root"]), change(arguments["root"])
        inverse, slack = invert_lower(lower, arguments["resolved"]), change(arguments["slack"])

        def solve(target: Matrix) -> Matrix:
            half = stored_cotangent(outer(target, inverse))
            whitened = stored_cotangent(matmul(inverse, half))
            return stored_cotangent(change(half - outer(lower, lanes.lower_half(whitened))))

        def unabsorbed(step: Matrix) -> Matrix:
            return slack + second_order(moved, moved) - second_order(step, step)

        # A rotation makes the root's own change triangular. By way of the covariance it would lose digits.
        angles = stored_cotangent(_above_diagonal(matmul(inverse, moved)))
        angles = angles if taken is None else jnp.where(taken[None] | taken[:, None], angles, 0)
        turned, absorbed = change(matmul(lower, transpose(angles) - angles)), solve(slack)
        for _ in range(self.order - 1):
            absorbed = solve(unabsorbed(moved + turned + absorbed))
        if taken is not None:
            absorbed = change(jnp.where(taken[None], absorbed, -turned))
        step = moved + (turned + absorbed)
        left = unabsorbed(step) - plus_transpose(outer(absorbed, lower))
        return _results(arguments["mean"], with_derivatives(lower, step), change(left))

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        root = jnp.broadcast_to(arguments["root"], self.shape)
        return _results(arguments["mean"], root, jnp.zeros_like(root))

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays:
        by = jax.tree.map(jnp.zeros_like, self.evaluate(target, arguments, {})) | cotangents
        sizes = jnp.abs(by["mean"]) + jnp.abs(by["origin"]) + jnp.abs(by["axes"][: len(by["mean"])]).sum(1)
        given = [arguments[name] for name in ("mean", "root", "resolved")]
        given += [sizes, by["root"] + by["axes"], by["slack"]]
        if target.path == "native":
            results = [(self.shape[:2], sizes.dtype)] * 2
            by_root, by_slack = operate("cholesky adjoint", given, results, len(self.shape) - 2)
        else:
            by_root, by_slack = _adjoint(*given)
        found = {"mean": by["mean"] + by["origin"], "root": by_root, "slack": by_slack}
        return {name: lanes.summed_to(found[name], a.shape) for name, a in wanted.items()}


def _results(mean: Vector, root: Matrix, slack: Matrix) -> Arrays:
    return {"mean": mean, "origin": mean, "root": root, "axes": root, "slack": slack}


def _adjoint(
    mean: Vector, lower: Matrix, resolved: Mask, sizes: Vector, by_root: Matrix, by_slack: Matrix
) -> tuple[Matrix, Matrix]:
    """The derivatives by the old root and slack.

    Where those by the new ones differ only by the points' rounding, which a small pivot would magnify, that
    by the slack stands.
    """
    twice, inverse = plus_transpose(by_slack), invert_lower(lower, resolved)
    apart, agrees = stored(by_root - matmul(twice, lower)), jnp.zeros_like(resolved)
    if len(mean):
        eps = float(jnp.finfo(lower.dtype).eps)
        terms = sizes + jnp.abs(by_root).sum(1) + lanes.matvec(jnp.abs(twice), jnp.abs(mean)) / 8
        agrees = (jnp.abs(apart) <= eps**0.65 * terms[:, None]).all(0)
        # A small column of `by_root` is all rounding, and must not reach earlier steps either.
        small = jnp.abs(diagonal(twice)) * diagonal(lower) <= eps**0.35 * terms
        by_root = jnp.where((agrees & small)[None], by_root - apart, by_root)
        apart = jnp.where(agrees[None], 0, apart)
    half = apart - matmul(transpose(inverse), transpose(lanes.lower_half(matmul(transpose(apart), lower))))
    overlap = matmul(transpose(by_root), lower)
    angles = jnp.where(agrees[None] & agrees[:, None], 0, _above_diagonal(overlap - transpose(overlap)))
    return by_root + matmul(transpose(inverse), angles), (twice + plus_transpose(matmul(half, inverse))) / 2


def _above_diagonal(a: Matrix) -> Matrix:
    return a * lanes.pattern(1 - np.tri(len(a)), a)
