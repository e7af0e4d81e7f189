"""Linear dynamics under readings that are not Gaussian."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.backend import to_jax
from jplg.core.checks import ArrayInput, full_precision, readable
from jplg.core.precision import public_builder
from jplg.core.pytrees import assembled
from jplg.models.densities import Density, OwnDensity
from jplg.models.functions import check_signature, hold
from jplg.models.lds import LDS, unchecked_lds
from jplg.models.markers import Diffuse, PerStep, values
from jplg.models.nonlinear import Nonlinear
from jplg.models.regression import RegressionLDS


@public_builder
def with_density(
    model: LDS,
    log_density: Density | Callable[..., ArrayInput],
    mean: Callable[..., ArrayInput] | None = None,
    variance: Callable[..., ArrayInput] | None = None,
) -> "DensityModel":
    """Give a linear model readings of another distribution, for `Laplace` or `Particles`.

    Args:
        model: An `LDS` with `R = 0`, such as the `.model()` of structural parts with `Noise(0)`. What it
            would have read is the signal, `(m,)`. Only its `Q` may be `PerStep`.
        log_density: `Poisson()`, `Bernoulli()`, `NegativeBinomial(dispersion)` or `StudentT(df, scale)`. Or
            a function `log_density(y, signal)`, with a value for each channel or one for the row.
        mean: With a function, `mean(signal)`: the expected readings, for forecasts. By default the signal.
        variance: With a function, `variance(signal)`, which forecasts add. By default none.

    Returns:
        A `Nonlinear` model with the same states, which also has the `density` and the linear model's arrays.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0.1, R=0, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jnp.exp(jplg.smooth(jplg.with_density(level, jplg.Poisson()), [4]).mean[0, 0]):.2f}")
        4.00
    """
    if not isinstance(model, LDS):
        raise TypeError(f"model must be an LDS, got {type(model).__name__}.")
    if model.cross_cov is not None or (readable(values(model.R)) and np.asarray(values(model.R)).any()):
        raise ValueError(
            "log_density takes the place of the model's noise, so give it R=0, or the part Noise(0)."
        )
    if any(isinstance(field, PerStep) for name, field in vars(model).items() if name not in "QR"):
        raise ValueError("Only the model's Q may be PerStep. For a known exposure, pass its logarithm in u.")
    if isinstance(log_density, type):
        raise TypeError(f"log_density must be a density or a function. Call it: {log_density.__name__}().")
    if isinstance(log_density, Density):
        check_density(log_density, model.channels, complete=True)
        if mean is not None or variance is not None:
            raise TypeError(f"{type(log_density).__name__} has its own mean and variance; leave them out.")
        return of_linear(model, log_density)
    check_signature("log_density", log_density, "y", "signal")
    return of_linear(model, OwnDensity(*map(hold, (log_density, mean, variance))))


def check_density(density: Any, channels: int, complete: bool) -> None:
    if not isinstance(density, Density):
        raise TypeError(
            f"density must be Poisson(), Bernoulli(), NegativeBinomial() or StudentT(); got {density!r}. "
            "For a function of your own, use with_density and refine."
        )
    for name in density.positive_fields:
        if (value := getattr(density, name)) is None and complete:
            raise ValueError(f"{type(density).__name__} needs its {name}. Give it, or estimate it with fit.")
        if value is not None and value.shape not in ((), (1,), (channels,)):
            raise ValueError(f"{name} must be a number or have shape ({channels},); got {value.shape}.")


def of_linear(model: LDS, density: Any, density_ranks: list[int] | None = None) -> "DensityModel":
    """Nothing is checked, and a stationary start becomes an array. Axes beyond a rank are batch axes."""
    start: Any = model.initial_cov
    if model.starts_stationary:
        finite = model._finite_start[0]
        plain = {name: getattr(model, name) for name in ("A", "H", "Q", "R", "initial_mean", "initial_cov")}
        space = unchecked_lds(to_jax(plain)).state_space()
        cov = jnp.where(space.status[..., None, None] == 0, space.initial.cov, np.nan)  # type: ignore[index]
        cov = cov[..., finite[:, None], finite]
        start = Diffuse(start.states, cov) if isinstance(start, Diffuse) else cov
    move = Affine(model.A, model.B, model.state_offset)
    signal = Affine(model.H, model.D, model.observation_offset, getattr(model, "coefficients", ()))
    ranks = [*move.ranks, *signal.ranks, *(density_ranks or map(np.ndim, jax.tree.leaves(density)))]
    batched = any(
        a.ndim != rank for a, rank in zip(jax.tree.leaves((move, signal, density)), ranks, strict=True)
    )
    return assembled(
        DensityModel,
        **dict.fromkeys(("R", "_log_density", "dt", "substeps")),
        **dict.fromkeys(("state_angles", "observation_angles", "state_rotations"), ()),
        _f=move,
        _h=Sensor(signal, density),
        Q=model.Q,
        initial_mean=model.initial_mean,
        initial_cov=start,
        _function_ranks=tuple(ranks) if batched else (),
    )


class Affine(eqx.Module):
    """`coefficients` are the states that the inputs multiply, as in a regression."""

    matrix: Any
    drive: Any
    offset: Any
    coefficients: tuple[tuple[int, ...], ...] = eqx.field(static=True, default=())

    @property
    def ranks(self) -> list[int]:
        """Those of its leaves, without batch axes."""
        return [rank for a, rank in ((self.matrix, 2), (self.drive, 2), (self.offset, 1)) if a is not None]

    @full_precision
    def __call__(self, x: Float[Array, " n"], u: Float[Array, " l"] | None) -> Float[Array, " rows"]:
        value = self.matrix @ x + (0 if self.offset is None else self.offset)
        if self.drive is None:
            return value
        if u is None or len(u) != self.drive.shape[1]:
            raise ValueError(
                f"The model takes {self.drive.shape[1]} input(s), so u must have as many columns."
            )
        return value + (self.drive + x[np.array(self.coefficients)] if self.coefficients else self.drive) @ u


class Sensor(eqx.Module):
    """The readings' law given the state. Calling it gives their mean."""

    signal: Affine
    density: Any

    def __call__(self, x: Float[Array, " n"], u: Float[Array, " l"] | None) -> Float[Array, " m"]:
        return self.density.mean(self.signal(x, u))

    def cov(self, x: Float[Array, " n"], u: Float[Array, " l"] | None) -> Float[Array, "m m"]:
        return jnp.diag(self.density.variance(self.signal(x, u)))

    def log_density(self, y: Float[Array, " m"], x: Float[Array, " n"], u: Float[Array, " l"] | None) -> Any:
        return self.density(y, self.signal(x, u))


# Where the model keeps the arrays that have these names in an `LDS`.
PATHS = {"A": "_f.matrix", "B": "_f.drive", "state_offset": "_f.offset", "density": "_h.density"}
PATHS |= {"H": "_h.signal.matrix", "D": "_h.signal.drive", "observation_offset": "_h.signal.offset"}


class DensityModel(Nonlinear):
    """What `with_density` gives. It holds each array once, under its name in the `LDS`, and has no `R`."""

    A, B, state_offset, density, H, D, observation_offset = map(property, map(attrgetter, PATHS.values()))

    @property
    def linear(self) -> LDS:
        """The model of the signal."""
        names = ("A", "B", "state_offset", "H", "D", "observation_offset", "Q", "initial_mean", "initial_cov")
        fields = {name: getattr(self, name) for name in names}
        fields["R"] = np.zeros((self.channels,) * 2, self.H.dtype)
        if coefficients := self._h.signal.coefficients:
            return unchecked_lds(fields | {"coefficients": coefficients}, RegressionLDS)
        return unchecked_lds(fields)

    @property
    def channels(self) -> int:
        return self.H.shape[-2]

    @property
    def log_density(self) -> Any:
        return self._h.log_density

    @property
    def sensor_noise(self) -> Any:
        return self._h.cov if self.R is None else self.R

    def __repr__(self) -> str:
        shown = eqx.is_array(self.H) and eqx.is_array(self.A)
        return f"with_density({self.linear!r}, {self.density!r})" if shown else eqx.tree_pformat(self)


def ready_made(model: Any) -> Density | None:
    """The model's density, if it is one of the library's."""
    return model.density if isinstance(model, DensityModel) and isinstance(model.density, Density) else None
