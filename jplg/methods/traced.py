"""A user's function, checked and traced once, as methods apply it in lanes."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import PyTree

from jplg.core.fusion import stored
from jplg.core.geometry import Geometry
from jplg.core.lanes import Matrix, Vector, eye, spread
from jplg.core.moments import Moments
from jplg.methods.lanewise import evaluate, in_lanes


class Traced(eqx.Module):
    """A function whose arrays are all leaves, even the traced values that it closed over."""

    constants: list[Any]
    jaxpr: Any = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        function = jaxpr_as_fun(ClosedJaxpr(self.jaxpr, self.constants))
        return self.outputs.unflatten(function(*jax.tree.leaves(args)))

    @property
    def size(self) -> int:
        """The length of the first output."""
        return self.jaxpr.outvars[0].aval.shape[0]

    def in_lanes(self, depth: int, *args: Any, widen: bool = True) -> Any:
        """Call it with `depth` lane axes on every array. `widen` gives the outputs all the lanes."""
        arguments = [stored(a) if i == 0 and widen else a for i, a in enumerate(jax.tree.leaves(args))]
        outputs = evaluate(self.jaxpr, self.constants, arguments, depth)
        lanes = jnp.broadcast_shapes(*(a.shape[a.ndim - depth :] for a in arguments))
        return self.outputs.unflatten(
            [stored(spread(a, a.ndim - depth, lanes) if widen else a) for a in outputs]
        )


def trace(name: str, function: Callable[..., Any], *args: Any) -> Traced:
    """Trace a function on arguments of which only the shapes and types count."""
    try:
        closed, outputs = jax.make_jaxpr(function, return_shape=True)(*args)
    except Exception as error:
        shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", args)
        error.add_note(f"jplg was calling {name} on {shapes}.")
        raise
    return Traced([jnp.asarray(value) for value in closed.consts], closed.jaxpr, jax.tree.structure(outputs))


def prepared(function: Any) -> Any:
    """The function after any work that it does once, such as a GP's factoring of its kernel."""
    return function.prepare() if callable(getattr(function, "prepare", None)) else function


def shaped(name: str, value: Any, shape: tuple[int | None, ...], dtype: Any, reason: str = "") -> Any:
    """What a function returned, if it has the shape wanted. A scalar stands for one entry."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must return one array, got {eqx.tree_pformat(value)}.") from None
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must return real numbers, got {array.dtype}.")
    found = array.shape
    if array.size == 1 and array.ndim < len(shape):
        array = array.reshape((1,) * len(shape))
    if array.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True)):
        wanted = "a vector" if None in shape else f"shape {shape}"
        raise ValueError(f"{name} must return {wanted}{reason}, got shape {found}.")
    return array.astype(dtype)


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
    return function.in_lanes(2, points, inputs)


def jacobian_at(function: Traced, x: Vector, inputs: PyTree) -> tuple[Matrix, Vector]:
    """The Jacobian and the value, in lanes."""
    # A rule for reverse mode alone, such as an ODE solver's adjoint, cannot run forwards.
    if "custom_vjp" in str(function.jaxpr):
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
    value, slope = derivative.in_lanes(2, *point, eye(len(x), x[:, None]), widen=False)
    width = jnp.broadcast_shapes(x.shape[1:], value.shape[2:], slope.shape[2:])
    return spread(slope, 1, (len(x), *width)), spread(value[:, 0], 1, width)


def rough_jacobian(function: Traced, x: Vector, inputs: PyTree) -> Matrix:
    """A constant Jacobian, zero where the function has none."""
    slope, _ = jacobian_at(*jax.lax.stop_gradient((function, x, inputs)))
    return jnp.where(jnp.isfinite(slope), slope, 0)
