"""A start for long series: the variances that fit the periodogram (Whittle's likelihood), and their errors.

A step of the filter costs the cube of the states, and this costs less than one run. It lands so near the
maximum, and knows the curvature so well, that one short search takes the place of several long ones.
"""

import numpy as np
from jaxtyping import Float

from jplg.identify.structural.space import Space
from jplg.models.structural.summary import Summary

_LEAST_STATES, _LEAST_STEPS, _MOST_STEPS = 16, 500, 8192
_ITERATIONS = 200


def spectral_starts(
    space: Space, summary: Summary, unit: Float[np.ndarray, "K size"]
) -> tuple[Float[np.ndarray, "K size"], Float[np.ndarray, "K size size"]]:
    """Free numbers, and steps in them of unit curvature for each reading. NaN where it does not apply."""
    points, bases = np.full(unit.shape, np.nan), np.full((*unit.shape, space.size), np.nan)
    setting, longest = space.assembly.setting, min(max(map(len, summary.y)), _MOST_STEPS)
    plain = setting.channels == 1 and not setting.pooled and space.assembly.density is None
    if not (plain and space.size and space.variances.all()):
        return points, bases
    if space.example.dim < _LEAST_STATES or longest < _LEAST_STEPS:
        return points, bases
    spectra, patterns = _spectra(space, longest)
    for k, y in enumerate(summary.y if spectra[1:].any(1).all() else ()):
        changes = np.diff(y[-longest:, 0])
        read = np.isfinite(changes)
        if read.sum() < max(_LEAST_STEPS - 1, 0.9 * len(changes), 8 * space.example.dim):
            continue
        inputs = [np.diff(summary.u[k][-longest:], axis=0)] if summary.u else []
        regressors = np.hstack([patterns[: len(changes)], *inputs]) * read[:, None]
        periodogram, kept = _periodogram(np.where(read, changes, 0), regressors, longest)
        if periodogram.any() and np.isfinite(periodogram).all():
            own = spectra[:, kept] * np.append(1, unit[k] ** 2)[:, None]
            points[k], bases[k] = _fitted(periodogram / read.sum(), own[0], own[1:], int(read.sum()))
    return points, bases


def _spectra(
    space: Space, steps: int
) -> tuple[Float[np.ndarray, "terms frequencies"], Float[np.ndarray, "steps patterns"]]:
    """Of the readings' changes: the spectrum with no free variance, and what a unit of each adds; and the
    patterns that the first state leaves in them."""
    fields = space.fields(np.arcsinh(np.eye(space.size + 1)[:, 1:]), np.ones((space.size + 1, space.size)))
    A, H, n = fields["A"], fields["H"][0], len(fields["A"])
    frequencies = 2 * np.pi * np.arange(1, (steps + 1) // 2) / steps
    turns = (1 + 1e-9) * np.exp(1j * frequencies)  # Just off the unit roots.
    groups = np.array_split(turns, 1 + len(turns) * n**2 // 2**20)
    gains = np.concatenate([np.linalg.solve(own[:, None, None] * np.eye(n) - A.T, H) for own in groups])
    Q = np.broadcast_to(fields["Q"], (space.size + 1, n, n))
    spectra = ((gains @ Q * gains.conj()).sum(-1).real + fields["R"].reshape(-1, 1)) * np.abs(turns - 1) ** 2
    spectra[1:] = (spectra[1:] - spectra[0]).clip(0)
    patterns = [H]
    for _ in range(steps - 1):
        patterns.append(patterns[-1] @ A)
    return spectra, np.column_stack([np.ones(steps - 1), np.diff(patterns, axis=0)])


def _periodogram(changes: np.ndarray, regressors: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """That of a regression's residuals, at the frequencies that it leaves alone; and which those are."""
    sizes = np.linalg.norm(regressors, axis=0)
    basis, strengths, _ = np.linalg.svd(regressors[:, sizes > 0] / sizes[sizes > 0], full_matrices=False)
    basis = basis[:, strengths > 1e-8]
    both = np.column_stack([changes - basis @ (basis.T @ changes), basis])
    power = np.abs(np.fft.rfft(both, steps, axis=0)[1 : (steps + 1) // 2]) ** 2
    kept = power[:, 1:].sum(1) < 0.2 * len(changes)
    return power[kept, 0], kept


def _fitted(
    periodogram: np.ndarray, given: np.ndarray, spectra: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The variances are in their units. Each update multiplies them, so they stay positive."""
    variances = np.ones(len(spectra))
    for _ in range(_ITERATIONS):
        inverse = 1 / (given + variances @ spectra)
        variances *= (spectra @ (periodogram * inverse**2)) / (spectra @ inverse)
    # A search cannot leave a variance of zero, so each starts at a fraction of its standard error or more.
    for _ in range(3):
        shares = spectra / (given + variances @ spectra)
        variances = np.maximum(variances, 0.1 / np.sqrt((shares**2).sum(1)))
    point, inverse = np.arcsinh(np.sqrt(variances)), 1 / (given + variances @ spectra)
    slopes = np.sinh(2 * point)[:, None] * spectra * inverse
    gradient = spectra @ (inverse - periodogram * inverse**2)
    curvature = slopes @ slopes.T + np.diag(2 * np.cosh(2 * point) * np.abs(gradient))
    values, vectors = np.linalg.eigh(curvature / (2 * len(periodogram)))
    return point, vectors / np.sqrt(values.clip(1e-3 / count))
