"""The log-likelihood of a linear model: choosing among routes that give the same answer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from jplg.inference.batching import run_rows
from jplg.inference.belief import Belief
from jplg.inference.blocks import Outcome, Rows
from jplg.inference.data import Data
from jplg.inference.failures import by_masking, by_scores, by_substitution
from jplg.inference.linear.adjoint import scores
from jplg.inference.linear.folded import folded_likelihood
from jplg.inference.linear.forward import likelihood_pass
from jplg.inference.linear.system import Problem, blocks_for, coupled, pose, score
from jplg.models.state_space import LinearModel

_FEWEST_FOLDED = 16
"""Trajectories from which it pays to fold steps into matrices."""

_LARGEST_FOLDED = 96
"""The most states and channels for which those matrices are small beside the data."""


@functools.partial(jax.jit, static_argnames="mapped")
def log_likelihood(model: LinearModel, data: Data, start: Belief | None, mapped: bool = False) -> Float[Array, "..."]:
    """One value for each trajectory. `mapped` says that a `vmap` outside brings more data for this model."""
    space = model.state_space()
    problem, batch = pose(space, dataclasses.replace(data, lengths=data.ends), start)
    each = functools.partial(_each_alone, coupled=coupled(space))

    def run(rows: Rows) -> Outcome:
        if data.irregular or not (_can_fold(rows) and (mapped or rows.size >= _FEWEST_FOLDED)):
            return each(rows)
        folded = functools.partial(folded_likelihood, coupled=coupled(space))
        if data.regular and len(rows.inputs.start.status) == 1:
            return by_masking(folded, rows, jnp.any)
        # Whether the data have gaps is not known yet. Looking would cost as much as trying.
        total, status = by_masking(folded, rows, jnp.all)
        outcome = jnp.broadcast_to(total, (rows.size,)), jnp.broadcast_to(status, (rows.size,))
        return lax.cond(_in_any_lane((status != 0).any()), _lazily(each, rows), lambda: outcome)

    return score(*run_rows(run, problem, batch))


def _can_fold(rows: Rows) -> bool:
    problem: Problem = rows.inputs
    shared = jax.tree.leaves((problem.system, problem.start.x[1:], problem.start.scale))
    small = problem.system.matrix.shape[-2] <= _LARGEST_FOLDED
    return small and problem.start.directions is None and all(len(leaf) == 1 for leaf in shared)


def _each_alone(rows: Rows, coupled: int) -> Outcome:
    """Run the covariances for each trajectory."""
    problem: Problem = rows.inputs
    run, blocks = functools.partial(likelihood_pass, coupled=coupled), blocks_for(problem)
    if problem.start.directions is not None or any(leaf.shape[1] > 1 for leaf in jax.tree.leaves(problem.system)):
        return by_substitution(run, blocks, rows)
    return by_scores(run, functools.partial(scores, coupled=coupled), blocks, rows)


def _lazily(each: functools.partial[Outcome], rows: Rows) -> functools.partial[Outcome]:
    """A branch not taken still fills the arrays that its gradient would keep. Keep none, if they are large."""

    def branch(leaves: list[Array]) -> Outcome:
        return each(rows._replace(leaves=leaves))

    problem: Problem = rows.inputs
    large = problem.system.matrix.shape[-2] ** 2 > problem.y[0].size / 4
    return functools.partial(jax.checkpoint(branch, prevent_cse=False) if large else branch, rows.leaves)


@custom_vmap
def _in_any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag, but one answer for all under `vmap`, where `cond` would otherwise run both branches."""
    return flag


@_in_any_lane.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_lane(flags.any()), False
