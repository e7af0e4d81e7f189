"""The matrices of one part, and the `LDS` of several side by side.

Arrays are NumPy's unless a traced parameter enters them, and their leading axes are batch axes.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jplg.core.backend import AnyArray
from jplg.models.lds import LDS, unchecked_lds
from jplg.models.markers import Diffuse, Stationary
from jplg.models.regression import RegressionLDS


class Block(NamedTuple):
    """A part's share of the arrays of an `LDS`.

    States that are not `diffuse` start stationary.
    """

    A: AnyArray
    H: AnyArray
    Q: AnyArray
    diffuse: np.ndarray
    R: AnyArray | None = None
    D: AnyArray | None = None
    state_offset: AnyArray | None = None
    observation_offset: AnyArray | None = None
    coefficients: np.ndarray | None = None  # As in `RegressionLDS`.
    idiosyncratic: int = 0  # How many of the last states are the channels' own, and a component apart.

    @classmethod
    def stateless(cls, channels: int, **arrays: AnyArray) -> "Block":
        empty = np.zeros((0, 0))
        return cls(empty, np.zeros((channels, 0)), empty, np.zeros(0, bool), **arrays)

    @classmethod
    def channelwise(cls, channels: int, A: Any, H: Any, Q: Any, diffuse: Any, **others: Any) -> "Block":
        """Each channel gets its own copy of the states. A and Q are `(..., m, n, n)`; H is `(..., m, n)`."""
        A, Q, H = (_diagonal(array, channels) for array in (A, Q, H[..., None, :]))
        return cls(A, H, Q, np.full((channels, A.shape[-1] // channels), diffuse).ravel(), **others)


def scaled(value: AnyArray, pattern: np.ndarray) -> AnyArray:
    """The pattern times each entry of the value."""
    pattern = pattern.astype(value.dtype).reshape((1,) * value.ndim + pattern.shape)
    return value.reshape(value.shape + (1,) * (pattern.ndim - value.ndim)) * pattern


def added(*arrays: AnyArray) -> AnyArray:
    """Their sum, in the precision of the JAX arrays if there are any."""
    if all(isinstance(array, np.ndarray) for array in arrays):
        return sum(arrays[1:], arrays[0])
    dtype = next(array.dtype for array in arrays if isinstance(array, jax.Array))
    return sum(jax.numpy.broadcast_arrays(*(array.astype(dtype) for array in arrays)))


def diagonal(vector: AnyArray) -> AnyArray:
    eye = np.eye(vector.shape[-1], dtype=vector.dtype)
    return vector[..., None] * eye.reshape((1,) * (vector.ndim - 1) + eye.shape)


def placed(array: AnyArray, shape: Sequence[int], *corner: int) -> AnyArray:
    """Zeros whose last axes have this shape, with the array at `corner`."""
    core = array.shape[array.ndim - len(shape) :]
    if core == tuple(shape):
        return array
    if isinstance(array, np.ndarray):  # NumPy's pad takes ten times as long.
        found = np.zeros((*array.shape[: array.ndim - len(shape)], *shape), array.dtype)
        found[..., *(slice(start, start + size) for start, size in zip(corner, core, strict=True))] = array  # type: ignore[index]
        return found
    widths = [(start, whole - size - start) for start, whole, size in zip(corner, shape, core, strict=True)]
    return jax.numpy.pad(array, [(0, 0)] * (array.ndim - len(shape)) + widths)


def side_by_side(blocks: Sequence[Block], dtype: Any) -> dict[str, Any]:
    """The fields of the model whose readings are the sum of the blocks'."""
    m = blocks[0].H.shape[-2]
    if not any(len(block.diffuse) for block in blocks):  # An LDS needs a state.
        blocks = [*blocks, Block(np.zeros((1, 1)), np.zeros((m, 1)), np.zeros((1, 1)), np.zeros(1, bool))]
    diffuse = np.concatenate([block.diffuse for block in blocks])
    n, corners = len(diffuse), [0, *itertools.accumulate(len(a.diffuse) for a in blocks)]
    terms: dict[str, list[AnyArray]] = {"R": [np.zeros((m, m))]}
    for block, at in zip(blocks, corners, strict=False):
        places: dict[str, Any] = {
            "A": ((n, n), at, at),
            "Q": ((n, n), at, at),
            "H": ((m, n), 0, at),
            "state_offset": ((n,), at),
        }
        for name, array in block._asdict().items():
            if name not in ("diffuse", "coefficients", "idiosyncratic") and array is not None and array.size:
                terms.setdefault(name, []).append(placed(array, *places[name]) if name in places else array)

    arrays = {name: added(*parts).astype(dtype) for name, parts in terms.items()}
    arrays |= {"initial_mean": np.zeros(n, dtype), "initial_cov": _start(tuple(diffuse.tolist()))}
    for block, at in zip(blocks, corners, strict=False):
        if block.coefficients is not None:
            arrays["coefficients"] = tuple(map(tuple, (block.coefficients + at).tolist()))
    return arrays


@functools.lru_cache(maxsize=8)
def _start(diffuse: tuple[bool, ...]) -> Diffuse | Stationary:
    if all(diffuse) or not any(diffuse):
        return Diffuse() if all(diffuse) else Stationary()
    return Diffuse(np.flatnonzero(diffuse).tolist(), Stationary())


def model_of(fields: dict[str, Any], checked: bool = True) -> LDS:
    kind: Any = RegressionLDS if "coefficients" in fields else LDS
    return kind(**fields) if checked else unchecked_lds(fields, kind)


def _diagonal(matrices: AnyArray, count: int) -> AnyArray:
    """A block diagonal of `(..., count, r, c)`, or of one `(r, c)` repeated."""
    if count == 1:
        return matrices if matrices.ndim == 2 else matrices[..., 0, :, :]
    if matrices.ndim == 2:
        return np.kron(np.eye(count), matrices)
    *batch, _, rows, columns = matrices.shape
    eye = np.eye(count, dtype=matrices.dtype).reshape(*[1] * len(batch), count, 1, count, 1)
    return (matrices[..., None, :] * eye).reshape(*batch, count * rows, count * columns)
