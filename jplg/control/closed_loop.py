"""Plant, filter and policy in one differentiable scan."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jplg._jax import loops
from jplg._jax.lanewise import call_in_lanes
from jplg._jax.tracing import pruned, trace
from jplg._jax.vanishing import change
from jplg.control.estimator import Approximate, Exact
from jplg.control.planner import MPC
from jplg.control.plant import LinearPlant, NonlinearPlant
from jplg.control.signals import act, asked_for, price, read_data, rows_of
from jplg.core import random
from jplg.core.checks import (
    ArrayInput,
    as_float,
    broadcast_batches,
    check_count,
    check_room,
    common_dtype,
    full_precision,
)
from jplg.core.matrices import require
from jplg.core.precision import Result, public, survives_rounding
from jplg.core.status import Status, first, flag, or_worst, plus_nan
from jplg.inference.arguments import approximation, check_key, check_model, in_precision, outline, read_shape
from jplg.inference.batch import Batched, Outcome, choose, nan_for, run, shared, widen
from jplg.inference.engine import is_linear
from jplg.inference.online import initial_belief
from jplg.inference.problem import Problem
from jplg.inference.scan import scan
from jplg.inference.schemes.base import not_finite
from jplg.methods.base import Method
from jplg.models import Model
from jplg.models.functions import NonAdditive
from jplg.models.markers import values
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel
from jplg.models.switching import Switching

FEED_THROUGH = (
    "In a closed loop the action is chosen from the reading, so the reading cannot depend on it. "
    "Delay the input by a step, through the state."
)

_SHORT, _FEW_NUMBERS = 256, 2**24
"""Up to this many steps and numbers, a loop runs in one stretch, and so its gradient recomputes nothing."""


class Rollout(Result):
    """Runs of a closed loop. From the step at which a run fails, its series are NaN.

    Attributes:
        states: `(..., steps, n)`, the plant's states as `sample` reports them.
        observations: `(..., steps, m)`, its readings, with NaN for those that were lost.
        inputs: `(..., steps, l)`, the actions.
        mean: `(..., steps, n)`, the belief's mean when each action was chosen.
        cov: `(..., steps, n, n)`, its covariance, if that was kept.
        cost: The cost of each run, summed over its steps; `inf` if it failed. None if no cost was given.
        policy_state: The state of a stateful policy after the last step.
        status: 0, or the code of `Status` that says why the run failed.
    """

    states: Float[Array, "*batch T n"]
    observations: Float[Array, "*batch T m"]
    inputs: Float[Array, "*batch T l"]
    mean: Float[Array, "*batch T z"]
    cost: Float[Array, "*batch"] | None
    policy_state: PyTree
    status: Int[Array, "*batch"]
    cov: Float[Array, "*batch T d d"] | None = None

    @property
    def _survives_rounding(self) -> bool:
        return all(map(survives_rounding, (self.states, self.observations, self.inputs)))


class _State(NamedTuple):
    """The plant's state, the filter's and the policy's."""

    x: Any
    belief: Any
    memory: PyTree
    status: Any


class _Row(NamedTuple):
    """What a step is given. The first fields are laws; `act` and `price` are the user's functions, traced."""

    plant: PyTree
    model: PyTree
    act: Any
    price: Any
    data: PyTree
    t: Any = None
    draws: PyTree = None
    lost: Any = None
    keys: Any = None


@public
def closed_loop(
    plant: Model,
    policy: Callable,
    key: PRNGKeyArray,
    steps: int,
    *,
    model: Model | None = None,
    method: Method | None = None,
    cost: Callable | None = None,
    policy_state: PyTree = None,
    shape: int | tuple[int, ...] = (),
    data: PyTree = None,
    dropout: ArrayInput | None = None,
    covariances: bool | None = None,
) -> Rollout:
    """Run a plant under a policy that sees it only through a filter.

    At each step the plant is read, the belief is updated, the policy acts, and plant and belief advance.
    The draws are fixed by the key, so the result is differentiable in the policy, the model and the plant.
    Of a long run, a gradient holds the state at about `2 sqrt(steps)` steps, and recomputes the others.

    A policy or a cost with an argument named `t` is given the step, and one named `data` that step's row of
    `data`. A cost with an argument named `belief` is given the belief on which the policy acted. A policy
    with one named `key` is given a random key, which differs between steps and between runs.

    Args:
        plant: An `LDS`, a `PLG` or a `Nonlinear`, without feed-through: `h` is called with `u=None`.
        policy: `policy(belief) -> u` for one run, such as `lqr(...).policy`; or what `mpc` returns.
        key: A random key.
        steps: The number of steps.
        model: The filter's model, of any kind, with the plant's channels and inputs. By default, the plant.
        method: The filter's method.
        cost: `cost(state, y, u) -> scalar` for one step of one run. It is summed as the loop goes, so that
            under `jit` a long run that returns only `.cost` stores no series.
        policy_state: The first state of a stateful `policy(belief, state) -> (u, state)`: any pytree.
        shape: How many independent runs. It broadcasts with the batch axes of the plant and the model.
        data: References or other side data: an array, or a dict or tuple of them, with a row for each step.
        dropout: The chance that a reading is lost: a number, `(m,)` or `(..., steps, m)`. Booleans give a
            schedule. The filter misses a lost reading, but the cost still gets it.
        covariances: Whether to keep the belief's covariances. By default, unless they exceed 2²⁴ numbers.

    Returns:
        A `Rollout`.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> runs = jplg.closed_loop(cart, jplg.lqr(cart, 1, 2).policy, jax.random.key(0), 20, shape=100)
        >>> runs.inputs.shape
        (100, 20, 1)
    """
    steps = check_count("steps", steps)
    check_key(key)
    plant, model = read_loop(plant, policy, model, cost, steps)
    check_room("steps and shape", steps * math.prod(read_shape(shape)) * (plant.dim + model.dim + 8))
    data = read_data(data, steps)
    if isinstance(policy, MPC) and policy.data is None:
        policy = dataclasses.replace(policy, data=data)
    dropout = None if dropout is None else _read_dropout(dropout, steps, check_model(plant).channels)
    loop = plant, policy, key, steps, model, method, cost, read_memory(policy_state)
    return _run(*loop, read_shape(shape), data, dropout, covariances)


def read_loop(plant: Any, policy: Any, model: Any, cost: Any, steps: int | None) -> tuple[Any, Any]:
    """Check that the parts of a loop fit together, and return the plant and the model in one precision."""
    if not callable(policy):
        raise TypeError(
            f"policy must be a function of the belief, such as lqr(...).policy; got {type(policy)}."
        )
    if cost is not None and not callable(cost):
        raise TypeError(f"cost must be a function cost(state, y, u); got {type(cost)}.")
    model = plant if model is None else model
    ours, theirs = _check_part("plant", plant, steps), _check_part("model", model, steps)
    for what, wanted, found in zip(("channels", "inputs"), ours, theirs, strict=True):
        if None not in (wanted, found) and wanted != found:
            raise ValueError(f"model has {found} {what}; it must have the plant's {wanted}.")
    dtype = common_dtype(*jax.tree.leaves((plant, model)))
    if isinstance(plant, LinearModel) and outline(plant).diffuse is not None:
        raise ValueError("plant has a Diffuse() start, which cannot be drawn; only the filter's model may.")
    return in_precision(plant, dtype), in_precision(model, dtype)


def _check_part(name: str, part: Any, steps: int | None) -> tuple[int | None, int | None]:
    try:
        sizes = check_model(part)
    except (TypeError, ValueError) as error:
        error.add_note(f"This is about the loop's {name}.")
        raise
    if isinstance(part, Switching) and name == "model":
        for regime in part.models:
            _check_part(name, regime, steps)
        return sizes.channels, sizes.inputs
    if isinstance(part, Nonlinear):
        _check_sensor(name, part)
        given = part.steps
    else:
        space = outline(part)
        if space.D is not None:
            raise ValueError(f"{name} has feed-through, D. {FEED_THROUGH}")
        if space.B is None:
            raise ValueError(f"{name} has no inputs; a closed loop needs an LDS with B, or a PLG with L.")
        given = space.steps
    if given is not None and (steps is None or given < steps):
        raise ValueError(f"{name} has PerStep arrays, so steps must be at most their {given}; got {steps}.")
    return sizes.channels, sizes.inputs


def _check_sensor(name: str, part: Nonlinear) -> None:
    if part.h is None:
        raise TypeError(f"{name} must have h and R to give readings, but it was built without them.")
    sizes = [part.dim, values(part.R).shape[-1]] if isinstance(part.h, NonAdditive) else [part.dim]
    x, *noise = (jax.ShapeDtypeStruct((size,), part.initial_mean.dtype) for size in sizes)
    try:
        jax.eval_shape(lambda *arguments: part.h(*arguments), x, None, *noise)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{name}.h failed with u=None; does it have feed-through? {FEED_THROUGH}") from error


def read_memory(policy_state: PyTree) -> PyTree:
    """A policy's state as arrays whose types will not change in a scan."""
    arrays = jax.tree.map(jnp.asarray, policy_state)
    return jax.tree.map(lambda a: a.astype(a.dtype) if getattr(a, "weak_type", False) else a, arrays)


def _read_dropout(dropout: ArrayInput, steps: int, channels: int | None) -> Float[Array, "... T m"]:
    chance = as_float("dropout", dropout)
    if chance.ndim == 1 and len(chance) == steps != channels:
        chance = chance[:, None]
    chance = jnp.atleast_2d(chance)
    if chance.shape[-2] not in (1, steps) or chance.shape[-1] not in (1, channels or chance.shape[-1]):
        m = channels or "m"
        raise ValueError(
            f"dropout must be a number, or have shape ({m},) or (..., {steps}, {m}); got {chance.shape}."
        )
    require((chance >= 0) & (chance <= 1), "dropout must hold probabilities, from 0 to 1.")
    return chance


@eqx.filter_jit
@full_precision
def _run(
    plant: Any,
    policy: Callable,
    key: ArrayInput,
    steps: int,
    model: Any,
    method: Any,
    cost: Callable | None,
    memory: PyTree,
    shape: tuple[int, ...],
    data: PyTree,
    dropout: Array | None,
    covariances: bool | None,
) -> Rollout:
    prior: Any
    key = random.typed(key)
    method, prior = approximation(model, method), initial_belief(model, method=method)
    plant_status, dtype = initial_belief(plant).status, common_dtype(*jax.tree.leaves(plant))
    shapes = {"shape": shape, "plant": plant_status.shape, "model": prior.status.shape}
    batch = broadcast_batches(shapes | {"dropout": () if dropout is None else dropout.shape[:-2]})
    if memory is None and isinstance(policy, MPC):
        memory = policy.initial_state(dtype)
    inputs, first_row = check_model(plant).inputs or check_model(model).inputs, rows_of(data, jnp.int32(0))
    if inputs is None:
        one = jax.tree.map(lambda a: a[(0,) * prior.status.ndim], prior)
        decide = functools.partial(act, policy, inputs=None)
        inputs = jax.eval_shape(decide, one, memory, t=jnp.int32(0), data=first_row, key=key)[0].shape[-1]
    system: Any = (
        NonlinearPlant(plant, key, batch, steps, inputs)
        if isinstance(plant, Nonlinear)
        else LinearPlant(plant.state_space(), key, batch)
    )
    blank = jnp.zeros((steps, system.channels), dtype), jnp.zeros((1, inputs), dtype)
    estimator = (Exact if is_linear(model, method) else Approximate)(model, method, prior, *blank)
    size = math.prod(batch) * prior.cov.shape[-1] ** 2
    keeps_cov = steps * size <= _FEW_NUMBERS if covariances is None else covariances
    failure = Batched(first(plant_status, estimator.start.status.array), 0)
    start = _State(
        Batched(system.start, 1), estimator.start, jax.tree.map(lambda a: Batched(a, a.ndim), memory), failure
    )
    laws = _Row(system.laws, estimator.laws, None, None, jax.tree.map(lambda a: Batched(a, a.ndim), data))
    draws = "key" in asked_for(policy, 1 + (memory is not None))
    laws = _with_functions(laws, start, system, estimator, policy, cost, inputs, key if draws else None)
    length = steps if steps <= _SHORT and steps * size <= _FEW_NUMBERS else math.isqrt(steps - 1) + 1
    step = functools.partial(_step, system, estimator, keeps_cov)

    def in_lanes(problem: Problem) -> Outcome:
        rows: Any = problem.series
        start = problem.start._replace(belief=estimator.first(rows.model, problem.start.belief))
        found = scan(step, widen(start, problem), rows, problem.lengths)
        series = jax.vmap(lambda status, row: choose(status == 0, row, jax.tree.map(lambda _: jnp.nan, row)))(
            found.statuses, found.outputs
        )
        return (found.state, found.log_likelihood, series), found.state.status

    def stretch(carry: tuple[_State, Array], begin: Array) -> tuple[tuple[_State, Array], PyTree]:
        """Some steps. Their random numbers are drawn together, outside the loop over them."""
        times = jnp.minimum(begin + jnp.arange(length, dtype=jnp.int32), steps - 1)
        rows = jax.tree.map(lambda a: Batched(_at(a, times), a.core), laws)._replace(
            t=Batched(times, 1),
            draws=system.draws(times),
            keys=Batched(_policy_keys(key, batch, times), 2) if draws else None,
            lost=None
            if dropout is None
            else Batched(_lost(key, dropout.astype(dtype), (*batch, system.channels), times), 2),
        )
        state = jax.tree.map(lambda a: Batched(a, a.ndim - len(batch)), carry[0])
        problem = Problem(rows, state, Batched(steps - begin, 0) if steps % length else None)
        (state, spent, series), _ = run(in_lanes, problem, batch, estimator.cost._replace(steps=length))
        return (state, carry[1] + spent), series

    carry = jax.tree.map(lambda a: a.broadcast(batch), start), jnp.zeros(batch, dtype)
    if length == steps:
        (end, total), series = stretch(carry, jnp.int32(0))
    else:
        begins = jnp.arange(0, steps, length, dtype=jnp.int32)
        (end, total), series = loops.scan(jax.checkpoint(stretch), carry, begins)
        series = jax.tree.map(functools.partial(_joined, len(batch), steps), series)
    status = first(end.status, flag(~jnp.isfinite(total), Status.NOT_FINITE))
    nan = nan_for(status, (start, laws, system.sources), estimator.order)
    *series, cov = jax.tree.map(lambda a: plus_nan(a, change(nan)), series)
    spent = None if cost is None else or_worst(total, nan, jnp.inf)
    return Rollout(*series, cost=spent, policy_state=end.memory, status=status, cov=cov)  # type: ignore[misc]


def _step(system: Any, estimator: Any, keeps_cov: bool, now: _State, row: _Row) -> tuple[_State, Any, PyTree]:
    """The plant is read, the belief is updated, the policy acts, and plant and belief advance."""
    y, reading = system.read(row.plant, row.draws, now.x)
    seen = y if row.lost is None else jnp.where(row.lost, jnp.nan, y)
    belief, more = estimator.update(row.model, now.belief, seen)
    offered = (belief, more, row.t), row.data
    u, memory = call_in_lanes(row.act, 1, *offered, now.memory, row.keys)
    x, moving = system.move(row.plant, row.draws, now.x, u)
    shown, after = system.shown(row.plant, row.draws, now.x, x), estimator.predict(row.model, belief, u)
    spent = None if row.price is None else call_in_lanes(row.price, 1, *offered, shown, y, u)
    status = first(now.status, reading, belief.status, not_finite(u), moving, after.status)
    mean, cov = estimator.moments(row.model, belief)
    state = _State(x, after, choose(status == 0, memory, now.memory), status)
    return widen((state, spent, (shown, seen, u, mean, cov if keeps_cov else None)), now)


def _with_functions(
    laws: _Row,
    start: _State,
    system: Any,
    estimator: Any,
    policy: Callable,
    cost: Any,
    inputs: int,
    key: PRNGKeyArray | None,
) -> _Row:
    """With the policy and the cost traced for one run, so that the arrays in them are laws too."""

    def one(tree: PyTree, time: int = 0) -> PyTree:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.array.shape[len(a.batch) + time :], a.array.dtype), tree
        )

    def in_one_lane(function: Callable, *arguments: PyTree) -> PyTree:
        found = jax.eval_shape(function, *jax.tree.map(lambda a: a.update(shape=(*a.shape, 1)), arguments))
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), found)

    def decide(belief: Any, data: PyTree, memory: PyTree, bits: Array | None) -> tuple[Array, PyTree]:
        own = (
            None
            if key is None or bits is None
            else jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))
        )
        return act(policy, estimator.belief(*belief), memory, inputs, t=belief[-1], data=data, key=own)

    def spend(belief: Any, data: PyTree, *row: Array) -> Array:
        return price("cost", cost, *row, belief=estimator.belief(*belief), t=belief[-1], data=data)

    x = one(start.x)
    y, u = (x.update(shape=(size,)) for size in (system.channels, inputs))
    belief = (
        *in_one_lane(estimator.update, one(laws.model, 1), one(start.belief), y),
        jax.ShapeDtypeStruct((), jnp.int32),
    )
    given = belief, one(laws.data, 1), one(start.memory), jax.tree.map(jax.random.key_data, key)
    laws = laws._replace(act=shared(pruned(trace("policy", decide, *given))))
    if cost is None:
        return laws
    shown = x.update(shape=(system.shown_size,))
    return laws._replace(price=shared(pruned(trace("cost", spend, belief, one(laws.data, 1), shown, y, u))))


def _at(series: Batched, times: Int[Array, " T"]) -> Array:
    varies = series.array.shape[-series.core] > 1
    return jnp.take(series.array, times, -series.core, mode="clip") if varies else series.array


def _lost(key: Array, dropout: Array, shape: tuple[int, ...], times: Int[Array, " T"]) -> Array:
    def uniform(t: Array) -> Array:
        return random.uniform(jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), t), shape, dropout.dtype)

    return jax.vmap(uniform, out_axes=-2)(times) < _at(Batched(dropout, 2), times)


def _policy_keys(key: PRNGKeyArray, batch: tuple[int, ...], times: Int[Array, " T"]) -> Array:
    def at(t: Array) -> Array:
        return jax.random.key_data(
            jax.random.split(jax.random.fold_in(jax.random.fold_in(key, 2**31 - 2), t), batch)
        )

    return jax.vmap(at, out_axes=-2)(times)


def _joined(time: int, steps: int, stretches: Array) -> Array:
    series = jnp.moveaxis(stretches, 0, time)
    series = series.reshape(*series.shape[:time], -1, *series.shape[time + 2 :])
    return lax.slice_in_dim(series, 0, steps, axis=time)
