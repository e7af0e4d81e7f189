"""The dense joint Gaussian of a linear model: an independent answer to every linear question."""

from types import SimpleNamespace

import numpy as np

import jplg


def random_cov(rng, size, rank=None):
    root = rng.normal(size=(size, size + 2 if rank is None else rank))
    return root @ root.T / max(root.shape[1], 1)


def random_arrays(seed, n=3, m=2, l=0, correlated=False, offsets=False):
    """The keywords of a stable LDS."""
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(n, n))
    joint = random_cov(rng, m + n)
    arrays = {
        "A": 0.9 * A / np.abs(np.linalg.eigvals(A)).max(),
        "H": rng.normal(size=(m, n)),
        "Q": joint[m:, m:],
        "R": joint[:m, :m],
        "initial_mean": rng.normal(size=n),
        "initial_cov": random_cov(rng, n),
    }
    if l:
        arrays |= {"B": rng.normal(size=(n, l)), "D": rng.normal(size=(m, l))}
    if offsets:
        arrays |= {"state_offset": rng.normal(size=n), "observation_offset": rng.normal(size=m)}
    if correlated:
        arrays["cross_cov"] = joint[m:, :m]
    return arrays


def random_data(seed, shape, gaps=0.0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < gaps, np.nan, rng.normal(size=shape))


def joint(arrays, steps, u=None, xp=np):
    """The mean and covariance of (x[0..T-1], y[0..T-1]), stacked. With `xp=jnp` it is differentiable."""

    def at(name, t, shape):
        value = arrays.get(name)
        if value is None:
            return xp.zeros(shape)
        return xp.asarray(value.array[t] if isinstance(value, jplg.PerStep) else value)

    m, n = at("H", 0, ()).shape
    u = xp.zeros((steps, 0)) if u is None else u
    size = n + steps * (m + n)
    sources = np.eye(size)
    mean, loading = at("initial_mean", 0, ()), sources[:n]
    cov = sources[:, :n] @ at("initial_cov", 0, ()) @ sources[:n]
    states, readings = [], []
    for t in range(steps):
        v, w = np.split(sources[n + t * (m + n) :][: m + n], [m])
        shared = w.T @ at("cross_cov", t, (n, m)) @ v
        cov = cov + v.T @ at("R", t, ()) @ v + w.T @ at("Q", t, ()) @ w + shared + shared.T
        A, H, B, D = at("A", t, ()), at("H", t, ()), at("B", t, (n, u.shape[1])), at("D", t, (m, u.shape[1]))
        states.append((mean, loading))
        readings.append((H @ mean + D @ u[t] + at("observation_offset", t, m), H @ loading + v))
        mean, loading = A @ mean + B @ u[t] + at("state_offset", t, n), A @ loading + w
    means, loadings = (xp.concatenate(part) for part in zip(*states, *readings, strict=True))
    return means, loadings @ (cov + cov.T) @ loadings.T / 2


def posterior(arrays, y, u=None, xp=np):
    """States and readings given the readings in `y` that are not NaN.

    The states that `arrays["diffuse"]` lists start from a flat prior, by which the equations are bordered.
    """
    steps, m = y.shape
    mean, cov = joint(arrays, steps, u, xp)
    n = len(mean) // steps - m
    present = np.flatnonzero(~np.isnan(y))
    seen = steps * n + present
    S, error, cross = cov[np.ix_(seen, seen)], y.ravel()[present] - mean[seen], cov[seen]
    if q := len(arrays.get("diffuse", ())):
        starts = arrays["initial_mean"] + np.eye(n)[list(arrays["diffuse"])]
        moves = xp.stack([joint(arrays | {"initial_mean": a}, steps, u, xp)[0] - mean for a in starts])
        S = xp.block([[S, moves[:, seen].T], [moves[:, seen], xp.zeros((q, q))]])
        error, cross = xp.concatenate([error, xp.zeros(q)]), xp.concatenate([cross, moves])
    solved = xp.linalg.solve(S, xp.concatenate([error[:, None], cross], 1))
    mean, cov = mean + cross.T @ solved[:, 0], cov - cross.T @ solved[:, 1:]
    states = cov[: steps * n, : steps * n].reshape(steps, n, steps, n)
    t = np.arange(steps)
    sign, log_size = xp.linalg.slogdet(2 * np.pi * S)  # the sign keeps it analytic for complex arguments
    return SimpleNamespace(
        log_likelihood=-(error @ solved[:, 0] + log_size + xp.log(sign * (-1) ** q)) / 2
        + q * np.log(2 * np.pi),
        mean=mean[: steps * n].reshape(steps, n),
        cov=states[t, :, t],
        lag_one_cov=states[t[1:], :, t[:-1]],
        observation_mean=mean[steps * n :].reshape(steps, m),
        observation_cov=cov[steps * n :, steps * n :].reshape(steps, m, steps, m)[t, :, t],
        path_cov=states,
    )


def filtered(arrays, y, u=None, xp=np, delay=0):
    """At each step, the posterior given the readings up to `delay` steps before it."""
    rows = np.arange(len(y))[:, None]
    results = [posterior(arrays, np.where(rows <= t - delay, y, np.nan), u, xp) for t in range(len(y))]
    names = ("mean", "cov", "observation_mean", "observation_cov")
    fields = {name: xp.stack([getattr(r, name)[t] for t, r in enumerate(results)]) for name in names}
    return SimpleNamespace(**fields, log_likelihood=xp.stack([r.log_likelihood for r in results]))


def assert_close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    scale = np.abs(np.asarray(expected)[np.isfinite(expected)]).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
