"""A model, its costs and its limits, as one `ControlProblem`."""

import dataclasses
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jplg._jax.tracing import Traced, in_shard_map, needed_inputs, trace, traced, varying_alike
from jplg.control.ddp.horizon import LONG
from jplg.control.ddp.problem import ControlProblem, dot
from jplg.control.limits import Limits, Range
from jplg.control.linearize import mean_function
from jplg.control.signals import call, price, rows_of
from jplg.core.checks import shaped
from jplg.core.elimination import solve
from jplg.core.status import first
from jplg.inference.schemes.laws import geometry_of
from jplg.models.functions import release
from jplg.models.markers import with_time
from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel


class Start(NamedTuple):
    """Where a plan begins. `push` is the process noise that the reading has already revealed."""

    x: Array
    push: Array
    step: Array
    status: Array


class _Row(NamedTuple):
    """What a step is given: its time and data and the next step's, any affine dynamics, and its limits."""

    now: tuple[Array, PyTree]
    following: tuple[Array, PyTree]
    affine: tuple[Array, ...]
    ranges: tuple[Range, ...]


def affine_dynamics(model: LinearModel | Nonlinear, start: Start) -> tuple[tuple[Array, ...], Start]:
    """A linear model's A, B and offset, each with a time axis, and the start, in the users' states."""
    if isinstance(model, Nonlinear):
        return (), start
    space, push = model.state_space(), start.push
    A, B = with_time(space.A, 2), with_time(space.B, 2)
    b = jnp.zeros_like(A[..., :1, :, 0]) if space.state_offset is None else with_time(space.state_offset, 1)
    if space.readout is not None:
        M, offset = with_time(space.readout.matrix, 2), with_time(space.readout.offset, 1)
        A, B, push = solve(M.mT, (M @ A).mT).mT, M @ B, jnp.matvec(M[..., 0, :, :], push)
        b = jnp.matvec(M, b) + offset - jnp.matvec(A, offset)
    status = start.status if space.status is None else first(start.status, space.status)
    return (A, B, b), start._replace(push=push, status=status)


def control_problem(
    model: LinearModel | Nonlinear,
    costs: tuple[Callable, Callable | None],
    limits: Limits,
    side: tuple[PyTree, PyTree],
    start: Start,
    previous: Float[Array, " l"],
    affine: tuple[Array, ...],
    horizon: int,
) -> ControlProblem:
    """`costs` are the running one and the final; `side` is the data and set-point."""
    n, l, (data, setpoint), (running, final) = len(start.x), len(previous), side, map(release, costs)
    times = (start.step + jnp.arange(horizon + 1)).astype(jnp.int32)
    if affine:
        A, B, b = rows_of(affine, times[:-1])
        affine = (A, B, b.at[0].add(start.push))
    inputs, rates = (a.at_each_step(horizon, l) for a in (limits.inputs, limits.rates))
    ranges, x = (inputs, rates, limits.states.at_each_step(horizon, n)), start.x
    now, following = ((t, rows_of(data, t)) for t in (times[:-1], times[1:]))
    rows = _Row(now, following, affine, ranges if limits.beyond_inputs else ())
    if rates.count:
        # If the previous input is too far outside its limits, the first move is as large as need be.
        near = jnp.clip(previous, inputs.lower[0] - rates.upper[0], inputs.upper[0] - rates.lower[0])
        x = jnp.concatenate([x, near])
    function = mean_function(model, "f") if isinstance(model, Nonlinear) else None

    def offered(now: tuple[Array, PyTree]) -> dict[str, PyTree]:
        return {"t": now[0], "data": now[1], "setpoint": setpoint}

    def move(x: Array, u: Array, row: _Row) -> Array:
        if function is None:
            after = dot(row.affine[0], x[:n]) + dot(row.affine[1], u) + row.affine[2]
        else:
            after = shaped("f", function(x[:n], u, row.now[0]), (n,), x.dtype)
        return jnp.concatenate([after, u]) if rates.count else after

    def cost(x: Array, u: Array, row: _Row) -> Array:
        return price("cost", running, x[:n], u, **offered(row.now))

    def final_cost(x: Array, now: tuple) -> Array:
        return 0 * x[0] if final is None else price("final_cost", final, x[:n], **offered(now))

    def constraints(x: Array, u: Array, now: tuple) -> Array:
        return jnp.asarray(
            call("constraints", release(limits.constraints), x[:n], u, **offered(now)), x.dtype
        ).ravel()

    def excess(x: Array, u: Array, row: _Row) -> Array:
        after = move(x, u, row)[:n]
        parts = list(map(Range.excess, row.ranges, (u, u - x[n:] if rates.count else u, after)))
        if limits.constraints is not None:  # No input can move this state, so its limits go to the next.
            parts.append(jnp.where(use_u, constraints(x, u, row.now), constraints(after, u, row.following)))
        return jnp.concatenate(parts)

    def posed(x: Array, u: Array, rows: _Row, inputs: Range, rates: Range) -> ControlProblem:
        row = jax.tree.map(itemgetter(-1), rows)
        return ControlProblem(
            trace("f", move, x, u, row, plain=False),
            trace("cost", cost, x, u, row, plain=False),
            trace("final_cost", final_cost, x, row.following, plain=False),
            trace("constraints", excess, x, u, row, plain=False) if limits.beyond_inputs else None,
            rows,
            row.following,
            x,
            inputs.lower,
            inputs.upper,
            (rates.lower, rates.upper) if rates.count else None,
            counts=(inputs.count, rates.count),
            geometry=geometry_of(model),
        )

    if limits.constraints is not None:
        unknown = x, jnp.full_like(previous, jnp.nan), jax.tree.map(itemgetter(0), now)
        use_u = jnp.isnan(
            lax.stop_gradient(trace("constraints", constraints, *unknown, plain=False)(*unknown))
        )
    arrays = x, previous, rows, inputs, rates
    if in_shard_map():  # The path varies between devices if anything that the functions hold does.
        arrays = varying_alike(arrays, posed(*arrays))
    problem = posed(*arrays)
    if problem.excess is not None and not problem.excess.size:
        problem = dataclasses.replace(problem, excess=None)
    if limits.beyond_inputs or horizon > LONG:
        return dataclasses.replace(problem, quadratic=_is_quadratic(problem, arrays[1]))
    return problem


def _is_quadratic(problem: ControlProblem, u: Array) -> bool:
    """Whether the programs for the derivatives that would then be constant read neither x nor u."""
    n, row = len(problem.start), jax.tree.map(itemgetter(0), problem.rows)

    def by_z(function: Traced) -> Callable[[Array], Array]:
        return jax.jacfwd(lambda z: function(z[:n], z[n:], row))

    def derivatives(z: Array) -> list[Array]:
        slopes = [by_z(part)(z) for part in (problem.move, problem.excess) if part is not None]
        return [
            *slopes,
            jax.jacfwd(by_z(problem.cost))(z),
            jax.hessian(problem.final_cost)(z[:n], problem.last_row),
        ]

    program = traced(derivatives, jnp.concatenate([problem.start, u]))[0]
    return not needed_inputs(program, [True] * len(program.jaxpr.outvars))[0]
