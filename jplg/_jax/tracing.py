"""Asking about values while they are traced, and holding a traced function as a pytree."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, get_opaque_trace_state
from jax.interpreters import partial_eval
from jaxtyping import PyTree

Tree = TypeVar("Tree")


def concrete(*trees: Any) -> bool:
    """Whether the values are known, which they are not under `jit`, `vmap` or `grad`."""
    return all(map(is_known, jax.tree.leaves(trees)))


def is_known(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer)


# jplg may first be imported inside a jitted function.
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def eager() -> bool:
    """Whether operations run as they are called, and are not being traced."""
    return get_opaque_trace_state() == _EAGER


def in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_alike(tree: Tree, *others: Any) -> Tree:
    """Inside `shard_map`, mark arrays as varying over every device axis on which any of them or `others` do.

    The first carry of a loop needs this, since it must have the type of the later ones.
    """
    if not in_shard_map():
        return tree

    def axes(array: Any) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    wanted = frozenset[Any]().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(
        lambda a: lax.pcast(a, tuple(wanted - axes(a)), to="varying") if wanted - axes(a) else a, tree
    )


class Traced(eqx.Module):
    """A function whose arrays are all leaves, even the traced values that it closed over."""

    constants: list[Any]
    jaxpr: Any = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        with jax.debug_nans(False):  # Some of JAX's own functions use NaN on the way.
            found = jax.core.eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(args))
        return self.outputs.unflatten(found)

    @property
    def size(self) -> int:
        """The length of the first output."""
        return self.jaxpr.outvars[0].aval.shape[0]


def jaxpr_of(program: Any) -> Any:
    """Older versions of JAX wrap a jaxpr that has constants. Newer ones put them in it."""
    return program if isinstance(program, Jaxpr) else program.jaxpr


def traced(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Traced, PyTree]:
    """A function for arguments of these shapes, and the shapes of its result."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return Traced(list(closed.consts), jaxpr_of(closed), jax.tree.structure(shapes)), shapes


def pruned(function: Traced, wanted: list[bool] | None = None) -> Traced:
    """Without the work that its result does not need. If some leaves are `wanted`, it lists those."""
    outputs = function.outputs if wanted is None else jax.tree.structure([0] * sum(wanted))
    wanted = [True] * len(function.jaxpr.outvars) if wanted is None else wanted
    return Traced(function.constants, partial_eval.dce_jaxpr_consts(function.jaxpr, wanted, True)[0], outputs)


def needed_inputs(function: Traced, wanted: list[bool]) -> list[bool]:
    """Which leaves of its arguments some leaves of its result depend on."""
    return partial_eval.dce_jaxpr_consts(function.jaxpr, wanted)[2]


def trace(name: str, function: Callable[..., Any], *args: Any, plain: bool = True) -> Traced:
    """Trace a function on arguments of which only the shapes and types count.

    Inside `shard_map`, a `plain` result is for arrays with no device axes, as a deferred call sees them.
    """
    tracing = functools.partial(jax.make_jaxpr(function, return_shape=True), *args)
    try:
        if in_shard_map():
            closed, outputs = _unchecked(tracing) if plain else tracing()
        else:
            # Each operation would keep the caller's mesh, though it is to run on one device's share.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                closed, outputs = tracing()
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{name} must be written in JAX, since it is called on traced arrays. Use jax.numpy where it has "
            "NumPy or math, as in jnp.sin, and jnp.where where it has an if on a value."
        ) from error
    except Exception as error:
        shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", args)
        error.add_note(f"jplg was calling {name} on {shapes}.")
        raise
    return Traced(
        [jnp.asarray(value) for value in closed.consts], jaxpr_of(closed), jax.tree.structure(outputs)
    )


def with_static_data(cls: type, data: Any, count: int) -> Any:
    """An instance of a pytree's class with this static data, and None for each of its `count` children."""
    children = [jax.tree.structure(None)] * count
    return jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, (cls, data), children
    ).unflatten([])


def plain_types(tree: Tree) -> Tree:
    """The shapes and types of some arrays, without the device axes over which they vary in a `shard_map`."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


def _unchecked(function: Callable[[], Tree]) -> Tree:
    """Call a function with `shard_map`'s check of device axes turned off, so that what it traces has none."""
    found: list[Tree] = []
    axes = set(jax.sharding.get_abstract_mesh().manual_axes)
    inner = jax.shard_map(
        lambda: found.append(function()), in_specs=(), out_specs=None, axis_names=axes, check_vma=False
    )
    jax.eval_shape(inner)
    return found[0]
