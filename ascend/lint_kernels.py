#!/usr/bin/env python3
"""Checks op_kernel/ for what the device compiler refuses and a host compiler cannot see."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"', re.DOTALL)
DIRECTIVE = re.compile(r"^#(?:.*\\\n)*.*", re.MULTILINE)
SCOPE = re.compile(r"\b(namespace|class|struct|enum|union)\b( alignas\(\d+\))?[^()]*$")

BANNED = [
    (r"\bdouble\b", "the device has no double"),
    (
        r"(?<![\w.])(\d+\.\d*(e[+-]?\d+)?|\.\d+(e[+-]?\d+)?|\d+e[+-]?\d+)(?![\w.])",
        "a literal without f is a double",
    ),
    (r"_cast<(?![^<>]*__gm__)[^<>]*\*\s*>", "a pointer cast must keep __gm__"),
    (r"\((const )?\w+\s*\*\s*\)\s*[\w(&]", "a pointer cast must keep __gm__"),
    (r"static_cast<u\w+>\(\s*[\d.]+f", "a float cannot be cast to an unsigned integer"),
    (r"\bstd::", "the device has no standard library"),
    (r"\b(virtual|new|delete|throw|try|typeid|dynamic_cast|malloc|printf)\b", "not on the device"),
    (r"\[[&=]?\]\s*[({]", "a lambda lacks __aicore__"),
    (r"\bif\s*\([^;{]*ASCEND_IS_AI|ASCEND_IS_AI[CV]\s*[&|]", "write `if ASCEND_IS_AIV {` alone"),
    (r"(?m)^ *# *(if|elif)", "a conditional hides code from the emulator"),
    (r"\bascend_sim\b|\.at\(\)", "this exists only in the emulator"),
]


def blank(match: re.Match[str]) -> str:
    """Removes a match, and keeps every offset and line number."""
    return re.sub(r"[^\n]", " ", match.group())


def function_heads(code: str) -> Iterator[tuple[int, str]]:
    """Yields the offset and text of what precedes each function body."""
    start = 0
    depth = 0  # of braces, inside a body or an initialiser
    parentheses = 0
    for offset, character in enumerate(code):
        if depth > 0:
            depth += {"{": 1, "}": -1}.get(character, 0)
            start = offset + 1
        elif character in "()":
            parentheses += 1 if character == "(" else -1
        elif character in ";{}" and parentheses == 0:
            head = code[start:offset]
            if character == "{" and not SCOPE.search(head):
                depth = 1
                if "(" in head:
                    yield start + head.index("("), head
            start = offset + 1


def lint(source: str) -> list[tuple[int, str]]:
    """Returns the line and the description of each finding."""
    code = COMMENT_OR_STRING.sub(blank, source)
    findings = [
        (match.start(), message)
        for pattern, message in BANNED
        for match in re.finditer(pattern, code)
    ]
    for offset, head in function_heads(DIRECTIVE.sub(blank, code)):
        if not re.search(r"__global__\s+__aicore__|__aicore__\s+inline", head):
            findings.append((offset, "a device function needs `__aicore__ inline`"))
        if re.search(r"(\S\*\s*|\*)\w+\s*[,)]", head) and "__gm__" not in head:
            findings.append((offset, "a pointer parameter needs __gm__ or GM_ADDR"))
    return sorted((code.count("\n", 0, offset) + 1, message) for offset, message in findings)


def main() -> int:
    paths = [Path(name) for name in sys.argv[1:]]
    paths = paths or sorted((Path(__file__).parent / "op_kernel").iterdir())
    findings = [
        f"{path}:{line}: {message}"
        for path in paths
        for line, message in lint(path.read_text(encoding="utf-8"))
    ]
    print("\n".join(findings) or f"{len(paths)} kernel files are clean")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
