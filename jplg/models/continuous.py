"""Models in continuous time, and the exact discretisation of linear ones.

A short step is expanded in a series and then doubled until it has the length wanted. The usual block
exponential holds exp(-A dt), which overflows on long steps of a stable system; doubling never forms it.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg.core.backend import in_batches
from jplg.core.checks import ArrayInput, as_float, check_covariance, check_finite, full_precision
from jplg.core.lyapunov import lyapunov
from jplg.core.matrices import read_arrays, require, symmetrize
from jplg.core.precision import public_builder
from jplg.core.units import growth_rate
from jplg.models.lds import LDS
from jplg.models.markers import PerStep, Stationary, values
from jplg.models.nonlinear import Nonlinear, check_lengths

# The series is exact to rounding at this order, on a step this many doublings below the fastest time scale.
ORDER, MARGIN = 6, 6
MAX_DOUBLINGS = 64
# Steps that are computed side by side. The rest wait, which bounds the memory that a gradient takes.
CHUNK = 512


@public_builder
def discretize(
    dt: ArrayInput,
    *,
    Q: ArrayInput,
    A: ArrayInput | None = None,
    f: Callable[..., ArrayInput] | None = None,
    B: ArrayInput | None = None,
    state_offset: ArrayInput | None = None,
    **others: ArrayInput,
) -> LDS | Nonlinear:
    """The model that samples `dx = (A x + B u + state_offset) dt + dw`, or `dx = f(x, u) dt + dw`.

    Cov dw is `Q dt`. A linear model is sampled exactly. A nonlinear one is integrated, and its noise too.
    The input is held constant over each step. The result is differentiable in every array, `dt` included.

    Args:
        dt: One step length, which gives a model that is constant in time, or an array `(..., T)`, which gives
            `PerStep` arrays. `dt[t]` leads from reading t to reading t + 1, so the last one matters only to a
            forecast: for readings at `times`, pass `np.diff(times, append=times[-1])`. Zero is allowed.
        Q: `(..., n, n)`, the covariance that the noise adds per unit of time. With `f` it may be `Q(x, u)`.
        A: `(..., n, n)`, a linear drift.
        f: A nonlinear drift `f(x, u)`, in place of `A`, `B` and `state_offset`.
        B: `(..., n, l)`.
        state_offset: `(..., n)`, per unit of time.
        **others: The other arguments of `LDS`, which describe each reading. `initial_cov=Stationary()` stands
            for the stationary covariance of the continuous process. With `f`, those of `Nonlinear`, such as
            `substeps`: each is two Runge-Kutta steps, and by default there are 10.

    Returns:
        An `LDS`, or with `f` a `Nonlinear`.

    Example:
        >>> import jplg
        >>> lds = jplg.discretize(0.5, A=0, Q=3, H=1, R=1, initial_mean=0, initial_cov=1)  # Brownian motion
        >>> float(lds.Q[0, 0])
        1.5
    """
    lengths = as_float("dt", values(dt))
    check_finite("dt", lengths)
    check_lengths(lengths)
    if lengths.size == 0:
        raise ValueError(
            f"dt has shape {lengths.shape}; it must be a number, or have a step for each reading."
        )
    if (A is None) == (f is None) or (A is None and not (B is None and state_offset is None)):
        raise TypeError("discretize needs one drift: either A, with any B and state_offset, or a function f.")
    if f is not None:
        return Nonlinear(f=f, Q=Q, dt=PerStep(lengths) if lengths.ndim else dt, **others)
    arrays = read_arrays(A=(A, "nn"), Q=(Q, "nn"), B=(B, "nl"), state_offset=(state_offset, "n"))
    check_covariance("Q", arrays["Q"])
    if isinstance(others.get("initial_cov"), Stationary):
        others["initial_cov"] = _stationary_cov(arrays["A"], arrays["Q"])

    dtype = arrays["A"].dtype if isinstance(dt, int | float) else jnp.result_type(lengths, arrays["A"])
    stepped = _discretize(
        jnp.atleast_1d(lengths).astype(dtype), jax.tree.map(lambda x: x.astype(dtype), arrays)
    )
    if lengths.ndim:
        return LDS(**{name: PerStep(array) for name, array in stepped.items()}, **others)
    time_axes = {name: -2 if name == "state_offset" else -3 for name in stepped}
    return LDS(**{name: array.squeeze(time_axes[name]) for name, array in stepped.items()}, **others)


@jax.jit
@full_precision
def _discretize(dt: Float[Array, "... T"], arrays: dict[str, Array]) -> dict[str, Array]:
    transition, noise, integral = _integrate(arrays["A"], arrays["Q"], jnp.where(dt >= 0, dt, jnp.nan))
    stepped = {"A": transition, "Q": noise}
    if "B" in arrays:
        stepped["B"] = integral @ arrays["B"][..., None, :, :]
    if "state_offset" in arrays:
        stepped["state_offset"] = jnp.matvec(integral, arrays["state_offset"][..., None, :])
    return stepped


def _stationary_cov(A: Float[Array, "... n n"], Q: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """A step of any length has the same stationary covariance; the fastest time scale is an accurate one."""
    rate = _rate(A)[..., None]
    transition, noise, _ = _integrate(A, Q, 1 / jnp.where(rate > 0, rate, 1))
    cov, stable = lyapunov(transition[..., 0, :, :], noise[..., 0, :, :])
    require(
        stable, "initial_cov=Stationary() needs every eigenvalue of the drift A to have a negative real part."
    )
    return jnp.where(stable[..., None, None], symmetrize(cov), jnp.nan)


def _rate(A: Float[Array, "*batch n n"]) -> Float[Array, "*batch"]:
    """The norm of A in the units that make it least."""
    return jnp.vectorize(growth_rate, signature="(n,n)->()")(jnp.abs(lax.stop_gradient(A)))


@jax.jit
@full_precision
def _integrate(A: Array, Q: Array, dt: Array) -> tuple[Array, Array, Array]:
    """exp(A dt), the covariance that the noise adds, and the integral of exp(A s), each `(..., T, n, n)`."""
    longest = jnp.nanmax(_rate(A)[..., None] * lax.stop_gradient(dt))
    count = jnp.minimum(MARGIN + jnp.ceil(jnp.log2(jnp.fmax(longest, 1))), MAX_DOUBLINGS).astype(jnp.int32)

    models = math.prod(jnp.broadcast_shapes(A.shape[:-2], Q.shape[:-2], dt.shape[:-1]))

    def series(branches: bool, A: Array, Q: Array, dt: Array) -> tuple[Array, Array, Array]:
        step = jax.checkpoint(lambda dt: _one_step(A, Q, dt, count, branches))
        return in_batches(step, dt, CHUNK, 8 * MAX_DOUBLINGS * A.size * models)

    whole = jnp.vectorize(series, excluded={0}, signature="(n,n),(n,n),(t)->(t,n,n),(t,n,n),(t,n,n)")
    # At each branch, an accelerator would wait for the host.
    return lax.platform_dependent(
        A, symmetrize(Q), dt, cpu=partial(whole, True), default=partial(whole, False)
    )


def _one_step(A: Array, Q: Array, dt: Array, count: Array, branches: bool) -> tuple[Array, Array, Array]:
    """It carries exp(A h) - I, and the integrals as averages over h, so a very short h loses no digits."""
    identity = jnp.eye(len(A), dtype=A.dtype)
    short = A * (dt * jnp.ldexp(jnp.ones((), A.dtype), -count))
    noise, average = Q, identity
    for k in range(ORDER + 1, 1, -1):
        noise, average = Q + 2 * symmetrize(short @ noise) / k, identity + short @ average / k

    def double(state: tuple[Array, ...]) -> tuple[Array, ...]:
        change, noise, average = state
        transition = identity + change
        noise = symmetrize(noise + transition @ noise @ transition.T) / 2
        return 2 * change + change @ change, noise, average + change @ average / 2

    def step(state: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        if branches:
            return lax.cond(index < count, double, lambda state: state, state), None
        doubled = double(tuple(jnp.where(index < count, a, 0) for a in state))
        return tuple(jnp.where(index < count, *pair) for pair in zip(doubled, state, strict=True)), None

    start: tuple[Array, ...] = (short @ average, noise, average)
    (change, noise, average), _ = lax.scan(step, start, jnp.arange(MAX_DOUBLINGS))
    return identity + change, dt * noise, dt * average
