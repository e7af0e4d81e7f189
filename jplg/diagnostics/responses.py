"""Poles of a linear model, and its responses to inputs. None depends on the basis of the state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import ArrayInput, as_float, check_count, check_finite, full_precision, readable
from jplg.core.precision import public
from jplg.models.lds import LDS
from jplg.models.markers import PerStep
from jplg.models.state_space import LinearModel


@public
def poles(model: LinearModel) -> Complex[Array, "... n"]:
    """The eigenvalues of the dynamics of an LDS or a PLG, slowest first. Stable ones have modulus under 1.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.

    Returns:
        `(..., n)` complex numbers.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(jplg.poles(lag))
        [0.5+0.j]
    """
    A = constant(as_lds(model), "A")
    values = _on_host(A)[0] if readable(A) else _eigenvalues(A)
    xp = namespace(values)
    return to_jax(xp.take_along_axis(values, xp.argsort(-xp.abs(values), -1, stable=True), -1))


def _on_host(A: Array) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors, or NaN for a matrix that is not finite."""
    finite, dtype = np.isfinite(np.asarray(A)).all((-2, -1), keepdims=True), np.result_type(A.dtype, 1j)
    values, vectors = np.linalg.eig(np.where(finite, np.asarray(A), 0))
    return np.where(finite[..., 0], values, np.nan).astype(dtype), vectors.astype(dtype)


def _decomposed(A: Array) -> tuple[Array, Array]:
    """A TPU has no eigensolver."""
    dtype = np.result_type(A.dtype, 1j)
    shapes = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in (A.shape[:-1], A.shape))
    return jax.lax.platform_dependent(
        tpu=lambda: jax.pure_callback(_on_host, shapes, A, vmap_method="expand_dims"),
        default=lambda: tuple(jnp.linalg.eig(A)),
    )


@jax.custom_jvp
def _eigenvalues(A: Array) -> Array:
    return _decomposed(A)[0]


@_eigenvalues.defjvp
@full_precision
def _eigenvalues_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = _decomposed(*primals)
    return values, (jnp.linalg.inv(vectors) @ tangents[0] * vectors.mT).sum(-1)


@public
def impulse_response(model: LinearModel, steps: int) -> Float[Array, "... steps m l"]:
    """Entry `[t, i, j]` is the change in channel i at step t that a unit pulse of input j at step 0 makes.

    So entry 0 is the feed-through D, and entry t is `H A^(t-1) B`.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        steps: How many steps to give.

    Returns:
        `(..., steps, m, l)`.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(jplg.impulse_response(lag, 3)[:, 0, 0])
        [0.  1.  0.5]
    """
    return _impulse(*matrices(model), check_count("steps", steps))


@public
def step_response(model: LinearModel, steps: int) -> Float[Array, "... steps m l"]:
    """Entry `[t, i, j]` is the change in channel i at step t when input j is raised by 1 from step 0 on.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        steps: How many steps to give.

    Returns:
        `(..., steps, m, l)`.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(jplg.step_response(lag, 3)[:, 0, 0])
        [0.  1.  1.5]
    """
    return jnp.cumsum(impulse_response(model, steps), -3)


@public
def frequency_response(model: LinearModel, frequencies: ArrayInput) -> Complex[Array, "... frequencies m l"]:
    """The complex gain `H (exp(i w) I - A)^-1 B + D` at each frequency w, in radians per step.

    The Nyquist frequency is pi. At a pole on the unit circle the gain is not finite.

    Args:
        model: An `LDS` or a `PLG` that is constant in time.
        frequencies: `(k,)`.

    Returns:
        `(..., k, m, l)` complex numbers.

    Example:
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(abs(jplg.frequency_response(lag, [0.0])[0, 0, 0]))
        2.0
    """
    frequencies = jnp.atleast_1d(as_float("frequencies", frequencies))
    if frequencies.ndim != 1:
        raise ValueError(f"frequencies must be a 1-D array; got shape {frequencies.shape}.")
    check_finite("frequencies", frequencies)
    return _gain(*matrices(model), frequencies)


def as_lds(model: Any) -> Any:
    """A linear model in state-space form."""
    if not isinstance(model, LinearModel):
        raise TypeError(f"model must be an LDS or a PLG; got {type(model).__name__}.")
    return model.to_lds()


def constant(lds: LDS, name: str) -> Any:
    """A field that must not vary in time."""
    value = getattr(lds, name)
    if isinstance(value, PerStep):
        raise ValueError(f"model must be constant in time, but its {name} is a PerStep array.")
    return value


def matrices(model: Any) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """A, B, H and D, with zeros for either of B and D that is absent."""
    lds = as_lds(model)
    A, B, H, D = (constant(lds, name) for name in "ABHD")
    if B is None and D is None:
        raise ValueError("model has no inputs, so it has no response to them.")
    inputs = (D if B is None else B).shape[-1]
    B = jnp.zeros((A.shape[-1], inputs), A.dtype) if B is None else B
    D = jnp.zeros((H.shape[-2], inputs), A.dtype) if D is None else D
    batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in (A, B, H, D)))
    return A, jnp.broadcast_to(B, batch + B.shape[-2:]), H, jnp.broadcast_to(D, batch + D.shape[-2:])


@eqx.filter_jit
def _impulse(A: Array, B: Array, H: Array, D: Array, steps: int) -> Array:
    later = jax.lax.scan(lambda state, _: (A @ state, H @ state), B, length=steps - 1)[1]
    return jnp.moveaxis(jnp.concatenate([D[None], later]), 0, -3)


@jax.jit
def _gain(A: Array, B: Array, H: Array, D: Array, frequencies: Array) -> Array:
    A, B, H, D = (matrix[..., None, :, :] for matrix in (A, B, H, D))
    pencil = (
        jnp.exp(1j * frequencies.astype(A.dtype))[:, None, None] * jnp.eye(A.shape[-1], dtype=A.dtype) - A
    )
    return H @ jnp.linalg.solve(pencil, B.astype(pencil.dtype)) + D
