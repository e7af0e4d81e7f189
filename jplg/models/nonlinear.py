"""The nonlinear state-space model."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, check_count, check_covariance, check_finite
from jplg.core.printing import Printable
from jplg.models.fields import check_fields, read_fields
from jplg.models.functions import NonAdditive, check_signature, hold, release
from jplg.models.markers import Diffuse, PerStep, Stationary, values

_AXES = {"initial_mean": "n", "initial_cov": "nn", "Q": "nn", "R": "mm"}


class Nonlinear(Printable):
    """A state-space model whose dynamics and sensors are functions.

        x[0] ~ N(initial_mean, initial_cov)     the state at the first observation
        y[t]   = h(x[t], u[t]) + v[t]           Cov v = R
        x[t+1] = f(x[t], u[t]) + w[t]           Cov w = Q

    The arrays inside `f` and `h` are leaves and the rest is static, so the model passes through plain
    `jax.jit` and `jax.grad` with lambdas and Equinox networks alike. Leading axes of the other arrays are
    batch axes; for a batch of functions, use `jax.vmap`.

    Args:
        f: `f(x, u)` on one state. `u` is `None` when there are no inputs. Wrap it in `NonAdditive` if it
            takes its noise as an argument.
        h: `h(x, u)`, likewise. With `R`, it may be left out of a model that is only propagated.
        Q: A covariance, a `PerStep` of them, or a function `Q(x, u)` for noise that depends on the state.
        R: Likewise.
        initial_mean: The mean of the first state.
        initial_cov: Its covariance, which may be singular, as `Q` and `R` may.
        state_angles: The indices of the states that are angles, in radians.
        observation_angles: Those of the readings that are.
        log_density: `log_density(y, x, u)`, the log density of the readings where that is not Gaussian: one
            value for each channel, or one for the row. `Particles` uses it in place of N(h, R).

    Example:
        >>> growth = jplg.Nonlinear(
        ...     f=lambda x, u: 0.9 * x, h=lambda x, u: jnp.exp(x), Q=0.1, R=0.2, initial_mean=0, initial_cov=1
        ... )
        >>> print(f"{jplg.filter(growth, [2.0], method=jplg.Extended()).mean[0, 0]:.3f}")
        0.833
    """

    _f: Any
    _h: Any
    Q: Any
    R: Any
    initial_mean: Float[Array, "... n"]
    initial_cov: Float[Array, "... n n"]
    _log_density: Any
    state_angles: tuple[int, ...] = eqx.field(static=True)
    observation_angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        *,
        f: Any,
        h: Any = None,
        Q: ArrayInput,
        R: ArrayInput = None,
        initial_mean: ArrayInput,
        initial_cov: ArrayInput,
        state_angles: ArrayInput = (),
        observation_angles: ArrayInput = (),
        log_density: Any = None,
    ) -> None:
        _check_function("f", f)
        if h is not None:
            _check_function("h", h)
        if log_density is not None:
            check_signature("log_density", log_density, "y", "x", "u")
        given = {"initial_mean": initial_mean, "initial_cov": initial_cov, "Q": Q, "R": R}
        for name, value in given.items():
            if isinstance(value, Diffuse | Stationary) or (isinstance(value, PerStep) and name not in "QR"):
                raise TypeError(f"{name} of a Nonlinear model must be an array, got {type(value).__name__}.")
        functions = {name: given.pop(name) for name in "QR" if callable(given[name])}
        for name, function in functions.items():
            check_signature(name, function, "x", "u")
            setattr(self, name, hold(function))
        for name, value in read_fields(_AXES, given).items():
            setattr(self, name, value)
        self._f, self._h, self._log_density = hold(f), hold(h), hold(log_density)
        self.state_angles = _read_angles("state_angles", state_angles)
        self.observation_angles = _read_angles("observation_angles", observation_angles)
        self.check()

    @property
    def f(self) -> Any:
        """The dynamics."""
        return release(self._f)

    @property
    def h(self) -> Any:
        """The sensors."""
        return release(self._h)

    @property
    def log_density(self) -> Any:
        """The log density of the readings, if that is not Gaussian."""
        return release(self._log_density)

    @property
    def dim(self) -> int:
        """The number of states."""
        return self.initial_mean.shape[-1]

    @property
    def channels(self) -> int | None:
        """The number of readings a step, unless only calling `h` can tell."""
        unknown = self.R is None or callable(self.R) or isinstance(self._h, NonAdditive)
        return None if unknown else values(self.R).shape[-1]

    def check(self) -> None:
        """Raise if the model is malformed. Verbs call this, since optimisers bypass constructors."""
        arrays = {name: field for name in _AXES if not callable(field := getattr(self, name))}
        for name in ("initial_mean", "initial_cov", "Q"):
            if getattr(self, name) is None:
                raise TypeError(f"{name} must be an array, got None.")
        if (self._h is None) != (self.R is None):
            raise TypeError(f"h and R go together, but {'R' if self.R is None else 'h'} is None.")
        for name, noise, function in (("f", "Q", self._f), ("h", "R", self._h)):
            if isinstance(function, NonAdditive) and noise not in arrays:
                raise TypeError(
                    f"{noise} must be an array, as {name} is NonAdditive; scale the noise in {name}."
                )
        check_fields(_AXES | {"Q": "ll"} if isinstance(self._f, NonAdditive) else _AXES, arrays)
        for name, field in arrays.items():
            if field is not None:
                (check_finite if name == "initial_mean" else check_covariance)(name, values(field))
        check_angles("state_angles", self.state_angles, self.dim)
        if self.channels is not None:
            check_angles("observation_angles", self.observation_angles, self.channels)


def check_angles(name: str, angles: tuple[int, ...], size: int) -> None:
    if angles and max(angles) >= size:
        raise ValueError(f"{name} must be indices below {size}, got {angles}.")


def _check_function(name: str, function: Any) -> None:
    if not isinstance(function, NonAdditive):
        check_signature(name, function, "x", "u")


def _read_angles(name: str, angles: ArrayInput) -> tuple[int, ...]:
    return tuple(check_count(f"Each of {name}", index, 0) for index in np.ravel(angles).tolist())
