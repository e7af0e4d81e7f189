"""`fit(structure=)`: from data to named estimates."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jplg.core.backend import AnyArray, host_float64, to_jax
from jplg.core.checks import ArrayInput, concrete
from jplg.core.optimize import take, to_host
from jplg.identify.episodes import USE_FLOAT64
from jplg.identify.structural.likelihoods import StructuralLikelihoods
from jplg.identify.structural.result import StructuralFit
from jplg.identify.structural.space import Beginnings, Space
from jplg.identify.structural.spectrum import spectral_starts
from jplg.inference.backends.choose import is_direct
from jplg.learning.driver import Maxima, Settings, Stop, maximize
from jplg.learning.likelihoods import Goal, scored_readings
from jplg.learning.pooling import Pool
from jplg.learning.problems import of_records, owners
from jplg.learning.records import Records
from jplg.learning.result import FitStatus, earlier_rows, fields_of, shaped
from jplg.learning.screening import ceilings, first_fault
from jplg.learning.uncertainty import covariance
from jplg.models.batches import with_batch
from jplg.models.regression import RegressionLDS
from jplg.models.structural.blocks import model_of
from jplg.models.structural.parameters import Domain
from jplg.models.structural.readings import Readings
from jplg.models.structural.regression import Regression
from jplg.models.structural.structure import Assembly, Setting, Structure, Sum
from jplg.models.structural.summary import Summary
from jplg.models.with_density import check_density

_TOLERANCE, _ROUGH = 1e-6, 5e-4  # Nats; and nats for each reading.
_WIDEST_ON_KERNEL = 512  # Problems in a chunk. There the rows that only fill one up cost nothing.
_MOST_OTHERS = 3  # Of the starts that change one parameter.
_SCATTERED = 19, 0.5  # The best so many are kept, or this share if that is more.


def estimate(
    y: ArrayInput,
    u: ArrayInput | None,
    structure: Structure,
    density: Any,
    pooled: bool,
    groups: ArrayInput | None,
    earlier: Any,
    progress: bool,
    errors: bool = True,
    rough: bool = False,
) -> StructuralFit:
    """`earlier` is a result, or parameters by name with a row for each series.

    Standard `errors` may be left out, and a `rough` search stops as soon as forecasts would not notice.
    """
    if not concrete(y, u, structure, density):
        raise TypeError(
            "fit cannot be traced. Under jit, vmap or grad, build the model with structure.model(params), "
            "and use jplg.log_likelihood or jplg.maximize_likelihood."
        )
    records = Records(y, u)
    owner, shape, labels = owners(records, pooled, groups)
    if records.channels > len(records.y) and not records.shape:
        raise ValueError(
            f"y has shape {records.y.shape}, with more channels than steps. Time comes before the last "
            "axis: transpose it, or for a batch of series pass y[..., None]."
        )
    if density is not None and isinstance(structure, Structure):
        check_density(density, records.channels, complete=False)
        parts = (part for part in structure.parts if not isinstance(part, Readings))  # An earlier fit's.
        structure = Sum((*parts, Readings(to_host(density))))
    with host_float64(), np.errstate(all="ignore"):
        setting = Setting(records.channels, records.inputs, bool(owner.max() + 1 < len(records)))
        space, (series, inputs) = Space(Assembly(structure, setting)), records.joined(owner)
        if density := space.assembly.density:
            density.check_readings(records.y)
            series = [density._link(record) for record in series]
        widest = _WIDEST_ON_KERNEL if not density and is_direct(space.example) else None
        problems = of_records(records, owner, np.float64, copies=4, widest=widest)
        problems = dataclasses.replace(problems, shape=shape, labels=labels)
        likelihoods, summary = StructuralLikelihoods(space, problems), Summary(series, inputs)
        starts, scored, status = _begin(likelihoods, summary)
        _refuse(status, likelihoods, scored)
        spectral, basis = spectral_starts(space, summary, starts.unit)
        likelihoods.basis = np.where(np.isnan(basis), space.basis(summary), basis)
        warm = spectral if earlier is None else _warm(likelihoods, starts, earlier)
        likelihoods.points = _points(likelihoods, starts, scored, np.where(np.isnan(warm), spectral, warm))
        likelihoods.copies = likelihoods.points.shape[1]
        ceiling = np.where(space.variances.any() and not density, ceilings(problems, scored), np.inf)
        maxima = _search(likelihoods, starts, status, ceiling, progress, rough)
        status = np.where(maxima.stop == Stop.UNBOUNDED, FitStatus.CONSTANT, status)
        status = np.where((status == 0) & (maxima.stop == Stop.NOT_STARTED), FitStatus.FAILED, status)
        _refuse(status, likelihoods, scored)
        lost = (status == 0) & _lost_in(records.dtype, space, *maxima.point)
        if not shape and lost[0]:
            raise ValueError(
                f"{records.dtype} cannot hold the fitted model: a variance is out of its range, or an "
                "autoregression is within rounding of a unit root. Rescale or difference y"
                f"{USE_FLOAT64 * (records.dtype == np.float32)}."
            )
        status[lost], maxima.stop[lost] = FitStatus.FAILED, Stop.NOT_STARTED
        maxima.log_likelihood[status > 0] = maxima.history[status > 0] = -np.inf
        estimates = _estimates(likelihoods, maxima, status > 0, errors)
    with np.errstate(over="ignore", under="ignore"):
        params, deviations, cov = (jax.tree.map(lambda a: a.astype(records.dtype), own) for own in estimates)
    model = space.assembly.model({name: a.reshape(shape + a.shape[1:]) for name, a in params.items()})
    names, given, parameters = sorted(params), space.given, space.assembly.parameters
    coefficients = records.channels * records.inputs * isinstance(space.example, RegressionLDS)
    return StructuralFit(
        to_jax(with_batch(model, shape)) if shape else model,
        **fields_of(problems, maxima, scored, status),
        **shaped(problems, {"params": params, "errors": deviations, "_cov": cov}),
        parameter_count=space.size + coefficients,
        _space=space,
        _free=tuple(name in given and tuple(np.isnan(given[name]).ravel().tolist()) for name in names),
        _limits=tuple((parameters[name].domain if name in given else Domain()).limits for name in names),
        _build=functools.partial(space.assembly.model),
    )


def _begin(likelihoods: StructuralLikelihoods, summary: Summary) -> tuple[Beginnings, np.ndarray, np.ndarray]:
    """Starts and units scaled by a first run of the filter, the readings scored, and who cannot be fitted."""
    space, problems, starts = likelihoods.space, likelihoods.problems, likelihoods.space.starts(summary)
    (least, most, scored), constant = problems.extent, problems.extent.least == problems.extent.most
    if space.assembly.density:
        total = likelihoods.run(scored_readings, np.arange(len(problems)), (starts.usual, starts.unit))
    else:
        scored, squares = likelihoods.residuals(starts.usual, starts.unit)
        total, ratio = scored.sum(1), np.sqrt(squares / scored)
        # What is predicted to within rounding, such as a straight line under a trend, has no noise to fit.
        rounding = np.maximum(np.finfo(problems.dtype).eps, 1e-13) * np.maximum(-least, most)
        constant |= ratio * summary.deviation <= rounding
        usable = (ratio > 0) & np.isfinite(ratio) & ~constant
        summary.deviation = summary.deviation * np.where(usable, ratio, 1)
        starts = space.starts(summary)
    short, noiseless = (total <= space.size) | (scored.min(1) == 0), constant.any(1) & space.variances.any()
    return starts, total, first_fault(problems, short, noiseless)


def _points(
    likelihoods: StructuralLikelihoods, starts: Beginnings, scored: np.ndarray, warm: np.ndarray
) -> np.ndarray:
    """The best corners, scattered starts and others; and the usual start, unless corners are all there is.

    A series that has a `warm` start is searched from that alone.
    """
    space, problems, usable = likelihoods.space, likelihoods.problems, np.isfinite(warm).all(1)
    starts.usual[usable] = warm[usable]
    if usable.all():
        return warm[:, None]

    def best(points: np.ndarray, count: int, rescale: bool) -> np.ndarray:
        """The most likely. With `rescale`, each first gets the best common factor on its variances."""
        if not points.size or (points.shape[1] <= count and not rescale):
            return points
        rows = np.arange(len(points)).repeat(points.shape[1])
        chart, origin = likelihoods.survey(rows, (points.reshape(len(rows), -1), starts.unit[rows]))
        loss, gradient = likelihoods.losses(rows, chart)(origin)
        # The slope by that factor tells the residuals' mean square.
        share = (scored / problems.readings)[rows]
        slope = (gradient * np.tanh(points.reshape(len(rows), -1)) * space.variances).sum(-1)
        square = (1 - slope / share).reshape(*points.shape[:2], 1)
        square = np.where((square > 0) & np.isfinite(square) & rescale, square, 1)
        points = np.where(space.variances, np.arcsinh(np.sinh(points) * square**0.5), points)
        loss = loss + share * (np.log(square) + 1 - square).ravel() / 2
        return np.take_along_axis(points, np.argsort(loss.reshape(square.shape), 1)[:, :count], 1)

    gaussian = space.assembly.density is None
    usual = [starts.usual[:, None]] if starts.others.size or not starts.corners.size else []
    others = best(starts.others, _MOST_OTHERS, False)
    count = max(_SCATTERED[0], int(_SCATTERED[1] * starts.scattered.shape[1]))
    scattered = best(starts.scattered, count, gaussian)
    points = np.hstack([*usual, others, best(starts.corners, 3, gaussian), scattered])
    points[usable] = np.nan
    points[usable, 0] = warm[usable]
    return points


def _warm(likelihoods: StructuralLikelihoods, starts: Beginnings, earlier: Any) -> np.ndarray:
    """The free numbers of earlier estimates. NaN for a series that had none."""
    space, problems = likelihoods.space, likelihoods.problems
    if isinstance(earlier, dict):
        params, status = earlier, 0
    elif isinstance(earlier, StructuralFit) and earlier._space.shapes == space.shapes:
        params, status = earlier_rows(earlier, (earlier.params, earlier.status), problems)
    else:
        raise ValueError(f"start must be an earlier result of fit, with the parameters {list(space.given)}.")
    own = space.assembly.parameters
    warm = space.free(
        {k: own[k].from_public(params[k].astype(float), k) for k in space.estimated}, starts.unit
    )
    return np.where(((status < FitStatus.CONSTANT) & np.isfinite(warm).all(1))[:, None], warm, np.nan)


def _search(
    likelihoods: StructuralLikelihoods,
    starts: Beginnings,
    status: np.ndarray,
    ceiling: np.ndarray,
    progress: bool,
    rough: bool,
) -> Maxima:
    point, readings = (starts.usual, starts.unit), likelihoods.problems.readings.clip(1)
    if size := likelihoods.size:
        dense = not likelihoods.space.variances.all()
        tolerance = np.full(len(readings), _ROUGH) if rough else _TOLERANCE / readings
        settings = Settings(500 + 20 * size, tolerance, progress, "fit", rough, window=1, dense=dense)
        return maximize(likelihoods, point, status == 0, ceiling, settings)
    chart, origin = likelihoods.survey(everyone := np.arange(len(status)), point)
    value = -readings * likelihoods.losses(everyone, chart)(origin)[0]
    stop = np.where(np.isfinite(value), Stop.CONVERGED, Stop.NOT_STARTED).astype(np.int32)
    return Maxima(point, value, stop, 0 * stop, value[:, None].copy())


def _lost_in(dtype: np.dtype, space: Space, free: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """`(K,)`: whether rounding to this precision overflows a model, takes its noise, or makes it unstable."""
    count, limits, values = len(free), np.finfo(dtype), space.values(free, unit)
    lost, noise = np.zeros(count, bool), np.zeros(count)
    for name, value in values.items():
        size = np.abs(np.broadcast_to(value, (count, *space.given[name].shape))).reshape(count, -1).max(1)
        lost |= ~(size < limits.max)
        noise = np.maximum(noise, size * ("variance" in name))
    lost |= (noise > 0) & (noise < limits.tiny)
    fields = space.assembly.fields({name: value.astype(dtype) for name, value in values.items()}, dtype)
    if (model := model_of(fields, checked=False)).starts_stationary:
        lost |= np.abs(np.linalg.eigvals(np.nan_to_num(model.stationary_part()[0]))).max(-1) >= 1
    return lost


def _refuse(status: np.ndarray, likelihoods: StructuralLikelihoods, scored: np.ndarray) -> None:
    """A single fit raises where a batch would mark it."""
    space, problems = likelihoods.space, likelihoods.problems
    if problems.shape or not status[0]:
        return
    if status[0] == FitStatus.CONSTANT:
        raise ValueError(
            f"A channel of y is constant in {problems.dtype}, or follows the structure exactly, so "
            "its likelihood has no maximum. Drop it, give the variances, or subtract its offset."
        )
    if status[0] == FitStatus.TOO_SHORT and (scored[0] or problems.readings[0] <= space.example.dim):
        raise ValueError(
            f"y has too little data: of its {problems.readings[0]:.0f} readings, {scored[0]:.0f} are left "
            f"after the diffuse start, for {space.size} parameters; and every channel needs some. Record "
            "more, or use fewer parts."
        )
    raise ValueError(
        "The filter fails on these data from every start. Check that the given parameters leave some noise "
        "on each channel, and that a given autoregression is stationary."
        + " Counts that are all zero wherever a regressor or a season acts have no mode."
        * bool(space.assembly.density)
    )


def _estimates(
    likelihoods: StructuralLikelihoods, maxima: Maxima, unfitted: np.ndarray, with_errors: bool
) -> tuple[PyTree, ...]:
    """The parameters, their errors, and the covariance of the free entries with their names in order."""
    space, everyone, fitted = likelihoods.space, np.arange(len(unfitted)), np.flatnonzero(~unfitted)
    cov = np.full((len(everyone), space.size, space.size), np.inf)
    for which in np.array_split(fitted, 1 + len(fitted) * space.size**3 // 2**22) if space.size else ():
        if len(which) and with_errors:
            survey = likelihoods.survey(which, take(maxima.point, which))
            entries = functools.partial(_entries_at, space, take(survey.chart, np.s_[:, None]))
            curvature = take(maxima.curvature, which)
            found, distance = covariance(likelihoods, which, survey, entries, curvature=curvature)
            cov[which] = np.where(distance[:, None, None] > 0.25, np.inf, found)
    # With no noise at all, the model of a series that was not fitted fails in the verbs too, and says so.
    values = space.values(*(np.where(unfitted[:, None], k, a) for k, a in enumerate(maxima.point)))
    params, errors, deviations = {}, {}, np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
    for name, parameter in space.assembly.parameters.items():
        free = np.isnan(space.given[name])
        error = np.where(free, space.spread(name, deviations), 0) if free.any() else np.zeros(free.shape)
        both = (np.broadcast_to(array, (len(everyone), *free.shape)) for array in (values[name], error))
        params[name], errors[name] = map(parameter.to_public, both)

    if (
        with_errors
        and isinstance(model := space.example, RegressionLDS)
        and not space.assembly.setting.pooled
    ):
        name = next(name for name, part in space.assembly.parts.items() if isinstance(part, Regression))
        mean, variance = likelihoods.run(_last_state, everyone, maxima.point)
        states = np.array(model.coefficients)
        states = states[0] if len(states) == 1 else states
        unknown = ~np.isfinite(variance + mean) | unfitted[:, None]
        params[f"{name}.coefficients"] = np.where(unknown, 0, mean)[:, states]
        errors[f"{name}.coefficients"] = np.where(unknown, np.inf, np.sqrt(variance))[:, states]
    order = np.concatenate([space.places[name] for name in sorted(space.places)])
    return params, errors, cov[:, order[:, None], order]


def _entries_at(space: Space, chart: Any, positions: np.ndarray) -> np.ndarray:
    return space.gather(space.values(*chart(positions)), positions.shape[:-1])


def _last_state(goal: Goal, pool: Pool, point: PyTree) -> tuple[AnyArray, AnyArray]:
    """The means and the variances at a series' last reading."""
    model, (block,) = goal.family.model(point), pool.blocks
    found = block.run("filter" if isinstance(model, RegressionLDS) else "smooth", to_jax(model))
    mean, cov, last = to_host((found.mean, found.cov, block.data.ends))
    n, last = mean.shape[-1], last.ravel()[0] - 1
    return mean.reshape(-1, n)[last], cov.reshape(-1, n, n)[last].diagonal()
