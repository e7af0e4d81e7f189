"""A model in the role of a closed loop's filter: the online steps, in lanes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jplg.core.lanes import Matrix, Vector, from_lanes, to_lanes
from jplg.core.status import first
from jplg.inference import engine, linear, posing
from jplg.inference.batch import Batched, Cost, widen
from jplg.inference.belief import READOUT, Belief
from jplg.inference.data import Data
from jplg.inference.problem import Problem, Series
from jplg.inference.schemes import attitudes
from jplg.inference.schemes.conditional import with_input
from jplg.methods.options import plan_of


class Approximate:
    """Any scheme but the Kalman filter's. The methods work in lanes, on one step's row of `laws`.

    Attributes:
        start: The first state, as `Batched` arrays.
        laws: `Batched` arrays with a time axis.
        order: Up to which derivatives are exact.
    """

    def __init__(self, model: Any, method: Any, prior: Any, y: Array, u: Array) -> None:
        """`y` and `u` are blank series."""
        self._scheme: Any
        self._scheme, self._model = engine.scheme_of(model, method)
        sensing, _, self.cost = self._scheme.pose(self._model, Data(y), prior, advances=False)
        moving = self._scheme.pose(self._model, Data(y, u), prior, senses=False)[0]
        status = first(sensing.start.status.array, moving.start.status.array)
        self.start = sensing.start._replace(status=Batched(status, 0))
        self.laws, self.order = (sensing.series.laws, moving.series.laws), self._scheme.exact_order

    def first(self, laws: Any, state: Any) -> Any:
        """The state as a run of steps begins. Here `laws` has its time axis."""
        return self._scheme.first(Problem(Series(laws[0], None), state))

    def update(self, laws: Any, state: Any, y: Vector) -> tuple[Any, PyTree]:
        """The state, and what else `belief` needs."""
        now = Series(laws[0], y)
        if attitudes.reads_rotations(now.laws):
            anchors, steps = attitudes.space_of(now).as_steps(y)
            now = attitudes.with_anchors(now._replace(y=steps), anchors)
        state, reading = self._scheme.online_update(state, now)
        return state, (~jnp.isnan(y).all(0), reading.report)

    def predict(self, laws: Any, state: Any, u: Vector) -> Any:
        return self._scheme.predict(state, with_input(laws[1], u))

    def moments(self, laws: Any, state: Any) -> tuple[Vector, Matrix]:
        return self._scheme.moments(state, laws[0])

    def belief(self, state: Any, more: PyTree, t: Array) -> Any:
        """For one run, with no lanes."""
        return engine.belief_of(self._scheme, self._model, state, t, *more)


class Exact:
    """The Kalman filter, whose half steps are linear passes. Its state is the `Belief` itself."""

    order = None

    def __init__(self, model: Any, method: Any, prior: Belief, y: Array, u: Array) -> None:
        self._operands, self._gate, self._channels = posing.of_model(model), plan_of(method).gate, y.shape[-1]
        self.cost = Cost(len(y), model.dim + y.shape[-1])
        self.start = jax.tree.map(lambda a: Batched(a, a.ndim - prior.status.ndim), prior)
        # A belief picks its own step from the model's arrays.
        self.laws = {name: Batched(a[..., None, :, :, :], 4) for name, a in self._operands.laws.items()}

    def first(self, laws: Any, state: Belief) -> Belief:
        return state

    def update(self, laws: Any, state: Belief, y: Vector) -> tuple[Belief, None]:
        return self._half("update", laws, state, Data(y.T[:, None])), None

    def predict(self, laws: Any, state: Belief, u: Vector) -> Belief:
        unread = jnp.full((1, self._channels), jnp.nan, u.dtype)
        return self._half("predict", laws, state, Data(unread, u.T[:, None]))

    def moments(self, laws: Any, state: Belief) -> tuple[Vector, Matrix]:
        belief = _lanes_first(state)
        return to_lanes(belief.mean, 1), to_lanes(belief.cov, 2)

    def belief(self, state: Belief, more: None, t: Array) -> Belief:
        return state

    def _half(self, verb: str, laws: Any, state: Belief, data: Data) -> Belief:
        belief = _lanes_first(state)
        readout = {name: a for name, a in belief._arrays.items() if name in READOUT}
        model = self._operands._replace(laws=_lanes_first(laws), start={}, readout=readout)
        after = linear.run(verb, model, data, belief, None, self._gate)["belief"]
        return widen(jax.tree.map(lambda a: to_lanes(a, a.ndim - 1), after), state)


def _lanes_first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: from_lanes(a, a.ndim - 1), tree)
