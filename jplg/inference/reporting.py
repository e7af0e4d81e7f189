"""What the linear and the nonlinear verbs do alike to turn a scan's outputs into a result."""

import dataclasses
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jplg.core.status import Status, first, flag
from jplg.inference.belief import Belief, ParticleBelief
from jplg.inference.data import Data
from jplg.inference.results import Filtered, Forecast, Smoothed

Result = TypeVar("Result", Filtered, Smoothed)


def score(total: Float[Array, "..."], status: Int[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(status == 0, total, -jnp.inf)


def blame_data(status: Int[Array, "..."], y: Float[Array, "... T m"]) -> Int[Array, "..."]:
    """An infinite reading shows first as an overflow."""
    return jnp.where(jnp.isinf(y).any((-2, -1)), jnp.int32(Status.INVALID_DATA), status)


def steps_after(data: Data, start: Belief | ParticleBelief | None) -> int | Int[Array, "..."]:
    """How many steps a filter has taken when it reaches the end of the data."""
    return (data.y.shape[-2] if data.lengths is None else data.lengths) + (0 if start is None else start.step)


def keeping(result: Result, covariances: bool) -> Result:
    """The result, without its covariances unless they are wanted. The compiler then skips them."""
    dropped = {field.name: None for field in dataclasses.fields(result) if field.name.endswith("_cov")}
    return result if covariances else dataclasses.replace(result, **dropped)  # type: ignore[arg-type]


def forecast_from(result: Filtered, data: Data, steps: int) -> Forecast:
    """Pick the forecast from a filter's predictions for `steps` rows beyond the data."""
    assert result._observation_cov is not None
    if data.lengths is None:
        mean, cov = result.observation_mean[..., -steps:, :], result._observation_cov[..., -steps:, :, :]
    else:
        rows = (np.arange(len(data.lengths))[:, None], data.lengths[:, None] + np.arange(steps))
        mean, cov = result.observation_mean[..., *rows, :], result.observation_cov[..., *rows, :, :]
    status = first(result.status, flag(jnp.isinf(cov).any((-3, -2, -1)), Status.UNRESOLVED))
    return Forecast(mean, cov, status, data.lengths)
