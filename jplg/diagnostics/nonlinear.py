"""A nonlinear model's account of a record: predictions some steps ahead, and a run without noise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg.core.checks import broadcast_batches, full_precision, shaped
from jplg.core.status import Status, first, flag
from jplg.inference import engine, passes
from jplg.inference.belief import select_beliefs
from jplg.inference.data import Data
from jplg.inference.schemes.laws import sensor_geometry_of
from jplg.methods.traced import prepared
from jplg.models.functions import NonAdditive
from jplg.models.markers import values, with_time
from jplg.models.nonlinear import Nonlinear

_STAGES, _TRIES = 8, 6
"""The start is fitted to the first rows, then to twice as many, and so on. A long run has many minima."""


@functools.partial(jax.jit, static_argnames="steps")
@full_precision
def ahead(model: Any, data: Data, steps: int, method: Any) -> tuple[Array, Array, Array]:
    """The mean and covariance of each reading given those `steps` or more before it, and the status."""
    length, channels = data.y.shape[-2:]
    batch = jax.eval_shape(lambda: engine.run("log_likelihood", model, data, None, method)).shape
    blank = jnp.full((steps, channels), jnp.nan, data.y.dtype)

    def rows(array: Any, t: Array, count: int) -> Any:
        return None if array is None else lax.dynamic_slice_in_dim(array, t, count, -2)

    def step(carry: Any, t: Array) -> tuple[Any, Any]:
        belief, opening, status = carry
        found = engine.run("filter", model, Data(blank, rows(data.u, t, steps)), belief, method, True)
        moments = found.observation_mean, found.observation_cov
        after = engine.run(
            "filter", model, Data(rows(data.y, t, 1), rows(data.u, t, 1)), belief, method, False
        )
        own = True if data.lengths is None else t + steps <= data.lengths
        opening = select_beliefs(t == 0, moments, opening)
        carry = after.belief, opening, first(status, jnp.where(own, found.status, 0))
        return carry, (moments[0][..., -1, :], moments[1][..., -1, :, :])

    belief = engine.initial_belief(model, method).broadcast(batch)
    freedom = channels - len(sensor_geometry_of(model).rotations)
    opening = tuple(jnp.zeros((*batch, steps, *core), blank.dtype) for core in ([channels], [freedom] * 2))
    start = (belief, opening, belief.status if data.status is None else first(belief.status, data.status))
    (_, opening, status), later = lax.scan(step, start, jnp.arange(length - steps + 1))
    mean, cov = (
        jnp.concatenate([a, jnp.moveaxis(b[1:], 0, len(batch))], len(batch))
        for a, b in zip(opening, later, strict=True)
    )
    return mean, cov, passes.blame_data(status, data.y)


def near(model: Any, y: Float[Array, "... m"], mean: Float[Array, "... m"]) -> Float[Array, "... m"]:
    """The readings, with angles on the turn of their predictions, and quaternions of their sign."""
    y, mean = (jnp.moveaxis(a, -1, 0) for a in jnp.broadcast_arrays(y, mean))
    sensors = sensor_geometry_of(model)
    return jnp.moveaxis(sensors.same_sign(sensors.nearest(y, mean), mean), 0, -1)


@jax.jit
@full_precision
def free_run(model: Nonlinear, data: Data) -> tuple[Array, Array]:
    """The readings of the noiseless run from the start that best fits each record, and the status."""
    if model.h is None:
        raise TypeError("model must have h and R to give readings, but it was built without them.")
    length = data.y.shape[-2]
    if model.steps not in (None, length):
        raise ValueError(f"The model's PerStep arrays must have {length} steps; got {model.steps}.")
    dt = jnp.zeros(1, data.y.dtype) if model.dt is None else with_time(model.dt, 0)
    dt = jnp.broadcast_to(dt, (*dt.shape[:-1], length))
    u = jnp.zeros((length, 0), dt.dtype) if data.u is None else data.u
    broadcast_batches(
        {"the model's start": model.initial_mean.shape[:-1], "dt": dt.shape[:-1], "y": data.y.shape[:-2]}
    )
    one = jnp.vectorize(functools.partial(_best_run, model), signature="(n),(t),(t,l),(t,m)->(t,m)")
    mean = one(model.initial_mean, dt, u, data.y)
    own = jnp.arange(length) < (length if data.lengths is None else data.lengths[:, None])
    status = flag((own & ~jnp.isfinite(mean).all(-1)).any(-1), Status.NOT_FINITE)
    return mean, passes.blame_data(status if data.status is None else first(data.status, status), data.y)


def _best_run(model: Nonlinear, start: Array, dt: Array, u: Array, y: Array) -> Array:
    geometry, sensors = model.geometry, model.sensor_geometry
    h, f = prepared(model.h), prepared(model.f) if model.dt is None else None
    spread, seen = jnp.nanstd(y, 0), ~jnp.isnan(y)

    def quiet(name: str, function: Any, cov: Any, x: Array, u: Array, size: int) -> Array:
        noise = [jnp.zeros(values(cov).shape[-1], x.dtype)] if isinstance(function, NonAdditive) else []
        return shaped(name, function(x, u if len(u) else None, *noise), (size,), x.dtype)

    def run(x: Array) -> Array:
        def step(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            after = quiet("f", model.flow(row[0]) if f is None else f, model.Q, x, row[1], model.dim)
            return geometry.wrap(after), sensors.wrap(quiet("h", h, model.R, x, row[1], y.shape[1]))

        return lax.scan(step, geometry.wrap(x), (dt, u))[1]

    def improve(carry: Any, rows: Array) -> tuple[Any, None]:
        (x, damping), counted = carry, seen & (jnp.arange(len(y)) < rows)[:, None]

        def errors(step: Array) -> tuple[Array, Array]:
            mean = run(geometry.plus(x, step))
            error = mean - near(model, jnp.nan_to_num(y), mean)
            return (jnp.where(counted, error / jnp.where(spread > 0, spread, 1), 0).ravel(),) * 2

        design, error = jax.jacfwd(errors, has_aux=True)(jnp.zeros(model.freedom, x.dtype))
        normal = design.T @ design
        diagonal = lax.stop_gradient(jnp.diagonal(normal))
        step = -jnp.linalg.solve(
            normal + jnp.diag(jnp.where(diagonal > 0, damping * diagonal, 1)), design.T @ error
        )
        # A step that changes the misfit by rounding alone is taken, so that derivatives converge too.
        better = (errors(step)[0] ** 2).sum() <= (error**2).sum() * (1 + jnp.finfo(x.dtype).eps ** 0.75)
        damping = jnp.clip(damping * jnp.where(better, 0.1, 10), jnp.finfo(x.dtype).eps ** 0.5, 1e3)
        return (jnp.where(better, geometry.plus(x, step), x), damping), None

    rows = [max(len(y) >> stage, 2 * model.dim) for stage in [*reversed(range(_STAGES)), 0]]
    return run(
        lax.scan(improve, (start, jnp.asarray(1e-2, start.dtype)), jnp.repeat(jnp.array(rows), _TRIES))[0][0]
    )
