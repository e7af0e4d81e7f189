"""A structure's likelihoods for the driver. A small fit compiles nothing: NumPy builds models for the kernel.

The kernel differentiates by the model's arrays. Their derivatives by the free numbers come from building the
model with an imaginary step in each, which has no rounding error of its own.
"""

import functools
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, PyTree

from jplg._jax.compiling import quick_jit
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import full_precision
from jplg.core.lyapunov import refined_sum
from jplg.core.optimize import Evaluate, Rows, to_host
from jplg.identify.structural.space import Space
from jplg.inference import engine, posing
from jplg.inference.backends.choose import is_direct, linear_pass
from jplg.learning.driver import Affine, Chart, Positions, Starts, Survey
from jplg.learning.likelihoods import Family, Likelihoods, Options
from jplg.learning.pooling import Pool
from jplg.learning.problems import Problems
from jplg.models.lds import AXES, LDS
from jplg.models.regression import given_inputs

_IMAGINARY_STEP = 1e-30
# With more derivatives of the models' entries than this, it pays to compile the chain rule.
_MOST_SLOPES = 2**17
# The first of each pair is for variances, whose likelihood has none of an ARMA's long ridges.
_SAME_MAXIMUM, _PATIENCE = (0.6, 0.25), (10, 100)


class _Structures(Family):
    """A point is the free numbers and their units."""

    space: Space = eqx.field(static=True)

    def model(self, point: PyTree) -> Any:
        return self.space.model(*point)


class _WithUnits(Affine):
    unit: AnyArray

    def __call__(self, coordinates: PyTree) -> PyTree:
        return super().__call__(coordinates), self.unit


class StructuralLikelihoods(Likelihoods):
    """Its `basis` and `points` are set once a first run of the filter has given them their scale.

    Attributes:
        basis: `(K, size, size)`: the steps in the free numbers that suit each problem.
        points: `(K, starts, size)`: where to begin.
    """

    basis: np.ndarray
    points: np.ndarray

    def __init__(self, space: Space, problems: Problems):
        super().__init__(_Structures(space), problems, Options(), space.size)
        self.space, model = space, space.example()
        self.on_host = not problems.devices and space.assembly.density is None and is_direct(model)
        self.slopes = len(problems) * space.size * (model.dim + problems.channels) ** 2

    def losses(self, which: Rows, chart: Chart) -> Evaluate:
        if not self.on_host or self.slopes * min(self.copies, 4 + 2 * len(self.problems)) > _MOST_SLOPES:
            return super().losses(which, chart)

        def prepare(pool: Pool, chart: _WithUnits) -> Evaluate:
            def evaluate(position: Positions) -> tuple[np.ndarray, np.ndarray]:
                value, gradient = score(self.space, pool, *chart(position))
                share = -1 / pool.readings[..., None]
                return value * share[..., 0], (gradient[:, None] @ chart.matrix)[:, 0] * share

            return evaluate

        return self.problems.bind(prepare, which, chart, fill=False)

    def survey(self, which: Rows, point: PyTree) -> Survey:
        return Survey(_WithUnits(point[0], self.basis[which], point[1]), 0 * point[0])

    def moved(self, which: Rows, chart: Chart, position: Positions) -> tuple[PyTree, Float[AnyArray, " K"]]:
        return chart(position), np.zeros(len(which))

    def starts(self, which: Rows, survey: Survey) -> Starts:
        even, centre = self.space.variances, survey.chart.point  # type: ignore[attr-defined]
        positions = np.linalg.solve(self.basis[which], (self.points[which] - centre[:, None]).mT).mT
        radius = np.where(even, *_SAME_MAXIMUM)
        return Starts(positions, np.where(even, -centre, -np.inf), radius, _PATIENCE[not even.all()])

    def residuals(self, free: np.ndarray, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each problem and channel, the readings scored and the sum of their squared residuals."""
        function = functools.partial(_residuals if self.on_host else _compiled_residuals, self.space)
        prepare = functools.partial(functools.partial, function)
        return self.problems.bind(prepare, np.arange(len(free)), free, unit, fill=not self.on_host)()


def _residuals(space: Space, pool: Pool, free: AnyArray, unit: AnyArray) -> tuple[AnyArray, AnyArray]:
    model, totals = space.linear(free[:, None], unit[:, None]), []
    for block in pool.blocks:
        filtered = engine.run("filter", given_inputs(model, block.data.u), block.data, None, None, False)
        xp = namespace(residual := to_host(filtered.standardized_residual))
        scored = ~xp.isnan(residual)
        terms = xp.stack([scored.sum(-2).astype(free.dtype), (xp.where(scored, residual, 0) ** 2).sum(-2)])
        totals.append((terms * xp.broadcast_to(block.weights[..., None], terms.shape)).sum(-2))
    return sum(totals)[0], sum(totals)[1]


_compiled_residuals = quick_jit(full_precision(_residuals))


def score(space: Space, pool: Pool, free: np.ndarray, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood at each row of `(K, size)` free numbers, and its gradient."""
    (count, size), steps = free.shape, 1j * _IMAGINARY_STEP * np.eye(max(space.size, 1), space.size)
    fields = space.fields(free[:, None] + steps, unit[:, None])
    moving = {name: a for name, a in fields.items() if name in AXES and np.ndim(a) > len(AXES[name])}
    fields |= {name: a.real for name, a in fields.items() if isinstance(a, np.ndarray)}
    model = space.of_fields(fields | {name: array[:, :1].real for name, array in moving.items()})
    through_start = model.starts_stationary and bool(moving.keys() & {"A", "Q"})
    value, scores = np.zeros(count), dict.fromkeys([*moving, *["initial_cov"] * through_start], np.zeros(()))
    for block in pool.blocks:
        arrays = posing.posed(posing.of_model(given_inputs(model, block.data.u)), block.data, None)
        wanted = {
            f"by_{name}": (1, *arrays["A" if name == "initial_cov" else name].shape[-2:]) for name in scores
        }
        found = linear_pass("scores" if wanted else "log_likelihood", arrays, wanted)
        value = value + np.where(block.weights > 0, found["log_likelihood"], 0).sum(1)
        weights = block.weights[..., None, None, None]
        scores = {name: total + (weights * found[f"by_{name}"]).sum((1, 2)) for name, total in scores.items()}
    if through_start:
        by_A, by_Q = _through_start(model, arrays["initial_root"][:, 0, 0], scores["initial_cov"])
        scores |= {name: scores[name] + more for name, more in (("A", by_A), ("Q", by_Q)) if name in moving}
    gradient = np.zeros(free.shape)
    for name, array in moving.items():
        gradient += (array.imag.reshape(count, size, -1) @ scores[name].reshape(count, -1, 1))[..., 0]
    return value, gradient / _IMAGINARY_STEP


def _through_start(model: LDS, root: np.ndarray, by_start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What A and Q gain by way of `P = A P Aᵀ + Q`, whose adjoint is a Lyapunov equation too."""
    states = np.flatnonzero(~model.diffuse_directions().any(1))
    block = (..., states[:, None], states)
    A, root = model.stationary_part()[0][:, 0], root[..., states, :]
    adjoint = refined_sum(A.mT, by_start[block])
    by_A, by_Q = np.zeros((2, len(root), model.dim, model.dim))
    by_A[block], by_Q[block] = 2 * adjoint @ A @ root @ root.mT, adjoint
    return by_A, by_Q
