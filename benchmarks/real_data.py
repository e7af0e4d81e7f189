"""Scores `jplg.fit` on real records, beside an autoregression and N4SID, which it computes too.

    pip install ".[bench]"
    python benchmarks/real_data.py [FOLDER [SET ...]]

The score is the mean one-step log density of a held-out reading, in nats, with every column standardised by
its training mean and deviation. Every fourth episode is held out, or the last 30% of a single record. A set
with inputs has two rows: with `feedthrough` off and on. The baselines see the current input
in the second only. The autoregression (ARX) is least squares with the lags that BIC prefers.

The free run predicts all the held-out readings from the inputs alone, given the training part of the record,
or the first 20 steps of an episode. Its fit is the channels' mean of `100 (1 - |error| / |y - mean|)`.

The storms come with jplg. The others are read from FOLDER, or $JPLG_REFERENCE_DATA, as SET.csv with these
columns and the rows in order of time. A set that is not there is left out.

hair_dryer      voltage, temperature
cd_player_arm   u1, u2, y1, y2
glass_furnace   heat1, cool, heat2, temp1, ..., temp6
    The inputs and then the outputs of the records of these names in DaISy (B. De Moor, ed., KU Leuven),
    homes.esat.kuleuven.be/~smc/daisy, or data/*.dat in github.com/robotsorcerer/FARNN at 9cfb82f.
tclab_runs      run, heater, temp1, temp2
    data/validation_experiment_env_2_*_run_*.csv in github.com/dowlinglab/pyomo-doe at 4feb3bd: the first
    heater and both temperatures, at the sample nearest each 3 s. Runs 1 to 3 have the sine of period 2
    minutes, 4 to 6 that of 30 s, 7 to 9 that of 5 minutes, and 10 to 12 the step.
cascaded_tanks  pump, level
    The estimation record of the cascaded tanks (M. Schoukens and J.-P. Noël), nonlinearbenchmark.org.
"""

import argparse
import functools
import os
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jplg

# The inputs, the outputs, and the number of states that N4SID is given.
SETS = {
    "storms": ([], ["lat", "lon", "wind", "pressure"], None),
    "tclab_runs": (["heater"], ["temp1", "temp2"], None),
    "hair_dryer": (["voltage"], ["temperature"], 4),
    "cd_player_arm": (["u1", "u2"], ["y1", "y2"], 6),
    "glass_furnace": (["heat1", "cool", "heat2"], [f"temp{i}" for i in range(1, 7)], 8),
    "cascaded_tanks": (["pump"], ["level"], 2),
}
MOST_LAGS = 20


class Split(NamedTuple):
    """Episodes with the readings in their first `channels` columns. Those of `test` count from `first`."""

    train: list[np.ndarray]
    test: list[np.ndarray]
    first: int
    channels: int

    def arguments(self, episodes):
        y, u = zip(*(np.hsplit(episode, [self.channels]) for episode in episodes), strict=True)
        return list(y), list(u) if u[0].size else None

    def score(self, model):
        steps = np.asarray(jplg.filter(model, *self.arguments(self.test)).step_log_likelihood, float)
        return steps[:, self.first :].sum() / self.readings

    def free_run(self, predict):
        """`predict(episode, first)` gives the readings from step `first` on."""
        first = self.first or MOST_LAGS
        y = np.vstack([episode[first:, : self.channels] for episode in self.test])
        errors = y - np.vstack([predict(episode, first) for episode in self.test])
        return 100 * (1 - np.linalg.norm(errors, axis=0) / np.linalg.norm(y - y.mean(0), axis=0))

    def forecast(self, model, episode, first):
        y, u = np.hsplit(episode, [self.channels])
        return jplg.forecast(model, y[:first], u, steps=len(y) - first).mean

    @property
    def readings(self):
        return self.channels * sum(len(episode) - self.first for episode in self.test)


def read(name, folder):
    if name == "storms":
        return list(jplg.datasets.storms().y)
    table, (inputs, outputs, _) = pd.read_csv(folder / f"{name}.csv"), SETS[name]
    table = table[table["record"] == "estimation"] if "record" in table else table
    runs = [run for _, run in table.groupby("run")] if "run" in table else [table]
    return [run[outputs + inputs].to_numpy(float) for run in runs]


def split(episodes, channels):
    first = 7 * len(episodes[0]) // 10 if len(episodes) == 1 else 0
    train = [episodes[0][:first]] if first else [e for index, e in enumerate(episodes) if index % 4 != 3]
    mean, deviation = np.vstack(train).mean(0), np.vstack(train).std(0)
    train, test = ([(e - mean) / deviation for e in part] for part in (train, episodes[3::4] or episodes))
    return Split(train, test, first, channels)


def autoregression(data, feedthrough):
    """Its score and free run. An episode's first steps have their own regressions, or shorter ones."""
    m = data.channels

    def rows(episodes, lags, steps):
        pairs = [(e, t) for e in episodes for t in range(len(e))[steps]]
        known = [np.r_[1, e[t, m:] * feedthrough, e[t - lags : t].ravel()] for e, t in pairs]
        return np.array(known), np.array([e[t, :m] for e, t in pairs])

    def regress(lags, steps):
        known, present = rows(data.train, lags, steps)
        coefficients = np.linalg.lstsq(known, present)[0]
        errors = present - known @ coefficients
        return coefficients, errors.T @ errors / len(errors), len(errors)

    def bic(lags):
        coefficients, cov, count = regress(lags, slice(most, None))
        return count * np.linalg.slogdet(cov)[1] + coefficients.size * np.log(count)

    def log_density(lags, fitted, scored):
        (coefficients, cov, _), (known, present) = regress(lags, fitted), rows(data.test, lags, scored)
        errors = present - known @ coefficients
        misfit = (errors @ np.linalg.inv(cov) * errors).sum()
        return -(misfit + len(errors) * np.linalg.slogdet(2 * np.pi * cov)[1]) / 2

    longest = np.median([len(episode) for episode in data.train]) // 4
    most = int(min(MOST_LAGS, longest, sum(map(len, data.train)) // (5 * data.train[0].shape[1])))
    lags, many = min(range(1, most + 1), key=bic), len(data.train) > 100
    total = log_density(lags, slice(lags, None), slice(max(lags, data.first), None))
    for t in range(data.first, lags):
        total += log_density(t, slice(t, t + 1 if many else None), slice(t, t + 1))
    coefficients = regress(lags, slice(lags, None))[0]

    def predict(episode, first):
        episode = episode.copy()
        for t in range(first, len(episode)):
            episode[t, :m] = rows([episode], lags, slice(t, t + 1))[0][0] @ coefficients
        return episode[first:, :m]

    return total / data.readings, predict


def n4sid(data, states):
    from nfoursid.nfoursid import NFourSID

    table, m = pd.DataFrame(data.train[0]).add_prefix("column"), data.channels
    search = NFourSID(table, list(table)[:m], list(table)[m:], num_block_rows=10)
    search.subspace_identification()
    found, noise = search.system_identification(rank=states)
    matrices = {"A": found.a, "B": found.b, "H": found.c, "D": found.d}
    noises = {"R": noise[:m, :m], "cross_cov": noise[m:, :m], "Q": noise[m:, m:]}
    with jax.enable_x64(True):
        start = {"initial_mean": np.zeros(states), "initial_cov": np.eye(states)}
        return data.score(jplg.LDS(**matrices, **noises, **start))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("JPLG_REFERENCE_DATA", "."))
    parser.add_argument("sets", nargs="*")
    arguments = parser.parse_args()
    present = [name for name in SETS if name == "storms" or (arguments.folder / f"{name}.csv").exists()]
    titles = [
        "set",
        "`feedthrough`",
        "`fit`",
        "ARX",
        "N4SID",
        "free run: `fit`",
        "ARX",
        "largest pole",
        "model",
        "seconds",
    ]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name in arguments.sets or present:
        inputs, outputs, states = SETS[name]
        data = split(read(name, arguments.folder), len(outputs))
        for feedthrough in [False, True][: 1 + bool(inputs)]:
            with warnings.catch_warnings(action="ignore"):
                start = time.perf_counter()
                result = jplg.fit(*data.arguments(data.train), feedthrough=feedthrough, progress=False)
                seconds = time.perf_counter() - start
            winner, (score, predict) = result.orders[0], autoregression(data, feedthrough)
            runs = functools.partial(data.forecast, result.model), predict
            row = (
                name,
                "on" if feedthrough else "off",
                f"{data.score(result.model):.3f}",
                f"{score:.3f}",
                f"{n4sid(data, states):.3f}" if states and feedthrough else "",
                *(f"{data.free_run(run).mean():.3g}%" if inputs else "" for run in runs),
                f"{abs(np.asarray(jplg.poles(result.model))[0]):.4f}",
                f"{winner.method}{', refined' * winner.refined}, n = {winner.dim}",
                f"{seconds:.1f}",
            )
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
