"""Teaching `jax.export` to serialise functions that take or give beliefs and plans.

A serialised function holds the names and the static fields of those classes, as JSON.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax

from jplg._jax.tracing import with_static_data
from jplg.control.planner import MPCState, Plan
from jplg.core.geometry import Geometry
from jplg.core.pytrees import assembled
from jplg.inference.belief import Belief, Layout
from jplg.inference.history import History
from jplg.inference.innovations import Innovation
from jplg.inference.replay import Moments
from jplg.inference.weighted_beliefs import EnsembleBelief, ParticleBelief, SwitchingBelief

_STATIC: dict[str, Callable[[Any], Any]] = {
    "_dim": int,
    "_geometry": lambda value: Geometry(*map(tuple, value)),
    "_layout": lambda value: Layout(tuple(value[0]), tuple(map(tuple, value[1]))),
}
"""For each static field, what makes it from its JSON."""


def _register(cls: Any) -> None:
    names = [field.name for field in dataclasses.fields(cls)]
    arrays = [name for name in names if name not in _STATIC]

    def serialise(data: Any) -> bytes:
        fields = vars(with_static_data(cls, data, len(arrays)))
        return json.dumps(
            {name: fields[name] for name in names if name in _STATIC}, default=dataclasses.astuple
        ).encode()

    def build(aux_data: dict[str, Any], children: Any) -> Any:
        fields = {name: _STATIC[name](value) for name, value in aux_data.items()}
        return assembled(cls, **fields, **dict(zip(arrays, children, strict=True)))

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jplg.{cls.__name__}",
        serialize_auxdata=serialise,
        deserialize_auxdata=json.loads,
        from_children=build,
    )


for _class in (Belief, EnsembleBelief, History, Innovation, ParticleBelief, Plan, SwitchingBelief):
    _register(_class)
for _tuple in (Moments, MPCState):
    jax.export.register_namedtuple_serialization(_tuple, serialized_name=f"jplg.{_tuple.__name__}")
