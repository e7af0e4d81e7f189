"""Linearisation at the mean."""

from typing import ClassVar

from jaxtyping import PyTree

from jplg.core.gaussian import Gaussian
from jplg.core.lanes import Vector
from jplg.methods.base import Image, Rule, affine_image
from jplg.methods.traced import Function, Traced, at_points, jacobian_at


class Extended(Rule):
    """Linearise at the mean, with Jacobians by autodiff: the extended Kalman filter.

    It is the cheapest method, and accurate while the function is nearly linear across the belief. It ignores
    curvature, so it tends to be overconfident.

    Example:
        >>> print(f"{jplg.moments(jnp.square, 1.0, 0.5, method=jplg.Extended()).mean[0]:.2f}")
        1.00
    """

    needs_triangle: ClassVar[bool] = False

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        slope, value = jacobian_at(function.call, x.mean, inputs)
        return affine_image(value, slope, x, jointly)

    def expect(self, function: Traced, x: Gaussian, inputs: PyTree) -> Vector:
        return at_points(function, x.mean[:, None], inputs)[:, 0]
