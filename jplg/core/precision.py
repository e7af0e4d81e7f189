"""Computing with the digits that the user gave, although JAX's x64 mode may be off.

Inside the library every array is JAX's, in one precision. The difference is made where a call enters:

- A model holds float64 as read-only NumPy arrays, since JAX would round it.
- A plain call on a CPU runs with x64 mode on if its data are float64. Any other call rounds the model.
- Results go back as float32 JAX arrays if that loses nothing that matters, and as NumPy's otherwise.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from jplg._jax.placing import can_change, committed_device, default_platform, frozen, has_one_device, placed
from jplg._jax.private import remember_by_precision
from jplg._jax.tracing import concrete, eager
from jplg.core.backend import AnyArray, host_float64, once_per_model, sample_leaves
from jplg.core.checks import (
    ArrayInput,
    as_float,
    as_numpy,
    cast,
    float_bytes,
    full_precision,
    readable,
    widened,
)
from jplg.core.printing import Printable
from jplg.core.pytrees import replaced

P = ParamSpec("P")
T = TypeVar("T")

_NEGLIGIBLE = 1e-3
"""The error that rounding may add to a result: in its standard deviations, or in its units if it has none."""

_FLOAT32 = np.finfo(np.float32)
_LARGEST_ROUNDED = _NEGLIGIBLE / (float(_FLOAT32.eps) / 2)
_ROWS_EXAMINED = 32

_inside = contextvars.ContextVar("inside", default=False)
_for_the_user = contextvars.ContextVar("for_the_user", default=False)


class Result(Printable):
    """A result that may be rounded to float32. Models and beliefs never are, since work goes on from them."""

    @property
    def _survives_rounding(self) -> bool:
        """Whether float32 holds all that matters of its arrays, which are NumPy's."""
        return True


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that users call. It computes in the precision of their data, and on their device."""
    return _entered(function, builds=False)


def public_verb(function: Callable[P, T]) -> Callable[P, T]:
    """As `public`, for a function that hands on the kernel's results without computing on them."""
    return _entered(function, builds=False, passes_on=True)


def stays_on_host() -> bool:
    """Whether the kernel's results go straight back to a user, who is to get NumPy's or rounded copies."""
    return _for_the_user.get()


def public_builder(function: Callable[P, T]) -> Callable[P, T]:
    """As `public`, for a function that makes or reads a model. Its float64 is never rounded."""
    return _entered(function, builds=True)


def _entered(function: Callable[P, T], builds: bool, passes_on: bool = False) -> Callable[P, T]:
    inner: Callable[..., T] = full_precision(function)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        args, kwargs = tuple(map(_for_jax, args)), {name: _for_jax(a) for name, a in kwargs.items()}
        return inner(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _inside.get():
            return run(args, kwargs)
        with _setting(_inside, True):
            if not eager() or (jax.enable_x64.value and has_one_device()):
                return run(args, kwargs)
            given = [part for argument in (*args, *kwargs.values()) for part in _parts(argument)]
            arrays = [leaf for leaves, _ in given for leaf in leaves if isinstance(leaf, jax.Array)]
            device = committed_device(arrays)
            on_cpu = (default_platform() if device is None else device.platform) == "cpu"
            plain = not jax.enable_x64.value and (on_cpu or builds) and all(map(readable, arrays))
            if plain and _is_float64(given):
                remember_by_precision()
                try:
                    with (
                        widened(True),
                        _setting(_for_the_user, passes_on),
                        jax.enable_x64(True) if on_cpu else host_float64(),
                    ):
                        found = jax.tree.map(_on_host, run(args, kwargs))
                    return _handed_back(found if builds else _rounded(found), device)
                except (TypeError, jax.errors.JaxRuntimeError) as error:
                    # A user's function may insist on float32, as a convolution with float32 weights does.
                    if not ("float32" in str(error) and "float64" in str(error)):
                        raise
            found = run(args, kwargs)
            return found if device is None else _with_arrays(found, lambda a: jax.device_put(a, device))

    return call


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _holds_modules(argument: Any) -> bool:
    """Whether it is a container that may hold models or parameters, and not a long list of data."""
    is_list = type(argument) in (list, tuple) and argument and isinstance(argument[0], eqx.Module)
    return bool(is_list) or type(argument) is dict


def _parts(argument: Any) -> list[tuple[list[Any], bool]]:
    """The leaves that tell an argument's precision, and whether they are a model's, as against data."""
    if _holds_modules(argument):
        return [part for node in eqx.tree_flatten_one_level(argument)[0] for part in _parts(node)]
    if isinstance(argument, list):
        return [(argument if argument and hasattr(argument[0], "shape") else [argument], False)]
    return [(sample_leaves(argument), isinstance(argument, eqx.Module))]


def _is_float64(given: list[tuple[list[Any], bool]]) -> bool:
    """The data's float arrays decide. Failing those, lists and integers are float64; then models decide."""
    data, models = set[int](), set[int]()
    for leaves, is_model in given:
        (models if is_model else data).update(map(_digits, leaves))
    if data & {4, 8}:
        return 8 in data
    return 0 in data or 8 in models or 4 not in models


def _digits(leaf: Any) -> int:
    """4 or 8 for floats, 0 for other numbers on the host, and -1 for anything else."""
    if isinstance(leaf, list):
        return 0
    dtype = np.asarray(leaf).dtype if hasattr(leaf, "to_numpy") else getattr(leaf, "dtype", None)
    if dtype is None:
        return -1
    return float_bytes(dtype) or -isinstance(leaf, jax.Array)


def _for_jax(argument: Any) -> Any:
    if _holds_modules(argument):
        return jax.tree.map(_for_jax, argument, is_leaf=lambda node: node is not argument)
    if not isinstance(argument, eqx.Module) or getattr(argument, "holds_numpy", False):
        return argument
    return next(iter(_conversion(argument)), argument)


@once_per_model
def _conversion(module: eqx.Module) -> list[Any]:
    """In a list, the module with JAX's arrays; or nothing if it has them, so as not to keep it alive."""

    def convert(leaf: Any) -> Any:
        if not eqx.is_array(leaf) or not float_bytes(leaf.dtype):
            return leaf
        if widened.value:
            return cast(as_float("model", leaf), np.dtype(np.float64))
        return leaf if isinstance(leaf, jax.Array) else as_float("model", leaf)

    converted = jax.tree.map(convert, _with_floats(module))
    pairs = zip(jax.tree.leaves(converted), jax.tree.leaves(module), strict=True)
    return [] if all(new is old for new, old in pairs) else [converted]


def _with_floats(node: Any) -> Any:
    """`eqx.tree_at` can put integers or Python numbers where a model's constructor would have made floats."""
    if not _is_model(node):
        return node

    def as_floats(name: str, leaf: Any) -> Any:
        if _is_model(leaf):
            return _with_floats(leaf)
        return leaf if eqx.is_inexact_array(leaf) else as_float(name, leaf)

    fields = {name: field for name in node.float_fields if not callable(field := getattr(node, name))}
    return replaced(
        node,
        **{
            name: jax.tree.map(functools.partial(as_floats, name), field, is_leaf=_is_model)
            for name, field in fields.items()
        },
    )


def _is_model(node: Any) -> bool:
    return hasattr(type(node), "float_fields")


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        # Counts and flags would only come back to where they are.
        stays = leaf.dtype in (np.int32, np.bool_) and has_one_device() and not leaf.committed
        return leaf if stays else np.asarray(leaf)
    return leaf.copy() if can_change(leaf) else leaf


def _with_arrays(tree: T, function: Callable[[Any], Any]) -> T:
    return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def _handed_back(found: T, device: Any) -> T:
    """NumPy's results of a float64 call, as a caller whose x64 mode is off gets them."""
    leaves, structure = jax.tree.flatten(found)
    narrow = {}
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, np.ndarray):
            continue
        if leaf.dtype in (np.float64, np.complex128):
            leaves[place] = frozen(leaf)
        else:
            narrow[place] = leaf
    for place, array in placed(narrow, device).items():
        leaves[place] = array
    return jax.tree.unflatten(structure, leaves)


def _rounded(found: Any) -> Any:
    if isinstance(found, np.ndarray):
        return _as_float32(found)[0] if _fits(found, _LARGEST_ROUNDED) else found
    if isinstance(found, dict):
        return {name: _rounded(part) for name, part in found.items()}
    if isinstance(found, tuple):
        return getattr(type(found), "_make", tuple)(map(_rounded, found))
    if not isinstance(found, Result) or not found._survives_rounding:
        return found
    fields, structure = eqx.tree_flatten_one_level(found)
    # A total, which has no axes but the batch's, has no deviation to be compared with.
    batch = np.ndim(getattr(found, "status", 0))
    wide = {
        place: field
        for place, field in enumerate(fields)
        if isinstance(field, np.ndarray) and (field.ndim != batch or _fits(field, _LARGEST_ROUNDED))
    }
    for place, array in zip(wide, _as_float32(*wide.values()), strict=True):
        fields[place] = array
    return jax.tree.unflatten(structure, fields)


def _as_float32(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """All of them rounded, or none if one is beyond the range of float32."""
    events: list[str] = []
    with np.errstate(all="call", call=lambda event, _: events.append(event)):
        narrow = tuple(a.astype(jax.dtypes.canonicalize_dtype(a.dtype), copy=False) for a in arrays)
    return arrays if events and not all(_fits(a, float(_FLOAT32.max)) for a in arrays) else narrow


def _fits(array: np.ndarray, largest: float) -> bool:
    """Whether it stays under a size, and is not so small throughout that float32 would make it zero."""
    if array.dtype.kind not in "fc":
        return True
    sizes = np.abs(array.ravel()[:: max(1, array.size // 2**16) | 1])
    size = sizes.max(initial=0, where=np.isfinite(sizes))
    return bool(size == 0 or _FLOAT32.tiny / _FLOAT32.eps < size < largest)


@np.errstate(all="ignore")
def survives_rounding(series: Float[AnyArray, "... T k"], cov: Any = None) -> bool:
    """Whether rounding a series to float32 is negligible beside its uncertainty.

    Args:
        series: Its values.
        cov: Its covariances, or a column of variances, at each step. Without them, or where they are zero,
            how much its own steps differ from one another stands in for a deviation.
    """
    every = slice(None, None, -max(1, series.shape[-2] // _ROWS_EXAMINED))
    sizes, scale = np.abs(series[..., every, :]), np.array(np.nan)
    if isinstance(cov, np.ndarray) and cov.shape[-2] == series.shape[-1]:
        cov = cov[..., every, :, :]
        scale = np.sqrt(cov[..., 0] if cov.shape[-1] == 1 else cov.diagonal(0, -2, -1))
        if cov.shape[-1] > 1 and _nearly_dependent(cov[..., 0, :, :], scale[..., 0, :]):
            return False
    # A deviation of this size is the rounding of float64, in something that is known exactly.
    if not (uncertain := scale > 1e-12 * sizes).all():
        bends = np.abs(np.diff(series[..., :_ROWS_EXAMINED, :], 2, axis=-2))
        own = np.fmax.reduce(bends, -2, initial=0)[..., None, :]
        scale = np.where(uncertain, scale, np.where(own > 1e-12 * sizes, own, 1))
    return not (sizes > _LARGEST_ROUNDED * scale).any()


def _nearly_dependent(cov: np.ndarray, deviations: np.ndarray) -> bool:
    """Whether some combination of two variables has a variance that only float64 can tell from zero."""
    apart = 1 - np.abs(cov / deviations[..., None] / deviations[..., None, :])
    return bool(((apart > 1e-13) & (apart < _FLOAT32.eps)).any())


def keeps_digits(value: ArrayInput) -> bool:
    """Whether a model that is being built must hold this in NumPy, since JAX would round it."""
    if jax.enable_x64.value or _inside.get() or isinstance(value, jax.Array) or value is None:
        return False
    return eager() and concrete(value) and _digits(value) != 4


def as_parameter(name: str, value: ArrayInput) -> Float[AnyArray, "..."]:
    """A model's own copy of an array, with all its digits."""
    return frozen(np.array(as_numpy(name, value), float)) if keeps_digits(value) else as_float(name, value)


def like_before(model: T, before: PyTree) -> T:
    """A fitted model in which the arrays that were float32 are so again, where they hold no large offset."""

    def restored(new: Any, old: Any) -> Any:
        was_narrow = isinstance(old, jax.Array) and old.dtype == np.float32
        rounds = was_narrow and isinstance(new, np.ndarray) and _fits(new, _LARGEST_ROUNDED)
        return jax.device_put(_as_float32(new)[0]) if rounds else new

    leaves, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(structure, map(restored, leaves, jax.tree.leaves(before)))


def rounded_mean(
    mean: Float[AnyArray, "... n"], variance: Callable[[], AnyArray]
) -> Float[AnyArray, "... n"]:
    """A belief's mean as its caller gets it."""
    if not isinstance(mean, np.ndarray) or _inside.get() or jax.enable_x64.value:
        return mean
    if not survives_rounding(mean[..., None, :], np.asarray(variance())[..., None, :, None]):
        return mean
    with jax.ensure_compile_time_eval():
        return _handed_back(_as_float32(mean)[0], None)
