"""A linear model as one affine map from the state to the readings and the next state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jplg.core import diffuse, information, lanes
from jplg.core.factored import Factored
from jplg.core.gaussian import Gaussian, Noise, transform
from jplg.core.information import CORES, Information
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.core.status import Status, first, flag
from jplg.inference.batch.layout import widen
from jplg.inference.belief import Belief
from jplg.inference.problem import Problem
from jplg.inference.schemes.base import Sight, State, first_gaussian
from jplg.models.markers import PerStep, values, with_time
from jplg.models.state_space import StateSpace


class System(NamedTuple):
    """(y[t], x[t+1]) = matrix x[t] + drive u[t] + offset + noise.

    Outside a step each array has a time axis, of length one if it does not vary, before its own axes.
    """

    matrix: Float[Array, "..."]
    drive: Float[Array, "..."] | None
    offset: Float[Array, "..."] | None
    noise: Noise
    u: Float[Array, "..."] | None = None

    def apply(self, state: State) -> State:
        """At one step and in lanes: the readings and the next state, before their noise is added."""
        joint = transform(self.matrix, state.x)
        directions = None if state.directions is None else diffuse.carry(self.matrix, state.directions)
        return state._replace(x=joint._replace(mean=self.shift(joint.mean)), directions=directions)

    def sense(self, state: State, m: int, A: Matrix) -> tuple[State, Sight | None]:
        """`apply`, for a step whose first m rows will be read. `A` is the model's dynamics."""
        joint = self.apply(state)
        return (
            (joint, None)
            if state.directions is None
            else sighted(joint, self.matrix[:m], state.directions, A)
        )

    def shift(self, mean: Vector) -> Vector:
        if self.drive is not None and self.u is not None:
            mean = mean + lanes.matvec(self.drive, self.u)
        return mean if self.offset is None else mean + self.offset

    def size(self, mean: Vector, m: int) -> Vector:
        """That of the terms of the m readings' predictions."""
        sensors = System._make([*jax.tree.map(lambda a: jnp.abs(a[:m]), self[:3]), self.noise, self.u])
        sensors = sensors if self.u is None else sensors._replace(u=jnp.abs(self.u))
        return lax.stop_gradient(sensors.shift(lanes.matvec(sensors.matrix, jnp.abs(mean))))

    def drifts(self, m: int) -> Mask:
        """Which states the dynamics move."""
        A = self.matrix[m:]
        moved = (lanes.eye(len(A), A) != A).any(1)
        return moved | (self.shift(jnp.zeros_like(self.matrix[:, 0]))[m:] != 0)


def sighted(joint: State, H: Matrix, directions: Matrix, A: Matrix) -> tuple[State, Sight]:
    """A joint state whose first rows are the readings `H @ x`, with care for how they see x's directions."""
    assert joint.directions is not None
    loadings, zero, weak = diffuse.load(
        H[:, : len(A)], directions[: len(A)], diffuse.tolerances(lanes.diagonal(A))
    )
    all_rows = lanes.join([loadings, joint.directions[len(H) :]], 0)
    return joint._replace(directions=all_rows), Sight(zero, weak, len(A))


def first_in_lanes(system: System, problem: Problem) -> State:
    """The first state. Covariances do not depend on the readings, so the lanes share them where they can."""
    start, series = problem.start, problem.series
    gaps = series.y if series.pattern is None else series.pattern
    known = start.information
    spread = start._replace(x=start.x._replace(mean=None), status=None)
    spread = spread._replace(information=known and known._replace(sums=None, sums_slack=None))
    spread = widen(spread, (spread, system.matrix, system.noise, gaps))
    mean, status = widen((start.x.mean, start.status), problem)
    if known is not None:
        sums, sums_slack = widen((known.sums, known.sums_slack), problem)
        spread = spread._replace(information=spread.information._replace(sums=sums, sums_slack=sums_slack))
    return spread._replace(x=spread.x._replace(mean=mean), status=status)


def channels(space: StateSpace) -> int:
    return values(space.H).shape[-2]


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
        lead = jnp.broadcast_shapes(*(a.shape[:-core] for a in given))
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
    x = first_gaussian(space.initial_mean, space.initial)
    H = system.matrix[..., 0, : channels(space), :]
    scale = lax.stop_gradient((jnp.abs(H) * jnp.abs(x.root).sum(-1)[..., None, :]).sum(-1))
    finite = jnp.isfinite(x.mean).all(-1) & jnp.isfinite(x.root).all((-2, -1))
    status = first(model_status(space, system), flag(~finite, Status.INVALID_MODEL))
    known = None if space.diffuse is None else information.blank(space.diffuse.shape[-1], scale.dtype)
    return State(x, space.diffuse, scale, status, known)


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
    directions = None if belief._diffuse is None else belief._diffuse[..., :size, :]
    return State(x, directions, belief._scale, belief.status, belief._information)


def belief_of(state: State, space: StateSpace, step: Any, observed: Any, batch: tuple[Any, ...]) -> Belief:
    """Wrap a state, with room for the process noise if readings can tell of it."""
    n = values(space.A).shape[-1]
    extra = (2 * n if space.correlated else n) - state.x.mean.shape[-1]

    def fill(array: Any, core: int, room: int = 0) -> Array:
        array = jnp.pad(array, [(0, 0)] * (array.ndim - core) + [(0, room)] * core) if room else array
        return jnp.broadcast_to(array, batch + jnp.shape(array)[jnp.ndim(array) - core :])

    readout, directions = space.readout, state.directions
    if directions is not None:
        directions = jnp.pad(directions, [(0, 0)] * (directions.ndim - 2) + [(0, extra), (0, 0)])
    if readout is not None:
        arrays = (fill(readout.matrix, 2), fill(readout.offset, 1), fill(readout.cov, 2))
        readout = type(readout)(*arrays, readout.skyline)
    return Belief(
        fill(state.x.mean, 1, extra),
        Factored(fill(state.x.root, 2, extra), fill(state.x.slack, 2, extra), lower=True),
        None if directions is None else fill(directions, 2),
        fill(state.scale, 1),
        fill(jnp.asarray(observed, bool), 0),
        fill(jnp.asarray(step, jnp.int32), 0),
        fill(state.status, 0),
        readout,
        n,
        _information=state.information and Information._make(map(fill, state.information, CORES)),
    )
