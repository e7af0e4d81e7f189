"""The extended and sigma-point filters on a CPU. XLA evaluates `f` and `h`, and the kernel does the rest.

The loop is still the scan's. The gradient is a second loop, backwards over what the kernel recorded.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jplg._jax.deferred import Target, deferred
from jplg._jax.tracing import has_effects
from jplg._native.lanes import RECORD, SLOPE, operate
from jplg.core import lanes, native
from jplg.core.gaussian import Gaussian
from jplg.core.lanes import Matrix, Vector
from jplg.inference.batch.running import GRADIENT_MEMORY, Outcome
from jplg.inference.problem import Problem, Series
from jplg.inference.scan import LONGEST_SUM, scan
from jplg.inference.schemes.base import Reading, State
from jplg.inference.schemes.conditional import Conditional, Laws
from jplg.inference.schemes.gaussian import GaussianFilter
from jplg.methods.extended import Extended
from jplg.methods.sigma import Cubature, Unscented, paired
from jplg.methods.traced import jacobian_at, rough_jacobian
from jplg.models.functions import NonAdditive
from jplg.models.nonlinear import Nonlinear


def serves(model: Any, method: Any, leaves: list[Any]) -> bool:
    """Whether the noises are fixed and additive, no state is a rotation, and covariances stay definite."""
    if not isinstance(model, Nonlinear) or type(method) not in (Extended, Cubature, Unscented):
        return False
    if model.dt is not None or model.state_rotations or callable(model.Q) or callable(model.R):
        return False
    if any(isinstance(f, NonAdditive) or hasattr(f, "noise_cov") for f in (model.f, model.h)):
        return False
    reach, excess = (1, 0) if isinstance(method, Extended) else method.spacing(model.dim)
    return reach + excess * model.dim >= 0 and native.offered(leaves)


def path(verb: str, function: Callable[..., Outcome], scheme: GaussianFilter, problem: Problem) -> Outcome:
    """`function(scheme, problem)`, with the kernel's half steps wherever the program can use them."""
    definition = functools.partial(function, scheme)
    halves = problem.series.laws[:2]
    if has_effects(halves) or any(law.varying for law in halves if law is not None):
        return definition(problem)
    fast = jax.jit(functools.partial(function, Halves(scheme.plan, scheme.geometry)))

    def later(target: Target, problem: Problem) -> Outcome:
        served = not target.derivatives or (target.derivatives == ("reverse",) and _fits(problem))
        return fast(problem) if served and native.usable(target) else definition(problem)

    def call(problem: Problem) -> Outcome:
        return deferred(later, jax.eval_shape(fast, problem), problem)

    if verb != "log_likelihood":
        # A root's derivative belongs with the rotation that made it, so the scan then gives the value too.
        call = eqx.filter_custom_jvp(call)  # type: ignore[assignment]
        call.def_jvp(functools.partial(eqx.filter_jvp, definition))  # type: ignore[attr-defined]
    return call(problem)


def _fits(problem: Problem) -> bool:
    """A longer gradient is for the scan, which recomputes in place of storing, and sums in groups."""
    (steps, m, _), n = problem.series.y.shape, len(problem.start.x.mean)
    width = max(leaf.shape[-1] for leaf in jax.tree.leaves(problem))
    return steps <= LONGEST_SUM and steps * width * (n + m) ** 2 <= GRADIENT_MEMORY // 4


class Halves(GaussianFilter):
    """The same filter, for values alone, except that `likelihood` has a gradient."""

    @property
    def options(self) -> int:
        return SLOPE * isinstance(self.plan.rule, Extended)

    def image(self, law: Conditional, mean: Vector, root: Matrix, advances: bool) -> tuple[Vector, Matrix]:
        """The function's value, and its Jacobian or the root that sigma points give."""
        mean = self.geometry.wrap(mean) if advances else mean
        if self.options & SLOPE:
            image, value = jacobian_at(law.function.call, mean, law.inputs)
        else:
            value, image, _ = paired(self.plan.rule, law.function, mean, root, law.inputs)
        return self.geometry.wrap(value) if advances else value, image

    def update(self, state: State, now: Series) -> tuple[State, Reading]:
        return self._sense(state, now, 0)[:2]

    def online_update(self, state: State, now: Series) -> tuple[State, Reading]:
        updated, reading, _ = self._sense(state, now, 0, triangular=True)
        return updated._replace(x=self._wrapped(updated.x)), reading

    def predict(self, state: State, laws: Laws) -> State:
        return self._move(state, laws, 0)[0]

    def likelihood(self, problem: Problem) -> Outcome:
        total = jax.custom_vjp(super().likelihood)

        def forward(given: Any) -> tuple[Outcome, Any]:
            # Which arrays move is kept in the structure, where it stays static.
            moving = jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, given.series)
            problem = jax.custom_derivatives.custom_vjp_primal_tree_values(given)
            return total(problem), (problem, moving)

        total.defvjp(
            forward, lambda kept, by: (self._gradient(kept[0], kept[1], by[0]),), symbolic_zeros=True
        )
        return total(problem)

    def _sense(
        self, state: State, now: Series, options: int, triangular: bool = False
    ) -> tuple[State, Reading, Any]:
        x, law, dtype = state.x, now.laws.sensor, now.y.dtype
        value, image = self.image(law, x.mean, x.root, advances=False)
        (m, k), n, geometry = image.shape[:2], len(x.mean), law.function.range
        spread = lanes.matmul(image, x.root) if self.options & SLOPE else image
        # Given a root in place of a slope, the kernel leaves the state's root triangular.
        image, options = (spread, options) if triangular else (image, self.options | options)
        room = [(n + 2 * n * n + (k + m) * (n + m) + m,)] if options & RECORD else []
        root, status, mean, scale, score, residual, *record = operate(
            "update",
            [*x[:2], value, image, law.noise.root, state.status, geometry.nearest(now.y, value), state.scale],
            [
                ((n, n), dtype),
                ((), jnp.int32),
                *((shape, dtype) for shape in [(n,), (m,), (), (m,), *room]),
            ],
            options=options,
        )
        cov, residual = lanes.outer(spread, spread) + law.noise.cov, jnp.where(now.seen, residual, jnp.nan)
        reading = Reading(score, geometry.wrap(value), cov, geometry.minus(now.y, value), residual)
        return State(Gaussian(mean, root, x.slack), None, scale, status), reading, record

    def _move(self, state: State, laws: Laws, options: int) -> tuple[State, Any]:
        x, law = state.x, laws.transition
        value, image = self.image(law, x.mean, x.root, advances=True)
        n, k = image.shape[:2]
        room = [((n * (1 + n + k),), value.dtype)] if options & RECORD else []
        root, status, *record = operate(
            "predict",
            [*x[:2], value, image, law.noise.root, state.status],
            [((n, n), value.dtype), ((), jnp.int32), *room],
            options=self.options | options,
        )
        mean = jnp.broadcast_to(value, x.mean.shape)
        return state._replace(x=Gaussian(mean, root, x.slack), status=status), record

    def _gradient(self, problem: Problem, moving: Series, weight: Array) -> Problem:
        """The derivatives of the weighted log-likelihoods, by the start and by the arrays in `moving`."""

        def recorded(state: State, now: Series) -> tuple[State, None, Any]:
            updated, _, sensed = self._sense(state, now, RECORD)
            after, moved = self._move(updated, now.laws, RECORD)
            return after, None, (*sensed, *moved)

        start, steps = self.first(problem), len(problem.series.y)
        found = scan(recorded, start, problem.series, problem.lengths)
        ends = jnp.where(found.state.status == 0, problem.lengths, 0)
        donor = jnp.argmax(ends).astype(jnp.uint32)

        def row(tree: PyTree, t: Array) -> PyTree:
            return jax.tree.map(
                lambda a: a[0] if len(a) == 1 else lax.dynamic_index_in_dim(a, t, 0, False), tree
            )

        def step(carry: Any, t: Array) -> tuple[Any, Any]:
            (by, totals), live = carry, t.astype(jnp.int32) < ends

            def healthy(a: Array) -> Array:
                # 0 × NaN from a trajectory that has ended or failed would reach the arrays that all share.
                return a if a.shape[-1] == 1 else jnp.where(live, a, lax.dynamic_index_in_dim(a, donor, -1))

            (sensed, moved), laws = row(found.outputs, t), jax.tree.map(healthy, row(problem.series.laws, t))
            wanted = row(moving, t)
            half = functools.partial(self._adjoint, weight=weight, live=live, healthy=healthy)
            by, by_transition, _ = half(laws.transition, wanted.laws.transition, moved, by, advances=True)
            by, by_sensor, by_value = half(laws.sensor, wanted.laws.sensor, sensed, by, advances=False)
            by_row = Series(Laws(by_transition, by_sensor), None if moving.y is None else -by_value)
            terms = jax.tree.leaves(jax.tree.map(lambda a: jnp.where(live.any(), a, 0), by_row))
            terms = [_summed(a, like) for a, like in zip(terms, arrays, strict=True)]
            totals = [a if a is None else a + b for a, b in zip(totals, terms, strict=True)]
            by = jax.tree.map(lambda a: jnp.where(live, a, 0), by)
            return (by, totals), [b if a is None else None for a, b in zip(totals, terms, strict=True)]

        arrays = jax.tree.leaves(moving)
        carry = (
            jax.tree.map(jnp.zeros_like, start.x),
            [jnp.zeros_like(a[0]) if len(a) == 1 else None for a in arrays],
        )
        (by, totals), series = lax.scan(step, carry, jnp.arange(steps, dtype=jnp.uint32), reverse=True)
        by_series = jax.tree.unflatten(
            jax.tree.structure(moving),
            [b if a is None else a[None] for a, b in zip(totals, series, strict=True)],
        )
        return Problem(by_series, State(jax.tree.map(_summed, by, problem.start.x), None, None, None))  # type: ignore[arg-type]

    def _adjoint(
        self,
        law: Any,
        wanted: Any,
        record: Array,
        by: Gaussian,
        advances: bool,
        weight: Array,
        live: Array,
        healthy: Any,
    ) -> tuple[Gaussian, Any, Vector]:
        """From derivatives by a half step's result, to those by its state, its law and its value."""
        n, dtype = len(by.mean), record.dtype
        mean, root = healthy(record[:n]), healthy(record[n : n + n * n]).reshape(n, n, -1)

        def image(wanted: Any, mean: Vector, root: Matrix) -> tuple[Vector, Matrix]:
            return self.image(eqx.combine(wanted, law), mean, root, advances)

        moving = jax.tree.map(lambda a, b: None if a is None else b, wanted, law, is_leaf=lambda a: a is None)
        (value, given), pull = jax.vjp(image, moving, mean, root)
        # Points cannot feel a variance that grows from zero, so that derivative goes through the Jacobian.
        slope = given if self.options & SLOPE else rough_jacobian(law.function.call, mean, law.inputs)
        shapes = [(n,), (n, n), (n, n), value.shape[:1], given.shape[:2], 2 * value.shape[:1]]
        by_mean, by_root, by_slack, by_value, by_given, by_noise = operate(
            "predict adjoint" if advances else "update adjoint",
            [slope, *by, weight, live, record],
            [(shape, dtype) for shape in shapes],
            options=self.options,
        )
        by_law, through_mean, through_root = pull((by_value, by_given))
        if not self.options & SLOPE:
            by_root, by_slack = operate(
                "cholesky adjoint", [mean, root, by_root + through_root, by_slack], [((n, n), dtype)] * 2
            )
        if wanted.noise.slack is not None:
            by_law = eqx.tree_at(lambda law: law.noise.slack, by_law, by_noise)
        return Gaussian(by_mean + through_mean, by_root, by_slack), by_law, by_value


def _summed(array: Array, like: Array) -> Array:
    """Summed over the lanes, if `like` is shared by them."""
    return array if array.shape[-1] == like.shape[-1] else array.sum(-1, keepdims=True)
