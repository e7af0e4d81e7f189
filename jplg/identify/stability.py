"""Moving a model's poles inside the unit circle, with the least change to its one-step predictions.

Feeding the readings into the state moves the poles, and leaves the filter's covariances as they are. The
predictions are linear in that feedback, so the cost of a change is a quadratic.
"""

import numpy as np

from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System, steady_gains

_MOST_STEPS = 5_000
_WORK = 2e10  # Multiplications for the quadratic.
_PROJECTIONS = 60
_SETTLED = 0.05


def radius(model: System) -> float:
    return float(np.abs(np.linalg.eigvals(model.A)).max())


def stabilised(model: System, filled: Episodes, limit: float, horizon: int) -> list[System]:
    """The nearest model whose poles are within `limit`, if one is found. `filled` has no gaps.

    If its step response has not settled after `horizon` steps, the nearest that has comes before it.
    """
    gains, (m, n) = steady_gains(model), model.H.shape
    # With fewer states than channels, a PLG learns only from the part of an innovation that H explains.
    heard = np.eye(m) if n >= m else model.H.T @ gains.precision[0]
    size = n * (len(heard) + filled.inputs + 1)
    sample = filled.sample(steps := int(np.clip(_WORK / m / size**2, 100, _MOST_STEPS)), steps)
    signal = np.nan_to_num(sample.y - sample.u @ model.D.T - model.observation_offset) @ heard.T
    known = np.concatenate([signal, sample.u, np.ones_like(signal[..., :1])], -1)
    closed, shown = model.A - gains.gain[0] @ model.H, np.linalg.cholesky(gains.precision[0]).T @ model.H
    effect, rows = np.zeros((len(known), m, known.shape[-1], n)), []
    for now, running in zip(known.swapaxes(0, 1), sample.running.T, strict=True):
        rows.append(effect[running].reshape(-1, size))
        effect = effect @ closed + now[:, None, :, None] * shown[:, None]
    cost = (table := np.vstack(rows)).T @ table
    cost += 1e-10 * np.diag(np.diag(cost) + 1e-6 * np.diag(cost).mean())
    yielding, change = np.linalg.inv(cost), np.zeros((known.shape[-1], n))
    for _ in range(_PROJECTIONS):
        poles, right = np.linalg.eig(A := model.A + (feedback := change[: len(heard)].T @ heard) @ model.H)
        if (size := np.abs(poles)).max() <= limit:
            break
        # Poles near the limit are held too, or moving one would push another out.
        near = (size > 1 - 3 * (1 - limit)) & (poles.imag >= 0)
        turned = np.linalg.pinv(right)[near] * (size / poles)[near, None]
        slopes = ((heard @ model.H @ right[:, near]).T[..., None] * turned[:, None]).real
        excess = (size[near] - limit + (1 - limit) / 10).clip(0, 0.03)
        change -= _cheapest(yielding, np.pad(slopes, [(0, 0), (0, filled.inputs + 1), (0, 0)]), excess)
    else:
        return []
    cross = model.cross_cov + feedback @ model.R
    Q = model.Q + feedback @ model.cross_cov.T + cross @ feedback.T
    B, offset = model.B + change[len(heard) : -1].T, model.state_offset + change[-1]
    stable = model._replace(A=A, B=B, state_offset=offset, cross_cov=cross, Q=(Q + Q.T) / 2)
    total = np.linalg.solve(np.eye(n) - A.T, model.H.T).T
    later = total @ np.linalg.matrix_power(A, horizon)
    if np.linalg.norm(later @ B) <= _SETTLED * np.linalg.norm((total - later) @ B):
        return [stable]
    slopes = np.einsum("in,jk->ijkn", later, np.eye(filled.inputs, filled.inputs + 1)).reshape(
        -1, filled.inputs + 1, n
    )
    change = _cheapest(np.linalg.inv(cost[len(heard) * n :, len(heard) * n :]), slopes, (later @ B).ravel())
    return [stable._replace(B=B - change[:-1].T, state_offset=offset - change[-1]), stable]


def _cheapest(yielding: np.ndarray, slopes: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The change that moves some linear functions of it by these amounts. `yielding` inverts its cost."""
    flat = slopes.reshape(len(slopes), -1)
    weights = np.linalg.lstsq(flat @ yielding @ flat.T, amounts, rcond=1e-6)[0]
    return (yielding @ flat.T @ weights).reshape(slopes.shape[1:])
