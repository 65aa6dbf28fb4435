#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "moemesh/dtype.h"

namespace moemesh {

enum class FormatKind : uint8_t {
  Float,        // what activations and unquantised weights may be
  OtherPlain,   // one value an element, but not for arithmetic
  Blocks,       // each block holds its own scales
  ScalesApart,  // codes, with a second tensor of scales
};

struct Format {
  DType dtype;
  std::string_view name;
  FormatKind kind;
  int block_values;
  int block_bytes;
  int gguf_id;                        // -1 where GGUF has no such type
  std::string_view safetensors_name;  // empty where safetensors has none
};

/// The one table of dtypes and weight formats, in the order of DType.
inline constexpr std::array kFormats = {
    Format{DType::Float32, "float32", FormatKind::Float, 1, 4, 0, "F32"},
    Format{DType::Float16, "float16", FormatKind::Float, 1, 2, 1, "F16"},
    Format{DType::BFloat16, "bfloat16", FormatKind::Float, 1, 2, 30, "BF16"},
    Format{DType::Float64, "float64", FormatKind::OtherPlain, 1, 8, 28, "F64"},
    Format{DType::Int32, "int32", FormatKind::OtherPlain, 1, 4, 26, "I32"},
    Format{DType::Int64, "int64", FormatKind::OtherPlain, 1, 8, 27, "I64"},
    Format{DType::Int8, "int8", FormatKind::OtherPlain, 1, 1, 24, "I8"},
    Format{DType::UInt8, "uint8", FormatKind::OtherPlain, 1, 1, -1, "U8"},
    Format{DType::Q8_0, "q8_0", FormatKind::Blocks, 32, 34, 8, ""},
    Format{DType::Q4_0, "q4_0", FormatKind::Blocks, 32, 18, 2, ""},
    Format{DType::Q5_0, "q5_0", FormatKind::Blocks, 32, 22, 6, ""},
    Format{DType::Q5_1, "q5_1", FormatKind::Blocks, 32, 24, 7, ""},
    Format{DType::Q4_K, "q4_k", FormatKind::Blocks, 256, 144, 12, ""},
    Format{DType::Q5_K, "q5_k", FormatKind::Blocks, 256, 176, 13, ""},
    Format{DType::Q6_K, "q6_k", FormatKind::Blocks, 256, 210, 14, ""},
    Format{DType::IQ4_NL, "iq4_nl", FormatKind::Blocks, 32, 18, 20, ""},
    Format{DType::IQ4_XS, "iq4_xs", FormatKind::Blocks, 256, 136, 23, ""},
    Format{DType::MXFP4, "mxfp4", FormatKind::Blocks, 32, 17, 39, ""},
    Format{DType::FP8_E4M3, "fp8_e4m3", FormatKind::ScalesApart, 1, 1, -1, "F8_E4M3"},
    Format{DType::MXFP4_HF, "mxfp4_hf", FormatKind::ScalesApart, 32, 16, -1, ""},
    Format{DType::INT4_CT, "int4_ct", FormatKind::ScalesApart, 32, 16, -1, ""},
    Format{DType::Q4_1, "q4_1", FormatKind::Blocks, 32, 20, 3, ""},
    Format{DType::Q3_K, "q3_k", FormatKind::Blocks, 256, 110, 11, ""},
};

constexpr const Format& format_of(DType dtype) { return kFormats.at(static_cast<size_t>(dtype)); }
constexpr bool is_float(DType dtype) { return format_of(dtype).kind == FormatKind::Float; }
constexpr bool is_plain(DType dtype) {
  return is_float(dtype) || format_of(dtype).kind == FormatKind::OtherPlain;
}
constexpr bool is_quantized(DType dtype) { return !is_plain(dtype); }
constexpr bool is_weight_format(DType dtype) { return is_float(dtype) || is_quantized(dtype); }

/// Packed weights lie in panels of this many rows; see docs/architecture.md.
inline constexpr int kPanelRows = 32;

/// The columns in one block of a panel: the format's own block, or 32 single values.
constexpr int panel_block_values(DType dtype) {
  return format_of(dtype).block_values == 1 ? 32 : format_of(dtype).block_values;
}

/// The bytes that one row has in such a block.
constexpr int panel_block_row_bytes(DType dtype) {
  return panel_block_values(dtype) / format_of(dtype).block_values * format_of(dtype).block_bytes;
}

}  // namespace moemesh
