"""Several members for each series, and the forecasts of their weighted combination."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jplg.frames.history import History, Indices, Ragged
from jplg.frames.members import NEGLIGIBLE, Member
from jplg.frames.recipe import FEW, Candidate
from jplg.learning.result import FitStatus
from jplg.learning.uncertainty import normal_quantile
from jplg.models.structural.unobserved import Level

BANDS = ("mean", "lower_80", "upper_80", "lower_95", "upper_95")
FALLBACK = Candidate(Level())  # For series that no other member fits. Its variances are not searched for.
_LEAST_WEIGHT = 0.02  # Beside the best member's.
_SEASONS = 0.5  # What is left of the difference in log-likelihood between one set of seasons and another.
_NEVER = 2**62

Values = Float[np.ndarray, "K T columns"]


class Ensemble(NamedTuple):
    """Arrays have a row for each series. The last member is the fallback."""

    members: tuple[Member, ...]
    status: Int[np.ndarray, " K"]
    least: Float[np.ndarray, " K"]  # Of the readings.
    most: Float[np.ndarray, " K"]
    readings: Int[np.ndarray, " K"]
    nonzero: Int[np.ndarray, " K"]
    refit_at: Int[np.ndarray, " K"]  # The count of readings that makes a provisional fit out of date.

    @classmethod
    def fitted(
        cls,
        candidates: Sequence[Candidate],
        data: Ragged,
        earlier: "Ensemble | None" = None,
        progress: bool = False,
    ) -> "Ensemble":
        least, most, readings, nonzero = _extent(data)
        sparse = (readings < FEW) | (3 * nonzero < 2 * readings)
        members, statuses, densities = [], [], []
        for place, candidate in enumerate(candidates):
            chosen = (readings >= candidate.readings) & (nonzero >= candidate.nonzero) & (least < most)
            chosen &= candidate.serves != np.where(sparse, "dense", "sparse")
            start = None if earlier is None else earlier.members[place]
            member, status = Member.fitted(candidate, data, chosen, start, progress)
            member, density, residuals = member.filtered(data, resume=False)
            members.append(member)
            statuses.append(status)
            densities.append(np.where(np.isnan(residuals), np.nan, density).astype(np.float32))
        weights = _weights(members, densities, data)
        members = list(map(Member.weighted, members, weights))
        flat, unfitted = (least == most) & (readings > 2), ~weights.any(0)
        status = np.choose(weights.argmax(0), statuses)
        status[unfitted & (status < FitStatus.CONSTANT)] = FitStatus.FAILED
        status[flat] = FitStatus.CONSTANT
        members.append(_fallback(data, unfitted & (readings > 0), flat).filtered(data, False)[0])
        enough = sorted({candidate.readings for candidate in candidates})[:2][-1]  # For the first season.
        enough = max(enough, FEW) if len(candidates) > 1 else enough
        refit_at = np.where(readings < enough, np.minimum(2 * readings, enough), _NEVER)
        refit_at = np.where(unfitted & ~flat, readings + 1 + readings // 8, refit_at)
        return cls(tuple(members), status, least, most, readings, nonzero, refit_at)

    @property
    def candidates(self) -> list[Candidate]:
        return [member.candidate for member in self.members[:-1]]

    @property
    def out_of_date(self) -> Bool[np.ndarray, " K"]:
        """Whether a series has outgrown a provisional fit, or no longer has logarithms."""
        logged = np.any([member.logged & (member.weight > 0) for member in self.members], 0)
        return (self.readings >= self.refit_at) | (logged & (self.least <= 0))

    def take(self, which: Indices) -> "Ensemble":
        return Ensemble(
            tuple(member.take(which) for member in self.members), *(array[which] for array in self[1:])
        )

    def put(self, which: Indices, other: "Ensemble") -> "Ensemble":
        """With the other's series in these sorted places, which may run on beyond the last."""
        count = len(self.status)
        if len(which) == max(count, which[-1] + 1):
            return other
        order = np.arange(max(count, which[-1] + 1))
        order[which] = count + np.arange(len(which))
        members = tuple(map(Member.joined, self.members, other.members))
        return Ensemble(members, *map(np.append, self[1:], other[1:])).take(order)

    def filtered(self, data: Ragged, resume: bool) -> "Ensemble":
        """After these rows, which follow those that it has seen, or else are all that there are."""
        (least, most, readings, nonzero), members, refit_at = _extent(data), [], self.refit_at
        for member in self.members:
            after, _, residuals = member.filtered(data, resume)
            members.append(after)
            surprised = (self.status == FitStatus.CONSTANT) & data.each(np.logical_or, np.abs(residuals) > 10)
            refit_at = np.where(surprised | (after.weight != member.weight), 0, refit_at)
        if resume:
            least, most = np.fmin(least, self.least), np.fmax(most, self.most)
            readings, nonzero = readings + self.readings, nonzero + self.nonzero
        needed = max(candidate.nonzero for candidate in self.candidates)
        refit_at = np.where((self.nonzero < needed) & (self.nonzero < nonzero), 0, refit_at)
        refit_at = np.where((self.least == self.most) & (least < most), 0, refit_at)
        return Ensemble(tuple(members), self.status, least, most, readings, nonzero, refit_at)

    def updated(
        self, before: History, series: Indices, places: Indices, values: np.ndarray
    ) -> tuple[History, "Ensemble"]:
        """The history and the ensemble with sorted rows that they have not seen."""
        history, known, found = before.added(series, places, values), series < len(self.status), self
        series, read = series[known], ~np.isnan(values[known, 0])
        beyond = places[known] > before.last[series]
        late = np.unique(series[read & ~beyond])
        if len(onward := np.setdiff1d(series[beyond], late)):
            data = history.between(onward, before.last[onward] + 1)
            found = found.put(onward, found.take(onward).filtered(data, resume=True))
        if len(late):
            found = found.put(late, found.take(late).filtered(history.between(late), resume=False))
        stale = np.intersect1d(series, np.flatnonzero(found.out_of_date))
        if len(fresh := np.append(stale, np.arange(len(self.status), len(history.last)))):
            found = found.put(fresh, Ensemble.fitted(self.candidates, history.between(fresh)))
        return history, found

    def bands(self, u: Float[np.ndarray, "K T l"]) -> Float[np.ndarray, "5 K T"]:
        """The `BANDS` of the coming steps.

        A limit's distance is the root mean square of the members' own, widened by their disagreement.
        """
        values = np.concatenate([np.full((*u.shape[:2], 1), np.nan), u], 2)
        quantiles = [sign * normal_quantile(level) for level in (0.8, 0.95) for sign in (-1, 1)]
        total, mean, between = np.zeros((3, *values.shape[:2]))
        squares = np.zeros((len(quantiles), *mean.shape))
        for which, weight, logged, centre, deviation in self._predictions(values):
            median = self._unscaled(centre, logged, which)
            total[which] += weight  # West's running mean and sum of squares.
            distance = median - mean[which]
            mean[which] += distance * (weight / total[which])
            between[which] += weight * distance * (median - mean[which])
            for square, z in zip(squares, quantiles, strict=True):
                limit = self._unscaled(centre + z * deviation, logged, which)
                square[which] += weight * (limit - median) ** 2
        limits = (
            mean + np.sign(z) * np.sqrt(own + z**2 * between.clip(0))
            for own, z in zip(squares, quantiles, strict=True)
        )
        found = np.where(total > 0, [mean, *limits], np.nan)
        # A structure that the user chose is taken at its word.
        found = found.clip(np.where((self.least >= 0) & (len(self.members) > 2), 0, -np.inf)[:, None])
        flat = (self.status == FitStatus.CONSTANT) & (self.least == self.most)
        return np.where(flat[:, None], self.least[:, None], found)

    def surprises(self, values: Values, actual: Float[np.ndarray, "K T"]) -> Float[np.ndarray, "2 K T"]:
        """The expected reading at each step, and how many deviations from it the actual one lies."""
        total, expected, spread = np.zeros((3, *actual.shape))
        for which, weight, logged, centre, deviation in self._predictions(values):
            median = self._unscaled(centre, logged, which)
            change = np.log(actual[which] / median)
            slope = median * np.where(np.isfinite(change) & (change != 0), np.expm1(change) / change, 1)
            total[which] += weight
            expected[which] += weight * median
            spread[which] += weight * deviation * np.where(logged, slope, 1)
        return np.array([expected / total, (actual - expected) / spread])

    def _predictions(self, values: Values) -> Iterator[tuple[np.ndarray, ...]]:
        for member in self.members:
            if len(which := np.flatnonzero(member.weight)):
                yield which, member.weight[which, None], member.logged[which, None], *member.predicted(values)

    def _unscaled(self, values: np.ndarray, logged: np.ndarray, which: Indices) -> np.ndarray:
        """Exponential growth stops at ten times the largest reading, times the ratio of that to the least."""
        if not logged.any():
            return values
        ceiling = (10 * self.most * (self.most / self.least))[which, None]
        return np.where(logged, np.minimum(np.exp(values), ceiling), values)


def _extent(data: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    y = data.values[:, 0]
    readings, nonzero = (data.each(np.add, 1 * counted) for counted in (~np.isnan(y), np.abs(y) > 0))
    return data.each(np.fmin, y), data.each(np.fmax, y), readings, nonzero


def _weights(
    members: list[Member], densities: list[np.ndarray], data: Ragged
) -> Float[np.ndarray, "members K"]:
    """Akaike's weights on the readings that every member scored, flattened by the root of their count.

    They are flattened less between seasons, which matter more far ahead than the next reading shows.
    """
    alive = np.array([own.weight > 0 for own in members])
    alive &= [data.each(np.logical_or, np.isfinite(own)) for own in densities]
    needs = np.array([own.candidate.readings for own in members])
    # A season is not judged while it is first seen.
    scored = np.arange(len(data.values)) >= (data.starts + (alive.T * needs).max(1) // 2).repeat(data.lengths)
    for own, fitted in zip(densities, alive, strict=True):
        scored &= np.isfinite(own) | ~fitted.repeat(data.lengths)
    totals = np.array([data.each(np.add, np.where(scored, own, 0).astype(float)) for own in densities])
    totals = np.where(alive, totals - [[len(own.params)] for own in members], -np.inf)
    best = np.array([totals[needs == own].max(0) for own in needs])  # Of those with the same seasons.
    logarithms = (totals - best) / np.sqrt(data.each(np.add, 1 * scored).clip(1))
    weights = np.exp(logarithms + (best - best.max(0)) * _SEASONS)
    weights = np.where(weights >= _LEAST_WEIGHT, weights, 0)
    return weights / weights.sum(0).clip(1)


def _fallback(data: Ragged, chosen: np.ndarray, flat: np.ndarray) -> Member:
    """A level whose noise has the readings' spread, or if they show none yet a quarter of their size."""
    centre, variance = data.moments(data.values[:, 0])
    size = np.where(centre == 0, 1, centre) * np.where(flat, NEGLIGIBLE, 0.25)
    variance = np.where(chosen, np.where(flat | ~(variance > 0), size**2, variance), np.nan)
    params = {"level.variance": variance / 2, "noise.variance": variance}
    weight = 1.0 * ((variance > 0) & (variance < np.inf))
    return Member(
        FALLBACK, params, np.zeros(len(chosen), bool), weight, np.zeros((0, 0)), np.zeros((0, 0, 0))
    )
