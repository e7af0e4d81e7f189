"""A linear model as one affine map from the state to the readings and the next state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jplg.core import diffuse, lanes
from jplg.core.checks import broadcast_batches
from jplg.core.factored import Factored
from jplg.core.gaussian import Gaussian, Noise, transform
from jplg.core.lanes import Vector
from jplg.core.status import Status, first, flag
from jplg.inference.batching import align
from jplg.inference.belief import Belief
from jplg.inference.blocks import Blocks
from jplg.inference.data import Data
from jplg.inference.step import State
from jplg.models.markers import PerStep, values, with_time
from jplg.models.state_space import StateSpace

_SMALLEST_PIVOT = 0.03
"""The first state's root takes the derivatives along pivots above this fraction of their row. Under a vague
prior the slack would lose them to rounding; along a small pivot the root would."""


class System(NamedTuple):
    """(y[t], x[t+1]) = matrix x[t] + drive u[t] + offset + noise.

    Outside a step each array has a time axis, of length one if it does not vary, before its own axes.
    """

    matrix: Float[Array, "..."]
    drive: Float[Array, "..."] | None
    offset: Float[Array, "..."] | None
    noise: Noise

    def apply(self, state: State, u: Vector | None) -> State:
        """At one step and in lanes: the readings and the next state, before their noise is added."""
        joint = transform(self.matrix, state.x)
        directions = None if state.directions is None else diffuse.carry(self.matrix, state.directions)
        return state._replace(x=joint._replace(mean=self.shift(joint.mean, u)), directions=directions)

    def shift(self, mean: Vector, u: Vector | None) -> Vector:
        if self.drive is not None and u is not None:
            mean = mean + lanes.matvec(self.drive, u)
        return mean if self.offset is None else mean + self.offset


SYSTEM_AXES = System(3, 3, 2, Noise(3, 3))  # type: ignore[arg-type]
STATE_AXES = State(Gaussian(1, 2, 2), 2, 1, 0)  # type: ignore[arg-type]


class Problem(NamedTuple):
    """All that a verb scans: batch axes first until `run_batch` puts them in lanes.

    Attributes:
        seen: Which readings there are, if the batch agrees. Otherwise it is read from `y`.
        lengths: The number of rows that are the trajectory's own, if not all.
    """

    system: System
    start: State
    y: Float[Array, "..."]
    u: Float[Array, "..."] | None
    seen: Bool[Array, "..."] | None
    lengths: Int[Array, "..."] | None


PROBLEM_AXES = Problem(SYSTEM_AXES, STATE_AXES, 2, 2, 2, 0)  # type: ignore[arg-type]


def channels(space: StateSpace) -> int:
    return values(space.H).shape[-2]


def coupled(space: StateSpace) -> int:
    """How many readings have noise that may be correlated with a later row's: see `condition`."""
    return channels(space) - (not space.correlated)


def steps_given(space: StateSpace) -> int | None:
    """The length of the model's `PerStep` arrays."""
    arrays = {2: (space.A, space.H, space.B, space.D), 1: (space.state_offset, space.observation_offset)}
    counts = [
        a.array.shape[-core - 1] for core, group in arrays.items() for a in group if isinstance(a, PerStep)
    ]
    return space.noise.root.shape[-3] if space.noise_varies else next(iter(counts), None)


def as_system(space: StateSpace) -> System:
    m, n = values(space.H).shape[-2:]

    def stack(top: Any, bottom: Any, core: int) -> Array | None:
        if top is None and bottom is None:
            return None
        given = [with_time(a, core) for a in (top, bottom) if a is not None]
        lead = np.broadcast_shapes(*(a.shape[:-core] for a in given))
        tail = given[0].shape[given[0].ndim - core + 1 :]
        blocks = [
            jnp.broadcast_to(
                np.zeros((), given[0].dtype) if a is None else with_time(a, core), (*lead, rows, *tail)
            )
            for a, rows in ((top, m), (bottom, n))
        ]
        return jnp.concatenate(blocks, -core)

    noise = space.noise.frozen()
    parts: Any = (a if space.noise_varies else with_time(a, 2) for a in (noise.root, noise.slack))
    matrix = stack(space.H, space.A, 2)
    assert matrix is not None
    return System(
        matrix,
        stack(space.D, space.B, 2),
        stack(space.observation_offset, space.state_offset, 1),
        Noise(*parts),
    )


def first_state(space: StateSpace, system: System) -> State:
    initial = space.initial.cholesky(_SMALLEST_PIVOT, order=1)
    H = system.matrix[..., 0, : channels(space), :]
    scale = jax.lax.stop_gradient((jnp.abs(H) * jnp.abs(initial.root).sum(-1)[..., None, :]).sum(-1))
    sound = jnp.isfinite(space.initial_mean).all(-1) & jnp.isfinite(initial.root).all((-2, -1))
    status = first(model_status(space, system), flag(~sound, Status.INVALID_MODEL))
    assert initial.slack is not None
    return State(Gaussian(space.initial_mean, initial.root, initial.slack), space.diffuse, scale, status)


def model_status(space: StateSpace, system: System) -> Int[Array, "..."]:
    arrays = [(system.matrix, 3), (system.drive, 3), (system.offset, 2), (system.noise.root, 3)]
    flags = [
        flag(~jnp.isfinite(array).all(tuple(range(-core, 0))), Status.INVALID_MODEL)
        for array, core in arrays
        if array is not None
    ]
    return first(*flags) if space.status is None else first(*flags, space.status)


def state_of(belief: Belief, size: int) -> State:
    """The belief about its first `size` variables, whose root is triangular."""
    root, slack = belief._spread.root, belief._spread.slack
    assert slack is not None
    x = Gaussian(belief._mean[..., :size], root[..., :size, :size], slack[..., :size, :size])
    return State(x, belief._diffuse, belief._scale, belief.status)


def belief_of(state: State, space: StateSpace, step: Any, observed: Any, batch: tuple[int, ...]) -> Belief:
    """Wrap a state, with room for the process noise if readings can tell of it."""
    n = values(space.A).shape[-1]
    extra = (2 * n if space.correlated else n) - state.x.mean.shape[-1]

    def fill(array: Any, core: int, room: int = 0) -> Array:
        array = jnp.pad(array, [(0, 0)] * (array.ndim - core) + [(0, room)] * core) if room else array
        return jnp.broadcast_to(array, batch + jnp.shape(array)[jnp.ndim(array) - core :])

    readout = space.readout
    if readout is not None:
        arrays = (fill(readout.matrix, 2), fill(readout.offset, 1), fill(readout.cov, 2))
        readout = type(readout)(*arrays, readout.skyline)
    return Belief(
        fill(state.x.mean, 1, extra),
        Factored(fill(state.x.root, 2, extra), fill(state.x.slack, 2, extra), lower=True),
        None if state.directions is None else fill(state.directions, 2),
        fill(state.scale, 1),
        fill(jnp.asarray(observed, bool), 0),
        fill(jnp.asarray(step, jnp.int32), 0),
        fill(state.status, 0),
        readout,
        n,
    )


def rows_from(
    system: System, step: Int[Array, "..."], count: int, given: int
) -> tuple[System, Int[Array, "..."]]:
    """`count` rows of the `PerStep` arrays from `step` on, and a failure where they run out."""

    def take(core: int, array: Array | None) -> Array | None:
        if array is None or array.shape[-core] == 1:
            return array
        lead = np.broadcast_shapes(array.shape[:-core], step.shape)
        index = (step[..., None] + jnp.arange(count)).reshape(*step.shape, count, *[1] * (core - 1))
        return jnp.take_along_axis(align(array, core, lead), align(index, core, lead), -core, mode="clip")

    return map_axes(take, SYSTEM_AXES, system), flag(step + count > given, Status.INVALID_MODEL)


def pose(space: StateSpace, data: Data, start: Belief | None) -> tuple[Problem, tuple[int, ...]]:
    """The problem with its batch axes aligned, and the batch shape."""
    system, steps, given = as_system(space), data.y.shape[-2], steps_given(space)
    if given not in (None, steps) and (start is None or given < steps):
        raise ValueError(
            f"The model's PerStep arrays must have {steps} steps, one for each row in time; got {given}."
        )
    if start is None:
        state = first_state(space, system)
    else:
        state = state_of(start, start._dim)
        mid_step = flag(start._observed & space.correlated, Status.INVALID_DATA)
        state = state._replace(status=first(state.status, model_status(space, system), mid_step))
        if given is not None and given > steps:
            system, status = rows_from(system, start.step, steps, given)
            state = state._replace(status=first(state.status, status))
    if data.status is not None:
        batch_of({"the model": ((SYSTEM_AXES, STATE_AXES), (system, state)), "y and u": (0, data.status)})
        state = state._replace(status=first(state.status, data.status))
    problem = Problem(system, state, data.y, data.u, data.seen, data.lengths)
    batch = batch_of({"the model": (PROBLEM_AXES[:2], problem[:2]), "y": (2, data.y), "u": (2, data.u)})
    return aligned(PROBLEM_AXES, problem, batch), batch


def blocks_for(problem: Problem) -> Blocks:
    return Blocks.sized(problem.y.shape[-2], problem.system.matrix.shape[-2])


def map_axes(function: Any, axes: Any, tree: Any) -> Any:
    """Map over the arrays of a tree, with the number of core axes of each."""
    return jax.tree.map(lambda core, array: None if array is None else function(core, array), axes, tree)


def aligned(axes: Any, tree: Any, batch: tuple[int, ...]) -> Any:
    return map_axes(lambda core, array: align(array, core, batch), axes, tree)


def batch_of(named: dict[str, tuple[Any, Any]]) -> tuple[int, ...]:
    """The batch shape of some named trees, each given with its numbers of core axes."""

    def shape(axes: Any, tree: Any) -> tuple[int, ...]:
        shapes: list[tuple[int, ...]] = []
        map_axes(lambda core, array: shapes.append(array.shape[: array.ndim - core]), axes, tree)
        return np.broadcast_shapes(*shapes)

    return broadcast_batches({name: shape(*pair) for name, pair in named.items()})
