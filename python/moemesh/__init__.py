"""The Mixture-of-Experts layer: CPU and Ascend operators with automatic parallelism."""

# First, so that a conda environment's C++ runtime is the one loaded. After the system's older one,
# importing that environment's torch would fail.
import numpy as _numpy  # noqa: F401

from ._compile import compile as compile
from ._native import *  # noqa: F403 (the ops are generated, so no list here can name them)
from ._native import __version__ as __version__
