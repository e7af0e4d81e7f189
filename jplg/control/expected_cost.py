"""The exact expected cost of a linear closed loop.

The filter's gains do not depend on the data, so one step of the loop is an affine map of the plant's state,
the filter's mean, the policy's state and the noise. Autodiff reads that map off the user's policy, and the
curvature off the user's cost; the rest is the propagation of a mean and a covariance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PyTree

from jplg.control.closed_loop import act, read_loop, read_memory, step_cost
from jplg.control.plant import at, mean_move, mean_reading
from jplg.core.checks import check_count, full_precision
from jplg.core.elimination import solve
from jplg.core.factored import factor_frozen
from jplg.core.gaussian import Gaussian
from jplg.core.lyapunov import lyapunov
from jplg.core.matrices import require, symmetrize
from jplg.inference.arguments import outline
from jplg.inference.online import initial_belief
from jplg.inference.schemes.base import State
from jplg.inference.schemes.system import belief_of, channels
from jplg.inference.steady_state import Gains, gains, predicted_cov
from jplg.models.markers import values
from jplg.models.state_space import LinearModel, StateSpace

# The policy and the cost are tested for being affine and quadratic this many deviations from the mean.
PROBE = 4.0
# The steady state is taken to be this step, for a policy that looks at `belief.step`.
LATE = 2**30


@full_precision
def expected_cost(
    plant: Any,
    policy: Any,
    cost: Any,
    steps: int | None = None,
    *,
    model: Any = None,
    policy_state: PyTree = None,
) -> Float[Array, ""]:
    """The expectation of `closed_loop(...).cost` when all is linear, with no sampling. It is differentiable.

    Args:
        plant: One LDS or PLG. For a batch, use `jax.vmap`.
        policy: As for `closed_loop`, and affine in the belief's means and in its own state.
        cost: `cost(state, y, u) -> scalar`, a polynomial of degree two at most.
        steps: The number of steps to sum over. By default the result is the long-run average per step.
        model: The filter's LDS or PLG, by default the plant.
        policy_state: The first state of a stateful policy, in floats.

    Returns:
        The cost. It is `inf` if the loop has no long-run average, because it is unstable. With traced
        arguments it is also `inf` if the filter fails, and NaN if the policy or the cost has the wrong form.

    Example:
        >>> cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=2, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.expected_cost(cart, lambda belief: -belief.mean, lambda x, y, u: x @ x):.3f}")
        2.000
    """
    steps = None if steps is None else check_count("steps", steps)
    if cost is None:
        raise TypeError("cost must be a function cost(state, y, u); got None.")
    for name, part in (("plant", plant), ("model", plant if model is None else model)):
        if not isinstance(part, LinearModel):
            raise TypeError(f"{name} must be an LDS or a PLG, got {type(part).__name__}. Use closed_loop.")
        if batch := jax.eval_shape(initial_belief, part).status.shape:
            raise ValueError(f"{name} has the batch axes {batch}; expected_cost takes one, so use jax.vmap.")
    plant, model = read_loop(plant, policy, model, cost, steps)
    if steps is not None and outline(model).diffuse is not None:
        raise ValueError("model has a Diffuse() start; a sum over steps needs a finite one. Use closed_loop.")
    memory = read_memory(policy_state)
    if not all(eqx.is_inexact_array(leaf) for leaf in jax.tree.leaves(memory)):
        raise TypeError("policy_state must hold only floats, since the policy must be affine in it.")

    value, found = _expected_cost(plant, policy, cost, steps, model, memory)
    require(found.filtered, "model has no working filter: its gain is not finite, or has no steady state.")
    require(found.affine, "policy is not affine in the belief, so the loop is not linear. Use closed_loop.")
    require(found.quadratic, "cost is not quadratic in (state, y, u). Use closed_loop.")
    return value


class _Found(NamedTuple):
    filtered: Array
    affine: Array
    quadratic: Array


class _Loop(NamedTuple):
    """The loop's state is one vector: the plant's state, the filter's predicted mean, the policy's state."""

    plant: StateSpace
    model: StateSpace
    policy: Callable
    cost: Callable
    unravel: Callable

    def step(self, state: Array, noise: Array, found: Gains, t: Array) -> tuple[Array, tuple[Array, ...]]:
        """The next state of the loop, and the arguments of the cost. `noise` is the plant's (v, w)."""
        (x, predicted, memory), m = self.unravel(state), channels(self.plant)
        y = mean_reading(self.plant, x, t) + noise[:m]
        innovation = y - mean_reading(self.model, predicted, t)
        mean, process_noise = predicted + found.state @ innovation, found.noise @ innovation
        belief = _belief(self.model, mean, process_noise, found.cov, t)
        u, memory = act(self.policy, belief, memory, values(self.plant.B).shape[-1], x.dtype)
        after = mean_move(self.plant, x, u, t) + noise[m:]
        shown = x if self.plant.readout is None else self.plant.readout.mean_of(after)
        return ravel_pytree((after, mean_move(self.model, mean, u, t) + process_noise, memory))[0], (
            shown,
            y,
            u,
        )

    def advance(self, mean: Array, cov: Array, found: Gains, t: Array) -> tuple[Array, ...]:
        """The next mean and covariance, the expected cost of the step, and whether the two forms held."""
        noise, size = _noise(self.plant, t), len(mean)
        point, joint = jnp.concatenate([mean, jnp.zeros(len(noise), mean.dtype)]), block_diag(cov, noise)
        split = ravel_pytree(self.step(mean, point[size:], found, t)[1])[1]

        def step(point: Array) -> Array:
            return ravel_pytree(self.step(point[:size], point[size:], found, t))[0]

        mean, slope = step(point), jax.jacfwd(step)(point)
        cov = symmetrize(slope @ joint @ slope.T)
        seen = cov[size:, size:]
        if self.plant.readout is not None:  # Its state also holds noise that is yet to come.
            seen = seen + jnp.pad(self.plant.readout.cov, (0, len(seen) - len(self.plant.readout.cov)))

        def cost(row: Array) -> Array:
            return step_cost(self.cost, *split(row))

        value = cost(mean[size:]) + jnp.sum(jax.hessian(cost)(mean[size:]) * seen) / 2
        forms = _is_affine(step, point, joint), _is_affine(jax.grad(cost), mean[size:], seen)
        return mean[:size], cov[:size, :size], value, *forms


@eqx.filter_jit
@full_precision
def _expected_cost(
    plant: LinearModel,
    policy: Callable,
    cost: Callable,
    steps: int | None,
    model: LinearModel,
    memory: PyTree,
) -> tuple[Float[Array, ""], _Found]:
    real, assumed = plant.state_space(), model.state_space()
    start, unravel = ravel_pytree((real.initial_mean, assumed.initial_mean, memory))
    loop = _Loop(real, assumed, policy, cost, unravel)
    value, found = _average(loop, start) if steps is None else _total(loop, start, steps)
    sound = found.filtered & (real.status == 0) & (assumed.status == 0)
    return jnp.where(sound, jnp.where(found.affine & found.quadratic, value, jnp.nan), jnp.inf), found


def _total(loop: _Loop, start: Array, steps: int) -> tuple[Array, _Found]:
    def step(carry: tuple[Array, ...], t: Array) -> tuple[tuple[Array, ...], tuple[Array, _Found]]:
        mean, cov, P = carry
        A, H, noise = at(loop.model.A, t, 2), at(loop.model.H, t, 2), _noise(loop.model, t)
        found = gains(H, noise, P)
        mean, cov, value, affine, quadratic = loop.advance(mean, cov, found, t)
        gain = A @ found.state + found.noise
        error, blend = A - gain @ H, jnp.hstack([-gain, jnp.eye(len(A), dtype=A.dtype)])
        P = symmetrize(error @ P @ error.T + blend @ noise @ blend.T)
        return (mean, cov, P), (value, _Found(jnp.isfinite(gain).all(), affine, quadratic))

    cov = jnp.pad(loop.plant.initial.cov, (0, len(start) - len(loop.plant.initial_mean))).astype(start.dtype)
    carry: tuple[Array, ...] = (start, cov, loop.model.initial.cov)
    costs, found = lax.scan(step, carry, jnp.arange(steps, dtype=jnp.int32))[1]
    return jnp.where(jnp.isfinite(costs.sum()), costs.sum(), jnp.inf), jax.tree.map(jnp.all, found)


def _average(loop: _Loop, start: Array) -> tuple[Array, _Found]:
    t, noise = jnp.int32(LATE), loop.plant.noise.cov
    P, filtered = predicted_cov(loop.model)
    found = gains(values(loop.model.H), loop.model.noise.cov, P)

    def step(state: Array, noise: Array) -> Array:
        return loop.step(state, noise, found, t)[0]

    origin = jnp.zeros_like(start), jnp.zeros(len(noise), start.dtype)
    transition, spread = jax.jacfwd(step, (0, 1))(*origin)
    cov, stable = lyapunov(transition, spread @ noise @ spread.T)
    identity = jnp.eye(len(start), dtype=start.dtype)
    mean = solve(identity - jnp.where(stable, transition, 0), step(*origin)[:, None])[:, 0]
    _, _, value, affine, quadratic = loop.advance(mean, cov, found, t)
    return jnp.where(stable, value, jnp.inf), _Found(filtered, affine, quadratic)


def _noise(space: StateSpace, t: Array) -> Float[Array, "k k"]:
    return jnp.take(space.noise.cov, t, axis=-3, mode="clip") if space.noise_varies else space.noise.cov


def _belief(space: StateSpace, mean: Array, process_noise: Array, cov: Array, t: Array) -> Any:
    """The belief after an update, as far as a policy can see it."""
    spread = factor_frozen(cov)[0]
    x = Gaussian(mean, spread.root, jnp.asarray(spread.slack))
    if space.correlated:
        x = Gaussian(jnp.concatenate([mean, process_noise]), *(jnp.pad(a, (0, len(mean))) for a in x[1:]))
    return belief_of(State(x, None, jnp.ones(channels(space), mean.dtype), jnp.int32(0)), space, t, True, ())


def _is_affine(function: Callable, mean: Float[Array, " k"], cov: Float[Array, "k k"]) -> Array:
    """Whether a function agrees with its tangent at two far points of a distribution, up to rounding."""
    mean, cov = lax.stop_gradient((mean, cov))
    shift = PROBE * jnp.sqrt(jnp.abs(jnp.diag(cov))) * jnp.cos(jnp.arange(len(mean), dtype=mean.dtype))
    shifts, value, slope = jnp.stack([shift, -shift]), function(mean), jax.jacfwd(function)(mean)
    gap = jnp.abs(jax.vmap(function)(mean + shifts) - value - shifts @ slope.T)
    size = jnp.abs(value) + jnp.abs(slope) @ (jnp.abs(mean) + jnp.abs(shift))
    return ~jnp.any(gap > jnp.sqrt(jnp.finfo(mean.dtype).eps) * size)
