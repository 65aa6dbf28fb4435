"""The manual's charts: tokens per second of each contender, for one layer and for whole models."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .tables import TITLES, Run, present

COLOURS = {"packed": "#0969da", "ik": "#e0823d", "ggml": "#8c959f", "transformers": "#c9b458"}
MODEL_COLOURS = (COLOURS["packed"], COLOURS["ggml"], COLOURS["ik"])
# Text stays text, and ids are fixed, so that the file is small and a rerun changes little.
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moemesh", "font.size": 9})


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw_models(speeds: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """`speeds` is by phase, model and contender. Each model has a row, with a scale of its own."""
    models = list(next(iter(speeds.values())))
    figure = Figure(figsize=(9, 1.25 * len(models)), layout="constrained")
    for row, model in enumerate(models):
        for column, (phase, by_model) in enumerate(speeds.items()):
            axes = figure.add_subplot(len(models), len(speeds), row * len(speeds) + column + 1)
            bars = axes.barh([*by_model[model]], [*by_model[model].values()], color=MODEL_COLOURS)
            axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.set_title(f"{model}: {phase}, tokens/s", loc="left", fontsize=9, weight="bold")
            axes.invert_yaxis()
            axes.margins(x=0.12)
            axes.set_xticks([])
            axes.tick_params(left=False, labelleft=column == 0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    save(figure, path)


def draw(run: Run, shape: str, path: Path) -> None:
    rows = [row for row in run["rows"] if row["shape"] == shape]
    names = [name for name in present(rows) if name in COLOURS]
    counts = sorted({row["tokens"] for row in rows})
    counts = sorted({counts[0], counts[-1]})
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    width = 0.84 / len(names)
    for index, tokens in enumerate(counts):
        axes = figure.add_subplot(1, len(counts), index + 1)
        panel = [row for row in rows if row["tokens"] == tokens]
        for offset, name in enumerate(names):
            speeds = {
                place + offset * width: 1e3 * tokens / row["results"][name]["ms"]
                for place, row in enumerate(panel)
                if name in row["results"]
            }
            title = TITLES[name] if index == 0 else None
            axes.bar([*speeds], [*speeds.values()], width, color=COLOURS[name], label=title)
        centres = [place + width * (len(names) - 1) / 2 for place in range(len(panel))]
        axes.set_xticks(centres, [row["format"] for row in panel])
        axes.set_title(f"{tokens} token{'s' * (tokens > 1)} per call")
        axes.set_ylabel("tokens per second")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#eaeef2")
        axes.set_axisbelow(True)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.suptitle(f"One {shape} MoE layer: {run['cpu']}, {run['isa']}, {run['threads']} threads")
    save(figure, path)
