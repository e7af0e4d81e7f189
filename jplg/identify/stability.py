"""Moving a model's poles inside the unit circle, with the least change to its one-step predictions.

Feeding the readings into the state moves the poles, and leaves the filter's covariances as they are. The
predictions are linear in that feedback, so the cost of a change is a quadratic.
"""

from collections.abc import Iterator

import numpy as np

from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System, steady_gains

_MOST_STEPS = 5_000
_WORK = 2e10  # Multiplications for the quadratic.
_PROJECTIONS = 60
_SETTLED = 0.05


def radius(model: System) -> float:
    return float(np.abs(np.linalg.eigvals(model.A)).max())


def stabilised(
    model: System, filled: Episodes, limits: list[float], horizon: int
) -> Iterator[tuple[System, bool]]:
    """The nearest model whose poles are within each of the falling `limits`. `filled` has no gaps.

    Each comes with whether its step response still moves after `horizon` steps, so that the data say little
    of its static gain. The nearest model that has settled by then follows such a one.
    """
    gains, (m, n) = steady_gains(model), model.H.shape
    # With fewer states than channels, a PLG learns only from the part of an innovation that H explains.
    heard = np.eye(m) if n >= m else model.H.T @ gains.precision[0]
    size = n * ((k := len(heard)) + (l := filled.inputs) + 1)
    sample = filled.sample(most := int(np.clip(_WORK / m / size**2, 100, _MOST_STEPS)), most)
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
    for limit in limits:
        for _ in range(_PROJECTIONS):
            poles, right = np.linalg.eig(A := model.A + (feedback := change[:k].T @ heard) @ model.H)
            if (size := np.abs(poles)).max() <= limit:
                break
            # Poles near the limit are held too, or moving one would push another out.
            near = (size > 1 - 3 * (1 - limit)) & (poles.imag >= 0)
            turned = np.linalg.pinv(right)[near] * (size / poles)[near, None]
            slopes = ((heard @ model.H @ right[:, near]).T[..., None] * turned[:, None]).real
            excess = (size[near] - limit + (1 - limit) / 10).clip(0, 0.03)
            change -= _cheapest(yielding, np.pad(slopes, [(0, 0), (0, l + 1), (0, 0)]), excess)
        else:
            return
        cross = model.cross_cov + feedback @ model.R
        Q = model.Q + feedback @ model.cross_cov.T + cross @ feedback.T
        B, offset = model.B + change[k:-1].T, model.state_offset + change[-1]
        stable = model._replace(A=A, B=B, state_offset=offset, cross_cov=cross, Q=(Q + Q.T) / 2)
        total = np.linalg.solve(np.eye(n) - A.T, model.H.T).T
        later = total @ np.linalg.matrix_power(A, horizon)
        moving = bool(np.linalg.norm(later @ B) > _SETTLED * np.linalg.norm((total - later) @ B))
        yield stable, moving
        if moving:
            slopes = np.einsum("in,jk->ijkn", later, np.eye(l, l + 1)).reshape(-1, l + 1, n)
            more = _cheapest(np.linalg.inv(cost[k * n :, k * n :]), slopes, (later @ B).ravel())
            yield stable._replace(B=B - more[:-1].T, state_offset=offset - more[-1]), False


def _cheapest(yielding: np.ndarray, slopes: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The change that moves some linear functions of it by these amounts. `yielding` inverts its cost."""
    flat = slopes.reshape(len(slopes), -1)
    weights = np.linalg.lstsq(flat @ yielding @ flat.T, amounts, rcond=1e-6)[0]
    return (yielding @ flat.T @ weights).reshape(slopes.shape[1:])
