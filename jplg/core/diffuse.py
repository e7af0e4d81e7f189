"""Readings of variables that have infinite variance in some directions.

A state is `mean + root z + directions d`, where z is standard normal and d has a flat prior. A reading that
sees d is solved for one coordinate of it, and is not scored. That is ill-conditioned if the reading sees d
only weakly, as the first readings of slow cycles do. So from the first weak reading on, d stays in the state,
and `jplg.core.diffuse` gathers what the readings say of it.

What readings say of the diffuse coordinates d, once one of them has been weak: de Jong's augmented filter.

The filter runs as if d were zero. For another d its whitened residuals would be less by `design @ d`, so d is
the solution of a least-squares problem, whose rows plane rotations add to one triangular factor. The
log-likelihood is then that under the flat prior, with every reading counted.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jplg._jax.compiling import stored
from jplg._jax.deferred import from_float32
from jplg._jax.tracing import varying_alike
from jplg._jax.vanishing import change, first_order, first_order_vector, with_derivatives
from jplg.core import lanes
from jplg.core.backend import unless_idle
from jplg.core.factored import ORDER
from jplg.core.gaussian import Gaussian, Noise, transform, with_noise
from jplg.core.lanes import Mask, Matrix, Scalar, Vector, matmul, matvec, outer, sandwich, transpose
from jplg.core.triangular import invert_lower

_FRESH = 4
"""How many roundings of its terms a sum may keep and still be zero, if they have gathered no error."""

_WEAK = 1e-3
"""A reading that sees a direction by less than this share of its terms sees it weakly."""

_WEAK_HARMONICS = 0.9
"""The same for a long season, whose pivots shrink one after another, so that their errors compound."""


class Eliminated(NamedTuple):
    """An ordinary conditioning problem, and what elimination did to pose it.

    Attributes:
        seen: The readings that were not spent.
        directions: Those that are left, for every row.
        mixing: The multiples of each reading that every row now holds.
        volume: The logarithm of the pivots.
    """

    joint: Gaussian
    noise: Noise
    innovation: Vector
    seen: Mask
    directions: Matrix
    mixing: Matrix
    volume: Scalar


def carry(matrix: Matrix, directions: Matrix) -> Matrix:
    """The diffuse directions of `matrix @ x`."""
    return without_rounding(matmul(matrix, directions), matmul(jnp.abs(matrix), jnp.abs(directions)))


def tolerances(diagonal: Vector) -> Matrix:
    """For each state, the shares of its term in a reading under which a loading is zero, and is weak.

    They go by the `diagonal` of A. The direction of a level or a coefficient, which has a one there, gathers
    no rounding. So a small change in a regressor is real, however large its offset. A season of 20 steps or
    more has the cosines of an angle and of its double.
    """
    zero = jnp.where(diagonal == 1, _FRESH, _gathered(diagonal)) * _eps(diagonal)
    doubled = (abs(2 * diagonal[:, None] ** 2 - 1 - diagonal[None]) < 1e-6).any(1)
    has_season = (doubled & (diagonal > 0.95) & (diagonal < 1)).any(0)[None]
    weak = jnp.where(has_season & (diagonal != 0) & (diagonal < 1), _WEAK_HARMONICS, _WEAK)
    return jnp.stack([zero, weak], 1).astype(diagonal.dtype)


def load(H: Matrix, directions: Matrix, tolerances: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The diffuse directions of the readings `H @ x`, and the sizes under which each is zero or weak."""
    loadings = matmul(H, directions)
    H, sizes = lax.stop_gradient((jnp.abs(H), jnp.abs(directions)))
    zero, weak = (matmul(H, tolerances[:, k : k + 1] * sizes) for k in (0, 1))
    return jnp.where(jnp.abs(loadings) <= zero, change(loadings), loadings), zero, weak


def any_is_weak(loadings: Matrix, bounds: Matrix, seen: Mask) -> Bool[Array, "..."]:
    """Whether eliminating a step's readings in turn would meet a weak one."""

    def step(
        state: tuple[Matrix, Matrix], inputs: tuple[Array, Array]
    ) -> tuple[tuple[Matrix, Matrix], Array]:
        (rest, bounds), (j, present) = state, inputs
        after, gain, pivot, chosen = _substituted(rest, j, present)
        weak = (pivot != 0) & (jnp.abs(pivot) < (bounds[j] * chosen).sum(0))
        return (after, bounds + jnp.abs(gain)[:, None] * bounds[j]), weak

    shape = jnp.broadcast_shapes(loadings.shape[2:], seen.shape[1:])
    start = tuple(lanes.spread(a, 2, shape) for a in lax.stop_gradient((loadings, bounds)))
    return lax.scan(step, varying_alike(start, seen), (jnp.arange(len(seen)), seen))[1].any(0)  # type: ignore[arg-type]


def eliminate(
    joint: Gaussian,
    noise: Noise,
    innovation: Vector,
    seen: Mask,
    directions: Matrix,
    where: Bool[Array, "..."],
) -> Eliminated:
    """In some lanes, spend each reading that sees a diffuse direction on fixing that direction.

    Such a reading tells nothing of the finite noise. It is solved for one diffuse coordinate, which is
    then substituted in the other rows: Gaussian elimination, so the rank falls by exactly one.
    """
    m, identity = len(innovation), lanes.eye(len(joint.mean), directions)
    directions, mixing, pivots = substitute(directions, seen & where)
    shift = matvec((identity - mixing)[:, :m], jnp.where(seen, innovation, 0))
    # After the substitution the noise's root is no longer triangular, so it is counted with the state's.
    mixed = transform(mixing, with_noise(joint, noise))
    return Eliminated(
        mixed._replace(mean=joint.mean + shift),
        Noise(jnp.zeros_like(noise.root), jnp.zeros_like(noise.slack)),
        innovation - shift[:m],
        seen & (pivots == 0),
        directions,
        mixing[:, :m],
        jnp.log(jnp.where(pivots == 0, 1, jnp.abs(pivots))).sum(0),
    )


def substitute(directions: Matrix, known: Mask) -> tuple[Matrix, Matrix, Vector]:
    """Solve the known rows in turn: the directions left, what each row then holds of each, and the pivots."""

    def step(
        state: tuple[Matrix, Matrix], inputs: tuple[Array, Array]
    ) -> tuple[tuple[Matrix, Matrix], Array]:
        (directions, mixing), (j, present) = state, inputs
        directions, gain, pivot, _ = _substituted(directions, j, present)
        return (directions, mixing - gain[:, None] * mixing[j]), pivot

    shape = jnp.broadcast_shapes(directions.shape[2:], known.shape[1:])
    start: Any = tuple(
        lanes.spread(a, 2, shape) for a in (directions, lanes.eye(len(directions), directions))
    )
    (directions, mixing), pivots = lax.scan(
        step, varying_alike(start, known), (jnp.arange(len(known)), known)
    )
    return directions, mixing, pivots


def union(directions: Matrix, others: Matrix) -> Matrix:
    """As many columns as `directions` has, which must be enough, that span both."""

    def step(rest: Matrix, _: None) -> tuple[Matrix, Vector]:
        row = (rest * _pivot_of(jnp.abs(rest).max(1))[:, None]).sum(0, keepdims=True)
        rest, column = _substituted(lanes.join([row, rest], 0), jnp.int32(0), jnp.array(True))[:2]
        return rest[1:], column[1:]

    return transpose(lax.scan(step, lanes.join([directions, others], 1), length=directions.shape[1])[1])


def _substituted(directions: Matrix, j: Array, present: Array) -> tuple[Matrix, Vector, Scalar, Vector]:
    """The directions once row j is solved for; each row's multiple of it; the pivot, or 0; and its column."""
    row = directions[j]
    chosen = _pivot_of(row)
    pivot = jnp.where(present, (row * chosen).sum(0), 0)
    column, divisor = jnp.where(pivot != 0, matvec(directions, chosen), 0), jnp.where(pivot != 0, pivot, 1)
    return less(directions, column[:, None] * (row / divisor)), column / divisor, pivot, chosen


class Rebased(NamedTuple):
    """The same distribution, in other coordinates d.

    Attributes:
        absorbed: How much of each state's error has been taken out of each row.
        volume: The logarithm of the pivots.
    """

    x: Gaussian
    directions: Matrix
    absorbed: Matrix
    volume: Scalar


def rebase(x: Gaussian, directions: Matrix, states: slice, where: Bool[Array, "..."]) -> Rebased:
    """In some lanes, put the directions in echelon form in the rows `states`, and take them out of x.

    Without this, the directions would grow alike through a run of gaps, and the finite variance along them
    would swamp the first readings. So would its derivatives.
    """
    root = x.root
    (rows, count), shape = directions.shape[:2], jnp.broadcast_shapes(directions.shape[2:], where.shape)
    eligible = np.zeros((rows, *[1] * len(shape)), root.dtype)
    eligible[states] = 1

    def step(where: Array, both: Matrix, k: Array) -> tuple[Matrix, tuple[Vector, Scalar]]:
        column, own = both[:, k], (jnp.arange(count) == k).reshape(count, *[1] * len(shape))
        chosen = _pivot_of(column[:rows] * eligible) * eligible
        row = (both[:rows] * chosen[:, None]).sum(0)
        active = where & (row[k] != 0)
        pivot = jnp.where(active, row[k], 1)
        others = less(both, (column / pivot)[:, None] * jnp.where(active, row, 0))
        return jnp.where(own, (column / pivot)[:, None], others), (jnp.where(active, chosen, 0), pivot)

    def reduced(both: Matrix, where: Array) -> tuple[Matrix, tuple[Matrix, Vector]]:
        return lax.scan(functools.partial(step, where), both, jnp.arange(count))

    def unchanged(both: Matrix, _: Array) -> tuple[Matrix, tuple[Matrix, Vector]]:
        return both, (jnp.zeros_like(lanes.transpose(both[:rows])), jnp.ones_like(both[0]))

    # The rows of the identity record the change of basis.
    both = lanes.spread(lanes.join([lax.stop_gradient(directions), lanes.eye(count, root)], 0), 2, shape)
    needed = (where & (directions[states] != 0).any((0, 1))).any()
    both, (selection, pivots) = unless_idle(needed, reduced, unchanged, both, where)
    directions = with_derivatives(both[:rows], matmul(directions, both[rows:]))
    excess = change(matmul(selection, directions))  # The pivots' rows must stay those of the identity.
    directions += transpose(first_order(_inverse_slack(transpose(excess)), transpose(directions)))

    def rest(errors: Matrix) -> Matrix:
        return errors - matmul(directions, matmul(selection, errors))

    x = Gaussian(x.mean, rest(root), change(rest(transpose(rest(x.slack)))))
    volume = jnp.log(jnp.abs(pivots)).sum(0) + _log_determinant(excess)
    return Rebased(x, directions, matmul(directions, selection[:, states]), volume)


def _series(excess: Matrix, coefficients: list[float]) -> Matrix:
    """The sum of `coefficients[k] excess^(k + 1)`, for a matrix that vanishes."""
    total, identity = jnp.zeros_like(excess), lanes.eye(len(excess), excess)
    for coefficient in reversed(coefficients):
        total = first_order(excess, coefficient * identity + total)
    return total


def _inverse_slack(excess: Matrix) -> Matrix:
    """The inverse of the identity plus `excess`, less the identity."""
    return _series(excess, [(-1) ** (k + 1) for k in range(ORDER)])


def _log_determinant(excess: Matrix) -> Scalar:
    """That of the identity plus `excess`."""
    return lanes.diagonal(_series(excess, [(-1) ** k / (k + 1) for k in range(ORDER)])).sum(0)


def _pivot_of(vector: Vector) -> Vector:
    """One at the pivot, and zero elsewhere: the largest entry, unless some are whole numbers.

    The smallest of those keeps a long dummy season exact, whose sums would otherwise gather rounding.
    """
    places = jnp.arange(len(vector)).reshape(-1, *[1] * (vector.ndim - 1))
    size = jnp.abs(vector)
    whole = (size > 0) & (size < 1e6) & (size == jnp.round(size))
    place = jnp.where(whole.any(0), jnp.argmin(jnp.where(whole, size, jnp.inf), 0), jnp.argmax(size, 0))
    return (places == place).astype(vector.dtype)


def less(directions: Matrix, explained: Matrix) -> Matrix:
    return without_rounding(directions - explained, jnp.abs(directions) + jnp.abs(explained))


def without_rounding(result: Array, terms: Array) -> Array:
    """Make exactly zero the sums that cancelled to within rounding of the size of their terms."""
    cancelled = jnp.abs(result) <= _gathered(result) * _eps(result) * terms
    return jnp.where(cancelled, change(result), result)


def _gathered(like: Array) -> int:
    """As `_FRESH`, for terms that have been through many steps."""
    return 8192 if _eps(like) < 1e-10 else 128


def _eps(like: Array) -> float:
    """The rounding that the model came with."""
    return float(jnp.finfo(np.float32 if from_float32.value else like.dtype).eps)


class Information(NamedTuple):
    """The normal equations `(root rootᵀ + slack) d = root sums + sums_slack`. Zero until a reading is weak.

    Attributes:
        root: Lower triangular and constant, as `sums` is. The slacks have their derivatives.
        volume: The logarithm of the pivots of the eliminations so far.
    """

    root: Any
    slack: Any
    sums: Any
    sums_slack: Any
    volume: Any

    @property
    def is_weak(self) -> Bool[Array, "..."]:
        return self.opened.any(0)

    @property
    def opened(self) -> Mask:
        """The coordinates that some reading has seen."""
        return lanes.diagonal(self.root) != 0


CORES = Information(2, 2, 1, 1, 0)
"""How many axes of its own each array has."""


def blank(count: int, dtype: Any) -> Information:
    return Information._make(jnp.zeros((count,) * core, dtype) for core in CORES)


def with_coordinates(x: Gaussian, noise: Noise, directions: Matrix) -> tuple[Gaussian, Noise, Matrix]:
    """With d itself in further rows, so that it can be followed through a change of coordinates."""
    room = (0, directions.shape[1])
    x = Gaussian(
        lanes.pad(x.mean[:, None], room)[:, 0], lanes.pad(x.root, room), lanes.pad(x.slack, room, room)
    )
    noise = Noise(lanes.pad(noise.root, room), lanes.pad(noise.slack, room, room))
    return x, noise, lanes.join([directions, lanes.eye(room[1], directions)], 0)


def use_information(posed: Eliminated, known: Information) -> tuple[Eliminated, Information, Scalar]:
    """Use what earlier readings said of the d that has been eliminated, and drop the rows that followed it.

    A reading that does not see a direction would see it under a slightly different model. So it leaves
    information that is zero in value, which this applies to second order. The last result is what that adds
    to the log density.
    """
    (mean, root, slack), rows = posed.joint, len(posed.joint.mean) - len(known.sums)
    cross, onward = outer(root[rows:], root) + slack[rows:], posed.directions[rows:]
    score = known.sums_slack - first_order_vector(known.slack, mean[rows:])
    shift, informed = first_order(score[None], cross)[0], first_order(known.slack, cross)
    squares = first_order(
        lanes.join_vectors([known.sums_slack + score, score])[None],
        lanes.join_vectors([mean[rows:], shift[rows:]])[:, None],
    )[0, 0]
    log_scale = (squares - lanes.diagonal(informed[:, rows:]).sum(0)) / 2
    joint = Gaussian(mean + shift, root, slack - first_order(transpose(informed), cross))
    posed = posed._replace(
        joint=joint.rows(slice(rows)),
        noise=Noise(posed.noise.root[:rows], posed.noise.slack[:rows, :rows]),
        innovation=posed.innovation - shift[: len(posed.seen)],
        directions=(posed.directions - first_order(transpose(informed), onward))[:rows],
        mixing=posed.mixing[:rows],
    )
    known = known._replace(
        slack=change(sandwich(transpose(onward), known.slack)), sums_slack=first_order(score[None], onward)[0]
    )
    return posed, known, log_scale


def inform(
    known: Information, design: Matrix, residual: Vector, zero: Matrix
) -> tuple[Information, Vector, Mask, Scalar]:
    """Add a step's readings. The entries of `design` have rounding errors up to `zero`.

    Returns:
        The information; the part of the residuals that the estimate of d does not explain; which readings are
        the first to see some direction, and so have no residual; and what the uncertainty of d adds to the
        log density at zero residual. Of these only the information has derivatives: see `log_evidence`.
    """

    def unchanged(root: Matrix, sums: Vector, design: Matrix, residual: Vector, _: Matrix) -> tuple[Any, ...]:
        return (root, sums), (residual, jnp.zeros_like(design[:, 0], bool), jnp.zeros_like(design[:, 0]))

    def rotated(
        root: Matrix, sums: Vector, design: Matrix, residual: Vector, zero: Matrix
    ) -> tuple[Any, ...]:
        return lax.scan(_with_row, (root, sums), (design, residual, zero))

    design, zero = (lanes.spread(a, 2, known.root.shape[2:]) for a in (design, zero))
    residual = lanes.spread(residual, 1, known.sums.shape[1:])
    given = lax.stop_gradient((known.root, known.sums, design, residual, zero))
    (root, sums), (left, opens, widening) = unless_idle((given[2] != 0).any(), rotated, unchanged, *given)
    slack = known.slack + change(outer(transpose(design), transpose(design)))
    sums_slack = known.sums_slack + change(matvec(transpose(design), residual))
    return Information(root, slack, sums, sums_slack, known.volume), left, opens, -widening.sum(0)


def _with_row(known: tuple[Matrix, Vector], given: tuple[Vector, Scalar, Vector]) -> tuple[Any, Any]:
    (root, sums), (row, residual, zero) = known, given
    sizes = jnp.abs(root).max(1)  # Rotations mix the entries of a row, and so their rounding.

    def rotate(rest: tuple[Vector, Vector, Scalar], inputs: tuple[Array, Vector, Scalar]) -> tuple[Any, Any]:
        (row, terms, residual), (k, column, total) = rest, inputs
        pivot, empty = column[k], column[k] == 0
        is_rounding = (without_rounding(row[k], terms[k]) == 0) | (jnp.abs(row[k]) <= zero[k])
        entry = jnp.where(empty & is_rounding, 0, row[k])
        turns, length = entry != 0, jnp.hypot(pivot, entry)
        cosine, sine = jnp.where(turns, pivot / length, 1), jnp.where(turns, entry / length, 0)
        # Integrating over a direction that is new takes the place of one reading's density.
        widening = jnp.log(jnp.where(turns, length / jnp.where(empty, math.sqrt(2 * math.pi), pivot), 1))
        after = (cosine * row - sine * column).at[k].set(0), terms + jnp.abs(sine) * sizes
        found = cosine * column + sine * row, cosine * total + sine * residual, turns & empty, widening
        return (*after, cosine * residual - sine * total), found

    inputs = (jnp.arange(len(row)), transpose(root), sums)
    (*_, left), (columns, sums, opens, widening) = lax.scan(rotate, (row, jnp.abs(row), residual), inputs)
    return (transpose(columns), sums), (left, opens.any(0), widening.sum(0))


class _Whitened(NamedTuple):
    """In the coordinates `rootᵀ d`, the normal matrix is the identity plus `excess`, which vanishes."""

    whitener: Matrix
    excess: Matrix
    sums: Vector


def _whitened(known: Information, active: Mask) -> _Whitened:
    whitener = invert_lower(known.root, active)
    # The sums of a trajectory that has failed must not reach the derivatives of what the batch shares.
    sums = jnp.where(active & jnp.isfinite(known.sums), known.sums, 0)
    return _Whitened(
        whitener, change(sandwich(whitener, known.slack)), sums + matvec(whitener, known.sums_slack)
    )


def log_evidence(known: Information, smallest_pivot: float = 0.0) -> Scalar:
    """Zero, with the derivatives that integrating over d adds to those of the log-likelihood at d = 0.

    Pivots under `smallest_pivot` of their row's norm are left out.
    """
    found = _whitened(known, lanes.diagonal(known.root) ** 2 > smallest_pivot**2 * (known.root**2).sum(1))
    squares = (found.sums * (found.sums + matvec(_inverse_slack(found.excess), found.sums))).sum(0)
    return change(squares - _log_determinant(found.excess)) / 2


def step_evidence(before: Information, after: Information) -> Scalar:
    """One step's share of that, without what is still so ill-determined that the shares would cancel."""
    smallest_pivot = float(jnp.finfo(after.root.dtype).eps) ** (1 / 3)
    return log_evidence(after, smallest_pivot) - log_evidence(before, smallest_pivot)


def estimate(known: Information) -> Gaussian:
    """The distribution of d, with zeros for the coordinates that no reading has seen."""
    found = _whitened(known, known.opened)
    root, slack = transpose(found.whitener), _inverse_slack(found.excess)
    return Gaussian(matvec(root, found.sums + matvec(slack, found.sums)), root, change(sandwich(root, slack)))


def with_estimate(x: Gaussian, directions: Matrix, known: Information) -> tuple[Gaussian, Matrix]:
    """`x + directions d`, and the directions that no reading has seen."""
    d = estimate(known)
    added = stored(matmul(directions, d.root))
    terms = jnp.abs(directions) + jnp.abs(added).sum(1)[:, None] * jnp.abs(known.root).max(1)[None]
    rest = jnp.where(known.opened[None], 0, without_rounding(directions - outer(added, known.root), terms))
    slack = x.slack + change(sandwich(directions, d.slack))
    return Gaussian(x.mean + matvec(directions, d.mean), lanes.join([x.root, added], 1), slack), stored(rest)
