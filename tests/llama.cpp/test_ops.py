"""Single ops and single layers, beside ggml's CPU back end."""

import itertools
import re

import pytest

from hosted import BIN, LAUNCH, compile_program, on_ranks, taken_over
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
    "MUL_MAT": r",m=\d{1,3},n=\d{1,2},k=\d{1,3},",
    "MUL_MAT_ID": r",m=\d{1,2},|n_mats=4,n_used=2,b=0,m=\d{3},n=(1|24),",
}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return compile_program("graphs", tmp_path_factory.mktemp("graphs"))


@pytest.mark.parametrize("pack", ["compact", "off"])
@pytest.mark.parametrize("form", FORMS)
def test_layers(graphs, form, pack):
    result = run(*LAUNCH, "--pack", pack, graphs, form)
    assert float(result.stdout) < 2e-3  # ggml rounds the activations to float16.
    assert taken_over(result.stderr) == FORMS[form]


@pytest.mark.parametrize(("ranks", "plan"), [(2, "tp"), (3, "ep"), (4, "auto")])
def test_layers_on_ranks(graphs, ranks, plan):
    forms = [*FORMS, "unnamed halves bias", "oai halves bias scale"]
    result = run(*on_ranks(ranks, "--plan", plan), graphs, *forms)
    errors = dict(zip(forms, map(float, result.stdout.split()), strict=True))
    assert {form for form, error in errors.items() if not error < 2e-3} == set()
    assert result.stderr.count(f"experts on {ranks} ranks") == len(forms)
    assert taken_over(result.stderr) == FUSED


def test_a_failed_call_is_a_failed_graph(graphs):
    assert "moemesh: cannot compute: " in run(*LAUNCH, graphs, "bad-id", status=1).stderr


@pytest.mark.parametrize(
    ("op", "pack", "ranks"),
    [*itertools.product(SMALL_CASES, ["fast", "compact", "off"], [1]), ("MUL_MAT_ID", "fast", 2)],
)
def test_backend_ops(op, pack, ranks):
    cases = ["-b", "moemesh", "-o", op, "-p", SMALL_CASES[op]]
    result = run(
        *(on_ranks(ranks) if ranks > 1 else LAUNCH),
        "--pack",
        pack,
        BIN / "test-backend-ops",
        *cases,
    )
    assert ("experts on 2 ranks" in result.stderr) == (ranks == 2)
    passed = re.findall(rf"{op}\(type_a=(\w+),.*OK", result.stdout)
    assert {"f16", "bf16", "q8_0", "q4_0", "q4_K", "q6_K", "iq4_xs", "mxfp4"} <= set(passed)
    assert {"q2_K", "iq3_s", "iq2_xs", "iq1_m", "nvfp4"} <= set(passed)
