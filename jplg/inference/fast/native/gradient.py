"""The log-likelihood under a trace, with first derivatives from the kernel.

The kernel gives each trajectory's scores along with its value, so a gradient takes one call. The scores then
serve forward and reverse mode alike, through a stand-in that is linear in the model's arrays. A failed
trajectory's scores are NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jplg._jax.deferred import Target, deferred
from jplg._jax.undefined import scaled
from jplg._native.slots import SCORED
from jplg.inference.fast.native import operands, verbs
from jplg.models.lds import is_plain

_FEW_SCORES = 2**26
"""Scores may take this many numbers, or four times the problem's. Beyond that the scan takes over."""


def log_likelihood(
    problem: tuple[Any, ...], usable: Callable[[Target], bool], otherwise: Callable[..., Array]
) -> Float[Array, "..."]:
    """The log-likelihood of `(model, data, start)`.

    Args:
        problem: Those three.
        usable: Whether a program for a target can call the kernel.
        otherwise: `otherwise(target, model, data, start)` is the same value without the kernel.
    """
    leaves, structure = jax.tree.flatten(problem)
    arguments = jax.eval_shape(_posed, problem)
    batch = operands.batch_of(arguments)
    total = jax.ShapeDtypeStruct(batch, problem[1].y.dtype)
    own_start = problem[2] is None and is_plain(problem[0]) and not problem[0].starts_stationary

    def value(target: Target, leaves: list[Array], shapes: verbs.Shapes) -> tuple[Array, operands.Arrays]:
        problem = jax.tree.unflatten(structure, leaves)
        if not usable(target) or target.derivatives:
            return otherwise(target, *problem), {
                k: jnp.zeros(batch + v, total.dtype) for k, v in shapes.items()
            }
        found = verbs.run("scores" if shapes else "log_likelihood", _posed(problem), shapes)
        return found["log_likelihood"], {name: found[name] for name in shapes}

    def with_scores(leaves: list[Array], shapes: verbs.Shapes) -> tuple[Array, operands.Arrays]:
        scores = {name: jax.ShapeDtypeStruct(batch + shape, total.dtype) for name, shape in shapes.items()}
        return deferred(functools.partial(value, shapes=shapes), (total, scores), leaves)

    def stand_in(target: Target, leaves: list[Array], scores: operands.Arrays) -> Array:
        """A function with the derivatives of the log-likelihood. Its value is never used."""
        if not target.derivatives:
            return jnp.zeros(batch, total.dtype)
        if not usable(target) or len(target.derivatives) > 1 or not scores:
            return otherwise(target, *jax.tree.unflatten(structure, leaves))
        arrays = operands.scored(*jax.tree.unflatten(structure, leaves))
        terms = (scaled(jnp.broadcast_to(arrays[name[3:]], a.shape), a) for name, a in scores.items())
        return functools.reduce(jnp.add, (term.sum((-3, -2, -1)) for term in terms))

    @jax.custom_jvp
    def call(leaves: list[Array]) -> Array:
        return with_scores(leaves, {})[0]

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (leaves,), (changes,) = primals, tangents
        moving = [not isinstance(change, SymbolicZero) for change in changes]
        shapes = _score_shapes(arguments, own_start, *jax.tree.unflatten(structure, moving))
        if math.prod(batch) * sum(map(math.prod, shapes.values())) > max(
            _FEW_SCORES, 4 * sum(a.size for a in leaves)
        ):
            shapes = {}
        found, scores = with_scores(leaves, shapes)

        def moved(changed: dict[int, Array]) -> Array:
            point = [changed.get(i, leaf) for i, leaf in enumerate(leaves)]
            return deferred(stand_in, total, point, lax.stop_gradient(scores))

        point, direction = ({i: a for i, a in enumerate(tree) if moving[i]} for tree in (leaves, changes))
        return found, jax.jvp(moved, (point,), (direction,))[1]

    call.defjvp(rule, symbolic_zeros=True)
    return call(leaves)


def _posed(problem: tuple[Any, ...]) -> operands.Arrays:
    model, data, start = problem
    return operands.posed(jnp, operands.of_model(model), data, start)


def _score_shapes(
    arguments: operands.Arrays, own_start: bool, model: Any, data: Any, start: Any
) -> verbs.Shapes:
    """One trajectory's scores, given the problem with a flag in place of each array that says if it moves.

    With `own_start`, the first state depends on the model's `initial_mean` and `initial_cov` alone.
    """

    def moves(tree: Any) -> bool:
        return any(jax.tree.leaves(tree))

    m, n = arguments["H"].shape[-2:]
    shapes = {name: array.shape[-3:] for name, array in arguments.items()} | {"initial_cov": (1, n, n)}
    if (root := arguments.get("noise_root")) is not None:
        steps = root.shape[-3]
        shapes |= {"Q": (steps, n, n), "R": (steps, m, m), "cross_cov": (steps, n, m)}
    plain = is_plain(model)
    if moves(None if start is None else (start._diffuse, start._information)) or (
        not plain and "directions" in shapes
    ):
        return {}

    def wanted(name: str) -> bool:
        if name in ("y", "u"):
            return moves(getattr(data, name))
        if name.startswith("initial") and not own_start:
            return moves(model if start is None else start)
        return moves(getattr(model, name.removesuffix("_variances")) if plain else model)

    return {f"by_{name}": shapes[name] for name in SCORED if name in shapes and wanted(name)}
