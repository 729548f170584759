"""Draw the figures that `benchmarks.loading --json` wrote: `python -m benchmarks.chart FIGURES.json OUT.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.peers import PEERS

COLOURS = {"headrace": "#0b7285", "the fastest peer": "#e8a04c", "zarr-python": "#adb5bd"}


def draw(figures, path):
    stores = figures["stores"]
    figure = Figure(figsize=(8, 0.55 * len(stores) + 1), layout="constrained")
    axes = figure.subplots()
    for place, (label, colour) in enumerate(COLOURS.items()):
        names = [label] if label != "the fastest peer" else PEERS
        rates = [
            max(found.get(name, {}).get("median", 0) for name in names) / 1e9 for found in stores.values()
        ]
        bars = axes.barh(
            [row + (place - 1) * 0.28 for row in range(len(stores))], rates, 0.27, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(stores)), list(stores))
    axes.invert_yaxis()
    axes.set_xlabel(
        f"GB/s of decoded input; {figures['device']}, {figures['cores']} cores; generated stores, cached"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
