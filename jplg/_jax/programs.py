"""Reading and rewriting traced functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array, PyTree

from jplg._jax import deferred
from jplg._jax.private import CONTINUOUS
from jplg._jax.product import is_short_sum, looped_sum
from jplg._jax.tracing import Traced, jaxpr_of, pruned, traced
from jplg._jax.vanishing import limit_order

Rule = Callable[[Any, list[Any]], Sequence[Any] | None]
"""From an equation and its inputs to its outputs, or to None if it is to be applied as it is."""


def equations(program: Any) -> Iterator[Any]:
    """Those of a traced function, and of all that it calls."""
    for equation in program.eqns:
        yield equation
        for inner in called(equation):
            yield from equations(inner)


def called(equation: Any) -> list[Any]:
    """The traced functions that an equation calls."""
    settings = [a if isinstance(a, tuple) else (a,) for a in equation.params.values()]
    return [inner for setting in settings for inner in setting if hasattr(inner, "eqns")]


def apply(equation: Any, *inputs: Any) -> list[Any]:
    primitive = equation.primitive
    found = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(found) if primitive.multiple_results else [found]


def in_parts(function: Traced, length: int) -> list[Any]:
    """The outputs of a function of no arguments, with a barrier after about each `length` operations.

    The barriers stand where the fewest arrays cross them. Scalars and their broadcasts do not count.
    """
    steps, values = function.jaxpr.eqns, dict(zip(function.jaxpr.constvars, function.constants, strict=True))
    uses = [*(step.invars for step in steps), function.jaxpr.outvars]
    last = {v: i for i, used in enumerate(uses) for v in used if not isinstance(v, Literal)}
    made = {
        v: i
        for i, step in enumerate(steps)
        for v in step.outvars
        if v in last and v.aval.shape and step.primitive.name != "broadcast_in_dim"
    }
    crossing = np.zeros(len(uses) + 1, int)
    for v, i in made.items():
        crossing[i + 1 : last[v] + 1] += 1

    def read(atoms: list[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    cut = 0
    for i, step in enumerate(steps):
        if i == cut and i:
            held = [v for v in made if made[v] < i <= last[v]]
            values.update(zip(held, jax.lax.optimization_barrier(read(held)), strict=True))
        if i == cut and len(steps) - i > 3 * length // 2:
            cut += length // 2 + int(crossing[i + length // 2 : i + 3 * length // 2].argmin())
        values.update(zip(step.outvars, apply(step, *read(step.invars)), strict=True))
    return read(function.jaxpr.outvars)


def _unchanged(value: Any, aval: Any) -> Any:
    return value


def interpret(program: Any, inputs: Sequence[Any], rule: Rule, constant: Callable = _unchanged) -> list[Any]:
    """Evaluate a jaxpr by a rule, which also gets the equations of the jitted functions in it.

    Args:
        program: If it is closed, `inputs` are its arguments. Otherwise its constants come first.
        constant: Makes a value for the rule from a constant and its type.
    """
    jaxpr = jaxpr_of(program)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    closed = zip(getattr(program, "consts", ()), variables[: len(variables) - len(inputs)], strict=False)
    values = dict(zip(variables, [*(constant(a, v.aval) for a, v in closed), *inputs], strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]  # type: ignore[attr-defined]

    for equation in jaxpr.eqns:
        given = list(map(read, equation.invars))
        if (found := rule(equation, given)) is None:
            inner = equation.params["jaxpr"] if equation.primitive.name == "jit" else None
            found = apply(equation, *given) if inner is None else interpret(inner, given, rule, constant)
        values.update(zip(equation.outvars, found, strict=True))
    return list(map(read, jaxpr.outvars))


def run(function: Traced, rule: Rule, *arguments: PyTree) -> PyTree:
    inputs = [*function.constants, *jax.tree.leaves(arguments)]
    return function.outputs.unflatten(interpret(function.jaxpr, inputs, rule))


def recording(function: Traced, *arguments: PyTree) -> tuple[PyTree, list[deferred.Arrays]]:
    """A function's result, and the record of each operation in it that `replays`."""
    records = []

    def rule(equation: Any, inputs: list[Any]) -> Sequence[Any] | None:
        if equation.primitive is not deferred.primitive or not equation.params["spec"].operation.replays:
            return None
        outputs, record = equation.params["spec"].recording(inputs)
        records.append(record)
        return outputs

    return run(function, rule, *arguments), records


def replaying(function: Traced, records: list[deferred.Arrays], *arguments: PyTree) -> PyTree:
    """The function again, with those operations given their records, and with nothing printed twice."""
    rest = iter(records)

    def rule(equation: Any, inputs: list[Any]) -> Sequence[Any] | None:
        if equation.primitive is not deferred.primitive or not equation.params["spec"].operation.replays:
            return [] if equation.effects and not equation.outvars else None
        return equation.params["spec"].replaying(inputs, next(rest))

    return run(function, rule, *arguments)


def resolved(target: deferred.Target, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """The function's value, with each deferred operation replaced by what it runs on the target.

    No derivative may be taken of it, since terms that are zero in value are dropped.
    """

    def rule(equation: Any, inputs: list[Any]) -> Sequence[Any] | None:
        name, settings = equation.primitive.name, equation.params
        # What uses float64 inside a program without it must be lowered on its own.
        if equation.primitive is deferred.primitive and settings["spec"].x64 <= jax.enable_x64.value:
            return resolved(target, functools.partial(settings["spec"].evaluate, target), *inputs)
        if name in ("change", "quadratic") or any(settings.get("zeros", ())):
            return [jnp.zeros(v.aval.shape, v.aval.dtype) for v in equation.outvars]
        if name == "reduce_sum" and target.local and is_short_sum(inputs[0], settings["axes"]):
            return [looped_sum(inputs[0], settings["axes"])]
        if name == "custom_jvp_call":
            return interpret(settings["call_jaxpr"], inputs, rule)
        return None

    return run(pruned(traced(function, *arguments)[0]), rule, *arguments)


JUMP = (
    "A function compares or rounds its argument, and a gradient through particles would miss the effect of "
    "moving that jump. Smooth the jump, with a sigmoid for instance, or search without gradients. If the "
    'function is continuous there, say so with Particles(gradient="pathwise").'
)

_JUMPING = {"argmax", "argmin", "ceil", "floor", "ge", "gt", "le", "lt", "round", "sign"}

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
        if not name.startswith("custom_") and settings.get("name") not in CONTINUOUS:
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
