"""A linear model as one affine map from the state to the readings and the next state."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jplg._jax.vanishing import change
from jplg.core import diffuse, lanes
from jplg.core.backend import join
from jplg.core.diffuse import CORES, Information
from jplg.core.factored import Factored, factor_frozen
from jplg.core.gaussian import Gaussian, Noise, transform
from jplg.core.lanes import Mask, Matrix, Vector
from jplg.core.status import Status, flag
from jplg.inference.batch import Batched, batched, widen
from jplg.inference.belief import INFORMATION
from jplg.inference.posing import Arrays
from jplg.inference.problem import Problem, Series
from jplg.inference.schemes.base import Sight, State, first_gaussian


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

    def sense(self, state: State, m: int, A: Matrix | None) -> tuple[State, Sight | None]:
        """`apply`, for a step whose first m rows will be read. `A` is the model's dynamics."""
        joint = self.apply(state)
        if state.directions is None:
            return joint, None
        assert A is not None
        return sighted(joint, self.matrix[:m], state.directions, A)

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


class Laws(NamedTuple):
    """A linear model at each step.

    Attributes:
        system: Its matrices and inputs.
        readout: For a PLG, the matrix, offset and added covariance that give its predictive state.
        dynamics: Under a diffuse start, the model's A. The system of an online update has another.
    """

    system: System
    readout: Any = None
    dynamics: Any = None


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


def problem_of(arrays: Arrays, ahead: int = 0) -> Problem:
    """A posed linear problem as the scan takes it, with some rows after its readings."""
    (m, n), dtype = arrays["H"].shape[-2:], arrays["y"].dtype

    def stack(top: str, bottom: str) -> Any:
        if not (given := [arrays[name] for name in (top, bottom) if name in arrays]):
            return None
        blank = functools.partial(np.zeros, dtype=dtype)
        return join(
            [arrays.get(a, blank((rows, given[0].shape[-1]))) for a, rows in ((top, m), (bottom, n))], -2
        )

    def series(name: str, fill: Any = None) -> Any:
        array = arrays.get(name)
        if ahead and fill is not None and array is not None:
            array = jnp.pad(
                array, [(0, 0)] * (array.ndim - 3) + [(0, ahead), (0, 0), (0, 0)], constant_values=fill
            )
        return None if array is None else Batched(array[..., 0], 2)

    matrix, drive, offset = stack("H", "A"), stack("D", "B"), stack("observation_offset", "state_offset")
    noise, valid = joint_noise(arrays)
    finite = (jnp.isfinite(a).all((-3, -2, -1)) for a in (matrix, drive, offset, noise.root) if a is not None)
    start = _first_state(arrays, jnp.diagonal(noise.root[..., 0, :m, :m], 0, -2, -1) == 0)
    start = start.failing(*(flag(~sound, Status.INVALID_MODEL) for sound in (valid, *finite)))
    parts: Any = [batched(a, 3) for a in (matrix, drive, noise.root, noise.slack, arrays.get("dynamics"))]
    offset = batched(offset if offset is None else offset[..., 0], 2)
    system = System(parts[0], parts[1], offset, Noise(*parts[2:4]), series("u"))
    readout = None
    if "readout_matrix" in arrays:
        readout = (
            Batched(arrays["readout_matrix"], 3),
            series("readout_offset"),
            Batched(arrays["readout_cov"], 3),
        )
    lengths = Batched(arrays["lengths"][..., 0, 0, 0] + ahead, 0) if "lengths" in arrays else None
    laws = Laws(system, readout, parts[4])
    return Problem(Series(laws, series("y", np.nan), series("seen", False)), start.batched(), lengths)


def joint_noise(arrays: Arrays) -> tuple[Factored, Any]:
    """The covariance of (v, w) at each step, with a constant root; and whether it is one."""
    (m, n), dtype = arrays["H"].shape[-2:], arrays["y"].dtype
    R = arrays["R"] if "R" in arrays else jnp.where(np.eye(m, dtype=bool), arrays["R_variances"], 0)
    cross = arrays.get("cross_cov", np.zeros((n, m), dtype))
    cov = join([join([R, cross.mT], -1), join([cross, arrays["Q"]], -1)], -2)
    if "noise_root" in arrays:
        return Factored(lax.stop_gradient(arrays["noise_root"]), change(cov), lower=True), jnp.array(True)
    found, valid = factor_frozen(cov)
    return found, valid.all(-1)


def first_cov(arrays: Arrays) -> tuple[Factored, Any]:
    """The first state's covariance, and whether it is one."""
    cov = jnp.asarray(arrays["initial_cov"][..., 0, :, :])
    if "initial_root" in arrays:
        return Factored(arrays["initial_root"][..., 0, :, :], cov, lower=True), jnp.array(True)
    return factor_frozen(cov)


def _first_state(arrays: Arrays, noiseless: Array) -> State:
    def given(name: str, core: int) -> Any:
        return jnp.asarray(arrays[name])[(..., 0, *[slice(None)] * core, *[0] * (2 - core))]

    def terms(root: Array) -> Array:
        H, sizes = jnp.abs(given("H", 2)), jnp.abs(root).sum(-1)
        return lax.stop_gradient((H * sizes[..., None, : H.shape[-1]]).sum(-1))

    mean, (cov, valid), known = given("initial_mean", 1), first_cov(arrays), None
    status = given("initial_status", 0) if "initial_status" in arrays else jnp.int32(Status.OK)
    directions = given("directions", 2) if "directions" in arrays else None
    if "initial_scale" in arrays:  # A belief.
        if directions is not None:
            known = Information._make(map(given, INFORMATION, CORES))
        # Its covariance may have been replaced by one that is singular.
        given_scale, least = given("initial_scale", 1), jnp.where(noiseless, terms(cov.root), 0)
        scale = jnp.maximum(*jnp.broadcast_arrays(given_scale, least))
        return State(Gaussian(mean, cov.root, cov.slack), directions, scale, status, known)
    x, known = (
        first_gaussian(mean, cov),
        None if directions is None else diffuse.blank(directions.shape[-1], mean.dtype),
    )
    valid &= jnp.isfinite(mean).all(-1) & jnp.isfinite(x.root).all((-2, -1))
    return State(x, directions, terms(x.root), status, known).failing(flag(~valid, Status.INVALID_MODEL))


def final_arrays(state: State) -> Arrays:
    """A last state whose batch axes come first, under the names that a linear pass gives it."""
    found = state.x._asdict() | {"scale": state.scale}
    if state.information is not None:
        found |= dict(zip(INFORMATION, state.information, strict=True), directions=state.directions)
    return {f"final_{name}": array for name, array in found.items()}
