"""Single ops and single layers, beside ggml's CPU back end."""

import re

import pytest

from hosted import BIN, LAUNCH, Graphs, compile_program, left_to_ggml, on_ranks, taken_over
from installed import run

FUSED = {"fused expert layer": 1}
PARTLY_FUSED = {"partly fused expert layer": 1}
FORMS = {
    "swiglu": FUSED,
    "geglu": FUSED,
    "oai bias": FUSED,
    "clamp scale": FUSED,
    "capped": FUSED,
    "situ": FUSED,
    "situ soft-up halves": FUSED,
    "relu2 scale bias": FUSED,
    "silu": FUSED,
    "gelu": FUSED,
    "halves scale bias": FUSED,
    "odd-width": FUSED,
    "one-slot": FUSED,
    "skipped-slot bias": FUSED,
    "weight-input scale bias": FUSED,
    "weight-input one-slot scale": FUSED,
    "silu-times-up": FUSED,
    "up-times-silu late-weights": FUSED,
    "late-weights skipped-slot bias": FUSED,
    "read-back rewritten": FUSED,
    "mixers": FUSED | {"attention layer": 1, "recurrent layer": 2},
    "norm bias": PARTLY_FUSED,
    "partial-sum scale": PARTLY_FUSED,
    "reglu scale bias": {"expert product": 3},
    "reglu weight-input": {"expert product": 3},
    "capped lopsided": {"expert product": 3},
    "situ lopsided": {"expert product": 3},
    "second-reader": {"expert product": 3},
    "inner-output": {"expert product": 3},
    "halves odd-width": {"expert product": 2},
    "halves up-first": {"expert product": 2},
}
# The others take minutes to fill and to compare.
SMALL_CASES = {
    "MUL_MAT": r"type_b=f32,m=\d{1,2},n=\d{1,2},k=\d{1,3},bs=.1,",
    "MUL_MAT_ID": r"type_b=f32,.*(m=\d{1,2},n=\d{1,2},|n_mats=4,n_used=2,b=0,m=\d{3},n=(1|24),)",
}
# The cases, and how many of them we take at least.
BLOCK_CASES = {
    "FLASH_ATTN_EXT": (r"hsk=(40|64),.*nr23=.[14],1.,kv=113,nb=(1|32),", 100),
    "ROPE": (r"type=f32,ne_a=.\d+,\d+,\d,.*inplace=0", 150),
    "GATED_DELTA_NET": (r"head_count=\d,.*n_seq_tokens=\d{1,2},", 30),
    "SSM_SCAN": (r"n_seq_tokens=\d{1,2},", 5),
    "SSM_CONV": (r"ne_a=.\d+,1024,", 20),
}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return Graphs(compile_program("graphs", tmp_path_factory.mktemp("graphs")))


@pytest.mark.parametrize("pack", ["compact", "off"])
@pytest.mark.parametrize("form", FORMS)
def test_layers(graphs, form, pack):
    (error,), stderr = graphs.errors((*LAUNCH, "--pack", pack), form)
    assert error < 2e-3  # ggml rounds the activations to float16.
    assert taken_over(stderr) == FORMS[form]


@pytest.mark.parametrize(("ranks", "plan"), [(2, "tp"), (3, "ep"), (4, "auto")])
def test_layers_on_ranks(graphs, ranks, plan):
    forms = [*FORMS, "unnamed halves bias", "oai halves bias scale"]
    errors, stderr = graphs.errors(on_ranks(ranks, "--plan", plan), *forms)
    assert {form for form, error in zip(forms, errors, strict=True) if not error < 2e-3} == set()
    assert stderr.count(f"experts on {ranks} ranks") == len(forms)
    assert taken_over(stderr) == FUSED


def test_a_failed_call_is_a_failed_graph(graphs):
    assert "moemesh: cannot compute: " in graphs(LAUNCH, "bad-id", status=1)[1]


@pytest.mark.parametrize("op", SMALL_CASES)
def test_backend_ops(op):
    """It compares the CPU with the CPU's plain loops."""
    result = run(*LAUNCH, BIN / "test-backend-ops", "-b", "CPU", "-o", op, "-p", SMALL_CASES[op])
    assert sum(taken_over(result.stderr).values()) > 100
    assert "its own kernel" not in result.stderr
    passed = re.findall(rf"{op}\(type_a=(\w+),.*OK", result.stdout)
    assert {"f16", "bf16", "q8_0", "q4_0", "q4_K", "q6_K", "iq4_xs", "mxfp4"} <= set(passed)
    assert {"q2_K", "iq3_s", "iq2_xs", "iq1_m", "nvfp4"} <= set(passed)


@pytest.mark.parametrize("op", BLOCK_CASES)
def test_backend_ops_of_the_rest_of_the_block(op):
    cases, least = BLOCK_CASES[op]
    result = run(*LAUNCH, BIN / "test-backend-ops", "-b", "CPU", "-o", op, "-p", cases)
    assert "ggml keeps" not in result.stderr
    passed = len(re.findall(rf"{op}\(.*OK", result.stdout))
    assert passed - left_to_ggml(result.stderr).get(op, 0) >= least
