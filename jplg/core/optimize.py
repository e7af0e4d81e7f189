"""The loop over the steps of `lbfgs`, for a batch of problems: in NumPy, or in JAX when it is traced.

Arrays have a row for each problem. In NumPy a problem that has finished leaves the batch, and costs no more.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float, Int, PyTree
from tqdm import tqdm

from jplg._jax.compiling import quick_jit
from jplg.core import lbfgs
from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import concrete, full_precision
from jplg.core.lbfgs import Descent, Limits, Point

T = TypeVar("T")


class Minimum(eqx.Module):
    """What `minimize` found.

    Attributes:
        params: The best point, with the structure of the start.
        value: The objective there; `inf` if it failed at the start.
        converged: Whether the objective stopped falling at a stationary point.
        steps: The number of steps taken.
        history: The objective at the start and after each step. When traced it has
            `max_steps + 1` entries, of which those after `steps` repeat the last.
    """

    params: PyTree
    value: Float[AnyArray, "*batch"]
    converged: Bool[AnyArray, "*batch"]
    steps: Int[AnyArray, "*batch"]
    history: Float[AnyArray, "*batch entries"]


class Minima(NamedTuple):
    """For each problem, the best point. A `history` repeats its last value after `steps`."""

    position: Float[AnyArray, "K P"]
    value: Float[AnyArray, " K"]
    converged: Bool[AnyArray, " K"]
    steps: Int[AnyArray, " K"]
    history: Float[AnyArray, "K entries"]


Evaluate = Callable[[AnyArray], tuple[AnyArray, AnyArray]]
"""From the positions of some problems to their values and gradients."""

Rows = Int[np.ndarray, " rows"]


class Proposer(NamedTuple):
    """Another optimiser: its steps for some of the problems, and every problem's first memory."""

    steps: Callable[[Rows], lbfgs.Proposer]
    memory: PyTree


def descend(
    objective: Callable[[Rows], Evaluate],
    positions: Float[AnyArray, "K P"],
    limits: Limits,
    capacity: int,
    watch: Callable[[Rows, Descent], Any] | None = None,
    proposer: Proposer | None = None,
) -> Minima:
    """Minimise from each row of `positions`.

    Args:
        objective: Gives the function that evaluates these problems. It is asked again when some finish.
        positions: The starts.
        limits: When to stop. `steps` and `tolerance` may have an entry for each problem.
        capacity: The most steps that a history holds.
        watch: Sees the running problems after each evaluation, and may return a mask of those to abandon.
            A traced loop does without it.
        proposer: What steps in the place of L-BFGS.
    """
    active = np.arange(len(positions))
    evaluate, propose = objective(active), proposer and proposer.steps(active)
    state = lbfgs.begin(positions, proposer and proposer.memory, limits.dense)
    tried = Point(positions, *evaluate(positions))
    # Only an evaluation shows whether the objective closes over traced values.
    if not concrete(tried, limits):
        return _descend_traced(evaluate, propose, to_jax(state), limits, capacity)
    history = np.full((len(active), capacity + 1), np.inf, positions.dtype)
    found = Minima._make([*map(np.copy, (*state.best[:2], state.converged, state.steps)), history])
    advance = lbfgs.stepper(state, limits, propose)
    with np.errstate(all="ignore"):  # A failed trial shows as NaN, which the steps test for.
        while True:
            state = advance(tried)
            history[active, state.steps] = state.current.value
            abandoned = None if watch is None else watch(active, state)
            if np.count_nonzero(done := state.done if abandoned is None else state.done | abandoned):
                put(found[:4], active, (*state.best[:2], state.converged, state.steps))
                if not len(kept := np.flatnonzero(~done)):
                    entries = np.minimum(np.arange(capacity + 1), found.steps[:, None])
                    return found._replace(history=np.take_along_axis(history, entries, 1))
                active, state = take((active, state), kept)
                limits = jax.tree.map(
                    lambda limit, kept=kept: limit[kept] if np.ndim(limit) else limit, limits
                )
                evaluate = objective(active)
                advance = lbfgs.stepper(state, limits, proposer and proposer.steps(active))
            tried = _tried(evaluate, state)


def _tried(evaluate: Evaluate, state: Descent) -> Point:
    position = lbfgs.trial(state)
    return Point(position, *evaluate(position))


def _descend_traced(
    evaluate: Evaluate, propose: Any, state: Descent, limits: Limits, capacity: int
) -> Minima:
    def turn(carry: tuple[Descent, AnyArray]) -> tuple[Descent, AnyArray]:
        state, history = carry
        new = lbfgs.advance(state, _tried(evaluate, state), limits, propose)
        later = np.arange(capacity + 1, dtype=np.int32)[None] >= new.steps[:, None]
        return lbfgs.select(state.done, carry, (new, jnp.where(later, new.current.value[:, None], history)))

    history = jnp.full((len(state.done), capacity + 1), np.inf, state.ceiling.dtype)
    state, history = jax.lax.while_loop(lambda carry: ~carry[0].done.all(), turn, (state, history))
    return Minima(*state.best[:2], state.converged, state.steps, history)


def once(step: Callable[[Rows, Any], T], state: Any) -> T:
    """Apply `step(rows, their state)` to the rows that are not `done`."""
    everyone = np.arange(len(state.done))
    if concrete(state) and state.done.any():
        rows, whole = np.flatnonzero(~state.done), jax.tree.map(np.array, state)
        if not len(rows):
            return state
        if concrete(after := step(rows, take(state, rows))):
            return put(whole, rows, after)
    return lbfgs.select(state.done, state, step(everyone, state))


def iterate(step: Callable[[Rows, Any], T], state: Any) -> T:
    """Repeat until all are: in Python, which can draw a bar and be interrupted, unless traced."""
    while concrete(state) and not state.done.all():
        state = once(step, state)
    return (
        state
        if concrete(state)
        else jax.lax.while_loop(lambda a: ~a.done.all(), functools.partial(once, step), state)
    )


def take(tree: T, rows: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def put(tree: T, rows: Any, parts: PyTree) -> T:
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(parts), strict=True):
        whole[rows] = part
    return tree


class Flat(eqx.Module):
    """A pytree as a list of its arrays, which `jit` takes in far less time."""

    arrays: list[Any]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: PyTree):
        leaves, self.structure = jax.tree.flatten(tree)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)

    def restored(self) -> PyTree:
        leaves = (b if a is None else a for a, b in zip(self.arrays, self.others, strict=True))
        return self.structure.unflatten(leaves)


@functools.partial(quick_jit, repeated=True)
def on_rows(function: Callable[..., PyTree], width: int, shared: Flat, own: Flat, *more: PyTree) -> PyTree:
    """`function(*shared, *own, *more)` for each row of the last two, `width` rows at a time."""

    def one(row: tuple[PyTree, ...]) -> PyTree:
        return function(*shared.restored(), *row)

    rows = (*own.restored(), *more)
    if (count := len(jax.tree.leaves(rows)[0])) == 1:
        return take(one(take(rows, 0)), None)
    return (
        jax.vmap(one)(rows)
        if count <= width
        else jax.lax.map(one, rows, batch_size=width if width > 1 else None)
    )


# One problem's part in a descent. `loss` takes a pytree of this `layout`, which a position holds flat.


def value_and_gradient(
    loss: Callable[..., Any], layout: Any, position: AnyArray
) -> tuple[AnyArray, AnyArray]:
    return jax.value_and_grad(lambda flat: jnp.asarray(loss(unravel(layout, flat)), flat.dtype))(position)


def first_memory(optimizer: Any, layout: Any, position: AnyArray) -> list[AnyArray]:
    """The optimiser's state as plain arrays, which NumPy can hold."""
    return _plain(optimizer.init(unravel(layout, position)))


def next_step(
    loss: Callable[..., Any], optimizer: Any, layout: Any, point: Point, memory: list[AnyArray]
) -> tuple[AnyArray, list[AnyArray]]:
    def value_of(params: PyTree, **extra: Any) -> AnyArray:
        return jnp.asarray(loss(params, **extra), point.value.dtype)

    params, gradient = (unravel(layout, vector) for vector in (point.position, point.gradient))
    first, structure = jax.tree.flatten(optimizer.init(params))
    leaves = (
        jax.random.wrap_key_data(a) if _is_key(like) else a for a, like in zip(memory, first, strict=True)
    )
    updates, state = optax_update(
        optimizer, value_of, params, point.value, gradient, jax.tree.unflatten(structure, leaves)
    )
    return ravel(updates).astype(point.position.dtype), _plain(state)


def optax_update(
    optimizer: Any, loss: Callable[..., Any], params: PyTree, value: AnyArray, gradient: PyTree, state: Any
) -> tuple[PyTree, Any]:
    """A step, with every extra argument that one of optax's optimisers asks for."""
    extra = {"value": value, "grad": gradient, "value_fn": loss, "obj_fn": loss}
    extra["grad_fn"] = lambda params, _: jax.grad(loss)(params)
    update = optax.with_extra_args_support(optimizer).update
    if inspect.getfullargspec(update).varkw is None:
        extra = {name: extra[name] for name in extra.keys() & inspect.signature(update).parameters}
    return update(gradient, state, params, **extra)


def _plain(state: Any) -> list[AnyArray]:
    # Without weak types, the state after a step has the same type, and compiles no second time.
    leaves = (jax.random.key_data(a) if _is_key(a) else a for a in jax.tree.leaves(state))
    return [jnp.asarray(a, jnp.result_type(a)) for a in leaves]


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@functools.lru_cache(maxsize=8)  # The same object again spares a compilation.
def _on_plain_params(optimizer: Any) -> optax.GradientTransformation:
    """`optax.lookahead` takes fast and slow parameters. This steps the fast ones, and remembers the slow."""

    def init(params: PyTree) -> tuple[Any, PyTree]:
        return optimizer.init(optax.LookaheadParams.init_synced(params)), params

    def update(gradient: PyTree, state: tuple[Any, PyTree], params: PyTree) -> tuple[PyTree, Any]:
        updates, inner = optimizer.update(gradient, state[0], optax.LookaheadParams(params, state[1]))
        return updates.fast, (inner, optax.apply_updates(state[1], updates.slow))

    return optax.GradientTransformation(init, update)


@full_precision
def minimize(
    objective: Callable[..., Any],
    params: PyTree,
    *args: Any,
    max_steps: int = 1000,
    tolerance: float = 1e-7,
    progress: bool = True,
    label: str = "minimize",
) -> Minimum:
    """Minimise `objective(params, *args)`, under `jit` and `vmap` too.

    A point where the value or the gradient is not finite is rejected, and a shorter step is tried.

    Args:
        objective: A scalar function. It compiles once for given shapes, provided that the same function
            object comes again and that the data arrive through `args`.
        params: The start, a pytree. Its floating-point arrays move and its other leaves stay.
        *args: Further arguments of `objective`, any pytrees.
        max_steps: The most steps to take.
        tolerance: Stop when ten steps change the objective by less than this, or than its rounding error.
        progress: Whether a run of more than a few seconds shows a bar. A traced run never does.
        label: The bar's caption.
    """
    read_options(None, max_steps, tolerance)
    moving, fixed = eqx.partition(params, eqx.is_inexact_array)
    if not any(leaf.size for leaf in jax.tree.leaves(moving)):
        raise ValueError("There is nothing to optimise: the parameters hold no floating-point array.")
    layout, start = layout_of(moving), ravel(to_host(moving))[None]
    evaluate = evaluator(objective, params, *args)
    with progress_bar(max_steps, label, progress) as bar:
        found = descend(
            lambda _: evaluate,
            start,
            Limits(np.int32(max_steps), np.float32(tolerance), np.float32(0)),
            int(max_steps),
            lambda _, state: bar.update(int(state.steps[0]) - bar.n) and None,
        )
    position, value, converged, steps, history = take(found, 0)
    best, *others = to_jax((unravel(layout, position), value, converged, steps, trimmed(history, steps)))
    return Minimum(eqx.combine(best, fixed), *others)


def evaluator(objective: Callable[..., Any], params: PyTree, *args: Any) -> Evaluate:
    """The values and gradients that `minimize` compiles, for rows of flat parameters."""
    shared = to_jax(Flat((objective, params, args)))
    return lambda positions: to_host(on_rows(_evaluate, 1, shared, Flat(()), positions))


def _evaluate(objective: Callable[..., Any], params: PyTree, args: Any, position: AnyArray) -> Any:
    moving, fixed = eqx.partition(params, eqx.is_inexact_array)
    return value_and_gradient(
        lambda own: objective(eqx.combine(own, fixed), *args), layout_of(moving), position
    )


def progress_bar(total: int, label: str, shown: bool) -> tqdm:
    """A bar that appears only once a run has lasted a few seconds."""
    return tqdm(total=total, desc=label, disable=not shown, delay=5, leave=False)


def trimmed(history: AnyArray, steps: AnyArray) -> AnyArray:
    """A history without its padding, if the number of steps is known."""
    return np.asarray(history)[: int(steps) + 1] if concrete(history, steps) else history


def read_options(optimizer: Any, max_steps: Any, tolerance: Any) -> optax.GradientTransformation | None:
    """Refuse settings that no run could use. Gives the optimiser in optax's plain form."""
    if not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ValueError(f"max_steps must be an integer, zero or more; got {max_steps!r}.")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative; got {tolerance!r}.")
    if optimizer is None:
        return None
    if isinstance(optimizer, optax.GradientTransformation):
        looks_ahead = getattr(optimizer.init, "__module__", "").endswith("lookahead")
        return _on_plain_params(optimizer) if looks_ahead else optimizer
    if isinstance(optimizer, type) or not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(1e-2); got {optimizer!r}.")
    extra = isinstance(optimizer, optax.MultiSteps)
    kind = optax.GradientTransformationExtraArgs if extra else optax.GradientTransformation
    return kind(optimizer.init, optimizer.update)


def to_host(tree: PyTree) -> PyTree:
    """The same tree with NumPy arrays, on which arithmetic compiles nothing; unless any is traced."""
    if not concrete(tree):
        return tree
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def layout_of(tree: PyTree) -> Any:
    """What `unravel` needs to undo `ravel`."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves)


def ravel(tree: PyTree) -> AnyArray:
    """All the entries in one vector. Unlike `ravel_pytree`, it leaves NumPy arrays in NumPy."""
    vector = namespace(tree).concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
    return vector.astype(jax.dtypes.canonicalize_dtype(vector.dtype))


def unravel(layout: Any, vector: AnyArray) -> PyTree:
    structure, kinds = layout
    parts = namespace(vector).split(vector, np.cumsum([math.prod(shape) for shape, _ in kinds])[:-1])
    return structure.unflatten(
        [part.reshape(shape).astype(dtype) for part, (shape, dtype) in zip(parts, kinds, strict=True)]
    )
