"""Sines and cosines that vectorise on a CPU, where XLA calls the C library once for each float64."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jplg._jax.fusion import stored

Values = Float[Array, "..."]

_HALF_PI = (
    float.fromhex("0x1.921fb544p+0"),
    float.fromhex("0x1.0b4611a6p-34"),
    float.fromhex("0x1.3198a2e037073p-69"),
)
"""π / 2 in parts, the first two so short that their products with a count of quarter turns are exact."""

_LARGEST = 2.0**20
_PIECE = 512

_sine = Primitive("shifted_sine")


def sine(x: Values, quarters: int = 0) -> Values:
    """sin(x + quarters π / 2), to within two units in the last place."""
    return _sine.bind(x, quarters=quarters % 4)


def _by_library(x: Values, *, quarters: int) -> Values:
    value = (lax.cos if quarters % 2 else lax.sin)(x)
    return -value if quarters >= 2 else value


def _by_series(x: Values, *, quarters: int) -> Values:
    turns = jnp.round(x * (2 / math.pi))
    for part in _HALF_PI:
        x = x - turns * part

    def series(powers: range) -> Any:
        return functools.reduce(
            lambda total, k: total * (x * x) + (-1) ** (k // 2) / math.factorial(k), powers, 0.0
        )

    # Within an eighth of a turn, the terms left out are below rounding.
    quadrant = turns + quarters - 4 * jnp.floor((turns + quarters) / 4)
    even = (quadrant == 0) | (quadrant == 2)
    value = jnp.where(even, x + x * (x * x) * series(range(17, 1, -2)), series(range(16, -1, -2)))
    return stored(jnp.where(quadrant >= 2, -value, value))


def _on_cpu(x: Values, *, quarters: int) -> Values:
    if x.dtype != jnp.float64:
        return _by_library(x, quarters=quarters)
    series, library = (functools.partial(route, quarters=quarters) for route in (_by_series, _by_library))
    # XLA would share a longer piece between threads, which take longer to wake than it does to compute.
    piece = math.gcd(x.size, _PIECE)
    pieces = x.reshape(-1, piece) if piece >= _PIECE // 8 else x.reshape(1, -1)
    return lax.cond(
        jnp.vdot(x, x) < _LARGEST**2, functools.partial(lax.map, series), library, pieces
    ).reshape(x.shape)


_sine.def_impl(_by_library)
_sine.def_abstract_eval(lambda x, *, quarters: x)
mlir.register_lowering(_sine, mlir.lower_fun(_by_library, multiple_results=False))
mlir.register_lowering(_sine, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.defjvp(_sine, lambda tangent, x, *, quarters: tangent * sine(x, quarters + 1))
batching.defvectorized(_sine)
