"""Methods that are given their moments: by the function, or by a user's own rule."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jplg._jax.lanewise import in_lanes
from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import semidefinite_root
from jplg.core.gaussian import Gaussian
from jplg.core.lanes import Vector
from jplg.core.moments import Moments
from jplg.core.status import Status, first, flag
from jplg.methods.base import Image, Method, Rule
from jplg.methods.extended import Extended
from jplg.methods.sigma import Unscented
from jplg.methods.traced import Function, Traced, trace_moments


class MomentMatching(Rule):
    """Use the function's exact moments: the assumed-density filter.

    It applies to a `GP`, to a function with a method `moments(mean, cov, u)`, which `WithMoments` attaches,
    and to any affine function.

    Args:
        otherwise: The method for a function that is none of these. By default, that is an error.

    Example:
        >>> print(f"{jplg.moments(lambda x: 2 * x, 1.0, 0.5, method=jplg.MomentMatching()).cov[0, 0]:.1f}")
        2.0
    """

    otherwise: Rule | None

    def __init__(self, otherwise: Method | None = None) -> None:
        if otherwise is not None and not isinstance(otherwise, Rule):
            raise TypeError(f"otherwise must be a Gaussian method, such as Unscented(); got {otherwise!r}.")
        self.otherwise = otherwise

    def points(self, dim: int) -> int:
        return (self.otherwise or Extended()).points(dim)

    def bind(
        self, name: str, source: Any, function: Function, x: Any, inputs: PyTree, unpack: Any
    ) -> Function:
        if callable(getattr(source, "moments", None)):

            def moments(mean: Any, cov: Any, inputs: PyTree) -> Any:
                return source.moments(mean, cov, *unpack(inputs))

            # Exact moments count the function's own uncertainty already.
            traced = trace_moments(name, moments, x, inputs, function.call.size)
            return dataclasses.replace(function, moments=traced, noise_cov=None)
        if self.otherwise is None and not _is_affine(function.call, x, inputs):
            raise TypeError(
                f"MomentMatching() needs exact moments, but {name} has no method `moments` and is not "
                "affine. Attach them with jplg.WithMoments, or pass MomentMatching(otherwise=Unscented())."
            )
        return function

    def expect(self, function: Traced, x: Gaussian, inputs: PyTree) -> Vector:
        return (self.otherwise or Unscented()).expect(function, x, inputs)

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        if function.moments is None:
            return (self.otherwise or Extended()).image(function, x, inputs, jointly)
        return _matched(function, x, inputs, jointly)


class GaussianMethod(Rule):
    """The base of a method of your own, written on plain arrays for one Gaussian.

    Define `moments`. Every verb then takes the method, as do `Iterated` and `Gated`. The expectation of a
    noise that depends on the state is left to `Unscented()`.

    Example:
        >>> class Tangent(jplg.GaussianMethod):
        ...     def moments(self, function, mean, cov):
        ...         slope = jax.jacfwd(function)(mean)
        ...         return function(mean), slope @ cov @ slope.T, cov @ slope.T
        >>> print(f"{jplg.moments(lambda x: x**2, 3.0, 0.5, method=Tangent()).cov[0, 0]:.1f}")
        18.0
    """

    @abc.abstractmethod
    def moments(
        self, function: Callable[[Array], Array], mean: Float[Array, " n"], cov: Float[Array, "n n"]
    ) -> tuple[Array, Array, Array] | Moments:
        """For x ~ N(mean, cov): E[function(x)] `(e,)`, Cov[function(x)], and Cov[x, function(x)] `(n, e)`.

        JAX must be able to trace it. `cov` may be singular. The angles that `function` gives do not jump
        near `mean`, and a rotation is three coordinates.
        """

    def bind(
        self, name: str, source: Any, function: Function, x: Any, inputs: PyTree, unpack: Any
    ) -> Function:
        def moments(mean: Array, cov: Array, inputs: PyTree) -> Any:
            def continuous(x: Array) -> Array:
                return function.range.nearest(function.call(x, inputs), function.call(mean, inputs))

            return self.moments(continuous, mean, cov)

        traced = trace_moments(type(self).__name__, moments, x, inputs, function.call.size)
        return dataclasses.replace(function, moments=traced)

    def expect(self, function: Traced, x: Gaussian, inputs: PyTree) -> Vector:
        return Unscented().expect(function, x, inputs)

    def image(self, function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
        return _matched(function, x, inputs, jointly)


def _matched(function: Function, x: Gaussian, inputs: PyTree, jointly: bool) -> Image:
    """The image that has the function's `moments`."""
    mean, cov, cross, slope = in_lanes(Traced.__call__, function.moments, x.mean, x.cov, inputs)
    cov, n = lanes.plus_transpose(cov) / 2, len(x.mean)
    if jointly:
        # With x first in the factorisation, the first columns are those of its own root.
        blocks = [[x.cov, cross], [lanes.transpose(cross), cov]]
        cov = lanes.join([lanes.join(row, 1) for row in blocks], 0)
    root, valid = semidefinite_root(cov)
    status = first(
        flag(~jnp.isfinite(lax.stop_gradient(cov)).all((0, 1)), Status.NOT_FINITE),
        flag(~valid, Status.INDEFINITE),
    )
    if jointly:
        mean, root, cov = (
            lanes.join_vectors([mean, x.mean]),
            jnp.roll(root, -n, 0),
            jnp.roll(cov, -n, (0, 1)),
        )
    return Image(Gaussian(mean, root, change(cov)), slope, status=status)


def _is_affine(function: Traced, x: Any, inputs: PyTree) -> bool:
    """JAX can transpose a function just when every operation on its argument is linear."""

    def transpose(inputs: PyTree) -> Any:
        return jax.linear_transpose(lambda x: function(x, inputs), x)(jnp.zeros(function.size, x.dtype))

    try:
        jax.eval_shape(transpose, inputs)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        return False
    return True
