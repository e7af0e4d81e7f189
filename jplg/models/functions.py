"""Functions as parts of a model: their arrays are leaves, and the rest is static."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from jplg._jax.placing import can_change, frozen


class Held(eqx.Module):
    """A callable in a form that plain `jax.jit` and `jax.grad` accept as an argument."""

    arrays: Any
    rest: tuple[Any, ...] = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        return release(self)(*args)

    def __getattr__(self, name: str) -> Any:
        """The callable's own attributes, so that `model.Q.net` reads as `model.f.net` does."""
        if name.startswith("_") or name in ("arrays", "rest"):
            raise AttributeError(name)
        return getattr(release(self), name)

    def __repr__(self) -> str:
        return eqx.tree_pformat(release(self))


def hold(function: Any) -> Any:
    """The function as a pytree of arrays alone, which nobody can change."""
    leaves, structure = jax.tree.flatten(function)
    if any(map(can_change, leaves)):
        leaves = [frozen(leaf.copy()) if can_change(leaf) else leaf for leaf in leaves]
        function = jax.tree.unflatten(structure, leaves)
    if all(eqx.is_array(leaf) for leaf in leaves):
        return function
    rest = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return Held(eqx.filter(function, eqx.is_array), (structure, rest))


def release(function: Any) -> Any:
    """Undo `hold`."""
    if not isinstance(function, Held):
        return function
    structure, rest = function.rest
    arrays = structure.flatten_up_to(function.arrays)
    return structure.unflatten([a if b is None else b for a, b in zip(arrays, rest, strict=True)])


def check_signature(name: str, function: Any, *arguments: str) -> None:
    """Refuse what cannot be called with these positional arguments."""
    wanted = f"{name} must be a function {name}({', '.join(arguments)})"
    if not callable(function):
        raise TypeError(f"{wanted}, got {type(function).__name__}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions do not tell.
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        names = ", ".join(signature.parameters)
        hint = " u is None when there are no inputs." * ("u" in arguments)
        raise TypeError(f"{wanted}, got one that takes ({names}).{hint}") from None


class WithMoments(eqx.Module):
    """A function together with its exact moments, for `MomentMatching`.

    A class of your own needs no wrapper: give it a method `moments`.

    Args:
        function: `function(x, u)` in a model, or `function(x)` for `jplg.moments`.
        moments: `moments(mean, cov, u)`, or `moments(mean, cov)`, for one Gaussian `x`. It returns a
            `Moments`, or the tuple of E[function], Cov[function] and Cov[x, function].

    Example:
        >>> square = jplg.WithMoments(
        ...     lambda x: x**2, lambda m, P: (m**2 + P[0], 4 * m**2 * P + 2 * P**2, 2 * m * P)
        ... )
        >>> print(f"{jplg.moments(square, 1.0, 0.5, method=jplg.MomentMatching()).cov[0, 0]:.2f}")
        2.50
    """

    function: Callable[..., Any]
    moments: Callable[..., Any]

    def __init__(self, function: Callable, moments: Callable) -> None:
        for name, value in (("function", function), ("moments", moments)):
            if not callable(value):
                raise TypeError(f"{name} must be callable, got {type(value).__name__}.")
        self.function, self.moments = hold(function), hold(moments)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class NonAdditive(eqx.Module):
    """Marks `f` or `h` as taking its noise as a third argument: `function(x, u, noise)`.

    The noise is N(0, Q) for `f` and N(0, R) for `h`, and may have any dimension. Nothing more is added.

    Args:
        function: `function(x, u, noise)`, for one state `(n,)`, one input and one draw of the noise.

    Example:
        >>> grow = jplg.NonAdditive(lambda x, u, w: x * (1 + w))
        >>> model = jplg.Nonlinear(f=grow, Q=0.01, initial_mean=10, initial_cov=0)
        >>> print(f"{jplg.propagate(model, 1, method=jplg.Extended()).cov[1, 0, 0]:.2f}")
        1.00
    """

    function: Callable[..., Any]

    def __init__(self, function: Callable) -> None:
        check_signature("function", function, "x", "u", "noise")
        self.function = hold(function)

    def __call__(self, x: Any, u: Any, noise: Any) -> Any:
        return self.function(x, u, noise)
