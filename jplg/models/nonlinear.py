"""The nonlinear state-space model."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.backend import AnyArray
from jplg.core.checks import ArrayInput, check_count, check_covariance, check_finite, readable
from jplg.core.geometry import Geometry
from jplg.core.matrices import require
from jplg.core.precision import public_builder
from jplg.core.pytrees import replaced
from jplg.models.batches import Indexable
from jplg.models.fields import check_fields, read_fields
from jplg.models.flow import Flow, FlowNoise
from jplg.models.functions import NonAdditive, check_signature, hold, release
from jplg.models.markers import Diagonal, Diffuse, PerStep, Stationary, as_checked, dense, values

_AXES = {"initial_mean": "n", "initial_cov": "nn", "Q": "nn", "R": "mm", "dt": ""}


class Nonlinear(Indexable):
    """A state-space model whose dynamics and sensors are functions.

        x[0] ~ N(initial_mean, initial_cov)     the state at the first observation
        y[t]   = h(x[t], u[t]) + v[t]           Cov v = R
        x[t+1] = f(x[t], u[t]) + w[t]           Cov w = Q

    The arrays inside `f` and `h` are leaves and the rest is static, so the model passes through plain
    `jax.jit` and `jax.grad` with lambdas and Equinox networks alike. Leading axes of the other arrays are
    batch axes; for a batch of functions, use `stack` or `jax.vmap`.

    Args:
        f: `f(x, u)` on one state. `u` is `None` when there are no inputs. Wrap it in `NonAdditive` if it
            takes its noise as an argument.
        h: `h(x, u)`, likewise. With `R`, it may be left out of a model that is only propagated.
        Q: A covariance, a `PerStep` of them, or a function `Q(x, u)` for noise that depends on the state.
        R: Likewise.
        initial_mean: The mean of the first state, `(..., n)`.
        initial_cov: Its covariance, `(..., n, n)`, which may be singular, as `Q` and `R` may. Each
            may be a `Diagonal`. For `Laplace`, this may be `Diffuse`.
        state_angles: The indices of the states that are angles, in radians.
        observation_angles: Those of the readings that are.
        state_rotations: The index at which each unit quaternion in the state begins, scalar first. It takes
            four entries of a state and three rows of a covariance: a rotation vector in the body's frame.
        observation_rotations: Likewise for the readings, whose sign does not matter. Each takes four columns
            of `y`, and three rows of `R` and of an innovation.
        log_density: `log_density(y, x, u)`, the log density of the readings where that is not Gaussian: one
            value for each channel, or one for the row. `Particles` and `Laplace` use it in place of N(h, R).
        dt: For a model in continuous time, the length of a step, or a `PerStep` of them. `f` is then the
            drift, and `Q` the covariance per unit of time. `discretize` builds such a model.
        substeps: With `dt`, into how many parts the integration cuts each step.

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
    initial_mean: Float[AnyArray, "... n"]
    initial_cov: Any
    _log_density: Any
    state_angles: tuple[int, ...] = eqx.field(static=True)
    observation_angles: tuple[int, ...] = eqx.field(static=True)
    state_rotations: tuple[int, ...] = eqx.field(static=True)
    dt: Float[AnyArray, "..."] | PerStep | None
    substeps: int | None = eqx.field(static=True)
    # If the arrays inside the functions may have batch axes, how many other axes each has.
    _function_ranks: tuple[int, ...] = eqx.field(static=True)
    # Within one online step: the factors of Q and R, by name, if they were known before it was traced.
    _factors: dict[str, Any] | None = None
    observation_rotations: tuple[int, ...] = eqx.field(static=True, default=())

    core_axes: ClassVar[dict[str, str]] = _AXES
    fixed_fields: ClassVar[tuple[str, ...]] = ("dt",)
    float_fields: ClassVar[tuple[str, ...]] = tuple(_AXES)

    def __init__(
        self,
        *,
        f: Callable[..., ArrayInput],
        h: Callable[..., ArrayInput] | None = None,
        Q: ArrayInput,
        R: ArrayInput = None,
        initial_mean: ArrayInput,
        initial_cov: ArrayInput,
        state_angles: ArrayInput = (),
        observation_angles: ArrayInput = (),
        state_rotations: ArrayInput = (),
        observation_rotations: ArrayInput = (),
        log_density: Callable[..., ArrayInput] | None = None,
        dt: ArrayInput | None = None,
        substeps: int = 10,
    ) -> None:
        _check_function("f", f)
        if h is not None:
            _check_function("h", h)
        if log_density is not None:
            check_signature("log_density", log_density, "y", "x", "u")
        given = {"initial_mean": initial_mean, "initial_cov": initial_cov, "Q": Q, "R": R, "dt": dt}
        for name, value in given.items():
            refused = Stationary if name == "initial_cov" else Diffuse | Stationary
            varies = isinstance(value.variances if isinstance(value, Diagonal) else value, PerStep)
            if isinstance(value, refused) or (varies and "initial" in name):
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
        self.state_rotations = tuple(sorted(_read_angles("state_rotations", state_rotations)))
        self.observation_rotations = tuple(
            sorted(_read_angles("observation_rotations", observation_rotations))
        )
        self.substeps = None if dt is None else check_count("substeps", substeps)
        self._function_ranks = ()
        self.check()

    @property
    def f(self) -> Any:
        """The dynamics over one step. If steps differ in length, see `at`."""
        if self.dt is None:
            return release(self._f)
        if isinstance(self.dt, PerStep) or np.ndim(self.dt):
            raise ValueError("This model has several step lengths, and so no single f. Use model.at(step).f.")
        return self.flow(self.dt)

    @property
    def drift(self) -> Any:
        """The rate of change of the state, for a model in continuous time."""
        return None if self.dt is None else release(self._f)

    @property
    def h(self) -> Any:
        """The sensors."""
        return release(self._h)

    @property
    def log_density(self) -> Any:
        """The log density of the readings, if that is not Gaussian."""
        return release(self._log_density)

    @property
    def sensor_noise(self) -> Any:
        """`R`, unless a subclass derives it."""
        return self.R

    @property
    def dim(self) -> int:
        """The number of states."""
        return self.initial_mean.shape[-1]

    @property
    def freedom(self) -> int:
        """The number of rows of the state's covariance: `dim`, less one for each quaternion."""
        return self.dim - len(self.state_rotations)

    @property
    def geometry(self) -> Geometry:
        """How states are added to and subtracted."""
        return Geometry(self.state_angles, self.state_rotations)

    @property
    def sensor_geometry(self) -> Geometry:
        """How readings are."""
        return Geometry(self.observation_angles, self.observation_rotations)

    @property
    def steps(self) -> int | None:
        """The length of the `PerStep` arrays, if there are any."""
        noises = ((a.variances, 1) if isinstance(a, Diagonal) else (a, 2) for a in (self.Q, self.R))
        fields = (*noises, (self.dt, 0))
        return next((a.array.shape[-core - 1] for a, core in fields if isinstance(a, PerStep)), None)

    @property
    def channels(self) -> int | None:
        """The number of readings a step, unless only calling `h` can tell."""
        unknown = self.R is None or callable(self.R) or isinstance(self._h, NonAdditive)
        if unknown:
            return None
        return (self.R.array if isinstance(self.R, PerStep) else self.R).shape[-1] + len(
            self.observation_rotations
        )

    def flow(self, dt: Float[Array, ""]) -> Flow:
        """For a model in continuous time, the function `(x, u)` that gives the state a time `dt` later."""
        assert self.substeps is not None
        return Flow(self._f, dt, self.substeps, self.geometry)

    @public_builder
    def at(self, step: ArrayInput) -> "Nonlinear":
        """The model of one step, which may be traced: constant in time, discrete, and with `Q` per step."""

        def row(field: Any, core: int) -> Any:
            return (
                jnp.take(field.array, step, -core - 1, mode="clip") if isinstance(field, PerStep) else field
            )

        Q, R, dt = row(dense(self.Q), 2), row(dense(self.R), 2), row(self.dt, 0)
        if dt is None:
            return replaced(self, Q=Q, R=R)
        if dt.ndim or (not callable(Q) and Q.ndim > 2):
            raise ValueError("at() needs a dt and a Q without batch axes. For a batch of them, use jax.vmap.")
        flow = self.flow(dt)
        return replaced(self, _f=flow, Q=FlowNoise(flow, Q), R=R, dt=None, substeps=None)

    def check(self) -> None:
        """Raise if the model is malformed. Verbs call this, since optimisers bypass constructors."""
        arrays = {name: field for name in _AXES if not callable(field := getattr(self, name))}
        for name in ("initial_mean", "initial_cov", "Q"):
            if getattr(self, name) is None:
                raise TypeError(f"{name} must be an array, got None.")
        if (self._h is None) != (self.sensor_noise is None):
            raise TypeError(f"h and R go together, but {'R' if self.R is None else 'h'} is None.")
        for name, noise, function in (("f", "Q", self._f), ("h", "R", self._h)):
            if isinstance(function, NonAdditive) and noise not in arrays:
                raise TypeError(
                    f"{noise} must be an array, as {name} is NonAdditive; scale the noise in {name}."
                )
        if isinstance(self._f, NonAdditive) and self.dt is not None:
            raise TypeError(
                "A drift cannot be NonAdditive. Let Q be a function Q(x, u) that scales the noise."
            )
        axes = _AXES | ({"initial_cov": "dd", "Q": "dd"} if self.state_rotations else {})
        axes |= {"Q": "ll"} if isinstance(self._f, NonAdditive) else {}
        if isinstance(self.initial_cov, Diffuse):
            arrays["initial_cov"], axes["initial_cov"] = _rest(self.initial_cov, self.dim), "rr"
        for name in ("initial_cov", "Q", "R"):
            if isinstance(field := arrays.get(name), Diagonal):
                arrays[name], axes[name] = field.variances, axes[name][0]
                if readable(variances := values(field.variances)):
                    require(~(np.asarray(variances) < 0), f"{name} must have no negative variance.")
        check_fields(axes, arrays)
        self._check_rotations()
        if arrays.get("R") is not None:
            R = as_checked(self.R)
            arrays["R"] = R.variances if isinstance(R, Diagonal) else R
        for name, field in arrays.items():
            if field is not None:
                (check_covariance if len(axes[name]) == 2 else check_finite)(name, values(field))
        if self.dt is not None:
            check_lengths(values(self.dt))
        check_angles("state_angles", self.state_angles, self.dim)
        if self.channels is not None:
            check_sensors(self.sensor_geometry, self.channels)
        if self.observation_rotations and self._log_density is not None:
            raise ValueError(
                "A log_density gets the readings as they are, so it takes no observation_rotations."
            )

    def _check_rotations(self) -> None:
        if not self.state_rotations:
            return
        _check_places("state_rotations", self.geometry, self.dim, "states")
        if not isinstance(self.initial_cov, Diffuse) and self.initial_cov.shape[-1] != self.freedom:
            raise ValueError(
                f"initial_cov and Q must have {self.freedom} rows, as each quaternion takes three: a "
                f"rotation vector. Got {self.initial_cov.shape[-1]}."
            )
        check_quaternions("initial_mean", self.initial_mean, self.state_rotations)


def check_sensors(geometry: Geometry, channels: int) -> None:
    check_angles("observation_angles", geometry.angles, channels)
    _check_places("observation_rotations", geometry, channels, "channels (each takes three rows of R)")


def _check_places(name: str, geometry: Geometry, size: int, what: str) -> None:
    taken = [start + k for start in geometry.rotations for k in range(4)]
    if max(taken, default=0) >= size or len({*taken} - {*geometry.angles}) < len(taken):
        raise ValueError(
            f"Each of {name} must begin four of the {size} {what}, which belong to no other rotation or "
            f"angle; got {geometry.rotations}."
        )


def check_quaternions(name: str, state: Float[AnyArray, "... n"], rotations: tuple[int, ...]) -> None:
    for start in rotations if readable(state) else ():
        require(
            np.asarray(state)[..., start : start + 4].any(-1),
            f"{name}[{start}:{start + 4}] must be a quaternion, such as [1, 0, 0, 0]; got zeros.",
        )


def _rest(start: Diffuse, dim: int) -> Any:
    """The covariance of the states that are not diffuse."""
    diffuse, others = start.split(dim)
    found = None if start.rest is None else getattr(start.rest, "shape", ())[-2:]
    if diffuse[-1] >= dim or found != ((len(others),) * 2 if others else None):
        raise ValueError(
            f"Diffuse's states must be below the dimension {dim}, and its rest an array with the covariance "
            f"of the other {len(others)} states; got {start.states} and {start.rest}."
        )
    return start.rest


def check_lengths(dt: Float[AnyArray, "..."]) -> None:
    if readable(dt):
        require(
            np.asarray(dt) >= 0,
            "dt has a negative step; steps must be at least 0, so sort the readings by time.",
        )


def check_angles(name: str, angles: tuple[int, ...], size: int) -> None:
    if angles and max(angles) >= size:
        raise ValueError(f"{name} must be indices below {size}, got {angles}.")


def _check_function(name: str, function: Any) -> None:
    if not isinstance(function, NonAdditive):
        check_signature(name, function, "x", "u")


def _read_angles(name: str, angles: ArrayInput) -> tuple[int, ...]:
    return tuple(check_count(f"Each of {name}", index, 0) for index in np.ravel(angles).tolist())
