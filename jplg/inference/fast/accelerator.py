"""The verbs as an accelerator runs them. Their one derivative is the log-likelihood's gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jplg._jax import entrywise
from jplg.core.checks import full_precision
from jplg.core.factored import Factored
from jplg.core.status import Status, first, flag
from jplg.inference.arguments import outline
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.engine import blame_data, initial_belief, steps_after
from jplg.inference.fast import long, passes
from jplg.inference.fast.layouts import Entries, Matrices, in_lanes
from jplg.inference.fast.posing import Posed, half_stages, layout_for, pose, traced
from jplg.inference.results import Filtered, Smoothed
from jplg.methods.extended import Extended
from jplg.methods.sigma import Cubature, Unscented
from jplg.models.functions import NonAdditive
from jplg.models.markers import Diagonal, Diffuse, PerStep, values
from jplg.models.nonlinear import Nonlinear

_SHORTEST_LONG, _MOST_LONG, _LARGEST_LONG = 2048, 256, 32
"""Time runs in parallel from this many steps, for up to this many series and states."""

_MOST_SENSORS = 32
"""Beyond these, and twice the states, the scan does better by taking independent sensors in turn."""

_LARGEST_FUNCTION = 1024
"""The most numbers that `f` and `h` may hold, since a gradient keeps a copy for each trajectory."""

_RECORD_BYTES = 2**34
"""What a gradient may keep of the forward pass. A larger batch runs in blocks."""


def serves(verb: str, model: Any, data: Data, start: Any, method: Any) -> str | None:
    """The name of the path that runs a verb, or None if the scan must. It looks at shapes alone."""
    (steps, m), functions = data.y.shape[-2:], []
    if not all(isinstance(size, int) for a in jax.tree.leaves((model, data, start)) for size in a.shape):
        return None  # Sizes are symbolic under `jax.export`.
    varying = any(isinstance(a, PerStep) for a in jax.tree.leaves(model, lambda a: isinstance(a, PerStep)))
    if method is None:
        space = outline(model)
        n = size = values(space.A).shape[-1]
        size *= 1 + space.correlated
        unusual = (space.readout is not None and verb == "smooth") or (
            size > n and verb in ("update", "predict")
        )
        if unusual or space.diffuse is not None:
            return None
        fields = [values(a).shape[: -2 - isinstance(a, PerStep)] for a in (space.A, space.H)]
        noise = space.noise.root.shape[: -2 - space.noise_varies]
        batch = jnp.broadcast_shapes(*fields, noise, space.initial_mean.shape[:-1], data.y.shape[:-2])
    elif _is_plain(model, method):
        functions, n, size, batch = traced(model, data.u), model.dim, model.dim, ()
        held = [a for function in functions for a in function.constants]
        odd = not all(entrywise.takes(function.jaxpr) for function in functions)
        if odd or sum(a.size for a in held) > _LARGEST_FUNCTION or not all(a.size for a in held):
            return None
    else:
        return None
    if start is not None and (varying or start._mean.shape[-1] != size or start._diffuse is not None):
        return None
    if m > max(_MOST_SENSORS, 2 * n):
        return None
    layout = layout_for(n + m, 0 if data.u is None else data.u.shape[-1], functions)
    in_parallel = _is_long(method, steps, math.prod(batch), n)
    return ("entries" if layout is Entries else "matrices") + ", parallel in time" * in_parallel


def _is_plain(model: Any, method: Any) -> bool:
    """Whether the noise is additive and fixed, the space is flat, and all covariances stay definite."""
    if (
        not isinstance(model, Nonlinear)
        or type(method) not in (Extended, Cubature, Unscented)
        or model.h is None
        or model.dt is not None
        or model.state_rotations
    ):
        return False
    reach, excess = (1, 0) if isinstance(method, Extended) else method.spacing(model.dim)
    special = any(
        isinstance(f, NonAdditive) or hasattr(f, "prepare") or hasattr(f, "noise_cov")
        for f in (model.f, model.h)
    )
    curved = model.state_angles or model.observation_angles or getattr(model, "state_rotations", ())
    marked = any(isinstance(a, Diagonal | Diffuse) for a in (model.Q, model.R, model.initial_cov))
    return not (
        marked
        or special
        or curved
        or callable(model.Q)
        or callable(model.R)
        or reach + excess * model.dim < 0
    )


def _is_long(method: Any, steps: int, count: int, n: int) -> bool:
    return method is None and steps >= _SHORTEST_LONG and count <= _MOST_LONG and n <= _LARGEST_LONG


def _run(
    run: Callable[[Any, Posed, Belief], PyTree], model: Any, data: Data, start: Any, method: Any, verb: str
) -> PyTree:
    """Call `run(passes or long, problem, first belief)`, with the covariances shared where they can be."""
    belief, (steps, m) = initial_belief(model, method), data.y.shape[-2:]
    if start is not None:
        mid_step = flag(
            start._observed if start._mean.shape[-1] > start._dim else jnp.array(False), Status.INVALID_DATA
        )
        belief = dataclasses.replace(
            start, status=first(start.status, belief.status, mid_step), _readout=belief._readout
        )
    end = jnp.int32(steps - 1) if data.lengths is None or verb == "smooth" else data.lengths - 1
    if verb == "log_likelihood":
        # An unstable model must not fail by overflowing after the last reading.
        seen = ~jnp.isnan(data.y) if data.seen is None else data.seen
        end = jnp.minimum(end, jnp.where(seen.any(-1), jnp.arange(steps, dtype=jnp.int32), -1).max(-1))
    complete = dataclasses.replace(data, seen=jnp.ones((steps, m), bool))
    regular = data.seen is None and data.irregular is False and verb == "log_likelihood"

    def posed(data: Data) -> Posed:
        return pose(model, data, belief, method, end.astype(jnp.int32), verb)

    problem = posed(complete if regular else data)
    if _is_long(method, steps, math.prod(problem.batch), belief._dim):
        return run(long, posed(dataclasses.replace(data, seen=None)), belief)
    unknown = data.seen is None and data.irregular is None and problem.plan.layout is Matrices
    if not (unknown and math.prod(problem.batch) > 1 and (shared := posed(complete)).columns):
        return run(passes, problem, belief)

    def widened(problem: Posed) -> PyTree:
        found = run(passes, problem, belief)
        return jax.tree.map(
            lambda a: jnp.broadcast_to(a, problem.batch + a.shape[len(problem.batch) :]), found
        )

    return lax.cond(jnp.isnan(data.y).any(), lambda: widened(problem), lambda: widened(shared))


@full_precision
def log_likelihood(model: Any, data: Data, start: Belief | None, method: Any = None) -> Float[Array, "..."]:
    def run(route: Any, problem: Posed, _: Belief) -> Array:
        return problem.each(_scored(route, problem.plan, problem.given, problem.start, problem.slack))

    return _run(run, model, data, start, method, "log_likelihood")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scored(route: Any, plan: passes.Plan, given: passes.Given, start: passes.State, slack: Array) -> Array:
    return _score(*route.likelihood(plan, given, start))


def _score(total: Array, status: Array) -> Array:
    return jnp.where(status == 0, total, -jnp.inf)


def _scored_forward(route: Any, plan: passes.Plan, *arguments: PyTree) -> tuple[Array, PyTree]:
    given, start, slack = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
    # Which arrays move is kept in the structure, where it stays static.
    moving = {i: None for i, leaf in enumerate(jax.tree.leaves(arguments[0])) if leaf.perturbed}
    total = _scored(route, plan, given, start, slack)
    # A failed trajectory counts for nothing.
    given = given._replace(end=jnp.where(total[:, None] == -jnp.inf, -1, given.end))
    return total, (given, start, moving)


@full_precision
def _scored_backward(route: Any, plan: passes.Plan, kept: PyTree, weight: Array) -> PyTree:
    given, start, moving = kept
    (leaves, structure), (lanes, n, columns) = jax.tree.flatten(given), start.mean.shape
    gradient = functools.partial(route.gradient, plan, moving=sorted(moving))
    rows = n + given.y.shape[2]
    block = max(1, _RECORD_BYTES // (3 * rows * (n + columns) * given.t.shape[1] * weight.dtype.itemsize))
    if lanes <= block:
        found, (by_mean, by_spread) = gradient(given, start, weight)
    else:
        count = -(-lanes // block)
        size = -(-lanes // count)
        places = jnp.minimum(jnp.arange(count * size), lanes - 1).reshape(count, size)

        def some(places: Array) -> PyTree:
            return in_lanes(
                gradient(*jax.tree.map(lambda a: a[places] if len(a) > 1 else a, (given, start, weight))),
                size,
            )

        found, (by_mean, by_spread) = jax.tree.map(
            lambda a: a.reshape(-1, *a.shape[2:])[:lanes], lax.map(some, places)
        )

    def summed(by: Array, array: Array) -> Array:
        return in_lanes(by, lanes).sum(0, keepdims=True) if len(array) == 1 else in_lanes(by, lanes)

    by_given = structure.unflatten(  # type: ignore[attr-defined]
        [summed(found[i], a) if i in moving else None for i, a in enumerate(leaves)]
    )
    by_root, by_slack = (summed(part, start.root) for part in by_spread)
    return by_given, passes.State(by_mean, by_root, None, None), by_slack  # type: ignore[arg-type]


_scored.defvjp(_scored_forward, _scored_backward, symbolic_zeros=True)


def _fields(
    problem: Posed, data: Data, last: passes.State, total: Array, series: dict[str, Array]
) -> dict[str, Any]:
    status = blame_data(problem.each(last.status), data.y)
    fields = {
        name: (problem.shared if name.endswith("_cov") else problem.each)(a) for name, a in series.items()
    }
    return fields | {"status": status, "log_likelihood": _score(problem.each(total), status)}


@full_precision
def filter(
    model: Any, data: Data, start: Belief | None, covariances: bool = True, method: Any = None
) -> Filtered:
    def run(route: Any, problem: Posed, belief: Belief) -> PyTree:
        last, total, series = route.filter_pass(*problem[:3], covariances, data.lengths is not None)
        state = problem.each(last.mean), problem.shared(last.root), problem.shared(last.scale)
        return _fields(problem, data, last, total, series), state

    fields, state = _run(run, model, data, start, method, "filter")
    belief = _belief(initial_belief(model, method), *state, fields["status"], steps_after(data, start), False)  # type: ignore[call-arg]
    absent = dict.fromkeys(("_cov", "_predicted_cov", "_observation_cov"))
    return Filtered(
        **absent | fields, lengths=data.lengths, innovation=data.y - fields["observation_mean"], belief=belief
    )


def _belief(
    like: Belief, mean: Array, root: Array, scale: Array | None, status: Array, step: Any, observed: Any
) -> Belief:
    """A belief with the structure of another. Rows that the state does not fill are zero."""
    batch, room = status.shape, (0, like._mean.shape[-1] - mean.shape[-1])
    mean, root = (jnp.pad(a, [(0, 0)] * len(batch) + [room] * core) for a, core in ((mean, 1), (root, 2)))
    spread, step = Factored(root, jnp.zeros_like(root), lower=True), jnp.asarray(step, jnp.int32)
    fields: dict[str, Any] = {
        "_mean": mean,
        "_spread": spread,
        "status": status,
        "step": step,
        "_observed": None if like._observed is None else jnp.asarray(observed),
    }
    belief = dataclasses.replace(
        like,
        **fields | ({"_scale": scale} if like._scale is not None and scale is not None else {}),  # type: ignore[arg-type]
    )
    return jax.tree.map(lambda a, b: jnp.broadcast_to(a, batch + b.shape[like.status.ndim :]), belief, like)


@full_precision
def smooth(model: Any, data: Data, start: None, covariances: bool = True, method: Any = None) -> Smoothed:
    def run(route: Any, problem: Posed, _: Belief) -> PyTree:
        return _fields(problem, data, *route.smoother_pass(*problem[:3], covariances))

    fields = _run(run, model, data, None, method, "smooth")
    missing = jnp.isnan(data.y) if data.seen is None else ~data.seen
    fields["observation_mean"] = jnp.where(missing, fields["observation_mean"], data.y)
    if covariances:
        fields["_observation_cov"] = jnp.where(
            missing[..., None] & missing[..., None, :], fields["_observation_cov"], 0
        )
        fields["_lag_one_cov"] = fields["_lag_one_cov"][..., :-1, :, :]
    return Smoothed(
        **dict.fromkeys(("_cov", "_observation_cov", "_lag_one_cov")) | fields, lengths=data.lengths
    )


def _half(model: Any, data: Data, start: Belief, method: Any, updates: bool) -> tuple[Belief, Array]:
    sound = initial_belief(model).status if method is None else start.status
    belief = dataclasses.replace(start, status=first(start.status, sound))
    problem = pose(model, data, belief, method, jnp.int32(0), "update")
    plan = problem.plan._replace(stages=functools.partial(half_stages, problem.plan, updates))
    last, total, _ = passes.forward(plan, *problem[1:3])
    status = problem.each(last.status) if method is None else blame_data(problem.each(last.status), data.y)
    observed = start._observed is not None and updates & (start._observed | ~jnp.isnan(data.y).all((-2, -1)))
    state = (
        problem.each(last.mean),
        problem.shared(last.root),
        problem.shared(last.scale) if method is None else None,
    )
    return _belief(start, *state, status, start.step + (not updates), observed), _score(
        problem.each(total), status
    )


@full_precision
def update(model: Any, data: Data, start: Belief, method: Any = None) -> tuple[Belief, Float[Array, "..."]]:
    """`data` has one row."""
    return _half(model, data, start, method, True)


@full_precision
def predict(model: Any, data: Data, start: Belief, method: Any = None) -> Belief:
    """`data` has one row, whose readings are ignored."""
    return _half(model, data, start, method, False)[0]
