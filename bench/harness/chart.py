"""The manual's chart: tokens per second of each program, against depth and in one layer."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moemesh._timing.whole_model import PHASES

from .data import Row, grouped
from .names import COMMON_FORMATS, FLOAT_FORMATS
from .tables import GGML, IK, machine_title, tokens_per_second

SERIES = (
    ("moemesh", ("packed",), "#0969da"),
    ("ik_llama.cpp", IK, "#e0823d"),
    ("llama.cpp (ggml)", GGML, "#8c959f"),
)
WIDTH = 0.28
CHARTED = (*COMMON_FORMATS, *FLOAT_FORMATS)  # more would not fit
# Text stays text, and ids are fixed, so that the file is small and a rerun changes little.
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moemesh", "font.size": 9})
matplotlib.rcParams.update({"font.sans-serif": ["DejaVu Sans"], "xtick.bottom": False})


def finish(axes: Axes, title: str) -> None:
    axes.locator_params(axis="y", nbins=4)
    axes.set_title(title, loc="left", fontsize=9, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)


def draw_formats(axes: Axes, rows: list[Row]) -> None:
    for index, (label, names, colour) in enumerate(SERIES):
        speeds = {
            place + (index - 1) * WIDTH: speed
            for place, row in enumerate(rows)
            if (speed := tokens_per_second(row, names))
        }
        if speeds:
            axes.bar([*speeds], [*speeds.values()], WIDTH, color=colour, label=label, clip_on=False)
    axes.set_xticks(range(len(rows)), [row["format"] for row in rows], fontsize=8)
    finish(axes, f"One {rows[0]['shape']} layer, T = {rows[0]['tokens']}")


def draw_depths(axes: Axes, rows: list[Row]) -> None:
    by_depth = {int(row["input"].removeprefix("depth ")): row for row in rows}
    for label, names, colour in SERIES:
        speeds = {d: s for d in sorted(by_depth) if (s := tokens_per_second(by_depth[d], names))}
        if speeds:
            axes.plot([*speeds], [*speeds.values()], "o-", markersize=3, color=colour, label=label)
    axes.set_xticks(sorted(by_depth))
    axes.set_xlabel("tokens in the context", fontsize=8)
    axes.set_ylim(bottom=0)
    phase = next(name for name, tokens in PHASES.items() if tokens == rows[0]["tokens"])
    finish(axes, f"{rows[0]['shape']}, {phase}")


def panels(rows: list[Row], shape: str) -> list[list[list[Row]]]:
    """Lines of panels: the models' prompts, their generation, and one layer."""
    models = [row for row in rows if row["mode"] == "model" and row["format"] == "f16"]
    lines = [
        [*grouped((row for row in models if row["tokens"] == tokens), "shape").values()]
        for tokens in list(PHASES.values())[:2]
    ]
    most_depths = max((len(panel) for panel in lines[0]), default=0)
    lines = [[panel for panel in line if len(panel) == most_depths] for line in lines]
    even = (r for r in rows if r["mode"] == "speed" and r["shape"] == shape and not r["skew"])
    layers = grouped((r for r in even if r["format"] in CHARTED), "tokens")
    if layers:
        lines.append([layers[end] for end in dict.fromkeys((max(layers), min(layers)))])
    return [line for line in lines if line]


def draw(lines: list[list[list[Row]]], path: Path) -> None:
    figure = Figure(figsize=(10, 0.7 + 2.1 * len(lines)), layout="constrained")
    grid = figure.add_gridspec(len(lines), 1)
    for place, line in enumerate(lines):
        cells = grid[place].subgridspec(1, len(line))
        for column, rows in enumerate(line):
            draw_panel = draw_depths if rows[0]["mode"] == "model" else draw_formats
            draw_panel(figure.add_subplot(cells[column]), rows)
    legends = (axes.get_legend_handles_labels() for axes in figure.axes)
    legend = max(legends, key=lambda handles_and_labels: len(handles_and_labels[1]))
    figure.legend(*legend, loc="outside lower center", ncols=len(SERIES), frameon=False)
    figure.suptitle(f"Tokens per second: {machine_title(lines[0][0][0])}")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
