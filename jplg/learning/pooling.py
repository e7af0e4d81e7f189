"""The data of a fit, arranged so that their summed log-likelihood is cheap to evaluate again and again."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from jplg.core.checks import check_count, concrete, readable
from jplg.inference import verbs
from jplg.inference.arguments import in_precision, prepare
from jplg.inference.batching import Blocks, run_batch
from jplg.inference.data import Data
from jplg.inference.linear import verbs as linear
from jplg.inference.linear.forward import advance, final_status, scan_time, widened
from jplg.inference.linear.system import coupled, pose
from jplg.learning.reduction import reduce_episodes
from jplg.models.state_space import LinearModel


class Pool(eqx.Module):
    """Episodes and their weights. With `batches`, the first axis of each of these counts mini-batches."""

    y: Array
    u: Array | None
    weights: Array
    seen: Array | None  # The gaps, if all episodes share them. Knowing so spares compiling the general path.
    ends: Array | None  # If they share them only up to each one's end, those ends.
    readings: Array  # How many scalars were observed.
    method: Any
    batches: int = eqx.field(static=True, default=0)

    def run(self, verb: str, model: Any) -> Any:
        """`log_likelihood`, `filter` or `smooth` on these episodes, without checking them again."""
        if not is_exact(model, self.method):
            return getattr(verbs, verb)(model, self.y, self.u, method=self.method)
        model = in_precision(model, self.y.dtype)
        if verb == "smooth":
            return linear.smooth(model, Data(self.y, self.u, seen=self.seen if self.ends is None else None))
        if self.ends is None:
            return getattr(linear, verb)(model, Data(self.y, self.u, seen=self.seen), None)
        # Readings made up after an episode's end change nothing before it, and let covariances be shared.
        own = jnp.arange(self.y.shape[-2]) < self.ends[..., None]
        data = Data(jnp.where(own[..., None], self.y, 0), self.u, self.ends, self.seen)
        return linear.filter(model, data, None) if verb == "filter" else _ragged_log_likelihood(model, data)

    def log_likelihood(self, model: Any) -> Float[Array, ""]:
        """The weighted sum, which is not finite if any trajectory fails."""
        if self.batches:
            # Recomputing each batch on the way back keeps only one batch's intermediates in memory.
            one = jax.checkpoint(lambda index: self.batch(index).log_likelihood(model))
            return jax.lax.map(one, jnp.arange(self.batches)).sum()
        return self.total(self.run("log_likelihood", model))

    def total(self, values: Array) -> Float[Array, ""]:
        """The weighted sum of one value for each episode."""
        return jnp.sum(jnp.where(self.weights > 0, self.weights * values, 0))

    def batch(self, index: Any) -> "Pool":
        """One mini-batch, or all the data if they are not split."""
        if not self.batches:
            return self
        y, u, weights, ends = jax.tree.map(lambda a: a[index], (self.y, self.u, self.weights, self.ends))
        return Pool(y, u, weights, self.seen, ends, self.readings / self.batches, self.method)


def pool_data(
    model: Any, y: Any, u: Any, method: Any = None, batch_size: int | None = None, reduce: bool = True
) -> tuple[Any, Pool, int]:
    """The model in the data's precision, the data checked and pooled, and the episodes for each model."""
    model, data, _ = prepare(model, y, u)
    y, u = data.y, data.u
    if data.status is not None and u is not None:  # Traced inputs that are missing must still fail.
        u = jnp.where(data.status[..., None, None] == 0, u, jnp.nan)
    models = _model_batch(model, y, u, method)
    shape = np.broadcast_shapes(models, y.shape[:-2], () if u is None else u.shape[:-2])
    episodes = math.prod(shape)
    readings = _count(y, episodes // math.prod(y.shape[:-2]))
    if concrete(readings) and readings == 0:
        raise ValueError("y has no readings: every entry is NaN. There is nothing to fit.")

    pool = Pool(y, u, jnp.ones((), y.dtype), data.seen, None, readings, method)
    if shape and is_exact(model, method) and concrete(y, u):
        with jax.ensure_compile_time_eval():  # Data that a jitted function closes over are known too.
            if reduce and not models and readable(y) and (u is None or readable(u)):
                pool = _reduced(pool, shape)
                shape = pool.weights.shape
            if pool.seen is None and pool.y.ndim == 3:
                seen, ends, nested = _nested_gaps(pool.y)
                pool = dataclasses.replace(pool, seen=seen, ends=ends) if nested else pool
    if batch_size is not None and math.prod(shape) > check_count("batch_size", batch_size):
        if models:
            raise ValueError(f"batch_size needs a model without batch axes; this one has {models}.")
        pool = _split(pool, shape, math.ceil(math.prod(shape) / batch_size))
    return model, pool, episodes // math.prod(models)


def is_exact(model: Any, method: Any) -> bool:
    """Whether the Kalman filter applies as it is."""
    return isinstance(model, LinearModel) and method is None


def _reduced(pool: Pool, shape: tuple[int, ...]) -> Pool:
    def flat(array: Array) -> np.ndarray:
        return np.broadcast_to(array, shape + array.shape[-2:]).reshape(-1, *array.shape[-2:])

    y, u, weights = jax.tree.map(jnp.asarray, reduce_episodes(*jax.tree.map(flat, (pool.y, pool.u))))
    return dataclasses.replace(pool, y=y, u=u, weights=weights)


def _model_batch(model: Any, y: Array, u: Array | None, method: Any) -> tuple[int, ...]:
    """The batch axes that the model brings to one episode."""
    y, u = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[-2:], array.dtype), (y, u))
    if is_exact(model, method):
        return _per_episode.eval_shape(model, y, u).shape
    return eqx.filter_eval_shape(verbs.log_likelihood, model, y, u, method=method).shape


@jax.jit
def _per_episode(model: LinearModel, y: Array, u: Array | None) -> Array:
    return jnp.zeros(pose(model.state_space(), Data(y, u), None)[1])


@jax.jit
def _nested_gaps(y: Array) -> tuple[Array, Array, Array]:
    """The readings that any episode has, each episode's end, and whether each has all those before it."""
    seen, rows = ~jnp.isnan(y), jnp.arange(y.shape[1], dtype=jnp.int32)
    pattern, ends = seen.any(0), jnp.where(seen.any(-1), rows + 1, 0).max(-1)
    return pattern, ends, jnp.all(seen == (pattern & (rows < ends[:, None])[..., None]))


@jax.jit
def _ragged_log_likelihood(model: LinearModel, data: Data) -> Array:
    space = model.state_space()
    problem, batch = pose(space, data, None)
    run = functools.partial(_ragged_pass, coupled=coupled(space))
    # Each block repeats the covariance pass, so blocks are large.
    return linear.score(*run_batch(run, problem, batch, Blocks(512, 4096)))


def _ragged_pass(problem: Any, coupled: int) -> tuple[Array, Array]:
    def step(carry: tuple[Any, Array], now: Any) -> tuple[tuple[Any, Array], None]:
        after, result, _ = advance(carry[0], now, coupled)
        return (after, carry[1] + jnp.where(now.t < problem.lengths, result.log_likelihood, 0)), None

    start, shape = widened(problem)
    (state, total), _ = scan_time(step, (start, jnp.zeros(shape, problem.y.dtype)), problem)
    return total, final_status(state, total)


@jax.jit
def _count(y: Array, copies: Any) -> Array:
    return jnp.sum(~jnp.isnan(y), dtype=y.dtype) * copies


@eqx.filter_jit
def _split(pool: Pool, shape: tuple[int, ...], batches: int) -> Pool:
    """Deal the episodes out like cards, so that sorted data give mixed batches. The padding has no weight."""

    def deal(array: Array, core: tuple[int, ...], mode: str) -> Array:
        flat = jnp.broadcast_to(array, shape + core).reshape(-1, *core)
        padded = jnp.pad(flat, [(0, -len(flat) % batches)] + [(0, 0)] * len(core), mode)
        return padded.reshape(-1, batches, *core).swapaxes(0, 1)

    y, u = jax.tree.map(lambda array: deal(array, array.shape[-2:], "edge"), (pool.y, pool.u))
    ends = None if pool.ends is None else deal(pool.ends, (), "edge")
    return Pool(
        y, u, deal(pool.weights, (), "constant"), pool.seen, ends, pool.readings, pool.method, batches
    )


@functools.lru_cache(maxsize=8)  # The same object again spares a compilation.
def by_epochs(optimizer: optax.GradientTransformation, batches: int) -> optax.GradientTransformation:
    """An optimiser whose one update is a shuffled pass of `optimizer` over the mini-batches.

    The caller then sees the objective on all the data after each pass, so it can keep the best model.
    """
    inner = optax.apply_if_finite(optimizer, max_consecutive_errors=2**30)

    def init(params: PyTree) -> tuple[Any, Array]:
        return inner.init(params), jnp.int32(0)

    def update(_: PyTree, state: tuple[Any, Array], params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        def step(carry: tuple[PyTree, Any], index: Array) -> tuple[tuple[PyTree, Any], None]:
            point, memory = carry
            objective = functools.partial(extra["value_fn"], batch=index)
            value, gradient = jax.value_and_grad(objective)(point)
            # A trajectory that fails adds zero to the gradient, so the value must veto the step.
            gradient = jax.tree.map(lambda part: jnp.where(jnp.isfinite(value), part, jnp.nan), gradient)
            updates, memory = inner.update(
                gradient, memory, point, value=value, grad=gradient, value_fn=objective
            )
            return (optax.apply_updates(point, updates), memory), None

        memory, epoch = state
        order = jax.random.permutation(jax.random.key(epoch), batches)
        end, memory = jax.lax.scan(step, (params, memory), order)[0]
        return jax.tree.map(jnp.subtract, end, params), (memory, epoch + 1)

    return optax.GradientTransformationExtraArgs(init, update)
