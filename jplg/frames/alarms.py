"""Comparing readings with what was expected of them, so that one spike is one alarm."""

import numpy as np
from jaxtyping import Float

from jplg.frames.ensemble import Ensemble
from jplg.frames.history import History, Indices, Ragged, of_like_length

_BLOCK = 64  # Steps. Each alarm costs a run of the filter over its block.
_RECENT = 200  # Steps before the rows in question, in which an earlier spike is looked for.


def surprises(
    ensemble: Ensemble, before: History, after: History, series: Indices, places: Indices, threshold: float
) -> Float[np.ndarray, "2 rows"]:
    """The expected reading and z at these places. `ensemble` has read `before`; `after` has the rows too."""
    which, firsts, own = np.unique(series, return_index=True, return_inverse=True)
    found, ensemble = np.full((2, len(series)), np.nan), ensemble.take(which)

    def screen(chosen: Indices, start: Indices, beliefs: Ensemble, limit: float) -> None:
        data, among = after.between(which[chosen], start), np.full(len(which), -1)
        among[chosen] = np.arange(len(chosen))
        rows = np.flatnonzero((among[own] >= 0) & (places >= start[among[own]]))
        steps = places[rows] + (data.starts - start)[among[own[rows]]]
        found[:, rows] = _screened(beliefs, data, limit)[:, steps]

    ends = before.last[which] + 1
    if len(chosen := np.flatnonzero(onward := places[firsts] >= ends)):
        screen(chosen, ends[chosen], ensemble.take(chosen), np.inf)
    # An alarm may be the rebound from a spike that is already in the beliefs, so its series is read again.
    if len(chosen := np.flatnonzero(~onward | np.logical_or.reduceat(np.abs(found[1]) > threshold, firsts))):
        ensemble, start = ensemble.take(chosen), np.minimum(places[firsts], ends)[chosen] - _RECENT
        start = start.clip(_settled(ensemble, before, which[chosen]), ends[chosen])
        past = before.between(which[chosen], stop=start)
        screen(chosen, start, ensemble.filtered(past, resume=False), threshold)
    return found


def _settled(ensemble: Ensemble, history: History, which: Indices) -> Indices:
    """The place by which each series has had more readings than its models have states."""
    states = np.max([(own.weight > 0) * own.mean.shape[1] for own in ensemble.members], 0)
    data = history.between(which)
    total = np.cumsum(read := ~np.isnan(data.values[:, 0]))
    rows = np.searchsorted(total, (total - read)[data.starts] + states + 1)
    return history.first[which] + rows - data.starts + 1


def _screened(ensemble: Ensemble, data: Ragged, threshold: float) -> Float[np.ndarray, "2 rows"]:
    """A reading that alarms is hidden from the later ones, unless the two before it alarmed too."""
    found = np.empty((2, len(data.values)))
    for group in of_like_length(data.lengths):
        inside = np.arange(steps := data.lengths[group].max()) < data.lengths[group, None]
        values = np.zeros((*inside.shape, data.values.shape[1]))
        values[..., 0], values[inside] = np.nan, data.values[data.rows(group)]
        own, actual, results = ensemble.take(group), values[..., 0].copy(), np.empty((2, *inside.shape))
        alarms = np.zeros((len(group), steps + 2), bool)
        for start in range(0, steps, _BLOCK):
            block, active = slice(start, start + _BLOCK), np.arange(len(group))
            while len(active):
                results[:, active, block] = own.take(active).surprises(
                    values[active, block], actual[active, block]
                )
                alarms[:, 2:][active, block] = np.abs(results[1, active, block]) > threshold
                lasting = alarms[:, :-2][active, block] & alarms[:, 1:-1][active, block]
                spikes = alarms[:, 2:][active, block] & ~lasting & ~np.isnan(values[active, block, 0])
                active = active[some := spikes.any(1)]
                values[active, start + spikes.argmax(1)[some], 0] = np.nan
            if start + _BLOCK < steps:
                own = own.filtered(
                    Ragged(np.concatenate(values[:, block]), np.full(len(group), _BLOCK)), True
                )
        found[:, data.rows(group)] = results[:, inside]
    return found
