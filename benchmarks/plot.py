"""Plots a run of compare.py: each case's speed over that of its best rival.

python benchmarks/compare.py --json results.json
python benchmarks/plot.py results.json docs/speed.png
"""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "forward": "Attention forward",
    "training": "With the backward",
    "model-forward": "Models' forward",
    "model-training": "With the backward",
}
FASTER, SLOWER = "#2a6fb0", "#c9702a"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    shown = {name: results["suites"][name] for name in PANELS if name in results["suites"]}

    figure = Figure(figsize=(4.2 * len(shown), 5.4), layout="constrained")
    figure.suptitle(f"Speed over the best rival. {results['setting']}", fontsize=10)
    panels = figure.subplots(1, len(shown), sharex=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, shown.items(), strict=True):
        ratios = [row["ratio"] for row in rows]
        colors = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
        labels = [row["label"].replace("(", "").replace(")", "") for row in rows]
        bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], fontsize=7, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_ylim(max(map(len, shown.values())) - 0.4, -0.6)
        axes.use_sticky_edges = False
        axes.margins(x=0.25)
        axes.set_title(f"{PANELS[name]}: {statistics.geometric_mean(ratios):.2f}x", fontsize=9)
        axes.tick_params(labelsize=7)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
