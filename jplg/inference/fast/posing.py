"""From a model and its data to the stages and arrays that an accelerator's passes run."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jplg._jax import entrywise
from jplg._jax.tracing import Traced, trace
from jplg.core.checks import callers_precision
from jplg.core.factored import factor_frozen
from jplg.core.status import Status, first, flag
from jplg.inference.belief import Belief
from jplg.inference.data import Data
from jplg.inference.fast.layouts import Entries, Layout, Matrices, in_lanes, lanes_of
from jplg.inference.fast.passes import Given, Plan, Stage, State
from jplg.inference.fast.step import (
    Image,
    Matrix,
    Spread,
    extended,
    sigma_points,
    symmetric,
    tril,
    with_state,
)
from jplg.inference.schemes.system import as_system
from jplg.methods.extended import Extended
from jplg.models.markers import with_time

LARGEST_ENTRYWISE = 9
"""The most states and channels for an array to each entry. At 12, compiling takes over a minute."""

_LONGEST_FUNCTIONS = 2000
"""The most entries that `f` and `h` may read and compute between them, if they are to be written out."""


class Linear(NamedTuple):
    """(y[t], x[t+1]) = matrix x[t] + drive u[t] + offset + noise."""

    matrix: Array
    drive: Array | None
    offset: Array | None
    noise: Spread

    def image(self, u: Matrix | None, mean: Matrix, spread: Spread) -> Image:
        products = [(self.matrix, mean)] + ([] if self.drive is None or u is None else [(self.drive, u)])
        offsets = [] if self.offset is None else [self.offset[:, None]]
        value = functools.reduce(jnp.add, [a @ b for a, b in products] + offsets)
        size = functools.reduce(jnp.add, [abs(a) @ abs(b) for a, b in products] + [abs(a) for a in offsets])
        return Image(value, self.matrix @ spread.root, self.matrix, spread.slack, size)


def _noise(noise: Spread, coupled: Any = True) -> Spread:
    """The same noise, with the zeros that are known."""
    root, slack = (jnp.where(coupled, part, 0) for part in noise)  # type: ignore[arg-type]
    return Spread(tril(root), symmetric(slack))


def linear_stages(correlated: bool, now: Given) -> list[Stage]:
    reading = np.arange(len(now.law.matrix)) < len(now.y)
    noise = _noise(now.law.noise, correlated | (reading[:, None] == reading))
    return [Stage(functools.partial(now.law.image, now.u), noise)]


def nonlinear_stages(rule: Any, now: Given) -> list[Stage]:
    def stage(function: Traced, noise: Spread, jointly: bool) -> Stage:
        def at(x: Array) -> Array:
            return function(x, None if now.u is None else now.u[:, 0])

        return Stage(functools.partial(rule, at, jointly=jointly), _noise(noise))

    return [stage(*law, jointly) for law, jointly in zip(now.law, (True, False), strict=True)]  # type: ignore[call-arg]


def half_stages(plan: Plan, updates: bool, now: Given) -> list[Stage]:
    """The update or the prediction alone, where their noises are independent."""
    if plan.nonlinear:
        return [plan.stages(now)[not updates]]
    [(image, noise)], m = plan.stages(now), len(now.y)
    rows = slice(m) if updates else slice(m, None)

    def half(mean: Matrix, spread: Spread) -> Image:
        joint = image(mean, spread)
        own = with_state(joint.mean[rows], joint.root[rows], None, mean, spread, updates)
        return own._replace(size=joint.size)

    return [Stage(half, Spread(noise.root[rows, rows]))]


def traced(model: Any, u: Any) -> list[Traced]:
    """The functions `h` and `f`, whose arrays become leaves."""
    x = jax.ShapeDtypeStruct((model.dim,), model.initial_mean.dtype)
    row = None if u is None else jax.ShapeDtypeStruct(u.shape[-1:], u.dtype)

    def call(function: Any, x: Array, u: Array | None) -> Array:
        with callers_precision():
            return jnp.atleast_1d(jnp.asarray(function(x, u), x.dtype))

    return [trace(name, functools.partial(call, getattr(model, name)), x, row) for name in "hf"]


def layout_for(rows: int, inputs: int, functions: list[Traced]) -> Layout:
    short = sum(entrywise.size(function.jaxpr) for function in functions) <= _LONGEST_FUNCTIONS
    return Entries if max(rows, inputs) <= LARGEST_ENTRYWISE and short else Matrices


class Posed(NamedTuple):
    """A problem in lanes. If `columns`, one lane has the covariances, with a column for each trajectory."""

    plan: Plan
    given: Given
    start: State
    slack: Array
    batch: tuple[int, ...]
    columns: bool

    def each(self, array: Array) -> Array:
        """Give its batch axes to an array that has a column for each trajectory in a lane."""
        array = jnp.moveaxis(array[0], -1, 0) if self.columns else array[..., 0]
        return in_lanes(array, math.prod(self.batch)).reshape(self.batch + array.shape[1:])

    def shared(self, array: Array) -> Array:
        """Give batch axes to any other array. They have length one if there is one lane."""
        return array.reshape((self.batch if len(array) > 1 else (1,) * len(self.batch)) + array.shape[1:])


def pose(model: Any, data: Data, start: Belief, method: Any, end: Array, verb: str) -> Posed:
    """The problem that starts from a belief, and counts each trajectory's steps up to `end`."""
    (steps, m), n, status = data.y.shape[-2:], start._mean.shape[-1], start.status
    inputs, reported = 0 if data.u is None else data.u.shape[-1], None
    law: Any
    axes: Any
    if method is None:
        space = model.state_space()
        matrix, drive, offset, noise, _ = as_system(space)
        law, axes = Linear(matrix, drive, offset, Spread(*noise)), (3, 3, 2, Spread(3, 3))  # type: ignore[arg-type]
        n, axes = matrix.shape[-1], Linear(*axes)
        plan = Plan(layout_for(n + m, inputs, []), functools.partial(linear_stages, space.correlated))
        if verb == "filter" and (r := space.readout) is not None:
            reported = (with_time(r.matrix, 2), with_time(r.offset, 1), with_time(r.cov, 2))
    else:
        functions, law, axes = traced(model, data.u), [], []
        for function, name in zip(functions, "RQ", strict=True):
            known = (model._factors or {}).get(name)
            noise, valid = known or factor_frozen(with_time(getattr(model, name), 2))
            status = first(status, flag(~valid.all(-1), Status.INVALID_MODEL))
            function = jax.tree.map(lambda a: a[None], function)
            law.append((function, Spread(noise.root, noise.slack)))
            axes.append((jax.tree.map(jnp.ndim, function), Spread(3, 3)))  # type: ignore[arg-type]
        layout = layout_for(n + m, inputs, functions)
        rule = (
            extended
            if isinstance(method, Extended)
            else functools.partial(sigma_points, layout, *method.spacing(n))
        )
        plan = Plan(layout, functools.partial(nonlinear_stages, rule), nonlinear=True)
    root, slack = (part[..., :n, :n] for part in (start._spread.root, start._spread.slack))  # type: ignore[index]
    scale = start._scale if method is None else jnp.zeros(m, root.dtype)
    status = status if data.status is None else first(status, data.status)
    shareable = ((law, data.seen, reported, root, slack, scale), (axes, 2, reported and (3, 2, 3), 2, 2, 1))
    own = ((data.y, data.u, end[..., None], start._mean[..., :n], status), (2, 2, 1, 1, 0))
    batch = np.broadcast_shapes(
        *(a.shape[: a.ndim - core] for a, core in _paired(*shareable) + _paired(*own))
    )

    def flat(tree: PyTree, axes: PyTree) -> PyTree:
        def lanes(a: Array, core: int) -> Array:
            shape = a.shape[a.ndim - core :]
            return (a if a.size == math.prod(shape) else jnp.broadcast_to(a, batch + shape)).reshape(
                -1, *shape
            )

        return jax.tree.unflatten(jax.tree.structure(tree), [lanes(*pair) for pair in _paired(tree, axes)])

    shared, (y, u, end, mean, status) = flat(*shareable), flat(*own)
    law, seen, reported, root, slack, scale = shared
    count = math.prod(batch)
    ragged = verb == "filter" and data.lengths is not None and count > 1
    alike = method is None and seen is not None and lanes_of(shared) == 1 and not ragged
    columns = alike and plan.layout is Matrices
    # Shared entries are scalars, which XLA does not fuse into one kernel. Only storing less repays that.
    alike = columns or (alike and verb != "log_likelihood")
    y, u, end, mean, status = jax.tree.map(
        lambda a: jnp.moveaxis(a, 0, -1)[None] if columns else a[..., None],
        (in_lanes(y, count) if columns else y, u, end, *in_lanes((mean, status), count)),
    )
    root, slack, scale = in_lanes((root, (slack + slack.mT) / 2, scale), 1 if alike else count)
    given = Given(law, y, u, seen, jnp.arange(steps, dtype=jnp.int32)[None], end, reported)
    return Posed(plan, given, State(mean, root, scale, status), slack, batch, columns)


def _paired(tree: PyTree, axes: PyTree) -> list[tuple[Array, int]]:
    """Each array with its number of core axes."""
    pairs = zip(jax.tree.structure(axes).flatten_up_to(tree), jax.tree.leaves(axes), strict=True)  # type: ignore[attr-defined]
    return [(a, core) for a, core in pairs if a is not None]
