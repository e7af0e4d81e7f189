"""Filters and smoothers as a user would write them in JAX, in covariance form and with no checks.

Each comes in several forms, since the fastest depends on the sizes. `a` is a dictionary of a model's arrays,
and `r` holds the variances of independent sensors.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve


class Matrices:
    """One trajectory, under `vmap`."""

    dot = staticmethod(jnp.matmul)

    @staticmethod
    def run(function, a, *series, separate=False):
        return jax.vmap(function, (0 if separate else None, *[0] * len(series)))(a, *series)

    @staticmethod
    def lifted(function):
        """A function of one state, for states in this form."""
        return function

    @staticmethod
    def each(array, y):
        return array


class Sums(Matrices):
    """Likewise, with products written as sums, which XLA fuses."""

    @staticmethod
    def dot(a, b):
        return (a[:, :, None] * b[None]).sum(1)


class BatchLast(Sums):
    """All trajectories at once, along the last axis, so that arithmetic is vectorised across them."""

    @staticmethod
    def run(function, a, *series, separate=False):
        a = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1) if separate else a[..., None], a)
        found = function(a, *(jnp.moveaxis(a, 0, -1) for a in series))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)

    @staticmethod
    def lifted(function):
        return jax.vmap(function, -1, -1)

    @staticmethod
    def each(array, y):
        return jnp.broadcast_to(array, array.shape[:-1] + y.shape[-1:])


class InBlocks(BatchLast):
    """Likewise, for as many at a time as stay in a CPU's cache. That must divide their number."""

    @staticmethod
    def run(function, a, *series, separate=False):
        def block(given):
            return BatchLast.run(function, given[0] if separate else a, *given[1], separate=separate)

        size = math.gcd(len(series[0]), 128)
        blocks = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), (a if separate else None, series))
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), lax.map(block, blocks))


def transposed(a):
    return a.swapaxes(0, 1)


def symmetric(a):
    return (a + transposed(a)) / 2


def by_cholesky(x, P, H, innovation, r):
    gain = cho_solve(cho_factor(H @ P @ H.T + jnp.diag(r), lower=True), H @ P).T
    return x + gain @ innovation, symmetric(P - gain @ H @ P), None


def one_at_a_time(x, P, H, innovation, r):
    """With no LAPACK. It also gives each sensor's gain, innovation and variance."""
    move, steps = 0 * x, []
    for j in range(len(r)):
        across = (P * H[j][None]).sum(1)
        variance, error = (H[j] * across).sum(0) + r[j], innovation[j] - (H[j] * move).sum(0)
        gain = across / variance
        move, P = move + gain * error, P - gain[:, None] * across[None]
        steps.append((gain, error, variance))
    return x + move, symmetric(P), steps


def _forward(form, update, a, y, r):
    def step(state, row):
        x, P = state
        mean, cov, sensors = update(x, P, a["H"], row[0] - (a["H"] * x[None]).sum(1), row[1])
        after = (a["A"] * mean[None]).sum(1), form.dot(form.dot(a["A"], cov), transposed(a["A"])) + a["Q"]
        return after, (mean, cov, after, sensors)

    return lax.scan(step, (form.each(a["initial_mean"], y), form.each(a["initial_cov"], y)), (y, r))[1]


def _filter(form, update, a, y, r):
    return _forward(form, update, a, y, r)[:2]


def _rauch(a, y, r):
    def step(later, row):
        mean, cov, (ahead, ahead_cov), _ = row
        gain = cho_solve(cho_factor(ahead_cov, lower=True), a["A"] @ cov).T
        found = mean + gain @ (later[0] - ahead), cov + gain @ (later[1] - ahead_cov) @ gain.T
        return found, found

    rows = _forward(Matrices, by_cholesky, a, y, r)
    return lax.scan(step, jax.tree.map(lambda a: a[-1], rows[2]), rows, reverse=True)[1]


def _bryson_frazier(form, a, y, r):
    """It inverts no matrix."""
    A, H = a["A"], a["H"]

    def step(later, row):
        mean, cov, _, sensors = row
        score, N = (A * later[0][:, None]).sum(0), form.dot(form.dot(transposed(A), later[1]), A)
        found = mean + (cov * score[None]).sum(1), cov - form.dot(form.dot(cov, N), cov)
        for j, (gain, error, variance) in reversed(list(enumerate(sensors))):
            pulled = (N * gain[None]).sum(1)
            score = score + H[j] * (error / variance - (gain * score).sum(0))
            half = (H[j] * (1 / variance + (gain * pulled).sum(0)) / 2 - pulled)[:, None] * H[j][None]
            N = N + half + transposed(half)
        return (score, N), found

    rows = _forward(form, one_at_a_time, a, y, r)
    return lax.scan(step, (0 * rows[0][0], 0 * rows[1][0]), rows, reverse=True)[1]


def _batched(form, function, *options):
    return functools.partial(form.run, functools.partial(function, *options))


FORMS = {"products": Matrices, "sums": Sums, "batch last": BatchLast}

FILTERS = {"Cholesky": _batched(Matrices, _filter, Matrices, by_cholesky)} | {
    name: _batched(form, _filter, form, one_at_a_time) for name, form in FORMS.items()
}
"""Each takes `(a, y, r)` and gives the means and the covariances."""

SMOOTHERS = {"Cholesky": _batched(Matrices, _rauch)} | {
    name: _batched(form, _bryson_frazier, form) for name, form in FORMS.items()
}


def conditioned(x, P, across, S, error, gaps=False):
    """The update and the log density, by elimination. `across` is the readings' covariance with the state."""
    total = 0
    for j in range(len(S)):
        variance, own = S[j, j], error[j]
        weight, scale = 1 / variance, jnp.log(2 * math.pi * variance)
        if gaps:
            weight, scale, own = (jnp.where(jnp.isnan(own), 0, a) for a in (weight, scale, own))
        total -= (scale + weight * own**2) / 2
        gain, share = across[j] * weight, S[j] * weight
        x, P, error = x + gain * own, P - gain[:, None] * across[j][None], error - share * own
        across, S = across - share[:, None] * across[j][None], S - share[:, None] * S[j][None]
    return x, symmetric(P), total


def _total(step, mean, cov, y):
    """The sum of a filter's scores. Its state takes the shapes that a step gives it."""
    shapes = jax.eval_shape(step, (mean, cov), y[0])[0]
    start = tuple(jnp.broadcast_to(a, b.shape) for a, b in zip((mean, cov), shapes, strict=True))
    return lax.scan(step, start, y)[1].sum(0)


def _times(form, matrix, vector):
    return form.dot(matrix, vector[:, None])[:, 0]


def likelihood(form, a, y, gaps=False):
    """For any R. With one model and no gaps, the trajectories share their covariances."""
    A, H = a["A"], a["H"]

    def step(state, y):
        x, P = state
        across = form.dot(H, P)
        S = form.dot(across, transposed(H)) + a["R"]
        x, P, score = conditioned(x, P, across, S, y - _times(form, H, x), gaps)
        return (_times(form, A, x), form.dot(form.dot(A, P), transposed(A)) + a["Q"]), score

    return _total(step, a["initial_mean"], a["initial_cov"], y)


def cholesky(P):
    columns = []
    for j in range(len(P)):
        columns.append(P[j].at[:j].set(0) * lax.rsqrt(P[j, j]))
        P = P - columns[j][:, None] * columns[j][None]
    return jnp.stack(columns, 1)


def by_jacobian(form, function, x, P):
    """The mean and covariance of a function's value, and its covariance with the state."""
    slope = form.lifted(jax.jacfwd(function))(x)
    across = form.dot(slope, P)
    return form.lifted(function)(x), form.dot(across, transposed(slope)), across


def by_cubature(form, function, x, P):
    root = cholesky(P) * len(x) ** 0.5
    offsets = jnp.concatenate([root, -root], 1)
    values = form.lifted(jax.vmap(function, 1, 1))(x[:, None] + offsets)
    mean = values.mean(1)
    apart = values - mean[:, None]
    return mean, *(form.dot(apart, transposed(a)) / (2 * len(x)) for a in (apart, offsets))


def nonlinear_likelihood(form, moments, f, h, a, y):
    def step(state, y):
        predicted, S, across = moments(form, h, *state)
        x, P, score = conditioned(*state, across, S + a["R"], y - predicted)
        x, P, _ = moments(form, f, x, P)
        return (x, P + a["Q"]), score

    return _total(step, form.each(a["initial_mean"], y), form.each(a["initial_cov"], y), y)


def with_full_noise(verb, form, a, y):
    """The means and covariances of "filter" or "smooth", for any R, by whitening the readings first."""
    root, H, y = cholesky(a["R"]), a["H"], transposed(y)
    for j in range(len(root)):
        H, y = (b.at[j].divide(root[j, j]) for b in (H, y))
        H, y = (b.at[j + 1 :].add(-root[j + 1 :, j][:, None] * b[j][None]) for b in (H, y))
    given = a | {"H": H}, transposed(y), jnp.ones(y.shape[1::-1], y.dtype)
    return _filter(form, one_at_a_time, *given) if verb == "filter" else _bryson_frazier(form, *given)


def in_each_form(function, separate=False, forms=None):
    """`function(form, a, y)` for a batch, by the name of each form."""
    return {
        name: functools.partial(form.run, functools.partial(function, form), separate=separate)
        for name, form in (forms or FORMS | {"in blocks": InBlocks}).items()
    }


def posterior_draws(smoother, key, a, y, r):
    """Durbin and Koopman's simulation smoother, on the normals that jplg draws from this key."""
    (count, steps, m), n = y.shape, len(a["A"])
    first_key, later_key = jax.random.split(key)
    first = jax.random.normal(first_key, (count, 1, n))[:, 0] @ jnp.linalg.cholesky(a["initial_cov"]).T
    normal = jax.random.normal(later_key, (count, steps, m + n))
    pushes = (normal[..., m:] @ jnp.linalg.cholesky(a["Q"]).T).swapaxes(0, 1)
    x = lax.scan(lambda x, push: (x @ a["A"].T + push, x), first, pushes)[1].swapaxes(0, 1)
    return x + smoother(a, y - x @ a["H"].T - jnp.sqrt(r) * normal[..., :m], r)[0]


def extended_update(update, h, x, P, y, r):
    return update(x, P, jax.jacfwd(h)(x), y - h(x), r)[:2]


def extended_predict(form, f, x, P, Q):
    F = jax.jacfwd(f)(x)
    return f(x), form.dot(form.dot(F, P), F.T) + Q


EXTENDED = {
    "Cholesky": (Matrices, by_cholesky),
    "products": (Matrices, one_at_a_time),
    "sums": (Sums, one_at_a_time),
}
"""The form and the update of each extended filter."""
