"""What becomes of packed weights in a graph, and in a file that torch writes."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest

import moemesh as mm
from makers import SCHEMES
from model_files import random_blocks, write_folder
from test_makers import DAMAGED, quantised_layer
from test_torch import ops
from tiny_families import torch
from tuning import with_lora
from whole_models import (
    IDS,
    inference,  # noqa: F401 (a fixture)
    mt,
    outputs,
    save_gguf,
    wide_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(jit|trace|pickle)")


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return outputs(self.model, ids)


class Products(torch.nn.Module):
    """Its weights are of one shape, and no parameters."""

    def __init__(self):
        super().__init__()
        self.weights = [mm.pack(mm.quantize(torch.randn(32, 32), "q8_0")) for _ in range(2)]

    def forward(self, x):
        for weight in self.weights:
            x = ops.matmul(x, weight, transpose_y=True)
        return x


class Counted:
    """A back end of torch.compile."""

    graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    plain = wide_model("granitemoe", num_hidden_layers=1)
    path = tmp_path_factory.mktemp("tied") / "m.gguf"
    return mt.from_pretrained(save_gguf(plain, "granitemoe", path))


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()


def through_a_file(save, load, value):
    file = io.BytesIO()
    save(value, file)
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("adapted", [False, True])
def test_a_tied_file_compiles(tied, adapted):
    if adapted:
        tied = with_lora(copy.deepcopy(tied), target_modules=["lm_head"], target_parameters=None)
    compiled = torch.compile(tied, fullgraph=True, backend="eager")
    assert torch.equal(outputs(compiled), outputs(tied))


def test_a_compiled_table_follows_its_weight(tied):
    table = copy.deepcopy(tied.get_input_embeddings())
    compiled = torch.compile(table, fullgraph=True, backend="eager")
    rows = compiled(IDS)
    table.bfloat16()
    assert (compiled(IDS).dtype, compiled(IDS).shape) == (torch.bfloat16, rows.shape)
    table.weight = torch.nn.Parameter(torch.zeros(table.weight.shape))
    assert rows.any() and not compiled(IDS).any()


@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
def test_layers_of_one_shape_share_a_graph(packed):
    model, backend = wide_model("gpt-oss", num_hidden_layers=3), Counted()
    model.set_experts_implementation("moemesh")
    if packed:
        mt.optimize(model, "q8_0")
    expected = outputs(model)
    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
    assert torch.equal(outputs(model), expected)
    assert backend.graphs == 1

    # A graph does not outlive the activation that it was made for.
    model.model.layers[1].mlp.experts.limit = 0.75
    found = outputs(model)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(found, outputs(model))
    assert not torch.equal(found, expected)


def test_a_graph_serves_other_weights_and_keeps_none_alive():
    backend = Counted()
    product = torch.compile(lambda x, w: ops.matmul(x, w, transpose_y=True), backend=backend)
    for value in (1, 2):
        values = np.full((3, 4), value, "f4")
        assert product(torch.ones(4), mm.asarray(values)).tolist() == [4 * value] * 3
        source = weakref.ref(values)
        del values
        gc.collect()
        assert source() is None
    assert backend.graphs == 1


@pytest.mark.parametrize("tracer", ["jit", "export", "strict export"])
@pytest.mark.parametrize("whole", [False, True], ids=["ops", "model"])
def test_a_saved_graph_carries_its_weights(tied, whole, tracer):
    module, x = (Logits(tied), IDS) if whole else (Products(), torch.randn(3, 32))
    if tracer == "jit":
        traced = torch.jit.trace(module, x.flip(0), check_trace=False)
        loaded = torch.jit.freeze(through_a_file(torch.jit.save, torch.jit.load, traced).eval())
    else:
        program = torch.export.export(module, (x.flip(0),), strict=tracer != "export")
        loaded = through_a_file(torch.export.save, torch.export.load, program).module()
    assert torch.equal(loaded(x), module(x))


def test_a_graph_that_has_lost_a_weight_says_so():
    module, x = Products(), torch.randn(3, 32)
    graph = torch.fx.experimental.proxy_tensor.make_fx(module)(x)
    assert torch.equal(graph(-x), module(-x))
    with pytest.raises(RuntimeError, match="has lost a packed or quantised weight"):
        pickle.loads(pickle.dumps(graph))(x)


@pytest.mark.parametrize("name", [*SCHEMES, "iq2_xs", "bfloat16"])
@pytest.mark.parametrize("layout", ["off", "compact", "fast"])
def test_every_format_can_be_pickled(name, layout, rng, tmp_path):
    if name in SCHEMES:
        write_folder(tmp_path, *quantised_layer(rng, name)[:2])
        weight = mm.Checkpoint.open(tmp_path).weight(DAMAGED + "weight")
    elif name == "bfloat16":
        weight = mm.asarray(torch.randn(40, 3).bfloat16().T)
    else:
        weight = mm.from_blocks(random_blocks(rng, name, (40, 256)), name, (40, 256))
    weight = mm.asarray([weight, weight]) if layout == "off" else mm.pack(weight, layout)
    back = pickle.loads(pickle.dumps(ops._held.Held(weight))).tensor
    assert (back.dtype, back.layout) == (weight.dtype, weight.layout)
    np.testing.assert_array_equal(mm.dequantize(back), mm.dequantize(weight))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_whole_model_comes_back_from_torch_save(tied, adapted):
    model = copy.deepcopy(tied)
    if adapted:
        model = with_lora(model, target_parameters=None)
    back = through_a_file(torch.save, lambda file: torch.load(file, weights_only=False), model)
    assert torch.equal(outputs(back), outputs(model))
    assert back.get_memory_footprint() == model.get_memory_footprint()
    assert back.get_output_embeddings().weight is back.get_input_embeddings().weight


def test_packed_parameters_load_without_running_code(tied):
    weights = dict(tied.named_parameters()) | {"view": tied.lm_head.weight[3:5].T}
    for name, weight in through_a_file(torch.save, torch.load, weights).items():
        assert torch.equal(weight, weights[name])
        assert weight.nbytes == weights[name].nbytes
