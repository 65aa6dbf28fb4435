# The extension is one flat module. Its stub is split by topic, and ops.pyi is generated.
from collections.abc import Callable
from typing import Any

from .core import *  # noqa: F403
from .dist import *  # noqa: F403
from .layer import *  # noqa: F403
from .ops import *  # noqa: F403

__version__: str

_gguf_stems: dict[str, str]

def _read_gguf_name(text: str) -> tuple[int, str, str]: ...
def _spell_gguf_name(layer: int, stem: str, suffix: str) -> str: ...
def _as_c_method(function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...
