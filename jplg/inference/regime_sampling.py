"""Drawing trajectories of a switching model."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jplg._jax.vanishing import change
from jplg.core import lanes, random
from jplg.core.checks import broadcast_batches, full_precision
from jplg.core.gaussian import Noise
from jplg.core.status import first, plus_nan
from jplg.inference.batch.failures import nan_for
from jplg.inference.batch.layout import Batched, widen
from jplg.inference.batch.running import Outcome, run
from jplg.inference.data import Data
from jplg.inference.engine import scheme_of
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.results import Trajectory
from jplg.inference.scan import scan
from jplg.inference.schemes.conditional import cholesky, draw
from jplg.inference.schemes.laws import laws_of
from jplg.methods.extended import Extended
from jplg.models.switching import Switching


class _Point(NamedTuple):
    x: Array
    status: Int[Array, "..."]


@functools.partial(jax.jit, static_argnames=("steps", "shape"))
@full_precision
def sample(
    model: Switching, key: PRNGKeyArray, steps: int, inputs: Data | None, shape: tuple[int, ...]
) -> Trajectory:
    """Every regime takes each step, and the one in force is kept."""
    scheme: Any = scheme_of(model, Extended())[0]
    dtype, u = model.transition.dtype, None if inputs is None else Batched(inputs.u, 2)
    blank = jnp.zeros(
        (steps, laws_of(model.models[0], Window(steps, u, advances=False))[0].sensor.size), dtype
    )
    data = Data(blank) if inputs is None else Data(blank, inputs.u, inputs.lengths, status=inputs.status)
    problem, batch, cost = scheme.pose(model, data, None)
    batch = broadcast_batches({"shape": shape, "the model with u": batch})
    chain_key, normal_key = jax.random.split(key)
    regimes = _chain(model, chain_key, steps + 1, batch)
    sizes = [law.noise.root.array.shape[-1] for laws in problem.series.laws.runs for law in laws[:2]]
    normal = random.normal(normal_key, (*batch, steps + 1, 2, max(model.dim, *sizes)), dtype)

    def chosen(regime: Array, rows: Any) -> Any:
        def pick(a: Array) -> Array:
            return jnp.where(jnp.arange(len(a)).reshape(-1, *[1] * (a.ndim - 1)) == regime, a, 0).sum(
                0, a.dtype
            )

        return jax.tree.map(pick, rows)

    def step(point: _Point, now: Series) -> tuple[Any, ...]:
        normal, regimes = now.y

        def one(laws: Any, _: None) -> list[Any]:
            pairs = zip(laws[:2], normal, strict=True)
            return [draw(law, point.x[:, None], e[: len(law.noise.root), None]) for law, e in pairs]

        (after, moving), (y, sensing) = map(chosen, regimes, scheme.each(one, now.laws, None))
        return _Point(after[:, 0], first(point.status, sensing, moving)), None, (point.x, y[:, 0])

    def walk(problem: Problem) -> Outcome:
        mixture, normal, regime = problem.start
        x = chosen(regime, mixture.x)
        root = cholesky(Noise(lax.stop_gradient(x.root), change(x.cov)))
        x = scheme.geometry.wrap(x.mean + lanes.matvec(root, normal))
        found = scan(step, widen(_Point(x, mixture.status), problem), problem.series, problem.lengths)
        return found.outputs, found.state.status

    drawn = (
        Batched(normal[..., 1:, :, :], 3),
        Batched(jnp.stack([regimes[..., 1:], regimes[..., :-1]], -1), 2),
    )
    start = problem.start, Batched(normal[..., 0, 0, : model.dim], 1), Batched(regimes[..., 0], 0)
    problem = Problem(Series(problem.series.laws, drawn), start, problem.lengths)
    (states, readings), status = run(walk, problem, batch, cost)
    nan = nan_for(status, problem, scheme.exact_order)
    return Trajectory(plus_nan(states, nan), plus_nan(readings, nan), status, data.lengths, regimes[..., :-1])


def _chain(model: Switching, key: PRNGKeyArray, steps: int, batch: tuple[int, ...]) -> Int[Array, "... T"]:
    transition = jnp.broadcast_to(model.transition, batch + model.transition.shape[-2:])

    def step(probability: Array, key: Array) -> tuple[Array, Array]:
        regime = random.categorical(key, jnp.log(probability)).astype(jnp.int32)
        return jnp.take_along_axis(transition, regime[..., None, None], -2)[..., 0, :], regime

    start = jnp.broadcast_to(model.first_probability(), transition.shape[:-1])
    return jnp.moveaxis(lax.scan(step, start, jax.random.split(key, steps))[1], 0, -1)
