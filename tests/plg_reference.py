"""Independent NumPy references for the PLG: the paper's recursion and the dense joint Gaussian."""

import numpy as np
import scipy.linalg
import scipy.stats

NAMES = ("G", "J", "Sigma_eta", "C_eta", "mu0", "Sigma0", "Sigma_adj", "L", "D")
NAMES += ("state_offset", "observation_offset")


def parameters(plg):
    """The constructor's arguments, read back."""
    values = {name: getattr(plg, name) for name in NAMES}
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def paper_filter(p, y, u=None, xp=np):
    """Equations 6 and 7 of the paper: the log-likelihood, and the state after each step."""
    G, J, C, mu, Sigma = p["G"], p["J"], p["C_eta"], p["mu0"], p["Sigma0"]
    total, means, covs = 0.0, [], []
    for t in range(len(y)):
        S, f = J @ Sigma @ J.T + p.get("Sigma_adj", 0), (G @ Sigma + C.T) @ J.T
        error = y[t] - J @ mu - p.get("observation_offset", 0) - (p["D"] @ u[t] if "D" in p else 0)
        if xp is np:
            np.linalg.cholesky(S)
        total -= (error @ xp.linalg.solve(S, error) + xp.linalg.slogdet(2 * np.pi * S)[1]) / 2
        gain = xp.linalg.solve(S, f.T).T
        mu = G @ mu + gain @ error + p.get("state_offset", 0) + (p["L"] @ u[t] if "L" in p else 0)
        Sigma = G @ Sigma @ G.T + G @ C + C.T @ G.T + p["Sigma_eta"] - gain @ f.T
        Sigma = (Sigma + Sigma.T) / 2
        means.append(mu)
        covs.append(Sigma)
    return total, xp.stack(means), xp.stack(covs)


def joint(lds, steps, u=None):
    """The mean and covariance of all the observations of an LDS, given as a dict or as a model."""
    get = lds.get if isinstance(lds, dict) else lambda name: getattr(lds, name)
    A, H = np.asarray(get("A"), float), np.asarray(get("H"), float)
    m, n = H.shape

    def part(name, *shape):
        return np.zeros(shape) if get(name) is None else np.asarray(get(name), float)

    u = np.zeros((steps, 1)) if u is None else np.pad(u, ((0, steps - len(u)), (0, 0)))
    N, l = part("cross_cov", n, m), u.shape[1]
    noise = np.block([[part("R"), N.T], [N, part("Q")]])
    sources = scipy.linalg.block_diag(part("initial_cov"), *[noise] * steps)
    mean, weights, means, rows = part("initial_mean"), np.eye(n, len(sources)), [], []
    for t in range(steps):
        own = np.eye(m + n, len(sources), n + t * (m + n))
        means.append(H @ mean + part("D", m, l) @ u[t] + part("observation_offset", m))
        rows.append(H @ weights + own[:m])
        mean, weights = A @ mean + part("B", n, l) @ u[t] + part("state_offset", n), A @ weights + own[m:]
    return np.concatenate(means), np.vstack(rows) @ sources @ np.vstack(rows).T


def dense_log_likelihood(lds, y, u=None):
    mean, cov = joint(lds, len(y), u)
    root = np.linalg.cholesky(cov)
    white = scipy.linalg.solve_triangular(root, y.ravel() - mean, lower=True)
    return scipy.stats.norm.logpdf(white).sum() - np.log(np.diag(root)).sum()


def dense_state(lds, skyline, y, u=None):
    """The moments of the skyline's observations after all of y, with later actions at zero."""
    steps, m = y.shape
    mean, cov = joint(lds, steps + max(lead for lead, _ in skyline), u)
    past, coming = np.arange(y.size), [(steps + lead - 1) * m + channel for lead, channel in skyline]
    gain = np.linalg.solve(cov[np.ix_(past, past)], cov[np.ix_(past, coming)]).T
    return mean[coming] + gain @ (y.ravel() - mean[past]), cov[np.ix_(coming, coming)] - gain @ cov[
        np.ix_(past, coming)
    ]


def draw(lds, steps, seed=0):
    """Observations and one input."""
    rng = np.random.default_rng(seed)
    u = rng.normal(size=(steps, 1))
    mean, cov = joint(lds, steps, u)
    return (mean + np.linalg.cholesky(cov) @ rng.normal(size=len(mean))).reshape(steps, -1), u


def random_system(seed, n=4, m=2, kind="plain"):
    """The arguments of an LDS with one input."""
    rng = np.random.default_rng(seed)
    A, H = rng.normal(size=(n, n)), rng.normal(size=(m, n))
    A *= (1.1 if kind == "unstable" else 0.9) / np.abs(np.linalg.eigvals(A)).max()
    noise, start = rng.normal(size=(m + n, m + n + 2)) / 2, rng.normal(size=(n, n))
    if kind == "unobservable":
        A[:-1, -1], H[:, -1] = 0, 0
        turn = scipy.stats.ortho_group.rvs(n, random_state=seed)
        A, H = turn @ A @ turn.T, H @ turn.T
    if kind == "uneven":
        A[0, 1:], H[-1, 1:] = 0, 0
    if kind == "deficient":
        H[-1] = -2 * H[0]
    if kind == "noiseless":
        noise[:m], noise[m + 1 :], start = 0, 0, np.eye(n)
    if kind == "known start":
        start = 0 * start
    if kind == "slow":
        A = scipy.linalg.expm(0.1 * (A - np.eye(n)))
    cov = noise @ noise.T
    system = dict(A=A, H=H, Q=cov[m:, m:], R=cov[:m, :m], initial_mean=rng.normal(size=n))
    system |= dict(initial_cov=start @ start.T, B=rng.normal(size=(n, 1)))
    if kind == "everything":
        system |= dict(cross_cov=cov[m:, :m], D=rng.normal(size=(m, 1)))
        system |= dict(state_offset=rng.normal(size=n), observation_offset=rng.normal(size=m))
    return system
