"""Draws KL divergence against size, on the first text of the rows that `sizes.py --json` wrote. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

SERIES = {
    "ipex_lowbit, rotated, no data given": ("#0068b5", "o-"),
    "ipex_lowbit, uncalibrated": ("#999999", "s-"),
    "llama.cpp with an importance matrix": ("#e08e2b", "D-"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", default="SmolLM2-1.7B-Instruct on WikiText-2")
    args = parser.parse_args()
    rows = sorted(json.loads(args.rows.read_text()), key=lambda row: row["MB"])
    score = next(key for key in rows[0] if key.startswith("KL"))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 10})
    figure, panel = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for number, (label, (colour, style)) in enumerate(SERIES.items()):
        own = [row for row in rows if number == (2 if row["by"] == "llama.cpp" else "rot" not in row["format"])]
        panel.plot([row["MB"] for row in own], [row[score] for row in own], style, color=colour, label=label, lw=1)
        for row in own:
            text = row["format"] + (f", made in {row['seconds to make']:.0f} s" if number == 0 else "")
            place = {"xytext": (-4, -15), "ha": "right"} if number == 0 else {"xytext": (6, 4)}
            panel.annotate(text, (row["MB"], row[score]), textcoords="offset points", color=colour, **place)
    panel.set(xlabel="weights, MB", ylabel="KL divergence from float32 (lower is better)", yscale="log")
    panel.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 3, 5)))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter("")
    panel.set_title(args.title, loc="left", fontsize=10, fontweight="bold")
    panel.margins(x=0.4, y=0.35)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="upper right")
    figure.savefig(args.picture, metadata={"Date": None} if args.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
