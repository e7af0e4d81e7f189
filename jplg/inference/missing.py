"""What is missing besides readings: inputs after the last reading, and the variances of readings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jplg.core.backend import AnyArray, namespace, once_per_model, to_jax
from jplg.core.checks import ArrayInput, concrete, first_index, readable
from jplg.core.pytrees import replaced
from jplg.core.status import Status, first, flag
from jplg.inference.arguments import takes_input
from jplg.inference.data import Data, read_series
from jplg.inference.problem import Window, check_steps
from jplg.inference.results import Estimates, Forecast, SensorCov
from jplg.models.lds import is_plain
from jplg.models.markers import Diagonal, PerStep, huge_variance, own_variances, with_finite_variances
from jplg.models.nonlinear import Nonlinear
from jplg.models.plg import PLG
from jplg.models.switching import Switching


@once_per_model
def may_lack_variances(model: Any) -> bool:
    """Whether R has a variance that is infinite or NaN. If R is traced, whether it is one for each step."""
    if not (is_plain(model) or isinstance(model, Nonlinear)) or model.R is None or model.channels is None:
        return False
    field = model.R.variances if isinstance(model.R, Diagonal) else model.R
    (array,) = jax.tree.leaves(field)
    return not np.isfinite(np.asarray(array)).all() if readable(array) else isinstance(field, PerStep)


def variances_as_gaps(
    model: Any, data: Data, start: Any, ahead: int = 0, strict: bool = True
) -> tuple[Any, Data]:
    """A reading of infinite variance is a gap, and a missing reading needs no variance."""
    steps, variances = data.y.shape[-2], own_variances(model.R)
    if variances.shape[-2] > 1:
        check_steps(variances.shape[-2], steps + ahead, resumed=start is not None)
        window = Window(steps + ahead, None, None if start is None else start.step)
        variances = window.rows(variances, 1).array[..., :steps, :]
    if getattr(model, "observation_rotations", ()):
        variances = variances[..., model.sensor_geometry.rows_of_entries(data.y.shape[-1])]
    y, variances = (np.asarray(a) if readable(a) else a for a in (data.y, variances))
    xp, useless, status = namespace(y, variances), variances == np.inf, data.status
    lacking = (xp.isnan(variances) & ~xp.isnan(y)).any(-1)
    if not (strict and concrete(lacking)):
        status = first(flag(jnp.any(lacking, -1), Status.INVALID_MODEL), *jax.tree.leaves(status))
    elif lacking.any():
        raise ValueError(
            f"R has a NaN variance for a reading that is there, at index {first_index(lacking)}."
        )
    seen = None if data.seen is None or useless.ndim > 2 else data.seen & ~useless
    data = Data(xp.where(useless, np.nan, y), data.u, data.lengths, seen, status, data.ends)
    return replaced(model, R=to_jax(with_finite_variances(model.R))), data


def with_infinite_variances(result: Any) -> Any:
    """Put infinity back where a huge variance stood in for it."""
    if not isinstance(result, Estimates):
        return result

    def restored(cov: Any) -> Any:
        if isinstance(cov, SensorCov):
            return replaced(cov, variances=restored(cov.variances))
        return None if cov is None else jnp.where(cov > huge_variance(cov.dtype) / 2, jnp.inf, cov)

    name = "_cov" if isinstance(result, Forecast) else "_observation_cov"
    return replaced(result, **{name: restored(getattr(result, name))})


def missing_inputs(u: ArrayInput | None) -> Bool[AnyArray, "... T"] | None:
    """The rows, other than padding, that have no input. None if there are known to be none."""
    if u is None:
        return None
    u, lengths = read_series("u", u)
    u = np.asarray(u) if readable(u) else u
    missing = namespace(u).isnan(u).any(-1)
    if lengths is not None:
        missing &= np.arange(u.shape[-2]) < lengths[:, None]
    return None if isinstance(missing, np.ndarray) and not missing.any() else missing


def without_unknown(result: Any, model: Any, missing: Bool[AnyArray, "... T"] | None, **names: str) -> Any:
    """Make NaN what depends on a missing input. The filter ran with zero in its place.

    Args:
        names: For each field of the result, whether it holds a "state", a "reading", or an "estimate" of the
            state after its step's readings.
    """
    if missing is None:
        return result
    curved = isinstance(model, Nonlinear | Switching)
    drives, feeds = (curved or takes_input(model, way) for way in ("drives", "feeds_through"))
    since = (jnp.cumsum(missing, -1) > 0) & drives
    after = (jnp.cumsum(missing, -1) > missing) & drives
    rows = {"state": after, "reading": after | (missing & feeds)}
    rows["estimate"] = since if isinstance(model, PLG) else after  # A PLG's state is a prediction.
    fields = {}
    for name, kind in names.items():
        fields[name] = jnp.where(rows[kind][..., None], jnp.nan, getattr(result, name))
        cov = getattr(result, cov_name := "_" + name.replace("mean", "cov"), None)
        if curved and cov is not None:  # They depend on the means.
            fields[cov_name] = jnp.where(rows[kind][..., None, None], jnp.nan, cov)
    if (belief := getattr(result, "belief", None)) is not None:
        status = first(belief.status, flag(since[..., -1], Status.INVALID_DATA))
        (mean, *rest), structure = jax.tree.flatten(dataclasses.replace(belief, status=status))
        lost = (status != 0).reshape(status.shape + (1,) * (mean.ndim - status.ndim))
        fields["belief"] = jax.tree.unflatten(structure, [jnp.where(lost, jnp.nan, mean), *rest])
    return replaced(result, **fields)
