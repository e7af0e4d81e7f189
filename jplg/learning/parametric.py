"""Maximum likelihood for any function from parameters to a model."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jplg.core.checks import ArrayInput, as_float, concrete, full_precision
from jplg.core.optimize import check_options
from jplg.learning.ascent import Chart, Family, Problem, ascend
from jplg.learning.constraints import Bounded, Constraint
from jplg.learning.pooling import Pool, pool_data
from jplg.learning.result import Refined

MAX_PROBED = 64  # With more parameters than this, each array shares one scale.
PROBES = 12  # Attempts to find a parameter's scale.
FELT = 0.01  # The second difference sought, in nats per reading: well above float32's rounding.


@full_precision
def maximize_likelihood(
    build: Callable[[Any], Any],
    params: PyTree,
    y: ArrayInput,
    u: ArrayInput | None = None,
    *,
    method: Any = None,
    penalty: Callable[[Any], Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
    tolerance: float = 1e-7,
    batch_size: int | None = None,
    progress: bool = True,
) -> Refined:
    """Fit the parameters of `build(params)`, a model of your own. Units do not matter.

    The result's `params` are the fitted values, and its `model` is built from them. The other arguments are
    those of `refine`, except that `penalty` receives the parameters.

    Args:
        build: A function from parameters to an `LDS`, a `PLG` or a `Nonlinear` model, which JAX can
            differentiate. It receives plain arrays. Close over whatever should stay fixed.
        params: Starting values in any pytree. Wrap one in `Positive`, `Bounded` or `PositiveDefinite` to
            constrain it.
        y: Readings, `(..., T, m)` or a ragged list, with NaN for gaps.
        u: Inputs, likewise.

    Example:
        >>> import jplg
        >>> def level(p):
        ...     return jplg.LDS(A=1, H=1, Q=p["Q"], R=p["R"], initial_mean=0, initial_cov=jplg.Diffuse())
        >>> start = {"Q": jplg.Positive(1.0), "R": jplg.Positive(1.0)}
        >>> result = jplg.maximize_likelihood(level, start, jplg.datasets.nile().y)
        >>> print(f"{result.params['R']:.3g}")
        1.51e+04
    """
    check_options(optimizer, max_steps, tolerance)
    if not callable(build):
        raise TypeError(f"build must be a function from parameters to a model; got {type(build).__name__}.")
    family = Parametric(build, jax.tree.map(_read, params, is_leaf=_is_parameter))
    start = ravel_pytree(family.unconstrained())[0]
    if start.size == 0:
        raise ValueError(f"params must hold at least one number; got {params!r}.")
    model = family.model(start)
    if not (isinstance(model, eqx.Module) and hasattr(model, "dim")):
        raise TypeError(f"build must return an LDS, a PLG or a Nonlinear model; got {type(model).__name__}.")

    _, pool, _ = pool_data(model, y, u, method, batch_size, reduce=None in (optimizer, batch_size))
    problem = Problem(family, pool, penalty, np.float32(0))
    summit = ascend(problem, start, optimizer, int(max_steps), tolerance, progress, "fit")
    return Refined(
        *summit._replace(point=family.model(summit.point)),
        readings=pool.readings,
        parameter_count=start.size,
        params=family.subject(summit.point),
        _build=functools.partial(build),  # Hides any arrays inside it from the static field.
        _constraints=family.start,
    )


class Parametric(Family):
    """A point is the vector of all unconstrained numbers."""

    build: Callable[[Any], Any]
    start: PyTree

    def unconstrained(self) -> PyTree:
        return jax.tree.map(_unconstrain, self.start, is_leaf=_is_parameter)

    def subject(self, point: PyTree) -> PyTree:
        free = ravel_pytree(self.unconstrained())[1](point)
        return jax.tree.map(_constrain, self.start, free, is_leaf=_is_parameter)

    def model(self, point: PyTree) -> Any:
        return self.build(self.subject(point))

    def survey(self, point: PyTree, pool: Pool) -> tuple[Chart, Array]:
        """Find each parameter's scale by trial, since its size says little: it may well start at zero."""
        leaves = jax.tree.leaves(self.start, is_leaf=_is_parameter)
        sizes = [array.size for array in jax.tree.leaves(self.unconstrained())]
        group = np.arange(point.size) if point.size <= MAX_PROBED else np.repeat(range(len(sizes)), sizes)
        periodic = jnp.concatenate([_periodic(leaf, size) for leaf, size in zip(leaves, sizes, strict=True)])
        score = jax.jit(lambda point: pool.log_likelihood(self.model(point)))
        centre = score(point)
        unit = jnp.maximum(
            pool.readings, jnp.abs(centre) / 30
        )  # A very poor start has large rounding errors.

        def scale(index: Array) -> Array:
            member = group == index
            size = jnp.sqrt(jnp.sum(member * point**2) / member.sum())
            guess, cap = jnp.where(size > 0, size, 1), jnp.where((member & periodic).any(), 0.1, jnp.inf)
            step = _probe(lambda h: (score(point + h * member) - centre) / unit, guess / 10, cap)
            return step / jnp.sqrt(FELT)

        return _Scaled(point, jax.lax.map(scale, jnp.arange(group.max() + 1))[group]), centre


class _Scaled(Chart):
    point: Array
    scale: Array

    def origin(self, nudge: Any) -> PyTree:
        return jnp.zeros_like(self.point)

    def __call__(self, coordinates: PyTree) -> PyTree:
        return self.point + self.scale * coordinates


def _probe(change: Callable[[Array], Array], guess: Array, cap: Array) -> Array:
    """A step whose effects, forwards and backwards, add up to about `FELT`. Failing that, `guess`."""

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, _, count = carry
        changes = jax.lax.map(change, jnp.stack([step, -step]))
        effect = jnp.where(jnp.isfinite(changes).all(), jnp.abs(changes).sum(), jnp.inf).astype(step.dtype)
        factor = jnp.clip(jnp.sqrt(FELT / effect), 1 / 30, 30)
        return jnp.minimum(step * factor, cap), effect, count + 1

    def unsettled(carry: tuple[Array, Array, Array]) -> Array:
        step, effect, count = carry
        return (count < PROBES) & ((effect > 4 * FELT) | ((effect < FELT / 4) & (step < cap)))

    guess = jnp.minimum(guess, cap)
    step, effect, _ = jax.lax.while_loop(
        unsettled, attempt, (guess, jnp.full_like(guess, jnp.inf), jnp.int32(0))
    )
    # A parameter that the likelihood hardly depends on must not be given an enormous scale.
    return jnp.where((effect < FELT / 4) & (step < cap), jnp.minimum(guess, step), step)


def _is_parameter(node: Any) -> bool:
    """A constraint is one parameter, and so is a list of plain numbers."""
    return isinstance(node, Constraint) or (
        isinstance(node, list) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(node))
    )


def _read(leaf: Any) -> Any:
    if isinstance(leaf, Constraint):
        return leaf
    value = as_float("params", leaf)
    if concrete(value) and not np.isfinite(value).all():
        raise ValueError(f"params must be finite; got {value}.")
    return value


def _unconstrain(leaf: Any) -> Array:
    return leaf.unconstrain() if isinstance(leaf, Constraint) else leaf


def _constrain(leaf: Any, free: Array) -> Array:
    return leaf.constrain(free) if isinstance(leaf, Constraint) else free


def _periodic(leaf: Any, size: int) -> Array:
    """Which free numbers are angles, as those between two finite limits are."""
    return (
        jnp.isfinite(leaf.upper - leaf.lower).ravel() if isinstance(leaf, Bounded) else jnp.zeros(size, bool)
    )
