"""Choosing among routes that give the same answer, from shapes and from the data."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jplg._jax.branch import or_zeros, seldom
from jplg.inference.blocks import Blocks, Outcome, Rows, Run, in_lanes, map_blocks
from jplg.inference.data import Data
from jplg.inference.failures import by_masking, by_scores, by_substitution, in_any_lane, with_derivatives_of
from jplg.inference.linear import backward, chunked, forward, sensors
from jplg.inference.linear.adjoint import scores
from jplg.inference.linear.folded import folded_likelihood
from jplg.inference.linear.system import Problem, blocks_for

Route = Callable[[Rows], Outcome]

_FEWEST_FOLDED = 16
"""Trajectories from which it pays to fold steps into matrices. Fewer cannot fill the lanes either."""

_LARGEST_FOLDED = 96
"""The most states and channels for which those matrices are small beside the data."""

_FEWEST_SENSORS = 16
"""Sensors from which taking them a few at a time is faster than taking them together."""

_SHORTEST_CHUNKED = 8192
"""Steps from which running in parallel over time repays its longer compilation."""


def likelihood(rows: Rows, data: Data, coupled: int, mapped: bool) -> Outcome:
    """The log-likelihoods. `mapped` says that a `vmap` outside brings more data for the same model."""
    each = functools.partial(_each_alone, coupled=coupled)
    if _has_many_sensors(rows, coupled):
        each = functools.partial(_by_sensor, sensors.likelihood_pass, each)
    if _is_long(rows) and not mapped:
        return _attempt(_all_at_once(functools.partial(chunked.likelihood_pass, coupled=coupled)), each, rows)
    if data.irregular or not (_can_fold(rows) and (mapped or rows.size >= _FEWEST_FOLDED)):
        return each(rows)
    folded = functools.partial(folded_likelihood, coupled=coupled)
    if data.regular and len(rows.inputs.start.status) == 1:
        return by_masking(folded, rows, every=False)
    # Whether the data have gaps is not known yet. Looking would cost as much as trying.
    return _attempt(folded, each, rows)


def filter(rows: Rows, coupled: int) -> Outcome:
    each = _in_sequence(functools.partial(forward.filter_pass, coupled=coupled))
    if _has_many_sensors(rows, coupled):
        each = functools.partial(_by_sensor, sensors.filter_pass, each)
    return _by_length(each, functools.partial(chunked.filter_pass, coupled=coupled), rows)


def smoother(rows: Rows, coupled: int) -> Outcome:
    return _by_length(
        _in_sequence(backward.smoother_pass), functools.partial(chunked.smoother_pass, coupled=coupled), rows
    )


def _in_sequence(run: Run) -> Route:
    return lambda rows: by_substitution(run, blocks_for(rows.inputs), rows)


def _by_length(each: Route, parallel: Run, rows: Rows) -> Outcome:
    return _attempt(_all_at_once(parallel), each, rows) if _is_long(rows) else each(rows)


def _has_many_sensors(rows: Rows, coupled: int) -> bool:
    problem: Problem = rows.inputs
    return _FEWEST_SENSORS <= coupled < problem.y.shape[-1] and problem.start.directions is None


def _by_sensor(run: Run, general: Route, rows: Rows) -> Outcome:
    """Take the sensors in turn, if their noises prove to be independent."""

    def evaluate(rows: Rows) -> Outcome:
        problem: Problem = rows.inputs
        m = problem.y.shape[-1]
        coupled = jnp.tril(problem.system.noise.root[..., :m, :m], -1).any()
        blocks = Blocks.sized(problem.y.shape[-2], problem.start.x.mean.shape[-1])
        in_turn = functools.partial(map_blocks, in_lanes(run), blocks)
        return lax.cond(in_any_lane(coupled), lambda: general(rows), lambda: in_turn(rows))

    return with_derivatives_of(general, evaluate, rows)


def _is_long(rows: Rows) -> bool:
    problem: Problem = rows.inputs
    return (
        problem.y.shape[1] >= _SHORTEST_CHUNKED
        and rows.size < _FEWEST_FOLDED
        and problem.start.directions is None
    )


def _can_fold(rows: Rows) -> bool:
    problem: Problem = rows.inputs
    shared = jax.tree.leaves((problem.system, problem.start.x[1:], problem.start.scale))
    small = problem.system.matrix.shape[-2] <= _LARGEST_FOLDED
    return small and problem.start.directions is None and all(len(leaf) == 1 for leaf in shared)


def _all_at_once(run: Run) -> Route:
    return lambda rows: in_lanes(run)(rows.structure.unflatten(rows.complete(rows.take())))


def _each_alone(rows: Rows, coupled: int) -> Outcome:
    """Run the covariances for each trajectory."""
    problem: Problem = rows.inputs
    run, blocks = functools.partial(forward.likelihood_pass, coupled=coupled), blocks_for(problem)
    if problem.start.directions is not None or any(
        leaf.shape[1] > 1 for leaf in jax.tree.leaves(problem.system)
    ):
        return by_substitution(run, blocks, rows)
    return by_scores(run, functools.partial(scores, coupled=coupled), blocks, rows)


def _attempt(fast: Route, general: Route, rows: Rows) -> Outcome:
    """Take the fast route, and then the general one if any trajectory failed on it."""

    def for_each(outcome: Outcome) -> Outcome:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (rows.size, *a.shape[1:])), outcome)

    def fall_back(leaves: list[Array], sources: list[Array | None]) -> Outcome:
        return for_each(general(rows._replace(leaves=leaves, sources=sources)))

    outcome = for_each(by_masking(fast, rows, every=True))
    failed = in_any_lane((outcome[1] != 0).any())
    # `seldom` costs a gradient one more pass when it is taken, so use it only if the gradient keeps much.
    problem: Problem = rows.inputs
    small = problem.system.matrix.shape[-2] ** 2 <= problem.y[0].size / 4 and not _is_long(rows)
    fallen = (or_zeros if small else seldom)(failed, fall_back, rows.leaves, rows.sources)
    return jax.tree.map(functools.partial(jnp.where, failed), fallen, outcome)
