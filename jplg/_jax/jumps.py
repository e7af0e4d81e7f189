"""Finding where a traced function may jump, since differentiating through draws misses a jump's effect."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array

from jplg._jax.tracing import Traced, jaxpr_of
from jplg._jax.undefined import limit_order

JUMP = (
    "A function compares or rounds its argument, and a gradient through particles would miss the effect of "
    "moving that jump. Smooth the jump, with a sigmoid for instance, or search without gradients. If the "
    'function is continuous there, say so with Particles(gradient="pathwise").'
)

_JUMPING = {"argmax", "argmin", "ceil", "floor", "ge", "gt", "le", "lt", "round", "sign"}
_CONTINUOUS = {"celu", "elu", "hard_tanh", "leaky_relu", "selu", "sparse_plus", "sparse_sigmoid", "_interp"}
"""Functions of JAX's own that compare only to choose between pieces that meet."""

_ARGUMENT = -1


def jumps(function: Traced) -> tuple[bool, frozenset[int]]:
    """Whether a function may jump as its first argument moves, and which of its constants say where."""
    jaxpr = function.jaxpr
    sources = [{i} for i in range(len(jaxpr.constvars))] + [{_ARGUMENT}] + [set()] * (len(jaxpr.invars) - 1)
    found: set[int] = set()
    _follow(jaxpr, sources, found)
    return _ARGUMENT in found, frozenset(found - {_ARGUMENT})


def _follow(jaxpr: Any, sources: list[set[int]], found: set[int]) -> None:
    """Track what each value depends on, and add to `found` all that reaches a jump with the argument."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], sources, strict=True))
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        inputs = [set() if isinstance(atom, Literal) else known[atom] for atom in equation.invars]
        reached = set().union(*inputs)
        if _ARGUMENT in reached and _is_jump(equation):
            found |= reached
        # A function with a derivative rule of its own has been thought about.
        if not name.startswith("custom_") and settings.get("name") not in _CONTINUOUS:
            for inner in (part for part in jax.tree.leaves(settings) if hasattr(part, "consts")):
                given = inputs if name == "jit" else [reached] * len(jaxpr_of(inner).invars)
                _follow(jaxpr_of(inner), [set()] * len(inner.consts) + given, found)
        known.update(dict.fromkeys(equation.outvars, reached))


def _is_jump(equation: Any) -> bool:
    if not any(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in equation.invars[:1]):
        return False
    if equation.primitive.name == "convert_element_type":
        return not jnp.issubdtype(equation.params["new_dtype"], jnp.inexact)
    return equation.primitive.name in _JUMPING


def refusing_derivative(array: Array, message: str) -> Array:
    """The array. Differentiating it raises the message."""
    return limit_order(array, 0, message) if jnp.issubdtype(array.dtype, jnp.inexact) else array
