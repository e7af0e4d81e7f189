"""Online steps on a belief that remembers its last few states, so that readings may come late.

A Gaussian belief has a `History`, to which `schemes/lags.py` adds each step.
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
from jplg.core.status import first, nan_like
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
from jplg.methods.options import plan_of


def remembering(belief: Any, lag: int, channels: int) -> Any:
    """The same belief, which from now on remembers so many earlier steps."""
    if isinstance(belief, ParticleBelief):
        return belief.remembering(lag)
    return dataclasses.replace(belief, _history=History.of(belief, lag, channels))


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
    if age is None:
        return _on_time(model, belief, y, u, method)
    is_late = (age > 0) & ~jnp.isnan(y).all(-1)
    found, score = _on_time(model, belief, jnp.where(is_late[..., None], jnp.nan, y), u, method)

    def with_late() -> tuple[Belief, Array]:
        late = _late(model, found, jnp.where(is_late[..., None], y, jnp.nan), u, age, method)
        return varying_alike(select_beliefs(jnp.broadcast_to(is_late, score.shape), late, (found, score)))

    return lax.cond(is_late.any(), with_late, lambda: varying_alike((found, score), y, age))


def _on_time(model: Any, belief: Any, y: Array, u: Array | None, method: Any) -> tuple[Belief, Array]:
    scheme, posed = engine.scheme_of(model, method)
    more = Batched(belief._history.anchor, 1), Batched(~_observed(belief), 0), None
    (state, readings, report, score), nan = _once(
        lags.sense, scheme, posed, belief, y, u, more, advances=False
    )
    if isinstance(scheme, Kalman):
        present = dataclasses.replace(belief, _history=None)
        found, score = engine.online("update", model, present, y, u, method)
    else:
        found, score = _spoilt(engine.belief_of(scheme, posed, state, belief.step, False, report), score, nan)
    past = belief.broadcast(found.status.shape)._history
    return dataclasses.replace(found, _history=past.with_readings(readings)), score


def _late(
    model: Any, belief: Any, y: Array, u: Array | None, age: Array, method: Any
) -> tuple[Belief, Array]:
    (scheme, model), past, observed = engine.scheme_of(model, method), belief._history, _observed(belief)
    pair, step, linear = past.with_copy(age), past.step(age), isinstance(scheme, Kalman)
    # A linear model needs the earlier state only for a gate.
    earlier = None if linear and plan_of(method).gate is None else pair.last.state(pair.status)
    more = Batched(step.anchor, 1), Batched(step.observed == 0, 0), earlier
    then = dataclasses.replace(belief, step=belief.step - age)
    (sensed, readings, report, score), _ = _once(lags.sense, scheme, model, then, y, u, more, advances=False)
    if linear:  # Which readings a diffuse start leaves unscored goes by their order, so the steps run again.
        after = past.again(age, readings)
        status, score = first(sensed.status, after.status), after.log_likelihood
    else:
        after = past.given(pair.last, readings)
        status = first(pair.status, sensed.status, after.status)
    more = Batched(past.anchor, 1), Batched(observed, 0), after.last.state(status)
    (state,), nan = _once(lags.present, scheme, model, belief, y, None, more, senses=False, advances=False)
    found = engine.belief_of(scheme, model, state, belief.step, observed, report)
    past = past.with_earlier_readings(age, readings, ~jnp.isnan(y).all(-1))
    return _spoilt(dataclasses.replace(found, _history=past), score, nan)


def _observed(belief: Belief) -> Array:
    return jnp.array(False) if belief._observed is None else belief._observed


def _spoilt(belief: Belief, score: Array, nan: Array) -> tuple[Belief, Array]:
    found = passes.with_nan({"belief": belief, "log_likelihood": score}, nan)
    return found["belief"], found["log_likelihood"]


@jax.jit
@full_precision
def predict(model: Any, belief: Any, y: Array, u: Array | None, method: Any) -> Any:
    """Advance, and forget the oldest state. `y` is all NaN."""
    scheme, posed = engine.scheme_of(model, method)

    def advanced(half: Callable[..., Any], *more: Batched) -> tuple[Any, ...]:
        (state, *others), nan = _once(half, scheme, posed, belief, y, u, more, senses=False)
        found = engine.belief_of(scheme, posed, state, belief.step + 1, False)
        return passes.with_nan({"belief": found}, nan)["belief"], *others

    if isinstance(belief, ParticleBelief):
        assert belief._earlier is not None
        earlier = jnp.concatenate([belief.particles[..., None, :, :], belief._earlier[..., :-1, :, :]], -3)
        found, earlier = advanced(_resample, Batched(earlier.mT, 3))
        return dataclasses.replace(found, _earlier=earlier.mT)
    found, transition, anchor = advanced(lags.advance, Batched(belief._history.anchor, 1))
    if isinstance(scheme, Kalman):
        found = engine.online("predict", model, dataclasses.replace(belief, _history=None), y, u, method)
    past = belief.broadcast(found.status.shape)._history
    return dataclasses.replace(found, _history=past.advanced(transition, _observed(belief), anchor))


def _resample(scheme: Any, cloud: Any, now: Series, earlier: Array) -> tuple[Any, Array]:
    after, ancestors = scheme.advance(cloud, now.laws)
    return after, jax.vmap(pick, (0, None))(widen(earlier, after), ancestors)


def _once(
    half: Callable[..., Any],
    scheme: Any,
    model: Any,
    belief: Any,
    y: Array,
    u: Array | None,
    more: tuple,
    **halves: bool,
) -> tuple[tuple[Any, ...], Float[Array, "..."]]:
    """What `half(scheme, state, now, *more)` gives in lanes, the state first; and NaN where it failed."""
    data = Data(y[..., None, :], None if u is None else u[..., None, :])
    problem, _, cost = scheme.pose(model, data, belief, **halves)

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
    status = passes.blame_data(status, problem.series.y.array)
    return (state._replace(status=status), *others), nan_for(status, inputs, scheme.exact_order)
