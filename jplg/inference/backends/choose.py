"""A linear pass, on the back end that suits it; and the user's say in which that is."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg._jax.deferred import Operation, Shapes, Target, call, choice, deferred, in_float64, path_on
from jplg._jax.placing import default_platform
from jplg._jax.tracing import eager, is_known
from jplg._jax.vanishing import change, with_derivatives
from jplg._native import library
from jplg.core.backend import sample_leaves
from jplg.core.checks import readable
from jplg.inference import passes
from jplg.inference.backends import chunks, kernel
from jplg.inference.batch import Batched, mesh_of, on_each_device
from jplg.inference.posing import FOR_COVARIANCES, Arrays, batch_of, without
from jplg.inference.schemes.kalman import Kalman
from jplg.inference.schemes.system import final_arrays

Choice = Literal["auto", "scan", "accelerator", "native"]
Core = Mapping[str, tuple[Any, ...]]
"""The shapes of one trajectory's results."""

_FEW_ROWS = 9
"""With up to this many states and channels, an accelerator gains nothing by sharing covariances."""


def using(path: Choice) -> AbstractContextManager[None]:
    """Force a path within a `with` block. All paths give the same answers, so nobody has to.

    Args:
        path: "scan" for the pure JAX scan that defines the answers; "accelerator" for what a GPU or TPU
            would run, on any platform; "native" for the CPU kernel, and an error if that was not built; or
            "auto" for the library's choice. What a path does not serve runs on the scan.

    Returns:
        A context manager.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0.1, R=1, initial_mean=0, initial_cov=1)
        >>> with jplg.using("scan"):
        ...     print(f"{jplg.log_likelihood(level, [4.0, 6.0]):.3f}")
        -11.419
    """
    if path not in get_args(Choice):
        raise ValueError(f"path must be one of {', '.join(map(repr, get_args(Choice)))}; got {path!r}.")
    if path == "native" and library.load() is None:
        raise RuntimeError("The native kernel was not built. Install jplg again, with GCC or Clang at hand.")
    return choice(path)


def is_direct(*problem: Any) -> bool:
    """Whether a linear problem can be posed in NumPy and handed to the kernel, with nothing compiled."""
    if not eager() or path_on(default_platform()) != "native":
        return False
    return all(isinstance(a, np.ndarray) or (is_known(a) and readable(a)) for a in sample_leaves(*problem))


def linear_pass(
    verb: str, arrays: Arrays, own: Core, covs: Core | None = None, regular: bool = False
) -> Arrays:
    """Run a posed problem. Besides what is asked for, it gives the `log_likelihood` and the `status`.

    Args:
        verb: "log_likelihood", "filter", "forecast" or "smooth". In NumPy also "scores": the first, with
            each trajectory's derivatives, which are named as `by_A` is.
        arrays: The problem. If it is in NumPy, so are the results.
        own: The results that each trajectory has its own of.
        covs: The covariances, which are stored once for trajectories that share them.
        regular: Whether all trajectories have the same gaps.
    """
    batch = batch_of(arrays)
    shapes = {name: batch + shape for name, shape in {"log_likelihood": (), "status": (), **own}.items()}
    if covs:
        few = _batch_of_covariances(arrays) if regular else batch
        shapes |= {name: (1,) * (len(batch) - len(few)) + few + shape for name, shape in covs.items()}
    if isinstance(arrays["y"], np.ndarray):
        return kernel.run(verb, arrays, shapes)

    def on_one_device(arrays: Arrays, shapes: dict[str, tuple[int, ...]]) -> Arrays:
        dtype = arrays["y"].dtype
        results: Shapes = {
            name: jax.ShapeDtypeStruct(a, np.int32 if name == "status" else dtype)
            for name, a in shapes.items()
        }
        operation = _LinearPass(verb, results)
        if choice.value == "scan":  # With nothing to decide, a gradient need not run the forward pass twice.
            return operation.define(Target("scan", False), arrays, {})
        found = call(operation, arrays, results)
        if verb == "filter" and "directions" in arrays:  # What is infinite has no derivative.
            found |= {
                name: with_derivatives(a := found[name], jnp.where(jnp.isinf(a), 0, a)) for name in covs or ()
            }
        return found

    if mesh_of(arrays) is None:
        return on_one_device(arrays, shapes)
    return on_each_device(
        lambda size, arrays: on_one_device(
            arrays, {name: (size, *a[len(batch) :]) for name, a in shapes.items()}
        ),
        {name: Batched(array, 3) for name, array in arrays.items()},
        batch,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _LinearPass(Operation):
    """The Kalman scheme's scan defines it. On a CPU the kernel gives its values and its gradients."""

    verb: str
    results: Shapes

    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        """On a CPU it runs in float64, in which an ill-conditioned covariance keeps its derivatives."""
        scanned = functools.partial(self._scanned, Kalman)
        if target.path != "native" or arguments["y"].dtype != np.float32:
            return scanned(arguments, record)
        status = call(self, jax.lax.stop_gradient(arguments), self.results)["status"]
        failing = arguments | {"initial_status": status[..., None, None, None]}
        found = in_float64(functools.partial(scanned, wide=True), self.results, failing, record)
        if "final_directions" in found:  # Rounding decides their coordinates.
            narrow = deferred(lambda _, *given: scanned(*given), self.results, arguments, record)
            found |= {name: a for name, a in narrow.items() if name.startswith("final")}
        return found

    def _scanned(self, kind: type[Kalman], arguments: Arrays, record: Arrays, wide: bool = False) -> Arrays:
        ahead = self.results["observation_mean"].shape[-2] if self.verb == "forecast" else 0
        scheme, (problem, batch, cost) = kind.of(arguments, ahead)
        problem = jax.tree.map(_widened, problem) if wide else problem
        found, nan = passes.run_pass(self.verb, scheme, (problem, batch, cost), ahead)
        found |= final_arrays(found.pop("state")) if "state" in found else {}
        found = passes.with_nan(
            {name: _fitted(found[name], a.shape) for name, a in self.results.items()}, nan
        )
        found = {name: a.astype(self.results[name].dtype) for name, a in found.items()}
        return with_root(found, record["final_root"]) if "final_root" in record else found

    def _in_jax(self, target: Target, arguments: Arrays, record: Arrays, differentiated: bool) -> Arrays:
        """The scan. On an accelerator, time is cut into chunks or covariances are shared, if either pays."""
        scanned = functools.partial(self._scanned, record=record)
        if _is_long(target, arguments) and not (differentiated and self.verb == "smooth"):
            return scanned(chunks.DifferentiatedInChunks if differentiated else chunks.InChunks, arguments)
        if not _shares(target, arguments) or "seen" in arguments:
            return scanned(Kalman, arguments)
        complete = arguments | {"seen": jnp.ones(arguments["y"].shape[-3:], bool)}
        branches = (functools.partial(scanned, Kalman, given) for given in (arguments, complete))
        return jax.lax.cond(jnp.isnan(arguments["y"]).any(), *branches)

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        scores = {name[3:]: a for name, a in wanted.items() if name.startswith("by_")}
        if target.path == "native":
            shapes = {name: a.shape for name, a in wanted.items()} | {"status": self.results["status"].shape}
            return kernel.run("scores" if scores else self.verb, arguments, shapes)
        if not scores or _shares(target, arguments):
            unused = {f"by_{name}": jnp.zeros(a.shape, a.dtype) for name, a in scores.items()}
            return self._in_jax(target, arguments, {}, False) | unused

        def total(own: Arrays) -> tuple[Array, Arrays]:
            found = self._in_jax(target, arguments | own, {}, True)
            return found["log_likelihood"].sum(), found

        own = {name: jnp.broadcast_to(arguments[name], a.shape) for name, a in scores.items()}
        by, found = jax.grad(total, has_aux=True)(own)
        return found | {f"by_{name}": a for name, a in by.items()}

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        """Each trajectory's derivatives of its log-likelihood come with the value, in one call."""
        if self.verb == "log_likelihood" and (scores := kernel.score_shapes(arguments, moving)):
            return scores
        return {name: a for name, a in self.results.items() if name in ("status", "final_root")}

    def linearize(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays | None:
        if "status" not in record and not _shares(target, arguments):
            return {"log_likelihood": kernel.by_scores(arguments, record)}
        return None if target.path == "native" else self._in_jax(target, arguments, record, True)

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays | None:
        if target.path != "native" or "status" not in record:
            return None
        return kernel.pull_back(self.verb, arguments, record, without(cotangents, "final_scale"), wanted)


def _is_long(target: Target, arrays: Arrays) -> bool:
    sizes = arrays["y"].shape[-3], math.prod(batch_of(arrays)), arrays["A"].shape[-1]
    return target.path == "accelerator" and "directions" not in arrays and chunks.suits(*sizes)


def _shares(target: Target, arrays: Arrays) -> bool:
    """Whether the scan gains by running one model's covariances once, unless the gaps differ."""
    if target.path == "native" or not math.prod(_batch_of_covariances(arrays)) == 1 != math.prod(
        batch_of(arrays)
    ):
        return False
    return "seen" in arrays if target.path == "scan" else sum(arrays["H"].shape[-2:]) > _FEW_ROWS


def _batch_of_covariances(arrays: Arrays) -> tuple[int, ...]:
    """That of the covariances, if all trajectories have the same gaps."""
    return batch_of({name: a for name, a in arrays.items() if name in FOR_COVARIANCES})


def _widened(leaf: Batched) -> Batched:
    return Batched(leaf.array.astype(np.float64), leaf.core) if leaf.array.dtype == np.float32 else leaf


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    """The scan shares covariances along all of the batch's axes or along none."""
    if shared := tuple(axis for axis, size in enumerate(shape) if size == 1 != array.shape[axis]):
        array = jnp.nanmax(array, shared, keepdims=True)  # They are equal, but for those that failed.
    return jnp.broadcast_to(array, shape)


def with_root(found: Arrays, root: Array) -> Arrays:
    """The last belief's derivatives, for the root that was given out.

    Where a covariance is singular, rounding decides its root, so two runs may find different ones.
    """
    own = found["final_root"]
    apart = change(own) @ jnp.nan_to_num(jax.lax.stop_gradient(own) - root).mT
    return found | {
        "final_root": with_derivatives(root, own),
        "final_slack": found["final_slack"] + apart + apart.mT,
    }
