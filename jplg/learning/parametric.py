"""Maximum likelihood for any function from parameters to a model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PyTree

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import ArrayInput, as_float, concrete
from jplg.core.optimize import Rows, iterate, layout_of, ravel, take, to_host, unravel
from jplg.core.precision import public
from jplg.learning.constraints import Bounded, Constraint
from jplg.learning.driver import Affine, Survey
from jplg.learning.likelihoods import Family, Goal, Likelihoods, Options, traced_batch
from jplg.learning.pooling import Pool
from jplg.learning.problems import Problems
from jplg.learning.result import Refined, earlier_rows, shaped
from jplg.methods.base import Method
from jplg.models import Model
from jplg.models.batches import with_batch

MAX_PROBED = 64  # With more parameters than this, each array shares one scale, and curvature is not examined.
PROBES = 12  # Attempts to find a parameter's scale.
FELT = 0.01  # The second difference sought, in nats per reading: well above float32's rounding.


@public
def maximize_likelihood(
    build: Callable[[PyTree], Model],
    params: PyTree,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    method: Method | None = None,
    penalty: Callable[[PyTree], ArrayInput] | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    max_steps: int = 1000,
    tolerance: float = 1e-7,
    starts: int = 1,
    batch_size: int | None = None,
    pooled: bool = True,
    groups: ArrayInput | None = None,
    progress: bool = True,
) -> Refined:
    """Fit the parameters of `build(params)`, a model of your own. Units do not matter.

    Args:
        build: A function from parameters to a model, which JAX can differentiate. It receives plain arrays.
            Close over whatever should stay fixed.
        params: Starting values in any pytree. Wrap one in `Positive`, `Bounded` or `PositiveDefinite` to
            constrain it. Or the result of an earlier call, to start from its estimates.
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, `(..., T, l)` or a ragged list.
        method: How to filter a nonlinear model.
        penalty: A function from the parameters to nats, subtracted from the log-likelihood.
        optimizer: An optax optimiser in place of L-BFGS, as in `refine`.
        max_steps: The most steps to take.
        tolerance: Stop when ten steps gain less than this many nats per reading.
        starts: How many searches to run at once: one from `params`, and the others from points about it.
        batch_size: The most episodes to filter at once, as in `refine`.
        pooled: Whether one model serves all the series. With False each gets its own, every field of the
            result has the batch axes, and `status` marks the series that could not be fitted.
        groups: A label for each series. Each label gets its own model, in their sorted order, as above.
        progress: Whether a run of more than a few seconds shows a bar. A traced run never does.

    Returns:
        A `Refined`, whose `params` are the fitted values and whose `model` is built from them.

    Example:
        >>> import jplg
        >>> def level(p):
        ...     return jplg.LDS(A=1, H=1, Q=p["Q"], R=p["R"], initial_mean=0, initial_cov=jplg.Diffuse())
        >>> start = {"Q": jplg.Positive(1.0), "R": jplg.Positive(1.0)}
        >>> result = jplg.maximize_likelihood(level, start, jplg.datasets.nile().y)
        >>> print(f"{result.params['R']:.3g}")
        1.51e+04
    """
    if not callable(build):
        raise TypeError(f"build must be a function from parameters to a model; got {type(build).__name__}.")
    if earlier := params if isinstance(params, Refined) else None:
        if earlier._point is None:
            raise TypeError("params may be a result of maximize_likelihood only. Pass a .model to refine.")
        first = earlier.series((0,) * np.ndim(earlier.steps)) if np.ndim(earlier.steps) else earlier
        constraints, start = first._constraints, first._point
    family = Parametric(build, constraints if earlier else jax.tree.map(_read, params, is_leaf=_is_parameter))
    if not any(leaf.size for leaf in jax.tree.leaves(family.start)):
        raise ValueError(f"params must hold at least one number; got {params!r}.")
    model = family.model(start := to_host(start) if earlier else ravel(family.unconstrained()))
    if not (isinstance(model, eqx.Module) and hasattr(model, "dim")):
        raise TypeError(f"build must return an LDS, a PLG or a Nonlinear model; got {type(model).__name__}.")

    options = Options(method, penalty, optimizer, max_steps, tolerance, starts, batch_size, progress)
    if (not pooled or groups is not None) and not concrete(model, y, u):
        alone = functools.partial(maximize_likelihood, build, params, **options._asdict())
        return traced_batch(alone, y, u, groups)
    problems = options.pose(model, y, u, pooled, groups)[1]
    everyone, likelihoods = np.arange(len(problems)), Parameters(family, problems, options)
    points = earlier_rows(earlier, earlier._point, problems) if earlier else start[None][0 * everyone]
    gaussian = getattr(model, "log_density", None) is None
    noisy = np.eye(problems.channels, dtype=bool) & bool(problems.shape) & gaussian
    point, fields = likelihoods.solve(points, start.size, noisy, "fit")
    rows = *likelihoods.run(_built_for_a_batch if problems.shape else _built, everyone, point), point
    found = shaped(problems, (*rows, take(take(to_host(family.start), None), 0 * everyone)))
    hidden = functools.partial(build)  # Hides any arrays inside it from the static field.
    return Refined(found[1], **fields, params=found[0], _point=found[2], _constraints=found[3], _build=hidden)


def _built(goal: Goal, _: Pool, point: AnyArray) -> tuple[PyTree, Any]:
    return goal.family.subject(point), goal.family.model(point)


def _built_for_a_batch(goal: Goal, _: Pool, point: AnyArray) -> tuple[PyTree, Any]:
    return goal.family.subject(point), with_batch(goal.family.model(point), ())


class Parametric(Family):
    """A point is the vector of all unconstrained numbers."""

    build: Callable[[Any], Any]
    start: PyTree

    def unconstrained(self) -> PyTree:
        return jax.tree.map(_unconstrain, to_host(self.start), is_leaf=_is_parameter)

    def subject(self, point: PyTree) -> PyTree:
        start, point = to_host((self.start, point))
        free = unravel(layout_of(self.unconstrained()), point)
        return to_jax(jax.tree.map(_constrain, start, free, is_leaf=_is_parameter))

    def model(self, point: PyTree) -> Any:
        return self.build(self.subject(point))


class _Probe(NamedTuple):
    step: AnyArray
    effect: AnyArray
    count: AnyArray
    done: AnyArray


class Parameters(Likelihoods):
    """The likelihoods of a `Parametric` family."""

    def __init__(self, family: Parametric, problems: Problems, options: Options):
        sizes = [array.size for array in jax.tree.leaves(family.unconstrained())]
        super().__init__(family, problems, options, sum(sizes))
        leaves = jax.tree.leaves(to_host(family.start), is_leaf=_is_parameter)
        self.periodic = ravel([_periodic(leaf, size) for leaf, size in zip(leaves, sizes, strict=True)])
        self.group = np.arange(self.size) if self.size <= MAX_PROBED else np.repeat(range(len(sizes)), sizes)

    def chart(self, point: AnyArray, scale: AnyArray) -> Affine:
        if self.size > MAX_PROBED:
            return Affine(point, scale)
        return Affine(point, scale[:, None] * np.eye(self.size, dtype=scale.dtype)[None])

    def survey(self, which: Rows, point: AnyArray) -> Survey:
        """Find each parameter's scale by trial, since its size says little: it may well start at zero.

        The step sought has effects, forwards and backwards, that add up to about `FELT`.
        """
        unscaled, groups = self.chart(point, np.ones(point.shape, point.dtype)), self.group.max() + 1
        centre = self.losses(which, unscaled)(0 * point)[0]
        xp, (owner, index) = namespace(point, centre), np.divmod(np.arange(len(which) * groups), groups)
        member = (self.group == np.arange(groups)[:, None]).astype(point.dtype)
        size = xp.sqrt(point**2 @ (member.T / member.sum(1))).ravel()
        cap = xp.where(member @ self.periodic.astype(point.dtype) > 0, 0.1, np.inf).astype(point.dtype)[index]
        guess = xp.minimum(xp.where(size > 0, size, 1) / 10, cap)

        def attempt(rows: Rows, probe: _Probe) -> _Probe:
            both, steps = np.tile(owner[rows], 2), probe.step[:, None] * member[index[rows]]
            losses = self.losses(which[both], take(unscaled, both))(xp.vstack([steps, -steps]))[0]
            # A very poor start has large rounding errors.
            effect = abs(losses - centre[both]) / xp.maximum(1, abs(centre[both]) / 30)
            effect = xp.where(xp.isnan(effect), np.inf, effect).reshape(2, -1).sum(0)
            step = xp.minimum(probe.step * xp.clip(xp.sqrt(FELT / effect), 1 / 30, 30), cap[rows])
            unsettled = (effect > 4 * FELT) | ((effect < FELT / 4) & (step < cap[rows]))
            return _Probe(step, effect, probe.count + 1, ~unsettled | (probe.count + 1 >= PROBES))

        first = _Probe(guess, np.inf * guess, 0 * index, ~xp.isfinite(centre)[owner])
        step, effect, *_ = iterate(attempt, first)
        # A parameter that the likelihood hardly depends on must not be given an enormous scale.
        step = xp.where((effect < FELT / 4) & (step < cap), xp.minimum(guess, step), step)
        return Survey(self.chart(point, step.reshape(-1, groups)[:, self.group] / FELT**0.5), 0 * point)


def _is_parameter(node: Any) -> bool:
    """A constraint is one parameter, and so is a list of plain numbers."""
    return isinstance(node, Constraint) or (
        isinstance(node, list) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(node))
    )


def _read(leaf: Any) -> Any:
    if isinstance(leaf, Constraint):
        return leaf
    value = as_float("params", leaf)
    if concrete(value) and not np.isfinite(value).all():
        raise ValueError(f"params must be finite; got {value}.")
    return value


def _unconstrain(leaf: Any) -> AnyArray:
    return leaf.unconstrain() if isinstance(leaf, Constraint) else leaf


def _constrain(leaf: Any, free: AnyArray) -> AnyArray:
    return leaf.constrain(free) if isinstance(leaf, Constraint) else free


def _periodic(leaf: Any, size: int) -> AnyArray:
    """Which free numbers are angles, as those between two finite limits are."""
    if not isinstance(leaf, Bounded):
        return np.zeros(size, bool)
    return namespace(leaf).isfinite(leaf.upper - leaf.lower).ravel()
