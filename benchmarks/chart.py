"""Draws the README's chart from the results that dense.py and models.py saved."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS = Path(__file__).with_name("results")
CHART = Path(__file__).parents[1] / "docs/speed.svg"


def speeds(dense, models):
    mean = dense["summary"]["untuned"]["geometric mean"]
    rows = {f"dense, {len(dense['rows'])} shapes, against OpenBLAS": mean}
    return rows | {row["model"]: row["the faster"] for row in models["rows"]}


def draw(rows, machine):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "schedlib", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    bars = axes.barh(range(len(rows)), list(rows.values()), 0.6, color="#1767c0")
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    model = machine["target"].partition("-mcpu=")[2].split()[0]
    axes.set_xlabel(
        "untuned speed; models are against the faster of ONNX Runtime and OpenVINO\n"
        f"{machine['threads']} cores of {machine['cpu']} ({model})"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    dense, models = (json.loads((RESULTS / f"{n}.json").read_text()) for n in ("dense", "models"))
    draw(speeds(dense, models), dense["machine"])
