"""The search behind `fit`: score many cheap estimates, then refine the few that might win.

The data are standardised, and a copy with its gaps filled by stochastic EM serves the regressions alone.
The best subspace dimension is refined, and one neighbour if that might win. An autoregression is a PLG too,
and is refined only if `dim` is given. A flexible model can win by explaining one odd event, so a lead over
BIC's autoregression counts only as far as it holds without the best and the worst stretch of the data.
Orders are compared on a sample of the steps, and a refined winner is refined again on all of them.
"""

from typing import NamedTuple

import numpy as np

from jplg.identify.candidates import Candidate, Proposals, best
from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import (
    System,
    free_run_misfit,
    log_likelihood,
    misfit_ahead,
    step_scores,
    with_broad_start,
)
from jplg.identify.stability import radius, stabilised
from jplg.learning.driver import Stop
from jplg.learning.likelihoods import Options
from jplg.learning.problems import pose
from jplg.learning.refine import refine_all
from jplg.models.batches import stack
from jplg.models.plg import skyline as sky
from jplg.models.plg.skyline import Skyline

# Every shape that is refined is compiled anew.
_MOST_SHAPES = 2
# The work allowed for a round of refinement. A limit on time would make the result depend on the machine.
_WORK = 2e9
_WORK_OF_ANY_STEP = 20_000
# A model whose work buys fewer steps than this is costly: it gets one round at most, and no neighbour.
_STEPS_TO_SPARE = 40
# A round ends when ten steps gain fewer nats than this in all, which is less than a parameter costs.
_NEGLIGIBLE = 0.3
# A round has a prior centred on its start, worth this share of the data. The start is consistent too, so
# this costs little, and it stops the flattest directions from chasing what is peculiar to one record.
_TRUST_IN_START = 0.3
# A round that gains more nats per reading than this had a poor start, and is followed by another.
_LARGE_GAIN = 0.02
_MOST_ROUNDS = 4
_STRETCHES = 8
# The leaders are made safe, and are judged on their predictions this many steps ahead as well.
_LEADERS, _AHEAD = 3, 10
_AS_GOOD = 0.3  # Those errors overlap, and overfit. So only the part of a gap above this share counts.
# A stable model is preferred unless it loses this many nats, which chance seldom gives a unit root.
_CHANCE = 4.0
# A record cannot tell a mode slower than itself from a drift. So it may lose these nats a reading too.
_DRIFT = 0.01
_DECAYS = (0.1, 3, 10, 30)  # The time constants that are tried are the length of a record over these.


class Outcome(NamedTuple):
    """A candidate, with the log-likelihood at each step of its refinement if it had one."""

    candidate: Candidate
    history: np.ndarray | None = None
    stop: int = Stop.CONVERGED

    @property
    def score(self) -> float:
        return self.candidate.score

    def scoring(self, score: float) -> "Outcome":
        return self._replace(candidate=self.candidate._replace(score=float(score)))


def first_estimates(proposals: Proposals, dim: int, skyline: Skyline | None) -> list[Candidate]:
    """The cheap ones of this size. Call it, and all that follows, with x64 enabled."""
    m, starts = proposals.episodes.channels, []
    # These estimates have a general H, which a skyline holds only if it takes in as many channels as it can.
    if skyline is None or len(sky.observed(skyline)) == min(dim, m):
        starts = proposals.autoregressions(dim) + proposals.subspace(dim)
        starts = [start._replace(skyline=skyline or start.skyline) for start in starts]
    leader = best(starts).score if starts else -np.inf
    starts += proposals.instrumental(skyline or sky.even_skyline(dim, m), leader)
    if not starts or best(starts).score == -np.inf:
        raise ValueError(
            f"y has too little data for a model of dimension {dim}: {proposals.episodes.readings} readings, "
            f"in episodes of up to {proposals.episodes.y.shape[1]} steps. Lower dim, or let fit choose it."
        )
    return starts


def ranked(tried: list[Outcome], proposals: Proposals) -> list[Outcome]:
    """The best first, with no credit for a lead over BIC's autoregression that one stretch of the data gives.

    A flexible model can win by explaining one odd episode, such as an overflow, and then fail on the next.
    So the data are cut into stretches, and a lead counts only as far as it holds without the best and worst.
    """
    episodes, size = proposals.episodes, proposals.episodes.channels * proposals.short_lags
    plain = [o for o in tried if o.candidate.method == "autoregression" and o.candidate.dim == size]
    scored = episodes.running & (np.arange(episodes.y.shape[1]) >= proposals.criterion.burn_in)
    tried = sorted(tried, key=lambda outcome: -outcome.score)
    if not plain or plain[0].score == -np.inf or scored.sum() < _STRETCHES:
        return tried
    reference = step_scores(plain[0].candidate.system, episodes)

    def discounted(outcome: Outcome) -> Outcome:
        leads = (step_scores(outcome.candidate.system, episodes) - reference)[scored]
        leads = np.sort([stretch.mean() for stretch in np.array_split(leads, _STRETCHES)])
        optimism = max(leads.mean() - leads[1:-1].mean(), 0) * scored.sum()
        return outcome.scoring(outcome.score - optimism / np.isfinite(episodes.y[scored]).sum())

    tried = [discounted(outcome) if outcome.score > plain[0].score else outcome for outcome in tried]
    return sorted(tried, key=lambda outcome: -outcome.score)


def judged(tried: list[Outcome], proposals: Proposals) -> list[Outcome]:
    """The ranked models, with the leaders stable unless the data deny it, and judged several steps ahead.

    Those predictions count as if every tenth reading had been scored so.
    """
    leaders = [safe(outcome, proposals) for outcome in tried[:_LEADERS]]
    sample, skip = proposals.filled.sample(2_000, 2_000), proposals.criterion.burn_in
    ahead, misfits = min(_AHEAD, sample.y.shape[1] // 2), np.full(len(leaders), np.nan)
    with np.errstate(all="ignore"):
        for k in np.flatnonzero([a.score > -np.inf for a in leaders]):
            misfits[k] = misfit_ahead(leaders[k].candidate.system, sample, ahead, skip)
    behind = np.nan_to_num(misfits - np.fmin.reduce(misfits) - _AS_GOOD).clip(0) / _AHEAD
    leaders = [a.scoring(a.score - lag) for a, lag in zip(leaders, behind, strict=True)]
    # The others were not examined, so they cannot pass the best of those that were, unless they are stable.
    last = min(a.score for a in leaders)
    others = [
        a.scoring(a.score - behind.max() if radius(a.candidate.system) < 1 else min(a.score, last))
        for a in tried[_LEADERS:]
    ]
    return sorted(leaders + others, key=lambda outcome: -outcome.score)


def safe(outcome: Outcome, proposals: Proposals) -> Outcome:
    """Of the stable forms that the data allow, that which runs free best. If there is none, a lower score."""
    system, episodes, skip = outcome.candidate.system, proposals.episodes, proposals.criterion.burn_in
    length, size = max(episodes.y.shape[1], 20), radius(system)
    if outcome.score == -np.inf or size < (1 - 1 / length if episodes.inputs else 1):
        return outcome
    value, readings = log_likelihood(system, episodes, skip), episodes.readings
    allowance = _CHANCE + _DRIFT * readings * (size < 1 + 2 / length)
    limits, forms = [1 - decay / length for decay in _DECAYS if decay < length / 2], []
    for form, moving in stabilised(system, proposals.filled, limits, 3 * length // 2):
        forms.append((max(value - log_likelihood(form, episodes, skip), 0), form, moving))
        if forms[-1][0] > 10 * (allowance + _DRIFT * readings):
            break
    if (least := min((loss for loss, *_ in forms), default=np.inf)) > allowance:
        return outcome.scoring(outcome.score - (size >= 1) * allowance / readings)
    forms = [form for form in forms if form[0] <= least + max(_CHANCE / 2, _DRIFT * readings / 2)]
    loss, system, _ = min(forms, key=lambda form: (form[2], free_run_misfit(form[1], proposals.filled, skip)))
    changed = outcome._replace(candidate=outcome.candidate._replace(system=system))
    return changed.scoring(outcome.score - loss / readings)


def search_orders(proposals: Proposals, progress: bool) -> list[Outcome]:
    """Refines the best dimension of the ladder, and walks to its neighbours while that pays."""
    rungs = [rung for rung in proposals.ladder() if rung.score > -np.inf]
    tried = [Outcome(candidate) for candidate in proposals.autoregressions(None) + rungs]
    refined: dict[int, Outcome] = {}
    waiting = [int(np.argmax([rung.score for rung in rungs]))] if rungs else []
    while waiting and len(refined) < _MOST_SHAPES:
        rung = rungs[waiting[0]]
        costly = _affordable_steps(rung.dim, proposals.episodes) < _STEPS_TO_SPARE
        if costly and rung.score < best(tried).score - _LARGE_GAIN:
            break
        others = proposals.instrumental(sky.even_skyline(rung.dim, proposals.episodes.channels), rung.score)
        (refined[waiting[0]],) = improve([best([rung, *others])], [proposals], progress)
        tried += [*map(Outcome, others), refined[waiting[0]]]
        if costly:
            break
        place = max(refined, key=lambda place: refined[place].score)
        # A neighbour is worth a compilation only if twice the gain seen here would put it in the lead.
        needed = best(tried).score - 2 * (refined[place].score - rungs[place].score)
        near = [other for other in (place - 1, place + 1) if 0 <= other < len(rungs) and other not in refined]
        waiting = [other for other in near if rungs[other].score > needed]
    return tried


def improve(
    starts: list[Candidate], proposals: list[Proposals], progress: bool, data: list[Episodes] | None = None
) -> list[Outcome]:
    """Refines a candidate of each group at once, on the proposals' own data unless others are given."""
    data, dim = data or [own.episodes for own in proposals], starts[0].dim
    # The likelihood of a few episodes grows without bound as their initial covariance shrinks.
    learn_start = all(len(a.y) >= 10 * dim for a in data) and not any(a.criterion.burn_in for a in proposals)
    fixed = () if learn_start else ("mu0", "Sigma0")
    models = [start.system.to_plg(proposals[0].feedthrough, start.skyline) for start in starts]
    y, u, groups = *data[0], None
    if len(data) > 1:
        y, u = ([episode for own in data for episode in own[k]] for k in (0, 1))  # type: ignore[assignment]
        groups = np.repeat(range(len(data)), [len(own.y) for own in data])
    model, problems = pose(
        models[0] if groups is None else stack(models), y, u if data[0].inputs else None, groups=groups
    )
    steps, readings = min(_affordable_steps(dim, own) for own in data), problems.readings
    options = Options(max_steps=steps, tolerance=_NEGLIGIBLE / readings, progress=progress)
    shrinkage, history = [_TRUST_IN_START * own.running.sum() for own in data], np.zeros((len(data), 0))
    for _ in range(1 if steps < _STEPS_TO_SPARE else _MOST_ROUNDS):
        result = refine_all(model, problems, None, fixed, options, shrinkage)
        model, climb = result.model, np.atleast_2d(result.history)
        history = np.hstack([history[:, :-1], climb])
        if (climb[:, -1] - climb[:, 0] < _LARGE_GAIN * readings).all():
            break
    outcomes = []
    for k, (start, own) in enumerate(zip(starts, proposals, strict=True)):
        system = System.from_plg(model if groups is None else model[k], own.episodes.inputs)
        system = system if learn_start else own.criterion.start(with_broad_start(system, own.episodes))
        score = own.criterion.score(system, own.parameters(dim))
        candidate = Candidate(start.method, system, own.parameters(dim), score, model.skyline)
        outcomes.append(Outcome(candidate, history[k], int(np.asarray(result._stop).flat[k])))
    return outcomes


def _affordable_steps(dim: int, episodes: Episodes) -> int:
    (count, length), size = episodes.y.shape[:2], dim + episodes.channels
    covariances = count if episodes.gaps.any() else 1
    work = length * (_WORK_OF_ANY_STEP + covariances * size**3 + count * size**2)
    return int(np.clip(_WORK / work, 15, 80))
