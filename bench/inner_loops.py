"""Estimates how well the kernels' inner loops use the multiply units, with llvm-mca.

Reads the kernel objects of the given build folders, x86-64 or AArch64, and prints a table.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ZEN4, ICE_LAKE = "znver4", "icelake-server"
N1, N2, V1, V2 = (f"neoverse-{core}" for core in ("n1", "n2", "v1", "v2"))
SKYLAKE = "skylake-avx512"  # the Ice Lake model has one 512-bit FMA unit; this one has two
ITERATIONS = 100

FLOAT32 = r"FloatTiles<.*Float32Decoder"
FLOAT16 = r"FloatTiles<.*Float16Decoder(?<!BFloat16Decoder)"
BFLOAT16 = r"FloatTiles<.*BFloat16Decoder"
# Codes that are narrow, or any codes where the set sums quads.
INT8 = r"Tiles<.*WidenedDecoder<.*, 32, false, \S*CodeRange\){codes}, true, false>"
INT8_OFFSET = r"Tiles<.*WidenedDecoder<.*, 32, true, \S*CodeRange\){codes}, {bias}, false>"


@dataclass(frozen=True)
class Loop:
    source: str
    weights: str
    tiles: str  # matches the names of a family of tiles; the one with the most tokens is read
    multiply: str  # matches the instruction whose peak is the yardstick
    cores: tuple[str, ...]


def float_loops(source: str, multiply: str, *cores: str) -> list[Loop]:
    families = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
    return [Loop(source, name, tiles, multiply, cores) for name, tiles in families.items()]


def int8_loops(source: str, multiply: str, *cores: str) -> list[Loop]:
    form = {"codes": 0, "bias": "false"} if source == "avx2" else {"codes": 2, "bias": "true"}
    families = {"q4_0": INT8.format(**form), "q4_k": INT8_OFFSET.format(**form)}
    return [Loop(source, name, tiles, multiply, cores) for name, tiles in families.items()]


LOOPS = [
    *float_loops("avx2", r"vfmadd\d+ps", ZEN4, ICE_LAKE),
    *int8_loops("avx2", "vpmaddubsw", ZEN4, ICE_LAKE),
    *float_loops("avx512", r"vfmadd\d+ps", ZEN4, ICE_LAKE, SKYLAKE),
    *int8_loops("avx512_vnni", "vpdpbusd", ZEN4, ICE_LAKE),
    Loop("avx512_bf16", "bfloat16", r"BFloat16Tiles<.*DType\)2>", "vdpbf16ps", (ZEN4,)),
    *float_loops("neon", "fmla", N1, N2, V1, V2),
    *int8_loops("neon_dot", "sdot", N1, N2, V1, V2),
    *int8_loops("neon_i8mm", "smmla", N2, V1, V2),
]

Code = dict[int, str]  # instructions by address
BRANCH = re.compile(r"(j\w+|b|b\.\w+|[ct]bn?z)\s.*?(0x[0-9a-f]+)$")
SPILL = re.compile(r"%[xyz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*%[xyz]mm|\s[qds]\d+,.*\[(sp|x29)")


def run(*command: str, text: str = "") -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not installed; see --llvm")
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed: {done.stderr}")
    return done.stdout


@cache
def functions_in(path: Path, llvm: str) -> dict[str, Code]:
    functions: dict[str, Code] = {}
    code: Code = {}
    options = ["-dC", "--no-show-raw-insn", "--mattr=+all"]
    for line in run(f"llvm-objdump-{llvm}", *options, str(path)).splitlines():
        if header := re.match(r"[0-9a-f]+ <(.*)>:$", line):
            code = functions.setdefault(header[1], {})
        elif instruction := re.match(r"\s*([0-9a-f]+):\s+(.*?)(\s+(<|# |//).*)?$", line):
            code[int(instruction[1], 16)] = instruction[2]
    # The compiler folds identical functions into one, and leaves a jump in place of the others.
    by_entry = {hex(min(code)): code for code in functions.values() if code}
    return {
        name: by_entry.get(code[min(code)].split()[-1], code)
        for name, code in functions.items()
        if code
    }


def widest_tile(functions: dict[str, Code], family: str) -> tuple[int, Code]:
    tiles = {
        int(match[1]): code
        for name, code in functions.items()
        if (match := re.search(family + r".*::run<(\d+)>\(.*\)$", name))
    }
    if not tiles:
        sys.exit(f"no function matches {family}")
    return max(tiles), tiles[max(tiles)]


def inner_loop(code: Code, multiply: str) -> list[str]:
    """The shortest cycle through the first multiply that also prefetches once."""
    following = dict(zip(code, list(code)[1:], strict=False))
    start = next(address for address, text in code.items() if re.match(multiply, text))
    paths = [([start], False)]
    seen = set()
    for path, prefetched in paths:
        text = code[path[-1]]
        prefetched |= text.startswith(("prefetch", "prfm"))
        branch = BRANCH.match(text)
        targets = [int(branch[2], 16)] if branch else []
        if text.split()[0] not in ("jmp", "b", "ret", "retq") and path[-1] in following:
            targets.append(following[path[-1]])
        for target in targets:
            if target == start and prefetched:
                lines = [code[address] for address in path]
                return [re.sub(r"0x\w+$", ".", x) if BRANCH.match(x) else x for x in lines]
            if target in code and target != start and (target, prefetched) not in seen:
                seen.add((target, prefetched))
                paths.append(([*path, target], prefetched))
    sys.exit(f"no loop holds {multiply} and a prefetch")


def simulate(lines: list[str], core: str, llvm: str, figure: str) -> float:
    triple = "aarch64" if core.startswith("neoverse") else "x86_64"
    options = [f"-mtriple={triple}", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = run(f"llvm-mca-{llvm}", *options, text="\n".join(lines))
    return float(report.split(f"{figure}:")[1].split()[0])


def share_of_peak(body: list[str], multiply: str, core: str, llvm: str) -> float:
    """The cycles that the multiplies need by themselves, on registers, over those of the loop."""
    multiplies = [line for line in body if re.match(multiply, line)]
    on_registers = [re.sub(r"\S*\(.*\)\S*, (%\w+)", r"\1, \1", line) for line in multiplies]
    least = simulate(on_registers, core, llvm, "Block RThroughput")
    return least * ITERATIONS / simulate(body, core, llvm, "Total Cycles")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", type=Path, help="folders with moemesh_kernels built")
    parser.add_argument("--llvm", default="19", help="the version of llvm-mca and llvm-objdump")
    parser.add_argument("--show", action="store_true", help="print each loop's instructions too")
    arguments = parser.parse_args()
    objects = {
        path.name.removesuffix(".cpp.o"): path
        for build in arguments.builds
        for path in build.glob("src/cpu/gemm/kernels/**/*.cpp.o")
    }
    if not objects:
        parser.error("no kernel objects there; build the target moemesh_kernels first")

    print("| File | Weights | Tokens | Vector spills | Share of the peak |\n|---|---|---|---|---|")
    for loop in LOOPS:
        if loop.source not in objects:
            continue
        tokens, code = widest_tile(functions_in(objects[loop.source], arguments.llvm), loop.tiles)
        body = inner_loop(code, loop.multiply)
        spills = sum(bool(SPILL.search(line)) for line in body)
        shares = ", ".join(
            f"{core} {share_of_peak(body, loop.multiply, core, arguments.llvm):.0%}"
            for core in loop.cores
        )
        print(f"| {loop.source} | {loop.weights} | {tokens} | {spills} | {shares} |")
        if arguments.show:
            print(*body, sep="\n")


if __name__ == "__main__":
    main()
