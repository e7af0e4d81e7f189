"""Linear dynamics under readings that are not Gaussian."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jplg.core.checks import ArrayInput, full_precision, readable
from jplg.core.precision import public_builder
from jplg.models.functions import check_signature, hold
from jplg.models.lds import LDS
from jplg.models.markers import Diffuse, PerStep, Stationary, values
from jplg.models.nonlinear import Nonlinear


@public_builder
def with_density(
    model: LDS,
    log_density: Callable[..., ArrayInput],
    mean: Callable[..., ArrayInput] | None = None,
    variance: Callable[..., ArrayInput] | None = None,
) -> Nonlinear:
    """Give a linear model readings of another distribution, for `Laplace` or `Particles`.

    Args:
        model: An `LDS` with `R = 0`, such as the `.model()` of structural parts with `Noise(0)`. What it
            would have read is the signal, `(m,)`. Only its `Q` may be `PerStep` or have batch axes.
        log_density: `log_density(y, signal)`, with a value for each channel or one for the row.
        mean: `mean(signal)`, the expected readings, which forecasts report. By default the signal.
        variance: `variance(signal)`, their variances, which forecasts add. By default none.

    Returns:
        A model with the same states and start.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0.1, R=0, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> counts = jplg.with_density(level, lambda y, s: y * s - jnp.exp(s), mean=jnp.exp, variance=jnp.exp)
        >>> counts.h(jnp.zeros(1), None).tolist()
        [1.0]
    """
    if not isinstance(model, LDS):
        raise TypeError(f"model must be an LDS, got {type(model).__name__}.")
    check_signature("log_density", log_density, "y", "signal")
    if model.cross_cov is not None or (readable(values(model.R)) and np.asarray(values(model.R)).any()):
        raise ValueError(
            "log_density takes the place of the model's noise, so give it R=0, or the part Noise(0)."
        )
    dynamics = _Affine(model.A, model.B, model.state_offset)
    signal = _Affine(model.H, model.D, model.observation_offset, getattr(model, "coefficients", ()))
    start, rest = model.initial_cov, getattr(model.initial_cov, "rest", model.initial_cov)
    if isinstance(rest, Stationary):
        finite = np.array(start.split(model.dim)[1] if isinstance(start, Diffuse) else range(model.dim))
        cov = _plain(model).state_space().initial.cov[..., finite[:, None], finite]
        start = Diffuse(start.states, cov) if isinstance(start, Diffuse) else cov
    return Nonlinear(
        f=dynamics,
        h=signal if mean is None else _Through(signal, hold(mean)),
        Q=model.Q,
        R=model.R if variance is None else _Through(signal, hold(variance), diagonal=True),
        initial_mean=model.initial_mean,
        initial_cov=start,
        log_density=_Density(signal, hold(log_density)),
    )


def _plain(model: LDS) -> LDS:
    return LDS(**{name: getattr(model, name) for name in ("A", "H", "Q", "R", "initial_mean", "initial_cov")})


class _Affine(eqx.Module):
    """`coefficients` are the states that the inputs multiply, as in a regression."""

    matrix: Any
    drive: Any
    offset: Any
    coefficients: tuple[tuple[int, ...], ...] = eqx.field(static=True, default=())

    def __check_init__(self) -> None:
        for array, core in ((self.matrix, 2), (self.drive, 2), (self.offset, 1)):
            if isinstance(array, PerStep) or (array is not None and array.ndim > core):
                raise ValueError(
                    "Only the model's Q may be PerStep or have batch axes. For a batch, use jax.vmap."
                )

    @full_precision
    def __call__(self, x: Array, u: Array | None) -> Array:
        value = self.matrix @ x + (0 if self.offset is None else self.offset)
        if self.drive is None:
            return value
        if u is None or len(u) != self.drive.shape[1]:
            raise ValueError(
                f"The model takes {self.drive.shape[1]} input(s), so u must have as many columns."
            )
        return value + (self.drive + x[np.array(self.coefficients)] if self.coefficients else self.drive) @ u


class _Through(eqx.Module):
    signal: _Affine
    function: Any
    diagonal: bool = eqx.field(static=True, default=False)

    def __call__(self, x: Array, u: Array | None) -> Array:
        signal = self.signal(x, u)
        value = jnp.broadcast_to(self.function(signal), signal.shape)
        return jnp.diag(value) if self.diagonal else value


class _Density(eqx.Module):
    signal: _Affine
    function: Any

    def __call__(self, y: Array, x: Array, u: Array | None) -> Array:
        return self.function(y, self.signal(x, u))
