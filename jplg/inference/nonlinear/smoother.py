"""Gaussian smoothers: the linear smoother, on the model as the filter or the last pass linearised it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import Factored, factor_frozen, semidefinite_root
from jplg.core.gaussian import Gaussian
from jplg.core.status import Status, first, flag
from jplg.inference.data import Data
from jplg.inference.linear.verbs import smooth_space
from jplg.inference.nonlinear.conditional import Affine, approximate, linearise
from jplg.inference.nonlinear.forward import Problem, Series, pose, widened
from jplg.inference.nonlinear.gaussian import GaussianFilter, sensor_line
from jplg.inference.nonlinear.running import Batched, choose, run, scan_time
from jplg.inference.results import Smoothed
from jplg.methods.base import Rule
from jplg.models.markers import PerStep
from jplg.models.state_space import StateSpace

Lines = tuple[Affine, Affine]
"""The sensor and the dynamics at each step."""


def smooth(model: Any, data: Data, scheme: GaussianFilter) -> Smoothed:
    problem, batch, blocks = pose(model, data, None, scheme)
    (lines, rejected), status = run(functools.partial(_filter_lines, scheme), problem, batch, blocks)
    kept = Data(data.y if rejected is None else jnp.where(rejected, jnp.nan, data.y), lengths=data.lengths)

    def again(carry: tuple[Lines, Array], _: None) -> tuple[tuple[Lines, Array], None]:
        found = smooth_space(_state_space(model, *carry), kept)
        estimates = (found.mean, jnp.roll(found.mean, -1, -2), found.cov)
        about = (*(Batched(a, a.ndim - len(batch)) for a in estimates), Batched(found.status, 0))
        return run(
            functools.partial(_posterior_lines, scheme.plan.rule), (problem, about), batch, blocks
        ), None

    if scheme.plan.passes > 1:
        (lines, status), _ = lax.scan(again, (lines, status), length=scheme.plan.passes - 1)
    found = smooth_space(_state_space(model, lines, status), kept)
    transition, sensor = problem.series[:2]
    readings = jnp.where(jnp.isnan(kept.y), _wrap(sensor, found.observation_mean), kept.y)
    return dataclasses.replace(
        found, mean=_wrap(transition, found.mean), observation_mean=readings, rejected=rejected
    )


def _wrap(law: Any, points: Array) -> Array:
    return lanes.from_lanes(law.function.range.wrap(lanes.to_lanes(points, 1)), 1)


def _filter_lines(scheme: GaussianFilter, problem: Problem) -> tuple[Any, Int[Array, "..."]]:
    def step(state: Any, t: Array, now: Any) -> tuple[Any, Any]:
        updated, reading = scheme.update(state, now.sensor, now.y, affine=True)
        after, line = scheme.predict_with_line(updated, now.transition)
        lines, status = _own_rows(problem, t, (reading.affine, line), first(after.status, _bad_data(now)))
        return after._replace(status=first(state.status, status)), (lines, reading.rejected)

    state, outputs = scan_time(step, widened(problem), problem.series, len(problem.series.y))
    return outputs, state.status


def _bad_data(now: Series) -> Int[Array, "..."]:
    return flag(jnp.isinf(now.y).any(0), Status.INVALID_DATA)


def _posterior_lines(rule: Rule, inputs: Any) -> tuple[Lines, Int[Array, "..."]]:
    problem, (*estimates, status) = inputs

    def step(status: Array, t: Array, given: Any) -> tuple[Array, Lines]:
        now, (mean, following, cov) = given
        root, valid = semidefinite_root(cov)
        x = Gaussian(mean, root, change(cov))
        sensor, sensing = sensor_line(now.sensor, *approximate(now.sensor, rule, x, True), now.y)
        image, noise = approximate(now.transition, rule, x, True)
        line, moving = linearise(now.transition, image, noise)
        value = image.joint.mean[: len(mean)]
        turns = now.transition.function.range.nearest(value, following) - value
        failure = first(flag(~valid, Status.INDEFINITE), sensing, moving)
        lines, failure = _own_rows(problem, t, (sensor, line._replace(offset=line.offset + turns)), failure)
        return first(status, failure), lines

    status, lines = scan_time(step, status, (problem.series, estimates), len(problem.series.y))
    return lines, status


def _own_rows(problem: Problem, t: Array, lines: Any, status: Array) -> tuple[Lines, Array]:
    """Whatever goes wrong in a ragged item's padding must not reach back into its own rows."""
    if problem.lengths is None:
        return lines, status
    sound = (t < problem.lengths) | (status == 0)
    return choose(sound, lines, jax.tree.map(jnp.zeros_like, lines)), jnp.where(
        t < problem.lengths, status, 0
    )


def _state_space(model: Any, lines: Lines, status: Array) -> StateSpace:
    sensor, transition = lines
    m, n = sensor.slope.shape[-2:]
    lead = [(0, 0)] * (sensor.slope.ndim - 2)
    root, slack = (
        jnp.pad(v, [*lead, (0, n), (0, n)]) + jnp.pad(w, [*lead, (m, 0), (m, 0)])
        for v, w in zip(sensor.noise, transition.noise, strict=True)
    )
    return StateSpace(
        A=PerStep(transition.slope),
        H=PerStep(sensor.slope),
        initial_mean=model.initial_mean,
        initial=factor_frozen(model.initial_cov)[0],
        noise=Factored(root, slack, lower=True),
        state_offset=PerStep(transition.offset),
        observation_offset=PerStep(sensor.offset),
        status=status,
        correlated=False,
        noise_varies=True,
    )
