"""One small Qwen3-MoE layer, stored in any way, and the check that it runs."""

import numpy as np

import moemesh as mm
import reference
from model_files import relative_error

H, WIDTH, E, K = 256, 160, 3, 2
MLP = "model.layers.0.mlp."
SHAPES = {"gate": (WIDTH, H), "up": (WIDTH, H), "down": (H, WIDTH)}
CONFIG = {"model_type": "qwen3_moe", "num_experts_per_tok": K, "norm_topk_prob": True}


def assert_runs_as(path, format, router, values, routing=None, **options):
    x = np.random.default_rng(1).standard_normal((9, H), "f4")
    expected = reference.experts(
        x, *reference.routing(x, router, K, **routing or {}), *values, **options
    )
    for pack in (True, False, "fast"):
        layer = mm.MoeLayer.load(path, pack=pack)
        assert layer.spec.experts[1].dtype == format
        for exact, bound in ((True, 2e-5), (False, 0.025)):
            mm.set_exact_activations(exact)
            assert relative_error(layer(x), expected) < bound


def per_expert_model(rng, store):
    """`store` gives a matrix's tensors, by the endings of their names, and its values."""
    tensors = {MLP + "gate.weight": rng.normal(0, 0.1, (E, H)).astype("f4")}
    values = {matrix: [] for matrix in SHAPES}
    for expert in range(E):
        for matrix, shape in SHAPES.items():
            stored, meaning = store(shape)
            values[matrix].append(meaning)
            tensors |= {f"{MLP}experts.{expert}.{matrix}_proj.{k}": v for k, v in stored.items()}
    return tensors, [np.stack(matrices) for matrices in values.values()]
