"""The moments of one function of one Gaussian, on arguments that have been read and checked."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jplg.core import lanes
from jplg.core.factored import factor_frozen, semidefinite_root
from jplg.core.gaussian import Gaussian, Noise
from jplg.core.geometry import Geometry
from jplg.core.status import Status, first, flag
from jplg.inference.nonlinear.conditional import (
    Conditional,
    approximate,
    cholesky,
    covariance,
    no_noise,
    noise_at,
)
from jplg.inference.nonlinear.forward import blocks_for
from jplg.inference.nonlinear.prediction import trace_alone
from jplg.inference.nonlinear.problem import flattened
from jplg.inference.nonlinear.running import Batched, batch_of, run, shared
from jplg.inference.results import Transformed
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.methods.traced import Function, at_points
from jplg.models.functions import release


@jax.jit
def moments(function: Any, mean: Array, cov: Array, method: Any) -> Transformed:
    n, rule = mean.shape[-1], None if isinstance(method, Particles) else plan_of(method).rule
    traced = trace_alone("function", release(function), mean, rule)
    spread, valid = factor_frozen(cov)
    x = (Batched(mean, 1), Batched(spread.root, 2), Batched(spread.slack, 2))
    normal = None
    if rule is None:
        draws = jax.vmap(lambda key: jax.random.normal(key, (n, method.count), mean.dtype))(
            method.key.ravel()
        )
        normal = Batched(draws.reshape(*method.key.shape, n, method.count), 2)
    varying = (
        () if traced.noise_cov is None else (flattened(traced.noise_cov, mean[(0,) * (mean.ndim - 1)], None),)
    )
    inputs = (shared((dataclasses.replace(traced, noise_cov=None), varying)), x, normal, Batched(valid, 0))
    batch = batch_of({"mean": x[0], "cov": x[1], "the key": normal})
    blocks = blocks_for(1, n + traced.call.size, method.count if rule is None else rule.points(n))
    found, status = run(functools.partial(_moments, rule), inputs, batch, blocks)
    return Transformed(*found, status=status)


def _moments(rule: Any, inputs: Any) -> tuple[Any, Int[Array, "..."]]:
    parts, (mean, root, slack), normal, valid = inputs
    function, varying = jax.tree.map(lambda a: a[0], parts)
    x, e = (
        Gaussian(lanes.spread(mean, 1, (max(mean.shape[-1], root.shape[-1]),)), root, slack),
        function.call.size,
    )
    law = Conditional(function, None, no_noise(e, root), varying)
    invalid = flag(~valid, Status.INVALID_MODEL)
    if rule is None:
        found, status = _sampled(law, x, normal)
        return found, first(invalid, status)
    image, noise = approximate(law, rule, x, True)
    joint, status = image.joint.cov, first(invalid, jnp.asarray(image.status))
    cov = joint[:e, :e] + covariance(noise)
    if image.deficit is not None:
        cov = cov - image.deficit[:, None] * image.deficit
        status = first(status, flag(~semidefinite_root(cov)[1], Status.INDEFINITE))
    found = (image.joint.mean[:e], cov, joint[e:, :e], image.slope)
    return jax.tree.map(lambda a: jnp.where(valid, a, jnp.nan), found), status


def _sampled(law: Conditional, x: Gaussian, normal: Array) -> tuple[Any, Int[Array, "..."]]:
    function: Function = law.function
    points = x.mean[:, None] + lanes.matmul(cholesky(Noise(x.root, x.slack)), normal)
    values, (noise, status) = at_points(function.call, points, None), noise_at(law, points)
    e, weight = len(values), jnp.asarray(1 / points.shape[1], points.dtype)
    mean, cov = Geometry().moments(lanes.join([values, points], 0), weight)
    status = first(flag(~jnp.isfinite(values).all((0, 1)), Status.NOT_FINITE), status)
    return (mean[:e], cov[:e, :e] + covariance(noise).mean(2), cov[e:, :e], None), status
