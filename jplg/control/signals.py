"""Calling a user's policy and costs, and handing them the time and side data that they ask for."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jplg.core.checks import as_float, check_finite, common_dtype
from jplg.models.functions import release

_OFFERED = ("t", "data", "belief", "setpoint", "key")


def asked_for(function: Any, given: int) -> list[str]:
    """Which of `_OFFERED` a function needs by name, after `given` positional arguments."""
    return [name for name in _needed(function, given) if name in _OFFERED]


def _needed(function: Any, given: int) -> list[str]:
    try:
        signature = inspect.signature(release(function))
        bound = signature.bind_partial(*range(given)).arguments
    except (TypeError, ValueError):  # It has no signature, or one that the call itself will refuse.
        return []
    named = (p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is p.empty and p.name not in bound]


def call(name: str, function: Callable, *arguments: Any, **offered: Any) -> Any:
    """Call a function, with those of the offered values that it asks for."""
    asked = {key: offered.get(key) for key in asked_for(function, len(arguments))}
    for key, value in asked.items():
        if value is None:
            reason = f"no {key}= was given" if key in offered else "there is none here"
            raise TypeError(f"{name} takes an argument named {key}, but {reason}.")
    if unknown := [key for key in _needed(function, len(arguments)) if key not in _OFFERED]:
        raise TypeError(
            f"{name} takes an argument named {unknown[0]}, which is not given. After its first "
            f"{len(arguments)}, it may ask by name for {', '.join(offered)}."
            + " For a state of its own, pass policy_state=."
            * (name == "policy" and len(arguments) == 1)
        )
    return function(*arguments, **asked)


def price(name: str, cost: Callable, *arguments: Any, **offered: Any) -> Float[Array, ""]:
    """Call a cost, which must give one number."""
    value = jnp.asarray(call(name, cost, *arguments, **offered), arguments[0].dtype)
    if value.size != 1:
        raise ValueError(f"{name} returned shape {value.shape} for one step; it must return a scalar.")
    return value.reshape(())


def act(
    policy: Callable, belief: Any, memory: PyTree, inputs: int | None, **offered: Any
) -> tuple[Array, PyTree]:
    """Call a policy, stateful or not, on one belief."""
    result = call("policy", policy, belief, *[memory] * (memory is not None), **offered)
    result = (result, None) if memory is None else result
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"policy has a policy_state, so it must return (u, state); got {type(result)}.")
    u = jnp.atleast_1d(jnp.asarray(result[0], common_dtype(*jax.tree.leaves(belief))))
    if u.ndim != 1 or inputs not in (None, len(u)):
        raise ValueError(
            f"policy returned shape {u.shape} for one belief; it must return ({inputs or 'l'},). "
            "For a batch of policies, use jax.vmap."
        )
    return u, result[1]


def read_data(data: Any, steps: int) -> PyTree:
    """Side data as arrays with time first. A list is one array; a dict, a tuple or a module holds several."""

    def read(value: Any) -> Array:
        whole = getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u")
        array = jnp.asarray(value) if whole else as_float("data", value)
        if array.ndim == 0 or len(array) < steps:
            raise ValueError(f"data must have a row for each of {steps} step(s), got shape {array.shape}.")
        check_finite("data", array)
        return array

    return jax.tree.map(read, data, is_leaf=lambda value: isinstance(value, list))


def read_setpoint(setpoint: Any, strict: bool = True) -> PyTree:
    """A set-point as arrays. A list is one array; a dict, a tuple or a module holds several."""
    arrays = jax.tree.map(lambda a: as_float("setpoint", a), setpoint, is_leaf=lambda a: isinstance(a, list))
    for array in jax.tree.leaves(arrays) if strict else ():
        check_finite("setpoint", array)
    return arrays


def rows_of(data: PyTree, t: Int[Array, "..."]) -> PyTree:
    """The rows of side data at these steps. Past its end, the last row holds."""
    return jax.tree.map(lambda a: jnp.take(a, t, axis=0, mode="clip"), data)
