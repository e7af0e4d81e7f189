"""What every kind of belief has in common: batch axes, with a track at each place."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg.core.backend import AnyArray, to_jax
from jplg.core.checks import broadcast_batches, cast, check_covariance, concrete
from jplg.core.matrices import read_arrays
from jplg.core.precision import public_builder


class Batchable:
    """Every array of a belief begins with the axes of its `status`, which are indexed as an array's are."""

    status: Array

    @property
    def lag(self) -> int:
        """How many earlier steps it remembers."""
        return 0

    @public_builder
    def broadcast(self, batch: tuple[int, ...]) -> Any:
        """The same belief for each element of a batch."""
        batch = broadcast_batches({"the belief": self.status.shape, "the other arguments": batch})
        return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[self.status.ndim :]), self)

    def __getitem__(self, index: Any) -> Any:
        return jax.tree.map(
            lambda a: (a if concrete(index) else jnp.asarray(a))[self._whole_index(index, a)], self
        )

    @property
    def at(self) -> "_Tracks":
        """`belief.at[k].set(other)` is the batch with another belief in place of `belief[k]`."""
        return _Tracks(self)

    def _whole_index(self, index: Any, array: AnyArray) -> tuple[Any, ...]:
        index = tuple(
            np.array(i) if isinstance(i, list) else i
            for i in (index if isinstance(index, tuple) else (index,))
        )
        if not self.status.ndim and any(i is not None and i is not ... for i in index):
            raise TypeError(f"This {type(self).__name__} has no batch axes to index.")
        if concrete(index):  # JAX would clip an index that is out of range.
            np.broadcast_to(False, self.status.shape)[index]
        return (*index, *[slice(None)] * (array.ndim - self.status.ndim))

    @staticmethod
    def _stacked(beliefs: Sequence[Any]) -> Any:
        _check_alike(beliefs)
        batch = broadcast_batches({f"belief {k}": a.status.shape for k, a in enumerate(beliefs)})
        whole = (a if a.status.shape == batch else a.broadcast(batch) for a in beliefs)
        return to_jax(jax.tree.map(lambda *arrays: (np if concrete(arrays) else jnp).stack(arrays), *whole))

    def _read(self, mean: Any, cov: Any, now: AnyArray, rows: int) -> tuple[Any, Any, Any]:
        """The arguments of `replace`, with one batch shape and the belief's precision."""
        given = read_arrays({"n": now.shape[-1], "d": rows}, mean=(mean, "n"), cov=(cov, "dd"))
        if cov is not None:
            check_covariance("cov", given["cov"])
        cores = {"mean": 1, "cov": 2}
        belief = self.broadcast(broadcast_batches({key: a.shape[: -cores[key]] for key, a in given.items()}))
        batch = belief.status.shape
        given = {
            k: jnp.broadcast_to(cast(a, now.dtype), batch + a.shape[-cores[k] :]) for k, a in given.items()
        }
        return belief, given.get("mean"), given.get("cov")


@dataclasses.dataclass(frozen=True)
class _Tracks:
    belief: Any
    index: Any = ...

    def __getitem__(self, index: Any) -> "_Tracks":
        return _Tracks(self.belief, index)

    def set(self, other: Any) -> Any:
        return _with_tracks(self.belief, other, lambda a: self.belief._whole_index(self.index, a))


@public_builder
def _with_tracks(belief: Any, other: Any, index: Callable[[AnyArray], tuple[Any, ...]]) -> Any:
    _check_alike([belief, other])
    return jax.tree.map(lambda a, b: jnp.asarray(a).at[index(a)].set(jnp.asarray(b, a.dtype)), belief, other)


def _check_alike(beliefs: Sequence[Any]) -> None:
    def kind(belief: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(belief)
        return structure, isinstance(belief, Batchable) and [a.shape[belief.status.ndim :] for a in leaves]

    if any(kind(belief) != kind(beliefs[0]) for belief in beliefs):
        raise ValueError(
            "Beliefs in one batch must come from models of one size, with the same method and lag."
        )
