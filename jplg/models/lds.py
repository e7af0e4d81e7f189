"""The linear dynamical system."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jplg._jax.vanishing import change
from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import ArrayInput, check_covariance, check_finite, full_precision, readable
from jplg.core.factored import Factored, factor_frozen
from jplg.core.lyapunov import solve_stable, stationary_root
from jplg.core.status import Status, first, flag
from jplg.models.fields import check_fields, read_fields
from jplg.models.markers import Diffuse, PerStep, Stationary, values, with_time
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
    `Stationary()`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=0.1, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(f"{jplg.filter(level, [4.0, 6.0]).mean[-1, 0]:.3f}")
        5.048
    """

    A: Float[Array, "... n n"] | PerStep
    H: Float[Array, "... m n"] | PerStep
    Q: Float[Array, "... n n"] | PerStep
    R: Float[Array, "... m m"] | PerStep
    initial_mean: Float[Array, "... n"]
    initial_cov: Float[Array, "... n n"] | Diffuse | Stationary
    B: Float[Array, "... n l"] | PerStep | None
    D: Float[Array, "... m l"] | PerStep | None
    state_offset: Float[Array, "... n"] | PerStep | None
    observation_offset: Float[Array, "... m"] | PerStep | None
    cross_cov: Float[Array, "... n m"] | PerStep | None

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
            setattr(self, name, value)

    def __check_init__(self) -> None:
        self.check()

    @property
    def dim(self) -> int:
        """The number of states."""
        return values(self.A).shape[-1]

    @property
    def steps(self) -> int | None:
        """The length of the `PerStep` arrays, if there are any."""
        fields = ((getattr(self, name), len(axes)) for name, axes in AXES.items())
        return next((a.array.shape[-core - 1] for a, core in fields if isinstance(a, PerStep)), None)

    def check(self) -> None:
        fields = {name: getattr(self, name) for name in AXES}
        for name, field in fields.items():
            if field is None and name in list(AXES)[:6]:
                raise TypeError(f"{name} must be an array, got None.")
            if isinstance(field, PerStep) and name.startswith("initial"):
                raise TypeError(f"{name} describes the first step only, so it cannot be PerStep.")
        if isinstance(self.initial_cov, Diffuse | Stationary):
            del fields["initial_cov"]
        check_fields(AXES, fields)
        for name, field in fields.items():
            if field is not None:
                (check_covariance if name in ("Q", "R", "initial_cov") else check_finite)(name, values(field))
        if self.cross_cov is not None and all(readable(values(a)) for a in (self.Q, self.R, self.cross_cov)):
            check_covariance("The joint covariance of R, cross_cov and Q", self._joint_noise(np))
        self._check_start()

    def to_lds(self) -> "LDS":
        """The model itself."""
        return self

    def state_space(self) -> StateSpace:
        varies = any(isinstance(a, PerStep) for a in (self.Q, self.R, self.cross_cov))
        joint = self._joint_noise(jnp)
        noise, valid = factor_frozen(joint if varies else joint[..., 0, :, :])
        if self.starts_stationary:
            root, slack, status = map(jnp.asarray, self.stationary_start())
            initial = Factored(root, slack, lower=True)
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

    def _finite_start(self) -> tuple[np.ndarray, Any]:
        """The states that are not diffuse, and their covariance or `Stationary()`."""
        if isinstance(self.initial_cov, Diffuse):
            return np.array(self.initial_cov.split(self.dim)[1], int), self.initial_cov.rest
        return np.arange(self.dim), self.initial_cov

    @property
    def starts_stationary(self) -> bool:
        """Whether any states start from their stationary covariance."""
        return isinstance(self._finite_start()[1], Stationary)

    def diffuse_directions(self) -> Float[np.ndarray, "n q"]:
        """A column of the identity for each diffuse state."""
        return np.delete(np.eye(self.dim, dtype=self.initial_mean.dtype), self._finite_start()[0], 1)

    def finite_initial_cov(self) -> Float[AnyArray, "... n n"]:
        """The first state's covariance, if it is given, with the identity or zeros for diffuse states."""
        cov = self._finite_start()[1]
        return np.eye(self.dim, dtype=self.initial_mean.dtype) if cov is None else self._embedded(cov)

    def stationary_start(self) -> tuple[AnyArray, AnyArray, Int[AnyArray, "..."]]:
        """The root and slack of the first state's covariance, if that is stationary, and a status."""
        states = self._finite_start()[0]
        A, Q = (with_time(a, 2)[..., 0, :, :][..., states, :] for a in (self.A, self.Q))
        root, slack, status = _stationary(A[..., states], Q[..., states])
        xp, others = namespace(A), np.setdiff1d(np.arange(self.dim), states)
        driven = (A[..., others] != 0).any((-2, -1))
        status = xp.where(driven, np.int32(Status.UNSTABLE), status)
        return self._embedded(root), self._embedded(slack), status

    def _embedded(self, block: AnyArray) -> AnyArray:
        """A matrix of the states that are not diffuse, among zeros for those that are."""
        states = self._finite_start()[0]
        select = np.eye(self.dim, dtype=block.dtype)[:, states]
        return block if len(states) == self.dim else select @ block @ select.T

    def _check_start(self) -> None:
        states, cov = self._finite_start()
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
    model = object.__new__(kind)
    for name, value in (dict.fromkeys(AXES) | fields).items():
        object.__setattr__(model, name, value)
    return model


def is_plain(model: Any) -> bool:
    """Whether a model is an LDS whose fields say all that there is to say of it."""
    return isinstance(model, LDS) and type(model).state_space is LDS.state_space


def _stationary(A: AnyArray, Q: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """A lower-triangular root of the stationary covariance, its slack, and a status."""
    xp = namespace(A, Q)
    A, Q = xp.broadcast_arrays(A, Q)
    if xp is jnp:
        return _traced_stationary(A, Q)
    # The model has been checked, so Q is a covariance.
    deviation = np.sqrt(np.diagonal(Q, axis1=-2, axis2=-1), dtype=float)[..., None]
    variances, axes = np.linalg.eigh(Q / np.where(deviation * deviation.mT > 0, deviation * deviation.mT, 1))
    variances[variances < Q.shape[-1] * np.finfo(Q.dtype).eps] = 0
    with np.errstate(all="ignore"):
        root, stable = stationary_root(A.astype(float), deviation * axes * np.sqrt(variances)[..., None, :])
    signs = np.where(np.diagonal(root, axis1=-2, axis2=-1) < 0, -1, 1)[..., None, :]
    return (
        (root * signs).astype(A.dtype),
        np.zeros_like(A),
        np.where(stable, 0, Status.UNSTABLE).astype(np.int32),
    )


@jax.jit
@full_precision
def _traced_stationary(A: Array, Q: Array) -> tuple[Array, Array, Array]:
    noise, valid = factor_frozen(Q)
    root, stable = stationary_root(lax.stop_gradient(A), noise.root)
    cov = solve_stable(jnp.where(stable[..., None, None], A, 0), (Q + Q.mT) / 2)
    status = first(flag(~stable, Status.UNSTABLE), flag(~valid, Status.INVALID_MODEL))
    return lax.stop_gradient(root), change((cov + cov.mT) / 2), status
