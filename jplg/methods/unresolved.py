"""The derivative by a variance that is too small for sigma points to resolve, such as one growing from zero.

It stays in the slack, and reaches the image through the function's Jacobian and Hessian at the mean. Neither
is computed until something is differentiated.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call, deferred, named
from jplg._jax.lanewise import call_in_lanes
from jplg._jax.tracing import Traced, trace
from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Source
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.methods.base import Image, assemble, slack_through
from jplg.methods.traced import at_points, finite_or_zero, jacobian_at, rough_jacobian, runs_forwards


def curved(function: Traced, mean: Vector, offsets: Matrix, inputs: PyTree) -> Mask | None:
    """Along which offsets a second difference is above rounding: at the mean, or at a point near it.

    That point catches what a symmetry hides at the mean, as in `speed * cos(heading)` at rest. The answer
    is None if no Hessian could stand in for the points.
    """
    if _hessian(function, mean, inputs) is None:
        return None
    n, slope = len(mean), rough_jacobian(function, mean, inputs)
    aside = lanes.matmul(offsets, lanes.pattern(np.cos(np.arange(1, n + 1))[:, None] / n, offsets))
    steps = lanes.join([0 * aside, offsets, -offsets], 1)
    values = at_points(function, mean[:, None] + lanes.join([steps, aside + steps], 1), inputs)
    values = values.reshape(len(values), 2, 2 * n + 1, *values.shape[2:])
    bend = values[:, :, 1 : n + 1] + values[:, :, n + 1 :] - 2 * values[:, :, :1]
    sizes = jnp.abs(mean) + jnp.abs(offsets).sum(1)
    terms = jnp.abs(values).max((1, 2)) + lanes.matvec(jnp.abs(slope), sizes)
    return ~(jnp.abs(bend) <= 8 * jnp.finfo(mean.dtype).eps * terms[:, None, None]).all((0, 1))


def with_unresolved(
    function: Traced,
    x: Gaussian,
    inputs: PyTree,
    jointly: bool,
    mean: Vector,
    root: Matrix,
    excess: float = 0,
) -> Image:
    """The image whose `mean` and `root` the points found, with the derivatives by x's slack.

    As the curvature moves the mean, the covariance changes by `excess` times the change of `shift shiftᵀ`,
    where the shift is the mean less the value at the centre.
    """
    point = lax.stop_gradient((function, inputs))
    slope = _slope(len(mean), x, point)
    given, structure = named((point, *lax.stop_gradient((x.mean, mean))))
    width = jnp.broadcast_shapes(mean.shape[1:], x.slack.shape[2:])
    cores = {"mean": mean.shape[:1], "slack": mean.shape[:1] * 2}
    shapes: Shapes = {name: jax.ShapeDtypeStruct(core + width, mean.dtype) for name, core in cores.items()}
    given |= {"slack": x.slack, "root": lax.stop_gradient(x.root)}
    more = call(_Curvature(structure, excess, shapes), given, shapes)
    joint = assemble(mean + more["mean"], root, slack_through(slope, x, jointly), x, jointly)
    return Image(joint, source=Source(slope, x, jointly, exact=False), noise_slack=more["slack"])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slope(size: int, x: Gaussian, point: Any) -> Matrix:
    """The Jacobian. It only multiplies the slack, so zero serves for values."""
    return _of_all(lambda mean, _: jnp.zeros((size, *mean.shape), mean.dtype), size, x.mean, point)


@_slope.defjvp
def _(size: int, primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    def jacobian(mean: Vector, point: Any) -> Matrix:
        return lanes.spread(rough_jacobian(point[0], mean, point[1]), 2, mean.shape[1:])

    slope = _of_all(jacobian, size, primals[0].mean, primals[1])
    return slope, jnp.zeros_like(slope)


def _of_all(function: Callable[..., Matrix], size: int, mean: Vector, point: Any) -> Matrix:
    """As one operation. Under `vmap`, JAX needs a function and its derivative rule to map the same axis."""
    shape = jax.ShapeDtypeStruct((size, *mean.shape), mean.dtype)
    return deferred(lambda _, *given: function(*given), shape, *lax.stop_gradient((mean, point)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Curvature(Operation):
    """What the slack adds through the Hessian, to the image's "mean" and "slack"."""

    structure: Callable[[Arrays], PyTree]
    excess: float
    shapes: Shapes

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        return jax.tree.map(jnp.zeros_like, wanted)

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        (function, inputs), centre, mean = self.structure(arguments)
        zeros = self.evaluate(target, arguments, self.shapes)
        if (hessian := _hessian(function, centre, inputs)) is None:
            return zeros
        hessian = hessian.reshape(len(mean), len(centre), *hessian.shape[1:])
        moved = zeros["mean"] + change((hessian * arguments["slack"]).sum((1, 2)) / 2)
        shift = self.excess * (mean - call_in_lanes(function, 1, centre, inputs))
        spread = moved[:, None] * finite_or_zero(shift)[None]
        return {"mean": moved, "slack": change(lanes.plus_transpose(spread))}

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays:
        def gradient(x: Vector, function: Traced, inputs: PyTree, mean: Vector, by: Arrays) -> Vector:
            value, pull = jax.vjp(lambda x: function(x, inputs), x)
            shift = self.excess * lax.stop_gradient(mean - value)
            return pull((by["mean"] + (by["slack"] + by["slack"].T) @ shift) / 2)[0]

        (function, inputs), centre, mean = self.structure(arguments)
        by = self.evaluate(target, arguments, self.shapes) | cotangents
        zeros = jnp.zeros(wanted["slack"].shape, mean.dtype)

        def by_slack() -> Matrix:
            hessian = _second(gradient, centre, function, inputs, mean, by)
            return zeros if hessian is None else lanes.summed_to(hessian, zeros.shape)

        if not target.local or target.mapped:
            return {"slack": by_slack()}
        # Unless a pivot is small, the points find the curvature themselves. A false alarm only costs time.
        root, share = arguments["root"], jnp.finfo(mean.dtype).eps ** 0.4
        small = lanes.diagonal(root) <= share * (1 + jnp.abs(centre) + jnp.abs(root).sum(1))
        return {"slack": lax.cond(small.any(), by_slack, lambda: zeros)}


def smooth_jacobian(function: Traced, x: Vector, inputs: PyTree, size: int) -> Matrix:
    """`rough_jacobian`, with its derivatives where it has them."""
    given, structure = named((function, x, inputs))
    width = jnp.broadcast_shapes(*(a.shape[-1:] for a in given.values()))
    shapes: Shapes = {"slope": jax.ShapeDtypeStruct((size, len(x), *width), x.dtype)}

    class Jacobian(Operation):
        def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
            point = structure(arguments)
            slope, _ = jacobian_at(*(lax.stop_gradient(point) if _hessian(*point) is None else point))
            return {"slope": lanes.spread(finite_or_zero(slope), 2, width)}

        def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
            return {"slope": lanes.spread(rough_jacobian(*structure(arguments)), 2, width)}

        def pull_back(
            self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
        ) -> Arrays:
            moving = {name: arguments[name] for name in wanted}
            _, pull = jax.vjp(lambda moving: self.define(target, arguments | moving, record), moving)
            return jax.tree.map(finite_or_zero, pull(cotangents)[0])

    return call(Jacobian(), given, shapes)["slope"]


def _hessian(function: Traced, x: Vector, inputs: PyTree) -> Matrix | None:
    """With a row for each entry of the Jacobian."""
    jacobian = jax.jacfwd if runs_forwards(function, x, inputs) else jax.jacrev
    return _second(lambda x, function, inputs: jacobian(function)(x, inputs).ravel(), x, function, inputs)


def _second(first: Callable[..., Vector], x: Vector, *others: PyTree) -> Matrix | None:
    """The Jacobian of a first derivative, or None if JAX cannot take it, as through a callback."""
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), (x, others))
    try:
        derivative = trace("a derivative", lambda x, others: first(x, *others), *one)
        return rough_jacobian(jax.tree.map(lambda a: a[..., None], derivative), x, others)
    except (TypeError, ValueError, RuntimeError):
        return None
