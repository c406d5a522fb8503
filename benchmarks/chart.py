"""Draws the README's chart from the results that dense.py and models.py saved."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS = Path(__file__).with_name("results")
CHART = Path(__file__).parents[1] / "docs/speed.svg"
COLOURS = {"untuned": "#8fb8e6", "tuned": "#1767c0"}


def speeds(dense, models):
    means = {version: figures["geometric mean"] for version, figures in dense["summary"].items()}
    rows = {f"dense, {len(dense['rows'])} shapes\nagainst OpenBLAS": means}
    return rows | {f"{row['model']}\nagainst ONNX Runtime": row for row in models["rows"]}


def draw(rows, machine):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "schedlib", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 3.3), layout="constrained")
    for shift, (version, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
        known = {i + shift: row[version] for i, row in enumerate(rows.values()) if version in row}
        bars = axes.barh(list(known), list(known.values()), 0.36, color=colour, label=version)
        axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    model = machine["target"].partition("-mcpu=")[2].split()[0]
    axes.set_xlabel(
        f"float32 speed over the peer's, {machine['threads']} cores of {machine['cpu']} ({model})"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    dense, models = (json.loads((RESULTS / f"{n}.json").read_text()) for n in ("dense", "models"))
    draw(speeds(dense, models), dense["machine"])
