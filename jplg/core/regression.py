"""Regressing Gaussian variables on some of them, whose covariance may be singular or infinite."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call
from jplg._jax.vanishing import change
from jplg._native.lanes import operate
from jplg.core import diffuse, lanes
from jplg.core.gaussian import Gaussian, transform
from jplg.core.lanes import Mask, Matrix


def regressed(x: Gaussian, known: Mask, carried: Matrix | None = None) -> tuple[Matrix, Gaussian]:
    """Take from each variable its regression on some of the first: the matrix that does so, and the rest.

    This is Gram-Schmidt on the rows of the root. It passes over a variable that the earlier ones determine.
    If a matrix is `carried`, the first result is the product with that.
    """
    carried = lanes.eye(len(x.root), x.root) if carried is None else carried
    arrays = {"root": x.root, "others": lanes.join([x.mean[:, None], carried], 1), "slack": x.slack}
    shape = jnp.broadcast_shapes(known.shape[1:], *(a.shape[2:] for a in arrays.values()))
    results: Shapes = {name: jax.ShapeDtypeStruct(a.shape[:2] + shape, a.dtype) for name, a in arrays.items()}
    found = call(_Regression(), arrays | {"known": known}, results)
    return found["others"][:, 1:], Gaussian(found["others"][:, 0], found["root"], change(found["slack"]))


class _Regression(Operation):
    """The first column of `others` is the mean."""

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        root, others, slack, known = (arguments[name] for name in ("root", "others", "slack", "known"))
        limits, width = jnp.finfo(root.dtype), root.shape[1]
        rounding = (64 * limits.eps) ** 2 * (root**2).sum(1) + (4 * limits.eps * others[:, 0]) ** 2
        rounding = lax.stop_gradient(rounding + limits.tiny**0.5)

        def eliminate(carry: tuple[Matrix, Matrix], k: Array) -> tuple[tuple[Matrix, Matrix], None]:
            rows, slack = carry[0], change(carry[1])
            cross = lanes.matvec(rows[:, :width], rows[k, :width]) + slack[:, k]
            usable = known[k] & (cross[k] > rounding[k])
            slope = jnp.where(usable, cross / jnp.where(usable, cross[k], 1), 0)[:, None]
            half = lanes.transpose(slack - slope * slack[k])
            return (rows - slope * rows[k], change(half - slope * half[k])), None

        shape = jnp.broadcast_shapes(known.shape[1:], *(a.shape[2:] for a in (root, others, slack)))
        start: Any = tuple(lanes.spread(a, 2, shape) for a in (lanes.join([root, others], 1), slack))
        rows, slack = lax.scan(eliminate, start, jnp.arange(len(known), dtype=jnp.uint32))[0]
        return {"root": rows[:, :width], "others": rows[:, width:], "slack": slack}

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        if target.path != "native":
            return self.define(target, arguments, {})
        given, slack = [arguments[name] for name in ("root", "others", "known")], arguments["slack"]
        found = operate("regression", given, [(a.shape[:2], a.dtype) for a in given[:2]], slack.ndim - 2)
        arrays = dict(zip(("root", "others", "slack"), (*found, jnp.zeros_like(slack)), strict=True))
        return {name: jnp.broadcast_to(arrays[name], like.shape) for name, like in wanted.items()}


def spent(
    x: Gaussian, directions: Matrix, known: Mask, carried: Matrix
) -> tuple[Gaussian, Matrix, Mask, Matrix]:
    """The same arguments, once each known variable that sees a diffuse direction has been solved for that."""
    shape = jnp.broadcast_shapes(directions.shape[2:], known.shape[1:])
    given = lanes.spread(directions, 2, shape), lanes.spread(lanes.eye(len(x.root), x.root), 2, shape)
    unchanged = *given, jnp.zeros((len(known), *shape), directions.dtype)
    directions, mixing, pivots = lax.cond(
        directions.any(), lambda: diffuse.substitute(directions, known), lambda: unchanged
    )
    return transform(mixing, x), directions, known & (pivots == 0), lanes.matmul(mixing, carried)
