"""A branch that costs nothing while it is not taken, in reverse mode too.

The gradient of `lax.cond` is two conds, and the first fills every array that the second might need, whichever
branch runs. Here one cond runs the function again and pulls the cotangents back.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, PyTree


def or_zeros(flag: Bool[Array, ""], function: Callable[..., PyTree], *operands: PyTree) -> PyTree:
    """`function(*operands)` if `flag` is set, and otherwise zeros."""
    function = jax.jit(function)
    shapes = jax.eval_shape(function, *operands)
    return lax.cond(
        flag, function, lambda *_: jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes), *operands
    )


def seldom(flag: Bool[Array, ""], function: Callable[..., PyTree], *operands: PyTree) -> PyTree:
    """As `or_zeros`, with a gradient that stores nothing. `function` must not close over traced values."""
    leaves, structure = jax.tree.flatten(operands)
    call = jax.jit(lambda leaves: function(*jax.tree.unflatten(structure, leaves)))

    @jax.custom_jvp
    def branch(flag: Array, leaves: list[Array]) -> PyTree:
        return or_zeros(flag, call, leaves)

    def rule(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
        moving = [i for i, tangent in enumerate(tangents[1]) if not isinstance(tangent, SymbolicZero)]

        def floats(leaves: list[Array], *moved: Array) -> list[Array]:
            outputs = call([dict(zip(moving, moved, strict=True)).get(i, a) for i, a in enumerate(leaves)])
            return list(filter(eqx.is_inexact_array, jax.tree.leaves(outputs)))

        def forward(flag: Array, *arrays: Array) -> list[Array]:
            leaves, changes = list(arrays[: -len(moving)]), arrays[-len(moving) :]
            run = jax.checkpoint(lambda *moved: or_zeros(flag, floats, leaves, *moved), prevent_cse=False)
            return jax.jvp(run, tuple(leaves[i] for i in moving), changes)[1]

        def backward(cotangents: list[Array], flag: Array, *leaves: Array) -> tuple[Array, ...]:
            moved = [leaves[i] for i in moving]
            return or_zeros(flag, lambda: jax.vjp(lambda *a: floats(list(leaves), *a), *moved)[1](cotangents))

        outputs = branch(*primals)
        types = tuple(jax.typeof(a) for a in jax.tree.leaves(outputs) if eqx.is_inexact_array(a))
        operands = (primals[0], *primals[1], *(tangents[1][i] for i in moving))
        slopes = iter(
            _slope.bind(*operands, forward=forward, backward=backward, linear=len(moving), types=types)
        )
        return outputs, jax.tree.map(
            lambda a: next(slopes) if eqx.is_inexact_array(a) else zero_from_primal(a, symbolic_zeros=True),
            outputs,
        )

    branch.defjvp(rule, symbolic_zeros=True)
    return branch(flag, leaves)


# A map that is linear in its last operands and has a transpose of its own. To all else it is just `forward`.
_slope = Primitive("branch_slope")
_slope.multiple_results = True


def _evaluate(*operands: Array, forward: Any, **_: Any) -> list[Array]:
    return forward(*operands)


def _transpose(cotangents: Any, *operands: Any, backward: Any, linear: int, **_: Any) -> list[Any]:
    fixed = operands[:-linear]
    pulled = zip(
        backward([ad.instantiate_zeros(a) for a in cotangents], *fixed), operands[-linear:], strict=True
    )
    return [None] * len(fixed) + [a if ad.is_undefined_primal(operand) else None for a, operand in pulled]


def _differentiate(operands: Any, tangents: Any, *, forward: Any, **_: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def moved(*arrays: Array) -> list[Array]:
        return forward(*(dict(zip(moving, arrays, strict=True)).get(i, a) for i, a in enumerate(operands)))

    return jax.jvp(moved, [operands[i] for i in moving], [tangents[i] for i in moving])


def _map(axis: Any, operands: Any, axes: Any, *, forward: Any, types: Any, **_: Any) -> tuple[Any, Any]:
    return jax.vmap(forward, tuple(axes), axis_size=axis.size)(*operands), [0] * len(types)


_slope.def_impl(_evaluate)
_slope.def_abstract_eval(lambda *operands, types, **_: types)
mlir.register_lowering(_slope, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_slope] = _differentiate
ad.primitive_transposes[_slope] = _transpose
batching.fancy_primitive_batchers[_slope] = _map
