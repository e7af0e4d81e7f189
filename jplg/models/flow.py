"""One time step of `dx = drift(x, u) dt + dw`: where the state goes, and the noise that it gathers."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jplg.core.checks import full_precision, shaped
from jplg.core.geometry import Geometry

State = Float[Array, " n"]

_FASTEST = 2.0
"""The largest rate, times the step, that is integrated. Runge-Kutta's steps diverge from about 2.8."""


class Flow(eqx.Module):
    """The state after a time `dt` without noise. Each substep is two classical Runge-Kutta steps."""

    drift: Callable[..., Any]
    dt: Float[Array, ""]
    substeps: int = eqx.field(static=True)
    geometry: Geometry = eqx.field(static=True)

    @full_precision
    def __call__(self, x: State, u: Any = None) -> State:
        x = jnp.asarray(x, jnp.result_type(x[0], self.dt))
        x = lax.scan(lambda x, _: (self.half_step(x, u), None), x, length=2 * self.substeps)[0]
        return jnp.where(self.dt >= 0, x, jnp.nan)

    def rate(self, x: State, u: Any) -> State:
        return shaped("f", self.drift(x, u), x.shape, x.dtype, f", as the model has {len(x)} state(s)")

    def half_step(self, x: State, u: Any) -> State:
        h = (self.dt / (2 * self.substeps)).astype(x.dtype)
        rates = [self.rate(x, u)]
        for fraction in (0.5, 0.5, 1.0):
            rates.append(self.rate(x + fraction * h * rates[-1], u))
        x = x + h / 6 * (rates[0] + 2 * (rates[1] + rates[2]) + rates[3])
        return Geometry(rotations=self.geometry.rotations).wrap(x)


class FlowNoise(eqx.Module):
    """The covariance that noise of a given density adds along a `Flow`: ∫ Φ density Φᵀ ds.

    Φ is the flow's Jacobian from time s to the step's end. Simpson's rule has positive weights, so the result
    is a covariance however coarse the substeps are. It is NaN if they are too long to be stable.
    """

    flow: Flow
    density: Any

    @full_precision
    def __call__(self, x: State, u: Any = None) -> Float[Array, "d d"]:
        flow, geometry = self.flow, Geometry(rotations=self.flow.geometry.rotations)
        x = jnp.asarray(x, jnp.result_type(x[0], flow.dt))
        zero, h = jnp.zeros(len(x) - len(geometry.rotations), x.dtype), flow.dt / (2 * flow.substeps)

        def density(x: State) -> Array:
            value = self.density(x, u) if callable(self.density) else self.density
            return shaped("Q", value, 2 * zero.shape, x.dtype) * (h / 3).astype(x.dtype)

        def moved(step: Array, x: State) -> tuple[Array, State]:
            after = flow.half_step(geometry.plus(x, step), u)
            return after, after

        def advance(carry: tuple[State, Array], weight: Array) -> tuple[tuple[State, Array], Array]:
            x, cov = carry
            slope, after = jax.jacfwd(moved, has_aux=True)(zero, x)
            if geometry.rotations:
                slope = jax.jacfwd(geometry.minus)(after, after) @ slope
            cov = slope @ (cov + weight * density(x)) @ slope.T
            return (after, cov), _too_fast(lax.stop_gradient(h * jax.jacfwd(flow.rate)(x, u)))

        weights = jnp.array([1] + [4, 2] * (flow.substeps - 1) + [4], x.dtype)
        (x, cov), unstable = lax.scan(advance, (x, jnp.diag(zero)), weights)
        return jnp.where(unstable.any(), jnp.nan, cov + density(x))


def _too_fast(jacobian: Float[Array, "n n"]) -> Array:
    """Whether an eigenvalue is surely beyond the limit, by the mean of their fourth powers."""
    square = jacobian @ jacobian
    return jnp.abs((square * square.T).sum()) > len(jacobian) * _FASTEST**4
