"""The batch axes of a model: stacking models along them, and indexing them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import numpy as np

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import readable
from jplg.core.precision import public_builder
from jplg.core.printing import Printable
from jplg.core.pytrees import replaced
from jplg.models.markers import Diagonal, PerStep

M = TypeVar("M")

_ZERO_IF_ABSENT = ("B", "D", "state_offset", "observation_offset", "cross_cov", "_adjustment")


class Indexable(Printable):
    """A model whose batch axes are indexed as an array's are."""

    core_axes: ClassVar[dict[str, str]] = {}
    """For each field that may have batch axes, a letter for each of the axes after them."""

    @public_builder
    def __getitem__(self: M, index: Any) -> M:
        if not (shape := batch_shape(self)):
            raise TypeError(f"This {type(self).__name__} has no batch axes to index.")
        places = np.arange(np.prod(shape)).reshape(shape)
        places = namespace(index).asarray(places)[index]

        def pick(leaf: AnyArray, rank: int | None) -> AnyArray:
            if rank is None:
                return leaf
            own, xp = leaf.shape[leaf.ndim - rank :], namespace(leaf := _on_host(leaf), places)
            return xp.broadcast_to(leaf, shape + own).reshape(-1, *own)[places]

        found = to_jax(_mapped(pick, self))
        return found if np.ndim(places) else _marked(found, False)


@public_builder
def stack(models: Sequence[M]) -> M:
    """Join models, or beliefs, of one kind and size along a new first batch axis. `models[k]` gives one back.

    Args:
        models: Models with the same shapes, markers and functions, and for PLGs the same skyline. Where
            only some have an offset, a `B`, a `D` or a `cross_cov`, the others get zeros.

    Returns:
        One model, which the verbs run for the whole batch at once.

    Example:
        >>> noises = [jplg.LDS(A=0, H=0, Q=0, R=R, initial_mean=0, initial_cov=0) for R in (1, 100)]
        >>> print(jplg.log_likelihood(jplg.stack(noises), [9.0, -12.0]).argmax(), jplg.stack(noises)[1].R)
        1 [[100.]]
    """
    if isinstance(models, list | tuple) and models and hasattr(models[0], "_stacked"):
        return models[0]._stacked(models)  # type: ignore[attr-defined]
    if not (isinstance(models, list | tuple) and models and all(isinstance(a, Indexable) for a in models)):
        kinds = [type(a).__name__ for a in models] if isinstance(models, list | tuple) else type(models)
        raise TypeError(f"models must be a list of one or more models or beliefs; got {kinds}.")
    # The axes of a linear model of the user's own are known only through its LDS.
    given: list[Any] = [a if a.core_axes else a.to_lds() for a in models]  # type: ignore[attr-defined]
    shape = np.broadcast_shapes(*map(batch_shape, given))
    return to_jax(_joined([with_batch(model, shape) for model in given], "model"))


def _joined(nodes: list[Any], name: str) -> Any:
    present = [node for node in nodes if node is not None]
    if not present:
        return None
    if name in _ZERO_IF_ABSENT:
        zero = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), present[0])
        nodes = [zero if node is None else node for node in nodes]
    if all(map(eqx.is_array, nodes)):
        nodes = list(map(_on_host, nodes))
        xp = namespace(nodes)
        if name.endswith("_root"):  # A root may have any number of columns.
            columns = max(a.shape[-1] for a in nodes)
            nodes = [xp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, columns - a.shape[-1])]) for a in nodes]
        _require_equal(name, [f"shape {a.shape}" for a in nodes])
        return xp.stack(nodes)
    _require_equal(name, ["an array" if eqx.is_array(a) else f"a {type(a).__name__}" for a in nodes])
    for field in dataclasses.fields(nodes[0]) if isinstance(nodes[0], eqx.Module) else ():
        if field.metadata.get("static"):
            _require_equal(field.name if field.name != "rest" else name, [vars(a)[field.name] for a in nodes])
    children = [_children(node) for node in nodes]
    parts = [_joined([own[k][1] for own in children], key or name) for k, (key, _) in enumerate(children[0])]
    return jax.tree.unflatten(jax.tree.structure(nodes[0], lambda child: child is not nodes[0]), parts)


def _require_equal(name: str, values: list[Any]) -> None:
    for place, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"Models can be stacked only if they agree in {name.lstrip('_')}, but the first has "
                f"{values[0]} and model {place} has {value}."
                + " Give each the same skyline=, or fit them in one call with groups=."
                * (name == "skyline")
            )


def batch_shape(model: Any) -> tuple[int, ...]:
    """The batch axes of all the model's arrays, broadcast."""
    pairs = zip(jax.tree.leaves(model), core_ranks(model), strict=True)
    return np.broadcast_shapes(*(a.shape[: a.ndim - rank] for a, rank in pairs if rank is not None))


def with_batch(model: M, shape: tuple[int, ...]) -> M:
    """The model with these batch axes on every array, those inside its functions too."""

    def repeated(leaf: AnyArray, rank: int | None) -> AnyArray:
        leaf = _on_host(leaf)
        return namespace(leaf).broadcast_to(
            leaf, shape + leaf.shape[0 if rank is None else leaf.ndim - rank :]
        )

    return _mapped(repeated, _marked(model, True))


def core_ranks(node: Any, rank: int | None = None) -> list[int | None]:
    """For each leaf, the number of its axes that are not batch axes. None if it cannot have any."""
    if eqx.is_array(node):
        return [rank]
    if isinstance(node, PerStep | Diagonal):
        assert rank is not None
        return core_ranks(_children(node)[0][1], rank + (1 if isinstance(node, PerStep) else -1))
    if callable(node):
        return [None] * len(jax.tree.leaves(node))
    axes, noted = getattr(node, "core_axes", {}), iter(getattr(node, "_function_ranks", ()))
    children = [] if node is None else _children(node)
    found = (own for key, a in children for own in core_ranks(a, len(axes[key]) if key in axes else rank))
    return [next(noted, None) if own is None else own for own in found]


def _marked(model: Any, batched: bool) -> Any:
    """The model with or without a note of the axes of the arrays inside its functions."""
    if hasattr(model, "models"):
        return replaced(model, models=tuple(_marked(regime, batched) for regime in model.models))
    if not hasattr(model, "_function_ranks") or (batched and model._function_ranks):
        return model
    pairs = zip(jax.tree.leaves(model), core_ranks(model), strict=True)
    return replaced(model, _function_ranks=tuple(a.ndim for a, rank in pairs if batched and rank is None))


def has_batched_functions(model: Any) -> bool:
    """Whether arrays inside its functions have batch axes, as after `stack`."""
    if not any(getattr(part, "_function_ranks", ()) for part in getattr(model, "models", (model,))):
        return False
    leaves = zip(jax.tree.leaves(model), core_ranks(model), core_ranks(_marked(model, False)), strict=True)
    return any(plain is None and a.ndim != rank for a, rank, plain in leaves)


def _children(node: Any) -> list[tuple[str, Any]]:
    pairs = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return [(getattr(path[0], "name", ""), child) for path, child in pairs]


def _mapped(function: Callable[[AnyArray, int | None], AnyArray], model: M) -> M:
    leaves, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(structure, map(function, leaves, core_ranks(model)))


def _on_host(leaf: AnyArray) -> AnyArray:
    return np.asarray(leaf) if readable(leaf) else leaf
