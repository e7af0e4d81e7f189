"""What a linear model hands to the verbs."""

import abc
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, Int

from jplg.core.factored import Factored
from jplg.core.printing import Printable
from jplg.models.markers import PerStep


class Readout(eqx.Module):
    """A PLG's predictive state in terms of the predicted state x of its realisation.

    Its mean is `matrix @ E[x] + offset` and its covariance `matrix @ Cov[x] @ matrix.T + cov`.
    """

    matrix: Float[Array, "*#batch z n"]
    offset: Float[Array, "..."]
    cov: Float[Array, "..."]
    skyline: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def mean_of(self, mean: Float[Array, "... n"]) -> Float[Array, "... z"]:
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


class LinearModel(Printable):
    """The base of `LDS` and `PLG`."""

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The number of states."""

    @abc.abstractmethod
    def state_space(self) -> StateSpace:
        """The model as the verbs run it."""

    def check(self) -> Any:
        """Raise if the model is malformed. Verbs call this, since optimisers bypass constructors."""
