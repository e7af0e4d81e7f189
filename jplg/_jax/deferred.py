"""An operation that is traced only when it is compiled, and so can depend on what it is compiled for.

This is where faster code meets the definition. An `Operation` is defined in plain JAX, and may offer a
quicker way to its value and to its first derivatives. Whatever it declines comes from the definition, as
every higher derivative does. Only what runs is ever traced, since tracing a filter takes far longer than
compiling a call to the native kernel.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, PyTree

from jplg._jax.placing import default_platform
from jplg._jax.private import lowered_for
from jplg._jax.tracing import in_shard_map, plain_types, pruned, traced, varying_alike
from jplg._native import library

Arrays = dict[str, Any]
Shapes = dict[str, jax.ShapeDtypeStruct | Array]
Path = Literal["native", "accelerator", "entries", "scan"]
"""A small loop on an accelerator has an array for each matrix entry: see `jplg._jax.loops`."""

choice = jax.make_user_context("auto")
"""What `jplg.using` sets. JAX's caches are keyed on it, so a compiled function obeys it too."""


from_float32 = jax.make_user_context(False)
"""Whether the float64 arrays were float32's, and so have its rounding: see `in_float64`."""


in_higher_derivative = jax.make_user_context(False)
"""A later derivative of an operation is a later one of those inside it too, though they see only that one."""


def path_on(platform: str, foreign_calls: bool = True) -> Path:
    """The one choice of a path: by the user's wish, and otherwise by where the program will run."""
    if choice.value in ("scan", "accelerator"):
        return choice.value
    if platform != "cpu":
        return "accelerator"
    return "native" if foreign_calls and library.load() is not None else "scan"


class Target(NamedTuple):
    """What an operation is being traced for.

    Attributes:
        path: Which faster code it may use.
        local: Whether the program runs in this process, on one CPU. Only there is a branch cheap.
        mapped: Whether it is under `vmap`, and so has more trajectories than its shapes show.
    """

    path: Path
    local: bool
    mapped: bool = False


class Operation(abc.ABC):
    """A function from named arrays to named arrays. It must not close over traced values.

    Attributes:
        replays: Whether it can be given its own record, as arguments named "recorded ...", and skip that
            work.
        effects: Those of its evaluation, such as printing.
        is_tangent: Whether it is another's derivative in forward mode.
        block: Under `vmap`, how many a CPU should evaluate at once, if not all.
    """

    replays = is_tangent = False
    block: int | None = None
    effects: frozenset[Any] = frozenset()

    @abc.abstractmethod
    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        """The results, with derivatives of every order. Only a derivative is given a `record`."""

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        """The values of some of the results, and of the record."""
        return self.define(target, arguments, {})

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        """What derivatives need of the evaluation. A first derivative names the arguments that it is by."""
        return {}

    def linearize(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays | None:
        """Anything that has the first derivatives of the results, or None."""
        return None

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays | None:
        """From derivatives by some results to those by some arguments, or None. What is left out is zero."""
        return None


def call(operation: Operation, arguments: Arrays, results: Shapes) -> Arrays:
    """Apply an operation. On arrays that are sharded along explicit axes, its definition runs at once."""
    if any(any(jax.typeof(a).sharding.spec) for a in arguments.values()):
        return operation.define(Target("scan", False), arguments, {})
    return _bind(_Call(operation, tuple(arguments), plain_types(results)), arguments)


def deferred(
    function: Callable[..., PyTree], shapes: PyTree, *arguments: PyTree, **attributes: Any
) -> PyTree:
    """`function(target, *arguments)`, whose result has these shapes, as an operation with no quicker form."""
    (given, structure), (results, layout) = named(arguments), named(shapes)

    class Plain(Operation):
        def __init__(self) -> None:
            vars(self).update(attributes)

        def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
            return named(function(target, *structure(arguments)))[0]

    return layout(call(Plain(), given, results))


def in_float64(function: Callable[..., PyTree], shapes: PyTree, *arguments: PyTree) -> PyTree:
    """`function(*arguments)` from float32 to float32, which may use float64 on the way in any x64 mode."""
    with jax.enable_x64(True), from_float32(True):
        return deferred(lambda _, *given: function(*given), shapes, *arguments)


def by_path(forms: dict[Path, Callable[..., PyTree]], shapes: PyTree, *arguments: PyTree) -> PyTree:
    """A function with no derivatives, in the path's form. That for "scan" serves paths with none."""
    return deferred(lambda target, *given: forms.get(target.path, forms["scan"])(*given), shapes, *arguments)


def in_blocks(block: int, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """A function with no derivatives, which under `vmap` a CPU evaluates for so many items at a time."""
    if in_shard_map():
        return function(*arguments)
    program, shapes = traced(function, *arguments)
    attributes = {"block": block, "effects": frozenset(program.jaxpr.effects)}
    return deferred(lambda _, program, *given: program(*given), shapes, program, *arguments, **attributes)


def named(tree: PyTree, prefix: str = "") -> tuple[Arrays, Callable[[Arrays], PyTree]]:
    """The leaves of a tree by name, and the function that makes such a tree from them."""
    leaves, structure = jax.tree.flatten(tree)
    names = [f"{prefix}{i}" for i in range(len(leaves))]
    return dict(zip(names, leaves, strict=True)), lambda found: structure.unflatten(map(found.get, names))  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """The primitive's one parameter.

    Attributes:
        constant: The results that only a record needs.
        differentiated: Whether a derivative of it has been taken already, so that the next is not the first.
    """

    operation: Any
    names: tuple[str, ...]
    results: Shapes
    constant: frozenset[str] = frozenset()
    differentiated: bool = False
    x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)
    choice: str = dataclasses.field(default_factory=lambda: choice.value)
    from_float32: bool = dataclasses.field(default_factory=lambda: from_float32.value)

    def __repr__(self) -> str:
        return type(self.operation).__name__

    def of(self, operation: Operation, arguments: Arrays, results: Shapes) -> Arrays:
        """Call another operation under the same settings."""
        settings: dict[str, Any] = {"x64": self.x64, "choice": self.choice, "from_float32": self.from_float32}
        return _bind(_Call(operation, tuple(arguments), results, **settings), arguments)

    def with_record(self, arguments: Arrays, moving: Collection[str]) -> tuple["_Call", Shapes]:
        record = self.operation.recorded(plain_types(arguments), moving)
        constant = self.constant | (record.keys() - self.results.keys())
        return dataclasses.replace(self, results=self.results | record, constant=constant), record

    def recording(self, operands: list[Array]) -> tuple[list[Array], Arrays]:
        """The results, and the record."""
        arguments = dict(zip(self.names, operands, strict=True))
        fuller, record = self.with_record(arguments, ())
        found = _bind(fuller, arguments)
        return [found[name] for name in self.results], {name: found[name] for name in record}

    def replaying(self, operands: list[Array], record: Arrays) -> list[Array]:
        """The record may be of arguments that have been broadcast since."""
        arguments = dict(zip(self.names, operands, strict=True))
        shapes = self.operation.recorded(plain_types(arguments), ())
        arguments |= {
            f"recorded {name}": jnp.broadcast_to(record[name], a.shape) for name, a in shapes.items()
        }
        return list(_bind(dataclasses.replace(self, names=tuple(arguments)), arguments).values())

    def evaluate(self, target: Target | Callable[[], Target], *operands: Array) -> list[Array]:
        # The caller's own contexts have closed by the time that a program is lowered.
        with (
            choice(self.choice),
            jax.enable_x64(self.x64),
            from_float32(self.from_float32),
            in_higher_derivative(
                in_higher_derivative.value or (self.differentiated and self.operation.is_tangent)
            ),
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            arguments = dict(zip(self.names, operands, strict=True))
            target = target() if callable(target) else target
            if target.path == "native" and any(a.dtype.itemsize == 2 for a in operands):
                target = target._replace(path="scan")
            found = self.operation.evaluate(target, arguments, self.results)
        found = {name: found[name] for name in self.results}
        if plain_types(found) != self.results:
            raise TypeError(f"{self} returned {plain_types(found)}, but promised {self.results}.")
        return list(found.values())


def _bind(spec: _Call, arguments: Arrays) -> Arrays:
    operands = varying_alike([arguments[name] for name in spec.names])
    return dict(zip(spec.results, primitive.bind(*operands, spec=spec), strict=True))


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _from(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative(Operation):
    """An operation's derivative. It takes that one's arguments, its record, and what it is linear in."""

    of: Operation
    first: bool
    results: tuple[str, ...]
    reverse: bool = False

    def __post_init__(self) -> None:
        vars(self).update(is_tangent=not self.reverse)

    def transposed(self, results: tuple[str, ...]) -> Operation:
        return _Derivative(self.of, self.first, results, not self.reverse)

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        return self._of(functools.partial(self.of.define, target), arguments, self.results)

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        parts = [_from(prefix, arguments) for prefix in ("argument ", "record ", "linear ")]
        if self.first and self.reverse and (found := self.of.pull_back(target, *parts, wanted)) is not None:  # type: ignore[call-arg]
            return {name: found.get(name, jnp.zeros(a.shape, a.dtype)) for name, a in wanted.items()}

        def function(arguments: Arrays, record: Arrays) -> Arrays:
            found = self.of.linearize(target, arguments, record) if self.first else None
            return self.of.define(target, arguments, record) if found is None else found

        return self._of(function, arguments, wanted)

    def _of(self, function: Callable[..., Arrays], arguments: Arrays, wanted: Iterable[str]) -> Arrays:
        fixed, record, linear = (_from(prefix, arguments) for prefix in ("argument ", "record ", "linear "))
        moving, outputs = (wanted, linear) if self.reverse else (linear, wanted)

        def moved(point: Arrays) -> Arrays:
            found = function(fixed | point, record)
            return {name: found[name] for name in outputs}

        point = {name: fixed[name] for name in moving}
        if not self.reverse:
            return jax.jvp(moved, (point,), (linear,))[1]
        with in_higher_derivative(not self.first):
            return jax.vjp(moved, point)[1](linear)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Mapped(Operation):
    """An operation under `vmap`. The results, and the arguments not `shared`, have the axis first."""

    of: Any
    shared: frozenset[str]
    size: int

    def __post_init__(self) -> None:
        vars(self).update(replays=self.of.replays, is_tangent=self.of.is_tangent, effects=self.of.effects)
        if self.of.block and isinstance(self.size, int):  # It is symbolic under `jax.export`.
            vars(self).update(block=max(1, self.of.block // max(1, self.size)))

    def transposed(self, results: tuple[str, ...]) -> Operation:
        return _Mapped(self.of.transposed(results), self.shared, self.size)

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        return self._map(self.of.define, target, arguments, record)

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        one = {name: _without_axis(a) for name, a in wanted.items()}
        function = functools.partial(self.of.evaluate, wanted=one)
        if not (target.local and self.block and self.size > self.of.block):
            return self._map(function, target, arguments)
        count = -(-self.size // self.of.block)
        part = dataclasses.replace(self, size=-(-self.size // count))

        def block(first: Array) -> Arrays:
            rows = first + jnp.arange(part.size, dtype=jnp.int32)
            some = {k: a if k in self.shared else a.at[rows].get(mode="clip") for k, a in arguments.items()}
            return part._map(function, target, some)

        found = lax.map(block, part.size * jnp.arange(count, dtype=jnp.int32))
        return {name: a.reshape(count * part.size, *a.shape[2:])[: self.size] for name, a in found.items()}

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        return _with_axis(self.size, self.of.recorded(self._one(arguments), moving))

    def linearize(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays | None:
        return self._map(self.of.linearize, target, arguments, record)

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays | None:
        one = functools.partial(self.of.pull_back, wanted=self._one(wanted))
        found = self._map(one, target, arguments, record, cotangents)
        return found and {name: a.sum(0) if name in self.shared else a for name, a in found.items()}

    def _one(self, arguments: Shapes) -> Shapes:
        return {name: a if name in self.shared else _without_axis(a) for name, a in arguments.items()}

    def _map(self, function: Callable[..., Any], target: Target, arguments: Arrays, *others: Arrays) -> Any:
        axes = {name: None if name in self.shared else 0 for name in arguments}
        one = functools.partial(function, target._replace(mapped=True))
        return jax.vmap(one, (axes, *[0] * len(others)), axis_size=self.size)(arguments, *others)


def _without_axis(shape: jax.ShapeDtypeStruct | Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape.shape[1:], shape.dtype)


def _with_axis(size: int, shapes: Shapes) -> Shapes:
    return {name: jax.ShapeDtypeStruct((size, *a.shape), a.dtype) for name, a in shapes.items()}


def _abstract(like: Any, *_: Any, spec: _Call) -> tuple[list[Any], Any]:
    shapes = [
        like.update(
            shape=a.shape,
            dtype=a.dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=(None,) * a.ndim),
        )
        for a in spec.results.values()
    ]
    return shapes, spec.operation.effects


def _run(*operands: Array, spec: _Call) -> list[Array]:
    return spec.evaluate(lambda: Target(path_on(default_platform()), default_platform() == "cpu"), *operands)


def _lower(context: Any, *operands: Any, spec: _Call) -> Any:
    platform, local = lowered_for(context)
    # Inside `shard_map` the operation sees plain arrays, so that its loops need not mark what varies.
    plain = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]
    evaluate = functools.partial(spec.evaluate, lambda: Target(path_on(platform, local), local))
    # The operations inside must learn which of their results are read.
    rule = mlir.lower_fun(lambda *given: pruned(traced(evaluate, *given)[0])(*given))
    with jax.enable_x64(spec.x64):
        return rule(context.replace(avals_in=plain), *operands)


def _differentiate(operands: Any, tangents: Any, *, spec: _Call) -> tuple[list[Array], list[Any]]:
    arguments = dict(zip(spec.names, operands, strict=True))
    first = not (spec.differentiated or in_higher_derivative.value)
    moving = {name: a for name, a in zip(spec.names, tangents, strict=True) if not isinstance(a, ad.Zero)}
    recording, record = spec.with_record(arguments, moving if first else ())
    found = _bind(dataclasses.replace(recording, differentiated=True), arguments)
    floats = {
        name: a
        for name, a in spec.results.items()
        if jnp.issubdtype(a.dtype, jnp.floating) and name not in spec.constant
    }
    kept = lax.stop_gradient({name: found[name] for name in record})
    given = _under("argument ", arguments) | _under("record ", kept) | _under("linear ", moving)
    slopes = spec.of(_Derivative(spec.operation, first, tuple(floats)), given, floats) if floats else {}
    outputs = [found[name] for name in spec.results]
    return outputs, [
        slopes.get(name, ad.Zero(jax.typeof(found[name]).to_tangent_aval())) for name in spec.results
    ]


def _transpose(cotangents: Any, *operands: Any, spec: _Call) -> list[Array | None]:
    arguments = dict(zip(spec.names, operands, strict=True))
    given = {name: a for name, a in zip(spec.results, cotangents, strict=True) if not isinstance(a, ad.Zero)}
    wanted = {name: a.aval for name, a in _from("linear ", arguments).items() if ad.is_undefined_primal(a)}
    fixed = {name: a for name, a in arguments.items() if not name.startswith("linear ")}
    operation = spec.operation.transposed(tuple(wanted))
    found = spec.of(operation, fixed | _under("linear ", given), plain_types(wanted)) if given else {}
    return list(map(_under("linear ", found).get, spec.names))


def _map(axis: Any, operands: Any, axes: Any, *, spec: _Call) -> tuple[list[Array], list[int | None]]:
    if all(a is None for a in axes):
        return primitive.bind(*operands, spec=spec), [None] * len(spec.results)
    # What a derivative is linear in is all mapped, so that its transpose need not sum over the axis.
    shared = {
        name for name, a in zip(spec.names, axes, strict=True) if a is None and not name.startswith("linear ")
    }
    arguments = {
        name: a if name in shared else batching.bdim_at_front(a, place, axis.size)
        for name, a, place in zip(spec.names, operands, axes, strict=True)
    }
    operation = _Mapped(spec.operation, frozenset(shared), axis.size)
    mapped = dataclasses.replace(spec, operation=operation, results=_with_axis(axis.size, spec.results))
    return list(_bind(mapped, arguments).values()), [0] * len(spec.results)


def _without_unused(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """Do not ask for a result that nobody reads. Versions of JAX differ in the middle arguments."""
    equation = others[-1]
    if not any(used) and not equation.effects:
        return [False] * len(equation.invars), None
    spec = equation.params["spec"]
    results = {name: a for (name, a), kept in zip(spec.results.items(), used, strict=True) if kept}
    outputs = [variable for variable, kept in zip(equation.outvars, used, strict=True) if kept]
    fewer = equation.replace(outvars=outputs, params={"spec": dataclasses.replace(spec, results=results)})
    return [True] * len(equation.invars), equation if all(used) else fewer


primitive = Primitive("deferred")
primitive.multiple_results = True
primitive.def_impl(_run)
primitive.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(primitive, _lower)
ad.primitive_jvps[primitive] = _differentiate
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _map
partial_eval.dce_rules[primitive] = _without_unused
