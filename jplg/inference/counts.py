"""Laplace's approximation for a linear model with log-concave readings, on the linear pass.

About a signal s, a reading's log density is that of a Gaussian pseudo-reading `s + slope / curvature` with
variance `1 / curvature`, up to a constant (Durbin and Koopman, chapter 10). Smoothing those is one step of
Newton's method. The answers are those of `schemes/laplace.py`, which serves every other model.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from jplg._jax.compiling import stored
from jplg._jax.tracing import varying_alike
from jplg.core import lanes
from jplg.core.checks import full_precision
from jplg.core.lanes import Matrix
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag
from jplg.inference import linear, posing
from jplg.inference.backends.choose import linear_pass
from jplg.inference.data import Data
from jplg.inference.posing import Arrays
from jplg.methods.laplace import Laplace
from jplg.models.densities import LogConcave
from jplg.models.markers import Diagonal
from jplg.models.regression import given_inputs
from jplg.models.with_density import ready_made

T = TypeVar("T")
Signal = Float[Array, "... T m"]


def serves(model: Any, method: Any) -> bool:
    return isinstance(method, Laplace) and isinstance(ready_made(model), LogConcave)


def run(verb: str, model: Any, data: Data, method: Laplace, covariances: Any) -> Arrays:
    """The arrays of a "log_likelihood" or a "smooth", by name."""
    arrays, constant, last_move = approximating(model, data, method.iterations)
    value, squares = _collapsing(_likelihood, arrays)
    found = {"log_likelihood": value + (constant - squares / 2)}
    if verb == "log_likelihood":
        return found
    steps, n, missing = data.y.shape[-2], model.dim, jnp.isnan(arrays["y"][..., 0])
    covs: dict[str, tuple[int, ...]] = {"cov": (steps, n, n), "lag_one_cov": (steps - 1, n, n)}
    found = _collapsing(functools.partial(_smoothed, covs), arrays)[0] | found | {"last_move": last_move}
    cov = jnp.einsum("...in,...nk,...jk->...ij", arrays["H"], found["cov"], arrays["H"])
    mean, cov = jnp.vectorize(model.density._moments, signature="(m),(m,m)->(m),(m,m)")(
        signal_of(arrays, found["mean"]), cov
    )
    read = ~missing & ~jnp.isnan(mean)
    found["observation_mean"] = jnp.where(read, jnp.broadcast_to(data.y, mean.shape), mean)
    found["observation_cov"] = jnp.where(read[..., None] | read[..., None, :], 0, cov)
    return {name: array for name, array in found.items() if covariances or not name.endswith("cov")}


def approximating(model: Any, data: Data, iterations: int) -> tuple[Arrays, Array, Array]:
    """The linear problem with the same mode and curvature, what `_likelihood` lacks, and the last step."""
    unit = Diagonal(jnp.ones(model.channels, data.y.dtype))
    operands = posing.of_model(given_inputs(replaced(model.linear, R=unit), data.u))
    arrays = posing.without(posing.posed(operands, data, None), "seen")
    y = arrays["y"][..., 0]
    invalid = (jnp.isinf(y) | (y < 0) | (y > model.density.largest)).any((-2, -1))
    arrays = posing.failing(arrays, invalid, Status.INVALID_DATA)
    arrays["y"] = jnp.broadcast_to(arrays["y"], posing.batch_of(arrays) + arrays["y"].shape[-3:])

    signal, status, last_move = _mode(iterations, arrays, model.density)
    y, seen = _readings(arrays)
    seen &= (status == 0)[..., None, None]
    slope, curvature = _expansion(model.density, y, signal)
    terms = model.density._log_density(y, signal) + slope**2 / curvature / 2
    constant = jnp.where(seen, terms, 0).sum((-2, -1))
    arrays = posing.failing(_about(arrays, model.density, signal), status != 0, status)
    return arrays, constant, last_move


def signal_of(arrays: Arrays, states: Float[Array, "... T n"]) -> Signal:
    terms = [jnp.einsum("...mn,...n->...m", arrays["H"], states)]
    if "D" in arrays:
        terms.append(jnp.einsum("...ml,...l->...m", arrays["D"], arrays["u"][..., 0]))
    if "observation_offset" in arrays:
        terms.append(arrays["observation_offset"][..., 0])
    return functools.reduce(jnp.add, jnp.broadcast_arrays(*terms))


def _likelihood(arrays: Arrays) -> Array:
    """Without the readings' normalising constants."""
    logarithms = jnp.log(2 * np.pi * arrays["R_variances"])
    return (
        linear.flat_likelihood(arrays)
        + jnp.where(jnp.isnan(arrays["y"]), 0, logarithms).sum((-3, -2, -1)) / 2
    )


def _smoothed(covs: dict[str, tuple[int, ...]], arrays: Arrays) -> Arrays:
    shape = (arrays["y"].shape[-3], arrays["A"].shape[-1])
    return posing.without(linear_pass("smooth", arrays, {"mean": shape}, covs), "log_likelihood")


def _collapsing(run: Callable[[Arrays], T], arrays: Arrays) -> tuple[T, Array]:
    """Run a problem with many channels replaced by one for each state. Gives the squares left out too.

    The least-squares estimate of a step's state says all that its readings do (Jungbacker and Koopman, 2015).
    Where some step's readings hardly determine that estimate, the channels are kept.
    """
    (m, n), y = arrays["H"].shape[-2:], arrays["y"][..., 0]
    if m <= 2 * n:
        return run(arrays), jnp.zeros((), y.dtype)
    H, seen = arrays["H"], ~jnp.isnan(y)
    weight, read = jnp.where(seen, 1 / arrays["R_variances"][..., 0], 0), seen.any(-1)
    error = jnp.where(seen, y - signal_of(arrays, jnp.zeros((1, n), y.dtype)), 0)
    information = jnp.einsum("...m,...mij->...ij", weight, H[..., None] * H[..., None, :])
    information = lanes.to_lanes(jnp.where(read[..., None, None], information, np.eye(n, dtype=y.dtype)), 2)
    root, inverse = _cholesky(information)
    whitened = lanes.matvec(inverse, lanes.to_lanes(jnp.einsum("...m,...mn->...n", weight * error, H), 1))
    estimate = lanes.from_lanes(lanes.matvec(lanes.transpose(inverse), whitened), 1)
    squares = (weight * (error - jnp.einsum("...mn,...n->...m", H, estimate)) ** 2).sum((-2, -1))
    few = posing.without(arrays, "D", "observation_offset") | {
        "y": jnp.where(read[..., None], lanes.from_lanes(whitened, 1), np.nan)[..., None],
        "H": lanes.from_lanes(root, 2).mT,
        "R_variances": jnp.ones((1, n, 1), y.dtype),
    }
    sound = (lanes.diagonal(root) > 0).all()
    return lax.cond(sound, lambda: run(few), lambda: run(arrays)), jnp.where(sound, squares, 0)


@jax.custom_jvp
def _cholesky(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The lower factor and its inverse. A pivot that has lost nearly half its digits becomes zero."""
    n, least = len(matrix), np.finfo(matrix.dtype).eps ** 0.4 * lanes.diagonal(matrix)
    index = np.arange(n).reshape(n, *[1] * (matrix.ndim - 1))

    def eliminate(rows: Matrix, j: Array) -> tuple[Matrix, Array]:
        row = stored(rows[j] * stored(jnp.where(rows[j, j] > least[j], lax.rsqrt(rows[j, j]), 0))[None])
        return rows - jnp.where(index > j, row[:n, None], 0) * row[None], row

    rows = lax.scan(eliminate, lanes.join([matrix, lanes.eye(n, matrix)], 1), jnp.arange(n))[1]
    return lanes.transpose(rows[:, :n]), rows[:, n:]


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Any, Any]:
    root, inverse = _cholesky(*primals)
    half = lanes.lower_half(lanes.sandwich(inverse, tangents[0]))
    return (root, inverse), (lanes.matmul(root, half), -lanes.matmul(half, inverse))


def _readings(arrays: Arrays) -> tuple[Signal, Bool[Array, "... T m"]]:
    y = arrays["y"][..., 0]
    return jnp.where(jnp.isnan(y), 0, y), ~jnp.isnan(y)


def _expansion(density: LogConcave, y: Signal, signal: Signal) -> tuple[Signal, Signal]:
    """The slope and the curvature. The floor keeps a pseudo-reading within the precision's range."""
    slope, curvature = density._slopes(y, signal)
    eps = np.finfo(y.dtype).eps
    return slope, jnp.maximum(curvature, eps**0.75 * jnp.abs(slope) + eps**2)


def _about(arrays: Arrays, density: LogConcave, signal: Signal) -> Arrays:
    y, seen = _readings(arrays)
    slope, curvature = _expansion(density, y, signal)
    pseudo = jnp.where(seen, signal + slope / curvature, np.nan)
    return arrays | {"y": pseudo[..., None], "R_variances": 1 / curvature[..., None]}


@full_precision
def _newton(arrays: Arrays, density: LogConcave, signal: Signal) -> tuple[Signal, Int[Array, "..."]]:
    """Where a reading is missing the signal is zero."""
    found = _collapsing(functools.partial(_smoothed, {}), _about(arrays, density, signal))[0]
    return jnp.where(_readings(arrays)[1], signal_of(arrays, found["mean"]), 0), found["status"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mode(iterations: int, arrays: Arrays, density: LogConcave) -> tuple[Signal, Array, Array]:
    """The most probable signal, the status, and the last step in deviations of the pseudo-readings.

    The third derivative of these log densities is no larger than the second, so a step of length d that is
    cut to log(1 + d) is sure to climb (Bach, 2010). No line search is needed.
    """
    y, seen = _readings(arrays)
    # Newton's method squares the error, so this is the root of the error that is left.
    tolerance = 1e-5 if y.dtype == np.float64 else 2e-3

    def running(carry: tuple[Array, ...]) -> Array:
        count, _, length, _, status = carry
        return (count < iterations) & (length > tolerance) & (status == 0)

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, signal, before, _, _ = carry
        target, status = _newton(arrays, density, signal)
        length = jnp.abs(target - signal).max((-2, -1))
        # The first guess is not a signal that the model can give, so the first step is taken whole.
        share = jnp.where((count == 0) | ~(length > 1), 1, jnp.log1p(length) / length)[..., None, None]
        moved = jnp.where((status == 0)[..., None, None], signal + share * (target - signal), signal)
        new = moved, length, before, status
        going = running(carry)
        kept = (
            jnp.where(going.reshape(going.shape + (1,) * (a.ndim - going.ndim)), a, b)
            for a, b in zip(new, carry[1:], strict=True)
        )
        return count + 1, *kept

    endless = jnp.full(y.shape[:-2], np.inf, y.dtype)
    guess = jnp.where(seen & jnp.isfinite(y) & (y >= 0), density._link(y.clip(max=density.largest)), 0)
    start: Any = jnp.int32(0), guess, endless, endless, jnp.zeros(y.shape[:-2], np.int32)
    _, signal, length, before, status = lax.while_loop(
        lambda carry: running(carry).any(), step, varying_alike(start, arrays, density)
    )
    # Where the density rises for ever, the steps do not shrink as Newton's do.
    status = first(status, flag(~((length <= tolerance) & (length < before / 2)), Status.NO_MODE))
    weight = jnp.where(seen, _expansion(density, y, signal)[1], 0).max((-2, -1))
    return jnp.where((status == 0)[..., None, None], signal, 0), status, length**2 * jnp.sqrt(weight)


def _mode_jvp(iterations: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """At its fixed point a Newton step does not depend on where it began, so it has the mode's derivative."""
    signal, status, last_move = _mode(iterations, *primals)
    leaves, structure = jax.tree.flatten(primals)
    moving = {k: a for k, a in enumerate(jax.tree.leaves(tangents)) if not isinstance(a, SymbolicZero)}

    def stepped(own: dict[int, Array]) -> Signal:
        arrays, density = jax.tree.unflatten(structure, [own.get(k, a) for k, a in enumerate(leaves)])
        return _newton(arrays, density, signal)[0]

    change = jax.jvp(stepped, ({k: leaves[k] for k in moving},), (moving,))[1]
    still = np.zeros(status.shape, jax.dtypes.float0), jnp.zeros_like(last_move)
    return (signal, status, last_move), (change, *still)


_mode.defjvp(_mode_jvp, symbolic_zeros=True)
