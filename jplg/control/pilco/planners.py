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

from jplg.control.pilco.dynamics import GPDynamics
from jplg.control.pilco.rollouts import Task, moment_rollout, run_episode
from jplg.core.checks import full_precision
from jplg.core.optimize import minimize

_ROLLOUTS = 16  # for each gradient
_FEATURES = 64  # few suffice, as each gradient draws new ones
_TEST_BATCHES = 40  # of rollouts, to compare policies


class _Settings(NamedTuple):
    """Adam's learning rate, and how its objective departs from the task's.

    Near an unstable point a rollout is chaotic: its exact gradient is huge and says nothing. So what flows
    back through each step is scaled by `memory`. Steps after the share `attended` of the episode count
    little, which favours reaching the goal early over passing it again and again. Starts are `spread` times
    as far from their mean, since a small batch seldom meets the rare starts from which a policy fails.
    """

    rate: Any
    memory: Any
    attended: Any
    spread: Any


# A schedule gives each setting at the start, the middle and the end of a run.
_TEST = _Settings(rate=(0, 0, 0), memory=(1, 1, 1), attended=(2, 2, 2), spread=(1, 1, 1))
_SCREEN = _TEST._replace(attended=(0.5, 0.5, 0.5))
_EXPLORE = _Settings(
    (0.04, 0.04, 0.005), memory=(0.87, 0.87, 0.9), attended=(0.4, 0.65, 1.3), spread=(1, 1, 1)
)
_POLISH = _Settings((0.02, 0.01, 0.001), memory=(0.9, 0.93, 0.96), attended=(2, 2, 2), spread=(1.5, 1.5, 1.4))


class Planner(eqx.Module):
    """What a policy is improved on. Subclasses give `score`, `explore`, `polish` and a default effort."""

    dynamics: GPDynamics
    task: Task
    Q: Array
    step_size: Array  # a typical change of each state in one step

    @classmethod
    def on(cls, dynamics: GPDynamics, task: Task) -> Any:
        # The GP's noise includes the sensor noise of both readings in a difference.
        noise = dynamics.gp.noise_variance
        Q = jnp.diag(jnp.maximum(noise - 2 * jnp.diag(task.R), 0)).astype(noise.dtype)
        return cls(dynamics.prepare(), task, Q, jnp.asarray(np.nanstd(np.asarray(dynamics.gp.y), axis=0)))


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
        policy = self._run(policy, jax.random.fold_in(key, 0), iterations, _EXPLORE)[0]
        return policy, self._test(policy, key)

    def polish(
        self, policy: Callable, key: PRNGKeyArray, iterations: int, rounds: int
    ) -> tuple[Callable, float]:
        """Settle a policy into the nearest optimum, in ever gentler rounds, undoing any that does harm."""
        cost = self._test(policy, key)
        for i in range(rounds):
            schedule = _POLISH._replace(rate=0.8**i * np.array(_POLISH.rate))
            proposal = self._run(policy, jax.random.fold_in(key, i), iterations, schedule)[0]
            if (proposal_cost := self._test(proposal, key)) < cost:
                policy, cost = proposal, proposal_cost
        return policy, cost

    def _test(self, policy: Callable, key: PRNGKeyArray) -> float:
        """The task's own expected cost. Policies tested with one key meet the same rollouts."""
        return self._run(policy, jax.random.fold_in(key, 2**31 - 1), _TEST_BATCHES, _TEST)[1]

    def _run(self, policy: Callable, key: PRNGKeyArray, iterations: int, schedule: _Settings) -> tuple:
        # Passed as arrays, so that every run shares one compilation.
        policy, cost = _adam(
            self, policy, key, *jax.device_put((np.array(iterations), np.array(schedule, self.Q.dtype)))
        )
        return policy, float(cost)

    def gradient(self, policy: Callable, key: PRNGKeyArray, settings: _Settings) -> tuple[Array, PyTree]:
        """The mean cost of a batch of rollouts, and a direction of unit length in which it rises."""
        keys = jax.random.split(key, 1 + 2 * _ROLLOUTS)
        weights = jnp.where(jnp.arange(self.task.steps) < settings.attended * self.task.steps, 1, 0.03)

        def cost(policy: Callable, draw_key: PRNGKeyArray, noise_key: PRNGKeyArray) -> Array:
            draw = self.dynamics.draw(draw_key, features=_FEATURES, frequency_key=keys[0])

            def plant(x: Array, u: Array) -> Array:
                return _tame(draw(x, u), settings.memory, self.step_size)

            return (
                run_episode(plant, policy, self.task, noise_key, self.Q, settings.spread).costs * weights
            ).sum()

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

    def step(i: Array, carry: tuple) -> tuple:
        leaves, state, total = carry
        shares = jnp.maximum(1 - jnp.abs(2 * (i + 1) / iterations - jnp.arange(3)), 0).astype(schedule.dtype)
        settings = _Settings(*(schedule @ shares))
        cost, gradient = planner.gradient(eqx.combine(leaves, rest), jax.random.fold_in(key, i), settings)
        ascent, state = adam.update(gradient, state)
        leaves = jax.tree.map(lambda leaf, up: leaf - settings.rate.astype(leaf.dtype) * up, leaves, ascent)
        return leaves, state, total + cost.astype(total.dtype)

    start = leaves, adam.init(leaves), jnp.zeros((), planner.Q.dtype)
    leaves, _, total = jax.lax.fori_loop(0, iterations, step, start)
    return eqx.combine(leaves, rest), total / iterations.astype(total.dtype)


class MomentPlanner(Planner):
    """L-BFGS on the expected cost by moment matching."""

    iterations: ClassVar = 40
    candidates: ClassVar = 32
    restarts: ClassVar = 1

    def score(self, policy: Callable, key: PRNGKeyArray) -> float:
        """The policy's expected cost."""
        return float(_expected_cost(policy, self))

    def explore(self, policy: Callable, key: PRNGKeyArray, iterations: int) -> tuple[Callable, float]:
        """Descend towards the nearest optimum. Returns the policy and its expected cost."""
        found = _minimize(_expected_cost, policy, self, max_steps=iterations, tolerance=1e-4)
        return found.params, float(found.value)

    def polish(
        self, policy: Callable, key: PRNGKeyArray, iterations: int, rounds: int
    ) -> tuple[Callable, float]:
        """Descend again and again, until a round gains next to nothing."""
        cost = np.inf
        for _ in range(rounds):
            before, (policy, cost) = cost, self.explore(policy, key, iterations)
            if before - cost <= 0.01 * abs(cost):
                break
        return policy, cost


_minimize = eqx.filter_jit(minimize)  # Traced, its results have the same shapes in every run.


def _expected_cost(policy: Callable, planner: MomentPlanner) -> Array:
    return moment_rollout(planner.dynamics, policy, planner.task, Q=planner.Q).costs.sum()
