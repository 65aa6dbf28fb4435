"""The manual's chart: tokens per second of each program, in whole models and in one layer."""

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


def draw_panel(axes: Axes, title: str, rows: list[Row]) -> None:
    for index, (label, names, colour) in enumerate(SERIES):
        speeds = {
            place + (index - 1) * WIDTH: speed
            for place, row in enumerate(rows)
            if (speed := tokens_per_second(row, names))
        }
        if speeds:
            axes.bar([*speeds], [*speeds.values()], WIDTH, color=colour, label=label, clip_on=False)
    labels = [row["shape" if row["mode"] == "model" else "format"] for row in rows]
    axes.set_xticks(range(len(rows)), labels, fontsize=8)
    axes.locator_params(axis="y", nbins=4)
    axes.set_title(title, loc="left", fontsize=9, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)


def panels(rows: list[Row], shape: str) -> list[tuple[str, list[Row]]]:
    models = (row for row in rows if row["mode"] == "model" and row["format"] in ("", "f16"))
    cases = grouped(models, "tokens", "input")
    even = (r for r in rows if r["mode"] == "speed" and r["shape"] == shape and not r["skew"])
    layers = grouped((r for r in even if r["format"] in CHARTED), "tokens")
    found = [
        (f"Whole models, {phase}, {depth}", own)
        for phase in list(PHASES)[:2]
        for (tokens, depth), own in cases.items()
        if tokens == PHASES[phase]
    ]
    ends = dict.fromkeys((max(layers), min(layers))) if layers else {}
    return found + [(f"One {shape} layer, T = {t}", layers[(t,)]) for (t,) in ends]


def draw(shown: list[tuple[str, list[Row]]], path: Path) -> None:
    lines = (len(shown) + 1) // 2
    figure = Figure(figsize=(10, 0.7 + 2.1 * lines), layout="constrained")
    for index, (title, rows) in enumerate(shown):
        draw_panel(figure.add_subplot(lines, 2, index + 1), title, rows)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(SERIES), frameon=False)
    figure.suptitle(f"Tokens per second: {machine_title(shown[0][1][0])}")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
