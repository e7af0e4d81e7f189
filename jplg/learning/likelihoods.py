"""The objectives of `refine` and `maximize_likelihood`, which JAX compiles; and their results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jplg._jax.compiling import quick_jit
from jplg.core import optimize
from jplg.core.backend import AnyArray, to_jax
from jplg.core.checks import ArrayInput, cheap_to_read, check_count, concrete
from jplg.core.lbfgs import Point
from jplg.core.optimize import Evaluate, Flat, Proposer, Rows, layout_of, ravel, take, to_host, unravel
from jplg.core.pytrees import replaced
from jplg.learning.driver import Chart, Objectives, Positions, Settings, Survey, maximize
from jplg.learning.pooling import Pool, by_epochs
from jplg.learning.problems import Problems, pose
from jplg.learning.records import by_group, with_one_batch
from jplg.learning.result import Refined, fields_of
from jplg.learning.screening import ceilings, count_scored, screen
from jplg.models.batches import stack


class Options(NamedTuple):
    """The arguments that `refine` and `maximize_likelihood` share."""

    method: Any = None
    penalty: Callable[[Any], Any] | None = None
    optimizer: Any = None
    max_steps: int = 1000
    tolerance: Any = 1e-7
    starts: int = 1
    batch_size: int | None = None
    progress: bool = False

    def pose(self, model: Any, y: Any, u: Any, pooled: bool, groups: Any) -> tuple[Any, Problems]:
        reduce = None in (self.optimizer, self.batch_size)
        return pose(
            model,
            y,
            u,
            self.method,
            self.batch_size,
            pooled=pooled,
            groups=groups,
            copies=self.starts,
            reduce=reduce,
        )


class Family(eqx.Module):
    """A set of models. Here a point is the model itself."""

    def subject(self, point: PyTree) -> PyTree:
        """What is estimated, and what a penalty is a function of."""
        return point

    def model(self, point: PyTree) -> Any:
        return point


class Goal(NamedTuple):
    """What the problems have in common."""

    family: Family
    method: Any
    penalty: Callable[[Any], Any] | None
    optimizer: Any


class Likelihoods(Objectives):
    """Each is a log-likelihood less `penalty(subject)` and `shrinkage * |coordinates|² / 2`.

    The functions given to `bind` and `run` take the goal, one problem's pool, and one row of their own.
    """

    def __init__(self, family: Family, problems: Problems, options: Options, size: int, shrinkage: Any = 0):
        optimizer = optimize.read_options(options.optimizer, options.max_steps, np.max(options.tolerance))
        self.goal = Goal(family, options.method, options.penalty, optimizer)
        self.problems, self.options, self.size = problems, options, size
        self.copies = check_count("starts", options.starts)
        self.shrinkage = np.broadcast_to(np.float32(shrinkage), len(problems))

    def bind(self, function: Callable[..., PyTree], which: Rows, *own: PyTree) -> Callable[..., PyTree]:
        def prepare(pool: Pool, *own: PyTree) -> Callable[..., PyTree]:
            if len(self.problems) == 1:
                flat = Flat((self.goal, pool)), Flat(to_jax(own) if len(which) == 1 else own)
                return functools.partial(optimize.on_rows, function, self.problems.tables[0].width, *flat)
            if all(block.weights.shape[1:] == (1,) for block in pool.blocks):  # A series needs no axis.
                pool = Pool(take(pool.blocks, np.s_[:, 0]), pool.readings)
            flat = Flat((self.goal,)), Flat((pool, *own))
            return functools.partial(optimize.on_rows, function, len(pool.readings), *flat)

        return self.problems.bind(prepare, which, *own)

    def run(self, function: Callable[..., PyTree], which: Rows, *own: PyTree) -> PyTree:
        """For one problem whose data are cheap to read, it runs in NumPy around the verbs."""
        pool = self.problems.tables[0].pool
        if len(self.problems) > 1 or not all(map(cheap_to_read, jax.tree.leaves((pool, own)))):
            return self.bind(function, which, *own)()
        return take(to_host(function(self.goal, pool, *take(own, 0))), None)

    def losses(self, which: Rows, chart: Chart) -> Evaluate:
        return self.bind(_evaluate, which, chart, self.shrinkage[which])

    def moved(self, which: Rows, chart: Chart, position: Positions) -> tuple[PyTree, Float[AnyArray, " K"]]:
        return self.run(_moved, which, chart, self.shrinkage[which], position)

    def proposer(self, which: Rows, survey: Survey) -> Proposer | None:
        def steps(rows: Rows) -> Any:
            return self.bind(_propose, which[rows], take(survey.chart, rows), self.shrinkage[which[rows]])

        return self.goal.optimizer and Proposer(steps, self.bind(_first_memory, which, *survey)())

    def solve(
        self, start: PyTree, count: int, noisy: np.ndarray, label: str
    ) -> tuple[PyTree, dict[str, Any]]:
        """The best points, and the fields of a result but for the model.

        Args:
            start: A point for each problem.
            count: The number of parameters.
            noisy: `(m, m)`: the entries of the readings' noise that are free.
        """
        problems, options, everyone = self.problems, self.options, np.arange(len(self.problems))
        has_prior = options.penalty is not None or bool(self.shrinkage.any())
        scored = self.run(scored_readings, everyone, start)
        status = screen(problems, noisy & (not has_prior), scored, count * (not has_prior))
        one_round = self.goal.optimizer is not None or bool(self.shrinkage.any())
        settings = Settings(int(options.max_steps), options.tolerance, options.progress, label, one_round)
        maxima = maximize(self, start, status == 0, ceilings(problems, scored), settings)
        if not problems.shape and concrete(maxima) and not np.isfinite(maxima.log_likelihood[0]):
            raise ValueError(
                "The starting model's log-likelihood, its gradient or the penalty is not finite. "
                "jplg.filter(model, y, u).status says which trajectories fail, and why."
            )
        fields = fields_of(problems, maxima, scored, status) | {"parameter_count": count}
        return maxima.point, fields if problems.shape else fields | {"status": None}


def loss(
    goal: Goal, pool: Pool, chart: Chart, shrinkage: Any, coordinates: PyTree, batch: Any = None
) -> Array:
    """Nats per reading, on all the data or estimated from one mini-batch."""
    model, method = goal.family.model(point := chart(coordinates)), goal.method
    value = pool.log_likelihood(model, method) if batch is None else pool.estimate(model, method, batch)
    return (_penalty(goal, point) + shrinkage * (ravel(coordinates) ** 2).sum() / 2 - value) / pool.readings


def _penalty(goal: Goal, point: PyTree) -> Any:
    penalty = 0 if goal.penalty is None else goal.penalty(goal.family.subject(point))
    if jnp.ndim(penalty):
        raise ValueError(f"penalty must return a scalar; got shape {jnp.shape(penalty)}.")
    return penalty


_compiled_penalty = quick_jit(_penalty)


def at(chart: Chart, position: AnyArray) -> PyTree:
    """The point at a position, which holds the chart's coordinates flat."""
    return chart(unravel(layout_of(chart.origin(0)), position))


def _evaluate(goal: Goal, pool: Pool, chart: Chart, shrinkage: Any, position: Array) -> tuple[Array, Array]:
    own = functools.partial(loss, goal, pool, chart, shrinkage)
    return optimize.value_and_gradient(own, layout_of(chart.origin(0)), position)


def _moved(goal: Goal, _: Pool, chart: Chart, shrinkage: Any, position: AnyArray) -> tuple[PyTree, AnyArray]:
    point, prior = at(chart, position), shrinkage * (position**2).sum() / 2
    penalty = prior if goal.penalty is None else prior + to_host(_compiled_penalty(goal, point))
    return point, penalty.astype(position.dtype)


def _optimizer(goal: Goal, pool: Pool) -> Any:
    return by_epochs(goal.optimizer, pool.mini_batches) if pool.split else goal.optimizer


def _first_memory(goal: Goal, pool: Pool, chart: Chart, position: Array) -> list[Array]:
    return optimize.first_memory(_optimizer(goal, pool), layout_of(chart.origin(0)), position)


def _propose(goal: Goal, pool: Pool, chart: Chart, shrinkage: Any, point: Point, memory: list[Array]) -> Any:
    own = functools.partial(loss, goal, pool, chart, shrinkage)
    return optimize.next_step(own, _optimizer(goal, pool), layout_of(chart.origin(0)), point, memory)


def scored_readings(goal: Goal, pool: Pool, point: PyTree) -> AnyArray:
    return count_scored(goal.family.model(to_jax(point)), pool, goal.method)


def traced_batch(
    fit: Callable[..., Refined], y: ArrayInput, u: ArrayInput | None, groups: ArrayInput | None
) -> Refined:
    """Under a trace no problem can leave early, so each group is fitted in turn, and series under `vmap`."""
    if groups is not None:
        labels, parts = by_group(y, u, groups)
        results = [fit(*part) for part in parts]
        leaves = zip(*map(jax.tree.leaves, results), strict=True)
        joined = jax.tree.unflatten(jax.tree.structure(results[0]), map(jnp.stack, leaves))
        return replaced(joined, model=stack([result.model for result in results]), groups=labels)
    y, u = with_one_batch(y, u)
    for _ in y.shape[:-2]:
        fit = eqx.filter_vmap(fit)
    return fit(y, u)
