"""The policy that plans, what it remembers, and how it goes from one plan to the next."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jplg._jax.vanishing import change
from jplg.control.ddp.optimum import optimise
from jplg.control.ddp.problem import Law, admissible, excesses, step_costs
from jplg.control.limits import Limits
from jplg.control.linearize import mean_function
from jplg.control.posing import Start, affine_dynamics, control_problem
from jplg.control.signals import asked_for, price, read_setpoint, rows_of
from jplg.core.checks import (
    ArrayInput,
    check_finite,
    common_dtype,
    concrete,
    full_precision,
    shaped,
)
from jplg.core.matrices import check_shapes, read_array
from jplg.core.precision import Result, public, survives_rounding
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag, nan_where
from jplg.inference.arguments import check_belief, in_precision
from jplg.inference.batch import Batched, batch_of, choose
from jplg.inference.belief import Belief
from jplg.inference.weighted_beliefs import EnsembleBelief, ParticleBelief
from jplg.models.functions import release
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
        violation: The most by which it exceeds any limit or constraint, in that one's units.
        converged: Whether the plan is a local minimum, within the tolerance. If not, derivatives are NaN.
        steps: How many iterations were taken.
        status: 0, or the code of `Status` for a plan that could not be made. Its arrays are then NaN;
            or in `mpc`, if there was an earlier plan, what is left of that.
    """

    inputs: Float[Array, "*batch T l"]
    states: Float[Array, "*batch rows n"]
    gain: Float[Array, "*batch T l n"]
    cost: Float[Array, "*batch"]
    violation: Float[Array, "*batch"]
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


class MPC(eqx.Module):
    """The policy that `mpc` returns. Call it as `u, state = policy(belief, state)`, at first with no state.

    Attributes:
        model: The model that it plans with.
        data: The side data for its costs, with time first, or None.
        setpoint: The set-point for its costs, unless a call brings another; or None.
        horizon: The number of inputs in a plan.
    """

    model: LinearModel | Nonlinear
    data: PyTree
    setpoint: PyTree
    _cost: Callable
    _final_cost: Callable | None
    _limits: Limits
    _previous: Array | None
    _inputs: Array | None
    horizon: int = eqx.field(static=True)
    _max_steps: int = eqx.field(static=True)
    _tolerance: float = eqx.field(static=True)

    @public
    def __call__(
        self,
        belief: Belief | ParticleBelief | EnsembleBelief | ArrayInput,
        state: MPCState | None = None,
        *,
        setpoint: PyTree = None,
        previous_input: ArrayInput | None = None,
    ) -> tuple[Float[Array, "... l"], MPCState]:
        """The next input, and the state for the next call. If no plan can be made, the last one goes on.

        Args:
            belief: A belief that has been through `update`, or a state.
            state: What the last call returned.
            setpoint: For the costs and constraints that ask for it. It may be traced.
            previous_input: `(..., l)`, the input that the plant last got, if it was not the policy's.
        """
        if state is not None and not isinstance(state, MPCState):
            raise TypeError(
                f"state must be None or what the policy last returned, got {type(state).__name__}."
            )
        # Bad values are an error unless there is a plan to go on with.
        strict = state is None or (concrete(state.step) and bool(np.all(np.asarray(state.step) < 0)))
        start = read_start("belief", belief, self.model, strict)
        applied = read_previous(previous_input, state and state.plan.inputs.shape[-1], strict)
        planner = self if setpoint is None else replaced(self, setpoint=read_setpoint(setpoint, strict))
        timed = isinstance(belief, Belief | ParticleBelief | EnsembleBelief)
        state = replan(planner, start, state, applied, timed)
        return state.plan.inputs[..., 0, :], state

    @public
    def initial_state(self, dtype: np.dtype | type | None = None) -> MPCState:
        """A state with no plan in it yet, for the carry of a `scan`."""
        dtype = dtype or common_dtype(*jax.tree.leaves(self.model))
        guess = jnp.zeros((self.horizon, _input_count(self, dtype))) if self._inputs is None else self._inputs
        inputs, n, none = guess.astype(dtype), self.model.dim, jnp.int32(0)
        states, gain = jnp.zeros((self.horizon + 1, n), dtype), jnp.zeros((*inputs.shape[-2:], n), dtype)
        plan = Plan(inputs, states, gain, states[0, 0], states[0, 0], jnp.array(False), none, none)
        return MPCState(plan, none - 1, none)


def read_start(name: str, start: Any, model: LinearModel | Nonlinear, strict: bool = True) -> Start:
    """Unless it is `strict`, a state that is not finite is a failure and no error."""
    if isinstance(start, Belief):
        check_belief(name, start, model)
        if concrete(start) and np.any(start._whole()._arrays.get("directions", 0)):
            raise ValueError(f"{name} has states that are still Diffuse(); update it with readings first.")
        return Start(start.mean, start.process_noise, start.step, start.status)
    known = isinstance(start, ParticleBelief | EnsembleBelief)
    x = start.mean if known else start
    x = read_array(name, x, 1, common_dtype(*jax.tree.leaves(model), x))
    check_shapes({name: "n"}, {name: x.shape}, {"n": model.dim})
    if strict:
        check_finite(name, x)
    return Start(x, jnp.zeros_like(x), *((start.step, start.status) if known else (jnp.int32(0),) * 2))


def read_previous(
    previous: ArrayInput | None, l: int | None, strict: bool = True
) -> Float[Array, "... l"] | None:
    """One number stands for every input."""
    if previous is None:
        return None
    previous = read_array("previous_input", previous, 1, common_dtype(previous))
    if strict:
        check_finite("previous_input", previous)
    if l and previous.shape != (1,):
        check_shapes({"previous_input": "l"}, {"previous_input": previous.shape}, {"l": l})
    return previous


def _input_count(planner: MPC, dtype: Any) -> int:
    """The length of u. A `Nonlinear` does not declare it, so its functions are tried on each length."""
    model, limits, previous = planner.model, planner._limits, planner._previous
    if not isinstance(model, Nonlinear):
        return with_time(model.state_space().B, 2).shape[-1]
    if (
        given := max(limits.inputs.size, limits.rates.size, 1 if previous is None else previous.shape[-1])
    ) > 1:
        return given
    move, errors = mean_function(model, "f"), []

    def works(l: int) -> bool:
        def attempt(x: Array, t: Array) -> Any:
            u = np.zeros(l, dtype)  # NumPy refuses an index past the end, which JAX would clip.
            offered = {"t": t, "data": rows_of(planner.data, t), "setpoint": planner.setpoint}
            if planner.setpoint is not None or "setpoint" not in asked_for(planner._cost, 2):
                price("cost", release(planner._cost), x, u, **offered)
            return shaped("f", move(x, u, t), x.shape, dtype)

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


@jax.jit(static_argnums=4)
@full_precision
def replan(
    planner: MPC, start: Start, state: MPCState | None, applied: Array | None, timed: bool
) -> MPCState:
    """The next plan for each start of a batch. Starts that are not `timed` come one step apart."""
    dtype = common_dtype(*jax.tree.leaves((planner.model, start.x)))
    planner, start, state, applied = in_precision((planner, start, state, applied), dtype)
    fresh = planner.initial_state(dtype)
    plan, last, unconverged = fresh if state is None else state
    start = start if timed else start._replace(step=last + 1)
    affine, start = affine_dynamics(planner.model, start)
    given = jnp.zeros(1, dtype) if planner._previous is None else planner._previous
    memory = _Memory(Law(plan.states, plan.inputs, plan.gain), last, plan.status)
    parts = {  # Each array, and how many of its axes are not the batch's.
        "start": (start, Start._make([1, 1, 0, 0])),
        "state": (memory, _Memory._make([Law._make([2, 2, 3]), 0, 0])),
        "inputs": (fresh.plan.inputs, 2),
        "previous_input": ((given, applied), (1, None if applied is None else 1)),
        "the model": (affine, (3, 3, 2)[: len(affine)]),
    }
    batch = batch_of({name: jax.tree.map(Batched, *part) for name, part in parts.items()})
    arrays, cores = zip(*parts.values(), strict=True)
    # What the batch shares stays out of the map, so that work on it is done once.
    axes = jax.tree.map(lambda a, core: 0 if a.ndim > core else None, arrays, cores)
    arrays = jax.tree.map(
        lambda a, core: Batched(a, core).broadcast(batch) if a.ndim > core else a, arrays, cores
    )
    search: Callable[..., Plan] = functools.partial(_next_plan, planner)
    for _ in batch:
        search = jax.vmap(search, axes)
    plan = search(*arrays)
    return MPCState(plan, jnp.broadcast_to(start.step, batch), unconverged + ~plan.converged)


class _Memory(NamedTuple):
    """The last plan, the step at which it began or -1 if there is none, and its status."""

    law: Law
    step: Int[Array, "..."]
    status: Int[Array, "..."]


def _next_plan(
    planner: MPC, start: Start, last: _Memory, guess: Array, before: tuple[Array, Array | None], affine: tuple
) -> Plan:
    """`before` holds the input before the first plan, and any that was applied in place of the last one's."""
    horizon, n, planned = len(guess), len(start.x), (last.step >= 0) & jnp.isfinite(last.law.inputs).all()
    kept = rows_of(
        last.law, jnp.arange(horizon + 1, dtype=jnp.int32) + jnp.where(planned, start.step - last.step, 0)
    )
    kept = Law(kept.states, kept.inputs[:-1], kept.gain[:-1])
    previous = jnp.where(planned, last.law.inputs[0], before[0])
    if before[1] is not None:
        previous = jnp.where(jnp.isfinite(before[1]), before[1], previous)
    limits, costs, side = (
        planner._limits,
        (planner._cost, planner._final_cost),
        (planner.data, planner.setpoint),
    )
    problem = control_problem(planner.model, costs, limits, side, start, previous, affine, horizon)

    # A plan that failed is no start for the next.
    warm, room = planned & (last.status == 0), (0, len(problem.start) - n)
    states, inputs, gain = choose(warm, tuple(kept), (0, guess, 0))
    law = Law(jnp.pad(states, [(0, 0), room]), inputs, jnp.pad(gain, [(0, 0), (0, 0), room]))
    found = optimise(problem, law, warm, planner._max_steps, planner._tolerance)

    valid = jnp.stack(
        [(a.lower <= a.upper).all() for a in (limits.inputs, limits.rates, limits.states)]
    ).all()
    status = first(flag(~valid, Status.INVALID_DATA), start.status, flag(~found.finite, Status.NOT_FINITE))
    converged, (states, inputs, gain) = found.converged & (status == 0), found.law
    total = step_costs(problem, states, inputs).sum()
    violation = excesses(problem, states.at[0, n:].set(previous[: room[1]]), inputs).max(initial=0)
    allowed = admissible(
        kept.inputs[0], previous, *rows_of((problem.lower, problem.upper, problem.rates), jnp.int32(0))
    )
    kept = kept._replace(inputs=kept.inputs.at[0].set(jnp.where(valid, allowed, kept.inputs[0])))
    otherwise = *choose(planned, (kept.inputs, kept.states, kept.gain), (jnp.nan,) * 3), jnp.inf, jnp.nan
    arrays = choose(status == 0, (inputs, states[:, :n], gain[..., :n], total, violation), otherwise)
    # The derivatives are those of an optimum, so a plan that is not at one has none.
    undefined = change(nan_where(~converged, ((a, jnp.ndim(a)) for a in jax.tree.leaves(problem))))
    return Plan(*[a + undefined for a in arrays], converged, found.steps, status)  # type: ignore[call-arg]
