"""The data of one fit, arranged so that their summed log-likelihood is cheap to evaluate again and again."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import cheap_to_read, full_precision
from jplg.core.optimize import optax_update, to_host
from jplg.inference import engine, verbs
from jplg.inference.arguments import in_precision
from jplg.inference.data import Data
from jplg.inference.missing import may_lack_variances, variances_as_gaps
from jplg.models.regression import given_inputs
from jplg.models.state_space import LinearModel


class Block(eqx.Module):
    """Episodes of one padded length, and their weights."""

    data: Data  # It remembers the pattern of the gaps, which the traced readings of a loop would hide.
    weights: AnyArray

    def run(self, verb: str, model: Any, method: Any = None) -> Any:
        """`log_likelihood`, `filter` or `smooth` on these episodes, without checking them again."""
        if not is_exact(model, method):
            return getattr(verbs, verb)(model, self.data.y, self.data.u, method=method)
        model = given_inputs(in_precision(model, self.data.y.dtype), self.data.u)
        data = _completed(self.data) if verb == "filter" else self.data
        if may_lack_variances(model):
            model, data = variances_as_gaps(model, data, None)
        return engine.run(verb, model, data, None, None, True)

    def total(self, values: AnyArray) -> Float[AnyArray, ""]:
        """The weighted sum of one value for each episode."""
        weights, values = on_host(self.weights, values)
        return (weights * namespace(weights, values).where(weights > 0, values, 0)).sum()

    def mini_batch(self, index: Any) -> "Block":
        y, u, ends = jax.tree.map(lambda array: array[index], (self.data.y, self.data.u, self.data.ends))
        return Block(dataclasses.replace(self.data, y=y, u=u, ends=ends), self.weights[index])

    def dealt(self, shape: tuple[int, ...], size: int, rows: int = 0) -> "Block":
        """The episodes, of this `shape` after `rows` axes, put in turn into mini-batches of up to `size`."""
        xp, lead, batches = namespace(self), self.weights.shape[:rows], math.ceil(math.prod(shape) / size)

        def deal(array: AnyArray, core: tuple[int, ...], mode: str) -> AnyArray:
            flat = xp.broadcast_to(array, lead + shape + core).reshape(*lead, -1, *core)
            widths = [(0, (-flat.shape[rows] % batches) * (axis == rows)) for axis in range(flat.ndim)]
            return xp.pad(flat, widths, mode).reshape(*lead, -1, batches, *core).swapaxes(rows, rows + 1)

        y, u = jax.tree.map(lambda array: deal(array, array.shape[-2:], "edge"), (self.data.y, self.data.u))
        ends = None if self.data.ends is None else deal(self.data.ends, (), "edge")
        return Block(dataclasses.replace(self.data, y=y, u=u, ends=ends), deal(self.weights, (), "constant"))


class Pool(eqx.Module):
    """The episodes that share a model. Those of very different lengths are in different blocks.

    If it is `split`, a first axis of each block counts its mini-batches.
    """

    blocks: tuple[Block, ...]
    readings: AnyArray  # How many scalars were observed.
    split: bool = eqx.field(static=True, default=False)

    @property
    def sample(self) -> Block:
        """Some typical episodes, which one run covers."""
        return self.blocks[0].mini_batch(0) if self.split else self.blocks[0]

    @property
    def mini_batches(self) -> int:
        return sum(len(block.weights) for block in self.blocks) if self.split else 0

    def sum(self, function: Callable[[Block], AnyArray]) -> AnyArray:
        """Of a function of some episodes, over them all."""
        if not self.split:
            return sum(map(function, self.blocks))

        def in_turn(block: Block) -> Array:
            # Recomputing each batch on the way back keeps only one batch's intermediates in memory.
            one = jax.checkpoint(lambda index: function(block.mini_batch(index)))
            return jax.lax.map(one, jnp.arange(len(block.weights))).sum(0)

        return sum(map(in_turn, self.blocks))

    def log_likelihood(self, model: Any, method: Any = None) -> Float[AnyArray, ""]:
        """The weighted sum, which is not finite if any trajectory fails."""
        return self.sum(lambda block: block.total(block.run("log_likelihood", model, method)))

    @full_precision
    def estimate(self, model: Any, method: Any, index: Array) -> Float[AnyArray, ""]:
        """The log-likelihood, estimated without bias from one of the `mini_batches`."""
        firsts = np.cumsum([0, *(len(block.weights) for block in self.blocks[:-1])]).tolist()

        def from_block(block: Block, first: int) -> Array:
            return Pool((block.mini_batch(index - first),), self.readings).log_likelihood(model, method)

        branches = [functools.partial(from_block, *pair) for pair in zip(self.blocks, firsts, strict=True)]
        place = (index >= np.array(firsts, index.dtype)).sum() - 1
        return self.mini_batches * jax.lax.switch(place, branches)


def on_host(*arrays: Any) -> tuple[Any, ...]:
    """NumPy views, if all the arrays are cheap to read."""
    return to_host(arrays) if all(map(cheap_to_read, arrays)) else arrays


def is_exact(model: Any, method: Any) -> bool:
    """Whether the Kalman filter applies as it is."""
    return isinstance(model, LinearModel) and method is None


def _completed(data: Data) -> Data:
    """Readings made up after an episode's end change nothing before it, and let covariances be shared."""
    if data.seen is not None or data.y.ndim != 3:
        return data
    (y,) = on_host(data.y)
    xp, rows = namespace(y), np.arange(y.shape[1], dtype=np.int32)[None]
    seen = ~xp.isnan(y)
    ends = xp.where(seen.any(-1), rows + 1, 0).max(-1)
    if not data.regular:  # The ends still keep an unstable model from overflowing in the padding.
        return dataclasses.replace(data, lengths=ends)
    return Data(xp.where((rows < ends[:, None])[..., None], y, 0), data.u, ends, seen=seen.any(0))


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
            updates, memory = optax_update(inner, objective, point, value, gradient, memory)
            return (optax.apply_updates(point, updates), memory), None

        memory, epoch = state
        order = jax.random.permutation(jax.random.key(epoch), batches)
        end, memory = jax.lax.scan(step, (params, memory), order)[0]
        return jax.tree.map(jnp.subtract, end, params), (memory, epoch + 1)

    return optax.GradientTransformationExtraArgs(init, update)


# Replace many episodes by a few that give every linear model the same summed log-likelihood.
#
# Under a linear model, the log-likelihood of episodes that miss the same readings is one quadratic in their
# `r` numbers. Its sum therefore depends only on their count, mean and covariance, which `r + 1` made-up
# episodes can match exactly. These are ordinary data, so the verbs need to know nothing about them.


def reduce_episodes(
    y: Float[np.ndarray, "K T m"], u: Float[np.ndarray, "K T l"] | None
) -> tuple[
    Float[np.ndarray, "fewer T m"], Float[np.ndarray, "fewer T l"] | None, Float[np.ndarray, " fewer"]
]:
    """Readings, inputs and weights whose weighted log-likelihood is the sum over the episodes given."""
    count, _, channels = y.shape
    seen = ~np.isnan(y)
    record, known = y, seen
    if u is not None:
        # Inputs after the last reading affect nothing.
        acting = np.logical_or.accumulate(seen.any(-1)[:, ::-1], axis=1)[:, ::-1]
        record = np.concatenate([y, u], -1)
        known = np.concatenate([seen, np.broadcast_to(acting[..., None], u.shape)], -1)

    untouched = np.ones(count, bool)
    parts, weights = [], []
    for members in _groups(seen.reshape(count, -1)):
        pattern = known[members[0]]
        if len(members) > pattern.sum() + 1:
            rows = _matching_rows(record[members][:, pattern])
            part = np.repeat(record[members[:1]], len(rows), axis=0)
            part[:, pattern] = rows
            parts.append(part)
            weights.append(np.full(len(rows), len(members) / len(rows)))
            untouched[members] = False
    record = np.concatenate([record[untouched], *parts])
    weight = np.concatenate([np.ones(untouched.sum()), *weights]).astype(y.dtype)
    return record[..., :channels], None if u is None else record[..., channels:].astype(u.dtype), weight


def _groups(patterns: np.ndarray) -> list[list[int]]:
    """The indices of equal rows."""
    groups: dict[bytes, list[int]] = {}
    for index, pattern in enumerate(np.packbits(patterns, axis=1)):
        groups.setdefault(pattern.tobytes(), []).append(index)
    return list(groups.values())


def _matching_rows(rows: np.ndarray) -> np.ndarray:
    """One more row than there are columns, with the same mean and covariance."""
    count, size = rows.shape
    mean = rows.mean(0, dtype=np.float64)
    root = np.linalg.qr(rows - mean, mode="r") * np.sqrt((size + 1) / count)
    # The reflection that takes the first axis to the diagonal makes the rows of [0; root] sum to zero.
    share = root.sum(0) / np.sqrt(size + 1)
    return mean + np.vstack([share, root - share / max(np.sqrt(size + 1) - 1, np.finfo(float).tiny)])
