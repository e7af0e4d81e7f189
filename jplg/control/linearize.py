"""The linear model that is tangent to a nonlinear one, at a point or along a path."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, as_float, common_dtype, full_precision, shaped
from jplg.core.geometry import Geometry
from jplg.core.matrices import read_arrays, symmetrize
from jplg.core.precision import public_builder
from jplg.inference.arguments import check_model, in_precision, refuse_switching
from jplg.methods.traced import prepared
from jplg.models.functions import NonAdditive
from jplg.models.lds import LDS
from jplg.models.markers import PerStep, values, with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel


@public_builder
def linearize(model: LinearModel | Nonlinear, x: ArrayInput, u: ArrayInput | None = None) -> LDS:
    """The LDS whose dynamics and sensors agree with the model's to first order about `x` and `u`.

    Its states and inputs are the model's own, not deviations: the offsets hold the difference. Noises are
    taken at the point, and the start is the model's. It has `D` only if `h` uses `u`. A model with no `h`
    has its state read exactly. A quaternion becomes three rows: the rotation vector from the point's.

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
    refuse_switching(model, "linearize")
    sizes, dtype = check_model(model), common_dtype(*jax.tree.leaves(model), x, u)
    known = {"n": model.dim} | ({"l": sizes.inputs} if sizes.inputs else {})
    x = read_arrays(known, x=(as_float("x", x), "n"))["x"].astype(dtype)
    u = None if u is None else read_arrays(known, u=(u, "l"))["u"].astype(dtype)
    if not isinstance(model, Nonlinear):
        return model if isinstance(model, LDS) else model.to_lds()  # type: ignore[return-value]
    rows = [a.shape[-2] for a in (x, u) if a is not None and a.ndim > 1]
    if rows and rows[0] - rows[-1] not in (0, 1):
        raise ValueError(f"x has {rows[0]} rows; it must have u's {rows[-1]}, or one more.")
    if model.steps is not None and model.steps < (rows[-1] if rows else 0):
        raise ValueError(f"x has {rows[-1]} steps, but the model's PerStep arrays have only {model.steps}.")
    return LDS(**_tangent(in_precision(model, dtype), x, u, rows[-1] if rows else model.steps))


def mean_function(model: Nonlinear, name: str) -> Callable[[Array, Any, Any], Any]:
    """`f` or `h` at step t, as `(x, u, t)`, with its noise at zero."""
    if name == "f" and model.dt is not None:
        return lambda x, u, t: model.at(t).f(x, u)
    function = prepared(getattr(model, name))
    if not isinstance(function, NonAdditive):
        return lambda x, u, t: function(x, u)
    size = values(model.Q if name == "f" else model.R).shape[-1]
    return lambda x, u, t: function(x, u, jnp.zeros(size, x.dtype))


@jax.jit(static_argnums=3)
@full_precision
def _tangent(model: Nonlinear, x: Array, u: Array | None, steps: int | None) -> dict[str, Any]:
    """The arguments of the LDS, along so many steps if that is not None."""
    chart, t = Geometry(rotations=model.state_rotations), jnp.arange(steps or 1, dtype=jnp.int32)
    points = jnp.take(jnp.atleast_2d(x), jnp.stack([t, t + 1], -1), axis=-2, mode="clip")
    u = None if u is None else jnp.atleast_2d(u)
    found = dict(zip(("A", "B", "state_offset", "Q"), _half(model, "f", points, u), strict=True))
    if model.h is not None:
        found |= dict(zip(("H", "D", "observation_offset", "R"), _half(model, "h", points, u), strict=True))
    for name, array in found.items():
        if array is not None:
            found[name] = PerStep(array) if steps else jnp.squeeze(array, -2 if "offset" in name else -3)
    if model.h is None:
        found["H"] = jnp.eye(model.freedom, dtype=x.dtype)
        found["R"] = 0 * found["H"]
    local = jnp.vectorize(lambda a, b: chart.minus(a, chart.split(b)[0]), signature="(n),(n)->(d)")
    return found | {
        "initial_mean": local(model.initial_mean, points[..., 0, 0, :]),
        "initial_cov": model.initial_cov,
    }


def _half(model: Nonlinear, name: str, points: Float[Array, "... T 2 n"], u: Array | None) -> tuple[Any, ...]:
    """The slopes by x and u, the offset and the noise, of f or of h, from each point and the next."""
    noise, size = ("Q", model.dim) if name == "f" else ("R", model.channels)
    mean, chart, d = mean_function(model, name), Geometry(rotations=model.state_rotations), model.freedom
    source = prepared(getattr(model.at(0), name))

    def at(points: Array, inputs: Array, t: Array) -> tuple[Array, Array, Array, Array]:
        (anchor, step), after = chart.split(points[0]), chart.split(points[1])[0]

        def value(z: Array, *drawn: Array) -> Array:
            x, given = chart.plus(anchor, z[:d]), None if u is None else z[d:]
            found = shaped(name, source(x, given, *drawn) if drawn else mean(x, given, t), (size,), z.dtype)
            if name == "h":
                sensors = Geometry(rotations=model.observation_rotations)
                return sensors.minus(
                    found, sensors.split(mean(points[0], None if u is None else inputs, t))[0]
                )
            return chart.minus(found, after)

        z, cov = jnp.concatenate([step, inputs]), getattr(model.at(t), noise)
        here, slope = value(z), jax.jacfwd(value)(z)
        mixing = jnp.eye(len(here), dtype=z.dtype)
        if isinstance(source, NonAdditive):
            mixing = jax.jacfwd(value, 1)(z, jnp.zeros(cov.shape[-1], z.dtype))
        parts = [part for part in (cov, getattr(source, "noise_cov", None)) if callable(part)]
        local = [
            shaped(noise, part(points[0], None if u is None else inputs), mixing.shape, z.dtype)
            for part in parts
        ]
        return slope, here - slope @ z, mixing, sum(local, 0 * mixing @ mixing.T)

    t, inputs = jnp.arange(points.shape[-3], dtype=jnp.int32), points[..., 0, :0] if u is None else u
    each = jnp.vectorize(at, signature="(p,n),(l),()->(e,z),(e),(e,k),(e,e)")
    slope, offset, mixing, total = each(points, inputs, t)
    if not callable(getattr(model.at(0), noise)):
        total = total + mixing @ with_time(getattr(model, noise), 2)[..., : len(t), :, :] @ mixing.mT
    drives = u is not None and (name == "f" or _depends(lambda u: mean(points.ravel()[: model.dim], u, 0), u))
    return slope[..., :d], slope[..., d:] if drives else None, offset, symmetrize(total)


def _depends(function: Callable, u: Array) -> bool:
    """Whether the value is computed from the argument at all, which `vmap` can tell while tracing."""
    try:
        jax.eval_shape(jax.vmap(function, out_axes=None), u.reshape(-1, u.shape[-1]))
    except ValueError:
        return True
    return False
