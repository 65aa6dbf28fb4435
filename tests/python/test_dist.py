"""Sharding without ranks: one-rank meshes, infer_spmd and `moemesh explain`."""

import json
import os
import signal
import sys
import threading

import numpy as np
import pytest

import moemesh as mm
from installed import COMMAND, ROOT, require, run

PADDLE_CASES = ROOT.parent / "shared" / "spmd-cases.json"


def placed(shape, dims_mapping, partial=()):
    return {"shape": shape, "dims_mapping": dims_mapping, "partial": list(partial)}


def mappings(result):
    outputs = [(output["dims_mapping"], output["partial"]) for output in result["outputs"]]
    return [tensor["dims_mapping"] for tensor in result["inputs"]], outputs


def explain(*arguments, status=0):
    require(COMMAND.exists(), f"{COMMAND}, or MOEMESH_COMMAND")
    result = run(COMMAND, "explain", *arguments, "--json", status=status)
    return json.loads(result.stdout) if status == 0 else result.stderr


def test_first_reproduces_paddles_cases():
    if not PADDLE_CASES.exists():
        pytest.skip("needs ../shared/spmd-cases.json, which is not part of the project")
    for case in json.loads(PADDLE_CASES.read_text()):
        arguments = case["op"], case["mesh"], case["inputs"], case["attrs"]
        if case["expect"] == "error":
            with pytest.raises(ValueError, match=case["op"]):
                mm.infer_spmd(*arguments)
        else:
            assert mm.infer_spmd(*arguments) == case["expect"], case["id"]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        (  # m claims mesh dim 0 before n does, and the sharded k leaves terms
            "matmul",
            [placed([6, 8], [0, 1]), placed([8, 4], [-1, 0])],
            {},
            ([[0, 1], [1, -1]], [([0, -1], [1])]),
        ),
        (  # m still comes first when x is transposed
            "matmul",
            [placed([8, 6], [-1, 0]), placed([8, 4], [0, -1])],
            {"transpose_x": True},
            ([[-1, 0], [-1, -1]], [([0, -1], [])]),
        ),
        (
            "matmul_grad",
            [placed([6, 8], [0, -1]), placed([8, 4], [-1, 1]), placed([6, 4], [1, -1])],
            {},
            ([[0, -1], [-1, 1], [0, 1]], [([0, -1], [1]), ([-1, 1], [0])]),
        ),
        (
            "add",
            [placed([1, 8], [0, -1]), placed([4, 8], [-1, 1], [0])],
            {},
            ([[-1, 1], [-1, 1]], [([-1, 1], [])]),
        ),
        (
            "transpose",
            [placed([4, 8], [0, -1], [1])],
            {"perm": [1, 0]},
            ([[0, -1]], [([-1, 0], [1])]),
        ),
        ("sum", [placed([4, 8], [[0, 1], -1])], {"axis": 0}, ([[[0, 1], -1]], [([-1], [0, 1])])),
        ("reshape", [placed([8, 4], [1, 0])], {"shape": [2, -1]}, ([[-1, -1]], [([-1, -1], [])])),
    ],
)
def test_first_follows_the_merge(op, inputs, attrs, expected):
    assert mappings(mm.infer_spmd(op, (2, 3), inputs, attrs)) == expected


def test_a_bias_counts_once_under_tensor_parallelism():
    tokens, slots = {"shape": [4, 8]}, {"shape": [4, 2]}
    up, down = placed([2, 6, 8], [-1, 0, -1]), placed([2, 8, 6], [-1, -1, 0])
    inputs = [tokens, slots, slots, None, up, down, {"name": "down_bias", "shape": [2, 8]}]
    result = mm.infer_spmd("moe_experts", [2], inputs, {"activation": "relu2"}, "cost")
    assert result["inputs"][3] is None
    assert result["inputs"][6] == {"dims_mapping": [-1, -1], "partial": [0]}
    assert result["outputs"] == [{"dims_mapping": [-1, -1], "partial": [0]}]


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (placed([4, 4], [0, 0]), "0 twice"),
        (placed([4], [2]), "below 1"),
        (placed([4], [0], [0]), "0 twice"),
        (placed([4, 4], [0]), "an entry for each tensor dim"),
        ({"shape": [4], "dim_mapping": [0]}, "unknown keys"),
        ({"dims_mapping": [0]}, "needs a 'shape'"),
    ],
)
def test_infer_spmd_names_a_bad_input(tensor, complaint):
    with pytest.raises(ValueError, match=complaint):
        mm.infer_spmd("silu", [2], [tensor])


def test_one_rank_needs_no_mpi(rng):
    assert (mm.rank(), mm.world_size()) == (0, 1)
    mesh = mm.ProcessMesh((1, 1), names=("ep", "tp"))
    x = rng.standard_normal((3, 4), np.float32)
    d = mm.shard_tensor(x, mesh, [mm.Shard(-1), mm.Replicate()])
    assert (d.shape, d.mesh, d.dims_mapping) == ((3, 4), mesh, [-1, 0])
    assert d.placements == [mm.Shard(1), mm.Replicate()]
    assert np.shares_memory(d.local(), x)
    y = mm.matmul(d, x, transpose_y=True)
    assert y.placements == [mm.Partial(), mm.Replicate()]
    np.testing.assert_allclose(y.full(), x @ x.T, atol=1e-5)
    with pytest.raises(ValueError, match=r"local\(\) or full\(\)"):
        np.asarray(y)
    with pytest.raises(ValueError, match="mpirun -n 2"):
        mm.ProcessMesh((2,))
    with pytest.raises(ValueError, match="placements must be"):
        mm.reshard(d, [mm.Shard, mm.Replicate])


def test_pieces_are_of_the_kind_that_was_sharded():
    import torch

    d = mm.shard_tensor(torch.ones(2, 2, dtype=torch.bfloat16), mm.ProcessMesh(1), [mm.Partial()])
    assert d.local().dtype == torch.float32
    assert torch.equal(mm.add(d, d).full(), torch.full((2, 2), 2, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "function",
    [lambda d: mm.quantize(d, "q8_0"), mm.unpack, lambda d: mm.from_blocks(d, "q8_0", (2, 32))],
)
def test_a_function_that_takes_no_disttensor_says_that_it_got_one(function):
    d = mm.shard_tensor(np.ones((2, 32), np.float32), mm.ProcessMesh(1), [mm.Shard(0)])
    with pytest.raises(ValueError, match="DistTensor"):
        function(d)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_leaves_no_lock_held():
    mesh, stop = mm.ProcessMesh((1, 1, 1, 1)), threading.Event()

    def new_layout(rows):
        x = mm.shard_tensor(np.ones((rows, 4), np.float32), mesh, [mm.Shard(0), mm.Shard(1)] * 2)
        return mm.matmul(x, np.ones((4, 2), np.float32))

    def work():
        rows = 1
        while not stop.is_set():
            new_layout(rows := rows + 1)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        for _ in range(10):
            stop.wait(0.005)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(new_layout(1).shape != (1, 2))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


def test_a_launcher_without_the_plugin_is_an_error_not_separate_jobs():
    started = {**os.environ, "OMPI_COMM_WORLD_SIZE": "2", "MOEMESH_MPI_PLUGIN": "/missing.so"}
    program = sys.executable, "-c", "import moemesh; print(moemesh.world_size())"
    assert "plug-in does not load" in run(*program, env=started, status=1).stderr
    assert run(*program, env={**started, "MOEMESH_MPI_PLUGIN": "none"}).stdout == "1\n"


def test_explain_an_op():
    inputs = "--input", "8x1024:S0", "--input", "4096x1024:S0:q4_k"
    report = explain("--op", "matmul", "--mesh", "4", *inputs, "--attr", "transpose_y=true")
    x, y = report["inputs"]
    assert x["reshard"] == [{"name": "all_gather", "bytes_sent": 8 * 1024 * 4 * 3 // 4}]
    assert (y["reshard"], y["bytes_per_rank"]) == ([], 1024 * 4 * 144)
    assert report["outputs"][0]["placements"] == "[S(1)]"


def test_explain_a_layer_on_1024_ranks():
    report = explain("--shape", "1024,7168,2048,256,8", "--format", "q4_k", "--mesh", "ep=256,tp=4")
    assert report["mesh"]["plan"] == ["ep", "tp"]
    weights = {weight["name"]: weight for weight in report["weights"]}
    assert weights["down"]["placements"] == "[S(0), S(2/256)]"
    assert weights["down"]["bytes_per_rank"] == 7168 * 2 * 144
    assert report["bytes_sent_per_rank"] == 2 * 7168 * 4 * 1023


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--shape", "small", "--mesh", "ep=two"], "--mesh: expected a mesh"),
        (["--mesh", "2"], "name a MODEL"),
        (["--op", "silu", "--mesh", "2", "--input", "4y4"], "--input: expected a shape"),
        (["--op", "silu", "--mesh", "2", "--input", "4:S0,R"], "one entry for each dim"),
        (["--op", "sum", "--mesh", "2", "--attr", "axis="], "expected NAME=VALUE"),
        (["--op", "sum", "--mesh", "2", "--attr", "axis=0", "--attr", "axis=1"], "given twice"),
        (
            ["--op", "moe_routing_topk", "--mesh=2", "--attr=top_k=1", "--attr=score=x"]
            + ["--input=4x4"] * 2,
            "score must be one of softmax, sigmoid, sqrt_softplus; got 'x'",
        ),
    ],
)
def test_explain_refuses_a_wrong_call(arguments, complaint):
    assert complaint in explain(*arguments, status=2)
