"""A model that moves between regimes."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jplg.core.backend import AnyArray
from jplg.core.checks import ArrayInput, check_finite, readable
from jplg.core.geometry import Geometry
from jplg.core.precision import public
from jplg.core.pytrees import replaced
from jplg.models.batches import Indexable
from jplg.models.fields import read_fields
from jplg.models.lds import LDS
from jplg.models.markers import Diffuse, PerStep
from jplg.models.nonlinear import Nonlinear
from jplg.models.regression import RegressionLDS
from jplg.models.state_space import LinearModel

IMPOSSIBLE = -1e30
"""The logarithm of zero. It is finite, so that derivatives are."""

_SUM_TOLERANCE = 1e-5
_SQUARINGS = 50


_AXES = {"transition": "kk", "initial_probability": "k"}


class Switching(Indexable):
    """One of several models is in force at each step, chosen by a Markov chain.

    The regime at step t gives the move into `x[t]` and the readings `y[t]`; the first regime gives the
    first state. The verbs run the interacting-multiple-model filter, which keeps one Gaussian for each
    regime, and their results have `.probability`.

    Args:
        models: For each of the k regimes, an `LDS` with independent noises or a `Nonlinear`. All have the
            same states and channels, and none has a `Diffuse` start.
        transition: `(..., k, k)`. Entry `[i, j]` is the probability that regime j follows regime i.
        initial_probability: `(..., k)`, of the first regime. By default, the chain's stationary distribution.

    Example:
        >>> calm, wild = (jplg.LDS(A=0, H=0, Q=0, R=R, initial_mean=0, initial_cov=0) for R in (1, 25))
        >>> market = jplg.Switching([calm, wild], transition=[[0.9, 0.1], [0.2, 0.8]])
        >>> print(jplg.filter(market, [0.3, -0.5, 6.0]).probability[:, 1].round(2))
        [0.09 0.04 1.  ]
    """

    models: tuple[LDS | Nonlinear, ...]
    transition: Float[AnyArray, "... k k"]
    initial_probability: Float[AnyArray, "... k"] | None

    core_axes: ClassVar[dict[str, str]] = _AXES
    float_fields: ClassVar[tuple[str, ...]] = (*_AXES, "models")

    def __init__(
        self,
        models: Sequence[LinearModel | Nonlinear],
        transition: ArrayInput,
        initial_probability: ArrayInput | None = None,
    ) -> None:
        if not isinstance(models, list | tuple):
            raise TypeError(
                f"models must be a list with a model for each regime, got {type(models).__name__}."
            )
        self.models = tuple(a.to_lds() if isinstance(a, LinearModel) else a for a in models)  # type: ignore[misc]
        if isinstance(transition, PerStep):
            raise TypeError("transition cannot be PerStep: the chain of regimes is the same at every step.")
        chain = {"transition": transition, "initial_probability": initial_probability}
        self.transition, self.initial_probability = read_fields(_AXES, chain).values()
        self.check()

    @property
    def dim(self) -> int:
        """The number of states."""
        return self.models[0].dim

    @property
    def geometry(self) -> Geometry:
        """How states are added to and subtracted."""
        return Geometry(getattr(self.models[0], "state_angles", ()))

    @public
    def first_probability(self) -> Float[Array, "... k"]:
        """`initial_probability`, or the distribution that the chain reaches from a uniform one."""
        if self.initial_probability is not None:
            return self.initial_probability

        def squared(chain: Array, _: None) -> tuple[Array, None]:
            chain = chain @ chain
            return chain / chain.sum(-1, keepdims=True), None

        # Staying put half the time keeps the stationary distribution, and stops a periodic chain cycling.
        lazy = (self.transition + jnp.eye(len(self.models), dtype=self.transition.dtype)) / 2
        return lax.scan(squared, lazy, length=_SQUARINGS)[0].mean(-2)

    def valid(self) -> Bool[Array, "..."]:
        """Whether the probabilities are distributions, for when they are traced and `check` cannot tell."""
        rows = are_distributions(self.transition).all(-1)
        return (
            rows if self.initial_probability is None else rows & are_distributions(self.initial_probability)
        )

    def check(self) -> None:
        """Raise if the model is malformed. Verbs call this, since optimisers bypass constructors."""
        if not (k := len(self.models)):
            raise ValueError("models must have a model for each regime, but it is empty.")
        for place, model in enumerate(self.models):
            _check_regime(place, model, self.models[0])
        for name, core in (("transition", (k, k)), ("initial_probability", (k,))):
            if (array := getattr(self, name)) is None:
                continue
            if array.shape[-len(core) :] != core:
                raise ValueError(
                    f"{name} must have shape (..., {', '.join(map(str, core))}), for {k} models; "
                    f"got {array.shape}."
                )
            check_finite(name, array)
            if readable(array) and not are_distributions(found := np.asarray(array)).all():
                rule = "Each row of transition" if name == "transition" else name
                raise ValueError(
                    f"{rule} must be probabilities that sum to 1; got sums of {found.sum(-1)}, "
                    f"and a least entry of {found.min():.3g}."
                )


def are_distributions(rows: Any) -> Any:
    return (rows >= 0).all(-1) & (abs(rows.sum(-1) - 1) <= _SUM_TOLERANCE)


def logarithm(probability: Array) -> Array:
    possible = probability > 0
    return jnp.where(possible, jnp.log(jnp.where(possible, probability, 1)), IMPOSSIBLE)


def regimes_of(model: Any) -> tuple[Any, ...]:
    """Any other model is its own one regime."""
    return model.models if isinstance(model, Switching) else (model,)


def with_regimes(model: Any, regimes: Iterable[Any]) -> Any:
    """A model like this one, whose `regimes_of` are these."""
    regimes = tuple(regimes)
    return replaced(model, models=regimes) if isinstance(model, Switching) else regimes[0]


def _check_regime(place: int, model: Any, first: Any) -> None:
    if not isinstance(model, LDS | Nonlinear):
        raise TypeError(f"models[{place}] must be an LDS or a Nonlinear, got {type(model).__name__}.")
    model.check()
    unmergeable = {
        "a cross_cov; put the shared noise in the state": getattr(model, "cross_cov", None) is not None,
        "a Diffuse() start; give it a wide initial_cov": isinstance(model.initial_cov, Diffuse),
        "regression coefficients as states; pass its .given(u)": isinstance(model, RegressionLDS),
        "observation_rotations": bool(getattr(model, "observation_rotations", ())),
        "state_rotations": bool(getattr(model, "state_rotations", ())),
    }
    for feature, present in unmergeable.items():
        if present:
            raise ValueError(f"Switching cannot merge beliefs if models[{place}] has {feature}.")
    for name in ("dim", "state_angles", "observation_angles"):
        if (own := getattr(model, name, ())) != (wanted := getattr(first, name, ())):
            raise ValueError(
                f"models[{place}] has {name} {own}, but models[0] has {wanted}. They must agree."
            )


def alike(models: Sequence[Any]) -> list[Any]:
    """Each run of models that differ only in their numbers, as one model with a leading axis."""
    runs: list[tuple[Any, list[Any]]] = []
    for model in models:
        kind = jax.tree.structure(model), [jnp.shape(a) for a in jax.tree.leaves(model)]
        if not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(model)
    return [jax.tree.map(lambda *arrays: jnp.stack(arrays), *run) for _, run in runs]
