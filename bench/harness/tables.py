"""The report, in Markdown."""

from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean

from moemesh._timing.machine import is_too_busy
from moemesh._timing.whole_model import PHASES as MODEL_PHASES

from .data import MACHINE, Row, grouped
from .names import (
    CODEBOOK_FORMATS,
    COMMON_FORMATS,
    CONTENDERS,
    FLOAT_FORMATS,
    MODEL_TITLES,
    contenders_of,
)

# None where the row lacks it.
Figure = Callable[[Row], float | None]

MOST_LOSSES_SHOWN = 5  # for each of our layouts
PHASES = {"Decode": (1, 8), "T = 4": (4,), "T = 32": (32,), "Prefill": (128, 512)}
TIMES, PERCENT = "{:.2f}x", "{:.0%}"
IK, GGML = contenders_of("ik"), contenders_of("ggml")


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def present(rows: list[Row]) -> list[str]:
    return [name for name in CONTENDERS if any(name in row["results"] for row in rows)]


def distinct(rows: list[Row], key: str) -> str:
    return ", ".join(dict.fromkeys(str(row[key]) for row in rows))


def title_of(name: str, row: Row) -> str:
    return MODEL_TITLES[name] if row["mode"] == "model" else CONTENDERS[name].title


def subject_of(row: Row) -> str:
    if row["mode"] == "model":
        return ", ".join(filter(None, (row["shape"], row["input"])))
    return f"{row['shape']}, skew {row['skew']:g}" if row["skew"] else str(row["shape"])


def fastest(row: Row, names: Iterable[str]) -> str | None:
    ran = [name for name in names if name in row["results"]]
    return min(ran, key=lambda name: row["results"][name]["ms"], default=None)


def tokens_per_second(row: Row, names: Iterable[str]) -> float | None:
    best = fastest(row, names)
    return float(1e3 * row["tokens"] / row["results"][best]["ms"]) if best else None


def speedup(ours: str, peers: tuple[str, ...]) -> Figure:
    """Over the fastest of the peers, row by row."""

    def figure(row: Row) -> float | None:
        own, other = tokens_per_second(row, [ours]), tokens_per_second(row, peers)
        return own / other if own and other else None

    return figure


def is_mismeasured(row: Row) -> bool:
    limit = row.get("roofline_ms", row.get("bandwidth_ms"))
    return limit is not None and limit > row["results"]["packed"]["ms"]


def share(limit: str) -> Figure:
    def figure(row: Row) -> float | None:
        if limit not in row or is_mismeasured(row):
            return None
        return float(row[limit] / row["results"]["packed"]["ms"])

    return figure


def cell(value: float | None, style: str) -> str:
    return "" if value is None else style.format(value)


def means_by(key: str, rows: list[Row], figure: Figure) -> dict[str, float]:
    values = {
        name: [*filter(None, map(figure, own))] for (name,), own in grouped(rows, key).items()
    }
    return {name: geometric_mean(own) for name, own in values.items() if own}


def mean_cell(rows: list[Row], figure: Figure, style: str) -> str:
    """Each format counts once, however many rows it has."""
    means = means_by("format", rows, figure)
    if not means:
        return ""
    worst = min(means, key=means.__getitem__)
    mean = style.format(geometric_mean(means.values()))
    return f"{mean} ({worst} {style.format(means[worst])})" if len(means) > 1 else mean


def comparisons(rows: list[Row]) -> Iterator[tuple[str, list[Row], Figure, str]]:
    even = [row for row in rows if not row["skew"]]
    yield "moemesh over ik_llama.cpp", even, speedup("packed", IK), TIMES
    subjects = grouped(rows, "shape", "skew").values()
    for own in subjects if len(subjects) > 1 or not even else []:
        fewer = len(grouped(own, "format")) < len(grouped(rows, "format"))
        note = f" ({distinct(own, 'format')})" if fewer else ""
        yield f"the same, for {subject_of(own[0])}{note}", own, speedup("packed", IK), TIMES
    yield "moemesh over ggml", even, speedup("packed", GGML), TIMES
    yield "moemesh over transformers", even, speedup("packed", ("transformers",)), TIMES
    for name in contenders_of("moemesh")[1:]:
        yield f"{CONTENDERS[name].title} over ik_llama.cpp", even, speedup(name, IK), TIMES
    both_in_place = speedup("in-place", ("ik-in-place",))
    yield "moemesh in place over ik_llama.cpp in place", even, both_in_place, TIMES
    few_tokens = [row for row in even if row["tokens"] <= max(PHASES["Decode"])]
    yield "moemesh, share of the bandwidth", few_tokens, share("bandwidth_ms"), PERCENT
    yield "moemesh, share of the roofline", even, share("roofline_ms"), PERCENT


def summary_table(rows: list[Row]) -> Iterator[str]:
    ran = {row["tokens"] for row in rows}
    phases = {name: counts for name, counts in PHASES.items() if ran & set(counts)}
    lines = []
    for title, own, figure, style in comparisons(rows):
        columns = [[r for r in own if r["tokens"] in counts] for counts in phases.values()]
        cells = [mean_cell(column, figure, style) for column in columns]
        if any(cells):
            lines.append([title, *cells])
    header = [
        f"{name}, T = {', '.join(str(t) for t in counts if t in ran)}" if counts[1:] else name
        for name, counts in phases.items()
    ]
    if lines:
        yield markdown([distinct(rows, "format"), *header], lines)


def layer_summary(rows: list[Row]) -> Iterator[str]:
    yield (
        f"One layer: geometric means over {distinct(rows, 'shape')}, with the worst format in "
        "brackets. A peer has its better setting in each row."
    )
    named = (COMMON_FORMATS, FLOAT_FORMATS, CODEBOOK_FORMATS)
    others = {row["format"] for row in rows}.difference(*named)
    for formats in (*named, others):
        yield from summary_table([row for row in rows if row["format"] in formats])
    if count := sum(map(is_mismeasured, rows)):
        yield (
            f"In {count} of {len(rows)} rows the share of the roofline is above 100%. Their limits "
            "are mismeasured, and enter no mean."
        )


def model_line(title: str, rows: list[Row], peers: list[str]) -> list[str]:
    """Each cell has all phases. Of several models, it has their geometric mean."""

    def phases(figure: Figure, style: str) -> str:
        means = means_by("tokens", rows, figure)
        return " / ".join(style.format(mean) for mean in means.values())

    own = phases(lambda row: tokens_per_second(row, ["packed"]), "{:.0f}")
    ratios = (phases(speedup("packed", (peer,)), "{:.2f}") for peer in peers)
    return [title, own, *ratios, phases(share("bandwidth_ms"), PERCENT)]


def model_summary(rows: list[Row]) -> Iterator[str]:
    peers = [name for name in present(rows) if name != "packed"]
    lines = []
    for case, own in grouped(rows, "format", "input").items():
        models = grouped(own, "shape")
        lines += [model_line(", ".join([*name, *case]), one, peers) for name, one in models.items()]
        if len(models) > 1:
            lines.append(model_line(f"**Geometric mean, {', '.join(case)}**", own, peers))
    header = ["Tokens a second", *(f"Over {MODEL_TITLES[peer]}" for peer in peers)]
    header.append("One token's share of the bandwidth")
    yield markdown([f"Whole models: {' / '.join(MODEL_PHASES)}", *header], lines)


def worst_losses(rows: list[Row], ours: str, peers: tuple[str, ...]) -> list[list[str]]:
    """A line for each format that loses a row, the worst first."""
    found = []
    for own in grouped(rows, "format").values():
        ratios = [(ratio, row) for row in own if (ratio := speedup(ours, peers)(row))]
        if lost := [(ratio, row) for ratio, row in ratios if ratio < 1]:
            ratio, row = min(lost, key=lambda pair: pair[0])
            cells = [title_of(ours, row), row["format"], f"{len(lost)} of {len(ratios)}"]
            cells += [f"{subject_of(row)}, T = {row['tokens']}", TIMES.format(ratio)]
            found.append((ratio, [*cells, title_of(fastest(row, peers) or "", row)]))
    lines = [cells for _, cells in sorted(found)]
    if rest := lines[MOST_LOSSES_SHOWN:]:
        formats = ", ".join(cells[1] or "whole models" for cells in rest)
        summary = [CONTENDERS[ours].title, formats, "", "", f"{rest[0][4]} or better", ""]
        lines[MOST_LOSSES_SHOWN:] = [summary]
    return lines


def losses(rows: list[Row]) -> Iterator[str]:
    lines = worst_losses(rows, "packed", IK + GGML)
    lines += worst_losses(rows, "in-place", ("ik-in-place", "ggml-in-place"))
    if lines:
        header = ["Where we lose", "Format", "Rows lost", "The worst row", "Speed", "Beside"]
        yield markdown(header, lines)


def error_summary(rows: list[Row]) -> Iterator[str]:
    def largest(own: list[Row], name: str) -> str:
        ran = grouped((row for row in own if name in row["results"]), "input").values()
        return " / ".join(f"{max(r['results'][name]['error'] for r in same):.2e}" for same in ran)

    names = present(rows)
    yield (
        f"Relative L2 error against float64, the largest at T = {distinct(rows, 'tokens')}. "
        f"The input is {' / '.join(kind for (kind,) in grouped(rows, 'input'))}."
    )
    yield markdown(
        ["Format", *(CONTENDERS[name].title for name in names)],
        ([f, *(largest(own, n) for n in names)] for (f,), own in grouped(rows, "format").items()),
    )


def result_cell(row: Row, name: str) -> str:
    result = row["results"].get(name)
    if result is None:
        return ""
    if row["mode"] == "accuracy":
        return f"{result['error']:.2e}"
    ms = result["ms"]
    spread = (result["ms_q3"] - result["ms_q1"]) / (2 * ms)
    setting = f" `{result['setting']}`" if row["mode"] == "model" else ""
    return f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2}f} ±{spread:.0%}{setting}"


def every_row(rows: list[Row]) -> Iterator[str]:
    def roofline_cell(row: Row) -> str:
        return "mismeasured" if is_mismeasured(row) else cell(share("roofline_ms")(row), PERCENT)

    names = present(rows)
    columns = {
        "case": [subject_of(row) for row in rows],
        "format": [row["format"] for row in rows],
        "T": [str(row["tokens"]) for row in rows],
    }
    columns |= {title_of(n, rows[0]): [result_cell(row, n) for row in rows] for n in names}
    if rows[0]["mode"] == "accuracy":
        columns["input"] = [row["input"] for row in rows]
        yield "Relative L2 error against float64:"
    else:
        for title, peers in (("over ik", IK), ("over ggml", GGML)):
            columns[title] = [cell(speedup("packed", peers)(row), TIMES) for row in rows]
        columns["of roofline"] = [roofline_cell(row) for row in rows]
        yield "Median ms per call, ± half the interquartile range:"
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    yield markdown(list(filled), map(list, zip(*filled.values(), strict=True)))


def machine_title(row: Row) -> str:
    return f"{row['cpu']}, {row['isa']}, {row['threads']} threads"


def machine_report(rows: list[Row], in_full: bool) -> Iterator[str]:
    versions = {
        f"{CONTENDERS[name].program} {result['version']}"
        for row in rows
        for name, result in row["results"].items()
        if row["mode"] != "model" and result.get("version", "unknown") != "unknown"
    }
    yield "; ".join([machine_title(rows[0]), *sorted(versions)]) + "."
    summaries = {"speed": layer_summary, "model": model_summary, "accuracy": error_summary}
    for mode, summary in summaries.items():
        if own := [row for row in rows if row["mode"] == mode]:
            if in_full:
                yield from every_row(own)
            yield from summary(own)
    timed = [row for row in rows if row["mode"] != "accuracy"]
    yield from losses(timed)
    if busy := [row for row in timed if is_too_busy(row.get("foreign_cores", 0), row["threads"])]:
        most = max(row["foreign_cores"] for row in busy)
        cases = dict.fromkeys(f"{subject_of(row)} {row['format']}".strip() for row in busy)
        yield f"**Unreliable:** other processes kept up to {most} cores busy in {'; '.join(cases)}."


def report(rows: list[Row], *, in_full: bool) -> str:
    machines = grouped(rows, *MACHINE).values()
    return "\n\n".join(part for own in machines for part in machine_report(own, in_full))
