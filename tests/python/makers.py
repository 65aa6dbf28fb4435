"""Quantises a matrix with the packages that people make their files with.

A scheme's `store` gives the tensors of the matrix's module, and the values that its maker decodes.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from cases import require
from model_files import FP4_VALUES, ml_dtypes, nibbles

torch = require("torch")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    compressors = require("compressed_tensors.compressors")
    quantization = require("compressed_tensors.quantization")
    observed = require("compressed_tensors.quantization.utils")
    gptq_v1 = require("auto_round_extension.torch.qlinear_torch_zp")
    gptq_v2 = require("auto_round_extension.torch.qlinear_torch")
    awq = require("auto_round.export.export_to_awq.utils")
    modelopt = require("modelopt.torch.quantization.qtensor")

GROUP = 32
_BIT_TYPES = {torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn, torch.bfloat16: ml_dtypes.bfloat16}


class Scheme(NamedTuple):
    format: str
    config: dict
    store: Callable


def _arrays(tensors):
    def array(tensor):
        tensor = tensor.detach().contiguous()
        if tensor.dtype not in _BIT_TYPES:
            return tensor.numpy()
        return tensor.view(torch.uint8).numpy().view(_BIT_TYPES[tensor.dtype])

    return {name: array(tensor) for name, tensor in tensors.items() if tensor is not None}


def _compressed_tensors(format, preset, compression, **changes):
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    compressor = compressors.BaseCompressor.get_value_from_registry(compression)

    def store(values):
        state = {"weight": torch.tensor(values)}
        groups = state["weight"].view(len(values), -1, scheme.weights.group_size or values.shape[1])
        low, high = groups.amin(-1), groups.amax(-1)
        if preset.startswith("NVFP4"):
            state["weight_global_scale"] = observed.generate_gparam(low.min(), high.max())
        state["weight_scale"], state["weight_zero_point"] = observed.calculate_qparams(
            low, high, scheme.weights, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        return _arrays(stored), compressor.decompress(stored, scheme)["weight"].float().numpy()

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": compression, "config_groups": groups}
    return Scheme(format, config, store)


def _modelopt(values):
    codes, scales, factor = modelopt.NVFP4QTensor.quantize(torch.tensor(values), 16)
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    meant = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    return _arrays(stored | {"input_scale": torch.tensor(0.1)}), meant.numpy()


def _asymmetric(values, group):
    """A linear layer, and its scales and zero points."""
    linear = torch.nn.Linear(*values.shape[::-1], bias=False)
    linear.weight.data = torch.tensor(values)
    groups = linear.weight.data.view(len(values), -1, group if group > 0 else values.shape[1])
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
    return linear, scales, (-groups.amin(-1) / scales).round().clamp(1, 15)


def _decoded(module, columns):
    """32 rows at a time, since the package's forward pass fails on more rows than columns."""
    qweight, qzeros, scales = module.qweight, module.qzeros, module.scales.float()
    module.outfeatures, parts = 32, []
    for part in zip(qweight.split(32, 1), qzeros.split(4, 1), scales.split(32, 1), strict=True):
        module.qweight, module.qzeros, module.scales = (piece.contiguous() for piece in part)
        parts.append(module(torch.eye(columns)).T)
    return torch.cat(parts).numpy()


def _gptq(package, values, group=GROUP, reorders=False):
    columns = values.shape[1]
    module = package.QuantLinear(4, group, columns, len(values), False, g_idx=True)
    module.device = "cpu"
    module.pack(*_asymmetric(values, group), device="cpu")
    if reorders:
        module.g_idx = module.g_idx[
            np.random.default_rng(values.view("u4")[0]).permutation(columns)
        ]
    return _arrays(module.state_dict()), _decoded(module, columns)


def _awq(values):
    linear, scales, zeros = _asymmetric(values, GROUP)
    module = awq.WQLinear_GEMM.from_linear(
        linear, 4, GROUP, scales=scales.T, zeros=zeros.T, device="cpu"
    )
    meant = awq.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, GROUP)
    return _arrays(module.state_dict()), meant.T.numpy()


def _deepseek_v4(values):
    """It has no package of its own: these are compressed-tensors' bytes under its names."""
    stored, _ = SCHEMES["kimi-k3 mxfp4"].store(values)
    codes, scales = stored["weight_packed"], stored["weight_scale"].view(ml_dtypes.float8_e8m0fnu)
    meant = FP4_VALUES[nibbles(codes)] * scales.astype("f4").repeat(32, -1)
    return {"weight": codes.view("i1"), "scale": scales}, meant


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}
SCHEMES = {
    "modelopt nvfp4": Scheme(
        "nvfp4_hf", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, _modelopt
    ),
    "nvfp4": _compressed_tensors("nvfp4_hf", "NVFP4A16", "nvfp4-pack-quantized"),
    "kimi-k3 mxfp4": _compressed_tensors("mxfp4_hf", "MXFP4A16", "mxfp4-pack-quantized"),
    "deepseek-v4 mxfp4": Scheme(
        "mxfp4_hf", {"quant_method": "fp8", "weight_block_size": [128, 128]}, _deepseek_v4
    ),
    "int4": _compressed_tensors("int4_ct", "W4A16", "pack-quantized", group_size=GROUP),
    "asymmetric int4": _compressed_tensors(
        "int4_zp", "W4A16_ASYM", "pack-quantized", group_size=GROUP
    ),
    "int8": _compressed_tensors("int8", "W8A8", "int-quantized"),
    "awq": Scheme(
        "int4_awq", {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, _awq
    ),
    "gptq": Scheme("int4_zp", _GPTQ, partial(_gptq, gptq_v1)),
    "gptq of whole rows": Scheme(
        "int4_zp", _GPTQ | {"group_size": -1, "desc_act": True}, partial(_gptq, gptq_v1, group=-1)
    ),
    "gptq v2": Scheme("int4_zp", _GPTQ | {"checkpoint_format": "gptq_v2"}, partial(_gptq, gptq_v2)),
    "reordered gptq": Scheme(
        "int4_reordered", _GPTQ | {"desc_act": True}, partial(_gptq, gptq_v1, reorders=True)
    ),
}
