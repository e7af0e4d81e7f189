"""The predictive linear-Gaussian model."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jplg.core.backend import (
    AnyArray,
    namespace,
    numpy_or_jit,
    to_jax,
)
from jplg.core.checks import ArrayInput, concrete, full_precision, readable
from jplg.core.factored import Factored
from jplg.core.precision import public_builder
from jplg.core.pytrees import assembled
from jplg.core.status import Status
from jplg.models.batches import batch_shape
from jplg.models.lds import LDS
from jplg.models.plg import views
from jplg.models.plg.construction import build
from jplg.models.plg.conversion import realise_lds
from jplg.models.plg.realisation import (
    Dense,
    Realisation,
    Tangents,
    assemble,
    unchanged_arrays,
    with_noise_where,
)
from jplg.models.plg.skyline import Skyline, SkylineInput, as_skyline
from jplg.models.state_space import LinearModel, Readout, StateSpace


def _view(name: str, doc: str) -> Any:
    return property(public_builder(lambda self: to_jax(getattr(_parameters(self), name))), doc=doc)


class PLG(LinearModel):
    """A predictive linear-Gaussian model (Rudary and Singh), whose state is a prediction of the data.

    Z[t] collects the observations after step t that the skyline names. The state is its mean and covariance,
    given the past and with later actions at zero. Counting steps from 1, as the paper does,

        Z[0] ~ N(mu0, Sigma0)
        Z[t+1] = G Z[t] + L u[t+1] + state_offset + eta[t+1]      Cov eta = Sigma_eta,  Cov[Z, eta] = C_eta
        y[t+1] = J Z[t] + D u[t+1] + observation_offset           with Sigma_adj added to its covariance

    Every argument reads back as an attribute, equal up to rounding. These are views: the leaves of the pytree
    are a private, well-conditioned form that stays a valid PLG after any gradient step. To differentiate by
    the paper's parameters, call the constructor inside the function. Leading axes are batch axes.

    Args:
        skyline: `(lead, channel)` pairs in the order of the state, leads from 1 and channels from 0.
        G: `(n, n)`. The row of `(a, c)` copies `(a + 1, c)` if that is in the skyline, and is otherwise free.
        J: `(m, n)`. It picks `(1, c)` for a channel in the skyline. Other rows may use any column of lead 1.
        Sigma_eta: `(n, n)`, zero in the rows and columns that G copies.
        C_eta: `(n, n)`, zero in the columns of the rows that G copies.
        mu0: `(n,)`.
        Sigma0: `(n, n)`.
        Sigma_adj: `(m, m)`, symmetric and possibly indefinite. Zero by default. It is needed when some
            channel is not in the skyline.
        L: `(n, l)`, the effect of an action on the next state. Give this or `Gamma`, or neither.
        Gamma: `(tau, n, l)`, the paper's Gamma_1 to Gamma_tau, where tau is the longest lead.
        D: `(m, l)`.
        state_offset: `(n,)`.
        observation_offset: `(m,)`. `filter` reports the coming observations with all offsets included.

    Raises:
        ValueError: If the parameters do not fit the skyline, or would lead to a negative variance. If they
            are traced, the verbs report a failed `status` and a log-likelihood of `-inf` instead.

    Example:
        >>> import jplg
        >>> jplg.PLG(skyline=[(1, 0)], G=0, J=1, Sigma_eta=1.25, C_eta=0.5, mu0=0, Sigma0=1.25)  # an MA(1)
        PLG(dim=1, channels=1, inputs=0, skyline=((1, 0),))
    """

    skyline: Skyline = eqx.field(static=True)
    _realisation: Realisation
    # Only a model built from traced arrays has derivatives to pass on.
    _tangents: Tangents | None
    # These two change the views but not the distribution: see `views.parameters`.
    _adjustment: Float[AnyArray, "..."] | None
    _offsets_apart: bool = eqx.field(static=True)

    core_axes: ClassVar[dict[str, str]] = {"_tangents": "nn", "_adjustment": "kk"}

    @full_precision
    def __init__(
        self,
        *,
        skyline: SkylineInput,
        G: ArrayInput,
        J: ArrayInput,
        Sigma_eta: ArrayInput,
        C_eta: ArrayInput,
        mu0: ArrayInput,
        Sigma0: ArrayInput,
        Sigma_adj: ArrayInput | None = None,
        L: ArrayInput | None = None,
        Gamma: ArrayInput | None = None,
        D: ArrayInput | None = None,
        state_offset: ArrayInput | None = None,
        observation_offset: ArrayInput | None = None,
    ) -> None:
        required = dict(G=G, J=J, Sigma_eta=Sigma_eta, C_eta=C_eta, mu0=mu0, Sigma0=Sigma0)
        optional = dict(Sigma_adj=Sigma_adj, L=L, Gamma=Gamma, D=D)
        offsets = dict(state_offset=state_offset, observation_offset=observation_offset)
        self.skyline = as_skyline(skyline)
        self._realisation, self._tangents, self._adjustment = build(
            self.skyline, {**required, **optional, **offsets}
        )
        self._offsets_apart = state_offset is not None or observation_offset is not None

    @classmethod
    @public_builder
    def from_lds(cls, lds: LDS, *, skyline: SkylineInput | None = None) -> "PLG":
        """The PLG that gives the observations the same distribution as an LDS: the paper's Theorem 1.

        States that can never be seen are dropped, so the dimension may fall. The offsets are counted in the
        predictive state, so `mu0` is the mean of the first observations. It is differentiable.

        Args:
            lds: A model that is constant in time, with no diffuse start.
            skyline: By default it is filled lead by lead with the most informative channels. That needs
                values, so a traced model needs a skyline: pass that of an example converted beforehand.

        Raises:
            ValueError: If the model has no PLG, or none on this skyline. For a traced model the verbs report
                a failed `status` instead.
        """
        realisation, tangents, skyline = realise_lds(lds, skyline)
        return cls._of(skyline, realisation, tangents)

    @public_builder
    def to_lds(self) -> LDS:
        """An LDS of the same dimension with the same distribution. In general its noises are correlated."""
        return LDS(**_lds_arrays(self))

    G = _view("G", "The dynamics of the coming observations, `(n, n)`.")
    J = _view("J", "The map from the state to the next observation, `(m, n)`.")
    Sigma_eta = _view("Sigma_eta", "The covariance of the noise eta, `(n, n)`.")
    C_eta = _view("C_eta", "Cov[Z[t], eta[t+1]], `(n, n)`.")
    mu0 = _view("mu0", "The mean of the first state, `(n,)`.")
    Sigma0 = _view("Sigma0", "The covariance of the first state, `(n, n)`.")
    Sigma_adj = _view("Sigma_adj", "The variance adjustment, `(m, m)`; zero for a standard PLG.")
    L = _view("L", "The effect of an action on the next state, `(n, l)`, or None.")
    Gamma = _view("Gamma", "The effects of the next tau actions on the top rows, `(tau, n, l)`, or None.")
    D = _view("D", "The effect of an action on the observation of its own step, `(m, l)`, or None.")
    state_offset = _view("state_offset", "The constant added to the state at each step, `(n,)`, or None.")
    observation_offset = _view(
        "observation_offset", "The constant added to each observation, `(m,)`, or None."
    )

    @property
    def dim(self) -> int:
        """The size of the state."""
        return len(self.skyline)

    def state_space(self) -> StateSpace:
        """The form on which the verbs work, with the map from its state to the predictive state."""
        space, readout, status = to_jax(_state_space(self))
        _, initial, noise = (
            (None,) * 3 if self._tangents is None or concrete(self) else self._tangents.unmoved()
        )
        return StateSpace(
            H=space.H,
            initial=Factored(space.initial_root, initial),
            noise=Factored(space.noise_root, noise),
            readout=Readout(*readout, self.skyline),  # type: ignore[call-arg]
            status=status,
            **unchanged_arrays(space),
        )

    def check(self) -> None:
        """Raise if a known value is not finite, which is the mark of an invalid model built under jit."""
        for name, array in vars(self._realisation).items():
            if array is not None and readable(array) and not np.isfinite(np.asarray(array)).all():
                raise ValueError(
                    f"The PLG's stored {name} must be finite, got NaN or infinity. An optimiser diverged, or "
                    "the model was built from invalid traced arguments: build it outside jit for the reason."
                )

    @property
    def realisation(self) -> Realisation:
        """The stored form, for the library's own estimators. It is not part of the public interface."""
        return self._realisation

    @classmethod
    def from_realisation(cls, realisation: Realisation, skyline: Skyline) -> "PLG":
        """Wrap a realisation, which needs no check. It is not part of the public interface."""
        return cls._of(skyline, realisation)

    @classmethod
    def _of(
        cls,
        skyline: Skyline,
        realisation: Realisation,
        tangents: Tangents | None = None,
        adjustment: Array | None = None,
        offsets_apart: bool = False,
    ) -> "PLG":
        names = (field.name for field in dataclasses.fields(cls))
        values = (skyline, realisation, tangents, adjustment, offsets_apart)
        return assembled(cls, **dict(zip(names, values, strict=True)))

    def __repr__(self) -> str:
        if (
            not all(eqx.is_inexact_array(leaf) for leaf in jax.tree.leaves(self))
            or self._realisation.A is None
        ):
            return eqx.tree_pformat(self)  # a tree of something else, such as flags or optimiser labels
        stored = self._realisation
        channels = stored.H.shape[-2] + (0 if stored.mixing is None else stored.mixing.shape[-2])
        inputs = next((matrix.shape[-1] for matrix in (stored.B, stored.D) if matrix is not None), 0)
        batch = f", batch={batch_shape(stored)}" if batch_shape(stored) else ""
        return f"PLG(dim={self.dim}, channels={channels}, inputs={inputs}, skyline={self.skyline}{batch})"


@numpy_or_jit
def _state_space(model: PLG) -> tuple[Dense, tuple[AnyArray, ...], AnyArray]:
    xp = namespace(model)
    valid = xp.isfinite(model._realisation.noise_root).all(axis=(-2, -1))
    space = assemble(with_noise_where(model._realisation, valid, 0.0), model.skyline, model._tangents)
    rounded = (model._realisation.noise_root == np.inf).all(axis=(-2, -1))
    cause = xp.where(rounded, Status.ROUNDING.value, Status.INVALID_MODEL.value)
    status = xp.where(valid, Status.OK.value, cause).astype(np.int32)
    return space, views.readout(space, model.skyline, model._adjustment), status


@numpy_or_jit
def _lds_arrays(model: PLG) -> dict[str, AnyArray | None]:
    space = assemble(model._realisation, model.skyline, model._tangents)
    m, noise = space.H.shape[-2], space.noise_cov
    noises = dict(R=noise[..., :m, :m], cross_cov=noise[..., m:, :m], Q=noise[..., m:, m:])
    return dict(H=space.H, initial_cov=space.initial_cov, **noises, **unchanged_arrays(space))


@numpy_or_jit
def _parameters(model: PLG) -> views.Parameters:
    space = assemble(model._realisation, model.skyline, model._tangents)
    return views.parameters(
        space, model.skyline, model._realisation.mixing, model._adjustment, model._offsets_apart
    )
