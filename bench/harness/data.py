"""The rows of every kind of run, and the file that keeps them.

A row is one case, with a result for each contender. The file has a line for each result.
"""

import argparse
import csv
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Columns = dict[str, Callable[[str], object]]

MACHINE: Columns = {"cpu": str, "isa": str, "threads": int}
# The mode is "speed" or "accuracy" for a layer. It is "model" for a whole one, which "shape" names.
CASE: Columns = MACHINE | {"mode": str, "shape": str, "format": str, "skew": float}
CASE |= {"input": str, "tokens": int}
SHARED: Columns = {"rounds": int, "foreign_cores": float}
SHARED |= {"bandwidth_ms": float, "roofline_ms": float}
RESULT: Columns = {"version": str, "setting": str, "ms": float, "ms_q1": float, "ms_q3": float}
RESULT |= {"error": float}


def destination(text: str) -> Path:
    """Refuses before a long run what could not be written after it."""
    path = Path(text)
    if not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists; got {text}")
    return path


def data_file(text: str) -> Path:
    path = destination(text)
    if path.exists() and not path.read_text().startswith(",".join(CASE)):
        raise argparse.ArgumentTypeError(f"{text} is no data file")
    return path


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=data_file, metavar="FILE", help="add the rows to this CSV file")
    add("--json", type=destination, metavar="FILE", help="save this run alone, in more detail")


def grouped(rows: Iterable[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return groups


def newest(rows: Iterable[Row]) -> list[Row]:
    """A case is replaced whole, since times from two runs cannot be compared."""
    return [versions[-1] for versions in grouped(rows, *CASE).values()]


def read(path: Path) -> list[Row]:
    """From the data file, or from what --json saved."""
    text = path.read_text()
    if text.startswith("{"):
        run = json.loads(text)
        return [{key: run[key] for key in CASE if key in run} | row for row in run["rows"]]

    def parse(line: Row, columns: Columns) -> Row:
        return {key: kind(line[key]) for key, kind in columns.items() if line[key] or kind is str}

    return [
        parse(lines[0], CASE | SHARED)
        | {"results": {line["contender"]: parse(line, RESULT) for line in lines}}
        for lines in grouped(csv.DictReader(io.StringIO(text)), *CASE).values()
    ]


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def update(path: Path, rows: list[Row]) -> None:
    """Adds the rows to the data file, in the place of any of the same case."""
    text = io.StringIO()
    columns = [*CASE, *SHARED, "contender", *RESULT]
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in newest((read(path) if path.exists() else []) + rows):
        writer.writerows(row | {"contender": n} | result for n, result in row["results"].items())
    write_whole(path, text.getvalue())
