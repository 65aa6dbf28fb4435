"""For the tests of what the package installs: its command, its library and its manual."""

import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import moemesh

ROOT = Path(__file__).resolve().parents[2]
PREFIX = Path(moemesh.__file__).parent
# A package imported from a build folder has no command of its own.
COMMAND = Path(os.environ.get("MOEMESH_COMMAND", PREFIX / "bin" / "moemesh"))
MPIRUN = shlex.split(os.environ.get("MOEMESH_MPIRUN", "mpirun"))
MPICH_RUN = ["mpirun.mpich"]
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # Otherwise each start looks for network cards.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
}


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_program(name):
    require(shutil.which(name), name)


def require_wheel():
    require((PREFIX / "include").exists(), "the package installed from a wheel")


def run(*command, status=0, **options):
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


@functools.cache
def tiny_model():
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=128,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=False,  # Not the ops' default, so that dropping the options shows.
        initializer_range=0.15,
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def write_example(folder):
    """Writes MODEL and x.npy, which the manual's examples read."""
    tiny_model().save_pretrained(folder / "MODEL")
    np.save(folder / "x.npy", np.random.default_rng(0).standard_normal((8, 64), np.float32))
    return folder


def assert_matches_transformers(y, x, layer, atol=2e-5):
    import torch

    with torch.no_grad():
        block = tiny_model().model.layers[layer].mlp
        expected = block(torch.tensor(x, dtype=torch.float32).reshape(1, -1, 64))
    np.testing.assert_allclose(y, expected.numpy().reshape(x.shape), atol=atol)
