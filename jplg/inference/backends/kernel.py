"""A linear pass on the native kernel: forward, and its adjoint."""

import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg._jax.deferred import Shapes
from jplg._jax.vanishing import scaled
from jplg._native import library
from jplg.core.lanes import summed_to
from jplg.inference.posing import Arrays, batch_of, without

_DIFFUSE = {"directions", "information", "information_slack", "sums", "sums_slack", "volume"}

_SLACKS = {f"{end}{name}_slack": end + name for end in ("", "final_") for name in ("information", "sums")}
"""These carry the derivatives of arrays that are constant. The kernel knows both by the same name."""

_FEW_DERIVATIVES = 2**26
"""Each trajectory's derivatives may together take this many numbers, or four times the problem's."""


def run(verb: str, arrays: Arrays, shapes: dict[str, tuple[int, ...]]) -> Arrays:
    """The results of these shapes, which begin with the batch's axes and must include the status."""
    unread = {"seen", *_SLACKS}
    unread |= {"Q", "R", "cross_cov"} if "noise_root" in arrays else set()
    unread |= {"initial_cov"} if "initial_root" in arrays else set()
    rank, y = len(shapes["status"]), arrays["y"]
    slack = [name for name in shapes if name.endswith("_slack")]
    found = library.call(
        verb,
        {name: array for name, array in arrays.items() if name not in unread},
        {name: _in_full(name, shape, rank) for name, shape in shapes.items() if name not in slack},
    )
    zeros = np.zeros if isinstance(y, np.ndarray) else jnp.zeros
    return {
        name: zeros(shape, y.dtype) if name in slack else found[name].reshape(shape)
        for name, shape in shapes.items()
    }


def _in_full(name: str, shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """A result's shape as `(*batch, steps, rows, columns)`."""
    shape = (*shape[:rank], 1, *shape[rank:]) if name.startswith("final") else shape
    return shape + (1,) * (rank + 3 - len(shape))


def score_shapes(arguments: Shapes, moving: Collection[str]) -> Shapes:
    """Those of each trajectory's derivatives of its log-likelihood, or none if the kernel declines."""
    names = {"initial_cov" if name == "initial_root" else name for name in moving}
    shapes = _derivative_shapes(arguments, names, 0) if _DIFFUSE.isdisjoint(moving) else {}
    return {name: jax.ShapeDtypeStruct(shape, arguments["y"].dtype) for name, shape in shapes.items()}


def _derivative_shapes(arguments: Shapes, names: Collection[str], more: int) -> dict[str, tuple[int, ...]]:
    batch = batch_of(arguments)
    shapes = {f"by_{name}": batch + a.shape[-3:] for name, a in arguments.items() if name in names}
    if not all(isinstance(size, int) for a in arguments.values() for size in a.shape):
        return {}  # They are symbols under `jax.export`.
    limit = max(_FEW_DERIVATIVES, 4 * (more + sum(a.size for a in arguments.values())))
    return shapes if sum(map(math.prod, shapes.values())) <= limit else {}


def by_scores(arrays: Arrays, scores: Arrays) -> Array:
    """A function with the log-likelihood's first derivatives. A failed trajectory's scores are NaN."""
    if "initial_root" in arrays:
        # A NaN root must fail by its status alone, and not also spoil the gradient of a batch.
        root = jnp.where(jnp.isfinite(arrays["initial_root"]), arrays["initial_root"], 0)
        arrays = arrays | {"initial_cov": arrays["initial_cov"] + root @ root.mT}
    terms = (scaled(jnp.broadcast_to(arrays[name[3:]], a.shape), a) for name, a in scores.items())
    return functools.reduce(jnp.add, (term.sum((-3, -2, -1)) for term in terms))


def pull_back(verb: str, arrays: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes) -> Arrays | None:
    """From derivatives by the results of a verb, to those by its arguments."""
    wanted, cotangents = (without(given, *_SLACKS.values()) for given in (wanted, cotangents))
    cotangents = {_SLACKS.get(name, name): a for name, a in cotangents.items()}
    names = {name: _SLACKS.get(name, name) for name in wanted}
    shapes = _derivative_shapes(arrays, names.values(), sum(a.size for a in cotangents.values()))
    if not shapes or ("directions" in arrays and "standardized_residual" in cotangents):
        return None
    batch = record["status"].shape

    def adjoint(verb: str, cotangents: Arrays) -> Arrays:
        given = {
            f"by_{name}": a.reshape(_in_full(name, a.shape, len(batch))) for name, a in cotangents.items()
        }
        if "final_root" in record:
            given["final_root"] = record["final_root"][..., None, :, :]
        given["initial_status"] = record["status"][..., None, None, None]
        return run(verb, arrays | given, shapes | {"status": batch})

    parts = []
    if (weight := cotangents.pop("log_likelihood", None)) is not None:
        weights = jnp.broadcast_to(weight[..., None], (*batch, arrays["y"].shape[-3]))
        if verb == "filter":
            cotangents["step_log_likelihood"] = weights + cotangents.get("step_log_likelihood", 0)
        else:
            parts.append(adjoint("filter", {"step_log_likelihood": weights}))
    parts += [adjoint(verb, cotangents)] if cotangents else []
    if not parts:
        return {}
    return {
        name: summed_to(functools.reduce(jnp.add, (part[f"by_{names[name]}"] for part in parts)), a.shape)
        for name, a in wanted.items()
    }
