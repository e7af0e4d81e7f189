"""Statistical linearisation: the affine law that has a function's joint image, in lanes."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call, named
from jplg._jax.vanishing import change, first_order
from jplg._native.lanes import operate
from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Noise, transform, with_noise
from jplg.core.lanes import Mask, Matrix, Vector, matmul, outer
from jplg.core.triangular import invert_lower, lower_root
from jplg.inference.schemes.conditional import Conditional, settle
from jplg.methods.base import Image, affine_image
from jplg.methods.sigma import resolved
from jplg.methods.traced import rough_jacobian
from jplg.methods.unresolved import smooth_jacobian


class Affine(NamedTuple):
    """`slope @ x + offset + noise`. The noise's root is either triangular, or wider than it is tall."""

    slope: Matrix
    offset: Vector
    noise: Noise

    @staticmethod
    def of(slope: Matrix, error: Gaussian) -> "Affine":
        return Affine(slope, error.mean, Noise(lax.stop_gradient(error.root), change(error.cov)))

    def image(self, x: Gaussian) -> Image:
        return affine_image(lanes.matvec(self.slope, x.mean) + self.offset, self.slope, x, True)

    def turned(self, matrix: Matrix) -> "Affine":
        """The law of `matrix` times the value."""
        line = Affine.of(matmul(matrix, self.slope), transform(matrix, Gaussian(self.offset, *self.noise)))
        return line if self._is_wide else line._factored()

    def triangular(self) -> "Affine":
        return self._factored() if self._is_wide else self

    @property
    def _is_wide(self) -> bool:
        return self.noise.root.shape[1] > len(self.offset)

    def _factored(self) -> "Affine":
        return self._replace(noise=self.noise._replace(root=lower_root(self.noise.root)))


def linearise(
    law: Conditional, image: Image, noise: Noise, precise: bool, target: Vector | None = None
) -> tuple[Affine, Int[Array, "..."]]:
    """A regression on x, whose error joins the noise. Its angles are on the same turn as any target's.

    A filter needs the slope only within the spread of x. Smoothing and iterating need it `precise`.
    """
    value = image.joint.mean[: law.size]
    if (source := image.source) and source.exact:
        line = Affine(source.matrix, value - lanes.matvec(source.matrix, source.x.mean), noise)
    else:
        slope, error = _regressed(law, image, precise)
        image, noise = settle(image._replace(joint=error), noise)
        line = Affine.of(slope, with_noise(image.joint, noise))
    if target is not None:
        line = line._replace(offset=line.offset + (law.function.range.nearest(value, target) - value))
    return line, jnp.asarray(image.status, jnp.int32)


def _regressed(law: Conditional, image: Image, precise: bool) -> tuple[Matrix, Gaussian]:
    """The slope, and the error."""
    joint, by_points = image.joint, image.noise_slack is not None
    if image.slope is not None or precise or not by_points:
        slope = _regression(law, joint, by_points) if image.slope is None else image.slope
        return slope, transform(_less(slope), joint)
    given, structure = named((law, joint))
    width = jnp.broadcast_shapes(*(a.shape[-1:] for a in given.values()))
    shapes: Shapes = {
        name: jax.ShapeDtypeStruct((law.size, columns, *width), joint.root.dtype)
        for name, columns in (("slope", len(joint.mean) - law.size), ("root", joint.root.shape[1]))
    }
    found = call(_FromPoints(structure, shapes), given, shapes)
    return found["slope"], transform(_less(found["slope"]), joint)._replace(root=found["root"])


@dataclasses.dataclass(frozen=True, eq=False)
class _FromPoints(Operation):
    """The slope and the error's root. If sigma points resolve all of x's variance, they need no Jacobian.

    The slope is then right only as far as x moves: a small pivot magnifies its rounding, and where there is
    no variance it is zero. Derivatives would see that, so they get the definition, by an empty record.
    """

    structure: Callable[[Arrays], tuple[Conditional, Gaussian]]
    shapes: Shapes

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        return {"record": jax.ShapeDtypeStruct((0,), bool)}

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        law, joint = self.structure(arguments)
        slope = jnp.broadcast_to(_regression(law, joint, by_points=True), self.shapes["slope"].shape)
        return {"slope": slope, "root": matmul(_less(slope), joint.root), "record": jnp.zeros(0, bool)}

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        if "record" in wanted or target.mapped or target.path != "native":
            return self.define(target, arguments, {})
        mean, root, _ = self.structure(arguments)[1]
        results = [(a.shape[:2], a.dtype) for a in self.shapes.values()]
        root = lanes.spread(root, 2, self.shapes["root"].shape[2:])
        *found, hold = operate("regression", [root, mean], [*results, ((), bool)])
        quick = dict(zip(self.shapes, found, strict=True))

        def with_jacobian() -> Arrays:
            others = self.define(target, arguments, {})
            return {name: jnp.where(hold, a, others[name]) for name, a in quick.items()}

        return lax.cond(hold.all(), lambda: quick, with_jacobian)


def _regression(law: Conditional, joint: Gaussian, by_points: bool) -> Matrix:
    """The slope whose error is uncorrelated with x: the Jacobian, and a correction where x has variance."""
    e, x = law.size, joint.rows(slice(law.size, None))
    n = len(x.mean)
    point = x.mean if law.additive else lanes.pad(x.mean[:, None], (0, len(law.noise.root)))[:, 0]
    lower = lax.stop_gradient(x.root[:, :n])
    whitener = invert_lower(lower, resolved(x.mean, lower))
    white = matmul(whitener, x.root)

    def with_white(slack: Matrix) -> Matrix:
        return first_order(slack, lanes.transpose(whitener))

    if by_points:  # Their slack follows the Jacobian, and so has no part in its error.
        slope = smooth_jacobian(law.function.call, point, law.inputs, e)[:, :n]
        exact = _is_rounding(*lax.stop_gradient((slope, joint)))
        slope = jnp.where(exact.any(0), slope, lax.stop_gradient(slope))
        cross = outer(jnp.where(exact[None], 0, matmul(_less(slope), joint.root)), white)
    else:
        slope = rough_jacobian(law.function.call, point, law.inputs)[:, :n]
        error = matmul(_less(slope), joint.root)
        cross = outer(error, white) + with_white(change(matmul(_less(slope), joint.slack[:, e:])))
    own, correction = outer(x.root, white) + with_white(x.slack), matmul(cross, whitener)
    # The whitener is constant, so that is only the value. Each pass adds an order of derivatives.
    for _ in range(2):
        correction = correction + matmul(cross - matmul(correction, own), whitener)
    return slope + correction


def _is_rounding(slope: Matrix, joint: Gaussian) -> Mask:
    """The columns of the root in which the Jacobian's error is rounding, if a small pivot would magnify that.

    A pivot counts as small beside one, or beside a value that it moves.
    """
    (e, n), eps, moves = slope.shape[:2], jnp.finfo(slope.dtype).eps, jnp.abs(slope)
    sizes = jnp.abs(joint.mean) + jnp.abs(joint.root).sum(1)
    terms = (sizes[:e] + lanes.matvec(moves, sizes[e:]))[:, None]
    pivots = lanes.diagonal(joint.root[e:, :n]) / eps**0.4
    small = (pivots < 1).any(0) | ((moves > 0) & (moves * pivots[None] < terms)).any((0, 1))
    agrees = (jnp.abs(matmul(_less(slope), joint.root)) <= 8 * eps * terms).all(0)
    return small & agrees & (lanes.pattern(np.arange(len(agrees))[:, None], slope)[:, 0] < n)


def _less(slope: Matrix) -> Matrix:
    """The matrix that takes (value, x) to `value - slope @ x`."""
    return lanes.join([lanes.eye(len(slope), slope), -slope], 1)
