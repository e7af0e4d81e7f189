"""Scores `jplg.fit`, with its defaults, on real data sets beside published baselines.

    python benchmarks/real_data.py FOLDER [SET ...]

FOLDER, which defaults to $JPLG_REFERENCE_DATA, holds baselines.json and the tables that it names. The score
is the mean one-step log predictive density per held-out reading, in nats, with every column standardised by
its training mean and deviation. Every fourth episode is held out, or the last 30% of a single record.
"""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jplg


def split(table: pd.DataFrame, spec: dict) -> tuple[list[pd.DataFrame], list[pd.DataFrame], int]:
    """The episodes to learn from, those to filter, and the first step of these that is scored."""
    if spec["id"] is None:
        cut = 7 * len(table) // 10
        return [table[:cut]], [table], cut
    episodes = [episode.sort_values(spec["time"]) for _, episode in table.groupby(spec["id"])]
    return [episode for index, episode in enumerate(episodes) if index % 4 != 3], episodes[3::4], 0


def evaluate(folder: Path, spec: dict) -> tuple[float, str, float]:
    """The held-out score, a description of the model, and the seconds that `fit` took."""
    train, test, first = split(pd.read_csv(folder / spec["file"]), spec)
    pooled = pd.concat(train)

    def standardise(episodes: list[pd.DataFrame]) -> list[list[np.ndarray] | None]:
        return [
            [((e[names] - pooled[names].mean()) / pooled[names].std(ddof=0)).to_numpy() for e in episodes]
            if names
            else None
            for names in (spec["outputs"], spec["inputs"])
        ]

    start = time.perf_counter()
    result = jplg.fit(*standardise(train), feedthrough=bool(spec["inputs"]), progress=False)
    seconds = time.perf_counter() - start
    steps = np.asarray(jplg.filter(result.model, *standardise(test)).step_log_likelihood, float)
    readings = sum(len(episode) - first for episode in test) * len(spec["outputs"])
    winner = result.orders[0]
    return (
        steps[:, first:].sum() / readings,
        f"{winner.method}{', refined' * winner.refined}, n = {winner.dim}",
        seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("JPLG_REFERENCE_DATA"))
    parser.add_argument("sets", nargs="*")
    arguments = parser.parse_args()
    if arguments.folder is None:
        parser.error("give FOLDER, or set JPLG_REFERENCE_DATA")
    specs = json.loads((arguments.folder / "baselines.json").read_text())
    print("| set | `fit` | best baseline | difference | model | seconds |\n|---|---|---|---|---|---|")
    for name in arguments.sets or specs:
        score, model, seconds = evaluate(arguments.folder, specs[name])
        baseline, target = max(specs[name]["scores"].items(), key=lambda item: item[1])
        row = (
            name,
            f"{score:.3f}",
            f"{target:.3f} ({baseline})",
            f"{score - target:+.3f}",
            model,
            f"{seconds:.0f}",
        )
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
