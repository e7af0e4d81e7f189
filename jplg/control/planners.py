"""Improving a policy on learned dynamics, with no further use of the plant."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jplg.control.dynamics import GPDynamics
from jplg.control.rollouts import Task, moment_rollout, simulate
from jplg.core.checks import full_precision
from jplg.core.optimize import minimize

_ROLLOUTS = 16  # for each gradient
_FEATURES = 64  # few suffice, as each gradient draws new ones
_AVERAGED = 30  # a run's cost is the mean over this many last steps


class _Settings(NamedTuple):
    """Adam's learning rate, and how the gradient is made short-sighted. The cost reported is never altered.

    Near an unstable point a rollout is chaotic: its exact gradient is huge and says nothing. So what flows
    back through each step is scaled by `memory`. Steps after the share `horizon` of the episode count little,
    which favours reaching the goal early over passing it again and again.
    """

    rate: Any
    memory: Any
    horizon: Any


# Each schedule gives the settings at the start, the middle and the end of a run.
_SCREEN = _Settings(rate=(0, 0, 0), memory=(1, 1, 1), horizon=(0.5, 0.5, 0.5))
_EXPLORE = _Settings(rate=(0.04, 0.04, 0.005), memory=(0.87, 0.87, 0.9), horizon=(0.4, 0.65, 1.3))
_POLISH = _Settings(rate=(0.02, 0.01, 0.001), memory=(0.9, 0.93, 0.96), horizon=(1, 1, 1))


class Planner(eqx.Module):
    """What a policy is improved on. Subclasses give `score`, `explore`, `polish` and a default effort."""

    dynamics: GPDynamics
    task: Task
    Q: Array
    step_size: Array  # a typical change of each state in one step

    def __init__(self, dynamics: GPDynamics, task: Task):
        self.dynamics, self.task = dynamics.prepare(), task
        # The GP's noise includes the sensor noise of both readings in a difference.
        noise = dynamics.gp.noise_variance
        self.Q = jnp.diag(jnp.maximum(noise - 2 * jnp.diag(task.R), 0)).astype(noise.dtype)
        self.step_size = jnp.asarray(np.nanstd(np.asarray(dynamics.gp.y), axis=0))


class PathwisePlanner(Planner):
    """Adam on rollouts through functions drawn from the dynamics."""

    iterations: ClassVar = 300
    candidates: ClassVar = 128
    restarts: ClassVar = 3

    def score(self, policy: Callable, key: PRNGKeyArray) -> float:
        """A quick measure of a start's promise; lower is better."""
        return self._run(policy, key, 1, _SCREEN)[1]

    def explore(self, policy: Callable, key: PRNGKeyArray, iterations: int) -> tuple[Callable, float]:
        """Take a new policy towards an optimum in large steps. Returns it and its expected cost."""
        return self._run(policy, key, iterations, _EXPLORE)

    def polish(self, policy: Callable, key: PRNGKeyArray, iterations: int) -> tuple[Callable, float]:
        """Settle a policy into the nearest optimum. Returns it and its expected cost."""
        return self._run(policy, key, iterations, _POLISH)

    def _run(self, policy: Callable, key: PRNGKeyArray, iterations: int, schedule: _Settings) -> tuple:
        # Passed as arrays, so that every run shares one compilation.
        policy, cost = _adam(self, policy, key, np.array(iterations), np.array(schedule, self.Q.dtype))
        return policy, float(cost)

    def gradient(self, policy: Callable, key: PRNGKeyArray, settings: _Settings) -> tuple[Array, PyTree]:
        """The mean cost of a batch of rollouts, and a direction of unit length in which it rises."""
        keys = jax.random.split(key, 1 + 2 * _ROLLOUTS)
        weights = jnp.where(jnp.arange(self.task.steps) < settings.horizon * self.task.steps, 1, 0.03)

        def cost(policy: Callable, draw_key: PRNGKeyArray, noise_key: PRNGKeyArray) -> Array:
            draw = self.dynamics.draw(draw_key, features=_FEATURES, frequency_key=keys[0])

            def plant(x: Array, u: Array) -> Array:
                return _tame(draw(x, u), settings.memory, self.step_size)

            return (simulate(plant, policy, self.task, noise_key, self.Q).costs * weights).sum()

        rollouts = jax.vmap(partial(eqx.filter_value_and_grad(cost), policy), axis_name="rollouts")
        costs, gradients = rollouts(keys[1::2], keys[2::2])
        total = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0).sum(axis=0), gradients)
        norm = optax.tree.norm(total)
        return costs.mean(), jax.tree.map(lambda g: jnp.where(norm > 0, g / norm, 0).astype(g.dtype), total)


@jax.custom_vjp
def _tame(x: Array, memory: Array, step_size: Array) -> Array:
    """The identity. Backwards, it scales by `memory` and caps a rollout at twice the batch's median."""
    return x


def _tame_backward(settings: tuple, cotangent: Array) -> tuple:
    memory, step_size = settings
    norm = jnp.linalg.norm(cotangent * step_size)
    cap = 2 * jnp.sort(jax.lax.all_gather(norm, "rollouts"))[_ROLLOUTS // 2]
    return memory * jnp.where((norm > cap) & (cap > 0), cap / norm, 1) * cotangent, None, None


_tame.defvjp(lambda x, *settings: (x, settings), _tame_backward)


@eqx.filter_jit
@full_precision
def _adam(
    planner: PathwisePlanner, policy: Callable, key: PRNGKeyArray, iterations: Array, schedule: Array
) -> tuple[Callable, Array]:
    leaves, rest = eqx.partition(policy, eqx.is_inexact_array)
    adam = optax.scale_by_adam(b2=0.99)
    averaged = jnp.clip(iterations // 4, 1, _AVERAGED)

    def step(i: Array, carry: tuple) -> tuple:
        leaves, state, total = carry
        shares = jnp.maximum(1 - jnp.abs(2 * (i + 1) / iterations - jnp.arange(3)), 0).astype(schedule.dtype)
        settings = _Settings(*(schedule @ shares))
        cost, gradient = planner.gradient(eqx.combine(leaves, rest), jax.random.fold_in(key, i), settings)
        ascent, state = adam.update(gradient, state)
        leaves = jax.tree.map(lambda leaf, up: leaf - settings.rate.astype(leaf.dtype) * up, leaves, ascent)
        return leaves, state, total + jnp.where(i >= iterations - averaged, cost, 0).astype(total.dtype)

    start = leaves, adam.init(leaves), jnp.zeros((), planner.Q.dtype)
    leaves, _, total = jax.lax.fori_loop(0, iterations, step, start)
    return eqx.combine(leaves, rest), total / averaged


class MomentPlanner(Planner):
    """L-BFGS on the expected cost by moment matching."""

    iterations: ClassVar = 40
    candidates: ClassVar = 32
    restarts: ClassVar = 1

    def score(self, policy: Callable, key: PRNGKeyArray) -> float:
        """The policy's expected cost."""
        return float(_expected_cost(policy, self))

    def polish(self, policy: Callable, key: PRNGKeyArray, iterations: int) -> tuple[Callable, float]:
        """Descend to the nearest optimum."""
        found = minimize(_expected_cost, policy, self, max_steps=iterations, tolerance=1e-4, progress=False)
        return found.params, float(found.value)

    explore = polish


def _expected_cost(policy: Callable, planner: MomentPlanner) -> Array:
    return moment_rollout(planner.dynamics, policy, planner.task, Q=planner.Q).costs.sum()
