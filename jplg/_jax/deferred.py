"""A call that is traced only when it is compiled, and so can depend on what it is compiled for.

`lax.platform_dependent` traces every branch, and tracing a filter takes far longer than compiling a call to
the native kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jplg._jax.placing import default_platform


class Target(NamedTuple):
    """What a deferred function is being traced for.

    Attributes:
        platform: "cpu", "cuda", "rocm", "tpu" and so on.
        exported: Whether the program is for `jax.export`, and so may call no code of this process.
        derivatives: "forward" or "reverse" for each derivative that is being taken, the innermost first.
        partitioned: Whether the compiler spreads the program over devices, as it cannot a foreign call.
    """

    platform: str
    exported: bool = False
    derivatives: tuple[str, ...] = ()
    partitioned: bool = False

    def under(self, mode: str) -> "Target":
        return self._replace(derivatives=(mode, *self.derivatives))


Flat = Callable[..., Sequence[Array]]
"""A function of a `Target` and some arrays, which returns a list of arrays."""


def deferred(function: Callable[..., PyTree], shapes: PyTree, *arguments: PyTree) -> PyTree:
    """`function(target, *arguments)`, with `vmap`, `shard_map` and derivatives of every order.

    A derivative is a second deferred call, which evaluates the function again. So a function can use a
    `custom_vjp` when `target.derivatives == ("reverse",)`, and still have all its other derivatives.

    Args:
        function: It must not close over traced values.
        shapes: Its result, with a `jax.ShapeDtypeStruct` or an array in place of each array.
        arguments: Pytrees of arrays, not sharded along explicit axes of a mesh.
    """
    leaves, structure = jax.tree.flatten(arguments)
    outputs, layout = jax.tree.flatten(shapes)
    x64 = jax.enable_x64.value

    def flat(target: Target, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(target, *jax.tree.unflatten(structure, leaves)))

    return jax.tree.unflatten(layout, _bind(leaves, flat, _types(outputs), x64))


def _types(arrays: Sequence[Any]) -> tuple[tuple[tuple[int, ...], Any], ...]:
    return tuple((tuple(a.shape), jnp.dtype(a.dtype)) for a in arrays)


def _bind(
    operands: Sequence[Any], function: Flat, types: Any, x64: bool, linear: int = 0, transpose: Any = None
) -> list[Array]:
    """The function is linear in its last `linear` operands, and `transpose` is that map's transpose."""
    operands = varying_together(list(operands))
    return _call.bind(*operands, function=function, types=types, x64=x64, linear=linear, transpose=transpose)


def varying_together(tree: PyTree) -> PyTree:
    """Inside `shard_map`, mark every array as varying along each mesh axis along which any of them does."""

    def varying(array: Any) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    if not axes:
        return tree
    return jax.tree.map(lambda a: lax.pcast(a, tuple(axes - varying(a)), to="varying"), tree)


def _evaluate(target: Target, *operands: Array, function: Flat, types: Any, x64: bool, **_: Any) -> Any:
    # The caller's own contexts have closed by the time that a program is lowered.
    with (
        jax.enable_x64(x64),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        outputs = list(function(target, *operands))
    if _types(outputs) != types:
        raise TypeError(f"A deferred function returned {_types(outputs)}, but promised {types}.")
    return outputs


def _abstract(*operands: Any, types: Any, **_: Any) -> list[Any]:
    like = operands[0]
    whole = [like.sharding.update(spec=(None,) * len(shape)) for shape, _ in types]
    return [
        like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        for (shape, dtype), sharding in zip(types, whole, strict=True)
    ]


def _lower(context: Any, *operands: Any, **parameters: Any) -> Any:
    platforms = context.platforms or context.module_context.platforms
    # Inside `shard_map` the context has no count of devices, and each runs a program of its own.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    target = Target(platforms[0], context.module_context.lowering_parameters.for_export, (), devices > 1)
    # Inside `shard_map` the function sees plain arrays, so that its loops need not mark what varies.
    plain = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]
    rule = mlir.lower_fun(lambda *arrays: _evaluate(target, *arrays, **parameters))
    return rule(context.replace(avals_in=plain), *operands)


def _differentiate(operands: Any, tangents: Any, **parameters: Any) -> tuple[list[Array], list[Any]]:
    function, types, x64 = (parameters[name] for name in ("function", "types", "x64"))
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    floats = [i for i, (_, dtype) in enumerate(types) if jnp.issubdtype(dtype, jnp.floating)]
    count = len(operands)

    def at(target: Target, fixed: Sequence[Array]) -> tuple[Callable[..., list[Array]], list[Array]]:
        def moved(*arrays: Array) -> list[Array]:
            replaced = dict(zip(moving, arrays, strict=True))
            outputs = function(target, *(replaced.get(i, a) for i, a in enumerate(fixed)))
            return [outputs[i] for i in floats]

        return moved, [fixed[i] for i in moving]

    def forward(target: Target, *arrays: Array) -> list[Array]:
        moved, point = at(target.under("forward"), arrays[:count])
        return jax.jvp(moved, point, list(arrays[count:]))[1]

    def reverse(target: Target, *arrays: Array) -> list[Array]:
        moved, point = at(target.under("reverse"), arrays[:count])
        return list(jax.vjp(moved, *point)[1](list(arrays[count:])))

    outputs = _call.bind(*operands, **parameters)
    inputs = [*operands, *(tangents[i] for i in moving)]
    slopes = _bind(inputs, forward, tuple(types[i] for i in floats), x64, len(moving), reverse)
    found = dict(zip(floats, slopes, strict=True))
    zeros = [ad.Zero(jax.typeof(a).to_tangent_aval()) for a in outputs]
    return outputs, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(
    cotangents: Any, *operands: Any, function: Flat, x64: bool, linear: int, transpose: Flat, **_: Any
) -> list[Array | None]:
    fixed, moving = operands[:-linear], operands[-linear:]
    types = _types([a.aval if ad.is_undefined_primal(a) else a for a in moving])
    inputs = [*fixed, *map(ad.instantiate_zeros, cotangents)]
    pulled = zip(_bind(inputs, transpose, types, x64, len(cotangents), function), moving, strict=True)
    return [None] * len(fixed) + [a if ad.is_undefined_primal(operand) else None for a, operand in pulled]


def _map(axis: Any, operands: Any, axes: Any, **parameters: Any) -> tuple[list[Array], list[int | None]]:
    function, types, x64, linear, transpose = (
        parameters[name] for name in ("function", "types", "x64", "linear", "transpose")
    )
    if all(a is None for a in axes):
        return _call.bind(*operands, **parameters), [None] * len(types)
    fixed = len(operands) - linear
    # The linear operands are all mapped, so that the transpose need not sum over the axis.
    moving = [
        batching.bdim_at_front(a, i, axis.size) for a, i in zip(operands[fixed:], axes[fixed:], strict=True)
    ]

    def mapped(function: Flat, count: int) -> Flat:
        in_axes = (*axes[:fixed], *[0] * count)
        return lambda target, *arrays: jax.vmap(functools.partial(function, target), in_axes)(*arrays)

    wider = tuple(((axis.size, *shape), dtype) for shape, dtype in types)
    transpose = transpose and mapped(transpose, len(types))
    return _bind([*operands[:fixed], *moving], mapped(function, linear), wider, x64, linear, transpose), [
        0
    ] * len(types)


_call = Primitive("deferred")
_call.multiple_results = True
_call.def_impl(lambda *operands, **parameters: _evaluate(Target(default_platform()), *operands, **parameters))
_call.def_abstract_eval(_abstract)
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _differentiate
ad.primitive_transposes[_call] = _transpose
batching.fancy_primitive_batchers[_call] = _map
