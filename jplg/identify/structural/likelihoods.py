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
from jplg.core.lyapunov import refined_sum, stationary
from jplg.core.optimize import Evaluate, Rows
from jplg.identify.structural.space import Space
from jplg.inference import posing
from jplg.inference.backends.choose import is_direct, linear_pass
from jplg.learning.driver import Affine, Chart, Positions, Starts, Survey
from jplg.learning.likelihoods import Family, Likelihoods, Options
from jplg.learning.pooling import Pool
from jplg.learning.problems import Problems
from jplg.models.lds import AXES
from jplg.models.regression import given_inputs
from jplg.models.structural.blocks import model_of

_IMAGINARY_STEP = 1e-30
# With more derivatives of the models' entries than this, it pays to compile the chain rule.
_MOST_SLOPES = 2**17
# The first of each pair is for variances, whose likelihood has none of an ARMA's long ridges.
_SAME_MAXIMUM, _PATIENCE = (0.6, 0.15), (10, 100)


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
        self.space, model = space, space.example
        self.on_host = not problems.devices and space.assembly.density is None and is_direct(model)
        self.slopes = len(problems) * space.size * (model.dim + problems.channels) ** 2

    def losses(self, which: Rows, chart: Chart) -> Evaluate:
        if not self.on_host or self.slopes * min(self.copies, 4 + 2 * len(self.problems)) > _MOST_SLOPES:
            return super().losses(which, chart)

        def prepare(pool: Pool, chart: _WithUnits) -> Evaluate:
            blocks = self._shared if len(self.problems) == 1 else posed(self.space, pool)

            def evaluate(position: Positions) -> tuple[np.ndarray, np.ndarray]:
                value, gradient = score(self.space, blocks, *chart(position))
                share = -1 / pool.readings[..., None]
                return value * share[..., 0], (gradient[:, None] @ chart.matrix)[:, 0] * share

            return evaluate

        return self.problems.bind(prepare, which, chart, fill=False)

    @functools.cached_property
    def _shared(self) -> list[Any]:
        return posed(self.space, self.problems.tables[0].pool)

    def survey(self, which: Rows, point: PyTree) -> Survey:
        return Survey(_WithUnits(point[0], self.basis[which], point[1]), 0 * point[0])

    def begin(self, which: Rows, point: PyTree) -> tuple[Survey, Float[AnyArray, " K"]]:
        """The point only places the coordinates, so it needs no score."""
        return self.survey(which, point), np.full(len(which), np.inf)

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
        arrays = posing.posed(posing.of_model(given_inputs(model, block.data.u)), block.data, None)
        found = linear_pass("filter", arrays, {"standardized_residual": block.data.y.shape[-2:]})
        xp = namespace(residual := found["standardized_residual"])
        scored = ~xp.isnan(residual)
        terms = xp.stack([scored.sum(-2).astype(free.dtype), (xp.where(scored, residual, 0) ** 2).sum(-2)])
        totals.append((terms * xp.broadcast_to(block.weights[..., None], terms.shape)).sum(-2))
    count, squares = sum(totals[1:], totals[0])
    shape = len(free), count.shape[-1]
    return xp.broadcast_to(count, shape), xp.broadcast_to(squares, shape)


_compiled_residuals = quick_jit(full_precision(_residuals))


def posed(space: Space, pool: Pool) -> list[tuple[posing.Arrays, np.ndarray]]:
    """Each block's problem with zeros for the arrays that the free numbers move, and its weights."""
    fields = space.fields(*np.ones((2, 1, space.size)))
    model = model_of(fields | {name: 0 * array[0] for name, array in _moving(fields).items()}, checked=False)
    found = (posing.posed(posing.of_model(given_inputs(model, a.data.u)), a.data, None) for a in pool.blocks)
    return [(arrays, block.weights) for arrays, block in zip(found, pool.blocks, strict=True)]


def _moving(fields: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: a for name, a in fields.items() if isinstance(a, np.ndarray) and a.ndim > len(AXES[name])}


def score(
    space: Space, blocks: list[Any], free: np.ndarray, unit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood of the `posed` blocks at each row of `(K, size)` free numbers, and its gradient."""
    (count, size), steps = free.shape, 1j * _IMAGINARY_STEP * np.eye(max(space.size, 1), space.size)
    moving, start, block = _moving(space.fields(free[:, None] + steps, unit[:, None])), {}, space.stationary
    own = {name: posing.shaped(array[:, :1].real, len(AXES[name])) for name, array in moving.items()}
    wanted = {f"by_{name}": array.shape[2:] for name, array in own.items()}
    if block and own.keys() & {"A", "Q"}:
        root = np.zeros((count, 1, 1, *blocks[0][0]["A"].shape[-2:]))
        A, Q = ((blocks[0][0][name] + own.get(name, root))[block] for name in "AQ")
        cov, status = stationary(A, Q)
        root[block], wanted["by_initial_cov"] = cov.root, root.shape[2:]
        start = {"initial_root": root, "initial_status": status[..., None, None]}
    value, scores = np.zeros(count), dict[str, np.ndarray]()
    for fixed, weights in blocks:
        arrays = fixed | {name: fixed[name] + array for name, array in own.items()} | start
        arrays |= {"dynamics": arrays["A"]} if "dynamics" in fixed else {}
        found = linear_pass("scores" if wanted else "log_likelihood", arrays, wanted)
        value += np.where(weights > 0, found["log_likelihood"], 0).sum(-1)
        for name in wanted:
            total = weights[..., None, :] @ found[name].reshape(count, weights.shape[-1], -1)
            scores[name] = total + scores[name] if name in scores else total
    if start:  # A and Q also act by way of `P = A P Aᵀ + Q`, whose adjoint is a Lyapunov equation too.
        adjoint = refined_sum(A.mT, scores["by_initial_cov"].reshape(root.shape)[block])
        for name in own.keys() & {"A", "Q"}:
            through = adjoint if name == "Q" else 2 * adjoint @ A @ cov.root @ cov.root.mT
            scores[f"by_{name}"].reshape(root.shape)[block] += through
    gradient = np.zeros(free.shape)
    for name, array in moving.items():
        gradient += np.vecdot(array.imag.reshape(count, size, -1), scores[f"by_{name}"])
    return value, gradient / _IMAGINARY_STEP
