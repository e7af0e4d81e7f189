"""Planning inputs for any model and any smooth cost: once with `ilqr`, or at every step with `mpc`."""

from collections.abc import Callable

import numpy as np
from jaxtyping import PyTree

from jplg.control.limits import Limits, read_range
from jplg.control.planner import MPC, Plan, read_previous, read_start, replan
from jplg.control.signals import asked_for, read_data, read_setpoint
from jplg.core.checks import ArrayInput, as_float, check_count, check_room, concrete
from jplg.core.matrices import read_arrays, require
from jplg.core.precision import public, public_builder
from jplg.inference.arguments import check_model, outline, refuse_switching
from jplg.inference.belief import Belief
from jplg.inference.weighted_beliefs import EnsembleBelief, ParticleBelief
from jplg.models.functions import check_signature, hold
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel


@public
def ilqr(
    model: LinearModel | Nonlinear,
    cost: Callable,
    start: Belief | ParticleBelief | EnsembleBelief | ArrayInput,
    horizon: int | None = None,
    *,
    final_cost: Callable | None = None,
    input_limits: ArrayInput | None = None,
    rate_limits: ArrayInput | None = None,
    state_limits: ArrayInput | None = None,
    constraints: Callable | None = None,
    previous_input: ArrayInput | None = None,
    inputs: ArrayInput | None = None,
    data: PyTree = None,
    setpoint: PyTree = None,
    max_steps: int = 300,
    tolerance: float = 0.0,
) -> Plan:
    """Find inputs that minimise the sum of `cost(x[t], u[t])` and `final_cost(x[horizon])`, with no noise.

    The plan is a local minimum. Its inputs, states and cost are differentiable by the model, the start, the
    limits and whatever the costs hold or close over, at a price that does not depend on the iterations.
    If the limits cannot all be met, it breaks them least, keeps those of the inputs, and has a `violation`.

    Args:
        model: An LDS, a PLG or a `Nonlinear`, with inputs. Only its dynamics count.
        cost: `cost(x, u)`, a smooth scalar for one step. For a PLG, x is the predictive state. An argument
            named `t` receives the step, one named `data` that step's row of `data`, and one named `setpoint`
            the set-point.
        start: The first state, `(..., n)`, which is step 0; or a belief, whose mean and step are used.
        horizon: The number of inputs to plan. By default, the rows of `inputs`.
        final_cost: `final_cost(x)`, which may take those three too. By default there is none.
        input_limits: `(lower, upper)`, each a number, `(l,)` or `(horizon, l)`; or one number c, for ±c.
        rate_limits: Likewise, for `u[t] - u[t - 1]`.
        state_limits: Likewise with n for l, for the states after the start.
        constraints: `constraints(x, u)`, a smooth vector that must not be positive. It may take those three
            too. An entry that does not use u is a limit on the states after the start.
        previous_input: `(..., l)`, from which the first move is measured. By default it is zero.
        inputs: The first guess, `(..., horizon, l)`. By default it is zero.
        data: An array, or a dict or tuple of them, with a row for each step from 0. The last row holds after.
        setpoint: An array, or a dict or tuple of them, which is the same at every step.
        max_steps: The most iterations.
        tolerance: Stop when an iteration would gain less than this share of the cost, or is lost in rounding.

    Returns:
        A `Plan`, with the batch axes of the model, the start, the previous input and the guess.

    Raises:
        ValueError: If the arguments are concrete, and the path, its cost or their slopes are not finite.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> cost = jplg.control.QuadraticCost([0, 0], np.eye(2))  # x² + u²
        >>> plan = jplg.ilqr(cart, cost, [4.0], horizon=3, input_limits=2)
        >>> print(np.round(plan.inputs[:, 0], 2) + 0, plan.converged)
        [-2. -1.  0.] True
    """
    planner = mpc(
        model, cost, horizon, final_cost=final_cost, input_limits=input_limits, rate_limits=rate_limits,
        state_limits=state_limits, constraints=constraints, previous_input=previous_input, inputs=inputs,
        data=data, setpoint=setpoint, max_steps=max_steps, tolerance=tolerance,
    )  # fmt: skip
    read_data(data, planner.horizon)
    begin = read_start("start", start, model)
    given = model.steps if isinstance(model, Nonlinear) else outline(model).steps
    needed = planner.horizon + (np.max(begin.step) if concrete(begin.step) else 0)
    if given is not None and given < needed:
        raise ValueError(f"The plan ends at step {needed}, but the model's PerStep arrays have only {given}.")
    plan = replan(planner, begin, None, None, True).plan
    require(
        (plan.status == 0) | (begin.status != 0),
        "The states, the cost or its derivatives are not finite along the path. Check the domains of f, the "
        "cost and any constraints, which must be smooth; for unstable dynamics, give better inputs=.",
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
    rate_limits: ArrayInput | None = None,
    state_limits: ArrayInput | None = None,
    constraints: Callable | None = None,
    previous_input: ArrayInput | None = None,
    inputs: ArrayInput | None = None,
    data: PyTree = None,
    setpoint: PyTree = None,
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
        rate_limits: Likewise, for `u[t] - u[t - 1]`. Each plan moves on from the last one's first input.
        state_limits: Likewise with n for l, for the states after the present one.
        constraints: `constraints(x, u) <= 0`, as for `ilqr`.
        previous_input: `(..., l)`, the input before the first plan. By default it is zero.
        inputs: The guess for the first plan, `(horizon, l)`.
        data: Side data for the costs, with a row for each step from 0. By default, that of `closed_loop`.
        setpoint: For the costs, in any call of the policy that does not bring its own.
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
    functions = ("cost", cost, "xu"), ("final_cost", final_cost, "x"), ("constraints", constraints, "xu")
    for name, function, arguments in functions:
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
    l = l if inputs is None else inputs.shape[-1]
    previous = read_previous(previous_input, l)
    l = l or (previous is not None and previous.shape[-1] > 1 and previous.shape[-1]) or None
    on_inputs = read_range("input_limits", input_limits, horizon, l)
    rates = read_range("rate_limits", rate_limits, horizon, l or (on_inputs.size > 1 and on_inputs.size))
    states = read_range("state_limits", state_limits, horizon, model.dim)
    limits = Limits(on_inputs, rates, states, hold(constraints))
    given = (
        read_data(data, 1),
        read_setpoint(setpoint),
        hold(cost),
        hold(final_cost),
        limits,
        previous,
        inputs,
    )
    return MPC(model, *given, horizon, check_count("max_steps", max_steps), float(tolerance))
