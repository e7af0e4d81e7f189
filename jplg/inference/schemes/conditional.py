"""One half of a time step, `function(x, inputs)` and its noise: made Gaussian, or drawn from."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jplg._jax.vanishing import change
from jplg.core import lanes, rounding
from jplg.core.cholesky import absorb
from jplg.core.factored import semidefinite_root
from jplg.core.gaussian import Conditioned, Gaussian, Noise
from jplg.core.lanes import Mask, Matrix, Vector, matmul, outer
from jplg.core.status import Status, first, flag
from jplg.core.triangular import lower_root
from jplg.inference.schemes.base import State, not_finite, observe
from jplg.methods.base import Image, Rule, affine_image, zeros
from jplg.methods.traced import Function, Traced, at_points


class Conditional(eqx.Module):
    """The law of the next state, or of the readings, given the state.

    Attributes:
        function: Takes the state, followed by the noise unless that is additive.
        inputs: Its second argument.
        noise: The part of the noise that does not depend on the state.
        varying: Functions for the parts that do, each giving a flattened covariance.
        log_density: Of the readings, in place of the Gaussian's, for particles.
        moments: With a ready-made density, the readings' mean and flattened covariance for a Gaussian state.
        sampler: With one, a draw of the readings, from the state and standard normals.
        unanchored: If `function` gives a step from an anchor, the function that gives the point.
    """

    function: Function
    inputs: PyTree
    noise: Any
    varying: tuple[Traced, ...] = ()
    log_density: Traced | None = None
    moments: Traced | None = None
    sampler: Traced | None = None
    unanchored: Any = None
    additive: bool = eqx.field(static=True, default=True)

    @property
    def size(self) -> int:
        return self.function.call.size

    def unanchored_at(self, x: Vector) -> Vector:
        """The point that it gives for a point, without noise."""
        return without_noise(dataclasses.replace(self, function=self.unanchored), x[:, None])[:, 0]


class Deviations(NamedTuple):
    """Independent noises, in place of a `Noise`, for the schemes that ask for that."""

    root: Any


class Laws(NamedTuple):
    """A nonlinear model at each step.

    Attributes:
        keys: The data of a random key, for a method that draws.
        guide: A state about which a smoother first linearises.
        settings: The method's own arrays.
    """

    transition: Any
    sensor: Any
    keys: Any = None
    guide: Any = None
    settings: Any = None


def with_input(laws: PyTree, u: Vector) -> PyTree:
    """One step's laws, in lanes, with another input for each `Conditional` among them."""

    def changed(law: Any) -> Any:
        if not isinstance(law, Conditional):
            return law
        old, *others = law.inputs
        return dataclasses.replace(law, inputs=(jnp.broadcast_to(u, old.shape[:-1] + u.shape[-1:]), *others))

    return jax.tree.map(changed, laws, is_leaf=lambda node: isinstance(node, Conditional))


def approximate(law: Conditional, rule: Rule, x: Gaussian, jointly: bool) -> tuple[Image, Noise]:
    """The rule's Gaussian in place of the function's value, and the noise still to be added to that."""
    e, n, noise = law.size, len(x.mean), law.noise
    if law.additive:
        image = rule.image(law.function, x, law.inputs, jointly)
    else:
        image = rule.image(law.function, _followed_by(x, noise), law.inputs, jointly)
        if image.source and image.source.exact:  # Once the function is linearised, its noise is additive.
            by_state, gain = jnp.split(image.source.matrix, [n], 1)
            root = lower_root(lax.stop_gradient(matmul(gain, noise.root)))
            noise = Noise(root, change(lanes.sandwich(gain, noise.cov)))
            image = affine_image(image.joint.mean[:e], by_state, x, jointly)
        else:
            slope = None if image.slope is None else image.slope[:, :n]
            image = image._replace(joint=image.joint.rows(slice(e + n)), slope=slope, source=None)
            noise = no_noise(e, x.root)
    if image.noise_slack is not None:
        noise = noise._replace(slack=noise.slack + image.noise_slack)
    spread = image.source.matrix if image.source and image.source.exact else image.joint.root[:e] ** 2
    status = first(jnp.asarray(image.status, jnp.int32), not_finite(image.joint.mean[:e], spread))
    if law.varying:
        extra = sum(rule.expect(part, x, law.inputs) for part in law.varying)
        noise, failure = _with_more(noise, extra)
        status = first(status, failure)
    return image._replace(status=status), noise


def settle(image: Image, noise: Noise) -> tuple[Image, Noise]:
    """Take any deficit from the image and its noise together."""
    if image.deficit is None:
        return image, noise
    x, room = image.joint, (0, len(image.joint.mean) - len(noise.root))
    cov = x.cov + lanes.pad(noise.cov - outer(image.deficit, image.deficit), room, room)
    root, valid = semidefinite_root(cov)
    status = first(jnp.asarray(image.status, jnp.int32), flag(~valid, Status.INDEFINITE))
    return Image(Gaussian(x.mean, root, change(cov)), image.slope, status=status), no_noise(
        len(noise.root), root
    )


def draw(law: Conditional, x: Matrix, normal: Matrix) -> tuple[Matrix, Int[Array, "..."]]:
    """A draw for each column of `x`, from as many columns of standard normals."""
    if law.sampler is not None:
        value, status = at_points(law.sampler, x, (law.inputs, normal[:, 0])), jnp.int32(Status.OK)
    elif isinstance(law.noise, Deviations):
        value, status = at_points(law.function.call, x, law.inputs), jnp.int32(Status.OK)
        value = law.function.range.plus(value, law.noise.root[:, None] * normal)
    elif law.additive:
        noise, status = noise_at(law, x)
        value = at_points(law.function.call, x, law.inputs)
        value = law.function.range.plus(value, lanes.matvec(cholesky(noise), normal))
    else:
        point = lanes.join([x, matmul(cholesky(law.noise), normal)], 0)
        value, status = at_points(law.function.call, point, law.inputs), jnp.int32(Status.OK)
    return law.function.range.wrap(value), first(status, not_finite(value))


def without_noise(law: Conditional, x: Matrix) -> Matrix:
    """The function at each column of `x`, with its noise at zero."""
    point = x if law.additive else lanes.pad(x, rows=(0, len(law.noise.root)))
    return at_points(law.function.call, point, law.inputs)


def noise_at(law: Conditional, x: Matrix) -> tuple[Noise, Int[Array, "..."]]:
    """The additive noise at each column of `x`. The columns become a first lane axis."""
    noise = Noise(*(part[:, :, None] for part in law.noise))
    if not law.varying:
        return noise, jnp.int32(Status.OK)
    noise, status = _with_more(noise, sum(at_points(part, x, law.inputs) for part in law.varying))
    return noise, status.max(0)


def pick(particles: Matrix, index: Int[Array, "..."]) -> Matrix:
    return jnp.take_along_axis(particles, index[None], 1, mode="clip")


def gaussian_density(law: Conditional, x: Matrix, value: Matrix, seen: Mask) -> tuple[Any, ...]:
    """For each column of `x`: the function, its noise and the log density of `value`. Then any failure."""
    expected = at_points(law.function.call, x, law.inputs)
    noise, status = noise_at(law, x)
    result, singular = against(noise, law.function.range.minus(value, expected), seen)
    status = first(flag(~jnp.isfinite(expected).all((0, 1)), Status.NOT_FINITE), status, singular.max(0))
    return expected, noise, result.log_likelihood, status


def against(noise: Noise, innovation: Vector, seen: Mask) -> tuple[Conditioned, Int[Array, "..."]]:
    """Condition noise on readings of its first rows."""
    size, m = len(noise.root), len(innovation)
    known = Gaussian(
        zeros(size, 1, noise.root)[:, 0], zeros(size, 1, noise.root), zeros(size, size, noise.root)
    )
    state, result, _ = observe(
        State(known, None, known.mean[:m], jnp.int32(Status.OK)), noise, innovation, seen, m
    )
    return result, state.status


def whitened(cov: Matrix, innovation: Vector, seen: Mask) -> Vector:
    """The innovation, whitened by the Cholesky factor of its covariance. NaN where it is not seen."""
    residual = against(Noise(semidefinite_root(cov)[0], change(cov)), innovation, seen)[0].residual
    return jnp.where(seen, residual, jnp.nan)


def cholesky(noise: Noise) -> Matrix:
    """A root with the derivatives of the Cholesky factor, through which draws are differentiated."""
    root, slack = jnp.broadcast_arrays(*noise)
    return absorb(root, slack, None, 2)[0]


def no_noise(size: int, like: Matrix) -> Noise:
    return Noise(zeros(size, size, like), zeros(size, size, like))


def _with_more(noise: Noise, flattened: Any) -> tuple[Noise, Int[Array, "..."]]:
    size = len(noise.root)
    cov = noise.cov + flattened.reshape(size, size, *flattened.shape[1:])
    root, valid = semidefinite_root(cov)
    status = first(
        flag(~jnp.isfinite(cov).all((0, 1)), Status.NOT_FINITE), flag(~valid, Status.INVALID_MODEL)
    )
    return Noise(root, change(lanes.plus_transpose(cov) / 2)), status


def _followed_by(x: Gaussian, noise: Noise) -> Gaussian:
    """The joint distribution of `x` and independent noise."""
    after, before = (0, len(noise.root)), (len(x.mean), 0)
    root, slack = (
        lanes.pad(a, after, (0, b.shape[1])) + lanes.pad(b, before, (a.shape[1], 0))
        for a, b in zip(x[1:], noise, strict=True)
    )
    return Gaussian(lanes.pad(x.mean[:, None], after)[:, 0], root, slack)


def lost_noise(expected: Vector, cov: Matrix, seen: Mask) -> Int[Array, "..."]:
    """A failure where rounding swamps the deviation of readings. `cov` may be a column of variances."""
    if not rounding.is_checked(cov):
        return jnp.int32(Status.OK)
    deviation = jnp.sqrt(cov[:, 0] if cov.shape[1] == 1 else lanes.diagonal(cov))
    lost = seen & (deviation > 0) & rounding.swamps_noise(jnp.abs(expected), deviation)
    return flag(lost.any(0), Status.ROUNDING)


def lost_density(sensor: Conditional, x: Vector, y: Vector) -> Int[Array, "..."]:
    """A failure where rounding makes a log density rough near x, as it does for large counts."""
    if not rounding.is_checked(x):
        return jnp.int32(Status.OK)
    # Over a few roundings of x it should be straight.
    points = x[:, None] * lanes.pattern(1 + rounding.EPS * np.array([[0, -3, 3, -7, 7]]), x[:, None])
    assert sensor.log_density is not None
    values = at_points(*lax.stop_gradient((sensor.log_density, points, (sensor.inputs, y))))
    bends = jnp.abs(values[1::2] + values[2::2] - 2 * values[0]) - 64 * rounding.EPS * jnp.abs(values[0])
    return flag((bends > 2 * rounding.TOLERATED).any(0), Status.ROUNDING)
