"""A fleet as a JSON header and arrays, for `jplg.save`. The format is described in docs/file-format.md."""

import dataclasses
import datetime
import json
from typing import Any

import numpy as np

from jplg import structural
from jplg.extras import require
from jplg.frames.ensemble import Ensemble
from jplg.frames.fleet import Fleet
from jplg.frames.grid import is_calendar
from jplg.frames.history import History, merged
from jplg.frames.joining import Labels
from jplg.frames.members import Member
from jplg.frames.reading import Layout
from jplg.frames.recipe import Candidate
from jplg.models.structural.structure import Part, Structure, Sum

Arrays = dict[str, np.ndarray]
_PARTS = {
    name: kind for name, kind in vars(structural).items() if isinstance(kind, type) and issubclass(kind, Part)
}


def describe(fleet: Fleet) -> tuple[dict[str, Any], Arrays]:
    labels, history, ensemble, layout = fleet._labels, fleet._history, fleet._ensemble, fleet._labels.layout
    keys, values = merged(*history.chunks)
    arrays = {
        "first": history.first,
        "last": history.last,
        "keys": keys,
        "values": values,
        "anchor_places": labels.places,
    }
    arrays |= dict(zip(Ensemble._fields[1:], ensemble[1:], strict=True))
    indices = {"anchors": labels.anchors} | {
        f"ids/{k}": labels.ids.get_level_values(k) for k in range(len(layout.keys))
    }
    arrays |= {name: _index_array(index) for name, index in indices.items()}
    members = []
    for place, member in enumerate(ensemble.members):
        own = member.params | dict(zip(Member._fields[2:], member[2:], strict=True))
        arrays |= {f"{place}/{name}": array for name, array in own.items()}
        parts = [_describe_part(part) for part in member.candidate.structure.parts]
        members.append(member.candidate._asdict() | {"structure": parts, "params": list(member.params)})
    header: dict[str, Any] = {
        "model": "Fleet",
        "arrays": list(arrays),
        "seasons": fleet.seasons,
        "members": members,
    }
    header |= {"layout": layout._asdict() | {"step": _describe_step(layout.step)}}
    header |= {"types": {name: str(index.dtype) for name, index in indices.items()}}
    try:  # What would not come back as it is must not be saved.
        back = build(header := json.loads(json.dumps(header, default=_plain)), arrays)._labels
        same = back.layout == layout and back.anchors.equals(labels.anchors)
    except (TypeError, ValueError, LookupError):
        same = False
    if not same:
        raise TypeError(
            f"A file cannot hold the column names, step or zone of {layout}, {labels.anchors.dtype}."
        )
    return header, arrays


def build(header: dict[str, Any], arrays: Arrays) -> Fleet:
    pd, members = require("pandas", "frames"), []
    layout = Layout(**{name: _tuples(value) for name, value in header["layout"].items()})
    layout = layout._replace(step=_build_step(layout.step))
    anchors, *levels = (_build_index(arrays[name], dtype) for name, dtype in header["types"].items())
    ids = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0] if levels else None
    labels = Labels(
        layout, ids if ids is None else ids.set_names(list(layout.keys)), anchors, arrays["anchor_places"]
    )
    for place, own in enumerate(header["members"]):
        parts = [_PARTS[name](**fields) for name, fields in own["structure"]]
        structure: Structure = Sum(tuple(parts)) if len(parts) > 1 else parts[0]
        params = {name: arrays[f"{place}/{name}"] for name in own["params"]}
        rest = (arrays[f"{place}/{name}"] for name in Member._fields[2:])
        members.append(
            Member(Candidate(structure, *(own[name] for name in Candidate._fields[1:])), params, *rest)
        )
    history = History(arrays["first"], arrays["last"], ((arrays["keys"], arrays["values"]),))
    ensemble = Ensemble(tuple(members), *(arrays[name] for name in Ensemble._fields[1:]))
    each = [*levels, anchors, labels.places, *history[:2], *ensemble[1:]]
    each += [array for own in members for array in (*own.params.values(), own.logged, own.weight)]
    beliefs = all(len(own.mean) == len(own.cov) == np.count_nonzero(own.weight) for own in members)
    if (
        len(set(map(len, each))) > 1
        or not beliefs
        or arrays["values"].shape != (len(arrays["keys"]), 1 + len(layout.inputs))
    ):
        raise ValueError("the fleet's arrays differ in length")
    return Fleet(labels, history, ensemble, tuple(header["seasons"]))


def _plain(value: Any) -> Any:
    """NumPy's types in JSON. An entry to estimate is null, and holidays and opening hours are text."""
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, datetime.time):
        return f"{value:%H:%M}"
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"A file cannot hold {value!r}. Ids must be text, numbers or dates of one type.")
    return np.where(np.isnan(value), np.array(None), value).tolist()


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _describe_part(part: Part) -> tuple[str, dict[str, Any]]:
    if _PARTS.get(name := type(part).__name__) is not type(part):
        raise TypeError(f"A file holds only the parts of jplg.structural, and not {name}.")
    fields = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
    return name, {field.name: value for field, value in fields if value is not field.default}


def _index_array(index: Any) -> np.ndarray:
    if index.dtype.kind in "biuf":
        return np.array(index.tolist())
    if hasattr(index, "asi8"):
        return index.asi8
    return np.frombuffer(json.dumps(index.tolist(), default=_plain).encode(), np.uint8)


def _build_index(array: np.ndarray, dtype: str) -> Any:
    pd = require("pandas", "frames")
    if array.dtype == np.uint8:
        labels = pd.Index(_tuples(json.loads(array.tobytes())), dtype=object, tupleize_cols=False)
        return labels if dtype == "object" else pd.Index(labels.tolist())
    if dtype.startswith("period"):
        return pd.PeriodIndex.from_ordinals(array, freq=dtype[7:-1])
    return pd.Index(array).astype(dtype)


def _describe_step(step: Any) -> Any:
    if not is_calendar(step):
        return {"duration": step.isoformat()} if hasattr(step, "isoformat") else step
    fields = {name: value for name, value in step.kwds.items() if name not in ("calendar", "offset")}
    return {"offset": type(step).__name__, "n": step.n, "fields": fields}


def _build_step(step: Any) -> Any:
    pd = require("pandas", "frames")
    if not isinstance(step, dict):
        return step
    if "duration" in step:
        return pd.Timedelta(step["duration"])
    kinds = {name: getattr(pd.offsets, name) for name in pd.offsets.__all__}
    return kinds[step["offset"]](step["n"], **step["fields"])
