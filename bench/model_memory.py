#!/usr/bin/env python3
"""Measures the peak memory of loading a model and generating, on one rank and on several.

With --cap, each rank may allocate only that much more than it has after importing torch.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from harness.tables import markdown
from model_random import CONFIGS, checkpoint_of

import moemesh as mm
import moemesh.transformers

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]


def status_bytes(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def run_rank(args: argparse.Namespace) -> None:
    mesh = mm.ProcessMesh((mm.world_size(),)) if mm.world_size() > 1 else None
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)
    before = status_bytes("VmRSS")
    if args.cap:
        limit = status_bytes("VmData") + int(args.cap * 1e9)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        model = moemesh.transformers.from_pretrained(args.model, mesh=mesh)
        prompt = torch.arange(100, 116).view(1, -1)
        tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, 16:].tolist()
    except MemoryError:
        tokens = "out of memory"
    report = {"before": before, "peak": status_bytes("VmHWM"), "tokens": tokens}
    Path(args.reports, f"{mm.rank()}.json").write_text(json.dumps(report))


def compare(args: argparse.Namespace, path: Path) -> None:
    size = sum(Path(file).stat().st_size for file in mm.Checkpoint.open(path).files)
    lines = []
    for ranks in args.ranks.split(","):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, str(path), f"--cap={args.cap}"]
            subprocess.run([*MPIRUN, "-n", ranks, *command, "--reports", folder], check=True)
            reports = [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]
        before = max(report["before"] for report in reports)
        added = max(report["peak"] - report["before"] for report in reports)
        tokens = " or ".join(sorted({str(report["tokens"]) for report in reports}))
        sizes = [f"{before / 1e9:.2f}", f"{added / 1e9:.2f}", f"{added / size:.2f}x"]
        lines.append([ranks, *sizes, tokens])
    print(f"{size / 1e9:.2f} GB of files" + (f", {args.cap} GB a rank\n" if args.cap else "\n"))
    header = ["Ranks", "After imports, GB", "Peak above that, GB", "Of the files", "Tokens"]
    print(markdown(header, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{', '.join(CONFIGS)} or a checkpoint")
    parser.add_argument("--ranks", default="1,2,4")
    parser.add_argument("--cap", type=float, default=0, help="in GB")
    parser.add_argument("--reports", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.reports:
        run_rank(args)
    else:
        with checkpoint_of(args.model) as path:
            compare(args, path)


if __name__ == "__main__":
    main()
