"""The runs of the filter that a structural fit needs, each on a chunk of series with a point for each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jplg._jax.compiling import quick_jit
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import full_precision
from jplg.core.optimize import to_host
from jplg.identify.structural import direct
from jplg.identify.structural.space import Space
from jplg.inference import engine
from jplg.inference.backends.choose import is_direct
from jplg.inference.data import Data
from jplg.learning.records import Chunk, Records
from jplg.models.regression import given_inputs

# With more derivatives of the models' entries than this, it pays to compile the chain rule.
_MOST_SLOPES = 2**15


class Passes(NamedTuple):
    """Functions of a chunk, its free numbers and their units."""

    score: Callable[..., Any]  # Each series' log-likelihood, and its gradient.
    inspect: Callable[..., Any]  # For each channel, the readings scored and the sum of squared residuals.
    last_state: Callable[..., Any]  # The means and the variances of the states at the end.


def passes(space: Space, records: Records) -> Passes:
    model = space.example()
    chosen = _compiled
    if len(records.devices) < 2 and is_direct(model, Data(records.y[0])):
        few = len(records) * space.size * (model.dim + records.channels) ** 2 <= _MOST_SLOPES
        chosen = Passes(direct.score if few else _compiled.score, _inspect, _last_state)
    return Passes(*(functools.partial(function, space) for function in chosen))


def _run(verb: str, space: Space, data: Chunk, free: AnyArray, unit: AnyArray, *options: bool) -> Any:
    return engine.run(verb, given_inputs(space.model(free, unit), data.u), data.data(), None, None, *options)


def _score(space: Space, data: Chunk, free: AnyArray, unit: AnyArray) -> tuple[AnyArray, AnyArray]:
    value, back = jax.vjp(lambda free: _run("log_likelihood", space, data, free, unit), free)
    return value, back(jnp.ones_like(value))[0]


def _inspect(space: Space, data: Chunk, free: AnyArray, unit: AnyArray) -> tuple[AnyArray, AnyArray]:
    residual = to_host(_run("filter", space, data, free, unit, False).standardized_residual)
    xp = namespace(residual)
    scored = ~xp.isnan(residual)
    return scored.sum(-2), (xp.where(scored, residual, 0) ** 2).sum(-2)


def _last_state(space: Space, data: Chunk, free: AnyArray, unit: AnyArray) -> tuple[AnyArray, AnyArray]:
    belief = to_host(_run("filter", space, data, free, unit, False).belief._whole())
    xp, arrays = namespace(belief), belief._arrays
    variance = (arrays["root"] ** 2).sum(-1)
    if "directions" in arrays:
        variance = xp.where(arrays["directions"].any(-1), np.inf, variance)
    return belief._mean, xp.broadcast_to(variance, belief._mean.shape)


_compiled = Passes(
    quick_jit(full_precision(_score), repeated=True),
    quick_jit(full_precision(_inspect)),
    quick_jit(full_precision(_last_state)),
)
