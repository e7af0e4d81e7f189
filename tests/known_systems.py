"""Systems with known answers, simulated and scored in plain NumPy."""

import numpy as np
from scipy.stats import multivariate_normal

from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System, log_likelihood


def plant(A, H, B=None, *, q=0.2, r=0.3, start=None):
    A, H = np.atleast_2d(A).astype(float), np.atleast_2d(H).astype(float)
    m, n = H.shape
    B = np.zeros((n, 0)) if B is None else np.asarray(B, float)
    return System(
        A=A,
        B=B,
        H=H,
        D=np.zeros((m, B.shape[1])),
        Q=q * np.eye(n),
        R=r * np.eye(m),
        cross_cov=np.zeros((n, m)),
        state_offset=np.zeros(n),
        observation_offset=np.zeros(m),
        initial_mean=np.zeros(n) if start is None else np.asarray(start, float),
        initial_cov=np.eye(n),
    )


def random_plant(seed, n, m, l=0):
    """Its poles are spread round the circle, and it starts far from rest."""
    random, A = np.random.default_rng(seed), 0.9 * np.eye(n)
    for i in range(0, n - 1, 2):
        angle = (i / 2 + random.uniform(0.25, 0.75)) * np.pi / (n // 2 + 0.5)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        A[i : i + 2, i : i + 2] = random.uniform(0.85, 0.95) * turn
    return plant(A, random.normal(size=(m, n)), random.normal(size=(n, l)), start=3 * random.normal(size=n))


def simulate(system, count, steps, seed=0, feedback=None):
    """The actions' mean varies in time, in the same way for every seed."""
    random, (m, n), l = np.random.default_rng(seed), system.H.shape, system.B.shape[1]
    x = random.multivariate_normal(system.initial_mean, system.initial_cov, count)
    u = random.normal(size=(count, steps, l)) + np.random.default_rng(99).normal(size=(steps, l))
    joint = np.block([[system.R, system.cross_cov.T], [system.cross_cov, system.Q]])
    noise = random.multivariate_normal(np.zeros(m + n), joint, (count, steps))
    y = np.empty((count, steps, m))
    for t in range(steps):
        y[:, t] = x @ system.H.T + u[:, t] @ system.D.T + system.observation_offset + noise[:, t, :m]
        if feedback is not None:
            u[:, t] = 0.3 * u[:, t] - y[:, t] @ feedback.T
        x = x @ system.A.T + u[:, t] @ system.B.T + system.state_offset + noise[:, t, m:]
    return Episodes(y, u)


def arguments(episodes):
    return episodes.y, episodes.u if episodes.inputs else None


def with_gaps(episodes, share):
    missing = np.random.default_rng(5).random(episodes.y.shape) < share
    return episodes._replace(y=np.where(missing, np.nan, episodes.y))


def dense_moments(system, u):
    """The joint mean and covariance of one episode's readings, as linear maps of all the noise."""
    (m, n), steps = system.H.shape, len(u)
    joint = np.block([[system.R, system.cross_cov.T], [system.cross_cov, system.Q]])
    sources = np.zeros((n + steps * (m + n),) * 2)
    sources[:n, :n], sources[n:, n:] = system.initial_cov, np.kron(np.eye(steps), joint)
    x, loading, means, rows = system.initial_mean, np.eye(n, len(sources)), [], []
    for t in range(steps):
        noise = np.eye(m + n, len(sources), k=n + t * (m + n))
        means.append(system.H @ x + system.D @ u[t] + system.observation_offset)
        rows.append(system.H @ loading + noise[:m])
        x, loading = system.A @ x + system.B @ u[t] + system.state_offset, system.A @ loading + noise[m:]
    rows = np.vstack(rows)
    return np.concatenate(means), rows @ sources @ rows.T


def dense_log_likelihood(system, episodes):
    total = 0.0
    for y, u in zip(*episodes, strict=True):
        (mean, cov), seen = dense_moments(system, u), np.isfinite(y.ravel())
        if seen.any():
            total += multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(y.ravel()[seen])
    return total


def true_trend(system, skyline):
    """G and L, by the paper's Theorem 1."""
    M = np.array(
        [system.H[channel] @ np.linalg.matrix_power(system.A, lead - 1) for lead, channel in skyline]
    )
    return M @ system.A @ np.linalg.inv(M), M @ system.B


def gap(model, truth, held_out, skip=0):
    """Nats per reading that a model loses to the truth."""
    model = model if isinstance(model, System) else System.from_plg(model, held_out.inputs)
    lost = log_likelihood(truth, held_out, skip) - log_likelihood(model, held_out, skip)
    return lost / (held_out.readings - held_out.head(skip).readings)
