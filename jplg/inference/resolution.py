"""Warning when the first readings fix a diffuse start in exact arithmetic, but not to within rounding."""

import functools
import warnings

import numpy as np
from jaxtyping import Float

from jplg.core.checks import readable
from jplg.models.lds import LDS
from jplg.models.markers import Diffuse, PerStep

_MODELS_TRIED = 4
"""Of a batch of models, this many are looked at."""


def warn_if_too_slow(model: LDS) -> None:
    """Slow cycles and a trend differ too little over a few steps. Later readings then go unscored instead."""
    known = not any(isinstance(a, PerStep) or not readable(a) for a in (model.A, model.H))
    if not isinstance(model.initial_cov, Diffuse) or not known or model.dim < 2:
        return
    A, H = np.asarray(model.A), np.asarray(model.H)
    batch, states = (
        np.broadcast_shapes(A.shape[:-2], H.shape[:-2]),
        tuple(model.initial_cov.split(model.dim)[0]),
    )
    A, H = (np.broadcast_to(a, batch + a.shape[-2:]) for a in (A, H))
    for flat in np.unique(np.linspace(0, np.prod(batch, dtype=int) - 1, _MODELS_TRIED, dtype=int)):
        index = np.unravel_index(flat, batch)
        if late := _late(A[index].tobytes(), H[index].tobytes(), A.dtype, model.dim, states):
            warnings.warn(
                f"In {A.dtype} the first readings cannot fix {late} of the Diffuse() states: they move too "
                "slowly, or too much alike, as long cycles beside a trend do. Later readings go unscored in "
                "their place, which shifts the log-likelihood. Give those states a large finite initial_cov"
                f"{', or use float64' * (A.dtype == np.float32)}.",
                UserWarning,
                stacklevel=2,
            )
            return


@functools.lru_cache(maxsize=16)
@np.errstate(all="ignore")
def _late(dynamics: bytes, sensors: bytes, dtype: np.dtype, n: int, states: tuple[int, ...]) -> int:
    """How many directions outlast the filter's elimination, as in jplg.core.diffuse, yet are seen later."""
    A, H = (np.frombuffer(raw, dtype).reshape(-1, n) for raw in (dynamics, sensors))
    both, rounding = np.concatenate([H, A]), float(np.finfo(dtype).eps) ** (2 / 3)
    directions, before = np.eye(n, dtype=dtype)[:, states], None
    while 0 < directions.shape[1] != before:
        before = directions.shape[1]
        rows = _beyond(both @ directions, abs(both) @ abs(directions), rounding)
        while (seeing := np.flatnonzero(rows[: len(H)].any(1))).size:
            row = rows[seeing[0]]
            pivot = abs(row).argmax()
            explained = np.outer(rows[:, pivot] / row[pivot], row)
            rows = np.delete(_beyond(rows - explained, abs(rows) + abs(explained), rounding), pivot, 1)
        directions = rows[len(H) :]
    power, seen = A.astype(float), np.zeros(directions.shape[1], bool)
    for _ in range(16 if seen.size else 0):
        terms = abs(H) @ abs(power) @ abs(directions)
        seen |= (abs(H @ power @ directions) > np.sqrt(rounding) * terms).any(0)
        power = power @ power
    return int(seen.sum())


def _beyond(
    result: Float[np.ndarray, "r q"], terms: Float[np.ndarray, "r q"], rounding: float
) -> Float[np.ndarray, "r q"]:
    return np.where(abs(result) <= rounding * terms, 0, result)
