"""Padding ragged lists to a few standard lengths, so that similar lists share a compilation."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jplg.core.checks import concrete
from jplg.inference.data import Data
from jplg.inference.fast import select
from jplg.inference.results import Estimates, Forecast
from jplg.models.markers import PerStep


def in_bucket(verb: str, model: Any, data: Data, start: Any, method: Any, *options: Any) -> Any:
    """Run a verb on the data with gaps appended, and cut those from its result."""
    if data.lengths is None or method is not None or select.is_direct(verb, model, data, start, method):
        return select.run(verb, model, data, start, method, *options)
    steps = data.y.shape[-2]
    varies = any(isinstance(a, PerStep) for a in jax.tree.leaves(model, lambda a: isinstance(a, PerStep)))
    extra = -steps % max(8, 2 ** (steps.bit_length() - 3))
    if not extra or varies or not concrete(model, data):
        return select.run(verb, model, data, start, method, *options)

    def longer(series: Any, value: Any) -> Any:
        if series is None:
            return None
        widths = [(0, 0)] * (series.ndim - 2) + [(0, extra), (0, 0)]
        return jax.device_put(np.pad(series, widths, constant_values=value))

    padded = dataclasses.replace(
        data, y=longer(data.y, np.nan), u=longer(data.u, 0), seen=longer(data.seen, False)
    )
    result = select.run(verb, model, padded, start, method, *options)
    if not isinstance(result, Estimates) or isinstance(result, Forecast):
        return result
    time = result.status.ndim
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    cut = {
        name: jax.lax.slice_in_dim(array, 0, -extra, axis=time)
        for name, array in fields.items()
        if eqx.is_array(array) and array.ndim > max(time, 1)
    }
    return dataclasses.replace(result, **cut)
