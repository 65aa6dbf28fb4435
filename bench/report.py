#!/usr/bin/env python3
"""Prints the tables of a run that compare.py saved, and draws its chart."""

import argparse
import json
from pathlib import Path

from harness import tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a file from compare.py --json")
    parser.add_argument("--chart", type=Path, help="an .svg or .png to write; needs matplotlib")
    parser.add_argument("--chart-shape", default="qwen3-30b")
    options = parser.parse_args()
    run = json.loads(options.run.read_text())
    print(tables.report(run))
    if options.chart:
        if run["mode"] != "speed" or all(r["shape"] != options.chart_shape for r in run["rows"]):
            parser.error(f"{options.run} has no timings of the shape {options.chart_shape}")
        from harness import chart

        chart.draw(run, options.chart_shape, options.chart)


if __name__ == "__main__":
    main()
