"""Draw the ratios that `speed.py --json FILE` wrote: python benchmarks/plot_speed.py FILE PICTURE."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

rows = json.loads(Path(sys.argv[1]).read_text())
labels = list(dict.fromkeys(f"{row['workload']}  ({row['peer']})" for row in rows))
figure = Figure(figsize=(9, 7.5), layout="constrained")
axes = figure.subplots()
for kind, shift in (("value", -0.2), ("gradient", 0.2)):
    chosen = [row for row in rows if row["kind"] == kind]
    places = [labels.index(f"{row['workload']}  ({row['peer']})") + shift for row in chosen]
    axes.bar_label(
        axes.barh(places, [row["ratio"] for row in chosen], 0.4, label=kind), fmt="%.1f", padding=2
    )
axes.axvline(1, color="black", linewidth=0.8)
axes.set(yticks=range(len(labels)), yticklabels=labels, xlabel="times faster than the peer")
axes.margins(x=0.1)
axes.invert_yaxis()
axes.legend()
figure.savefig(sys.argv[2], dpi=100)
