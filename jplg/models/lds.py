"""The linear dynamical system."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import ArrayInput, check_covariance, check_finite, readable
from jplg.core.factored import factor_frozen
from jplg.core.lyapunov import stationary
from jplg.core.matrices import require
from jplg.core.pytrees import assembled, replaced
from jplg.core.status import Status, first, flag
from jplg.models.fields import check_fields, read_fields
from jplg.models.markers import Diagonal, Diffuse, PerStep, Stationary, as_checked, dense, values, with_time
from jplg.models.state_space import LinearModel, StateSpace

AXES = {
    "A": "nn",
    "H": "mn",
    "Q": "nn",
    "R": "mm",
    "initial_mean": "n",
    "initial_cov": "nn",
    "B": "nl",
    "D": "ml",
    "state_offset": "n",
    "observation_offset": "m",
    "cross_cov": "nm",
}


class LDS(LinearModel):
    """A linear dynamical system with Gaussian noise: the model of the Kalman filter.

        x[0] ~ N(initial_mean, initial_cov)                     the state at the first observation
        y[t]   = H x[t] + D u[t] + observation_offset + v[t]    Cov v = R
        x[t+1] = A x[t] + B u[t] + state_offset + w[t]          Cov w = Q,  Cov[w[t], v[t]] = cross_cov

    Covariances may be singular. Leading axes of any array are batch axes, a scalar stands for a 1 × 1
    matrix, and `PerStep` marks an array that varies in time. `initial_cov` may be `Diffuse()` or
    `Stationary()`. `R` may be `Diagonal(variances)`, which keeps many sensors cheap.

    Args:
        A: `(..., n, n)`, the dynamics.
        H: `(..., m, n)`, the sensors.
        Q: `(..., n, n)`, the covariance of the process noise.
        R: `(..., m, m)`, the covariance of the sensor noise.
        initial_mean: `(..., n)`.
        initial_cov: `(..., n, n)`, or a marker.
        B: `(..., n, l)`, the effect of the inputs on the next state.
        D: `(..., m, l)`, their effect on the reading of the same step.
        state_offset: `(..., n)`.
        observation_offset: `(..., m)`.
        cross_cov: `(..., n, m)`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0.1, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.filter(level, [4.0, 6.0]).mean[-1, 0]:.3f}")
        5.048
    """

    A: Float[AnyArray, "... n n"] | PerStep
    H: Float[AnyArray, "... m n"] | PerStep
    Q: Float[AnyArray, "... n n"] | PerStep
    R: Float[AnyArray, "... m m"] | PerStep | Diagonal
    initial_mean: Float[AnyArray, "... n"]
    initial_cov: Float[AnyArray, "... n n"] | Diffuse | Stationary
    B: Float[AnyArray, "... n l"] | PerStep | None
    D: Float[AnyArray, "... m l"] | PerStep | None
    state_offset: Float[AnyArray, "... n"] | PerStep | None
    observation_offset: Float[AnyArray, "... m"] | PerStep | None
    cross_cov: Float[AnyArray, "... n m"] | PerStep | None

    core_axes: ClassVar[dict[str, str]] = AXES
    float_fields: ClassVar[tuple[str, ...]] = tuple(AXES)

    def __init__(
        self,
        *,
        A: ArrayInput,
        H: ArrayInput,
        Q: ArrayInput,
        R: ArrayInput,
        initial_mean: ArrayInput,
        initial_cov: ArrayInput,
        B: ArrayInput | None = None,
        D: ArrayInput | None = None,
        state_offset: ArrayInput | None = None,
        observation_offset: ArrayInput | None = None,
        cross_cov: ArrayInput | None = None,
    ) -> None:
        given = (A, H, Q, R, initial_mean, initial_cov, B, D, state_offset, observation_offset, cross_cov)
        for name, value in read_fields(AXES, dict(zip(AXES, given, strict=True))).items():
            setattr(self, name, value if name == "R" else dense(value))

    def __check_init__(self) -> None:
        self.check()

    @property
    def dim(self) -> int:
        """The number of states."""
        return values(self.A).shape[-1]

    @property
    def channels(self) -> int:
        """The number of readings a step."""
        return values(self.H).shape[-2]

    @property
    def steps(self) -> int | None:
        """The length of the `PerStep` arrays, if there are any."""
        fields, axes = self._stored
        return next(
            (a.array.shape[-len(axes[k]) - 1] for k, a in fields.items() if isinstance(a, PerStep)), None
        )

    @property
    def _stored(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The fields and their axes, with its variances in the place of a `Diagonal`."""
        fields = {name: vars(self)[name] for name in AXES}
        if isinstance(self.R, Diagonal):
            return fields | {"R": self.R.variances}, AXES | {"R": "m"}
        return fields, AXES

    def check(self) -> None:
        fields, axes = self._stored
        for name, field in fields.items():
            if field is None and name in list(AXES)[:6]:
                raise TypeError(f"{name} must be an array, got None.")
            if isinstance(field, PerStep) and name.startswith("initial"):
                raise TypeError(f"{name} describes the first step only, so it cannot be PerStep.")
        if isinstance(self.initial_cov, Diffuse | Stationary):
            del fields["initial_cov"]
        check_fields(axes, fields)
        R = as_checked(self.R)
        fields["R"] = R.variances if isinstance(R, Diagonal) else R
        for name, field in fields.items():
            if field is not None:
                is_cov = name in ("Q", "R", "initial_cov") and len(axes[name]) == 2
                (check_covariance if is_cov else check_finite)(name, values(field))
        if isinstance(self.R, Diagonal) and readable(variances := values(fields["R"])):
            require(np.asarray(variances) >= 0, "R must have no negative variance.")
        if self.cross_cov is not None and all(
            map(readable, jax.tree.leaves((self.Q, self.R, self.cross_cov)))
        ):
            check_covariance(
                "The joint covariance of R, cross_cov and Q", replaced(self, R=R)._joint_noise(np)
            )
        self._check_start()

    def to_lds(self) -> "LDS":
        """The model itself, with a matrix in the place of a `Diagonal`."""
        if not isinstance(self.R, Diagonal):
            return self
        return eqx.tree_at(lambda model: model.R, self, dense(self.R))

    def state_space(self) -> StateSpace:
        varies = any(isinstance(dense(a), PerStep) for a in (self.Q, self.R, self.cross_cov))
        joint = self._joint_noise(jnp)
        noise, valid = factor_frozen(joint if varies else joint[..., 0, :, :])
        if self.starts_stationary:
            initial, status = stationary(*map(jnp.asarray, self.stationary_part()))
            initial = jax.tree.map(self.embedded, initial)
        else:
            initial, proper = factor_frozen(jnp.asarray(self.finite_initial_cov()))
            status = flag(~proper, Status.INVALID_MODEL)
        diffuse = jnp.asarray(self.diffuse_directions()) if isinstance(self.initial_cov, Diffuse) else None
        return StateSpace(
            A=self.A,
            H=self.H,
            initial_mean=self.initial_mean,
            initial=initial,
            noise=noise,
            B=self.B,
            D=self.D,
            state_offset=self.state_offset,
            observation_offset=self.observation_offset,
            diffuse=diffuse,
            status=first(flag(~(valid.all(-1) if varies else valid), Status.INVALID_MODEL), status),
            correlated=self.cross_cov is not None,
            noise_varies=varies,
        )

    def _joint_noise(self, xp: Any) -> Any:
        """Cov[(v, w)], with a time axis. NumPy keeps it concrete under `jit`, where JAX would not."""
        Q, R, N = (with_time(jax.tree.map(xp.asarray, a), 2) for a in (self.Q, self.R, self._cross_cov(xp)))
        lead = np.broadcast_shapes(Q.shape[:-2], R.shape[:-2], N.shape[:-2])
        blocks = [[R, N.mT], [N, Q]]
        return xp.block([[xp.broadcast_to(a, lead + a.shape[-2:]) for a in row] for row in blocks])

    def _cross_cov(self, xp: Any) -> Any:
        R = values(self.R)
        return xp.zeros((self.dim, R.shape[-1]), R.dtype) if self.cross_cov is None else self.cross_cov

    @property
    def _finite_start(self) -> tuple[np.ndarray, Any]:
        """The states that are not diffuse, and their covariance or `Stationary()`."""
        if isinstance(self.initial_cov, Diffuse):
            return np.array(self.initial_cov.split(self.dim)[1], int), self.initial_cov.rest
        return np.arange(self.dim), self.initial_cov

    @property
    def starts_stationary(self) -> bool:
        """Whether any states start from their stationary covariance."""
        return isinstance(self._finite_start[1], Stationary)

    def diffuse_directions(self) -> Float[np.ndarray, "n q"]:
        """A column of the identity for each diffuse state."""
        return np.delete(np.eye(self.dim, dtype=self.initial_mean.dtype), self._finite_start[0], 1)

    def finite_initial_cov(self) -> Float[AnyArray, "... n n"]:
        """The first state's covariance, if it is given, with zeros for diffuse states."""
        cov = self._finite_start[1]
        return np.zeros((self.dim,) * 2, self.initial_mean.dtype) if cov is None else self.embedded(cov)

    def stationary_part(self) -> tuple[Float[AnyArray, "*batch s s"], Float[AnyArray, "*batch s s"]]:
        """The first step's A and Q, for the states that start from their stationary covariance."""
        states = self._finite_start[0]
        A, Q = (with_time(a, 2)[..., 0, :, :] for a in (self.A, self.Q))
        if len(states) < self.dim:
            select = np.eye(self.dim, dtype=A.dtype)[states]
            # A state that a diffuse one drives has no stationary covariance.
            driven = (A * np.outer(select.sum(0), 1 - select.sum(0)) != 0).any((-2, -1), keepdims=True)
            A, Q = A[..., states[:, None], states], Q[..., states[:, None], states]
            A = namespace(A).where(driven, 2 * select @ select.T, A)
        A, Q = namespace(A, Q).broadcast_arrays(A, Q)
        return A, Q

    def embedded(self, block: Float[AnyArray, "... s s"]) -> Float[AnyArray, "... n n"]:
        """A matrix of the states that are not diffuse, among zeros for those that are."""
        states = self._finite_start[0]
        select = np.eye(self.dim, dtype=block.dtype)[:, states]
        return block if len(states) == self.dim else select @ block @ select.T

    def _check_start(self) -> None:
        states, cov = self._finite_start
        if isinstance(start := self.initial_cov, Diffuse):
            if start.states is not None and start.states[-1] >= self.dim:
                raise ValueError(
                    f"Diffuse's states must be below the dimension {self.dim}, got {start.states}."
                )
            size = (len(states),) * 2
            found = None if cov is None else size if isinstance(cov, Stationary) else cov.shape[-2:]
            if found != (size if len(states) else None):
                wanted = f"Stationary() or a covariance of shape {size}" if len(states) else "left out"
                raise ValueError(
                    f"Diffuse's rest must be {wanted}, for the other {len(states)} states; got {found}."
                )
            if cov is not None and not isinstance(cov, Stationary):
                check_covariance("Diffuse's rest", cov)
        if isinstance(cov, Stationary) and readable(values(self.A)):
            A = with_time(jax.tree.map(np.asarray, self.A), 2)[..., 0, :, :][..., states, :]
            if np.delete(A, states, -1).any():
                raise ValueError(
                    "Stationary() states must not be driven by Diffuse() ones, but A couples them."
                )
            if (radius := np.abs(np.linalg.eigvals(A[..., states])).max()) >= 1:
                raise ValueError(
                    "initial_cov=Stationary() needs stable dynamics, with every eigenvalue of A inside the "
                    f"unit circle; the largest has modulus {radius:.6g}. Use Diffuse() for unstable states."
                )


def unchecked_lds(fields: dict[str, Any], kind: type[LDS] = LDS) -> LDS:
    """A model of these very arrays, which may be NumPy's. If it is invalid, its filter's status says so."""
    return assembled(kind, **dict.fromkeys(AXES) | fields)


def is_plain(model: Any) -> bool:
    """Whether a model is an LDS whose fields say all that there is to say of it."""
    return isinstance(model, LDS) and type(model).state_space is LDS.state_space
