"""A model whose leaves may take any values, for an optimiser of the user's own."""

import hashlib
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jplg.core.backend import to_jax
from jplg.core.checks import concrete, full_precision
from jplg.core.factored import factor_frozen
from jplg.core.lyapunov import is_stable
from jplg.core.optimize import to_host
from jplg.core.pytrees import replaced
from jplg.inference.arguments import check_model, in_precision
from jplg.learning.coordinates import unconstrained
from jplg.learning.masks import Layout, Selection, free_entries
from jplg.learning.moves import Moves
from jplg.models import Model
from jplg.models.lds import LDS

_BISECTIONS = 16


class _Constant:
    """Arrays that are not leaves, so that no optimiser sees them. Equal ones share a compilation.

    Traced ones are closed over, and so last only as long as their trace.
    """

    def __init__(self, moves: Moves):
        self.moves, (leaves, structure) = moves, jax.tree.flatten(moves)
        digests = (hashlib.sha256(a.tobytes()).digest() if concrete(a) else id(a) for a in leaves)
        self.key = structure, tuple(digests), tuple((a.shape, a.dtype) for a in leaves)

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<the rest of the {type(self.moves.model).__name__}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self.key == other.key


class Trainable(eqx.Module):
    """A model for your own optimiser or sampler. Its leaves are unconstrained: any values give a valid model.

    A covariance is held as a root and the logarithms of its deviations, positive numbers by their logarithms,
    and probabilities by their roots. A variance of zero stays so. Other arrays are leaves as they are.

    Args:
        model: Any model.
        trainable: What may change, as in `refine`. The default includes the initial mean and covariance.
        fixed: What must not change. It is no leaf, so weight decay leaves it alone too.

    Example:
        >>> free = jplg.Trainable(jplg.LDS(A=0.9, H=1, Q=1, R=2, initial_mean=0, initial_cov=1), fixed="A")
        >>> stepped = jax.tree.map(lambda leaf: leaf - 3, free).model
        >>> print(f"{stepped.A[0, 0]:.1f} {stepped.R[0, 0] > 0}")
        0.9 True
    """

    coordinates: list[Array]
    _constant: _Constant = eqx.field(static=True)
    _scales: Moves | None  # Those of free arrays that were traced. They have no gradient.

    def __init__(self, model: Model, trainable: Selection = None, fixed: Selection = None):
        check_model(model)
        model = in_precision(model, jnp.result_type(*filter(eqx.is_inexact_array, jax.tree.leaves(model))))
        free = free_entries(model, trainable, fixed, learn_start=True)
        moves = unconstrained(to_host(model), free)
        self.coordinates, moves = to_jax(moves.origin(0)), jax.tree.map(to_host, moves)
        traced = jax.tree.map(lambda array: not concrete(array), moves)
        wholly_free = jax.tree.unflatten(jax.tree.structure(model), [mask is True for mask in free])
        scales = replaced(traced, model=jax.tree.map(operator.and_, traced.model, wholly_free))
        self._scales = None if concrete(moves) else eqx.filter(moves, scales)
        self._constant = _Constant(eqx.filter(moves, scales, inverse=True))

    @property
    def model(self) -> Model:
        """The model at these leaves."""
        moves = eqx.combine(lax.stop_gradient(self._scales), self._constant.moves)
        try:
            return _model(moves, self.coordinates)
        except jax.errors.UnexpectedTracerError as error:
            raise ValueError(
                "This Trainable holds arrays fixed that were traced, and it has left their jit or vmap. "
                "Build it outside, from a model with batch axes if there are several, or return its .model."
            ) from error


@jax.jit
@full_precision
def _model(moves: Moves, coordinates: list[Array]) -> Any:
    """Where masks or a stationary start leave no free form, a step is cut short of the valid set's edge."""
    found, layout = moves(coordinates), Layout(moves.model)
    tested = [part for part in layout.owners if isinstance(part, LDS) and part.starts_stationary]
    risky = {place for part in tested for place in layout.places(part.A) if moves.free[place]}
    risky |= {place for place in layout.covariances() if not isinstance(moves.free[place], bool)}
    for part in layout.owners:
        if getattr(part, "cross_cov", None) is not None:
            noises = tuple(layout.places((part.R, part.cross_cov, part.Q)))
            risky |= set() if any(move.places == noises for move in moves.moves) else set(noises)
    if not any(moves.free[place] for place in risky):
        return found
    leaves, structure = jax.tree.flatten(found)

    def cut(share: Array) -> Any:
        pairs = enumerate(zip(layout.leaves, leaves, strict=True))
        moved = (a + share.astype(a.dtype) * (b - a) if k in risky else b for k, (a, b) in pairs)
        return jax.tree.unflatten(structure, moved)

    def bisect(turn: Array, ends: Array) -> Array:
        middle = jnp.where(turn == 0, 1, ends.mean())
        return ends.at[1 - _is_valid(lax.stop_gradient(cut(middle))).astype(int)].set(middle)

    share = lax.fori_loop(0, _BISECTIONS, bisect, jnp.arange(2, dtype=np.float32))[0]
    return cut(jnp.where(share < 1, 0.99 * share, 1))


def _is_valid(model: Any) -> Bool[Array, ""]:
    layout = Layout(model)
    covs, parts = [layout.leaves[place] for place in layout.covariances()], getattr(model, "models", [model])
    covs += [part._joint_noise(jnp) for part in parts if getattr(part, "cross_cov", None) is not None]
    stable = [
        is_stable(part.stationary_part()[0]) for part in parts if getattr(part, "starts_stationary", False)
    ]
    return jnp.stack([found.all() for found in (*stable, *(factor_frozen(cov)[1] for cov in covs))]).all()
