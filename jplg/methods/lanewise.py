"""Running a traced function in lanes, with the lanes last at every operation.

`jax.vmap` moves the mapped axis to the front at each reshape, concatenation and mixed broadcast, and XLA then
vectorises along the few coordinates of one state instead of across the batch. Here those operations have
rules that leave the lanes where they are. Any other goes through `jax.vmap` by itself.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun
from jaxtyping import PyTree

from jplg.core.fusion import stored
from jplg.core.lanes import matmul
from jplg.core.trigonometry import sine

_COSTLY = {"atan2", "cos", "exp", "expm1", "log", "log1p", "logistic", "pow", "sin", "tan", "tanh"}
_ELEMENTWISE = _COSTLY | {"add", "add_any", "and", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul"}
_ELEMENTWISE |= {"ne", "or", "rem", "select_n", "sub"}

_WIDE = 64
"""From this many sines, a series in vector instructions beats the C library."""

_SMALL_PRODUCT = 256
"""Multiplications up to which a product is written out. A larger one is for the matrix library."""


def in_lanes(function: Callable[..., Any], *args: PyTree) -> Any:
    """`jax.vmap` over the last axis, which has length one in the arguments that the lanes share."""
    leaves, structure = jax.tree.flatten(args)
    axes = [None if leaf.shape[-1] == 1 else -1 for leaf in leaves]
    leaves = [leaf[..., 0] if axis is None else leaf for leaf, axis in zip(leaves, axes, strict=True)]

    def call(*leaves: Any) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    if not any(axes):
        return jax.tree.map(lambda a: a[..., None], call(*leaves))
    return jax.vmap(call, axes, -1)(*leaves)


def evaluate(jaxpr: Any, constants: list[Any], arguments: list[Any], depth: int) -> list[Any]:
    """The outputs of a jaxpr whose inputs all have `depth` more axes at the end, which broadcast."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        aval: Any = atom.aval
        return _shared(jnp.asarray(atom.val, aval.dtype), depth) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _apply(jaxpr, equation, [read(atom) for atom in equation.invars], depth)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _shared(array: Any, depth: int) -> Any:
    return lax.expand_dims(array, range(array.ndim, array.ndim + depth))


def _apply(jaxpr: Any, equation: Any, operands: list[Any], depth: int) -> list[Any]:
    name, settings = equation.primitive.name, equation.params
    lanes = jnp.broadcast_shapes((1,) * depth, *(a.shape[a.ndim - depth :] for a in operands))
    if name == "jit":
        inner = settings["jaxpr"]
        return evaluate(inner.jaxpr, [_shared(jnp.asarray(a), depth) for a in inner.consts], operands, depth)
    if math.prod(lanes) > 1 and name in (*_ELEMENTWISE, *_RULES):
        shape = equation.outvars[0].aval.shape + lanes
        if name in ("sin", "cos") and math.prod(shape) >= _WIDE and operands[0].dtype == jnp.float64:
            return [sine(operands[0], quarters=int(name == "cos"))]
        if name in _ELEMENTWISE:
            result = equation.primitive.bind(*(jnp.broadcast_to(a, shape) for a in operands), **settings)
            return [stored(result) if name in _COSTLY else result]
        operands = (
            operands
            if name == "dot_general"
            else [jnp.broadcast_to(a, a.shape[:-depth] + lanes) for a in operands]
        )
        if (result := _RULES[name](shape, depth, *operands, **settings)) is not None:
            return [result]
    return _mapped(jaxpr, equation, operands, depth)


def _mapped(jaxpr: Any, equation: Any, operands: list[Any], depth: int) -> list[Any]:
    """One equation, as a function of its own under `jax.vmap`."""
    given = {
        atom: a for atom, a in zip(equation.invars, operands, strict=True) if not isinstance(atom, Literal)
    }
    alone = jaxpr.replace(constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation])
    function = jaxpr_as_fun(ClosedJaxpr(alone, []))
    if not given:
        return [_shared(jnp.asarray(a), depth) for a in function()]
    for _ in range(depth):
        function = jax.tree_util.Partial(in_lanes, function)
    return function(*given.values())


def _broadcast(shape: Any, depth: int, a: Any, /, *, broadcast_dimensions: Any, **_: Any) -> Any:
    return lax.broadcast_in_dim(a, shape, (*broadcast_dimensions, *range(len(shape) - depth, len(shape))))


def _reshape(shape: Any, depth: int, a: Any, *, dimensions: Any = None, **_: Any) -> Any:
    return a.reshape(shape) if dimensions is None else None


def _transpose(shape: Any, depth: int, a: Any, *, permutation: Any) -> Any:
    return a.transpose(*permutation, *range(len(permutation), a.ndim))


def _dot(
    shape: Any, depth: int, a: Any, b: Any, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Any:
    (left, right), (batch, _) = dimension_numbers
    plain = len(left) == 1 and not batch and a.dtype == b.dtype == preferred_element_type
    if not plain or math.prod(shape[:-depth]) * a.shape[left[0]] > _SMALL_PRODUCT or not (a.size and b.size):
        return None
    a, b = jnp.moveaxis(a, left[0], -depth - 1), jnp.moveaxis(b, right[0], 0)
    return matmul(a.reshape(-1, *a.shape[-depth - 1 :]), b.reshape(len(b), -1, *b.shape[-depth:])).reshape(
        shape
    )


_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda shape, depth, *parts, dimension: lax.concatenate(parts, dimension),
    "dot_general": _dot,
    "reshape": _reshape,
    "squeeze": lambda shape, depth, a, **_: a.reshape(shape),
    "stack": lambda shape, depth, *parts, axis: jnp.stack(parts, axis),
    "transpose": _transpose,
}
