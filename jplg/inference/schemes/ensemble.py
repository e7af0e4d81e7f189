"""The ensemble transform Kalman filter, and its local form (Hunt, Kostelich and Szunyogh, 2007).

Arrays are in lanes, with the members on the axis before them.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jplg._jax.lanewise import in_lanes
from jplg._jax.vanishing import change, second_order
from jplg.core import lanes, random
from jplg.core.gaussian import Noise
from jplg.core.geometry import Geometry
from jplg.core.lanes import Mask, Matrix, Scalar, Vector
from jplg.core.status import Status, first, flag
from jplg.inference.batch import Batched, Cost, Outcome, choose, widen
from jplg.inference.problem import Problem, Series, Window
from jplg.inference.scan import scan
from jplg.inference.schemes.base import Halves, Posterior, Reading, Report, Smoothing
from jplg.inference.schemes.conditional import (
    Conditional,
    Deviations,
    Laws,
    against,
    draw,
    lost_noise,
    noise_at,
    whitened,
)
from jplg.inference.schemes.laws import first_draws, laws_of
from jplg.inference.schemes.particles import step_keys
from jplg.inference.weighted_beliefs import EnsembleBelief
from jplg.methods.ensemble import Ensemble
from jplg.methods.traced import at_points

LARGEST_COVARIANCE = 64
"""For more variables than this, results hold a column of variances."""

_LOCAL_BLOCK = 256


class Members(NamedTuple):
    """One state to a column."""

    x: Matrix
    status: Int[Array, "..."]


class EnsembleFilter(Halves):
    """The members follow the dynamics with noise of their own. Readings recombine them, without any."""

    belief_type = EnsembleBelief

    def __init__(self, method: Ensemble, geometry: Geometry) -> None:
        self.method, self.geometry = method, geometry

    def prepare(self, model: Any, window: Window, belief: Any) -> tuple[Any, Any, Int[Array, "..."]]:
        method, (laws, failure) = self.method, laws_of(model, window, diagonal=True)
        if window.senses:
            self._check_sensor(laws.sensor, model.dim - len(self.geometry.rotations))
        if belief is None:
            x, status = first_draws(model, method.key, method.count)
        else:
            x, status = belief.members.mT, belief.status
        # A step may close over no traced array, so the method's own go with the laws.
        local = method.localization and (
            method.localization.neighbours,
            method.localization.weights.astype(x.dtype),
        )
        settings = jax.tree.map(
            lambda a: Batched(a[None], a.ndim + 1), (method.inflation.astype(x.dtype), local)
        )
        start: Any = (Batched(x, 2), Batched(status, 0))
        return laws._replace(keys=step_keys(method.key, window), settings=settings), Members(*start), failure

    def _check_sensor(self, sensor: Conditional, states: int) -> None:
        if not sensor.additive:
            raise ValueError("Ensemble needs noise that is added to h, but h is NonAdditive.")
        if (local := self.method.localization) is None:
            return
        if (found := (len(local.neighbours), local.channels)) != (states, sensor.size):
            raise ValueError(
                f"localization is for (states, channels) = {found}; the model has {(states, sensor.size)}."
            )
        if not isinstance(sensor.noise, Deviations):
            raise ValueError(
                "localization needs independent sensors: a Nonlinear model with R=Diagonal(variances)."
            )

    def belief(
        self, model: Any, state: Members, step: Array, observed: Array, report: Report
    ) -> EnsembleBelief:
        return EnsembleBelief(state.x.mT, step, state.status, self.geometry)

    def cost(self, model: Any, window: Window) -> Cost:
        rows, count = model.dim + (window.channels or 0), self.method.count
        return Cost(window.steps, min(rows, count), max(rows, count))

    def moments(self, state: Members, laws: Laws) -> tuple[Vector, Matrix]:
        mean, root = self.geometry.centred(state.x)
        return mean, _covariance(root, root)

    def predict(self, state: Members, laws: Laws) -> Members:
        def normal(data: Array) -> Array:
            key = jax.random.wrap_key_data(data, impl=jax.random.key_impl(self.method.key))
            return random.normal(key, (len(laws.transition.noise.root), self.method.count), state.x.dtype)

        x, status = draw(laws.transition, state.x, in_lanes(normal, laws.keys))
        return widen(Members(x, first(state.status, status)), state)

    def update(self, state: Members, now: Series) -> tuple[Members, Reading]:
        sensor, seen, (inflation, local) = now.laws.sensor, now.seen, now.laws.settings
        mean, root = self.geometry.centred(state.x)
        expected, sensed, noise, cov, status = self._readings(sensor, state.x, mean)
        innovation = sensor.function.range.minus(now.y, expected)
        white, error, log_scale, singular = _whiten(noise, sensed, jnp.where(seen, innovation, 0), seen)
        if local is None:
            shift, after, fit = in_lanes(analyse, root, white, error)
        else:
            shift, after = in_lanes(_analyse_locally, root, white, error, *local)
            # Inflation makes up for an update's overconfidence, so a state that no reading reaches has none.
            reached = in_lanes(lambda seen, near, taper: (seen[near] & (taper > 0)).any(1), seen, *local)
            inflation = jnp.where(reached, inflation, 1)[:, None]
            # So few members cannot give the readings a joint density, so each is scored alone.
            excess = (white**2).sum(1)
            fit = -(jnp.log1p(excess) + error**2 / (1 + excess)).sum(0) / 2
        steps = shift[:, None] + after * (inflation * math.sqrt(self.method.count - 1))
        x = choose(seen.any(0), self.geometry.wrap(self.geometry.plus(mean[:, None], steps)), state.x)
        finite = jnp.isfinite(x.sum((0, 1)) + fit)
        status = first(
            state.status, status, singular, flag(~finite, Status.NOT_FINITE), lost_noise(expected, cov, seen)
        )
        if local is None and cov.shape[1] == len(cov):
            residual = whitened(cov, innovation, seen)
        else:
            residual = innovation * lax.rsqrt(cov[:, 0] if cov.shape[1] == 1 else lanes.diagonal(cov))
        return Members(x, status), Reading(log_scale + fit, expected, cov, innovation, residual)

    def _readings(self, sensor: Conditional, x: Matrix, mean: Vector) -> tuple[Any, ...]:
        """Their mean, the root of its covariance, their noise, their whole covariance and any failure."""
        expected, sensed = sensor.function.range.centred(at_points(sensor.function.call, x, sensor.inputs))
        noise, status, cov = sensor.noise, jnp.int32(Status.OK), _covariance(sensed, sensed)
        if isinstance(noise, Deviations):
            own = noise.root[:, None] ** 2
            own = own if cov.shape[1] == 1 else own * lanes.eye(len(cov), cov)
        else:
            noise, status = noise_at(sensor, mean[:, None])
            noise = Noise(*(part[:, :, 0] for part in noise))
            own = lanes.diagonal(noise.cov)[:, None] if cov.shape[1] == 1 else noise.cov
        return expected, sensed, noise, cov + own, status

    def smooth(self, problem: Problem) -> Outcome:
        """The Rauch-Tung-Striebel smoother, by regressing the members on where they went next."""
        if self.method.localization is not None:
            raise ValueError("An Ensemble with a localization can filter and forecast, but not smooth.")

        def forward(state: Members, now: Series) -> tuple[Members, Scalar, tuple[Matrix, Matrix]]:
            updated, reading = self.update(state, now)
            return self.predict(updated, now.laws), reading.log_likelihood, (state.x, updated.x)

        def back(later: Members, given: Any) -> tuple[Members, None, Posterior]:
            (now, (predicted, updated)), geometry = given, self.geometry
            ahead, smoothed = later.x
            roots = (geometry.centred(x)[1] for x in (updated, ahead))
            x = geometry.plus(updated, in_lanes(_regressed, *roots, geometry.minus(smoothed, ahead)))
            mean, root = geometry.centred(x)
            expected, _, _, cov, _ = self._readings(now.laws.sensor, x, mean)
            lag = _covariance(geometry.centred(smoothed)[1], root)
            return (
                later._replace(x=(predicted, x)),  # type: ignore[arg-type]
                None,
                Posterior(mean, _covariance(root, root), lag, expected, cov),
            )

        filtered = scan(forward, self.first(problem), problem.series, problem.lengths)
        last = filtered.state._replace(x=(filtered.state.x, filtered.state.x))
        posterior = scan(back, last, (problem.series, filtered.outputs), reverse=True).outputs
        return Smoothing(posterior, filtered.log_likelihood), last.status


def _covariance(a: Matrix, b: Matrix) -> Matrix:
    return in_lanes(jnp.inner, a, b) if len(a) <= LARGEST_COVARIANCE else (a * b).sum(1, keepdims=True)


def _whiten(
    noise: Any, sensed: Matrix, innovation: Vector, seen: Mask
) -> tuple[Matrix, Vector, Scalar, Array]:
    """In units of the noise, with zeros for missing readings. Then its log normaliser, and any failure."""
    if isinstance(noise, Deviations):
        deviation = jnp.where(seen, noise.root, 1)
        log_scale = -jnp.where(seen, jnp.log(math.sqrt(2 * math.pi) * deviation), 0).sum(0)
        white = jnp.where(seen[:, None], sensed, 0) / deviation[:, None]
        return white, innovation / deviation, log_scale, flag((deviation == 0).any(0), Status.SINGULAR)
    found, status = against(noise, innovation, seen)
    white = lanes.matmul(found.whitener, jnp.where(seen[:, None], sensed, 0))
    return white, found.residual, found.log_scale, status


def _analyse_locally(
    root: Array, white: Array, error: Array, neighbours: Array, weights: Array
) -> tuple[Array, Array]:
    @jax.checkpoint
    def one(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        row, near, taper = given
        shift, after, _ = analyse(row[None], white[near] * taper[:, None], error[near] * taper)
        return shift[0], after[0]

    # Whole blocks only: a remainder would be a second call to LAPACK, and two at once can deadlock.
    size = -(-len(root) // -(-len(root) // _LOCAL_BLOCK))
    given = [jnp.pad(a, ((0, -len(root) % size), (0, 0))) for a in (root, neighbours, jnp.sqrt(weights))]
    shift, after = lax.map(one, tuple(given), batch_size=size)
    return shift[: len(root)], after[: len(root)]


def _regressed(root: Array, ahead: Array, corrections: Array) -> Array:
    """What corrections to the next states imply for these, by least squares over the members."""
    deviation = lax.stop_gradient(jnp.linalg.norm(ahead, axis=1, keepdims=True))
    scale = jnp.where(deviation > 0, 1 / deviation, 0)
    inverse = jnp.linalg.pinv(ahead * scale, rtol=float(jnp.finfo(root.dtype).eps) ** 0.5)
    return jnp.linalg.multi_dot([root, inverse, corrections * scale])


def analyse(
    spread: Float[Array, "n N"], sensed: Float[Array, "m N"], innovation: Float[Array, " m"]
) -> tuple[Float[Array, " n"], Float[Array, "n N"], Float[Array, ""]]:
    """Condition on readings with unit noise. It works among members or readings, whichever are fewer.

    Args:
        spread: A root of the states' covariance...
        sensed: ...and what its columns do to the readings.
        innovation: The readings less their mean.

    Returns:
        The change of the mean, the new root, and the log density without its constant.
    """
    few = len(sensed) < sensed.shape[1]
    axes, values, moved = _square_root(sensed @ sensed.T if few else sensed.T @ sensed)
    inverse = _inverse(values, moved)
    if few:
        turned = axes.T @ sensed
        weights = innovation @ axes @ inverse @ inverse @ turned
        after = spread - spread @ turned.T @ inverse @ _inverse(values + 1, moved) @ turned
    else:
        weights = axes @ (innovation @ sensed @ axes @ inverse @ inverse)
        after = spread @ (axes @ inverse @ axes.T)
    relative = moved / values
    log_det = jnp.log(values).sum() + jnp.trace(relative) - (relative * relative.T).sum() / 2
    misfit = ((innovation - sensed @ weights) ** 2).sum() + weights @ weights
    return spread @ weights, after, -misfit / 2 - log_det


def _square_root(gram: Float[Array, "k k"]) -> tuple[Array, Array, Array]:
    """√(I + gram) as `axes @ (diag(values) + moved) @ axes.T`, with a zero `moved` that has two derivatives.

    Eigenvectors have no derivatives where eigenvalues repeat, as they do here, so they are held constant.
    """
    squares, axes = jnp.linalg.eigh(lax.stop_gradient(gram))
    values = jnp.sqrt(1 + jnp.maximum(squares, 0))
    sums = values[:, None] + values
    linear = change(axes.T @ gram @ axes) / sums
    return axes, values, linear - second_order(linear, linear) / sums


def _inverse(values: Array, moved: Array) -> Array:
    """Of `diag(values) + moved`."""
    scaled = moved / values[:, None]
    return (jnp.eye(len(values), dtype=values.dtype) - scaled + second_order(scaled, scaled.T)) / values
