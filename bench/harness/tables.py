"""Markdown tables of one run of compare.py."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]
Run = dict[str, Any]
Figure = Callable[[Row], float]

FLOAT_FORMATS = ("f32", "f16", "bf16")
# Pinned threads that spin at barriers lose far more to a busy machine than its share of the cores.
MOST_FOREIGN_CORES = 0.1
TITLES = {
    "packed": "moemesh",
    "fast": "moemesh, fast layout",
    "in-place": "moemesh in place",
    "ik": "ik_llama.cpp",
    "ik-in-place": "ik_llama.cpp in place",
    "ggml": "ggml",
    "ggml-in-place": "ggml in place",
    "transformers": "transformers",
}


def is_decode(row: Row) -> bool:
    return bool(row["tokens"] <= 16)


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def present(rows: list[Row]) -> list[str]:
    return [name for name in TITLES if any(name in row["results"] for row in rows)]


def speedup(ours: str, *peers: str) -> Figure:
    """Over the fastest of the peers."""
    return lambda row: float(
        min(row["results"][peer]["ms"] for peer in peers) / row["results"][ours]["ms"]
    )


def roofline_share(row: Row) -> float:
    return float(row["roofline_ms"] / row["results"]["packed"]["ms"])


def bandwidth_share(row: Row) -> float:
    return float(row["bandwidth_ms"] / row["results"]["packed"]["ms"])


GGUF_PEERS = ("ik", "ik-in-place", "ggml", "ggml-in-place")
TIMES, PERCENT = "{:.2f}x", "{:.0%}"
SUMMARY: list[tuple[str, Figure, Callable[[list[float]], float], str]] = [
    ("packed, over ik_llama.cpp", speedup("packed", "ik"), geometric_mean, TIMES),
    ("packed, worst row over ik_llama.cpp", speedup("packed", "ik"), min, TIMES),
    (
        "packed, over the faster of ik_llama.cpp's two layouts",
        speedup("packed", "ik", "ik-in-place"),
        geometric_mean,
        TIMES,
    ),
    *(
        (f"{name}, over the fastest peer", speedup(name, *GGUF_PEERS), geometric_mean, TIMES)
        for name in ("packed", "fast")
    ),
    ("packed, over ggml", speedup("packed", "ggml"), geometric_mean, TIMES),
    ("packed, over transformers", speedup("packed", "transformers"), geometric_mean, TIMES),
    ("packed, share of the roofline", roofline_share, geometric_mean, PERCENT),
    ("packed, share of the bandwidth", bandwidth_share, geometric_mean, PERCENT),
    ("in place, over ik_llama.cpp", speedup("in-place", "ik"), geometric_mean, TIMES),
    (
        "in place, over ik_llama.cpp in place",
        speedup("in-place", "ik-in-place"),
        geometric_mean,
        TIMES,
    ),
]


def distinct(rows: list[Row], key: str) -> str:
    return ", ".join(str(value) for value in dict.fromkeys(row[key] for row in rows))


def summary_table(rows: list[Row]) -> str:
    phases = [[r for r in rows if is_decode(r)], [r for r in rows if not is_decode(r)]]
    phases = [phase for phase in phases if phase]
    lines = []
    for title, figure, combine, style in SUMMARY:
        try:
            lines.append([title, *(style.format(combine([*map(figure, p)])) for p in phases)])
        except KeyError:  # one of its contenders did not run
            continue
    header = [distinct(rows, "format"), *(f"T = {distinct(phase, 'tokens')}" for phase in phases)]
    return markdown(header, lines)


def summary_tables(rows: list[Row]) -> list[str]:
    floats = [row for row in rows if row["format"] in FLOAT_FORMATS]
    quantised = [row for row in rows if row["format"] not in FLOAT_FORMATS]
    return [summary_table(group) for group in (floats, quantised) if group]


def time_cell(result: dict[str, float] | None) -> str:
    if result is None:
        return ""
    ms = result["ms"]
    spread = (result["ms_q3"] - result["ms_q1"]) / (2 * ms)
    return f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2}f} ±{spread:.0%}"


def label(row: Row) -> list[str]:
    return [row["shape"], row["format"], str(row["tokens"])]


def full_table(rows: list[Row]) -> str:
    names = present(rows)
    ratios: list[tuple[str, Figure, str]] = []
    if "packed" in names:
        ratios += [(f"over {p}", speedup("packed", p), TIMES) for p in ("ik", "ggml") if p in names]
        ratios += [("of roofline", roofline_share, PERCENT)]
    header = ["shape", "format", "T", *(TITLES[n] for n in names), *(r[0] for r in ratios)]
    lines = (
        label(row)
        + [time_cell(row["results"].get(name)) for name in names]
        + [style.format(figure(row)) for _, figure, style in ratios]
        for row in rows
    )
    return markdown(header, lines)


def error_table(rows: list[Row]) -> str:
    names = present(rows)
    compared = {"packed", "ggml"} <= set(names)
    lines = []
    for row in rows:
        errors = {name: result["error"] for name, result in row["results"].items()}
        cells = [f"{errors[name]:.2e}" if name in errors else "" for name in names]
        if compared:
            cells.append(TIMES.format(errors["packed"] / errors["ggml"]))
        lines.append([*label(row), row["input"], *cells])
    header = ["shape", "format", "T", "input", *(TITLES[name] for name in names)]
    return markdown(header + ["moemesh / ggml"] * compared, lines)


def setup_table(setups: list[Row]) -> str:
    def cells(setup: Row) -> list[str]:
        facts, limits = setup["contenders"], setup.get("limits", {})
        rates = [
            facts.get("packed", {}).get("pack_bytes_per_second"),
            limits.get("bytes_per_second"),
            limits.get("ops_per_second"),
        ]
        return [
            setup["shape"],
            setup["format"],
            facts.get("packed", facts.get("in-place", {})).get("features", ""),
            *(facts.get(peer, {}).get("layout", "") for peer in ("ik", "ggml")),
            *(f"{float(rate) / 1e9:.1f}" if rate else "" for rate in rates),
        ]

    header = ["shape", "format", "our kernel", "ik layout", "ggml layout"]
    return markdown([*header, "pack GB/s", "read GB/s", "peak GOP/s"], map(cells, setups))


def report(run: Run) -> str:
    rows = run["rows"]
    routing = f"routing skewed by {run['skew']}" if run["skew"] else "even routing"
    parts = [f"{run['cpu']}, {run['isa']}, {run['threads']} threads, {routing}."]
    if run["mode"] == "accuracy":
        parts += ["Relative L2 error against float64:", error_table(rows)]
    else:
        parts += ["Median ms per call, ± half the interquartile range:", full_table(rows)]
        parts += [setup_table(run["setups"])]
        if {"packed", "in-place"} & set(present(rows)):
            parts += [f"Geometric means over {distinct(rows, 'shape')}:", *summary_tables(rows)]
        busiest = max(setup["foreign_cores"] for setup in run["setups"])
        if busiest > MOST_FOREIGN_CORES:
            parts += [f"**Unreliable:** other processes kept up to {busiest} of these cores busy."]
    return "\n\n".join(parts)
