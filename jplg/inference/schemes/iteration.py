"""Linearising again about the posterior: the smoother's passes, and the line search that damps each step.

An undamped step is one of Gauss-Newton, and can overshoot by any amount. So the misfit, which is minus twice
the log density of the states and readings, is tried at several fractions of the step at once.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import semidefinite_root
from jplg.core.gaussian import Gaussian, Noise
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, flag
from jplg.core.triangular import invert_lower
from jplg.inference.backends.choose import linear_pass
from jplg.inference.batch import choose, differentiable_where, widen
from jplg.inference.problem import Problem
from jplg.inference.scan import scan
from jplg.inference.schemes.base import Posterior, State
from jplg.inference.schemes.conditional import Conditional, approximate, without_noise
from jplg.inference.schemes.linearising import Affine, linearise
from jplg.inference.schemes.system import System
from jplg.methods.base import Rule
from jplg.methods.options import MethodPlan

_FRACTIONS = np.array([0, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64, 1 / 256, 1 / 2048])


def as_system(sensor: Affine, transition: Affine) -> System:
    after, before = (0, len(transition.offset)), (len(sensor.offset), 0)
    parts = zip(sensor.triangular().noise, transition.triangular().noise, strict=True)
    noise = Noise(*(lanes.pad(v, after, after) + lanes.pad(w, before, before) for v, w in parts))
    offset = lanes.join_vectors([sensor.offset, transition.offset])
    return System(lanes.join([sensor.slope, transition.slope], 0), None, offset, noise)


def as_arrays(system: System, problem: Problem, status: Array) -> dict[str, Array]:
    """A problem with this linearisation, as a linear pass takes it, but with its lanes still last."""
    y, (mean, root, slack), (noise, noise_slack) = problem.series.y, problem.start.x, system.noise
    m, offset = y.shape[1], system.offset[:, :, None]  # type: ignore[index]
    arrays = {"H": system.matrix[:, :m], "A": system.matrix[:, m:], "y": y[:, :, None], "noise_root": noise}
    arrays |= {"observation_offset": offset[:, :m], "state_offset": offset[:, m:]}
    arrays |= {
        "R": noise_slack[:, :m, :m],
        "Q": noise_slack[:, m:, m:],
        "initial_status": status[None, None, None],
    }
    arrays |= {"initial_mean": mean[None, :, None], "initial_root": root[None], "initial_cov": slack[None]}
    arrays["initial_scale"] = lax.stop_gradient(problem.start.scale)[None, :, None]
    return arrays if problem.lengths is None else arrays | {"lengths": problem.lengths[None, None, None]}


def _solve(system: System, problem: Problem, status: Array) -> tuple[Posterior, Scalar, Array]:
    """The linear smoother, whose lanes come first."""
    arrays = {name: jnp.moveaxis(a, -1, 0) for name, a in as_arrays(system, problem, status).items()}
    (steps, m, _), n = problem.series.y.shape, len(problem.start.x.mean)
    shapes = Posterior((steps, n), (steps, n, n), (steps - 1, n, n), (steps, m), (steps, m, m))._asdict()  # type: ignore[arg-type]
    found = {name: jnp.moveaxis(a, 0, -1) for name, a in linear_pass("smooth", arrays, shapes).items()}
    found = differentiable_where(found["status"] == 0, found)
    found["lag_one_cov"] = jnp.pad(found["lag_one_cov"], [(0, 1), (0, 0), (0, 0), (0, 0)])
    return Posterior(*(found[name] for name in shapes)), found["log_likelihood"], found["status"]


def size_of(step: Vector, mean: Vector, cov: Matrix, prior_cov: Matrix) -> Scalar:
    """The largest entry of a step, in posterior deviations. A step within rounding counts as small."""
    step, mean, cov, prior_cov = lax.stop_gradient((step, mean, cov, prior_cov))
    eps = jnp.finfo(step.dtype).eps
    scale = jnp.sqrt(lanes.diagonal(cov) + eps * lanes.diagonal(prior_cov)) + 256 * eps * jnp.abs(mean)
    return jnp.where(step == 0, 0, jnp.abs(step) / scale).max(0)


def update_fraction(
    prior: Gaussian, mean: Vector, step: Vector, sensor: Conditional, line: Affine, y: Vector, seen: Mask
) -> Scalar:
    """How much of a step from `mean` an iterated update should take."""
    prior, mean, step, sensor, line, y = lax.stop_gradient((prior, mean, step, sensor, line, y))
    points = _along(mean, step)
    error = sensor.function.range.minus(y[:, None], without_noise(sensor, points))
    floor = lanes.matvec(jnp.abs(line.slope), jnp.sqrt(lanes.diagonal(prior.cov))) / 100
    misfit = _misfit(points - prior.mean[:, None], prior.root) + _misfit(error, line.noise.root, seen, floor)
    return _fraction(misfit, len(mean))


def smooth(plan: MethodPlan, problem: Problem, system: System | None) -> tuple[Any, ...]:
    """The posterior, the log-likelihood, the size of any last move, and the status.

    Last comes the linearisation that gave the posterior, with what damping then added to its means.

    Args:
        plan: The method.
        problem: The nonlinear problem, with its first state in every lane.
        system: The filter's linearisation, which is not needed if the laws have a guide.
    """
    start, (laws, y, _), lengths = problem.start, problem.series, problem.lengths
    steps, (m, n) = y.shape[0], (y.shape[1], len(start.x.mean))

    def blank(*shape: int) -> Array:
        return jnp.zeros((steps, *shape, start.status.shape[0]), y.dtype)

    def relinearise(mean: Array, cov: Array, status: Array) -> tuple[System, Array]:
        series = (problem.series, mean, jnp.roll(mean, -1, 0), cov)
        found = scan(functools.partial(_linearise, plan.rule), start._replace(status=status), series, lengths)
        return found.outputs, found.state.status

    mean, status = blank(n), start.status
    if laws.guide is not None:
        mean = mean + laws.guide
        mean = mean.at[0].set(laws.transition.function.range.nearest(mean[0], start.x.mean))
        system, status = relinearise(mean, blank(n, n), status)
    elif plan.passes == 1:
        assert system is not None
        posterior, log_likelihood, status = _solve(system, problem, status)
        return posterior, log_likelihood, None, status, (system, mean)
    own = jnp.arange(steps, dtype=jnp.int32)[:, None] < (steps if lengths is None else lengths)

    def one_pass(carry: Any, is_first: Array) -> Any:
        (last, _, last_move, *_), (system, status) = carry
        posterior, log_likelihood, status = _solve(system, problem, status)
        step = jnp.where(own[:, None], posterior.mean - last.mean, 0)
        moves = jax.vmap(size_of, (0, 0, 0, None))(step, posterior.mean, posterior.cov, start.x.cov)
        # Without a guide the first pass has nothing to be compared with.
        alone = is_first & (laws.guide is None)
        move = jnp.where(alone, jnp.inf, moves.max(0))
        shift = jnp.zeros_like(step)
        if plan.damped:
            fraction = _pass_fraction(
                *lax.stop_gradient((problem, system, last.mean, step, posterior.cov, own))
            )
            shift = jnp.where(alone, 0, fraction - 1) * step
            posterior = posterior._replace(mean=posterior.mean + shift)
        found = posterior, log_likelihood, move, status, (system, shift)
        new = found, relinearise(posterior.mean, posterior.cov, status)
        return new if plan.tolerance is None else choose(plan.settled(last_move), carry, new)

    def next_pass(carry: Any, is_first: Array) -> tuple[Any, None]:
        if plan.tolerance is None:
            return one_pass(carry, is_first), None
        *_, move, status, _ = carry[0]
        done = (plan.settled(move) | (status != 0)).all()
        return lax.cond(done, lambda carry, _: carry, one_pass, carry, is_first), None

    posterior, zero = Posterior(mean, blank(n, n), blank(n, n), blank(m), blank(m, m)), blank()[0]
    carry = (posterior, zero, zero + jnp.inf, status, (system, blank(n))), (system, status)
    return lax.scan(next_pass, carry, jnp.arange(plan.passes) == 0)[0][0]


def _linearise(rule: Rule, state: State, given: Any) -> tuple[State, None, System]:
    now, mean, following, cov = given
    root, valid = semidefinite_root(cov)
    x = Gaussian(mean, root, change(cov))
    sensor, sensing = linearise(now.laws.sensor, *approximate(now.laws.sensor, rule, x, True), True, now.y)
    transition, moving = linearise(
        now.laws.transition, *approximate(now.laws.transition, rule, x, True), True, following
    )
    state = state.failing(flag(~valid, Status.INDEFINITE), sensing, moving)
    return state, None, widen(as_system(sensor, transition), state)


def _pass_fraction(
    problem: Problem, system: System, mean: Array, step: Array, cov: Array, own: Array
) -> Scalar:
    """How much of a step from the trajectory `mean` a pass of the smoother should take."""
    (steps, n), prior = mean.shape[:2], problem.start.x
    points = jax.vmap(_along)(mean, step)

    def at_step(state: State, given: Any) -> tuple[State, None, Array]:
        now, system, x, following, cov, continues = given
        errors = [
            law.function.range.minus(target, without_noise(law, x))
            for law, target in ((now.laws.sensor, now.y[:, None]), (now.laws.transition, following))
        ]
        counted = jnp.concatenate(widen([now.seen, jnp.tile(continues, (n, 1))], (now.seen, continues)))
        floor = lanes.matvec(jnp.abs(system.matrix), jnp.sqrt(lanes.diagonal(cov)))
        return state, None, _misfit(lanes.join(errors, 0), system.noise.root, counted, floor)

    continues = jnp.concatenate([own[1:], jnp.zeros_like(own[:1])])
    series = (problem.series, system, points, jnp.roll(points, -1, 0), cov, continues)
    misfit = jnp.where(own[:, None], scan(at_step, problem.start, series).outputs, 0).sum(0)
    return _fraction(misfit + _misfit(points[0] - prior.mean[:, None], prior.root), steps * n)


def _along(mean: Vector, step: Vector) -> Matrix:
    return mean[:, None] + step[:, None] * jnp.asarray(_FRACTIONS[:, None], mean.dtype)


def _misfit(errors: Matrix, root: Matrix, counted: Any = True, floor: Any = 0.0) -> Vector:
    """The squared whitened length of each column. A row with no noise is measured against its `floor`."""
    pivots = lanes.diagonal(root)
    raised = jnp.where(pivots > 0, 0, floor)
    active = counted & (pivots + raised > 0)
    whitener = invert_lower(root + lanes.eye(len(root), root) * raised, active)
    return (lanes.matmul(whitener, jnp.where(active[:, None], errors, 0)) ** 2).sum(0)


def _fraction(misfit: Vector, freedom: Any) -> Scalar:
    """The whole step if it gains half of what the best fraction does, and otherwise that fraction.

    The misfit of a draw from the posterior is chi-squared. A difference within its deviation is ignored,
    since sigma points settle on the posterior's mean and not on the least misfit.
    """
    misfit = jnp.where(jnp.isnan(misfit), jnp.inf, misfit)
    allowed = (misfit[0] + misfit.min(0)) / 2 + math.sqrt(2) * jnp.sqrt(jnp.asarray(freedom, misfit.dtype))
    best = jnp.asarray(_FRACTIONS[1:], misfit.dtype)[jnp.argmin(misfit[1:], 0)]
    return jnp.where(jnp.isfinite(misfit[1]) & (misfit[1] <= allowed), 1, best)
