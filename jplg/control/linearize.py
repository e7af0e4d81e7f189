"""The linear model that is tangent to a nonlinear one, at a point or along a path."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jplg.core.checks import ArrayInput, as_float, common_dtype, full_precision
from jplg.core.matrices import read_arrays, symmetrize
from jplg.inference.arguments import check_model, in_precision
from jplg.methods.traced import prepared, shaped
from jplg.models import Model
from jplg.models.functions import NonAdditive
from jplg.models.lds import LDS
from jplg.models.markers import PerStep, values, with_time
from jplg.models.nonlinear import Nonlinear


@full_precision
def linearize(model: Model, x: ArrayInput, u: ArrayInput | None = None) -> LDS:
    """The LDS whose dynamics and sensors agree with the model's to first order about `x` and `u`.

    Its states and inputs are the model's own, not deviations: the offsets hold the difference. Noises are
    taken at the point, and the start is the model's. It has `D` only if `h` uses `u`. A model with no `h`
    has its state read exactly. It is differentiable.

    Args:
        model: A `Nonlinear`. A linear model comes back as an LDS, unchanged.
        x: One state, `(n,)`, or a path, `(..., T, n)`. It may have one more row than `u`, as in a `Plan`.
        u: One input, `(l,)`, or one for each step, `(..., T, l)`. None if the model has no inputs.

    Returns:
        An `LDS`, whose arrays are `PerStep` along a path.

    Example:
        >>> swing = jplg.Nonlinear(f=lambda x, u: jnp.sin(x) + 2 * u, Q=1, initial_mean=0, initial_cov=1)
        >>> tangent = jplg.linearize(swing, [0.0], [0.0])
        >>> print(tangent.A, tangent.B)
        [[1.]] [[2.]]
    """
    sizes, dtype = check_model(model), common_dtype(*jax.tree.leaves(model), x, u)
    known = {"n": model.dim} | ({"l": sizes.inputs} if sizes.inputs else {})
    x = read_arrays(known, x=(as_float("x", x), "n"))["x"].astype(dtype)
    u = None if u is None else read_arrays(known, u=(u, "l"))["u"].astype(dtype)
    if not isinstance(model, Nonlinear):
        return model if isinstance(model, LDS) else model.to_lds()  # type: ignore[attr-defined]
    if u is not None and min(x.ndim, u.ndim) > 1:
        if x.shape[-2] - u.shape[-2] not in (0, 1):
            raise ValueError(f"x has {x.shape[-2]} rows; it must have u's {u.shape[-2]}, or one more.")
        x = x[..., : u.shape[-2], :]
    model = in_precision(model, dtype)
    path = jnp.broadcast_shapes(x.shape[:-1], () if u is None else u.shape[:-1])[-1:]
    for name in "QR":
        if isinstance(cov := getattr(model, name), PerStep) and path and cov.array.shape[-3] < path[0]:
            raise ValueError(f"x has {path[0]} steps, but the model's {name} has only {cov.array.shape[-3]}.")
    return LDS(**_tangent(model, x, u), initial_mean=model.initial_mean, initial_cov=model.initial_cov)


def mean_function(model: Nonlinear, name: str) -> Callable[[Array, Any, Any], Any]:
    """`f` or `h` at step t, as `(x, u, t)`, with its noise at zero."""
    function = prepared(getattr(model, name))
    if not isinstance(function, NonAdditive):
        return lambda x, u, t: function(x, u)
    size = values(model.Q if name == "f" else model.R).shape[-1]
    return lambda x, u, t: function(x, u, jnp.zeros(size, x.dtype))


@jax.jit
@full_precision
def _tangent(model: Nonlinear, x: Array, u: Array | None) -> dict[str, Any]:
    n, identity = model.dim, jnp.eye(model.dim, dtype=x.dtype)
    found = dict(zip(("A", "B", "state_offset", "Q"), _half(model, "f", x, u, n), strict=True))
    if model.h is None:
        return found | {"H": identity, "R": 0 * identity}
    sensor = _half(model, "h", x, u, model.channels)
    return found | dict(zip(("H", "D", "observation_offset", "R"), sensor, strict=True))


def _half(model: Nonlinear, name: str, x: Array, u: Array | None, size: int | None) -> tuple[Any, ...]:
    """The slopes by x and u, the offset and the noise covariance, of the dynamics or of the sensors."""
    source, noise = prepared(getattr(model, name)), "Q" if name == "f" else "R"
    mean, cov, n = mean_function(model, name), getattr(model, noise), x.shape[-1]
    lead = jnp.broadcast_shapes(x.shape[:-1], () if u is None else u.shape[:-1])
    points = jnp.concatenate([jnp.broadcast_to(a, lead + a.shape[-1:]) for a in (x, u) if a is not None], -1)

    def value(z: Array, t: Array, *more: Array) -> Array:
        at = z[:n], None if u is None else z[n:]
        return shaped(name, source(*at, *more) if more else mean(*at, t), (size,), z.dtype)

    def at(z: Array, t: Array) -> tuple[Array, Array, Array, Array]:
        here, slope = value(z, t), jax.jacfwd(value)(z, t)
        mixing, square = jnp.eye(len(here), dtype=z.dtype), (len(here),) * 2
        if isinstance(source, NonAdditive):
            mixing = jax.jacfwd(value, 2)(z, t, jnp.zeros(values(cov).shape[-1], z.dtype))
        parts = [part for part in (cov, getattr(source, "noise_cov", None)) if callable(part)]
        local = [shaped(noise, part(z[:n], None if u is None else z[n:]), square, z.dtype) for part in parts]
        return slope, here - slope @ z, mixing, sum(local, 0 * mixing @ mixing.T)

    times = jnp.arange(lead[-1], dtype=jnp.int32) if lead else jnp.int32(0)
    slope, offset, mixing, total = jnp.vectorize(at, signature="(z),()->(e,z),(e),(e,k),(e,e)")(points, times)
    if not callable(cov):
        fixed = with_time(cov, 2)[..., : lead[-1], :, :] if lead else values(cov)
        total = total + mixing @ fixed @ mixing.mT
    drives = u is not None and (name == "f" or _depends(lambda u: mean(points.ravel()[:n], u, 0), u))
    mark = PerStep if lead else lambda a: a
    total = (PerStep if isinstance(cov, PerStep) else mark)(symmetrize(total))
    return mark(slope[..., :n]), mark(slope[..., n:]) if drives else None, mark(offset), total


def _depends(function: Callable, u: Array) -> bool:
    """Whether the value is computed from the argument at all, which `vmap` can tell while tracing."""
    try:
        jax.eval_shape(jax.vmap(function, out_axes=None), u.reshape(-1, u.shape[-1]))
    except ValueError:
        return True
    return False
