"""The result of `moemesh compare`, as Markdown that can be pasted into an issue."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._timing.machine import cpu_flags
from .programs import size_text

OURS, THEIRS = "moemesh", "llama.cpp"
PHASE_KEYS = {"prompt": "Prompt", "generation": "Generation", "generation_of_four": "Four at once"}
# Up to this multiple of llama.cpp's own divergence, or this much, the answers count as the same.
SAME_FACTOR, SAME_FLOOR = 2, 0.01
_WORDS = {
    "repack": "repacked",
    "plain": "not repacked",
    "flash": "flash attention",
    "distribute": "--numa distribute",
}

Result = Mapping[str, Any]


def _setting_text(setting: str) -> str:
    words = [_WORDS[word] for word in setting.split()]
    return ", ".join(words if "flash" in setting else [*words, "no flash attention"])


def _speed_verdict(result: Result) -> str:
    if result["too_busy"]:
        return (
            f"**This machine was too busy to tell:** other work kept {result['foreign_cores']} "
            "cores busy. Run this again when it is idle."
        )
    parts = []
    for key in ("prompt", "generation"):
        row = result[key][-1]
        least, most = row["ratio_range"]
        is_tie = least <= 1 <= most
        parts.append("about as fast" if is_tie else f"{row['ratio']:.2f}x as fast")
    return (
        f"**At a depth of {row['depth']} tokens, moemesh reads a prompt {parts[0]} as llama.cpp, "
        f"and generates {parts[1]}.**"
    )


def _speed_table(result: Result) -> Iterator[str]:
    yield "| Tokens a second | Depth | moemesh | llama.cpp | Ratio | Range | llama.cpp's setting |"
    yield "|---|--:|--:|--:|--:|--:|---|"
    for key, title in PHASE_KEYS.items():
        for row in result[key]:
            cells = [title, row["depth"], f"{row[OURS]:.1f}", f"{row[THEIRS]:.1f}"]
            cells += [f"{row['ratio']:.2f}x", "{:.2f} to {:.2f}".format(*row["ratio_range"])]
            yield f"| {' | '.join(map(str, cells))} | {_setting_text(row['llama.cpp_setting'])} |"


def _quality(result: Result) -> str:
    ours, own = result["kl_divergence"], result["llama.cpp_kl_divergence"]
    reference, *other = map(_setting_text, result["kl_settings"])
    is_same = ours <= max(SAME_FACTOR * (own or 0), SAME_FLOOR)
    text = "**The quality is the same.**" if is_same else "**The answers differ more than usual.**"
    text += f" Over {result['kl_tokens']} tokens, moemesh's KL divergence from llama.cpp"
    text += f" ({reference}) is {ours:.2g}."
    return f"{text} That of llama.cpp itself ({other[0]}) is {own:.2g}." if other else text


def _memory(result: Result) -> str:
    peaks = result["peak_mib"]
    (ours,) = (peak for name, peak in peaks.items() if name.startswith(OURS))
    theirs = {
        title: min(own)
        for word, title in (("(repack", "with"), ("(plain", "without"))
        if (own := [peak for name, peak in peaks.items() if name.startswith(f"{THEIRS} {word}")])
    }
    text = " and ".join(f"{peak} MiB {title} repacking" for title, peak in theirs.items())
    return f"Peak memory is {ours} MiB. llama.cpp takes {text}."


def _circumstances(result: Result) -> Iterator[str]:
    facts, versions = result["machine"], result["versions"]
    yield f"- CPU: {facts['cpu']}, with {facts['l2_bytes'] >> 10} KiB of L2 a core and " + (
        f"{facts['l3_bytes'] >> 20} MiB of L3"
    )
    counts = ("sockets", "numa_nodes", "cores", "hardware_threads", "numa_balancing")
    yield "- Topology: " + ", ".join(
        f"{key.replace('_', ' ').replace('numa', 'NUMA')} {facts[key]}" for key in counts
    )
    yield f"- Memory: {size_text(facts['memory_bytes'])}"
    yield f"- moemesh {versions[OURS]} with {facts['isa']}"
    features = result["llama.cpp_features"]
    yield f"- llama.cpp from moemesh-llama-cpp {versions[THEIRS]}, with {' '.join(features)}"
    if "amx_int8" in cpu_flags():
        yield "- That llama.cpp leaves this CPU's AMX unused, so your own build may be faster"
    yield f"- Threads {result['threads']}, alternating rounds {result['rounds']}, f16 cache"
    yield from (f"- {note}" for note in result["notes"])


def markdown(result: Result) -> str:
    title = f"## moemesh compare: {result['model']} ({size_text(result['model_bytes'])})"
    table, circumstances = "\n".join(_speed_table(result)), "\n".join(_circumstances(result))
    parts = [title, _speed_verdict(result), table, _quality(result), _memory(result), circumstances]
    return "\n\n".join(parts)
