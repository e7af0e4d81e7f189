"""A user's function, checked and traced once, as methods apply it in lanes."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jplg._jax.compiling import stored
from jplg._jax.lanewise import call_in_lanes, in_lanes
from jplg._jax.tracing import Traced, trace
from jplg.core.checks import callers_precision, shaped
from jplg.core.geometry import Geometry
from jplg.core.lanes import Matrix, Vector, eye, spread
from jplg.core.moments import Moments


def prepared(function: Any) -> Any:
    """The function after any work that it does once, such as a GP's factoring of its kernel."""
    return function.prepare() if callable(getattr(function, "prepare", None)) else function


class Function(eqx.Module):
    """All that a method may ask of a function. Each part takes one point, then the inputs.

    Attributes:
        call: The function.
        noise_cov: Its own uncertainty at a point, if it has any.
        moments: Its exact moments, from a mean and a covariance, if they are wanted.
        domain: The geometry of its argument...
        range: ...and of its value.
    """

    call: Traced
    noise_cov: Traced | None = None
    moments: Traced | None = None
    domain: Geometry = eqx.field(static=True, default=Geometry())
    range: Geometry = eqx.field(static=True, default=Geometry())


def trace_function(
    name: str, function: Any, x: Any, inputs: PyTree, size: int | None, reason: str = "", unpack: Any = None
) -> Function:
    """Trace `function(x, inputs)` and its `noise_cov`.

    Args:
        name: What the user calls it.
        function: The function.
        x: The shape and type of its argument...
        inputs: ...and of its inputs.
        size: The length of its value, if known...
        reason: ...and why.
        unpack: Turns the inputs into the arguments after `x`. By default they are one argument.
    """

    def checked(name: str, part: Any, shape: tuple[int | None, ...]) -> Traced:
        def call(point: Any, inputs: PyTree) -> Any:
            rest = (inputs,) if unpack is None else unpack(inputs)
            with callers_precision():
                return shaped(name, part(point, *rest), shape, x.dtype, reason)

        return trace(name, call, x, inputs)

    call = checked(name, function, (size,))
    own = getattr(function, "noise_cov", None)
    return Function(call, checked(f"{name}.noise_cov", own, (call.size,) * 2) if callable(own) else None)


def trace_moments(name: str, moments: Any, x: Any, inputs: PyTree, size: int) -> Traced:
    """Trace `moments(mean, cov, inputs)`, so that it gives the four fields of `Moments`."""
    n = x.shape[0]
    shapes = {"mean": (size,), "cov": (size, size), "cross_cov": (n, size), "slope": (size, n)}

    def call(*args: Any) -> tuple[Any, ...]:
        found = moments(*args)
        if isinstance(found, Moments):
            found = tuple(getattr(found, field) for field in shapes)
        if not isinstance(found, tuple | list) or len(found) not in (3, 4):
            raise TypeError(
                f"{name}.moments must return a Moments or (mean, cov, cross_cov), "
                f"got {eqx.tree_pformat(found)}."
            )
        return tuple(
            None if part is None else shaped(f"{name}.moments", part, shape, x.dtype, f" for its {field}")
            for part, (field, shape) in zip((*found, None), shapes.items(), strict=False)
        )

    return trace(f"{name}.moments", call, x, jax.ShapeDtypeStruct((n, n), x.dtype), inputs)


def at_points(function: Traced, points: Matrix, inputs: PyTree) -> Any:
    """The values at the columns of `points`, along the last axis before the lanes."""
    function, inputs = jax.tree.map(lambda a: a[..., None, :], (function, inputs))
    values = call_in_lanes(function, 2, stored(points), inputs)
    lanes = jnp.broadcast_shapes(*(a.shape[-2:] for a in jax.tree.leaves((points, inputs))))
    return stored(spread(values, values.ndim - 2, lanes))


def jacobian_at(function: Traced, x: Vector, inputs: PyTree) -> tuple[Matrix, Vector]:
    """The Jacobian and the value, in lanes."""
    # A rule for reverse mode alone, such as an ODE solver's adjoint, cannot run forwards.
    if not runs_forwards(function, x, inputs):
        return in_lanes(
            jax.jacrev(lambda x, f, inputs: (f(x, inputs),) * 2, has_aux=True), x, function, inputs
        )

    def along(function: Traced, x: Vector, inputs: PyTree, direction: Vector) -> Any:
        return jax.jvp(lambda x: function(x, inputs), (x,), (direction,))

    # The directions are one more axis of lanes, which the value does not need.
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), (function, x, inputs, x))
    point = jax.tree.map(lambda a: a[..., None, :], (function, x, inputs))
    derivative = trace("a Jacobian", along, *shapes)
    derivative = jax.tree.map(lambda a: a[..., None, None], derivative)
    value, slope = jax.tree.map(stored, call_in_lanes(derivative, 2, *point, eye(len(x), x[:, None])))
    width = jnp.broadcast_shapes(x.shape[1:], value.shape[2:], slope.shape[2:])
    return spread(slope, 1, (len(x), *width)), spread(value[:, 0], 1, width)


def runs_forwards(function: Traced, x: Vector, inputs: PyTree) -> bool:
    """Whether JAX can differentiate it in forward mode."""
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), (x, function, inputs))
    try:
        jax.eval_shape(jax.jacfwd(lambda x, function, inputs: function(x, inputs)), *one)
    except TypeError:
        return False
    return True


def rough_jacobian(function: Traced, x: Vector, inputs: PyTree) -> Matrix:
    """A constant Jacobian, zero where the function has none."""
    slope, _ = jacobian_at(*jax.lax.stop_gradient((function, x, inputs)))
    return finite_or_zero(slope)


def finite_or_zero(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(jnp.isfinite(array), array, 0)
