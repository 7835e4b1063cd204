"""Draws the README's chart from the rows that `speed.py --json` wrote. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"sym": "#0068b5", "llama.cpp": "#e08e2b", "ik_llama.cpp": "#a8532e", "stock": "#999999"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = json.loads(args.rows.read_text())
    sizes = list(dict.fromkeys(row["model"] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 10})
    figure, axes = plt.subplots(
        len(sizes), 2, figsize=(9, 2.4 * len(sizes)), sharey=True, squeeze=False, layout="constrained"
    )
    for size, pair in zip(sizes, axes, strict=True):
        shown = [row for row in rows if row["model"] == size][::-1]
        labels = [row["engine"].replace("sym_", "ipex_lowbit sym_") for row in shown]
        colours = [
            next((colour for start, colour in COLOURS.items() if row["engine"].startswith(start)), "#666666")
            for row in shown
        ]
        for phase, panel in zip(("prefill", "decode"), pair, strict=True):
            bars = panel.barh(labels, [row[phase] for row in shown], color=colours)
            panel.bar_label(bars, fmt=lambda rate: f"{rate:,.{0 if rate >= 100 else 1}f}", padding=3)
            panel.set_title(f"SmolLM2-{size} {phase}, tokens/s", loc="left", fontsize=10, fontweight="bold")
            panel.set_xticks([])
            panel.margins(x=0.15)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(args.picture, metadata={"Date": None} if args.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
