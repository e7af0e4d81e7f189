"""One structure, fitted to each of many series, with their beliefs."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jplg.frames.history import Indices, Ragged, of_like_length
from jplg.frames.recipe import Candidate
from jplg.identify.structural.estimate import estimate
from jplg.inference.verbs import filter, forecast
from jplg.learning.result import FitStatus
from jplg.models.structural.blocks import model_of
from jplg.models.structural.regression import Regression
from jplg.models.structural.structure import Assembly, Setting

NEGLIGIBLE = 1e-7  # The noise, as a share of its size, given to a series that has none.


class Member(NamedTuple):
    """Arrays have a row for each series, except that only those with some weight have a belief."""

    candidate: Candidate
    params: dict[str, np.ndarray]  # The estimated ones. NaN where it was not fitted.
    logged: Bool[np.ndarray, " K"]
    weight: Float[np.ndarray, " K"]
    mean: Float[np.ndarray, "k n"]  # Of the state at the step after the last.
    cov: Float[np.ndarray, "k n n"]

    @classmethod
    def fitted(
        cls, candidate: Candidate, data: Ragged, chosen: np.ndarray, earlier: "Member | None", progress: bool
    ) -> tuple["Member", Int[np.ndarray, " K"]]:
        """Estimates for the chosen series, with a weight of 1 but no belief yet; and how each fit ended."""
        count, y = len(data.lengths), data.values[:, 0]
        logged = candidate.logarithms & (data.each(np.fmin, y) > 0)
        parameters = assembly(candidate, data).parameters.items()
        names = {name: own for name, own in parameters if own.given is None or np.isnan(own.given).any()}
        params = {name: np.full((count, *own.public_shape), np.nan) for name, own in names.items()}
        member = cls(candidate, params, logged, np.zeros(count), np.zeros((0, 0)), np.zeros((0, 0, 0)))
        status = np.full(count, FitStatus.TOO_SHORT.value)
        if not len(which := np.flatnonzero(chosen)):
            return member, status
        y, u = member._read(own := data.take(which), which)
        start = None
        if earlier is not None:  # Estimates on another scale are no start.
            alike = np.where(earlier.logged == logged, 1, np.nan)
            start = {name: (array.T * alike).T[which] for name, array in earlier.params.items()}
        rough = candidate.serves != "all"  # A structure that the user chose is fitted as by `jplg.fit`.
        result = estimate(y, u, candidate.structure, None, False, None, start, progress, False, rough)
        status[which] = result.status
        # Readings that follow the structure exactly leave only its variances open.
        exact = (status[which] == FitStatus.CONSTANT) & all("variance" in name for name in names)
        noise = NEGLIGIBLE * np.where(logged[which], 1, own.each(np.fmax, np.abs(own.values[:, 0])))
        good = status[which] < FitStatus.CONSTANT
        for name, array in params.items():
            array[which[good]] = np.asarray(result.params[name])[good]
            array.T[..., which[exact]] = noise[exact] ** 2
        member.weight[which] = good | exact
        return member, status

    def take(self, which: Indices) -> "Member":
        params, logged, weight = jax.tree.map(
            lambda array: array[which], (self.params, self.logged, self.weight)
        )
        rows = (np.cumsum(self.weight > 0) - 1)[which[weight > 0]]
        return Member(self.candidate, params, logged, weight, self.mean[rows], self.cov[rows])

    def weighted(self, weight: Float[np.ndarray, " K"]) -> "Member":
        """With other weights, which are zero wherever its own are."""
        kept = weight[self.weight > 0] > 0
        return self._replace(weight=weight, mean=self.mean[kept], cov=self.cov[kept])

    def joined(self, other: "Member") -> "Member":
        return Member(self.candidate, *jax.tree.map(lambda *both: np.concatenate(both), self[1:], other[1:]))

    def filtered(self, data: Ragged, resume: bool) -> tuple["Member", np.ndarray, np.ndarray]:
        """After these rows, from its beliefs or afresh; and each row's log density and residual."""
        served, built = np.flatnonzero(self.weight), assembly(self.candidate, data)
        n = dimension(built)
        mean, cov = np.empty((len(served), n)), np.empty((len(served), n, n))
        densities, residuals = np.full((2, len(data.values)), np.nan)
        for group in of_like_length(data.lengths[served]):
            own, rows = data.take(which := served[group]), data.rows(which)
            (y, u), fields = self._read(own, which), self._matrices(built, which, group if resume else None)
            values = self._scaled(own, which)[:, 0]
            result = filter(model_of(fields, checked=False), y, u, covariances=False)
            belief = result.belief._whole()  # type: ignore[union-attr]
            root, unknown = np.asarray(belief._arrays["root"]), belief._arrays.get("directions", np.zeros(1))
            mean[group], cov[group] = belief._mean, root @ root.mT
            if len(vague := np.flatnonzero(np.nan_to_num(unknown).reshape(len(unknown), -1).any(1))):
                # What no reading fixed, such as a closed Sunday, is zero, give or take the series' spread.
                unknown, variance = np.asarray(unknown)[vague], own.moments(values)[1][vague, None, None]
                effects = _without_level(fields)
                shifts = np.linalg.pinv(effects @ unknown, 1e-8) @ effects @ mean[group[vague], :, None]
                mean[group[vague]] -= (unknown @ shifts)[..., 0]
                cov[group[vague]] += variance * (unknown @ unknown.mT)
            inside = np.arange(own.lengths.max()) < own.lengths[:, None]
            residuals[rows] = np.asarray(result.standardized_residual)[..., 0][inside]
            jacobian = np.where(self.logged[which].repeat(own.lengths), values, 0)
            densities[rows] = np.asarray(result.step_log_likelihood)[inside] - jacobian
        # A series on which the filter fails loses its weight, and so cannot stop the others.
        weight = self.weight.copy()
        weight[served] *= np.isfinite(mean).all(1) & np.isfinite(cov).all((1, 2))
        return self._replace(mean=mean, cov=cov).weighted(weight), densities, residuals

    def predicted(self, values: Float[np.ndarray, "K T columns"]) -> Float[np.ndarray, "2 k T"]:
        """The mean and the deviation, on its own scale, of each coming reading given those before it."""
        served, steps = np.flatnonzero(self.weight), values.shape[1]
        moments, blind = np.empty((2, len(served), steps)), steps > 1 and np.isnan(values[:, :-1, 0]).all()
        most = 2**22 // self.mean.shape[1] ** 2 * (steps if blind else 1)  # The filter keeps covariances.
        for group in of_like_length(np.full(len(served), steps), most):
            own = Ragged(
                values[which := served[group]].reshape(-1, values.shape[2]), np.full(len(group), steps)
            )
            fields = self._matrices(assembly(self.candidate, own), which, group)
            (y, u), model = self._read(own, which), model_of(fields, checked=False)
            seen = 1 if blind else steps
            result = filter(model, y[:, :seen], None if u is None else u[:, :seen])
            both = np.array([result.observation_mean, result.observation_variance])
            moments[:, group, :seen] = both[..., 0]
            if blind:
                ahead = forecast(model, y[:, :1], u, steps=steps - 1)
                moments[:, group, 1:] = np.array([ahead.mean, np.asarray(ahead.cov)[..., 0]])[..., 0]
        return np.array([moments[0], np.sqrt(moments[1])])

    def _scaled(self, data: Ragged, which: Indices) -> Float[np.ndarray, "rows 1"]:
        """A reading that has no logarithm is left out."""
        y, logged = data.values[:, :1], self.logged[which].repeat(data.lengths)[:, None]
        return np.where(logged, np.log(np.where(y > 0, y, np.nan)), y) if logged.any() else y

    def _read(self, data: Ragged, which: Indices) -> tuple[Any, Any]:
        u = data.batch(data.values[:, 1:]) if _has_regression(self.candidate) else None
        return data.batch(self._scaled(data, which)), u

    def _matrices(self, built: Assembly, which: Indices, beliefs: Indices | None) -> dict[str, Any]:
        fields = built.fields(
            built.values({name: own[which] for name, own in self.params.items()}), np.float64
        )
        if "coefficients" in fields:  # As the constructor would.
            fields["D"] = np.zeros((1, built.setting.inputs))
        return fields | (
            {} if beliefs is None else {"initial_mean": self.mean[beliefs], "initial_cov": self.cov[beliefs]}
        )


def _has_regression(candidate: Candidate) -> bool:
    return any(isinstance(part, Regression) for part in candidate.structure.parts)


def assembly(candidate: Candidate, data: Ragged) -> Assembly:
    return Assembly(candidate.structure, Setting(1, (data.values.shape[1] - 1) * _has_regression(candidate)))


def dimension(built: Assembly) -> int:
    values = {name: np.full(own.shape, 0.5) for name, own in built.parameters.items()}
    return built.fields(values, float)["A"].shape[-1]


def _without_level(fields: dict[str, Any]) -> Float[np.ndarray, "n n"]:
    """The projection that removes from a state the part which stays as it is and is read, if there is one."""
    A, H = (fields[name].reshape(-1, *fields[name].shape[-2:])[0] for name in "AH")
    level = np.linalg.lstsq(np.vstack([A - np.eye(len(A)), H]), np.eye(len(A) + 1)[-1])[0][:, None]
    return np.eye(len(A)) - level @ np.linalg.pinv(level)
