"""Calling a user's policy and costs, and handing them the time and side data that they ask for."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jplg.core.checks import as_float, check_finite
from jplg.models.functions import release

_OFFERED = ("t", "data")


def asked_for(function: Any, given: int) -> list[str]:
    """Which of `t` and `data` a function needs by name, after `given` positional arguments."""
    try:
        signature = inspect.signature(release(function))
        bound = signature.bind_partial(*range(given)).arguments
    except (TypeError, ValueError):  # It has no signature, or one that the call itself will refuse.
        return []
    needed = [name for name, p in signature.parameters.items() if p.default is p.empty and name not in bound]
    return [name for name in needed if name in _OFFERED]


def call(name: str, function: Callable, *arguments: Any, t: Int[Array, ""], data: PyTree) -> Any:
    """Call a function, with `t` and `data` if it asks for them."""
    asked = asked_for(function, len(arguments))
    if "data" in asked and data is None:
        raise TypeError(f"{name} takes an argument named data, but no data= was given.")
    return function(*arguments, **{key: {"t": t, "data": data}[key] for key in asked})


def price(name: str, cost: Callable, *arguments: Any, t: Int[Array, ""], data: PyTree) -> Float[Array, ""]:
    """Call a cost, which must give one number."""
    value = jnp.asarray(call(name, cost, *arguments, t=t, data=data), arguments[0].dtype)
    if value.size != 1:
        raise ValueError(f"{name} returned shape {value.shape} for one step; it must return a scalar.")
    return value.reshape(())


def read_data(data: Any, steps: int) -> PyTree:
    """Side data as arrays with time first. A list is one array; a dict, a tuple or a module holds several."""

    def read(value: Any) -> Array:
        whole = jnp.issubdtype(jnp.result_type(getattr(value, "dtype", float)), jnp.integer)
        array = jnp.asarray(value) if whole else as_float("data", value)
        if array.ndim == 0 or len(array) < steps:
            raise ValueError(f"data must have a row for each of {steps} step(s), got shape {array.shape}.")
        check_finite("data", array)
        return array

    return jax.tree.map(read, data, is_leaf=lambda value: isinstance(value, list))


def rows_of(data: PyTree, t: Int[Array, "..."]) -> PyTree:
    """The rows of side data at these steps. Past its end, the last row holds."""
    return jax.tree.map(lambda a: jnp.take(a, t, axis=0, mode="clip"), data)
