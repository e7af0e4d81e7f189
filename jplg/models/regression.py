"""A linear model whose states include regression coefficients."""

from typing import Any

import equinox as eqx
import numpy as np

from jplg.core.backend import AnyArray, namespace, to_jax
from jplg.core.checks import ArrayInput, as_float, readable
from jplg.core.precision import public_builder
from jplg.models.lds import AXES, LDS, unchecked_lds
from jplg.models.markers import PerStep, values, with_time
from jplg.models.state_space import StateSpace


class RegressionLDS(LDS):
    """An `LDS` in which the inputs multiply some of the states, as regressors multiply their coefficients.

    The verbs put `u[t]` into `H[t]`, so one model serves any inputs, future ones included. `Regression`
    builds such models.

    Args:
        coefficients: `(m, l)` indices: state `coefficients[i][j]` is the effect of input `j` on channel `i`.
        **arrays: Those of `LDS`.

    Example:
        >>> from jplg.structural import RegressionLDS
        >>> slope = RegressionLDS([[0]], A=1, H=0, Q=0, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> print(jplg.forecast(slope, [2.0, 4.0], [1.0, 2.0, 5.0], steps=1).mean.round(3))
        [[10.]]
    """

    coefficients: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __init__(self, coefficients: ArrayInput, **arrays: ArrayInput) -> None:
        indices = np.asarray(coefficients)
        if indices.ndim != 2 or indices.dtype.kind not in "iu" or not indices.size:
            raise ValueError(f"coefficients must be (m, l) indices of states; got {coefficients!r}.")
        self.coefficients = tuple(map(tuple, indices.tolist()))
        # A zero D tells the verbs how many inputs the model takes.
        zeros = np.zeros(indices.shape, np.float32).tolist()
        super().__init__(**arrays | {"D": zeros if arrays.get("D") is None else arrays["D"]})

    def check(self) -> None:
        super().check()
        indices, shape = np.array(self.coefficients), values(self.D).shape[-2:]
        if indices.shape != shape or indices.min() < 0 or indices.max() >= self.dim:
            raise ValueError(
                f"coefficients must have shape {shape} and lie below the dimension {self.dim}; "
                f"got {self.coefficients}."
            )

    def state_space(self) -> StateSpace:
        raise TypeError(
            "This model's H depends on its inputs, which this function does not know. Pass model.given(u), "
            "an LDS for those inputs."
        )

    @public_builder
    def given(self, u: ArrayInput) -> LDS:
        """The plain `LDS` for the inputs `u`, `(..., T, l)`. Its `H` is `PerStep`."""
        return self._given(u)

    def _given(self, u: ArrayInput) -> LDS:
        u = as_float("u", u)
        u = u[:, None] if u.ndim == 1 else u
        if u.ndim < 2 or u.shape[-1] != len(self.coefficients[0]):
            raise ValueError(f"u must have shape (..., T, {len(self.coefficients[0])}); got {u.shape}.")
        return self._with(lambda H, u: PerStep(_loaded(with_time(H, 2), u, self._places(H))), u)

    def _places(self, H: Any) -> np.ndarray:
        """`(l, m, n)`: where in H each input goes."""
        return np.eye(self.dim, dtype=values(H).dtype)[np.array(self.coefficients).T]

    def _with(self, load: Any, u: AnyArray) -> LDS:
        H: Any = self.H
        if readable(u) and not isinstance(H, PerStep) and readable(H):
            H, u = np.asarray(H), np.asarray(u)
        # The arrays were checked when this model was made, or are being traced.
        return unchecked_lds({name: getattr(self, name) for name in AXES} | {"H": to_jax(load(H, u))})


def given_inputs(model: Any, u: AnyArray | None) -> Any:
    """Any model as the filters take it."""
    return model._given(u) if isinstance(model, RegressionLDS) else model


def given_row(model: Any, u_t: ArrayInput | None) -> Any:
    """Any model as the online steps take it. Only an update needs the inputs, and it checks them itself."""
    if not isinstance(model, RegressionLDS):
        return model
    shape = (len(model.coefficients[0]),)
    u: Any = None if u_t is None else as_float("u_t", u_t)
    u = np.zeros(shape) if u is None or (u.shape[-1:] or (1,)) != shape else u.reshape(u.shape or shape)
    return model._with(lambda H, u: _loaded(H, u, model._places(H)), u)


def _loaded(H: AnyArray, u: AnyArray, places: np.ndarray) -> AnyArray:
    xp = namespace(H, u)
    added = xp.tensordot(xp.where(xp.isfinite(u), u, 0).astype(H.dtype), places, 1)
    return sum(xp.broadcast_arrays(H, added))
