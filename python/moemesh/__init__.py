"""The Mixture-of-Experts layer: CPU and Ascend operators with automatic parallelism."""

from ._native import *  # noqa: F403 (the ops are generated, so no list here can name them)
from ._native import __version__ as __version__
