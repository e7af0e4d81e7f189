"""Running a function of small matrices with a separate array for each entry.

An entry is a NumPy scalar if it is known, and otherwise a JAX array: a scalar that the batch shares, or a
vector with one lane for each trajectory. Matrices are NumPy object arrays of entries. Slices, transposes and
products with known zeros then cost nothing, and what is left is elementwise, which XLA fuses into one kernel.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, Shaped

from jplg._jax.programs import apply, called, equations, in_parts, interpret
from jplg._jax.tracing import Traced, jaxpr_of, pruned, traced

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vmap_call": "call"}

_PART = 1000
"""Operations between barriers. Shorter parts compile a little sooner, and take more launches."""

MOVING = {
    *("broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "pad", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "stop_gradient", "stored", "transpose", "unstack"),
}

_KNOWN: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub")
    },
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "max": np.maximum, "min": np.minimum},
}
"""What is worked out at once on known entries, such as the counter of a loop that is written out."""

ELEMENTWISE = {
    *("abs", "acos", "add", "and", "asin", "atan", "atan2", "cbrt", "ceil", "clamp", "convert_element_type"),
    *("cos", "cosh", "div", "eq", "erf", "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow"),
    *("is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or"),
    *("pow", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan"),
    *("tanh", "acosh", "asinh", "atanh", "log2", "one_minus_square"),
}

REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_and": lax.bitwise_and,
}


def split(array: Shaped[Array, "*core lanes"]) -> np.ndarray:
    """The entries of an array whose lanes come last. One lane is shared."""
    rows = array.reshape(math.prod(array.shape[:-1]), *array.shape[-1:] * (array.shape[-1] > 1))
    return shaped([lax.index_in_dim(rows, i, keepdims=False) for i in range(len(rows))], array.shape[:-1])


def join(entries: np.ndarray) -> Shaped[Array, "*core lanes"]:
    """Undo `split`."""
    return jnp.stack(jnp.broadcast_arrays(*entries.flat)).reshape(*entries.shape, -1)


def entrywise(function: Traced, *arguments: PyTree) -> PyTree:
    """Apply a function of ordinary arrays to arrays of entries. The result has no derivatives."""
    inputs = [*map(_constant, function.constants), *jax.tree.leaves(arguments)]
    return function.outputs.unflatten(_Evaluator().run(function.jaxpr, inputs))


def entrywise_in_parts(function: Traced, *arguments: PyTree) -> PyTree:
    """The same with barriers, since the time that XLA takes to fuse a kernel grows as its length squared."""
    found, unknown = [], {}

    def run() -> list[Array]:
        found.append(entrywise(function, *arguments))
        entries = (e for a in jax.tree.leaves(found) for e in a.flat)
        unknown.update({id(e): e for e in entries if not isinstance(e, np.generic)})
        return list(unknown.values())

    program = pruned(traced(run)[0])
    computed = dict(zip(unknown, in_parts(program, _PART), strict=True))
    return jax.tree.map(functools.partial(_each, lambda e: computed.get(id(e), e)), found[0])


def size(program: Any) -> int:
    """How many entries a traced function computes, leaving aside those that it only moves about."""
    return sum(map(_size, program.eqns))


def _size(equation: Any) -> int:
    if inner := called(equation):
        return sum(map(size, inner)) * equation.params.get("length", 1)
    shapes = [v.aval.shape for v in (*equation.invars, *equation.outvars)]
    if equation.primitive.name in ("lane_product", "dot_general"):
        return math.isqrt(math.prod(map(math.prod, shapes)))
    return 0 if equation.primitive.name in MOVING else max(map(math.prod, shapes), default=0)


def takes(program: Any) -> bool:
    """Whether a traced function is pure arithmetic on numbers."""

    def is_plain(equation: Any) -> bool:
        name, arrays = equation.primitive.name, (*equation.invars, *equation.outvars)
        keyed = any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in arrays)
        large = name == "dot_general" and _size(equation) > 1024  # A layer of a network is for the library.
        return not (keyed or large or name in ("while", "deferred") or name.endswith("callback"))

    return not program.effects and all(map(is_plain, equations(program)))


def shaped(items: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """An array of these entries."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    arrays = tuple(np.broadcast_arrays(*arrays))
    return shaped(list(map(function, *(a.flat for a in arrays))), arrays[0].shape)


def _constant(value: Any, aval: Any = None) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        return split(jnp.asarray(value)[..., None])
    return shaped(list(np.asarray(value, aval and aval.dtype).flat), np.shape(value))


def _is(entry: Any, value: int) -> bool:
    return isinstance(entry, np.generic) and bool(entry == value)


def _moved(name: str, a: list[np.ndarray], p: dict[str, Any], shape: tuple[int, ...]) -> Any:
    """The result of an operation that only moves entries about, or None for any other."""
    match name:
        case "stop_gradient" | "copy" | "squeeze" | "stored":
            return a[0].reshape(shape)
        case "reshape" if p["dimensions"] is None:
            return a[0].reshape(shape)
        case "rev":
            return np.flip(a[0], p["dimensions"])
        case "transpose":
            return a[0].transpose(p["permutation"])
        case "slice":
            return a[0][
                ..., *map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * len(shape))  # type: ignore[arg-type]
            ]
        case "dynamic_slice":
            spans = [
                0 if count == whole else i.item()
                for i, count, whole in zip(a[1:], shape, a[0].shape, strict=True)
            ]
            if all(isinstance(first, int | np.generic) for first in spans):
                return a[0][tuple(map(slice, spans, np.add(spans, shape)))]
        case "iota":
            return _constant(np.indices(shape, p["dtype"])[p["dimension"]])
        case "broadcast_in_dim":
            new = tuple(axis for axis in range(len(shape)) if axis not in p["broadcast_dimensions"])
            return np.broadcast_to(np.expand_dims(a[0], new), shape)
        case "concatenate":
            return np.concatenate(a, p["dimension"])
        case "stack":
            return np.stack(a, p["axis"])
        case "split":
            return np.split(a[0], np.cumsum(p["sizes"])[:-1], p["axis"])
        case "unstack":
            return [row[...] for row in np.moveaxis(a[0], p["axis"], 0)[:, None]]
        case "pad" if all(min(widths) >= 0 for widths in p["padding_config"]):
            padded = np.broadcast_to(a[1], shape).copy()
            places = zip(p["padding_config"], shape, strict=True)
            padded[..., *(slice(low, end - high, gap + 1) for (low, high, gap), end in places)] = a[0]  # type: ignore[index]
            return padded
    return None


class _Evaluator:
    """It remembers each result, so that the two halves of a symmetric matrix are computed once."""

    def __init__(self) -> None:
        self.results: dict[Any, Any] = {}

    def run(self, program: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
        def rule(equation: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
            found = self.evaluate(equation, inputs)
            pairs = zip(equation.outvars, found if isinstance(found, list) else [found], strict=True)
            return [value.reshape(v.aval.shape) for v, value in pairs]

        return interpret(program, inputs, rule, _constant)

    def unroll(self, equation: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """A scan. Its series and its stacked outputs are what has one more axis outside than inside."""
        program, length = equation.params["jaxpr"], equation.params["length"]
        body = jaxpr_of(program)
        carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, body.outvars, strict=True))
        fixed = sum(a.ndim == v.aval.ndim for a, v in zip(inputs, body.invars, strict=True)) - carried
        carry, rows = inputs[fixed : fixed + carried], {}
        for t in range(length)[:: -1 if equation.params["reverse"] else 1]:
            found = self.run(
                program, [*inputs[:fixed], *carry, *(a[t, ...] for a in inputs[fixed + carried :])]
            )
            carry, rows[t] = found[:carried], found[carried:]
        return [*carry, *map(np.stack, zip(*(rows[t] for t in range(length)), strict=True))]

    def evaluate(self, equation: Any, inputs: list[np.ndarray]) -> Any:
        name, p = equation.primitive.name, equation.params
        aval = equation.outvars[0].aval if equation.outvars else jax.ShapeDtypeStruct((), bool)
        if len(equation.outvars) == 1 and not math.prod(aval.shape):
            return np.empty(aval.shape, object)
        if name in _CALLS:
            return self.run(p[_CALLS[name]], inputs)
        if name == "scan":
            return self.unroll(equation, inputs)
        if name in ("change", "quadratic") or any(p.get("zeros", ())):
            return _constant(np.zeros(aval.shape, aval.dtype))
        if name == "lane_product" and inputs[0].size:
            multiply = functools.partial(self.apply, "mul", lax.mul, aval.dtype, "")
            return self.reduce(lax.add, _each(multiply, inputs[0][:, :, None], inputs[1][None]), (1,), aval)
        if name == "optimization_barrier":
            unknown = {id(e): e for a in inputs for e in a.flat if not isinstance(e, np.generic)}
            held = dict(zip(unknown, lax.optimization_barrier(list(unknown.values())), strict=True))
            return [_each(lambda e: held.get(id(e), e), a) for a in inputs]
        if (moved := _moved(name, inputs, p, aval.shape)) is not None:
            return moved
        if name == "add_any" or name in ELEMENTWISE:
            name, bind = (
                ("add", lax.add)
                if name == "add_any"
                else (name, lambda *entries: apply(equation, *entries)[0])
            )
            return _each(functools.partial(self.apply, name, bind, aval.dtype, str(p)), *inputs)
        if name in REDUCTIONS and inputs[0].size:
            return self.reduce(REDUCTIONS[name], inputs[0], p["axes"], aval)
        if (
            name == "dot_general"
            and inputs[0].size
            and {v.aval.dtype for v in equation.invars} == {aval.dtype}
        ):
            # Both operands to (batch, left's own axes, right's own axes, summed axes).
            (summed, batch), (a, b) = p["dimension_numbers"], inputs
            shared, count = len(batch[0]), len(summed[0])
            a, b = (
                np.moveaxis(x, (*batch[i], *summed[i]), (*range(shared), *range(-count, 0)))
                for i, x in enumerate(inputs)
            )
            left = a.ndim - count
            a = np.expand_dims(a, tuple(range(left, len(aval.shape))))
            b = np.expand_dims(b, tuple(range(shared, left)))
            terms = _each(functools.partial(self.apply, "mul", lax.mul, aval.dtype, ""), a, b)
            return self.reduce(lax.add, terms, tuple(range(-count, 0)), aval)
        return _whole(equation, inputs)

    def reduce(self, operation: Any, terms: np.ndarray, axes: Sequence[Any], aval: Any) -> np.ndarray:
        rows = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(math.prod(aval.shape), -1)
        combine = functools.partial(self.apply, operation.__name__, operation, aval.dtype, "")
        return shaped([functools.reduce(combine, row) for row in rows], aval.shape)

    def apply(self, name: str, bind: Callable[..., Any], dtype: Any, parameters: str, *entries: Any) -> Any:
        a, b = entries[0], entries[-1]
        names = [(e.dtype, e.tobytes()) if isinstance(e, np.generic) else id(e) for e in entries]
        if name in _KNOWN and all(isinstance(e, np.generic) for e in entries):
            with np.errstate(all="ignore"):
                return dtype.type(_KNOWN[name](*entries))
        match name:
            case "mul" | "div" | "neg" | "abs" | "square" if _is(a, 0) or (name == "mul" and _is(b, 0)):
                return dtype.type(0)
            case "add" | "sub" if _is(b, 0):
                return a
            case "mul" | "div" if _is(b, 1):
                return a
            case "add" | "mul" if _is(a, name == "mul"):
                return b
            case "and" | "or" if dtype.kind == "b" and (_is(a, name == "or") or _is(b, name == "or")):
                return np.bool_(name == "or")
            case "or" if _is(a, False) or _is(b, False):
                return b if _is(a, False) else a
            case "integer_pow" if _is(a, 0) and "-" not in parameters:
                return a
            case "and" if dtype.kind == "b" and (_is(a, True) or _is(b, True)):
                return b if _is(a, True) else a
            case "convert_element_type" if isinstance(a, np.generic) or a.dtype == dtype:
                return a.astype(dtype) if isinstance(a, np.generic) else a
            case "select_n" if isinstance(a, np.generic):
                return entries[1 + int(a)]
            case "select_n" if len(set(names[1:])) == 1:
                return b
        key = (name, frozenset(names)) if name in ("add", "mul") else (name, parameters, *names)
        if key not in self.results:
            if name == "select_n":
                lanes = max(np.shape(e) for e in entries)
                entries = (a, *(e if np.shape(e) == lanes else lax.broadcast(e, lanes) for e in entries[1:]))
            # The operands are kept too, so that no other array takes their `id`.
            self.results[key] = bind(*entries), entries, a, b
        return self.results[key][0]


def _whole(equation: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Any other operation runs on whole arrays, under `vmap`."""
    arrays = [
        join(a) if a.size else jnp.zeros((*a.shape, 1), v.aval.dtype)
        for a, v in zip(inputs, equation.invars, strict=True)
    ]
    lanes = max((a.shape[-1] for a in arrays), default=1)
    axes = [-1 if a.shape[-1] > 1 else None for a in arrays]
    arrays = [a[..., 0] if axis is None else a for a, axis in zip(arrays, axes, strict=True)]
    found = jax.vmap(functools.partial(apply, equation), tuple(axes), -1, axis_size=lanes)(*arrays)
    return list(map(split, jax.tree.leaves(found)))
