"""Planning inputs for any model and any smooth cost: once with `ilqr`, or at every step with `mpc`."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jplg._jax.tracing import Traced, in_shard_map, trace, varying_alike
from jplg._jax.vanishing import change
from jplg.control.ddp import ControlProblem, Law, optimise, step_costs
from jplg.control.linearize import mean_function
from jplg.control.signals import asked_for, price, read_data, rows_of
from jplg.core.checks import (
    ArrayInput,
    as_float,
    broadcast_batches,
    check_count,
    check_finite,
    check_room,
    common_dtype,
    concrete,
    full_precision,
    shaped,
)
from jplg.core.elimination import solve
from jplg.core.matrices import read_arrays, require
from jplg.core.precision import Result, public, public_builder, survives_rounding
from jplg.core.status import Status, first, flag, nan_where
from jplg.inference.arguments import check_belief, check_model, in_precision, outline, refuse_switching
from jplg.inference.belief import Belief
from jplg.inference.schemes.laws import geometry_of
from jplg.inference.weighted_beliefs import EnsembleBelief, ParticleBelief
from jplg.models.functions import check_signature, hold, release
from jplg.models.markers import with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel


class Plan(Result):
    """Inputs that are locally optimal, and the path that they give without noise.

    Attributes:
        inputs: `(..., horizon, l)`.
        states: `(..., horizon + 1, n)`, from the start. For a PLG they are predictive states.
        gain: `(..., horizon, l, n)`. Near the path, apply `inputs[t] - gain[t] @ (x - states[t])`.
            It is zero for an input at its limit, and is a constant to derivatives.
        cost: The sum of the costs along the path.
        converged: Whether the plan is a local minimum, within the tolerance. If not, derivatives are NaN.
        steps: How many iterations were taken.
        status: 0, or the code of `Status` for a plan that could not be made, whose arrays are NaN.
    """

    inputs: Float[Array, "*batch T l"]
    states: Float[Array, "*batch rows n"]
    gain: Float[Array, "*batch T l n"]
    cost: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    status: Int[Array, "*batch"]

    @property
    def _survives_rounding(self) -> bool:
        return survives_rounding(self.states) and survives_rounding(self.inputs)


class MPCState(NamedTuple):
    """What `mpc` remembers between steps.

    Attributes:
        plan: The last `Plan`, from which the next search starts.
        step: The step at which it began, or -1 before the first.
        unconverged: How many plans so far ran out of iterations or stalled.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=4, initial_cov=1)
        >>> cost = jplg.control.QuadraticCost([0, 0], np.eye(2))
        >>> _, state = jplg.mpc(cart, cost, horizon=3, input_limits=2)(jplg.initial_belief(cart))
        >>> print(state.step, state.unconverged)
        0 0
    """

    plan: Plan
    step: Int[Array, "..."]
    unconverged: Int[Array, "..."]


class _Start(NamedTuple):
    """Where a plan begins. `push` is the process noise that the reading has already revealed."""

    x: Array
    push: Array
    step: Array
    status: Array


class MPC(eqx.Module):
    """The policy that `mpc` returns. Call it as `u, state = policy(belief, state)`, at first with no state.

    Attributes:
        model: The model that it plans with.
        data: The side data for its costs, with time first, or None.
        horizon: The number of inputs in a plan.
    """

    model: LinearModel | Nonlinear
    data: PyTree
    _cost: Callable
    _final_cost: Callable | None
    _limits: tuple[Array, Array] | None
    _inputs: Array | None
    horizon: int = eqx.field(static=True)
    _max_steps: int = eqx.field(static=True)
    _tolerance: float = eqx.field(static=True)

    @public
    def __call__(
        self, belief: Belief | ParticleBelief | EnsembleBelief | ArrayInput, state: MPCState | None = None
    ) -> tuple[Float[Array, "... l"], MPCState]:
        start = _read_start("belief", belief, self.model)
        if state is not None and not isinstance(state, MPCState):
            raise TypeError(
                f"state must be None or what the policy last returned, got {type(state).__name__}."
            )
        state = _replan(self, start, state, isinstance(belief, Belief | ParticleBelief | EnsembleBelief))
        return state.plan.inputs[..., 0, :], state

    @public
    def initial_state(self, dtype: np.dtype | type | None = None) -> MPCState:
        """A state with no plan in it yet, for the carry of a `scan`."""
        dtype = dtype or common_dtype(*jax.tree.leaves(self.model))
        guess = jnp.zeros((self.horizon, _input_count(self, dtype))) if self._inputs is None else self._inputs
        inputs, n, none = guess.astype(dtype), self.model.dim, jnp.int32(0)
        states, gain = jnp.zeros((self.horizon + 1, n), dtype), jnp.zeros((*inputs.shape[-2:], n), dtype)
        return MPCState(
            Plan(inputs, states, gain, states[0, 0], jnp.array(False), none, none), none - 1, none
        )


@public
def ilqr(
    model: LinearModel | Nonlinear,
    cost: Callable,
    start: Belief | ParticleBelief | EnsembleBelief | ArrayInput,
    horizon: int | None = None,
    *,
    final_cost: Callable | None = None,
    input_limits: ArrayInput | None = None,
    inputs: ArrayInput | None = None,
    data: PyTree = None,
    max_steps: int = 300,
    tolerance: float = 0.0,
) -> Plan:
    """Find inputs that minimise the sum of `cost(x[t], u[t])` and `final_cost(x[horizon])`, with no noise.

    The plan is a local minimum. Its inputs, states and cost are differentiable by the model, the start, the
    limits and whatever the costs hold or close over, at a price that does not depend on the iterations.

    Args:
        model: An LDS, a PLG or a `Nonlinear`, with inputs. Only its dynamics count.
        cost: `cost(x, u)`, a smooth scalar for one step. For a PLG, x is the predictive state. An argument
            named `t` receives the step, and one named `data` that step's row of `data`.
        start: The first state, `(..., n)`, which is step 0; or a belief, whose mean and step are used.
        horizon: The number of inputs to plan. By default, the rows of `inputs`.
        final_cost: `final_cost(x)`, which may take `t` and `data` too. By default there is none.
        input_limits: `(lower, upper)`, each a number, `(l,)` or `(horizon, l)`; or one number c, for ±c.
        inputs: The first guess, `(..., horizon, l)`. By default it is zero.
        data: An array, or a dict or tuple of them, with a row for each step from 0. The last row holds after.
        max_steps: The most iterations.
        tolerance: Stop when an iteration would gain less than this share of the cost, or is lost in rounding.

    Returns:
        A `Plan`, with the batch axes of the model, the start and the guess.

    Raises:
        ValueError: If the arguments are concrete, and the path, its cost or their slopes are not finite.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> cost = jplg.control.QuadraticCost([0, 0], np.eye(2))  # x² + u²
        >>> plan = jplg.ilqr(cart, cost, [4.0], horizon=3, input_limits=2)
        >>> print(np.round(plan.inputs[:, 0], 2) + 0, plan.converged)
        [-2. -1.  0.] True
    """
    options = dict(final_cost=final_cost, input_limits=input_limits, inputs=inputs, data=data)
    planner = mpc(model, cost, horizon, **options, max_steps=max_steps, tolerance=tolerance)
    read_data(data, planner.horizon)
    begin = _read_start("start", start, model)
    given = model.steps if isinstance(model, Nonlinear) else outline(model).steps
    needed = planner.horizon + (np.max(begin.step) if concrete(begin.step) else 0)
    if given is not None and given < needed:
        raise ValueError(f"The plan ends at step {needed}, but the model's PerStep arrays have only {given}.")
    plan = _replan(planner, begin, None, True).plan
    require(
        (plan.status == 0) | (begin.status != 0),
        "The states, the cost or its derivatives are not finite along the path. Check the domains of f and "
        "of the cost, which must be smooth; for unstable dynamics, give better inputs= or a shorter horizon.",
    )
    return plan


@public_builder
def mpc(
    model: LinearModel | Nonlinear,
    cost: Callable,
    horizon: int | None = None,
    *,
    final_cost: Callable | None = None,
    input_limits: ArrayInput | None = None,
    inputs: ArrayInput | None = None,
    data: PyTree = None,
    max_steps: int = 50,
    tolerance: float = 1e-4,
) -> MPC:
    """A policy that runs `ilqr` from each belief, starting from its last plan, and applies the first input.

    Args:
        model: An LDS, a PLG or a `Nonlinear`. Past the end of `PerStep` arrays, their last row holds.
        cost: `cost(x, u)`, as for `ilqr`.
        horizon: The number of inputs in each plan.
        final_cost: `final_cost(x)`, for the end of each plan.
        input_limits: `(lower, upper)`, each a number, `(l,)` or `(horizon, l)`; or one number c, for ±c.
        inputs: The guess for the first plan, `(horizon, l)`.
        data: Side data for the costs, with a row for each step from 0. By default, that of `closed_loop`.
        max_steps: The most iterations for each plan.
        tolerance: As for `ilqr`.

    Returns:
        An `MPC`, for `closed_loop` or a loop of your own. It is a pytree, and differentiable as `ilqr` is.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=4, initial_cov=1)
        >>> cost = jplg.control.QuadraticCost([0, 0], np.eye(2))  # x² + u²
        >>> policy = jplg.mpc(cart, cost, horizon=3, input_limits=2)
        >>> u, state = policy(jplg.initial_belief(cart))
        >>> print(u)
        [-2.]
    """
    refuse_switching(model, "A plan")
    l = check_model(model).inputs
    if not isinstance(model, Nonlinear) and outline(model).B is None:
        raise ValueError(
            "model has no inputs that move its state; a plan needs an LDS with B, or a PLG with L."
        )
    for name, function, arguments in (("cost", cost, ("x", "u")), ("final_cost", final_cost, ("x",))):
        if (name == "cost" or function is not None) and not asked_for(function, len(arguments)):
            check_signature(name, function, *arguments)
    if inputs is not None:
        inputs = as_float("inputs", inputs)
        inputs = inputs[:, None] if inputs.ndim == 1 else inputs
        horizon = inputs.shape[-2] if horizon is None and inputs.ndim else horizon
    horizon = check_count("horizon", horizon)
    check_room("horizon", 8 * horizon * (model.dim + (l or 1)) ** 2)
    if inputs is not None:
        inputs = read_arrays({"T": horizon} | ({"l": l} if l else {}), inputs=(inputs, "Tl"))["inputs"]
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be a Python number from 0 up to 1, got {tolerance!r}.")
    limits = _read_limits(input_limits, horizon, l if inputs is None else inputs.shape[-1])
    settings = horizon, check_count("max_steps", max_steps), float(tolerance)
    return MPC(model, read_data(data, 1), hold(cost), hold(final_cost), limits, inputs, *settings)


def _read_limits(limits: Any, horizon: int, l: int | None) -> tuple[Array, Array] | None:
    if limits is None:
        return None
    if not isinstance(limits, tuple | list):
        limits = as_float("input_limits", limits)
        with jax.ensure_compile_time_eval():
            limits = (-limits, limits) if limits.ndim == 0 else tuple(limits)
    if len(limits) != 2:
        raise ValueError(
            f"input_limits must be one number or the pair (lower, upper); got {len(limits)} items."
        )
    ends = zip(limits, (-np.inf, np.inf), strict=True)
    lower, upper = (as_float("input_limits", far if limit is None else limit) for limit, far in ends)
    l = l or max((*lower.shape[-1:], *upper.shape[-1:], 1))
    if any(limit.shape not in ((), (1,), (l,), (horizon, 1), (horizon, l)) for limit in (lower, upper)):
        raise ValueError(
            f"Each of input_limits must be a number, or have shape ({l},) or ({horizon}, {l}); "
            f"got {lower.shape} and {upper.shape}."
        )
    if concrete(lower, upper):
        low, high = np.asarray(lower), np.asarray(upper)
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(f"input_limits must have lower <= upper and no NaN; got {low} and {high}.")
    return lower, upper


def _read_start(name: str, start: Any, model: LinearModel | Nonlinear) -> _Start:
    if isinstance(start, Belief):
        check_belief(name, start, model)
        if concrete(start) and np.any(start._whole()._arrays.get("directions", 0)):
            raise ValueError(f"{name} has states that are still Diffuse(); update it with readings first.")
        return _Start(start.mean, start.process_noise, start.step, start.status)
    known = isinstance(start, ParticleBelief | EnsembleBelief)
    x = read_arrays({"n": model.dim}, **{name: (start.mean if known else start, "n")})[name]
    check_finite(name, x)
    x = x.astype(common_dtype(*jax.tree.leaves(model), x if known else start))
    return _Start(x, jnp.zeros_like(x), *((start.step, start.status) if known else (jnp.int32(0),) * 2))


def _input_count(planner: MPC, dtype: Any) -> int:
    """The length of u. A `Nonlinear` does not declare it, so its functions are tried on each length."""
    model, limits = planner.model, planner._limits or ()
    if not isinstance(model, Nonlinear):
        return with_time(model.state_space().B, 2).shape[-1]
    if (given := max((size for limit in limits for size in limit.shape[-1:]), default=1)) > 1:
        return given
    move, errors = mean_function(model, "f"), []

    def works(l: int) -> bool:
        def attempt(x: Array, t: Array) -> Any:
            u = np.zeros(l, dtype)  # NumPy refuses an index past the end, which JAX would clip.
            cost = price("cost", release(planner._cost), x, u, t=t, data=rows_of(planner.data, t))
            return cost, shaped("f", move(x, u, t), x.shape, dtype)

        try:
            jax.eval_shape(attempt, np.zeros(model.dim, dtype), np.int32(0))
        except (IndexError, TypeError, ValueError) as error:
            errors.append(error)
            return False
        return True

    most = max(2 * model.dim, 16)
    if (fewest := next(filter(works, range(1, most)), None)) is None:
        errors[0].add_note("No length of u suited both f and the cost. To say it, give inputs=.")
        raise errors[0]
    # One input broadcasts against any number. If only one other length works, that is the one meant.
    return fewest if fewest > 1 or works(most) else next(filter(works, range(2, most)), 1)


@jax.jit(static_argnums=3)
@full_precision
def _replan(planner: MPC, start: _Start, state: MPCState | None, timed: bool) -> MPCState:
    """The next plan for each start of a batch. Starts that are not `timed` come one step apart."""
    dtype = common_dtype(*jax.tree.leaves((planner.model, start.x)))
    planner, start = in_precision((planner, start), dtype)
    plan, last, unconverged = state = (
        planner.initial_state(dtype) if state is None else in_precision(state, dtype)
    )
    start = start if timed else start._replace(step=last + 1)
    affine, push, status = _affine(planner, start)
    start = start._replace(push=push, status=first(start.status, status))
    # A plan that failed is no start for the next.
    fresh, failed = planner.initial_state(dtype).plan, plan.status != 0
    guess = Law._make(
        jnp.where(failed.reshape(failed.shape + (1,) * core), getattr(fresh, name), getattr(plan, name))
        for name, core in zip(Law._fields, (2, 2, 3), strict=True)
    )
    last = jnp.where(failed, -1, last)

    arrays = start, guess, last, affine
    cores = _Start._make([1, 1, 0, 0]), Law._make([2, 2, 3]), 0, (3, 3, 2)[: len(affine)]
    leaves = list(zip(jax.tree.leaves(arrays), jax.tree.leaves(cores), strict=True))
    names = ["start"] * 4 + ["inputs"] * 4 + ["the model"] * 3
    shapes = [(name, a.shape[: a.ndim - core]) for name, (a, core) in zip(names, leaves, strict=False)]
    batch = broadcast_batches(
        {name: np.broadcast_shapes(*(s for k, s in shapes if k == name)) for name in names}
    )
    arrays = jax.tree.map(
        lambda a, core: jnp.broadcast_to(a, batch + a.shape[a.ndim - core :]), arrays, cores
    )

    def search(*arrays: Any) -> Plan:
        return _search(planner, *arrays)

    for _ in batch:
        search = jax.vmap(search)
    plan = search(*arrays)
    return MPCState(plan, arrays[0].step, unconverged + ~plan.converged)


def _affine(planner: MPC, start: _Start) -> tuple[tuple[Array, ...], Array, Array]:
    """A linear model's A, B and offset, each with a time axis, and the push, in the states that users see."""
    if isinstance(planner.model, Nonlinear):
        return (), start.push, jnp.int32(Status.OK)
    space, push = planner.model.state_space(), start.push
    A, B = with_time(space.A, 2), with_time(space.B, 2)
    b = jnp.zeros_like(A[..., :1, :, 0]) if space.state_offset is None else with_time(space.state_offset, 1)
    if space.readout is not None:
        M, offset = with_time(space.readout.matrix, 2), with_time(space.readout.offset, 1)
        A, B, push = solve(M.mT, (M @ A).mT).mT, M @ B, jnp.matvec(M[..., 0, :, :], push)
        b = jnp.matvec(M, b) + offset - jnp.matvec(A, offset)
    return (A, B, b), push, jnp.int32(Status.OK if space.status is None else space.status)


def _search(planner: MPC, start: _Start, guess: Law, last: Array, affine: tuple[Array, ...]) -> Plan:
    """One plan, from the last one shifted to the present."""
    model, x, ahead = planner.model, start.x, jnp.arange(planner.horizon + 1)
    guess = rows_of(guess, ahead + jnp.where(last < 0, 0, start.step - last))
    guess = Law(guess.states, guess.inputs[:-1], guess.gain[:-1])
    times = (start.step + ahead).astype(jnp.int32)
    if affine:
        A, B, b = rows_of(affine, times)
        affine = (A, B, b.at[0].add(start.push))
    rows = (times, rows_of(planner.data, times), affine)
    function = mean_function(model, "f") if isinstance(model, Nonlinear) else None

    def move(x: Array, u: Array, row: tuple) -> Array:
        if function is not None:
            return shaped("f", function(x, u, row[0]), x.shape, x.dtype)
        return (row[2][0] * x).sum(-1) + (row[2][1] * u).sum(-1) + row[2][2]

    def cost(x: Array, u: Array, row: tuple) -> Array:
        return price("cost", release(planner._cost), x, u, t=row[0], data=row[1])

    def final_cost(x: Array, row: tuple) -> Array:
        given = release(planner._final_cost)
        return 0 * x[0] if given is None else price("final_cost", given, x, t=row[0], data=row[1])

    def traced(x: Array, guess: Law, rows: tuple) -> tuple[Traced, Traced, Traced, tuple, tuple]:
        u, row, running = guess.inputs[0], *(jax.tree.map(itemgetter(k), rows) for k in (-1, slice(-1)))
        functions = trace("f", move, x, u, row, plain=False), trace("cost", cost, x, u, row, plain=False)
        return *functions, trace("final_cost", final_cost, x, row, plain=False), running, row

    limits = planner._limits or (-jnp.inf, jnp.inf)
    lower, upper = (jnp.broadcast_to(jnp.asarray(limit, x.dtype), guess.inputs.shape) for limit in limits)
    if in_shard_map():  # The path varies between devices if anything that the functions hold does.
        x, guess, rows, lower, upper = varying_alike((x, guess, rows, lower, upper), traced(x, guess, rows))
    problem = ControlProblem(
        *traced(x, guess, rows),
        x,
        lower,
        upper,
        bounded=planner._limits is not None,
        geometry=geometry_of(model),
    )
    found = optimise(problem, guess, planner._max_steps, planner._tolerance)
    status = first(start.status, flag(~found.finite, Status.NOT_FINITE))
    status = first(flag(~(problem.lower <= problem.upper).all(), Status.INVALID_DATA), status)
    converged = found.converged & (status == 0)
    # The derivatives are those of an optimum, so a plan that is not at one has none.
    undefined = nan_where(~converged, ((a, jnp.ndim(a)) for a in jax.tree.leaves(problem)))
    states, inputs, gain = (jnp.where(status == 0, a, jnp.nan) + change(undefined) for a in found.law)
    total = jnp.where(status == 0, step_costs(problem, *found.law[:2]).sum(), jnp.inf) + change(undefined)
    return Plan(inputs, states, gain, total, converged, found.steps, status)
