"""The two halves of a step, one at a time, for linear models."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jplg.core import lanes
from jplg.core.checks import concrete
from jplg.core.gaussian import Noise, add_noise
from jplg.core.status import first
from jplg.inference.batching import run_batch
from jplg.inference.belief import Belief
from jplg.inference.blocks import Blocks
from jplg.inference.linear.forward import final_status, rows_of
from jplg.inference.linear.system import (
    STATE_AXES,
    SYSTEM_AXES,
    System,
    aligned,
    as_system,
    batch_of,
    belief_of,
    channels,
    coupled,
    first_state,
    model_status,
    rows_from,
    state_of,
    steps_given,
)
from jplg.inference.reporting import score
from jplg.inference.step import State, keep, observe
from jplg.models.state_space import LinearModel, StateSpace

_Inputs = tuple[System, State, Array, Array | None, Array | None]
"""The system at one step, the state, whether a reading has come this step, y and u."""


@jax.jit
def initial_belief(model: LinearModel) -> Belief:
    space = model.state_space()
    system = as_system(space)
    state = first_state(space, system)
    return belief_of(
        state, space, 0, False, batch_of({"the model": ((SYSTEM_AXES, STATE_AXES), (system, state))})
    )


def update(
    model: LinearModel, belief: Belief, y: Array, u: Array | None
) -> tuple[Belief, Float[Array, "..."]]:
    return _update_belief(_factored(model), belief, y, u)


@jax.jit
def _update_belief(
    space: StateSpace, belief: Belief, y: Array, u: Array | None
) -> tuple[Belief, Float[Array, "..."]]:
    inputs, batch = _pose(space, belief, y, u)
    run = functools.partial(_update, coupled=coupled(space))
    (state, log_likelihood), status = run_batch(run, inputs, batch, Blocks.sized(1, belief._mean.shape[-1]))
    observed = belief._observed | ~jnp.isnan(y).all(-1)
    return belief_of(state, space, belief.step, observed, batch), score(log_likelihood, status)


def predict(model: LinearModel, belief: Belief, u: Array | None) -> Belief:
    return _predict_belief(_factored(model), belief, u)


@jax.jit
def _predict_belief(space: StateSpace, belief: Belief, u: Array | None) -> Belief:
    inputs, batch = _pose(space, belief, None, u)
    run = functools.partial(_predict, m=channels(space))
    state, _ = run_batch(run, inputs, batch, Blocks.sized(1, belief._mean.shape[-1]))
    return belief_of(state, space, belief.step + 1, False, batch)


def _factored(model: LinearModel) -> StateSpace:
    """A known model is factored while tracing, and not at each call of a compiled control step."""
    with jax.ensure_compile_time_eval() if concrete(model) else contextlib.nullcontext():
        return _factor(model)


@jax.jit
def _factor(model: LinearModel) -> StateSpace:
    space = model.state_space()
    return dataclasses.replace(space, noise=space.noise.frozen())


def _pose(
    space: StateSpace, belief: Belief, y: Array | None, u: Array | None
) -> tuple[_Inputs, tuple[int, ...]]:
    system, state = as_system(space), state_of(belief, belief._mean.shape[-1])
    batch = batch_of(
        {"the model": (SYSTEM_AXES, system), "the belief": (0, belief.step), "y": (1, y), "u": (1, u)}
    )
    status = first(state.status, model_status(space, system))
    if (given := steps_given(space)) is not None:
        system, ran_out = rows_from(system, belief.step, 1, given)
        status = first(status, ran_out)
    inputs = (system, state._replace(status=status), belief._observed, y, u)
    return aligned((SYSTEM_AXES, STATE_AXES, 0, 1, 1), inputs, batch), batch


def _update(inputs: _Inputs, coupled: int) -> tuple[tuple[State, Array], Array]:
    system, state, observed, y, u = inputs
    assert y is not None
    system = jax.tree.map(lambda a: a[0], system)
    m, n, size = len(y), system.matrix.shape[1], len(state.x.mean)

    def spaced(rows: Array) -> Array:
        """Rows for (v, w) to rows for (v, x) or (v, x, w). Only a first reading shares w's noise."""
        top = lanes.pad(rows[:m], rows=(0, n))
        return top if size == n else lanes.join([top, jnp.where(observed, 0, rows[m:])], 0)

    def readings(rows: Array | None) -> Array | None:
        return (
            None if rows is None else jnp.concatenate([rows[:m], jnp.zeros((size, *rows.shape[1:]), y.dtype)])
        )

    matrix = lanes.join(
        [lanes.pad(system.matrix[:m], columns=(0, size - n)), lanes.eye(size, system.matrix)], 0
    )
    noise = Noise(*(lanes.transpose(spaced(lanes.transpose(spaced(part)))) for part in system.noise))
    joint = System(matrix, readings(system.drive), readings(system.offset), noise).apply(_padded(state), u)
    seen = ~jnp.isnan(y)
    after, result, _ = observe(joint, noise, y - joint.x.mean[:m], seen, coupled)
    after = after._replace(directions=None if after.directions is None else after.directions[:n])
    after = keep(seen.any(0), after, state)
    after = after._replace(status=final_status(after, result.log_likelihood))
    return (after, result.log_likelihood), after.status


def _predict(inputs: _Inputs, m: int) -> tuple[State, Array]:
    system, state, observed, _, u = inputs
    matrix, drive, offset, (root, slack) = jax.tree.map(lambda a: a[0], system)
    n, size = matrix.shape[1], len(state.x.mean)
    noise = Noise(root[m:, m:], slack[m:, m:])
    if size > n:
        # After a reading the belief holds w. Before one, w is still to be drawn, its part in v included.
        matrix = lanes.join([matrix, lanes.pad(lanes.eye(n, matrix), rows=(m, 0))], 1)
        noise = Noise(*(jnp.where(observed, 0, part) for part in noise))
    after = rows_of(System(matrix, drive, offset, noise).apply(_padded(state), u), slice(m, None))
    x = after.x
    if size > n:
        x = x._replace(root=lanes.join([x.root, jnp.where(observed, 0, root[m:, :m])], 1))
    after = after._replace(x=add_noise(x, noise))
    after = after._replace(status=final_status(after, jnp.zeros(())))
    return after, after.status


def _padded(state: State) -> State:
    """The process noise is never diffuse."""
    if state.directions is None:
        return state
    return state._replace(
        directions=lanes.pad(state.directions, rows=(0, len(state.x.mean) - len(state.directions)))
    )
