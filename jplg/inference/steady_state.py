"""The gain and covariances at which a linear filter settles."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jplg._jax.compiling import quick_jit
from jplg.core.checks import full_precision
from jplg.core.elimination import solve
from jplg.core.matrices import require, symmetrize
from jplg.core.precision import Result, public
from jplg.core.riccati import Riccati, riccati
from jplg.core.status import Status, first, flag, nan_where
from jplg.models.markers import PerStep, values
from jplg.models.state_space import LinearModel, StateSpace


class SteadyState(Result):
    """The limits that `filter` approaches on complete data.

    For a PLG both gains are that of the paper's update, and both covariances that of its predictive state.

    Attributes:
        gain: The Kalman gain: `mean[t] = predicted_mean[t] + gain @ innovation[t]`.
        predictor_gain: What the innovation adds to `predicted_mean[t + 1]`: `A @ gain`, and more if the
            noises are correlated.
        cov: The covariance of the state after a reading.
        predicted_cov: The covariance before it.
        observation_cov: The covariance of the innovation.
        status: 0, or the code of `Status` for a traced model with no steady state, whose arrays are NaN.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=2, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.steady_state(level).predicted_cov[0, 0]:.1f}")
        2.0
    """

    gain: Float[Array, "*batch n m"]
    predictor_gain: Float[Array, "*batch n m"]
    cov: Float[Array, "*batch n n"]
    predicted_cov: Float[Array, "*batch n n"]
    observation_cov: Float[Array, "*batch m m"]
    status: Int[Array, "*batch"]


class Gains(NamedTuple):
    """What an innovation says of the state and of the process noise, and the covariances that go with it."""

    state: Array
    noise: Array
    cov: Array
    observation_cov: Array


@public
def steady_state(model: LinearModel) -> SteadyState:
    """The steady-state gain and covariances of an LDS or a PLG. They are differentiable.

    Args:
        model: An `LDS` or a `PLG` that is constant in time, with any batch axes.

    Returns:
        A `SteadyState`.

    Raises:
        ValueError: If the model is concrete and its filter does not settle at a stable gain.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=2, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.steady_state(level).gain[0, 0]:.3f}")
        0.500
    """
    if not isinstance(model, LinearModel):
        raise TypeError(f"model must be an LDS or a PLG, got {type(model).__name__}.")
    model.check()
    for name in ("A", "H", "Q", "R", "cross_cov"):
        if isinstance(vars(model).get(name), PerStep):
            raise ValueError(f"model.{name} is PerStep; a steady state needs it to be constant in time.")
    result = _steady_state(model)
    require(
        result.status == 0,
        "model has no steady state with a stable filter. The readings must see every mode of A on or outside "
        "the unit circle, and process noise must drive every mode on it: the gain for a constant only decays "
        "to zero. No combination of the readings may be exactly predictable.",
    )
    return result


@quick_jit
@full_precision
def _steady_state(model: LinearModel) -> SteadyState:
    space = model.state_space()
    A, H, noise = values(space.A), values(space.H), space.noise.cov
    P, solved = predicted_cov(space)
    status = first(jnp.asarray(space.status), flag(~solved, Status.NO_STEADY_STATE))
    solved = (status == 0)[..., None, None]
    found = gains(H, jnp.where(solved, noise, jnp.eye(noise.shape[-1], dtype=noise.dtype)), P)
    gain, predictor_gain, cov = found.state, A @ found.state + found.noise, found.cov
    if space.readout is not None:
        M = space.readout.matrix
        gain = predictor_gain = M @ predictor_gain
        cov = P = symmetrize(M @ P @ M.mT) + space.readout.cov
    arrays = (gain, predictor_gain, cov, P, found.observation_cov)
    nan = nan_where(status != 0, [(A, 2), (H, 2), (noise, 2)])[..., None, None]
    return SteadyState(*(jnp.where(solved, array, 0) + nan for array in arrays), status=status)  # type: ignore[misc]


def predicted_cov(space: StateSpace) -> tuple[Float[Array, "... n n"], Array]:
    """The steady covariance of the state before a reading, and whether there is one."""
    A, H, noise = values(space.A), values(space.H), space.noise.cov
    m = H.shape[-2]
    P, _, solved = riccati(Riccati(A.mT, H.mT, noise[..., m:, m:], noise[..., :m, :m], noise[..., m:, :m]))
    return P, solved


def gains(H: Float[Array, "... m n"], noise: Float[Array, "... k k"], P: Float[Array, "... n n"]) -> Gains:
    """The update of a state of covariance P. `noise` is the joint covariance of (v, w)."""
    m, n = H.shape[-2:]
    R = noise[..., :m, :m]
    S = symmetrize(H @ P @ H.mT + R)
    both = jnp.concatenate(jnp.broadcast_arrays(H @ P, noise[..., :m, m:]), axis=-1)
    state, process = jnp.split(solve(S, both).mT, 2, axis=-2)
    kept = jnp.eye(n, dtype=P.dtype) - state @ H
    return Gains(state, process, symmetrize(kept @ P @ kept.mT + state @ R @ state.mT), S)
