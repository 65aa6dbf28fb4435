"""Builds of llama.cpp that others have made. MOEMESH_TEST_OTHER_LLAMAS adds folders of programs."""

import os
from pathlib import Path

import numpy as np
import pytest

from chatting import ask, server
from hosted import ALL_TAKEN, LAUNCH, on_ranks, taken_over, weights
from installed import require, run

FOLDERS = [Path(name) for name in os.environ.get("MOEMESH_TEST_OTHER_LLAMAS", "missing").split(":")]
# BLAS takes batches of 32 tokens or more.
PROMPTS = [list(range(70, 70 + count)) for count in (1, 5, 50)]


def odds_of_letters(launcher, folder, model, log, *options):
    """For each prompt, the log-probabilities of the 52 words that the model ever says."""
    with server(launcher, model, log, 1, folder, *options) as (_, port):
        rows = []
        for prompt in PROMPTS:
            body = {"prompt": prompt, "n_predict": 1, "n_probs": 259, "cache_prompt": False}
            words = ask(port, "/completion", body)[1]["completion_probabilities"][0]["top_logprobs"]
            by_word = {word["token"]: word["logprob"] for word in words}
            rows.append(
                [by_word[word] for word in sorted(by_word) if word.isalpha() and word.isascii()]
            )
    return np.array(rows)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)
def test_the_same_library_gives_the_hosts_own_odds(folder, model, tmp_path):
    require((folder / "llama-server").exists(), "conda-forge's llama.cpp")
    expected = odds_of_letters((), folder, model, tmp_path / "log")
    assert expected.shape == (len(PROMPTS), 52) and expected.std() > 0.5
    usage = run(folder / "llama-server", "--help").stdout
    has_modes = "--load-mode" in usage
    flash = ("-fa", "on") if "--flash-attn [on" in usage else ("-fa",)
    for launcher, options, states in (
        (LAUNCH, (), ["packed"]),
        (LAUNCH, ("--load-mode", "none") if has_modes else ("--no-mmap",), ["packed"]),
        (on_ranks(2), (), ["in slices"]),
    ):
        odds = odds_of_letters(launcher, folder, model, tmp_path / "log", *flash, *options)
        assert 0 < abs(odds - expected).max() < 0.15
        said = (tmp_path / "log").read_text(errors="replace")
        assert all(taken_over(said)[kind] >= count for kind, count in ALL_TAKEN.items())
        assert list(weights(said)) == states
