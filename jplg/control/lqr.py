"""The linear-quadratic regulator, for a state that is known only through a filter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jplg._jax import loops
from jplg._jax.compiling import quick_jit
from jplg.core.backend import AnyArray, join
from jplg.core.checks import (
    ArrayInput,
    check_count,
    check_covariance,
    check_finite,
    check_room,
    full_precision,
)
from jplg.core.elimination import solve
from jplg.core.geometry import Geometry
from jplg.core.lanes import from_lanes, to_lanes
from jplg.core.matrices import read_arrays, require, symmetrize
from jplg.core.precision import public
from jplg.core.printing import Printable
from jplg.core.riccati import Riccati, riccati
from jplg.core.status import Status, first, flag, nan_where
from jplg.inference.arguments import outline
from jplg.inference.batch import align
from jplg.inference.belief import Belief
from jplg.models.fields import check_fields, read_fields
from jplg.models.markers import PerStep, values, with_time
from jplg.models.state_space import LinearModel, StateSpace


class Regulator(Printable):
    """The optimal controller for a linear model and a quadratic cost.

    Attributes:
        gain: `(..., l, n)`, the feedback on the state, or on a PLG's predictive state before the reading.
            With a horizon it is `(..., horizon, l, n)`.
        feedforward: `(..., l)` or `(..., horizon, l)`. The action is `feedforward - gain @ belief.mean`,
            less a term in the process noise if the reading reveals any.
        input_setpoint: The input from which the input cost is measured, at the first step.
        status: 0, or the code of `Status` for a traced problem with no solution, whose gain is NaN.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.lqr(cart, 1, 2).policy(jplg.initial_belief(cart, mean=4))[0]:.1f}")
        -2.0
    """

    gain: Float[Array, "..."]
    input_setpoint: Float[Array, "..."]
    status: Int[Array, "..."]
    # At each step, the action as an affine function of the state and of the expected process noise.
    _law: Float[Array, "..."]
    feedforward: Float[Array, "..."]
    # At each step, a column with the set-point of each state, and then its slopes by a constant set-point.
    _setpoint: Float[Array, "..."]
    # That constant, if there is one. The law then ends with its slopes too.
    _designed: Float[Array, "..."] | None

    @public
    def policy(self, belief: Belief, setpoint: ArrayInput | None = None) -> Float[Array, "... l"]:
        """The optimal action for a belief that has been through `update`. Past a horizon, its last law holds.

        It also uses what the reading revealed of the process noise. For an LDS without `cross_cov` it is
        `feedforward - gain @ belief.mean`. For a PLG the belief must be of that same PLG. If the belief is
        of a model with `state_angles`, each is taken within half a turn of its set-point.

        A `setpoint`, which may be traced, takes the place of the constant one that `lqr` was given.
        """
        state, n = belief.state, self._setpoint.shape[-2]
        if state.shape[-1] != n:
            raise ValueError(f"belief has {state.shape[-1]} states; the regulator has {n}.")
        law, shift = _at_step(self._law, belief.step)[..., 0, :, :], self._shift(setpoint)

        def at_setpoint(columns: Array) -> Array:
            return columns[..., 0] if shift is None else columns[..., 0] + jnp.matvec(columns[..., 1:], shift)

        if isinstance(belief, Belief) and (angles := belief._geometry.angles):
            pair = jnp.broadcast_arrays(
                state, at_setpoint(_at_step(self._setpoint, belief.step)[..., 0, :, :])
            )
            state = from_lanes(Geometry(angles).nearest(*(to_lanes(a, 1) for a in pair)), 1)
        known = jnp.concatenate([state, belief.process_noise], axis=-1)
        return jnp.matvec(law[..., : 2 * n], known) + at_setpoint(law[..., 2 * n :])

    def _shift(self, setpoint: ArrayInput | None) -> Float[Array, "... z"] | None:
        if setpoint is None:
            return None
        if self._designed is None:
            raise ValueError(
                "To take a live setpoint, the regulator needs a constant one: lqr(..., setpoint=)."
            )
        given = read_arrays({"z": self._designed.shape[-1]}, setpoint=(setpoint, "z"))["setpoint"]
        return given.astype(self._designed.dtype) - self._designed


def _at_step(array: Array, step: AnyArray) -> Array:
    if array.shape[-3] == 1:
        return array
    batch = jnp.broadcast_shapes(array.shape[:-3], step.shape)
    # A count that has wrapped round to below zero is past any horizon.
    step = align(jnp.where(step < 0, array.shape[-3], step)[..., None, None, None], 3, batch)
    return jnp.take_along_axis(align(array, 3, batch), step, axis=-3, mode="clip")


class Stage(NamedTuple):
    """x' = A x + B u + b at the cost x'Qx + 2 q'x + (u - r)'R(u - r).

    The vectors are columns. With a constant set-point, their slopes by it follow in further columns.
    """

    A: Array
    B: Array
    b: Array
    Q: Array
    q: Array
    R: Array
    r: Array

    def equation(self) -> Riccati:
        return Riccati(self.A, self.B, self.Q, self.R, jnp.zeros_like(self.B))


@public
def lqr(
    model: LinearModel,
    state_cost: ArrayInput | None = None,
    input_cost: ArrayInput | None = None,
    *,
    observation_cost: ArrayInput | None = None,
    setpoint: ArrayInput | None = None,
    input_setpoint: ArrayInput | None = None,
    horizon: int | None = None,
    final_cost: ArrayInput | None = None,
) -> Regulator:
    """The regulator that minimises the expected sum, or long-run average, of

        (z - setpoint)' cost (z - setpoint) + (u - input_setpoint)' input_cost (u - input_setpoint)

    where z is the state of an LDS, the predictive state of a PLG, or with `observation_cost` the reading.
    It is differentiable in the model and the costs, and leading axes are batch axes.

    Args:
        model: An LDS or a PLG with inputs.
        state_cost: `(n, n)`, positive semidefinite. Give this or `observation_cost`.
        input_cost: `(l, l)`, positive semidefinite.
        observation_cost: `(m, m)`. It means the same for any model of the same data, as a learned one needs.
        setpoint: `(n,)` or `(m,)`. Zero by default.
        input_setpoint: `(l,)`. With a constant `setpoint` and model, the default is the input that holds z
            there, or as near as can be, so that the loop settles without an offset. Otherwise it is zero.
        horizon: The number of actions; unlimited by default. With a horizon, the model's arrays, the
            running costs and the set-points may be `PerStep`.
        final_cost: The cost on z after the last action. By default it is the running cost.

    Returns:
        A `Regulator`.

    Raises:
        ValueError: If the arguments are concrete and no feedback is both optimal and stabilising.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.lqr(cart, 1, 2).gain[0, 0]:.3f}")
        0.500
    """
    if (state_cost is None) == (observation_cost is None) or input_cost is None:
        raise TypeError("lqr needs input_cost, and exactly one of state_cost and observation_cost.")
    if horizon is None and final_cost is not None:
        raise ValueError("final_cost was given without a horizon; it needs one.")
    costs = dict(state_cost=state_cost, observation_cost=observation_cost, input_cost=input_cost)
    costs |= dict(final_cost=final_cost, setpoint=setpoint, input_setpoint=input_setpoint)
    horizon = None if horizon is None else check_count("horizon", horizon)
    costs = _read_costs(model, costs, horizon)
    check_room("horizon", 12 * (horizon or 1) * model.dim)
    regulator = _lqr(model, costs, horizon)
    require(
        regulator.status == 0,
        "model cannot be stabilised at this cost. The inputs must reach every mode on or outside the unit "
        "circle, the cost must weigh every mode on it, and no input may be both free and without effect.",
    )
    return regulator


def _read_costs(model: Any, costs: dict[str, Any], horizon: int | None) -> dict[str, Any]:
    if not isinstance(model, LinearModel):
        raise TypeError(f"model must be an LDS or a PLG, got {type(model).__name__}.")
    model.check()
    space, on_readings = outline(model), costs["state_cost"] is None
    if space.B is None:
        raise ValueError("model has no inputs that move its state; lqr needs an LDS with B, or a PLG with L.")
    if on_readings and space.D is not None:
        raise ValueError(
            "model has feed-through, D; with observation_cost a reading must not depend on its action."
        )
    z = "m" if on_readings else "n"
    axes = dict(state_cost="nn", observation_cost="mm", input_cost="ll", final_cost=z + z, setpoint=z)
    axes |= dict(input_setpoint="l", A="nn", B="nl", H="mn", state_offset="n", observation_offset="m")
    costs = read_fields(axes, costs)
    used = ["A", "B", "state_offset"] + ["H", "observation_offset"] * on_readings
    fields = {name: getattr(space, name) for name in used} | costs
    check_fields(axes, fields)
    for name, field in fields.items():
        if isinstance(field, PerStep):
            steps = field.array.shape[-len(axes[name]) - 1]
            if name == "final_cost":
                raise TypeError("final_cost describes the last step only, so it cannot be PerStep.")
            if horizon is None or steps < horizon:
                raise ValueError(
                    f"{name} is PerStep, so horizon must be at most its {steps} steps; got {horizon}."
                )
        if name in costs and field is not None:
            (check_covariance if name.endswith("cost") else check_finite)(name, values(field))
    return costs


@quick_jit
@full_precision
def _lqr(model: LinearModel, costs: dict[str, Any], horizon: int | None) -> Regulator:
    space = model.state_space()
    stages, final, setpoint = _stages(space, costs, horizon or 1)
    given, constant = stages, all(array.shape[-3] == 1 for array in stages)
    hold = constant and costs["setpoint"] is not None and costs["input_setpoint"] is None
    if horizon is None or hold:
        law, held, solved = _endless(jax.tree.map(lambda a: a[..., 0, :, :], stages), hold)
        law, stages = law[..., None, :, :], stages._replace(r=held[..., None, :, :])
    if horizon is not None:
        law = _finite(stages, final, horizon)
        solved = jnp.isfinite(law).all(axis=(-3, -2, -1))
    status = first(jnp.asarray(space.status), flag(~solved, Status.NO_STEADY_STATE))
    gain, ahead = -law[..., : model.dim], law[..., 2 * model.dim, None]
    if space.readout is not None:
        gain = solve(with_time(space.readout.matrix, 2).mT, gain.mT).mT
        ahead += gain @ with_time(space.readout.offset, 1)[..., None]
    nan = nan_where(status != 0, ((a, 3) for a in given))[..., None, None, None]
    gain, law, ahead = (jnp.where(jnp.isnan(nan), 0, a) + nan for a in (gain, law, ahead))
    feedforward = ahead[..., 0]
    if horizon is None:
        gain, feedforward = gain[..., 0, :, :], feedforward[..., 0, :]
    designed = None if setpoint.shape[-1] == 1 else costs["setpoint"].astype(law.dtype)
    return Regulator(gain, stages.r[..., 0, :, 0], status, law, feedforward, setpoint, designed)


def _stages(
    space: StateSpace, costs: dict[str, Any], horizon: int
) -> tuple[Stage, tuple[Array, Array], Array]:
    """The stages, with time axes of length 1 or `horizon`; the final Q and q; and the set-points."""
    A, B = with_time(space.A, 2), with_time(space.B, 2)
    dtype = jnp.result_type(A, *jax.tree.leaves(costs))

    live = (
        0
        if costs["setpoint"] is None or isinstance(costs["setpoint"], PerStep)
        else costs["setpoint"].shape[-1]
    )

    def column(vector: Any, size: int, slope: int = 0) -> Array:
        own = jnp.zeros((1, size, 1), dtype) if vector is None else with_time(vector, 1)[..., None]
        return join([own, slope * jnp.eye(size, live, dtype=own.dtype)], -1)

    if costs["state_cost"] is None:
        weight, C, offset = costs["observation_cost"], space.H, space.observation_offset
    elif space.readout is None:
        weight, C, offset = costs["state_cost"], jnp.eye(A.shape[-1], dtype=dtype), None
    else:
        weight, C, offset = costs["state_cost"], space.readout.matrix, space.readout.offset
    C = with_time(C, 2)
    miss = column(offset, C.shape[-2]) - column(costs["setpoint"], C.shape[-2], 1)

    def expand(weight: Any) -> tuple[Array, Array]:
        weighted = C.mT @ symmetrize(with_time(weight, 2))
        return symmetrize(weighted @ C), weighted @ miss

    R, r = symmetrize(with_time(costs["input_cost"], 2)), column(costs["input_setpoint"], B.shape[-1])
    stages = Stage(A, B, column(space.state_offset, A.shape[-1]), *expand(weight), R, r)
    Q, q = expand(weight if costs["final_cost"] is None else costs["final_cost"])
    final = _at(Q, horizon), _at(q, horizon)
    # That of a state is the one that the readings of it ask for.
    squares = (C * C).sum(-2)[..., None]
    setpoint = -C.mT @ miss / jnp.where(squares > 0, squares, 1)
    stages, setpoint = jax.tree.map(lambda a: a[..., :horizon, :, :].astype(dtype), (stages, setpoint))
    return stages, final, setpoint


def _at(array: Array, step: int | Array) -> Array:
    return jnp.take(array, step, axis=-3, mode="clip")


def _best_action(stage: Stage, X: Array, p: Array) -> tuple[Array, Array]:
    """If the next state costs x'Xx + 2 p'x, the best u is k - feedback (A x + w). Returns feedback and k."""
    _, B, b, _, _, R, r = stage
    both = solve(R + B.mT @ X @ B, join([B.mT @ X, R @ r - B.mT @ (X @ b + p)], axis=-1))
    return both[..., : X.shape[-1]], both[..., X.shape[-1] :]


def _finite(stages: Stage, final: tuple[Array, Array], horizon: int) -> Float[Array, "... horizon l _"]:
    def back(value: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], Array]:
        stage, (X, p) = jax.tree.map(lambda a: _at(a, step), stages), value
        feedback, k = _best_action(stage, X, p)
        gain = feedback @ stage.A
        p = stage.q + gain.mT @ stage.R @ stage.r + (stage.A - stage.B @ gain).mT @ (X @ stage.b + p)
        return (stage.equation().cost(X, gain), p), join([-gain, -feedback, k], axis=-1)

    batch = jnp.broadcast_shapes(*(a.shape[:-3] for a in stages), *(a.shape[:-2] for a in final))
    start = tuple(jnp.broadcast_to(a, batch + a.shape[-2:]) for a in final)
    return jnp.moveaxis(loops.scan(back, start, jnp.arange(horizon), reverse=True)[1], 0, -3)  # type: ignore[arg-type]


def _endless(stage: Stage, hold: bool) -> tuple[Array, Array, Array]:
    """The law, the input's set-point, and whether they exist. With `hold` it is the holding input."""
    X, gain, solved = riccati(stage.equation())
    states, inputs = (jnp.eye(size, dtype=X.dtype) for size in stage.B.shape[-2:])
    # Where there is no solution, harmless values keep NaN out of the gradient of the rest of the batch.
    sound = solved[..., None, None]
    stage = stage._replace(R=jnp.where(sound, stage.R, inputs))
    closed = jnp.where(sound, stage.A - stage.B @ gain, 0)

    def respond(stage: Stage) -> tuple[Array, Array]:
        p = solve(states - closed.mT, stage.q + gain.mT @ stage.R @ stage.r + closed.mT @ X @ stage.b)
        return _best_action(stage, X, p)

    if hold:
        # The input at which the loop settles is affine in r. The holding input is that map's fixed point.
        nothing = jnp.zeros_like(stage.B)
        probe = stage._replace(
            b=join([stage.b, nothing], -1), q=join([stage.q, nothing], -1), r=join([stage.r, inputs], -1)
        )
        k = respond(probe)[1]
        settled = k - gain @ solve(states - closed, stage.B @ k + probe.b)
        start, slope = jnp.split(settled, [stage.r.shape[-1]], -1)
        stage = stage._replace(r=jnp.where(sound, _fixed_point(slope, start), 0))
    feedback, k = respond(stage)
    return join([-gain, -feedback, k], axis=-1), stage.r, solved


def _fixed_point(slope: Float[Array, "... l l"], start: Float[Array, "... l k"]) -> Float[Array, "... l k"]:
    """Solve r = start + slope r. Spare inputs leave many solutions; proximal steps find the cheapest."""
    damping = float(jnp.finfo(slope.dtype).eps) ** 0.5
    matrix = (1 + damping) * jnp.eye(slope.shape[-1], dtype=slope.dtype) - slope
    return loops.scan(lambda r, _: (solve(matrix, start + damping * r), None), 0 * start, None, length=4)[0]
