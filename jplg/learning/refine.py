"""Maximum likelihood from a given model."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Float, PyTree

from jplg.core.backend import AnyArray, to_jax
from jplg.core.checks import ArrayInput, concrete
from jplg.core.lbfgs import select
from jplg.core.optimize import Rows, ravel, take, to_host
from jplg.core.precision import like_before, public
from jplg.core.pytrees import replaced
from jplg.learning import coordinates
from jplg.learning.driver import Survey
from jplg.learning.likelihoods import Family, Goal, Likelihoods, Options, traced_batch
from jplg.learning.masks import Mask, Selection, count_parameters, free_entries
from jplg.learning.pooling import Pool
from jplg.learning.problems import Problems
from jplg.learning.result import Refined, shaped
from jplg.learning.screening import free_noise
from jplg.methods.base import Method
from jplg.models import Model
from jplg.models.batches import batch_shape, with_batch
from jplg.models.nonlinear import Nonlinear

P = ParamSpec("P")

_NUDGE = 0.01  # A singular covariance is a saddle point of its root, so the first round starts beside it.


def _with_types_of_start(fit: Callable[P, Refined]) -> Callable[P, Refined]:
    """A `Nonlinear` is stored as its leaves, which load only into a model whose leaves have their types."""

    @functools.wraps(fit)
    def call(*args: P.args, **kwargs: P.kwargs) -> Refined:
        result, start = fit(*args, **kwargs), args[0] if args else kwargs["model"]
        if not isinstance(start, Nonlinear):
            return result
        return replaced(result, model=like_before(result.model, start))

    return call


@_with_types_of_start
@public
def refine(
    model: Model,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    trainable: Selection = None,
    fixed: Selection = None,
    method: Method | None = None,
    penalty: Callable[[Model], ArrayInput] | None = None,
    shrinkage: float = 0.0,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    max_steps: int = 1000,
    tolerance: float = 1e-7,
    starts: int = 1,
    batch_size: int | None = None,
    pooled: bool = True,
    groups: ArrayInput | None = None,
    progress: bool = True,
) -> Refined:
    """Maximise the likelihood, starting from `model`. The result is never worse than the start.

    Covariances move by their roots, so they stay valid, and steps are scaled by the data, so units do not
    matter. A step on which any trajectory fails is rejected.

    Args:
        model: Any model, such as that of an earlier fit. Arrays that are None stay so.
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, `(..., T, l)` or a ragged list.
        trainable: What may change: names, as in `("Q", "R")`; a dict from names to masks of entries; a
            function such as `lambda model: model.f`; or a copy of the model with booleans for leaves. The
            default is everything but `PerStep` arrays and, unless there are more episodes than states and
            than channels, the initial mean and covariance, which so few would collapse.
        fixed: What must not change, in the same forms.
        method: How to filter a nonlinear model.
        penalty: A function from a model to nats, subtracted from the log-likelihood: minus a log-prior.
        shrinkage: The weight, in time steps of data, of a Gaussian prior that is centred on `model`.
        optimizer: An optax optimiser in place of L-BFGS. It sees the scaled coordinates, in which a
            learning rate near 0.02 suits Adam.
        max_steps: The most steps to take; with `optimizer` and `batch_size`, passes over the data.
        tolerance: Stop when ten steps gain less than this many nats per reading.
        starts: How many searches to run at once: one from `model`, and the others from points about it.
        batch_size: The most episodes to filter at once. L-BFGS adds up the batches' gradients; an
            `optimizer` makes a step for each batch.
        pooled: Whether one model serves all the series. With False each gets its own, every field of the
            result has the batch axes, and `status` marks the series that could not be fitted.
        groups: A label for each series. Each label gets its own model, in their sorted order, as above.
        progress: Whether a run of more than a few seconds shows a bar. A traced run never does.

    Returns:
        A `Refined`: the best model, its log-likelihood, and whether the search converged.

    Raises:
        ValueError: If the start fails on the data, or if the noise is free and a channel is constant or
            duplicated. When traced, `converged` is false instead.

    Example:
        >>> import jplg
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> result = jplg.refine(level, jplg.datasets.nile().y, trainable=("Q", "R"))
        >>> print(f"{result.log_likelihood:.1f} {result.converged}")
        -632.5 True
    """
    if not 0 <= shrinkage < math.inf:
        raise ValueError(f"shrinkage must be finite and not negative; got {shrinkage!r}.")
    options = Options(method, penalty, optimizer, max_steps, tolerance, starts, batch_size, progress)
    if (not pooled or groups is not None) and not concrete(model, y, u):
        alone = functools.partial(refine, model, trainable=trainable, fixed=fixed, shrinkage=shrinkage)
        return traced_batch(functools.partial(alone, **options._asdict()), y, u, groups)
    model, problems = options.pose(model, y, u, pooled, groups)
    return refine_all(model, problems, trainable, fixed, options, shrinkage)


def refine_all(
    model: Any, problems: Problems, trainable: Any, fixed: Any, options: Options, shrinkage: Any
) -> Refined:
    """`shrinkage` and the tolerance may have an entry for each problem."""
    start = one_each(model, problems)
    first = model if not (problems.shape and batch_shape(model)) else model[(0,) * len(batch_shape(model))]
    learn_start = problems.episodes > max(model.dim, problems.channels)
    free = free_entries(first, trainable, fixed, learn_start)
    count = count_parameters(first, free, problems.channels)
    noisy = free_noise(first, free, problems.channels)
    point, fields = FreeLeaves(start, free, problems, options, shrinkage).solve(start, count, noisy, "refine")
    return Refined(shaped(problems, point), **fields, _free=free)


def one_each(model: Any, problems: Problems) -> Any:
    """The model with a row for each problem. Batch axes that it has give each its own."""
    if not (shape := problems.shape):
        return take(to_host(model), None)
    try:
        batched = with_batch(model, shape)
    except ValueError as error:
        raise ValueError(f"The model has batch axes {batch_shape(model)}; the fits have {shape}.") from error
    return jax.tree.map(lambda leaf: leaf.reshape(len(problems), *leaf.shape[len(shape) :]), batched)


class _Masked(Family):
    free: tuple[Mask, ...] = eqx.field(static=True)


class FreeLeaves(Likelihoods):
    """The models that differ from those of `start` only in the `free` entries."""

    def __init__(
        self, start: Any, free: tuple[Mask, ...], problems: Problems, options: Options, shrinkage: Any = 0
    ):
        size = sum(leaf[0].size for leaf, mask in zip(jax.tree.leaves(start), free, strict=True) if mask)
        super().__init__(_Masked(free), problems, options, size, shrinkage)
        self.start = start

    def survey(self, which: Rows, point: PyTree) -> Survey:
        return self.run(_survey, which, point, take(self.start, which))

    def begin(self, which: Rows, point: PyTree) -> tuple[Survey, Float[AnyArray, " K"]]:
        survey, loss = super().begin(which, point)
        # From an offset far below the data, gradient steps would explain the level by a unit root, and stay.
        if not self.shrinkage.any() and (moved := self.run(_recentred, which, point)) is not None:
            there, lower = super().begin(which, moved)
            survey = select(lower < loss, there, survey)
        return survey, loss


def _survey(goal: Goal, pool: Pool, point: Any, start: Any) -> Survey:
    chart = coordinates.scaled(to_jax(point), start, goal.family.free, pool.sample, goal.method)  # type: ignore[attr-defined]
    return Survey(chart, ravel(chart.origin(np.float32(_NUDGE))))


def _recentred(goal: Goal, pool: Pool, point: Any) -> Any:
    return coordinates.recentred(point, goal.family.free, pool.sample)  # type: ignore[attr-defined]
