"""What a linear model hands to the verbs."""

import dataclasses

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int

from jplg.core.backend import AnyArray
from jplg.core.factored import Factored
from jplg.core.pytrees import quick_pytree
from jplg.models.batches import Indexable
from jplg.models.markers import PerStep, values


@quick_pytree("skyline")
@dataclasses.dataclass(frozen=True, eq=False)
class Readout:
    """A PLG's predictive state in terms of the predicted state x of its realisation.

    Its mean is `matrix @ E[x] + offset` and its covariance `matrix @ Cov[x] @ matrix.T + cov`.
    """

    matrix: Float[Array, "*#batch z n"]
    offset: Float[Array, "..."]
    cov: Float[Array, "..."]
    skyline: tuple[tuple[int, int], ...] = ()

    def mean_of(self, mean: Float[AnyArray, "... n"]) -> Float[AnyArray, "... z"]:
        return (self.matrix * mean[..., None, :]).sum(-1) + self.offset

    def cov_of(self, state: Factored) -> Float[Array, "... z z"]:
        # Mapping the root, not the covariance, keeps the accuracy of an ill-conditioned skyline.
        slack = None if state.slack is None else self.matrix @ state.slack @ self.matrix.mT
        return Factored(self.matrix @ state.root, slack).cov + self.cov


class StateSpace(eqx.Module):
    """A linear-Gaussian model with factored covariances. Batch axes come first and broadcast.

    Attributes:
        noise: The joint covariance of (v, w), the m rows of v first.
        correlated: False only if v and w are known to be independent.
        noise_varies: Whether `noise` has a time axis after its batch axes.
        diffuse: Columns that span the directions in which the first state has infinite variance.
        status: A failure found while factoring.
    """

    A: Float[Array, "..."] | PerStep
    H: Float[Array, "..."] | PerStep
    initial_mean: Float[Array, "..."]
    initial: Factored
    noise: Factored
    B: Float[Array, "..."] | PerStep | None = None
    D: Float[Array, "..."] | PerStep | None = None
    state_offset: Float[Array, "..."] | PerStep | None = None
    observation_offset: Float[Array, "..."] | PerStep | None = None
    readout: Readout | None = None
    diffuse: Float[Array, "n q"] | None = None
    status: Int[Array, "..."] | None = None
    correlated: bool = eqx.field(static=True, default=True)
    noise_varies: bool = eqx.field(static=True, default=False)

    @property
    def channels(self) -> int:
        return values(self.H).shape[-2]

    @property
    def steps(self) -> int | None:
        """The length of the model's `PerStep` arrays."""
        arrays = {2: (self.A, self.H, self.B, self.D), 1: (self.state_offset, self.observation_offset)}
        counts = (
            a.array.shape[-core - 1]
            for core, group in arrays.items()
            for a in group
            if isinstance(a, PerStep)
        )
        return self.noise.root.shape[-3] if self.noise_varies else next(counts, None)


class LinearModel(Indexable):
    """The base of `LDS` and `PLG`, and of a linear model of your own.

    Give a subclass its parameters as array fields, and a method `to_lds`. Every function that takes a linear
    model then takes it, and gradients come back by those parameters.

    Example:
        >>> class Decay(jplg.LinearModel):
        ...     rate: jax.Array
        ...
        ...     def to_lds(self):
        ...         return jplg.LDS(A=jnp.exp(-self.rate), H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.filter(Decay(jnp.array(0.1)), [2.0]).mean[0, 0]:.1f}")
        1.0
    """

    def to_lds(self) -> "LinearModel":
        """The same model as an `LDS`."""
        raise TypeError(f"{type(self).__name__} must define to_lds(), which gives the same model as an LDS.")

    @property
    def dim(self) -> int:
        """The number of states."""
        return jax.eval_shape(lambda: self.state_space()).initial_mean.shape[-1]

    def state_space(self) -> StateSpace:
        """The model as the verbs run it."""
        return self.to_lds().state_space()

    def check(self) -> None:
        """Raise if the model is malformed. Verbs call this, since optimisers bypass constructors."""
        if type(self).state_space is LinearModel.state_space:
            self.to_lds().check()


class Prefactored(LinearModel):
    """A linear model whose covariances have been factored already."""

    space: StateSpace

    def state_space(self) -> StateSpace:
        return self.space
