"""The cost of `jplg.frames`: reading and writing many ids, a daily update, and a fit with two seasons.

    python benchmarks/fleet.py [tables] [update] [hourly]

Reading and updating are the best of three runs. Each fit is timed once, compiling included.
"""

import sys
import time

import numpy as np
import pandas as pd
from timing import describe_device

import jplg
from jplg.structural import Regression, Season, Trend

RANDOM = np.random.default_rng(0)


def seconds(function, runs=3):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def shops(count, dates):
    weekly = RANDOM.normal(0, 5, (count, 7))[:, np.arange(len(dates)) % 7]
    sales = 100 + RANDOM.normal(0, 0.5, weekly.shape).cumsum(1) + weekly + RANDOM.normal(0, 3, weekly.shape)
    ids = np.array([f"shop {k}" for k in range(count)], object).repeat(len(dates))
    return pd.DataFrame({"id": ids, "date": np.tile(dates, count), "sales": sales.ravel()})


def tables():
    for frequency, length in (("D", 5), ("D", 30), ("MS", 30)):
        table = shops(100_000, pd.date_range("2024", periods=length, freq=frequency))
        pivot, wide = seconds(lambda table=table: table.pivot(index="id", columns="date", values="sales"))

        def there_and_back(table=table, wide=wide):
            return jplg.frames.to_frame(wide.to_numpy(), jplg.frames.from_frame(table, id="id", time="date"))

        ours, back = seconds(there_and_back)
        assert np.array_equal(back["value_0"], table.sort_values(["id", "date"])["sales"])
        print(
            f"100,000 ids, {length} rows each ({frequency}): {ours:.2f} s, {ours / pivot:.1f} times pivot's"
        )


def update():
    dates = pd.date_range("2024", periods=121)
    table = shops(10_000, dates)
    past, today = table[table["date"] < dates[-1]], table[table["date"] == dates[-1]]
    spent, fleet = seconds(lambda: jplg.frames.fit(past, id="id", time="date", progress=False), 1)
    print(f"10,000 series of 120 days: fit {spent:.1f} s")
    first, updated = seconds(lambda: fleet.update(today), 1)
    print(f"  a day's update {seconds(lambda: fleet.update(today))[0]:.2f} s; the first {first:.2f} s")
    print(f"  a day's anomalies {seconds(lambda: fleet.anomalies(today))[0]:.2f} s")
    print(f"  a forecast of 28 days {seconds(lambda: updated.forecast(28))[0]:.2f} s")
    print(f"  refit {seconds(lambda: updated.refit(progress=False), 1)[0]:.1f} s")


def hourly():
    times = pd.date_range("2024", periods=16 * 168, freq="h")
    hour, working = times.hour.to_numpy(), times.day_of_week < 5
    u = {"heat": 10 + RANDOM.normal(0, 0.5, len(times)).cumsum(), "price": RANDOM.normal(40, 5, len(times))}
    u["holiday"] = 1.0 * np.isin(times.day_of_year, [1, 89, 92])
    load = 500 + 40 * np.sin(hour * np.pi / 12) + 60 * (working & (hour > 7) & (hour < 18))
    load += RANDOM.normal(0, 1, len(times)).cumsum() + RANDOM.normal(0, 5, len(times))
    table = pd.DataFrame(u | {"time": times, "load": load + np.column_stack([*u.values()]) @ [3, -1, -50]})
    for structure in (None, Trend() + Season(24) + Season(168, harmonics=10) + Regression()):
        options = {"y": "load", "u": list(u), "structure": structure, "progress": False}
        spent = seconds(lambda options=options: jplg.frames.fit(table, **options), 1)[0]
        print(f"16 weeks of hours with three regressors, structure={structure}: {spent:.1f} s")


if __name__ == "__main__":
    print(describe_device())
    for part in (hourly, tables, update):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
