"""Running one piece of code in NumPy when its values are known, and in JAX when they are traced.

Building a model is a few thousand operations on small matrices, done once. NumPy does them in milliseconds,
where XLA would compile for seconds. Such code takes `xp = namespace(array)` and the control flow below.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jplg._jax import loops
from jplg._jax.compiling import quick_jit
from jplg._jax.deferred import Target, choice, deferred
from jplg._jax.placing import can_change, put
from jplg._jax.private import remember_by_precision
from jplg._jax.tracing import is_known
from jplg.core.checks import full_precision, readable, widened

if TYPE_CHECKING:
    AnyArray = Any
else:
    AnyArray = Array | np.ndarray | np.generic

T = TypeVar("T")

# NumPy loops over a batch in Python, so beyond this many models it is quicker to compile.
_MOST_IN_NUMPY = 128

ACCELERATOR_MEMORY = 2**31
"""How many numbers the items of a batch that run together on an accelerator may work on."""


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any array is JAX's, and otherwise NumPy."""
    if len(trees) == 1 and type(trees[0]) is np.ndarray:
        return np
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def suits_numpy(tree: PyTree) -> bool:
    """Whether the values are known, and are not those of a large batch of matrices."""
    arrays = filter(eqx.is_array, jax.tree.leaves(tree))
    return all(readable(array) and math.prod(array.shape[:-2]) <= _MOST_IN_NUMPY for array in arrays)


def numpy_or_jit(
    function: Callable[..., T], suits: Callable[[PyTree], bool] = suits_numpy
) -> Callable[..., T]:
    """Run a function in NumPy if its arguments suit that, and otherwise compile it."""
    compiled = quick_jit(full_precision(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if not suits(arguments):
            return compiled(*arguments)
        with np.errstate(all="ignore"):  # As in JAX, a failure shows as NaN, which the caller tests for.
            return function(*jax.tree.map(lambda x: np.asarray(x) if eqx.is_array(x) else x, arguments))

    return call


def vectorized_numpy_or_jit(function: Callable[..., T]) -> Callable[..., T]:
    """Likewise, for code that does not loop over a batch and so suits any size. The results are JAX's."""
    either = numpy_or_jit(
        function, lambda tree: all(map(readable, filter(eqx.is_array, jax.tree.leaves(tree))))
    )
    return functools.wraps(function)(lambda *arguments: to_jax(either(*arguments)))


def once_per_model(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remember a function of a model while that lives, if its arrays are known and cannot change."""
    memory: dict[tuple[int, bool, bool], T] = {}

    @functools.wraps(function)
    def call(model: Any) -> T:
        key = (id(model), jax.enable_x64.value, widened.value)
        if key in memory:
            return memory[key]
        found = function(model)
        if all(is_known(leaf) and not can_change(leaf) for leaf in jax.tree.leaves(model)):
            memory[key] = found
            weakref.finalize(model, memory.pop, key, None)
        return found

    return call


def sample_leaves(*trees: PyTree) -> list[Any]:
    """Enough leaves to show every type, precision and device. Of a known model that is usually one."""
    found = []
    for tree in trees:
        if tree is not None:
            found += _one_of_each(tree) if isinstance(tree, eqx.Module) else jax.tree.leaves(tree)
    return found


@once_per_model
def _one_of_each(model: eqx.Module) -> list[Any]:
    def kind(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and is_known(leaf):
            return leaf.dtype, getattr(leaf, "weak_type", False), leaf.sharding, leaf.committed
        return leaf.dtype if isinstance(leaf, np.ndarray) and not can_change(leaf) else id(leaf)

    return list({kind(leaf): leaf for leaf in jax.tree.leaves(model)}.values())


def to_jax(tree: PyTree) -> PyTree:
    """Copy NumPy's arrays into JAX's. They stay concrete under `jit`."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else put(x), tree)


@contextlib.contextmanager
def host_float64() -> Iterator[None]:
    """Work in float64 whatever the caller's setting, and on the CPU, since a TPU has no float64."""
    remember_by_precision()
    # A machine with an accelerator does this work as one without, so forcing its form changes nothing here.
    path = choice("auto" if choice.value == "accelerator" else choice.value)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]), path:
        yield


def in_batches(function: Callable, items: PyTree, on_cpu: int, numbers: int) -> PyTree:
    """Map a function over the first axis: `on_cpu` items at a time, or on an accelerator as many as fit.

    Args:
        numbers: About how many one item works on.
    """
    count = len(jax.tree.leaves(items)[0])

    def by(size: int) -> PyTree:
        if size >= count:
            return jax.vmap(function)(items)
        return lax.map(function, items, batch_size=size if size > 1 else None)

    if count <= on_cpu or not isinstance(numbers, int):  # It is symbolic under `jax.export`.
        return by(on_cpu)
    fitting = max(1, ACCELERATOR_MEMORY // numbers)
    return lax.platform_dependent(cpu=lambda: by(on_cpu), default=lambda: by(fitting))


def scan(step: Callable, carry: PyTree, length: int) -> tuple[PyTree, PyTree]:
    """`lax.scan` of `step(carry, index)` over `range(length)`."""
    if namespace(carry) is jnp:
        return loops.scan(step, carry, jnp.arange(length))
    outputs = []
    for index in range(length):
        carry, output = step(carry, index)
        outputs.append(output)
    return carry, jax.tree.map(lambda *rows: np.stack(rows), *outputs)


def while_loop(condition: Callable, step: Callable, carry: T) -> T:
    if namespace(carry) is jnp:
        return loops.while_loop(condition, step, carry)
    while condition(carry):
        carry = step(carry)
    return carry


def stop_gradient(tree: T) -> T:
    return lax.stop_gradient(tree) if namespace(tree) is jnp else tree


def matvec(matrix: Float[AnyArray, "... m n"], vector: Float[AnyArray, "... n"]) -> Float[AnyArray, "... m"]:
    return (matrix @ vector[..., None])[..., 0]


def outer(left: Float[AnyArray, "... m"], right: Float[AnyArray, "... n"]) -> Float[AnyArray, "... m n"]:
    return left[..., :, None] * right[..., None, :]


def join(matrices: list[AnyArray], axis: int) -> Float[AnyArray, "..."]:
    """Concatenate matrices whose batch axes broadcast."""
    xp, batch = namespace(matrices), np.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return xp.concatenate([xp.broadcast_to(m, batch + m.shape[-2:]) for m in matrices], axis=axis)


def unless_idle(needed: Array, work: Callable[..., T], skip: Callable[..., T], *operands: Any) -> T:
    """Work without derivatives, which one CPU skips if it can.

    To decide that, a GPU would wait for its host, and several devices for each other.
    """

    def run(target: Target, needed: Array, *operands: Any) -> T:
        return lax.cond(needed, work, skip, *operands) if target.local else work(*operands)

    return deferred(run, jax.eval_shape(skip, *operands), needed, *operands)
