"""The online steps, each as one whole step of a model that leaves the other half out.

If the noises are correlated, the state between the halves is (x, w), since the readings have told of w.
"""

from typing import Any

import numpy as np

from jplg.core.backend import AnyArray
from jplg.inference.belief import Belief
from jplg.inference.fast.native.operands import Arrays, Operands, batch_of, padded, resumed, shaped
from jplg.inference.fast.native.verbs import belief_in, final_shapes, in_jax, run, with_belief


def initial_belief(xp: Any, model: Operands, data: None, start: None) -> Belief:
    """A step that reads nothing and moves nothing, so that the kernel factors the first covariance."""
    H = model.laws["H"][..., :1, :, :]
    (m, n), dtype, batch = H.shape[-2:], H.dtype, batch_of(model.laws | model.start)
    still = {"A": np.eye(n, dtype=dtype)[None], "H": H, "Q": np.zeros((1, n, n), dtype)}
    still["R_variances"] = np.ones((1, m, 1), dtype)
    found = _step(still | model.start, np.full((*batch, m), np.nan, dtype), None)
    return belief_in(in_jax(xp, with_belief(xp, model, found, 0, False)), model)


def update(xp: Any, model: Operands, data: tuple[Any, Any], belief: Belief) -> tuple[Belief, AnyArray]:
    (y, u), size = data, belief._mean.shape[-1]
    arrays = _without(resumed(xp, model, belief, 1, size), "B", "state_offset", *(["D"] if u is None else []))
    read = ~xp.isnan(y).all(-1)
    # Only a step's first reading shares noise with the process.
    arrays = _with_process_noise(
        xp, arrays, size, read & ~belief._observed if model.correlated else None, last=True
    )
    arrays["A"] = np.eye(size, dtype=y.dtype)[None]
    found = in_jax(xp, with_belief(xp, model, _step(arrays, y, u), belief.step, belief._observed | read))
    return belief_in(found, model), found["log_likelihood"]


def predict(xp: Any, model: Operands, data: tuple[None, Any], belief: Belief) -> Belief:
    (_, u), size = data, belief._mean.shape[-1]
    arrays = _without(
        resumed(xp, model, belief, 1, size), "D", "observation_offset", *(["B"] if u is None else [])
    )
    (m, n), dtype = arrays["H"].shape[-2:], belief._mean.dtype
    if model.correlated:
        arrays = _with_process_noise(xp, arrays, size, ~belief._observed, last=False)
        arrays["A"] = padded(xp, arrays["A"], n, n) + np.eye(size, k=n, dtype=dtype)
        arrays |= {name: padded(xp, arrays[name], n) for name in ("B", "state_offset") if name in arrays}
    found = _step(arrays, xp.full(m, np.nan, dtype), u)
    return belief_in(in_jax(xp, with_belief(xp, model, found, belief.step + 1, False)), model)


def _step(arrays: Arrays, y: AnyArray, u: AnyArray | None) -> Arrays:
    arrays |= {"y": shaped(y, 1)} | ({} if u is None else {"u": shaped(u, 1)})
    return run("filter", arrays, final_shapes(arrays))


def _without(arrays: Arrays, *names: str) -> Arrays:
    return {name: array for name, array in arrays.items() if name not in names}


def _with_process_noise(xp: Any, arrays: Arrays, size: int, drawn: Any, last: bool) -> Arrays:
    """Arguments for `size` states, whose first or `last` n get the process noise where it is `drawn`."""
    m, n = arrays["H"].shape[-2:]
    dtype = arrays["H"].dtype
    place = np.eye(size, n, k=(n - size) * last, dtype=dtype)
    arrays = arrays | {"H": padded(xp, arrays["H"], 0, size - n)}
    if "dynamics" in arrays:
        arrays["dynamics"] = padded(xp, arrays["dynamics"], size - n, size - n)

    def if_drawn(array: AnyArray, always: Any = False) -> AnyArray:
        # This comes last, so that a compiled step finds everything else about a known model constant.
        return xp.where(always if drawn is None else shaped(drawn, 0) | always, array, dtype.type(0))

    if "noise_root" in arrays:
        root = arrays["noise_root"]
        placed = xp.concatenate([root[..., :m, :], place @ root[..., m:, :]], -2)
        return arrays | {"noise_root": if_drawn(placed, np.arange(m + size)[:, None] < m)}
    if drawn is None:
        return arrays | {"Q": np.zeros((1, n, n), dtype)}
    moved = {"Q": place @ arrays["Q"] @ place.mT, "cross_cov": place @ arrays["cross_cov"]}
    return arrays | {name: if_drawn(array) for name, array in moved.items()}
