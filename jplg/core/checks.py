"""Turning what users pass into arrays, and checking it where its values are known."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg._jax.placing import put
from jplg._jax.tracing import concrete, eager, is_known

if TYPE_CHECKING:  # No static type covers these forms, so they are checked when they are read.
    ArrayInput = Any
else:

    @runtime_checkable
    class ArrayInput(Protocol):
        """What NumPy can read as numbers: arrays, scalars, nested lists, masked arrays, pandas objects."""


_INTEGER = np.dtype(int)
_MOST_FETCHED = 2**20
_MOST_STORED = 2**33  # 34 GB in float32

# JAX's caches are keyed on it, as they are on the precision itself.
_chosen_precision = jax.make_user_context("highest")

widened = jax.make_user_context(False)
"""Whether this call runs in float64 although its caller's x64 mode is off: see `jplg.core.precision`."""

P = ParamSpec("P")
T = TypeVar("T")


def as_numpy(name: str, value: ArrayInput) -> Float[np.ndarray, "..."]:
    """Read concrete numbers on the host. Masked, `None` and pandas' missing entries become NaN."""
    try:
        if hasattr(value, "to_numpy") and np.asarray(value).dtype == object:
            value = value.to_numpy(dtype=float, na_value=np.nan)
        array: Any = np.ma.asarray(value)
        if array.dtype.kind not in "biufOV":
            raise TypeError(f"its entries have type {array.dtype}")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float32 if float_bytes(array.dtype) == 4 else np.float64)
    except TypeError as error:
        raise TypeError(f"{name} must hold real numbers, got {type(value).__name__}: {error}.") from None
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    return np.asarray(array.filled(np.nan))


def as_float(name: str, value: ArrayInput) -> Float[Array, "..."]:
    """Read numbers as a JAX array of floats, which stays concrete if they were."""
    if value is None:
        raise TypeError(f"{name} must hold real numbers, got None.")
    if concrete(value) and not isinstance(value, jax.Array):
        with jax.ensure_compile_time_eval():
            return put(as_numpy(name, value))
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if array.dtype in (np.float32, np.float64):
        return array
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}.")
    with jax.ensure_compile_time_eval():
        return array.astype(jnp.float32 if float_bytes(array.dtype) else float)


def common_dtype(*values: Any) -> np.dtype:
    """The precision of the float arrays among `values`. Python numbers, lists and integers follow them."""
    dtypes = {np.asarray(value).dtype if hasattr(value, "to_numpy") else _dtype(value) for value in values}
    sizes = set(map(float_bytes, dtypes))
    wide = 8 in sizes or 4 not in sizes or widened.value
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


@functools.cache
def float_bytes(dtype: Any) -> int:
    """8 for a float that needs float64 to hold it, 4 for a shorter one, and 0 for any other type."""
    return (8 if dtype.itemsize >= 8 else 4) * jnp.issubdtype(dtype, jnp.floating)


def _dtype(value: Any) -> Any:
    return _INTEGER if getattr(value, "weak_type", False) else getattr(value, "dtype", _INTEGER)


def cast(array: Any, dtype: Any) -> Any:
    """Change precision, keeping a concrete array concrete under `jit`."""
    if isinstance(array, np.ndarray):
        if array.dtype == dtype:
            return array
        with np.errstate(over="ignore"):  # The caller refuses what became infinite.
            return array.astype(dtype)
    if array.dtype == dtype and not array.weak_type:
        return array
    with jax.ensure_compile_time_eval():
        if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype) and readable(array):
            # It was worked out under `host_float64`, and the default device may have no float64.
            return jax.device_put(cast(np.asarray(array), dtype))
        return array.astype(dtype)


def broadcast_batches(shapes: dict[str, tuple[Any, ...]], advice: str | None = None) -> tuple[Any, ...]:
    """The batch shape of some named arrays."""
    try:
        return jax.lax.broadcast_shapes((), *shapes.values())
    except ValueError:
        found = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        advice = advice or (
            "To pair them, give them the same length. For every pair, give one of them a further axis. "
            "If a model's axis is time, mark that array with jplg.PerStep."
        )
        raise ValueError(
            f"Leading axes are batch axes and must broadcast together, but {found}. {advice}"
        ) from None


def readable(array: Any) -> bool:
    """Whether the values can be read on the host without gathering them from several devices."""
    if isinstance(array, jax.Array):
        return is_known(array) and array.sharding.num_devices == 1
    return concrete(array)


def cheap_to_read(array: Any) -> bool:
    """Whether it is `readable`, and not a large array that would have to be fetched from an accelerator."""
    if not readable(array):
        return False
    remote = isinstance(array, jax.Array) and next(iter(array.devices())).platform != "cpu"
    return not remote or array.size <= _MOST_FETCHED


def check_finite(name: str, array: Float[Array | np.ndarray, "..."]) -> None:
    """Refuse NaN and infinite entries, if the values are known."""
    if readable(array) and not (finite := np.isfinite(np.asarray(array))).all():
        index = first_index(~finite)
        raise ValueError(f"{name} must be finite, got {np.asarray(array)[index]} at index {index}.")


def check_covariance(name: str, cov: Float[Array | np.ndarray, "*batch n n"]) -> None:
    """Refuse a matrix that is not symmetric positive semidefinite, if its values are known."""
    if not readable(cov):
        return
    check_finite(name, cov)
    values = np.asarray(cov, dtype=np.float64)
    variance = np.diagonal(values, axis1=-2, axis2=-1)
    if (variance < 0).any():
        raise ValueError(
            f"{name} must be positive semidefinite, got the variance {variance.min():.3g} on its diagonal."
        )
    scale = np.sqrt(variance)[..., :, None] * np.sqrt(variance)[..., None, :]
    tolerance = covariance_tolerance(cov.dtype)
    if (skew := np.abs(values - values.mT) > tolerance * scale).any():
        index = first_index(skew)
        raise ValueError(
            f"{name} must be symmetric, got {values[index]:.9g} at index {index} "
            f"and {values.mT[index]:.9g} opposite it."
        )
    correlation = np.divide(values, scale, out=2.0 * np.sign(values), where=scale > 0)
    try:
        np.linalg.cholesky(correlation + tolerance / 4 * np.eye(values.shape[-1]))
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} must be positive semidefinite, got an indefinite matrix: "
            f"scaled to unit diagonal, it has the eigenvalue {np.linalg.eigvalsh(correlation).min():.3g}."
        ) from None


def covariance_tolerance(dtype: Any) -> float:
    """How far rounding may leave a correlation matrix from symmetric positive semidefinite.

    A float64 matrix is allowed the rounding of float32, since it may have been computed or stored in that.
    """
    return 1e-6 if dtype == jnp.float64 else 1e-4


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Read a whole number that sets a shape."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer (static under jit), got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if value >= 2**31:
        raise ValueError(f"{name} must be below 2**31, the most that jplg counts to; got {value:,}.")
    return int(value)


def check_room(names: str, numbers: int) -> None:
    """Refuse a result that no device would hold. Under a trace it may never be stored, so it passes."""
    if eager() and numbers > _MOST_STORED:
        raise ValueError(
            f"With this {names} the work would hold {numbers:.2g} numbers, of at most {_MOST_STORED:.2g}. "
            "Ask for less at a time."
        )


def shaped(name: str, value: Any, shape: tuple[int | None, ...], dtype: Any, reason: str = "") -> Any:
    """What a function returned, if it has the shape wanted. A scalar stands for one entry."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must return one array, got {eqx.tree_pformat(value)}.") from None
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must return real numbers, got {array.dtype}.")
    found = array.shape
    if array.size == 1 and array.ndim < len(shape):
        array = array.reshape((1,) * len(shape))
    if array.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True)):
        wanted = "a vector" if None in shape else f"shape {shape}"
        raise ValueError(f"{name} must return {wanted}{reason}, got shape {found}.")
    return array.astype(dtype)


def callers_precision() -> AbstractContextManager[None]:
    """Inside `full_precision`, restore any precision that the caller chose, for their own function."""
    return jax.default_matmul_precision(_chosen_precision.value)


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Trace a function under the settings that the library is written for, whatever the caller's are.

    Float32 products are exact, where accelerators would round their operands. Batch axes broadcast, and NaN
    marks a missing reading, so JAX's checks against those are for the caller's code and not for this.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if (chosen := jax.default_matmul_precision.value) not in (None, "highest"):
            with _chosen_precision(chosen), jax.default_matmul_precision("highest"):
                return wrapped(*args, **kwargs)
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
        ):
            return function(*args, **kwargs)

    return wrapped
