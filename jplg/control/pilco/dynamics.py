"""A plant's dynamics learned from episodes: a GP on the differences between states."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jplg.control.pilco.features import AngleFeatures, Chain
from jplg.core.checks import ArrayInput, as_float, full_precision
from jplg.core.moments import Moments
from jplg.gp.inputs import join, join_gaussian, state_moments
from jplg.gp.kernel import Kernel
from jplg.gp.model import GP


class _Step(eqx.Module):
    """The next state, for one function `gp` that gives the change of state."""

    gp: Any
    features: AngleFeatures

    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch n"]:
        joined = join(x, u)
        change = self.gp(self.features(joined))
        return joined[..., : change.shape[-1]] + change


class GPDynamics(_Step):
    """The dynamics `x + gp(features(x, u))`. They serve as `f` of a `Nonlinear` model, and for rollouts.

    Args:
        gp: A GP from the features of a state and an input to the change of state.
        angles: The positions in the state of angles, which reach the GP as `AngleFeatures`.

    Example:
        >>> change = jplg.GP(x=[[0, 1]], y=[0.5], lengthscales=1, signal_variance=1, noise_variance=0)
        >>> print(jplg.control.GPDynamics(change)([0.0], [1.0]))
        [0.5]
    """

    def __init__(self, gp: Callable, angles: Sequence[int] = ()):
        self.gp, self.features = gp, AngleFeatures(angles)

    @classmethod
    def fit(
        cls,
        states: ArrayInput,
        u: ArrayInput | None = None,
        *,
        angles: Sequence[int] = (),
        inducing: int | None = None,
        kernel: Kernel = "squared_exponential",
    ) -> "GPDynamics":
        """Learn from episodes, choosing the GP's hyperparameters by the evidence.

        Args:
            states: `(..., T, n)`. A step from or to a row with NaN is left out, so NaN can pad.
            u: `(..., T, l)` or `(..., T - 1, l)`, where `u[t]` leads from `states[t]` to `states[t + 1]`.
            angles: The positions of angles. They may be wrapped if they move under half a turn a step.
            inducing: How many inducing points to use, for a sparse GP.
            kernel: As for `GP`.

        Returns:
            The fitted `GPDynamics`.
        """
        states = np.asarray(as_float("states", states))
        states = states[:, None] if states.ndim == 1 else states
        if states.ndim < 2 or states.shape[-2] < 2:
            raise ValueError(f"states has shape {states.shape}; wanted (..., T, n), with T of 2 or more.")
        features, steps = AngleFeatures(angles), states.shape[-2] - 1
        features(states[..., 0, :])  # angles must lie within the state
        if u is not None:
            u = np.asarray(as_float("u", u))
            u = u[:, None] if u.ndim == 1 else u
            if u.shape[:-1] not in (states.shape[:-1], (*states.shape[:-2], steps)):
                raise ValueError(
                    f"u has shape {u.shape}; wanted a row for each of states, shape {states.shape}."
                )
            u = u[..., :steps, :]
        for name, array in (("states", states), ("u", u)):
            if array is not None and np.isinf(array).any():
                raise ValueError(f"{name} contains infinity; wanted finite numbers, or NaN for a gap.")
        x = np.asarray(features(states[..., :-1, :], u))
        change = np.diff(states, axis=-2)
        for i in features.angles:
            if np.nanmax(np.abs(states[..., i]), initial=0) <= 2 * np.pi:  # it may have been wrapped
                change[..., i] = (change[..., i] + np.pi) % (2 * np.pi) - np.pi
        x, change = x.reshape(-1, x.shape[-1]), change.reshape(-1, change.shape[-1])
        gap = np.isnan(x).any(axis=1, keepdims=True)
        gp = GP.fit(
            np.where(gap, x[gap.argmin()], x), np.where(gap, np.nan, change), inducing=inducing, kernel=kernel
        )
        return cls(gp, angles)

    def prepare(self) -> "GPDynamics":
        """The same dynamics with the GP's kernel matrix factored."""
        return GPDynamics(self.gp.prepare(), self.features.angles) if isinstance(self.gp, GP) else self

    def noise_cov(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch n n"]:
        """The GP's uncertainty about the next state."""
        return self.gp.noise_cov(self.features(x, u))

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The moments of the next state. An uncertain input goes in `mean` and `cov`, after the state."""
        mean, cov, size = join_gaussian(mean, cov, u)
        change = Chain(self.features, self.gp).moments(mean, cov)
        assert change.slope is not None
        n = len(change.mean)
        cross = change.cross_cov[:n]
        slope = jnp.eye(n, len(mean), dtype=mean.dtype) + change.slope
        return state_moments(
            mean[:n] + change.mean, cov[:n, :n] + change.cov + cross + cross.T, slope, cov, size
        )

    def draw(self, key: PRNGKeyArray, **options: int | PRNGKeyArray | None) -> Callable:
        """One plausible plant `(x, u) -> next x`. The options are those of `GP.draw`."""
        return _Step(self.gp.draw(key, **options), self.features)
