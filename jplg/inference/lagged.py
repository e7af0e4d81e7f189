"""Online steps on a belief that remembers its last few states, so that readings may come late.

A Gaussian belief has a `History`, on which `schemes/lags.py` works.
Particles take their earlier states with them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jplg._jax.tracing import varying_alike
from jplg.core.checks import full_precision
from jplg.core.status import nan_like
from jplg.inference import engine, passes
from jplg.inference.batch import Batched, Outcome, batch_of, nan_for, run, widen
from jplg.inference.belief import Belief, select_beliefs
from jplg.inference.data import Data
from jplg.inference.history import History
from jplg.inference.problem import Series
from jplg.inference.scan import once
from jplg.inference.schemes import lags
from jplg.inference.schemes.conditional import pick
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.weighted_beliefs import ParticleBelief


@jax.jit
@full_precision
def update(
    model: Any, belief: Any, y: Array, u: Array | None, age: Int[Array, "..."] | None, method: Any
) -> tuple[Any, Float[Array, "..."]]:
    """Condition on readings of the state `age` steps ago, which the belief remembers, or of the present."""
    if isinstance(belief, ParticleBelief):
        found, score = engine.online("update", model, belief.past(0 if age is None else age), y, u, method)
        belief = belief.broadcast(found.status.shape)
        particles = nan_like(belief.particles, found.status, found.particles)
        return dataclasses.replace(
            belief, particles=particles, log_weights=found.log_weights, status=found.status
        ), score
    is_late = jnp.array(False) if age is None else (age > 0) & ~jnp.isnan(y).all(-1)
    present, on_time = dataclasses.replace(belief, _history=None), jnp.where(is_late[..., None], jnp.nan, y)
    found, score = engine.online("update", model, present, on_time, u, method)
    found = dataclasses.replace(found, _history=belief.broadcast(found.status.shape)._history)
    if age is None:
        return found, score

    def with_late() -> tuple[Belief, Array]:
        late = _late(model, belief, jnp.where(is_late[..., None], y, jnp.nan), u, age, method)
        return varying_alike(select_beliefs(jnp.broadcast_to(is_late, score.shape), late, (found, score)))

    return lax.cond(is_late.any(), with_late, lambda: varying_alike((found, score), y, age))


def _late(
    model: Any, belief: Any, y: Array, u: Array | None, age: Array, method: Any
) -> tuple[Belief, Array]:
    (scheme, model), past = engine.scheme_of(model, method), belief._history
    which = jnp.arange(1, belief.lag + 1, dtype=jnp.int32) == age[..., None]
    more = past.batched(), Batched(age, 0), Batched(~(which & past.observed).any(-1), 0)
    then = dataclasses.replace(belief, step=belief.step - age)
    (state, links, score, report), nan = _once(lags.late_update, scheme, model, then, y, u, more, True)
    read = which & ~jnp.isnan(y).all(-1, keepdims=True)
    past = belief.broadcast(state.status.shape)._history
    past = past._replace(links=links, observed=past.observed | read)
    found = engine.belief_of(scheme, model, state, belief.step, _observed(belief), report)
    arrays = passes.with_nan(
        {"belief": dataclasses.replace(found, _history=past), "log_likelihood": score}, nan
    )
    return arrays["belief"], arrays["log_likelihood"]


@jax.jit
@full_precision
def predict(model: Any, belief: Any, y: Array, u: Array | None, method: Any) -> Any:
    """Advance, and forget the oldest state. `y` is all NaN."""
    scheme, posed = engine.scheme_of(model, method)

    def advanced(half: Callable[..., Any], *more: Batched) -> tuple[Any, ...]:
        (state, *others), nan = _once(half, scheme, posed, belief, y, u, more, False)
        found = engine.belief_of(scheme, posed, state, belief.step + 1, False)
        return passes.with_nan({"belief": found}, nan)["belief"], *others

    if isinstance(belief, ParticleBelief):
        assert belief._earlier is not None
        earlier = jnp.concatenate([belief.particles[..., None, :, :], belief._earlier[..., :-1, :, :]], -3)
        found, earlier = advanced(_resample, Batched(earlier.mT, 3))
        return dataclasses.replace(found, _earlier=earlier.mT)
    anchor, observed = Batched(belief._history.anchors[..., 0, :], 1), _observed(belief)
    if isinstance(scheme, Kalman):
        newest = advanced(lags.linear_link, anchor, Batched(observed, 0))[1:]
        found = engine.online("predict", model, dataclasses.replace(belief, _history=None), y, u, method)
    else:
        found, *newest = advanced(lags.advance, anchor)  # type: ignore[assignment]
    time = found.status.ndim

    def in_front(new: Array, old: Array) -> Array:
        new = jnp.expand_dims(jnp.broadcast_to(new, old.shape[:time] + old.shape[time + 1 :]), time)
        return jnp.concatenate([new, lax.slice_in_dim(old, 0, -1, axis=time)], time)

    past = belief.broadcast(found.status.shape)._history
    return dataclasses.replace(
        found, _history=jax.tree.map(in_front, History._make([*newest, observed]), past)
    )


def _resample(scheme: Any, cloud: Any, now: Series, earlier: Array) -> tuple[Any, Array]:
    after, ancestors = scheme.advance(cloud, now.laws)
    return after, jax.vmap(pick, (0, None))(widen(earlier, after), ancestors)


def _observed(belief: Belief) -> Array:
    return jnp.array(False) if belief._observed is None else belief._observed


def _once(
    half: Callable[..., Any],
    scheme: Any,
    model: Any,
    belief: Any,
    y: Array,
    u: Array | None,
    more: tuple,
    senses: bool,
) -> tuple[tuple[Any, ...], Float[Array, "..."]]:
    """What `half(scheme, state, now, *more)` gives in lanes, the state first; and NaN where it failed."""
    data = Data(y[..., None, :], None if u is None else u[..., None, :])
    problem, _, cost = scheme.pose(model, data, belief, senses=senses, advances=not senses)

    def step(state: Any, row: tuple) -> tuple[Any, list[Any]]:
        state, *others = half(scheme, state, *row)
        return state, others

    def one_row(inputs: Any) -> Outcome:
        start, series, more = inputs
        state, others = once(step, widen(start, inputs), (jax.tree.map(lambda a: a[0], series), *more))
        return (state, *others), state.status

    inputs = problem.start, problem.series, more
    batch = batch_of({"the belief": (problem.start, more), "the step": problem.series})
    (state, *others), status = run(one_row, inputs, batch, cost)
    status = passes.blame_data(status, data.y)
    return (state._replace(status=status), *others), nan_for(status, inputs, scheme.exact_order)
