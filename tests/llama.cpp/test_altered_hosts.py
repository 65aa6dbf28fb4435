"""A later llama.cpp may cost speed, but no result may be wrong. These are built from the pinned
one's ggml, changed as ggml has changed before."""

import os
import re
import shutil

import pytest

from hosted import LAUNCH, SOURCE, Graphs, compile_program, left_to_ggml, taken_over
from installed import run

FUSED = {"fused expert layer": 1}
MIXERS = FUSED | {"attention layer": 1, "recurrent layer": 2}

# Results change for the op that ALTERED names, and for the new parts that graphs.cpp can set.
NEW_MEANINGS = """
static void compute_altered(struct ggml_compute_params * params, struct ggml_tensor * node) {
    ggml_compute_forward(params, node);
    const char * name = getenv("ALTERED");
    if (!(name && strcmp(name, ggml_op_desc(node)) == 0) && !node->src[8] && !node->op_params[9] &&
        !(node->flags & 1 << 20)) return;
    ggml_barrier(params->threadpool);
    for (int64_t i = 0; params->ith == 0 && i < ggml_nelements(node); ++i) {
        ((float *) node->data)[i] *= 1.25f;
    }
}
"""
# Each is a file, a pattern and what replaces it.
NEW_TABLES_AND_OPS = [
    (
        "src/ggml-backend-impl.h",
        r"const char \* +\(\*get_name\)|void +\(\*free_buffer\)",
        r"void * spare; \g<0>",
    ),
    ("src/**/*.cpp", r"/\* \.(get_name|free_buffer) *= \*/", r"NULL, \g<0>"),
    ("include/ggml.h", r"GGML_OP_DUP,", r"GGML_OP_NEW, \g<0>"),
    ("src/ggml.c", r'(?m)^    "(DUP|x)",', r'"NEW", \g<0>'),
    ("src/ggml.c", r"static_assert\(GGML_OP_COUNT.*", ""),
    ("src/ggml-cpu/ggml-cpu.c", r"ggml_compute_forward\(&params", "compute_altered(&params"),
    (
        "src/ggml-cpu/ggml-cpu.c",
        r"static thread_ret_t ggml_graph_compute_thread\(void \* data\) \{",
        NEW_MEANINGS + r"\g<0>",
    ),
]
NEW_TENSORS = [
    ("include/ggml.h", r"(int32_t op_params\[.*;)(\s*)(int32_t flags;)", r"\3\2\1"),
    ("src/ggml.c", r"(/\*\.op_params +=\*/.*,)(\s*)(/\*\.flags +=\*/.*,)", r"\3\2\1"),
]
PROJECT = """cmake_minimum_required(VERSION 3.21)
project(altered C CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/bin)
add_subdirectory(ggml)
"""
# The CPU is a plug-in, as in the pinned build.
OPTIONS = "BACKEND_DL=ON NATIVE=OFF OPENMP=OFF CPU_REPACK=OFF LLAMAFILE=OFF AVX=OFF AVX2=OFF"


def altered_host(folder, changes):
    other_devices = shutil.ignore_patterns("ggml-[d-z]*/", "ggml-cuda", "ggml-vulkan", "ggml-sycl")
    shutil.copytree(SOURCE / "ggml", folder / "ggml", ignore=other_devices)
    for files, pattern, replacement in changes:
        found = 0
        for path in (folder / "ggml").glob(files):
            text, count = re.subn(pattern, replacement, path.read_text())
            path.write_text(text)
            found += count
        assert found, pattern
    (folder / "CMakeLists.txt").write_text(PROJECT)
    options = [f"-DGGML_{option}" for option in OPTIONS.split()]
    options += ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-w"]
    run("cmake", "-S", folder, "-B", folder / "build", "-GNinja", *options)
    run("cmake", "--build", folder / "build")
    return Graphs(compile_program("graphs", folder / "bin", folder, folder / "bin"))


@pytest.fixture(scope="module")
def altered(tmp_path_factory):
    return altered_host(tmp_path_factory.mktemp("altered"), NEW_TABLES_AND_OPS)


@pytest.mark.parametrize("form", ["swiglu", "oai bias", "halves scale read-back rewritten"])
def test_moved_slots_and_renumbered_ops_cost_nothing(altered, form):
    (error,), stderr = altered.errors(LAUNCH, form)
    assert 0 < error < 2e-3
    assert taken_over(stderr) == FUSED and "MiB packed" in stderr


@pytest.mark.parametrize("part", ["source", "parameter", "flag"])
def test_a_node_with_a_new_part_stays_with_ggml(altered, part):
    (error,), stderr = altered.errors(LAUNCH, f"new-{part}")
    assert error < 2e-3
    assert altered((), f"new-{part}")[0][0] == pytest.approx(1.25 * altered((), "")[0][0], abs=1e-3)
    assert taken_over(stderr) == {"expert product": 2}
    assert stderr.count(f"ggml keeps MUL_MAT_ID: it has a {part} that we do not know") == 1


@pytest.mark.parametrize(
    ("op", "form", "taken"),
    [
        ("MUL_MAT_ID", "swiglu", {"small step": 6}),
        ("SWIGLU", "swiglu", {"expert product": 3}),
        ("SWIGLU_OAI", "oai", {"expert product": 3}),
        ("CLAMP", "capped", {"expert product": 3}),
        ("ADD_ID", "bias", {"expert product": 3}),
        ("GET_ROWS", "scale", {"expert product": 3}),
        ("MUL", "swiglu", {"partly fused expert layer": 1}),
        ("ADD", "swiglu", {"partly fused expert layer": 1}),
        ("FLASH_ATTN_EXT", "mixers", FUSED | {"recurrent layer": 2}),
        *[
            (op, "mixers", MIXERS | {"recurrent layer": 1})
            for op in ("GATED_DELTA_NET", "SSM_SCAN")
        ],
        *[(op, "mixers", MIXERS) for op in ("ROPE", "SSM_CONV", "RMS_NORM", "CONCAT", "SIGMOID")],
    ],
)
def test_an_op_with_a_new_meaning_stays_with_ggml(altered, op, form, taken):
    errors, stderr = altered.errors(LAUNCH, form, form, env=os.environ | {"ALTERED": op})
    assert max(errors) < 2e-3
    assert taken_over(stderr) == taken and op in left_to_ggml(stderr)
    assert len(re.findall(f"ggml keeps {op}( in f16)?: its own kernel gives other", stderr)) == 1


def test_with_other_tensors_it_is_plain_llama_cpp(tmp_path):
    errors, stderr = altered_host(tmp_path, NEW_TENSORS).errors(LAUNCH, "swiglu", "oai bias")
    assert errors == [0, 0]
    said = re.findall("^moemesh: .*", stderr, re.M)
    assert said == [
        "moemesh: llama.cpp runs without moemesh: its ggml has changed a tensor's parameters"
    ]
