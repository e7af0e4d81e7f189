"""What a method is: a way to replace a function of a Gaussian variable by a Gaussian."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jplg.core import lanes
from jplg.core.gaussian import Gaussian, Source, transform
from jplg.core.lanes import Matrix, Vector
from jplg.core.status import Status
from jplg.methods.traced import Function, Traced


class Image(NamedTuple):
    """A Gaussian in place of `function(x)`, in lanes.

    Attributes:
        joint: The function's value, then `x` if that was asked for. The first columns of the root are
            those of x's own triangular root.
        slope: The regression of the value on `x`, if the method knows it.
        deficit: The root of what negative weights take from the value's covariance.
        status: A failure of the method.
        source: How `joint` follows from `x`, if a step may work that out by itself.
        noise_slack: Under sigma points, more of the value's slack, which joins the noise's.
    """

    joint: Gaussian
    slope: Matrix | None = None
    deficit: Matrix | None = None
    status: Int[Array, "..."] | int = int(Status.OK)
    source: Source | None = None
    noise_slack: Matrix | None = None


class Method(eqx.Module):
    """The base of everything that a verb's `method` may be."""


class Rule(Method):
    """A method that keeps beliefs Gaussian. To add one, implement `image`."""

    needs_triangle: ClassVar[bool] = True
    """Whether x's root must be triangular. If not, an update spares the rotations that make it so."""

    @abc.abstractmethod
    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        """The distribution of `function(x, inputs)`, jointly with `x` or alone."""

    def expect(self, function: Traced, x: Gaussian, inputs: PyTree) -> Vector:
        """The mean of a function that has no exact moments."""
        return self.image(Function(function), x, inputs, False).joint.mean

    def points(self, dim: int) -> int:
        """At how many points a function of `dim` variables is evaluated. Raises if the rule cannot apply."""
        return dim + 1

    def bind(
        self, name: str, source: Any, function: Function, x: Any, inputs: PyTree, unpack: Any
    ) -> Function:
        """Add to a traced function whatever else this rule needs from its `source`."""
        return function


def slack_through(slope: Matrix, x: Gaussian, jointly: bool) -> Matrix:
    """The slack of `slope @ x`, and of `x` after it."""
    return transform(lanes.join([slope, lanes.eye(len(x.mean), slope)], 0) if jointly else slope, x).slack


def assemble(mean: Vector, root: Matrix, slack: Matrix, x: Gaussian, jointly: bool) -> Gaussian:
    """Put `x` under a value whose first columns are those of x's root. The slack is complete already."""
    if not jointly:
        return Gaussian(mean, root, slack)
    below = lanes.pad(x.root, columns=(0, root.shape[1] - x.root.shape[1]))
    return Gaussian(lanes.join_vectors([mean, x.mean]), lanes.join([root, below], 0), slack)


def affine_image(value: Vector, slope: Matrix, x: Gaussian, jointly: bool) -> Image:
    """The exact image under the affine map that takes x's mean to `value`."""
    root = lanes.matmul(slope, x.root)
    joint = assemble(value, root, slack_through(slope, x, jointly), x, jointly)
    return Image(joint, slope, source=Source(slope, x, jointly))


def zeros(rows: int, columns: int, like: Matrix) -> Matrix:
    """A zero matrix that the lanes of `like` share."""
    return jnp.zeros((rows, columns) + (1,) * (like.ndim - 2), like.dtype)
