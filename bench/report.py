#!/usr/bin/env python3
"""Prints the summary of saved runs and where moemesh loses, and draws their chart."""

import argparse
import sys
from pathlib import Path

from harness import data, tables

DATA = Path(__file__).resolve().parents[1] / "docs" / "performance.csv"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="*", default=[DATA], help="files from --data or --json")
    add("--cpu", help="only the rows of this CPU")
    add("--isa", help="only the rows of this instruction set")
    add("--rows", action="store_true", help="print every row too")
    add("--chart", type=Path, help="an .svg or .png to write; needs matplotlib")
    add("--chart-shape", default="qwen3-30b")


def read(path: Path) -> list[data.Row]:
    try:
        return data.read(path)
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"{path}: expected the rows of a run; {error!r}")


def show(options: argparse.Namespace) -> None:
    rows = data.newest(row for path in options.runs for row in read(path))
    rows = [r for r in rows if options.cpu in (None, r["cpu"]) and options.isa in (None, r["isa"])]
    if not rows:
        sys.exit("there are no such rows")
    print(tables.report(rows, in_full=options.rows))
    if options.chart:
        from harness import chart

        fullest = max(data.grouped(rows, *data.MACHINE).values(), key=len)
        panels = chart.panels(fullest, options.chart_shape)
        if not panels:
            sys.exit(f"there are no timings of whole models or of the shape {options.chart_shape}")
        chart.draw(panels, options.chart)


if __name__ == "__main__":
    command_line = argparse.ArgumentParser(description=__doc__)
    add_options(command_line)
    show(command_line.parse_args())
