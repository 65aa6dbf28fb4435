"""Gives the extra `serve` its llama.cpp. That package is in no index, so an install from source
takes it from the same source."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

NAME = "moemesh-llama-cpp"
FOLDER = Path(__file__).resolve().with_name("llama-cpp")


def _git(*words: str) -> str:
    done = subprocess.run(["git", *words], cwd=FOLDER, capture_output=True, text=True)
    return done.stdout.strip()


def _address() -> str:
    """pip deletes its clone of a URL but keeps the wheel, so such a wheel names the URL."""
    if (FOLDER.parents[1] / ".git").exists() and shutil.which("git"):
        origin = _git("remote", "get-url", "origin")
        # Python 3.11's own pip refuses a requirement whose URL has no host.
        origin = re.sub("^file:///", "file://localhost/", origin)
        has_no_secret = re.match(r"(file://|ssh://|https?://[^@]*$)", origin)
        is_pushed = _git("branch", "--remotes", "--contains", "HEAD", "--list", "origin/*")
        if has_no_secret and is_pushed and not _git("status", "--porcelain", "."):
            return f"git+{origin}@{_git('rev-parse', 'HEAD')}#subdirectory=packages/llama-cpp"
    return FOLDER.as_uri()


def dynamic_metadata(_settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    if os.environ.get("MOEMESH_BOTH_WHEELS"):
        (version,) = re.findall(r'^version = "(.*)"', (FOLDER / "pyproject.toml").read_text(), re.M)
        requirement = f"{NAME}=={version}"
    else:
        requirement = f"{NAME} @ {_address()}"
    return {"optional-dependencies": {"serve": [requirement]}}


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"optional-dependencies": True}
