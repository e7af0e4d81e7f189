"""Standard errors of maximum-likelihood estimates, from the likelihood's curvature or its scores."""

import statistics
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import ArrayInput, concrete
from jplg.core.optimize import Rows, put, take, to_host
from jplg.core.precision import public
from jplg.core.pytrees import assembled, replaced
from jplg.learning import driver
from jplg.learning.constraints import Bounded, Constraint, Positive, PositiveDefinite, Stochastic
from jplg.learning.driver import Chart, Curvature, Objectives, Survey, difference_step
from jplg.learning.entries import Entries, lines_with_errors
from jplg.learning.likelihoods import Goal, Likelihoods, Options, at
from jplg.learning.masks import Layout
from jplg.learning.parametric import Parameters, Parametric
from jplg.learning.pooling import Block, Pool
from jplg.learning.problems import pose
from jplg.learning.records import with_one_batch
from jplg.learning.refine import FreeLeaves, one_each
from jplg.learning.result import Refined, earlier_rows, shaped
from jplg.methods.base import Method
from jplg.models.plg import PLG

_ON_BOUND = 0.03  # A variance this many standard errors of its root from zero is taken to be zero.
_WELL_DETERMINED = 0.02  # The least eigenvalue of a Hessian whose diagonal is one.
KINDS = ("hessian", "opg", "sandwich")


class StandardErrors(eqx.Module):
    """The uncertainty of fitted parameters.

    Attributes:
        estimate: The parameters of `maximize_likelihood`, or the model of `refine`.
        error: Their standard errors, in the same structure; zero for entries that were held fixed, and NaN
            for an estimate on its bound, such as a variance of zero. The others' errors hold it there.
        cov: The covariance of the free entries, in the order of `names`.
        names: The free entries. Of a symmetric matrix, only the lower triangle is listed.
    """

    estimate: PyTree
    error: PyTree
    cov: Float[Array, "*batch p p"]
    names: tuple[str, ...] = eqx.field(static=True)
    _limits: tuple[list[Array], list[Array]]
    _values: Array

    @public
    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Lower and upper ends of normal intervals, cut off at the parameters' constraints."""
        z = normal_quantile(level)
        leaves, structure = jax.tree.flatten(self.estimate)
        parts = list(zip(leaves, jax.tree.leaves(self.error), *self._limits, strict=True))
        lower = [jnp.maximum(value - z * error, least) for value, error, least, _ in parts]
        upper = [jnp.minimum(value + z * error, most) for value, error, _, most in parts]
        return jax.tree.unflatten(structure, lower), jax.tree.unflatten(structure, upper)

    def __repr__(self) -> str:
        if not (eqx.is_array(self.cov) and concrete(self.cov) and self.cov.ndim == 2):
            return eqx.tree_pformat(self)
        return "\n".join(lines_with_errors(self.names, np.asarray(self._values), np.sqrt(np.diag(self.cov))))


@public
@np.errstate(all="ignore")
def standard_errors(
    result: Refined,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    kind: str = "hessian",
    method: Method | None = None,
    groups: ArrayInput | None = None,
) -> StandardErrors:
    """Standard errors and intervals for a fit whose parameters are identified.

    They are for the parameters as you see them: a variance, not its root. They ignore any penalty.

    Args:
        result: From `maximize_likelihood`, from `fit(structure=)`, or from `refine` or `em` with enough of
            the model held fixed.
        y: The readings that were fitted.
        u: Their inputs.
        kind: `"hessian"` inverts the observed information. `"opg"` inverts the outer products of each step's
            score. `"sandwich"` combines the two, and allows for noise that is not Gaussian. In statsmodels
            these are the `cov_type`s `"approx"`, `"opg"` and `"robust_approx"`.
        method: How to filter a nonlinear model.
        groups: The labels that the fit had, if any.

    Returns:
        The `StandardErrors`, which print as a table.

    Raises:
        ValueError: If the likelihood is flat, or not at a maximum, along some combination of parameters.
            When traced, or for a batch of fits, their errors are infinite instead.

    Example:
        >>> nile = jplg.datasets.nile().y
        >>> result = jplg.fit(nile, structure=jplg.structural.Level())
        >>> len(jplg.standard_errors(result, nile).names)
        2
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}; got {kind!r}.")
    if not isinstance(result, Refined):
        raise TypeError(
            f"result must come from maximize_likelihood, refine or em; got {type(result).__name__}."
        )
    batch = np.shape(result.steps)
    if batch and not concrete(result, y, u) and result.groups is None:
        each = eqx.filter_vmap(lambda *one: standard_errors(*one, kind=kind, method=method))
        return each(result, *with_one_batch(y, u, batch))
    first = result.series((0,) * len(batch)) if batch else result
    (entries, limits), estimate = _entries(first), result.model if result.params is None else result.params
    names, values = entries.names, entries.values(estimate)
    known = getattr(result, "errors", None)
    if result._cov is not None and kind == "hessian":  # The fit of a structure has found them already.
        return StandardErrors(estimate, known, result._cov, names, limits, to_jax(values))
    if (groups is None) != (result.groups is None):
        raise ValueError("groups must be given if the fit had them, and only then.")
    pooled, reduce = groups is not None or not batch, kind == "hessian"
    problems = pose(first.model, y, u, method, pooled=pooled, groups=groups, reduce=reduce)[1]
    point = earlier_rows(result, values if result._point is None else result._point, problems)
    options = Options(method)
    likelihoods: Likelihoods
    if result._build is None:
        likelihoods = FreeLeaves(point := one_each(result.model, problems), result._free, problems, options)
    elif result._point is not None:
        likelihoods = Parameters(Parametric(result._build.func, first._constraints), problems, options)
    else:
        lower, upper = map(entries.values, limits)
        bounds = assembled(Bounded, value=point[0], lower=lower, upper=upper)
        family = _Filling(result._build.func, bounds, entries, first.params)
        likelihoods = Parameters(family, problems, options)
        point = namespace(point).stack([replaced(bounds, value=row).unconstrain() for row in point])
    everyone = np.arange(len(problems))
    survey = likelihoods.survey(everyone, point)

    def entries_at(positions: AnyArray) -> AnyArray:
        return entries.values(likelihoods.bind(_subjects, everyone, survey.chart, positions)())

    outer = None if kind == "hessian" else likelihoods.bind(_outer_products, everyone, *survey)()
    cov, distance = shaped(problems, covariance(likelihoods, everyone, survey, entries_at, outer, kind))
    (variances, distance), xp = to_host((to_host(cov).diagonal(0, -2, -1), distance)), namespace(to_host(cov))
    if not batch and concrete(cov) and np.isinf(variances).any():
        raise ValueError(
            f"The likelihood has no strict maximum along a combination of "
            f"{', '.join(np.array(names)[np.isinf(variances)])}. Either these are not identified, or the fit "
            "has not converged. Hold one fixed and fit again."
        )
    if not batch and concrete(distance) and distance > 0.25:
        warnings.warn(
            f"The estimate is {distance:.2g} standard errors from a stationary point of this likelihood, so "
            "these errors are rough. The fit stopped early, or had a penalty or other data.",
            stacklevel=3,
        )
    error = entries.fill(known or jax.tree.map(xp.zeros_like, to_host(estimate)), xp.sqrt(variances))
    return StandardErrors(estimate, to_jax(error), cov, names, limits, to_jax(values))


def covariance(
    objectives: Objectives,
    which: Rows,
    survey: Survey,
    values: Callable[[AnyArray], AnyArray],
    outer: Float[AnyArray, "K P P"] | None = None,
    kind: str = "hessian",
    curvature: Curvature | None = None,
) -> tuple[Float[AnyArray, "K E E"], Float[AnyArray, " K"]]:
    """By the delta method: NaN for an estimate on its bound, and infinite for one that is not determined.

    The Hessian is measured twice, the second time in coordinates whitened by the first. Only a direction
    in which the two agree counts as determined: rounding, or a curved ridge, cannot pass for a peak.

    Args:
        values: The estimated numbers at `(K, S, P)` positions.
        outer: The sum of the outer products of each step's score, for the kinds that need it.
        curvature: The first measure, if it is known. It then serves alone where it is well conditioned.

    Returns:
        The covariances, and how many standard errors each point is from a stationary one.
    """
    gradient, directions, curvatures = curvature or driver.curvature_at(objectives, which, survey, True)
    xp, (count, size), dtype = namespace(gradient), gradient.shape, gradient.dtype
    readings = objectives.problems.readings[which].clip(1).astype(dtype)[:, None, None]
    root, eye = directions / abs(curvatures[:, None]) ** 0.5, np.eye(size, dtype=dtype)[None]
    hessian = eye.repeat(count, 0)
    if len(again := np.flatnonzero(curvatures[:, 0] < _WELL_DETERMINED) if curvature else np.arange(count)):
        step = xp.maximum(0.01 / readings[again] ** 0.5, difference_step(dtype))
        steps = xp.hstack([root.mT, -root.mT])[again] * step
        slopes = driver.gradients(objectives, which[again], take(survey.chart, again), steps)
        second = (slopes[:, :size] - slopes[:, size:]) @ root[again] / (2 * step)
        hessian = put(hessian, again, second) if curvature else second
    flat = ~(abs(hessian.diagonal(0, 1, 2) - 1.25) < 0.75)

    def inverse(matrix: AnyArray) -> AnyArray:
        sizes, axes = xp.linalg.eigh(xp.where(flat[:, None] | flat[..., None], eye, (matrix + matrix.mT) / 2))
        return axes / xp.where(sizes > 0, sizes, np.nan)[:, None] @ axes.mT

    near = difference_step(dtype) ** 0.75
    found = values(near * np.hstack([eye, -eye, 0 * eye[:, :1]]).repeat(count, 0))
    up, down = found[:, :size] - found[:, -1:], found[:, size:-1] - found[:, -1:]
    # At a limit that a parameter reaches, its value turns back: the slope vanishes beside the bend.
    spread = xp.minimum((directions**2).sum(-1, keepdims=True) / readings, 1) ** 0.5
    slope, bend = (up - down) / (2 * near), abs(up + down) * (spread / near) ** 2
    on_bound = (abs(slope) * spread).sum(1) < _ON_BOUND * bend.sum(1)

    middle = inverse(hessian) / readings
    if outer is not None:
        held = (on_bound[:, None] & (bend > 0.01 * bend.sum(1, keepdims=True))).any(-1, keepdims=True)
        whitened = root.mT @ (outer + xp.where(held, eye / spread**2, 0) * (kind == "opg")) @ root
        middle = inverse(whitened) if kind == "opg" else middle @ xp.nan_to_num(whitened) @ middle
    effects, shares = xp.where(flat[:, None], 0, slope.mT @ root), slope.mT @ directions
    cov, shares = effects @ middle @ effects.mT, (shares / abs(shares).max(-1, keepdims=True)) ** 2
    lost = (xp.where(flat[:, None], shares, 0).sum(-1) > 1e-3) | xp.isnan(cov.diagonal(0, 1, 2))
    cov = xp.where(lost[:, None] | lost[..., None], np.inf, cov)
    distance = xp.sqrt(xp.where(flat[:, None], 0, (gradient[:, None] @ root) ** 2 * readings).sum((1, 2)))
    return xp.where(on_bound[:, None] | on_bound[..., None], np.nan, cov), distance


def _subjects(goal: Goal, _: Pool, chart: Chart, positions: Array) -> PyTree:
    return jax.vmap(lambda position: goal.family.subject(at(chart, position)))(positions)


def _outer_products(goal: Goal, pool: Pool, chart: Chart, origin: Array) -> Array:
    def of_block(block: Block) -> Array:
        def steps(position: Array) -> Array:
            found = block.run("filter", goal.family.model(at(chart, position)), goal.method)
            return found.step_log_likelihood * block.weights[..., None]

        scores = jax.jacfwd(steps)(0 * origin).reshape(-1, len(origin))
        return scores.T @ scores

    return pool.sum(of_block)


def normal_quantile(level: float) -> float:
    """How many standard deviations either side of the mean hold the share `level` of a normal."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
    return statistics.NormalDist().inv_cdf((1 + level) / 2)


class _Filling(Parametric):
    """The parameters are a vector, which fills the free entries of the others."""

    entries: Entries = eqx.field(static=True)
    others: PyTree

    def subject(self, point: PyTree) -> PyTree:
        return to_jax(self.entries.fill(self.others, super().subject(point)))


def _entries(result: Refined) -> tuple[Entries, tuple[list[Array], list[Array]]]:
    """The parameters of one fit, and the least and the most that each leaf may be."""
    if isinstance(result.model, PLG) and result.params is None:
        raise ValueError(
            "A PLG's leaves are not identified, so they have no standard errors. Build it from "
            "your own parameters with jplg.maximize_likelihood."
        )
    if result._limits:
        entries, limits = Entries(result.params, 0, result._free), list(result._limits)
    elif result._build is None:
        layout = Layout(result.model)
        entries = Entries(result.model, 0, result._free, layout.covariances())
        known = dict.fromkeys(layout.variances() + layout.declared("positive_fields"), Positive.limits)
        known |= dict.fromkeys(layout.probabilities(), Stochastic.limits)
        limits = [known.get(place, Constraint.limits) for place in range(len(layout.leaves))]
    else:
        nodes = jax.tree.leaves(result._constraints, is_leaf=lambda node: isinstance(node, Constraint))
        symmetric = tuple(place for place, node in enumerate(nodes) if isinstance(node, PositiveDefinite))
        entries = Entries(result.params, 0, symmetric=symmetric)
        limits = [
            (a.lower, a.upper) if isinstance(a, Bounded) else getattr(a, "limits", Constraint.limits)
            for a in nodes
        ]
    lower, upper = list[Any](), list[Any]()
    leaves = jax.tree.leaves(result.model if result.params is None else result.params)
    for place, (leaf, ends) in enumerate(zip(leaves, to_host(limits), strict=True)):
        least = np.where(np.eye(leaf.shape[-1]), 0, -np.inf) if place in entries.symmetric else ends[0]
        for side, end in ((lower, least), (upper, ends[1])):
            side.append(namespace(end).broadcast_to(end, leaf.shape).astype(jnp.result_type(leaf, 1.0)))
    return entries, to_jax((lower, upper))
