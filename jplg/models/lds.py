"""The linear dynamical system."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jplg.core.checks import ArrayInput, check_covariance, check_finite, readable
from jplg.core.factored import Factored, factor_frozen
from jplg.core.lyapunov import lyapunov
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
        initial, status = self._start()
        diffuse = None
        if isinstance(self.initial_cov, Diffuse):
            diffuse = jnp.eye(self.dim, dtype=joint.dtype)[:, np.array(self.initial_cov.split(self.dim)[0])]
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

    def _start(self) -> tuple[Factored, Int[Array, "..."]]:
        """The finite part of the first state's covariance."""
        states, cov = self._finite_start()
        A, Q = (with_time(a, 2)[..., 0, :, :] for a in (self.A, self.Q))
        unstable = jnp.array(False)
        if isinstance(cov, Stationary):
            block = (..., states[:, None], states)
            cov, stable = lyapunov(A[block], Q[block])
            driven = jnp.delete(A[..., states, :], states, -1, assume_unique_indices=True) != 0
            unstable = ~stable | driven.any((-2, -1))
        if len(states) < self.dim:
            select = jnp.eye(self.dim, dtype=A.dtype)[:, states]
            cov = select @ select.T if cov is None else select @ cov @ select.T
        initial, valid = factor_frozen(cov)
        return initial, first(flag(unstable, Status.UNSTABLE), flag(~valid, Status.INVALID_MODEL))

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
